//! The lock-free step of the table: a small ring of words that is overwritten strictly in turn.
//!
//! The low bit of each word flips whenever the word is overwritten, so the place where those bits
//! change marks the oldest word. Every writer must swap that one word, which is why writers that
//! race always collide, and why the loser sees the winner's entry when it tries again.

use std::sync::atomic::{AtomicU64, Ordering};

const LAP: u64 = 1;
/// Whoever reads a word sees all the words that were written before it.
pub(super) const READ: Ordering = Ordering::Acquire;
pub(super) const SWAP: Ordering = Ordering::AcqRel;

/// An atomic word. Tests put a model checker's in place of the real one.
pub(super) trait Word {
    fn read(&self) -> u64;
    fn replace(&self, old: u64, new: u64) -> bool;
    fn before_retry() {}
}

impl Word for AtomicU64 {
    #[inline]
    fn read(&self) -> u64 {
        self.load(READ)
    }

    #[inline]
    fn replace(&self, old: u64, new: u64) -> bool {
        self.compare_exchange(old, new, SWAP, READ).is_ok()
    }
}

/// Holds the last `N` entries, and starts out with zeroes. An entry's low bit belongs to the
/// bucket: it is given as zero, and read back as anything.
#[repr(transparent)]
pub(super) struct Bucket<W, const N: usize>(pub [W; N]);

impl<W: Word, const N: usize> Bucket<W, N> {
    /// Whether any entry passes `test`.
    #[inline]
    pub fn any(&self, test: impl Fn(u64) -> bool) -> bool {
        self.0.iter().any(|word| test(word.read()))
    }

    /// Puts `entry` in place of the oldest, which it returns, unless an entry passes `is_same`.
    ///
    /// If none does at first, `prepare` runs before anything is written, and may call it off.
    #[inline]
    pub fn insert<E>(
        &self,
        entry: u64,
        is_same: impl Fn(u64) -> bool,
        prepare: impl FnOnce() -> Result<(), E>,
    ) -> Result<Option<u64>, E> {
        let mut vacancy = self.vacancy(&is_same);
        if vacancy.is_some() {
            prepare()?;
        }
        while let Some((word, oldest)) = vacancy {
            if word.replace(oldest, entry | !oldest & LAP) {
                return Ok(Some(oldest));
            }
            vacancy = self.vacancy(&is_same);
        }
        Ok(None)
    }

    /// The word to overwrite next and what it holds, unless an entry passes `is_same`.
    #[inline]
    fn vacancy(&self, is_same: impl Fn(u64) -> bool) -> Option<(&W, u64)> {
        loop {
            let place = self.guess_oldest();
            let oldest = self.0[place].read();
            let newest = self.0[(place + N - 1) % N].read();
            let laps_differ = (oldest ^ newest) & LAP != 0;
            if laps_differ != (place == 0) {
                // From here on no other word can change before this one does, so if it is then
                // swapped successfully, the search saw every entry.
                return (!self.any(is_same)).then_some((&self.0[place], oldest));
            }
            W::before_retry();
        }
    }

    /// Right unless another thread writes meanwhile.
    #[inline]
    fn guess_oldest(&self) -> usize {
        let lap = self.0[0].read() & LAP;
        self.0.partition_point(|word| word.read() & LAP == lap) % N
    }
}
