//! Writes each message to the subscriptions that it matches.

use smallvec::SmallVec;

use super::Server;
use crate::client::Wires;
use crate::client::backlog::Tail;
use crate::client::end::End;
use crate::client::group::{Extent, MAX_GROUP};
use crate::client::outlet::Pressure;
use crate::client::text::{self, Headers};
use crate::gossip::Message;
use crate::io::StreamId;
use crate::time::Tick;

/// A message is held once for all its subscribers if it is this long,
const SHARED_LEN: usize = 4 << 10;
/// and the further copies would be this long together.
const SHARED_COPIES_LEN: usize = 128 << 10;

/// Which connections a message is for.
#[derive(Clone, Copy)]
pub(super) enum Audience {
    All,
    AllBut(StreamId),
    Only(StreamId),
    /// One subscription in a queue group, in place of the route's plain ones.
    Member(u32),
}

impl Audience {
    #[inline]
    pub fn includes(self, stream: StreamId) -> bool {
        match self {
            Self::All | Self::Member(_) => true,
            Self::AllBut(other) => stream != other,
            Self::Only(only) => stream == only,
        }
    }
}

impl Server {
    /// Delivers messages that were published elsewhere, except those that the protocol cannot carry.
    #[inline]
    pub fn handle_messages<'a>(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        messages: impl IntoIterator<Item = Message<'a>>,
    ) {
        let (mut group, mut extent) = (SmallVec::<[_; MAX_GROUP]>::new(), Extent::default());
        for message in messages {
            let (subject, connections) = (message.subject, &mut self.connections);
            let joins = group.last().is_some_and(|last: &Message<'_>| {
                !extent.is_full(self.subscriptions.route.targets.len())
                    && (std::ptr::eq(last.subject, subject)
                        || self.subscriptions.shares_route(subject, connections))
            });
            if !joins && !group.is_empty() {
                self.deliver(now, wires, &group, std::mem::take(&mut extent));
                group.clear();
            }
            let is_routed = joins || self.subscriptions.resolve(subject, &mut self.connections);
            if is_routed && self.subscriptions.route.targets.is_empty() {
                continue;
            }
            if is_routed && text::is_fit(&message) {
                extent.add(&message);
                group.push(message);
            } else {
                self.tally.drops.unfit_message += 1;
            }
        }
        if !group.is_empty() {
            self.deliver(now, wires, &group, extent);
        }
    }

    #[inline]
    fn deliver(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        group: &[Message<'_>],
        extent: Extent,
    ) {
        self.outflow.copied.for_cluster +=
            extent.copies_len(self.subscriptions.route.targets.len());
        self.fan_out(now, wires, group, extent, Audience::All);
    }

    /// Sends a group along the route that was resolved last. True means that one of its
    /// subscribers wants publishers to wait.
    pub(super) fn fan_out(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        group: &[Message<'_>],
        extent: Extent,
        audience: Audience,
    ) -> bool {
        let targets = match &audience {
            Audience::Member(id) => std::slice::from_ref(id),
            _ => &self.subscriptions.route.targets,
        };
        let copies = targets.len().saturating_sub(1);
        let is_large = |size: usize| size >= SHARED_LEN && size * copies >= SHARED_COPIES_LEN;
        let has_large = is_large(extent.size) && group.iter().any(|it| is_large(it.size()));
        if (has_large || self.subscriptions.route.has_overlap) && group.len() > 1 {
            return self.fan_out_singly(now, wires, group, audience);
        }
        let body = has_large
            .then(|| self.outflow.bodies.share(&[group[0].headers, group[0].payload, b"\r\n"]));
        let (mut is_held, mut needs_tidying) = (false, false);
        let is_stencilled = copies > 0 && extent.suits_stencil();
        self.stencil.clear();
        for &id in targets {
            let subscription = &mut self.subscriptions.all[id];
            let connection = self.connections.get(subscription.stream);
            let Some(connection) = connection.filter(|_| audience.includes(subscription.stream))
            else {
                continue;
            };
            let wanted = subscription.limit - subscription.delivered;
            let (messages, extent) = match group.get(..wanted as usize) {
                Some(start) => (start, Extent::of(start)),
                None => (group, extent),
            };
            let (sid, style) = (&subscription.sid[..], connection.headers);
            let (outlet, flow) = (&mut connection.outlet, &mut self.outflow);
            let size = (extent.count, extent.len_for(sid));
            let pressure = if connection.is_overflowing {
                Pressure::Overflow
            } else if let Some(body) = &body {
                let message = &group[0];
                let skipped = if style == Headers::AsSent { 0 } else { message.headers.len() };
                let append = |out: &mut Vec<u8>| _ = text::write_head(message, sid, style, out);
                let tail = Some(Tail(body.clone(), skipped));
                outlet.write(now, flow, wires, (1, size.1 - extent.size), append, tail)
            } else {
                let append = |out: &mut Vec<u8>| {
                    if is_stencilled {
                        return self.stencil.write(messages, sid, style, out);
                    }
                    for message in messages {
                        text::write_delivery(message, sid, style, out);
                    }
                };
                outlet.write(now, flow, wires, size, append, None)
            };
            if let Some(responses) = &mut connection.responses {
                let requests = messages.iter().filter(|message| !message.reply.is_empty());
                requests.for_each(|request| responses.expect(now, request.reply));
            }
            connection.meter.total.out_msgs += extent.count as u64;
            connection.meter.total.out_bytes += extent.size as u64;
            let count = extent.count as u64;
            subscription.delivered += count;
            self.tally.traffic.delivered_messages += count;
            self.tally.traffic.delivered_bytes += extent.size as u64;
            is_held |= pressure == Pressure::Holding;
            needs_tidying |= subscription.delivered == subscription.limit;
            if pressure == Pressure::Overflow {
                self.tally.drops.slow_consumer += count;
                (connection.is_overflowing, needs_tidying) = (true, true);
            }
        }
        if needs_tidying {
            let targets = targets.to_vec();
            self.tidy(wires, targets);
        }
        is_held
    }

    /// For large messages, and so that a connection gets a message for all its subscriptions before it gets the next.
    fn fan_out_singly(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        group: &[Message<'_>],
        audience: Audience,
    ) -> bool {
        group.chunks(1).fold(false, |is_held, one| {
            self.subscriptions.resolve(one[0].subject, &mut self.connections);
            self.fan_out(now, wires, one, Extent::of(one), audience) | is_held
        })
    }

    /// Removes those of these subscriptions that have had their fill, and their slow consumers.
    #[cold]
    fn tidy(&mut self, wires: &mut impl Wires, targets: Vec<u32>) {
        for id in targets {
            let Some(subscription) = self.subscriptions.all.get(id) else { continue };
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
