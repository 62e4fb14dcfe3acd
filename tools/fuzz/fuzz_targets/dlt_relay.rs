//! Altered ledger messages into a relay that is in sync. Those from a stranger must leave its
//! chain as it was.
#![no_main]

#[path = "../../../tests/dlt/strict.rs"]
pub mod strict;
#[path = "../../../tests/dlt/world.rs"]
pub mod world;

use bruit::dlt::Config;
use bruit::dlt::forge::transfer;
use bruit::dlt::wire::*;

use strict::Strict;
use world::{START, synced};

const UPSTREAM: usize = 0;

/// Whether the upstream sends it, which message, bytes to overwrite, and seconds to wait after it.
type Step = (bool, u8, Vec<(u8, u8)>, u8);

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    let config = Config { dlt_max_outbound: 0, dlt_mempool_max_tx: 4, ..Config::default() };
    let (mut world, mut forge, blocks) = synced(config, 5);
    let (anchor, stranger) = (forge.head, world.accept(Strict::holding(&blocks).deaf()));
    world[UPSTREAM].is_deaf = true;

    let (transaction, mut rival) = (transfer(anchor, START + 60, 1, 5), forge.rival("bob"));
    let main = [(); 3].map(|()| forge.quick_block(std::slice::from_ref(&transaction)));
    let fork = [(); 4].map(|()| rival.quick_block(&[]));
    let status = world[UPSTREAM].status();
    let peers = [peer_record("203.0.113.99:2001".parse().unwrap(), &forge.key())];
    let mut messages = vec![
        Message::Hello(Hello { position: status.position, ..Hello::default() }),
        Message::HelloReply(HelloReply::default()),
        Message::Status(status),
        Message::SpanRequest(BlockRequest { number: 3, anchor }),
        Message::SpanReply(status.position.span, true),
        Message::GetRange(RangeRequest { start: 1, end: 4, anchor }),
        Message::GetBlock(BlockRequest { number: 3, anchor }),
        Message::NotAvailable(6),
        Message::GapRequest(&[[3, 0, 0, 0]; 3]),
        Message::PeersRequest,
        Message::Peers(&peers),
        Message::PeersLimited(1),
        Message::SoftBan(1, b"why"),
        Message::Transaction(Transaction::parse(&transaction).unwrap()),
    ];
    for branch in [&main[..], &fork] {
        let list = Vec::from_iter(branch.iter().map(|bytes| Block::parse(bytes).unwrap()));
        messages.extend(list.iter().map(|block| Message::Block(*block, Tail::default())));
        let blocks = || Blocks { list: list.clone(), is_cut_short: false };
        messages.extend([Message::Range(blocks(), Tail::default()), Message::GapReply(blocks())]);
    }

    let mut has_upstream_spoken = false;
    for (is_upstream, message, edits, seconds) in steps {
        let mut frame = Vec::new();
        messages[usize::from(message) % messages.len()].write(&mut frame);
        for (at, byte) in edits {
            let at = usize::from(at) % frame.len();
            frame[at] = byte;
        }
        if !world.is_connected(stranger) {
            world.redial(stranger);
        }
        world[if is_upstream { UPSTREAM } else { stranger }].link.output.extend(frame);
        world.run();
        world.wait(u32::from(seconds).saturating_sub(220));
        has_upstream_spoken |= is_upstream;
        assert!(has_upstream_spoken || world.head() == anchor, "a stranger moved the head");
    }
});
