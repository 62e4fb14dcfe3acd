//! Keeps a node's resident memory close to what it uses.

use mimalloc::sys::{mi_option_allow_thp, mi_option_purge_delay};
use nix::sys::prctl;

use crate::admin::resident_bytes;

/// More than an idle node holds.
const BUSY_FROM_BYTES: usize = 32 << 20;
/// Growth between two looks, a tenth of a second apart, at which small pages cost too much time.
const FAST_GROWTH_BYTES: usize = 4 << 20;
/// With less than this for so many looks, a node has the memory that it needs.
const STILL_GROWTH_BYTES: usize = 128 << 10;
const STILL_LOOKS: u8 = 10;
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
/// eight idle shards take 50 MiB in place of 5. And the first touch of one stops its shard for up
/// to milliseconds, so a node that grows at a moderate pace does without them until it has settled.
#[derive(Default)]
pub struct Withheld {
    resident: usize,
    still_looks: u8,
}

impl Withheld {
    /// `None` if the kernel refuses, or if whoever started the process has ruled them out already.
    pub fn new() -> Option<Self> {
        let is_ours = !prctl::get_thp_disable().ok()? && prctl::set_thp_disable(true).is_ok();
        is_ours.then(Self::default)
    }

    /// Whether the process would now gain from huge pages. Ask ten times a second.
    pub fn is_outgrown(&mut self) -> bool {
        let Some(bytes) = resident_bytes() else { return true };
        let growth = bytes.saturating_sub(std::mem::replace(&mut self.resident, bytes));
        self.still_looks =
            if growth < STILL_GROWTH_BYTES { self.still_looks.saturating_add(1) } else { 0 };
        bytes > BUSY_FROM_BYTES && (growth > FAST_GROWTH_BYTES || self.still_looks >= STILL_LOOKS)
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        // A refusal costs only speed.
        let _ = prctl::set_thp_disable(false);
    }
}
