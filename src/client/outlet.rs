//! What is waiting to be sent to each client, and what happens when that grows.
//!
//! Output is written straight into the host's queue while that is short. Beyond that it waits here
//! in chunks of whole messages, so that a slow consumer can be cut off between two messages.
//!
//! A subscriber that has filled half of its allowance holds publishers back, but only on credit:
//! it earns the time by reading, and can save up no more than the stall time. So one that has
//! stopped has usually run out of credit before it is far enough behind to matter. One that is
//! merely slower is limited by the shard's [`Patience`].

use std::collections::VecDeque;
use std::time::Duration;

use super::patience::{Bystanders, Patience};
use super::tls::Tls;
use super::{Config, Wires};
use crate::io::StreamId;
use crate::time::Tick;

/// A queue up to this long is not worth keeping accounts for.
const NEGLIGIBLE: usize = 16 << 10;
/// The most that is put into the host's queue at once.
const MAX_DIRECT: usize = 1 << 20;
const CHUNK: usize = 64 << 10;
const SPARE_CHUNKS: usize = 32;

/// How a client is coping with what it is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pressure {
    Fine,
    /// Publishers should wait for it.
    Holding,
    /// It is too far behind, and nothing was written.
    Overflow,
}

#[derive(Default)]
struct Chunk {
    bytes: Vec<u8>,
    writes: u64,
}

/// The limits and accounts that all outlets of a shard share.
pub(super) struct Budget {
    max_pending: usize,
    max_total: usize,
    direct: usize,
    stall_time: Duration,
    stall_rate: f64,
    /// The sum of what the watched outlets have pending.
    pub total: usize,
    /// The outlets that need [`Outlet::feed`] in each turn.
    pub watched: Vec<StreamId>,
    /// Whether any outlet is holding publishers back.
    pub is_held: bool,
    /// Whether one was at the end of the last turn.
    pub was_held: bool,
    pub patience: Patience,
    spare: Vec<Vec<u8>>,
}

impl Budget {
    pub fn new(config: &Config, bystanders: Bystanders) -> Self {
        Self {
            max_pending: config.client_max_pending.0,
            max_total: config.client_total_pending.0,
            direct: MAX_DIRECT.min(config.client_max_pending.0 / 4),
            stall_time: config.client_stall_time,
            stall_rate: config.client_stall_rate.0 as f64,
            total: 0,
            watched: Vec::new(),
            is_held: false,
            was_held: false,
            patience: Patience::new(config.client_stall_time, bystanders),
            spare: Vec::new(),
        }
    }

    /// Whether an outlet with `pending` bytes may not have `len` more.
    #[inline]
    fn refuses(&self, pending: usize, len: usize) -> bool {
        let is_above_mean = || pending + len >= self.total / self.watched.len().max(1);
        pending > self.max_pending || (self.total > self.max_total && is_above_mean())
    }
}

/// The way out to one client.
pub(super) struct Outlet {
    pub stream: StreamId,
    pub tls: Option<Box<Tls>>,
    is_watched: bool,
    /// While watched: the backlog and the host's queue together. It is never too low.
    pending: usize,
    backlog: VecDeque<Chunk>,
    backlog_bytes: usize,
    credit_until: Tick,
}

impl Outlet {
    pub fn new(stream: StreamId) -> Self {
        Self {
            stream,
            tls: None,
            is_watched: false,
            pending: 0,
            backlog: VecDeque::new(),
            backlog_bytes: 0,
            credit_until: Tick::ZERO,
        }
    }

    /// Queues `count` whole messages or lines, which `append` appends in at most `len` bytes.
    #[inline(always)]
    pub fn write(
        &mut self,
        now: Tick,
        budget: &mut Budget,
        wires: &mut impl Wires,
        count: usize,
        len: usize,
        append: impl FnOnce(&mut Vec<u8>),
    ) -> Pressure {
        if self.is_watched && budget.refuses(self.pending, len) {
            self.take_stock(now, budget, wires);
        }
        let Some(queue) = wires.output(self.stream) else { return Pressure::Fine };
        let is_accounted = self.is_watched || queue.len() + len > NEGLIGIBLE || self.tls.is_some();
        let mut is_direct = true;
        if is_accounted {
            if !std::mem::replace(&mut self.is_watched, true) {
                self.pending = queue.len();
                budget.total += queue.len();
                budget.watched.push(self.stream);
            }
            if budget.refuses(self.pending, len) {
                return Pressure::Overflow;
            }
            let is_keeping_up = queue.len() + self.backlog_bytes < budget.direct;
            if is_keeping_up {
                self.credit_until = Tick::NEVER;
            }
            is_direct = is_keeping_up && self.backlog_bytes == 0 && self.tls.is_none();
        }
        let queue = if is_direct { queue } else { self.backlog_tail(budget, count, len) };
        let before = queue.len();
        append(queue);
        if !is_accounted {
            return Pressure::Fine;
        }
        let written = queue.len() - before;
        self.backlog_bytes += if is_direct { 0 } else { written };
        self.pending += written;
        budget.total += written;
        if self.pending <= budget.max_pending / 2 || self.holds_until(now, budget).is_none() {
            return Pressure::Fine;
        }
        budget.is_held = true;
        Pressure::Holding
    }

