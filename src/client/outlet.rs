//! The way out to each client, and the accounts that bound what waits there.
//!
//! Output is written straight into the host's queue while that is short. Beyond that, and for TLS
//! and WebSocket, it waits in a [`Backlog`] and is fed on as the client takes it.
//!
//! A client that is sent much in each turn gets several turns' output in one write. Each write ends in
//! a short segment and wakes the reader, which costs about as much as 20 KiB more would.

use std::io::IoSlice;

use super::backlog::{Backlog, Bodies, SpareChunks, Tail};
use super::pacing::{Credit, Pacer};
use super::transport::Transport;
use super::{Config, Wires};
use crate::io::StreamId;
use crate::time::Tick;

/// A queue up to this long is not worth keeping accounts for, unless there are very many.
const NEGLIGIBLE: usize = 16 << 10;
/// The most that is put into the host's queue at once.
const MAX_DIRECT: usize = 1 << 20;
/// The most that the host's queues of all clients that are behind should hold together.
const MAX_STAGED: usize = 32 << 20;
/// Sealed at once, so that the copies stay in the cache. It is also the longest WebSocket frame.
const SEALED_AT_ONCE: usize = 64 << 10;
/// The backlog that one turn sends, over all clients, and what it copies for them.
const TURN_BYTES: usize = 4 << 20;
/// A backlog this short is sent even when the turn has had its fill, so that no `PONG` waits.
const URGENT: usize = 512;
/// An outlet that is given this much in a turn is streaming: more will probably come in the next.
const STREAMING: usize = 32 << 10;
/// What a streaming outlet gathers for one write, and what all may, so that it stays in the cache.
const GATHERED: usize = 256 << 10;
const GATHERED_IN_ALL: usize = 2 << 20;

/// How a client is coping with what it is sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pressure {
    Fine,
    /// Publishers should wait for it.
    Holding,
    /// It is too far behind, and nothing was written.
    Overflow,
}

/// The bytes that a turn has copied for subscribers. Once a count is high, its source waits for the next
/// turn, so that other clients are served in between.
#[derive(Default)]
pub(super) struct Copied {
    pub for_publishers: usize,
    pub for_cluster: usize,
}

impl Copied {
    #[inline]
    pub fn holds_publishers(&self) -> bool {
        self.for_publishers > TURN_BYTES
    }

    #[inline]
    pub fn holds_cluster(&self) -> bool {
        self.for_cluster > TURN_BYTES
    }

    pub fn is_spent(&self) -> bool {
        self.holds_publishers() || self.holds_cluster()
    }
}

/// The limits and accounts that all outlets of a shard share.
pub(super) struct Outflow {
    max_pending: usize,
    max_total: usize,
    /// The lesser of that and what the node's budget leaves.
    pub limit: usize,
    negligible: usize,
    direct: usize,
    gathered: usize,
    /// Whether an outlet is streaming, and so needs another turn.
    pub has_streaming: bool,
    /// The sum of the watched outlets' own memory.
    own: usize,
    pub bodies: Bodies,
    /// What this turn may still send of backlogs.
    pub allowance: usize,
    pub copied: Copied,
    /// The outlets that need [`Outlet::feed`] in each turn.
    pub watched: Vec<StreamId>,
    /// Whether any outlet is holding publishers back.
    pub is_held: bool,
    pub pacer: Pacer,
    spares: SpareChunks,
}

impl Outflow {
    pub fn new(config: &Config, pacer: Pacer) -> Self {
        let mut outflow = Self {
            max_pending: config.client_max_pending.0,
            max_total: config.client_total_pending.0,
            limit: 0,
            negligible: 0,
            direct: 0,
            gathered: 0,
            has_streaming: false,
            own: 0,
            bodies: Bodies::default(),
            allowance: 0,
            copied: Copied::default(),
            watched: Vec::new(),
            is_held: false,
            pacer,
            spares: SpareChunks::default(),
        };
        outflow.plan(usize::MAX, 0);
        outflow
    }

    /// Sets the limits for a turn in which `connections` may hold `room` bytes.
    pub fn plan(&mut self, room: usize, connections: usize) {
        self.limit = self.max_total.min(room);
        let share = |count: usize| MAX_STAGED.min(self.limit / 4) / count.max(1);
        self.negligible = NEGLIGIBLE.min(share(connections));
        self.direct = share(self.watched.len()).clamp(NEGLIGIBLE, MAX_DIRECT);
        self.direct = self.direct.min(Pacer::slack(self.max_pending));
        self.gathered =
            (GATHERED_IN_ALL / self.watched.len().max(1)).min(GATHERED).min(self.direct / 2);
        (self.allowance, self.has_streaming) = (TURN_BYTES, false);
    }

    /// The memory that waits for clients.
    #[inline]
    pub fn total(&self) -> usize {
        self.own + self.bodies.bytes()
    }

    /// Whether the shard as a whole is far behind.
    #[inline]
    pub fn is_tight(&self) -> bool {
        self.total() > self.limit / 2
    }

