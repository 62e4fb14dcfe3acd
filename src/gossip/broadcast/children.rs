//! The peers to which one stream is sent as it comes, and how far each has been sent it.

use std::ops::Range;

use smallvec::SmallVec;

use super::lag::Lag;
use super::peers::{PeerIndex, PeerSet, Peers};
use super::streams::Slot;
use crate::gossip::context::Context;
use crate::time::Tick;

#[derive(Clone, Copy)]
pub struct Child {
    pub peer: PeerIndex,
    /// The next frame to send. While the child is live it is the end of the log, and is not kept.
    pub cursor: u64,
    /// The first frame that it has a use for.
    pub from: u64,
    pub lag: Lag,
    /// Since when its cursor has kept falling off the end of retention.
    pub falling_since: Tick,
    /// Frames before the cursor that its filter left out, of which it has yet to be told.
    pub left_out: u64,
    /// Whether it is to be told of those even if no other frame follows.
    pub is_due: bool,
    /// Whether it has a filter and has caught up, so that it is woken only for frames that it wants.
    /// While it is not ready, it wants none from its cursor up to those that are unsifted.
    is_sifted: bool,
    /// Whether the stream is in the peer's ready queue.
    pub is_ready: bool,
}

/// The most frames with nothing in them that ride along with the next that has something.
pub const MAX_RIDING: u64 = 128;

impl Child {
    /// Whether what was left out must be sent by itself now, in a log that ends at `end`.
    #[inline]
    pub fn has_to_be_told(&self, end: u64) -> bool {
        if self.cursor < end {
            self.left_out > MAX_RIDING
        } else {
            self.left_out > 0 && self.is_due
        }
    }
}

#[derive(Default)]
#[repr(C)]
pub struct Children {
    /// Those that have been given everything, and take frames as they are. A new frame goes to them
    /// all at once, with no look at any.
    live: PeerSet,
    /// How many are not live, and how many of those are sifted for.
    by_cursor: u16,
    sifted: u16,
    /// In the order of their peers.
    all: SmallVec<[Child; 1]>,
    /// The first frame that has yet to be sifted, if there is one.
    pub unsifted: Option<u64>,
}

impl Children {
    #[inline]
    fn find(&self, peer: PeerIndex) -> Result<usize, usize> {
        self.all.binary_search_by_key(&peer, |child| child.peer)
    }

    pub fn contains(&self, peer: PeerIndex) -> bool {
        self.find(peer).is_ok()
    }

    #[inline]
    pub fn get_mut(&mut self, peer: PeerIndex) -> Option<&mut Child> {
        self.find(peer).ok().map(|index| &mut self.all[index])
    }

    /// Each child, and its cursor in a log that ends at `end`.
    #[inline]
    pub fn cursors(&self, end: u64) -> impl Iterator<Item = (PeerIndex, u64)> + Clone {
        let cursor = move |child: &Child| if self.is_live(child.peer) { end } else { child.cursor };
        self.all.iter().map(move |child| (child.peer, cursor(child)))
    }

    pub fn cursor(&self, peer: PeerIndex, end: u64) -> Option<u64> {
        self.find(peer)
            .ok()
            .map(|index| if self.is_live(peer) { end } else { self.all[index].cursor })
    }

    #[inline]
    fn is_live(&self, peer: PeerIndex) -> bool {
        self.live & peer.bit() != 0
    }

    fn set_live(&mut self, live: PeerSet) {
        self.live = live;
        self.by_cursor = self.all.len() as u16 - live.count_ones() as u16;
    }

    /// Adds a child, or moves its cursor, and puts the stream in line for it.
    pub fn insert(
        &mut self,
        peers: &mut Peers,
        slot: Slot,
        peer: PeerIndex,
        from: u64,
        cursor: u64,
    ) {
        let (lag, falling_since) = (Lag::default(), Tick::NEVER);
        let child = Child {
            peer,
            cursor,
            from,
            lag,
            falling_since,
            left_out: 0,
            is_due: false,
            is_sifted: false,
            is_ready: true,
        };
        let was_ready = match self.find(peer) {
            Ok(index) => {
                let old = self.all[index];
                self.sifted -= u16::from(old.is_sifted);
                self.all[index] = Child { lag: old.lag, falling_since: old.falling_since, ..child };
                old.is_ready
            }
            Err(index) => {
                self.all.insert(index, child);
                false
            }
        };
        self.set_live(self.live & !peer.bit());
        if !was_ready {
            peers.make_ready(peer, slot);
        }
    }

