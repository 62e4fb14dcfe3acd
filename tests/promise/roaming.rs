//! `bruit sub --resume` among relays and leaves that are restarted under it.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::SECOND;
use crate::support::{
    Client, KeyFile, Node, Process, Signal, alone, bruit, cluster, wait_for, wait_until,
};

const ORIGINS: usize = 10;

fn publish(mut client: Client, origin: usize, rate: u64, is_over: &AtomicBool, total: &AtomicU64) {
    let (start, mut number) = (Instant::now(), 0);
    while !is_over.load(Relaxed) {
        let due = (start.elapsed().as_secs_f64() * rate as f64) as u64;
        let texts = (number..due).map(|it| format!("{origin} {it}"));
        client.send(String::from_iter(
            texts.map(|text| format!("PUB feed {}\r\n{text}\r\n", text.len())),
        ));
        client.flush();
        number = due;
        std::thread::sleep(SECOND / 100);
    }
    total.fetch_add(number, Relaxed);
}

/// Stops a node, and starts another in its place.
fn restart(node: &mut Node, flags: &[&str]) {
    let client = format!("--client={}", node.address("client"));
    node.signal(Signal::SIGTERM);
    assert!(node.wait_exit().success());
    *node = Node::start(&[flags, &[&client]].concat());
    node.wait_ready();
}

/// Each second the subscriber is stopped with `signal` and started at the next of five relays, or at
/// the one leaf, while those are restarted in turn. Returns how many lines it has repeated.
fn roam(duration: Duration, rate: u64, on_leaf: bool, signal: Signal) -> u64 {
    let (_turn, key, folder) = (alone(), KeyFile::generate(), tempfile::tempdir().unwrap());
    let key = format!("--gateway-key-file={}", key.path());
    let common = ["--shards=1", "--client-lame-duck=100ms", &key];
    let origins = cluster(ORIGINS, &common);
    let joining = if on_leaf {
        format!("--backbone={}", origins[0].address("listen"))
    } else {
        origins[0].as_seed()
    };
    let flags = [&common[..], &[&joining]].concat();
    let mut relays = Vec::from_iter((0..if on_leaf { 1 } else { 5 }).map(|_| Node::start(&flags)));
    relays.iter().for_each(Node::wait_ready);
    let mut servers = Vec::from_iter(relays.iter().map(|it| it.address("client").to_string()));

    let [cursor, printed, log] = ["cursor", "printed", "log"].map(|name| folder.path().join(name));
    let mut subscribe = || {
        servers.rotate_left(1);
        let mut sub =
            bruit(&["sub", "feed", "-s", &servers.join(","), "--resume", cursor.to_str().unwrap()]);
        let append = |path| File::options().create(true).append(true).open(path).unwrap();
        Process::spawn(sub.stdout(append(&printed)).stderr(append(&log))).unwrap()
    };
    let mut sub = subscribe();
    wait_until("the first cursor", || cursor.exists());

    let (is_over, total, start) = (&AtomicBool::new(false), &AtomicU64::new(0), Instant::now());
    std::thread::scope(|scope| {
        for (origin, client) in origins.iter().map(Node::client).enumerate() {
            scope.spawn(move || publish(client, origin, rate / ORIGINS as u64, is_over, total));
        }
        let _ending = Ending(is_over);
        for round in (1..).take_while(|_| start.elapsed() < duration) {
            if round % 2 == 0 {
                let turn = round / 2 % relays.len();
                restart(&mut relays[turn], &flags);
            }
            std::thread::sleep(
                (start + round as u32 * SECOND)
                    .saturating_duration_since(Instant::now())
                    .max(SECOND / 2),
            );
            assert_eq!(sub.exit_status(), None, "{}", std::fs::read_to_string(&log).unwrap());
            sub.signal(signal).unwrap();
            wait_for("the subscriber to stop", || sub.exit_status());
            sub = subscribe();
        }
    });

    let (mut next, mut repeats, mut line) = ([0; ORIGINS], 0, String::new());
    let mut lines = BufReader::new(File::open(&printed).unwrap());
    wait_until("every message", || {
        while lines.read_line(&mut line).unwrap() > 0 && line.ends_with('\n') {
            let numbers = Vec::from_iter(line.split_whitespace().flat_map(str::parse::<u64>));
            let (origin, number) = (numbers[0] as usize, numbers[1]);
            assert!(
                number <= next[origin],
                "{number} came for {}: {}",
                next[origin],
                std::fs::read_to_string(&log).unwrap()
            );
            if number == next[origin] {
                next[origin] += 1
            } else {
                repeats += 1
            }
            line.clear();
        }
        next.iter().sum::<u64>() == total.load(Relaxed)
    });
    let log = std::fs::read_to_string(&log).unwrap();
    assert!(!log.contains("gap"), "{log}");
    println!(
        "{total:?} messages, {} subscriptions, {repeats} repeats",
        log.matches("subscribed").count()
    );
    repeats
}

/// Ends the publishers, even if the test fails.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn a_subscriber_that_roams_gets_each_message_once() {
    assert_eq!(roam(4 * SECOND, 2000, false, Signal::SIGTERM), 0);
}

#[test]
fn a_subscriber_on_a_leaf_misses_nothing_though_it_is_killed() {
    roam(4 * SECOND, 2000, true, Signal::SIGKILL);
}

#[test]
#[ignore = "the full form, which takes five minutes"]
fn roaming_among_relays_for_five_minutes() {
    assert_eq!(roam(300 * SECOND, 50_000, false, Signal::SIGTERM), 0);
}

#[test]
#[ignore = "the full form, which takes five minutes"]
fn roaming_on_a_leaf_for_five_minutes() {
    assert_eq!(roam(300 * SECOND, 50_000, true, Signal::SIGTERM), 0);
}
