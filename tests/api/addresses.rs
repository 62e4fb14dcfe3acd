use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use bruit::gossip::BearerPolicy;
use crossbeam::channel;

use super::*;
use crate::support::{KeyFile, wait_for};

/// A port of ours on which nothing ever answers.
fn silent_port() -> (SocketAddr, impl Sized) {
    wait_for("a port that is free for TCP and UDP", || {
        let tcp = TcpListener::bind("127.0.0.1:0").ok()?;
        let address = tcp.local_addr().ok()?;
        Some((address, (tcp, UdpSocket::bind(address).ok()?)))
    })
}

fn addresses_of(peer: &Node, seen_by: &Node) -> Vec<SocketAddr> {
    let report = seen_by.report(PATIENCE).unwrap();
    let links = report.shards.iter().flat_map(|shard| &shard.lanes).flat_map(|lane| &lane.links);
    links.filter(|link| link.peer.id == peer.id()).map(|link| link.peer.address).collect()
}

#[test]
fn a_seed_name_may_fail_then_hang_then_give_several_addresses_and_then_move() {
    let (answer, answers) = channel::bounded::<Option<Vec<SocketAddr>>>(0);
    let mut named = config(2);
    named.node.seed.push("seeds.test:7740".into());
    named.gossip.join_wait = SHORT;
    let resolver = move |name: &str| {
        assert_eq!(name, "seeds.test:7740");
        answers.recv().ok().flatten().ok_or_else(|| io::Error::other("no such host"))
    };
    let node = Node::builder(named).resolver(resolver).start().unwrap();
    answer.send_timeout(None, PATIENCE).unwrap();

    // The next lookup hangs, and meanwhile the node serves its own subscribers.
    let mut subscription = node.subscribe("news").unwrap();
    node.publisher().unwrap().publish(Message::new("news", b"local")).unwrap();
    assert_eq!(next_text(&mut subscription), "local");
    assert!(!node.is_ready());

    let (dead, _port) = silent_port();
    for _ in 0..2 {
        let seed = ready(config(1));
        wait_until("the node joins the seed at its present address", || {
            let _ = answer.try_send(Some(vec![dead, seed.addresses().listen]));
            addresses_of(&seed, &node).len() == 4
        });
    }
}

#[test]
fn one_name_that_hangs_does_not_delay_another() {
    let seed = ready(config(1));
    let (address, (_open, gate)) = (seed.addresses().listen, channel::bounded::<()>(0));
    let mut config = config(1);
    config.node.seed = vec!["slow.test:1".into(), "quick.test:1".into()];
    let resolver = move |name: &str| match name {
        "quick.test:1" => Ok(vec![address]),
        _ => gate.recv().map(|()| Vec::new()).map_err(io::Error::other),
    };
    let node = Node::builder(config).resolver(resolver).start().unwrap();
    wait_until("the node joins", || node.is_ready());
}

#[test]
fn peers_learn_the_advertised_address_and_never_the_wildcard() {
    let key = KeyFile::generate();
    let keyed = |mut config: Config| {
        config.node.key_file = Some(key.path().into());
        config
    };
    let seed = ready(keyed(config(1)));
    let mut wildcard = keyed(joining(&seed, 1));
    wildcard.node.listen = "0.0.0.0:0".parse().unwrap();
    let (unreachable, _port) = silent_port();
    let mut mapped = wildcard.clone();
    mapped.node.advertise = Some(unreachable.into());

    let (wildcard, mapped) = (ready(wildcard), ready(mapped));
    let seen = SocketAddr::from(([127, 0, 0, 1], wildcard.addresses().listen.port()));
    for (node, address) in [(&wildcard, seen), (&mapped, unreachable)] {
        wait_until("the seed knows the node's address", || {
            let known = addresses_of(node, &seed);
            !known.is_empty() && known.iter().all(|each| *each == address)
        });
    }
    // Nobody can dial it, and it takes part all the same over the links that it dialled.
    let late = ready(keyed(joining(&seed, 1)));
    let mut subscription = mapped.subscribe("news").unwrap();
    late.publisher().unwrap().publish(Message::new("news", b"hello")).unwrap();
    assert_eq!(next_text(&mut subscription), "hello");
}

#[test]
fn an_advertised_name_is_awaited_and_peers_learn_its_address() {
    let seed = ready(config(1));
    let mut config = joining(&seed, 1);
    config.node.advertise = Some(bruit::node::Advertise::Name("pod-0.test".into(), 0));
    let asked = std::sync::Once::new();
    let late = move |_: &str| {
        let is_known = asked.is_completed();
        asked.call_once(|| {});
        let found = is_known.then(|| vec![SocketAddr::from(([127, 0, 0, 9], 0))]);
        found.ok_or(io::ErrorKind::NotFound.into())
    };
    let node = Node::builder(config.clone()).resolver(late).start().unwrap();
    let address = SocketAddr::from(([127, 0, 0, 9], node.addresses().listen.port()));
    wait_until("the seed knows the address", || addresses_of(&node, &seed).contains(&address));

    config.gossip.join_wait = std::time::Duration::from_millis(100);
    let never = Node::builder(config).resolver(|_| Err(io::ErrorKind::NotFound.into())).start();
    assert!(never.err().unwrap().to_string().contains("advertised name: pod-0.test:0"));
}

#[test]
fn tcp_connections_find_their_lanes_shard_over_ipv4_and_ipv6() {
    for listen in ["127.0.0.1:0", "[::1]:0"] {
        if TcpListener::bind(listen).is_err() {
            eprintln!("skipped: this host cannot bind {listen}");
            continue;
        }
        let mut first = config(3);
        first.node.listen = listen.parse().unwrap();
        let first = ready(first);
        let mut second = joining(&first, 2);
        second.gossip.bearer = BearerPolicy::Tcp;
        let second = ready(second);
        let mut subscription = first.subscribe("news").unwrap();
        for _lane in 0..4 {
            publish_numbers(&mut second.publisher().unwrap(), "news", 0..1000, 1000);
            expect_numbers(&mut subscription, 0..1000);
        }
        assert!(count(&first, "io_stream_bytes_received") > 4_000_000);
    }
}

#[test]
fn connections_that_name_no_lane_are_closed_and_counted() {
    let mut config = config(2);
    (config.node.max_greetings, config.node.greeting_timeout) = (64, 5 * SHORT);
    let node = ready(config);
    let connect = || TcpStream::connect(node.addresses().listen).unwrap();
    let mut connections: Vec<_> = (0..100).map(|_| connect()).collect();
    connections.push(connect());
    connections[100].write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    for mut connection in connections {
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(connection.read(&mut [0]).map_err(|error| error.kind()), Ok(0));
    }
    assert_eq!(count(&node, "wrong_lane"), 1);
    assert!(count(&node, "silent_connection") >= 63);
    assert_eq!(count(&node, "silent_connection") + count(&node, "connection_overflow"), 100);
}
