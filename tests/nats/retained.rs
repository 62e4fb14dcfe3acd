//! Retained values, as NATS clients and the command line see them.

use std::collections::BTreeMap;

use crate::command_line::{assert_fails, run};
use crate::support::nats::{Delivery, Reply};
use crate::support::{Client, Node, Signal, alone, bruit, output, wait_until};

const MARK: &[u8] = b"Bruit-Retained: true\r\n\r\n";

fn retain(client: &mut Client, subject: &str, more_headers: &str, payload: &str) {
    let headers = format!("NATS/1.0\r\nbruit-retain: True\r\n{more_headers}\r\n");
    let (head, total) = (headers.len(), headers.len() + payload.len());
    client.send(format!("HPUB {subject} {head} {total}\r\n{headers}{payload}\r\n"));
}

/// What a new subscription has been given by the time that it is confirmed, as `subject=payload`.
fn values(mut client: Client, pattern: &str) -> Vec<String> {
    client.subscribe(pattern);
    let text = |it: Delivery| format!("{}={}", it.subject, it.payload.escape_ascii());
    let mut values = Vec::from_iter(client.drain().into_iter().map(text));
    values.sort();
    values
}

#[test]
fn a_late_subscriber_on_a_late_node_starts_with_the_values_of_a_publisher_that_is_gone() {
    let keeper = Node::start(&[]);
    let mut source = keeper.join(&["--retain=price.>"]);
    let server = format!("--server={}", source.address("client"));
    let mut client = source.client();
    for (subject, payload) in
        [("price.a", "1"), ("price.a", "2"), ("price.b", "3"), ("price.b", "")]
    {
        client.publish(subject, payload);
    }
    client.publish("news", "not retained");
    retain(&mut client, "config.mode", "Colour: red\r\n", "fast");
    retain(&mut client, "config.brief", "Bruit-TTL: 1ms\r\n", "gone");
    retain(&mut client, "_INBOX.answer", "", "never retained");
    client.flush();
    output(&mut bruit(&["pub", "--retain", "config.size", "9", &server]));
    source.signal(Signal::SIGKILL);
    source.wait_exit();

    let late = keeper.join(&[]);
    wait_until("the values", || {
        values(late.client(), ">") == ["config.mode=fast", "config.size=9", "price.a=2"]
    });
    assert_eq!(values(late.client(), "*.a"), ["price.a=2"]);
    assert_eq!(values(late.client(), "price.b"), [""; 0]);
    let mut client = late.client();
    client.subscribe("config.mode");
    let stored = client.receive().headers;
    assert!(stored.ends_with(&[b"Colour: red\r\n", MARK].concat()), "{}", stored.escape_ascii());
    retain(&mut keeper.client(), "config.mode", "", "slow");
    let live = client.receive();
    assert!(live.payload == b"slow" && !live.headers.ends_with(MARK));
    let server = format!("--server={}", late.address("client"));
    assert_eq!(output(&mut bruit(&["sub", "price.*", "--count=1", &server])), "2\n");
}

#[test]
fn values_obey_permissions_and_unsub_limits() {
    let users = tempfile::NamedTempFile::new().unwrap();
    let user = "name = \"anyone\"\ndeny_subscribe = [\"a.secret\"]";
    std::fs::write(&users, format!("version = 1\ndefault_user = \"anyone\"\n[[user]]\n{user}"))
        .unwrap();
    let node = Node::start(&["--retain=>", "--client-users-file", users.path().to_str().unwrap()]);
    let mut client = node.client();
    ["a.1", "a.secret", "a.2", "a.3"].iter().for_each(|subject| client.publish(subject, "x"));
    client.flush();
    assert_eq!(values(node.client(), "a.*"), ["a.1=x", "a.2=x", "a.3=x"]);
    client.send("SUB a.* 1\r\nUNSUB 1 2\r\nSUB a.1 2\r\nUNSUB 2\r\n");
    assert_eq!(Vec::from_iter(client.drain().into_iter().map(|it| it.sid)), ["1", "1"]);
}

#[test]
fn a_full_store_and_a_bad_time_to_live_are_refusals_that_the_publisher_survives() {
    let node = Node::start(&["--retained-bytes=4KiB"]);
    let (mut client, large) = (node.client(), "x".repeat(3000));
    client.subscribe(">");
    retain(&mut client, "a", "", &large);
    client.receive();
    for (headers, cause) in
        [("", "store of retained values is full"), ("Bruit-TTL: 50d\r\n", "Bruit-TTL")]
    {
        retain(&mut client, "b", headers, &large);
        let Reply::Line(line) = client.read() else { panic!("it was delivered") };
        assert!(line.starts_with("-ERR 'Permissions Violation") && line.contains(cause), "{line}");
    }
    let publish = || {
        bruit(&["pub", "--retain", "b", &large, &format!("--server={}", node.address("client"))])
    };
    assert_fails(run(publish(), b""), 1, "is full");
    assert_eq!(node.metric("bruit_retained_drops_total{reason=\"refused\"}"), 2.0);
    retain(&mut client, "a", "", "");
    client.flush();
    output(&mut publish());
    assert_eq!(values(node.client(), ">"), [format!("b={large}")]);
}

#[test]
fn values_of_many_times_the_allowance_reach_a_subscriber_that_reads_late() {
    let node = Node::start(&["--retain=>", "--client-max-pending=2MiB"]);
    let (mut publisher, mut reader, payload) = (node.client(), node.client(), [7; 1000]);
    (0..30_000).for_each(|number| publisher.publish(&format!("a.{number}"), payload));
    publisher.flush();
    reader.send("SUB a.* 1\r\n");
    wait_until("it has begun", || node.metric("bruit_client_delivered_messages_total") > 0.0);
    (0..100).for_each(|number| publisher.publish(&format!("a.{number}"), "newer"));
    publisher.flush();
    let last = BTreeMap::from_iter(reader.drain().into_iter().map(|it| (it.subject, it.payload)));
    let newer = last.values().filter(|payload| *payload == b"newer").count();
    assert_eq!((last.len(), newer), (30_000, 100));
}

#[test]
fn a_subscriber_whose_relay_was_cut_off_for_too_long_gets_what_changed() {
    let _turn = alone();
    let flags = ["--retain=>", "--retention-time=1s", "--client-on-gap=ignore"];
    let nodes = crate::support::cluster(3, &flags);
    let (mut publisher, mut subscriber) = (nodes[0].client(), nodes[2].client());
    subscriber.subscribe("a.*");
    ["a.same", "a.changed", "a.deleted"]
        .iter()
        .for_each(|subject| publisher.publish(subject, "old"));
    (0..3).for_each(|_| assert_eq!(subscriber.receive().payload, b"old"));
    nodes[2].signal(Signal::SIGSTOP);
    wait_until("it is given up", || {
        nodes[..2].iter().all(|node| node.metric("bruit_lane_neighbors") == 8.0)
    });
    publisher.publish("a.changed", "new");
    publisher.publish("a.deleted", "");
    publisher.flush();
    std::thread::sleep(std::time::Duration::from_secs(2));
    nodes[2].signal(Signal::SIGCONT);
    let mut changes = [(); 2].map(|()| subscriber.receive()).map(|it| (it.subject, it.payload));
    changes.sort();
    assert_eq!(changes, [("a.changed".into(), b"new".into()), ("a.deleted".into(), vec![])]);
    assert_eq!(subscriber.drain(), []);
}
