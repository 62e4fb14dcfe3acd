//! SYNC, FORWARD, gap fills and pauses.

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bruit::dlt::forge::transfer;
use bruit::dlt::wire::*;
use bruit::dlt::{BLOCK_SUBJECT, Chain, ChainError, Config, Mode, Origin, RollingChain};
use bruit::gossip;

use crate::strict::Strict;
use crate::world::{START, World, extend, forge, synced};

#[test]
fn a_strict_peer_feeds_the_relay_and_another_syncs_from_it_and_follows() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 1000);
    assert_eq!((world.head(), world.status().mode), (forge.head, Mode::Forward));
    assert_eq!((world.count("range_requests"), world[0].link.their_status), (5, FORWARD));
    let consumers = [0, 500, 998, 1000].map(|held| world.accept(Strict::holding(&blocks[..held])));
    for _ in 0..5 {
        world.produce(0, &forge.block(&[transfer(forge.head, START, 1, 0)]));
        world.wait(3);
    }
    for consumer in consumers {
        assert_eq!((world[consumer].head(), world[consumer].pushed.len()), (forge.head, 5));
    }
    assert!(world[0].pushed.is_empty());
    world.assert_blameless();
}

#[test]
fn a_request_that_is_repeated_or_crosses_a_push_earns_no_strike() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 10);
    let consumer = world.accept(Strict::holding(&blocks[..5]));
    world.send(
        consumer,
        &Message::GetRange(RangeRequest { start: 1, end: 200, anchor: id(&blocks[4]) }),
    );
    let crossed = RangeRequest { start: 10, end: 209, anchor: forge.head };
    world.produce(0, &forge.quick_block(&[]));
    world.send(consumer, &Message::GetRange(crossed));
    world.wait(2);
    world.send(
        consumer,
        &Message::GetRange(RangeRequest { start: 11, end: 210, anchor: forge.head }),
    );
    assert_eq!(world[consumer].ranges, [10, 0, 0, 0]);
    world.assert_blameless();
}

fn id(block: &[u8]) -> BlockId {
    Block::parse(block).unwrap().id()
}

#[test]
fn single_blocks_spans_and_gaps_are_served_from_the_rolling_window() {
    let (mut world, _, blocks) =
        synced(Config { dlt_block_log_max_blocks: 20, ..Config::default() }, 50);
    let peer = world.accept(Strict::holding(&[]).deaf());
    for number in [30, 31, 50, 51] {
        let request = BlockRequest { number, anchor: BlockId::default() };
        world.send(peer, &Message::GetBlock(request));
        world.send(peer, &Message::SpanRequest(request));
    }
    let block = |number: usize| Block::parse(&blocks[number - 1]).unwrap();
    let first = Message::Block(block(31), Tail { next_available: 32, is_last: false });
    let last = Message::Block(block(50), Tail { next_available: 0, is_last: true });
    assert_eq!(world[peer].heard(5107), [first, last]);
    assert_eq!(world[peer].heard(5108), [30, 51].map(Message::NotAvailable));
    let (none, all) = ((Span::default(), false), (Span { earliest: 31, latest: 50 }, true));
    assert_eq!(
        world[peer].heard(5103),
        [none, all, all, none].map(|it| Message::SpanReply(it.0, it.1))
    );
    world.send(peer, &Message::GapRequest(&[30u32, 40, 60].map(u32::to_le_bytes)));
    let reply = Message::GapReply(Blocks { list: vec![block(40)], is_cut_short: false });
    assert_eq!(world[peer].heard(5116), [reply]);
}

#[test]
fn alignment_has_four_steps() {
    let (mut world, _, blocks) =
        synced(Config { dlt_block_log_max_blocks: 20, ..Config::default() }, 50);
    let (none, unknown) = (BlockId::default(), BlockId([7; 20]));
    let cases = [
        (none, none, true),
        (id(&blocks[40]), none, true),
        (id(&blocks[29]), none, true),
        (unknown, id(&blocks[40]), true),
        (id(&blocks[28]), none, false),
        (unknown, unknown, false),
    ];
    let peer = world.accept(Strict::holding(&[]).deaf());
    for (head, lib, is_aligned) in cases {
        let position = Position { head, head_number: head.number(), lib, ..Position::default() };
        world.send(peer, &Message::Hello(Hello { position, ..Hello::default() }));
        let Some(Message::HelloReply(reply)) = world[peer].heard(5101).pop() else { panic!() };
        assert_eq!(
            (reply.fork_alignment, reply.exchange_enabled),
            (is_aligned, is_aligned),
            "{head:?}"
        );
    }
}

