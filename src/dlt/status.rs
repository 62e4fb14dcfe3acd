//! A look at a running ledger relay.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Origin;

/// Whether the relay is catching up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Pulling ranges of blocks.
    Sync = 0,
    /// Up to date, and passing on what is new.
    Forward = 1,
}

/// Whether the peers that the relay follows agree on a branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ForkState {
    /// They do.
    #[default]
    Majority = 0,
    /// Some are on another branch, which is no heavier.
    Resolving = 1,
    /// Some are on a heavier branch, which has yet to be confirmed.
    Minority = 2,
}

/// Where a peer is in its life cycle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PeerState {
    /// Being dialled.
    Connecting,
    /// Connected, and yet to answer the hello.
    Handshaking,
    /// Active, and being asked for blocks.
    Syncing,
    /// Past the handshake.
    Active,
    /// Waiting to be dialled again.
    Disconnected,
    /// As `Disconnected`, because one side banned the other.
    Banned,
}

/// The state of a ledger relay.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Whether it is catching up.
    pub mode: Mode,
    /// Whether its head has stopped although a peer is ahead, or although it has lost its upstreams.
    #[serde(default)]
    pub stalled: bool,
    /// Whether the program that embeds it has paused it.
    pub paused: bool,
    /// Whether its upstreams agree.
    pub fork: ForkState,
    /// The number of its newest block, or 0.
    pub head: u32,
    /// That block's id.
    pub head_id: String,
    /// That block's timestamp, in Unix seconds.
    pub head_time: u32,
    /// How many blocks the furthest of the peers that it follows is ahead.
    #[serde(default)]
    pub behind: u32,
    /// The last block that it will never undo.
    pub lib: u32,
    /// The oldest block that it serves, or 0.
    pub earliest: u32,
    /// The transactions in its mempool.
    pub mempool_transactions: usize,
    /// Their size.
    pub mempool_bytes: usize,
    /// Why the chain cannot be written, while that lasts.
    pub storage_error: Option<String>,
    /// Its connections, and the seeds and banned peers that it has none to.
    pub peers: Vec<PeerStatus>,
}

/// The state of one ledger peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStatus {
    /// Its address, or the name of a seed.
    pub address: String,
    /// Whether it is an upstream.
    pub origin: Origin,
    /// Where it is in its life cycle.
    pub state: PeerState,
    /// The highest block that it is known to have.
    pub head: u32,
    /// The oldest block that it says it serves.
    pub earliest: u32,
    /// Whether blocks and transactions are pushed to it.
    pub exchange: bool,
    /// Its offences since its last good message.
    pub strikes: u32,
    /// Seconds until it is dialled again, if it is not connected.
    pub retry_in: Option<u64>,
}

impl Status {
    /// How long the head must stand for the relay to count as stalled: over three slots.
    pub(crate) const STALL_AFTER: Duration = Duration::from_secs(10);

    /// False while a heavier branch than the relay's own awaits confirmation.
    pub fn is_on_majority_fork(&self) -> bool {
        self.fork != ForkState::Minority
    }
}

fn upper(word: impl fmt::Debug) -> String {
    format!("{word:?}").to_uppercase()
}

/// One line, without the peers.
impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { head, lib, earliest, mempool_transactions: mempool, .. } = self;
        let mode = if self.stalled { "STALLED".to_owned() } else { upper(self.mode) };
        let fork = upper(self.fork);
        write!(
            f,
            "{mode} head=#{head} lib=#{lib} fork={fork} dlt=[{earliest}..{head}] mempool={mempool}"
        )?;
        if self.behind > 0 {
            write!(f, " behind={}", self.behind)?;
        }
        if self.paused {
            write!(f, " paused")?;
        }
        self.storage_error.iter().try_for_each(|error| write!(f, " cannot write {error}"))
    }
}

impl fmt::Display for PeerStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, head, earliest, strikes, .. } = self;
        let role = if self.origin == Origin::Upstream { "upstream" } else { "peer" };
        write!(f, "{role} {address} {}", upper(self.state))?;
        let exchange = if self.exchange { "YES" } else { "no" };
        match self.retry_in {
            Some(seconds) => write!(f, " retry_in={seconds}s"),
            None => write!(
                f,
                " head=#{head} exch={exchange} dlt=[{earliest}..{head}] strikes={strikes}"
            ),
        }
    }
}
