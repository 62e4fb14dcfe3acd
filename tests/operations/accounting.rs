//! The counters add up, and a node that is in trouble shows it.

use crate::support::load::{assert_accounted_for, stop, wait_flow};
use crate::support::{Network, Node, Signal, alone, wait_until};
use crate::{at, status};

#[test]
fn under_loss_and_an_outage_what_was_published_is_delivered_missed_or_dropped_for_a_reason() {
    const KEYS: u64 = 50;
    let Some(network) = Network::create() else { return };
    let _turn = alone();
    let (hosts, nodes) = network.cluster(3, &["--lanes=1", "--retention-time=1s"]);
    wait_until("one overlay", || nodes.iter().all(|node| status(node).cluster_size == 3));
    let subscribers: Vec<_> = nodes[1..].iter().map(|node| node.subscriber(1)).collect();
    let mut readers: Vec<_> = nodes[1..].iter().map(Node::client).collect();
    readers.iter_mut().for_each(|reader| _ = reader.subscribe("keyed"));
    hosts.iter().for_each(|host| host.lose(5));

    let mut writer = nodes[0].client();
    for number in (0..KEYS).chain(0..KEYS) {
        let head = format!("NATS/1.0\r\nNats-Msg-Id: {number}\r\n\r\n");
        writer.send(format!("HPUB keyed {0} {0}\r\n{head}\r\n", head.len()));
    }
    writer.flush();
    readers.iter_mut().for_each(|reader| (0..KEYS).for_each(|_| _ = reader.receive()));

    let publisher = nodes[0].publisher(0, 200, 5000);
    wait_flow(&subscribers, 2000);
    // Three seconds of traffic, of which the others keep one.
    hosts[2].drop_incoming("meta nfproto ipv4");
    let cut_at = publisher.sent();
    wait_until("retention to turn over", || publisher.sent() > cut_at + 15_000);
    hosts[2].heal();
    hosts[2].lose(5);
    wait_until("the gap", || subscribers[1].seen().gaps > 0);
    let sent = stop([publisher]);
    assert!(assert_accounted_for(&subscribers, sent) > 0);

    let published = nodes[0].metric("bruit_client_published_messages_total");
    let repeats = nodes[0].metric(r#"bruit_shard_drops_total{reason="repeated_key_at_publish"}"#);
    assert_eq!((published, repeats), ((sent + 2 * KEYS) as f64, KEYS as f64));
    assert_eq!(nodes[0].metric("bruit_gossip_published_messages_total"), published - repeats);
    assert!(nodes[0].metric("bruit_link_lost_packets_total") > 0.0);
    for (node, subscriber) in nodes[1..].iter().zip(&subscribers) {
        let delivered = node.metric("bruit_gossip_delivered_messages_total");
        let missed = node.metric("bruit_gossip_missed_messages_total");
        assert_eq!(published, delivered + missed + repeats);
        let seen = subscriber.seen();
        assert_eq!(
            (delivered, missed),
            ((seen.tally().delivered + KEYS) as f64, seen.missed as f64)
        );
    }
}

#[test]
fn an_isolated_node_is_healthy_but_not_ready_and_shows_as_an_island() {
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(3, &["--lanes=2", "--beacon-timeout=3s"]);
    wait_until("one overlay", || nodes.iter().all(|node| status(node).cluster_size == 3));
    wait_until("a full mesh", || nodes[2].links().len() == 4);
    hosts[2].drop_incoming("meta nfproto ipv4");

    let island = &nodes[2];
    wait_until("the loss of both lanes", || island.get("/readyz").1 == "alone on 2 of 2 lanes\n");
    assert_eq!((island.get("/readyz").0, island.get("/healthz").0), (503, 200));
    assert_eq!((island.metric("bruit_ready"), island.failures()), (0.0, 4.0));
    assert!(island.wait_log("neighbour down").contains("reason=failed"));
    wait_until("the beacons to part", || {
        let [mainland, island] = [&nodes[0], island].map(status);
        mainland.beacon != island.beacon && (mainland.cluster_size, island.cluster_size) == (2, 1)
    });
    let shown = island.within(|| crate::support::output(&mut at(island, &["status"])));
    assert!(shown.contains("alone on 2 of 2 lanes") && shown.contains("1 node,"), "{shown}");
}

#[test]
fn making_room_and_leaving_are_not_counted_as_failures() {
    let flags = ["--lanes=1", "--active-view=1", "--log-level=debug"];
    let downs = |node: &Node, why: &str| {
        node.metric(&format!("bruit_neighbor_downs_total{{reason=\"{why}\"}}"))
    };
    let seed = Node::start(&flags);
    let [first, second] = [seed.join(&flags), seed.join(&flags)];
    wait_until("an eviction", || downs(&seed, "evicted") > 0.0);
    seed.wait_log("reason=evicted");
    assert_eq!([&seed, &first, &second].map(Node::failures), [0.0; 3]);

    let stayer = Node::start(&flags);
    let leaver = stayer.join(&flags);
    leaver.wait_ready();
    leaver.signal(Signal::SIGTERM);
    stayer.wait_log("reason=left");
    assert_eq!(["left", "evicted", "failed"].map(|why| downs(&stayer, why)), [1.0, 0.0, 0.0]);
}

#[test]
fn each_queue_that_fills_shows_its_depth_and_then_its_drops() {
    let flags = ["--lanes=1", "--client-max-pending=8MiB", "--client-stall-time=0s"];
    let node =
        Node::start(&[&flags[..], &["--max-greetings=64", "--greeting-timeout=5m"]].concat());
    let depth = |queue: &str| node.metric(&format!("bruit_queue_depth{{queue=\"{queue}\"}}"));

    let _silent: Vec<_> = (0..70).map(|_| node.connect("listen")).collect();
    let overflow = r#"bruit_shard_drops_total{reason="connection_overflow"}"#;
    wait_until("silent connections to overflow", || node.metric(overflow) == 6.0);
    assert_eq!(depth("new_connections"), 64.0);

    let (mut stuck, mut writer) = (node.client(), node.client());
    stuck.subscribe("bulk");
    let mut pour = || {
        (0..16).for_each(|_| writer.publish("bulk", [0; 60_000]));
        writer.flush();
    };
    wait_until("a backlog", || (pour(), depth("client_pending_bytes") > 0.0).1);
    let shed = r#"bruit_client_closes_total{reason="slow_consumer"}"#;
    wait_until("the reader to be cut off", || (pour(), node.metric(shed) == 1.0).1);
    assert!(node.metric(r#"bruit_client_drops_total{reason="slow_consumer"}"#) > 0.0);

    // A stopped node leaves the kernel's buffer to fill.
    node.signal(Signal::SIGSTOP);
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    (0..12_000).for_each(|_| _ = socket.send_to(&[0; 1400], node.address("listen")).unwrap());
    node.signal(Signal::SIGCONT);
    wait_until("each datagram to be accounted for", || {
        let status = status(&node);
        let drops = status.counters.iter().filter(|(name, _)| name.starts_with("link_drops."));
        let by_kernel = status.counter("io_drops.receive_buffer_full");
        by_kernel > 0 && by_kernel + drops.map(|(_, count)| count).sum::<u64>() == 12_000
    });
    assert!(
        crate::support::output(&mut at(&node, &["status"])).contains("io: receive_buffer_full")
    );
}
