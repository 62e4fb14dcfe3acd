//! The part of the node that asks: it runs requests, and keeps the table fresh.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::address::Family;
use super::krpc::{CLOSEST, Message};
use super::operation::Operation;
use super::rpc::{Pending, Purpose, Rpc, Turn};
use super::shared::Sighting;
use super::table::{IDLE, LongId, Table};
use super::{Outcome, Request, Stats, Ticket};
use crate::health::Backoff;
use crate::time::Tick;

/// Requests beyond the first number wait their turn, and beyond the second are refused.
const MAX_RUNNING: usize = 64;
const MAX_WAITING: usize = 4096;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(5);
/// The stores are swept once in this time, a stripe in each turn.
const SWEEP_PERIOD: Duration = Duration::from_mins(1);
const PINGS_PER_ROUND: usize = 8;
/// Keeps a small network, where every search asks every node, within other clients' rate limits.
const CHORE_SPACING: Duration = Duration::from_millis(500);
const JOINS: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(1), 0.2);

/// An operation that the node runs for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Chore {
    Join,
    Other,
}

pub(super) struct Keeper {
    /// When [`Keeper::turn`] next has something to do.
    pub deadline: Tick,
    pub finished: VecDeque<(Ticket, Outcome)>,
    /// Whether the bootstrap names should be resolved afresh.
    pub wants_names: bool,
    rpc: Rpc,
    running: BTreeMap<Ticket, Operation>,
    waiting: VecDeque<(Ticket, Request)>,
    tickets: u64,
    bootstrap: Vec<SocketAddr>,
    chore: Option<(Ticket, Chore)>,
    next_chore: Tick,
    next_join: Tick,
    lonely_joins: u32,
    next_housekeeping: Tick,
    next_sweep: Tick,
    next_stripe: usize,
}

impl Keeper {
    pub fn new(mut rpc: Rpc, now: Tick) -> Self {
        rpc.shared.remembered.clone().into_iter().for_each(|contact| rpc.check(contact));
        Self {
            deadline: now,
            finished: VecDeque::new(),
            wants_names: false,
            running: BTreeMap::new(),
            waiting: VecDeque::new(),
            tickets: 0,
            bootstrap: Vec::new(),
            chore: None,
            // Nobody can reach a read-only node, so only its own requests need its table.
            next_chore: if rpc.shared.config.dht_read_only { Tick::NEVER } else { now },
            next_join: now,
            lonely_joins: 0,
            next_housekeeping: now + HOUSEKEEPING_INTERVAL,
            next_sweep: now,
            next_stripe: 0,
            rpc,
        }
    }

    pub fn set_bootstrap(&mut self, now: Tick, nodes: Vec<SocketAddr>) {
        if nodes != self.bootstrap {
            self.bootstrap = nodes;
            self.join_soon(now);
        }
    }

    pub fn start(&mut self, now: Tick, request: Request) -> Option<Ticket> {
        (self.waiting.len() < MAX_WAITING).then(|| {
            let ticket = self.ticket();
            self.waiting.push_back((ticket, request));
            self.deadline = now;
            ticket
        })
    }

    pub fn handle_sighting(&mut self, now: Tick, sighting: Sighting) {
        self.rpc.handle_sighting(now, sighting);
        if self.rpc.has_checks_to_send() {
            self.deadline = now;
        }
    }

    pub fn handle_answer(
        &mut self,
        now: Tick,
        from: SocketAddr,
        answer: &Message<'_>,
        stats: &mut Stats,
    ) {
        let Some(query) = self.rpc.handle_answer(now, from, answer, stats) else { return };
        self.deadline = now;
        if let Some(operation) = concerned(&mut self.running, &query) {
            operation.handle_answer(now, &query, answer, &mut self.rpc);
        }
        if std::mem::take(&mut self.rpc.moved) {
            self.join_soon(now);
        }
    }

    pub fn turn(&mut self, turn: &mut Turn<'_>) {
        let now = turn.now;
        while let Some(query) = self.rpc.poll_overdue(now, turn.stats) {
            if let Some(operation) = concerned(&mut self.running, &query) {
                operation.handle_overdue(now, &query);
            }
        }
        if now >= self.next_housekeeping {
            self.keep_house(now);
        }
        if now >= self.next_sweep {
            self.sweep_a_stripe(now);
        }
        if now >= self.next_chore && self.chore.is_none() {
            self.start_chore(now);
        }
        self.advance_operations(turn);
        self.rpc.send_checks(turn);
        self.rpc.publish();

        let wakes = self.running.values().map(|operation| operation.wake);
        let chore = if self.chore.is_none() { self.next_chore } else { Tick::NEVER };
        let has_room = self.running.len() < MAX_RUNNING && !self.waiting.is_empty();
        let own =
            if has_room { now } else { chore.min(self.next_housekeeping).min(self.next_sweep) };
        self.deadline = wakes.fold(own.min(self.rpc.next_timer()), Tick::min);
    }

