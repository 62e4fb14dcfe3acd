//! Clusters of real processes joined by gateways, and the configs of `docs/topologies.md`.
//!
//! The ignored tests are the full forms: see `tests/faults.rs`.

pub mod support;

use std::collections::BTreeMap;
use std::time::Duration;

use bruit::gossip::{LinkStatus, Role};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use support::load::{
    assert_accounted_for, assert_complete, busiest, delivery_rate, failures, longest_pause, stop,
    subscribers, wait_flow,
};
use support::{Client, KeyFile, Network, Node, Signal, bruit, cluster, output, wait_until};

const SECOND: Duration = Duration::from_secs(1);

fn gateway_links(node: &Node) -> Vec<LinkStatus> {
    node.links().into_iter().filter(|link| link.peer.role == Role::Gateway).collect()
}

fn wait_gateways(node: &Node, peers: usize) {
    let lanes = node.lanes().len();
    wait_until("gateway links", || gateway_links(node).len() == peers * lanes);
}

fn as_gateway(node: &Node) -> String {
    format!("--gateway={}", node.address("listen"))
}

/// Three clusters of three in a ring, with two gateway links between each pair. One node of each
/// cluster is no gateway, and publishes or subscribes. Returns the longest pause.
fn kill_the_active_gateway(rate: u64, seconds: u64) -> Duration {
    let key = KeyFile::generate();
    let (mut members, mut gateways) = (Vec::new(), Vec::<Node>::new());
    for name in ["east", "west", "north"] {
        let member = Node::start(&["--cluster", name]);
        let earlier = gateways.len();
        for side in 0..2 {
            let dialled: Vec<String> =
                gateways[..earlier].iter().skip(side).step_by(2).map(as_gateway).collect();
            let mut flags = vec!["--cluster", name, "--gateway-key-file", key.path()];
            flags.extend(dialled.iter().map(String::as_str));
            gateways.push(member.join(&flags));
        }
        members.push(member);
    }
    gateways.iter().for_each(Node::wait_ready);
    gateways.iter().for_each(|node| wait_gateways(node, 2));
    let watchers = subscribers(&members, 1);
    let publisher = members[0].publisher(0, 200, rate);
    wait_flow(&watchers, rate * seconds);

    let sent = |node: &Node| gateway_links(node).iter().map(|link| link.sent_bytes).sum::<u64>();
    let active = (0..2).max_by_key(|index| sent(&gateways[*index])).unwrap();
    drop(gateways.remove(active));
    wait_flow(&watchers, rate * seconds);
    assert_complete(&watchers, stop([publisher]));
    longest_pause(&watchers)
}

#[test]
fn a_ring_of_clusters_loses_nothing_when_the_active_gateway_is_killed() {
    kill_the_active_gateway(1000, 1);
}

#[test]
#[ignore = "the full form, which is timed"]
fn a_ring_of_clusters_pauses_under_a_second_when_the_active_gateway_is_killed() {
    let pause = kill_the_active_gateway(50_000, 5);
    println!("longest pause: {pause:?}");
    assert!(pause < SECOND);
}

fn leaf(relay: &Node, key: &KeyFile, name: &str, flags: &[&str]) -> Node {
    let joining = ["--cluster", name, "--gateway-key-file", key.path(), &as_gateway(relay)];
    Node::start(&[&joining, flags].concat())
}

#[test]
fn a_leaf_that_imports_a_hundredth_of_the_traffic_gets_at_most_a_fiftieth_of_the_bytes() {
    const WANTED: usize = 2000;
    let key = KeyFile::generate();
    let backbone = cluster(2, &["--gateway-key-file", key.path()]);
    let narrow = leaf(&backbone[1], &key, "narrow", &["--import=feed.7"]);
    let wide = leaf(&backbone[1], &key, "wide", &[]);
    wait_gateways(&backbone[1], 2);
    let mut subscriber = narrow.client();
    subscriber.subscribe(">");
    subscriber.subscribe("$BRUIT.gap");
    let received = |node: &Node| node.metric("bruit_link_received_bytes_total");
    let before = [&narrow, &wide].map(received);

    // The wanted messages are spread evenly among the rest, which is the worst case for a filter.
    let mut publisher = backbone[0].client();
    for number in 0..WANTED {
        let hundred = (0..100).map(|feed| format!("PUB feed.{feed} 64\r\n{number:064}\r\n"));
        publisher.send(hundred.collect::<String>());
    }
    for number in 0..WANTED {
        let message = subscriber.receive();
        assert_eq!(
            (&*message.subject, message.payload),
            ("feed.7", format!("{number:064}").into())
        );
    }
    wait_until("the other leaf to get everything", || {
        wide.metric("bruit_gossip_delivered_messages_total") >= 100.0 * WANTED as f64
    });
    let share = (received(&narrow) - before[0]) / (received(&wide) - before[1]);
    println!("the leaf got {share:.4} of the bytes");
    assert!(share <= 0.02);
    assert_eq!(subscriber.drain(), []);
}

