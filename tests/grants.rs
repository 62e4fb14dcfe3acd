//! A backbone and its leaves as real processes, with grants, as their clients see them.

pub mod support;

use std::fs;
use std::time::{Duration, Instant};

use support::{KeyFile, Node, Signal, wait_until};
use tempfile::TempDir;

const GRANTS: &str = r#"
version = 1

[[grant]]
cluster = "shop"
key_file = "shop.key"
import = ["prices.eu.>", "ask.shop"]
export = ["orders.>", "ask.backbone", "_INBOX.>"]
"#;

struct Site {
    folder: TempDir,
    relays: Vec<Node>,
}

impl Site {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(KeyFile::generate().path(), folder.path().join("shop.key")).unwrap();
        fs::write(folder.path().join("grants.toml"), GRANTS).unwrap();
        let grants = format!("--gateway-grants-file={}/grants.toml", folder.path().display());
        // Without a key, a relay that redials a crashed one may join another test that has its port.
        let key = folder.path().join("backbone.key");
        fs::copy(KeyFile::generate().path(), &key).unwrap();
        let key = format!("--key-file={}", key.display());
        Self { relays: support::cluster(3, &["--cluster=backbone", &key, &grants]), folder }
    }

    fn leaf(&self, flags: &[&str]) -> Node {
        let key = format!("--gateway-key-file={}/shop.key", self.folder.path().display());
        let backbone = format!("--backbone={}", self.relays[0].address("listen"));
        Node::start(&[&[&*key, &backbone], flags].concat())
    }

    fn refusals(&self) -> f64 {
        let at = |relay: &Node| relay.get("/metrics").1;
        let of_shop = |text: String| {
            let line = r#"bruit_grant_refusals_total{peer_cluster="shop"} "#;
            text.lines().find_map(|it| it.strip_prefix(line)?.parse::<f64>().ok())
        };
        self.relays.iter().map(at).filter_map(of_shop).sum()
    }
}

#[test]
fn a_leaf_reads_and_publishes_within_its_grant_until_that_is_narrowed() {
    let site = Site::start();
    let leaf = site.leaf(&[]);
    leaf.wait_ready();
    let (mut inside, mut outside) = (site.relays[2].client(), leaf.client());
    inside.subscribe("*.new");
    outside.subscribe("prices.>");
    ["wages.new", "orders.new"].into_iter().for_each(|it| outside.publish(it, "x"));
    assert_eq!(inside.receive().subject, "orders.new");
    ["prices.us.tea", "prices.eu.tea"].into_iter().for_each(|it| inside.publish(it, "x"));
    assert_eq!(outside.receive().subject, "prices.eu.tea");
    assert!(site.refusals() >= 1.0);
    let logged = |relay: &Node| relay.log().contains("wages.new");
    wait_until("the refusal in a log", || site.relays.iter().any(logged));

    let narrower = GRANTS.replace("prices.eu.>", "prices.eu.rum");
    fs::write(site.folder.path().join("grants.toml"), narrower).unwrap();
    for relay in &site.relays {
        relay.signal(Signal::SIGHUP);
        relay.wait_log("reloaded");
    }
    ["prices.eu.tea", "prices.eu.rum"].into_iter().for_each(|it| inside.publish(it, "x"));
    assert_eq!(outside.receive().subject, "prices.eu.rum");
}

#[test]
fn answers_and_jobs_cross_in_both_directions_and_no_leaf_reads_another_s_answers() {
    let site = Site::start();
    let leaves = [site.leaf(&["--cluster=shop"]), site.leaf(&[])];
    leaves.iter().for_each(Node::wait_ready);
    let mut spy = leaves[1].client();
    spy.subscribe(">");
    for (asking, answering, subject) in
        [(&leaves[0], &site.relays[1], "ask.backbone"), (&site.relays[1], &leaves[0], "ask.shop")]
    {
        let (mut asker, mut worker) = (asking.client(), answering.client());
        worker.send(format!("SUB {subject} workers 9\r\n"));
        worker.flush();
        asker.subscribe("_INBOX.a.*");
        for round in 0..20 {
            asker.send(format!("PUB {subject} _INBOX.a.{round} 1\r\n?\r\n"));
            let reply = worker.receive().reply;
            worker.publish(&reply, "!");
            let answer = asker.receive();
            assert_eq!(
                (answer.subject, answer.payload),
                (format!("_INBOX.a.{round}"), b"!".into())
            );
        }
    }
    assert!(spy.drain().iter().all(|it| !it.subject.starts_with("_INBOX")));
}

