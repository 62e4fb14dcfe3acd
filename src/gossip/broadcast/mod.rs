//! Broadcast: flooding, and Plumtree with a tree for each publisher.
//!
//! A frame is copied once, into [`retention`]. Each stream keeps a window onto it and a cursor for
//! each peer, and links pull frames as fast as they can send them. Links start lazy: a new stream
//! is introduced, and each node grafts the first peer that it hears it from. So a tree forms
//! without one flooded payload, and a node has one parent by construction.

mod announce;
mod deliver;
mod forward;
pub(crate) mod frame;
mod peers;
mod publish;
mod repair;
mod retention;
mod screen;
mod sieve;
pub(crate) mod signal;
mod stream;
mod throttle;
mod tree;
mod window;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use rand::RngExt;

use self::frame::Frame;
use self::peers::{Peer, PeerIndex, Peers};
use self::publish::Publisher;
pub(crate) use self::retention::Budget;
use self::retention::Retention;
use self::screen::Screening;
pub use self::screen::{Batch, Screen};
use self::sieve::Sieve;
use self::signal::{Mark, Signal};
use self::stream::{Slot, Stream, Streams};
use self::throttle::Throttle;
use self::window::{Holes, Verdict};
use super::context::Context;
use super::link::{Link, LinkId, Sender};
use super::{Gap, LaneStatus, Profile, Role};
use crate::time::Tick;

/// Ticks in which the sweep visits every stream.
const SWEEP_TICKS: Slot = 50;

pub(crate) struct Broadcast {
    streams: Streams,
    retention: Retention,
    holes: Holes,
    peers: Peers,
    timers: BinaryHeap<Reverse<(Tick, Slot)>>,
    publisher: Publisher,
    throttle: Throttle,
    /// Streams with something to deliver. For a flood, the frame too.
    deliverable: VecDeque<(Slot, u64)>,
    /// Whether the subscribers have refused something since that queue was last empty.
    is_delivery_behind: bool,
    /// Gaps of unknown size that wait to be delivered.
    gaps: VecDeque<Gap>,
    screening: Option<Screening>,
    sieve: Sieve,
    assembled: Vec<u8>,
    announce_at: Tick,
    /// The bytes of frames taken in since the last announcements.
    unannounced: usize,
    /// A hash of this cluster's name, and whether the cluster imports only some subjects.
    home: u32,
    is_filtering: bool,
    /// Makes this node's random fanouts differ from other nodes'.
    salt: u64,
    memory: Duration,
    max_age: u32,
    started_at: Tick,
    /// When a stream was last forgotten.
    forgot_at: Option<Tick>,
    swept: Slot,
    ticks: u32,
}

impl Broadcast {
    pub fn new(cx: &mut Context, lane: u8, profile: &Profile, is_filtering: bool) -> Self {
        Self {
            streams: Streams::default(),
            retention: Retention::new(profile.budget.clone(), lane),
            holes: Holes::default(),
            peers: Peers::default(),
            timers: BinaryHeap::new(),
            publisher: Publisher::default(),
            throttle: Throttle::default(),
            deliverable: VecDeque::new(),
            is_delivery_behind: false,
            gaps: VecDeque::new(),
            screening: profile.is_screened.then(Screening::default),
            sieve: Sieve::default(),
            assembled: Vec::new(),
            announce_at: Tick::NEVER,
            unannounced: 0,
            home: home_of(&cx.config.cluster),
            is_filtering,
            salt: cx.rng.random(),
            memory: cx.config.forget_after(),
            max_age: cx.config.retention_time.as_millis() as u32,
            started_at: cx.now,
            forgot_at: None,
            swept: 0,
            ticks: 0,
        }
    }

