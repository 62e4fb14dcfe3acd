//! What each visitor's client does beside publishing: retained values, a job, a request that nobody
//! hears, and a playback.

use crate::support::Node;
use crate::support::nats::Client;

/// How many messages a visitor publishes on its errands.
pub const PUBLISHED: u64 = 4;
const PLAYED: usize = 500;

/// Runs them for visitor number `turn`, and returns how many messages `resident` gave its clients.
pub fn run(turn: u32, visitor: &Node, resident: &Node) -> u64 {
    let mut client = Client::open(visitor.connect("client"));
    client.send("CONNECT {\"verbose\":false,\"headers\":true,\"no_responders\":true}\r\n");
    pass_value_on(turn, &mut client);
    ask(turn, &mut client, resident.client()) + play_back(resident.client())
}

/// Each visitor finds what the one before it left, and leaves a value that expires as well.
fn pass_value_on(turn: u32, client: &mut Client) {
    client.subscribe("soak.last");
    if let Some(before) = turn.checked_sub(1) {
        assert_eq!(client.receive().payload, before.to_string().as_bytes());
    }
    let (value, expiring) = (turn.to_string(), format!("soak.brief.{turn}"));
    for (subject, more) in [("soak.last", ""), (&expiring, "Bruit-TTL: 20s\r\n")] {
        let headers = format!("NATS/1.0\r\nBruit-Retain: true\r\n{more}\r\n");
        let (len, total) = (headers.len(), headers.len() + value.len());
        client.send(format!("HPUB {subject} {len} {total}\r\n{headers}{value}\r\n"));
    }
    assert_eq!(client.drain().len(), 1);
}

fn ask(turn: u32, client: &mut Client, mut worker: Client) -> u64 {
    worker.send(format!("SUB soak.job.{turn} group{turn} 1\r\n"));
    worker.flush();
    client.subscribe("_INBOX.soak");
    client.send(format!("PUB soak.job.{turn} _INBOX.soak 0\r\n\r\n"));
    let job = worker.receive();
    worker.publish(&job.reply, "done");
    assert_eq!(client.receive().payload, b"done");
    client.send("PUB soak.nobody _INBOX.soak 0\r\n\r\n");
    assert!(client.receive().headers.starts_with(b"NATS/1.0 503"));
    client.flush();
    1 + worker.drain().len() as u64
}

fn play_back(mut client: Client) -> u64 {
    client.subscribe("_INBOX.played");
    let request = format!(r#"{{"subject":"load.0","since":"3s","max":{PLAYED}}}"#);
    client.send(format!("PUB $BRUIT.resume _INBOX.played {}\r\n{request}\r\n", request.len()));
    let (mut played, mut all) = (0, 0);
    loop {
        let subject = client.receive().subject;
        all += 1;
        match subject.as_str() {
            "load.0" => played += 1,
            "$BRUIT.cursor" if played == PLAYED => return all,
            other => assert_eq!(other, "$BRUIT.cursor"),
        }
    }
}
