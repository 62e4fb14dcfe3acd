//! The steps of the packet path: parsing, dedup and sealing.

use bruit::gossip::{Cipher, workloads};
use criterion::{Criterion, Throughput};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    for payload in [0, 64, 1024] {
        let mut parse = workloads::parse(payload);
        criterion
            .bench_function(&format!("parse a frame/{payload} B payloads"), |b| b.iter(&mut parse));
    }
    for streams in [1, 10_000, 100_000] {
        let mut dedup = workloads::dedup(streams);
        criterion.bench_function(&format!("a new frame and a repeat/{streams} streams"), |b| {
            b.iter(&mut dedup)
        });
    }
    for (name, is_opened) in [("seal", false), ("seal and open", true)] {
        let mut group = criterion.benchmark_group(name);
        for size in [124, 1468, 8972] {
            group.throughput(Throughput::Bytes(size as u64));
            for cipher in [Cipher::Aegis, Cipher::Gcm] {
                let mut seal = workloads::seal(cipher, size, is_opened);
                group.bench_function(format!("{size} B, {cipher}"), |b| b.iter(&mut seal));
            }
        }
    }
    criterion.final_summary();
}
