//! The mempool, and what is passed on.

use bruit::dlt::forge::transfer;
use bruit::dlt::wire::{BlockId, Message};
use bruit::dlt::{Config, Mode};
use bruit::settings::Size;

use crate::strict::Strict;
use crate::world::{START, extend, synced};

#[test]
fn a_transaction_goes_once_to_each_peer_in_forward_but_its_sender() {
    let (mut world, forge, blocks) = synced(Config::default(), 10);
    let [sender, other] = [(); 2].map(|()| world.accept(Strict::holding(&blocks)));
    let mut syncing = Strict::holding(&blocks);
    syncing.is_syncing = true;
    let syncing = world.accept(syncing);
    let real = transfer(forge.head, START + 60, 1, 0);
    let mut junk = real.clone();
    *junk.last_mut().unwrap() ^= 1;
    for (from, transaction) in [(sender, &junk), (sender, &real), (other, &real), (0, &real)] {
        world.send_transaction(from, transaction);
    }
    assert_eq!([0, sender, other, syncing].map(|peer| world[peer].heard(5113).len()), [2, 0, 2, 0]);
    assert_eq!(world[other].heard.last(), Some(&(5113, real)));
    world.assert_blameless();
}

#[test]
fn each_check_has_its_own_counter_and_only_expiry_and_size_strike() {
    let (mut world, forge, blocks) = synced(Config::default(), 10);
    let sender = world.accept(Strict::holding(&blocks));
    let with_operation = |operation: &[u8]| {
        [&transfer(forge.head, START + 60, 0, 0)[..11], operation, &[0, 0]].concat()
    };
    let mut wrong_prefix = forge.head;
    wrong_prefix.0[5] ^= 1;
    let cases = [
        (transfer(forge.head, START - 1, 1, 0), "expired_transaction", 1),
        (transfer(forge.head, START + 86_401, 1, 0), "distant_transaction", 2),
        (transfer(forge.head, START + 60, 1, 65_536), "oversized_transaction", 3),
        (transfer(wrong_prefix, START + 60, 1, 0), "tapos", 3),
        (with_operation(&[31, 1, 0, 0, 0]), "impossible_operation", 3),
        (with_operation(&[99, 0, 0, 0, 0, 0]), "impossible_operation", 3),
    ];
    for (transaction, reason, strikes) in cases {
        let before = world.count(reason);
        world.send_transaction(sender, &transaction);
        assert_eq!(
            (world.count(reason) - before, world.count("strikes")),
            (1, strikes),
            "{reason}"
        );
    }
    assert!(world[0].heard(5113).is_empty());

    world.send_transaction(sender, &transfer(BlockId::default(), START + 60, 1, 0));
    assert_eq!((world[0].heard(5113).len(), world.status().peers[sender].strikes), (1, 3));
    // Once an upstream has used a later operation, the network is known to read them.
    world.send_transaction(0, &with_operation(&[99, 0, 0, 1, 1, 0]));
    world.send_transaction(sender, &with_operation(&[99, 0, 0, 0, 0, 0]));
    assert_eq!(world[0].heard(5113).len(), 2);
}

#[test]
fn a_transaction_is_held_until_it_has_an_hour_to_live_and_dropped_when_it_expires() {
    let (mut world, forge, blocks) = synced(Config::default(), 10);
    let sender = world.accept(Strict::holding(&blocks));
    for life in [2, 3700] {
        world.send_transaction(sender, &transfer(forge.head, START + life, 1, 0));
    }
    world.wait(95);
    assert_eq!((world[0].heard(5113).len(), world.status().mempool_transactions), (0, 1));
    world.wait(10);
    assert_eq!(world[0].heard(5113).len(), 1);
}

#[test]
fn provisional_transactions_are_passed_on_after_sync_unless_a_block_took_them() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 10);
    let sender = world.accept(Strict::holding(&blocks));
    let [included, waiting] = [1, 2].map(|amount| transfer(forge.head, START + 600, amount, 0));
    let mut signed_again = included.clone();
    *signed_again.last_mut().unwrap() ^= 1;
    let mut missed = extend(&mut forge, 300);
    missed.push(forge.quick_block(&[signed_again]));
    missed.iter().for_each(|block| _ = world[0].learn(block));
    world.remotes[0].is_stalled = true;
    world.send(0, &Message::Status(world[0].status()));
    world.send_transaction(sender, &included);
    world.send_transaction(sender, &waiting);
    assert_eq!((world.status().mode, world.status().mempool_transactions), (Mode::Sync, 2));
    world.remotes[0].is_stalled = false;
    world.run();
    assert!(matches!(world[0].heard(5113)[..], [Message::Transaction(it)] if it.bytes == waiting));
    assert_eq!(world.status().mempool_transactions, 1);
}

#[test]
fn a_full_mempool_evicts_the_soonest_to_expire() {
    let by_count = Config { dlt_mempool_max_tx: 10, ..Config::default() };
    let by_bytes = Config { dlt_mempool_max_bytes: Size(10_500), ..Config::default() };
    for config in [by_count, by_bytes] {
        let (mut world, forge, _) = synced(config, 10);
        for amount in 0..100 {
            let life = if amount % 10 == 3 { 600 } else { 10 + amount };
            world.send_transaction(0, &transfer(forge.head, START + life, amount.into(), 900));
        }
        world.wait(200);
        assert_eq!(
            (world.status().mempool_transactions, world.count("mempool_evictions")),
            (10, 90)
        );
    }
}

#[test]
fn a_million_transactions_leave_the_mempool_within_its_caps() {
    let (mut world, forge, _) = synced(Config { dlt_backbone: false, ..Config::default() }, 10);
    for amount in 0..1_000_000 {
        world[0].send_transaction(&transfer(
            forge.head,
            START + 60 + amount % 3000,
            amount.into(),
            0,
        ));
        if amount % 10_000 == 9_999 {
            world.run();
            assert_eq!(world.status().mempool_transactions, 10_000);
        }
    }
    assert_eq!(world.count("transactions_admitted"), 1_000_000);
    assert_eq!(world.status().mempool_bytes, 10_000 * transfer(forge.head, 0, 0, 0).len());
}
