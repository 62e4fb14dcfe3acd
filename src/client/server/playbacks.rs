//! Subscriptions that begin in the past and are given cursors.

use super::Server;
use super::retained::Written;
use crate::client::playback::Playback;
use crate::client::refusal::{Cause, Refusal};
use crate::client::resume::{CURSOR_SUBJECT, REFUSED_SUBJECT, Request, Session};
use crate::client::{GAP_SUBJECT, Wires, text};
use crate::gossip::Message;
use crate::io::StreamId;
use crate::time::Tick;

/// Each has its lanes read every message again, so a shard takes only so many.
const MAX_PLAYBACKS: usize = 1024;
/// About what they are all sent in a turn, so that live traffic does not wait for them.
const TURN_BYTES: usize = 32 << 10;

impl Server {
    /// Turns the client's subscription to the request's reply subject into a playback.
    #[cold]
    pub(super) fn resume(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        request: &Message<'_>,
    ) {
        let inboxes = self
            .subscriptions
            .resolve(request.reply, &mut self.connections)
            .then_some(&self.subscriptions.route.targets);
        let is_inbox = |id: &&u32| {
            self.subscriptions.all[**id].stream == stream
                && self.subscriptions.pattern(**id) == request.reply
        };
        let Some(&id) = inboxes.into_iter().flatten().find(is_inbox) else {
            return self.refuse(
                now,
                wires,
                stream,
                Refusal::Publish(request.subject, Cause::NoInbox),
            );
        };
        self.acknowledge(now, wires, stream);
        match self.open_playback(now, stream, request.payload) {
            Ok(session) => self.subscriptions.play(id, session),
            Err(reason) => self.refuse_playback(now, wires, id, &reason),
        }
    }

    fn open_playback(
        &mut self,
        now: Tick,
        stream: StreamId,
        request: &[u8],
    ) -> Result<Session, String> {
        let request: Request = serde_json::from_slice(request)
            .map_err(|error| format!("the request is malformed: {:.200}", error.to_string()))?;
        let pattern = request.subject.as_bytes();
        if !text::is_pattern(pattern) {
            return Err("subject: expected a pattern such as orders.>".to_owned());
        }
        self.check_permission(stream, pattern)?;
        if self.subscriptions.playbacks.len() >= MAX_PLAYBACKS
            || !self.subscriptions.has_room(usize::MAX)
        {
            return Err("the node has no room for another playback".to_owned());
        }
        let playback = Playback::open(
            &self.shared.playbacks,
            now,
            pattern,
            request.start()?,
            self.wake.clone(),
        )?;
        Ok(Session::new(playback, request.max))
    }

    fn check_permission(&mut self, stream: StreamId, pattern: &[u8]) -> Result<(), String> {
        let account = self.connections.get(stream).and_then(|it| it.account.as_ref());
        match account.is_some_and(|it| it.subscribe.allows_in(pattern, &[])) {
            true => Ok(()),
            false => {
                Err(Refusal::Subscribe(pattern, &[], Cause::Permission)
                    .record(&mut self.tally.drops))
            }
        }
    }

    fn refuse_playback(&mut self, now: Tick, wires: &mut impl Wires, id: u32, reason: &str) {
        let (Some(subscription), mut written) =
            (self.subscriptions.all.get(id), Written::default())
        else {
            return;
        };
        let stream = subscription.stream;
        written.push(
            &Message::new(REFUSED_SUBJECT, reason.as_bytes()),
            &subscription.sid,
            text::Headers::Without,
        );
        self.tally.drops.playback += 1;
        self.log_refusal(stream, reason.to_owned());
        self.send_written(now, wires, id, &written);
    }

