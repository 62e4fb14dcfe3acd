//! Lane 0's part in shared state: what it takes from each neighbour, and what it sends.

use std::time::Duration;

use super::author::Author;
use super::censor::{self, Censor, Way};
use super::detector::Detector;
use super::directory::{self, Directory};
use super::entry::Item;
use super::fetched::Fetched;
use super::handle::MAX_VALUE;
use super::member::{self, Claim, Member, MemberState};
use super::message::{Kind, Message};
use super::peer::Peer;
use super::peers::Peers;
use super::reconcile::{self, MAX_SCAN, WINDOW};
use super::table::Table;
use super::{State, Values};
use crate::gossip::border::Border;
use crate::gossip::broadcast::home_of;
use crate::gossip::context::Context;
use crate::gossip::link::{Link, LinkId, Links, MAX_CONTROL};
use crate::gossip::{Denial, NodeId, Profile, Role};
use crate::time::Tick;

/// What all nodes' reserved entries may take.
const MAX_RESERVED_BYTES: usize = 256 << 20;
/// The most that `max_payload` can be, and the rest of an entry.
const MAX_MESSAGE: usize = (64 << 20) + 4096;
/// The same for the holder of a grant, unless this node's own `max_payload` is more.
const MAX_FROM_HOLDER: usize = 2 << 20;
/// No more values are asked for while this much has yet to be applied.
const MAX_UNAPPLIED: usize = 256 << 10;
/// For each member, how long changes gather before they are passed on again. In a large cluster many
/// come at once, and would each take a packet on each link.
const GATHER_TIME: Duration = Duration::from_micros(20);
const MAX_GATHER_TIME: Duration = Duration::from_millis(40);
/// How long a node that leaves waits for its last word to be sent.
const FAREWELL_TIME: Duration = Duration::from_millis(500);
/// It may have the only copy of some values, so it stays this long for a peer that is fetching them.
const HANDOVER_TIME: Duration = Duration::from_secs(4);

pub struct Replica {
    state: State,
    home: u32,
    directory: Directory,
    author: Author,
    detector: Detector,
    censor: Censor,
    peers: Peers,
    fetched: Fetched,
    /// How much of the journal the peers have been roused for, and when they next may be.
    pushed: u64,
    push_at: Tick,
    /// When a peer that has had to stop can go on.
    resume_at: Tick,
    /// The entries that reconciliation has read in this turn.
    work: usize,
    /// Whether the node has once been ready.
    has_started: bool,
    /// When it last sent a peer values.
    served_at: Option<Tick>,
    left_at: Option<Tick>,
}

impl Replica {
    pub fn new(cx: &Context, state: State, profile: &Profile) -> Self {
        let mut replica = Self {
            home: state.values().home(),
            directory: Directory::new(cx.id),
            author: Author::new(state.clone(), profile),
            detector: Detector::new(cx.now, &profile.health, state.config().member_memory),
            censor: profile.censor,
            peers: Peers::new(cx.now),
            fetched: Fetched::default(),
            pushed: 0,
            push_at: Tick::ZERO,
            resume_at: Tick::NEVER,
            work: 0,
            has_started: false,
            served_at: None,
            left_at: None,
            state,
        };
        replica.directory.grace = replica.detector.grace(1, Duration::ZERO);
        replica.author.assert(cx.now, &mut replica.directory);
        replica.values().begin(cx.now);
        replica
    }

    fn values(&self) -> &Values {
        self.state.values()
    }

    /// The members of all clusters, in no order.
    pub fn members(&self) -> impl Iterator<Item = Member> {
        self.directory.table().iter().filter_map(|entry| self.directory.member(entry))
    }

    /// Whether a node of any cluster is listed, in any state.
    pub fn knows(&self, node: NodeId) -> bool {
        self.directory.table().get(&node.0).is_some()
    }

    /// How many members of this cluster are alive, have left and have failed.
    pub fn census(&self) -> [usize; 3] {
        let mut counts = [0; 3];
        let own = self.directory.table().iter().filter(|entry| entry.home() == self.home);
        own.filter_map(|entry| self.directory.state_of(entry))
            .for_each(|it| counts[it as usize] += 1);
        counts
    }

