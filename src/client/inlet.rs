//! What each client has sent that cannot be acted on yet, and the accounts that bound it.
//!
//! A long message is read only once memory for all of it has been granted. Until then its sender is
//! not read. While any sender waits, one that sits on its grant is cut off.

use std::collections::VecDeque;
use std::time::Duration;

use crate::io::StreamId;
use crate::time::Tick;

/// A command up to this long needs no grant.
const SHORT: usize = 8 << 10;
/// What an idle connection may keep of its buffer.
const IDLE_CAPACITY: usize = 1024;
/// What the kernel and a read under way hold for a sender that is not being read.
const UNREAD_BYTES: usize = 128 << 10;
/// A transport adds a whole read to the buffer, which may reach past the message.
const READ_BYTES: usize = 80 << 10;
const MAX_GRANTED: usize = 256 << 20;
/// While others wait, an upload may be silent for this long, and take this long in all.
const MAX_SILENCE: Duration = Duration::from_secs(1);
const MAX_UPLOAD_TIME: Duration = Duration::from_secs(20);

/// The limits and accounts that all inlets of a shard share.
#[derive(Default)]
pub(super) struct Inflow {
    pub limit: usize,
    /// The sum of the inlets' memory.
    pub total: usize,
    granted: usize,
    /// Those that wait for a grant, with the length that each needs.
    pub waiting: VecDeque<(StreamId, usize)>,
    is_newest_next: bool,
}

impl Inflow {
    fn has_room(&self, len: usize) -> bool {
        self.granted == 0 || self.granted + len <= MAX_GRANTED.min(self.limit / 2)
    }

    /// Whom there is room for now. The oldest and the newest take turns, so that nobody starves,
    /// and a newcomer need not wait until a crowd that has stalled is cut off.
    pub fn next_in_line(&mut self) -> Option<(StreamId, usize)> {
        let place = if self.is_newest_next { self.waiting.len().checked_sub(1)? } else { 0 };
        self.waiting.get(place).filter(|(_, len)| self.has_room(*len))?;
        self.is_newest_next ^= true;
        self.waiting.remove(place)
    }
}

/// The way in from one client.
#[derive(Default)]
pub(super) struct Inlet {
    pub bytes: Vec<u8>,
    /// Whether a command has been taken off since the accounts were last settled.
    pub has_advanced: bool,
    /// The length of the message that is being read, and since when.
    grant: Option<(usize, Tick)>,
    charged: usize,
}

impl Inlet {
    /// Settles the accounts after a spell of input, which ended within a command of `wanted` bytes
    /// if that is known. False means that `stream` is in line, and must wait for [`Inlet::grant`].
    #[inline]
    pub fn settle(
        &mut self,
        now: Tick,
        flow: &mut Inflow,
        stream: StreamId,
        wanted: Option<usize>,
    ) -> bool {
        if std::mem::take(&mut self.has_advanced) {
            flow.granted -= self.grant.take().map_or(0, |(len, _)| len);
        }
        let wanted = wanted.filter(|len| *len > SHORT && self.grant.is_none());
        let wanted = wanted.map(|len| len + READ_BYTES.min(len));
        let must_wait = wanted.is_some_and(|len| !flow.waiting.is_empty() || !flow.has_room(len));
        if self.grant.is_none() && (must_wait || flow.total > flow.limit / 2) {
            self.bytes.shrink_to_fit();
        }
        match wanted {
            Some(len) if !must_wait => self.grant(now, flow, len),
            Some(len) => {
                flow.waiting.push_back((stream, len));
                self.charge(flow, UNREAD_BYTES);
            }
            None => self.charge(flow, 0),
        }
        !must_wait
    }

    pub fn grant(&mut self, now: Tick, flow: &mut Inflow, len: usize) {
        (self.grant, flow.granted) = (Some((len, now)), flow.granted + len);
        self.bytes.reserve_exact(len.saturating_sub(self.bytes.len()));
        self.charge(flow, 0);
    }

    #[inline]
    fn charge(&mut self, flow: &mut Inflow, extra: usize) {
        let charged = self.bytes.capacity() + extra;
        flow.total = flow.total + charged - std::mem::replace(&mut self.charged, charged);
    }

    /// Whether it holds more than short commands need, and has not been granted that.
    pub fn is_large(&self) -> bool {
        self.charged > SHORT && self.grant.is_none()
    }

    /// Whether it sits on memory that others wait for.
    pub fn is_in_the_way(&self, now: Tick, flow: &Inflow, quiet_since: Tick) -> bool {
        let is_late = |since| now - quiet_since >= MAX_SILENCE || now - since >= MAX_UPLOAD_TIME;
        !flow.waiting.is_empty() && self.grant.is_some_and(|(_, since)| is_late(since))
    }

    /// Gives back what a burst has left behind.
    pub fn trim(&mut self, flow: &mut Inflow) {
        if self.grant.is_none() && self.bytes.capacity() > IDLE_CAPACITY.max(2 * self.bytes.len()) {
            self.bytes.shrink_to(IDLE_CAPACITY);
            self.charge(flow, 0);
        }
    }

    pub fn release(self, flow: &mut Inflow) {
        flow.granted -= self.grant.map_or(0, |(len, _)| len);
        flow.total -= self.charged;
    }
}
