//! Nodes embedded in this process, driven through the public Rust API.

#[path = "../support/mod.rs"]
pub mod support;

mod addresses;
mod hook;
mod keys;
mod lifecycle;
mod messages;
mod playback;
mod queues;
mod retained;
mod slow;
mod tasks;

use std::time::Duration;

use bruit::{Config, Event, Message, Node, NodeId, Publisher, Subscription};
use support::{PATIENCE, wait_until};

const SHORT: Duration = Duration::from_millis(200);

fn config(shards: usize) -> Config {
    let mut config = Config::ephemeral();
    config.node.shards = Some(shards);
    config.gossip.lanes = 4;
    config
}

fn joining(seed: &Node, shards: usize) -> Config {
    let mut config = config(shards);
    config.node.seed.push(seed.addresses().listen.into());
    config
}

fn ready(config: Config) -> Node {
    let node = Node::start(config).unwrap();
    wait_until("the node is ready", || node.is_ready());
    node
}

/// A counter, summed over the shards. `name` may be the value of its label.
fn count(node: &Node, name: &str) -> u64 {
    let mut counts = node.report(PATIENCE).unwrap().counts();
    counts.retain(|it| it.name == name || it.label.as_ref().is_some_and(|label| label.1 == name));
    assert!(!counts.is_empty(), "there is no counter {name}");
    counts.iter().map(|count| count.value).sum()
}

/// Reads the next message. A gap fails the test.
fn next<T>(subscription: &mut Subscription, read: impl FnOnce(NodeId, Message<'_>) -> T) -> T {
    loop {
        match subscription.recv_timeout(PATIENCE).expect("a message") {
            Event::Message { origin, message } => return read(origin, message),
            Event::Gap(gap) => panic!("{gap:?}"),
            _ => {}
        }
    }
}

fn next_text(subscription: &mut Subscription) -> String {
    next(subscription, |_, message| String::from_utf8(message.payload.to_vec()).unwrap())
}

fn number(message: Message<'_>) -> u64 {
    u64::from_le_bytes(*message.payload.first_chunk().unwrap())
}

/// Publishes a payload of `size` bytes that begins with each of `numbers`.
fn publish_numbers(
    publisher: &mut Publisher,
    subject: &str,
    numbers: std::ops::Range<u64>,
    size: usize,
) {
    let mut payload = vec![0; size];
    for number in numbers {
        payload[..8].copy_from_slice(&number.to_le_bytes());
        publisher.publish(Message::new(subject, &payload)).unwrap();
    }
}

fn expect_numbers(subscription: &mut Subscription, numbers: std::ops::Range<u64>) {
    for expected in numbers {
        assert_eq!(next(subscription, |_, message| number(message)), expected);
    }
}
