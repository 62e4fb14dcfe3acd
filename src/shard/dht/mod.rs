//! Drives a shard's part of the DHT, and runs a DHT node that has no relay around it.

mod signer;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::{Clock, Context, Names, Service, ShardReport};
use crate::counters::Counters;
use crate::dht::{Engine, Outcome, Request, Shared, Ticket};
use crate::io::{Driver, Event, Outbox, SocketId, Waker};
use crate::time::Tick;
pub(crate) use signer::Signer;

const MAX_ORDERS: usize = 4096;
/// How long the first requests wait for a bootstrap name to resolve.
const NAME_PATIENCE: Duration = Duration::from_secs(5);

/// A request from another thread. It is answered with `None` if too many are waiting.
pub(crate) struct Order {
    pub request: Request,
    pub answer: SyncSender<Option<Outcome>>,
}

/// What only the keeper's shard has.
struct Desk {
    shared: Arc<Shared>,
    orders: Receiver<Order>,
    started: HashMap<Ticket, SyncSender<Option<Outcome>>>,
    bootstrap: Names,
    /// No order is taken before this, unless a name resolves first.
    opens: Tick,
    /// Whether everyone who could send an order is gone.
    is_abandoned: bool,
}

pub(crate) struct DhtService {
    engine: Engine,
    desk: Option<Desk>,
    keeper: Waker,
    signer: Option<Signer>,
}

impl DhtService {
    /// The service of a shard that only answers. `keeper` wakes the one that also asks.
    pub fn new(shared: Arc<Shared>, keeper: Waker) -> Self {
        Self { engine: Engine::new(shared, rand::random()), desk: None, keeper, signer: None }
    }

    /// The service of the keeper's shard, and where it takes orders.
    pub fn keeper(
        shared: Arc<Shared>,
        sockets: [SocketId; 2],
        bootstrap: Names,
        keeper: Waker,
    ) -> (Self, SyncSender<Order>) {
        let (sender, orders) = mpsc::sync_channel(MAX_ORDERS);
        let engine = Engine::keeper(shared.clone(), sockets, Tick::ZERO, rand::random());
        let (started, opens) = (HashMap::new(), Tick::ZERO + NAME_PATIENCE);
        let desk = Desk { shared, orders, started, bootstrap, opens, is_abandoned: false };
        (Self { engine, desk: Some(desk), keeper, signer: None }, sender)
    }

    /// Leaves signatures to `signer`, for a shard that also forwards messages.
    pub fn with_signer(self, signer: Signer) -> Self {
        Self { signer: Some(signer), ..self }
    }

    /// Runs the keeper on the calling thread, until nobody is left to give it orders.
    pub fn run_alone(mut self, mut driver: Driver) -> std::io::Result<()> {
        let clock = Clock(Instant::now());
        let mut outbox = Outbox::new(super::OUTBOX_BYTES, super::OUTBOX_TRAINS);
        loop {
            let now = clock.now();
            driver.dispatch(|event, _| self.receive(now, event, &mut outbox));
            let next = self.work(now, &mut outbox);
            if self.desk.as_ref().is_none_or(|desk| desk.is_abandoned) {
                return Ok(());
            }
            driver.wait(&mut outbox, next - now)?;
        }
    }

    #[inline]
    fn receive(&mut self, now: Tick, event: Event<'_>, outbox: &mut Outbox) {
        if let Event::Datagrams { socket, from, segment_size, bytes } = event {
            for datagram in bytes.chunks(segment_size) {
                let signer = self.signer.as_mut();
                let defer = signer.map(|signer| || signer.submit(now, socket, from, datagram));
                self.engine.handle_or_defer(now, (socket, from), datagram, outbox, defer);
            }
        }
    }

    fn work(&mut self, now: Tick, outbox: &mut Outbox) -> Tick {
        let Self { engine, desk, keeper, signer } = self;
        if let Some(signer) = signer {
            signer.send_replies(outbox);
        }
        let Some(desk) = desk else {
            if engine.poll_mailed() {
                keeper.wake();
            }
            return Tick::NEVER;
        };
        if let Some(names) = desk.bootstrap.poll_change() {
            if names.is_empty() || names.iter().any(|addresses| !addresses.is_empty()) {
                desk.opens = now;
            }
            engine.set_bootstrap(now, names.concat());
        }
        if now >= desk.opens {
            desk.take_orders(now, engine);
        }
        let next = engine.turn(now, outbox);
        while let Some((ticket, outcome)) = engine.poll_outcome() {
            if let Some(answer) = desk.started.remove(&ticket) {
                // The channel has room for this one answer, and the caller may be gone.
                let _ = answer.try_send(Some(outcome));
            }
        }
        if engine.poll_wants_names() {
            desk.bootstrap.refresh();
        }
        if now < desk.opens { next.min(desk.opens) } else { next }
    }
}

impl Desk {
    fn take_orders(&mut self, now: Tick, engine: &mut Engine) {
        loop {
            match self.orders.try_recv() {
                Ok(Order { request, answer }) => match engine.start(now, request) {
                    Some(ticket) => drop(self.started.insert(ticket, answer)),
                    None => drop(answer.try_send(None)),
                },
                Err(reason) => return self.is_abandoned = reason == TryRecvError::Disconnected,
            }
        }
    }
}

impl Service for DhtService {
    fn handle_io(&mut self, cx: &mut Context<'_>, event: Event<'_>) {
        self.receive(cx.now, event, cx.outbox);
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Tick {
        self.work(cx.now, cx.outbox)
    }

    fn report(&self, _now: Tick, report: &mut ShardReport) {
        self.engine.stats().read_into(&mut report.counts);
        self.signer.iter().for_each(|signer| signer.read_into(&mut report.counts));
        let Some(desk) = &self.desk else { return };
        let status = desk.shared.status();
        let contacts = status.tables.iter().map(|table| table.contacts).sum();
        for (name, help, value) in [
            ("dht_contacts", "Good contacts in the DHT's routing tables.", contacts),
            (
                "dht_info_hashes",
                "Infohashes that the DHT node holds peers for.",
                status.info_hashes,
            ),
            ("dht_peer_bytes", "Memory charged to announced peers.", status.peer_bytes),
            ("dht_items", "Items that the DHT node holds.", status.items),
            ("dht_item_bytes", "Memory charged to stored items.", status.item_bytes),
        ] {
            report.add_gauge(name, help, value as f64);
        }
        report.add_queue("dht_requests", desk.started.len(), MAX_ORDERS);
        let details = serde_json::to_value(status).expect("a status is plain data");
        report.services.insert("dht".to_owned(), details);
    }
}
