//! What is known about one client.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use hashbrown::HashTable;
use serde::Deserialize;

use super::auth::{Account, Claim, Credential, Responses};
use super::inlet::Inlet;
use super::listing::Meter;
use super::outlet::Outlet;
use super::pongs::Pongs;
use super::text::Headers;
use super::workers::Ticket;
use crate::gossip::Producer;
use crate::gossip::state::Snapshot;
use crate::io::StreamId;
use crate::time::Tick;

/// How much is kept of each thing that a client says of itself.
const MAX_LABEL: usize = 128;

/// The options of `CONNECT` that matter here. Clients send `null` for those that they leave alone.
#[derive(Deserialize)]
pub(super) struct Options {
    pub verbose: Option<bool>,
    pub echo: Option<bool>,
    pub headers: Option<bool>,
    pub no_responders: Option<bool>,
    pub protocol: Option<i64>,
    pub name: Option<String>,
    pub lang: Option<String>,
    pub version: Option<String>,
    #[serde(flatten)]
    pub claim: Claim,
}

/// What a paused connection is waiting for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wait {
    Cluster,
    Subscribers,
    Quota(Tick),
    /// Room for the message that it has begun to send.
    Memory,
    /// A signature or a password hash.
    Worker,
}

/// What is needed only to log a client in and to describe it.
pub(super) struct Profile {
    pub id: u64,
    pub address: SocketAddr,
    pub is_websocket: bool,
    pub accepted_at: Tick,
    pub name: Box<str>,
    pub lang: Box<str>,
    pub version: Box<str>,
    /// The user that it has logged in as, or has tried to.
    pub user: Box<str>,
    /// What it must sign to log in with an NKey.
    pub nonce: Option<String>,
    pub credential: Option<Credential>,
    pub job: Option<Ticket>,
}

impl Profile {
    pub fn new(now: Tick, id: u64, address: SocketAddr, is_websocket: bool) -> Self {
        let (name, lang, version, user, nonce, credential, job) = Default::default();
        Self {
            id,
            address,
            is_websocket,
            accepted_at: now,
            name,
            lang,
            version,
            user,
            nonce,
            credential,
            job,
        }
    }
}

pub(super) fn label(text: Option<&str>) -> Box<str> {
    text.map_or("", |text| &text[..text.floor_char_boundary(MAX_LABEL)]).into()
}

pub(super) struct Connection {
    pub inlet: Inlet,
    pub outlet: Outlet,
    pub profile: Box<Profile>,
    /// Its place on a lane, which keeps its messages in order.
    pub producer: Producer,
    pub pongs: Pongs,
    pub is_verbose: bool,
    pub wants_echo: bool,
    /// Whether it wants status 503 for a request that nobody hears.
    pub wants_no_responders: bool,
    /// Whether it has joined a queue group that other shards may not know of yet.
    pub has_joined_group: bool,
    /// The version of the node's wants that has all its subscriptions.
    pub wants_version: u64,
    pub headers: Headers,
    /// Whether it takes `INFO` at any time.
    pub takes_updates: bool,
    /// Whether it has been sent its first `INFO`.
    pub is_greeted: bool,
    /// Clients end their handshake with a `PING`, and expect nothing before its answer.
    pub has_pinged: bool,
    /// Whether TLS has been demanded and has not begun.
    pub owes_tls: bool,
    /// Set when it must be closed as soon as the group in hand has been fanned out.
    pub is_overflowing: bool,
    /// `None` until it has logged in.
    pub account: Option<Arc<Account>>,
    /// `None` unless its user may answer requests.
    pub responses: Option<Box<Responses>>,
    /// Its subscriptions, hashed by sid.
    pub subscriptions: HashTable<u32>,
    /// The retained values that its new subscriptions have yet to be sent.
    pub snapshots: BTreeMap<u32, Box<Snapshot>>,
    /// The number of the last route that led to it.
    pub routed_in: u64,
    pub wait: Option<Wait>,
    /// When it was last heard from.
    pub heard_at: Tick,
    /// When it was last heard from or pinged, or could not be heard.
    pub quiet_since: Tick,
    pub unanswered_pings: u8,
    pub meter: Meter,
}

impl Connection {
    /// Until `CONNECT`, the options are those that nats-server assumes.
    pub fn new(stream: StreamId, profile: Profile, producer: Producer) -> Self {
        Self {
            inlet: Inlet::default(),
            outlet: Outlet::new(stream),
            heard_at: profile.accepted_at,
            quiet_since: profile.accepted_at,
            profile: Box::new(profile),
            producer,
            pongs: Pongs::default(),
            is_verbose: true,
            wants_echo: true,
            wants_no_responders: false,
            has_joined_group: false,
            wants_version: 0,
            headers: Headers::Without,
            takes_updates: false,
            is_greeted: false,
            has_pinged: false,
            owes_tls: false,
            is_overflowing: false,
            account: None,
            responses: None,
            subscriptions: HashTable::new(),
            snapshots: BTreeMap::new(),
            routed_in: 0,
            wait: None,
            unanswered_pings: 0,
            meter: Meter::default(),
        }
    }

    /// Whether it has finished its handshakes and logged in.
    pub fn is_admitted(&self) -> bool {
        self.account.is_some() && !self.owes_tls && self.outlet.is_ready()
    }
}

/// A shard's connections, at the index of their stream.
#[derive(Default)]
pub(super) struct Connections {
    slots: Vec<Option<Box<Connection>>>,
    len: usize,
}

impl Connections {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn insert(&mut self, connection: Connection) {
        let index = connection.outlet.stream.index();
        self.slots.resize_with(self.slots.len().max(index + 1), || None);
        self.slots[index] = Some(Box::new(connection));
        self.len += 1;
    }

    #[inline]
    pub fn get(&mut self, stream: StreamId) -> Option<&mut Connection> {
        self.slots.get_mut(stream.index())?.as_deref_mut().filter(|it| it.outlet.stream == stream)
    }

    pub fn remove(&mut self, stream: StreamId) -> Option<Box<Connection>> {
        let found = self.slots.get_mut(stream.index())?.take_if(|it| it.outlet.stream == stream);
        self.len -= usize::from(found.is_some());
        found
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.slots.iter_mut().flatten().map(|it| &mut **it)
    }

    /// Those whose stream has at least this index.
    pub fn iter_from(&self, index: usize) -> impl Iterator<Item = &Connection> {
        self.slots.iter().skip(index).flatten().map(|it| &**it)
    }

    pub fn streams(&self) -> Vec<StreamId> {
        self.iter_from(0).map(|it| it.outlet.stream).collect()
    }
}