#[test]
fn retained_values_cross_within_the_grant() {
    let site = Site::start();
    let retain = |node: &Node, subject: &str| {
        let (mut client, headers) = (node.client(), "NATS/1.0\r\nBruit-Retain: true\r\n\r\n");
        client.send(format!(
            "HPUB {subject} {} {}\r\n{headers}x\r\n",
            headers.len(),
            headers.len() + 1
        ));
        client.flush();
    };
    let held = |node: &Node| {
        let mut client = node.client();
        client.subscribe("*.*.*");
        let mut subjects = Vec::from_iter(client.drain().into_iter().map(|it| it.subject));
        subjects.sort();
        subjects
    };
    ["prices.us.tea", "prices.eu.tea"].into_iter().for_each(|it| retain(&site.relays[1], it));
    let leaf = site.leaf(&[]);
    ["prices.eu.rum", "orders.eu.new"].into_iter().for_each(|it| retain(&leaf, it));
    wait_until("the leaf's values", || {
        held(&leaf) == ["orders.eu.new", "prices.eu.rum", "prices.eu.tea"]
    });
    wait_until("the backbone's values", || {
        held(&site.relays[2]) == ["orders.eu.new", "prices.eu.tea", "prices.us.tea"]
    });
}

#[test]
fn a_leaf_outlives_its_first_relay_and_says_when_it_has_lost_them_all() {
    let mut site = Site::start();
    let leaf = site.leaf(&[]);
    wait_until("two relays", || leaf.links().len() == 2 * leaf.lanes().len());
    let mut outside = leaf.client();
    outside.subscribe("prices.>");
    site.relays.drain(..2).for_each(drop);
    site.relays[0].client().publish("prices.eu.tea", "x");
    assert_eq!(outside.receive().subject, "prices.eu.tea");

    site.relays[0].signal(Signal::SIGTERM);
    // Its lanes leave one by one.
    site.relays[0].wait_exit();
    wait_until("the loss to show", || leaf.get("/readyz").1.starts_with("no gateway"));
    assert!(leaf.get("/readyz").0 == 503 && leaf.metric("bruit_lane_cut_off") >= 1.0);
    leaf.client().publish("prices.local", "x");
    assert_eq!(outside.receive().subject, "prices.local");
}

#[test]
fn every_lane_gives_up_a_crashed_relay_or_leaf_well_within_retention() {
    let within_retention = |what: &str, is_done: &dyn Fn() -> bool| {
        let start = Instant::now();
        wait_until(what, is_done);
        assert!(start.elapsed() < Duration::from_secs(20), "{what} took {:?}", start.elapsed());
    };
    let mut site = Site::start();
    let leaf = site.leaf(&[]);
    let lanes = leaf.lanes().len();
    let links_to_leaf = |relay: &Node| {
        relay.links().iter().filter(|link| link.peer.cluster.starts_with("leaf-")).count()
    };
    // It may have two for a moment on its way to a better one, so the choice must last.
    let third = support::wait_for("the leaf to settle on two relays", || {
        let count = || Vec::from_iter(site.relays.iter().map(links_to_leaf));
        let mut counts = count();
        let third = counts.iter().position(|links| *links == 0)?;
        std::thread::sleep(Duration::from_secs(2));
        let has_lasted = count() == counts;
        counts.sort();
        (has_lasted && counts == [0, lanes, lanes]).then_some(third)
    });
    let mut outside = leaf.client();
    outside.subscribe("prices.>");

    let relay = &site.relays.swap_remove(third);
    site.relays.clear();
    let mut publishers = Vec::from_iter((0..2 * lanes).map(|_| relay.client()));
    publishers.iter_mut().for_each(|it| it.publish("prices.eu.tea", "x"));
    within_retention("the move to the third relay", &|| links_to_leaf(relay) == lanes);
    (0..2 * lanes).for_each(|_| assert_eq!(outside.receive().subject, "prices.eu.tea"));

    drop(leaf);
    within_retention("the relay to let the leaf go", &|| links_to_leaf(relay) == 0);
}

