//! A stored item, and the rules for replacing it.

use super::Item;
use super::item::Signed;
use super::krpc::Refusal;
use super::store::Stored;
use crate::time::Tick;

#[derive(Clone, Debug)]
pub(super) struct Shelved {
    pub item: Item,
    pub expires: Tick,
}

impl Shelved {
    pub fn current(&self, now: Tick) -> Option<&Item> {
        (self.expires > now).then_some(&self.item)
    }

    /// Takes `new` if it is newer, or renews what is here if it is the same.
    pub fn replace(
        &mut self,
        now: Tick,
        new: &Self,
        cas: Option<i64>,
        may_grow: bool,
    ) -> Result<(), Refusal> {
        if let Some(held) = self.current(now).filter(|held| held.signed().is_some()) {
            // A put whose acknowledgement was lost comes again with the same `cas`.
            let repeated = *held == new.item;
            if !repeated && cas.is_some_and(|cas| Some(cas) != held.seq()) {
                return Err(Refusal::CAS_MISMATCH);
            }
            let renewed = new.item.seq() == held.seq() && new.item.encoded() == held.encoded();
            if !renewed && new.item.seq() <= held.seq() {
                return Err(Refusal::OLD_SEQ);
            }
        }
        if !may_grow && new.heap_bytes() > self.heap_bytes() {
            return Err(Refusal::FULL);
        }
        self.clone_from(new);
        Ok(())
    }
}

impl Stored for Shelved {
    fn heap_bytes(&self) -> usize {
        let signed = self.item.signed().map_or(0, |signed| size_of::<Signed>() + signed.salt.len());
        // A quarter more, for the allocator's rounding.
        (self.item.encoded().len() + signed) * 5 / 4
    }

    fn retain(&mut self, now: Tick) -> bool {
        self.current(now).is_some()
    }
}