    pub fn add_peer(&mut self, cx: &Context, links: &Links, id: LinkId) {
        let Some(link) = links.get(id) else { return };
        let (own, its_home) = ((links.filter(), self.home), home_of(&link.peer.cluster));
        let mut peer = Peer::new(id, link, own, its_home, self.directory.journal.end());
        peer.send(&Message::Hello {
            wall: self.values().own_wall(cx.now),
            seen_at: link.peer.address,
        });
        self.detector.handle_link_up(peer.id);
        self.peers.insert(cx, peer);
    }

    pub fn remove_peer(&mut self, cx: &Context, id: LinkId) {
        if let Some(peer) = self.peers.remove(id).filter(|peer| !peer.is_accused) {
            self.detector.handle_link_down(cx.now, peer.id, peer.heard_at);
        }
    }

    /// Takes the next piece of a peer's stream.
    pub fn handle_frame(&mut self, cx: &mut Context, id: LinkId, body: &[u8]) {
        let Some(peer) = self.peers.get_mut(id).filter(|peer| !peer.is_broken) else { return };
        cx.counters.state.received_bytes += body.len() as u64;
        peer.has_work = true;
        let mut input = std::mem::take(&mut peer.input);
        input.extend_from_slice(body);
        let mut rest = &input[..];
        while let Some(bytes) = Message::split(&mut rest) {
            let outcome = Message::read(bytes).and_then(|it| self.handle(cx, id, it, bytes));
            cx.counters.state_drops.malformed += u64::from(outcome.is_none());
        }
        let (rest, Some(peer)) = (rest.len(), self.peers.get_mut(id)) else { return };
        peer.is_broken = rest
            > if peer.holder.is_some() {
                MAX_FROM_HOLDER.max(cx.config.max_payload.0 + 4096)
            } else {
                MAX_MESSAGE
            };
        cx.counters.state_drops.malformed += u64::from(peer.is_broken);
        if !peer.is_broken {
            peer.keep_input(input, rest);
        }
    }

    fn handle(
        &mut self,
        cx: &mut Context,
        id: LinkId,
        message: Message<'_>,
        bytes: &[u8],
    ) -> Option<()> {
        let (now, peer) = (cx.now, self.peers.get_mut(id)?);
        match message {
            Message::Hello { wall, seen_at } => {
                peer.epoch.is_none().then_some(())?;
                peer.epoch = Some(wall.saturating_sub(now.as_nanos()));
                if peer.holder.is_none() {
                    self.author.place(now, &mut self.directory, seen_at);
                }
                let own = self.directory.table().get(&cx.id.0).filter(|own| own.mark < peer.cursor);
                let (holder, out) =
                    (peer.holder.as_deref().map(|it| (it, self.censor)), &mut peer.output);
                own.inspect(|own| censor::write(holder, Kind::Reserved, own.item(now), out));
                self.values().adjust_clock(self.peers.epochs());
            }
            Message::Entry(Kind::Reserved, item) => match peer.holder.clone() {
                None => self.handle_reserved(cx, id, &item)?,
                Some(border) => self.handle_holders_reserved(cx, (id, &border), item)?,
            },
            Message::Entry(Kind::Values, item) => {
                let rounds = &peer.rounds[Kind::Values as usize];
                rounds.pull.as_ref().filter(|pull| pull.is_fetching())?;
                if let Some(border) = &peer.holder
                    && let Some(grant) = &border.grant
                    && let Err(denial) = censor::check_writer(border, &self.directory, &item)
                        .and(border.may_publish(item.key).then_some(()).ok_or(Denial::Export))
                        .and(
                            self.state
                                .values()
                                .has_room_for_holder(&item, grant.max_stored)
                                .then_some(())
                                .ok_or(Denial::Quota),
                        )
                {
                    cx.deny(grant, denial, item.key);
                    return Some(());
                }
                let is_allowed =
                    rounds.inward.admits(item.key, item.home) && self.fetched.len() < MAX_MESSAGE;
                if is_allowed {
                    self.fetched.push(now, bytes);
                }
                cx.counters.state_drops.forbidden += u64::from(!is_allowed);
            }
            Message::Changed(kind) => peer.rounds[kind as usize].want(now),
            Message::Request(kind, request) => {
                (peer.requests.len() < Kind::ALL.len() * WINDOW).then_some(())?;
                peer.requests.push_back((kind, request));
            }
            Message::Answer(kind, answer) => {
                let outcome = peer.rounds[kind as usize].pull.as_mut()?.handle(now, answer);
                self.peers.settle(cx, id, kind, self.state.values());
                outcome?;
            }
            Message::Unknown => cx.counters.link_drops.unknown_frame += 1,
        }
        Some(())
    }

