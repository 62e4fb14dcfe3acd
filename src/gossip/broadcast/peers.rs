//! The neighbours and gateways that broadcast sends to, and the work that waits for each.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::aliases::Aliases;
use super::frame::max_len;
use super::retention::{Arrival, Offset, Retention};
use super::signal::Signal;
use super::streams::Slot;
use crate::gossip::border::Border;
use crate::gossip::context::Context;
use crate::gossip::filter::Filter;
use crate::gossip::link::LinkId;
use crate::gossip::{Role, Subjects};
use crate::time::Tick;

/// Past these, work is dropped and counted: the peer's timers will ask for it again.
const MAX_MAIL: usize = 8 << 20;
const MAX_RANGES: usize = 1 << 18;
/// A peer keeps up while its live queue is no older and no longer than this.
const MAX_LIVE_WAIT: Duration = Duration::from_millis(20);
const MAX_LIVE_EXTENTS: usize = 2048;
/// A longer round trip is a queue, and a wait that was set by it would outlast the queue by minutes.
const MAX_RTT: Duration = Duration::from_secs(2);
const REPLACEMENT_TIME: Duration = Duration::from_secs(1);
/// What a peer may always have sent again, on top of twice what retention holds, and what it earns
/// in each tick.
const BASE_BUDGET: u64 = 2 << 20;
const BUDGET_PER_TICK: u64 = 8 << 10;

/// A peer's place in each stream's tables. It is small and dense, which link ids need not be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PeerIndex(pub u16);

impl PeerIndex {
    /// Stands for this node, or for a link that is no neighbour's.
    pub const NONE: Self = Self(u16::MAX);

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Its bit in a [`PeerSet`]. Peers past the first 64 have none, and are served by cursor alone.
    #[inline]
    pub fn bit(self) -> PeerSet {
        1u64.checked_shl(self.0.into()).unwrap_or(0)
    }
}

pub type PeerSet = u64;

/// Frames that lie together in retention and go the same way, whatever their streams.
#[derive(Clone, Copy)]
pub struct Extent {
    pub offset: Offset,
    pub arrival: Arrival,
    pub messages: u32,
    pub len: u16,
    /// If so, it is one frame.
    pub is_flood: bool,
}

/// Ranges of frames that wait to be sent once.
#[derive(Default)]
pub struct Ranges(pub VecDeque<(Slot, Range<u64>)>);

impl Ranges {
    pub fn push(&mut self, cx: &mut Context, slot: Slot, seqs: Range<u64>) {
        let has_room = self.0.len() < MAX_RANGES;
        match self.0.back_mut() {
            // A frame that was cut across two lost packets is reported twice.
            Some((last, range))
                if *last == slot && (range.start..=range.end).contains(&seqs.start) =>
            {
                range.end = range.end.max(seqs.end);
            }
            _ if has_room => self.0.push_back((slot, seqs)),
            _ => cx.counters.broadcast_drops.over_budget += 1,
        }
    }
}

/// The frames that wait for a link, in the order in which they are served.
#[derive(Default)]
pub struct Queues {
    /// Frames that were lost or came late.
    pub resends: Ranges,
    /// New frames for a peer that keeps up. Sending them touches no stream.
    pub live: VecDeque<Extent>,
    /// The streams that have frames past their cursor, served in turn.
    pub ready: VecDeque<Slot>,
    /// Frames that the peer has asked for, served in turn with those.
    pub requests: Ranges,
    pub is_requests_turn: bool,
}

impl Queues {
    #[inline]
    pub fn len(&self) -> usize {
        self.resends.0.len() + self.live.len() + self.ready.len() + self.requests.0.len()
    }
}

/// The signals that wait for a link.
#[derive(Default)]
pub struct Mail {
    pub encoded: Vec<u8>,
    /// Streams to announce at once.
    pub news: VecDeque<Slot>,
    /// The next slot to announce, while the peer is being told of every stream.
    pub round: Option<Slot>,
}

pub struct Peer {
    pub link: LinkId,
    pub role: Role,
    /// A hash of its cluster's name.
    pub cluster: u32,
    pub border: Option<Arc<Border>>,
    /// Whether it follows interest, through gateways of its own.
    pub follows: bool,
    pub rtt: Duration,
    linked_at: Tick,
    /// How long it had run when the link's handshake ended, or a little more.
    uptime: Option<Duration>,
    pub aliases: Aliases,
    pub queues: Queues,
    pub mail: Mail,
    /// The bytes that it has been sent from behind the head, on the scale of twice the offsets.
    spent: u64,
    /// How often it has lately announced what it then withheld, or was slow to bring.
    pub strikes: u8,
    /// The bytes a second that it last said it takes in.
    pub intake: u64,
    /// Whether frames from it have come late since the last tick.
    pub is_late: bool,
    /// The stream that it introduced last.
    pub last_introduced: Option<u64>,
    is_awake: bool,
}

