//! Checked load on running nodes, and what their links look like meanwhile.

use std::time::Duration;

use bruit::bench::check::Tally;
pub use bruit::bench::load::{Publisher, Subscriber};
use bruit::bench::schedule::{Schedule, now};
use bruit::gossip::{LaneStatus, LinkStatus};

use super::{Node, PATIENCE, wait_until};

/// Longer than any test: publishers are stopped by hand.
const UNTIL_STOPPED: Duration = Duration::from_secs(3600);

impl Node {
    /// Checks all that publishers `0..origins` send.
    #[track_caller]
    pub fn subscriber(&self, origins: u32) -> Subscriber {
        Subscriber::start(self.connect("client"), "load.>", origins).expect("a subscriber connects")
    }

    /// Publishes `rate` payloads of `size` bytes a second on `load.<origin>`, until stopped. With
    /// no rate, it sends as fast as the node takes them.
    #[track_caller]
    pub fn publisher(&self, origin: u32, size: usize, rate: impl Into<Option<u64>>) -> Publisher {
        let stream = self.connect("client");
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        let schedule = Schedule::new(now(), UNTIL_STOPPED, rate.into());
        Publisher::start(stream, &format!("load.{origin}"), origin, size, schedule)
            .expect("a publisher connects")
    }

    /// Its lanes, from `/status`.
    #[track_caller]
    pub fn lanes(&self) -> Vec<LaneStatus> {
        serde_json::from_value(self.status()["lanes"].take()).expect("the status lists lanes")
    }

    /// Its links to neighbours and gateways, on all lanes.
    #[track_caller]
    pub fn links(&self) -> Vec<LinkStatus> {
        self.lanes().into_iter().flat_map(|lane| lane.links).collect()
    }

    /// How many neighbours and gateways it has declared dead.
    #[track_caller]
    pub fn failures(&self) -> f64 {
        self.metric(r#"bruit_neighbor_downs_total{reason="failed"}"#)
    }
}

/// How many neighbours and gateways these nodes have declared dead, between them.
#[track_caller]
pub fn failures(nodes: &[Node]) -> f64 {
    nodes.iter().map(Node::failures).sum()
}

/// The sum of a metric over these nodes.
#[track_caller]
pub fn total(nodes: &[Node], selector: &str) -> f64 {
    nodes.iter().map(|node| node.metric(selector)).sum()
}

/// The place of the node that has passed on most messages.
#[track_caller]
pub fn busiest(nodes: &[Node]) -> usize {
    let forwarded = |node: &Node| node.metric("bruit_gossip_forwarded_messages_total") as u64;
    (0..nodes.len()).max_by_key(|index| forwarded(&nodes[*index])).expect("there is one")
}

/// A subscriber on each node.
#[track_caller]
pub fn subscribers(nodes: &[Node], origins: u32) -> Vec<Subscriber> {
    nodes.iter().map(|node| node.subscriber(origins)).collect()
}

/// Stops the publishers, and returns how many messages their nodes accepted.
#[track_caller]
pub fn stop(publishers: impl IntoIterator<Item = Publisher>) -> u64 {
    let schedules = Publisher::stop_all(publishers).expect("the publishers were served to the end");
    schedules.iter().map(Schedule::sent).sum()
}

/// How many messages the subscriber that is furthest behind has got.
pub fn least_delivered(subscribers: &[Subscriber]) -> u64 {
    subscribers.iter().map(|each| each.seen().tally().delivered).min().expect("there is one")
}

/// Waits until every subscriber has `count` messages more than the foremost has now.
#[track_caller]
pub fn wait_flow(subscribers: &[Subscriber], count: u64) {
    let foremost = subscribers.iter().map(|each| each.seen().tally().delivered).max();
    let goal = foremost.expect("there is one") + count;
    wait_until("messages to reach every subscriber", || least_delivered(subscribers) >= goal);
}

/// Waits until each subscriber has all `sent` messages or notice of their loss, none of them twice
/// or out of order. Returns how many were lost, over all subscribers.
#[track_caller]
pub fn assert_accounted_for(subscribers: &[Subscriber], sent: u64) -> u64 {
    let mut missed = 0;
    for (index, subscriber) in subscribers.iter().enumerate() {
        let deadline = now() + PATIENCE;
        let seen = loop {
            let seen = subscriber.seen();
            let is_done = seen.tally().delivered + seen.missed >= sent || seen.ended.is_some();
            if is_done || now() > deadline {
                break seen;
            }
            drop(seen);
            std::thread::sleep(Duration::from_millis(10));
        };
        let expected = Tally { delivered: sent.saturating_sub(seen.missed), ..Tally::default() };
        let (gaps, ended) = (seen.gaps, &seen.ended);
        assert_eq!(seen.tally(), expected, "subscriber {index}: {gaps} gaps, ended by {ended:?}");
        missed += seen.missed;
    }
    missed
}

/// Waits until each subscriber has all `sent` messages, once and in order, with no gap notice.
#[track_caller]
pub fn assert_complete(subscribers: &[Subscriber], sent: u64) {
    assert!(sent > 0, "nothing was published");
    assert_eq!(assert_accounted_for(subscribers, sent), 0, "messages were reported missed");
    assert_eq!(subscribers.iter().map(|each| each.seen().gaps).sum::<u64>(), 0, "gap notices");
}

/// The longest that any subscriber waited between two messages of one publisher.
pub fn longest_pause(subscribers: &[Subscriber]) -> Duration {
    subscribers.iter().map(|each| each.seen().longest_pause).max().expect("there is one")
}

/// The messages a second that reach the average subscriber over the next `span`.
pub fn delivery_rate(subscribers: &[Subscriber], span: Duration) -> f64 {
    let total = || subscribers.iter().map(|each| each.seen().tally().delivered).sum::<u64>();
    let (before, start) = (total(), now());
    std::thread::sleep(span);
    (total() - before) as f64 / subscribers.len() as f64 / (now() - start).as_secs_f64()
}
