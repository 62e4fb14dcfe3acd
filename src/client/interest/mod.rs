//! Interest: which shards of which nodes have subscribers for what. Queue groups and the status
//! "no responders" rest on it.
//!
//! Each shard has a [`Dispatcher`], and all are equals, on one node or many. They talk through entries
//! of the shared state ([`entry`]), which may be late by any amount. So what must be exact does not
//! depend on when they come:
//!
//! | Rule | Kept by |
//! |---|---|
//! | A job is done once | Only its publisher names a pool ([`routing`]), and only that pool may name another |
//! | No job is lost for want of a member | A member that is not named claims it ([`claims`]) |
//! | A stop loses nothing, and a crash is counted | Both ends count jobs ([`accounts`]) |
//! | A 503 is true | Every shard has said so ([`roll_call`]) |

mod accounts;
mod announcer;
mod answers;
mod censor;
mod changes;
mod claims;
mod counters;
mod deliver;
mod departure;
mod directory;
mod entry;
mod ids;
mod job;
mod listeners;
mod nodes;
mod outbox;
mod publish;
mod roll_call;
mod roster;
mod routing;
#[cfg(test)]
mod tests;

use std::time::Duration;

use accounts::{Loss, Received, Sent};
use announcer::Announcer;
use answers::Answers;
pub(crate) use censor::censor;
use changes::Deferred;
use claims::{Claims, Grants};
use counters::{Drops, Work};
pub use deliver::without_hidden;
use departure::Departure;
use directory::Directory;
use entry::Topic;
use ids::ShardId;
pub use ids::{GroupId, Wheel, any_listener};
pub use job::Offer;
use listeners::Listeners;
use nodes::Nodes;
use outbox::Outbox;
pub use publish::{Publication, Published};
use roll_call::{Question, RollCall};
pub use roster::{Enrolment, Roster};
pub use routing::{as_repeat, is_hidden};

use crate::counters::{Count, Counters};
use crate::gossip::state::{Wake, Watcher};
use crate::gossip::{Event, Filter, Profile, State};
use crate::time::Tick;

