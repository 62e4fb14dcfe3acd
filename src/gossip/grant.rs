//! Grants: gateway keys for clusters that are not trusted.

use std::num::NonZeroU64;

use super::filter::Filter;
use super::{Keyring, NodeId};
use crate::quota::Quota;
use crate::settings::choice;

/// The streams that a grant may have on a lane, for each node that it may link.
const STREAMS_PER_NODE: usize = 4;

/// What the holders of some keys may do.
#[derive(Debug, PartialEq, Eq)]
pub struct Grant {
    /// The cluster as which they link, unless they are lone leaves.
    pub cluster: String,
    pub(crate) keys: Keyring,
    pub(crate) import: Filter,
    pub(crate) export: Filter,
    /// Of all that they send to this node, and of what each is sent.
    pub(crate) bytes: Option<Quota>,
    /// How many of them may be linked to this node.
    pub max_nodes: usize,
    /// What one cluster of them may hold in retained values, and as much again in members and interest.
    pub max_stored: usize,
}

impl Grant {
    /// The default of [`Grant::max_nodes`].
    pub const MAX_NODES: usize = 1000;

    /// A grant to read what `import` covers, and to publish what `export` does.
    pub fn new(cluster: &str, keys: Keyring, import: &[String], export: &[String]) -> Self {
        let only = |all: &[String]| Filter::only(all.iter().map(|it| it.clone().into_bytes()));
        Self {
            cluster: cluster.to_owned(),
            keys,
            import: only(import),
            export: only(export),
            bytes: None,
            max_nodes: Self::MAX_NODES,
            max_stored: 32 << 20,
        }
    }

    /// The same with a quota of bytes a second.
    pub fn with_rate(self, bytes: Option<NonZeroU64>) -> Self {
        Self { bytes: bytes.map(Quota::new), ..self }
    }

    pub(crate) fn max_streams(&self) -> usize {
        self.max_nodes.saturating_mul(STREAMS_PER_NODE)
    }
}

/// The cluster of a leaf that has been given none. No other node can claim it.
pub fn lone_cluster(id: NodeId) -> String {
    format!("leaf-{id}")
}

choice! {
    /// What the holder of a grant has tried, and been refused.
    pub enum Denial {
        /// To publish outside its export.
        Export = "export",
        /// To speak as another cluster or node.
        Identity = "identity",
        /// To have a say in another cluster's stream.
        Stream = "stream",
        /// To use more bandwidth, nodes, streams or memory than it may.
        Quota = "quota",
    }
}