/// Returns the other leaves' rate while one is frozen, as a share of that before.
fn freeze_one_leaf(count: usize, rate: u64, span: Duration) -> f64 {
    let key = KeyFile::generate();
    // A relay that shared its core with hundreds of leaves would hardly get a turn.
    let cpus = bruit::bench::process::allowed_cpus();
    let [first, last] = [cpus[0], cpus[cpus.len() - 1]].map(|cpu| format!("--cpus={cpu}"));
    let relay = Node::start(&["--lanes=1", &first, "--gateway-key-file", key.path()]);
    let flags = ["--lanes=1", &last];
    let leaves: Vec<Node> =
        (0..count).map(|number| leaf(&relay, &key, &format!("leaf-{number}"), &flags)).collect();
    wait_gateways(&relay, count);
    let watchers = subscribers(&leaves, 1);
    let (frozen, others) = watchers.split_at(1);
    let publisher = relay.publisher(0, 4096, rate);
    wait_flow(&watchers, 10);
    let before = delivery_rate(others, span);

    leaves[0].signal(Signal::SIGSTOP);
    let during = delivery_rate(others, span);
    wait_flow(others, 10);
    let sent = stop([publisher]);
    assert_complete(others, sent);
    leaves[0].signal(Signal::SIGCONT);
    assert_accounted_for(frozen, sent);
    assert_eq!(failures(&leaves[1..]), 0.0);
    let memory = relay.process().peak_rss().unwrap() >> 20;
    println!("{count} leaves: {before:.0} a second each, then {during:.0}; relay {memory} MiB");
    during / before
}

#[test]
fn a_frozen_leaf_holds_up_no_other() {
    freeze_one_leaf(20, 100, SECOND / 2);
}

#[test]
#[ignore = "the full form, which is timed"]
fn one_relay_serves_500_leaves_and_a_frozen_one_slows_no_other() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    assert!(freeze_one_leaf(500, 5, 8 * SECOND) >= 0.9);
}

#[test]
fn a_leaf_behind_nat_moves_to_its_other_relay_and_keeps_its_filter() {
    let Some(network) = Network::create() else { return };
    let key = KeyFile::generate();
    let shared = ["--lanes=2", "--gateway-key-file", key.path()];
    let (_hosts, mut backbone) = network.cluster(3, &shared);
    let hidden = network.host();
    for line in [
        "add table ip nat",
        "add chain ip nat out { type nat hook postrouting priority 100 ; }",
        "add rule ip nat out oifname eth0 meta l4proto { udp, tcp } masquerade to :2000-2999 random",
        "add chain ip nat in { type filter hook input priority 0 ; }",
        "add rule ip nat in iifname eth0 ct state new drop",
    ] {
        hidden.run(&format!("nft {line}"));
    }
    let relays = [as_gateway(&backbone[1]), as_gateway(&backbone[2])];
    let own = ["--cluster=leaf", "--import=load.0", "--import=load.1", &relays[0], &relays[1]];
    let leaf = hidden.node(&[&shared[..], &own].concat());
    wait_gateways(&leaf, 2);

    // A message that passed the filter wrongly would have an origin that the checker counts as damage.
    let watchers = [leaf.subscriber(2)];
    let source = backbone.remove(0);
    let wanted = [source.publisher(0, 64, 300), source.publisher(1, 30_000, 10)];
    let _unwanted = [source.publisher(2, 64, 300), source.publisher(3, 3000, 100)];
    wait_flow(&watchers, 100);
    drop(backbone.remove(busiest(&backbone)));
    wait_flow(&watchers, 100);
    assert_complete(&watchers, stop(wanted));
}

