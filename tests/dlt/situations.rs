//! Eight situations, each of which was once a bug in the real node.

use bruit::dlt::forge::transfer;
use bruit::dlt::wire::*;
use bruit::dlt::{Config, Mode};

use crate::strict::Strict;
use crate::world::{START, World, extend, forge, synced};

#[test]
fn frames_survive_being_cut_at_every_byte_and_never_interleave() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 300);
    world.read_size = 1;
    let consumer = world.accept(Strict::holding(&blocks).deaf());
    // A reply, pushes, transactions and a status all fall due on one connection at once.
    world.remotes[consumer].is_stalled = true;
    let request = RangeRequest { start: 1, end: 200, anchor: BlockId::default() };
    world.send(consumer, &Message::GetRange(request));
    for amount in 0..20 {
        world.send_transaction(0, &transfer(forge.head, START + 60, amount, 100));
        world.produce(0, &forge.quick_block(&[]));
    }
    world.wait(5);
    let mut bytes = Vec::new();
    world.relay.poll_transmit(world.now, world.remotes[consumer].connection.unwrap(), &mut bytes);
    bytes.chunks(1).for_each(|byte| world[consumer].receive(byte));
    assert_eq!(world[consumer].ranges, [200]);
    assert_eq!((world[consumer].head(), world[consumer].heard(5113).len()), (forge.head, 20));
    world.assert_blameless();
}

#[test]
fn a_lagging_relay_does_not_ban_peers_for_references_that_it_cannot_match() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 10);
    let stranger = world.accept(Strict::holding(&blocks));
    extend(&mut forge, 50).iter().for_each(|block| _ = world[0].learn(block));
    for (amount, sender) in (0..100).zip([0, stranger].into_iter().cycle()) {
        world.send_transaction(sender, &transfer(forge.head, START + 60, amount, 0));
    }
    assert_eq!((world.count("tapos"), world.count("strikes")), (100, 0));
    world.produce(0, &forge.quick_block(&[]));
    assert_eq!(world.head(), forge.head);
}

#[test]
fn catching_up_starts_at_the_head_so_that_a_competing_block_links() {
    let (mut world, mut forge, _) = synced(Config::default(), 10);
    let mut rival = forge.rival("ben");
    world.produce(0, &forge.quick_block(&[]));
    extend(&mut rival, 5).iter().for_each(|block| _ = world[0].learn(block));
    world.produce(0, &rival.quick_block(&[]));
    assert_eq!((world.head(), world.count("gap_fills")), (rival.head, 1));
    assert_eq!(world.count("mode_changes"), 1, "it stayed in FORWARD");
}

#[test]
fn exchange_stays_on_when_a_peer_that_is_behind_says_not_aligned() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 300);
    let behind = world.accept(Strict::holding(&blocks[..10]).deaf());
    assert!(world.status().peers[behind].exchange);
    world.produce(0, &forge.quick_block(&[]));
    assert_eq!(world[behind].pushed, [forge.head]);
}

#[test]
fn a_range_of_large_blocks_is_cut_below_the_frame_limit_and_the_rest_follows() {
    let mut forge = forge();
    let mut blocks = extend(&mut forge, 1);
    blocks.extend(
        (0..200).map(|amount| forge.quick_block(&[transfer(forge.head, START, amount, 30_000)])),
    );
    blocks.extend(
        (0..2).map(|amount| forge.quick_block(&[transfer(forge.head, START, amount, 2_090_000)])),
    );
    let mut world = World::new(vec![Strict::holding(&blocks)]);
    assert_eq!(world.head(), forge.head);
    let consumer = world.accept(Strict::holding(&blocks[..1]));
    assert_eq!(world[consumer].head(), forge.head);
    assert!(world[consumer].ranges.iter().all(|count| *count < 70));
    world.send(consumer, &Message::GapRequest(&[2u32, 202, 203].map(u32::to_le_bytes)));
    assert!(
        matches!(&world[consumer].heard(5116)[..], [Message::GapReply(it)] if it.list.len() == 1)
    );
    world.assert_blameless();
}

#[test]
fn fetching_ends_when_a_peers_ranges_never_apply() {
    let (mut world, forge, blocks) = synced(Config::default(), 300);
    let foreign = extend(&mut crate::world::forge().rival("ben"), 400);
    for useless in [&blocks[250..], &foreign[299..]] {
        world[0].is_deaf = true;
        world[0].heard.clear();
        let mut status = world[0].status();
        (status.position.head_number, status.position.span.latest) = (9000, 9000);
        world.send(0, &Message::Status(status));
        let mut answered = 0;
        for _ in 0..600 {
            while answered < world[0].heard(5104).len() {
                let list = useless.iter().map(|bytes| Block::parse(bytes).unwrap()).collect();
                let tail = Tail { next_available: 301, is_last: false };
                world.send(0, &Message::Range(Blocks { list, is_cut_short: false }, tail));
                answered += 1;
                assert!(answered < 20);
            }
            world.wait(1);
        }
        assert!(answered > 0);
        assert_eq!((world.status().mode, world.head()), (Mode::Forward, forge.head));
    }
}

#[test]
fn a_stall_merges_status_and_sheds_transactions_but_keeps_peers_and_blocks() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 10);
    let consumer = world.accept(Strict::holding(&blocks));
    world.remotes[consumer].is_stalled = true;
    for amount in 0..300 {
        let life = if amount < 10 { 20 } else { 600 };
        world.send_transaction(0, &transfer(forge.head, START + life, amount, 20_000));
        world.produce(0, &forge.quick_block(&[]));
    }
    world.wait(60);
    world.remotes[consumer].is_stalled = false;
    world.run();
    assert_eq!(world[consumer].head(), forge.head);
    assert_eq!(world[consumer].heard(5109).len(), 1);
    let (shed, expired) = (world.count("send_queue_full"), world.count("expired_transaction"));
    assert!(shed > 0 && expired == 10);
    assert_eq!(world[consumer].heard(5113).len() as u64 + shed + expired, 300);
    world.assert_blameless();
}

#[test]
fn nothing_of_an_old_connection_outlives_it() {
    let (mut world, _, blocks) = synced(Config::default(), 10);
    let peer = world.accept(Strict::holding(&blocks));
    (0..9).for_each(|_| world.send(peer, &Message::GapRequest(&[])));
    let before = &world.status().peers[peer];
    assert_eq!((before.exchange, before.head, before.strikes), (true, 10, 9));
    world.hang_up(peer);

    let node_id = world[peer].node_id;
    world[peer] = Strict::holding(&extend(&mut forge().rival("ben"), 3)).deaf();
    world[peer].node_id = node_id;
    world.redial(peer);
    let after = &world.status().peers[peer];
    assert_eq!((after.exchange, after.head, after.strikes), (false, 3, 0));
}
