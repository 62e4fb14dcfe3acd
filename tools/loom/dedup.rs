//! Checks a row of the table of keys against the interleavings and stale reads that the memory
//! model allows: all of them for one key, and those of a few preemptions for more.

#[path = "../../src/dedup/bucket.rs"]
mod bucket;

use std::convert::Infallible;

use loom::sync::Arc;
use loom::sync::atomic::AtomicU64;
use loom::thread;

use bucket::{Bucket, READ, SWAP, Word};

impl Word for AtomicU64 {
    fn read(&self) -> u64 {
        self.load(READ)
    }

    fn replace(&self, old: u64, new: u64) -> bool {
        self.compare_exchange(old, new, SWAP, READ).is_ok()
    }

    /// Without this the model would let a thread read the same stale value for ever.
    fn before_retry() {
        thread::yield_now();
    }
}

type Model = Bucket<AtomicU64, 3>;

/// The key that `key` pushed out, or `None` if it was held already.
fn insert(bucket: &Model, key: u64) -> Option<u64> {
    let Ok(oldest) = bucket.insert(key << 1, |held| held >> 1 == key, || Ok::<(), Infallible>(()));
    oldest.map(|oldest| oldest >> 1)
}

/// Races a thread for each list of keys, from each place in the ring, and checks that every key
/// has one winner, that each winner pushes out one of the oldest keys, and that all keys stay.
fn race(lists: &'static [&'static [u64]], preemptions: Option<usize>) {
    for earlier in 3..6 {
        let mut model = loom::model::Builder::new();
        model.preemption_bound = preemptions;
        model.check(move || {
            let bucket = Arc::new(Bucket([(); 3].map(|()| AtomicU64::new(0))));
            assert!((100..100 + earlier).all(|key| insert(&bucket, key).is_some()));
            let spawn = |keys: &'static [u64]| {
                let bucket = bucket.clone();
                let win = move |key: &u64| Some((*key, insert(&bucket, *key)?));
                thread::spawn(move || keys.iter().filter_map(win).collect::<Vec<_>>())
            };
            let threads: Vec<_> = lists.iter().copied().map(spawn).collect();
            let wins = threads.into_iter().flat_map(|thread| thread.join().unwrap());
            let (mut won, mut evicted): (Vec<_>, Vec<_>) = wins.unzip();
            let mut keys = lists.concat();
            [&mut won, &mut evicted, &mut keys].into_iter().for_each(|list| list.sort_unstable());
            keys.dedup();
            assert_eq!(won, keys);
            assert!(evicted.into_iter().eq((97 + earlier..).take(keys.len())));
            assert!(keys.iter().all(|key| bucket.any(|held| held >> 1 == *key)));
        });
    }
}

#[test]
fn two_threads_with_one_key_have_one_winner() {
    race(&[&[1], &[1]], None);
}

#[test]
fn a_key_has_one_winner_while_other_keys_turn_the_ring() {
    race(&[&[1], &[2, 3, 1]], Some(3));
    race(&[&[1, 2], &[2, 1]], Some(3));
}

#[test]
fn three_threads_have_one_winner_for_each_key() {
    race(&[&[1], &[1], &[2]], Some(1));
}
