//! Drives a shard's gossip lanes: their datagrams, connections, timers, addresses and events.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ahash::RandomState;
use hashbrown::HashMap;

use super::events::EventLog;
use super::names::Names;
use super::owners::{Owner, Owners};
use super::report::ShardReport;
use super::screen::{Screener, Work};
use super::service::LaneSlot;
use crate::counters::Counters;
use crate::gossip::state::{Fetched, Replica};
use crate::gossip::{
    self, Ban, Delivery, Keys, Lane, Producer, PublishError, Record, State, StreamCommand,
    StreamKey,
};
use crate::io::{Driver, Event, Outbox, SocketId, Streams};
use crate::time::Tick;

/// The outbox is sent between lanes once it holds this much, so that each finds room.
const EARLY_SEND_BYTES: usize = super::OUTBOX_BYTES / 2;

/// Whom the lanes dial, and what admits a peer. A reload replaces it.
#[derive(Clone)]
pub(crate) struct Contacts {
    pub keys: Keys,
    pub seeds: Names,
    pub gateways: Names,
    pub backbone: Names,
}

/// A lane, and what its shard notes about it.
struct Driven {
    lane: Lane,
    index: u8,
    streams: HashMap<StreamKey, crate::io::StreamId, RandomState>,
    /// When it next needs a turn. Input sets it to zero.
    due: Tick,
    has_deliveries: bool,
    has_waiting_publisher: bool,
    is_ready: bool,
}

pub(super) struct Lanes {
    driven: Vec<Driven>,
    /// The slot of each lane byte that is this shard's.
    slots: [Option<u8>; 256],
    next_choice: usize,
    first_to_deliver: usize,
    contacts: Contacts,
    bans: Vec<(Ban, Tick)>,
    next_unban: Tick,
    screener: Option<Screener>,
    /// On the shard that has lane 0.
    state: Option<State>,
    /// Fetched values that have passed the hook, and whether some are with it.
    screened: Option<Fetched>,
    is_screening: bool,
    /// A bit for each of the node's lanes that is ready.
    ready: Arc<AtomicU64>,
    log: EventLog,
    failed_dials: Vec<StreamKey>,
    dial_from: std::net::IpAddr,
}

impl Lanes {
    pub fn new(
        lanes: Vec<(u8, Lane)>,
        state: State,
        contacts: Contacts,
        screener: Option<Screener>,
        ready: Arc<AtomicU64>,
        log: EventLog,
        dial_from: std::net::IpAddr,
    ) -> Self {
        let mut slots = [None; 256];
        for (slot, (index, _)) in (0..).zip(&lanes) {
            slots[usize::from(*index)] = Some(slot);
        }
        let drive = |(index, lane)| Driven {
            lane,
            index,
            streams: HashMap::default(),
            due: Tick::ZERO,
            has_deliveries: false,
            has_waiting_publisher: false,
            is_ready: false,
        };
        Self {
            driven: lanes.into_iter().map(drive).collect(),
            slots,
            next_choice: 0,
            first_to_deliver: 0,
            contacts,
            bans: Vec::new(),
            next_unban: Tick::NEVER,
            screener,
            state: slots[0].map(|_| state),
            screened: None,
            is_screening: false,
            ready,
            log,
            failed_dials: Vec::new(),
            dial_from,
        }
    }

    pub fn add_producer(&mut self) -> Producer {
        self.next_choice = (self.next_choice + 1) % self.driven.len();
        Producer::on(self.next_choice as u8)
    }

    /// The slot of the lane that a datagram or connection begins with.
    #[inline]
    pub fn find(&self, bytes: &[u8]) -> Option<LaneSlot> {
        self.slots[usize::from(*bytes.first()?)].map(LaneSlot)
    }

    /// A lane that is about to get input.
    #[inline]
    fn touch(&mut self, slot: LaneSlot) -> &mut Driven {
        let driven = &mut self.driven[usize::from(slot.0)];
        driven.due = Tick::ZERO;
        driven
    }

