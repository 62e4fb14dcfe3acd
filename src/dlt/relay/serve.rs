//! All that is written to a peer. Blocks and status are made only once the connection has room, so
//! a stalled peer costs little memory and gets nothing stale.

use std::collections::VecDeque;
use std::time::Duration;

use super::Context;
use super::offers::Offer;
use super::peer::Peer;
use super::store::Store;
use super::transactions::TransactionQueue;
use super::tree::BlockTree;
use crate::dlt::wire::{self, MAX_PAYLOAD, Message, RangeRequest, Tail, kind, write_frame};
use crate::dlt::{Mode, Origin};
use crate::time::Tick;

pub(super) const MAX_RANGE: u32 = 200;
pub(super) const MAX_GAP: u32 = 100;
pub(super) const MAX_REPLY_BYTES: usize = MAX_PAYLOAD - (64 << 10);
const MAX_REQUESTS: usize = 150;
const MAX_OFFERS: usize = 32;
const MAX_CONTROL_BYTES: usize = 64 << 10;
/// One call makes no more block frames once it has this much.
const BURST_BYTES: usize = 256 << 10;
/// How long a peer may leave what we wrote unread.
const WRITE_TIMEOUT: Duration = Duration::from_secs(120);
/// How long after a range a peer is taken to be still fetching.
const PULL_PAUSE: Duration = Duration::from_secs(30);
/// A request that comes this soon after blocks were sent has probably crossed them.
const CROSSING: Duration = Duration::from_secs(1);
/// A peer this few blocks behind is brought up to date with pushes; nodes do not sync for so few.
const IN_STEP: u32 = 2;
const PUSH_TAIL: Tail = Tail { next_available: 0, is_last: true };

/// A request for blocks. They are read only when the connection can take them.
pub(super) enum Request {
    Range(RangeRequest),
    Block(u32),
    Gap(Vec<u32>),
}

/// What is waiting to be written to one peer, and what was lately.
#[derive(Default)]
pub(super) struct Backlog {
    /// Small frames.
    control: Vec<u8>,
    /// The next block to push, and those after it.
    push_from: Option<u32>,
    offers: VecDeque<Offer>,
    requests: VecDeque<Request>,
    pub needs_status: bool,
    pub transactions: TransactionQueue,
    /// When the connection last had room.
    written_at: Tick,
    /// The peer is fetching ranges from us, so pushes would only get in the way.
    pulling_until: Tick,
    last_range: Option<(RangeRequest, Tick)>,
    pushed_at: Option<Tick>,
}

impl Backlog {
    pub fn new(now: Tick) -> Self {
        Self { written_at: now, ..Self::default() }
    }

    pub fn has_output(&self, is_paused: bool) -> bool {
        let has_blocks =
            self.push_from.is_some() || !self.offers.is_empty() || !self.requests.is_empty();
        has_blocks && !is_paused
            || self.needs_status
            || !self.control.is_empty()
            || !self.transactions.is_empty()
    }

    /// Whether the peer has stopped reading.
    pub fn is_stuck(&self, now: Tick) -> bool {
        self.needs_status && now - self.written_at >= WRITE_TIMEOUT
    }

    pub fn send(&mut self, cx: &mut Context, message: &Message<'_>) {
        if self.control.len() < MAX_CONTROL_BYTES {
            message.write(&mut self.control);
        } else {
            cx.totals.drops.request_queue_full += 1;
        }
    }

    pub fn queue_request(&mut self, cx: &mut Context, request: Request) {
        if self.requests.len() < MAX_REQUESTS {
            self.requests.push_back(request);
        } else {
            cx.totals.drops.request_queue_full += 1;
        }
    }

    pub fn queue_offer(&mut self, cx: &mut Context, offer: Offer) {
        self.offers.retain(|queued| queued.previous == offer.previous);
        self.offers.insert(if offer.is_signer_known { 0 } else { self.offers.len() }, offer);
        cx.totals.drops.offer_limit += u64::from(self.offers.len() > MAX_OFFERS);
        self.offers.truncate(MAX_OFFERS);
    }

    pub fn cancel_pushes(&mut self) {
        self.push_from = None;
    }

    /// Notes that the peer has finished fetching.
    pub fn resume_pushes(&mut self, now: Tick) {
        self.pulling_until = now;
    }
}