impl Peer {
    pub fn new(
        link: LinkId,
        role: Role,
        cluster: u32,
        border: Option<Arc<Border>>,
        linked_at: Tick,
    ) -> Self {
        Self {
            link,
            role,
            cluster,
            border,
            follows: false,
            rtt: Duration::ZERO,
            linked_at,
            uptime: None,
            aliases: Aliases::default(),
            queues: Queues::default(),
            mail: Mail::default(),
            spent: 0,
            strikes: 0,
            intake: 0,
            is_late: false,
            last_introduced: None,
            is_awake: false,
        }
    }

    /// The filter for a stream of cluster `home`. A cluster's own streams may find their way back
    /// to it through a gateway, and must then be whole.
    #[inline]
    pub fn filter(&self, home: u32) -> Option<&Filter> {
        let border = self.border.as_ref().filter(|it| it.is_filtered() && it.home != home);
        border.map(|border| &border.outward)
    }

    /// Its border, if it links under a grant.
    #[inline]
    pub fn holder(&self) -> Option<&Arc<Border>> {
        self.border.as_ref().filter(|border| border.grant.is_some())
    }

    /// It measured `uptime` after the handshake, so dating it from there errs on the safe side.
    pub fn set_uptime(&mut self, uptime: Duration) {
        if self.uptime.is_none() {
            (self.uptime, self.mail.round) = (Some(uptime), Some(0));
        }
    }

    pub fn uptime(&self, now: Tick) -> Option<Duration> {
        Some(self.uptime? + (now - self.linked_at))
    }

    /// Counts bytes that really leave.
    #[inline]
    pub fn charge(&mut self, retention: &Retention, len: usize) {
        self.spent = self.spent.max(2 * retention.extent().start) + len as u64;
    }

    /// Whether it may ask for more. The budget keeps it from having the same frames sent without end.
    pub fn has_budget(&self, cx: &mut Context, retention: &Retention) -> bool {
        let is_allowed = self.spent <= 2 * retention.extent().end + BASE_BUDGET;
        cx.counters.broadcast_drops.over_budget += u64::from(!is_allowed);
        is_allowed
    }

    pub fn earn(&mut self) {
        self.spent = self.spent.saturating_sub(BUDGET_PER_TICK);
    }
}

#[derive(Default)]
pub struct Peers {
    peers: Vec<Option<Peer>>,
    by_link: Vec<PeerIndex>,
    /// The peers that have been given work since their links were last woken.
    awake: Vec<PeerIndex>,
    keeping_up: PeerSet,
    /// The extent that is still growing, and whom it is for.
    open: Option<(PeerSet, Extent)>,
    /// The streams with new frames that children with filters may want.
    pub unsifted: Vec<Slot>,
    pub members: usize,
    /// When a member last came or went.
    pub changed_at: Option<Tick>,
}

impl Peers {
    pub fn insert(&mut self, now: Tick, peer: Peer) -> PeerIndex {
        let index = self.peers.iter().position(Option::is_none).unwrap_or_else(|| {
            self.peers.push(None);
            self.peers.len() - 1
        });
        let index = PeerIndex(index as u16);
        if self.by_link.len() <= peer.link.index() {
            self.by_link.resize(peer.link.index() + 1, PeerIndex::NONE);
        }
        self.by_link[peer.link.index()] = index;
        if peer.role == Role::Member {
            (self.members, self.changed_at) = (self.members + 1, Some(now));
        }
        self.peers[index.index()] = Some(peer);
        self.keeping_up |= index.bit();
        index
    }

    pub fn remove(&mut self, now: Tick, link: LinkId) -> Option<PeerIndex> {
        self.close_extent();
        let index = std::mem::replace(self.by_link.get_mut(link.index())?, PeerIndex::NONE);
        let peer = self.peers.get_mut(index.index())?.take()?;
        if peer.role == Role::Member {
            (self.members, self.changed_at) = (self.members - 1, Some(now));
        }
        while self.peers.pop_if(|last| last.is_none()).is_some() {}
        Some(index)
    }

    /// Whether it has no member, and has had none for longer than it takes to replace one that left.
    #[inline]
    pub fn is_alone(&self, now: Tick) -> bool {
        self.members == 0 && self.changed_at.is_none_or(|at| now - at >= REPLACEMENT_TIME)
    }

    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    #[inline]
    pub fn of_link(&self, link: LinkId) -> PeerIndex {
        self.by_link.get(link.index()).copied().unwrap_or(PeerIndex::NONE)
    }

    /// Every index that may hold a peer.
    #[inline]
    pub fn indices(&self) -> impl Iterator<Item = PeerIndex> + Clone + use<> {
        (0..self.peers.len() as u16).map(PeerIndex)
    }

