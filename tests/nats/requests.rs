//! Status 503: for a request that nobody hears, and for no other.

use std::time::{Duration, Instant};

use crate::support::{Client, Node, Signal, alone, cluster, wait_until};

/// A client that asks for status 503, and listens on `inbox.*`.
pub fn requester(node: &Node) -> Client {
    let mut client = Client::open(node.connect("client"));
    client.send("CONNECT {\"verbose\":false,\"headers\":true,\"no_responders\":true}\r\n");
    client.subscribe("inbox.*");
    client
}

#[track_caller]
pub fn expect_503(client: &mut Client, inbox: &str) {
    let status = client.receive();
    assert_eq!((&status.subject[..], &status.headers[..]), (inbox, &b"NATS/1.0 503\r\n\r\n"[..]));
}

#[test]
fn each_request_that_nobody_hears_gets_503_and_so_does_one_whose_responder_has_gone() {
    let nodes = cluster(3, &["--shards=2"]);
    let (mut client, mut responder) = (requester(&nodes[0]), nodes[2].client());
    client.send(String::from_iter(
        (0..2000).map(|it| format!("PUB void.{} inbox.{it} 0\r\n\r\n", it / 2)),
    ));
    (0..2000).for_each(|it| expect_503(&mut client, &format!("inbox.{it}")));

    responder.subscribe("ask.*");
    client.send("PUB ask.a inbox.heard 0\r\n\r\nPUB void inbox.void 0\r\n\r\n");
    assert_eq!(responder.receive().reply, "inbox.heard");
    expect_503(&mut client, "inbox.void");
    drop(responder);
    wait_until("a 503", || {
        client.send("PUB ask.a inbox.late 0\r\n\r\n");
        !client.drain().is_empty()
    });
}

#[test]
fn a_relay_that_is_frozen_for_a_moment_is_waited_for() {
    let _turn = alone();
    let nodes = cluster(3, &["--shards=1"]);
    let (mut client, mut responder) = (requester(&nodes[0]), nodes[2].client());
    responder.send("SUB ask 1\r\nUNSUB 1 1\r\n");
    responder.flush();
    nodes[2].signal(Signal::SIGSTOP);
    client.send("PUB ask inbox.heard 0\r\n\r\nPUB void inbox.void 0\r\n\r\n");
    std::thread::sleep(Duration::from_millis(300));
    nodes[2].signal(Signal::SIGCONT);
    assert_eq!(responder.receive().reply, "inbox.heard");
    expect_503(&mut client, "inbox.void");
}

/// Each responder is new, takes one request and ends. Its relay is another than the requester's.
fn subscribe_flush_request(rounds: usize) {
    let nodes = cluster(3, &["--shards=2"]);
    let (mut client, mut responders) = (requester(&nodes[0]), [1, 2].map(|at| nodes[at].client()));
    for round in 0..rounds {
        let responder = &mut responders[round % 2];
        let group = if round % 10 == 0 { "workers" } else { "" };
        responder.send(format!("SUB ask.{round} {group} 1\r\nUNSUB 1 1\r\n"));
        responder.flush();
        client.send(format!("PUB ask.{round} inbox.{round} 0\r\n\r\n"));
        let request = responder.receive();
        responder.publish(&request.reply, "here");
        let answer = client.receive();
        assert_eq!((answer.subject, &answer.payload[..]), (request.reply, &b"here"[..]));
    }
    // Statuses come in the order of their requests, so none can follow this one.
    let mut times = Vec::from_iter((0..rounds / 100).map(|round| {
        let start = Instant::now();
        client.send(format!("PUB void.{round} inbox.void 0\r\n\r\n"));
        expect_503(&mut client, "inbox.void");
        start.elapsed()
    }));
    assert_eq!(nodes[0].metric("bruit_interest_unheard_requests_total"), times.len() as f64);
    times.sort_unstable();
    let (median, last) = (times[times.len() / 2], times[times.len() - 1]);
    println!("{rounds} rounds with no false 503. A true one took {median:?}, at most {last:?}");
}

#[test]
fn no_503_comes_for_a_responder_that_was_confirmed_first() {
    subscribe_flush_request(1000);
}

#[test]
#[ignore = "takes a minute"]
fn no_503_is_false_in_a_hundred_thousand_rounds() {
    subscribe_flush_request(100_000);
}
