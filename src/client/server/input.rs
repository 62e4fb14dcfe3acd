//! Turns a connection's bytes into commands, and pauses it when one of them has to wait.
//!
//! Commands are read where the kernel put them. Only one that is cut by the end of a read, or what
//! follows one that has to wait, is copied.

use smallvec::SmallVec;

use super::Server;
use crate::client::connection::Wait;
use crate::client::end::End;
use crate::client::group::MAX_GROUP;
use crate::client::outlet::Wrapping;
use crate::client::parser::{Command, MAX_LINE, Unparsed, parse, parse_usual};
use crate::client::refusal::{Cause, Refusal};
use crate::client::transport::{HANDSHAKE_RECORD, Tls, Transport};
use crate::client::{Host, Wires, text};
use crate::io::StreamId;
use crate::time::Tick;

/// Why no further command is acted on just now.
pub(super) enum Stop {
    /// The next one is incomplete. With a length, that is how long it will be.
    Short(Option<usize>),
    Wait(Wait),
    End(End),
}

impl From<End> for Stop {
    fn from(end: End) -> Self {
        Self::End(end)
    }
}

impl Server {
    /// Takes the next bytes from a client that is not paused.
    pub fn handle_bytes(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        bytes: &[u8],
    ) {
        if self.has_stopped_reading(now) {
            return;
        }
        let Some(connection) = self.connections.get(stream) else { return };
        (connection.heard_at, connection.quiet_since, connection.unanswered_pings) = (now, now, 0);
        if matches!(connection.outlet.wrapping, Wrapping::Plain) && !connection.owes_tls {
            return self.take_input(now, host, stream, bytes);
        }
        match self.unwrap(host.wires(), stream, bytes) {
            Ok(()) => self.take_input(now, host, stream, &[]),
            Err(Stop::End(end)) => {
                // The commands before a bad frame count, however the bytes were cut up.
                self.take_input(now, host, stream, &[]);
                self.settle(now, host.wires(), stream, end.into());
            }
            Err(stop) => self.settle(now, host.wires(), stream, stop),
        }
    }

    /// Passes `bytes` through the connection's transport, into its inlet.
    fn unwrap(
        &mut self,
        wires: &mut impl Wires,
        stream: StreamId,
        bytes: &[u8],
    ) -> Result<(), Stop> {
        let connection = self.connections.get(stream).ok_or(End::Left)?;
        if std::mem::take(&mut connection.owes_tls) {
            let is_hello = bytes.first() == Some(&HANDSHAKE_RECORD);
            let config = self.access.tls.clone().filter(|_| is_hello).ok_or(End::TlsRequired)?;
            let tls = Some(Tls::accept(config).map_err(End::from)?);
            connection.outlet.wrapping =
                Wrapping::Layered(Transport { tls, websocket: None }.into());
        }
        match &mut connection.outlet.wrapping {
            Wrapping::Layered(transport) if !transport.is_securing() => {
                transport.open(bytes, &mut connection.inlet.bytes).map_err(End::from)?;
                Ok(self.answer_transport(wires, stream)?)
            }
            _ => Err(self.secure(stream, bytes)),
        }
    }

    /// Sends what the transport owes, and the greeting once its handshakes are over.
    pub(super) fn answer_transport(
        &mut self,
        wires: &mut impl Wires,
        stream: StreamId,
    ) -> Result<(), End> {
        let outlet = &mut self.connections.get(stream).ok_or(End::Left)?.outlet;
        if outlet.transport().is_some_and(Transport::has_output) {
            outlet.answer(&self.outflow, wires).then_some(()).ok_or(End::SlowConsumer)?;
        }
        self.greet_if_ready(wires, stream);
        Ok(())
    }

    /// Acts on what the connection's inlet holds, and then on `fresh`. It must not be in any line.
    pub(super) fn take_input(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        fresh: &[u8],
    ) {
        let Some(connection) = self.connections.get(stream) else { return };
        let mut held = std::mem::take(&mut connection.inlet.bytes);
        let offered = held.len() + fresh.len();
        let stop = self.work_through(now, host, stream, &mut held, fresh);
        let Some(connection) = self.connections.get(stream) else { return };
        (connection.inlet.has_advanced, connection.inlet.bytes) = (held.len() < offered, held);
        self.settle(now, host.wires(), stream, stop);
    }

