//! How a protocol other than gossip plugs into a shard's loop.

use std::any::Any;
use std::io;
use std::net::{TcpListener, TcpStream};

use smallvec::SmallVec;

use super::owners::{Owner, Owners};
use super::report::ShardReport;
use super::switch::Switch;
use crate::client::interest::{GroupId, Offer, Published, Roster};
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

    /// Its queue groups, if it can have any.
    fn roster(&mut self) -> Option<&mut Roster> {
        None
    }

    /// Gives a job to one member of its group. False means that there is none who may have it.
    fn handle_job(&mut self, _now: Tick, _streams: &mut Streams, _offer: &Offer<'_>) -> bool {
        false
    }

    /// The pattern of some subscription that gets `subject`, in `group` if one is given.
    fn listener(&mut self, _subject: &[u8], _group: Option<GroupId>) -> Option<Vec<u8>> {
        None
    }

    /// Takes word that nobody has heard a request that it published for `requester`.
    fn handle_unheard(&mut self, _now: Tick, _: &mut Streams, _requester: u64, _reply: &[u8]) {}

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

    /// Has the changes to the service's groups hold for what this shard publishes next.
    #[inline]
    pub fn sync(&mut self, roster: &mut Roster) {
        self.switch.sync_roster(self.now, self.service, roster);
    }

    /// Whether they hold on all shards, and are on their way to other nodes. If not, a turn follows
    /// when they do. With `insists` they always do, however often it is asked.
    pub fn announce(&mut self, roster: &mut Roster, insists: bool) -> bool {
        self.sync(roster);
        self.switch.jobs.dispatcher.announce(self.now, insists)
    }

    /// A group whose member in this service is to have the message that it has just published.
    #[inline]
    pub fn poll_own_job(&mut self) -> Option<GroupId> {
        self.switch.jobs.dispatcher.poll_own_job()
    }

    /// Says what became of such a job. One that no member has taken goes elsewhere.
    #[inline]
    pub fn settle_job(&mut self, group: GroupId, message: &Message<'_>, is_taken: bool) {
        let offer = Offer { group, origin: self.switch.id, position: None, message };
        self.switch.jobs.dispatcher.settle(self.service, &offer, is_taken);
    }

    /// Counts a request that the service has answered with status 503, after [`Published::Unheard`].
    pub fn note_unheard(&mut self) {
        self.switch.jobs.dispatcher.note_unheard();
    }

    /// Hashes a message's key, if it has one, and starts its look-up.
    #[inline]
    pub fn key(&self, message: &Message<'_>) -> Option<Key> {
        self.switch.keys.key(message)
    }

    /// Publishes to the cluster and to the rest of this node. The caller has checked the subject, and
    /// `key` is what [`Context::key`] made of this message. With a `requester`, the service is told
    /// if nobody hears it.
    #[inline]
    pub fn publish(
        &mut self,
        producer: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
        requester: Option<u64>,
    ) -> Result<Published, PublishError> {
        self.switch.publish(self.now, self.service, producer, message, key, requester)
    }

    /// Publishes the messages in `records`, each of which has its subject, and tells `then` what
    /// became of each. It stops once `then` says no, or after a turn's worth.
    #[inline]
    pub fn publish_records(
        &mut self,
        producer: &mut Producer,
        records: &[u8],
        requester: Option<u64>,
        mut then: impl FnMut(&mut Self, &Message<'_>, Result<Published, PublishError>) -> bool,
    ) -> Advance {
        let (mut messages, mut bytes) = (Messages::new(records, 0), 0);
        let mut group = SmallVec::<[_; KEYS_AHEAD]>::new();
        while bytes < records.len().min(TURN_BYTES) {
            let ahead = messages.by_ref().take(KEYS_AHEAD);
            group.clear();
            ahead.for_each(|message| group.push((message, self.key(&message))));
            assert!(!group.is_empty(), "this node wrote the records");
            for (message, key) in &group {
                let outcome = self.publish(producer, message, *key, requester);
                if outcome == Err(PublishError::Busy) {
                    return Advance { bytes, is_busy: true };
                }
                bytes += message.record_len(true);
                if !then(self, message, outcome) {
                    return Advance { bytes, is_busy: false };
                }
            }
        }
        Advance { bytes, is_busy: false }
    }
}
