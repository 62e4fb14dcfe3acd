//! All that is written to a peer. Blocks and status are made only once the connection has room, so
//! a stalled peer costs little memory and gets nothing stale.

use std::time::Duration;

use super::peer::{Phase, Request};
use super::{Now, PeerId, Relay};
use crate::dlt::wire::{self, MAX_PAYLOAD, Message, RangeRequest, Tail, kind, write_frame};

pub(super) const MAX_RANGE: u32 = 200;
pub(super) const MAX_GAP: u32 = 100;
pub(super) const MAX_REPLY_BYTES: usize = MAX_PAYLOAD - (64 << 10);
const MAX_REQUESTS: usize = 150;
const MAX_CONTROL_BYTES: usize = 64 << 10;
/// One call makes no more block frames once it has this much.
const BURST_BYTES: usize = 256 << 10;
/// How long after a range a peer is taken to be still fetching.
const PULL_PAUSE: Duration = Duration::from_secs(30);
/// A request that comes this soon after blocks were sent has probably crossed them.
const CROSSING: Duration = Duration::from_secs(1);

impl Relay {
    /// Whether [`Relay::poll_transmit`] has something for the connection.
    pub fn has_output(&self, peer: PeerId) -> bool {
        self.find(peer).map(|at| &self.peers[at].backlog).is_some_and(|backlog| {
            let has_blocks = backlog.push_from.is_some() || !backlog.requests.is_empty();
            has_blocks && !self.is_paused
                || backlog.needs_status
                || !backlog.control.is_empty()
                || !backlog.transactions.is_empty()
        })
    }

    /// Appends whole frames for a connection. Call it only when what came before has been written.
    pub fn poll_transmit(&mut self, now: Now, peer: PeerId, out: &mut Vec<u8>) {
        self.now = now;
        let Some(at) = self.find(peer) else { return };
        let enough = out.len() + BURST_BYTES;
        self.peers[at].written_at = now.tick;
        out.append(&mut self.peers[at].backlog.control);
        while !self.is_paused && out.len() < enough {
            if let Some(number) = self.peers[at].backlog.push_from.take() {
                self.write_push(at, number, out);
                continue;
            }
            match self.peers[at].backlog.requests.pop_front() {
                Some(Request::Range(request)) => self.write_range(at, request, out),
                Some(Request::Block(number)) => self.write_block(at, number, out),
                Some(Request::Gap(numbers)) => self.write_gap(at, &numbers, out),
                None => break,
            }
        }
        // A head that runs ahead of the pushes would make the peer ask for what is on its way.
        if (self.is_paused || self.peers[at].backlog.push_from.is_none())
            && std::mem::take(&mut self.peers[at].backlog.needs_status)
        {
            Message::Status(self.own_status()).write(out);
        }
        self.write_transactions(at, out);
    }

    pub(super) fn send(&mut self, at: usize, message: &Message<'_>) {
        let control = &mut self.peers[at].backlog.control;
        if control.len() < MAX_CONTROL_BYTES {
            message.write(control);
        } else {
            self.totals.drops.request_queue_full += 1;
        }
    }

    pub(super) fn queue_request(&mut self, at: usize, request: Request) {
        let peer = &mut self.peers[at];
        if peer.backlog.requests.len() < MAX_REQUESTS && peer.phase != Phase::Closed {
            peer.backlog.requests.push_back(request);
        } else {
            self.totals.drops.request_queue_full += 1;
        }
    }

    pub(super) fn on_span_request(&mut self, at: usize, number: u32) {
        let span = self.chain.id(number).map(|_| self.own_status().position.span);
        self.send(at, &Message::SpanReply(span.unwrap_or_default(), span.is_some()));
    }

    pub(super) fn on_gap_request(&mut self, at: usize, numbers: &[[u8; 4]]) {
        if numbers.is_empty() || numbers.len() > MAX_GAP as usize {
            return self.strike(at, "a gap fill must ask for 1 to 100 blocks");
        }
        self.queue_request(
            at,
            Request::Gap(numbers.iter().copied().map(u32::from_le_bytes).collect()),
        );
    }

    fn write_push(&mut self, at: usize, number: u32, out: &mut Vec<u8>) {
        let number = number.max(self.peers[at].view.shared + 1);
        if self.write_block_frame(at, number, Tail { next_available: 0, is_last: true }, out) {
            self.totals.work.blocks_pushed += 1;
            let peer = &mut self.peers[at];
            peer.pushed_at = Some(self.now.tick);
            peer.backlog.push_from = (number < self.head.number()).then_some(number + 1);
        }
    }

    fn write_block(&mut self, at: usize, number: u32, out: &mut Vec<u8>) {
        let can_link = !self.peers[at].view.cannot_link(number);
        if can_link && self.write_block_frame(at, number, self.tail_after(number), out) {
            self.totals.work.blocks_served += 1;
        } else {
            Message::NotAvailable(number).write(out);
        }
    }