    pub fn add_peer(&mut self, id: LinkId, link: &Link) {
        let filter = Some(&link.hello.filter)
            .filter(|filter| link.peer.role == Role::Gateway && !filter.takes_everything());
        let index = self.peers.insert(Peer::new(
            id,
            link.peer.role,
            filter.map(|filter| (home_of(&link.peer.cluster), filter.clone())),
            link.rtt(),
        ));
        let trees = (0..self.streams.end())
            .filter(|slot| self.streams.get(*slot).is_some_and(|stream| !stream.is_flood));
        if let Some(peer) = self.peers.wake(index) {
            peer.news.extend(trees.map(|slot| (slot, true)));
        }
    }

    pub fn remove_peer(&mut self, cx: &mut Context, link: LinkId) {
        let Some(index) = self.peers.remove(link) else { return };
        for slot in 0..self.streams.end() {
            let Some(stream) = self.streams.get_mut(slot) else { continue };
            if let Some(edge) = stream.edges.get_mut(index.index()) {
                *edge = Default::default();
            }
            if let Some(repair) = &mut stream.repair {
                repair.forget(index);
            }
            if stream.parent.take_if(|parent| *parent == index).is_some() && !stream.is_flood {
                self.adopt_orphan(cx, slot);
            }
        }
    }

    /// Takes a gossip frame from a link.
    #[inline]
    pub fn handle_frame(&mut self, cx: &mut Context, sender: Sender, bytes: &[u8]) {
        let Some(frame) = Frame::parse(bytes) else {
            return cx.counters.broadcast_drops.malformed += 1;
        };
        let count = u64::from(frame.head.count.get());
        cx.counters.broadcast.received_messages += count;
        if sender.role == Role::Gateway {
            cx.counters.broadcast.imported_messages += count;
        }
        if let Some(slot) = self.admit(cx, sender, frame) {
            match &mut self.screening {
                None => self.accept(cx, slot, sender, frame),
                Some(screening) => screening.push(cx, sender, frame),
            }
        }
    }

    /// Finds the stream of a frame, if the frame is new.
    #[inline]
    fn admit(&mut self, cx: &mut Context, sender: Sender, frame: Frame<'_>) -> Option<Slot> {
        let head = frame.head;
        if head.age.get() > self.max_age {
            cx.counters.broadcast_drops.too_old += 1;
            return None;
        }
        let Some(slot) = self.streams.find(head.stream.get()) else {
            return self.meet(cx, sender, frame);
        };
        let (stream, drops) = (&self.streams[slot], &mut cx.counters.broadcast_drops);
        let mut seqs = head.seqs();
        if stream.is_flood {
            // Merged floods hold messages only in their last place, so that alone tells a repeat.
            seqs.start = seqs.end - 1;
        }
        match stream.window.judge(seqs) {
            _ if stream.is_flood != head.is_flood() || stream.origin != head.origin => {
                drops.malformed += 1
            }
            Verdict::New if !stream.is_own => return Some(slot),
            Verdict::New | Verdict::Duplicate => drops.duplicate += 1,
            Verdict::TooOld => drops.too_old += 1,
        }
        None
    }

    /// Whether this cluster has only the part of a stream that its filter lets in.
    #[inline]
    fn is_partial(&self, slot: Slot) -> bool {
        self.is_filtering && self.streams[slot].home != self.home
    }

    /// Takes up the flood that a frame belongs to, or asks to be introduced to its tree.
    #[cold]
    fn meet(&mut self, cx: &mut Context, sender: Sender, frame: Frame<'_>) -> Option<Slot> {
        let head = frame.head;
        if head.is_flood() {
            let start = Mark { seq: head.seq.get(), number: head.number.get() };
            return self.add_stream(
                cx,
                Stream::new(cx.now, head.stream.get(), head.origin, head.home.get(), start, true),
            );
        }
        cx.counters.broadcast_drops.unknown_stream += 1;
        self.ask(cx, self.peers.of_link(sender.link), head.stream.get());
        None
    }

    fn ask(&mut self, cx: &mut Context, peer: PeerIndex, stream: u64) {
        if self.streams.len() < cx.config.max_streams {
            self.peers.signal(cx, peer, stream, Signal::Ask);
        }
    }

