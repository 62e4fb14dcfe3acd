//! The backend for hosts that forbid io_uring: edge-triggered readiness, `recvmmsg` and `sendmmsg`.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::buffers::{Appetite, BATCH, BUFFER_BYTES, Pages, TURN_BYTES};
use super::control::Control;
use super::driver::{Core, Engine, Handler};
use super::token::Token;
use super::udp::{self, Arrival, Envelope};
use super::{Backend, Description, SocketId, StreamId, Train};

pub(super) struct Epoll {
    poll: Poll,
    events: Events,
    /// epoll's own time-out counts in milliseconds.
    alarm: TimerFd,
    alarm_at: Instant,
    buffers: Pages,
    appetite: Appetite,
    envelopes: Box<[Envelope; BATCH]>,
    headers: Box<[libc::mmsghdr; BATCH]>,
    sends: Vec<Train>,
    /// The UDP sockets and streams that may hold input, in the order of their turns.
    ready_sockets: VecDeque<usize>,
    ready_streams: VecDeque<StreamId>,
}

impl Epoll {
    pub fn new(core: &Core) -> io::Result<Self> {
        let epoll = Self {
            poll: Poll::new()?,
            events: Events::with_capacity(1024),
            alarm: TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?,
            alarm_at: Instant::now(),
            buffers: Pages::new(BATCH * BUFFER_BYTES)?,
            appetite: Appetite::new(),
            envelopes: Box::new([Envelope::blank(); BATCH]),
            headers: Box::new([libc::mmsghdr { msg_hdr: udp::blank_header(), msg_len: 0 }; BATCH]),
            sends: Vec::with_capacity(udp::PLANNED_SENDS),
            ready_sockets: VecDeque::with_capacity(core.sockets.len()),
            ready_streams: VecDeque::with_capacity(BATCH),
        };
        for (index, &bell) in core.bells.iter().enumerate() {
            epoll.watch(bell, Token::Bell(index), Interest::READABLE)?;
        }
        epoll.watch(epoll.alarm.as_fd().as_raw_fd(), Token::Other, Interest::READABLE)?;
        for (index, socket) in core.sockets.iter().enumerate() {
            epoll.watch(socket.fd(), Token::Udp(index), Interest::READABLE)?;
        }
        Ok(epoll)
    }

    fn watch(&self, fd: RawFd, token: Token, interest: Interest) -> io::Result<()> {
        let token = mio::Token(token.pack() as usize);
        self.poll.registry().register(&mut SourceFd(&fd), token, interest)
    }

    fn tend_streams(&mut self, core: &mut Core) -> io::Result<()> {
        let Core { streams, stats, .. } = core;
        for (index, listener) in streams.listeners.iter_mut().enumerate() {
            if !std::mem::replace(&mut listener.polled, true) {
                self.watch(
                    listener.socket.as_raw_fd(),
                    Token::Listener(index),
                    Interest::READABLE,
                )?;
            }
        }
        while let Some((id, stream)) = streams.next_changed() {
            let both = Interest::READABLE | Interest::WRITABLE;
            if !std::mem::replace(&mut stream.watch.polled, true)
                && let Err(error) = self.watch(stream.fd(), Token::Stream(id), both)
            {
                streams.fail(id, error);
                continue;
            }
            if stream.watch.readable && !stream.watch.reading && stream.wants_input() {
                stream.watch.reading = true;
                self.ready_streams.push_back(id);
            }
            if let Some(output) = stream.writable_output() {
                let result = (&stream.socket).write(output);
                streams.handle_written(id, result, stats);
            }
        }
        for (_, stream) in streams.retired.drain(..) {
            // Closing is not enough for a detached socket. One never watched fails harmlessly.
            let _ = self.poll.registry().deregister(&mut SourceFd(&stream.fd()));
        }
        Ok(())
    }

    /// Makes sure of a wake-up within `timeout`. An earlier alarm is left alone: it costs one idle
    /// turn, where moving it would cost a system call in every turn.
    fn set_alarm(&mut self, timeout: Duration) -> io::Result<()> {
        const SLACK: Duration = Duration::from_micros(20);
        let now = Instant::now();
        if self.alarm_at <= now || self.alarm_at > now + timeout + SLACK {
            self.alarm.set(Expiration::OneShot(timeout.into()), TimerSetTimeFlags::empty())?;
            self.alarm_at = now + timeout;
        }
        Ok(())
    }

