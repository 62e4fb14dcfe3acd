//! The same seeded use of queue groups and requests goes to nats-server and to bruit, on one node and
//! on three. Each group, each plain subscription and each requester must get the same.

use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::differential::Reference;
use crate::support::nats::Reply;
use crate::support::{Client, PATIENCE, cluster};

const SEEDS: u64 = 12;
const STEPS: usize = 70;
const STATUS: &str = "NATS/1.0 503";

const NATS_CONFIG: &str = r#"
authorization {
  users = [
    { user: "root", password: "r" }
    { user: "ann", password: "r", permissions: {
      subscribe: { allow: ["t.>", "t.a.* q", "sync", "inbox.*"], deny: ["t.b.b"] }
    } }
  ]
}
"#;

const BRUIT_USERS: &str = r#"
[[user]]
name = "root"
password = "r"

[[user]]
name = "ann"
password = "r"
subscribe = ["t.>", "t.a.* q", "sync", "inbox.*"]
deny_subscribe = ["t.b.b"]
"#;

/// Three clients, and what they have been sent in the present step.
struct Clients {
    all: Vec<Client>,
    /// A job is put down to its group, since which member gets it is the server's choice.
    got: Vec<String>,
}

impl Clients {
    /// Notes what a client is sent up to the answer to a ping. Returns how many markers it had.
    fn read(&mut self, index: usize) -> usize {
        let mut markers = 0;
        self.all[index].send("PING\r\n");
        loop {
            match self.all[index].read() {
                Reply::Line(line) if line == "PONG" => return markers,
                Reply::Line(line) if line.starts_with("INFO") => {}
                Reply::Message(it) if it.sid == "sync" => markers += 1,
                Reply::Message(it) => {
                    let group = it.sid.split_once('-').map(|(group, _)| group.to_owned());
                    let to = group.unwrap_or(format!("client {index} sid {}", it.sid));
                    let text = String::from_utf8([it.headers, it.payload].concat()).unwrap();
                    self.got.push(format!("{to}: {} {} {text}", it.subject, it.reply));
                }
                Reply::Closed => panic!("client {index} was closed"),
                Reply::Line(line) => self.got.push(format!("client {index}: {line}")),
            }
        }
    }

    /// Returns once each client has had all that the others have published so far.
    fn settle(&mut self, markers: &[usize]) {
        self.all.iter_mut().for_each(|client| client.publish("sync", ""));
        for (index, expected) in markers.iter().enumerate() {
            let (start, mut seen) = (Instant::now(), 0);
            while seen < *expected {
                seen += self.read(index);
                assert!(start.elapsed() < PATIENCE, "a marker was lost");
            }
        }
    }
}

