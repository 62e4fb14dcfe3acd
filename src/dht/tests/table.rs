//! The rules of the k-buckets.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{address, at, host, name, small};
use crate::dht::address::Family;
use crate::dht::snapshot::Snapshot;
use crate::dht::table::Table;
use crate::dht::{Config, Contact, Id};

const RTT: Duration = Duration::from_millis(20);

fn table() -> Table {
    Table::new(Id::default(), &small(host(0)), at(0))
}

/// A contact in the farthest bucket.
fn far(number: usize) -> Contact {
    let mut id = name(number);
    id.0[0] |= 0x80;
    Contact { id, address: host(number) }
}

fn holds(table: &Table, contact: Contact) -> bool {
    table.good().any(|entry| entry.contact == contact)
}

#[test]
fn a_snapshot_lists_exactly_the_closest_nodes() {
    let mut rng = SmallRng::seed_from_u64(1);
    for size in [0, 1, 7, 8, 9, 40, 300] {
        let own = name(size);
        let contact = |number| Contact {
            id: own.random_sharing(number % 150, &mut rng),
            address: host(number),
        };
        let mut contacts: Vec<_> = (0..size).map(contact).collect();
        let snapshot = Snapshot::new(Family::V4, own, contacts.clone());
        for _ in 0..200 {
            let (bits, count) = (rng.random_range(0..160), rng.random_range(0..=8));
            let target = own.random_sharing(bits, &mut rng);
            assert_eq!(own.shared_bits(&target), bits);
            let mut listed = Vec::new();
            snapshot.closest(&target, count, |run| {
                listed.extend(run.chunks(26).map(|node| Id::from_slice(&node[..20]).unwrap()))
            });
            listed.sort_by_key(|id| id.distance(&target));
            contacts.sort_by_key(|contact| contact.id.distance(&target));
            assert!(listed.into_iter().eq(contacts.iter().take(count).map(|contact| contact.id)));
        }
    }
}

#[test]
fn only_the_bucket_around_our_own_id_splits() {
    for dht_bucket_size in [8, 20] {
        let mut table =
            Table::new(Id::default(), &Config { dht_bucket_size, ..small(host(0)) }, at(0));
        for number in 0..4000 {
            table.answered(Contact { id: name(number), address: host(number) }, true, RTT, at(0));
        }
        for bits in 0..12 {
            let sharing = |id: &Id| id.shared_bits(&Id::default()) == bits;
            let held = table.good().map(|entry| entry.contact.id).filter(sharing).count();
            assert_eq!(held, (0..4000).map(name).filter(sharing).count().min(dht_bucket_size));
        }
    }
}

#[test]
fn a_newcomer_replaces_only_a_contact_that_has_missed_twice() {
    let mut table = table();
    (0..100).for_each(|number| assert!(table.answered(far(number), true, RTT, at(number as u64))));
    assert!((0..8).all(|number| holds(&table, far(number))));
    table.queried(far(0), at(100));
    assert_eq!(table.due_pings(at(900), 8), []);
    assert_eq!(table.due_pings(at(903), 8), [1, 2, 3].map(far), "the stalest go first");

    table.missed(host(1), true, at(904));
    assert!(holds(&table, far(1)) && table.due_pings(at(904), 8).contains(&far(1)));
    table.missed(host(1), true, at(905));
    assert!(!holds(&table, far(1)) && holds(&table, far(99)));
}

#[test]
fn bad_contacts_are_not_handed_out_but_outlast_an_outage() {
    let mut table = table();
    table.answered(far(1), true, RTT, at(0));
    (0..5).for_each(|_| table.missed(host(1), false, at(1)));
    assert!(holds(&table, far(1)), "silence after a method that it may not know is no miss");
    (0..5).for_each(|_| table.missed(host(1), true, at(1)));
    assert_eq!(table.snapshot(Family::V4).len(), 0);
    assert!(table.queried(far(1), at(2)) && !holds(&table, far(1)), "a query only earns a ping");
    table.answered(far(1), true, RTT, at(3));
    assert!(holds(&table, far(1)));
}

#[test]
fn an_address_and_a_global_network_get_one_place_each() {
    type Place = fn(usize) -> String;
    let cases: [(Place, usize); 6] = [
        (|number| format!("10.0.0.1:{number}"), 1),
        (|number| format!("127.0.0.2:{number}"), 1),
        (|number| format!("198.51.100.{number}:1"), 1),
        (|number| format!("[2001:db8::{number}]:1"), 1),
        (|number| format!("10.0.0.{number}:1"), 5),
        (|number| format!("127.0.0.1:{number}"), 5),
    ];
    for (place, expected) in cases {
        let mut table = table();
        for number in 1..=5 {
            table.answered(
                Contact { address: address(&place(number)), ..far(number) },
                true,
                RTT,
                at(0),
            );
        }
        assert_eq!(table.good().count(), expected, "{}", place(1));
    }
}

#[test]
fn a_good_contact_keeps_its_id_against_another_address() {
    let (mut table, usurper) = (table(), Contact { address: host(2), ..far(1) });
    table.answered(far(1), true, RTT, at(0));
    table.answered(usurper, true, RTT, at(0));
    assert!(holds(&table, far(1)) && !holds(&table, usurper));
    (0..2).for_each(|_| table.missed(host(1), true, at(1)));
    table.answered(usurper, true, RTT, at(2));
    assert!(holds(&table, usurper) && table.live().count() == 1);
}

#[test]
fn a_contact_that_changes_its_id_is_thrown_out() {
    let mut table = table();
    table.answered(far(1), true, RTT, at(0));
    assert!(!table.answered(Contact { address: host(1), ..far(2) }, false, RTT, at(0)));
    assert_eq!(table.live().count(), 0);
}
