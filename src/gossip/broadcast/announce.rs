//! Telling peers which streams exist and how far they have come.

use super::Broadcast;
use super::peers::PeerIndex;
use super::signal::{Introduction, Signal, Way};
use super::stream::Slot;
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::gossip::link::frame::protocol;
use crate::gossip::link::{Link, LinkId, MAX_CONTROL};
use crate::time::Tick;

/// Heads that each peer is told in one interval, however little data there is.
const MIN_HEADS: usize = 6;
/// About what one head takes on the wire.
const HEAD_COST: f64 = 15.0;

impl Broadcast {
    /// Sends the heads that have moved, oldest first, as far as the budget goes. Eager links lose
    /// nothing, so announcements only matter when a tree breaks and need not keep pace with data.
    pub(super) fn announce(&mut self, cx: &mut Context) {
        let budget =
            std::mem::take(&mut self.unannounced) as f64 * cx.config.announce_share / HEAD_COST;
        let each = (budget as usize / self.peers.members.max(1)).max(MIN_HEADS);
        self.announce_at = Tick::NEVER;
        for index in self.peers.indices() {
            for _ in 0..each {
                let Some(slot) =
                    self.peers.get_mut(index).and_then(|peer| peer.announcements.pop_front())
                else {
                    break;
                };
                let Some(stream) = self.streams.get_mut(slot) else { continue };
                let edge = stream.edge(index);
                edge.is_announcing = false;
                if edge.is_eager {
                    self.tell_untold(cx, index, slot);
                } else if self.is_worth_telling(slot, index) {
                    self.tell_head(cx, index, slot, false);
                }
            }
            if self.peers.get(index).is_some_and(|peer| !peer.announcements.is_empty()) {
                self.announce_at = cx.now + cx.config.announce_interval;
            }
        }
    }

    /// A peer that is known to be as far along, by as good a way, has no use for this node's head.
    fn is_worth_telling(&self, slot: Slot, index: PeerIndex) -> bool {
        let stream = &self.streams[slot];
        let offered = Way { hops: stream.way.hops.saturating_add(1), ..stream.way };
        let edge = &stream.edges[index.index()];
        edge.their_end < stream.window.end() || offered.is_better_than(edge.their_way)
    }

    /// Has a stream announced at once to every peer but its parent.
    pub(super) fn spread_news(&mut self, slot: Slot, is_new: bool) {
        let parent = self.streams[slot].parent;
        for index in self.peers.indices().filter(|index| Some(*index) != parent) {
            self.tell_soon(index, slot, is_new);
        }
    }

    pub(super) fn tell_soon(&mut self, index: PeerIndex, slot: Slot, with_introduction: bool) {
        let limit = 4 * self.streams.end() as usize;
        if let Some(peer) = self.peers.wake(index).filter(|peer| peer.news.len() < limit) {
            peer.news.push_back((slot, with_introduction));
        }
    }

    /// Whether a peer may have a stream. A filtering cluster has only parts of what it imports, so
    /// it passes none of that on.
    pub(super) fn may_export(&self, slot: Slot, index: PeerIndex) -> bool {
        self.peers
            .get(index)
            .is_some_and(|peer| peer.role == Role::Member || !self.is_partial(slot))
    }

    fn tell_head(
        &mut self,
        cx: &mut Context,
        index: PeerIndex,
        slot: Slot,
        with_introduction: bool,
    ) {
        let Some(stream) = self
            .streams
            .get(slot)
            .filter(|stream| !stream.is_flood && self.may_export(slot, index))
        else {
            return;
        };
        if with_introduction {
            let silence = self.memory.saturating_sub(stream.forget_at - cx.now);
            let age = stream.learned.1 + (cx.now - stream.learned.0);
            let introduction = Introduction {
                origin: stream.origin,
                home: stream.home,
                age,
                silence,
                head: stream.head,
            };
            self.peers.signal(cx, index, stream.id, Signal::Introduce(introduction));
        }
        self.peers.signal(
            cx,
            index,
            stream.id,
            Signal::Head { end: stream.window.end(), way: stream.way },
        );
    }

    /// Hands a link the signals that it has room for, and takes the frames that it lost.
    #[inline]
    pub fn exchange(&mut self, cx: &mut Context, id: LinkId, link: &mut Link) {
        let index = self.peers.of_link(id);
        link.channel.offered_window =
            self.screening.as_ref().map_or(link.full_window, |each| each.window(link.full_window));
        let lost = link.channel.recovery.lost.drain(..);
        let Some(peer) = self.peers.get_mut(index) else { return };
        peer.rtt = link.channel.recovery.rtt.smoothed();
        for ticket in lost {
            peer.resend(cx, ticket.stream, ticket.seqs());
        }

        let mut sent = 0;
        while let Some(peer) = self.peers.get_mut(index) {
            let mail = &peer.mail[sent..];
            if mail.len() < MAX_CONTROL
                && let Some((slot, with_introduction)) = peer.news.pop_front()
            {
                self.tell_head(cx, index, slot, with_introduction);
            } else if mail.is_empty() || !link.channel.control.has_room() {
                peer.mail.drain(..sent);
                return;
            } else {
                let len = whole_signals(mail);
                link.channel.control.push(protocol::TREE, &mail[..len]);
                sent += len;
            }
        }
    }
}

/// The length of as many signals as fit one control message.
fn whole_signals(mail: &[u8]) -> usize {
    let ends =
        std::iter::successors(Some(0), |end| mail.get(*end).map(|len| end + 1 + usize::from(*len)));
    ends.take_while(|end| *end <= MAX_CONTROL).last().unwrap_or_default()
}
