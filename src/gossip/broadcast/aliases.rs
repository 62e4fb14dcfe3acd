//! Which of this node's streams each of a peer's aliases stands for.

use hashbrown::HashMap;

use super::streams::Slot;

/// Aliases below this, and below four times the number introduced, are looked up by index.
const ALWAYS_DENSE: usize = 1024;
const NONE: Slot = Slot::MAX;

/// A peer's aliases are its own slots, so they are mostly small. A large one goes into a map, and so
/// never sizes an allocation.
#[derive(Default)]
pub struct Aliases {
    dense: Vec<Slot>,
    /// Only ever probed, so its order cannot steer a simulation.
    sparse: Option<Box<HashMap<Slot, Slot, ahash::RandomState>>>,
    len: usize,
}

impl Aliases {
    #[inline(always)]
    pub fn get(&self, alias: Slot) -> Option<Slot> {
        match self.dense.get(alias as usize) {
            Some(&slot) if slot != NONE => Some(slot),
            _ => self.sparse.as_ref()?.get(&alias).copied(),
        }
    }

    pub fn insert(&mut self, alias: Slot, slot: Slot) {
        self.get(alias).into_iter().for_each(|old| self.remove(alias, old));
        self.len += 1;
        if (alias as usize) < ALWAYS_DENSE.max(4 * self.len).max(self.dense.len()) {
            self.dense.resize(self.dense.len().max(alias as usize + 1), NONE);
            self.dense[alias as usize] = slot;
        } else {
            self.sparse.get_or_insert_default().insert(alias, slot);
        }
    }

    /// Forgets an alias, unless it has come to stand for another stream than `slot`.
    pub fn remove(&mut self, alias: Slot, slot: Slot) {
        if self.get(alias) == Some(slot) {
            self.len -= 1;
            self.dense.get_mut(alias as usize).into_iter().for_each(|place| *place = NONE);
            self.sparse.iter_mut().for_each(|sparse| _ = sparse.remove(&alias));
        }
    }
}
