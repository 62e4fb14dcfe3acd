//! Getting back to the head behind an upstream with the habits of a real node.

use bruit::dlt::forge::{Forge, transfer};
use bruit::dlt::wire::*;
use bruit::dlt::{Config, Mode};
use rand::{RngExt, SeedableRng};

use crate::strict::Strict;
use crate::world::{START, World, extend, extend_large, forge};

fn real(blocks: &[Vec<u8>]) -> Strict {
    Strict::holding(blocks).started_from_snapshot()
}

/// A relay in step with one such upstream.
fn following(length: usize) -> (World, Forge, Vec<Vec<u8>>) {
    let mut forge = forge();
    let blocks = extend(&mut forge, length);
    (World::restarted(Config::default(), &blocks, vec![real(&blocks)]), forge, blocks)
}

#[track_caller]
fn assert_at(world: &World, head: BlockId) {
    assert_eq!((world.head(), world.status().mode), (head, Mode::Forward));
    assert!(world.is_connected(0));
    world.assert_blameless();
}

#[test]
fn a_restart_reaches_the_head_at_once_wherever_the_upstreams_ranges_end() {
    let mut forge = forge();
    let blocks = extend(&mut forge, 600);
    for missed in [0, 1, 3, 14, 15, 16, 17, 214, 215, 216, 599, 600] {
        let world =
            World::restarted(Config::default(), &blocks[..600 - missed], vec![real(&blocks)]);
        assert_at(&world, forge.head);
    }
}

#[test]
fn a_restart_on_a_dead_branch_finds_the_fork_on_either_side_of_where_ranges_end() {
    for (dead, live, lib_after_fork) in [(15, 23, 0), (15, 23, 8), (1, 2, 0), (150, 400, 20)] {
        let mut forge = forge();
        let shared = extend(&mut forge, 2000);
        let ours = [&shared[..], &extend(&mut forge.rival("ben"), dead)].concat();
        let mut upstream = real(&[shared, extend(&mut forge, live)].concat());
        upstream.held_lib = Some(2000 + lib_after_fork);
        assert_at(&World::restarted(Config::default(), &ours, vec![upstream]), forge.head);
    }
}

#[test]
fn large_blocks_are_fetched_without_hanging_up_whether_or_not_their_size_was_known() {
    for (held_large, missed) in [(5, 52), (0, 52), (0, 150)] {
        let mut forge = forge();
        let mut blocks = extend(&mut forge, 100);
        blocks.extend(extend_large(&mut forge, held_large + missed));
        let mut upstream = real(&blocks);
        upstream.held_lib = Some(90);
        let world =
            World::restarted(Config::default(), &blocks[..100 + held_large], vec![upstream]);
        assert_at(&world, forge.head);
        assert_eq!(world.count("oversized_frame"), u64::from(held_large == 0));
    }

    let (mut world, mut forge, _) = following(100);
    // The header of the answer that is too large comes in pieces.
    world.read_size = 7;
    for amount in 0..2 {
        world[0].learn(&forge.quick_block(&[transfer(forge.head, START, amount, 2_090_000)]));
    }
    world.produce(0, &forge.quick_block(&[]));
    assert_at(&world, forge.head);
}

/// The upstream leaves a branch of `depth` blocks. Returns the blocks of the branch that won.
fn leave_a_fork(world: &mut World, forge: &mut Forge, depth: usize) -> Vec<Vec<u8>> {
    extend(&mut forge.rival("ben"), depth).iter().for_each(|block| world.produce(0, block));
    let winners = extend(forge, depth + 1);
    winners.iter().for_each(|block| world.produce(0, block));
    winners
}

#[test]
fn a_block_hidden_behind_the_one_that_lost_is_fetched_within_a_second_of_being_served() {
    for depth in [1, 3, 10] {
        let (mut world, mut forge, blocks) = following(100);
        let consumer = world.accept(Strict::holding(&blocks).deaf());
        leave_a_fork(&mut world, &mut forge, depth);
        // The winner becomes irreversible, and so is served, 15 blocks later.
        for _ in 0..14 {
            world.wait(3);
            assert_ne!(world.head(), forge.head);
            world.produce(0, &forge.quick_block(&[]));
        }
        world.wait(1);
        assert_at(&world, forge.head);
        assert_eq!(world[consumer].head(), forge.head);
    }
}

#[test]
fn a_hidden_block_is_taken_from_any_peer_that_has_it_since_its_child_names_it() {
    let (mut world, mut forge, blocks) = following(100);
    let winners = leave_a_fork(&mut world, &mut forge, 3);
    let liar = world.accept(Strict::holding(&blocks).deaf());
    let header_len = winners[2].len() - 1;
    let stuffed = [&winners[2][..header_len], &[1], &transfer(forge.head, START, 1, 0)].concat();
    world.send_block(liar, &stuffed);
    world.accept(Strict::holding(&[blocks, winners].concat()));
    world.wait(1);
    assert_at(&world, forge.head);
    assert_eq!(world.count("invalid_block"), 1);
}

#[test]
fn a_relay_that_restarts_while_a_block_is_hidden_gets_it_from_another_peer_too() {
    let mut forge = forge();
    let blocks = extend(&mut forge, 100);
    let (losers, winners) = (extend(&mut forge.rival("ben"), 2), extend(&mut forge, 8));
    let mut upstream = real(&blocks);
    losers.iter().chain(&winners).for_each(|block| _ = upstream.learn(block));
    let mut world = World::restarted(Config::default(), &blocks, vec![upstream]);
    world.accept(Strict::holding(&[blocks, winners].concat()));
    world.produce(0, &forge.quick_block(&[]));
    world.wait(1);
    assert_at(&world, forge.head);
}

