//! The health sweep, vectorised and scalar, over peers of which none is due.

use std::hint::black_box;

use bruit::health::{Config, Monitor};
use bruit::time::Tick;
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};

fn sweep(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("sweep");
    for peers in [8, 1000, 100_000] {
        let mut monitor = Monitor::new(&Config::default(), 1);
        for _ in 0..peers {
            monitor.add(Tick::ZERO);
        }
        // The first sweep sends each new peer its first probe.
        monitor.sweep(Tick::ZERO, |_, _| {});
        let now = Tick::from_nanos(50_000_000);
        let act = |peer, action| {
            black_box((peer, action));
        };
        group.throughput(Throughput::Elements(peers));
        group.bench_function(BenchmarkId::new("vector", peers), |bencher| {
            bencher.iter(|| monitor.sweep(black_box(now), act));
        });
        group.bench_function(BenchmarkId::new("scalar", peers), |bencher| {
            bencher.iter(|| monitor.sweep_scalar(black_box(now), act));
        });
    }
    group.finish();
}

criterion_group!(benches, sweep);
criterion_main!(benches);
