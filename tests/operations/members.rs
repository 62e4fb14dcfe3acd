//! The member list, as an operator and a client see it.

use serde_json::{Value, json};

use crate::support::nats::Reply;
use crate::support::{Client, Node, Signal, bruit, output, wait_until};
use crate::{at, refusal, save};

/// Each member as `name state`.
fn listed(node: &Node) -> Vec<String> {
    let members: Vec<Value> = serde_json::from_str(&node.get("/members").1).unwrap();
    let word = |member: &Value, key: &str| member[key].as_str().unwrap().to_owned();
    members.iter().map(|it| word(it, "name") + " " + &word(it, "state")).collect()
}

/// Skips to the next event of that kind about a member.
fn event(client: &mut Client, kind: &str, name: &str) -> Value {
    loop {
        let Reply::Message(message) = client.read() else { continue };
        let member: Value = serde_json::from_slice(&message.payload).unwrap();
        if message.subject == format!("$BRUIT.member.{kind}") && member["name"] == name {
            return member;
        }
    }
}

#[test]
fn a_join_new_tags_a_leave_and_a_crash_show_in_the_list_the_events_and_the_metrics() {
    let home = tempfile::tempdir().unwrap();
    let first = Node::start(&["--name=first"]);
    let (mut listener, mut everything) = (first.client(), first.client());
    listener.subscribe("$BRUIT.member.*");
    everything.subscribe(">");

    let file =
        save(&home, "bruit.toml", "name = \"wéb\"\ntag = [\"role=web\", \"note=\\\"a\\\" = b\"]");
    let mut web = first.join(&["--config", &file]);
    let joined = event(&mut listener, "join", "wéb");
    assert_eq!(joined["tags"], json!({"role": "web", "note": "\"a\" = b"}));
    assert_eq!((&joined["id"], &joined["cluster"]), (&web.status()["node"], &json!("default")));
    assert_eq!(joined["address"], web.address("listen").to_string());
    let db = first.join(&["--name=db", "--tag=role=db"]);
    wait_until("all are listed", || listed(&db) == ["db alive", "first alive", "wéb alive"]);

    save(&home, "bruit.toml", "name = \"wéb\"\ntag = [\"role=db\", \"zone=b\"]");
    web.signal(Signal::SIGHUP);
    assert_eq!(event(&mut listener, "update", "wéb")["tags"], json!({"role": "db", "zone": "b"}));
    let table = output(&mut at(&first, &["members", "--tag=role=db", "--tag=zone=b"]));
    assert!(table.lines().count() == 2 && table.ends_with("alive  role=db,zone=b\n"), "{table}");
    let tagged = output(&mut at(&first, &["members", "--tag=role=db", "--json"]));
    assert_eq!(serde_json::from_str::<Vec<Value>>(&tagged).unwrap().len(), 2);

    web.signal(Signal::SIGTERM);
    assert_eq!(event(&mut listener, "leave", "wéb")["state"], "left");
    web.wait_exit();
    db.signal(Signal::SIGKILL);
    wait_until("the crash is listed", || {
        listed(&first) == ["db failed", "first alive", "wéb left"]
    });
    assert_eq!(event(&mut listener, "fail", "db")["state"], "failed");
    for state in ["alive", "left", "failed"] {
        assert_eq!(first.metric(&format!("bruit_members_{state}")), 1.0);
    }
    assert_eq!(first.metric("bruit_member_events_total{event=\"leave\"}"), 1.0);
    assert!(output(&mut at(&first, &["status"])).contains("1 alive, 1 failed, 1 left"));
    assert_eq!(everything.drain(), []);
}

#[test]
fn two_members_with_one_name_are_both_listed_and_the_clash_is_reported() {
    let first = Node::start(&["--name=twin"]);
    let second = first.join(&["--name=twin"]);
    wait_until("both are listed", || listed(&first) == ["twin alive"; 2]);
    let complaint = at(&first, &["members"]).output().unwrap().stderr;
    assert!(String::from_utf8(complaint).unwrap().contains("2 members are called \"twin\""));
    let line = first.wait_log("another member has this node's name");
    assert!(line.contains(&second.address("listen").to_string()), "{line}");
    assert_eq!(first.metric("bruit_member_namesakes"), 1.0);
}

#[test]
fn a_name_or_a_tag_that_cannot_be_shown_is_refused() {
    let long = format!("--tag=a={}", "x".repeat(1024));
    for (flags, cause) in [
        (&["--name=a b"][..], "without spaces"),
        (&["--name=a\x1b[2J"], "without spaces"),
        (&["--tag=role"], "KEY=VALUE"),
        (&["--tag=a=1\nb"], "KEY=VALUE"),
        (&["--tag=a=1", "--tag=a=2"], "twice"),
        (&[&long], "1024 bytes"),
        (&["--retain=a..b"], "pattern"),
    ] {
        let (status, line) = refusal(bruit(&["run", "--listen=127.0.0.1:0"]).args(flags));
        assert!(status == 2 && line.contains(cause), "{line}");
    }
}

#[test]
fn clients_learn_the_addresses_of_members_that_are_no_neighbours() {
    let flags =
        |port: u16| ["--lanes=1".to_owned(), format!("--client-advertise=127.0.0.1:{port}")];
    let hub = Node::start(&["--lanes=1"]);
    let [near, far] = [1, 2].map(flags).map(|[a, b]| hub.join(&["--active-view=1", &a, &b]));
    let urls = || near.client().info["connect_urls"].clone();
    wait_until("the far one is named", || urls() == json!(["127.0.0.1:1", "127.0.0.1:2"]));
    far.signal(Signal::SIGTERM);
    wait_until("it is named no more", || urls() == json!(["127.0.0.1:1"]));
}
