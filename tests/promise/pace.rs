//! Who waits for whom: slow lines, bulk publishers and capped gateways.

use std::thread::sleep;
use std::time::Duration;

use super::SECOND;
use crate::support::load::{
    Subscriber, assert_accounted_for, assert_complete, delivery_rate, stop, subscribers, wait_flow,
};
use crate::support::{KeyFile, Network, Node, alone, wait_until};

const MIB: usize = 1 << 20;

/// One of three nodes has a sixth of the line that the feed needs. Then the feed ends.
fn lag_and_recover(span: Duration) {
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(3, &[]);
    let watchers = subscribers(&nodes[1..], 1);
    hosts[2].limit_incoming(4);
    let publisher = nodes[0].publisher(0, 1000, 3000);
    sleep(span);
    let sent = stop([publisher]);
    hosts[2].limit_incoming(10_000);
    assert_complete(&watchers, sent);
}

#[test]
fn a_node_whose_line_recovers_after_the_feed_has_ended_gets_all_of_it() {
    lag_and_recover(5 * SECOND);
}

#[test]
#[ignore = "the full form, which takes half a minute"]
fn so_does_one_that_was_behind_by_most_of_retention() {
    lag_and_recover(22 * SECOND);
}

/// Returns how many large messages that node gets in `span`, once it has fallen off retention.
fn fall_off_retention(retention: Duration, size: usize, span: Duration) -> Option<u64> {
    let flag = format!("--retention-time={}s", retention.as_secs());
    let (hosts, nodes) = Network::create()?.cluster(3, &[&flag]);
    let watchers = subscribers(&nodes[1..], 1);
    hosts[2].limit_incoming(4);
    let publisher = nodes[0].publisher(0, size, (3 * MIB / size) as u64);
    wait_until("the slow node to have a gap", || watchers[1].seen().gaps > 0);
    let before = watchers[1].seen().tally().delivered;
    sleep(span);
    let delivered = watchers[1].seen().tally().delivered - before;
    let sent = stop([publisher]);
    hosts[2].limit_incoming(10_000);
    assert_complete(&watchers[..1], sent);
    assert_accounted_for(&watchers[1..], sent);
    Some(delivered)
}

#[test]
fn a_node_that_lags_by_all_of_retention_skips_ahead_and_gets_large_messages_whole() {
    let Some(delivered) = fall_off_retention(3 * SECOND, MIB / 8, 6 * SECOND) else { return };
    assert!(delivered >= 5, "{delivered} were delivered, and its line carries 22");
}

#[test]
#[ignore = "the full form, which takes a minute and a half"]
fn with_the_default_retention_most_of_its_line_goes_to_whole_messages() {
    let Some(delivered) = fall_off_retention(30 * SECOND, MIB, 45 * SECOND) else { return };
    println!("{delivered} were delivered, and its line carries 20");
    assert!(delivered >= 14);
}

/// The p99 of small messages beside a flat-out publisher of 1 MiB, on its lane and on another.
fn latency_beside_bulk(span: Duration) -> Option<[Duration; 2]> {
    let (hosts, nodes) = Network::create()?.cluster(2, &["--shards=1", "--lanes=2"]);
    hosts[0].limit(50);
    // Connections take the lanes in turn.
    let bulk = nodes[0].publisher(0, MIB, None);
    sleep(2 * SECOND);
    let watch = |subject| Subscriber::start(nodes[1].connect("client"), subject, 3).unwrap();
    let [large, other, same] = ["load.0", "load.1", "load.2"].map(watch);
    let small = [1, 2].map(|origin| nodes[0].publisher(origin, 64, 500));
    sleep(span);
    assert_eq!(nodes[1].lanes().iter().map(|lane| lane.streams).sum::<usize>(), 2);
    assert!(large.seen().tally().delivered > 0);
    stop(small);
    drop(bulk);
    Some([same, other].map(|watcher| watcher.seen().latency.quantile(0.99)))
}

#[test]
fn small_messages_do_not_wait_for_large_ones_on_their_lane() {
    let _turn = alone();
    let Some([same, other]) = latency_beside_bulk(3 * SECOND) else { return };
    // One large message takes 170 ms on this line.
    assert!(same < other + SECOND / 7, "{same:?} on the same lane, and {other:?} on another");
}

#[test]
#[ignore = "the full form, which is timed"]
fn they_take_at_most_twice_as_long_there_as_on_another_lane() {
    let Some([same, other]) = latency_beside_bulk(15 * SECOND) else { return };
    println!("p99 is {same:?} on the same lane, and {other:?} on another");
    assert!(same <= 2 * other);
}

#[test]
fn a_capped_gateway_does_not_slow_a_cluster_of_one() {
    let key = KeyFile::generate();
    let key = format!("--gateway-key-file={}", key.path());
    let near = Node::start(&["--cluster=near", &key, "--gateway-bandwidth=256KiB"]);
    let far =
        Node::start(&["--cluster=far", &key, &format!("--gateway={}", near.address("listen"))]);
    let (local, remote) = ([near.subscriber(1)], [far.subscriber(1)]);
    let _publisher = near.publisher(0, 1000, 2500);
    wait_flow(&remote, 300);
    let rate = delivery_rate(&local, 2 * SECOND);
    assert!(rate > 1500.0, "{rate} of 2,500 a second, where the gateway takes 260");
}
