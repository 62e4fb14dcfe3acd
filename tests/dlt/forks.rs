//! Which branch the relay takes, and how its peers are brought along.

use bruit::dlt::forge::transfer;
use bruit::dlt::{Config, ForkState};
use rand::{RngExt, SeedableRng};

use crate::strict::Strict;
use crate::syncing::embedded;
use crate::world::{START, World, extend, forge, synced};

#[test]
fn the_relay_switches_forks_with_its_upstream_and_its_strict_peers_follow() {
    for depth in [1, 2, 5, 60] {
        let (mut world, mut forge, mut blocks) = synced(Config::default(), 300);
        let follower = world.accept(Strict::holding(&blocks));
        let mut rival = forge.rival("ben");
        blocks.extend(extend(&mut forge, depth));
        blocks[300..].iter().for_each(|block| world.produce(0, block));
        world.send_transaction(0, &transfer(forge.head, START + 60, 1, 0));
        assert_eq!(world.status().mempool_transactions, 1);

        extend(&mut rival, depth + 1).iter().for_each(|block| world.produce(0, block));
        assert_eq!((world.head(), world.count("fork_switches")), (rival.head, 1), "{depth} deep");
        assert_eq!(world.status().mempool_transactions, 0, "its reference block was undone");
        let latecomer = world.accept(Strict::holding(&blocks));
        assert_eq!([world[follower].head(), world[latecomer].head()], [rival.head; 2]);
        world.assert_blameless();
    }
}

#[test]
fn upstreams_that_disagree_are_settled_after_42_blocks_and_6_confirmations() {
    let mut forge = forge();
    let blocks = extend(&mut forge, 10);
    let mut world = World::new(vec![Strict::holding(&blocks), Strict::holding(&blocks)]);
    let consumer = world.accept(Strict::holding(&blocks));
    let mut rival = forge.rival("ben");
    extend(&mut forge, 3).iter().for_each(|block| world.send_block(0, block));
    world[1] = Strict::holding(&blocks).deaf();
    for length in 1..48 {
        world.send_block(1, &rival.quick_block(&[]));
        let state = if length > 3 { ForkState::Minority } else { ForkState::Resolving };
        assert_eq!((world.head(), world.status().fork), (forge.head, state), "at {length}");
        assert_eq!(world.status().is_on_majority_fork(), length <= 3);
    }
    world.send_block(1, &rival.quick_block(&[]));
    assert_eq!([world.head(), world[consumer].head()], [rival.head; 2]);
    assert!(world.status().is_on_majority_fork() && world[0].pushed.is_empty());
    world.assert_blameless();
}

#[test]
fn an_embedded_chain_decides_by_weight_and_can_refuse_a_branch_halfway() {
    let mut forge = forge();
    let mut world = World::on(embedded().0, Config::default(), Vec::new());
    let peer = world.accept(Strict::holding(&extend(&mut forge, 10)));
    let (mut whale, mut cheat) = (forge.rival("whale"), forge.rival("cheat"));
    extend(&mut forge, 5).iter().for_each(|block| world.produce(peer, block));
    extend(&mut cheat, 6).iter().for_each(|block| world.send_block(peer, block));
    assert_eq!((world.head(), world.count("invalid_block")), (forge.head, 1));
    world.send_block(peer, &whale.quick_block(&[]));
    assert_eq!(world.head(), whale.head);
}

#[test]
fn no_fork_undoes_a_block_that_an_upstream_called_irreversible() {
    let (mut world, forge, blocks) = synced(Config::default(), 300);
    let mut rival = crate::world::forge();
    let mut other = blocks[..150].to_vec();
    extend(&mut rival, 150);
    other.extend(extend(&mut rival.rival("ben"), 400));
    world[0] = Strict::holding(&other);
    world[0].connect();
    world.wait(600);
    assert_eq!((world.head(), world.status().lib), (forge.head, 200));
}

#[test]
fn random_forks_gaps_stalls_and_reconnections_never_earn_a_strike() {
    for seed in 0..40 {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        let (mut world, mut forge, blocks) = synced(Config::default(), 20);
        let consumers = [5, 19, 20].map(|held| world.accept(Strict::holding(&blocks[..held])));
        let mut history = vec![forge.clone()];
        for step in 0..40 {
            let mut count = 1;
            let consumer = consumers[rng.random_range(0..3)];
            match rng.random_range(0..8) {
                0 => {
                    let depth = rng.random_range(0..history.len().min(6));
                    history.truncate(history.len() - depth);
                    (forge, count) =
                        (history.last().unwrap().rival(&format!("v{step}")), depth + 1);
                }
                1 => count = rng.random_range(2..10),
                2 => world.remotes[consumer].is_stalled ^= true,
                3 => {
                    world.hang_up(consumer);
                    world.redial(consumer);
                }
                _ => {}
            }
            for left in (0..count).rev() {
                let block = forge.quick_block(&[]);
                history.push(forge.clone());
                if left == 0 { world.produce(0, &block) } else { _ = world[0].learn(&block) }
            }
            world.wait(rng.random_range(0..3));
            for consumer in consumers {
                if !world.is_connected(consumer) {
                    world.redial(consumer);
                }
            }
        }
        world.remotes.iter_mut().for_each(|remote| remote.is_stalled = false);
        world.wait(20);
        assert_eq!(world.head(), forge.head, "seed {seed}");
        for consumer in consumers {
            assert_eq!(world[consumer].offences, [""; 0], "seed {seed}");
            assert_eq!(world[consumer].head(), forge.head, "seed {seed}");
        }
    }
}
