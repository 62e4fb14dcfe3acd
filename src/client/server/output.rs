//! Feeds the clients that are behind, and cuts off the worst when together they hold too much.

use std::time::Duration;

use super::Server;
use crate::client::Wires;
use crate::client::end::End;
use crate::client::outlet::Pressure;
use crate::io::StreamId;
use crate::time::Tick;

/// How long a connection that has ended may take over its backlog.
const LINGER: Duration = Duration::from_secs(10);

impl Server {
    /// Queues whole protocol lines for a client.
    pub(super) fn say(&mut self, now: Tick, wires: &mut impl Wires, stream: StreamId, lines: &str) {
        let Some(connection) = self.connections.get(stream) else { return };
        let append = |queue: &mut Vec<u8>| queue.extend_from_slice(lines.as_bytes());
        let pressure =
            connection.outlet.write(now, &mut self.outflow, wires, (1, lines.len()), append, None);
        if pressure == Pressure::Overflow {
            self.end(wires, stream, End::SlowConsumer);
        }
    }

    /// Returns when the next turn is due.
    pub(super) fn feed_subscribers(&mut self, now: Tick, wires: &mut impl Wires) -> Tick {
        let (mut held_until, mut behind, mut served) = (Tick::NEVER, 0, 0);
        let flow = &mut self.outflow;
        std::mem::swap(&mut self.in_hand, &mut flow.watched);
        for stream in self.in_hand.drain(..) {
            let had_allowance = flow.allowance > 0;
            if let Some(connection) = self.connections.get(stream) {
                let outlet = &mut connection.outlet;
                held_until = held_until.min(outlet.feed(now, flow, wires).unwrap_or(Tick::NEVER));
                behind += usize::from(outlet.has_backlog() && !connection.subscriptions.is_empty());
            } else if let Some((outlet, deadline)) = self.closing.get_mut(&stream) {
                *deadline = (now + LINGER).min(*deadline);
                outlet.feed(now, flow, wires);
                if !outlet.has_backlog() || *deadline <= now {
                    let (outlet, _) = self.closing.remove(&stream).expect("it was just found");
                    outlet.close(flow, wires, false);
                }
            }
            served = if had_allowance { flow.watched.len() } else { served };
        }
        // Those who got nothing in this turn come first in the next.
        flow.watched.rotate_left(served);
        let is_held = held_until != Tick::NEVER;
        flow.pacer.end_turn(is_held, self.subscriptions.owners > behind);
        // The publishers and deliveries that were held back need another turn.
        let is_released = std::mem::replace(&mut flow.is_held, is_held) && !is_held;
        let has_more = is_released || flow.allowance == 0 || flow.has_streaming;
        let has_more = std::mem::take(&mut flow.copied).is_spent() || has_more;
        let next = if has_more { now } else { held_until };
        if flow.total() > flow.limit {
            self.shed(wires);
        }
        next
    }

    /// Cuts off those who are furthest behind, until the rest fit.
    #[cold]
    fn shed(&mut self, wires: &mut impl Wires) {
        for (_, (outlet, _)) in self.closing.drain() {
            outlet.close(&mut self.outflow, wires, true);
        }
        let pending = |&stream| Some((self.connections.get(stream)?.outlet.pending(), stream));
        let mut worst_last: Vec<_> = self.outflow.watched.iter().filter_map(pending).collect();
        worst_last.sort_unstable();
        while self.outflow.total() > self.outflow.limit
            && let Some((_, stream)) = worst_last.pop()
        {
            self.end(wires, stream, End::SlowConsumer);
        }
    }
}
