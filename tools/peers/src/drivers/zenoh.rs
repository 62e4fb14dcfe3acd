//! A zenoh router and its clients, in plain text over TCP.

use std::sync::Arc;

use anyhow::{Error, Result};
use serde_json::json;
use zenoh::qos::CongestionControl;
use zenoh::sample::Sample;
use zenoh::{Config, Session, Wait};

use super::{Goal, Relay, TOPIC};
use crate::load::Publisher;
use crate::tally::{SUBSCRIBERS, Tally};

pub(super) struct Clients {
    publisher: zenoh::pubsub::Publisher<'static>,
    /// A session closes when it is dropped.
    _sessions: Vec<Session>,
}

pub(super) fn serve(relay: Relay, ready: fn()) -> Result<()> {
    let _router = open(relay, "router", "listen").map_err(Error::from_boxed)?;
    ready();
    loop {
        std::thread::park();
    }
}

pub(super) fn connect(relay: Relay, tally: &Arc<Tally>) -> Result<Clients> {
    open_clients(relay, tally).map_err(Error::from_boxed)
}

fn open_clients(relay: Relay, tally: &Arc<Tally>) -> zenoh::Result<Clients> {
    let sessions = (0..=SUBSCRIBERS)
        .map(|_| open(relay, "client", "connect"))
        .collect::<Result<Vec<_>, _>>()?;
    for (subscriber, session) in sessions[1..].iter().enumerate() {
        let tally = tally.clone();
        let receive = move |sample: Sample| tally.receive(subscriber, &sample.payload().to_bytes());
        session.declare_subscriber(TOPIC).callback(receive).background().wait()?;
    }
    let publisher =
        sessions[0].declare_publisher(TOPIC).congestion_control(CongestionControl::Block).wait()?;
    Ok(Clients { publisher, _sessions: sessions })
}

fn open(relay: Relay, mode: &str, direction: &str) -> zenoh::Result<Session> {
    let config = json!({
        "mode": mode,
        direction: { "endpoints": [format!("tcp/127.0.0.1:{}", relay.port)] },
        "scouting": { "multicast": { "enabled": false }, "gossip": { "enabled": false } },
        // A router would otherwise add a timestamp to every message.
        "timestamping": { "enabled": false },
        "transport": {
            "unicast": { "lowlatency": relay.goal == Goal::Latency, "qos": { "enabled": false } },
            "link": { "tx": { "queue": { "size": { "data": 16 } } } },
        },
    });
    zenoh::open(Config::from_json5(&config.to_string())?).wait()
}

impl Publisher for Clients {
    const OWN_THREADS: bool = true;

    async fn publish(&mut self, payload: &[u8]) -> Result<()> {
        self.publisher.put(payload).wait().map_err(Error::from_boxed)
    }
}