    fn backlog_tail(&mut self, budget: &mut Budget, count: usize, len: usize) -> &mut Vec<u8> {
        if self.backlog.back().is_none_or(|chunk| chunk.bytes.len() + len > CHUNK) {
            let mut bytes = budget.spare.pop().unwrap_or_default();
            // A client that is behind will fill the chunk. Any other needs room for this write only.
            bytes.reserve_exact(if self.backlog.is_empty() { len } else { len.max(CHUNK) });
            self.backlog.push_back(Chunk { bytes, writes: 0 });
        }
        let last = self.backlog.len() - 1;
        self.backlog[last].writes += count as u64;
        &mut self.backlog[last].bytes
    }

    /// Until when publishers wait for this client, if they do.
    fn holds_until(&mut self, now: Tick, budget: &Budget) -> Option<Tick> {
        self.credit_until = self.credit_until.min(now + budget.stall_time);
        let is_far_behind = self.pending > budget.max_pending / 2;
        is_far_behind
            .then(|| self.credit_until.min(budget.patience.ends(now)))
            .filter(|end| now < *end)
    }

    pub fn has_backlog(&self) -> bool {
        self.backlog_bytes > 0
    }

    /// Finds out how much has left since the last look, and credits the client for it.
    #[cold]
    fn take_stock(&mut self, now: Tick, budget: &mut Budget, wires: &impl Wires) {
        let pending = wires.unsent(self.stream) + self.backlog_bytes;
        let taken = self.pending.saturating_sub(pending);
        let earned = Duration::from_secs_f64(taken as f64 / budget.stall_rate);
        self.credit_until = self.credit_until.max(now) + earned;
        budget.total = budget.total - self.pending + pending;
        self.pending = pending;
    }

    /// Tops up the host's queue, and says until when publishers should wait for this client.
    pub fn feed(&mut self, now: Tick, budget: &mut Budget, wires: &mut impl Wires) -> Option<Tick> {
        self.take_stock(now, budget, wires);
        while wires.unsent(self.stream) < budget.direct && self.pass_chunk(budget, wires) {}
        let holds_until = self.holds_until(now, budget);
        if holds_until.is_some() || self.backlog_bytes > 0 {
            wires.notify_drained(self.stream);
        }
        if self.backlog_bytes == 0 && self.pending <= NEGLIGIBLE {
            budget.total -= std::mem::take(&mut self.pending);
            self.is_watched = false;
        } else {
            budget.watched.push(self.stream);
        }
        holds_until
    }

    /// Moves the oldest chunk, if there is one, to the host's queue.
    fn pass_chunk(&mut self, budget: &mut Budget, wires: &mut impl Wires) -> bool {
        let Some(Chunk { mut bytes, .. }) = self.backlog.pop_front() else { return false };
        self.backlog_bytes -= bytes.len();
        self.send_now(wires, &bytes);
        if bytes.capacity() <= 2 * CHUNK && budget.spare.len() < SPARE_CHUNKS {
            bytes.clear();
            budget.spare.push(bytes);
        }
        true
    }

    /// Puts `bytes` into the host's queue ahead of the backlog, after whatever TLS owes.
    pub fn send_now(&mut self, wires: &mut impl Wires, bytes: &[u8]) {
        match (wires.output(self.stream), &mut self.tls) {
            (Some(queue), Some(tls)) => tls.seal(bytes, queue),
            (Some(queue), None) => queue.extend_from_slice(bytes),
            (None, _) => {}
        }
    }

    /// Throws the backlog away, and says how many messages and lines it held.
    pub fn discard(&mut self) -> u64 {
        self.backlog_bytes = 0;
        self.backlog.drain(..).map(|chunk| chunk.writes).sum()
    }

    /// Sends the backlog and then `last_words`, and closes the connection.
    pub fn close(mut self, budget: &mut Budget, wires: &mut impl Wires, last_words: &[u8]) {
        while self.pass_chunk(budget, wires) {}
        self.send_now(wires, last_words);
        if let (Some(tls), Some(queue)) = (&mut self.tls, wires.output(self.stream)) {
            tls.close(queue);
        }
        budget.total -= self.pending;
        wires.close(self.stream);
    }
}
