//! The types that the relay's driver and all its parts share.

use rand_chacha::ChaCha8Rng;

use crate::dlt::Config;
use crate::dlt::counters::Totals;
use crate::time::Tick;

/// The time, on the monotonic clock and on the wall.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// For timers.
    pub tick: Tick,
    /// Unix seconds, for the expiration of transactions.
    pub unix: u32,
}

/// One connection. It never comes to mean another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub(super) u64);

/// What the relay wants done with a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// Connect to a `HOST:PORT`, and answer with
    /// [`handle_connected`](super::Relay::handle_connected) or
    /// [`handle_closed`](super::Relay::handle_closed).
    Dial(PeerId, String),
    /// Write these last bytes and close. No answer is expected.
    Close(PeerId, Vec<u8>),
}

/// What every part needs.
pub(super) struct Context {
    pub config: Config,
    pub now: Now,
    pub rng: ChaCha8Rng,
    pub totals: Totals,
    /// Whether the network has shown that it is past chain version 3.2.0. A node hangs up on a tag
    /// that it does not know, which a stranger must not bring about.
    pub are_later_tags_known: bool,
}
