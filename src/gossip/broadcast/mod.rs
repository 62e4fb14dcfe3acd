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
mod ingest;
mod peers;
mod publish;
mod repair;
mod retention;
mod screen;
mod sieve;
pub(crate) mod signal;
mod stream;
#[cfg(test)]
mod tests;
mod throttle;
mod tree;
mod uplink;
mod window;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use rand::RngExt;

use self::peers::{Peer, Peers};
pub use self::publish::Producer;
use self::publish::Publisher;
pub(crate) use self::retention::Budget;
use self::retention::Retention;
use self::screen::Screening;
pub use self::screen::{Batch, Screen};
use self::sieve::Sieve;
use self::stream::{Slot, Streams};
use self::throttle::Throttle;
pub(crate) use self::uplink::LaneRates;
use self::uplink::Uplink;
use self::window::Holes;
use super::context::Context;
use super::link::{Link, LinkId};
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
    uplink: Uplink,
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
            uplink: Uplink::new(cx.now, profile.lane_rates.clone(), lane),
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
        self.uplink.sample(cx, self.throttle.rate());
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
        (peer.queue_len(), next.unwrap_or_default())
    }
}

/// Stands for a cluster's name in its frames.
fn home_of(cluster: &str) -> u32 {
    let [a, b, c, d, ..] = *blake3::hash(cluster.as_bytes()).as_bytes();
    u32::from_le_bytes([a, b, c, d])
}