    fn add_stream(&mut self, cx: &mut Context, mut stream: Stream) -> Option<Slot> {
        if self.streams.len() >= cx.config.max_streams && !stream.is_own {
            cx.counters.broadcast_drops.table_full += 1;
            return None;
        }
        stream.forget_at = stream.forget_at.min(cx.now + self.memory);
        Some(self.streams.insert(stream))
    }

    /// Retains a new frame from a peer, and queues it for forwarding and delivery.
    #[inline]
    fn accept(&mut self, cx: &mut Context, slot: Slot, sender: Sender, frame: Frame<'_>) {
        let from = self.peers.of_link(sender.link);
        let (position, copy) = self.retention.append(cx.now, from.0, frame);
        (copy.ttl, copy.hops) = (copy.ttl.saturating_sub(1), copy.hops.saturating_add(1));
        let (hops, is_spent) = (copy.hops, copy.ttl == 0);
        let stream = &mut self.streams[slot];
        if stream.is_flood {
            stream.parent = Some(from);
            cx.counters.broadcast_drops.ttl += u64::from(is_spent);
        } else if stream.parent == Some(from) {
            stream.way.hops = hops;
        }
        self.store(cx, slot, from, frame, position);
        self.queue_delivery(cx, slot, frame);
    }

    /// Enters a retained frame in its stream's window, and tells each peer's queues.
    #[inline]
    fn store(
        &mut self,
        cx: &mut Context,
        slot: Slot,
        from: PeerIndex,
        frame: Frame<'_>,
        position: u64,
    ) {
        let is_partial = self.is_partial(slot);
        let (stream, seqs) = (&mut self.streams[slot], frame.head.seqs());
        let is_late = seqs.end <= stream.window.end();
        let is_kept = stream.window.insert(
            seqs.clone(),
            position,
            stream.next.seq,
            &self.retention,
            &mut self.holes,
        );
        let seq = frame
            .piece()
            .map(|(whole, _)| whole)
            .filter(|whole| whole.end > seqs.end)
            .map_or(seqs.end, |whole| whole.start);
        stream.head = stream.head.max(Mark { seq, number: frame.head.next_number() });
        stream.forget_at = cx.now + self.memory;
        self.unannounced += frame.bytes.len();

        let (is_flood, parent) = (stream.is_flood, stream.parent);
        for index in self.peers.indices() {
            let edge = stream.edge(index);
            if is_flood
                && !edge.is_eager
                && self
                    .peers
                    .get(index)
                    .is_some_and(|peer| peer.role == Role::Member || !is_partial)
            {
                (edge.is_eager, edge.cursor) = (true, seqs.start);
            }
            if !edge.is_eager {
                if !is_flood
                    && !edge.is_announcing
                    && parent != Some(index)
                    && let Some(peer) = self.peers.get_mut(index)
                {
                    edge.is_announcing = true;
                    peer.announcements.push_back(slot);
                    self.announce_at = self.announce_at.min(cx.now + cx.config.announce_interval);
                }
            } else if seqs.end > edge.cursor {
                if !edge.is_ready
                    && let Some(peer) = self.peers.wake(index)
                {
                    edge.is_ready = true;
                    peer.ready.push_back(slot);
                }
            } else if is_late
                && index != from
                && let Some(peer) = self.peers.wake(index)
            {
                let first = if is_flood { seqs.end - 1 } else { seqs.start };
                peer.resend(cx, slot, first..seqs.end);
            }
        }
        if !is_kept && !is_flood {
            self.give_up(cx, slot, seqs.start);
        }
    }

    pub fn wake_links(&mut self, wake: impl FnMut(LinkId)) {
        self.peers.drain_awake(wake);
    }

