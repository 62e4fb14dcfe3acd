//! Keeps a node's resident memory close to what it uses.

use mimalloc::sys::{mi_option_allow_thp, mi_option_purge_delay};
use nix::sys::prctl;

use crate::admin::resident_bytes;

/// More than an idle node holds.
const BUSY_FROM_BYTES: usize = 32 << 20;
/// Long enough for a busy path to take back what it has just freed.
const PURGE_DELAY_MILLIS: libc::c_long = 10;

/// Has the allocator return freed memory soon, even if that splits a huge page. Left for seconds, it
/// is reused for long-lived pages that fill little of it, and resident memory creeps up.
pub fn purge_promptly() {
    mimalloc::option_set(mi_option_purge_delay, PURGE_DELAY_MILLIS);
    mimalloc::option_set(mi_option_allow_thp, 1);
}

/// Returns what is due. By itself the allocator looks only when more is freed.
pub fn purge() {
    mimalloc::collect(false);
}

/// Keeps the process off huge pages until it is dropped.
///
/// The allocator asks for huge pages. They spare a busy node page faults and TLB misses in retention
/// and the key table. But on them each sparsely used table is resident 2 MiB at a time, which makes
/// eight idle shards take 50 MiB in place of 5.
pub struct Withheld(());

impl Withheld {
    /// `None` if the kernel refuses, or if whoever started the process has ruled them out already.
    pub fn new() -> Option<Self> {
        let is_ours = !prctl::get_thp_disable().ok()? && prctl::set_thp_disable(true).is_ok();
        is_ours.then(|| Self(()))
    }

    /// Whether the process has grown enough to gain from huge pages.
    pub fn is_outgrown(&self) -> bool {
        resident_bytes().is_none_or(|bytes| bytes > BUSY_FROM_BYTES)
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        // A refusal costs only speed.
        let _ = prctl::set_thp_disable(false);
    }
}
