//! Resuming, as NATS clients and `bruit sub` do it.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::clients::{in_project, installed};
use crate::support::nats::Reply;
use crate::support::{
    Client, Node, Process, Signal, bruit, cluster, command, output, program, wait_for, wait_until,
};

fn request(client: &mut Client, inbox: &str, request: Value) {
    let request = request.to_string();
    client.send(format!(
        "SUB {inbox} {inbox}\r\nPUB $BRUIT.resume {inbox} {}\r\n{request}\r\n",
        request.len()
    ));
}

/// The next delivery, as its subject and text.
fn next(client: &mut Client) -> (String, String) {
    match client.read() {
        Reply::Message(it) => (it.subject, String::from_utf8(it.payload).unwrap()),
        Reply::Line(line) if line.starts_with("INFO") => next(client),
        other => panic!("{other:?}"),
    }
}

/// The next so many messages, and the cursor that follows them.
fn read(client: &mut Client, count: usize) -> (Vec<String>, String) {
    let mut messages = Vec::new();
    loop {
        match next(client) {
            (subject, cursor) if subject == "$BRUIT.cursor" && messages.len() >= count => {
                return (messages, cursor);
            }
            (subject, _) if subject == "$BRUIT.cursor" => {}
            (subject, text) => messages.push(format!("{subject} {text}")),
        }
    }
}

fn publish(node: &Node, numbers: std::ops::Range<u32>) {
    let mut client = node.client();
    numbers.for_each(|number| client.publish("n", number.to_string()));
    client.flush();
}

#[test]
fn a_playback_keeps_to_permissions_and_keys_and_refuses_what_is_wrong() {
    let folder = tempfile::tempdir().unwrap();
    let users = folder.path().join("users.toml");
    let rules = "version = 1\ndefault_user = \"ann\"\n[[user]]\nname = \"ann\"\nsubscribe = [\"a.>\", \"in.>\"]\ndeny_subscribe = [\"a.secret\"]\n";
    std::fs::write(&users, rules).unwrap();
    let nodes = cluster(2, &[&format!("--client-users-file={}", users.display())]);
    let mut client = nodes[1].client();
    request(&mut client, "in.0", json!({ "subject": "a.*", "max": 0 }));
    let cursor = read(&mut client, 0).1;

    let mut publishers = [0, 1].map(|at| nodes[at].client());
    for publisher in &mut publishers {
        publisher.send("HPUB a.keyed 28 29\r\nNATS/1.0\r\nNats-Msg-Id: k\r\n\r\nx\r\n");
    }
    publishers[1].flush();
    ["a.secret", "b", "a.open"].into_iter().for_each(|subject| publishers[0].publish(subject, "y"));
    request(&mut client, "in.1", json!({ "subject": "a.*", "cursor": cursor }));
    assert_eq!(read(&mut client, 2).0, ["a.keyed x", "a.open y"]);

    let mut client = nodes[0].client();
    for (number, (wrong, cause)) in [
        (json!({ "subject": "b" }), "Permissions Violation"),
        (json!({ "subject": "a.>", "cursor": cursor }), "another subject"),
        (json!({ "subject": "a.*", "cursor": cursor[1..] }), "damaged"),
        (json!({ "subject": "a.*", "cursor": "" }), "damaged"),
        (json!({ "subject": "a.*", "cursor": "A".repeat(1010 << 10) }), "over 1000 KiB"),
        (json!({ "subject": "a.*", "curser": cursor }), "unknown field"),
        (json!({ "subject": "a.*", "since": "2999-01-01T00:00:00Z" }), "future"),
        (json!({ "subject": "a..b" }), "expected a pattern"),
    ]
    .into_iter()
    .enumerate()
    {
        request(&mut client, &format!("in.x{number}"), wrong);
        let (subject, reason) = next(&mut client);
        assert!(subject == "$BRUIT.refused" && reason.contains(cause), "{subject}: {reason}");
    }
}

#[test]
fn sub_goes_on_from_its_file_and_names_what_is_wrong_with_one() {
    let (node, folder) = (Node::start(&[]), tempfile::tempdir().unwrap());
    let (file, server) = (folder.path().join("cursor.json"), node.address("client").to_string());
    let sub = |subject, count| {
        bruit(&[
            "sub",
            subject,
            "-s",
            &server,
            "--since=1m",
            "-n",
            count,
            "--resume",
            file.to_str().unwrap(),
        ])
    };
    publish(&node, 0..5);
    assert_eq!(output(&mut sub("n", "2")), "0\n1\n");
    let saved = std::fs::read_to_string(&file).unwrap();
    std::fs::write(&file, format!("\u{feff}\r\n{}", saved.replace('\n', "\r\n"))).unwrap();
    assert_eq!(output(&mut sub("n", "3")), "2\n3\n4\n");

    for (text, subject, cause) in [
        ("", "n", "not a cursor file"),
        (&*saved, "m", "it is for \"n\""),
        (&saved.replace(":1,", ":2,"), "n", "version 2"),
        (&saved.replace("AQ", "AR"), "n", "damaged"),
    ] {
        std::fs::write(&file, text).unwrap();
        let refusal = sub(subject, "1").output().unwrap();
        assert!(
            !refusal.status.success() && String::from_utf8_lossy(&refusal.stderr).contains(cause),
            "{refusal:?}"
        );
        assert_eq!(std::fs::read_to_string(&file).unwrap(), text);
    }
}

/// The helper is given a cursor and a relay, which is killed once it has caught up.
fn catch_up_and_fail_over(mut helper: Command) {
    let nodes = cluster(2, &["--client-advertise=127.0.0.1:0"]);
    wait_until("a failover address", || {
        Client::open(nodes[1].connect("client")).info["connect_urls"][1].is_string()
    });
    let mut client = nodes[0].client();
    request(&mut client, "in", json!({ "subject": "n", "max": 0 }));
    let cursor = read(&mut client, 0).1;
    let mut publisher = nodes[0].client();
    (0..500).for_each(|number| publisher.publish("n", number.to_string()));

    helper.args([&nodes[1].address("client").to_string(), "n", "1000", &cursor]);
    let mut helper = Process::spawn(helper.stdout(Stdio::piped())).unwrap();
    let lines = BufReader::new(helper.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut messages = lines.filter(|line| !line.starts_with("cursor "));
    (0..500).for_each(|number| assert_eq!(messages.next(), Some(format!("n {number}"))));
    nodes[1].signal(Signal::SIGKILL);
    (500..1000).for_each(|number| publisher.publish("n", number.to_string()));
    assert!(messages.eq((500..1000).map(|number| format!("n {number}"))));
    assert!(wait_for("the helper to end", || helper.exit_status()).success());
}

#[test]
fn the_python_helper_resumes_and_fails_over() {
    let Some(python) = installed("target/test-venv/bin/python3") else { return };
    let mut helper = command(&python);
    helper.arg(in_project("examples/resume.py"));
    catch_up_and_fail_over(helper);
}

#[test]
fn the_node_helper_resumes_and_fails_over() {
    let Some((packages, node)) = installed("target/clients/node_modules").zip(program("node"))
    else {
        return;
    };
    let mut helper = command(&node);
    helper.arg(in_project("examples/resume.js")).env("NODE_PATH", &packages);
    catch_up_and_fail_over(helper);
}
