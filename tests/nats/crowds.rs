//! Thousands of clients at once, against the node's memory and the patience of one healthy client.
//!
//! The ignored tests are the full sizes, with their time limits: run them on a release build.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bruit::bench::process::with_free_ports;
use bruit::client::{Login, Session, client_config};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::support::{BRUIT, Client, Node, PATIENCE, alone, command, program, wait_until};
use crate::{Secrets, borrowed};

const MIB: usize = 1 << 20;

fn allow_all_descriptors() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
}

fn peak_mib(node: &Node) -> usize {
    node.process().peak_rss().unwrap() as usize / MIB
}

fn subscribers(node: &Node, count: usize, subject: &str) -> Vec<Client> {
    let mut all = Vec::from_iter((0..count).map(|_| node.client()));
    all.iter_mut().for_each(|client| _ = client.subscribe(subject));
    all
}

/// The longest that a healthy client on each shard waits for a `PONG` while `action` runs.
fn longest_ping_during(node: &Node, action: impl FnOnce()) -> Duration {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (mut clients, is_over) = ([node.client(), node.client()], AtomicBool::new(false));
    std::thread::scope(|scope| {
        let pinger = scope.spawn(|| {
            let mut longest = Duration::ZERO;
            while !is_over.load(Ordering::Relaxed) {
                for client in &mut clients {
                    let start = Instant::now();
                    client.flush();
                    longest = longest.max(start.elapsed());
                }
                std::thread::sleep(Duration::from_millis(2));
            }
            longest
        });
        let stop = Stop(&is_over);
        action();
        drop(stop);
        pinger.join().unwrap()
    })
}

fn one_large_message_reaches(count: usize, flag: &str) {
    allow_all_descriptors();
    let node = Node::start(&[flag]);
    let (readers, payload) = (subscribers(&node, count, "a"), vec![b'x'; MIB]);
    let expected = [format!("MSG a 1 {MIB}\r\n").as_bytes(), &payload, b"\r\n"].concat();
    let (before, mut buffer) = (peak_mib(&node), vec![0; expected.len()]);
    readers.iter().for_each(|reader| reader.stream().set_nonblocking(true).unwrap());
    let ping = longest_ping_during(&node, || {
        node.client().publish("a", &payload);
        let mut unfinished = Vec::from_iter(readers.iter().map(|it| (it.stream(), &expected[..])));
        let start = Instant::now();
        while !unfinished.is_empty() {
            assert!(start.elapsed() < PATIENCE, "{} are still reading", unfinished.len());
            unfinished.retain_mut(|(stream, rest)| {
                let len = stream.read(&mut buffer).unwrap_or(0);
                assert!(rest.split_off(..len) == Some(&buffer[..len]));
                !rest.is_empty()
            });
        }
    });
    let more = peak_mib(&node) - before;
    println!("{count} subscribers: {more} MiB more, longest ping {ping:?}");
    assert!(more < 64, "{more} MiB");
}

#[test]
fn a_large_message_reaches_hundreds_for_the_memory_of_one() {
    let _turn = alone();
    ["--io=auto", "--io=epoll"].into_iter().for_each(|io| one_large_message_reaches(300, io));
}

#[test]
#[ignore = "moves 10 GiB"]
fn a_large_message_reaches_ten_thousand_for_under_64_mib() {
    let _turn = alone();
    one_large_message_reaches(10_000, "--io=auto");
}

