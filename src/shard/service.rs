//! How a protocol other than gossip plugs into a shard's loop.

use std::any::Any;
use std::io;
use std::net::{TcpListener, TcpStream};

use smallvec::SmallVec;

use super::owners::{Owner, Owners};
use super::report::ShardReport;
use super::switch::Switch;
use crate::dedup::Key;
use crate::gossip::state::{Member, MemberEvent, Snapshot};
use crate::gossip::{self, Gap, Message, Messages, Producer, PublishError, Run};
use crate::io::{Event, Outbox, StreamId, Streams};
use crate::time::Tick;

/// What one publisher may publish in a turn, so that it cannot hold up the shard.
const TURN_BYTES: usize = 256 << 10;
/// Messages whose keys are looked up together, so that their cache misses overlap.
const KEYS_AHEAD: usize = 16;

/// One shard's part of a protocol. No method may block.
///
/// A turn of the loop is: input ([`handle_io`](Self::handle_io)), deliveries
/// ([`handle_run`](Self::handle_run)), then [`turn`](Self::turn). What was written to streams and
/// to the outbox leaves right afterwards.
pub(crate) trait Service: Any + Send {
    /// Called once, on the shard's thread, before anything else.
    fn start(&mut self, _cx: &mut Context<'_>) {}

    /// Takes an event of one of the service's own sockets, listeners or streams.
    fn handle_io(&mut self, _cx: &mut Context<'_>, _event: Event<'_>) {}

    /// Called in every turn, so it must be cheap when there is nothing to do. Returns when the
    /// service next needs one. A turn also follows any use of the shard's waker, and comes as soon
    /// as a publication that was told [`PublishError::Busy`] is worth trying again.
    fn turn(&mut self, cx: &mut Context<'_>) -> Tick;

    /// Whether it wants deliveries. While no service of a node does, they cost nothing.
    fn is_subscribed(&self) -> bool {
        false
    }

    /// Whether deliveries to this shard should wait, which holds publishers back. The service must
    /// bound how long it says so.
    fn is_behind(&self) -> bool {
        false
    }

    /// Takes messages from other nodes, other shards and other services, with repeated keys left
    /// out. What it published itself does not come back.
    fn handle_run(&mut self, _now: Tick, _streams: &mut Streams, _run: Run<'_>) {}

    /// Takes word that messages were lost, in its place among the runs.
    fn handle_gap(&mut self, _now: Tick, _streams: &mut Streams, _gap: &Gap) {}

    /// Takes an event of one of this shard's lanes.
    fn handle_lane_event(&mut self, _lane: u8, _event: &gossip::Event) {}

    /// Takes word of a member of this cluster. Every shard does.
    fn handle_member(
        &mut self,
        _now: Tick,
        _streams: &mut Streams,
        _event: MemberEvent,
        _member: &Member,
    ) {
    }

    /// The node is about to leave: take on no new work, and publish what was accepted. The lanes
    /// take publications until every service is drained, or until `deadline`.
    fn drain(&mut self, _cx: &mut Context<'_>, _deadline: Tick) {}

    /// Whether it has nothing left to publish.
    fn is_drained(&self) -> bool {
        true
    }

    /// The last call. What it writes to streams is still sent, if the peers take it soon.
    fn stop(&mut self, _cx: &mut Context<'_>) {}

    /// Adds the service's counters, gauges, queues and details.
    fn report(&self, now: Tick, report: &mut ShardReport);
}

/// One of the lanes of a shard. Messages keep their order within a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaneSlot(pub(super) u8);

/// What became of an accepted message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Published {
    /// It is on its way to everyone but the publishing service's own subscribers on this shard.
    /// The service hands it to those itself.
    Fresh,
    /// Its key was seen before, so it goes nowhere.
    Repeat,
}

/// How far [`Context::publish_records`] came.
pub(crate) struct Advance {
    pub bytes: usize,
    /// Whether the next message was told to wait.
    pub is_busy: bool,
}

/// What a service may use of its shard.
pub(crate) struct Context<'a> {
    /// The time of this turn. All shards share one clock.
    pub now: Tick,
    /// Datagrams to send.
    pub outbox: &'a mut Outbox,
    /// The shard's connections. Open them through the context, so that their events find the service.
    pub streams: &'a mut Streams,
    pub(super) owners: &'a mut Owners,
    pub(super) switch: &'a mut Switch,
    pub(super) service: u8,
}

impl Context<'_> {
    /// Reports each connection as an [`Event::Accepted`] to this service on each shard in turn, so
    /// it must be installed on all. A stream is not open until it is passed to [`Context::adopt`].
    pub fn listen(&mut self, listener: TcpListener) {
        self.streams.listen(listener);
        self.owners.listeners.push(Some(self.service));
    }

    /// See [`Streams::adopt`].
    pub fn adopt(&mut self, socket: TcpStream) -> io::Result<StreamId> {
        self.streams.adopt(socket).inspect(|id| self.owners.set(*id, Owner::Service(self.service)))
    }

    /// A place for a new publisher, on each of the shard's lanes in turn.
    pub fn add_producer(&mut self) -> Producer {
        self.switch.lanes.add_producer()
    }

    /// Whether a neighbour holds all that this copy of a producer had published. If not, one is
    /// asked, and a turn follows when the answer may have changed.
    #[inline]
    pub fn is_accepted(&mut self, producer: &Producer) -> bool {
        self.switch.lanes.is_accepted(producer)
    }

    /// The retained values that a subscription starts with, if it is being made at this moment.
    #[inline]
    pub fn snapshot(&self, pattern: &[u8]) -> Option<Snapshot> {
        self.switch.retained.snapshot(self.service, pattern)
    }

    /// Hashes a message's key, if it has one, and starts its look-up.
    #[inline]
    pub fn key(&self, message: &Message<'_>) -> Option<Key> {
        self.switch.keys.key(message)
    }

    /// Publishes to the cluster and to the rest of this node. The caller has checked the subject, and
    /// `key` is what [`Context::key`] made of this message.
    #[inline]
    pub fn publish(
        &mut self,
        producer: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
    ) -> Result<Published, PublishError> {
        self.switch.publish(self.now, self.service, producer, message, key)
    }

    /// Publishes the messages in `records`, each of which has its subject, and tells `then` what
    /// became of each. It stops once `then` says no, or after a turn's worth.
    #[inline]
    pub fn publish_records(
        &mut self,
        producer: &mut Producer,
        records: &[u8],
        mut then: impl FnMut(&Message<'_>, Result<Published, PublishError>) -> bool,
    ) -> Advance {
        let (mut messages, mut bytes) = (Messages::new(records, 0), 0);
        let mut group = SmallVec::<[_; KEYS_AHEAD]>::new();
        while bytes < records.len().min(TURN_BYTES) {
            let ahead = messages.by_ref().take(KEYS_AHEAD);
            group.clear();
            ahead.for_each(|message| group.push((message, self.key(&message))));
            assert!(!group.is_empty(), "this node wrote the records");
            for (message, key) in &group {
                let outcome = self.publish(producer, message, *key);
                if outcome == Err(PublishError::Busy) {
                    return Advance { bytes, is_busy: true };
                }
                bytes += message.record_len(true);
                if !then(message, outcome) {
                    return Advance { bytes, is_busy: false };
                }
            }
        }
        Advance { bytes, is_busy: false }
    }
}