    fn touch_all(&mut self, mut apply: impl FnMut(&mut Lane)) {
        for driven in &mut self.driven {
            driven.due = Tick::ZERO;
            apply(&mut driven.lane);
        }
    }

    #[inline]
    pub fn publish(
        &mut self,
        now: Tick,
        producer: &mut Producer,
        message: Record<'_>,
    ) -> Result<(), PublishError> {
        let driven = self.touch(LaneSlot(producer.lane));
        let result = driven.lane.publish(now, producer, message);
        driven.has_waiting_publisher |= result == Err(PublishError::Busy);
        result
    }

    #[inline]
    pub fn is_accepted(&mut self, producer: &Producer) -> bool {
        let driven = &mut self.driven[usize::from(producer.lane)];
        let is_accepted = driven.lane.is_accepted(producer);
        if !is_accepted {
            driven.due = Tick::ZERO;
        }
        is_accepted
    }

    /// Returns false if the datagram is for no lane of this shard.
    #[inline]
    pub fn handle_datagram(
        &mut self,
        now: Tick,
        socket: SocketId,
        from: SocketAddr,
        datagram: &mut [u8],
    ) -> bool {
        let Some(slot) = self.find(datagram) else { return false };
        self.touch(slot).lane.handle_datagram(now, socket, from, datagram);
        true
    }

    /// Takes an inbound connection, with the bytes that were read to learn its lane.
    pub fn handle_connection(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        owners: &mut Owners,
        connection: Greeted,
    ) {
        let Some(slot) = self.find(&connection.first_bytes) else { return };
        let driven = self.touch(slot);
        let Some(key) = driven.lane.handle_stream_accepted(now, connection.from) else { return };
        let Ok(stream) = streams.adopt(connection.socket) else {
            return driven.lane.handle_stream_closed(now, key);
        };
        owners.set(stream, Owner::Lane(slot, key));
        driven.streams.insert(key, stream);
        driven.lane.handle_stream_bytes(now, key, &connection.first_bytes);
    }

    pub fn handle_stream(&mut self, now: Tick, slot: LaneSlot, key: StreamKey, event: Event<'_>) {
        let driven = self.touch(slot);
        match event {
            Event::Connected { .. } => driven.lane.handle_stream_connected(now, key),
            Event::Received { bytes, .. } => driven.lane.handle_stream_bytes(now, key, bytes),
            Event::Closed { .. } => {
                driven.streams.remove(&key);
                driven.lane.handle_stream_closed(now, key);
            }
            _ => {}
        }
    }

    pub fn set_contacts(&mut self, now: Tick, contacts: Contacts) {
        self.touch_all(|lane| lane.set_keys(now, contacts.keys.clone()));
        self.contacts = contacts;
    }

    pub fn set_import(&mut self, now: Tick, patterns: &[String]) {
        self.touch_all(|lane| lane.set_import(now, patterns));
    }

    /// Replaces the bans, each with the time at which it ends.
    pub fn set_bans(&mut self, now: Tick, mut bans: Vec<(Ban, Tick)>) {
        bans.retain(|(_, until)| *until > now);
        let banned: Vec<Ban> = bans.iter().map(|(ban, _)| *ban).collect();
        self.touch_all(|lane| lane.set_bans(now, &banned));
        self.next_unban = bans.iter().map(|(_, until)| *until).min().unwrap_or(Tick::NEVER);
        self.bans = bans;
    }

    pub fn drain(&mut self, now: Tick) {
        self.touch_all(|lane| lane.drain(now));
    }

    #[inline]
    pub fn are_ready(&self) -> bool {
        self.driven.iter().all(|driven| driven.is_ready)
    }

    pub fn owns(&self, stream: u64) -> bool {
        self.driven.iter().any(|driven| driven.lane.owns(stream))
    }

    pub fn stranded(&self) -> u64 {
        self.driven.iter().map(|driven| driven.lane.stranded()).sum()
    }

    pub fn have_left(&self) -> bool {
        self.driven.iter().all(|driven| driven.lane.has_left() && !driven.has_deliveries)
    }

