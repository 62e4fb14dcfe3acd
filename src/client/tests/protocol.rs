use super::*;
use crate::gossip::Message;
use crate::settings::Size;

#[test]
fn the_greeting_has_every_field_that_the_protocol_requires() {
    let mut rig = Rig::open();
    let client = rig.accept(false);
    let greeting = info(&rig.read(client));
    assert_eq!((&greeting["host"], &greeting["port"]), (&"127.0.0.1".into(), &4222.into()));
    for field in ["server_id", "server_name", "version", "go", "headers", "max_payload", "proto"] {
        assert!(!greeting[field].is_null(), "{field} is missing");
    }
}

#[test]
fn a_burst_reaches_each_subscription_as_single_messages_would() {
    let publish = |index: u32| match index % 23 {
        3 | 4 => format!("PUB c.{} 2\r\n{index:02}\r\n", index % 2),
        5 | 7 => format!("PUB b 2\r\n{index:02}\r\n"),
        9 => format!("PUB a bad.*.reply 2\r\n{index:02}\r\n"),
        11 | 12 => hpub("a", "NATS/1.0\r\nNats-Msg-Id: k\r\n\r\n", &index.to_string()),
        _ => format!("PUB a r.{index} 2\r\n{index:02}\r\n"),
    };
    let burst = Vec::from_iter((0..99).map(publish));
    let apart = ["SUB a 1\r\n", "SUB a 2\r\n", "SUB a long\r\n", "SUB * 3\r\nUNSUB 3 17\r\n"];
    let overlapping = ["SUB a 1\r\nSUB * 2\r\nUNSUB 2 17\r\n", "SUB a 3\r\n"];
    let alike = ["SUB > 1\r\n", "SUB > 22\r\n"];
    for subscriptions in [&apart[..], &overlapping, &alike] {
        let [together, singly] = [vec![burst.concat()], burst.clone()].map(|writes| {
            let mut rig = Rig::open();
            let mut clients = Vec::from_iter(subscriptions.iter().map(|each| rig.client(each)));
            clients.push(rig.connect("CONNECT {\"verbose\":false}\r\nSUB > 4\r\n"));
            let publisher = rig.client("SUB > 5\r\n");
            clients.push(publisher);
            writes.iter().for_each(|bytes| rig.send(publisher, bytes.as_bytes()));
            Vec::from_iter(clients.into_iter().map(|client| rig.read(client)))
        });
        assert_eq!(together, singly);
        assert!(together.iter().all(|read| read.matches("MSG ").count() >= 17));
    }
}

#[test]
fn a_client_without_echo_gets_only_the_messages_of_others() {
    let mut rig = Rig::open();
    let shy = rig.connect("CONNECT {\"verbose\":false,\"echo\":false}\r\nSUB a 1\r\n");
    let other = rig.client("SUB a 2\r\n");
    assert_eq!(rig.ask(shy, "PUB a 1\r\nx\r\n"), "");
    assert_eq!(rig.ask(other, "PUB a r 1\r\ny\r\n"), "MSG a 2 1\r\nx\r\nMSG a 2 r 1\r\ny\r\n");
    assert_eq!(rig.read(shy), "MSG a 1 r 1\r\ny\r\n");
}

#[test]
fn a_repeated_key_is_delivered_once_wherever_its_header_stands() {
    let mut rig = Rig::open();
    let plain = rig.connect("CONNECT {\"verbose\":false}\r\nSUB * 1\r\n");
    let publications = [
        hpub("a", "NATS/1.0\r\nNats-Msg-Id: k\r\n\r\n", "1"),
        hpub("a", "NATS/1.0\r\nOther: x\r\nnats-msg-id:k \r\n\r\n", "2"),
        hpub("a", "NATS/1.0\r\nNats-Msg-Id: k\r\nOther: x\r\n\r\n", "3"),
        hpub("a", "NATS/1.0\r\nX-Nats-Msg-Id: k\r\n\r\n", "4"),
        hpub("b", "NATS/1.0\r\nNats-Msg-Id: k\r\n\r\n", "5"),
    ];
    rig.client(&publications.concat());
    assert_eq!(rig.read(plain), "MSG a 1 1\r\n1\r\nMSG a 1 1\r\n4\r\nMSG b 1 1\r\n5\r\n");
}