    fn handle_holders_reserved(
        &mut self,
        cx: &mut Context,
        (from, border): (LinkId, &Border),
        item: Item<'_>,
    ) -> Option<()> {
        let (node, is_member) = (item.version.origin, member::is_key(item.key));
        let quota = border.grant.as_ref()?.max_stored;
        let has_room = self.directory.table().has_room_for_holder(&item, quota, MAX_RESERVED_BYTES);
        match censor::check_writer(border, &self.directory, &item)
            .and(has_room.then_some(()).ok_or(Denial::Quota))
        {
            Ok(()) if is_member || item.is_deleted() => self.handle_reserved(cx, from, &item)?,
            Ok(()) => {
                let key = item.key.get(size_of::<NodeId>()..)?;
                let payload = &(self.censor)(border, Way::FromHolder, key, item.payload);
                self.handle_reserved(cx, from, &Item { payload, ..item })?;
            }
            // It passes on what it has heard of other members, and may have lost sight of them.
            Err(_) if is_member && item.home != border.home => {
                if !censor::is_fair_accusation(cx.now, &self.directory, &item) {
                    return Some(());
                } else if item.key == cx.id.0 {
                    self.author.contest(&item);
                } else if item.key == node.0 {
                    self.detector.relay(cx.now, &mut self.directory, node);
                }
            }
            Err(denial) => cx.deny(border.grant.as_ref()?, denial, &[]),
        }
        Some(())
    }

    fn handle_reserved(&mut self, cx: &mut Context, from: LinkId, item: &Item<'_>) -> Option<()> {
        let (node, is_member) = (item.version.origin, member::is_key(item.key));
        let (peer, table) = (self.peers.get_mut(from)?, self.directory.table());
        let most = if is_member { member::MAX_ENTRY } else { MAX_VALUE };
        (item.key.starts_with(&node.0) && item.headers.is_empty() && item.payload.len() <= most)
            .then_some(())?;
        let place = table.find(item.key);
        match table.at(place.slot) {
            Some(held) if held.version() == item.version => {
                let mark = held.mark;
                self.directory.journal.note_holder(mark, from);
                return Some(());
            }
            Some(held) if held.version() > item.version => return Some(()),
            None if item.is_deleted() && item.deleted_for() > directory::TOMBSTONE_TIME => {
                return Some(());
            }
            _ => {}
        }
        let claim = Claim::of(item.payload);
        if is_member && !item.is_deleted() {
            let member = Member::decode(node, item.payload, MemberState::Alive)?;
            let is_mortal = claim != Some(Claim::Alive);
            (home_of(&member.cluster) == item.home && is_mortal == (item.ttl_ms != 0))
                .then_some(())?;
        } else if !item.is_deleted() {
            (item.ttl_ms == 0).then_some(())?;
        }
        let is_ours =
            item.home == self.home || table.get(&node.0).is_some_and(|it| it.home() == self.home);
        if node == cx.id {
            self.author.contest(item);
        } else if peer.role == Role::Gateway && is_ours {
            // Another cluster may have lost sight of a member, which must then show that it is there.
            if is_member && matches!(claim, None | Some(Claim::Accused)) {
                self.detector.relay(cx.now, &mut self.directory, node);
            }
        } else if !peer.rounds[Kind::Reserved as usize].inward.admits(item.key, item.home) {
            cx.counters.state_drops.forbidden += 1;
        } else if table.has_room(place, item, MAX_RESERVED_BYTES) {
            self.directory.put(cx.now, place, item, from);
        } else {
            cx.counters.state_drops.table_full += 1;
        }
        Some(())
    }

    /// Whether a node that is starting still lacks values that its neighbours may have. Until then it
    /// is not ready, or a rolling restart could stop every node that has them.
    #[inline]
    pub fn is_filling(&self) -> bool {
        !self.has_started && self.peers.has_unpulled()
    }