    /// Whether an outlet with `pending` bytes may not have `len` more. The end of the turn cuts the
    /// worst readers off when the shard is over its limit, so that is only a backstop here.
    #[inline]
    fn refuses(&self, pending: usize, len: usize) -> bool {
        let is_above_mean = || pending + len >= self.own / self.watched.len().max(1);
        pending > self.max_pending
            || (self.own > self.limit + self.limit / 8 && pending > 0 && is_above_mean())
    }
}

/// What a connection's bytes pass through.
pub(super) enum Wrapping {
    Plain,
    Layered(Box<Transport>),
    /// A worker has the transport, and nothing can be sent.
    Away,
}

/// The way out to one client.
pub(super) struct Outlet {
    pub stream: StreamId,
    pub wrapping: Wrapping,
    is_watched: bool,
    /// While watched: the backlog and the host's queue together. It is never too low.
    pending: usize,
    /// While watched: the memory that those take, without shared bodies.
    own: usize,
    /// While watched: what it has been given in this turn, and whether it was streaming in the last.
    added: usize,
    is_streaming: bool,
    backlog: Backlog,
    credit: Credit,
}

impl Outlet {
    pub fn new(stream: StreamId) -> Self {
        let (wrapping, backlog, credit) = (Wrapping::Plain, Backlog::default(), Credit::FULL);
        Self {
            stream,
            wrapping,
            is_watched: false,
            pending: 0,
            own: 0,
            added: 0,
            is_streaming: false,
            backlog,
            credit,
        }
    }

    /// Queues `size.0` whole messages or lines: what `append` writes in at most `size.1` bytes,
    /// and then `tail`.
    #[inline(always)]
    pub fn write(
        &mut self,
        now: Tick,
        flow: &mut Outflow,
        wires: &mut impl Wires,
        size: (usize, usize),
        append: impl FnOnce(&mut Vec<u8>),
        tail: Option<Tail>,
    ) -> Pressure {
        let len = size.1;
        let is_plain = matches!(self.wrapping, Wrapping::Plain) && tail.is_none();
        if !self.is_watched {
            let queued = wires.unsent(self.stream);
            if is_plain && queued + len <= flow.negligible {
                wires.output(self.stream).map(append);
                return Pressure::Fine;
            }
            (self.is_watched, self.pending, self.credit) = (true, queued, Credit::FULL);
            self.set_own(flow, queued);
            flow.watched.push(self.stream);
        } else if flow.refuses(self.pending, len) {
            self.take_stock(now, flow, wires);
        }
        if flow.refuses(self.pending, len) {
            return Pressure::Overflow;
        }
        let is_keeping_up = self.pending < flow.direct && !flow.is_tight();
        if is_keeping_up {
            self.credit = Credit::FULL;
        }
        self.added += len;
        if is_plain && is_keeping_up && !self.is_streaming && self.backlog.is_empty() {
            let Some(queue) = wires.output(self.stream) else { return Pressure::Fine };
            let before = queue.len();
            append(queue);
            self.pending += queue.len() - before;
            self.set_own(flow, self.own + queue.len() - before);
        } else {
            let before = (self.backlog.len(), self.backlog.own_bytes());
            self.backlog.push(&mut flow.spares, size, append, tail);
            self.pending += self.backlog.len() - before.0;
            self.set_own(flow, self.own + self.backlog.own_bytes() - before.1);
        }
        if !self.is_far_behind(flow) || self.holds_until(now, flow).is_none() {
            return Pressure::Fine;
        }
        flow.is_held = true;
        Pressure::Holding
    }

    #[inline]
    fn set_own(&mut self, flow: &mut Outflow, own: usize) {
        flow.own = flow.own + own - std::mem::replace(&mut self.own, own);
    }

    #[inline]
    fn is_far_behind(&self, flow: &Outflow) -> bool {
        self.pending > flow.max_pending / 2 || (flow.is_tight() && self.pending > URGENT)
    }