/// Schedules pushes of the blocks from `first_new` on, parent first, or else a status.
pub(super) fn announce(now: Tick, peer: &mut Peer, first_new: u32, height: u32) {
    let view = &peer.view;
    let is_astray = view.astray > view.shared;
    // A node bans whoever asks it to undo its irreversible block, and it is not for us to tell
    // an upstream which branch to take.
    let is_set_on_its_branch =
        is_astray && (view.lib.number() > view.shared || peer.origin == Origin::Upstream);
    let start = match view.shared {
        shared @ 1.. if is_astray || shared.saturating_add(IN_STEP + 1) >= first_new => shared + 1,
        _ => first_new,
    };
    let is_welcome = peer.takes_pushes() && peer.backlog.pulling_until <= now;
    if is_welcome && view.claim <= height && !is_set_on_its_branch && !view.cannot_link(start) {
        peer.backlog.push_from.get_or_insert(start);
    } else {
        peer.backlog.needs_status |= peer.is_active() && view.claim < height;
    }
}

/// Turns one peer's backlog into frames.
pub(super) struct Writer<'a> {
    pub cx: &'a mut Context,
    pub tree: &'a mut BlockTree,
    pub mode: Mode,
    pub peer: &'a mut Peer,
    pub out: &'a mut Vec<u8>,
}