    /// Does the periodic work.
    pub fn tick(&mut self, cx: &mut Context, links: &Links) {
        let (now, mut rtt) = (cx.now, Duration::ZERO);
        let limit = self.detector.silence_limit(self.directory.alive());
        for peer in self.peers.iter_mut() {
            let Some(link) = links.get(peer.link) else { continue };
            peer.heard_at = link.channel.heard_at().max(peer.heard_at);
            rtt = rtt.max(link.rtt());
            let is_silent = now - peer.heard_at >= limit;
            peer.is_accused &= is_silent;
            if is_silent && !peer.is_accused && self.detector.is_listening(now) {
                self.detector.accuse(cx, &mut self.directory, peer.id);
                peer.is_accused = true;
            }
        }
        self.directory.grace = self.detector.grace(self.directory.alive(), rtt);
        let has_links = !self.peers.is_empty() || self.left_at.is_some();
        self.detector.note_leaves(&mut self.directory);
        self.detector.tick(cx, &mut self.directory, &mut self.author, has_links);
        self.directory.sweep(now);
        for inbox in self.directory.take_laggards() {
            self.state.reset(inbox);
            cx.counters.state_drops.overflow += 1;
        }
        self.peers.tick(cx, self.state.values());
    }

    #[inline]
    pub fn poll_timeout(&self) -> Tick {
        if self.state.has_mail() {
            return Tick::ZERO;
        }
        let has_news = self.pushed < self.directory.journal.end();
        let own = self.author.deadline().min(self.directory.verdict_at()).min(self.resume_at);
        own.min(if has_news { self.push_at } else { Tick::NEVER })
    }

    /// Ends the turn's input, and wakes the links that have something to send.
    #[inline]
    pub fn flush(&mut self, cx: &mut Context, links: &mut Links, is_ready: bool) {
        (self.work, self.has_started) = (0, self.has_started || is_ready);
        if self.poll_timeout() <= cx.now || self.peers.has_changed {
            self.run_due(cx, links);
        }
        self.directory.notify();
    }

    fn run_due(&mut self, cx: &mut Context, links: &mut Links) {
        let now = cx.now;
        if self.state.has_mail() || self.author.deadline() <= now {
            cx.counters.state.refutations +=
                u64::from(self.author.write_due(now, &mut self.directory));
        }
        if self.directory.verdict_at() <= now {
            self.detector.pass_verdicts(now, &mut self.directory, self.home);
        }
        let journal = &mut self.directory.journal;
        if self.pushed < journal.end() && self.push_at <= now {
            self.pushed = journal.end();
            let oldest = self.peers.iter_mut().map(|peer| peer.cursor).min();
            journal.forget_before(oldest.unwrap_or(self.pushed));
            self.push_at = now + MAX_GATHER_TIME.min(GATHER_TIME * self.directory.alive() as u32);
        }
        self.peers.schedule(now);
        (self.resume_at, self.peers.has_changed) = (Tick::NEVER, false);
        for peer in self.peers.iter_mut() {
            peer.has_work |= peer.cursor < self.pushed;
            if peer.has_work {
                links.wake(peer.link);
            }
        }
    }

    /// Hands a link what it has room for. Control frames pass its window, so that is minded here.
    #[inline]
    pub fn exchange(&mut self, cx: &mut Context, id: LinkId, link: &mut Link) {
        if self.peers.get_mut(id).is_some_and(|peer| peer.has_work) {
            self.fill(cx, id, link);
        }
    }

    fn fill(&mut self, cx: &mut Context, id: LinkId, link: &mut Link) {
        let channel = &link.channel;
        let (in_flight, paced_until) = (channel.recovery.in_flight, channel.congestion.resume_at());
        // A link that messages keep full must still carry the member list.
        let least = if channel.control.is_idle() { MAX_CONTROL } else { 0 };
        let mut room = channel.congestion.window().saturating_sub(in_flight);
        if paced_until > cx.now {
            (room, self.resume_at) = (0, self.resume_at.min(paced_until));
        }
        room = room.max(least);
        while room > 0 && link.channel.control.has_room() {
            self.compose(cx, id);
            let Some(peer) = self.peers.get_mut(id) else { return };
            if peer.unsent() == 0 {
                peer.has_work = self.work >= MAX_SCAN;
                if peer.has_work {
                    self.resume_at = Tick::ZERO;
                }
                return;
            }
            let len = peer.transmit(link);
            cx.counters.state.sent_bytes += len as u64;
            room = room.saturating_sub(len);
        }
    }

