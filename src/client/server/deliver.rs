//! Writes each message to the subscriptions that it matches.

use super::Server;
use crate::client::connection::End;
use crate::client::outlet::Pressure;
use crate::client::{Wires, text};
use crate::gossip::Message;
use crate::io::StreamId;
use crate::time::Tick;

/// Which connections a message is for.
#[derive(Clone, Copy)]
pub(super) enum Audience {
    All,
    AllBut(StreamId),
    Only(StreamId),
}

impl Audience {
    #[inline]
    fn includes(self, stream: StreamId) -> bool {
        match self {
            Self::All => true,
            Self::AllBut(other) => stream != other,
            Self::Only(only) => stream == only,
        }
    }
}

impl Server {
    /// Delivers a message that was published elsewhere, unless the protocol cannot carry it.
    #[inline]
    pub fn handle_message(&mut self, now: Tick, wires: &mut impl Wires, message: &Message<'_>) {
        let is_routed = self.subscriptions.resolve(message.subject, &mut self.connections);
        if is_routed && self.subscriptions.route.targets.is_empty() {
            return;
        }
        if is_routed
            && (message.reply.is_empty() || text::is_subject(message.reply))
            && (message.headers.is_empty() || text::header_key(message.headers).is_some())
        {
            self.fan_out(now, wires, message, Audience::All);
        } else {
            self.tally.drops.unfit_message += 1;
        }
    }

    /// Sends `message` along the route that was resolved last. True means that one of its
    /// subscribers wants publishers to wait.
    #[inline]
    pub(super) fn fan_out(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        message: &Message<'_>,
        audience: Audience,
    ) -> bool {
        let (mut is_held, mut needs_tidying) = (false, false);
        let len = text::FRAMING + message.subject.len() + message.reply.len() + message.size();
        for &id in &self.subscriptions.route.targets {
            let subscription = &mut self.subscriptions.all[id as usize];
            let connection = self.connections.get(subscription.stream);
            let Some(connection) = connection.filter(|_| audience.includes(subscription.stream))
            else {
                continue;
            };
            let (sid, has_headers) = (&subscription.sid[..], connection.has_headers);
            let pressure = if connection.is_overflowing {
                Pressure::Overflow
            } else {
                let append =
                    |out: &mut Vec<u8>| text::write_delivery(message, sid, has_headers, out);
                connection.outlet.write(now, &mut self.budget, wires, len + sid.len(), append)
            };
            subscription.delivered += 1;
            self.tally.traffic.delivered_messages += 1;
            self.tally.traffic.delivered_bytes += message.size() as u64;
            is_held |= pressure == Pressure::Holding;
            needs_tidying |= subscription.delivered == subscription.limit;
            if pressure == Pressure::Overflow {
                self.tally.drops.slow_consumer += 1;
                (connection.is_overflowing, needs_tidying) = (true, true);
            }
        }
        if needs_tidying {
            self.tidy_route(wires);
        }
        is_held
    }

    /// Removes the route's subscriptions that have had their fill, and its slow consumers.
    #[cold]
    fn tidy_route(&mut self, wires: &mut impl Wires) {
        for id in std::mem::take(&mut self.subscriptions.route.targets) {
            let Some(subscription) = self.subscriptions.all.get(id as usize) else { continue };
            let stream = subscription.stream;
            let Some(connection) = self.connections.get(stream) else { continue };
            if connection.is_overflowing {
                self.end(wires, stream, End::SlowConsumer);
            } else if subscription.delivered == subscription.limit {
                self.subscriptions.remove(connection, id);
            }
        }
    }
}
