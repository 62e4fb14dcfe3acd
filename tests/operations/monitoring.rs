//! Metrics, the dashboard and alert rules that use them, `bruit status` and `bruit top`.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;

use crate::support::{self, BRUIT, KeyFile, Node, bruit, output, wait_until};
use crate::{at, refusal, save, status};

const ALERTS: &str = include_str!("../../tools/alerts/bruit.yml");
const DASHBOARD: &str = include_str!("../../tools/grafana/bruit.json");
const MANUAL: [&str; 2] =
    [include_str!("../../docs/operations.md"), include_str!("../../docs/tuning.md")];
/// A name that needs escaping in every format.
const ODD_CLUSTER: &str = r#"a"b\c}{"#;

/// A node with everything that has metrics: keys, a neighbour, a gateway, a grant,
/// the DHT and the ledger.
fn well_connected() -> [Node; 3] {
    let (key, gateway_key) = (KeyFile::generate(), KeyFile::generate());
    let common = ["--lanes=2", "--key-file", key.path(), "--gateway-key-file", gateway_key.path()];
    let faces = ["--dht=127.0.0.1:0", "--dlt=127.0.0.1:0"];
    let (home, shop_key) = (tempfile::tempdir().unwrap(), KeyFile::generate());
    let grant = format!("[[grant]]\ncluster = 'shop'\nkey_file = '{}'\n", shop_key.path());
    let grants = ["--gateway-grants-file", &save(&home, "grants.toml", &grant)];
    let node = Node::start(&[&common[..], &faces, &grants].concat());
    let member = node.join(&common);
    let gateway = format!("--gateway={}", node.address("listen"));
    let leaf = Node::start(&[&common[..], &[&gateway, "--cluster", ODD_CLUSTER]].concat());
    wait_until("four links", || node.links().len() == 4);
    [node, member, leaf]
}

#[test]
fn promtool_accepts_the_metrics_the_alert_rules_and_the_dashboards_queries() {
    let Some(promtool) = support::program("promtool") else { return };
    let (home, nodes) = (tempfile::tempdir().unwrap(), well_connected());
    for node in [&nodes[0], &nodes[2]] {
        let metrics = File::open(save(&home, "metrics", &node.get("/metrics").1)).unwrap();
        let mut check = support::command(&promtool);
        let lint = check.args(["check", "metrics"]).stdin(metrics).output().unwrap();
        assert!(lint.status.success(), "{}", String::from_utf8_lossy(&lint.stderr));
    }

    let dashboard: serde_json::Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    let rules = panels.iter().filter_map(|panel| panel["targets"].as_array()).flatten().enumerate();
    let rules = rules.map(|(number, target)| {
        let query = target["expr"].as_str().unwrap();
        let query = query.replace("$__rate_interval", "1m").replace("$__range", "1h");
        serde_json::json!({ "record": format!("query{number}"), "expr": query })
    });
    let queries =
        serde_json::json!({ "groups": [{ "name": "a", "rules": Vec::from_iter(rules) }] });
    let queries = save(&home, "queries.yml", &queries.to_string());
    let alerts = Path::new(env!("CARGO_MANIFEST_DIR")).join("tools/alerts");
    output(support::command(&promtool).args(["check", "rules", &queries]));
    output(support::command(&promtool).args(["test", "rules"]).arg(alerts.join("test.yml")));
}

#[test]
fn every_metric_and_reason_that_the_dashboard_the_alerts_and_the_manual_name_exists() {
    let nodes = well_connected();
    let metrics = nodes[0].get("/metrics").1;
    let is_word = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
    let known: BTreeSet<&str> = metrics.split(|letter| !is_word(letter)).collect();
    for text in [ALERTS, DASHBOARD].into_iter().chain(MANUAL) {
        // A name that ends in an underscore stands for a family, as in `bruit_client_*`.
        for name in text.split(|letter| !is_word(letter)).filter(|word| word.starts_with("bruit_"))
        {
            let is_family = name.ends_with('_') && known.iter().any(|each| each.starts_with(name));
            assert!(is_family || known.contains(name), "there is no metric {name}");
        }
    }
    let reasons = ALERTS.split("{reason=").skip(1).filter_map(|rest| rest.split('"').nth(1));
    for reason in reasons.flat_map(|choice| choice.split('|')) {
        assert!(metrics.contains(&format!("reason=\"{reason}\"")), "there is no reason {reason}");
    }
}

