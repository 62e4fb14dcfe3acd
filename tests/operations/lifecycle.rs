//! Starting, stopping and restarting.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::time::{Duration, Instant};

use bruit::bench::load::{Publisher, Subscriber};
use bruit::bench::process::with_free_ports;
use bruit::bench::schedule::{Schedule, now};

use crate::support::load::{assert_complete, stop, wait_flow};
use crate::support::nats::Reply;
use crate::support::{Node, PATIENCE, Signal, alone, bruit, wait_until};
use crate::{FORBEARING, status};

/// Each round has a subject of its own, so that it can count from zero.
fn publisher(node: &Node, round: usize, origin: usize, rate: Option<u64>) -> Publisher {
    let schedule = Schedule::new(now(), 10 * PATIENCE, rate);
    let subject = format!("round.{round}");
    Publisher::start(node.connect("client"), &subject, origin as u32, 100, schedule).unwrap()
}

#[test]
fn a_rolling_restart_under_load_loses_nothing_on_the_nodes_that_are_up() {
    const NODES: usize = 4;
    let _turn = alone();
    let home = tempfile::tempdir().unwrap();
    let start = |number: usize, seed: Option<&Node>| {
        let directory = format!("--data-dir={}/{number}", home.path().display());
        // Small views make messages depend on the node that goes.
        let flags =
            [&*directory, "--lanes=2", "--active-view=2", "--client-lame-duck=50ms", FORBEARING];
        let node = seed.map_or_else(|| Node::start(&flags), |seed| seed.join(&flags));
        node.wait_ready();
        node
    };
    let mut nodes = vec![start(0, None)];
    (1..NODES).for_each(|number| nodes.push(start(number, nodes.first())));

    for round in 0..NODES {
        wait_until("one overlay", || {
            nodes.iter().flat_map(Node::lanes).all(|lane| lane.cluster_size >= NODES as u64)
        });
        let mut leaver = nodes.remove(0);
        let subject = format!("round.{round}");
        let subscribe =
            |node: &Node| Subscriber::start(node.connect("client"), &subject, NODES as u32);
        let subscribers: Vec<_> = nodes.iter().map(|node| subscribe(node).unwrap()).collect();
        let steady = nodes.iter().enumerate();
        let steady: Vec<_> =
            steady.map(|(at, node)| publisher(node, round, at, Some(2000))).collect();
        wait_flow(&subscribers, 100);

        // The signal follows a burst at once, so the leaver holds messages that nobody else has.
        let (id, mut idler) = (status(&leaver).node, leaver.client());
        let burst = publisher(&leaver, round, NODES - 1, None);
        wait_until("a burst", || burst.sent() > 5000);
        let mut sent = stop([burst]);
        leaver.signal(Signal::SIGTERM);
        if round == 1 {
            leaver.wait_log("draining");
            let _ = leaver.process().signal(Signal::SIGTERM);
        }
        assert!(leaver.wait_exit().success());
        assert!(leaver.wait_log("stopped").ends_with("INFO stopped"));
        let mut told =
            std::iter::repeat_with(|| idler.read()).take_while(|it| *it != Reply::Closed);
        assert!(told.any(|it| matches!(it, Reply::Line(info) if info.contains("\"ldm\":true"))));

        let reborn = start(round, nodes.first());
        assert_eq!(status(&reborn).node, id);
        wait_flow(&subscribers, 100);
        sent += stop(steady);
        assert_complete(&subscribers, sent);
        let left = r#"bruit_neighbor_downs_total{reason="left"}"#;
        assert!(nodes.iter().any(|node| node.metric(left) > 0.0));
        assert_eq!(nodes.iter().map(Node::failures).sum::<f64>(), 0.0);
        nodes.push(reborn);
    }
}

#[test]
fn a_node_whose_only_neighbour_is_frozen_is_not_ready_while_it_drains_and_exits_by_its_deadline() {
    let frozen = Node::start(&["--lanes=1"]);
    let flags = ["--lanes=1", "--drain-timeout=2s", "--unresponsive-after=1m"];
    let mut node = frozen.join(&flags);
    node.wait_ready();
    frozen.signal(Signal::SIGSTOP);
    let mut client = node.client();
    client.subscribe("never");
    client.publish("never", "acknowledged");
    client.receive();

    let start = Instant::now();
    node.signal(Signal::SIGTERM);
    wait_until("the drain", || node.get("/readyz") == (503, "draining\n".to_owned()));
    assert_eq!(node.wait_exit().code(), Some(1));
    assert!(
        start.elapsed() < Duration::from_secs(30),
        "it waited for the neighbour to be given up"
    );
}

#[test]
fn the_node_key_is_stored_for_its_owner_alone_with_its_format_version() {
    let home = tempfile::tempdir().unwrap();
    let _node = Node::start(&["--data-dir", home.path().to_str().unwrap()]);
    let path = home.path().join("node.key");
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(std::fs::read_to_string(path).unwrap().starts_with("bruit-node1-"));
}

#[test]
fn systemd_hears_of_readiness_health_reloads_and_the_stop() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    // As systemd does, the shell names the process that the watchdog is for.
    let mut run = crate::support::command("sh");
    run.args(["-c", "WATCHDOG_PID=$$ exec \"$@\"", "sh", crate::support::BRUIT, "run"]);
    run.args(with_free_ports(&["--shards=1"]));
    let mut node =
        Node::spawn(None, run.env("NOTIFY_SOCKET", &path).env("WATCHDOG_USEC", "400000"));

    let hear = || {
        let mut buffer = [0; 256];
        let length = manager.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).lines().next().unwrap().to_owned()
    };
    let news = || std::iter::repeat_with(hear).find(|state| state != "WATCHDOG=1").unwrap();
    assert_eq!([hear(), hear(), hear()], ["READY=1", "WATCHDOG=1", "WATCHDOG=1"]);
    node.signal(Signal::SIGHUP);
    assert_eq!([news(), news()], ["RELOADING=1", "READY=1"]);
    node.signal(Signal::SIGINT);
    assert_eq!(news(), "STOPPING=1");
    assert!(node.wait_exit().success());
}

#[test]
fn a_node_outlives_the_reader_of_its_log() {
    let home = tempfile::tempdir().unwrap();
    let control = home.path().join("control");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut run = bruit(&["run", "--control", control.to_str().unwrap()]);
    run.args(with_free_ports(&["--shards=1"])).stderr(writer);
    let mut process = crate::support::Process::spawn(&mut run).unwrap();
    wait_until("the control socket", || control.exists());
    crate::support::output(bruit(&["ban", "127.0.0.9", "--control"]).arg(&control));
    process.signal(Signal::SIGTERM).unwrap();
    assert!(crate::support::wait_for("the exit", || process.exit_status()).success());
    assert!(!control.exists());
}

#[test]
fn an_idle_node_of_eight_shards_is_small_and_a_busy_one_may_use_huge_pages() {
    let node = Node::start(&["--shards=8"]);
    let field = |process: &str, name: &str| -> usize {
        let text = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
        let value = text.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        value.trim_end_matches("kB").trim().parse().unwrap()
    };
    let pid = node.process().pid().to_string();
    // Code is left out, since there is far more of it in a build for tests.
    let kib = field(&pid, "RssAnon:");
    assert!(kib < 20 << 10, "{kib} KiB");

    let peer = node.join(&["--shards=1"]);
    peer.wait_ready();
    let mut client = node.client();
    (0..640).for_each(|_| client.publish("bulk", [0; 60_000]));
    wait_until("huge pages", || field(&pid, "THP_enabled:") == field("self", "THP_enabled:"));
}
