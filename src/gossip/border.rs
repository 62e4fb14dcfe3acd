//! What may cross a gateway link, in each direction.

use std::sync::Arc;

use super::broadcast::home_of;
use super::filter::Filter;
use super::subject::RESERVED_PREFIX;
use super::{Grant, NodeId, Subjects, replies};

/// The terms of one gateway link, which its handshake has settled.
#[derive(Debug)]
pub(crate) struct Border {
    /// The peer, and a hash of its cluster's name.
    pub peer: NodeId,
    pub home: u32,
    /// Whether the peer is a lone leaf, whose streams are all its own.
    pub is_lone: bool,
    /// What the peer is sent: what it imports and may read, and the answers to its requests.
    pub outward: Filter,
    /// What this cluster imports, and the answers to its requests.
    pub inward: Filter,
    /// What the peer links under, if it is not trusted.
    pub grant: Option<Arc<Grant>>,
    /// Whether this node links under a grant of the peer's.
    pub is_grantor: bool,
    /// Whether the peer follows interest, and whether this node does.
    pub peer_follows: bool,
    pub is_follower: bool,
    /// Covers all that the peer may publish.
    pub exports: Subjects,
}

impl Border {
    /// Each side is a cluster's name and what it imports.
    pub fn new(
        (own_cluster, own_import): (&str, &Filter),
        (peer, cluster, import): (NodeId, &str, &Filter),
        grant: Option<Arc<Grant>>,
        is_grantor: bool,
    ) -> Self {
        let home = home_of(cluster);
        let (outward, exports) = match &grant {
            None => (import.clone(), Subjects::all()),
            Some(grant) => (import.intersect(&grant.import), grant.export.summary()),
        };
        Self {
            peer,
            home,
            is_lone: cluster == super::lone_cluster(peer),
            outward: outward.with_answers(home),
            inward: own_import.clone().with_answers(home_of(own_cluster)),
            grant,
            is_grantor,
            peer_follows: false,
            is_follower: false,
            exports,
        }
    }

    /// Whether the peer is sent less than everything, or may come to be.
    pub fn is_filtered(&self) -> bool {
        self.grant.is_some() || self.peer_follows || !self.outward.takes_everything()
    }

    /// Whether what the peer sends must be read before it is taken.
    pub fn is_guarded(&self) -> bool {
        self.grant.is_some() || !self.inward.takes_everything()
    }

    /// Whether the peer may publish on a subject.
    pub fn may_publish(&self, subject: &[u8]) -> bool {
        self.grant.as_ref().is_none_or(|grant| {
            grant.export.takes(subject) && !subject.starts_with(RESERVED_PREFIX.as_bytes())
        })
    }

    /// As much of a stream's summary as the peer may know.
    pub fn clip(&self, subjects: &Subjects) -> Subjects {
        let patterns = subjects.iter().map(|pattern| pattern.as_bytes().to_vec());
        let mut clipped = Filter::only(patterns).intersect(&self.outward).summary();
        clipped.merge(&replies::inboxes(subjects));
        clipped
    }
}