    /// Receives up to `limit` trains from one socket, and says how many there were.
    fn receive(
        &mut self,
        core: &mut Core,
        index: usize,
        limit: usize,
        handler: &mut Handler<'_>,
    ) -> usize {
        for slot in 0..limit {
            let buffer = self.buffers.pointer(slot * BUFFER_BYTES);
            self.headers[slot].msg_hdr = self.envelopes[slot].header(buffer, BUFFER_BYTES);
        }
        let (fd, headers) = (core.sockets[index].fd(), self.headers.as_mut_ptr());
        // SAFETY: the first `limit` headers point to envelopes and buffers that nothing borrows.
        let count = unsafe { libc::recvmmsg(fd, headers, limit as u32, 0, std::ptr::null_mut()) };
        let count = usize::try_from(count).unwrap_or(0);
        for slot in 0..count {
            let (header, envelope) = (&self.headers[slot], &self.envelopes[slot]);
            self.appetite.record(header.msg_len as usize);
            let arrival = Arrival {
                socket: SocketId(index as u16),
                from: envelope.address.get(),
                control: Control::read(&envelope.control[..header.msg_hdr.msg_controllen as _]),
                truncated: header.msg_hdr.msg_flags & libc::MSG_TRUNC != 0,
                // SAFETY: the kernel writes to these buffers only during a call.
                bytes: unsafe { self.buffers.slice(slot * BUFFER_BYTES, header.msg_len as usize) },
            };
            arrival.deliver(core, handler);
        }
        count
    }

    fn read_streams(&mut self, core: &mut Core, handler: &mut Handler<'_>) {
        let mut bytes_read = 0;
        for _ in 0..BATCH {
            let Some(id) = self.ready_streams.pop_front() else { break };
            let Some(stream) = core.streams.get(id) else { continue };
            stream.watch.reading = false;
            if !stream.wants_input() {
                continue;
            }
            // SAFETY: the kernel writes to these buffers only during a call.
            let buffer = unsafe { self.buffers.slice(0, BUFFER_BYTES) };
            let result = (&stream.socket).read(buffer);
            // A short read has emptied the socket, but the end of input raises no second edge.
            stream.watch.readable = stream.watch.hung_up || matches!(result, Ok(BUFFER_BYTES));
            if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                stream.watch.readable = false;
                continue;
            }
            bytes_read += result.as_ref().unwrap_or(&0);
            let result = result.map(|len| &mut buffer[..len]);
            core.streams.handle_read(id, result, &mut core.stats, handler);
            if bytes_read >= TURN_BYTES {
                break;
            }
        }
    }
}

impl Engine for Epoll {
    fn wait(
        &mut self,
        core: &mut Core,
        trains: &[Train],
        bytes: &[u8],
        timeout: Duration,
    ) -> io::Result<()> {
        self.send(core, trains, bytes)?;
        self.tend_streams(core)?;
        let has_input = !self.ready_sockets.is_empty() || !self.ready_streams.is_empty();
        let timeout = core.sleep_time(timeout, has_input);
        if !timeout.is_zero() {
            self.set_alarm(timeout)?;
        }
        match self.poll.poll(&mut self.events, timeout.is_zero().then_some(timeout)) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        for event in &self.events {
            match Token::unpack(event.token().0 as u64) {
                Token::Udp(index) if !self.ready_sockets.contains(&index) => {
                    self.ready_sockets.push_back(index);
                }
                Token::Listener(index) => core.streams.listeners[index].ready = true,
                Token::Stream(id) => {
                    let Some(stream) = core.streams.get(id) else { continue };
                    stream.watch.hung_up |= event.is_read_closed() || event.is_error();
                    stream.watch.readable |= event.is_readable() || stream.watch.hung_up;
                    if stream.watch.readable && !std::mem::replace(&mut stream.watch.reading, true)
                    {
                        self.ready_streams.push_back(id);
                    }
                    if stream.blocked && (event.is_writable() || event.is_write_closed()) {
                        core.streams.handle_writable(id);
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn send(&mut self, core: &mut Core, trains: &[Train], bytes: &[u8]) -> io::Result<()> {
        udp::plan_sends(trains, &core.sockets, &mut core.stats, &mut self.sends);
        let runs = self.sends.chunk_by(|a, b| a.socket == b.socket);
        for batch in runs.flat_map(|run| run.chunks(BATCH)) {
            let socket = &mut core.sockets[usize::from(batch[0].socket.0)];
            for (slot, train) in batch.iter().enumerate() {
                let local = socket.source_for(train.to);
                self.headers[slot].msg_hdr = self.envelopes[slot].seal(train, bytes, local);
            }
            let mut done = 0;
            while let Some(train) = batch.get(done) {
                let rest = &mut self.headers[done..batch.len()];
                // SAFETY: the headers point to envelopes and into `bytes`, which stay put.
                match unsafe {
                    libc::sendmmsg(socket.fd(), rest.as_mut_ptr(), rest.len() as u32, 0)
                } {
                    sent @ 1.. => done += sent as usize,
                    _ => {
                        udp::recover(train, bytes, udp::last_errno(), socket, &mut core.stats);
                        done += 1;
                    }
                }
            }
        }
        Ok(())
    }

    fn dispatch(&mut self, core: &mut Core, handler: &mut Handler<'_>) {
        let mut received = 0;
        while let Some(limit @ 1..) = self.appetite.receives().checked_sub(received)
            && let Some(index) = self.ready_sockets.pop_front()
        {
            let count = self.receive(core, index, limit, handler);
            if count == limit {
                self.ready_sockets.push_back(index);
            }
            received += count;
        }
        self.read_streams(core, handler);
    }

    fn add_description(&self, description: &mut Description) {
        description.backend = Backend::Epoll;
    }
}
