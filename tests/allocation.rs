//! A relay that forwards steadily does not allocate. This program counts with an allocator of its
//! own, so it holds no other test.
#![allow(unsafe_code)]

pub mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use bruit::io::Backend;
use bruit::settings::Size;
use bruit::{Config, Event, Message, Node};
use nix::unistd::gettid;
use support::{PATIENCE, wait_until};

/// Enough to wrap the relay's retention buffer.
const ROUND: usize = 96_000;
const BATCH: usize = 1000;
/// When the scheduler holds a peer up, a link's queues reach new high-water marks. Anything that
/// allocates for each batch or each block of retention does so about a hundred times in a round.
const MAX_GROWTHS: u64 = 16;

static WATCHED_THREAD: AtomicI32 = AtomicI32::new(0);
static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if gettid().as_raw() == WATCHED_THREAD.load(Relaxed) {
            ALLOCATIONS.fetch_add(1, Relaxed);
        }
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn config(io: Backend) -> Config {
    let mut config = Config::ephemeral();
    config.io.io = io;
    config.gossip.lanes = 1;
    config.gossip.shuffle_interval = Duration::from_secs(3600);
    config
}

fn only_shard_thread() -> Option<i32> {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter(|thread| {
        let name = std::fs::read_to_string(thread.path().join("comm"));
        name.is_ok_and(|name| name.starts_with("bruit-shard"))
    });
    match &threads.collect::<Vec<_>>()[..] {
        [thread] => thread.file_name().to_str()?.parse().ok(),
        _ => None,
    }
}

#[test]
fn steady_forwarding_allocates_nothing() {
    for io in [Backend::Auto, Backend::Epoll] {
        let mut relay = config(io);
        (relay.gossip.retention_bytes, relay.gossip.max_payload) = (Size::mib(4), Size::kib(64));
        let relay = Node::start(relay).unwrap();
        WATCHED_THREAD.store(support::wait_for("the relay's shard", only_shard_thread), Relaxed);
        let [source, first, second] = [(); 3].map(|()| {
            let mut config = config(io);
            config.node.seed.push(relay.addresses().listen.into());
            config.gossip.active_view = 1;
            Node::start(config).unwrap()
        });
        wait_until("all traffic must pass through the relay", || {
            relay.report(PATIENCE).unwrap().lanes()[0].links.len() == 3
        });
        let mut sinks = [&first, &second].map(|node| node.subscribe("ticks").unwrap());
        let mut publisher = source.publisher().unwrap();
        let batch = [Message::new("ticks", &[7; 64]); BATCH];
        let mut allocations_in_a_round = || {
            let before = ALLOCATIONS.load(Relaxed);
            for _ in 0..ROUND / BATCH {
                publisher.publish_batch(&batch).unwrap();
                for sink in &mut sinks {
                    let mut received = 0;
                    while received < BATCH {
                        let event = sink.recv_timeout(PATIENCE).unwrap();
                        received += usize::from(matches!(event, Event::Message { .. }));
                    }
                }
            }
            ALLOCATIONS.load(Relaxed) - before
        };
        assert!(allocations_in_a_round() > 0, "the count sees retention grow");
        allocations_in_a_round();
        let rounds = [(); 8].map(|()| allocations_in_a_round());
        let is_steady = rounds.iter().all(|count| *count <= MAX_GROWTHS) && rounds.contains(&0);
        assert!(is_steady, "on {io}, rounds of {ROUND} messages allocated {rounds:?}");
    }
}
