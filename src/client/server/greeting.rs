//! Takes a new connection through its transport's handshakes, and tells clients about the node.

use std::net::SocketAddr;

use super::{Server, Shared};
use crate::client::connection::{Connection, Profile};
use crate::client::end::End;
use crate::client::outlet::Wrapping;
use crate::client::transport::{Tls, Transport, WebSocket};
use crate::client::{Wires, config};
use crate::gossip::Producer;
use crate::io::StreamId;
use crate::time::Tick;

/// Some clients read `INFO` into a buffer of 4 KiB.
const MAX_ADVERTISED_BYTES: usize = 2048;

impl Server {
    /// Takes a new client, which will publish as `producer`.
    pub fn handle_accepted(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        from: SocketAddr,
        is_websocket: bool,
        producer: Producer,
    ) {
        self.tally.traffic.accepted += 1;
        let mut profile = Profile::new(now, self.next_id, from, is_websocket);
        self.next_id += self.shared.shards as u64;
        profile.nonce = self.access.nonce();
        let mut connection = Connection::new(stream, profile, producer);
        connection.account = self.access.account(None).filter(|_| !self.access.needs_credentials());
        let transport = (is_websocket || self.config.client_tls_first).then(|| {
            let websocket = is_websocket.then(|| WebSocket::accept(self.access.origins.clone()));
            let tls = self.access.tls.clone().map(Tls::accept).transpose();
            tls.map(|tls| Transport { tls, websocket })
        });
        let mut end = self.closes_at.map(|_| End::Drain);
        match transport {
            None => connection.owes_tls = self.access.tls.is_some(),
            Some(Ok(transport)) => connection.outlet.wrapping = Wrapping::Layered(transport.into()),
            Some(Err(fault)) => end = Some(End::from(fault)),
        }
        self.connections.insert(connection);
        if end.is_none() {
            self.greet_if_ready(wires, stream);
        }
        let is_too_many = self.connections.len() > self.config.client_max_connections;
        if let Some(end) = end.or(is_too_many.then_some(End::TooManyConnections)) {
            self.end(wires, stream, end);
        }
    }

    pub(super) fn greet_if_ready(&mut self, wires: &mut impl Wires, stream: StreamId) {
        let is_due = |it: &mut Connection| !it.is_greeted && it.outlet.is_ready();
        if self.connections.get(stream).is_some_and(is_due) {
            let line = self.info_line(stream);
            let Some(connection) = self.connections.get(stream) else { return };
            connection.is_greeted = true;
            connection.outlet.send_now(wires, line.as_bytes());
        }
    }

    /// Replaces the addresses that clients may fail over to.
    pub fn set_neighbours<'a>(&mut self, addresses: impl IntoIterator<Item = &'a str>) {
        let mut room = MAX_ADVERTISED_BYTES;
        let mut neighbours = Vec::new();
        for address in addresses.into_iter().filter(|address| config::is_reachable(address)) {
            if address.len() < room && !neighbours.iter().any(|known| known == address) {
                room -= address.len();
                neighbours.push(address.to_owned());
            }
        }
        neighbours.sort();
        self.has_news |= neighbours != self.neighbours;
        self.neighbours = neighbours;
    }

    pub(super) fn send_news(&mut self, now: Tick, wires: &mut impl Wires) {
        self.has_news = false;
        let is_urgent = self.closes_at.is_some();
        for stream in self.connections.streams() {
            let wants_it = |it: &mut Connection| {
                it.takes_updates && (is_urgent || it.has_pinged && !it.profile.is_websocket)
            };
            if self.connections.get(stream).is_some_and(wants_it) {
                let line = self.info_line(stream);
                self.say(now, wires, stream, &line);
            }
        }
    }

    pub(super) fn info_line(&mut self, stream: StreamId) -> String {
        let Some(Connection { profile, .. }) = self.connections.get(stream) else {
            return String::new();
        };
        let Shared { server_id, cluster, address, max_payload, .. } = &self.shared;
        let is_draining = self.closes_at.is_some();
        let own = self.config.advertised(address.port()).filter(|_| !is_draining);
        // The advertised ports speak no WebSocket.
        let others = own.iter().chain(&self.neighbours).filter(|_| !profile.is_websocket);
        let mut info = serde_json::json!({
            "server_id": server_id,
            "server_name": server_id,
            "cluster": cluster,
            "version": env!("CARGO_PKG_VERSION"),
            "go": "",
            "proto": 1,
            "host": address.ip(),
            "port": address.port(),
            "client_id": profile.id,
            "client_ip": profile.address.ip(),
            "headers": true,
            "jetstream": false,
            "max_payload": max_payload,
            "auth_required": self.access.needs_credentials(),
            "tls_required": self.access.tls.is_some(),
            "tls_verify": self.access.demands_certificate,
            "connect_urls": others.collect::<Vec<_>>(),
            "ldm": is_draining,
        });
        if let Some(nonce) = &profile.nonce {
            info["nonce"] = nonce.as_str().into();
        }
        format!("INFO {info}\r\n")
    }
}
