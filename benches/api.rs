//! Messages from a `Publisher` to a `Subscription`, within one node and between two.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use bruit::node::CpuList;
use bruit::{Config, Event, Message, Node, Publisher, Subscription};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

const SIZES: [usize; 5] = [16, 64, 1 << 10, 64 << 10, 1 << 20];
const BATCH: u64 = 256;

fn start(seed: Option<&Node>) -> Node {
    let mut config = Config::ephemeral();
    // The second node runs on another CPU, where there is one.
    let cpus = core_affinity::get_core_ids().expect("the allowed CPUs");
    config.node.cpus = Some(CpuList(vec![cpus[usize::from(seed.is_some()) % cpus.len()].id]));
    config.node.seed.extend(seed.map(|seed| seed.addresses().listen.into()));
    let node = Node::start(config).expect("a node on loopback");
    while !node.is_ready() {
        thread::sleep(Duration::from_millis(1));
    }
    node
}

fn receive(subscription: &mut Subscription, mut count: u64) {
    while count > 0 {
        match subscription.recv().expect("the node runs") {
            Event::Message { message, .. } => {
                black_box(message);
                count -= 1;
            }
            Event::Gap(gap) => panic!("the benchmark lost messages: {gap:?}"),
            _ => {}
        }
    }
}

fn send(publisher: &mut Publisher, message: Message<'_>, count: u64, is_batched: bool) {
    let batch = [message; BATCH as usize];
    let batches = if is_batched { count / BATCH } else { 0 };
    (0..batches).for_each(|_| publisher.publish_batch(&batch).expect("the node runs"));
    (batches * BATCH..count).for_each(|_| publisher.publish(message).expect("the node runs"));
}

fn paths(criterion: &mut Criterion) {
    for (name, is_remote) in [("api/one_node", false), ("api/two_nodes", true)] {
        let near = start(None);
        let far = is_remote.then(|| start(Some(&near)));
        let mut subscription =
            far.as_ref().unwrap_or(&near).subscribe("bench.>").expect("a pattern");
        let mut publisher = near.publisher().expect("the node runs");
        let mut group = criterion.benchmark_group(name);
        group.throughput(Throughput::Elements(1));
        for (size, is_batched) in SIZES.into_iter().flat_map(|size| [(size, false), (size, true)]) {
            let payload = vec![7; size];
            let message = Message::new("bench.ticks", &payload);
            let id = BenchmarkId::new(if is_batched { "batch" } else { "single" }, size);
            group.bench_function(id, |bencher| {
                bencher.iter_custom(|count| {
                    let start = Instant::now();
                    thread::scope(|scope| {
                        scope.spawn(|| send(&mut publisher, message, count, is_batched));
                        receive(&mut subscription, count);
                    });
                    start.elapsed()
                });
            });
        }
        group.bench_function("latency", |bencher| {
            bencher.iter(|| {
                send(&mut publisher, Message::new("bench.ticks", &[7; 64]), 1, false);
                receive(&mut subscription, 1);
            });
        });
    }
}

criterion_group!(benches, paths);
criterion_main!(benches);
