//! The io_uring backend. One call submits a turn's sends and waits for the next turn's input.
//!
//! Every send carries `MSG_DONTWAIT`, so it is over when its submission returns. The outbox and the
//! streams' queues therefore never belong to the kernel between calls.

mod pool;
mod ring;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use io_uring::squeue::Flags;
use io_uring::types::{Fd, RecvMsgOut};
use io_uring::{cqueue, opcode};

use self::pool::Pool;
use self::ring::{ENTRIES, Ring, unavailable};
use super::address::RawAddress;
use super::buffers::{BATCH, TURN_BYTES};
use super::control::{CONTROL_BYTES, Control};
use super::driver::{Core, Engine, Handler};
use super::token::Token;
use super::udp::{self, Arrival, Envelope};
use super::{Backend, Description, Error, SocketId, StreamId, Train};

const DATAGRAM_GROUP: u16 = 0;
const STREAM_GROUP: u16 = 1;
/// Room for a sender's address that puts the payload, after it and the other headers, on a cache
/// line of its own.
const NAME_BYTES: usize = 128 - 16 - CONTROL_BYTES;
/// `IORING_RECVSEND_POLL_FIRST`: wait for input before trying to read it.
const POLL_FIRST: u16 = 1;

pub(super) struct Uring {
    // Declared first, to be dropped first: its operations point into the fields below.
    ring: Ring,
    datagram_pool: Pool,
    stream_pool: Pool,
    /// Tells multishot receives how to lay out a buffer.
    layout: Box<libc::msghdr>,
    /// For each place in the submission queue, what a send in that place points to.
    envelopes: Box<[(Envelope, libc::msghdr); ENTRIES]>,
    sends: Vec<Train>,
    writes_under_way: usize,
    /// The bells and UDP sockets whose multishot operation has ended.
    unarmed_bells: Vec<usize>,
    unarmed_sockets: Vec<usize>,
    /// For each UDP socket, the turn in which it last got a buffer.
    last_served: Vec<u64>,
    /// Streams that had input when there was no buffer for it.
    starved: VecDeque<StreamId>,
    arrivals: VecDeque<(usize, Filled)>,
    reads: VecDeque<(StreamId, cqueue::Entry)>,
}

#[derive(Clone, Copy)]
struct Filled {
    buffer: u16,
    len: usize,
}

impl Filled {
    fn by(done: &cqueue::Entry) -> Option<Self> {
        let buffer = cqueue::buffer_select(done.flags())?;
        Some(Self { buffer, len: done.result().max(0) as usize })
    }
}

/// The payload bytes that the sends being submitted refer to.
type Payloads<'a> = &'a [u8];

impl Uring {
    pub fn new(core: &Core) -> Result<Self, Error> {
        let mut ring = Ring::new().map_err(unavailable("create a ring"))?;
        let [datagram_pool, stream_pool] = [DATAGRAM_GROUP, STREAM_GROUP].map(|group| {
            // SAFETY: the ring is dropped before the pools, and cancels its operations.
            unsafe { Pool::register(&ring.uring, group) }.map_err(unavailable("provide buffers"))
        });
        let (datagram_pool, stream_pool) = (datagram_pool?, stream_pool?);
        ring.try_multishot(core.waker.fd()).map_err(unavailable("start a multishot receive"))?;
        let mut layout = Box::new(udp::blank_header());
        layout.msg_namelen = NAME_BYTES as _;
        layout.msg_controllen = CONTROL_BYTES as _;
        Ok(Self {
            ring,
            datagram_pool,
            stream_pool,
            layout,
            envelopes: Box::new([(Envelope::blank(), udp::blank_header()); ENTRIES]),
            sends: Vec::with_capacity(udp::PLANNED_SENDS),
            writes_under_way: 0,
            unarmed_bells: (0..core.bells.len()).collect(),
            unarmed_sockets: (0..core.sockets.len()).collect(),
            last_served: vec![0; core.sockets.len()],
            starved: VecDeque::with_capacity(BATCH),
            arrivals: VecDeque::with_capacity(BATCH),
            reads: VecDeque::with_capacity(BATCH),
        })
    }