    pub fn remove(&mut self, peer: PeerIndex) {
        if let Ok(index) = self.find(peer) {
            self.sifted -= u16::from(self.all.remove(index).is_sifted);
            self.set_live(self.live & !peer.bit());
        }
    }

    /// Notes that a child has been sent everything, and makes it live if it takes frames as they are.
    pub fn catch_up(&mut self, peer: PeerIndex, is_unfiltered: bool) {
        if let Some(child) = self.get_mut(peer) {
            (child.lag, child.falling_since) = (Lag::default(), Tick::NEVER);
            let is_new = !is_unfiltered && !std::mem::replace(&mut child.is_sifted, true);
            self.sifted += u16::from(is_new);
            self.set_live(self.live | if is_unfiltered { peer.bit() } else { 0 });
        }
    }

    /// Puts the stream in line for a child that is sifted for, and wants nothing before frame `seq`.
    pub fn rouse(&mut self, peers: &mut Peers, slot: Slot, peer: PeerIndex, seq: u64) {
        if let Some(child) = self.get_mut(peer).filter(|child| child.is_sifted && !child.is_ready) {
            child.left_out += seq.saturating_sub(child.cursor);
            (child.cursor, child.is_ready) = (child.cursor.max(seq), true);
            peers.make_ready(peer, slot);
        }
    }

    /// Has a child told how far a stream that is sifted up to `end` has come without anything for it.
    pub fn tell_left_out(&mut self, peers: &mut Peers, slot: Slot, peer: PeerIndex, end: u64) {
        if let Some(child) =
            self.get_mut(peer).filter(|it| it.left_out > 0 || (it.is_sifted && it.cursor < end))
        {
            child.is_due = true;
            self.rouse(peers, slot, peer, end);
        }
    }

    /// Has the frames that a child has not been told of judged again.
    pub fn reconsider(&mut self, peers: &mut Peers, slot: Slot, peer: PeerIndex) {
        if let Some(child) =
            self.get_mut(peer).filter(|child| child.is_sifted || child.left_out > 0)
        {
            child.cursor -= std::mem::take(&mut child.left_out);
            self.rouse(peers, slot, peer, 0);
        }
    }

    /// Takes a frame beyond `end`, which only the peers in `eligible` may get live. Returns those
    /// that do, and puts the stream in line for the rest.
    #[inline(always)]
    pub fn extend(
        &mut self,
        peers: &mut Peers,
        slot: Slot,
        end: u64,
        eligible: PeerSet,
    ) -> PeerSet {
        if self.live & !eligible != 0 || self.by_cursor > 0 {
            self.queue_cursors(peers, slot, end, eligible);
        }
        self.live
    }

    #[inline(never)]
    fn queue_cursors(&mut self, peers: &mut Peers, slot: Slot, end: u64, eligible: PeerSet) {
        let (demoted, live) = (self.live & !eligible, self.live & eligible);
        if self.sifted > 0 && self.unsifted.is_none() {
            self.unsifted = Some(end);
            peers.unsifted.push(slot);
        }
        if demoted == 0 && self.by_cursor == self.sifted {
            return;
        }
        for child in self.all.iter_mut().filter(|it| live & it.peer.bit() == 0 && !it.is_sifted) {
            if demoted & child.peer.bit() != 0 {
                child.cursor = end;
            }
            if !std::mem::replace(&mut child.is_ready, true) {
                peers.make_ready(child.peer, slot);
            }
        }
        self.set_live(live);
    }

    /// Sends a frame that has filled a hole to the children whose cursors have passed it. The holder of
    /// a grant is also sent the frames up to `withheld_until`, among which pieces waited for it.
    pub fn fill(
        &self,
        cx: &mut Context,
        peers: &mut Peers,
        (slot, seqs, withheld_until): (Slot, Range<u64>, u64),
        from: PeerIndex,
    ) {
        for child in self.all.iter().filter(|child| child.peer != from && child.from < seqs.end) {
            if (self.is_live(child.peer) || seqs.start < child.cursor)
                && let Some(peer) = peers.wake(child.peer)
            {
                let is_holder = peer.holder().is_some();
                let end = if is_holder { withheld_until.min(child.cursor) } else { seqs.end };
                peer.queues.resends.push(cx, slot, seqs.start..end.max(seqs.end));
            }
        }
    }
}