impl Writer<'_> {
    pub fn write(mut self) {
        let (enough, is_paused) = (self.out.len() + BURST_BYTES, self.tree.store.is_paused);
        self.peer.backlog.written_at = self.cx.now.tick;
        self.out.append(&mut self.peer.backlog.control);
        while !is_paused && self.out.len() < enough {
            let backlog = &mut self.peer.backlog;
            if let Some(number) = backlog.push_from.take() {
                self.write_push(number);
            } else if let Some(offer) = backlog.offers.pop_front() {
                self.write_offer(&offer);
            } else {
                match backlog.requests.pop_front() {
                    Some(Request::Range(request)) => self.write_range(request),
                    Some(Request::Block(number)) => self.write_block(number),
                    Some(Request::Gap(numbers)) => self.write_gap(&numbers),
                    None => break,
                }
            }
        }
        // A head that runs ahead of the pushes would make the peer ask for what is on its way.
        if (is_paused || self.peer.backlog.push_from.is_none())
            && std::mem::take(&mut self.peer.backlog.needs_status)
        {
            self.write_status();
        }
        self.peer.backlog.transactions.write(self.cx, self.out);
    }

    fn write_status(&mut self) {
        Message::Status(self.tree.status(self.mode)).write(self.out);
    }

    fn write_push(&mut self, number: u32) {
        let number = number.max(self.peer.view.shared + 1);
        if self.write_block_frame(number, PUSH_TAIL) {
            self.cx.totals.work.blocks_pushed += 1;
            self.peer.backlog.pushed_at = Some(self.cx.now.tick);
            self.peer.backlog.push_from = (number < self.tree.store.height()).then_some(number + 1);
        }
    }

    fn write_offer(&mut self, offer: &Offer) {
        let (view, height) = (&self.peer.view, self.tree.store.height());
        let has_parent = view.shared >= height && view.claim <= height.saturating_add(IN_STEP);
        if offer.previous == self.tree.store.head() && has_parent {
            write_frame(kind::BLOCK, self.out, |out| {
                out.extend_from_slice(&offer.bytes);
                PUSH_TAIL.append_to(out);
            });
            self.peer.polls.request(height + 1).write(self.out);
        }
    }

    fn write_block(&mut self, number: u32) {
        let tail = tail_after(&self.tree.store, number);
        if !self.peer.view.cannot_link(number) && self.write_block_frame(number, tail) {
            self.cx.totals.work.blocks_served += 1;
        } else {
            Message::NotAvailable(number).write(self.out);
        }
    }

    fn write_block_frame(&mut self, number: u32, tail: Tail) -> bool {
        let start = self.out.len();
        let count = write_frame(kind::BLOCK, self.out, |out| {
            let count = self.tree.store.read(number..=number, 0, out);
            tail.append_to(out);
            count
        });
        if count == 0 || is_oversized(self.out, start) {
            self.out.truncate(start);
            return false;
        }
        let view = &mut self.peer.view;
        if view.shared + 1 == number {
            view.shared = number;
        }
        true
    }

    fn write_range(&mut self, request: RangeRequest) {
        let (now, frame_start, held) = (self.cx.now.tick, self.out.len(), request.anchor.number());
        let (store, view) = (&mut self.tree.store, &self.peer.view);
        // A peer on another branch bans us for a block that it cannot link, so go back to the fork.
        let start = if view.cannot_link(request.start) { view.shared + 1 } else { request.start };
        let mut start = start.max(store.earliest());
        // So does one whose head is below our log, once it has had five ranges.
        let is_out_of_reach = request.anchor == view.tip
            && (1..start.saturating_sub(1)).contains(&held)
            && start == store.earliest();
        let mut served = None;
        if !view.cannot_link(start) && !is_out_of_reach {
            served = write_frame(kind::RANGE, self.out, |out| {
                write_blocks(store, start, request.end, out)
            });
        }
        // Nodes ask from their head or before it, and large blocks can fill a frame with old news.
        let shared = match store.contains(request.anchor) {
            true => held,
            false if held <= view.astray => view.shared,
            false => 0,
        };
        if served.is_some_and(|last| last <= shared && shared < request.end.min(store.height())) {
            self.out.truncate(frame_start);
            start = shared + 1;
            served = write_frame(kind::RANGE, self.out, |out| {
                write_blocks(store, start, request.end, out)
            });
        }
        let served = served
            .filter(|last| !is_oversized(self.out, frame_start) && !self.is_stale(request, *last));
        self.peer.backlog.last_range = Some((request, now));
        let Some(last) = served else {
            self.out.truncate(frame_start);
            return Message::Range(Default::default(), Tail::default()).write(self.out);
        };
        self.cx.totals.work.blocks_served += u64::from(last - start + 1);
        let is_last = last == self.tree.store.height();
        self.peer.view.shared = self.peer.view.shared.max(last);
        self.peer.view.exchange |= is_last;
        self.peer.backlog.pulling_until = if is_last { now } else { now + PULL_PAUSE };
        // Should the peer have had them all after all, this takes back the strike.
        self.write_status();
    }

    /// Whether a node will have all the blocks up to `last` by the time they reach it, in which
    /// case it would give us a strike for them. Nodes name a block of theirs in each request.
    fn is_stale(&self, request: RangeRequest, last: u32) -> bool {
        let (backlog, head) = (&self.peer.backlog, self.tree.store.head());
        let is_recent = |time| self.cx.now.tick - time < CROSSING;
        let is_repeat =
            backlog.last_range.is_some_and(|(asked, time)| asked == request && is_recent(time));
        let is_catching_up =
            request.start <= request.anchor.number() && self.tree.knows(request.anchor);
        let crossed_a_push = is_catching_up && backlog.pushed_at.is_some_and(is_recent);
        request.anchor == head && request.start == head.number()
            || last <= self.peer.view.shared && (is_repeat || crossed_a_push)
    }

    fn write_gap(&mut self, numbers: &[u32]) {
        // In a gap fill, a node overlooks blocks that it cannot link if their sender is ahead of it.
        let is_safe = self.peer.view.astray < self.tree.store.height();
        let count = write_frame(kind::GAP_REPLY, self.out, |out| {
            // At most 100, so the count is one byte.
            let count_at = out.len();
            out.push(0);
            for &number in numbers.iter().filter(|_| is_safe) {
                let before = out.len();
                let count = self.tree.store.read(number..=number, 0, out);
                if out.len() - count_at > MAX_PAYLOAD {
                    out.truncate(before);
                    break;
                }
                out[count_at] += count as u8;
            }
            out[count_at]
        });
        self.cx.totals.work.blocks_served += u64::from(count);
    }
}

/// Writes the payload of a range, and returns the number of its last block.
pub(super) fn write_blocks(
    store: &mut Store,
    start: u32,
    end: u32,
    out: &mut Vec<u8>,
) -> Option<u32> {
    let end = end.min(store.height()).min(start.saturating_add(MAX_RANGE - 1));
    let count_at = out.len();
    wire::write_varint(end.checked_sub(start)? as usize + 1, out);
    let (count_end, count) = (out.len(), store.read(start..=end, MAX_REPLY_BYTES, out));
    let last = start + count.checked_sub(1)?;
    if last < end {
        let mut varint = Vec::new();
        wire::write_varint(count as usize, &mut varint);
        out.splice(count_at..count_end, varint);
    }
    tail_after(store, last).append_to(out);
    Some(last)
}

fn tail_after(store: &Store, number: u32) -> Tail {
    let is_last = number >= store.height();
    Tail { next_available: if is_last { 0 } else { number + 1 }, is_last }
}

fn is_oversized(out: &[u8], frame_start: usize) -> bool {
    out.len() - frame_start > wire::HEADER_LEN + MAX_PAYLOAD
}
