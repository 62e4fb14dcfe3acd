//! The NATS project's own clients, unchanged, against a three-node cluster.
//!
//! Each program in `tools/clients` is given the three client addresses and, for a secure cluster, a
//! certificate and a token. Across relays it checks wildcards, headers, a repeated key, a request
//! and answer of 1 MiB and, in Python and Node.js, the service API. Then it asks for the first node to be killed, and its client, which was told
//! of no other, must fail over and get its subscription back. On the way it makes the mistakes
//! that an application survives on nats-server.
//!
//! Given one address, a program subscribes and asks to be paused. It is cut off as a slow consumer,
//! and must come back.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::support::{
    Client, Node, Process, Signal, alone, cluster, command, program, skip, wait_for, wait_until,
};
use crate::{Secrets, TOKEN, borrowed};

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn installed(path: &str) -> Option<PathBuf> {
    let path = Some(in_project(path)).filter(|path| path.exists());
    if path.is_none() {
        skip("the clients that tools/clients/install fetches");
    }
    path
}

fn pause_and_flood(mut driver: Command) {
    let node = Node::start(&["--client-max-pending=1MiB"]);
    driver.arg(node.address("client").to_string()).stdout(Stdio::piped());
    let mut driver = Process::spawn(&mut driver).unwrap();
    let request = BufReader::new(driver.0.stdout.take().unwrap()).lines().next();
    assert_eq!(request.map(Result::unwrap).as_deref(), Some("pause the client"));
    driver.signal(Signal::SIGSTOP).unwrap();
    let mut publisher = node.client();
    wait_until("the client to be cut off", || {
        (0..16).for_each(|_| publisher.publish("flood", vec![0; 256 << 10]));
        node.metric("bruit_client_closes_total{reason=\"slow_consumer\"}") > 0.0
    });
    driver.signal(Signal::SIGCONT).unwrap();
    let status = wait_for("the client to come back", || {
        publisher.publish("back", "");
        driver.exit_status()
    });
    assert!(status.success());
}

fn run_scenario(driver: impl Fn() -> Command) {
    let Some(secrets) = Secrets::create() else { return };
    let _turn = alone();
    pause_and_flood(driver());
    for is_secure in [false, true] {
        let mut flags = if is_secure { secrets.flags() } else { Vec::new() };
        // Under TLS, async-nats moves only to servers that it knows by name.
        flags.push("--client-advertise=localhost:0".to_owned());
        let mut nodes = cluster(3, &borrowed(&flags));
        wait_until("the first node to advertise a neighbour", || {
            Client::open(nodes[0].connect("client")).info["connect_urls"][1].is_string()
        });

        let mut driver = driver();
        driver.args(nodes.iter().map(|node| node.address("client").to_string()));
        if is_secure {
            driver.args([&secrets.path("cert"), TOKEN]);
        }
        let mut driver = Process::spawn(driver.stdout(Stdio::piped())).unwrap();
        let request = BufReader::new(driver.0.stdout.take().unwrap()).lines().next();
        assert_eq!(request.map(Result::unwrap).as_deref(), Some("kill the first node"));
        nodes.remove(0);
        assert!(wait_for("the client to fail over", || driver.exit_status()).success());
    }
}

#[test]
fn async_nats_works_unchanged() {
    let Some(scenario) = installed("target/clients/debug/scenario") else { return };
    run_scenario(|| command(&scenario));
}

#[test]
fn nats_py_works_unchanged() {
    let Some(python) = installed("target/test-venv/bin/python3") else { return };
    run_scenario(|| {
        let mut driver = command(&python);
        driver.arg(in_project("tools/clients/scenario.py"));
        driver
    });
}

#[test]
fn nats_js_works_unchanged() {
    let Some(packages) = installed("target/clients/node_modules") else { return };
    let Some(node) = program("node") else { return };
    run_scenario(|| {
        let mut driver = command(&node);
        driver.arg(in_project("tools/clients/scenario.js")).env("NODE_PATH", &packages);
        driver
    });
}
