//! The store and its shards by themselves. The simulator tests what passes between nodes.

use std::collections::VecDeque;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::table::{Range, Scope, Table};
use super::values::Merged;
use super::*;
use crate::gossip::{self, Identity, Message, Profile, Record, Run};
use crate::settings::Size;
use crate::time::Tick;

fn values(retained_bytes: Size) -> Values {
    let address = "127.0.0.1:1".parse().unwrap();
    let profile = Profile::new(Identity::from_secret([1; 32]), gossip::Config::default(), address);
    Values::new(&profile, &Config { retained_bytes, ..Config::default() }, &Boot::default())
}

fn item<'a>(key: &'a str, payload: &'a [u8], clock: u64) -> Item<'a> {
    let version = Version { clock, ..Version::default() };
    Item { key: key.as_bytes(), payload, version, ..Item::default() }
}

#[test]
fn kept_digests_are_those_that_a_scan_gives_after_any_writes_and_sweeps() {
    let (mut table, mut rng) = (Table::default(), ChaCha8Rng::seed_from_u64(1));
    for step in 0..20_000 {
        let (now, key) =
            (Tick::ZERO + Duration::from_millis(step), rng.random_range(0..3000).to_string());
        let item = item(&key, &[1; 9][..rng.random_range(0..3)], step);
        table.put(
            now,
            table.find(item.key),
            &Item { ttl_ms: rng.random_range(0..2) * 500, ..item },
            0,
        );
        if step % 100 == 0 {
            table.sweep(now, Some(Duration::from_secs(1)), |_, _| {});
        }
    }
    let scanned = Scope { home: Some(0), ..Scope::default() };
    for range in [Range::default(), Range::default().child(15)] {
        assert_eq!(table.digests(range, &Scope::default()), table.digests(range, &scanned));
    }
    assert!(table.len() < 2500 && table.iter().all(|entry| table.get(entry.key()).is_some()));
    assert_eq!(table.bytes(), table.iter().map(|entry| entry.size()).sum::<usize>());
}

#[test]
fn a_tombstone_goes_only_when_it_is_old_and_tombstones_are_many() {
    let (values, year) = (values(Size::kib(8)), Tick::ZERO + Duration::from_secs(1 << 25));
    let merge =
        |now, key: &str, payload, clock| values.lock().merge(now, &item(key, payload, clock), 0);
    merge(Tick::ZERO, "old", b"", 2);
    values.tend(year, false);
    assert!(merge(year, "old", b"stale", 1) == Merged::Superseded);
    (0..20).for_each(|number| _ = merge(year, &number.to_string(), b"", 2));
    values.tend(year, false);
    let usage = values.usage();
    assert_eq!((usage.tombstones, usage.drops.tombstone), (20, 1));
}

#[test]
fn a_value_for_which_there_is_no_room_does_not_leave_the_old_one_standing() {
    let values = values(Size::kib(4));
    values.lock().merge(Tick::ZERO, &item("a", b"small", 1), 0);
    assert!(values.lock().merge(Tick::ZERO, &item("a", &[0; 6000], 2), 0) == Merged::Unkept);
    assert_eq!((values.get(Tick::ZERO, b"a", |_, _| ()), values.usage().drops.full), (None, 1));
}

/// Three shards write two subjects, over a bus that brings each one's writes in order and at any
/// time. A subscription begins somewhere in between.
#[test]
fn no_order_on_the_bus_makes_a_subscriber_miss_the_last_value_or_go_back() {
    for seed in 0..500 {
        let (values, mut rng) = (values(Size::mib(1)), ChaCha8Rng::seed_from_u64(seed));
        let mut shards = [0, 1, 2].map(|shard| Applier::new(values.clone(), shard, 3));
        let mut bus = [(); 3].map(|()| VecDeque::<(u64, Vec<u8>)>::new());
        let (now, begins_at, mut scratch) = (Tick::ZERO, rng.random_range(0..30), Vec::new());
        let (mut snapshot, mut seen, mut written) = (None, Vec::new(), [None; 2]);
        for step in 0..200u8 {
            let (shard, mut got) = (rng.random_range(0..3), Vec::new());
            if step == begins_at {
                snapshot = shards[0].snapshot(1, b"*");
            }
            if step < 30 && rng.random() {
                let (subject, payload, mut records) = (rng.random_range(0..2), [step], Vec::new());
                let message = Message::new(["a", "b"][subject], &payload);
                let send = |record: Record<'_>| {
                    record.write(true, &mut records);
                    Ok(())
                };
                shards[shard].publish(now, &message, (1, Readers::MAX), send).unwrap();
                written[subject] = Some(step);
                match shard {
                    0 => got.push((message.subject[0], step)),
                    _ => bus[shard].push_back((shards[shard].taken(), records)),
                }
            } else if let Some((number, records)) = bus[shard].pop_front() {
                let origin = values.origin();
                let run =
                    Run { origin, hops: 0, position: None, has_values: true, records: &records };
                let run = shards[0].in_order(now, 1, run, &mut scratch);
                got.extend(
                    run.iter().flat_map(Run::messages).map(|it| (it.subject[0], it.payload[0])),
                );
                shards[0].note_received(shard, number);
            } else {
                let take = |_, it: &Message<'_>| got.push((it.subject[0], it.payload[0]));
                snapshot.take_if(|snapshot| !snapshot.read(now, 1, take));
            }
            seen.extend(got.into_iter().filter(|_| step >= begins_at));
        }
        for (subject, last) in [b'a', b'b'].into_iter().zip(written) {
            let seen = Vec::from_iter(seen.iter().filter(|it| it.0 == subject).map(|it| it.1));
            assert!(
                seen.is_sorted_by(|a, b| a < b) && seen.last() == last.as_ref(),
                "{seed}: {seen:?}"
            );
        }
    }
}
