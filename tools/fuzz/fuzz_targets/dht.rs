//! Queries and answers into a DHT node that has lookups under way. All that it sends must be
//! canonical bencode.
//!
//! The input is datagrams, divided by `||`. In each, `$T` stands for the transaction of a query
//! that awaits its answer, and `$K` for the last token given out: neither could be guessed.
#![no_main]

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use bruit::dht::bencode::{Reader, is_canonical};
use bruit::dht::krpc::Message;
use bruit::dht::{Config, Engine, Id, Identity, Request, Shared};
use bruit::io::{Outbox, SocketId};
use bruit::settings::Size;
use bruit::time::Tick;
use bstr::ByteSlice;
use rand::SeedableRng;
use rand::rngs::SmallRng;

const SOCKETS: [SocketId; 2] = [SocketId(0), SocketId(1)];
const PAUSE: Duration = Duration::from_millis(20);

fn host(number: u8) -> SocketAddr {
    ([10, 0, number, 1], 6881).into()
}

fn string(bytes: &[u8]) -> Vec<u8> {
    [format!("{}:", bytes.len()).as_bytes(), bytes].concat()
}

fn engine(request: u8) -> Engine {
    let config = Config {
        dht: Some(host(0)),
        dht_rate_limit: None,
        dht_peer_bytes: Size::kib(4),
        dht_item_bytes: Size::kib(8),
        ..Config::default()
    };
    let rng = &mut SmallRng::seed_from_u64(0);
    let shared = Shared::new(&config, Identity::generate(rng).into(), 1, rng);
    let mut engine = Engine::keeper(shared, SOCKETS, Tick::ZERO, [0; 32]);
    engine.set_bootstrap(Tick::ZERO, vec![host(1)]);
    let target: Id = "ab".repeat(20).parse().unwrap();
    let requests = [
        Request::Ping(host(2)),
        Request::Sample(host(2)),
        Request::Announce(target, None),
        Request::Get(target, Vec::new()),
    ];
    engine.start(Tick::ZERO, requests[usize::from(request) % requests.len()].clone());
    engine
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (mut engine, mut outbox) = (engine(data.len() as u8), Outbox::new(1 << 16, 64));
    let (mut now, mut token, mut waiting) = (Tick::ZERO, Vec::new(), VecDeque::new());
    // The empty datagram at the end brings out the reply to the last.
    for datagram in data.split_str("||").chain([&[][..]]) {
        now = now + PAUSE;
        engine.turn(now, &mut outbox);
        while engine.poll_outcome().is_some() {}
        for (train, sent) in outbox.datagrams() {
            assert!(is_canonical(sent), "{}", sent.escape_ascii());
            let message = Message::parse(sent).expect("the node can read itself");
            if message.method.is_some() {
                waiting.push_back((train.to, string(message.transaction)));
            } else if let Some((_, rest)) = sent.split_once_str("5:token") {
                token = Reader::new(rest).raw().unwrap_or_default().to_vec();
            }
        }
        outbox.clear();

        let query = datagram.find("$T").and_then(|_| waiting.pop_front());
        let (from, transaction) = query.unwrap_or((host(3), string(b"aa")));
        let datagram = datagram.replace("$T", transaction).replace("$K", &token);
        engine.handle_datagram(now, SOCKETS[0], from, &datagram, &mut outbox);
    }
});
