//! Nodes that stop, start, crash and are cut off.

use std::thread::sleep;
use std::time::Duration;

use super::SECOND;
use crate::support::load::{assert_complete, stop, subscribers, wait_flow};
use crate::support::nats::Reply;
use crate::support::{Client, Host, KeyFile, Network, Node, Signal, cluster, wait_until};

fn cut_off(host: &Host, others: &[Host]) {
    host.drop_incoming("meta protocol ip");
    others.iter().for_each(|other| other.drop_incoming(&format!("ip saddr {}", host.ip)));
}

fn publish_and_flush(node: &Node, count: usize, size: usize) {
    let mut client = node.client();
    (0..count).for_each(|number| client.publish("a", format!("{number:size$}")));
    client.flush();
}

fn subscribed(node: &Node, subject: &str) -> Client {
    let mut client = node.client();
    client.subscribe(subject);
    client
}

#[track_caller]
fn assert_receives(subscriber: &mut Client, count: usize, size: usize) {
    for number in 0..count {
        assert_eq!(subscriber.receive().payload, format!("{number:size$}").as_bytes());
    }
}

#[test]
fn a_node_that_is_stopped_while_cut_off_waits_to_hand_on_what_it_accepted() {
    let Some(network) = Network::create() else { return };
    let (hosts, mut nodes) = network.cluster(3, &[]);
    let mut subscriber = subscribed(&nodes[0], "a");
    cut_off(&hosts[2], &hosts[..2]);
    sleep(6 * SECOND);
    publish_and_flush(&nodes[2], 900, 8);
    nodes[2].signal(Signal::SIGTERM);
    sleep(2 * SECOND);
    hosts.iter().for_each(Host::heal);
    assert!(nodes[2].wait_exit().success());
    assert_receives(&mut subscriber, 900, 8);
}

#[test]
fn a_node_that_cannot_hand_on_what_it_accepted_says_how_much_and_fails() {
    let mut nodes = cluster(2, &["--drain-timeout=1s"]);
    nodes[1].signal(Signal::SIGKILL);
    publish_and_flush(&nodes[0], 900, 8);
    nodes[0].signal(Signal::SIGTERM);
    assert_eq!(nodes[0].wait_exit().code(), Some(1));
    nodes[0].wait_log("messages=900");
}

#[test]
fn nodes_that_stop_together_or_in_turn_and_a_node_without_peers_exit_with_success() {
    for at_once in [true, false] {
        let mut nodes = cluster(3, &[]);
        nodes.push(Node::start(&[]));
        nodes.iter().for_each(|node| publish_and_flush(node, 10, 8));
        nodes.iter().filter(|_| at_once).for_each(|node| node.signal(Signal::SIGTERM));
        for node in &mut nodes {
            _ = node.process().signal(Signal::SIGTERM);
            assert!(node.wait_exit().success());
        }
    }
}

#[test]
fn a_subscriber_whose_relay_has_not_joined_yet_misses_nothing() {
    let Some(network) = Network::create() else { return };
    let (mut hosts, nodes) = network.cluster(2, &[]);
    let mut feed = nodes[0].client();
    feed.publish("a", "from before the relay started");
    feed.flush();
    sleep(SECOND / 10);
    let host = network.host();
    cut_off(&host, &hosts);
    let late = host.node(&[&nodes[0].as_seed()]);
    let mut subscriber = subscribed(&late, "a");
    hosts.push(host);
    for number in 0..5000 {
        feed.publish("a", format!("{number:8}"));
        sleep(SECOND / 1000);
        if number == 4000 {
            hosts.iter().for_each(Host::heal);
        }
    }
    assert_receives(&mut subscriber, 5000, 8);
}

#[test]
fn a_crash_right_after_the_pong_loses_nothing() {
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(2, &[]);
    hosts[1].limit(20);
    let mut subscriber = subscribed(&nodes[0], "a");
    publish_and_flush(&nodes[1], 1000, 1000);
    nodes[1].signal(Signal::SIGKILL);
    assert_receives(&mut subscriber, 1000, 1000);
}

fn freeze_a_relay(flags: &[&str], span: Duration) {
    let nodes = cluster(3, flags);
    let [mut affected, mut bystander] = ["load.0", "other"].map(|it| subscribed(&nodes[1], it));
    let mut listener = subscribed(&nodes[1], "$BRUIT.gap");
    let _publisher = nodes[0].publisher(0, 64, 500);
    affected.receive();
    nodes[1].signal(Signal::SIGSTOP);
    sleep(span);
    nodes[1].signal(Signal::SIGCONT);

    let notice: serde_json::Value = serde_json::from_slice(&listener.receive().payload).unwrap();
    assert_eq!(notice["subjects"], serde_json::json!(["load.0"]));
    assert!(notice["missed"].as_u64() > Some(0), "{notice}");
    while affected.read() != Reply::Closed {}
    bystander.flush();
}

#[test]
fn a_gap_closes_the_connections_that_it_concerns_and_no_others() {
    freeze_a_relay(&["--retention-time=1s"], 5 * SECOND);
}

#[test]
#[ignore = "the full form, which takes a minute"]
fn a_relay_that_was_frozen_for_longer_than_the_default_retention_closes_them_too() {
    freeze_a_relay(&[], 45 * SECOND);
}

#[test]
fn restarting_the_only_gateway_of_a_site_loses_nothing() {
    let key = KeyFile::generate();
    let key = format!("--gateway-key-file={}", key.path());
    let far = Node::start(&["--cluster=far", &key]);
    let inner = Node::start(&["--cluster=site"]);
    let gateway = format!("--gateway={}", far.address("listen"));
    let nodes = [far, inner];
    let start = || nodes[1].join(&["--cluster=site", &key, &gateway]);
    let mut edge = start();
    let watchers = subscribers(&nodes, 2);
    let publishers = [0, 1].map(|origin| nodes[origin].publisher(origin as u32, 64, 1000));
    for _ in 0..2 {
        wait_flow(&watchers, 1000);
        edge.signal(Signal::SIGTERM);
        assert!(edge.wait_exit().success());
        sleep(SECOND);
        edge = start();
    }
    wait_flow(&watchers, 1000);
    assert_complete(&watchers, stop(publishers));
}

#[test]
fn a_node_that_was_cut_off_while_thirty_others_joined_loses_nothing() {
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(3, &["--lanes=1"]);
    let watchers = subscribers(&nodes[2..], 1);
    let publisher = nodes[1].publisher(0, 64, 200);
    wait_flow(&watchers, 100);
    cut_off(&hosts[2], &hosts[..2]);
    sleep(2 * SECOND);
    let joiners =
        Vec::from_iter((0..30).map(|_| hosts[0].node(&["--lanes=1", &nodes[0].as_seed()])));
    wait_until("the others to join", || joiners.iter().all(Node::is_ready));
    sleep(3 * SECOND);
    hosts.iter().for_each(Host::heal);
    wait_flow(&watchers, 1500);
    assert_complete(&watchers, stop([publisher]));
}