#[test]
fn a_refused_command_gets_an_error_that_clients_survive_and_the_connection_carries_on() {
    let cases = [
        ("PUB a..b 0\r\n\r\n".to_owned(), "Publish to \"a..b\": Invalid Subject"),
        ("PUB a.* 0\r\n\r\n".to_owned(), "Invalid Subject"),
        ("PUB a\rb 0\r\n\r\n".to_owned(), "\"a\\rb\": Invalid Subject"),
        ("PUB a b\u{b}c 0\r\n\r\n".to_owned(), "Invalid Reply Subject"),
        (format!("PUB {} 0\r\n\r\n", "a".repeat(1025)), "Invalid Subject"),
        (format!("PUB {} 0\r\n\r\n", "\u{1}".repeat(4000)), "...\": Invalid Subject"),
        (hpub("a", "HTTP/1.1\r\n\r\n", ""), "Invalid Headers"),
        (hpub("a", "NATS/1.0 oops\r\n\r\n", ""), "Invalid Headers"),
        (hpub("a", "NATS/1.0\r\nno colon\r\n\r\n", ""), "Invalid Headers"),
        (hpub("a", "NATS/1.0\r\nA: b\r\n\r\nPING\r\n\r\n", ""), "Invalid Headers"),
        ("SUB a.>.b 2\r\n".to_owned(), "Subscription to \"a.>.b\": Invalid Subject"),
        ("PUB $BRUIT.gap 0\r\n\r\n".to_owned(), "Publish to \"$BRUIT.gap\""),
        ("SUB a q\u{b} 2\r\n".to_owned(), "\"a\" using queue \"q\\u{b}\": Invalid Queue Name"),
        (format!("SUB a {} 2\r\n", "q".repeat(1025)), "Invalid Queue Name"),
    ];
    let mut rig = Rig::open();
    let client = rig.client("SUB > 1\r\n");
    for (command, error) in cases {
        let answer = rig.ask(client, &format!("{command}PING\r\n"));
        assert!(answer.starts_with("-ERR 'Permissions Violation for "), "{answer}");
        assert!(answer.ends_with(&format!("{error}'\r\nPONG\r\n")), "{answer}");
        assert!(answer.lines().count() == 2 && answer.len() < 4096);
    }
    assert_eq!(rig.server.tally().traffic.published_messages, 0);
}

#[test]
fn a_broken_command_closes_its_own_connection_only() {
    let cases = [
        ("GET / HTTP/1.1\r\n".to_owned(), "Unknown Protocol Operation"),
        ("PUB a 1\r\nxx\r\n".to_owned(), "Unknown Protocol Operation"),
        ("PUB a -1\r\n".to_owned(), ""),
        ("PUB a 99999999999999999999999\r\n".to_owned(), ""),
        ("HPUB a 2 1\r\n".to_owned(), ""),
        (format!("CONNECT {}\r\n", "[".repeat(4000)), ""),
        ("PUB a 1048577\r\n".to_owned(), "Maximum Payload Violation"),
        ("a".repeat(4096), "maximum control line exceeded"),
    ];
    let mut rig = Rig::open();
    let bystander = rig.client("SUB > 1\r\n");
    for (command, error) in cases {
        let client = rig.client("SUB > 1\r\n");
        let told = if error.is_empty() { String::new() } else { format!("-ERR '{error}'\r\n") };
        assert_eq!(rig.ask(client, &command), told);
        assert!(rig.is_closed(client));
    }
    assert_eq!(rig.ask(bystander, "PING\r\n"), "PONG\r\n");
    assert_eq!((rig.server.load().connections, rig.server.load().subscriptions), (1, 1));
}

#[test]
fn a_peer_cannot_write_protocol_lines_through_a_subject_or_a_header() {
    let mut rig = Rig::open();
    let client = rig.client("SUB > 1\r\n");
    let good = Message::new("$BRUIT.gap", b"{}");
    let messages = [
        Message { subject: b"a 1 0\r\n\r\nPING\r\nMSG a", ..good },
        Message { subject: b"\xff", ..good },
        Message { subject: b"", ..good },
        Message { reply: b"0\r\n\r\nPING\r\n", ..good },
        Message { headers: b"\r\nPING\r\n", ..good },
        good,
    ];
    for message in &messages {
        rig.server.handle_messages(rig.now, &mut rig.host, [*message]);
    }
    assert_eq!(rig.read(client), "MSG $BRUIT.gap 1 2\r\n{}\r\n");
    assert_eq!(rig.server.tally().drops.unfit_message, 5);
}

