//! The memory budget, against large messages, stalled uploads and many subscriptions.

use super::*;

const MIB: usize = 1 << 20;

fn with_budget(mib: usize) -> Rig {
    Rig::with_budget(&Config::default(), Access::default(), mib * MIB)
}

/// Sends in reads of 64 KiB until the server stops reading, and returns what is left.
fn upload<'a>(rig: &mut Rig, client: StreamId, mut bytes: &'a [u8]) -> &'a [u8] {
    while !bytes.is_empty() && !rig.is_paused(client) && !rig.is_closed(client) {
        rig.send(client, bytes.split_off(..bytes.len().min(64 << 10)).unwrap());
    }
    bytes
}

#[test]
fn a_large_message_is_held_once_and_reaches_each_kind_of_subscriber_whole() {
    let mut rig = with_budget(16);
    let (payload, headers) = ("x".repeat(MIB - 100), "NATS/1.0\r\nUser: José\r\n\r\n");
    let kinds = [
        (r#""headers":true"#, headers),
        (r#""headers":false"#, ""),
        (r#""headers":true,"lang":"java""#, "NATS/1.0\r\nUser: Jos%C3%A9\r\n\r\n"),
    ];
    let connect = |(options, _)| format!("CONNECT {{\"verbose\":false,{options}}}\r\nSUB a 1\r\n");
    let clients = Vec::from_iter((0..60).map(|at| rig.connect(&connect(kinds[at % 3]))));
    rig.client(&format!("PUB a 1\r\n<\r\n{}PUB a 1\r\n>\r\n", hpub("a", headers, &payload)));
    assert!((MIB - 100..2 * MIB).contains(&rig.server.load().pending_bytes));
    for (client, (_, headers)) in clients.into_iter().zip(kinds.iter().cycle()) {
        let (part, all) = (headers.len(), headers.len() + payload.len());
        let line =
            if part == 0 { format!("MSG a 1 {all}") } else { format!("HMSG a 1 {part} {all}") };
        let expected =
            format!("MSG a 1 1\r\n<\r\n{line}\r\n{headers}{payload}\r\nMSG a 1 1\r\n>\r\n");
        assert!(rig.read(client) == expected);
    }
    assert_eq!(rig.server.load().pending_bytes, 0);
}

#[test]
fn stalled_uploads_stay_within_the_budget_and_give_way_to_a_healthy_one() {
    let mut rig = with_budget(32);
    let message = format!("PUB a {MIB}\r\n{}\r\n", "x".repeat(MIB)).into_bytes();
    for _ in 0..200 {
        let client = rig.client("");
        upload(&mut rig, client, &message[..message.len() - 1]);
        assert!(rig.server.load().input_bytes <= 16 * MIB);
    }
    let healthy = rig.client("");
    assert_eq!(rig.ask(healthy, "PUB a 1\r\nx\r\nPING\r\n"), "PONG\r\n");
    let rest = upload(&mut rig, healthy, &message);
    rig.wait(Duration::from_millis(1300));
    assert!(upload(&mut rig, healthy, rest).is_empty());
    assert_eq!(rig.server.tally().traffic.published_messages, 2);
}

#[test]
fn uploads_that_go_on_wait_their_turn_and_all_arrive() {
    let mut rig = with_budget(32);
    let message = format!("PUB a {MIB}\r\n{}\r\n", "x".repeat(MIB)).repeat(2).into_bytes();
    let mut left = Vec::from_iter((0..30).map(|_| (rig.client(""), &message[..])));
    while left.iter().any(|(_, rest)| !rest.is_empty()) {
        for (client, rest) in &mut left {
            assert!(!rig.is_closed(*client));
            let read = &rest[..rest.len().min(64 << 10)];
            *rest = &rest[read.len() - upload(&mut rig, *client, read).len()..];
        }
    }
    assert!(rig.server.tally().pauses.memory > 0);
    assert_eq!(rig.server.tally().traffic.published_messages, 60);
    rig.wait(Duration::from_secs(1));
    assert!(rig.server.load().input_bytes <= 30 << 10);
}

#[test]
fn subscriptions_stop_at_the_budget_and_are_freed_over_several_turns() {
    let mut rig = with_budget(4);
    let commands = String::from_iter((0..30_000).map(|sid| format!("SUB a.{sid} {sid}\r\n")));
    let (greedy, other) = (rig.client(&commands), rig.client(""));
    let held = rig.server.load().subscriptions;
    assert!((15_000..25_000).contains(&held), "{held}");
    assert!(rig.ask(other, "SUB b 1\r\n").contains("maximum subscriptions exceeded"));
    rig.server.handle_closed(&mut rig.host, greedy);
    assert_eq!(rig.server.load().subscriptions, 0);
    assert!((5..20).contains(&(0..).take_while(|_| rig.turn() == rig.now).count()));
    assert_eq!(rig.ask(other, "SUB * 1\r\nPUB a.7 0\r\n\r\nPUB b 0\r\n\r\n"), "MSG b 1 0\r\n\r\n");
}

#[test]
fn a_connection_that_is_closed_for_a_gap_first_gets_its_backlog() {
    let mut rig = Rig::open();
    let reader = rig.client("SUB a 1\r\n");
    rig.client(&format!("PUB a 1000\r\n{}\r\n", "x".repeat(1000)).repeat(5000));
    rig.server.handle_gap(rig.now, &mut rig.host, &crate::gossip::Gap::unknown(None));
    assert_eq!(rig.read(reader).matches("MSG a 1 1000").count(), 5000);
    assert!(rig.is_closed(reader) && rig.server.load().pending_bytes == 0);
}

#[test]
fn a_wide_fan_out_is_spread_over_turns_and_a_ping_is_answered_meanwhile() {
    let mut rig = Rig::open();
    let readers = Vec::from_iter((0..200).map(|_| rig.client("SUB a 1\r\n")));
    let other = rig.client("");
    rig.client(&format!("PUB a 1000\r\n{}\r\n", "x".repeat(1000)).repeat(200));
    rig.send(other, b"PING\r\n");
    assert!(crate::client::Wires::unsent(&rig.host, other) > 0);
    assert!(rig.server.tally().traffic.published_messages < 200);
    while rig.turn() == rig.now {}
    for reader in readers {
        assert_eq!(rig.read(reader).matches("MSG a 1 1000").count(), 200);
    }
}
