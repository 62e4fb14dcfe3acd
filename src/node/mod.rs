//! A whole node: its config, its start-up, and the handle through which a program uses it.

mod advertise;
mod api;
#[cfg(feature = "client")]
mod client;
mod config;
mod cpus;
#[cfg(feature = "dht")]
mod dht;
#[cfg(feature = "ledger")]
mod dlt;
mod faces;
#[cfg(feature = "client")]
mod grants;
mod probe;
mod report;
mod secrets;
mod shared;
mod start;

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

pub use crate::client::playback::{CursorError, Start};
#[cfg(feature = "client")]
pub use crate::client::{ClientStatus, Volume};
pub use crate::counters::Count;
use crate::dedup;
pub use crate::gossip::state::{Member, MemberEvent, MemberState};
use crate::gossip::{Ban, Keyring, Keys, NodeId};
pub use crate::gossip::{Bearer, LaneStatus, LinkStatus};
pub use crate::settings::HostPort;
use crate::settings::Invalid;
#[cfg(feature = "ledger")]
pub use crate::shard::dlt::Ledger;
pub use crate::shard::{Gauge, Queue, ShardReport, Unresponsive};
use crate::shard::{Lookup, Shards};
use crate::time::Tick;
pub use advertise::Advertise;
pub use api::{
    Event, OwnedEvent, OwnedMessage, Playback, PublishError, Publisher, RequestError, Requester,
    Subscription, header_block,
};
pub use config::{Config, Follow, NodeConfig};
pub(crate) use cpus::Placement;
pub use cpus::{CpuList, Pin};
#[cfg(feature = "dht")]
pub use dht::{Dht, DhtError};
use faces::Faces;
pub use report::{Addresses, BanStatus, Report};
pub(crate) use secrets::write_private;
pub use start::Builder;

/// How long a node that is dropped may take to leave.
const DROP_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_BANS: usize = 4096;

