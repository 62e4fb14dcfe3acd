//! Relays of one cluster, which share the chain over gossip.

use std::collections::BTreeSet;

use bruit::dlt::forge::transfer;
use bruit::dlt::wire::Message;
use bruit::dlt::{BLOCK_SUBJECT, Config, Mode};
use rand::{RngExt, SeedableRng};

use crate::strict::Strict;
use crate::world::{START, World, extend, extend_large, forge, gossip, synced};

/// Lets time pass for all, and returns how many bytes they published.
fn wait(worlds: &mut [&mut World], seconds: u32) -> usize {
    let second = |_| {
        worlds.iter_mut().for_each(|world| world.wait(1));
        gossip(worlds)
    };
    (0..seconds).map(second).sum()
}

#[test]
fn a_relay_with_no_upstream_follows_the_backbone_and_asks_it_for_what_it_missed() {
    let ((mut near, mut forge, blocks), mut far) =
        (synced(Config::default(), 10), World::new(Vec::new()));
    assert_eq!(
        near.published,
        [[BLOCK_SUBJECT.as_bytes(), &forge.head.0, &blocks[9]].map(Vec::from)]
    );
    gossip(&mut [&mut near, &mut far]);
    let reference = forge.head;
    let consumer = far.accept(Strict::holding(&blocks));
    for missed in [0, 20, 500] {
        extend(&mut forge, missed).iter().for_each(|block| near.produce(0, block));
        near.published.clear();
        near.produce(0, &forge.quick_block(&[]));
        near.send_transaction(0, &transfer(reference, START + 600, missed as u64, 0));
        far.wait(5);
        gossip(&mut [&mut near, &mut far]);
        far.wait(5);
        assert_eq!(
            (far[consumer].head(), far.status().mode),
            (forge.head, Mode::Forward),
            "missed {missed}"
        );
    }
    assert_eq!(far[consumer].heard(5113).len(), 3);
    far.assert_blameless();

    let (mut silent, mut forge, _) =
        synced(Config { dlt_backbone: false, ..Config::default() }, 10);
    silent.produce(0, &forge.quick_block(&[]));
    assert!(silent.published.is_empty());
}

#[test]
fn a_relay_with_only_the_backbone_fills_its_log_so_that_a_node_can_sync_from_it() {
    let (mut near, mut forge, blocks) = synced(Config::default(), 20_000);
    near.published.clear();
    let mut far = World::new(Vec::new());
    near.produce(0, &forge.quick_block(&[]));
    wait(&mut [&mut near, &mut far], 5);
    assert_eq!((far.head(), far.status().earliest), (forge.head, 1));
    let consumer = far.accept(Strict::holding(&blocks[..1]));
    assert_eq!(far[consumer].head(), forge.head);
    far.assert_blameless();
}

#[test]
fn history_comes_from_whoever_has_most_at_a_bounded_rate_and_only_as_far_as_the_log_holds() {
    let mut forge = forge();
    let blocks = extend_large(&mut forge, 200);
    let mut shallow = World::new(vec![Strict::holding(&blocks[180..])]);
    let [mut deep, mut deep_too] =
        [1, 2].map(|seed| World::member(Config::default(), &blocks, seed));
    let config = Config { dlt_block_log_max_blocks: 150, ..Config::default() };
    let mut far = World::member(config, &blocks[195..], 3);
    let all = &mut [&mut shallow, &mut deep, &mut deep_too, &mut far];
    let seconds: Vec<_> = (0..30).map(|_| wait(all, 1)).collect();
    assert_eq!((far.head(), far.status().earliest), (forge.head, 51));
    assert!(seconds.iter().all(|bytes| *bytes < 6 << 20), "{seconds:?}");
    assert!(seconds.iter().sum::<usize>() < 165 * blocks[0].len(), "{seconds:?}");
}

#[test]
fn a_relay_that_joins_while_no_block_comes_learns_the_head_and_the_irreversible_block() {
    let (mut near, forge, _) = synced(Config::default(), 300);
    near.published.clear();
    let mut far = World::new(Vec::new());
    wait(&mut [&mut near, &mut far], 10);
    let status = far.status();
    assert_eq!((far.head(), status.earliest, status.lib), (forge.head, 1, 200));
}

#[test]
fn a_validator_behind_a_relay_with_only_the_backbone_reaches_the_network() {
    let (mut near, mut forge, blocks) = synced(Config::default(), 10);
    near[0].validators = Some(vec![forge.key()]);
    let mut far = World::new(Vec::new());
    wait(&mut [&mut near, &mut far], 1);
    let [validator, forger] = [(); 2].map(|()| far.accept(Strict::holding(&blocks)));
    for _ in 0..5 {
        far.send_block(forger, &forge.rival("mallory").block(&[]));
        far.produce(validator, &forge.block(&[]));
        gossip(&mut [&mut near, &mut far]);
        assert_eq!([near[0].head(), near.head(), far.head()], [forge.head; 3]);
        wait(&mut [&mut near, &mut far], 3);
    }
    assert_eq!((far.count("blocks_applied"), far.count("side_blocks")), (6, 0));
}

#[test]
fn no_message_that_is_cut_short_or_altered_harms_a_relay_or_enters_its_history() {
    let (mut near, mut forge, blocks) = synced(Config::default(), 30);
    let mut far = World::member(Config::default(), &blocks[20..25], 1);
    let validator = far.accept(Strict::holding(&blocks).deaf());
    let mut seen = Vec::new();
    for round in 0..30 {
        if round == 20 {
            far.send_block(validator, &forge.block(&[]));
        }
        near.wait(1);
        seen.extend(near.published.iter().chain(&far.published).cloned());
        let [from_near, from_far] =
            [&mut near, &mut far].map(|it| std::mem::take(&mut it.published));
        for (to, messages) in [(&mut far, from_near), (&mut near, from_far)] {
            messages.iter().for_each(|[subject, key, payload]| to.deliver(subject, key, payload));
        }
    }
    let subjects: BTreeSet<_> = seen.iter().map(|[subject, ..]| subject).collect();
    assert_eq!(subjects.len(), 7, "all but the one for transactions");

    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    for [subject, key, payload] in seen.iter().cycle().take(20 * seen.len()) {
        let mut target = World::member(Config::default(), &blocks[20..25], 1);
        let (mut altered, at) = (payload.clone(), rng.random_range(0..payload.len()));
        altered[at] ^= 1 << rng.random_range(0..8);
        target.deliver(subject, key, &payload[..at]);
        target.deliver(subject, key, &altered);
        target.wait(2);
        let earliest = target.status().earliest as usize;
        let reader = target.accept(Strict::holding(&[]).deaf());
        let numbers: Vec<_> = (earliest as u32..=25).map(u32::to_le_bytes).collect();
        target.send(reader, &Message::GapRequest(&numbers));
        let Some(Message::GapReply(held)) = target[reader].heard(5116).pop() else { panic!() };
        assert!(held.list.iter().map(|block| block.bytes).eq(&blocks[earliest - 1..25]));
    }
}
