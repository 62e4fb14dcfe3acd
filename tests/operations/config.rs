//! Flags, variables and files.

use std::os::unix::fs::PermissionsExt;

use crate::support::{Node, bruit, output};
use crate::{new_key, refusal, save, status};

#[test]
fn a_flag_wins_over_a_variable_and_a_variable_over_the_file() {
    let home = tempfile::tempdir().unwrap();
    let text = "lanes = 2\nttl = 2\ncluster = 'file'\nseed = ['127.0.0.1:1']\n";
    let file = save(&home, "bruit.toml", text);
    let mut check = bruit(&["config", "check", &file, "--cluster=flag"]);
    check.envs([("BRUIT_TTL", "3"), ("BRUIT_CLUSTER", "variable"), ("BRUIT_LANES", "")]);
    let report = output(check.env("BRUIT_SEED", "127.0.0.1:2, [::1]:3"));
    let lines: Vec<String> = report
        .lines()
        .skip(1)
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    let expected = [
        r#"seed = ["127.0.0.1:2", "[::1]:3"] # BRUIT_SEED"#,
        r#"cluster = "flag" # --cluster"#,
        &format!("lanes = 2 # {file}:1"),
        "ttl = 3 # BRUIT_TTL",
    ];
    assert_eq!(lines, expected);
}

#[test]
fn a_wrong_call_or_config_exits_with_2_and_one_line_that_points_at_it() {
    let home = tempfile::tempdir().unwrap();
    let typo = save(&home, "typo.toml", "lanes = 2\n\nretension_time = '5s'\n");
    let open = save(&home, "open.toml", "# everyone\nlisten = '0.0.0.0:0'\n");
    let key = save(&home, "cluster.key", "# ours\nhunter2\n");
    for (args, start) in [
        (&["run", "--lane=2"][..], "unexpected argument '--lane' found; tip:".to_owned()),
        (&["run", "--lanes=0"], "--lanes: 0 is not between 1 and 64".to_owned()),
        (&["run", "--join-wait=5"], "--join-wait: expected a time with a unit".to_owned()),
        (&["run", "--io=a\nb"], "--io: expected one of".to_owned()),
        (&["run", "--config", &typo], format!("{typo}:3: unknown key `retension_time`; did you")),
        (&["run", "--config", &open], format!("{open}:2: listen: 0.0.0.0:0 is not on loopback")),
        (&["config", "check", &open], format!("{open}:2: listen: 0.0.0.0:0 is not on loopback")),
        (&["run", "--key-file", &key], format!("--key-file: cannot use {key}: line 2 is not")),
        (&["run", "--key-file", &new_key()], "--key-file: this is a key itself".to_owned()),
        (&["run", "--config=/dev/zero"], "/dev/zero: a config file may hold at most".to_owned()),
        (&["status", "--admin=7741"], "--admin: expected HOST:PORT".to_owned()),
        (&["ban", "everyone"], "invalid value 'everyone'".to_owned()),
        (&["top"], "top needs a terminal".to_owned()),
    ] {
        let (status, line) = refusal(&mut bruit(args));
        assert!(status == 2 && line.starts_with(&start), "{args:?}: {status}: {line}");
    }
    let (_, line) = refusal(bruit(&["run"]).env("BRUIT_LANES", "many"));
    assert_eq!(line, "BRUIT_LANES: expected a whole number up to 255, found \"many\"");
}

#[test]
fn no_refusal_prints_a_password_or_a_key() {
    let home = tempfile::tempdir().unwrap();
    let (url, key) = ("nats-route://user:hunter2@localhost:6222", new_key());
    let files = [
        format!("seed = ['{url}']"),
        format!("seed = {url}"),
        "seed = user:hunter2#1@localhost:6222".to_owned(),
        "password = hunter2".to_owned(),
        format!("key_file = '{url}'"),
    ];
    let files = files.iter().enumerate().map(|(n, text)| save(&home, &format!("{n}.toml"), text));
    let mut calls: Vec<_> = files.map(|file| format!("run --config {file}")).collect();
    for value in [url, "user:a,hunter2@localhost:1", &key[..60]] {
        let flags = ["run --seed", "run --advertise", "doctor --gateway", "run", "dht ping", "ban"];
        calls.extend(flags.map(|flag| format!("{flag} {value}")));
    }
    calls.extend(["status --admin", "run --config", ""].map(|flag| format!("{flag} {url}")));
    for call in calls {
        let (status, line) = refusal(&mut bruit(&call.split_whitespace().collect::<Vec<_>>()));
        assert!(status != 0 && !line.contains("hunter2") && !line.contains(&key[20..30]), "{line}");
    }
}