/// Why a node cannot start, or do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting, or a file that it names, is wrong.
    #[error(transparent)]
    Config(#[from] Invalid),
    /// A port, a backend or another resource of the host is not to be had.
    #[error(transparent)]
    Io(#[from] crate::io::Error),
    /// The data directory cannot be used.
    #[error("cannot use the data directory {}: {cause}", path.display())]
    DataDir {
        /// The directory.
        path: PathBuf,
        /// What went wrong.
        cause: std::io::Error,
    },
    /// A shard is stuck, or the node has stopped.
    #[error(transparent)]
    Unresponsive(#[from] Unresponsive),
    /// A subscription's pattern is malformed.
    #[error("{0:?} is not a subject pattern such as orders.*.new or orders.>")]
    BadPattern(String),
    /// A playback cannot begin at its cursor.
    #[error(transparent)]
    Cursor(#[from] CursorError),
    /// A queue group's name is malformed.
    #[error("{0:?} is not a queue group's name: one word of up to 1,024 bytes")]
    BadQueueName(String),
    /// The names and patterns of this node's queue groups fill the room that they have.
    #[error("this node has too many different queue groups")]
    TooManyGroups,
    /// The list of bans is full.
    #[error("{MAX_BANS} bans are in force, which is the most: lift one first")]
    TooManyBans,
}

impl Error {
    fn during(action: &'static str) -> impl Fn(std::io::Error) -> Self {
        move |cause| crate::io::Error::System { action, cause }.into()
    }
}

/// A running node. Threads can share it. Dropping it shuts it down, within five seconds.
pub struct Node {
    id: NodeId,
    addresses: Addresses,
    shards: Shards,
    lookup: Lookup,
    recent_keys: Arc<dedup::Table>,
    api: api::Api,
    shared: crate::gossip::State,
    #[cfg(feature = "ledger")]
    ledger: Option<Ledger>,
    is_draining: AtomicBool,
    state: Mutex<State>,
}

struct State {
    /// As the node was started.
    config: Config,
    keys: Keys,
    bans: Vec<(Ban, Tick)>,
    faces: Option<Faces>,
    directory_lock: Option<secrets::DirectoryLock>,
}

impl Node {
    /// Starts a node. It joins its cluster in the background.
    pub fn start(config: Config) -> Result<Self, Error> {
        Self::builder(config).start()
    }

    /// Prepares a node that needs more than a config, such as a validation hook.
    pub fn builder(config: Config) -> Builder {
        Builder::new(config)
    }

    /// The node's id, which subscribers see as the origin of what is published here.
    pub fn id(&self) -> NodeId {
        self.id
    }

    /// What the node has bound.
    pub fn addresses(&self) -> Addresses {
        self.addresses
    }

    /// A new publisher. Its messages reach each subscriber in the order in which they were published.
    ///
    /// Publishers are spread over the lanes, so several can use several cores.
    pub fn publisher(&self) -> Result<Publisher, Error> {
        self.api.publisher(&self.shards)
    }

    /// Subscribes to the subjects that `pattern` covers: `*` stands for one token, and `>` for the
    /// rest. Whatever reaches this node after the call returns is delivered, or reported as a gap.
    pub fn subscribe(&self, pattern: &str) -> Result<Subscription, Error> {
        self.subscribe_with_buffer(pattern, api::DEFAULT_BUFFER)
    }

    /// As [`Node::subscribe`], with room for `bytes` of unread messages in place of 32 MiB.
    pub fn subscribe_with_buffer(
        &self,
        pattern: &str,
        bytes: usize,
    ) -> Result<Subscription, Error> {
        self.api.subscribe(&self.shards, pattern, None, bytes)
    }

    /// Subscribes from the past or from a cursor, which may be another node's. It returns once the
    /// node knows where each stream begins.
    pub fn playback(&self, pattern: &str, start: Start<'_>) -> Result<Playback, Error> {
        self.api.playback(&self.shards, pattern, start)
    }

    /// Joins a queue group. Each message that `pattern` covers goes to one of the group's members, on
    /// whichever node. [`Subscription::drain`] leaves it without losing any.
    pub fn queue_subscribe(&self, pattern: &str, queue: &str) -> Result<Subscription, Error> {
        self.api.subscribe(&self.shards, pattern, Some(queue), api::DEFAULT_BUFFER)
    }

    /// A handle to the node's DHT node, if it has one and has not shut down.
    #[cfg(feature = "dht")]
    pub fn dht(&self) -> Option<Dht> {
        Some(self.state().faces.as_ref()?.dht.as_ref()?.handle.clone())
    }

    /// The settings that the node was started with.
    pub(crate) fn config(&self) -> Config {
        self.state().config.clone()
    }

    /// Whether every shard's thread is alive.
    pub fn is_running(&self) -> bool {
        self.shards.are_running()
    }

    /// Moves what the table of keys has touched so far onto huge pages.
    pub(crate) fn gather_huge_pages(&self) {
        self.recent_keys.gather_huge_pages();
    }

    /// Whether every lane has a neighbour, or needs none, the node is not shutting down, and its
    /// ledger relay, if it has one, has not stalled.
    pub fn is_ready(&self) -> bool {
        #[cfg(feature = "ledger")]
        if self.ledger.as_ref().is_some_and(Ledger::is_stalled) {
            return false;
        }
        self.shards.are_ready() && !self.is_draining.load(Ordering::Relaxed) && self.is_running()
    }

    /// Asks each shard for its state, and waits for at most `timeout`.
    pub fn report(&self, timeout: Duration) -> Result<Report, Error> {
        let shards = self.shards.report(timeout)?;
        let (now, state) = (self.shards.now(), self.state());
        let ids = |ring: &Keyring| ring.keys().iter().map(|key| key.id().to_string()).collect();
        let status = |&(ban, until): &(Ban, Tick)| BanStatus {
            ban,
            seconds_left: (until != Tick::NEVER).then(|| (until - now).as_secs_f64()),
        };
        Ok(Report {
            id: self.id,
            cluster: state.config.gossip.cluster.clone(),
            addresses: self.addresses,
            uptime_seconds: (now - Tick::ZERO).as_secs_f64(),
            ready: self.is_ready(),
            draining: self.is_draining.load(Ordering::Relaxed),
            keys: ids(&state.keys.cluster),
            gateway_keys: ids(&state.keys.gateway),
            bans: state.bans.iter().filter(|(_, until)| *until > now).map(status).collect(),
            shards,
        })
    }

    /// Reads the key and credential files again, and takes over the seeds, gateways, imports and
    /// tags of `config`.
    /// If any of that is wrong, nothing changes. Returns the changed settings that need a restart.
    pub fn reload(&self, config: &Config) -> Result<Vec<&'static str>, Error> {
        config.check()?;
        let config = &config.clone().named_for(self.id);
        let mut state = self.state();
        // The new keys must suit the addresses that are in use, whatever the new config says.
        let NodeConfig { listen, advertise, .. } = state.config.node.clone();
        NodeConfig { listen, advertise, ..config.node.clone() }.check_addresses()?;
        if state.config.follows_interest()
            && config.node.backbone.is_empty()
            && config.node.gateway.is_empty()
        {
            return Err(config::invalid(
                "backbone",
                "a node that follows interest keeps it until it is restarted",
            )
            .into());
        }
        let contacts = start::contacts(
            &config.node,
            &self.lookup,
            state.faces.as_ref(),
            &self.shards.wakers(),
        )?;
        if let Some(faces) = &state.faces {
            faces.reload(config, &self.shards)?;
            faces.follow(&contacts.keys.cluster);
        }
        state.keys = contacts.keys.clone();
        self.shards.set_contacts(contacts)?;
        self.shards.set_import(config.gossip.import.clone())?;
        self.shared.set_tags(config.state.tags().unwrap_or_default());
        let mut changed = state.config.differences(config);
        changed.retain(|name| !faces::RELOADABLE.contains(name));
        Ok(changed)
    }

    /// Ends the links to a peer and refuses new ones, for `duration` or until the node stops.
    pub fn ban(&self, ban: Ban, duration: Option<Duration>) -> Result<(), Error> {
        let until = duration.map_or(Tick::NEVER, |duration| self.shards.now() + duration);
        self.set_ban(ban, Some(until)).map(drop)
    }

    /// Lifts a ban. Returns whether it was in force.
    pub fn unban(&self, ban: Ban) -> Result<bool, Error> {
        self.set_ban(ban, None)
    }

    fn set_ban(&self, ban: Ban, until: Option<Tick>) -> Result<bool, Error> {
        let ban = match ban {
            Ban::Address(ip) => Ban::Address(ip.to_canonical()),
            node => node,
        };
        let (now, bans) = (self.shards.now(), &mut self.state().bans);
        bans.retain(|(_, until)| *until > now);
        let was_banned = bans.extract_if(.., |(held, _)| *held == ban).count() > 0;
        if until.is_some() && bans.len() >= MAX_BANS {
            return Err(Error::TooManyBans);
        }
        bans.extend(until.map(|until| (ban, until)));
        self.shards.set_bans(bans.clone())?;
        Ok(was_banned)
    }

    /// Refuses new publications, hands the accepted ones to the cluster, tells clients and
    /// neighbours, and stops. Returns whether that was all done within `timeout`.
    ///
    /// Called again while it is under way, it stops the node at once.
    pub fn shutdown(&self, timeout: Duration) -> bool {
        self.stop(timeout).is_ok()
    }

    /// As [`Node::shutdown`]. The error counts the accepted messages that no other node is known to have.
    pub(crate) fn stop(&self, timeout: Duration) -> Result<(), u64> {
        let is_first = !self.is_draining.swap(true, Ordering::Relaxed);
        let outcome = if is_first { self.shards.drain(timeout) } else { Err(0) };
        if let Err(messages @ 1..) = outcome {
            tracing::error!(
                messages,
                "stopped with accepted messages that no other node is known to have"
            );
        }
        // The lock makes a second caller wait until the shards have really stopped.
        let mut state = self.state();
        self.shards.stop();
        state.faces = None;
        state.directory_lock = None;
        outcome
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !self.is_draining.load(Ordering::Relaxed) && !self.shutdown(DROP_TIMEOUT) {
            tracing::warn!("a node was dropped before it could hand on all that it had accepted");
        }
    }
}