    pub fn poll_timeout(&self) -> Tick {
        if self.peers.has_awake() {
            return Tick::ZERO;
        }
        let timer = self.timers.peek().map_or(Tick::NEVER, |Reverse((at, _))| *at);
        timer.min(self.announce_at).min(self.publisher.wake_at())
    }

    pub fn handle_timeout(&mut self, cx: &mut Context) {
        if self.announce_at <= cx.now {
            self.announce(cx);
        }
        while let Some(&Reverse((at, slot))) =
            self.timers.peek().filter(|timer| timer.0.0 <= cx.now)
        {
            self.timers.pop();
            if let Some(stream) = self.streams.get_mut(slot).filter(|stream| stream.timer == at) {
                stream.timer = Tick::NEVER;
                self.check_parent(cx, slot);
                self.check_hole(cx, slot);
                self.set_timer(slot);
            }
        }
    }

    fn set_timer(&mut self, slot: Slot) {
        let stream = &mut self.streams[slot];
        let at = stream.repair_at.min(stream.awaited.map_or(Tick::NEVER, |awaited| awaited.until));
        if at < stream.timer {
            stream.timer = at;
            self.timers.push(Reverse((at, slot)));
        }
    }

    /// Expires retention, and visits a few streams to trim or forget them.
    pub fn tick(&mut self, cx: &mut Context) {
        self.retention.expire(cx.now, cx.config.retention_time);
        self.throttle.sample(cx);
        self.ticks += 1;
        if self.ticks.is_multiple_of(2 * SWEEP_TICKS) {
            for index in self.peers.indices() {
                self.peers.get_mut(index).into_iter().for_each(|peer| peer.strikes /= 2);
            }
        }
        let is_crowded = self.streams.len() >= cx.config.max_streams;
        let early =
            if is_crowded { self.memory - 3 * cx.config.retention_time } else { Duration::ZERO };
        let phase = self.ticks % SWEEP_TICKS;
        let end = (u64::from(self.streams.end()) * u64::from(phase + 1))
            .div_ceil(SWEEP_TICKS.into()) as Slot;
        for slot in if phase == 0 { 0 } else { self.swept }..end {
            let Some(stream) = self.streams.get_mut(slot) else { continue };
            stream.window.trim(stream.next.seq, &self.retention, &mut self.holes);
            stream.window.shrink();
            if stream.forget_at <= cx.now + early
                && !stream.is_deliverable
                && !self.publisher.is_using(slot)
            {
                stream.window.clear(&mut self.holes);
                self.forgot_at = self.forgot_at.max((!stream.is_flood).then_some(cx.now));
                self.streams.remove(slot);
            }
        }
        self.swept = end;
    }

    /// Fills in broadcast's part of a lane's status.
    pub fn describe(&self, cx: &Context, now: Tick, status: &mut LaneStatus) {
        status.streams = self.streams.len();
        status.retention_bytes = self.retention.bytes();
        status.retention_seconds =
            self.retention.reach(now).min(cx.config.retention_time).as_secs_f64();
        status.delivery_queue = self.deliverable.len() + self.gaps.len();
        status.publish_limit = self.throttle.limit();
    }

    /// How many streams and resends wait for a link, and how long the next frame has waited.
    pub fn backlog(&self, now: Tick, link: LinkId) -> (usize, Duration) {
        let index = self.peers.of_link(link);
        let Some(peer) = self.peers.get(index) else { return (0, Duration::ZERO) };
        let next = peer.ready.front().and_then(|slot| self.streams.get(*slot)).map(|stream| {
            let position =
                stream.edges.get(index.index()).and_then(|edge| stream.window.get(edge.cursor));
            position
                .and_then(|position| self.retention.get(position))
                .map_or(self.retention.reach(now), |held| now - held.arrived_at)
        });
        (peer.ready.len() + peer.resends.len(), next.unwrap_or_default())
    }
}

/// Stands for a cluster's name in its frames.
fn home_of(cluster: &str) -> u32 {
    let [a, b, c, d, ..] = *blake3::hash(cluster.as_bytes()).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}