    #[inline]
    fn make_room(
        &mut self,
        entries: usize,
        core: &mut Core,
        bytes: Payloads<'_>,
    ) -> io::Result<()> {
        if self.ring.queued() + entries > ENTRIES {
            self.submit(core, bytes, Duration::ZERO)?;
        }
        Ok(())
    }

    /// Submits what is queued and takes in the completions, among them those of all the sends.
    fn submit(
        &mut self,
        core: &mut Core,
        bytes: Payloads<'_>,
        mut timeout: Duration,
    ) -> io::Result<()> {
        while !timeout.is_zero() || self.ring.has_work() || self.writes_under_way > 0 {
            self.ring.enter(std::mem::take(&mut timeout))?;
            let mut completions = 0;
            while let Some(done) = self.ring.next_completion() {
                self.complete(core, bytes, done);
                completions += 1;
            }
            // A full completion queue may have left the failure of a send behind.
            if self.writes_under_way == 0 && completions < 2 * ENTRIES {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    fn complete(&mut self, core: &mut Core, bytes: Payloads<'_>, done: cqueue::Entry) {
        let ended = !cqueue::more(done.flags());
        match Token::unpack(done.user_data()) {
            Token::Udp(index) => {
                if let Some(filled) = Filled::by(&done) {
                    self.arrivals.push_back((index, filled));
                    self.last_served[index] = core.stats.traffic.turns;
                }
                if ended {
                    self.unarmed_sockets.push(index);
                }
            }
            Token::Send(index) => {
                let Some(train) = self.sends.get(index) else { return };
                let socket = &mut core.sockets[usize::from(train.socket.0)];
                udp::recover(train, bytes, -done.result(), socket, &mut core.stats);
            }
            Token::Stream(id) if done.result() == -libc::ENOBUFS => self.starved.push_back(id),
            Token::Stream(id) => self.reads.push_back((id, done)),
            Token::Write(id) => {
                self.writes_under_way -= 1;
                core.streams.handle_written(id, result_of(&done), &mut core.stats);
                if core.streams.get(id).is_some_and(|stream| stream.blocked) {
                    core.streams.touch(id);
                }
            }
            Token::Writable(id) => {
                let Some(stream) = core.streams.get(id) else { return };
                stream.watch.polled = false;
                core.streams.handle_writable(id);
            }
            Token::Listener(index) => {
                let listener = &mut core.streams.listeners[index];
                (listener.ready, listener.polled) = (true, false);
            }
            Token::Bell(index) if ended => self.unarmed_bells.push(index),
            Token::Bell(_) | Token::Other => {}
        }
    }

    fn queue_sends(
        &mut self,
        core: &mut Core,
        trains: &[Train],
        bytes: Payloads<'_>,
    ) -> io::Result<()> {
        udp::plan_sends(trains, &core.sockets, &mut core.stats, &mut self.sends);
        for index in 0..self.sends.len() {
            self.make_room(1, core, bytes)?;
            let train = &self.sends[index];
            let socket = &core.sockets[usize::from(train.socket.0)];
            let (fd, local) = (Fd(socket.fd()), socket.source_for(train.to));
            let (envelope, header) = &mut self.envelopes[self.ring.queued()];
            let entry = if train.range.len() > train.segment_size || local.is_some() {
                *header = envelope.seal(train, bytes, local);
                opcode::SendMsg::new(fd, header).flags(libc::MSG_DONTWAIT as u32).build()
            } else {
                let payload = &bytes[train.range.clone()];
                envelope.address = RawAddress::new(train.to);
                opcode::Send::new(fd, payload.as_ptr(), payload.len() as u32)
                    .dest_addr((&raw const envelope.address).cast())
                    .dest_addr_len(RawAddress::LEN)
                    .flags(libc::MSG_DONTWAIT)
                    .build()
            };
            let entry = entry.flags(Flags::SKIP_SUCCESS).user_data(Token::Send(index).pack());
            // SAFETY: the send ends in its submission, until which `bytes` is borrowed and the
            // envelope is not reused.
            unsafe { self.ring.push(&entry) };
        }
        Ok(())
    }

    fn queue_poll(&mut self, fd: RawFd, events: libc::c_short, token: Token) {
        let poll =
            opcode::PollAdd::new(Fd(fd), events as u32).multi(matches!(token, Token::Bell(_)));
        // SAFETY: a poll points to no memory.
        unsafe { self.ring.push(&poll.build().user_data(token.pack())) };
    }

    /// One read at a time, rather than a multishot one, so that streams take turns, and so that a
    /// pause takes effect at once.
    fn queue_read(&mut self, fd: RawFd, id: StreamId, has_input: bool) {
        let read = opcode::Recv::new(Fd(fd), std::ptr::null_mut(), 0)
            .buf_group(STREAM_GROUP)
            .ioprio(if has_input { 0 } else { POLL_FIRST });
        let entry = read.build().flags(Flags::BUFFER_SELECT).user_data(Token::Stream(id).pack());
        // SAFETY: it reads into the pool, which outlives the ring.
        unsafe { self.ring.push(&entry) };
    }

    fn tend_streams(&mut self, core: &mut Core, bytes: Payloads<'_>) -> io::Result<()> {
        for _ in self.reads.len()..self.stream_pool.out() {
            self.make_room(1, core, bytes)?;
            let Some(id) = self.starved.pop_front() else { break };
            let Some(stream) = core.streams.get(id) else { continue };
            stream.watch.reading = stream.wants_input();
            if stream.watch.reading {
                self.queue_read(stream.fd(), id, true);
            }
        }
        loop {
            self.make_room(2, core, bytes)?;
            let Some((id, stream)) = core.streams.next_changed() else { break };
            if stream.blocked && !std::mem::replace(&mut stream.watch.polled, true) {
                self.queue_poll(stream.fd(), libc::POLLOUT, Token::Writable(id));
            } else if let Some(output) = stream.writable_output() {
                let len = output.len().min(i32::MAX as usize) as u32;
                let send = opcode::Send::new(Fd(stream.fd()), output.as_ptr(), len)
                    .flags(libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL);
                // SAFETY: the send ends in its submission, and nothing changes the queue before.
                unsafe { self.ring.push(&send.build().user_data(Token::Write(id).pack())) };
                self.writes_under_way += 1;
            }
            if stream.wants_input() && !std::mem::replace(&mut stream.watch.reading, true) {
                self.queue_read(stream.fd(), id, stream.watch.readable);
            }
        }
        for index in 0..core.streams.listeners.len() {
            self.make_room(1, core, bytes)?;
            let listener = &mut core.streams.listeners[index];
            if !listener.ready && !std::mem::replace(&mut listener.polled, true) {
                self.queue_poll(listener.socket.as_raw_fd(), libc::POLLIN, Token::Listener(index));
            }
        }
        Ok(())
    }

    /// Closes sockets. No entry that is still queued may name one, since its number is then reused.
    fn retire_streams(&mut self, core: &mut Core, bytes: Payloads<'_>) -> io::Result<()> {
        if !core.streams.retired.is_empty() {
            self.submit(core, bytes, Duration::ZERO)?;
        }
        while let Some((id, stream)) = core.streams.retired.pop() {
            let reading = stream.watch.reading.then_some(Token::Stream(id));
            let polled = stream.watch.polled.then_some(Token::Writable(id));
            for token in reading.into_iter().chain(polled) {
                self.make_room(1, core, bytes)?;
                let cancel = opcode::AsyncCancel::new(token.pack()).build();
                // SAFETY: a cancellation points to no memory.
                unsafe { self.ring.push(&cancel.user_data(Token::Other.pack())) };
            }
        }
        Ok(())
    }

    fn rearm(&mut self, core: &mut Core, bytes: Payloads<'_>) -> io::Result<()> {
        while let Some(index) = self.unarmed_bells.pop() {
            self.make_room(1, core, bytes)?;
            self.queue_poll(core.bells[index], libc::POLLIN, Token::Bell(index));
        }
        // The first to be armed may take every buffer, so the one that has waited longest goes first.
        self.unarmed_sockets.sort_unstable_by_key(|&index| self.last_served[index]);
        for _ in 0..self.unarmed_sockets.len() {
            self.make_room(1, core, bytes)?;
            let index = self.unarmed_sockets.remove(0);
            let fd = Fd(core.sockets[index].fd());
            let receive = opcode::RecvMsgMulti::new(fd, &raw const *self.layout, DATAGRAM_GROUP);
            // SAFETY: the layout and the pool both outlive the ring.
            unsafe { self.ring.push(&receive.build().user_data(Token::Udp(index).pack())) };
        }
        Ok(())
    }

    fn dispatch_datagrams(&mut self, core: &mut Core, handler: &mut Handler<'_>) {
        let mut handled = 0;
        while handled < 2 * TURN_BYTES
            && let Some((index, filled)) = self.arrivals.pop_front()
        {
            handled += filled.len;
            let buffer = self.datagram_pool.take(filled.buffer, filled.len);
            let Ok(parts) = RecvMsgOut::parse(buffer, &self.layout) else { continue };
            let payload_start = filled.len - parts.payload_data().len();
            let arrival = Arrival {
                socket: SocketId(index as u16),
                from: RawAddress::from_prefix(parts.name_data()).get(),
                control: Control::read(parts.control_data()),
                truncated: parts.is_payload_truncated(),
                bytes: &mut buffer[payload_start..],
            };
            arrival.deliver(core, handler);
        }
    }

    fn dispatch_reads(&mut self, core: &mut Core, handler: &mut Handler<'_>) {
        let mut handled = 0;
        while handled < TURN_BYTES
            && let Some((id, done)) = self.reads.pop_front()
        {
            let filled = Filled::by(&done);
            let bytes = filled.map_or(&mut [][..], |it| self.stream_pool.take(it.buffer, it.len));
            handled += bytes.len();
            let Some(stream) = core.streams.get(id) else { continue };
            stream.watch.reading = false;
            stream.watch.readable = cqueue::sock_nonempty(done.flags());
            core.streams.handle_read(id, result_of(&done).map(|_| bytes), &mut core.stats, handler);
        }
    }
}

impl Engine for Uring {
    fn wait(
        &mut self,
        core: &mut Core,
        trains: &[Train],
        bytes: &[u8],
        timeout: Duration,
    ) -> io::Result<()> {
        self.datagram_pool.replenish();
        self.stream_pool.replenish();
        self.queue_sends(core, trains, bytes)?;
        self.tend_streams(core, bytes)?;
        self.retire_streams(core, bytes)?;
        self.rearm(core, bytes)?;
        // Making room takes in completions, which may have left more to do.
        let all_armed = self.unarmed_sockets.is_empty() && self.unarmed_bells.is_empty();
        let no_input = self.arrivals.is_empty() && self.reads.is_empty() && self.starved.is_empty();
        let busy = !(all_armed && no_input) || core.streams.needs_tending();
        let timeout = core.sleep_time(timeout, busy);
        self.submit(core, bytes, timeout)?;
        self.sends.clear();
        Ok(())
    }

    fn send(&mut self, core: &mut Core, trains: &[Train], bytes: &[u8]) -> io::Result<()> {
        self.queue_sends(core, trains, bytes)?;
        self.submit(core, bytes, Duration::ZERO)?;
        self.sends.clear();
        Ok(())
    }

    fn dispatch(&mut self, core: &mut Core, handler: &mut Handler<'_>) {
        self.dispatch_datagrams(core, handler);
        self.dispatch_reads(core, handler);
    }

    fn add_description(&self, description: &mut Description) {
        description.backend = Backend::Uring;
    }
}

fn result_of(done: &cqueue::Entry) -> io::Result<usize> {
    usize::try_from(done.result()).map_err(|_| io::Error::from_raw_os_error(-done.result()))
}
