//! What a subscription is sent beside published messages: the retained values that it starts with,
//! and word of members.

use super::Server;
use crate::client::end::End;
use crate::client::outlet::Pressure;
use crate::client::{Pacer, Wires, text};
use crate::gossip::Message;
use crate::gossip::state::{Member, MemberEvent, Snapshot};
use crate::gossip::subject::RESERVED_PREFIX;
use crate::io::StreamId;
use crate::time::Tick;

/// Values are read this much at a time, and so many times in a turn.
const READ_BYTES: usize = 64 << 10;
const READS_IN_TURN: usize = 8;

/// Messages for one subscription, written out.
#[derive(Default)]
pub(super) struct Written {
    pub lines: Vec<u8>,
    count: u64,
    size: u64,
}

impl Written {
    pub fn emptied(mut self) -> Self {
        self.lines.clear();
        self.lines.shrink_to(4 * READ_BYTES);
        Self { lines: self.lines, ..Self::default() }
    }

    #[inline]
    pub fn push(&mut self, message: &Message<'_>, sid: &[u8], style: text::Headers) {
        text::write_delivery(message, sid, style, &mut self.lines);
        (self.count, self.size) = (self.count + 1, self.size + message.size() as u64);
    }
}

impl Server {
    /// Has a subscription that was just made start with retained values. `PONG`s wait for the last.
    pub(super) fn owe_values(&mut self, stream: StreamId, sid: &[u8], snapshot: Snapshot) {
        let Some(connection) = self.connections.get(stream) else { return };
        let Some(id) = self.subscriptions.find(connection, sid) else { return };
        if connection.snapshots.is_empty() && !self.starting.contains(&stream) {
            self.starting.push_back(stream);
        }
        connection.snapshots.insert(id, Box::new(snapshot));
    }

    /// Sends values to those who have taken the last ones, so that a snapshot of any size holds
    /// nobody up and cuts nobody off. Returns whether another turn should follow at once.
    pub(super) fn send_values(&mut self, now: Tick, wires: &mut impl Wires) -> bool {
        let slack = Pacer::slack(self.config.client_max_pending.0);
        let (mut reads, mut passed) = (0, 0);
        while reads < READS_IN_TURN
            && passed < self.starting.len()
            && let Some(stream) = self.starting.pop_front()
        {
            let connection = self.connections.get(stream).filter(|it| !it.snapshots.is_empty());
            if connection.is_none() {
                reads += 1;
                continue;
            }
            if self.has_room_for_more(wires, stream) {
                self.read_values(now, wires, stream, slack.min(READ_BYTES));
                (reads, passed) = (reads + 1, 0);
            } else {
                passed += 1;
            }
            self.starting.push_back(stream);
        }
        reads > 0
    }

    /// Whether a client has taken most of what it was sent. If not, a turn follows when it has.
    pub(super) fn has_room_for_more(&mut self, wires: &mut impl Wires, stream: StreamId) -> bool {
        let Some(connection) = self.connections.get(stream) else { return false };
        let (waiting, slack) = (
            connection.outlet.pending().max(wires.unsent(stream)),
            Pacer::slack(self.config.client_max_pending.0),
        );
        let has_room =
            waiting < slack.min(4 * READ_BYTES) && (waiting == 0 || !self.outflow.is_tight());
        if !has_room {
            wires.notify_drained(stream);
        }
        has_room
    }

    fn read_values(&mut self, now: Tick, wires: &mut impl Wires, stream: StreamId, bytes: usize) {
        let Some(connection) = self.connections.get(stream) else { return };
        let Some(mut first) = connection.snapshots.first_entry() else { return };
        let (id, mut written) = (*first.key(), Written::default());
        let subscription = &self.subscriptions.all[id];
        let has_more = first.get_mut().read(now, bytes, |_, message| {
            let is_allowed =
                connection.account.as_ref().is_some_and(|it| !it.subscribe.denies(message.subject));
            if !text::is_subject(message.subject) || text::header_key(message.headers).is_none() {
                self.tally.drops.unfit_message += 1;
            } else if is_allowed && written.count < subscription.limit - subscription.delivered {
                written.push(message, &subscription.sid, connection.headers);
            }
        });
        if !has_more {
            first.remove();
        }
        self.send_written(now, wires, id, &written);
    }

    /// Announces a change to the member list. A bare `>` is not sent it: its program expects only
    /// what was published.
    pub fn handle_member(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        event: MemberEvent,
        member: &Member,
    ) {
        self.subscriptions.resolve(event.subject().as_bytes(), &mut self.connections);
        let mut listeners = self.subscriptions.route.targets.clone();
        listeners
            .retain(|id| self.subscriptions.pattern(*id).starts_with(RESERVED_PREFIX.as_bytes()));
        let payload = if listeners.is_empty() { return } else { member.to_json() };
        for id in listeners {
            let mut written = Written::default();
            let message = Message::new(event.subject(), &payload);
            written.push(&message, &self.subscriptions.all[id].sid, text::Headers::Without);
            self.send_written(now, wires, id, &written);
        }
    }

    pub(super) fn send_written(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        id: u32,
        written: &Written,
    ) {
        let (subscription, Written { lines, count, size }) =
            (&mut self.subscriptions.all[id], written);
        let stream = subscription.stream;
        let Some(connection) = self.connections.get(stream).filter(|_| *count > 0) else { return };
        let (extent, append) =
            ((*count as usize, lines.len()), |out: &mut Vec<u8>| out.extend(lines));
        let pressure = connection.outlet.write(now, &mut self.outflow, wires, extent, append, None);
        connection.meter.total.out_msgs += count;
        connection.meter.total.out_bytes += size;
        self.tally.traffic.delivered_messages += count;
        self.tally.traffic.delivered_bytes += size;
        subscription.delivered += count;
        if pressure == Pressure::Overflow {
            self.tally.drops.slow_consumer += count;
            self.end(wires, stream, End::SlowConsumer);
        } else if subscription.delivered >= subscription.limit {
            self.subscriptions.remove(connection, id);
        }
    }
}
