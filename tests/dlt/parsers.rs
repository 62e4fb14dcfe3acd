//! Bad bytes, into the parser and into a running relay.

use bruit::dlt::Config;
use bruit::dlt::forge::transfer;
use bruit::dlt::wire::*;
use rand::{RngExt, SeedableRng};

use crate::strict::Strict;
use crate::world::{START, synced};

#[test]
fn proposals_may_nest_only_so_deep() {
    let nested = |depth| {
        let (opening, closing) = ([22, 0, 0, 0, 0, 0, 0, 0, 1].repeat(depth), [0, 0].repeat(depth));
        [&[0; 10][..], &[1], &opening, &[21, 0, 0], &closing, &[0, 0]].concat()
    };
    assert!(Transaction::parse(&nested(31)).is_ok());
    assert_eq!(Transaction::parse(&nested(100_000)), Err(WireError::TooDeep));
}

#[test]
fn a_hello_may_be_empty_or_lack_its_node_id_or_have_more() {
    let parses = |len| Message::parse(Frame { kind: 5100, payload: &vec![0; len] }).is_ok();
    assert_eq!(
        [0, 1, 61, 62, 94, 95, 99].map(parses),
        [true, false, false, true, true, true, true]
    );
}

#[test]
fn mutated_frames_from_a_stranger_never_change_the_chain_and_from_anyone_never_panic() {
    for seed in 0..20 {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(seed);
        let (mut world, mut forge, blocks) =
            synced(Config { dlt_max_outbound: 0, ..Config::default() }, 20);
        let (head, stranger) = (forge.head, world.accept(Strict::holding(&blocks).deaf()));
        let transaction = transfer(head, START + 60, 1, 5);
        let next = [(); 3].map(|()| forge.quick_block(std::slice::from_ref(&transaction)));
        let list: Vec<_> = next.iter().map(|bytes| Block::parse(bytes).unwrap()).collect();
        let status = world[0].status();
        let samples = [
            Message::Hello(Hello { position: status.position, ..Hello::default() }),
            Message::Status(status),
            Message::GetRange(RangeRequest { start: 1, end: 9, anchor: head }),
            Message::GetBlock(BlockRequest { number: 5, anchor: head }),
            Message::SpanReply(status.position.span, true),
            Message::Block(list[0], Tail::default()),
            Message::Range(Blocks { list: list.clone(), is_cut_short: false }, Tail::default()),
            Message::GapReply(Blocks { list, is_cut_short: false }),
            Message::GapRequest(&[[5, 0, 0, 0]; 3]),
            Message::Transaction(Transaction::parse(&transaction).unwrap()),
        ];
        world[0].is_deaf = true;
        for sender in [stranger, 0] {
            assert_eq!(world.head(), head, "seed {seed}");
            for _ in 0..300 {
                let mut frame = Vec::new();
                samples[rng.random_range(0..samples.len())].write(&mut frame);
                for _ in 0..rng.random_range(0..3) {
                    let at = rng.random_range(HEADER_LEN..frame.len());
                    let end = frame.len().min(at + rng.random_range(1..9));
                    frame[at..end].fill([0, 0xff, rng.random()][rng.random_range(0..3)]);
                }
                world[sender].link.output.extend(frame);
                world.wait(rng.random_range(0..4));
                if sender == stranger && !world.is_connected(stranger) {
                    world.redial(stranger);
                }
            }
        }
    }
}