/// Each round has a subject of its own, so each waits for the filter to be in force.
fn subscribe_then_publish(rounds: u32) {
    let site = Site::start();
    let leaf = site.leaf(&["--shards=2"]);
    leaf.wait_ready();
    let (mut inside, mut outside) =
        (site.relays.iter().map(Node::client).collect::<Vec<_>>(), leaf.client());
    for round in 0..rounds {
        let subject = format!("prices.eu.{round}");
        let sid = outside.subscribe(&subject);
        inside[round as usize % 3].publish(&subject, "x");
        assert_eq!(outside.receive().subject, subject);
        outside.send(format!("UNSUB {sid}\r\n"));
        // Patterns linger, and more than a thousand at once would be imported by their first token.
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[test]
fn what_is_published_after_a_leaf_has_confirmed_a_subscription_arrives() {
    subscribe_then_publish(200);
}

#[test]
#[ignore = "the full form"]
fn that_holds_in_ten_thousand_rounds() {
    subscribe_then_publish(10_000);
}

#[test]
fn a_leaf_takes_its_new_import_on_sighup() {
    let site = Site::start();
    let config = site.folder.path().join("leaf.toml");
    fs::write(&config, "import = [\"prices.eu.tea\"]\nfollow_interest = true\n").unwrap();
    let leaf = site.leaf(&["--config", config.to_str().unwrap()]);
    leaf.wait_ready();
    let (mut inside, mut outside) = (site.relays[2].client(), leaf.client());
    outside.subscribe("prices.>");
    for (import, other) in [("tea", "rum"), ("rum", "tea")] {
        fs::write(&config, format!("import = [\"prices.eu.{import}\"]\nfollow_interest = true\n"))
            .unwrap();
        leaf.signal(Signal::SIGHUP);
        wait_until("the reload", || {
            leaf.log().matches("reloaded").count() == 1 + usize::from(import == "rum")
        });
        [other, import].into_iter().for_each(|it| inside.publish(&format!("prices.eu.{it}"), "x"));
        assert_eq!(outside.receive().subject, format!("prices.eu.{import}"));
    }
}

#[test]
fn a_holder_retains_no_more_than_its_quota_and_can_still_replace_and_delete() {
    let site = Site::start();
    fs::write(site.folder.path().join("grants.toml"), format!("{GRANTS}max_stored = \"64KiB\"\n"))
        .unwrap();
    for relay in &site.relays {
        relay.signal(Signal::SIGHUP);
        relay.wait_log("reloaded");
    }
    let leaf = site.leaf(&["--retain=orders.>"]);
    leaf.wait_ready();
    let (mut inside, mut outside) = (site.relays[1].client(), leaf.client());
    inside.subscribe("orders.*.0");
    for round in 0..40 {
        outside.publish(&format!("orders.small.{round}"), [1; 1000]);
        outside.publish(&format!("orders.large.{round}"), [1; 5000]);
        outside.flush();
        std::thread::sleep(Duration::from_millis(5));
    }
    outside.publish("orders.small.0", [2; 1000]);
    outside.publish("orders.large.0", "");
    assert_eq!(
        [(); 4].map(|()| inside.receive().payload.first().copied()),
        [Some(1), Some(1), Some(2), None]
    );
    assert!(site.refusals() > 0.0);
    assert!(site.relays.iter().all(|it| it.metric("bruit_retained_bytes") < 100_000.0));
}
