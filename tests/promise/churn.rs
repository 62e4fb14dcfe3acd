//! Nodes that come and go all the time, around three that stay.

use std::collections::BTreeMap;
use std::net::Shutdown;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use super::SECOND;
use crate::support::nats::Reply;
use crate::support::{Client, KeyFile, Node, Signal, alone, wait_until};

/// Places at which one visitor follows another.
const VISITORS: u32 = 3;
/// What each of them, and one publisher that stays, sends in a second, and between two flushes. With the
/// time that visitors take to start, that comes to over 2,000 a second.
const RATE: u32 = 750;
const BATCH: u32 = 10;

/// Counts by publisher.
type Counts = Mutex<BTreeMap<u32, u32>>;

/// Publishes on a schedule until `end`, and notes how much has been accepted.
fn publish(client: &mut Client, id: u32, accepted: &Counts, end: Instant) -> u32 {
    let (start, mut sent) = (Instant::now(), 0);
    while sent == 0 || Instant::now() < end {
        (sent..sent + BATCH).for_each(|number| client.publish("a", format!("{id} {number}")));
        client.flush();
        sent += BATCH;
        accepted.lock().unwrap().insert(id, sent);
        sleep((start + SECOND * sent / RATE).saturating_duration_since(Instant::now()));
    }
    sent
}

/// Notes how much of each publisher has come without a break, and returns the gap notices.
fn receive(mut client: Client, received: &Counts) -> Vec<String> {
    let mut notices = Vec::new();
    while let Reply::Message(message) = client.read() {
        let text = String::from_utf8(message.payload).unwrap();
        let Some((id, number)) = text.split_once(' ').filter(|_| message.subject == "a") else {
            notices.push(text);
            continue;
        };
        let (mut received, number) = (received.lock().unwrap(), number.parse::<u32>().unwrap());
        let next = received.entry(id.parse().unwrap()).or_default();
        assert!(number >= *next, "message {text} came again, or out of order");
        *next += u32::from(number == *next);
    }
    notices
}

fn churn(span: Duration) {
    let _turn = alone();
    let key = KeyFile::generate();
    let key = format!("--gateway-key-file={}", key.path());
    let east = Node::start(&["--cluster=east", &key]);
    let west =
        Node::start(&["--cluster=west", &key, &format!("--gateway={}", east.address("listen"))]);
    let inner = east.join(&["--cluster=east"]);
    inner.wait_ready();
    let (accepted, received) = (Counts::default(), [(); 3].map(|()| Counts::default()));
    let (lives, end) = (AtomicU32::new(1), Instant::now() + span);

    let visit = |place: u32| {
        let home = tempfile::tempdir().unwrap();
        let own_id = format!("--data-dir={}", home.path().display());
        let (seed, cluster) =
            [(&east, "--cluster=east"), (&west, "--cluster=west"), (&inner, "--cluster=east")]
                [place as usize % 3];
        while Instant::now() < end {
            let id = lives.fetch_add(1, Ordering::Relaxed);
            let flags = [cluster, &own_id];
            let mut node = seed.join(&flags[..if id % 3 == 0 { 1 } else { 2 }]);
            let mut client = node.client();
            let sent =
                publish(&mut client, id, &accepted, Instant::now() + SECOND / 10 * (2 + id % 7));
            // These are on their way when it ends, and are promised to nobody.
            (sent..sent + BATCH).for_each(|number| client.publish("a", format!("{id} {number}")));
            let is_orderly = id % 2 == 0;
            node.signal(if is_orderly { Signal::SIGTERM } else { Signal::SIGKILL });
            drop(client);
            assert_eq!(node.wait_exit().success(), is_orderly);
        }
    };
    let notices = scope(|threads| {
        let clients = [&east, &west, &inner].map(|node| {
            let mut client = node.client();
            ["a", "$BRUIT.gap"].into_iter().for_each(|subject| _ = client.subscribe(subject));
            client
        });
        let streams =
            Vec::from_iter(clients.iter().map(|client| client.stream().try_clone().unwrap()));
        let readers = Vec::from_iter(
            clients
                .into_iter()
                .zip(&received)
                .map(|(client, received)| threads.spawn(|| receive(client, received))),
        );
        let visitors =
            Vec::from_iter((0..VISITORS).map(|place| threads.spawn(move || visit(place))));
        publish(&mut inner.client(), 0, &accepted, end);
        visitors.into_iter().for_each(|visitor| visitor.join().unwrap());
        let missing = || {
            let accepted = accepted.lock().unwrap();
            let lacks =
                |received: &Counts, id, count| received.lock().unwrap().get(id) < Some(count);
            Vec::from_iter(
                accepted
                    .iter()
                    .filter(|(id, count)| received.iter().any(|it| lacks(it, *id, *count)))
                    .map(|(id, _)| *id),
            )
        };
        let patience = Instant::now() + 20 * SECOND;
        wait_until("the last messages", || missing().is_empty() || Instant::now() > patience);
        streams.iter().for_each(|stream| stream.shutdown(Shutdown::Both).unwrap());
        let notices = Vec::from_iter(readers.into_iter().flat_map(|reader| reader.join().unwrap()));
        assert_eq!(
            missing(),
            [0; 0],
            "publishers whose accepted messages are missing, with {notices:?}"
        );
        notices
    });
    let messages: u32 = accepted.into_inner().unwrap().values().sum();
    println!("{lives:?} lives had {messages} messages accepted; notices of others: {notices:?}");
}

#[test]
fn three_nodes_that_stay_miss_nothing_while_others_come_publish_stop_and_crash() {
    churn(8 * SECOND);
}

#[test]
#[ignore = "the full form, which takes five minutes"]
fn nor_do_they_in_five_minutes_of_that() {
    churn(300 * SECOND);
}