/// Stalled uploads, stopped readers and subscriptions that close at once, in that order and each
/// while the one before lasts. Returns the longest wait for a `PONG`.
fn survive(node: &Node, uploads: usize, readers: usize, subscriptions: usize) -> Duration {
    allow_all_descriptors();
    let upload = [format!("PUB big {MIB}\r\n").as_bytes(), &vec![0; MIB - 1]].concat();
    let mut stalled: Vec<(TcpStream, usize)> = Vec::new();
    let during_uploads = longest_ping_during(node, || {
        stalled.extend((0..uploads).map(|_| (node.client().stream().try_clone().unwrap(), 0)));
        for _ in 0..3 {
            for (stream, sent) in &mut stalled {
                stream.set_nonblocking(true).unwrap();
                *sent += stream.write(&upload[*sent..]).unwrap_or(0);
            }
        }
        let mut healthy = node.client();
        healthy.publish("big", vec![0; MIB]);
        healthy.flush();
    });
    let during_flood = longest_ping_during(node, || {
        let (_stopped, mut healthy) = (subscribers(node, readers, "feed"), node.client());
        healthy.subscribe("feed");
        let burst = format!("PUB feed 1000\r\n{}\r\n", "x".repeat(1000)).repeat(100);
        let cut_off = || node.metric("bruit_client_closes_total{reason=\"slow_consumer\"}");
        while cut_off() < readers as f64 {
            for _ in 0..20 {
                healthy.send(&burst);
                assert_eq!(healthy.drain().len(), 100);
            }
        }
    });
    let during_subscriptions = longest_ping_during(node, || {
        let subscribe = |owner| {
            let mut client = node.client();
            let each = (0..subscriptions / 100).map(|sid| format!("SUB c{owner}.{sid} {sid}\r\n"));
            client.send(each.collect::<String>());
            client.flush();
            client
        };
        let owners = Vec::from_iter((0..100).map(subscribe));
        assert!(node.metric("bruit_client_subscriptions") >= subscriptions as f64);
        drop(owners);
        wait_until("their memory to be freed", || node.metric("bruit_memory_booked_bytes") < 1e4);
    });
    let pings = [during_uploads, during_flood, during_subscriptions];
    let resident = node.status()["resident_bytes"].as_u64().unwrap() >> 20;
    println!("peak {} MiB, then {resident} MiB, longest pings {pings:?}", peak_mib(node));
    pings.into_iter().max().unwrap()
}

#[test]
fn a_node_stays_near_its_budget_among_stalled_uploads_and_stopped_readers() {
    let _turn = alone();
    let node = Node::start(&["--memory-budget=32MiB", "--retention-bytes=32MiB", "--shards=2"]);
    survive(&node, 300, 50, 50_000);
    assert!(peak_mib(&node) < 160, "{} MiB", peak_mib(&node));
}

#[test]
#[ignore = "is timed"]
fn with_512_mib_a_node_survives_each_crowd_and_answers_pings_within_50_ms() {
    let _turn = alone();
    // What a limit of 512 MiB leaves beside the default retention.
    let node = Node::start(&["--memory-budget=205MiB"]);
    assert!(survive(&node, 2000, 500, 1_000_000) < Duration::from_millis(50));
    assert!(peak_mib(&node) < 512);
}

#[test]
fn the_budget_follows_the_limit_of_the_process() {
    let Some(prlimit) = program("prlimit") else { return };
    let mut limited = command(prlimit);
    limited.args(["--data=2147483648", BRUIT, "run"]).args(with_free_ports(&["--shards=1"]));
    let budget = Node::spawn(None, &mut limited).metric("bruit_memory_budget_bytes") as usize;
    assert!(budget <= (2048 - 204 - 256) * MIB, "{budget}");
}

#[test]
#[ignore = "is timed"]
fn two_thousand_tls_clients_with_hashed_passwords_connect_at_once() {
    let Some(secrets) = Secrets::create() else { return };
    let _turn = alone();
    allow_all_descriptors();
    let hash = "$2a$11$abcdefghijklmnopqrstuuh6TXhDrhdxFo07fAO//Ul9md0zOW2/m";
    let user = |number| format!("[[user]]\nname = 'u{number}'\npassword = '{hash}'\n");
    std::fs::write(secrets.path("users"), String::from_iter((0..10).map(user))).unwrap();
    let mut flags = secrets.flags();
    flags.push(format!("--client-users-file={}", secrets.path("users")));
    let node = Node::start(&borrowed(&flags));
    let trust = client_config(Some(secrets.path("cert").as_ref()), None).unwrap();
    let (address, gate, start) =
        (node.address("client"), std::sync::Barrier::new(2000), Instant::now());
    let connect = |number: usize| {
        let user = Some((format!("u{}", number % 10), "hunter2".to_owned()));
        let login =
            Login { user, tls: Some((trust.clone(), "localhost".into())), ..Login::default() };
        gate.wait();
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Session::open(stream, &login).unwrap()
    };
    let _sessions: Vec<_> = std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..2000).map(|number| scope.spawn(move || connect(number))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let busy = node.metric("bruit_shard_busy_seconds_total");
    println!("all were in after {:?}, for {busy} s on the shards\n{}", start.elapsed(), node.log());
    assert_eq!(node.metric("bruit_client_connections"), 2000.0);
}