    /// Acts on `held` and then on `fresh`, and leaves in `held` what remains of both.
    fn work_through(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        held: &mut Vec<u8>,
        mut fresh: &[u8],
    ) -> Stop {
        while !held.is_empty() {
            let mut rest = &held[..];
            let stop = self.act_on(now, host, stream, &mut rest);
            held.drain(..held.len() - rest.len());
            let wanted = match stop {
                Stop::Short(_) if held.is_empty() => break,
                Stop::Short(_) if fresh.is_empty() => return stop,
                Stop::Short(Some(len)) => len - held.len(),
                Stop::Short(None) => memchr::memchr(b'\n', fresh).map_or(MAX_LINE, |at| at + 1),
                Stop::Wait(_) | Stop::End(_) => {
                    held.extend_from_slice(fresh);
                    return stop;
                }
            };
            let (completion, rest) = fresh.split_at(wanted.min(fresh.len()));
            held.extend_from_slice(completion);
            fresh = rest;
        }
        let stop = self.act_on(now, host, stream, &mut fresh);
        held.extend_from_slice(fresh);
        stop
    }

    /// Acts on the commands at the start of `input`, and takes those that are done off it.
    fn act_on(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        input: &mut &[u8],
    ) -> Stop {
        loop {
            let outcome = self.publish_usual(now, host, stream, input);
            if let Err(stop) = outcome.and_then(|()| self.act_on_next(now, host, stream, input)) {
                return stop;
            }
        }
    }

    /// Acts on any one command, however it is spelt.
    #[inline(never)]
    fn act_on_next(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        input: &mut &[u8],
    ) -> Result<(), Stop> {
        let is_admitted = self.connections.get(stream).ok_or(End::Left)?.account.is_some();
        let (command, len) = match parse(input, self.shared.max_payload) {
            Ok(parsed @ (Command::Connect(_), _)) => parsed,
            Err(Unparsed::ShortLine) => return Err(Stop::Short(None)),
            Err(Unparsed::LineTooLong) => return Err(End::LineTooLong.into()),
            // A stranger gets no memory for a payload.
            _ if !is_admitted => return Err(End::Unauthorized.into()),
            Ok(parsed) => parsed,
            Err(Unparsed::ShortPayload(len)) => return Err(Stop::Short(Some(len))),
            Err(Unparsed::UnknownOperation) => return Err(End::UnknownOperation.into()),
            Err(Unparsed::BadArguments) => return Err(End::ParserError.into()),
            Err(Unparsed::PayloadTooLarge) => return Err(End::PayloadTooLarge.into()),
        };
        let (done, outcome) = match command {
            Command::Publish(message) => match text::with_header_key(message) {
                Some(message) => self.publish(now, host, stream, &[message], &[host.key(&message)]),
                None => {
                    let refusal = Refusal::Publish(message.subject, Cause::Headers);
                    self.refuse(now, host.wires(), stream, refusal);
                    (1, Ok(()))
                }
            },
            Command::Connect(options) => (1, self.connect(now, host.wires(), stream, options)),
            Command::Ping => {
                self.handle_ping(now, host, stream);
                (1, Ok(()))
            }
            other => (1, Ok(self.control(now, host, stream, other)?)),
        };
        *input = &input[done * len..];
        outcome
    }

    /// Publishes the run of usual messages that `input` starts with, if any. Parsing ahead finds
    /// the groups, and lets the look-ups of keys overlap.
    #[inline(never)]
    fn publish_usual(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        input: &mut &[u8],
    ) -> Result<(), Stop> {
        let mut run = SmallVec::<[_; MAX_GROUP]>::new();
        let (mut ends, mut keys) = ([0; MAX_GROUP + 1], [None; MAX_GROUP]);
        loop {
            let (start, mut done) = (*input, 0);
            while run.len() < MAX_GROUP
                && let end = ends[run.len()]
                && let Some((message, len)) = parse_usual(&start[end..], self.shared.max_payload)
                && let Some(message) = text::with_header_key(message)
            {
                keys[run.len()] = host.key(&message);
                run.push(message);
                ends[run.len()] = end + len;
            }
            while done < run.len() {
                let (count, outcome) = self.publish(now, host, stream, &run[done..], &keys[done..]);
                done += count;
                *input = &start[ends[done]..];
                outcome?;
            }
            if done < MAX_GROUP {
                return Ok(());
            }
            run.clear();
        }
    }