fn command(rng: &mut ChaCha8Rng, speaker: usize) -> String {
    let mut pick = |choices: &[&'static str]| *choices.choose(rng).unwrap();
    let sid = pick(&["1", "2", "q-1", "q-2", "r-1", "solo"]);
    let group = match sid.split_once('-') {
        Some((group, _)) => group.to_owned(),
        None if sid == "solo" => format!("solo{speaker}"),
        None => String::new(),
    };
    let subject = pick(&["t.a.a", "t.a.b", "t.b.a", "t.b.b", "t.c"]);
    match pick(&["PUB", "PUB", "ask", "ask", "SUB", "SUB", "UNSUB", "UNSUB"]) {
        "PUB" => format!("PUB {subject} 3\r\njob\r\n"),
        "ask" => format!("PUB {subject} inbox.{speaker} 3\r\nask\r\n"),
        "SUB" => format!("SUB {} {group} {sid}\r\n", pick(&[subject, subject, "t.a.*", "t.b.*"])),
        // A limit on one of several members would make all that follows depend on the server's choices.
        _ if sid.contains('-') => format!("UNSUB {sid}\r\n"),
        _ => format!("UNSUB {sid} {}\r\n", pick(&["", "1", "2"])),
    }
}

/// What each step brought. With `expected`, a step waits until it has brought as much.
fn transcript(
    servers: &[SocketAddr],
    (seed, is_cluster): (u64, bool),
    expected: Option<&[(String, Vec<String>)]>,
) -> Vec<(String, Vec<String>)> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let mut markers = Vec::new();
    let connect = |index: usize| {
        let stream = TcpStream::connect(servers[index % servers.len()]).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        // In a cluster of either kind, a subscription that may not have a request still prevents its 503.
        let [is_root, echo] = [(); 2].map(|()| rng.random_bool(0.6) || is_cluster);
        let options = serde_json::json!({
            "user": if is_root { "root" } else { "ann" }, "pass": "r", "echo": echo,
            "verbose": rng.random_bool(0.3), "headers": true, "no_responders": rng.random_bool(0.8),
        });
        markers.push(2 + usize::from(echo));
        let mut client = Client::open(stream);
        client.send(format!("CONNECT {options}\r\nSUB sync sync\r\nSUB inbox.{index} inbox\r\n"));
        client.flush();
        client
    };
    let mut clients = Clients { all: (0..3).map(connect).collect(), got: Vec::new() };
    let step = |step: usize| {
        let speaker = rng.random_range(0..3);
        let command = command(&mut rng, speaker);
        let wanted = expected.map_or(&[][..], |steps| &steps[step].1);
        let count = |got: &[String]| got.iter().filter(|it| !it.ends_with("+OK")).count();
        clients.all[speaker].send(&command);
        let (start, mut asked) = (Instant::now(), Instant::now());
        loop {
            // The second round is for jobs that were handed on in the first.
            (0..2).for_each(|_| clients.settle(&markers));
            if count(&clients.got) >= count(wanted) || start.elapsed() > PATIENCE {
                break;
            }
            // Word that a responder has gone takes a moment, in which a request gets no status.
            let lacks_status = wanted.iter().any(|it| it.contains(STATUS));
            if is_cluster && lacks_status && asked.elapsed() > Duration::from_secs(6) {
                clients.all[speaker].send(&command);
                asked = Instant::now();
            }
        }
        let mut got = std::mem::take(&mut clients.got);
        got.retain(|it| !it.ends_with("+OK"));
        got.sort();
        (format!("client {speaker}: {command}"), got)
    };
    let steps = (0..STEPS).map(step).collect();
    for (client, sids) in clients.all.iter_mut().zip([["1", "2", "q-1", "q-2", "r-1", "solo"]; 3]) {
        client.send(String::from_iter(sids.map(|sid| format!("UNSUB {sid}\r\n"))));
    }
    (0..2).for_each(|_| clients.settle(&markers));
    clients.got.retain(|it| !it.ends_with("+OK"));
    assert_eq!(clients.got, [""; 0]);
    steps
}

fn compare(nodes: usize) {
    let Some(reference) = Reference::start(NATS_CONFIG, BRUIT_USERS) else { return };
    let nodes =
        cluster(nodes, &["--shards=1", "--lanes=1", "--client-users-file", &reference.users]);
    let addresses = Vec::from_iter(nodes.iter().map(|node| node.address("client")));
    let mut all = Vec::new();
    for case in (0..SEEDS).map(|seed| (seed, nodes.len() > 1)) {
        let theirs = transcript(&[reference.address], case, None);
        let ours = transcript(&addresses, case, Some(&theirs));
        if let Some(step) = (0..STEPS).find(|step| ours[*step] != theirs[*step]) {
            panic!(
                "{case:?}: {:?}\nnot {:?}\nafter {:#?}",
                ours[step],
                theirs[step],
                &ours[..step]
            );
        }
        all.extend(ours.into_iter().flat_map(|(_, got)| got));
    }
    let statuses = all.iter().filter(|it| it.contains(STATUS)).count();
    let jobs = all.iter().filter(|it| !it.starts_with("client")).count();
    assert!(statuses > 20 && jobs > 100, "only {statuses} statuses and {jobs} jobs were compared");
}

#[test]
fn groups_and_requests_work_as_in_nats_server_on_one_node() {
    compare(1);
}

#[test]
fn groups_and_requests_work_as_in_nats_server_on_three_nodes() {
    compare(3);
}
