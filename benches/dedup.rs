//! The lock-free table of keys, beside a hashbrown set behind a mutex.

use std::hint::black_box;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use ahash::RandomState;
use bruit::dedup::Table;
use bruit::time::Tick;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use hashbrown::HashSet;

const CAPACITY: usize = 4 << 20;
/// About as many messages as a datagram carries.
const BATCH: usize = 16;
const SUBJECT: &[u8] = b"orders.eu.new";
const WINDOW: Duration = Duration::from_secs(120);

type Ids = [[u8; 8]; BATCH];

/// The time that `threads` take to insert `batches` between them. Each key is new.
fn race(
    threads: u64,
    batches: u64,
    next_batch: &mut u64,
    insert: impl Fn(&Ids) + Sync,
) -> Duration {
    let all = *next_batch..*next_batch + batches;
    *next_batch = all.end;
    let start = Instant::now();
    thread::scope(|scope| {
        for thread in 0..threads {
            let (own, insert) =
                (all.clone().skip(thread as usize).step_by(threads as usize), &insert);
            let ids = |batch: u64| {
                std::array::from_fn(|index| (batch * BATCH as u64 + index as u64).to_le_bytes())
            };
            scope.spawn(move || own.for_each(|batch| insert(&ids(batch))));
        }
    });
    start.elapsed()
}

fn inserts(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("dedup");
    group.throughput(Throughput::Elements(BATCH as u64));
    let cores = thread::available_parallelism().map_or(1, |cores| cores.get() as u64);
    let mut next_batch = 0;
    for threads in (0..).map(|power| 1 << power).take_while(|threads| *threads <= cores) {
        let mut bench = |name, insert: &(dyn Fn(&Ids) + Sync)| {
            // Every page is touched before the clock starts.
            let mut is_warm = false;
            group.bench_function(BenchmarkId::new(name, threads), |bencher| {
                if !std::mem::replace(&mut is_warm, true) {
                    race(1, (CAPACITY / BATCH) as u64, &mut next_batch, insert);
                }
                bencher.iter_custom(|batches| race(threads, batches, &mut next_batch, insert));
            });
        };
        let table = Table::new(CAPACITY, WINDOW).expect("memory for the table");
        // Time passes at the rate at which the table is rated.
        let now = |ids: &Ids| {
            let nanos_per_key = WINDOW.as_nanos() as u64 / CAPACITY as u64;
            Tick::from_nanos(u64::from_le_bytes(ids[0]) * nanos_per_key)
        };
        bench("lock_free_prefetched", &|ids| {
            let keys = ids.each_ref().map(|id| table.key(SUBJECT, id));
            for key in keys {
                black_box(table.insert(now(ids), key));
            }
        });
        bench("lock_free", &|ids| {
            for id in ids {
                black_box(table.insert(now(ids), table.key(SUBJECT, id)));
            }
        });
        // The set holds 64-bit hashes, is locked once a batch, and is simply emptied when full.
        let hasher = RandomState::new();
        let set = Mutex::new(HashSet::with_capacity_and_hasher(CAPACITY, RandomState::new()));
        bench("mutex_hashbrown", &|ids| {
            let hashes = ids.each_ref().map(|id| hasher.hash_one((SUBJECT, id)));
            let mut set = set.lock().expect("no thread panics");
            if set.len() >= CAPACITY {
                set.clear();
            }
            for hash in hashes {
                black_box(set.insert(hash));
            }
        });
    }
}

criterion_group!(benches, inserts);
criterion_main!(benches);
