//! One shard's side of the NATS port: its connections from greeting to close.

mod commands;
mod deliver;
mod greeting;
mod input;
mod jobs;
mod login;
mod output;
mod playbacks;
mod promise;
mod retained;
mod status;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;

use super::connection::{Connection, Connections, Wait};
use super::end::{End, error_line};
use super::group::Stencil;
use super::inlet::Inflow;
use super::interest::{GroupId, Wheel};
use super::outlet::{Outflow, Outlet};
use super::playback::Source;
use super::subscriptions::Subscriptions;
use super::workers::Offload;
use super::{Access, Bystanders, Config, Host, Pacer, Tally, Wires, Workers};
use crate::budget::Budget;
use crate::gossip::wants::Wants;
use crate::io::StreamId;
use crate::time::Tick;
use login::Finished;
use retained::Written;

/// How often time-outs are looked for while there are clients.
const SWEEP: Duration = Duration::from_millis(250);
/// How often each connection's rates are taken.
const SAMPLE: Duration = Duration::from_secs(1);
const MAX_UNANSWERED_PINGS: u8 = 2;
/// The most refusals that are logged between two sweeps. All are counted.
const LOGGED_REFUSALS: u8 = 8;

/// What the servers of one node have in common.
#[derive(Clone)]
pub struct Shared {
    /// The node's id.
    pub server_id: String,
    /// Its cluster's name.
    pub cluster: String,
    /// Where it listens for plain NATS, or for WebSocket if that is all.
    pub address: SocketAddr,
    /// The largest message, payload and headers, that may be published.
    pub max_payload: usize,
    /// How many servers there are.
    pub shards: usize,
    /// The memory that they may use.
    pub budget: Budget,
    /// Who a slow subscriber would delay.
    pub bystanders: Bystanders,
    /// Where signatures and password hashes are worked out.
    pub workers: Arc<Workers>,
    /// What playbacks draw on.
    pub playbacks: Arc<Source>,
    /// There is one if the node follows interest.
    pub wants: Option<Wants>,
}

/// Something about a client that an operator should hear of.
pub struct Incident {
    /// Whether the client was closed, or only refused.
    pub is_closed: bool,
    /// Where it connects from.
    pub address: SocketAddr,
    /// The user that it is or claimed to be, or nothing.
    pub user: Box<str>,
    /// The cause, with the subject if there is one.
    pub reason: String,
}

/// The NATS protocol for the clients of one shard.
///
/// In each turn a driver feeds it input (`handle_*`), and then calls [`Server::turn`].
pub struct Server {
    config: Config,
    shared: Shared,
    next_id: u64,
    access: Arc<Access>,
    offload: Offload<(StreamId, Finished)>,
    connections: Connections,
    /// Connections that have ended and are still sent their backlog, each until a deadline.
    closing: HashMap<StreamId, (Outlet, Tick), ahash::RandomState>,
    subscriptions: Subscriptions,
    /// Chooses among the members of a queue group.
    wheel: Wheel,
    /// The messages of the group in hand that are jobs for members here.
    own_jobs: Vec<(usize, GroupId)>,
    stencil: Stencil,
    inflow: Inflow,
    outflow: Outflow,
    tally: Tally,
    /// The publishers that wait for the cluster, a subscriber or a quota, in the order of their turns.
    waiting: Vec<StreamId>,
    /// The connections that are owed a `PONG`.
    unconfirmed: Vec<StreamId>,
    /// The connections that are owed retained values, in the order of their turns.
    starting: VecDeque<StreamId>,
    wake: Arc<dyn Fn() + Send + Sync>,
    /// The playback whose turn is next, those of this turn, and room for what they are sent.
    next_playback: u32,
    due_playbacks: Vec<u32>,
    written: Written,
    /// One of the lists of connections, while it is worked through.
    in_hand: Vec<StreamId>,
    incidents: Vec<Incident>,
    loggable_refusals: u8,
    neighbours: Vec<String>,
    has_news: bool,
    next_sweep: Tick,
    sampled_at: Tick,
    /// When a draining server closes its clients.
    closes_at: Option<Tick>,
    /// Until when it then waits for the cluster to accept what they have pinged for.
    confirms_until: Tick,
}

