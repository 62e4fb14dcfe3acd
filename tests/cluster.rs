//! Clusters of real processes on loopback, used as an operator and an application would use them.

pub mod support;

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::UdpSocket;
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rand::{Rng, RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use support::load::{assert_complete, failures, stop, subscribers, wait_flow};
use support::nats::Reply;
use support::{Node, PATIENCE, Process, bruit, cluster, output, wait_until};

/// A running `bruit sub`.
struct Sub {
    _process: Process,
    lines: mpsc::Receiver<String>,
}

impl Sub {
    const PROBE: &str = "is anybody there?";

    /// Returns once the subscription is in force.
    fn start(node: &Node, subject: &str) -> Self {
        let mut command = bruit(&["sub", subject, &server(node)]);
        let mut process = Process::spawn(command.stdout(Stdio::piped())).unwrap();
        let stdout = BufReader::new(process.0.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || {
            stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let mut client = node.client();
        wait_until("bruit sub to subscribe", || {
            client.publish(subject, Self::PROBE);
            lines.try_recv().is_ok()
        });
        Self { _process: process, lines }
    }

    fn take(&self, count: usize) -> Vec<String> {
        let lines = std::iter::from_fn(|| self.lines.recv_timeout(PATIENCE).ok());
        lines.filter(|line| line != Self::PROBE).take(count).collect()
    }
}

fn server(node: &Node) -> String {
    format!("--server={}", node.address("client"))
}

/// Pipes a file into `bruit pub`, and expects each line once at each `bruit sub`.
fn spread_file(path: &str, from: &Node, subs: &[Sub], is_ordered: bool) {
    let file = std::fs::File::open(path).unwrap();
    assert!(bruit(&["pub", "text", &server(from)]).stdin(file).status().unwrap().success());
    let text = std::fs::read_to_string(path).unwrap();
    let mut expected: Vec<&str> = text.lines().collect();
    for sub in subs {
        let mut lines = sub.take(expected.len());
        if !is_ordered {
            expected.sort_unstable();
            lines.sort_unstable();
        }
        assert!(
            lines == expected,
            "got {} lines that are not the {} of {path}",
            lines.len(),
            expected.len()
        );
    }
}

/// Whether these nodes reach each other on every lane, through no other node.
fn are_connected(nodes: &[Node]) -> bool {
    let lanes = Vec::from_iter(nodes.iter().map(Node::lanes));
    let place = |address| nodes.iter().position(|node| node.address("listen") == address);
    (0..lanes[0].len()).all(|lane| {
        let (mut reached, mut to_visit) = (HashSet::from([0]), vec![0]);
        while let Some(node) = to_visit.pop() {
            let links = lanes[node][lane].links.iter();
            let neighbors = links.filter_map(|link| place(link.peer.address));
            to_visit.extend(neighbors.filter(|neighbor| reached.insert(*neighbor)));
        }
        reached.len() == nodes.len()
    })
}

fn eight_mixed_nodes_spread_a_file(broadcast: &str) {
    let flags = |index: usize| {
        let io = ["--io=uring", "--io=epoll"][index % 2];
        [io, ["--shards=1", "--shards=2"][index / 2 % 2], "--broadcast", broadcast]
    };
    let mut nodes = vec![Node::start(&flags(0))];
    (1..8).for_each(|index| nodes.push(nodes[0].join(&flags(index))));
    nodes.iter().for_each(Node::wait_ready);
    let mut subs: Vec<Sub> = nodes.iter().map(|node| Sub::start(node, "text")).collect();
    let is_ordered = broadcast == "tree";

    spread_file("Cargo.lock", &nodes[3], &subs, is_ordered);
    // A flood is not repaired, and in a cluster this young the seed may be the only way to a node.
    wait_until("a way round the seed", || is_ordered || are_connected(&nodes[1..]));
    drop((nodes.remove(0), subs.remove(0)));
    spread_file("Cargo.lock", &nodes[5], &subs, is_ordered);
    // A repeat of any line would come in place of one of these.
    spread_file("LICENSE", &nodes[2], &subs, is_ordered);
}

#[test]
fn eight_mixed_nodes_deliver_a_file_in_order_and_again_after_the_seed_is_killed() {
    eight_mixed_nodes_spread_a_file("tree");
}

#[test]
fn eight_mixed_nodes_flood_a_file_once_and_again_after_the_seed_is_killed() {
    eight_mixed_nodes_spread_a_file("flood");
}

#[test]
fn an_idle_member_uses_under_a_hundredth_of_a_core_and_32_mib() {
    let nodes = cluster(6, &["--shards=2"]);
    let process = nodes[3].process();
    // The target is for the optimised build. A debug build must still show that it sleeps.
    let limit = if cfg!(debug_assertions) { 0.05 } else { 0.01 };
    let mut shares = Vec::new();
    // Joining costs more than idling, and takes as long as the machine's load makes it.
    while shares.last().is_none_or(|share| *share >= limit) {
        assert!(shares.len() < 10, "shares of a core, two seconds each: {shares:?}");
        let (before, start) = (process.cpu_time().unwrap(), Instant::now());
        std::thread::sleep(Duration::from_secs(2));
        shares.push((process.cpu_time().unwrap() - before).div_duration_f64(start.elapsed()));
    }
    let peak = process.peak_rss().unwrap();
    println!("shares of a core {shares:.4?}, peak memory {peak}");
    assert!(peak < 32 << 20, "{peak} bytes were resident");
}

#[test]
fn every_size_up_to_the_limit_arrives_and_one_byte_more_is_refused() {
    for (mode, limit) in [("--broadcast=tree", 1 << 20), ("--broadcast=flood", 60 << 10)] {
        let nodes = cluster(3, &[mode]);
        let (mut publisher, mut subscriber) = (nodes[1].client(), nodes[2].client());
        subscriber.subscribe("sized");
        assert_eq!(publisher.info["max_payload"], limit);
        let mut content = vec![0; limit + 1];
        ChaCha8Rng::seed_from_u64(1).fill_bytes(&mut content);

        // The middle range holds both sides of every datagram size in use, whatever the headers.
        let sizes: Vec<usize> = (0..=1).chain(1050..=1500).chain(limit - 1..=limit).collect();
        sizes.iter().for_each(|size| publisher.publish("sized", &content[..*size]));
        let mut arrived: Vec<Vec<u8>> =
            sizes.iter().map(|_| subscriber.receive().payload).collect();
        arrived.sort_by_key(Vec::len);
        assert!(arrived.iter().eq(sizes.iter().map(|size| &content[..*size])), "with {mode}");

        publisher.send(format!("PUB sized {}\r\n", limit + 1));
        assert_eq!(publisher.read(), Reply::Line("-ERR 'Maximum Payload Violation'".into()));
        nodes[1].client().publish("sized", "after");
        assert_eq!(subscriber.receive().payload, b"after");
        assert_eq!(failures(&nodes), 0.0);
    }
}

#[test]
fn a_node_that_restarts_at_once_is_heard_from_its_first_message_at_the_same_or_a_new_address() {
    let others = cluster(3, &[]);
    let subscribers = subscribers(&others, 3);
    let data = tempfile::tempdir().unwrap();
    let data_dir = format!("--data-dir={}", data.path().display());
    // On an address of its own, no other test can take the port between two lives.
    let mut listen = "127.0.7.1:0".to_owned();
    let mut ids = Vec::new();
    let mut sent = 0;
    for life in 0..3 {
        let node = others[0].join(&[&data_dir, "--listen", &listen]);
        let publisher = node.publisher(life, 64, 2000);
        wait_flow(&subscribers, 200);
        sent += stop([publisher]);
        assert_complete(&subscribers, sent);

        let (id, address) = (node.status()["node"].clone(), node.address("listen"));
        wait_until("the new life to replace the old one on every lane", || {
            let links = others.iter().flat_map(Node::links);
            let mut to_it = links.filter(|link| id == link.peer.id.to_string());
            node.is_ready() && to_it.all(|link| link.peer.address == address)
        });
        ids.push(id);
        listen = if life == 0 { address.to_string() } else { "127.0.7.2:0".to_owned() };
    }
    assert!(ids[0].is_string() && ids.iter().all(|id| *id == ids[0]), "{ids:?}");
}

#[test]
fn a_subscriber_that_stops_reading_is_cut_off_and_the_others_lose_nothing() {
    let nodes = cluster(3, &["--client-max-pending=2MiB", "--client-stall-time=1s"]);
    let subscribers = subscribers(&nodes, 1);
    let mut stuck = nodes[1].client();
    stuck.subscribe("load.>");
    let publisher = nodes[0].publisher(0, 4096, 2000);
    wait_until("it to be cut off", || {
        nodes[1].metric(r#"bruit_client_closes_total{reason="slow_consumer"}"#) == 1.0
    });
    wait_flow(&subscribers, 500);
    assert_complete(&subscribers, stop([publisher]));
    while stuck.read() != Reply::Closed {}
    assert_eq!(failures(&nodes), 0.0);
}

#[test]
fn a_subscriber_that_reads_too_slowly_is_cut_off_before_the_others_lose_anything() {
    // The kernel's buffers hide a slow reader's progress for up to a second at a time.
    let patient = ["--client-stall-time=1500ms", "--client-stall-rate=100KiB"];
    let nodes =
        cluster(2, &[&patient[..], &["--client-max-pending=4MiB", "--slowdown-floor=1"]].concat());
    let subscribers = subscribers(&nodes[1..], 1);
    let mut slow = nodes[1].client();
    slow.subscribe("load.>");
    let publisher = nodes[0].publisher(0, 8192, 1000);
    // A fifth of what is offered, and far more than the rate that earns it a wait.
    let mut chunk = vec![0; 16 << 10];
    let start = Instant::now();
    while nodes[1].metric(r#"bruit_client_closes_total{reason="slow_consumer"}"#) == 0.0 {
        assert!(start.elapsed() < PATIENCE, "it was never cut off");
        for _ in 0..10 {
            // The read fails once it has been cut off.
            let _ = slow.stream().read_exact(&mut chunk);
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    assert_complete(&subscribers, stop([publisher]));
}

/// Bytes that no port expects: empty, cut short, random, deeply nested and with huge lengths.
fn rubbish() -> Vec<Vec<u8>> {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    let mut inputs = vec![
        Vec::new(),
        b"PUB a 18446744073709551615\r\n".to_vec(),
        b"HPUB a 4294967295 4294967295\r\n".to_vec(),
        b"GET /status HTTP/1.1\r\nContent-Length: 99999999999999\r\n".to_vec(),
        [&b"CONNECT "[..], &[b'['; 3000], b"\r\n"].concat(),
        vec![b'l'; 60_000],
        b"d1:t99999999999:".to_vec(),
    ];
    for lane in 0..10 {
        inputs.push(vec![lane]);
        inputs.extend([0x00, 0xff].map(|fill| [&[lane][..], &[fill; 1199]].concat()));
        for kind in 0..8 {
            let mut noise = vec![0; rng.random_range(0..1500)];
            rng.fill_bytes(&mut noise);
            inputs.push([&[lane, kind][..], &noise].concat());
        }
    }
    inputs
}

#[test]
fn rubbish_on_every_port_is_counted_and_disturbs_no_traffic() {
    for io in ["--io=uring", "--io=epoll"] {
        let nodes = cluster(2, &[io, "--dht=127.0.0.1:0"]);
        let target = &nodes[1];
        let subscribers = subscribers(&nodes, 1);
        let publisher = nodes[0].publisher(0, 64, 1000);
        wait_flow(&subscribers, 10);
        let (lines, memory) = (target.log().lines().count(), target.process().peak_rss().unwrap());

        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        for input in rubbish() {
            for port in ["listen", "dht"] {
                socket.send_to(&input, target.address(port)).unwrap();
            }
            for port in ["listen", "client", "admin"] {
                // The node may hang up before it has read it all.
                let _ = target.connect(port).write_all(&input);
            }
        }
        wait_until("the rejects to be counted", || target.metric("bruit_link_drops_total") >= 80.0);
        wait_flow(&subscribers, 100);
        assert_complete(&subscribers, stop([publisher]));
        assert_eq!(target.failures(), 0.0);
        assert!(target.log().lines().count() < lines + 100, "the log is not rate-limited");
        assert!(target.process().peak_rss().unwrap() < memory + (32 << 20));
    }
}

#[test]
fn the_cluster_benchmark_accounts_for_every_message() {
    let flags = "bench cluster --nodes 4 --origins 3 --rate 2000 --seconds 0.5 --json";
    let report = output(&mut bruit(&flags.split(' ').collect::<Vec<_>>()));
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let number = |key: &str| report[key].as_f64().unwrap_or_else(|| panic!("no {key} in {report}"));
    assert!((1000.0..=1002.0).contains(&number("offered")), "{report}");
    assert!(
        number("accepted") > 0.0 && number("delivered") == 4.0 * number("accepted"),
        "{report}"
    );
    assert_eq!(["lost", "duplicates", "reordered", "damaged"].map(number), [0.0; 4]);
    assert!(number("copies_per_delivery") >= 1.0 && number("p50_us") <= number("p999_us"));
}