    /// Settles the inlet's accounts, and pauses, resumes or closes the connection.
    fn settle(&mut self, now: Tick, wires: &mut impl Wires, stream: StreamId, stop: Stop) {
        let Some(connection) = self.connections.get(stream) else { return };
        let has_finished = connection.outlet.transport().is_some_and(Transport::has_peer_closed);
        let (mut wait, wanted) = match stop {
            Stop::End(end) => return self.end(wires, stream, end),
            Stop::Short(_) if has_finished => return self.end(wires, stream, End::Left),
            Stop::Short(wanted) => (None, wanted),
            Stop::Wait(wait) => (Some(wait), None),
        };
        if !connection.inlet.settle(now, &mut self.inflow, stream, wanted) {
            wait = Some(Wait::Memory);
        }
        if matches!(wait, Some(Wait::Cluster | Wait::Subscribers | Wait::Quota(_))) {
            self.waiting.push(stream);
        }
        if std::mem::replace(&mut connection.wait, wait).is_some() != wait.is_some() {
            wires.set_paused(stream, wait.is_some());
            let pauses = &mut self.tally.pauses;
            match wait {
                Some(Wait::Cluster) => pauses.busy += 1,
                Some(Wait::Subscribers) => pauses.subscriber += 1,
                Some(Wait::Quota(_)) => pauses.quota += 1,
                Some(Wait::Memory) => pauses.memory += 1,
                Some(Wait::Worker) | None => {}
            }
        }
        if self.inflow.total > self.inflow.limit {
            self.shed_input(wires, stream);
        }
    }

    /// Even senders that are not read hold some memory. Those who have waited longest give way.
    #[cold]
    fn shed_input(&mut self, wires: &mut impl Wires, latest: StreamId) {
        while self.inflow.total > self.inflow.limit {
            let oldest = self.inflow.waiting.pop_front().map(|(stream, _)| stream);
            let is_large = self.connections.get(latest).is_some_and(|it| it.inlet.is_large());
            let Some(stream) = oldest.or(is_large.then_some(latest)) else { break };
            self.end(wires, stream, End::InputOverflow);
        }
    }

    /// Reads on from those whose messages there is now memory for.
    pub(super) fn resume_uploads(&mut self, now: Tick, wires: &mut impl Wires) {
        while let Some((stream, len)) = self.inflow.next_in_line() {
            let Some(connection) = self.connections.get(stream) else { continue };
            connection.inlet.grant(now, &mut self.inflow, len);
            (connection.wait, connection.quiet_since) = (None, now);
            wires.set_paused(stream, false);
        }
    }

    /// Tries each paused publisher again, and returns when the next quota opens.
    pub(super) fn resume_publishers(&mut self, now: Tick, host: &mut impl Host) -> Tick {
        let mut next = Tick::NEVER;
        let mut line = std::mem::replace(&mut self.waiting, std::mem::take(&mut self.in_hand));
        for stream in line.drain(..) {
            match self.connections.get(stream).and_then(|it| it.wait) {
                Some(Wait::Subscribers) if self.outflow.is_held => self.waiting.push(stream),
                Some(Wait::Quota(opens)) if now < opens => self.waiting.push(stream),
                _ => self.take_input(now, host, stream, &[]),
            }
            if let Some(Wait::Quota(opens)) = self.connections.get(stream).and_then(|it| it.wait) {
                next = next.min(opens);
            }
        }
        self.in_hand = line;
        // The first in line gets most of the room, so they take turns at being first.
        let first = usize::from(!self.waiting.is_empty());
        self.waiting.rotate_left(first);
        next
    }
}