impl Server {
    /// A server with no clients yet. Other threads call `wake` when it needs a turn.
    pub fn new(
        config: &Config,
        shared: Shared,
        shard: usize,
        access: Arc<Access>,
        wake: Arc<dyn Fn() + Send + Sync>,
    ) -> Self {
        let mut server = Self {
            config: config.clone(),
            next_id: shard as u64 + 1,
            access,
            offload: Offload::new(shared.workers.clone(), wake.clone()),
            wake,
            next_playback: 0,
            due_playbacks: Vec::new(),
            written: Written::default(),
            connections: Connections::default(),
            closing: HashMap::default(),
            subscriptions: Subscriptions::new(
                shared.budget.clone(),
                shared.shards,
                shared.wants.clone(),
            ),
            wheel: Wheel::default(),
            own_jobs: Vec::new(),
            stencil: Stencil::default(),
            inflow: Inflow::default(),
            outflow: Outflow::new(config, Pacer::new(config, shared.bystanders.clone())),
            shared,
            tally: Tally::default(),
            waiting: Vec::new(),
            unconfirmed: Vec::new(),
            starting: VecDeque::new(),
            in_hand: Vec::new(),
            incidents: Vec::new(),
            loggable_refusals: LOGGED_REFUSALS,
            neighbours: Vec::new(),
            has_news: false,
            next_sweep: Tick::ZERO,
            sampled_at: Tick::ZERO,
            closes_at: None,
            confirms_until: Tick::NEVER,
        };
        server.share_out_memory();
        server
    }

    /// A client has hung up.
    pub fn handle_closed(&mut self, wires: &mut impl Wires, stream: StreamId) {
        self.end(wires, stream, End::Left);
        if let Some((outlet, _)) = self.closing.remove(&stream) {
            outlet.close(&mut self.outflow, wires, false);
        }
    }

    /// Tells clients to move, serves them for the lame-duck time or until `deadline`, and closes them.
    pub fn drain(&mut self, now: Tick, wires: &mut impl Wires, deadline: Tick) {
        if self.closes_at.is_none() {
            self.closes_at = Some(deadline.min(now + self.config.client_lame_duck));
            self.confirms_until = now + (deadline - now) / 4 * 3;
            self.send_news(now, wires);
        }
    }

    fn has_stopped_reading(&self, now: Tick) -> bool {
        self.closes_at.is_some_and(|closes_at| closes_at <= now)
    }

    /// Closes every client, after what is waiting for it. No turn need follow.
    pub fn stop(&mut self, wires: &mut impl Wires) {
        for stream in self.connections.streams() {
            self.end(wires, stream, End::Drain);
        }
        let mut room = self.outflow.limit.saturating_sub(self.outflow.total());
        for (_, (mut outlet, _)) in self.closing.drain() {
            outlet.spill(&mut self.outflow, wires, &mut room);
            outlet.close(&mut self.outflow, wires, false);
        }
    }

    /// Whether a subscriber is catching up or the turn has had its fill, so that deliveries should wait.
    pub fn is_behind(&self) -> bool {
        self.outflow.is_held || self.outflow.copied.holds_cluster()
    }

    /// What there is to log. Take it after each turn.
    pub fn take_incidents(&mut self) -> impl Iterator<Item = Incident> {
        self.incidents.drain(..)
    }

    /// Resumes publishers, feeds subscribers and runs timers. Returns when it next needs a turn.
    pub fn turn(&mut self, now: Tick, host: &mut impl Host) -> Tick {
        let mut next = Tick::NEVER;
        self.confirm(now, host);
        if self.next_sweep <= now {
            self.next_sweep = now + SWEEP.min(self.config.client_ping_interval);
            self.sweep(now, host.wires());
        }
        self.outflow.pacer.begin_turn(now);
        if self.has_stopped_reading(now) {
            self.close_confirmed(now, host.wires());
        } else {
            self.take_finished(now, host);
            next = self.resume_publishers(now, host);
            self.resume_uploads(now, host.wires());
        }
        if !self.subscriptions.playbacks.is_empty() {
            next = next.min(self.play(now, host.wires()));
        }
        next = next.min(self.feed_subscribers(now, host.wires()));
        if !self.starting.is_empty() && self.send_values(now, host.wires()) {
            next = now;
        }
        if self.subscriptions.reap() || (self.offload.has_results() && self.closes_at.is_none()) {
            next = now;
        }
        self.share_out_memory();
        if self.connections.len() + self.closing.len() > 0 {
            let closes_at = self.closes_at.filter(|closes_at| *closes_at > now);
            next = next.min(self.next_sweep).min(closes_at.unwrap_or(Tick::NEVER));
        }
        next
    }