#[test]
fn a_port_in_use_exits_with_1_and_one_line_that_names_it() {
    let node = Node::start(&["--shards=1"]);
    for face in ["listen", "client", "admin"] {
        let taken = node.address(face);
        let flags = bruit::bench::process::with_free_ports(&[format!("--{face}={taken}")]);
        let (status, line) = refusal(bruit(&["run"]).args(flags));
        assert!(status == 1 && line.contains(&format!("cannot listen on {taken}")), "{line}");
    }
}

#[test]
fn files_saved_on_windows_work_like_clean_ones() {
    let (home, key) = (tempfile::tempdir().unwrap(), new_key());
    save(&home, "clean.key", &format!("{key}\n"));
    save(&home, "saved.key", &format!("\u{feff}\r\n{key} \r\n\r\n"));
    let clean = save(&home, "clean.toml", "cluster = 'eu'\nlanes = 2\nkey_file = 'clean.key'\n");
    let text = "\u{feff}cluster = 'eu'\r\n\r\nlanes = 2 \r\n\r\nkey_file = 'saved.key'\r\n\r\n";
    let saved = save(&home, "saved.toml", text);

    let first = Node::start(&["--config", &clean]);
    let second = first.join(&["--config", &saved]);
    second.wait_ready();
    let [first, second] = [&first, &second].map(status);
    assert_eq!((&*second.cluster, second.lanes.len()), ("eu", 2));
    assert_eq!(second.keys[0].id, first.keys[0].id);
}

#[test]
fn a_misspelt_variable_and_a_secret_that_all_can_read_get_a_warning() {
    let key = tempfile::NamedTempFile::new_in("/tmp").unwrap();
    std::fs::write(&key, new_key()).unwrap();
    std::fs::set_permissions(&key, PermissionsExt::from_mode(0o644)).unwrap();
    let mut run = bruit(&["run", "--listen=127.0.0.1:0", "--client=off", "--admin=off"]);
    run.env("BRUIT_SEEDS", "a:1").env("BRUIT_SERVICE_HOST", "a").env("BRUIT_KEY_FILE", key.path());
    let node = Node::spawn(None, run.env("BRUIT_PORT", "tcp://10.96.0.7:4222"));
    node.wait_log("every user can read a secret");
    node.wait_log("variable=BRUIT_SEEDS meant=BRUIT_SEED");
    assert!(!node.log().contains("BRUIT_SERVICE_HOST") && !node.log().contains("BRUIT_PORT"));
}

#[test]
fn keygen_saves_a_key_for_its_owner_alone_and_never_over_another() {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("cluster.key");
    assert_eq!(output(bruit(&["keygen", "--output"]).arg(&path)), "");
    let key = std::fs::read_to_string(&path).unwrap();
    assert_eq!(bruit::gossip::Keyring::parse(&key).unwrap().keys().len(), 1);
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(refusal(bruit(&["keygen", "--output"]).arg(&path)).0, 1);
    assert_eq!(std::fs::read_to_string(&path).unwrap(), key);
}

#[test]
fn short_help_shows_the_main_flags_and_long_help_and_completions_show_all() {
    let has = |args: &[&str]| {
        let text = output(&mut bruit(args));
        ["key-file", "shuffle-interval"].map(|flag| text.contains(flag))
    };
    assert_eq!(has(&["run", "-h"]), [true, false]);
    assert_eq!(has(&["run", "--help"]), [true, true]);
    for shell in ["bash", "zsh", "fish"] {
        assert_eq!(has(&["completions", shell]), [true, true], "{shell}");
    }
}