#[test]
fn a_java_subscriber_gets_headers_that_it_can_read_and_others_get_them_as_sent() {
    let mut rig = Rig::open();
    let java = rig
        .connect("CONNECT {\"verbose\":false,\"headers\":true,\"lang\":\"java\"}\r\nSUB a 1\r\n");
    let other = rig.client("SUB a 1\r\n");
    let sent = "NATS/1.0 \r\nUser: José\r\n\r\n";
    assert!(rig.ask(other, &hpub("a", sent, "x").repeat(2)).contains(sent));
    assert_eq!(
        rig.read(java),
        "HMSG a 1 29 30\r\nNATS/1.0\r\nUser: Jos%C3%A9\r\n\r\nx\r\n".repeat(2)
    );
}

#[test]
fn a_jetstream_call_is_answered_at_once_and_to_the_caller_alone() {
    let mut rig = Rig::open();
    let bystander = rig.client("SUB > 1\r\n");
    let caller = rig.client("SUB inbox.* 1\r\nPUB $JS.API.INFO inbox.7 0\r\n\r\n");
    let answer = rig.read(caller);
    assert!(answer.starts_with("MSG inbox.7 1 ") && answer.contains("JetStream not enabled"));
    assert_eq!(rig.read(bystander), "");
}

#[test]
fn connections_and_subscriptions_stop_at_their_limits() {
    let config = Config {
        client_max_connections: 2,
        client_max_subscriptions: 2,
        client_subscription_bytes: Size::kib(4),
        ..Config::default()
    };
    let full = ": maximum subscriptions exceeded'\r\n";
    let mut rig = Rig::new(&config, Access::default());
    let first = rig.client("SUB a 1\r\nSUB b 2\r\nSUB c 3\r\n");
    assert!(rig.read(first).ends_with(full));
    let second = rig.client(&format!("SUB {}> 1\r\nSUB a 2\r\n", "*.".repeat(500)));
    assert!(rig.read(second).ends_with(full));
    assert_eq!(rig.ask(second, "UNSUB 1\r\nSUB a 2\r\n"), "");
    let third = rig.accept(false);
    assert!(rig.read(third).ends_with("-ERR 'maximum connections exceeded'\r\n"));
    assert!(rig.is_closed(third));
}

#[test]
fn a_client_that_ignores_two_pings_is_closed_and_one_that_answers_is_kept() {
    let mut rig = Rig::open();
    let (silent, alert) = (rig.client(""), rig.client(""));
    for _ in 0..3 {
        rig.wait(Duration::from_secs(121));
        assert_eq!(rig.ask(alert, "PONG\r\n"), "PING\r\n");
    }
    assert_eq!(rig.read(silent), "PING\r\nPING\r\n-ERR 'Stale Connection'\r\n");
    assert!(rig.is_closed(silent) && !rig.is_closed(alert));
}

#[test]
fn clients_learn_where_to_fail_over_and_a_draining_node_serves_them_while_they_move() {
    let config = Config { client_advertise: Some("me:1".to_owned()), ..Config::default() };
    let mut rig = Rig::new(&config, Access::default());
    let (client, newcomer) = (rig.client("SUB a 1\r\nPING\r\n"), rig.client(""));
    rig.read(client);
    let old = rig.connect("CONNECT {\"verbose\":false}\r\n");
    rig.server.set_neighbours(["[::1]:2", "b:3", "b:3", "0.0.0.0:4", "c\"}:5"]);
    rig.wait(Duration::from_secs(1));
    assert_eq!(
        info(&rig.read(client))["connect_urls"],
        serde_json::json!(["me:1", "[::1]:2", "b:3"])
    );
    let handshake = rig.ask(newcomer, "PING\r\n");
    assert_eq!(info(handshake.strip_prefix("PONG\r\n").unwrap())["connect_urls"][2], "b:3");

    rig.server.drain(rig.now, &mut rig.host, crate::time::Tick::NEVER);
    let notice = info(&rig.read(client));
    assert_eq!(notice["ldm"], true);
    assert_eq!(notice["connect_urls"], serde_json::json!(["[::1]:2", "b:3"]));
    let late = rig.accept(false);
    assert!(rig.is_closed(late));
    assert_eq!(rig.ask(old, "PUB a 0\r\n\r\nPING\r\n"), "PONG\r\n");
    rig.wait(config.client_lame_duck);
    assert_eq!(rig.read(client), "MSG a 1 0\r\n\r\n");
    assert!(rig.is_closed(client) && rig.is_closed(old));
}