/// The header block that tells a requester that nobody has heard it.
pub const NO_RESPONDERS: &[u8] = b"NATS/1.0 503\r\n\r\n";
/// The service number under which a shard announces its plain subscribers.
const LISTENERS: u8 = u8::MAX;
/// Calls and answers are spaced by this much for each shard that they reach, so that their cost to
/// a node does not grow with the cluster.
const PACE_PER_SHARD: Duration = Duration::from_micros(100);
const MIN_PACE: Duration = Duration::from_millis(2);
/// Receipts are spaced by this many times as much.
const RECEIPT_PACES: u32 = 50;
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// The subscribers of a shard, in services numbered from zero to seven.
pub trait Subscribers {
    /// Gives a job to one member in a service. False means that there is none who may have it.
    fn deliver(&mut self, service: u8, offer: &Offer<'_>) -> bool;
    /// The pattern of some subscription that gets `subject`, in `group` if one is given. `services`
    /// has a bit for each that is to be asked.
    fn listener(&mut self, subject: &[u8], services: u8, group: Option<GroupId>)
    -> Option<Vec<u8>>;
    /// Tells a requester that nobody has heard it.
    fn tell_unheard(&mut self, service: u8, token: u64, reply: &[u8]);
    /// Whether all have finished their part of a drain.
    fn is_drained(&self) -> bool;
}

/// What a shard is among those of its node.
pub struct Seat {
    /// A random number that they share.
    pub life: u64,
    /// Its number.
    pub shard: usize,
    /// How many they are.
    pub shards: usize,
}

/// What holds for a shard's whole life.
struct Identity {
    id: ShardId,
    shards: u8,
    cluster: String,
    import: Filter,
}

/// When each kind of entry may next be written.
#[derive(Default)]
struct Timers {
    answers: Tick,
    receipts: Tick,
    /// Until when a shard that stops may be waiting for receipts.
    haste: Tick,
    sweep: Tick,
    /// When a turn next has anything to do. Input sets it to zero.
    turn: Tick,
}

/// One shard's part in queue groups and requests.
///
/// A driver passes each publication through [`plan`](Self::plan) and [`commit`](Self::commit), and each
/// delivery through [`handle_run`](Self::handle_run).
/// It ends each turn with [`sync`](Self::sync) for each service,
/// [`turn`](Self::turn) and [`poll_publish`](Self::poll_publish).
pub struct Dispatcher {
    own: Identity,
    watcher: Watcher,
    announcer: Announcer,
    nodes: Nodes,
    directory: Directory,
    listeners: Listeners,
    routed: publish::Scratch,
    outbox: Outbox,
    sent: Sent,
    received: Received,
    claims: Claims,
    grants: Grants,
    roll_call: RollCall,
    answers: Answers,
    deferred: Deferred,
    departure: Departure,
    timers: Timers,
    /// Whether the node has joined its cluster.
    is_ready: bool,
    /// The services whose pages have yet to say that the node is stopping, or what it now imports.
    stale_services: u8,
    work: Work,
    drops: Drops,
}

impl Dispatcher {
    /// Other threads call `wake` when it needs a turn.
    pub fn new(state: &State, profile: &Profile, seat: Seat, wake: Wake) -> Self {
        let id = ShardId::new(seat.life, seat.shard as u8);
        let import = Filter::of_imports(&profile.config.import);
        let (shards, cluster) = (seat.shards as u8, profile.config.cluster.clone());
        Self {
            own: Identity { id, shards, cluster, import },
            watcher: state.watch(wake),
            announcer: Announcer::new(state.clone(), id, profile.wants.clone()),
            nodes: Nodes::new(profile.identity.id()),
            directory: Directory::new(id),
            listeners: Listeners::new(seat.shards),
            routed: publish::Scratch::new(seat.life.rotate_left(8 * seat.shard as u32)),
            outbox: Outbox::default(),
            sent: Sent::default(),
            received: Received::default(),
            claims: Claims::default(),
            grants: Grants::default(),
            roll_call: RollCall::default(),
            answers: Answers::default(),
            deferred: Deferred::default(),
            departure: Departure::default(),
            timers: Timers::default(),
            is_ready: false,
            stale_services: 0,
            work: Work::default(),
            drops: Drops::default(),
        }
    }

    /// Takes the changes to a service's groups. They hold on this shard from now on.
    #[inline]
    pub fn sync(&mut self, now: Tick, service: u8, roster: &mut Roster) {
        if self.stale_services & (1 << service) != 0 {
            self.stale_services ^= 1 << service;
            roster.touch_all();
        }
        if roster.is_changed() {
            if roster.take_lost_subscriber() && self.listeners.doubt() {
                self.timers.turn = Tick::ZERO;
            }
            while let Some(page) = roster.poll_page() {
                self.take_page(service, page);
                self.departure.expect_jobs(now);
            }
        }
    }

    fn take_page(&mut self, service: u8, (number, mut lines): (u64, Vec<u8>)) {
        let mut page = Vec::new();
        directory::put_head(self.departure.has_begun(), &self.own.import, &mut page);
        page.append(&mut lines);
        if service != LISTENERS {
            self.directory.set_page(self.nodes.own, self.own.id.pool(service), number, &page);
        }
        self.announcer.push_page(Topic::Page { service, number }, page);
        self.timers.turn = Tick::ZERO;
    }

    /// Whether all that was synced holds on every shard of this node, and is on its way to the others.
    /// If not, a turn follows when it does. With `insists` it always does, whatever the rate.
    pub fn announce(&mut self, now: Tick, insists: bool) -> bool {
        self.announcer.flush(now, insists)
    }

    /// Takes an event of one of the shard's lanes.
    pub fn handle_lane_event(&mut self, event: &Event) {
        let (Event::Up(peer) | Event::Down(peer, _)) = event else { return };
        self.nodes.note_link(peer.id, matches!(event, Event::Up(_)));
        self.timers.turn = Tick::ZERO;
    }

