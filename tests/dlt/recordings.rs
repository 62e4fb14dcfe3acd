//! Frames that a real node sent. They check the stand-in's habits, and the relay on real blocks.

use bruit::dlt::Config;
use bruit::dlt::wire::*;
use serde_json::Value;

use crate::strict::Strict;
use crate::vectors::{bytes, items, vectors};
use crate::world::World;

/// The whole frames of a recording whose description begins with `what`.
fn frames(file: &Value, what: &str) -> Vec<Vec<u8>> {
    let is_wanted = |it: &&Value| {
        it["hex"].is_string() && it["what"].as_str().is_some_and(|text| text.starts_with(what))
    };
    items(file, "frames").iter().filter(is_wanted).map(|it| bytes(&it["hex"])).collect()
}

fn blocks(file: &Value, what: &str) -> Vec<Vec<u8>> {
    let of_frame = |frame: &Vec<u8>| match Message::parse(
        Frame::split_off(&mut frame.as_slice()).unwrap().unwrap(),
    )
    .unwrap()
    {
        Message::Block(block, _) => vec![block.bytes.to_vec()],
        Message::Range(blocks, _) | Message::GapReply(blocks) => {
            blocks.list.iter().map(|block| block.bytes.to_vec()).collect()
        }
        other => panic!("{other:?}"),
    };
    frames(file, what).iter().flat_map(of_frame).collect()
}

/// Checks that the stand-in answers a recorded request with the recorded bytes.
#[track_caller]
fn assert_answers(node: &mut Strict, file: &Value, request: &str, answer: &str) {
    node.link.output.clear();
    node.receive(&frames(file, request)[0]);
    let answered = std::mem::take(&mut node.link.output);
    assert_eq!(hex::encode(answered), hex::encode(&frames(file, answer)[0]), "{request}");
}

#[test]
fn a_restart_above_the_end_of_the_upstreams_ranges() {
    let Some(file) = vectors("live/2-restart-empty-range") else { return };
    let chain = [
        blocks(&file, "gap_reply n=17"),
        blocks(&file, "block 107")[1..4].to_vec(),
        blocks(&file, "gap_reply n=14"),
    ]
    .concat();
    let mut upstream = Strict::holding(&chain).started_from_snapshot();
    assert_answers(&mut upstream, &file, "get_range 1077", "range n=0");
    assert_answers(&mut upstream, &file, "gap_req 1077", "gap_reply n=14");
    let world = World::restarted(Config::default(), &chain[..=1077 - 1057], vec![upstream]);
    assert_eq!(world.head().number(), 1090);
}

#[test]
fn a_restart_on_a_dead_branch() {
    let Some(file) = vectors("live/3-fork-search-stops-at-latest") else { return };
    let log: Vec<_> = items(&file, "relay_log_tail").iter().map(bytes).collect();
    let chain = [&log[..923 - 913], &blocks(&file, "range n=79")[..=978 - 923]].concat();
    let mut upstream = Strict::holding(&chain).started_from_snapshot();
    upstream.held_lib = Some(928);
    assert_answers(&mut upstream, &file, "get_range 920", "range n=9");
    assert_answers(&mut upstream, &file, "gap_req 943", "gap_reply n=36");
    let world = World::restarted(Config::default(), &log, vec![upstream]);
    assert_eq!((world.head(), world.head().number()), (world[0].head(), 978));
}

#[test]
fn a_gap_reply_that_holds_the_losing_block() {
    let Some(file) = vectors("live/6-gap-reply-holds-losing-block") else { return };
    let (pushes, winners) = (blocks(&file, "block "), blocks(&file, "range n=5"));
    let mut upstream = Strict::holding(&pushes[..1]).started_from_snapshot();
    upstream.held_lib = Some(1299);
    let mut world = World::restarted(Config::default(), &pushes[..1], vec![upstream]);
    pushes[1..4].iter().chain(&winners).for_each(|block| world.produce(0, block));
    assert_answers(&mut world[0], &file, "gap_req 1302", "gap_reply n=2");
    // After block 1311 the node left another fork, whose winning block is not in the recording.
    for block in &pushes[5..=1311 - 1299] {
        world.produce(0, block);
        world.wait(2);
    }
    world[0].held_lib = Some(1303);
    assert_answers(&mut world[0], &file, "get_range 1299", "range n=5");
    world.wait(1);
    assert_eq!((world.head(), world.head().number()), (world[0].head(), 1311));
}
