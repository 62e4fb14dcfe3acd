//! Gossip, its clients, the DHT and the ledger at once for half an hour, while packets are lost and nodes come
//! and go. Needs root. `SOAK_MINUTES` sets another length:
//!
//! ```text
//! cargo test --release --test soak -- --ignored --nocapture
//! ```

#[path = "../../tests/dlt/live.rs"]
#[doc(hidden)]
pub mod live;
#[path = "../../tests/dlt/strict.rs"]
#[doc(hidden)]
pub mod strict;
#[path = "../../tests/support/mod.rs"]
pub mod support;

mod churn;
mod errands;
mod footprint;
mod ledger;

use std::thread;
use std::time::{Duration, Instant};

use bruit::bench::load::{Content, Publisher};
use bruit::bench::schedule::{Schedule, now};
use serde_json::Value;

use churn::Churn;
use footprint::Footprint;
use ledger::Upstream;
use support::load::{assert_complete, longest_pause, subscribers};
use support::{Host, Network, Node, bruit, output, wait_until};

const LOSS_PERCENT: u32 = 2;
const SETTLING: Duration = Duration::from_secs(5);
const DHT_QUERIES_PER_SECOND: u32 = 40;

/// A node that stays up throughout, and what is published on it and asked of it.
struct Resident {
    flags: [&'static str; 2],
    payload_bytes: usize,
    rate: u64,
    is_keyed: bool,
    dht_method: &'static str,
}

const RESIDENTS: [Resident; 3] = [
    Resident {
        flags: ["--io=uring", "--shards=1"],
        payload_bytes: 64,
        rate: 200,
        is_keyed: true,
        dht_method: "announce",
    },
    Resident {
        flags: ["--io=epoll", "--shards=2"],
        payload_bytes: 1024,
        rate: 100,
        is_keyed: false,
        dht_method: "get-peers",
    },
    Resident {
        flags: ["--io=uring", "--shards=2"],
        payload_bytes: 200_000,
        rate: 1,
        is_keyed: false,
        dht_method: "find-node",
    },
];

/// Caps that the load reaches in the first minutes, so that any later growth is a leak.
const CAPS: [&str; 4] = [
    "--retention-bytes=32MiB",
    "--dedup-keys=131072",
    "--dht-peer-bytes=256KiB",
    "--stream-memory=120s",
];

#[test]
#[ignore = "takes half an hour"]
fn memory_and_descriptors_level_off_and_the_counters_add_up() {
    let minutes = std::env::var("SOAK_MINUTES").map_or(30, |text| text.parse().expect("minutes"));
    let length = Duration::from_mins(minutes);
    // The nodes inherit this. On huge pages memory moves 2 MiB at a time, which blurs any trend.
    nix::sys::prctl::set_thp_disable(true).unwrap();
    let network = Network::create().expect("the soak needs root");
    let lossy_host = || {
        let host = network.host();
        host.lose(LOSS_PERCENT);
        host
    };
    let (hosts, data) = ([(); 3].map(|()| lossy_host()), tempfile::tempdir().unwrap());
    let mut upstream = hosts[0].enter(Upstream::listen);

    let mut nodes = Vec::new();
    for (host, resident) in hosts.iter().zip(&RESIDENTS) {
        let mut flags = nodes.first().map_or_else(|| vec![upstream.as_seed()], joining);
        flags.push(format!("--data-dir={}/{}", data.path().display(), host.ip));
        flags.extend(resident.flags.map(String::from));
        nodes.push(start(host, flags));
    }
    upstream.wait_for(&nodes);
    let before_joining = undelivered(&nodes);
    let mut churn = Churn::new([(); 3].map(|()| lossy_host()), &nodes, data.path());
    let subscribers = subscribers(&nodes, churn::ORIGINS.end);
    let publishers =
        Vec::from_iter((0..).zip(&nodes).map(|(origin, node)| publish(node, origin, length)));

    let end = Instant::now() + length;
    let (footprints, dht_reports) = thread::scope(|scope| {
        let footprints = scope.spawn(|| Footprint::watch(&nodes, end));
        let queries = nodes.iter().zip(&RESIDENTS).map(|(node, resident)| {
            let client = lossy_host();
            scope.spawn(move || query_dht(&client, node, resident.dht_method, length))
        });
        let queries = Vec::from_iter(queries);
        scope.spawn(|| upstream.produce_until(end));
        churn.run_until(end, &subscribers);
        (
            footprints.join().unwrap(),
            Vec::from_iter(queries.into_iter().map(|it| it.join().unwrap())),
        )
    });

    Footprint::print(&footprints);
    let sent =
        publishers.into_iter().map(|it| it.finish().unwrap().sent()).sum::<u64>() + churn.sent;
    let dropped: u64 = hosts.iter().map(Host::dropped).sum();
    println!(
        "{sent} messages, {} visitors, {dropped} packets dropped at the residents",
        churn.visitors
    );
    println!("longest pause of any publisher's messages: {:?}", longest_pause(&subscribers));

    assert_complete(&subscribers, sent);
    nodes.iter().zip(&dht_reports).for_each(|(node, report)| assert_dht_adds_up(node, report));
    upstream.assert_followed_by(&nodes);
    assert_gossip_adds_up(&nodes, &before_joining, &churn, sent);
    footprints.iter().for_each(Footprint::assert_level);
}

/// Starts a node that speaks all three protocols, and waits until it has joined.
fn start(host: &Host, mut flags: Vec<String>) -> Node {
    flags.extend([format!("--dht={}:6881", host.ip), format!("--dlt={}:2001", host.ip)]);
    let node = host.node(&Vec::from_iter(flags.iter().map(String::as_str).chain(CAPS)));
    node.wait_ready();
    node
}

/// The flags that lead to `node` in each protocol.
fn joining(node: &Node) -> Vec<String> {
    let (dht, dlt) = (node.address("dht"), node.address("dlt"));
    vec![node.as_seed(), format!("--dht-bootstrap={dht}"), format!("--dlt-seed={dlt}")]
}

fn publish(node: &Node, origin: u32, length: Duration) -> Publisher {
    let Resident { payload_bytes: size, rate, is_keyed, .. } = RESIDENTS[origin as usize];
    let content = Content { is_keyed, ..Content::new(&format!("load.{origin}"), size) };
    let schedule = Schedule::new(now(), length, Some(rate));
    Publisher::start_with(node.connect("client"), content, origin, schedule, u64::MAX).unwrap()
}

fn query_dht(client: &Host, node: &Node, method: &str, length: Duration) -> Value {
    let mut bench = bruit(&["bench", "dht", "--json", "--method", method]);
    bench.arg(format!("--target={}", node.address("dht")));
    bench.args([
        format!("--rate={DHT_QUERIES_PER_SECOND}"),
        format!("--seconds={}", length.as_secs()),
    ]);
    serde_json::from_str(&client.enter(|| output(&mut bench))).unwrap()
}

/// For each resident, what the others have published, the ledger's messages included, less what it
/// has delivered. It is read once the traffic has settled.
fn undelivered(nodes: &[Node]) -> Vec<f64> {
    thread::sleep(SETTLING);
    let published = |node: &Node| node.metric("bruit_gossip_published_messages_total");
    let delivered = |node: &Node| node.metric("bruit_gossip_delivered_messages_total");
    let read = || Vec::from_iter(nodes.iter().map(|node| (published(node), delivered(node))));
    // Ledger relays never stop sending heartbeats, and a reading must fall between two.
    let counts = support::wait_for("the counters to stand still", || {
        let before = read();
        thread::sleep(Duration::from_millis(200));
        (read() == before).then_some(before)
    });
    let by_all: f64 = counts.iter().map(|(published, _)| published).sum();
    counts.iter().map(|(published, delivered)| by_all - published - delivered).collect()
}

/// Each resident delivered what all other nodes published since it joined, and wrote to its
/// subscriber what clients sent.
fn assert_gossip_adds_up(
    nodes: &[Node],
    before_joining: &[f64],
    churn: &Churn<'_>,
    by_clients: u64,
) {
    let by_visitors = churn.sent + errands::PUBLISHED * u64::from(churn.visitors);
    let owed = Vec::from_iter(undelivered(nodes).iter().map(|it| it + by_visitors as f64));
    assert_eq!(owed, before_joining, "deliveries differ from what the others published");
    for (node, on_errands) in nodes.iter().zip(churn.delivered) {
        assert_eq!(node.metric("bruit_gossip_missed_messages_total"), 0.0);
        assert_eq!(
            node.metric("bruit_client_delivered_messages_total"),
            (by_clients + on_errands) as f64
        );
        wait_until("all client connections but the subscriber's to be counted as closed", || {
            node.metric("bruit_client_accepted_total")
                == node.metric("bruit_client_closes_total") + 1.0
        });
    }
}

/// The node counted every query that was answered, and no more went unanswered than loss explains.
fn assert_dht_adds_up(node: &Node, report: &Value) {
    let [offered, granted, refused] =
        ["offered", "delivered", "refused"].map(|key| report[key].as_f64().unwrap());
    // Announcements fill the store, and are then refused: that is an answer too.
    let answered = granted + refused;
    let served = node.metric("bruit_dht_queries_total")
        + node.metric(r#"bruit_dht_drops_total{reason="store_full"}"#);
    println!(
        "DHT: {answered} of {offered} queries answered; {served} served, other nodes' included"
    );
    assert!(served >= answered);
    assert!(answered / offered > 1.0 - 3.0 * f64::from(LOSS_PERCENT) / 100.0);
}
