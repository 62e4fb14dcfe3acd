//! Real `bruit run` processes.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Command, ExitStatus};

use bruit::bench::process::{Process, Relay, with_free_ports};
use tempfile::NamedTempFile;

use super::{Client, Host, PATIENCE, Signal, bruit, output, wait_for, wait_until};

/// A relay, killed when it is dropped. If the test is failing, its log and status are printed first.
pub struct Node {
    relay: Relay,
    host: Option<Host>,
}

impl Node {
    /// Runs `bruit run` with `flags`, on free loopback ports unless they name others.
    #[track_caller]
    pub fn start(flags: &[&str]) -> Self {
        Self::spawn(None, bruit(&["run"]).args(with_free_ports(flags)))
    }

    /// Runs any command that amounts to `bruit run`, on `host` if there is one.
    #[track_caller]
    pub fn spawn(host: Option<&Host>, command: &mut Command) -> Self {
        let relay = within(host, || Relay::spawn(command)).expect("the node starts");
        Self { relay, host: host.cloned() }
    }

    /// Starts a node with this one as its seed. It may not have joined yet.
    #[track_caller]
    pub fn join(&self, flags: &[&str]) -> Self {
        Self::start(&[&[self.as_seed().as_str()], flags].concat())
    }

    /// The flag that makes this node another's seed.
    pub fn as_seed(&self) -> String {
        format!("--seed={}", self.address("listen"))
    }

    /// Where it bound `listen`, `client`, `admin`, `dht` or `dlt`.
    #[track_caller]
    pub fn address(&self, name: &str) -> SocketAddr {
        self.relay.address(name).expect("the node has that port")
    }

    /// Its process, for the id, CPU time and memory.
    pub fn process(&self) -> &Process {
        &self.relay.process
    }

    /// Runs `action` in the node's network namespace.
    pub fn within<T>(&self, action: impl FnOnce() -> T) -> T {
        within(self.host.as_ref(), action)
    }

    /// A TCP connection to one of its ports, whose reads give up after [`PATIENCE`].
    #[track_caller]
    pub fn connect(&self, name: &str) -> TcpStream {
        let address = self.address(name);
        let stream = self.within(|| TcpStream::connect(address)).expect("the node accepts");
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        stream
    }

    /// A NATS client that has connected to it.
    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.connect("client"))
    }

    /// The status code and body of a request to the admin port.
    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, String) {
        get(self.connect("admin"), path).expect("the admin port answers")
    }

    /// What `/status` says.
    #[track_caller]
    pub fn status(&self) -> serde_json::Value {
        serde_json::from_str(&self.get("/status").1).expect("the status is JSON")
    }

    /// The sum of the samples of a metric, such as `bruit_drops_total`, or of those that have a
    /// label, as in `bruit_drops_total{reason="replay"}`. There must be at least one.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        let (name, label) =
            selector.trim_end_matches('}').split_once('{').unwrap_or((selector, ""));
        let metrics = self.get("/metrics").1;
        let samples = metrics.lines().filter_map(|line| line.rsplit_once(' '));
        samples
            .filter(|(series, _)| series.split('{').next() == Some(name) && series.contains(label))
            .map(|(_, value)| value.parse::<f64>().expect("a sample is a number"))
            .reduce(|sum, value| sum + value)
            .unwrap_or_else(|| panic!("no metric {selector} in:\n{metrics}"))
    }

    /// Whether `/readyz` answers 200.
    pub fn is_ready(&self) -> bool {
        self.get("/readyz").0 == 200
    }

    /// Waits until every lane has a neighbour.
    #[track_caller]
    pub fn wait_ready(&self) {
        wait_until("a node to be ready", || self.is_ready());
    }

    /// The latest lines of its log.
    pub fn log(&self) -> String {
        self.relay.log()
    }

    /// Waits for a line of the log that contains `text`, and returns it.
    #[track_caller]
    pub fn wait_log(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || {
            self.log().lines().find(|line| line.contains(text)).map(str::to_owned)
        })
    }

    /// Sends it a signal.
    #[track_caller]
    pub fn signal(&self, signal: Signal) {
        self.process().signal(signal).expect("the node is running");
    }

    /// Waits for it to end.
    #[track_caller]
    pub fn wait_exit(&mut self) -> ExitStatus {
        wait_for("a node to exit", || self.relay.process.exit_status())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        let exit = self.relay.process.exit_status();
        eprintln!("--- node {} (exit: {exit:?})", self.process().pid());
        let log = self.log();
        let left_out = log.lines().count().saturating_sub(40);
        log.lines().skip(left_out).for_each(|line| eprintln!("{line}"));
        let status = self.relay.address("admin").ok().and_then(|admin| {
            let stream = self.within(|| TcpStream::connect(admin)).ok()?;
            stream.set_read_timeout(Some(PATIENCE / 30)).ok()?;
            serde_json::from_str::<serde_json::Value>(&get(stream, "/status")?.1).ok()
        });
        let Some(mut status) = status else { return };
        if let Some(counters) = status["counters"].as_object_mut() {
            counters.retain(|_, count| *count != 0);
        }
        eprintln!("counters: {}", status["counters"]);
        let lanes = status["lanes"].as_array().into_iter().flatten();
        lanes.filter(|lane| lane["streams"] != 0).for_each(|lane| eprintln!("busy lane: {lane}"));
    }
}

/// Starts `size` nodes with the same flags, the first as seed, and waits until all are ready.
#[track_caller]
pub fn cluster(size: usize, flags: &[&str]) -> Vec<Node> {
    let mut nodes = vec![Node::start(flags)];
    for _ in 1..size {
        nodes.push(nodes[0].join(flags));
    }
    nodes.iter().for_each(Node::wait_ready);
    nodes
}

/// A file that holds a fresh key, removed when this is dropped.
pub struct KeyFile(NamedTempFile);

impl KeyFile {
    /// Saves what `bruit keygen` prints.
    pub fn generate() -> Self {
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(output(&mut bruit(&["keygen"])).as_bytes()).unwrap();
        Self(file)
    }

    /// Where the file is.
    pub fn path(&self) -> &str {
        self.0.path().to_str().expect("the path is text")
    }
}

fn within<T>(host: Option<&Host>, action: impl FnOnce() -> T) -> T {
    match host {
        Some(host) => host.enter(action),
        None => action(),
    }
}

fn get(mut stream: TcpStream, path: &str) -> Option<(u16, String)> {
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).ok()?;
    let mut response = String::new();
    stream.read_to_string(&mut response).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
}
