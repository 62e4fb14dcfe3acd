//! One shard's part of a DHT node.

use std::net::SocketAddr;
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand_chacha::ChaCha8Rng;

use super::keeper::Keeper;
use super::krpc::{Kind, MAX_DATAGRAM, Message};
use super::rpc::{Rpc, Turn};
use super::server::Server;
use super::shared::Forwarded;
use super::{Outcome, Request, Shared, Stats, Ticket};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

/// The state machine that a shard drives.
///
/// Every shard answers queries. One of them, the keeper, also asks: it alone writes the table, and
/// the others pass it the answers that reach them. Feed it with [`Engine::handle_datagram`], then
/// call [`Engine::turn`], and again by the time that this returns.
pub struct Engine {
    shared: Arc<Shared>,
    server: Server,
    keeper: Option<Box<Keeper>>,
    has_mailed: bool,
    stats: Stats,
}

impl Engine {
    /// An engine that only answers.
    pub fn new(shared: Arc<Shared>, seed: u64) -> Self {
        let server = Server::new(shared.clone(), SmallRng::seed_from_u64(seed));
        Self { shared, server, keeper: None, has_mailed: false, stats: Stats::default() }
    }

    /// The keeper, which asks through `sockets`: one for IPv4 and one for IPv6, or the same twice.
    /// Its transaction ids are as hard to guess as `seed` is.
    pub fn keeper(shared: Arc<Shared>, sockets: [SocketId; 2], now: Tick, seed: [u8; 32]) -> Self {
        let mut rng = ChaCha8Rng::from_seed(seed);
        let engine = Self::new(shared.clone(), rand::Rng::next_u64(&mut rng));
        let keeper = Keeper::new(Rpc::new(shared, sockets, now, rng), now);
        Self { keeper: Some(Box::new(keeper)), ..engine }
    }

    /// Takes one datagram, and writes the reply if it is a query.
    pub fn handle_datagram(
        &mut self,
        now: Tick,
        socket: SocketId,
        from: SocketAddr,
        datagram: &[u8],
        outbox: &mut Outbox,
    ) {
        self.handle_or_defer(now, (socket, from), datagram, outbox, None::<fn()>);
    }

    /// As [`Engine::handle_datagram`]. But a query that needs a signature made or checked, which costs
    /// as much as dozens of others, is left to `defer` if there is one.
    #[inline]
    pub fn handle_or_defer(
        &mut self,
        now: Tick,
        (socket, from): (SocketId, SocketAddr),
        datagram: &[u8],
        outbox: &mut Outbox,
        defer: Option<impl FnOnce()>,
    ) {
        let stats = &mut self.stats;
        let parsed = Message::parse(datagram);
        let Ok(message) = &parsed else {
            stats.drops.malformed += 1;
            return;
        };
        if message.kind != Kind::Query {
            return match &mut self.keeper {
                Some(keeper) => keeper.handle_answer(now, from, message, stats),
                None => self.forward(from, datagram),
            };
        }
        if let Some(defer) = defer
            && (message.body.challenge.is_some() || message.body.signature.is_some())
        {
            return defer();
        }
        let sighting = self.server.handle_query(now, (socket, from), message, outbox, stats);
        match (sighting, &mut self.keeper, &self.shared.mailbox) {
            (Some(sighting), Some(keeper), _) => keeper.handle_sighting(now, sighting),
            // The asker has its answer, and will be seen again if this one does not fit.
            (Some(sighting), None, Some(mail)) => {
                self.has_mailed |= mail.sightings.push(sighting).is_ok()
            }
            _ => {}
        }
    }

    #[inline(never)]
    fn forward(&mut self, from: SocketAddr, datagram: &[u8]) {
        let mut answer = Forwarded { from, len: datagram.len(), bytes: [0; MAX_DATAGRAM] };
        answer.bytes[..datagram.len()].copy_from_slice(datagram);
        let mailed =
            self.shared.mailbox.as_ref().is_some_and(|mail| mail.replies.push(answer).is_ok());
        self.has_mailed |= mailed;
        self.stats.drops.queue_full += u64::from(!mailed);
    }

    /// Whether the keeper's shard should be woken, for something that this one has passed it.
    #[inline]
    pub fn poll_mailed(&mut self) -> bool {
        std::mem::take(&mut self.has_mailed)
    }

    /// Reads the mail, runs the timers and sends what is due. Returns when to call it again.
    #[inline]
    pub fn turn(&mut self, now: Tick, outbox: &mut Outbox) -> Tick {
        let Some(keeper) = &mut self.keeper else { return Tick::NEVER };
        if let Some(mail) = &self.shared.mailbox {
            // Only what is there now, so that no flood can hold the shard in this loop.
            for sighting in (0..mail.sightings.len()).map_while(|_| mail.sightings.pop()) {
                keeper.handle_sighting(now, sighting);
            }
            for answer in (0..mail.replies.len()).map_while(|_| mail.replies.pop()) {
                if let Ok(message) = Message::parse(&answer.bytes[..answer.len]) {
                    keeper.handle_answer(now, answer.from, &message, &mut self.stats);
                }
            }
        }
        if now >= keeper.deadline {
            keeper.turn(&mut Turn { now, outbox, stats: &mut self.stats });
        }
        keeper.deadline
    }

    /// Names the nodes to join through.
    pub fn set_bootstrap(&mut self, now: Tick, nodes: Vec<SocketAddr>) {
        if let Some(keeper) = &mut self.keeper {
            keeper.set_bootstrap(now, nodes);
        }
    }

    /// Whether the names of those nodes should be resolved afresh.
    #[inline]
    pub fn poll_wants_names(&mut self) -> bool {
        self.keeper.as_mut().is_some_and(|keeper| std::mem::take(&mut keeper.wants_names))
    }

    /// Takes on a request, unless too many are waiting or this is not the keeper.
    pub fn start(&mut self, now: Tick, request: Request) -> Option<Ticket> {
        self.keeper.as_mut()?.start(now, request)
    }

    /// The next request that has finished.
    #[inline]
    pub fn poll_outcome(&mut self) -> Option<(Ticket, Outcome)> {
        self.keeper.as_mut()?.finished.pop_front()
    }

    /// What this shard has counted.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }
}
