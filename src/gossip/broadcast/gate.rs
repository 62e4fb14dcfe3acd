//! When publishers must wait, and whose turn it is while they do.
//!
//! The fastest member link sets a hard pace; slower ones hint, as nodes further down do. Gateways
//! set none. While the lane is held, each connection may still publish a little in each round, so
//! one that sends much does not delay one that sends little.

use std::time::Duration;

use super::frame::max_body;
use super::scope::Shared;
use super::stream::Stream;
use crate::gossip::context::Context;
use crate::time::Tick;

/// Frames that may wait for even the fastest link. A lane that has lately been held allows only what
/// leaves in a tenth of `slowdown_lag`, since every small message waits behind them.
const MAX_BACKLOG: u64 = 512;
const MIN_BACKLOG: u64 = 16;
const HELD_LATELY: Duration = Duration::from_secs(1);
/// How long a stream that has a backlog waits for a member to graft it.
const GRAFT_WAIT: Duration = Duration::from_secs(1);
/// The bytes that one connection may publish in a round while the lane is held, and all together.
const QUANTUM: u32 = 4 << 10;
const MAX_OVERDRAFT: usize = 256 << 10;

/// What one connection has published in the current round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    round: u32,
    spent: u32,
}

#[derive(Default)]
pub struct Gate {
    /// Whether the lane was held when last looked at, and when it last was.
    is_held: bool,
    held_at: Option<Tick>,
    /// A round ends whenever there is room again.
    round: u32,
    overdraft: usize,
    /// The frames published since a member last took the stream.
    unclaimed: u64,
    /// The round in which a connection was told to wait.
    refused_in: Option<u32>,
}

impl Gate {
    #[inline]
    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Whether a connection may publish a message that is not long.
    #[inline]
    pub fn admits(&self, share: Share) -> bool {
        !self.is_held
            || (self.overdraft < MAX_OVERDRAFT
                && (share.round != self.round || share.spent < QUANTUM))
    }

    #[inline]
    pub fn charge(&mut self, share: &mut Share, len: usize) {
        let spent = if share.round == self.round { share.spent } else { 0 };
        *share = Share { round: self.round, spent: spent.saturating_add(len as u32) };
        self.overdraft += if self.is_held { len } else { 0 };
    }

    pub fn refuse(&mut self, cx: &mut Context) {
        cx.counters.broadcast.publish_stalls += u64::from(self.refused_in.is_none());
        self.refused_in = Some(self.round);
    }

    pub fn next_round(&mut self) {
        (self.round, self.overdraft) = (self.round.wrapping_add(1), 0);
    }

    /// Whether a connection has been told to wait, and nothing has changed since.
    pub fn has_waiter(&self) -> bool {
        self.refused_in == Some(self.round)
    }

    /// Whether one that was told to wait should now try again. It says so once.
    pub fn poll_wake(&mut self) -> bool {
        self.refused_in.take_if(|round| *round != self.round).is_some()
    }

    /// Looks again at the stream that was last published on, which has `added` more frames.
    #[inline]
    pub fn review(&mut self, cx: &Context, shared: &Shared, stream: &Stream, added: u64) {
        let is_held =
            self.is_backed_up(cx, shared, stream, added) || shared.pacer.resume_at(cx) > cx.now;
        if is_held {
            self.held_at = Some(cx.now);
        } else if self.is_held {
            self.next_round();
        }
        self.is_held = is_held;
    }

    #[inline]
    fn is_backed_up(&mut self, cx: &Context, shared: &Shared, stream: &Stream, added: u64) -> bool {
        let (peers, end, lag) = (&shared.peers, stream.log.end(), cx.config.slowdown_lag);
        let mut limit = MAX_BACKLOG;
        if self.held_at.is_some_and(|at| cx.now - at < HELD_LATELY) {
            let frames = shared.pacer.rate() * lag.as_secs_f64() / 10.0 / max_body(false) as f64;
            limit = (frames as u64).clamp(MIN_BACKLOG, MAX_BACKLOG);
        }
        let mut members =
            stream.children.cursors(end).filter(|(peer, _)| peers.is_member(*peer)).peekable();
        if members.peek().is_none() {
            self.unclaimed += added;
            let is_new =
                stream.life.birth.age(cx.now).min(cx.now - peers.changed_at.unwrap_or_default())
                    < GRAFT_WAIT;
            return peers.members > 0 && is_new && self.unclaimed > limit;
        }
        self.unclaimed = 0;
        members.all(|(peer, cursor)| {
            let live = peers.get(peer).map(|peer| &peer.queues.live);
            let oldest = live.and_then(|live| live.front()).map(|extent| extent.arrival);
            let oldest = oldest.or_else(|| shared.retention.arrival(stream.log.get(cursor)?));
            end.saturating_sub(cursor) + live.map_or(0, |live| live.len() as u64) > limit
                || oldest.is_some_and(|oldest| cx.now - oldest.at > lag / 2)
        })
    }
}
