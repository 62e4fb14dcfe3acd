//! SIGHUP: keys, seeds, credentials and the log level.

use crate::support::load::{assert_complete, stop, subscribers, wait_flow};
use crate::support::nats::Reply;
use crate::support::{Client, Node, Signal, alone, wait_for, wait_until};
use crate::{FORBEARING, new_key, save, status};

fn key_ids(node: &Node) -> Vec<String> {
    status(node).keys.into_iter().map(|key| key.id).collect()
}

fn id_of(key: &str) -> String {
    bruit::gossip::Keyring::parse(key).unwrap().keys()[0].id().to_string()
}

#[test]
fn a_key_is_added_promoted_and_retired_under_load_with_no_loss_and_a_stale_node_is_told() {
    let _turn = alone();
    let home = tempfile::tempdir().unwrap();
    let (old, new) = (new_key(), new_key());
    let stale_file = save(&home, "stale.key", &old);
    let stale_dir = format!("--data-dir={}/stale", home.path().display());
    let file = save(&home, "cluster.key", &old);
    let nodes = crate::support::cluster(3, &["--lanes=2", FORBEARING, "--key-file", &file]);
    let stale_flags = ["--lanes=2", "--key-file", &stale_file, &stale_dir];
    let mut stale = nodes[0].join(&stale_flags);
    stale.wait_ready();
    stale.signal(Signal::SIGTERM);
    stale.wait_exit();

    let subscribers = subscribers(&nodes, 3);
    let publishers: Vec<_> =
        (0..).zip(&nodes).map(|(at, node)| node.publisher(at, 100, 2000)).collect();
    let roll_out = |keys: &[&String]| {
        save(&home, "cluster.key", &keys.iter().map(|key| format!("{key}\n")).collect::<String>());
        for node in &nodes {
            node.signal(Signal::SIGHUP);
            wait_until("new keys", || {
                key_ids(node).into_iter().eq(keys.iter().map(|it| id_of(it)))
            });
            wait_flow(&subscribers, 100);
        }
    };
    let links_on = |key: &str| -> f64 {
        let selector = format!("bruit_key_links{{key=\"{}\"}}", id_of(key));
        nodes.iter().map(|node| node.metric(&selector)).sum()
    };
    roll_out(&[&old, &new]);
    assert!(links_on(&old) > 0.0 && links_on(&new) == 0.0);
    roll_out(&[&new, &old]);
    wait_until("the old key to fall out of use", || links_on(&old) == 0.0);
    roll_out(&[&new]);
    assert!(links_on(&new) > 0.0);

    save(&home, "cluster.key", &format!("{old}\n{}\n", &new[..40]));
    nodes[0].signal(Signal::SIGHUP);
    assert!(nodes[0].wait_log("reload refused").contains("line 2 is not a key"));
    assert_eq!(key_ids(&nodes[0]), [id_of(&new)]);

    let stale = nodes[0].join(&stale_flags);
    wait_until("the stale node to say why it is alone", || {
        stale
            .log()
            .lines()
            .any(|line| line.contains("WARN") && line.contains("reason=") && line.contains("key"))
    });
    assert!(!stale.is_ready());
    save(&home, "stale.key", &new);
    stale.signal(Signal::SIGHUP);
    stale.wait_ready();

    wait_flow(&subscribers, 100);
    assert_complete(&subscribers, stop(publishers));
    for node in &nodes {
        assert_eq!(node.failures(), 0.0);
        let shown = [node.log(), node.get("/status").1, node.get("/metrics").1].concat();
        assert!(!shown.contains(&old[10..30]) && !shown.contains(&new[10..30]));
    }
}

#[test]
fn a_reload_takes_seeds_tokens_and_the_log_level_and_a_bad_file_changes_nothing() {
    let home = tempfile::tempdir().unwrap();
    let seed = Node::start(&["--lanes=1"]);
    let base = "lanes = 1\nclient_token_file = 'tokens'\n";
    save(&home, "tokens", "first\n");
    let node = Node::start(&["--config", &save(&home, "bruit.toml", base)]);
    let admits = |token: &str| {
        let mut client = Client::open(node.connect("client"));
        client
            .send(format!("CONNECT {{\"verbose\":false,\"auth_token\":\"{token}\"}}\r\nPING\r\n"));
        client.read() == Reply::Line("PONG".to_owned())
    };
    let reload = |more: &str| {
        save(&home, "bruit.toml", &format!("{base}seed = '{}'\n{more}", seed.address("listen")));
        node.signal(Signal::SIGHUP);
    };

    save(&home, "tokens", "second\n");
    reload("log_level = 'error'\nkey_file = 'missing'\n");
    let error = wait_for("the refusal", || status(&node).reload_error);
    assert!(error.contains("bruit.toml:5: key_file: cannot use"), "{error}");
    assert_eq!(node.metric("bruit_last_reload_successful"), 0.0);
    assert!(admits("first") && !admits("second") && node.links().is_empty());

    reload("ttl = 9\ndrain_timeout = '1s'\n");
    assert!(node.wait_log("need a restart").ends_with("settings=ttl,drain_timeout"));
    node.wait_log("neighbour up");
    assert!(admits("second") && !admits("first"));
    assert_eq!(node.metric("bruit_last_reload_successful"), 1.0);

    save(&home, "tokens", "third\n");
    reload("log_level = 'error'\n");
    wait_until("the third token", || admits("third"));
    reload("ttl = 'high'\n");
    node.wait_log("found \\\"high\\\"");
    assert!(!node.log().contains("INFO reloaded"));
}
