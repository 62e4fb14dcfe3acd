//! What each command does.

use std::time::Duration;

use super::deliver::Audience;
use super::input::Stop;
use super::{Incident, Server};
use crate::client::connection::Wait;
use crate::client::end::{End, error_line};
use crate::client::group::Extent;
use crate::client::interest::Published;
use crate::client::parser::Command;
use crate::client::refusal::{Cause, Refusal};
use crate::client::resume::RESUME_SUBJECT;
use crate::client::text::Headers;
use crate::client::{Host, Wires, text};
use crate::dedup::Key;
use crate::gossip::subject::RESERVED_PREFIX;
use crate::gossip::{Message, PublishError};
use crate::io::StreamId;
use crate::time::Tick;
use crate::words::is_same;

const OK: &str = "+OK\r\n";
/// A user over its quota waits this much longer, so that it is woken for batches, not for messages.
const QUOTA_REST: Duration = Duration::from_millis(5);
const JETSTREAM_ANSWER: &[u8] = br#"{"error":{"code":503,"err_code":10076,"description":"JetStream not enabled: bruit speaks core NATS only"}}"#;

/// Why a message is not handed to subscribers.
enum Obstacle<'a> {
    Repeat,
    JetStream,
    Resume,
    Refused(Refusal<'a>),
    /// Nothing has been done with it.
    Stop(Stop),
}

