//! When a `PONG` comes, and whom a gap closes.

use super::*;
use crate::client::config::OnGap;
use crate::gossip::{Gap, Message, Subjects};
use crate::time::Tick;

fn gap(rig: &mut Rig, subjects: &str) {
    let gap = Gap {
        origin: None,
        missed: Some(3),
        subjects: Subjects::of(subjects.as_bytes()),
        resumes_at: None,
    };
    rig.server.handle_gap(rig.now, &mut rig.host, &gap);
    rig.turn();
}

#[test]
fn a_pong_waits_for_acceptance_while_its_connection_goes_on_reading_and_receiving() {
    let mut rig = Rig::open();
    let client = rig.client("SUB a 1\r\n");
    rig.host.is_accepting = false;
    let pings = "PING\r\n".repeat(100);
    assert_eq!(rig.ask(client, &format!("PUB b 0\r\n\r\n{pings}")), "");
    assert_eq!(rig.ask(client, "PUB a 0\r\n\r\nPING\r\n"), "MSG a 1 0\r\n\r\n");
    rig.host.is_accepting = true;
    rig.turn();
    assert_eq!(rig.read(client), "PONG\r\n".repeat(101));
}

#[test]
fn a_draining_server_answers_the_pings_that_it_has_read_and_no_others() {
    let mut rig = Rig::open();
    let client = rig.connect("CONNECT {\"verbose\":false}\r\n");
    rig.host.is_accepting = false;
    rig.send(client, b"PUB a 0\r\n\r\nPING\r\n");
    rig.host.room = 0;
    rig.send(client, b"PUB a 0\r\n\r\nPING\r\n");
    rig.server.drain(rig.now, &mut rig.host, Tick::ZERO + Duration::from_secs(5));
    rig.wait(Duration::from_secs(1));
    assert!(!rig.is_closed(client));
    (rig.host.is_accepting, rig.host.room) = (true, 1);
    rig.wait(Duration::from_secs(1));
    assert_eq!(rig.read(client), "PONG\r\n");
    assert!(rig.is_closed(client) && rig.server.tally().traffic.published_messages == 1);
}

#[test]
fn a_gap_closes_those_who_may_have_lost_something_and_do_not_listen() {
    let cases = [
        ("SUB orders.new 1\r\n", true),
        ("SUB *.new 1\r\n", true),
        ("SUB other 1\r\nSUB stock.7.* 2\r\n", true),
        ("SUB stock.7 1\r\n", true),
        ("SUB > 1\r\n", true),
        ("SUB orders.old 1\r\nSUB stock 2\r\nSUB _INBOX.x.* 3\r\n", false),
        ("SUB > 1\r\nSUB $BRUIT.gap 2\r\n", false),
        ("SUB orders.* 1\r\nSUB $BRUIT.> 2\r\n", false),
        ("", false),
    ];
    let mut rig = Rig::open();
    let clients = cases.map(|(commands, _)| rig.client(commands));
    rig.server.handle_messages(rig.now, &mut rig.host, [Message::new("orders.new", b"x")]);
    gap(&mut rig, "orders.new stock.>");
    assert_eq!(rig.read(clients[0]), "MSG orders.new 1 1\r\nx\r\n");
    assert!(rig.read(clients[7]).contains(r#""missed":3,"subjects":["orders.new","stock.>"]"#));
    for (client, (commands, is_closed)) in clients.into_iter().zip(cases) {
        assert!(!rig.read(client).contains("-ERR"));
        assert_eq!(rig.is_closed(client), is_closed, "{commands}");
    }
    assert_eq!(rig.server.tally().closes.gap, 5);
}

#[test]
fn an_operator_can_keep_connections_open_across_gaps() {
    let config = Config { client_on_gap: OnGap::Ignore, ..Config::default() };
    let mut rig = Rig::new(&config, Access::default());
    let client = rig.client("SUB a 1\r\n");
    gap(&mut rig, ">");
    assert_eq!(rig.ask(client, "PING\r\n"), "PONG\r\n");
}
