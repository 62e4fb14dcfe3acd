//! `bruit doctor`.

use std::collections::BTreeMap;
use std::process::Command;

use crate::support::{self, BRUIT, KeyFile, Node, bruit};

/// The exit status, and each check's verdict, detail and fix on one line.
fn findings(command: &mut Command) -> (i32, BTreeMap<String, String>) {
    let output = command.arg("--json").output().unwrap();
    let all: Vec<serde_json::Value> = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    let lines = all.iter().map(|finding| {
        let [check, verdict, detail, fix] =
            ["check", "verdict", "detail", "fix"].map(|key| finding[key].as_str().unwrap_or(""));
        assert_eq!(verdict == "ok", fix.is_empty(), "{finding}");
        (check.to_owned(), format!("{verdict}: {detail}; {fix}"))
    });
    (output.status.code().unwrap(), lines.collect())
}

#[track_caller]
fn assert_says(findings: &BTreeMap<String, String>, check: &str, verdict: &str, text: &str) {
    let says = |line: &String| line.starts_with(verdict) && line.contains(text);
    assert!(findings.get(check).is_some_and(says), "{check}: {findings:#?}");
}

#[test]
fn tight_limits_are_warnings_that_name_their_fixes() {
    let mut doctor = support::command("sh");
    doctor.args(["-c", "ulimit -n 512 && exec \"$@\"", "sh", BRUIT, "doctor"]);
    let (status, findings) = findings(doctor.args(["--lanes=64", "--shards=64"]));
    assert_eq!(status, 0);
    assert_says(&findings, "descriptors", "warn", "512 allowed");
    assert_says(&findings, "CPUs", "", "64 shards");
    assert_says(&findings, "offloads", "ok", "GSO");
    assert!(
        ["io_uring", "socket buffers", "locked memory"].iter().all(|it| findings.contains_key(*it))
    );
}

#[test]
fn an_interface_is_judged_by_its_offloads_and_queues() {
    let Some(network) = support::Network::create() else { return };
    let Some(_) = support::program("ethtool") else { return };
    let host = network.host();
    host.run("ethtool -K eth0 tx off gro on");
    let (status, found) = host.enter(|| findings(&mut bruit(&["doctor", "--shards=8"])));
    assert_eq!(status, 0);
    assert_says(&found, "NIC offloads", "warn", "ethtool -K eth0 tx on");
    assert_says(&found, "NIC queues", "warn", "ethtool -L eth0 combined 8");
    assert_says(&found, "AF_XDP", "ok", "not used");

    let (status, found) = findings(&mut bruit(&["doctor", "--io=xdp", "--interface=missing0"]));
    assert_eq!(status, 1);
    assert_says(&found, "interface", "fail", "missing0");
}

#[test]
fn an_advertised_name_must_lead_other_hosts_to_the_node() {
    let key = KeyFile::generate();
    let flags =
        ["doctor", "--advertise=localhost:0", "--join-wait=100ms", "--key-file", key.path()];
    assert_says(&findings(&mut bruit(&flags)).1, "advertise", "ok", "localhost is 127.0.0.1:7740");
    let (_, found) = findings(bruit(&flags).arg("--listen=0.0.0.0:7740"));
    assert_says(&found, "advertise", "fail", "none of its addresses can lead other hosts");
}

#[test]
fn a_seed_is_checked_for_its_key_and_settings_without_being_joined() {
    let (key, other_key) = (KeyFile::generate(), KeyFile::generate());
    let seed = Node::start(&["--key-file", key.path(), "--cluster=eu"]);
    let examine = |key: &KeyFile, more: &[&str]| {
        findings(bruit(&["doctor", &seed.as_seed(), "--key-file", key.path()]).args(more))
    };

    let (status, found) = examine(&key, &["--cluster=eu"]);
    assert_eq!(status, 0);
    assert_says(&found, "seed", "ok", &format!("{:.8} of eu", crate::status(&seed).node));
    assert_says(&found, "UDP", "ok", "to and from");
    assert_says(&found, "TCP", "ok", "to and from");
    assert_says(&found, "MTU", "ok", "1472 B");
    assert!(seed.links().is_empty() && !seed.log().contains("neighbour"), "{}", seed.log());

    for (key, flags, cause) in [
        (&key, &["--cluster=us"][..], "in cluster eu, and this node is in cluster us"),
        (
            &key,
            &["--cluster=eu", "--lanes=4"],
            "lane count of 8, and this node has a lane count of 4",
        ),
        (&other_key, &["--cluster=eu"], "does not hold the first key"),
    ] {
        let (status, found) = examine(key, flags);
        assert_eq!(status, 1);
        assert_says(&found, "seed", "fail", cause);
    }
}

#[test]
fn each_fault_of_the_path_is_told_from_the_others() {
    let Some(network) = support::Network::create() else { return };
    let key = KeyFile::generate();
    let examine = |at_seed: &str, at_doctor: &str| {
        let [far, near] = [network.host(), network.host()];
        let seed = far.node(&["--key-file", key.path(), "--lanes=1"]);
        for (host, rule) in [(&far, at_seed), (&near, at_doctor)] {
            if !rule.is_empty() {
                host.drop_incoming(rule);
            }
        }
        let mut doctor = bruit(&["doctor", &seed.as_seed(), "--key-file", key.path(), "--lanes=1"]);
        near.enter(|| findings(&mut doctor)).1
    };
    std::thread::scope(|scope| {
        for (at_seed, at_doctor, check, verdict, text) in [
            ("meta l4proto udp", "", "UDP", "warn", "does not reach"),
            ("", "meta l4proto udp", "UDP", "warn", "replies do not come back"),
            ("meta l4proto tcp", "", "TCP", "warn", "does not reach"),
            ("meta l4proto udp meta length > 1280", "", "MTU", "warn", "datagrams of 12"),
            ("meta l4proto { tcp, udp }", "", "seed", "fail", "no answer"),
        ] {
            scope.spawn(move || assert_says(&examine(at_seed, at_doctor), check, verdict, text));
        }
    });
}
