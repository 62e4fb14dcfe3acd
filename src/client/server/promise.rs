//! What a connection can count on: a `PONG` means accepted, and no break means no loss.

use hashbrown::HashSet;

use super::Server;
use crate::client::config::OnGap;
use crate::client::connection::Connection;
use crate::client::end::End;
use crate::client::subscriptions::Subscriptions;
use crate::client::{GAP_SUBJECT, Host, Wires};
use crate::gossip::subject::RESERVED_PREFIX;
use crate::gossip::{Gap, Message};
use crate::io::StreamId;
use crate::time::Tick;

/// Whether a connection's subscriptions have had their retained values, the whole node knows of its
/// queue groups, and its subjects are imported.
fn is_subscribed(
    host: &mut impl Host,
    connection: &mut Connection,
    all: &mut Subscriptions,
) -> bool {
    connection.has_joined_group = connection.has_joined_group && !host.announce(&mut all.roster);
    !connection.has_joined_group && connection.snapshots.is_empty() && all.is_imported(connection)
}

impl Server {
    pub(super) fn handle_ping(&mut self, now: Tick, host: &mut impl Host, stream: StreamId) {
        let Some(connection) = self.connections.get(stream) else { return };
        if connection.pongs.is_empty() {
            let is_subscribed = is_subscribed(host, connection, &mut self.subscriptions);
            if host.is_accepted(&connection.producer) && is_subscribed {
                return self.pong(now, host.wires(), stream);
            }
            self.unconfirmed.push(stream);
        }
        connection.pongs.push(connection.producer);
    }

    /// Answers the pings whose messages have been accepted since.
    pub(super) fn confirm(&mut self, now: Tick, host: &mut impl Host) {
        let mut unconfirmed = std::mem::take(&mut self.unconfirmed);
        unconfirmed.retain(|&stream| {
            while let Some(connection) = self.connections.get(stream) {
                let is_subscribed = is_subscribed(host, connection, &mut self.subscriptions);
                if !connection.pongs.pop(|producer| host.is_accepted(producer) && is_subscribed) {
                    return !connection.pongs.is_empty();
                }
                self.pong(now, host.wires(), stream);
            }
            false
        });
        self.unconfirmed = unconfirmed;
    }

    fn pong(&mut self, now: Tick, wires: &mut impl Wires, stream: StreamId) {
        self.say(now, wires, stream, "PONG\r\n");
        let Some(connection) = self.connections.get(stream) else { return };
        let is_first = !std::mem::replace(&mut connection.has_pinged, true);
        // Careful clients take no addresses from the greeting, which comes before TLS.
        if is_first && connection.takes_updates && !self.neighbours.is_empty() {
            let line = self.info_line(stream);
            self.say(now, wires, stream, &line);
        }
    }

    /// Announces a gap, and closes each connection that may have lost something and does not
    /// listen for gaps.
    pub fn handle_gap(&mut self, now: Tick, wires: &mut impl Wires, gap: &Gap) {
        let unaware = match self.config.client_on_gap {
            OnGap::Close => self.unaware_of(gap),
            OnGap::Ignore => Vec::new(),
        };
        let notice = serde_json::to_vec(gap).expect("a gap is plain data");
        self.handle_messages(now, wires, [Message::new(GAP_SUBJECT, &notice)]);
        unaware.into_iter().for_each(|stream| self.end(wires, stream, End::Gap));
    }

    fn unaware_of(&mut self, gap: &Gap) -> Vec<StreamId> {
        self.subscriptions.resolve(GAP_SUBJECT.as_bytes(), &mut self.connections);
        let subscriptions = &self.subscriptions;
        let owner = |id: &u32| subscriptions.all[*id].stream;
        // A bare `>` is sent the notices too, but does not show that its program understands them.
        let is_reserved =
            |id: &u32| subscriptions.pattern(*id).starts_with(RESERVED_PREFIX.as_bytes());
        let listeners = subscriptions.route.targets.iter().filter(|id| is_reserved(id));
        let mut settled: HashSet<_, ahash::RandomState> = listeners.map(owner).collect();
        let mut affected = subscriptions.overlapping(&gap.subjects);
        affected.retain(|id| {
            !settled.contains(&owner(id)) && !is_reserved(id) && settled.insert(owner(id))
        });
        affected.iter().map(owner).collect()
    }
}