    fn holds_until(&mut self, now: Tick, flow: &Outflow) -> Option<Tick> {
        let is_far_behind = self.is_far_behind(flow);
        flow.pacer.holds_until(now, &mut self.credit, is_far_behind)
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The bytes that wait for a client which is behind, when they were last counted.
    pub fn pending(&self) -> usize {
        self.pending
    }

    pub fn transport(&self) -> Option<&Transport> {
        if let Wrapping::Layered(transport) = &self.wrapping { Some(transport) } else { None }
    }

    /// Whether the protocol's bytes can pass.
    pub fn is_ready(&self) -> bool {
        matches!(self.wrapping, Wrapping::Plain) || self.transport().is_some_and(|it| it.is_ready())
    }

    /// Finds out how much has left since the last look, and credits the client for it.
    fn take_stock(&mut self, now: Tick, flow: &mut Outflow, wires: &impl Wires) {
        let unsent = wires.unsent(self.stream);
        let before = std::mem::replace(&mut self.pending, unsent + self.backlog.len());
        let taken = before.saturating_sub(self.pending);
        flow.pacer.reward(now, &mut self.credit, taken, flow.max_pending);
        self.set_own(flow, unsent + self.backlog.own_bytes());
    }

    /// Passes backlog on, and says until when publishers should wait for this client.
    pub fn feed(&mut self, now: Tick, flow: &mut Outflow, wires: &mut impl Wires) -> Option<Tick> {
        let mut most = if self.backlog.len() <= URGENT { URGENT } else { flow.allowance };
        self.is_streaming =
            std::mem::take(&mut self.added) >= STREAMING && flow.gathered > STREAMING;
        if self.is_streaming && (1..flow.gathered).contains(&self.backlog.len()) {
            most = 0;
        }
        flow.has_streaming |= self.is_streaming;
        let has_had_turn = most > 0;
        most = most.min(MAX_DIRECT);
        while most > 0 && self.has_backlog() {
            let len @ 1.. = self.pass_on(flow, wires, most) else { break };
            (most, flow.allowance) = (most - len, flow.allowance.saturating_sub(len));
        }
        self.take_stock(now, flow, wires);
        let holds_until = self.holds_until(now, flow);
        if has_had_turn && (holds_until.is_some() || self.has_backlog()) {
            wires.notify_drained(self.stream);
        }
        if self.backlog.is_empty() && self.pending <= flow.negligible && !self.is_streaming {
            self.set_own(flow, 0);
            (self.is_watched, self.pending) = (false, 0);
        } else {
            flow.watched.push(self.stream);
        }
        holds_until
    }

    /// Moves up to `most` bytes of backlog towards the socket, and says how many.
    fn pass_on(&mut self, flow: &mut Outflow, wires: &mut impl Wires, most: usize) -> usize {
        let len = match &mut self.wrapping {
            Wrapping::Plain if !wires.is_writable(self.stream) => 0,
            Wrapping::Plain => wires.send(self.stream, &self.backlog.front(most).0),
            Wrapping::Layered(transport) if transport.is_ready() => {
                let room = flow.direct.saturating_sub(wires.unsent(self.stream));
                if room < NEGLIGIBLE.min(self.backlog.len()) {
                    return 0;
                }
                let (slices, len) = self.backlog.front(most.min(room).min(SEALED_AT_ONCE));
                wires.output(self.stream).into_iter().for_each(|it| transport.seal(&slices, it));
                len
            }
            Wrapping::Layered(_) | Wrapping::Away => 0,
        };
        self.backlog.advance(&mut flow.spares, len);
        len
    }

    /// Puts `bytes` into the host's queue ahead of the backlog, after whatever the transport owes.
    pub fn send_now(&mut self, wires: &mut impl Wires, bytes: &[u8]) {
        match (wires.output(self.stream), &mut self.wrapping) {
            (Some(queue), Wrapping::Plain) => queue.extend_from_slice(bytes),
            (Some(queue), Wrapping::Layered(it)) => it.seal(&[IoSlice::new(bytes)], queue),
            _ => {}
        }
    }

    /// Sends what the transport owes by itself. False if the client asks for that and never reads.
    pub fn answer(&mut self, flow: &Outflow, wires: &mut impl Wires) -> bool {
        let before = wires.unsent(self.stream);
        self.send_now(wires, &[]);
        before <= if self.is_watched { 2 * MAX_DIRECT } else { NEGLIGIBLE + flow.negligible }
    }

    /// Queues the last line that the client will get, whatever the limits.
    pub fn write_last(&mut self, flow: &mut Outflow, wires: &mut impl Wires, line: &[u8]) {
        if !self.has_backlog() {
            return self.send_now(wires, line);
        }
        let append = |out: &mut Vec<u8>| out.extend_from_slice(line);
        self.backlog.push(&mut flow.spares, (1, line.len()), append, None);
    }

    /// Moves as much of the backlog into the host's queue as `room` allows.
    pub fn spill(&mut self, flow: &mut Outflow, wires: &mut impl Wires, room: &mut usize) {
        let mut backlog = std::mem::take(&mut self.backlog);
        while *room > 0 && !backlog.is_empty() {
            let (slices, len) = backlog.front(SEALED_AT_ONCE.min(*room));
            slices.into_iter().for_each(|slice| self.send_now(wires, &slice));
            backlog.advance(&mut flow.spares, len);
            *room -= len;
        }
    }

    /// Throws the backlog away, apart from the rest of what has begun to leave if that is to be
    /// finished. Says how many messages and lines it held.
    pub fn discard(&mut self, flow: &mut Outflow, finishes_begun: bool) -> u64 {
        let before = self.backlog.own_bytes();
        let writes = self.backlog.discard(finishes_begun);
        self.set_own(flow, (self.own + self.backlog.own_bytes()).saturating_sub(before));
        writes
    }

    /// Closes the connection once the host's queue has left, or at once.
    pub fn close(mut self, flow: &mut Outflow, wires: &mut impl Wires, is_abrupt: bool) {
        self.set_own(flow, 0);
        if is_abrupt {
            return wires.abort(self.stream);
        }
        if let (Wrapping::Layered(it), Some(queue)) =
            (&mut self.wrapping, wires.output(self.stream))
        {
            it.close(queue);
        }
        wires.close(self.stream);
    }
}