    /// Whether the shard must be given all deliveries, subscribers or not.
    #[inline]
    pub fn is_subscribed(&self, now: Tick) -> bool {
        self.directory.has_own_groups() || self.departure.expects_jobs(now)
    }

    /// Does what is due, and returns when it next needs a turn. `is_ready` says that the node has
    /// joined its cluster, and `owns` that a stream is published by this shard.
    #[inline]
    pub fn turn(
        &mut self,
        now: Tick,
        is_ready: bool,
        owns: impl Fn(u64) -> bool,
        subscribers: &mut impl Subscribers,
    ) -> Tick {
        self.refresh(now);
        let is_news = std::mem::replace(&mut self.is_ready, is_ready) != is_ready;
        if is_news || self.timers.turn <= now || self.departure.has_begun() {
            let next = [
                self.run_deferred(now, owns),
                self.settle_claims(now, subscribers),
                self.call_roll(now, subscribers),
                self.answer_calls(now, subscribers),
                self.write_receipts(now),
                self.listeners.review(now, subscribers),
            ];
            while let Some(page) = self.listeners.roster.poll_page() {
                self.take_page(LISTENERS, page);
            }
            self.announcer.flush(now, false);
            self.timers.turn = next.into_iter().fold(self.announcer.deadline(), Tick::min);
        }
        self.timers.turn
    }

    fn pace(&self) -> Duration {
        MIN_PACE.max(PACE_PER_SHARD * self.nodes.known() as u32 * u32::from(self.own.shards))
    }

    /// Says farewell if there are jobs to account for, and returns whether it has.
    fn take_leave(&mut self, now: Tick, subscribers: &impl Subscribers) -> bool {
        let has_accounts = self.is_subscribed(now) || !self.sent.is_settled();
        if has_accounts && subscribers.is_drained() && self.departure.say_farewell(now) {
            self.roll_call.call_farewell(&mut self.announcer.writes);
        }
        if self.departure.has_given_up(now) {
            // Nobody else knows of these jobs, so nobody could announce them later.
            let losses = self.sent.write_off(self.nodes.own, |_| true);
            self.report_losses(losses);
        }
        self.departure.has_said_farewell
    }

    fn call_roll(&mut self, now: Tick, subscribers: &mut impl Subscribers) -> Tick {
        let pace = self.pace();
        if self.departure.has_begun() && self.take_leave(now, subscribers) {
            return Tick::NEVER;
        }
        let Self { roll_call, directory, nodes, announcer, .. } = self;
        let unheard = self.is_ready.then(|| roll_call.poll_unheard(self.own.shards, nodes));
        for (requester, reply) in unheard.into_iter().flatten().flat_map(|it| it.requests) {
            self.work.unheard_requests += 1;
            subscribers.tell_unheard(requester.service, requester.token, &reply);
        }
        let is_heard = |Question { subject, requests, .. }: &Question| {
            // A service has asked its own subscribers before it asks here.
            let others = requests.iter().fold(0, |others, (by, _)| others | !(1 << by.service));
            let route = directory.resolve(nodes, subject);
            route.has_listener
                || route.has_groups()
                || subscribers.listener(subject, others, None).is_some()
        };
        let (next, abandoned) = roll_call.poll(now, pace, is_heard, &mut announcer.writes);
        self.drops.request_in_doubt += abandoned;
        next
    }

    fn answer_calls(&mut self, now: Tick, subscribers: &mut impl Subscribers) -> Tick {
        if self.answers.is_due && self.timers.answers <= now {
            let Self { own, nodes, listeners, .. } = self;
            let is_foreign = |node| nodes.get(node).is_some_and(|it| it.is_foreign);
            // A cluster with a filter carries nothing between others, so they need not wait for each other.
            let is_for_all = |peer: &_| own.import.takes_everything() || !is_foreign(*peer);
            let peers = <[Vec<_>; 2]>::from(nodes.peers().partition::<Vec<_>, _>(is_for_all));
            let listens = |caller, subject: &[u8]| {
                (!is_foreign(caller) || own.import.takes(subject))
                    && listeners.hear(subject, subscribers)
            };
            let entry = self.answers.write(now, (own.shards, peers), (nodes, &self.sent), listens);
            self.timers.answers = now + self.pace() + Duration::from_micros(entry.len() as u64);
            self.announcer.writes.push((Topic::Answers, Some(entry)));
        }
        if self.answers.is_due { self.timers.answers } else { Tick::NEVER }
    }

