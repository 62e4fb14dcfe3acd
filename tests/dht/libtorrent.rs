//! bruit and libtorrent in one DHT, inside a network namespace.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::{ChildStdout, Stdio};

use bruit::dht::{Item, ItemKey};
use serde_json::{Value, json};

use crate::support::{
    Host, Network, Process, command, output, program, skip, wait_for, wait_until,
};
use crate::{INFO_HASH, dht, two_shards};

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tools/dht/libtorrent_node.py");
const SEED: [u8; 32] = [7; 32];

struct Session {
    process: Process,
    answers: BufReader<ChildStdout>,
    address: SocketAddr,
}

impl Session {
    fn start(host: &Host, ip: IpAddr, contacts: &[SocketAddr]) -> Self {
        let mut python = command("python3");
        python.arg(SCRIPT).arg(ip.to_string()).args(contacts.iter().map(SocketAddr::to_string));
        let mut process = host
            .enter(|| Process::spawn(python.stdin(Stdio::piped()).stdout(Stdio::piped())))
            .unwrap();
        let answers = BufReader::new(process.0.stdout.take().unwrap());
        let mut session = Self { process, answers, address: SocketAddr::new(ip, 0) };
        let port = session.read().as_u64().unwrap();
        session.address.set_port(port as u16);
        session
    }

    fn read(&mut self) -> Value {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        serde_json::from_str(&line).expect("libtorrent's script answers")
    }