impl Server {
    /// Publishes or refuses the first of `messages`, and those after it that make a group with it.
    /// Returns how many are done with, and whether the client may go on.
    pub(super) fn publish(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        messages: &[Message<'_>],
        keys: &[Option<Key>],
    ) -> (usize, Result<(), Stop>) {
        let mut extent = Extent::default();
        if self.subscriptions.roster.is_changed() {
            host.sync(&mut self.subscriptions.roster);
        }
        let ending = self.hand_to_cluster(now, host, stream, messages, keys, &mut extent);
        let mut is_unheard = matches!(ending, Ok(Published::Unheard));
        let (group, mut outcome) = (&messages[..extent.count], Ok(()));
        if let (Some(first), Some(connection)) = (group.first(), self.connections.get(stream)) {
            let audience =
                if connection.wants_echo { Audience::All } else { Audience::AllBut(stream) };
            if connection.is_verbose {
                self.say(now, host.wires(), stream, OK);
                // That may have closed the connection, and with it a part of the route.
                self.subscriptions.resolve(first.subject, &mut self.connections);
            }
            let copied = &mut self.outflow.copied;
            copied.for_publishers += extent.copies_len(self.subscriptions.route.targets.len());
            let mut is_held = copied.holds_publishers();
            is_held |= self.fan_out(now, host.wires(), group, extent, audience);
            if !self.own_jobs.is_empty() {
                let (is_taken, holds) = self.give_own_jobs(now, host, group, audience);
                (is_unheard, is_held) = (is_unheard && !is_taken, is_held || holds);
            }
            if is_held {
                outcome = Err(Stop::Wait(Wait::Subscribers));
            }
        }
        if let Some(request) = group.last().filter(|_| is_unheard) {
            host.note_unheard();
            self.handle_unheard(now, host.wires(), stream, request.reply);
        }
        let wires = host.wires();
        match ending.err() {
            None => return (group.len(), outcome),
            Some(Obstacle::Stop(stop)) => return (group.len(), Err(stop)),
            Some(Obstacle::Repeat) => self.acknowledge(now, wires, stream),
            Some(Obstacle::JetStream) => {
                self.answer_jetstream(now, wires, stream, messages[group.len()].reply)
            }
            Some(Obstacle::Resume) => self.resume(now, wires, stream, &messages[group.len()]),
            Some(Obstacle::Refused(refusal)) => self.refuse(now, wires, stream, refusal),
        }
        (group.len() + 1, outcome)
    }

    /// Adds each message that the cluster takes to `extent`, until the group ends. Returns what became
    /// of the last.
    #[inline(always)]
    fn hand_to_cluster<'a>(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        messages: &[Message<'a>],
        keys: &[Option<Key>],
        extent: &mut Extent,
    ) -> Result<Published, Obstacle<'a>> {
        let end = |end| Obstacle::Stop(Stop::End(end));
        let is_proper = self.subscriptions.resolve(messages[0].subject, &mut self.connections);
        let (mut subject, mut is_allowed) = (&[][..], false);
        for (message, key) in messages.iter().zip(keys) {
            let is_new = !is_same(message.subject, subject);
            subject = message.subject;
            if extent.count > 0
                && is_new
                && !self.subscriptions.shares_route(subject, &mut self.connections)
            {
                break;
            }
            let connection = self.connections.get(stream).ok_or(end(End::Left))?;
            let account = connection.account.as_deref().ok_or(end(End::Unauthorized))?;
            if is_new {
                is_allowed = !subject.starts_with(RESERVED_PREFIX.as_bytes())
                    && account.publish.allows(subject);
            }
            let has_reply = !message.reply.is_empty();
            if connection.headers == Headers::Without && !message.headers.is_empty() {
                return Err(end(End::ParserError));
            }
            let refused = |cause| Obstacle::Refused(Refusal::Publish(message.subject, cause));
            if !is_proper {
                return Err(refused(Cause::Subject));
            }
            if has_reply && !text::is_subject(message.reply) {
                return Err(refused(Cause::Reply));
            }
            let is_answer = !is_allowed
                && !subject.starts_with(RESERVED_PREFIX.as_bytes())
                && !account.publish.denies(subject)
                && connection.responses.as_mut().is_some_and(|it| it.allows(now, subject));
            if !is_allowed && !is_answer {
                let is_resume = subject == RESUME_SUBJECT.as_bytes();
                return Err(if is_resume { Obstacle::Resume } else { refused(Cause::Permission) });
            }
            if has_reply && subject.starts_with(b"$JS.") {
                return Err(Obstacle::JetStream);
            }
            if let Some(opens) = account.over_quota_until(now) {
                return Err(Obstacle::Stop(Stop::Wait(Wait::Quota(opens + QUOTA_REST))));
            }
            let hears =
                |id: &u32| connection.wants_echo || self.subscriptions.all[*id].stream != stream;
            let is_in_doubt = has_reply
                && connection.wants_no_responders
                && !self.subscriptions.route.targets.iter().any(hears);
            let published = host
                .publish(&mut connection.producer, message, *key, is_in_doubt.then_some(stream))
                .map_err(|error| match error {
                    PublishError::Busy => Obstacle::Stop(Stop::Wait(Wait::Cluster)),
                    PublishError::BadField => refused(Cause::Key),
                    PublishError::StoreFull => refused(Cause::StoreFull),
                    PublishError::BadTtl => refused(Cause::Ttl),
                    PublishError::TooLarge { .. } => end(End::PayloadTooLarge),
                    PublishError::Draining => end(End::Drain),
                })?;
            account.charge(now, message.size());
            if is_answer {
                connection.responses.iter_mut().for_each(|it| it.note_answered(subject));
            }
            connection.meter.total.in_msgs += 1;
            connection.meter.total.in_bytes += message.size() as u64;
            self.tally.traffic.published_messages += 1;
            self.tally.traffic.published_bytes += message.size() as u64;
            if published == Published::Repeat {
                return Err(Obstacle::Repeat);
            }
            while let Some(group) = host.poll_own_job() {
                self.own_jobs.push((extent.count, group));
            }
            extent.add(message);
            if published == Published::Unheard {
                return Ok(published);
            }
            // Each `+OK` goes before its own message.
            if extent.is_full(self.subscriptions.route.targets.len()) || connection.is_verbose {
                break;
            }
        }
        Ok(Published::Fresh)
    }

    /// Answers the caller alone, as a server without JetStream does, so that it need not time out.
    #[cold]
    fn answer_jetstream(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        reply: &[u8],
    ) {
        self.tally.drops.jetstream += 1;
        self.acknowledge(now, wires, stream);
        self.subscriptions.resolve(reply, &mut self.connections);
        let answer = [Message { subject: reply, payload: JETSTREAM_ANSWER, ..Message::default() }];
        self.fan_out(now, wires, &answer, Extent::of(&answer), Audience::Only(stream));
    }

    /// Acts on `SUB` or `UNSUB`.
    #[inline(never)]
    pub(super) fn control(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        stream: StreamId,
        command: Command<'_>,
    ) -> Result<(), End> {
        match command {
            Command::Subscribe { pattern, queue, sid } => {
                if let Err(cause) = self.subscribe(host, stream, pattern, queue, sid)? {
                    self.refuse(
                        now,
                        host.wires(),
                        stream,
                        Refusal::Subscribe(pattern, queue, cause),
                    );
                    return Ok(());
                }
            }
            Command::Unsubscribe { sid, limit } => self.unsubscribe(stream, sid, limit),
            Command::Connect(_) | Command::Ping | Command::Ignored | Command::Publish(_) => {
                return Ok(());
            }
        }
        self.acknowledge(now, host.wires(), stream);
        Ok(())
    }

    fn subscribe(
        &mut self,
        host: &impl Host,
        stream: StreamId,
        pattern: &[u8],
        queue: &[u8],
        sid: &[u8],
    ) -> Result<Result<(), Cause>, End> {
        let connection = self.connections.get(stream).ok_or(End::Left)?;
        let account = connection.account.as_deref().ok_or(End::Unauthorized)?;
        if !text::is_word(sid) {
            return Err(End::ParserError);
        }
        Ok(if !account.subscribe.allows_in(pattern, queue) {
            Err(Cause::Permission)
        } else if connection.subscriptions.len() >= self.config.client_max_subscriptions
            || !self.subscriptions.has_room(self.config.client_subscription_bytes.0)
        {
            Err(Cause::TooManySubscriptions)
        } else if self.subscriptions.find(connection, sid).is_some() {
            Ok(())
        } else if !text::is_pattern(pattern) {
            Err(Cause::Subject)
        } else if !queue.is_empty() && !text::is_queue_name(queue) {
            Err(Cause::QueueName)
        } else if !queue.is_empty() {
            let enrolment =
                self.subscriptions.roster.join(pattern, queue).ok_or(Cause::TooManyGroups);
            enrolment.map(|enrolment| {
                connection.has_joined_group = true;
                self.subscriptions.insert(connection, pattern, sid, Some(enrolment));
            })
        } else {
            self.subscriptions.insert(connection, pattern, sid, None);
            if let Some(snapshot) = host.snapshot(pattern) {
                self.owe_values(stream, sid, snapshot);
            }
            Ok(())
        })
    }

    fn unsubscribe(&mut self, stream: StreamId, sid: &[u8], limit: u64) {
        let Some(connection) = self.connections.get(stream) else { return };
        let Some(id) = self.subscriptions.find(connection, sid) else { return };
        let subscription = &mut self.subscriptions.all[id];
        subscription.limit = limit;
        if subscription.delivered >= limit {
            self.subscriptions.remove(connection, id);
        }
    }

    pub(super) fn acknowledge(&mut self, now: Tick, wires: &mut impl Wires, stream: StreamId) {
        if self.connections.get(stream).is_some_and(|it| it.is_verbose) {
            self.say(now, wires, stream, OK);
        }
    }

    #[cold]
    pub(super) fn refuse(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        refusal: Refusal<'_>,
    ) {
        let text = refusal.record(&mut self.tally.drops);
        let line = error_line(&text);
        self.log_refusal(stream, text);
        self.say(now, wires, stream, &line);
    }

    pub(super) fn log_refusal(&mut self, stream: StreamId, reason: String) {
        if let Some(connection) =
            self.connections.get(stream).filter(|_| self.loggable_refusals > 0)
        {
            self.loggable_refusals -= 1;
            let (address, user) = (connection.profile.address, connection.profile.user.clone());
            self.incidents.push(Incident { is_closed: false, address, user, reason });
        }
    }
}