    fn write_receipts(&mut self, now: Tick) -> Tick {
        let usual = if now < self.timers.haste { 1 } else { RECEIPT_PACES };
        let paces = if self.departure.has_begun() { 0 } else { usual };
        if self.received.is_changed() && (self.timers.receipts <= now || paces == 0) {
            let bytes = self.received.write(&mut self.announcer.writes);
            self.timers.receipts = now + self.pace() * paces + Duration::from_micros(bytes);
        }
        if !self.received.is_empty() && self.timers.sweep <= now {
            self.timers.sweep = now + SWEEP_INTERVAL;
            let held = self.directory.own_groups();
            self.received.sweep(now, &held, &self.nodes, &mut self.announcer.writes);
        }
        match (self.received.is_changed(), self.received.is_empty()) {
            (true, _) => self.timers.receipts,
            (false, false) => self.timers.sweep,
            (false, true) => Tick::NEVER,
        }
    }

    fn report_losses(&mut self, losses: impl IntoIterator<Item = Loss>) {
        for loss in losses {
            self.work.lost_jobs = self.work.lost_jobs.saturating_add(loss.jobs);
            self.drops.notice_overflow += u64::from(!self.outbox.push_loss(loss));
        }
    }

    /// The node is about to leave, by `deadline`. Other nodes' members are preferred from now on.
    pub fn drain(&mut self, now: Tick, deadline: Tick) {
        if !self.departure.has_begun() {
            self.stale_services = u8::MAX;
        }
        self.departure.begin(now, deadline);
    }

    /// Replaces what the node imports.
    pub fn set_import(&mut self, patterns: &[String]) {
        let import = Filter::of_imports(patterns);
        if std::mem::replace(&mut self.own.import, import) != self.own.import {
            self.listeners.roster.touch_all();
            (self.stale_services, self.timers.turn) = (u8::MAX, Tick::ZERO);
        }
    }

    /// Whether no job is on its way here or waits here, and none that was published here is in doubt.
    pub fn is_drained(&self, now: Tick) -> bool {
        let Self { departure, nodes, received, .. } = self;
        let has_all_jobs = !self.is_subscribed(now)
            || departure.has_said_farewell
                && self.roll_call.has_all(self.own.shards, nodes, |from| received.total(from));
        let expects_claims = departure.expects_claims(now, nodes, self.directory.has_groups());
        let is_settled = has_all_jobs && !expects_claims && self.claims.is_idle();
        self.outbox.is_empty()
            && self.sent.is_settled()
            && (is_settled || departure.has_given_up(now))
    }

    /// The jobs that have been announced as lost.
    pub fn lost_jobs(&self) -> u64 {
        self.work.lost_jobs
    }

    /// The patterns that it knows of, and each queue's name, depth and capacity.
    pub fn load(&self) -> (usize, [(&'static str, usize, usize); 3]) {
        let queues = [
            ("claimed_job_bytes", self.claims.bytes, claims::MAX_HELD_BYTES),
            ("handed_on_job_bytes", self.outbox.bytes, outbox::MAX_JOB_BYTES),
            ("doubtful_request_bytes", self.roll_call.bytes, roll_call::MAX_BYTES),
        ];
        (self.directory.len(), queues)
    }
}

impl Counters for Dispatcher {
    fn read_into(&self, counts: &mut Vec<Count>) {
        Work { entries: self.announcer.written, ..self.work }.read_into(counts);
        Drops { state_full: self.announcer.refused, ..self.drops }.read_into(counts);
    }
}