    fn ask(&mut self, line: &str) -> Value {
        writeln!(self.process.0.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.read()
    }

    /// Repeats `line` until the answer is `expected`, or a list that holds it.
    #[track_caller]
    fn expect(&mut self, line: &str, expected: &str) {
        wait_until(&format!("{expected} from libtorrent's {line}"), || {
            let answer = self.ask(line);
            answer == expected
                || answer.as_array().is_some_and(|list| list.contains(&json!(expected)))
        });
    }

    #[track_caller]
    fn reach(&mut self, line: &str, count: u64) {
        wait_until(&format!("{count} from libtorrent's {line}"), || {
            self.ask(line).as_u64() >= Some(count)
        });
    }

    /// Announces, and stores an item of each kind. Returns the immutable one's target and the key.
    fn store_everything(&mut self) -> (String, String) {
        let key = hex::encode(ItemKey::from_secret(&SEED).public());
        self.ask(&format!("announce {INFO_HASH}"));
        self.reach("put fixed", 1);
        self.reach(&format!("put_mutable {} {key} pepper signed", hex::encode(SEED)), 1);
        (Item::from_bytes(b"fixed").unwrap().target().to_string(), key)
    }
}

/// A host that has these addresses, or a skip.
fn host_with(ips: &[IpAddr]) -> Option<Host> {
    if !command(program("python3")?)
        .args(["-c", "import libtorrent"])
        .output()
        .unwrap()
        .status
        .success()
    {
        skip("the Python package libtorrent");
        return None;
    }
    let host = Network::create()?.host();
    for ip in ips {
        host.run(&format!(
            "ip address add {ip} dev lo {}",
            if ip.is_ipv6() { "nodad" } else { "" }
        ));
    }
    Some(host)
}

fn meet_through_bruit(ips: [IpAddr; 4]) {
    let Some(host) = host_with(&ips) else { return };
    let node = host.node(&[
        &two_shards(),
        "--listen=127.0.0.1:0",
        &format!("--dht={}", SocketAddr::new(ips[0], 0)),
    ]);
    let router = node.address("dht");

    // The writer is alone with bruit, so that is where it stores.
    let mut writer = Session::start(&host, ips[1], &[router]);
    writer.reach("contacts", 1);
    let (target, key) = writer.store_everything();
    wait_until("the announce", || node.metric("bruit_dht_info_hashes") == 1.0);
    assert_eq!(node.metric("bruit_dht_items"), 2.0);

    let mut readers = [ips[2], ips[3]].map(|ip| Session::start(&host, ip, &[router]));
    for reader in &mut readers {
        reader.expect(&format!("sample {router}"), INFO_HASH);
        reader.expect(&format!("peers {INFO_HASH}"), &writer.address.to_string());
        reader.expect(&format!("get {target}"), "fixed");
        reader.expect(&format!("get_mutable {key} pepper"), "signed");
        reader.reach("contacts", 2);
    }
    assert!(node.metric("bruit_dht_contacts") >= 2.0);
    assert_eq!(node.metric(r#"bruit_dht_drops_total{reason="malformed"}"#), 0.0);
    assert_eq!(node.metric(r#"bruit_dht_drops_total{reason="bad_token"}"#), 0.0);
}

#[test]
fn sessions_that_know_only_bruit_find_each_other_and_both_kinds_of_item() {
    // Global addresses, so that ids are tied to them.
    meet_through_bruit([1, 2, 3, 4].map(|network| [198, 18, network, 1].into()));
}

#[test]
fn sessions_do_the_same_over_ipv6() {
    meet_through_bruit([1, 2, 3, 4].map(|network| [0x2001, 0xdb8, network, 0, 0, 0, 0, 1].into()));
}

#[test]
fn bruits_client_and_a_network_of_sessions_find_what_the_other_stored() {
    let ips = [1, 2, 3, 4, 5].map(|network| IpAddr::from([10, 1, network, 1]));
    let Some(host) = host_with(&ips) else { return };
    let mut sessions: Vec<Session> = Vec::new();
    for ip in ips {
        let earlier: Vec<_> = sessions.iter().map(|session| session.address).collect();
        sessions.push(Session::start(&host, ip, &earlier));
    }
    let entry = sessions[4].address.to_string();
    let ask = |args: &[&str]| host.enter(|| dht(&[args, &["--bootstrap", &entry]].concat()));
    sessions[4].reach("contacts", 4);
    let (target, key) = sessions[4].store_everything();

    assert!(ask(&["ping"]).unwrap()["client"].as_str().unwrap().starts_with("LT/"));
    wait_until("libtorrent's announce", || {
        ask(&["get-peers", INFO_HASH]).unwrap()["peers"] == json!([entry])
    });
    assert_eq!(ask(&["get", &target]).unwrap()["value"], "fixed");
    assert_eq!(ask(&["get", &key, "--salt=pepper"]).unwrap()["value"], "signed");
    wait_until("a sample", || {
        let sample = |session: &Session| ask(&["sample", &session.address.to_string()]).unwrap();
        sessions.iter().any(|session| sample(session)["info_hashes"] == json!([INFO_HASH]))
    });

    let (info_hash, seed) = ("ab".repeat(20), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&seed, hex::encode(SEED)).unwrap();
    assert_eq!(
        ask(&["announce", &info_hash, "--port=7777"]).unwrap()["stored_on"]
            .as_array()
            .unwrap()
            .len(),
        5
    );
    let stored = ask(&["put", &"x".repeat(996)]).unwrap();
    ask(&["put", "newer", "--salt=pepper", "--key-file", seed.path().to_str().unwrap()]).unwrap();
    let reader = &mut sessions[4];
    let peers = wait_for("bruit's announce", || {
        reader.ask(&format!("peers {info_hash}")).as_array().cloned()
    });
    assert!(peers[0].as_str().unwrap().ends_with(":7777"));
    reader.expect(&format!("get {}", stored["target"].as_str().unwrap()), &"x".repeat(996));
    reader.expect(&format!("get_mutable {key} pepper"), "newer");
}

#[test]
fn the_benchmark_measures_libtorrent_beside_bruit() {
    let Some(host) = host_with(&[]) else { return };
    let args = ["bench", "dht", "--json", "--seconds=0.25", "--rate=2000", "--", "python3", SCRIPT];
    let report: Value =
        serde_json::from_str(&host.enter(|| output(&mut crate::support::bruit(&args)))).unwrap();
    assert_eq!((&report["offered"], &report["nodes_per_reply"]), (&json!(500), &json!(8.0)));
    for key in ["relay_cpu_ns_per_msg", "floor_cpu_ns_per_msg", "rival_cpu_ns_per_msg"] {
        assert!(report[key].as_f64() > Some(0.0), "{report}");
    }
}