    fn advance_operations(&mut self, turn: &mut Turn<'_>) {
        while self.running.len() < MAX_RUNNING
            && let Some((ticket, request)) = self.waiting.pop_front()
        {
            let operation = Operation::new(ticket, request, &mut self.rpc, turn.now);
            self.launch(ticket, operation);
        }
        let mut ended_chore = None;
        self.running.retain(|ticket, operation| {
            let outcome =
                (operation.wake <= turn.now).then(|| operation.advance(&mut self.rpc, turn));
            let Some(outcome) = outcome.flatten() else { return true };
            turn.stats.traffic.operations += 1;
            match self.chore.take_if(|(chore, _)| chore == ticket) {
                Some((_, chore)) => ended_chore = Some(chore),
                None => {
                    self.wants_names |= outcome.closest.is_empty();
                    self.finished.push_back((*ticket, outcome));
                }
            }
            false
        });
        if let Some(chore) = ended_chore {
            self.next_chore = turn.now + CHORE_SPACING;
            if chore == Chore::Join {
                self.joined(turn.now);
            }
        }
    }

    fn ticket(&mut self) -> Ticket {
        self.tickets += 1;
        Ticket(self.tickets)
    }

    fn launch(&mut self, ticket: Ticket, mut operation: Operation) {
        operation.seed(&self.rpc, &self.bootstrap);
        self.running.insert(ticket, operation);
    }

    fn is_lonely(&self) -> bool {
        self.rpc.tables.iter().all(|table| table.good().nth(CLOSEST - 1).is_none())
    }

    fn join_soon(&mut self, now: Tick) {
        (self.next_join, self.lonely_joins, self.deadline) = (now, 0, now);
        if self.next_chore != Tick::NEVER {
            self.next_chore = now;
        }
    }

    /// Starts the most pressing of: a search for our own id, a bucket's refresh, and a challenge.
    fn start_chore(&mut self, now: Tick) {
        let ticket = self.ticket();
        let rpc = &mut self.rpc;
        let own_ids = rpc.tables.each_ref().map(Table::own_id);
        let offers = || rpc.tables.iter().flat_map(Table::good);
        let offer =
            offers().find(|entry| entry.long_id == LongId::Offered).map(|entry| entry.contact);
        let (chore, operation) = if now >= self.next_join {
            self.next_join = now + IDLE;
            (Chore::Join, Operation::explore(ticket, own_ids, rpc, now))
        } else if let Some(bits) =
            rpc.tables.iter_mut().find_map(|table| table.take_due_refresh(now))
        {
            let targets = own_ids.map(|id| id.random_sharing(bits, &mut rpc.rng));
            (Chore::Other, Operation::explore(ticket, targets, rpc, now))
        } else if let Some(contact) = offer.filter(|_| rpc.shared.config.dht_dual_id) {
            rpc.tables[Family::of(contact.address)].note_long_id(contact, LongId::Unproven);
            (Chore::Other, Operation::new(ticket, Request::Ping(contact.address), rpc, now))
        } else {
            self.next_chore = self.next_join.min(self.next_housekeeping);
            return;
        };
        self.chore = Some((ticket, chore));
        self.launch(ticket, operation);
    }

    fn joined(&mut self, now: Tick) {
        self.rpc.tables.iter_mut().for_each(|table| table.refresh_sparse_buckets(now));
        if self.is_lonely() {
            let retry = now + JOINS.delay(self.lonely_joins, &mut self.rpc.rng);
            self.next_join = self.next_join.min(retry);
            self.lonely_joins = self.lonely_joins.saturating_add(1);
            self.wants_names = true;
        } else {
            self.lonely_joins = 0;
        }
    }

    fn keep_house(&mut self, now: Tick) {
        self.next_housekeeping = now + HOUSEKEEPING_INTERVAL;
        for family in Family::BOTH {
            for contact in self.rpc.tables[family].due_pings(now, PINGS_PER_ROUND) {
                self.rpc.check(contact);
            }
        }
        if self.lonely_joins == 0 && self.chore.is_none() && self.is_lonely() {
            self.join_soon(now);
        }
    }

    fn sweep_a_stripe(&mut self, now: Tick) {
        let (swarms, items) = (&self.rpc.shared.swarms, &self.rpc.shared.items);
        match self.next_stripe.checked_sub(swarms.stripes()) {
            None => swarms.sweep(self.next_stripe, now),
            Some(stripe) => items.sweep(stripe, now),
        }
        let stripes = swarms.stripes() + items.stripes();
        self.next_stripe = (self.next_stripe + 1) % stripes;
        self.next_sweep = now + SWEEP_PERIOD / stripes as u32;
    }
}

fn concerned<'a>(
    running: &'a mut BTreeMap<Ticket, Operation>,
    query: &Pending,
) -> Option<&'a mut Operation> {
    match query.purpose {
        Purpose::Search(ticket) | Purpose::Write(ticket) => running.get_mut(&ticket),
        Purpose::Check => None,
    }
}