#[test]
fn orphans_that_compete_below_the_irreversible_block_are_dropped() {
    let (mut world, mut forge, _) = following(100);
    world[0].is_deaf = true;
    let parent = forge.quick_block(&[]);
    let rivals = ["ben", "cat", "dan"].map(|name| forge.rival(name).quick_block(&[]));
    let winners = extend(&mut forge, 20);
    [&parent].into_iter().chain(&winners).for_each(|block| _ = world[0].learn(block));
    world.send(0, &Message::Status(world[0].status()));
    rivals.iter().chain(&winners).chain([&parent]).for_each(|block| world.send_block(0, block));
    assert_eq!((world.head(), world.status().lib), (forge.head, 106));
}

#[test]
fn a_request_that_a_snapshot_swallowed_is_made_again_when_the_snapshot_ends() {
    for (missed, says_hello) in [(5, true), (5, false), (300, true), (300, false)] {
        let (mut world, mut forge, _) = following(100);
        extend(&mut forge, missed).iter().for_each(|block| _ = world[0].learn(block));
        world[0].produce(&forge.quick_block(&[]));
        world[0].begin_snapshot();
        world.run();
        for _ in 0..100 {
            world.wait(3);
            if !says_hello {
                world.produce(0, &forge.quick_block(&[]));
            }
        }
        world[0].end_snapshot();
        world.run();
        world.wait(if says_hello { 1 } else { 5 });
        assert_at(&world, forge.head);
    }
}

#[test]
fn the_irreversible_block_follows_an_upstream_that_never_sends_a_status() {
    let (mut world, mut forge, _) = following(100);
    for _ in 0..100 {
        world.produce(0, &forge.quick_block(&[]));
        world.wait(3);
    }
    world.wait(5);
    assert_eq!(world.status().lib, 200 - 15);
}

#[test]
fn an_upstream_that_stops_pushing_is_asked_for_the_next_block() {
    let (mut world, mut forge, _) = following(100);
    world[0].link.exchange = false;
    for _ in 0..20 {
        world.produce(0, &forge.quick_block(&[]));
        world.wait(3);
        assert!(forge.head.number() - world.head().number() <= 2);
    }
    world.wait(2);
    assert_at(&world, forge.head);
}

#[test]
fn a_status_that_names_an_old_block_does_not_hide_that_the_relay_is_behind() {
    let (mut world, mut forge, _) = following(100);
    let old = world[0].status();
    world[0].is_deaf = true;
    world.send_block(0, extend(&mut forge, 5).last().unwrap());
    world.send(0, &Message::Status(old));
    assert_eq!(world.status().peers[0].head, 105);
}

#[test]
fn a_head_that_has_stopped_is_reported_as_stalled_until_it_moves() {
    let assert_stalls_after = |world: &mut World, seconds| {
        world.wait(seconds);
        assert!(!world.status().stalled);
        world.wait(1);
        assert!(world.status().stalled && world.status().to_string().starts_with("STALLED "));
    };
    let (mut world, mut forge, mut blocks) = following(100);
    world.wait(300);
    assert!(!world.status().stalled, "the chain itself has stopped");

    blocks.extend(extend(&mut forge, 2));
    let stranger = world.accept(Strict::holding(&blocks).deaf());
    assert_stalls_after(&mut world, 30);
    world.produce(0, &blocks[100]);
    assert!(!world.status().stalled);
    world.hang_up(stranger);

    world[0].is_deaf = true;
    world.send_block(0, &forge.quick_block(&[]));
    assert_stalls_after(&mut world, 10);
    for _ in 0..600 {
        world.wait(1);
        assert_eq!((world.status().stalled, world.status().behind), (true, 2));
    }
    world.send_block(0, &blocks[101]);
    assert_eq!((world.head(), world.status().stalled), (forge.head, false));

    world.remotes[0].answers = Some(false);
    world.hang_up(0);
    assert_stalls_after(&mut world, 10);
}

#[test]
fn random_forks_gaps_snapshots_and_large_blocks_never_leave_the_relay_behind() {
    for seed in 0..60 {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        let (mut world, mut forge, blocks) = following(50);
        let consumer = world.accept(Strict::holding(&blocks));
        for step in 0..30 {
            match rng.random_range(0..8) {
                0 => {
                    forge = forge.rival(&format!("v{step}"));
                    leave_a_fork(&mut world, &mut forge, rng.random_range(1..8));
                }
                1 => {
                    let missed = extend(&mut forge, rng.random_range(1..250));
                    missed.iter().for_each(|block| _ = world[0].learn(block));
                }
                2 => {
                    let missed = extend_large(&mut forge, rng.random_range(1..4) * (step % 2) * 6);
                    missed.iter().for_each(|block| _ = world[0].learn(block));
                }
                3 => {
                    world[0].begin_snapshot();
                    world.wait(rng.random_range(1..60));
                    world[0].end_snapshot();
                }
                _ => world.produce(0, &forge.quick_block(&[])),
            }
            world.wait(rng.random_range(0..4));
        }
        extend(&mut forge, 16).iter().for_each(|block| world.produce(0, block));
        world.wait(2);
        assert_eq!(world.head(), forge.head, "seed {seed}");
        world.wait(10);
        assert_eq!(world[consumer].head(), forge.head, "seed {seed}");
        for peer in [0, consumer] {
            assert_eq!(world[peer].offences, [""; 0], "seed {seed}, peer {peer}");
        }
    }
}
