//! What is known about one client, and the reasons for which it may be closed.

use std::net::SocketAddr;
use std::sync::Arc;

use hashbrown::HashTable;
use serde::Deserialize;

use super::access::{Account, Credential};
use super::counters::Closes;
use super::outlet::Outlet;
use super::pongs::Pongs;
use crate::gossip::Producer;
use crate::io::StreamId;
use crate::time::Tick;

/// The options of `CONNECT` that matter here. Clients send `null` for those that they leave alone.
#[derive(Deserialize)]
pub(super) struct Options {
    pub verbose: Option<bool>,
    pub echo: Option<bool>,
    pub headers: Option<bool>,
    pub no_responders: Option<bool>,
    pub protocol: Option<i64>,
    auth_token: Option<String>,
    user: Option<String>,
    pass: Option<String>,
}

impl Options {
    pub fn credential(&self) -> Option<Credential> {
        let given = |text: &Option<String>| text.clone().filter(|text| !text.is_empty());
        match (given(&self.auth_token), given(&self.user), given(&self.pass)) {
            (_, Some(name), Some(password)) => Some(Credential::user(&name, &password)),
            // Some clients pass the token of `nats://token@host` as a user without a password.
            (token, name, _) => token.or(name).as_deref().map(Credential::token),
        }
    }
}

/// What a paused publisher is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Cluster,
    Subscribers,
    Quota(Tick),
}

pub(super) struct Connection {
    pub outlet: Outlet,
    pub address: SocketAddr,
    /// Its place on a lane, which keeps its messages in order.
    pub producer: Producer,
    pub pongs: Pongs,
    pub is_verbose: bool,
    pub wants_echo: bool,
    pub has_headers: bool,
    /// Whether it takes `INFO` at any time.
    pub takes_updates: bool,
    /// Clients end their handshake with a `PING`, and expect nothing before its answer.
    pub has_pinged: bool,
    /// Whether TLS has been demanded and has not begun.
    pub owes_tls: bool,
    /// Set when it must be closed as soon as the group in hand has been fanned out.
    pub is_overflowing: bool,
    pub credential: Option<Credential>,
    /// `None` until it has logged in.
    pub account: Option<Arc<Account>>,
    /// Its subscriptions, hashed by sid.
    pub subscriptions: HashTable<u32>,
    /// The number of the last route that led to it.
    pub routed_in: u64,
    /// Input that could not be acted on yet.
    pub input: Vec<u8>,
    pub wait: Option<Wait>,
    pub accepted_at: Tick,
    /// When it was last heard from or pinged.
    pub quiet_since: Tick,
    pub unanswered_pings: u8,
}

impl Connection {
    /// Until `CONNECT`, the options are those that nats-server assumes.
    pub fn new(now: Tick, stream: StreamId, address: SocketAddr, producer: Producer) -> Self {
        Self {
            outlet: Outlet::new(stream),
            address,
            producer,
            pongs: Pongs::default(),
            is_verbose: true,
            wants_echo: true,
            has_headers: false,
            takes_updates: false,
            has_pinged: false,
            owes_tls: false,
            is_overflowing: false,
            credential: None,
            account: None,
            subscriptions: HashTable::new(),
            routed_in: 0,
            input: Vec::new(),
            wait: None,
            accepted_at: now,
            quiet_since: now,
            unanswered_pings: 0,
        }
    }
}

/// A shard's connections, at the index of their stream.
#[derive(Default)]
pub(super) struct Connections {
    slots: Vec<Option<Connection>>,
    len: usize,
}

impl Connections {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn insert(&mut self, connection: Connection) {
        let index = connection.outlet.stream.index();
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        self.slots[index] = Some(connection);
        self.len += 1;
    }

    #[inline]
    pub fn get(&mut self, stream: StreamId) -> Option<&mut Connection> {
        self.slots.get_mut(stream.index())?.as_mut().filter(|it| it.outlet.stream == stream)
    }

    pub fn remove(&mut self, stream: StreamId) -> Option<Connection> {
        let found = self.slots.get_mut(stream.index())?.take_if(|it| it.outlet.stream == stream);
        self.len -= usize::from(found.is_some());
        found
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.iter_mut().flatten()
    }

    pub fn streams(&self) -> Vec<StreamId> {
        self.slots.iter().flatten().map(|it| it.outlet.stream).collect()
    }
}

/// Why a connection ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum End {
    Left,
    UnknownOperation,
    ParserError,
    BadProtocolVersion,
    NoRespondersWithoutHeaders,
    LineTooLong,
    PayloadTooLarge,
    Unauthorized,
    LoginTimeout,
    TlsRequired,
    TlsFailed,
    SlowConsumer,
    Gap,
    Stale,
    TooManyConnections,
    Drain,
}

impl End {
    /// Whether the client is told. Some close for good on an error that they do not know, and all
    /// reconnect after a silent close, so it is told only where nats-server tells it too.
    pub fn is_told(self) -> bool {
        !matches!(self, Self::ParserError | Self::SlowConsumer | Self::Gap | Self::TlsFailed)
    }

    /// The fault, word for word as nats-server has it, and the counter to raise.
    pub fn describe(self, closes: &mut Closes) -> (Option<&'static str>, &mut u64) {
        let (text, counter) = match self {
            Self::Left => return (None, &mut closes.left),
            Self::Drain => return (None, &mut closes.drain),
            Self::UnknownOperation => ("Unknown Protocol Operation", &mut closes.protocol),
            Self::ParserError => ("Parser Error", &mut closes.protocol),
            Self::BadProtocolVersion => ("invalid client protocol", &mut closes.protocol),
            Self::NoRespondersWithoutHeaders => {
                ("no responders requires headers support", &mut closes.protocol)
            }
            Self::LineTooLong => ("maximum control line exceeded", &mut closes.too_large),
            Self::PayloadTooLarge => ("Maximum Payload Violation", &mut closes.too_large),
            Self::Unauthorized => ("Authorization Violation", &mut closes.unauthorized),
            Self::LoginTimeout => ("Authentication Timeout", &mut closes.unauthorized),
            Self::TlsRequired => ("Secure Connection - TLS Required", &mut closes.tls),
            Self::TlsFailed => ("TLS failed", &mut closes.tls),
            Self::SlowConsumer => ("Slow Consumer", &mut closes.slow_consumer),
            Self::Gap => ("messages for it may have been lost", &mut closes.gap),
            Self::Stale => ("Stale Connection", &mut closes.stale),
            Self::TooManyConnections => {
                ("maximum connections exceeded", &mut closes.connection_limit)
            }
        };
        (Some(text), counter)
    }
}

pub(super) fn error_line(text: &str) -> String {
    format!("-ERR '{text}'\r\n")
}