    fn share_out_memory(&mut self) {
        // However small the budget, a message of the largest size can pass.
        let room = self.shared.budget.for_traffic().max(8 * self.shared.max_payload);
        self.inflow.limit = room / 2;
        self.outflow.plan(room - self.inflow.total.min(room / 2), self.connections.len());
    }

    fn close_confirmed(&mut self, now: Tick, wires: &mut impl Wires) {
        for stream in self.connections.streams() {
            let is_owed = self.connections.get(stream).is_some_and(|it| !it.pongs.is_empty());
            if !is_owed || self.confirms_until <= now {
                self.end(wires, stream, End::Drain);
            }
        }
    }

    fn sweep(&mut self, now: Tick, wires: &mut impl Wires) {
        let (mut ended, mut pinged) = (Vec::new(), Vec::new());
        let sample = Some(now - self.sampled_at).filter(|elapsed| *elapsed >= SAMPLE);
        for connection in self.connections.iter_mut() {
            let stream = connection.outlet.stream;
            sample.inspect(|elapsed| connection.meter.sample(*elapsed));
            if connection.heard_at + SWEEP < now {
                connection.inlet.trim(&mut self.inflow);
            }
            if !connection.is_admitted() {
                if now - connection.profile.accepted_at >= self.config.client_auth_timeout {
                    let is_ours = connection.wait == Some(Wait::Worker);
                    ended.push((
                        stream,
                        if is_ours { End::LoginBacklog } else { End::LoginTimeout },
                    ));
                }
            } else if connection.wait.is_some() {
                // Its answers would not be read.
                connection.quiet_since = now;
            } else if connection.inlet.is_in_the_way(now, &self.inflow, connection.quiet_since) {
                ended.push((stream, End::StalledUpload));
            } else if now - connection.quiet_since >= self.config.client_ping_interval {
                connection.quiet_since = now;
                connection.unanswered_pings += 1;
                if connection.unanswered_pings > MAX_UNANSWERED_PINGS {
                    ended.push((stream, End::Stale));
                } else {
                    pinged.push(stream);
                }
            }
        }
        sample.inspect(|_| self.sampled_at = now);
        self.loggable_refusals = LOGGED_REFUSALS;
        ended.into_iter().for_each(|(stream, end)| self.end(wires, stream, end));
        pinged.into_iter().for_each(|stream| self.say(now, wires, stream, "PING\r\n"));
        if self.has_news {
            self.send_news(now, wires);
        }
    }

    #[cold]
    fn end(&mut self, wires: &mut impl Wires, stream: StreamId, end: End) {
        let Some(connection) = self.connections.remove(stream) else { return };
        let Connection { inlet, mut outlet, profile, subscriptions, is_greeted, .. } = *connection;
        self.subscriptions.abandon(subscriptions);
        inlet.release(&mut self.inflow);
        *end.counter(&mut self.tally.closes) += 1;
        let (address, user) = (profile.address, profile.user);
        let incident = |reason| Incident { is_closed: true, address, user, reason };
        self.incidents.extend(end.fault().map(incident));

        let flow = &mut self.outflow;
        let is_abrupt = end == End::SlowConsumer && flow.total() > flow.limit;
        match end {
            End::SlowConsumer => self.tally.drops.slow_consumer += outlet.discard(flow, !is_abrupt),
            End::Left | End::Transport(_) => drop(outlet.discard(flow, false)),
            _ => {}
        }
        if let Some(error) = end.error().filter(|_| is_greeted && outlet.is_ready()) {
            outlet.write_last(flow, wires, error_line(error).as_bytes());
        }
        if outlet.has_backlog() && outlet.is_ready() {
            // Input that lay unread at the close would reset the connection.
            wires.set_paused(stream, false);
            self.closing.insert(stream, (outlet, Tick::NEVER));
        } else {
            outlet.close(flow, wires, is_abrupt);
        }
    }
}