    /// Passes on what other threads have found out, and runs the timers that are due.
    pub fn tend(&mut self, now: Tick) {
        if let Some(seeds) = self.contacts.seeds.poll_change() {
            let (addresses, is_partial) = (seeds.concat(), seeds.iter().any(Vec::is_empty));
            self.touch_all(|lane| lane.set_seeds(now, &addresses, is_partial));
        }
        if let Some(gateways) = self.contacts.gateways.poll_change() {
            self.touch_all(|lane| lane.set_gateways(now, &gateways));
        }
        if let Some(backbone) = self.contacts.backbone.poll_change() {
            let addresses = backbone.concat();
            self.touch_all(|lane| lane.set_backbone(now, &addresses, !backbone.is_empty()));
        }
        if self.next_unban <= now {
            let bans = std::mem::take(&mut self.bans);
            self.set_bans(now, bans);
        }
        while let Some(work) = self.screener.as_ref().and_then(Screener::poll) {
            match work {
                Work::Frames(slot, batch) => self.touch(slot).lane.handle_screened(now, batch),
                Work::Values(fetched) => {
                    (self.screened, self.is_screening) = (Some(fetched), false)
                }
            }
        }
        if self.state.as_ref().is_some_and(State::has_mail) {
            self.touch(LaneSlot(0));
        }
        for driven in &mut self.driven {
            if driven.lane.has_mail() {
                driven.due = Tick::ZERO;
            }
            if driven.due <= now && driven.lane.poll_timeout() <= now {
                driven.lane.handle_timeout(now);
            }
        }
    }

    /// Offers each lane's deliveries until `take` returns false. Without an audience, those are
    /// only what the store of retained values may need.
    #[inline]
    pub fn poll_deliveries(
        &mut self,
        now: Tick,
        has_audience: bool,
        mut take: impl FnMut(Delivery<'_>) -> bool,
    ) {
        // When room is short, the lanes take turns at being first.
        self.first_to_deliver = (self.first_to_deliver + 1) % self.driven.len();
        let (last, first) = self.driven.split_at_mut(self.first_to_deliver);
        let mut has_room = true;
        for driven in first.iter_mut().chain(last) {
            if driven.due > now && !driven.has_deliveries {
                continue;
            }
            let (log, mut is_refused) = (&mut self.log, false);
            let offer = |delivery: Delivery<'_>| {
                has_room = has_room && take(delivery);
                if let (true, Delivery::Gap(gap)) = (has_room, delivery) {
                    log.gap(now, gap);
                }
                is_refused = !has_room;
                has_room
            };
            if has_audience {
                driven.lane.poll_deliveries(now, offer);
            } else {
                driven.lane.poll_values(now, offer);
            }
            driven.has_deliveries = is_refused;
            driven.due = Tick::ZERO;
        }
    }

    /// The next values that reconciliation has brought, once they have passed any hook.
    #[inline]
    pub fn poll_fetched(&mut self) -> Option<Fetched> {
        if self.state.is_none() || self.is_screening {
            return None;
        }
        let screened = self.screened.take();
        let Some(fetched) = self.driven[0].lane.poll_fetched() else { return screened };
        self.touch(LaneSlot(0));
        let Some(screener) = &self.screener else { return Some(fetched) };
        screener.submit(Work::Values(fetched));
        self.is_screening = true;
        screened
    }

    /// The member list, on the shard that has lane 0.
    pub fn replica(&self) -> Option<&Replica> {
        self.driven[0].lane.replica()
    }

    /// Whether a lane holds deliveries that found no room.
    pub fn has_deliveries(&self) -> bool {
        self.driven.iter().any(|driven| driven.has_deliveries)
    }

