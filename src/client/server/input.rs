//! Turns a connection's bytes into commands, and pauses it when one of them has to wait.
//!
//! Commands are read where the kernel put them. Only one that is cut by the end of a read, or what
//! follows one that has to wait, is copied.

use smallvec::SmallVec;

use super::Server;
use crate::client::connection::{End, Wait};
use crate::client::group::MAX_GROUP;
use crate::client::parser::{Command, MAX_LINE, Unparsed, parse, parse_usual};
use crate::client::refusal::{Cause, Refusal};
use crate::client::tls::{HANDSHAKE_RECORD, Tls};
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
    /// Takes the next bytes from a client.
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
        (connection.quiet_since, connection.unanswered_pings) = (now, 0);
        let mut held = std::mem::take(&mut connection.input);
        let stop = match self.unseal(host.wires(), stream, bytes, &mut held) {
            Ok(fresh) => self.work_through(now, host, stream, &mut held, fresh),
            Err(end) => Stop::End(end),
        };
        self.settle(host.wires(), stream, held, stop);
    }

    /// Decrypts `bytes` onto the end of `held`, or returns them if the connection is plain.
    fn unseal<'a>(
        &mut self,
        wires: &mut impl Wires,
        stream: StreamId,
        bytes: &'a [u8],
        held: &mut Vec<u8>,
    ) -> Result<&'a [u8], End> {
        let connection = self.connections.get(stream).ok_or(End::Left)?;
        if std::mem::take(&mut connection.owes_tls) {
            let is_hello = bytes.first() == Some(&HANDSHAKE_RECORD);
            let config = self.access.tls.clone().filter(|_| is_hello).ok_or(End::TlsRequired)?;
            connection.outlet.tls = Some(Tls::accept(config).map_err(|_| End::TlsFailed)?.into());
        }
        let Some(tls) = &mut connection.outlet.tls else { return Ok(bytes) };
        tls.open(bytes, held).map_err(|_| End::TlsFailed)?;
        if tls.has_output() {
            if wires.unsent(stream) > self.config.client_max_pending.0 {
                return Err(End::SlowConsumer);
            }
            connection.outlet.send_now(wires, &[]);
        }
        Ok(&[])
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
        let (command, len) = match parse(input, self.about.max_payload) {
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
            Command::Ping => {
                self.handle_ping(now, host, stream);
                (1, Ok(()))
            }
            other => (1, Ok(self.control(now, host.wires(), stream, other)?)),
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
                && let Some((message, len)) = parse_usual(&start[end..], self.about.max_payload)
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

    /// Puts the unused input back, and pauses, resumes or closes the connection.
    fn settle(&mut self, wires: &mut impl Wires, stream: StreamId, held: Vec<u8>, stop: Stop) {
        let Some(connection) = self.connections.get(stream) else { return };
        connection.input = held;
        let has_finished = connection.outlet.tls.as_ref().is_some_and(|tls| tls.has_peer_closed);
        let wait = match stop {
            Stop::End(end) => return self.end(wires, stream, end),
            Stop::Short(_) if has_finished => return self.end(wires, stream, End::Left),
            Stop::Short(_) => None,
            Stop::Wait(wait) => Some(wait),
        };
        let was_paused = std::mem::replace(&mut connection.wait, wait).is_some();
        if was_paused == wait.is_some() {
            return;
        }
        wires.set_paused(stream, !was_paused);
        let Some(wait) = wait else { return };
        self.waiting.push(stream);
        *match wait {
            Wait::Cluster => &mut self.tally.pauses.busy,
            Wait::Subscribers => &mut self.tally.pauses.subscriber,
            Wait::Quota(_) => &mut self.tally.pauses.quota,
        } += 1;
    }

    /// Tries each paused publisher again, and returns when the next quota opens.
    pub(super) fn resume_publishers(&mut self, now: Tick, host: &mut impl Host) -> Tick {
        let mut next = Tick::NEVER;
        if self.has_stopped_reading(now) {
            return next;
        }
        let mut waiting = std::mem::take(&mut self.waiting);
        waiting.retain(|&stream| {
            let Some(connection) = self.connections.get(stream) else { return false };
            let is_due = match connection.wait {
                Some(Wait::Subscribers) => !self.budget.is_held,
                Some(Wait::Quota(opens)) => opens <= now,
                Some(Wait::Cluster) | None => true,
            };
            if is_due {
                let mut held = std::mem::take(&mut connection.input);
                let stop = self.work_through(now, host, stream, &mut held, &[]);
                self.settle(host.wires(), stream, held, stop);
            }
            let wait = self.connections.get(stream).and_then(|it| it.wait);
            if let Some(Wait::Quota(opens)) = wait {
                next = next.min(opens);
            }
            wait.is_some()
        });
        // The first in line gets most of the room, so they take turns at being first.
        let first = usize::from(!waiting.is_empty());
        waiting.rotate_left(first);
        self.waiting = waiting;
        next
    }
}