    /// Sends to those who have taken what they were sent before. Returns when it is next due.
    pub(super) fn play(&mut self, now: Tick, wires: &mut impl Wires) -> Tick {
        let (mut next, mut room, mut ids) =
            (Tick::NEVER, TURN_BYTES, std::mem::take(&mut self.due_playbacks));
        // Those who got nothing in the last turn come first.
        let all = &mut self.subscriptions.playbacks;
        ids.extend(
            all.range(self.next_playback..)
                .chain(all.range(..self.next_playback))
                .map(|(id, _)| *id),
        );
        for id in ids.drain(..) {
            let Some(session) = self.subscriptions.playbacks.get_mut(&id) else { continue };
            let (due, stream) = (session.cursor_due(), self.subscriptions.all[id].stream);
            if due > now && !session.playback.has_news() && !session.playback.has_next() {
                next = next.min(due);
            } else if room == 0 {
                next = now;
            } else if self.has_room_for_more(wires, stream) {
                next = next.min(self.serve_playback(now, wires, id, &mut room));
                self.next_playback = id + 1;
            }
        }
        self.due_playbacks = ids;
        next
    }

    fn serve_playback(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        id: u32,
        room: &mut usize,
    ) -> Tick {
        let stream = self.subscriptions.all[id].stream;
        let Some(mut session) = self.subscriptions.playbacks.remove(&id) else {
            return Tick::NEVER;
        };
        let mut written = std::mem::take(&mut self.written);
        let outcome = self.check_permission(stream, session.playback.pattern());
        let outcome =
            outcome.and_then(|()| self.write_playback(now, id, &mut session, &mut written));
        let has_more = session.playback.has_next() || session.playback.has_news();
        let next = if has_more { now } else { session.cursor_due() };
        let is_over = outcome.is_err()
            || (session.left == 0 && session.has_begun() && session.uncovered == 0);
        self.subscriptions.book_playback(id, session, is_over);

        *room = room.saturating_sub(written.lines.len());
        self.send_written(now, wires, id, &written);
        self.written = written.emptied();
        if let Err(reason) = outcome {
            self.refuse_playback(now, wires, id, &reason);
        }
        next
    }

    fn write_playback(
        &mut self,
        now: Tick,
        id: u32,
        session: &mut Session,
        written: &mut Written,
    ) -> Result<(), String> {
        let subscription = &self.subscriptions.all[id];
        let Some(connection) = self.connections.get(subscription.stream) else { return Ok(()) };
        let (sid, style) = (&subscription.sid[..], connection.headers);
        let own = |written: &mut Written, subject, payload: &[u8]| {
            written.push(&Message::new(subject, payload), sid, style)
        };
        session.playback.fetch(now)?;
        // A client that stops before it has had any message must still have somewhere to resume from.
        if !session.has_begun()
            && session.playback.is_open()
            && let Some(cursor) = session.take_cursor(now)
        {
            own(written, CURSOR_SUBJECT, cursor.as_bytes());
        }

        let (before, mut verdict) = (written.lines.len(), (Vec::new(), false));
        while written.lines.len() < TURN_BYTES && session.left > 0 && session.playback.has_next() {
            match session.playback.next() {
                Some(Ok((_, message))) => {
                    if verdict.0 != message.subject {
                        message.subject.clone_into(&mut verdict.0);
                        let is_denied = connection
                            .account
                            .as_ref()
                            .is_none_or(|it| it.subscribe.denies(message.subject));
                        verdict.1 = !is_denied && text::is_subject(message.subject);
                    }
                    if verdict.1 && text::is_fit(&message) {
                        let responses =
                            connection.responses.as_mut().filter(|_| !message.reply.is_empty());
                        responses.into_iter().for_each(|it| it.expect(now, message.reply));
                        written.push(&message, sid, style);
                        session.left -= 1;
                    }
                }
                Some(Err(gap)) => own(
                    written,
                    GAP_SUBJECT,
                    &serde_json::to_vec(gap).expect("a gap is plain data"),
                ),
                None => {}
            }
        }
        session.uncovered += written.lines.len() - before;
        let is_due =
            session.left == 0 || (!session.playback.has_next() && session.cursor_due() <= now);
        if is_due
            && session.playback.is_open()
            && let Some(cursor) = session.take_cursor(now)
        {
            own(written, CURSOR_SUBJECT, cursor.as_bytes());
        }
        Ok(())
    }
}