    /// Writes messages for a peer until they fill a frame: changes first, then requests and answers.
    fn compose(&mut self, cx: &mut Context, id: LinkId) {
        let Self { state, directory, work, .. } = self;
        let Some(peer) = self.peers.get_mut(id).filter(|peer| peer.epoch.is_some()) else { return };
        let (now, journal, reserved) = (cx.now, &directory.journal, directory.table());
        let holder = peer.holder.clone();
        let holder = holder.as_deref().map(|border| (border, self.censor));
        if journal.has_passed(peer.cursor) {
            peer.send(&Message::Changed(Kind::Reserved));
            peer.cursor = journal.end();
            cx.counters.state_drops.overflow += 1;
        }
        while peer.unsent() < MAX_CONTROL
            && let Some(entry) = journal.next(reserved, &mut peer.cursor, self.pushed, id)
        {
            if peer.rounds[Kind::Reserved as usize].outward.admits(entry.key(), entry.home()) {
                censor::write(holder, Kind::Reserved, entry.item(now), &mut peer.output);
                cx.counters.state.sent_entries += 1;
            }
        }
        let with_table = |kind, read: &mut dyn FnMut(&Table, Duration)| match kind {
            Kind::Reserved => read(reserved, Duration::ZERO),
            Kind::Values => state.values().with_table(now, cx.config.retention_time, read),
        };
        for kind in Kind::ALL {
            let (rounds, output) = (&mut peer.rounds[kind as usize], &mut peer.output);
            let has_room = kind == Kind::Reserved || self.fetched.len() < MAX_UNAPPLIED;
            while let Some(pull) = rounds.pull.as_mut().filter(|pull| pull.has_request())
                && has_room
                && *work < MAX_SCAN
            {
                with_table(kind, &mut |table, min_age| {
                    let request = pull.poll(table, &rounds.inward, min_age, work);
                    request.into_iter().for_each(|it| Message::Request(kind, it).write(output));
                });
            }
        }
        while peer.unsent() < MAX_CONTROL
            && *work < MAX_SCAN
            && let Some((kind, request)) = peer.requests.pop_front()
        {
            with_table(kind, &mut |table, _| {
                let source = (kind, table, &peer.rounds[kind as usize].outward);
                let (read, sent) =
                    reconcile::answer(now, source, holder, &request, &mut peer.output);
                *work += read;
                cx.counters.state.sent_entries += sent;
                if kind == Kind::Values && sent > 0 {
                    self.served_at = Some(now);
                }
            });
        }
    }

    /// Values that have come by reconciliation, for the driver to apply.
    #[inline]
    pub fn poll_fetched(&mut self) -> Option<Fetched> {
        if self.fetched.len() >= MAX_UNAPPLIED {
            self.peers.iter_mut().for_each(|peer| peer.has_work = true);
            self.resume_at = Tick::ZERO;
        }
        (!self.fetched.is_empty()).then(|| std::mem::take(&mut self.fetched))
    }

    /// Tells the cluster that this node is leaving.
    pub fn leave(&mut self, now: Tick) {
        self.author.write_due(now, &mut self.directory);
        self.author.leave(now, &mut self.directory);
        (self.left_at, self.push_at) = (Some(now), Tick::ZERO);
    }

    /// Whether that is on its way to every neighbour and none is fetching values, or they have had their time.
    pub fn has_said_farewell(&self, now: Tick) -> bool {
        let waited = now - self.left_at.unwrap_or(now);
        let is_told = |peer: &Peer| peer.cursor >= self.pushed && peer.unsent() == 0;
        let is_serving = self.served_at.is_some_and(|at| now - at < FAREWELL_TIME);
        (waited >= FAREWELL_TIME || self.peers.iter().all(is_told))
            && (waited >= HANDOVER_TIME || !is_serving)
    }
}
