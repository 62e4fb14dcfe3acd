//! Who may link: the keys and grants that this node holds, and its bans.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Link;
use super::handshake::{Credential, Initiation};
use crate::gossip::{Ban, ClusterKey, Grant, Keys, NodeId, Role};

#[derive(Default)]
pub struct Admission {
    /// Those of grants come last.
    credentials: Vec<Credential>,
    is_keyless: bool,
    bans: Vec<Ban>,
}

impl Admission {
    pub fn set_keys(&mut self, keys: &Keys) {
        self.is_keyless = keys.cluster.is_empty();
        let no_secret = self.is_keyless.then(|| ClusterKey::from_secret([0; 32]));
        let members = keys.cluster.keys().iter().chain(&no_secret).map(|key| (key, Role::Member));
        let gateways = keys.gateway.keys().iter().map(|key| (key, Role::Gateway));
        self.credentials =
            members.chain(gateways).map(|(key, role)| Credential::new(key, role)).collect();
        for grant in &keys.grants {
            let holders = grant.keys.keys().iter().map(|key| Credential::of_grant(key, grant));
            self.credentials.extend(holders);
        }
    }

    pub fn set_bans(&mut self, bans: &[Ban]) {
        self.bans = bans.to_vec();
    }

    pub(super) fn for_dialling(&self, role: Role) -> Option<&Credential> {
        self.credentials.iter().find(|each| each.role == role && each.grant.is_none())
    }

    pub(super) fn for_answering(&self, initiation: &Initiation<'_>) -> Option<&Credential> {
        self.credentials.iter().find(|each| initiation.is_from_holder_of(each))
    }

    /// Each grant, once for each of its keys.
    pub fn grants(&self) -> impl Iterator<Item = &Arc<Grant>> {
        self.credentials.iter().rev().map_while(|each| each.grant.as_ref())
    }

    /// Whether a link to this address, and to this node if it is known, is permitted.
    pub fn allows(&self, peer: Option<NodeId>, address: SocketAddr) -> bool {
        let is_banned = |ban: &Ban| match *ban {
            Ban::Node(id) => Some(id) == peer,
            Ban::Address(ip) => ip == address.ip(),
        };
        (address.ip().is_loopback() || !self.is_keyless) && !self.bans.iter().any(is_banned)
    }

    /// Whether the key that `link` rests on is still held, on the same terms.
    pub fn holds_key_of(&self, link: &Link) -> bool {
        let terms = (link.key, link.peer.role, link.grant());
        self.credentials.iter().any(|each| (each.key, each.role, each.grant.as_ref()) == terms)
    }

    /// Whether `link` rests on the key that this node dials with.
    pub fn prefers_key_of(&self, link: &Link) -> bool {
        self.for_dialling(link.peer.role).is_some_and(|first| first.key == link.key)
    }
}
