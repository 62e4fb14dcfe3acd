//! The neighbours and gateways that broadcast sends to, and the work that waits for each.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use super::retention::Position;
use super::signal::Signal;
use super::stream::Slot;
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::gossip::filter::Filter;
use crate::gossip::link::LinkId;
use crate::gossip::link::frame::Ticket;
use crate::time::Tick;

/// Past these, work is dropped and counted: the peer's timers will ask for it again.
const MAX_MAIL: usize = 8 << 20;
const MAX_RESENDS: usize = 1 << 18;

/// A peer's place in each stream's edges. It is small and dense, which link ids need not be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerIndex(pub u16);

impl PeerIndex {
    /// Stands for this node, or for a link that is no neighbour's.
    pub const NONE: Self = Self(u16::MAX);

    #[inline]
    pub fn index(self) -> usize {
        self.0.into()
    }
}

pub struct Peer {
    pub link: LinkId,
    pub role: Role,
    /// For a gateway whose cluster imports only some subjects: that cluster, and its filter.
    filter: Option<(u32, Filter)>,
    pub rtt: Duration,
    /// One turn's frames for a peer that keeps up. Their cursors have moved already, so sending
    /// them reads retention in order and touches no stream.
    pub fresh: VecDeque<(Ticket, Position)>,
    fresh_at: Tick,
    /// The streams that have frames past their cursor, served in turn.
    pub ready: VecDeque<Slot>,
    /// Frames that were lost, came late or were asked for. They go first.
    pub resends: VecDeque<(Slot, Range<u64>)>,
    /// Streams whose head has moved, announced as the budget allows.
    pub announcements: VecDeque<Slot>,
    /// Streams to announce at once, and whether with an introduction.
    pub news: VecDeque<(Slot, bool)>,
    /// Signals, encoded.
    pub mail: Vec<u8>,
    /// Frames that it has asked for again, on the scale of twice the frames retained so far.
    pub repair_spent: u64,
    /// How often it has lately announced what it then withheld, or was slow to bring.
    pub strikes: u8,
    /// The stream that it introduced last.
    pub last_introduced: Option<u64>,
    is_awake: bool,
}

impl Peer {
    pub fn new(link: LinkId, role: Role, filter: Option<(u32, Filter)>, rtt: Duration) -> Self {
        Self {
            link,
            role,
            filter,
            rtt,
            fresh: VecDeque::new(),
            fresh_at: Tick::ZERO,
            ready: VecDeque::new(),
            resends: VecDeque::new(),
            announcements: VecDeque::new(),
            news: VecDeque::new(),
            mail: Vec::new(),
            repair_spent: 0,
            strikes: 0,
            last_introduced: None,
            is_awake: false,
        }
    }

    /// The filter for a stream of cluster `home`. A cluster's own streams may find their way back
    /// to it through a gateway, and must then be whole.
    #[inline]
    pub fn filter(&self, home: u32) -> Option<&Filter> {
        self.filter.as_ref().filter(|(own, _)| *own != home).map(|(_, filter)| filter)
    }

    /// Queues a frame as fresh, unless anything from an earlier turn still waits.
    #[inline]
    pub fn try_fresh(&mut self, now: Tick, ticket: Ticket, position: Position) -> bool {
        let keeps_up = self.ready.is_empty() && (self.fresh_at == now || self.fresh.is_empty());
        if keeps_up {
            self.fresh_at = now;
            self.fresh.push_back((ticket, position));
        }
        keeps_up
    }

    #[inline]
    pub fn queue_len(&self) -> usize {
        self.resends.len() + self.fresh.len() + self.ready.len()
    }

    pub fn resend(&mut self, cx: &mut Context, slot: Slot, seqs: Range<u64>) {
        let has_room = self.resends.len() < MAX_RESENDS;
        match self.resends.back_mut() {
            // A frame that was cut across two lost packets is reported twice.
            Some((last, range))
                if *last == slot && (range.start..=range.end).contains(&seqs.start) =>
            {
                range.end = range.end.max(seqs.end);
            }
            _ if has_room => self.resends.push_back((slot, seqs)),
            _ => cx.counters.broadcast_drops.over_budget += 1,
        }
    }
}

#[derive(Default)]
pub struct Peers {
    peers: Vec<Option<Peer>>,
    by_link: Vec<PeerIndex>,
    /// The peers that have been given work since their links were last woken.
    awake: Vec<PeerIndex>,
    pub members: usize,
}

impl Peers {
    pub fn insert(&mut self, peer: Peer) -> PeerIndex {
        let index = self.peers.iter().position(Option::is_none).unwrap_or_else(|| {
            self.peers.push(None);
            self.peers.len() - 1
        });
        if self.by_link.len() <= peer.link.index() {
            self.by_link.resize(peer.link.index() + 1, PeerIndex::NONE);
        }
        self.by_link[peer.link.index()] = PeerIndex(index as u16);
        self.members += usize::from(peer.role == Role::Member);
        self.peers[index] = Some(peer);
        PeerIndex(index as u16)
    }

    pub fn remove(&mut self, link: LinkId) -> Option<PeerIndex> {
        let index = std::mem::replace(self.by_link.get_mut(link.index())?, PeerIndex::NONE);
        let peer = self.peers.get_mut(index.index())?.take()?;
        self.members -= usize::from(peer.role == Role::Member);
        while self.peers.pop_if(|last| last.is_none()).is_some() {}
        Some(index)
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
        !self.awake.is_empty()
    }

    pub fn drain_awake(&mut self, mut wake: impl FnMut(LinkId)) {
        for index in self.awake.drain(..) {
            if let Some(Some(peer)) = self.peers.get_mut(index.index()) {
                peer.is_awake = false;
                wake(peer.link);
            }
        }
    }

    pub fn signal(&mut self, cx: &mut Context, to: PeerIndex, stream: u64, signal: Signal) {
        match self.wake(to) {
            Some(peer) if peer.mail.len() < MAX_MAIL => signal.write(stream, &mut peer.mail),
            Some(_) => cx.counters.broadcast_drops.over_budget += 1,
            None => {}
        }
    }
}
