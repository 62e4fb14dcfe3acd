//! Random walks: those that place a joiner, and those that carry a shuffle.

use rand::seq::{IndexedRandom, IteratorRandom};

use super::message::{Contact, MAX_ITEMS, Message, Trail};
use super::{Membership, Net, Purpose, contact};
use crate::gossip::link::LinkId;
use crate::gossip::{DownReason, NodeId};

impl Membership {
    pub(super) fn handle_join(&mut self, net: &mut Net<'_>, link: LinkId, room: u8) {
        let Some(joiner) = net.links.get(link).map(|link| contact(net.cx, &link.peer, true)) else {
            return;
        };
        if self.take_errand(link).is_none() {
            return;
        }
        let is_accepted = match self.member(joiner.id) {
            Some(_) => self.supersedes(net, link),
            None => self.room(net.cx, Some(joiner.id)) > 0,
        };
        // Past joiners lead, since the joiner starts its other walks from the first.
        let mut contacts = self.joiners.sample(net.cx, MAX_ITEMS / 2);
        contacts.extend(self.sample(net, MAX_ITEMS - contacts.len()));
        self.joiners.insert(net.cx, &joiner);
        self.send(net, link, &Message::Welcome { is_accepted, contacts });
        if is_accepted {
            self.admit(net, link, None);
        } else {
            self.part(net, link, DownReason::Evicted, None);
        }
        // A walk brings two neighbours: the node where it ends, and the one which that evicts.
        if !is_accepted || room > 2 {
            self.walk(net, link, net.cx.config.walk_ttl, joiner);
        }
    }

    pub(super) fn handle_welcome(
        &mut self,
        net: &mut Net<'_>,
        link: LinkId,
        is_accepted: bool,
        contacts: &[Contact],
    ) {
        if !self.errands.iter().any(|errand| errand.link == link && errand.purpose == Purpose::Join)
        {
            return;
        }
        if is_accepted {
            self.handle_accept(net, link, None);
        } else {
            self.take_errand(link);
        }
        self.search.welcomed(net.cx);
        contacts.iter().for_each(|contact| self.remember(net, contact));
        let strangers: Vec<_> =
            contacts.iter().filter(|contact| self.is_stranger(net, contact)).collect();
        let walks = (self.room(net.cx, None) / 2).saturating_sub(1);
        for start in strangers.into_iter().take(walks) {
            self.dial(net, Purpose::Walk, start.address, Some(start.id));
        }
    }

    /// Passes a joiner's walk on, or ends it here. It runs its full length even past free places.
    pub(super) fn walk(&mut self, net: &mut Net<'_>, from: LinkId, ttl: u8, joiner: Contact) {
        self.remember(net, &joiner);
        match self.next_step(net, from, joiner.id).filter(|_| ttl > 0) {
            Some(next) => self.send(
                net,
                next,
                &Message::ForwardJoin { ttl: ttl.min(MAX_ITEMS as u8) - 1, joiner },
            ),
            // A view of one cannot be split: its only neighbour would be traded for the joiner.
            None if net.cx.config.active_view == 1 && !self.active.is_empty() => {}
            None if self.is_stranger(net, &joiner) => {
                self.dial(net, Purpose::Adopt, joiner.address, Some(joiner.id));
            }
            None => {}
        }
    }

    fn next_step(&self, net: &mut Net<'_>, from: LinkId, walker: NodeId) -> Option<LinkId> {
        let walker = self.member(walker);
        let onward = self.active.iter().filter(|link| **link != from && Some(**link) != walker);
        onward.copied().choose(&mut net.cx.rng)
    }

    /// This node, a couple of its neighbours, and spare peers.
    fn sample(&self, net: &mut Net<'_>, count: usize) -> Vec<Contact> {
        let neighbors: Vec<_> = self.active.sample(&mut net.cx.rng, count / 3).collect();
        let mut contacts = vec![self.own_contact(net)];
        contacts
            .extend(neighbors.into_iter().filter_map(|link| self.contact_of(net.cx, *link, false)));
        contacts.extend(self.passive.sample(net.cx, count.saturating_sub(contacts.len())));
        contacts
    }

    pub(super) fn shuffle(&mut self, net: &mut Net<'_>) {
        if let Some(next) = self.next_step(net, LinkId::NONE, net.cx.id) {
            let contacts = self.sample(net, net.cx.config.shuffle_size);
            self.send(
                net,
                next,
                &Message::Shuffle {
                    ttl: net.cx.config.walk_ttl - 1,
                    trail: Trail::new(),
                    contacts,
                },
            );
        }
    }

    /// The reply retraces the walk, which spares a handshake between its two ends.
    pub(super) fn handle_shuffle(
        &mut self,
        net: &mut Net<'_>,
        from: LinkId,
        ttl: u8,
        mut trail: Trail,
        contacts: Vec<Contact>,
    ) {
        let walker = contacts.first().map_or(net.cx.id, |first| first.id);
        if let Some(next) =
            self.next_step(net, from, walker).filter(|_| ttl > 0 && trail.len() < MAX_ITEMS)
        {
            trail.push(net.links.token(from));
            return self.send(net, next, &Message::Shuffle { ttl: ttl - 1, trail, contacts });
        }
        let reply = Message::ShuffleReply { trail, contacts: self.sample(net, contacts.len()) };
        self.send(net, from, &reply);
        contacts.iter().for_each(|contact| self.remember(net, contact));
    }

    pub(super) fn handle_shuffle_reply(
        &mut self,
        net: &mut Net<'_>,
        mut trail: Trail,
        contacts: Vec<Contact>,
    ) {
        match trail.pop().map(|token| net.links.by_token(token)) {
            Some(Some(back)) if self.active.contains(&back) => {
                self.send(net, back, &Message::ShuffleReply { trail, contacts });
            }
            _ => contacts.iter().for_each(|contact| self.remember(net, contact)),
        }
    }
}