#[test]
fn only_upstreams_extend_the_chain_unless_the_fast_path_knows_the_signer() {
    for dlt_fast_path in [false, true] {
        let (mut world, mut forge, blocks) =
            synced(Config { dlt_fast_path, ..Config::default() }, 10);
        world.produce(0, &forge.block(&[]));
        world[0].is_deaf = true;
        let stranger = world.accept(Strict::holding(&blocks));
        let mut from_the_future = forge.clone();
        from_the_future.time = START + 60;
        let mut impostor = forge.rival("mallory");
        impostor.name = forge.name.clone();
        for mut signer in [from_the_future, impostor, forge.rival("ben")] {
            world.send_block(stranger, &signer.block(&[]));
        }
        assert_eq!((world.head(), world.count("strikes")), (forge.head, 0));
        world.send_block(stranger, &forge.block(&[]));
        assert_eq!(world.head() == forge.head, dlt_fast_path);
        assert!(world[stranger].heard(5104).is_empty() && world[stranger].heard(5115).is_empty());
    }
}

#[test]
fn gaps_are_filled_a_hundred_blocks_at_a_time_without_leaving_forward() {
    let (mut world, mut forge, _) = synced(Config::default(), 10);
    extend(&mut forge, 150).iter().for_each(|block| _ = world[0].learn(block));
    world.produce(0, &forge.quick_block(&[]));
    assert_eq!(
        (world.head(), world.count("gap_fills"), world.count("mode_changes")),
        (forge.head, 2, 1)
    );
    world.assert_blameless();
}

#[test]
fn blocks_that_come_out_of_order_are_applied_in_order() {
    let (mut world, mut forge, _) = synced(Config::default(), 10);
    world[0].is_deaf = true;
    extend(&mut forge, 3).iter().rev().for_each(|block| world.send_block(0, block));
    assert_eq!(world.head(), forge.head);
}

#[test]
fn a_relay_that_stays_behind_goes_back_to_sync_and_gives_up_after_two_minutes() {
    for (lag, patience) in [(2, 30), (3, 15), (201, 0)] {
        let (mut world, mut forge, _) = synced(Config::default(), 10);
        world[0].is_deaf = true;
        world.send_block(0, extend(&mut forge, lag).last().unwrap());
        for _ in 0..patience {
            assert_eq!(world.status().mode, Mode::Forward);
            world.wait(1);
        }
        world.wait(5);
        assert_eq!(world.status().mode, Mode::Sync, "{lag} behind");
        world.wait(116);
        let requests = world[0].heard(5115).len();
        assert_eq!((world.status().mode, requests), (Mode::Forward, 3), "{lag} behind");
    }
}

#[test]
fn a_silent_or_shallow_upstream_is_passed_over_for_another() {
    let mut forge = forge();
    let blocks = extend(&mut forge, 700);
    let mut world = World::new((0..3).map(|_| Strict::holding(&blocks[..10])).collect());
    world[0] = Strict::holding(&blocks[600..]);
    world[1] = Strict::holding(&blocks).deaf();
    world[2] = Strict::holding(&blocks[..650]);
    (0..3).for_each(|upstream| world[upstream].connect());
    world.run();
    assert_eq!(world.head().number(), 10);
    world.wait(2);
    assert_eq!((world.head(), world.status().earliest), (forge.head, 1));
}

#[test]
fn the_start_of_an_upstream_that_hides_it_is_searched_for() {
    let mut forge = forge();
    let mut upstream = Strict::holding(&extend(&mut forge, 3000)[2980..]);
    upstream.hides_earliest = true;
    let world = World::new(vec![upstream]);
    assert_eq!((world.head(), world.status().mode), (forge.head, Mode::Forward));
    assert!(world.count("range_requests") < 10);
}

#[test]
fn a_log_that_no_upstream_can_continue_starts_again_after_two_minutes() {
    let (mut world, mut forge, _) = synced(Config::default(), 10);
    world[0] = Strict::holding(&extend(&mut forge, 500)[400..]);
    world[0].connect();
    world.wait(110);
    assert_eq!((world.status().mode, world.head().number()), (Mode::Sync, 10));
    world.wait(15);
    assert_eq!(
        (world.status().mode, world.head(), world.status().earliest),
        (Mode::Forward, forge.head, 411)
    );
}

#[test]
fn a_pause_keeps_peers_and_mode_and_resuming_fills_the_gap() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 10);
    let consumer = world.accept(Strict::holding(&blocks));
    world.relay.set_paused(world.now, true);
    for _ in 0..40 {
        world.produce(0, &forge.quick_block(&[]));
        world.wait(3);
    }
    assert_eq!((world.head().number(), world.status().paused), (10, true));
    world.relay.set_paused(world.now, false);
    world.run();
    assert_eq!((world[consumer].head(), world.count("mode_changes")), (forge.head, 1));
    world.assert_blameless();
}

