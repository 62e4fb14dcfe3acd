//! A dialler with the id of a peer that is linked already, from another address. Either the peer has
//! restarted there, or its data directory has been copied. Only in the second case does it still answer.

use std::net::SocketAddr;
use std::time::Duration;

use super::handshake::Dialler;
use super::{LinkId, Links};
use crate::gossip::{NodeId, Role};
use crate::time::Tick;

/// How long the peer has to answer, beside two round trips.
pub const PATIENCE: Duration = Duration::from_millis(40);

/// What is known of the peer that had the id first.
pub enum Namesake {
    /// Nothing yet. The dialler will ask again.
    Unheard,
    Gone,
    Alive(SocketAddr),
}

/// Why one of two nodes is refused.
pub fn cloned(id: NodeId, first: SocketAddr, second: SocketAddr) -> String {
    format!(
        "two running nodes have the id {id}, at {first} and at {second}: one has a copy of the other's \
         data directory, so delete node.key there and restart it"
    )
}

impl Links {
    /// A link to another life of the dialler, if that is in another place.
    pub(super) fn namesake(
        &self,
        dialler: &Dialler,
        role: Role,
        from: SocketAddr,
    ) -> Option<LinkId> {
        (0..self.slots.len() as u16).map(LinkId).find(|id| {
            self.get(*id).is_some_and(|link| {
                (link.peer.id, link.peer.role) == (dialler.id, role)
                    && link.hello.incarnation != dialler.hello.incarnation
                    && (link.hello.address, link.seen_at.ip()) != (dialler.hello.address, from.ip())
            })
        })
    }

    /// Pings the peer when `rival`, an incarnation, first claims its id, and later gives the outcome.
    pub(super) fn challenge(&mut self, now: Tick, id: LinkId, rival: u64) -> Namesake {
        self.wake(id);
        let Some(link) = self.get_mut(id) else { return Namesake::Gone };
        let Some((_, since)) = link.challenged.filter(|(by, _)| *by == rival) else {
            link.challenged = Some((rival, now));
            link.channel.ping();
            return Namesake::Unheard;
        };
        if link.channel.heard_at() > since + link.rtt() / 2 {
            Namesake::Alive(link.peer.address)
        } else if now - since >= PATIENCE + 2 * link.rtt() {
            Namesake::Gone
        } else {
            Namesake::Unheard
        }
    }
}
