//! Writes each message to the subscriptions that it matches.

use super::Server;
use crate::client::connection::End;
use crate::client::outlet::Pressure;
use crate::client::{Wires, text};
use crate::gossip::Message;
use crate::io::StreamId;
use crate::time::Tick;

/// Up to this size, a message is joined to the end of its line once, and copied out in one piece.
const SMALL: usize = 256;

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
        let route = &self.subscriptions.route;
        let is_small = message.size() <= SMALL;
        let (mut tail_has_headers, mut is_held, mut needs_tidying) = (None, false, false);
        for &id in &route.targets {
            let subscription = &mut self.subscriptions.all[id as usize];
            let connection = self.connections.get(subscription.stream);
            let Some(connection) = connection.filter(|_| audience.includes(subscription.stream))
            else {
                continue;
            };
            let headers = if connection.has_headers { message.headers } else { &[] };
            let has_headers = !headers.is_empty();
            let append_body = |out: &mut Vec<u8>| {
                if has_headers {
                    out.extend_from_slice(headers);
                }
                out.extend_from_slice(message.payload);
                out.extend_from_slice(b"\r\n");
            };
            if tail_has_headers.replace(has_headers) != Some(has_headers) {
                self.tail.clear();
                text::write_lengths(
                    message.reply,
                    headers.len(),
                    message.payload.len(),
                    &mut self.tail,
                );
                if is_small {
                    append_body(&mut self.tail);
                }
            }
            let (head, tail) = (&route.head[usize::from(!has_headers)..], &self.tail);
            let size = headers.len() + message.payload.len();
            let len = head.len() + subscription.sid.len() + tail.len();
            let len = if is_small { len } else { len + size + 2 };
            let pressure = if connection.is_overflowing {
                Pressure::Overflow
            } else {
                connection.outlet.write(now, &mut self.budget, wires, len, |out| {
                    out.reserve(len);
                    out.extend_from_slice(head);
                    out.extend_from_slice(&subscription.sid);
                    out.extend_from_slice(tail);
                    if !is_small {
                        append_body(out);
                    }
                })
            };
            subscription.delivered += 1;
            self.tally.traffic.delivered_messages += 1;
            self.tally.traffic.delivered_bytes += size as u64;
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