#[test]
fn an_upstreams_unknown_operation_is_passed_on_whole_and_never_punished() {
    let mut unknown = transfer(BlockId::default(), START + 60, 1, 0);
    unknown[11] = 120;
    let mut forge = forge();
    let mut blocks = extend(&mut forge, 30);
    blocks.push(forge.quick_block(std::slice::from_ref(&unknown)));
    blocks.extend(extend(&mut forge, 30));
    let mut world = World::new(vec![Strict::holding(&blocks)]);
    assert_eq!(world.head(), forge.head);

    let [stranger, consumer] = [(); 2].map(|()| world.accept(Strict::holding(&blocks).deaf()));
    for _ in 0..20 {
        world.send_transaction(stranger, &unknown);
        world.send(stranger, &Message::Unknown(Frame { kind: 5117, payload: b"vote" }));
    }
    world.send_transaction(0, &unknown);
    let block = forge.quick_block(std::slice::from_ref(&unknown));
    world.produce(0, &block);
    assert_eq!(
        world[consumer].heard.iter().filter(|it| **it == (5113, unknown.clone())).count(),
        1
    );
    assert!(
        matches!(world[consumer].heard(5107)[..], [Message::Block(it, _)] if it.bytes == block)
    );
    assert!(world.is_connected(stranger) && world.count("strikes") == 0);
}

/// An embedding program's chain: it follows anybody, refuses one validator, and gives another
/// ten votes.
pub struct Embedded {
    store: RollingChain,
    is_disk_full: Arc<AtomicBool>,
}

pub fn embedded() -> (Box<Embedded>, Arc<AtomicBool>) {
    let is_disk_full = Arc::<AtomicBool>::default();
    let store = RollingChain::open(&Config::default(), None).unwrap();
    (Box::new(Embedded { store, is_disk_full: is_disk_full.clone() }), is_disk_full)
}

impl Chain for Embedded {
    fn span(&self) -> Option<RangeInclusive<u32>> {
        self.store.span()
    }

    fn id(&self, number: u32) -> Option<BlockId> {
        self.store.id(number)
    }

    fn read(
        &mut self,
        numbers: RangeInclusive<u32>,
        max: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<u32> {
        self.store.read(numbers, max, out)
    }

    fn follows(&self, _: Origin) -> bool {
        true
    }

    fn validate(
        &mut self,
        _: &Block<'_>,
        _: &PublicKey,
        _: Origin,
        _: u32,
    ) -> Result<(), ChainError> {
        Ok(())
    }

    fn weigh(&self, block: &Block<'_>) -> u64 {
        if block.validator == b"whale" { 10 } else { 1 }
    }

    fn append(&mut self, block: &Block<'_>) -> Result<(), ChainError> {
        if self.is_disk_full.load(Ordering::Relaxed) {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        if block.validator == b"cheat" {
            return Err(ChainError::Invalid("it spends what it does not have".to_owned()));
        }
        self.store.append(block)
    }

    fn rewind(&mut self, keep: u32) -> io::Result<()> {
        self.store.rewind(keep)
    }
}

#[test]
fn a_full_disk_is_reported_punishes_nobody_and_is_recovered_from() {
    let ((chain, is_disk_full), mut forge) = (embedded(), forge());
    let mut world =
        World::on(chain, Config::default(), vec![Strict::holding(&extend(&mut forge, 10))]);
    is_disk_full.store(true, Ordering::Relaxed);
    for _ in 0..60 {
        world.produce(0, &forge.quick_block(&[]));
        world.wait(3);
    }
    assert_eq!(world.status().storage_error.as_deref(), Some("no storage space"));
    assert_eq!((world.head().number(), world.count("strikes")), (10, 0));
    is_disk_full.store(false, Ordering::Relaxed);
    world.wait(6);
    assert_eq!((world.head(), world.status().storage_error), (forge.head, None));
}

#[test]
fn an_upstream_that_claims_blocks_and_sends_none_does_not_stop_the_others_blocks() {
    let mut forge = forge();
    let blocks = extend(&mut forge, 10);
    let mut world = World::new(vec![Strict::holding(&blocks), Strict::holding(&blocks).deaf()]);
    let consumer = world.accept(Strict::holding(&blocks));
    let mut boast = world[1].status();
    boast.position.head_number = 1_000_000;
    for round in 0..200 {
        world.send(1, &Message::Status(boast));
        world.produce(0, &forge.quick_block(&[]));
        assert_eq!(world[consumer].head(), forge.head);
        assert!(round <= 10 || world.status().mode == Mode::Forward);
        world.wait(3);
    }
}

#[test]
fn a_relay_whose_upstream_is_itself_still_empty_waits_for_the_history() {
    let (mut forge, mut upstream) = (forge(), Strict::holding(&[]));
    upstream.is_syncing = true;
    let mut world = World::new(vec![upstream]);
    extend(&mut forge, 300).iter().for_each(|block| _ = world[0].learn(block));
    let newest = forge.quick_block(&[]);
    world.relay.handle_backbone(world.now, &gossip::Message::new(BLOCK_SUBJECT, &newest));
    world.produce(0, &newest);
    assert_eq!((world.head(), world.status().earliest), (forge.head, 1));
}
