//! Which nodes there are and where, for a relay's lanes to look up. Lane 0 alone has the member list.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use super::handle::lock;
use super::{Change, Member, State, Watcher};
use crate::gossip::NodeId;

/// A copy of the member list, which is kept only once somebody has looked at it. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Atlas(Arc<Mutex<Known>>);

#[derive(Default)]
pub(crate) struct Known {
    watcher: Option<Watcher>,
    /// Of all clusters, with those that have left or failed.
    pub members: BTreeMap<NodeId, Arc<Member>>,
    /// It rises with each change.
    pub version: u64,
}

impl Atlas {
    /// The first look finds nothing: the list comes after lane 0's next turn.
    pub fn look(&self, state: Option<&State>) -> MutexGuard<'_, Known> {
        let mut known = lock(&self.0);
        if known.watcher.is_none() {
            known.watcher = state.map(|state| state.watch(Arc::new(|| {})));
        }
        while let Some(change) = known.watcher.as_mut().and_then(Watcher::poll) {
            match change {
                Change::Entry { .. } => continue,
                Change::Member(_, member) => _ = known.members.insert(member.id, member),
                Change::Forgotten(node) => _ = known.members.remove(&node),
                Change::Reset => known.members.clear(),
            }
            known.version += 1;
        }
        known
    }
}

impl std::fmt::Debug for Atlas {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Atlas").finish_non_exhaustive()
    }
}