    fn write_block_frame(&mut self, at: usize, number: u32, tail: Tail, out: &mut Vec<u8>) -> bool {
        let start = out.len();
        let count = write_frame(kind::BLOCK, out, |out| {
            let count = self.read_blocks(number..=number, 0, out);
            tail.append_to(out);
            count
        });
        if count == 0 || is_oversized(out, start) {
            out.truncate(start);
            return false;
        }
        let view = &mut self.peers[at].view;
        if view.shared + 1 == number {
            view.shared = number;
        }
        true
    }

    fn write_range(&mut self, at: usize, request: RangeRequest, out: &mut Vec<u8>) {
        let (now, view, frame_start) = (self.now.tick, &self.peers[at].view, out.len());
        // A peer on another branch bans us for a block that it cannot link, so go back to the fork.
        let start = if view.cannot_link(request.start) { view.shared + 1 } else { request.start };
        let mut start = start.max(self.earliest());
        let mut served = None;
        if !view.cannot_link(start) {
            served =
                write_frame(kind::RANGE, out, |out| self.write_blocks(start, request.end, out));
        }
        // Nodes ask from their head or before it, and large blocks can fill a frame with old news.
        let held = request.anchor.number();
        if served.is_some_and(|last| last <= held && held < request.end.min(self.head.number()))
            && self.is_on_chain(request.anchor)
        {
            out.truncate(frame_start);
            start = held + 1;
            served =
                write_frame(kind::RANGE, out, |out| self.write_blocks(start, request.end, out));
        }
        let served = served
            .filter(|last| !is_oversized(out, frame_start) && !self.is_stale(at, request, *last));
        let peer = &mut self.peers[at];
        peer.last_range = Some((request, now));
        match served {
            Some(last) => {
                self.totals.work.blocks_served += u64::from(last - start + 1);
                let is_last = last == self.head.number();
                peer.view.shared = peer.view.shared.max(last);
                peer.exchange |= is_last;
                peer.pulling_until = if is_last { now } else { now + PULL_PAUSE };
                // Should the peer have had them all after all, this takes back the strike.
                Message::Status(self.own_status()).write(out);
            }
            None => {
                out.truncate(frame_start);
                Message::Range(Default::default(), Tail::default()).write(out);
            }
        }
    }

    /// Writes the payload of a range, and returns the number of its last block.
    pub(super) fn write_blocks(&mut self, start: u32, end: u32, out: &mut Vec<u8>) -> Option<u32> {
        let end = end.min(self.head.number()).min(start.saturating_add(MAX_RANGE - 1));
        let count_at = out.len();
        wire::write_varint(end.checked_sub(start)? as usize + 1, out);
        let (count_end, count) = (out.len(), self.read_blocks(start..=end, MAX_REPLY_BYTES, out));
        let last = start + count.checked_sub(1)?;
        if last < end {
            let mut varint = Vec::new();
            wire::write_varint(count as usize, &mut varint);
            out.splice(count_at..count_end, varint);
        }
        self.tail_after(last).append_to(out);
        Some(last)
    }

    /// Whether a node will have all the blocks up to `last` by the time they reach it, in which
    /// case it would give us a strike for them. Nodes name a block of theirs in each request.
    fn is_stale(&self, at: usize, request: RangeRequest, last: u32) -> bool {
        let peer = &self.peers[at];
        let is_recent = |time| self.now.tick - time < CROSSING;
        let is_repeat =
            peer.last_range.is_some_and(|(asked, time)| asked == request && is_recent(time));
        let is_catching_up = request.start <= request.anchor.number() && self.knows(request.anchor);
        let crossed_a_push = is_catching_up && peer.pushed_at.is_some_and(is_recent);
        request.anchor == self.head && request.start == self.head.number()
            || last <= peer.view.shared && (is_repeat || crossed_a_push)
    }

    fn write_gap(&mut self, at: usize, numbers: &[u32], out: &mut Vec<u8>) {
        // In a gap fill, a node overlooks blocks that it cannot link if their sender is ahead of it.
        let is_safe = self.peers[at].view.astray < self.head.number();
        let count = write_frame(kind::GAP_REPLY, out, |out| {
            // At most 100, so the count is one byte.
            let count_at = out.len();
            out.push(0);
            for &number in numbers.iter().filter(|_| is_safe) {
                let before = out.len();
                let count = self.read_blocks(number..=number, 0, out);
                if out.len() - count_at > MAX_PAYLOAD {
                    out.truncate(before);
                    break;
                }
                out[count_at] += count as u8;
            }
            out[count_at]
        });
        self.totals.work.blocks_served += u64::from(count);
    }

    fn tail_after(&self, number: u32) -> Tail {
        let is_last = number >= self.head.number();
        Tail { next_available: if is_last { 0 } else { number + 1 }, is_last }
    }
}

fn is_oversized(out: &[u8], frame_start: usize) -> bool {
    out.len() - frame_start > wire::HEADER_LEN + MAX_PAYLOAD
}