    /// Those that can keep a copy for this node: its members or, if it has none, its gateways.
    pub fn keepers(&self) -> impl Iterator<Item = PeerIndex> + Clone {
        let role = if self.members > 0 { Role::Member } else { Role::Gateway };
        self.indices().filter(move |index| self.get(*index).is_some_and(|peer| peer.role == role))
    }

    #[inline]
    pub fn get(&self, index: PeerIndex) -> Option<&Peer> {
        self.peers.get(index.index())?.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, index: PeerIndex) -> Option<&mut Peer> {
        self.peers.get_mut(index.index())?.as_mut()
    }

    #[inline]
    pub fn is_member(&self, index: PeerIndex) -> bool {
        self.get(index).is_some_and(|peer| peer.role == Role::Member)
    }

    /// How long to wait for something that a peer, or the path behind it, should bring.
    pub fn patience(&self, cx: &Context, index: Option<PeerIndex>) -> Duration {
        let rtt = index.and_then(|index| self.get(index)).map_or(Duration::ZERO, |peer| peer.rtt);
        cx.config.graft_timeout + 4 * rtt.min(MAX_RTT)
    }

    /// The peer, to be given work: its link will be woken.
    #[inline]
    pub fn wake(&mut self, index: PeerIndex) -> Option<&mut Peer> {
        let peer = self.peers.get_mut(index.index())?.as_mut()?;
        if !std::mem::replace(&mut peer.is_awake, true) {
            self.awake.push(index);
        }
        Some(peer)
    }

    pub fn has_awake(&self) -> bool {
        !self.awake.is_empty() || self.open.is_some() || !self.unsifted.is_empty()
    }

    pub fn drain_awake(&mut self, mut wake: impl FnMut(LinkId)) {
        self.close_extent();
        for index in self.awake.drain(..) {
            if let Some(Some(peer)) = self.peers.get_mut(index.index()) {
                peer.is_awake = false;
                wake(peer.link);
            }
        }
    }

    /// The peers whose live queues take more.
    #[inline]
    pub fn keeping_up(&self) -> PeerSet {
        self.keeping_up
    }

    /// Judges a peer whose link has just sent all that it may.
    #[inline]
    pub fn review(&mut self, now: Tick, index: PeerIndex) {
        let keeps_up = self.get(index).is_some_and(|Peer { queues, .. }| {
            queues.ready.is_empty()
                && queues.live.len() < MAX_LIVE_EXTENTS
                && queues.live.front().is_none_or(|oldest| now - oldest.arrival.at < MAX_LIVE_WAIT)
        });
        self.keeping_up = self.keeping_up & !index.bit() | if keeps_up { index.bit() } else { 0 };
    }

    /// Queues frames as live. Those that follow each other to the same peers are queued as one.
    #[inline]
    pub fn send_live(&mut self, to: PeerSet, extent: Extent) {
        match &mut self.open {
            _ if to == 0 => {}
            Some((set, open))
                if *set == to
                    && open.offset + u64::from(open.len) == extent.offset
                    && usize::from(open.len + extent.len) <= max_len(false)
                    && !(open.is_flood || extent.is_flood)
                    && (open.arrival.at, open.arrival.age)
                        == (extent.arrival.at, extent.arrival.age) =>
            {
                open.len += extent.len;
                open.messages += extent.messages;
            }
            _ => {
                self.close_extent();
                self.open = Some((to, extent));
            }
        }
    }

    #[inline]
    fn close_extent(&mut self) {
        let Some((mut set, extent)) = self.open.take() else { return };
        while set != 0 {
            if let Some(peer) = self.wake(PeerIndex(set.trailing_zeros() as u16)) {
                peer.queues.live.push_back(extent);
            }
            set &= set - 1;
        }
    }

    /// Puts a stream in line for its cursor to be served.
    #[inline]
    pub fn make_ready(&mut self, index: PeerIndex, slot: Slot) {
        self.keeping_up &= !index.bit();
        if let Some(peer) = self.wake(index) {
            peer.queues.ready.push_back(slot);
        }
    }

    pub fn signal(&mut self, cx: &mut Context, to: PeerIndex, stream: u64, signal: &Signal<'_>) {
        let Some(peer) = self.wake(to) else { return };
        if peer.mail.encoded.len() >= MAX_MAIL {
            return cx.counters.broadcast_drops.over_budget += 1;
        }
        let clipped;
        let mut signal = signal.clone();
        if let Some((border, summary)) = peer.holder().zip(signal.summary_mut()) {
            clipped = border.clip(&Subjects::of(summary.patterns));
            summary.patterns = clipped.as_bytes();
        }
        signal.write(stream, &mut peer.mail.encoded);
    }
}
