//! Messages that follow each other to the same subscribers are written out together.

use super::text::{self, Headers};
use crate::gossip::Message;
use crate::words::is_same;

/// The most messages in a group.
pub(super) const MAX_GROUP: usize = 32;
/// A group takes no more once it is this long, so that it stays in the cache.
const FULL_LEN: usize = 16 << 10;
/// And once its copies for all subscribers are this long, so that the accounts can keep up.
const FULL_COPIES_LEN: usize = 4 << 20;
/// For longer messages, one more copy costs more than writing each line again.
const MAX_STENCILLED_LEN: usize = 512;

/// How much a group holds.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    pub count: usize,
    /// Payloads and headers.
    pub size: usize,
    /// More than its deliveries take, apart from their sids.
    len: usize,
}

impl Extent {
    pub fn of(messages: &[Message<'_>]) -> Self {
        let mut extent = Self::default();
        messages.iter().for_each(|message| extent.add(message));
        extent
    }

    #[inline]
    pub fn is_full(&self, subscribers: usize) -> bool {
        self.count == MAX_GROUP || self.len >= FULL_LEN || self.len * subscribers >= FULL_COPIES_LEN
    }

    /// What fanning out adds. The first copy is no more than the input, which a turn bounds already.
    #[inline]
    pub fn copies_len(&self, subscribers: usize) -> usize {
        self.len * subscribers.saturating_sub(1)
    }

    #[inline]
    pub fn add(&mut self, message: &Message<'_>) {
        self.count += 1;
        self.size += message.size();
        self.len += text::FRAMING + message.subject.len() + message.reply.len() + message.size();
    }

    /// More than the deliveries to `sid` take.
    #[inline]
    pub fn len_for(&self, sid: &[u8]) -> usize {
        self.len + self.count * sid.len()
    }

    #[inline]
    pub fn suits_stencil(&self) -> bool {
        self.count > 1 && self.len <= self.count * MAX_STENCILLED_LEN
    }
}

/// A group's deliveries, written out once and copied to each subscriber with its own sid put in.
#[derive(Default)]
pub(super) struct Stencil {
    bytes: Vec<u8>,
    sid_starts: Vec<usize>,
    /// The number of messages, the length of the sid, and how headers were wanted.
    form: Option<(usize, usize, Headers)>,
}

impl Stencil {
    /// Makes way for another group.
    #[inline]
    pub fn clear(&mut self) {
        self.form = None;
    }

    /// Appends the deliveries of `messages`, which are the group or its start.
    pub fn write(
        &mut self,
        messages: &[Message<'_>],
        sid: &[u8],
        style: Headers,
        out: &mut Vec<u8>,
    ) {
        let form = Some((messages.len(), sid.len(), style));
        if std::mem::replace(&mut self.form, form) != form {
            self.bytes.clear();
            self.sid_starts.clear();
            let write = |message| text::write_delivery(message, sid, style, &mut self.bytes);
            self.sid_starts.extend(messages.iter().map(write));
        }
        let start = out.len();
        out.extend_from_slice(&self.bytes);
        // Client libraries count from the same number, so subscribers often share a sid.
        if self.sid_starts.first().is_some_and(|at| is_same(&self.bytes[*at..][..sid.len()], sid)) {
            return;
        }
        let copy = &mut out[start..];
        for (offset, byte) in sid.iter().enumerate() {
            self.sid_starts.iter().for_each(|sid_start| copy[sid_start + offset] = *byte);
        }
    }
}
