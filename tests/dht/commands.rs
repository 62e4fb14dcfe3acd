//! `bruit run --dht`, `bruit dht` and the Rust API, on loopback.

use std::net::UdpSocket;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use bruit::dht::{Id, Item, ItemKey};
use bruit::node::{Dht, DhtError};
use serde_json::{Value, json};

use crate::support::{KeyFile, Node, Signal, bruit, output, wait_until};
use crate::{INFO_HASH, dht, two_shards};

/// Every node and client here shares one address, and so would share one rate limit.
const OPEN: [&str; 2] = ["--dht=127.0.0.1:0", "--dht-rate-limit=off"];

fn start(flags: &[&str]) -> Node {
    Node::start(&[&OPEN, flags].concat())
}

fn through(node: &Node) -> String {
    format!("--dht-bootstrap={}", node.address("dht"))
}

/// The exit status and the message of a call that must fail.
fn failure(args: &[&str]) -> (i32, String) {
    let output = bruit(args).stdin(std::process::Stdio::null()).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn every_command_works_through_any_node_shard_and_backend() {
    let first = start(&[&two_shards()]);
    let others =
        ["--io=epoll", "--io=auto"].map(|io| start(&[&two_shards(), io, &through(&first)]));
    for node in others.iter().chain([&first]) {
        wait_until("the tables to fill", || node.metric("bruit_dht_contacts") == 2.0);
    }
    let entries = others.each_ref().map(through);
    let run = |entry: usize, args: &[&str]| output(bruit(&["dht", &entries[entry]]).args(args));

    let (address, status) = (first.address("dht").to_string(), first.status());
    let (pong, own) = (dht(&["ping", &address]).unwrap(), &status["shards"][0]["services"]["dht"]);
    assert_eq!((&pong["id"], &pong["id2"]), (&own["tables"][0]["id"], &own["id2"]));
    let id = pong["id"].as_str().unwrap();
    assert_eq!(run(0, &["find-node", id]).lines().next().unwrap(), format!("{id} {address}"));

    assert_eq!(run(0, &["get-peers", INFO_HASH]), "");
    assert_eq!(run(0, &["announce", INFO_HASH, "--port=51413"]).lines().count(), 3);
    let link = format!("magnet:?xt=urn:btih:{}&dn=name", INFO_HASH.to_uppercase());
    assert_eq!(run(1, &["get-peers", &link]), "127.0.0.1:51413\n");
    assert_eq!(run(1, &["sample", &address]), format!("{INFO_HASH}\n"));

    assert_eq!(run(0, &["put", "Hello World!"]), "e5f96f6f38320f0f33959cb4d3d656452117aadb\n");
    assert_eq!(run(1, &["get", "e5f96f6f38320f0f33959cb4d3d656452117aadb"]), "Hello World!");
    let key_file = KeyFile::generate();
    let put = |value| run(0, &["put", value, "--salt=s", "--key-file", key_file.path()]);
    let [.., key] = ["one", "two", "two"].map(put);
    let item = dht(&["get", key.trim(), "--salt=s", &entries[1]]).unwrap();
    assert_eq!((&item["value"], &item["seq"]), (&json!("two"), &json!(2)));

    let stale =
        ["dht", "put", "old", "--salt=s", "--seq=1", "--key-file", key_file.path(), &entries[0]];
    assert!(matches!(failure(&stale), (1, message) if message.contains("302")));
    assert!(
        matches!(failure(&["dht", "get", INFO_HASH, &entries[0]]), (1, message) if message.contains("no node holds"))
    );
    assert!(first.metric(r#"bruit_dht_queries_total{method="put"}"#) >= 4.0, "signed ones count");
    assert_eq!(first.metric("bruit_dht_contacts"), 2.0, "clients stay out of the table");
}

#[test]
fn a_wrong_call_is_refused_with_its_cause() {
    let (entry, long) = ("--bootstrap=127.0.0.1:1", "x".repeat(997));
    for (args, cause) in [
        (&["dht", "get-peers", INFO_HASH][..], "--bootstrap"),
        (&["dht", "get-peers", "abc", entry], "40 hex digits"),
        (&["dht", "ping"], "HOST:PORT"),
        (&["dht", "put", &long, entry], "996"),
        (&["dht", "put", "--bencoded", "d1:b0:1:a0:e", entry], "sorted keys"),
        (&["dht", "put", "x", "--key-file=/nonexistent", entry], "/nonexistent"),
        (&["run", "--dht-bootstrap=127.0.0.1:1"], "needs --dht"),
        (&["run", OPEN[0], "--dht-bootstrap=router"], "a host and a port"),
        (&["run", OPEN[0], "--dht-rate-limit=0"], "or off"),
        (&["run", OPEN[0], "--dht-seeds=true"], "--key-file"),
    ] {
        let (status, message) = failure(args);
        assert!(status == 2 && message.contains(cause), "{args:?}: {status}: {message}");
    }
}

#[test]
fn a_flood_from_one_address_is_cut_off_by_default() {
    let node = Node::start(&[OPEN[0]]);
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let count = |selector| node.metric(selector);
    let (limited, served) =
        (r#"bruit_dht_drops_total{reason="rate_limit"}"#, "bruit_dht_queries_total");
    wait_until("the limit to bite", || {
        for _ in 0..100 {
            let ping = b"d1:ad2:id20:abcdefghij0123456789e1:q4:ping2:roi1e1:t2:aa1:y1:qe";
            socket.send_to(ping, node.address("dht")).unwrap();
        }
        count(limited) > 2.0 * count(served)
    });
    assert!(count(served) >= 50.0);
}

#[test]
fn the_id_and_contacts_outlast_a_restart_and_a_damaged_file_is_named() {
    let (router, directory) = (start(&[]), tempfile::tempdir().unwrap());
    let (data_dir, file) =
        (format!("--data-dir={}", directory.path().display()), directory.path().join("dht.json"));
    let id = |node: &Node| dht(&["ping", &node.address("dht").to_string()]).unwrap()["id"].clone();
    let mut before = start(&[&data_dir, &through(&router)]);
    wait_until("a contact", || before.metric("bruit_dht_contacts") == 1.0);
    let first_id = id(&before);
    before.signal(Signal::SIGTERM);
    assert!(before.wait_exit().success());
    assert_eq!(std::fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

    let after = start(&[&data_dir]);
    wait_until("the same contact", || after.metric("bruit_dht_contacts") == 1.0);
    assert_eq!(id(&after), first_id);
    drop(after);

    std::fs::write(&file, "{").unwrap();
    let (status, message) = failure(&[
        "run",
        "--listen=127.0.0.1:0",
        "--client=off",
        "--admin=off",
        OPEN[0],
        &data_dir,
    ]);
    assert!(status == 1 && message.contains("dht.json: it is damaged"), "{message}");
}

#[test]
fn relays_with_one_key_find_each_other_through_the_dht() {
    let (router, key) = (start(&[]), KeyFile::generate());
    let flags = [&through(&router), "--dht-seeds=true", "--key-file", key.path()];
    let relays = [start(&flags), start(&flags)];
    // A relay that finds only itself is ready too, so readiness alone shows nothing.
    let [mut publisher, mut subscriber] = relays.each_ref().map(Node::client);
    subscriber.subscribe("news");
    relays.iter().for_each(Node::wait_ready);
    wait_until("a message to cross", || {
        publisher.publish("news", "hello");
        publisher.flush();
        !subscriber.drain().is_empty()
    });
}

#[test]
fn a_million_announces_stay_within_the_configured_memory() {
    const LIMIT: u64 = 16 << 20;
    let node =
        start(&["--shards=1", "--dht-reply-limit=off", &format!("--dht-peer-bytes={LIMIT}")]);
    let target = format!("--target={}", node.address("dht"));
    let load = |method| {
        let report =
            output(&mut bruit(&["bench", "dht", "--json", "--seconds=1", method, &target]));
        let report: Value = serde_json::from_str(&report).unwrap();
        ["delivered", "refused"].map(|key| report[key].as_u64().unwrap())
    };
    load("--method=get-peers");
    let before = node.process().peak_rss().unwrap();
    let (mut stored, mut refused) = (0, 0);
    while stored + refused < 1_000_000 {
        let [more_stored, more_refused] = load("--method=announce");
        (stored, refused) = (stored + more_stored, refused + more_refused);
    }
    assert!(stored > 100_000 && node.metric("bruit_dht_peer_bytes") <= LIMIT as f64);
    let grown = node.process().peak_rss().unwrap() - before;
    assert!(grown <= LIMIT, "it grew by {grown} bytes");
}

#[test]
fn programs_use_a_relays_node_or_their_own_from_many_threads() {
    let mut config = bruit::Config::ephemeral();
    (config.dht.dht, config.dht.dht_rate_limit) = ("127.0.0.1:0".parse().ok(), None);
    let relay = bruit::Node::start(config.clone()).unwrap();
    let (address, embedded) = (relay.addresses().dht.unwrap(), relay.dht().unwrap());
    assert_eq!(embedded.find_node(Id::default()), Err(DhtError::NoAnswer));

    config.dht.dht_bootstrap = vec![address.into()];
    let alone = Dht::start(&config.dht).unwrap();
    wait_until("the two to meet", || embedded.status().tables[0].contacts == 1);
    let client = Dht::connect(&[address.into()]).unwrap();
    let key = ItemKey::from_secret(&[1; 32]);
    std::thread::scope(|scope| {
        for salt in 0..16u8 {
            let (key, client, embedded) = (&key, &client, &embedded);
            scope.spawn(move || {
                let item = Item::from_bytes(&[salt]).unwrap().sign(key, &[salt], 1).unwrap();
                assert_eq!(client.put(&item, None).unwrap().len(), 2);
                assert_eq!(embedded.get_mutable(&key.public(), &[salt]), Ok(Some(item)));
            });
        }
    });

    let freed = alone.status().tables[0].address;
    drop(alone);
    wait_until("the port to be freed", || UdpSocket::bind(freed).is_ok());
    relay.shutdown(Duration::from_secs(5));
    assert_eq!(embedded.ping(address), Err(DhtError::Stopped));
}
