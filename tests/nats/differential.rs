//! The same seeded command sequences go to bruit and to nats-server, and the replies must agree.
//!
//! The sequences keep clear of the differences that docs/clients.md lists. Queue groups and
//! requests, where a server has a choice, are compared in `differential_groups`.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::nats::Reply;
use crate::support::{Client, Node, PATIENCE, Process, command, program};

const SEEDS: u64 = 60;
const STEPS: usize = 80;
const CLIENTS: usize = 3;

const NATS_CONFIG: &str = r#"
max_subs: 5
authorization {
  users = [
    { user: "root", password: "r" }
    { user: "ann", password: "a", permissions: {
      publish: { allow: ["a", "a.>", "*.b"], deny: ["a.a.>"] }
      subscribe: { deny: ["b.a", "b.a.a"] }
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
password = "a"
publish = ["a", "a.>", "*.b"]
deny_publish = ["a.a.>"]
deny_subscribe = ["b.a", "b.a.a"]
"#;

/// Makes up what clients say.
struct Script(ChaCha8Rng);

impl Script {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices.choose(&mut self.0).unwrap()
    }

    fn dotted(&mut self, tokens: &[&str]) -> String {
        (0..self.0.random_range(1..=3)).map(|_| self.pick(tokens)).collect::<Vec<_>>().join(".")
    }

    /// A line with its verb in any letter case, and any blanks between its words.
    fn line(&mut self, verb: &str, arguments: &[&str]) -> String {
        let recase =
            |letter: char| if self.0.random() { letter } else { letter.to_ascii_lowercase() };
        let mut line: String = verb.chars().map(recase).collect();
        for argument in arguments.iter().filter(|argument| !argument.is_empty()) {
            line = line + self.pick(&[" ", " ", "\t", "  "]) + argument;
        }
        line + self.pick(&["\r\n", "\r\n", " \r\n", "\n"])
    }

    /// The `CONNECT`, and whether it asks for headers.
    fn connect(&mut self) -> (String, bool) {
        let (user, pass) = *[("root", "r"), ("ann", "a"), ("root", "a")]
            .choose_weighted(&mut self.0, |login| if login.0.starts_with(login.1) { 10 } else { 1 })
            .unwrap();
        let [verbose, echo, headers] = [0.5, 0.7, 0.7].map(|odds| self.0.random_bool(odds));
        let options = serde_json::json!({
            "user": user, "pass": pass, "verbose": verbose, "echo": echo, "headers": headers,
            "pedantic": false, "protocol": self.0.random_range(0..=1),
        });
        (self.line("CONNECT", &[&options.to_string()]), headers)
    }

    fn publication(&mut self, has_headers: bool) -> String {
        let (subject, reply) = (self.dotted(&["a", "b"]), self.pick(&["", "", "re.ply"]));
        let payload = self.pick(&["", "x", "two\r\nlines", "PING\r\n", "é"]);
        let payload = payload.repeat(*[1, 1, 1, 30, 9000].choose(&mut self.0).unwrap());
        if !has_headers || self.0.random() {
            return self.line("PUB", &[&subject, reply, &payload.len().to_string()])
                + &payload
                + "\r\n";
        }
        let headers = self.pick(&[
            "NATS/1.0\r\n\r\n",
            "NATS/1.0\r\nA: b\r\nA: c d\r\nEmpty:\r\n\r\n",
            "NATS/1.0 404 Not Found\r\n\r\n",
        ]);
        let [part, all] = [headers.len(), headers.len() + payload.len()].map(|len| len.to_string());
        self.line("HPUB", &[&subject, reply, &part, &all]) + headers + &payload + "\r\n"
    }

    fn command(&mut self, has_headers: bool) -> String {
        let sid = self.pick(&["1", "2", "3", "4", "5", "six", "7"]);
        match self.0.random_range(0..100) {
            0..50 => self.publication(has_headers),
            50..80 => {
                let pattern = self.dotted(&["a", "b", "*", "*", ">"]);
                self.line("SUB", &[&pattern, sid])
            }
            80..95 => {
                let limit = self.pick(&["", "", "0", "1", "3", "x"]);
                self.line("UNSUB", &[sid, limit])
            }
            95..97 => self.line("PONG", &[]),
            97 => self.line("SUB", &["a..b", sid]),
            _ => {
                let too_long = format!("SUB {} 1\r\n", "a".repeat(5000));
                self.pick(&["HELLO\r\n", "\r\n", "PUB a 1048577\r\n", &too_long]).to_owned()
            }
        }
    }
}

/// What comes back before the answer to a ping. Subscriptions get a message in no set order.
fn exchange(client: &mut Client, commands: &str) -> Vec<Reply> {
    client.stream().write_all(format!("{commands}PING\r\n").as_bytes()).unwrap();
    let mut replies = Vec::new();
    while replies.last() != Some(&Reply::Closed) {
        match client.read() {
            Reply::Line(line) if line == "PONG" => break,
            Reply::Line(line) if line.starts_with("INFO") => {}
            Reply::Message(message) if message.subject.starts_with("$SYS.") => {}
            // bruit puts words before these, which keep clients from closing for good.
            Reply::Line(ref line) if let Some((_, cause)) = line.split_once("\": ") => {
                replies.push(Reply::Line(format!("-ERR '{cause}")))
            }
            reply => replies.push(reply),
        }
    }
    let sid = |reply: &Reply| match reply {
        Reply::Message(message) => Some(message.sid.clone()),
        _ => None,
    };
    let runs = replies.chunk_by_mut(|a, b| sid(a).is_some() && sid(b).is_some());
    runs.for_each(|messages| messages.sort_by_key(sid));
    replies
}

/// Each command of a seed's sequence, with what each client got after it.
fn transcript(server: SocketAddr, seed: u64) -> Vec<(String, Vec<Vec<Reply>>)> {
    let mut script = Script(ChaCha8Rng::seed_from_u64(seed));
    let mut clients: [Option<(Client, bool)>; CLIENTS] = Default::default();
    let step = |_| {
        let speaker = script.0.random_range(0..CLIENTS);
        let command = match &clients[speaker] {
            Some((_, has_headers)) => script.command(*has_headers),
            None => {
                let stream = TcpStream::connect(server).unwrap();
                stream.set_read_timeout(Some(PATIENCE)).unwrap();
                stream.set_nodelay(true).unwrap();
                let (connect, has_headers) = script.connect();
                clients[speaker] = Some((Client::open(stream), has_headers));
                connect
            }
        };
        let replies = (0..CLIENTS).map(|turn| {
            let slot = &mut clients[(speaker + turn) % CLIENTS];
            let said = if turn == 0 { &command } else { "" };
            let replies = slot.as_mut().map_or(Vec::new(), |(client, _)| exchange(client, said));
            slot.take_if(|_| replies.contains(&Reply::Closed));
            replies
        });
        let replies = replies.collect();
        (format!("client {speaker}: {command:.80}"), replies)
    };
    (0..STEPS).map(step).collect()
}

/// A running nats-server, and a users file that gives bruit the same users.
pub struct Reference {
    pub address: SocketAddr,
    pub users: String,
    _kept: (Process, tempfile::TempDir),
}

impl Reference {
    /// `None` if the test has to be skipped.
    pub fn start(config: &str, users: &str) -> Option<Self> {
        let program = program("nats-server")?;
        let files = tempfile::tempdir().unwrap();
        let [config, users] = [("nats", config), ("users", users)].map(|(name, text)| {
            std::fs::write(files.path().join(name), text).unwrap();
            files.path().join(name).to_str().unwrap().to_owned()
        });
        let mut nats = command(program);
        nats.args(["--addr", "127.0.0.1", "--port", "-1", "--config", &config])
            .stderr(Stdio::piped());
        let mut nats = Process::spawn(&mut nats).unwrap();
        let mut log = BufReader::new(nats.0.stderr.take().unwrap()).lines().map_while(Result::ok);
        let reference =
            log.find_map(|line| line.split_once("client connections on ")?.1.parse().ok());
        std::thread::spawn(move || log.count());
        Some(Self { address: reference.expect("nats-server starts"), users, _kept: (nats, files) })
    }
}

#[test]
fn bruit_and_nats_server_give_the_same_replies() {
    let Some(Reference { address: reference, users, _kept }) =
        Reference::start(NATS_CONFIG, BRUIT_USERS)
    else {
        return;
    };
    // On one shard, as in nats-server, a message is queued for all before its publisher's next PONG.
    let node =
        Node::start(&["--shards=1", "--client-max-subscriptions=5", "--client-users-file", &users]);

    let mut messages = 0;
    for seed in 0..SEEDS {
        let [ours, theirs] = [node.address("client"), reference].map(|at| transcript(at, seed));
        for (step, (our, their)) in ours.iter().zip(&theirs).enumerate() {
            let before: Vec<_> = ours[..step].iter().map(|(command, _)| command).collect();
            let [shown, expected] = [our, their].map(|step| format!("{step:?}"));
            assert!(
                our == their,
                "seed {seed}: {shown:.2000}\nnot {expected:.2000}\nafter {before:#?}"
            );
            messages += our.1.iter().flatten().filter(|it| matches!(it, Reply::Message(_))).count();
        }
    }
    assert!(messages > 1000, "only {messages} messages were compared");
}
