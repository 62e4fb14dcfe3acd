//! What a server tells of its load and its clients. Lists come in pages, so that no turn is long.

use super::Server;
use crate::client::listing::{ClientStatus, SubscriptionStatus};
use crate::client::{Tally, Wires};
use crate::time::Tick;

/// About how many connections and subscriptions one page holds.
const PAGE: usize = 1024;

/// How full a server is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    /// Open connections.
    pub connections: usize,
    /// Their subscriptions.
    pub subscriptions: usize,
    /// The memory that waits for clients which are behind.
    pub pending_bytes: usize,
    /// The most that may wait.
    pub pending_limit: usize,
    /// The memory for what clients have begun to send.
    pub input_bytes: usize,
    /// The most that it may be.
    pub input_limit: usize,
}

impl Server {
    /// How full the server is.
    #[inline]
    pub fn load(&self) -> Load {
        Load {
            connections: self.connections.len(),
            subscriptions: self.subscriptions.len(),
            pending_bytes: self.outflow.total(),
            pending_limit: self.outflow.limit,
            input_bytes: self.inflow.total,
            input_limit: self.inflow.limit,
        }
    }

    /// What the server has counted.
    pub fn tally(&self) -> &Tally {
        &self.tally
    }

    /// The page of clients that begins at `start`, and where the next begins if there may be one.
    pub fn list_clients(
        &self,
        now: Tick,
        wires: &impl Wires,
        start: usize,
        with_patterns: bool,
    ) -> (Vec<ClientStatus>, Option<usize>) {
        let (mut page, mut work) = (Vec::new(), 0);
        for connection in self.connections.iter_from(start) {
            let (profile, outlet) = (&connection.profile, &connection.outlet);
            if work >= PAGE {
                return (page, Some(outlet.stream.index()));
            }
            let listed = connection.subscriptions.iter().take(if with_patterns { PAGE } else { 0 });
            let patterns: Vec<_> = listed.map(|id| self.pattern_text(*id)).collect();
            work += 1 + patterns.len();
            page.push(ClientStatus {
                cid: profile.id,
                protocol: if profile.is_websocket { "websocket" } else { "nats" }.to_owned(),
                ip: profile.address.ip(),
                port: profile.address.port(),
                tls: outlet.transport().is_some_and(|transport| transport.tls.is_some()),
                name: profile.name.to_string(),
                lang: profile.lang.to_string(),
                version: profile.version.to_string(),
                authorized_user: connection.account.iter().map(|it| it.name.as_str()).collect(),
                uptime_seconds: (now - profile.accepted_at).as_secs_f64(),
                idle_seconds: (now - connection.heard_at).as_secs_f64(),
                subscriptions: connection.subscriptions.len(),
                subscriptions_list: patterns,
                pending_bytes: outlet.pending().max(wires.unsent(outlet.stream)),
                total: connection.meter.total,
                per_second: connection.meter.per_second,
            });
        }
        (page, None)
    }

    /// As [`Server::list_clients`], for subscriptions.
    pub fn list_subscriptions(&mut self, start: usize) -> (Vec<SubscriptionStatus>, Option<usize>) {
        let end = self.subscriptions.all.end().min(start + PAGE);
        let page = (start as u32..end as u32).filter_map(|id| {
            let subscription = self.subscriptions.all.get(id)?;
            Some(SubscriptionStatus {
                cid: self.connections.get(subscription.stream)?.profile.id,
                subject: self.pattern_text(id),
                qgroup: String::from_utf8_lossy(self.subscriptions.queue(id)).into_owned(),
                sid: String::from_utf8_lossy(&subscription.sid).into_owned(),
                msgs: subscription.delivered,
            })
        });
        (page.collect(), (end == start + PAGE).then_some(end))
    }

    fn pattern_text(&self, id: u32) -> String {
        String::from_utf8_lossy(&self.subscriptions.pattern(id)).into_owned()
    }
}