    /// Collects the work of each lane that had a turn. Returns when the next turn is due.
    pub fn transmit(
        &mut self,
        now: Tick,
        driver: &mut Driver,
        outbox: &mut Outbox,
        owners: &mut Owners,
        tell: &mut impl FnMut(u8, &gossip::Event),
    ) -> io::Result<Tick> {
        let mut next = self.next_unban;
        for slot in 0..self.driven.len() {
            if self.driven[slot].due <= now {
                if outbox.bytes().len() >= EARLY_SEND_BYTES || !outbox.has_room(1) {
                    driver.send(outbox)?;
                }
                let slot = LaneSlot(slot as u8);
                self.touch(slot).lane.poll_transmit(now, outbox);
                let has_failed_dial = self.run_stream_commands(now, slot, driver.streams(), owners);
                let has_event = self.pass_on_events(now, slot, tell);
                self.settle(now, slot, has_failed_dial || has_event);
            }
            next = next.min(self.driven[slot].due);
        }
        Ok(next)
    }

    /// Returns whether a connection failed at once, which is input to the lane.
    fn run_stream_commands(
        &mut self,
        now: Tick,
        slot: LaneSlot,
        streams: &mut Streams,
        owners: &mut Owners,
    ) -> bool {
        let Driven { lane, streams: ids, .. } = &mut self.driven[usize::from(slot.0)];
        lane.poll_streams(|command| match command {
            StreamCommand::Connect(key, to) => match streams.connect_from(Some(self.dial_from), to)
            {
                Ok(stream) => {
                    owners.set(stream, Owner::Lane(slot, key));
                    ids.insert(key, stream);
                }
                Err(_) => self.failed_dials.push(key),
            },
            StreamCommand::Write(key, bytes) => {
                match ids.get(&key).and_then(|stream| streams.output(*stream)) {
                    Some(output) if output.is_empty() => std::mem::swap(output, bytes),
                    Some(output) => output.append(bytes),
                    None => bytes.clear(),
                }
            }
            StreamCommand::Close(key) => {
                if let Some(stream) = ids.remove(&key) {
                    streams.close(stream);
                }
            }
        });
        let has_failed = !self.failed_dials.is_empty();
        self.failed_dials.drain(..).for_each(|key| lane.handle_stream_closed(now, key));
        has_failed
    }

    /// Returns whether there were any, since the services may then have work.
    fn pass_on_events(
        &mut self,
        now: Tick,
        slot: LaneSlot,
        tell: &mut impl FnMut(u8, &gossip::Event),
    ) -> bool {
        let driven = &mut self.driven[usize::from(slot.0)];
        let mut has_event = false;
        while let Some(event) = driven.lane.poll_event() {
            if event == gossip::Event::WantsAddresses {
                self.contacts.seeds.refresh();
                self.contacts.gateways.refresh();
                self.contacts.backbone.refresh();
                continue;
            }
            self.log.event(now, driven.index, &event);
            tell(driven.index, &event);
            has_event = true;
        }
        has_event
    }

    /// Ends a lane's turn.
    fn settle(&mut self, now: Tick, slot: LaneSlot, needs_another: bool) {
        let driven = &mut self.driven[usize::from(slot.0)];
        if let Some(screener) = &self.screener {
            while let Some(batch) = driven.lane.poll_unscreened() {
                screener.submit(Work::Frames(slot, batch));
            }
        }
        if driven.is_ready != (driven.lane.is_ready() && !driven.lane.is_cut_off()) {
            driven.is_ready = !driven.is_ready;
            self.ready.fetch_xor(1 << driven.index, Ordering::Relaxed);
        }
        let has_new_room = driven.has_waiting_publisher && !driven.lane.is_busy();
        driven.has_waiting_publisher &= !has_new_room;
        driven.due = if needs_another || has_new_room { now } else { driven.lane.poll_timeout() };
    }

    pub fn report(&self, now: Tick, report: &mut ShardReport) {
        for driven in &self.driven {
            driven.lane.counters().read_into(&mut report.counts);
            report.lanes.push(driven.lane.status(now));
        }
    }
}

/// An inbound gossip connection that has named its lane.
pub(super) struct Greeted {
    pub socket: TcpStream,
    pub from: SocketAddr,
    pub first_bytes: Vec<u8>,
}