#[test]
fn the_gateway_key_makes_no_member_and_another_filter_does_not_keep_one_out() {
    let (own, edge) = (KeyFile::generate(), KeyFile::generate());
    let node =
        Node::start(&["--key-file", own.path(), "--gateway-key-file", edge.path(), "--import=a.*"]);
    let outsider = node.join(&["--key-file", edge.path(), "--import=a.*"]);
    outsider.wait_log("key file");
    assert!(node.links().is_empty() && !outsider.is_ready());
    node.join(&["--key-file", own.path(), "--import=b.*"]).wait_ready();
}

/// The nodes of one section of the page, by the name of their file, each on the host that it names.
fn documented(network: &Network, heading: &str) -> BTreeMap<&'static str, Vec<Node>> {
    let page = include_str!("../docs/topologies.md");
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut clusters = BTreeMap::new();
    for block in section.split("```toml\n# ").skip(1) {
        let (title, config) = block.split_once("```").unwrap().0.split_once('\n').unwrap();
        let (name, addresses) = title.split_once(".toml, on ").unwrap();
        for key in config.split('"').filter_map(|text| text.strip_prefix("/etc/bruit/")) {
            if !folder.path().join(key).exists() {
                std::fs::copy(KeyFile::generate().path(), folder.path().join(key)).unwrap();
            }
        }
        let path = format!("{}/{name}.toml", folder.path().display());
        std::fs::write(&path, config.replace("/etc/bruit", folder.path().to_str().unwrap()))
            .unwrap();
        output(&mut bruit(&["config", "check", &path]));
        let start = |address: &str| {
            let host = network.host_at(address.parse().unwrap());
            Node::spawn(Some(&host), &mut bruit(&["run", "--config", &path]))
        };
        clusters.insert(name, addresses.split(' ').map(start).collect::<Vec<_>>());
    }
    clusters.values().flatten().for_each(Node::wait_ready);
    clusters
}

/// Every node publishes, and every node gets all of it.
fn assert_all_reach_all(nodes: &[Node]) {
    let watchers = subscribers(nodes, nodes.len() as u32);
    let publishers: Vec<_> =
        (0..).zip(nodes).map(|(origin, node)| node.publisher(origin, 64, 200)).collect();
    wait_flow(&watchers, 50 * nodes.len() as u64);
    assert_complete(&watchers, stop(publishers));
}

#[test]
fn the_documented_cluster_carries_every_node_to_every_node() {
    let Some(network) = Network::create() else { return };
    let nodes = documented(&network, "One cluster").remove("site").unwrap();
    assert_eq!(nodes.len(), 4);
    assert_all_reach_all(&nodes);
}

#[test]
fn the_documented_data_centres_carry_every_node_to_every_node() {
    let Some(network) = Network::create() else { return };
    let nodes: Vec<Node> =
        documented(&network, "Three data centres").into_values().flatten().collect();
    assert_eq!(nodes.len(), 6);
    nodes.iter().for_each(|node| wait_gateways(node, 4));
    assert_all_reach_all(&nodes);
}

#[test]
fn the_documented_leaves_get_what_they_import_and_send_all_that_they_publish() {
    let Some(network) = Network::create() else { return };
    let clusters = documented(&network, "A backbone with leaves");
    clusters["backbone"].iter().for_each(|node| wait_gateways(node, 3));
    let mut listeners: Vec<(&str, Client)> = Vec::new();
    for (name, nodes) in &clusters {
        listeners.extend(nodes.iter().map(|node| (*name, node.client())));
    }
    for (_, listener) in &mut listeners {
        listener.subscribe(">");
    }

    // Both filters pass one of the last two, so a message that leaks is seen before its turn.
    let subjects = ["stock.low", "prices.us.tea", "orders.new", "prices.eu.tea"];
    for (source, nodes) in &clusters {
        let mut publisher = nodes[0].client();
        subjects.iter().for_each(|subject| publisher.publish(subject, source));
        for (name, listener) in &mut listeners {
            let expected = match *name {
                "shop" if name != source => &subjects[2..3],
                "kiosk" if name != source => &subjects[3..],
                _ => &subjects[..],
            };
            for subject in expected {
                let message = listener.receive();
                assert_eq!(
                    (&*message.subject, &*message.payload),
                    (*subject, source.as_bytes()),
                    "at {name}"
                );
            }
        }
    }
}