#[test]
fn status_names_each_neighbour_and_gateway_for_people_and_for_scripts() {
    let [node, member, leaf] = well_connected();
    wait_until("the census", || status(&node).cluster_size == 2);
    let text = output(&mut at(&node, &["status"]));
    let rows_of = |peer: &Node| {
        let id = format!("{:.8}  ", status(peer).node);
        let rows = text.lines().filter(|line| line.contains(&id));
        rows.map(|row| row.split_whitespace().collect::<Vec<_>>()).collect::<Vec<_>>()
    };
    let address = member.address("listen").to_string();
    let rows: Vec<_> = rows_of(&member).iter().map(|row| [row[0], row[2], row[4]]).collect();
    assert_eq!(rows, [["0", &address, "udp"], ["1", &address, "udp"]], "{text}");
    assert_eq!([rows_of(&leaf)[0][1], rows_of(&leaf)[0][5]], [ODD_CLUSTER, "2/2"], "{text}");
    assert!(text.contains("default: 2 nodes") && text.contains(&status(&node).backend), "{text}");

    let json: bruit::admin::Status =
        serde_json::from_str(&output(&mut at(&node, &["status", "--json"]))).unwrap();
    assert_eq!(
        (json.node, json.keys[0].links, json.gateway_keys[0].links),
        (status(&node).node, 2, 2)
    );
    assert_eq!(node.get("/nothing").0, 404);

    let wrong_port = format!("--admin={}", node.address("client"));
    let (code, line) = refusal(&mut bruit(&["status", &wrong_port]));
    assert!(code == 1 && line.ends_with("is that the admin port?"), "{line}");
}

/// A terminal of our own, which ends with the test.
struct Terminal {
    home: tempfile::TempDir,
    _server: support::Process,
}

impl Terminal {
    fn tmux(&self, args: &[&str]) -> String {
        let mut tmux = support::command("tmux");
        output(tmux.arg("-uS").arg(self.home.path().join("socket")).args(args))
    }

    fn open(command: &str) -> Self {
        let home = tempfile::tempdir().unwrap();
        let socket = home.path().join("socket");
        let mut server = support::command("tmux");
        server.env("LC_ALL", "C.UTF-8").args(["-D", "-f", "/dev/null", "-S"]).arg(&socket);
        let _server = support::Process::spawn(server.stdin(std::process::Stdio::null())).unwrap();
        wait_until("tmux", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        let terminal = Self { home, _server };
        terminal.tmux(&["new-session", "-d", "-x", "80", "-y", "24", command]);
        terminal
    }

    #[track_caller]
    fn wait_to_show(&self, texts: &[&str]) {
        wait_until(&format!("{texts:?} on the screen"), || {
            let screen = self.tmux(&["capture-pane", "-p"]);
            texts.iter().all(|text| screen.contains(text))
        });
    }
}

#[test]
fn top_fits_small_and_large_terminals_outlives_its_node_and_restores_the_screen() {
    let Some(_) = support::program("tmux") else { return };
    let [node, member, _leaf] = well_connected();
    let top = format!("'{BRUIT}' top --interval=100ms --admin={}", node.address("admin"));
    let terminal = Terminal::open(&format!("echo before; {top}; echo status $?; read line"));
    let neighbor = member.address("listen").to_string();
    terminal.wait_to_show(&["● ready", "2 nodes", "cpu", "messages missed", &neighbor, "q quit"]);

    for (width, height, text) in [("140", "45", "Messages a second"), ("30", "5", "needs 60×18")] {
        terminal.tmux(&["resize-window", "-x", width, "-y", height]);
        terminal.wait_to_show(&[text]);
    }
    terminal.tmux(&["resize-window", "-x", "60", "-y", "18"]);
    terminal.tmux(&["send-keys", "Down", "Down", "Down", "PageUp"]);
    drop(node);
    terminal.wait_to_show(&["● unreachable"]);
    terminal.tmux(&["send-keys", "q"]);
    terminal.wait_to_show(&["before", "status 0"]);
}
