//! The protocol as a state machine. It has no sockets or clock, and reaches storage only through
//! its [`Chain`].
//!
//! Feed it with the `handle_*` calls. After any number of them, carry out [`Relay::poll_command`],
//! call [`Relay::poll_transmit`] for each connection that has room, publish what
//! [`Relay::poll_backbone`] yields, and sleep until [`Relay::poll_timeout`].
//!
//! [`Relay`] itself only routes: each of its fields is a part that owns its state.

mod backbone;
mod backfill;
mod book;
mod context;
mod exchange;
mod fetch;
mod framing;
mod handshake;
mod import;
mod mode;
mod offers;
mod orphans;
mod peer;
mod peers;
mod polling;
mod report;
mod serve;
mod store;
mod sync;
mod transactions;
mod tree;
mod view;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

pub use backbone::{BLOCK_SUBJECT, SUBJECT_PREFIX, TRANSACTION_SUBJECT};
use backbone::{Backbone, Incoming};
use backfill::Backfill;
use context::Context;
pub use context::{Command, Now, PeerId};
use framing::Input;
use import::Outcome;
use offers::Offers;
use peer::Phase;
use peers::{BACKBONE, Peers};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use report::StallDetector;
use serve::{MAX_GAP, Request, Writer};
use store::Store;
use sync::Syncer;
use transactions::{Fanout, TransactionPool};
use tree::BlockTree;

use super::counters::Totals;
use super::wire::{self, Block, Frame, Message, WireError, kind};
use super::{Chain, Config, Mode, Origin, Status};
use crate::counters::{Count, Counters};
use crate::gossip::{self, Messages};
use crate::time::Tick;

const TICK: Duration = Duration::from_secs(1);
/// How often to tell peers where we stand, sweep the mempool, and retry a failed write.
const ROUND: Duration = Duration::from_secs(5);

/// A ledger relay.
pub struct Relay {
    cx: Context,
    peers: Peers,
    tree: BlockTree,
    syncer: Syncer,
    offers: Offers,
    pool: TransactionPool,
    backbone: Backbone,
    backfill: Backfill,
    stall: StallDetector,
    next_tick: Tick,
    next_round: Tick,
    logged_at: Tick,
}

impl Relay {
    /// A relay that goes on from where `chain` stands.
    pub fn new(config: &Config, chain: Box<dyn Chain>, now: Now, seed: u64) -> io::Result<Self> {
        let (rng, totals) = (ChaCha8Rng::seed_from_u64(seed), Totals::default());
        let mut cx =
            Context { config: config.clone(), now, rng, totals, are_later_tags_known: false };
        let mut tree = BlockTree::new(Store::new(chain));
        Ok(Self {
            peers: Peers::new(&mut cx, tree.store.chain())?,
            syncer: Syncer::new(&cx, &mut tree),
            offers: Offers::default(),
            pool: TransactionPool::new(config)?,
            backbone: Backbone::new(&mut cx),
            backfill: Backfill::default(),
            stall: StallDetector::default(),
            next_tick: now.tick,
            next_round: now.tick + ROUND,
            logged_at: now.tick,
            cx,
            tree,
        })
    }

    /// Takes an inbound connection. `None` means that it should be closed.
    pub fn handle_accepted(&mut self, now: Now, from: SocketAddr) -> Option<PeerId> {
        self.cx.now = now;
        let peer = self.peers.accept(&mut self.cx, from)?;
        self.handle_connected(now, peer, from);
        Some(peer)
    }

    /// Takes the news that a [`Command::Dial`] has reached `address`.
    pub fn handle_connected(&mut self, now: Now, peer: PeerId, address: SocketAddr) {
        self.cx.now = now;
        let Some(at) = self.peers.find(peer) else { return };
        let node_id = self.peers.own_id(self.peers[at].origin);
        let peer = &mut self.peers[at];
        (peer.address, peer.phase, peer.since) = (Some(address), Phase::Handshaking, now.tick);
        peer.send(&mut self.cx, &handshake::hello(self.tree.status(self.syncer.mode()), node_id));
    }

    /// Takes the news that a connection has ended, or could not be made.
    pub fn handle_closed(&mut self, now: Now, peer: PeerId, reason: &str) {
        self.cx.now = now;
        let Some(at) = self.peers.find(peer) else { return };
        self.peers.note_closed(&mut self.cx, at, reason);
        self.settle();
    }

    /// Takes the next bytes of a connection.
    pub fn handle_bytes(&mut self, now: Now, peer: PeerId, bytes: &[u8]) {
        self.cx.now = now;
        let Some(at) = self.peers.find(peer) else { return };
        let mut reader = std::mem::take(&mut self.peers[at].reader);
        reader.read(bytes, |input| {
            match input {
                Input::Frame(frame) => self.on_frame(at, frame),
                Input::Oversized { kind, len } => self.on_oversized(at, kind, len),
            }
            self.peers[at].phase != Phase::Closed
        });
        self.peers[at].reader = reader;
        self.settle();
    }

    /// Takes a message that gossip has delivered on a subject under [`SUBJECT_PREFIX`].
    pub fn handle_backbone(&mut self, now: Now, message: &gossip::Message<'_>) {
        self.cx.now = now;
        let is_well_formed = match message.subject {
            _ if !self.cx.config.dlt_backbone => return,
            subject if subject == TRANSACTION_SUBJECT.as_bytes() => {
                self.on_transaction(BACKBONE, message.payload).is_ok()
            }
            _ => self.on_backbone(message).inspect(|()| self.settle()).is_some(),
        };
        self.cx.totals.drops.malformed += u64::from(!is_well_formed);
    }

    /// Does what is due.
    pub fn handle_timeout(&mut self, now: Now) {
        self.cx.now = now;
        if now.tick < self.next_tick {
            return;
        }
        self.next_tick = now.tick + TICK;
        let Self { cx, peers, tree, .. } = self;
        peers.handle_tick(cx, tree.store.chain());
        self.syncer.handle_tick(cx, tree, peers);
        self.backfill.handle_tick(now.tick);
        self.stall.handle_tick(cx, tree, peers);
        if now.tick >= self.next_round {
            self.next_round = now.tick + ROUND;
            self.begin_round();
        }
        if !self.tree.store.is_paused
            && now.tick - self.logged_at >= self.cx.config.dlt_stats_interval
        {
            self.logged_at = now.tick;
            let status = self.status();
            tracing::info!("ledger {status}");
            status.peers.iter().for_each(|peer| tracing::info!("ledger {peer}"));
        }
        self.settle();
    }

    /// When to call [`Relay::handle_timeout`].
    pub fn poll_timeout(&self) -> Tick {
        self.next_tick
    }

    /// The next connection to make or end.
    pub fn poll_command(&mut self) -> Option<Command> {
        self.peers.poll_command()
    }

    /// Whether [`Relay::poll_transmit`] has something for the connection.
    pub fn has_output(&self, peer: PeerId) -> bool {
        let is_paused = self.tree.store.is_paused;
        self.peers.find(peer).is_some_and(|at| self.peers[at].backlog.has_output(is_paused))
    }

    /// Appends whole frames for a connection. Call it only when what came before has been written.
    pub fn poll_transmit(&mut self, now: Now, peer: PeerId, out: &mut Vec<u8>) {
        self.cx.now = now;
        let Some(at) = self.peers.find(peer) else { return };
        let Self { cx, tree, peers, syncer, .. } = self;
        Writer { cx, tree, mode: syncer.mode(), peer: &mut peers[at], out }.write();
    }

    /// Hands over the messages that are waiting to be published.
    pub fn poll_backbone(&mut self, publish: impl FnOnce(Messages<'_>)) {
        publish(Messages::new(&self.take_backbone_records().unwrap_or_default(), 0));
    }

    /// The same messages as gossip records, each with its subject.
    pub(crate) fn take_backbone_records(&mut self) -> Option<Vec<u8>> {
        self.backbone.take_records()
    }

    /// Counts messages to or from the backbone that its driver had no room for.
    pub(crate) fn note_backbone_drops(&mut self, count: u64) {
        self.cx.totals.drops.backbone_queue_full += count;
    }

    /// While paused, the relay writes nothing to the chain and serves no blocks, but keeps its
    /// peers. On resuming it fills the gap.
    pub fn set_paused(&mut self, now: Now, is_paused: bool) {
        self.cx.now = now;
        if std::mem::replace(&mut self.tree.store.is_paused, is_paused) != is_paused {
            self.syncer.restart(&self.cx);
            self.peers.choose_fork(&mut self.cx, &mut self.tree);
            self.settle();
        }
    }

    /// Changes how often the statistics are logged, to no less than 30 s.
    pub fn set_stats_interval(&mut self, interval: Duration) {
        self.cx.config.dlt_stats_interval = interval.max(Config::MIN_STATS_INTERVAL);
    }

    /// Where the relay and its peers stand.
    pub fn status(&self) -> Status {
        let (store, mempool) = (&self.tree.store, self.pool.mempool());
        Status {
            mode: self.syncer.mode(),
            stalled: self.stall.is_stalled(store.head()),
            paused: store.is_paused,
            fork: self.tree.fork_state(),
            head: store.height(),
            head_id: store.head().to_string(),
            head_time: store.head_time(),
            behind: report::blocks_behind(&self.peers, store.height()),
            lib: store.floor(),
            earliest: store.earliest(),
            mempool_transactions: mempool.len(),
            mempool_bytes: mempool.bytes(),
            storage_error: store.write_error().map(str::to_owned),
            peers: report::peer_statuses(self.cx.now.tick, &self.peers, &self.syncer.fetcher),
        }
    }

    #[inline]
    fn on_frame(&mut self, at: usize, frame: Frame<'_>) {
        let handled = match frame.kind {
            kind::TRANSACTION => self.on_transaction(at, frame.payload),
            _ => Message::parse(frame).map(|message| self.on_message(at, frame, message)),
        };
        let Err(error) = handled else { return };
        if error == WireError::UnknownTag {
            self.cx.totals.drops.unknown_tag += 1;
            return;
        }
        self.cx.totals.drops.malformed += 1;
        if frame.kind == kind::RANGE {
            return self.syncer.fetcher.on_unreadable_range(self.cx.now.tick, self.peers[at].id);
        }
        self.peers.close(
            &mut self.cx,
            at,
            &format!("message {} is malformed: {error}", frame.kind),
        );
    }

    /// A node sends all the blocks that a gap fill names, whatever their size.
    fn on_oversized(&mut self, at: usize, kind: u32, len: usize) {
        self.cx.totals.drops.oversized_frame += 1;
        if kind == kind::GAP_REPLY
            && self.peers.is_followed(at)
            && len / MAX_GAP as usize <= wire::MAX_PAYLOAD
        {
            self.syncer.fetcher.on_oversized_reply(self.cx.now.tick, self.peers[at].id, len);
        } else {
            self.peers.refuse_oversized(&mut self.cx, at);
        }
    }

    fn on_message(&mut self, at: usize, frame: Frame<'_>, message: Message<'_>) {
        let Self { cx, peers, tree, syncer, .. } = self;
        let (now, id, strikes) = (cx.now.tick, peers[at].id, peers[at].strikes);
        match message {
            Message::Hello(hello) => {
                cx.are_later_tags_known |=
                    peers[at].origin == Origin::Upstream && wire::is_later_hello(frame.payload);
                syncer.fetcher.note_hello(now, id);
                handshake::on_hello(cx, tree, peers, at, syncer.mode(), &hello);
            }
            Message::HelloReply(reply) => handshake::on_hello_reply(cx, &mut peers[at], &reply),
            Message::Status(it) => {
                handshake::on_position(cx, tree, peers, at, &it.position, it.node_status)
            }
            // An answer would tell another relay that we had dropped its request for blocks.
            Message::SpanRequest(_) if tree.store.is_paused => {}
            Message::SpanRequest(request) => {
                let span = tree.store.id(request.number).map(|_| tree.store.span());
                peers[at].send(cx, &Message::SpanReply(span.unwrap_or_default(), span.is_some()));
            }
            Message::SpanReply(span, has_blocks) => {
                syncer.fetcher.note_alive(now, id);
                if has_blocks && peers.is_followed(at) {
                    polling::on_span(cx, &mut peers[at], span);
                }
            }
            Message::GetRange(it) => peers[at].backlog.queue_request(cx, Request::Range(it)),
            Message::GetBlock(it) => peers[at].backlog.queue_request(cx, Request::Block(it.number)),
            Message::GapRequest(numbers) if (1..=MAX_GAP as usize).contains(&numbers.len()) => {
                let numbers = numbers.iter().copied().map(u32::from_le_bytes).collect();
                peers[at].backlog.queue_request(cx, Request::Gap(numbers));
            }
            Message::GapRequest(_) => {
                peers.strike(cx, at, "a gap fill must ask for 1 to 100 blocks")
            }
            Message::Range(blocks, tail) => {
                syncer.on_blocks(cx, tree, peers, at, &blocks, Some(tail))
            }
            Message::GapReply(blocks) => syncer.on_blocks(cx, tree, peers, at, &blocks, None),
            Message::Block(block, _) => {
                if syncer.on_block(cx, tree, peers, at, &block) == Outcome::Unproven {
                    self.offer(at, &block);
                }
            }
            Message::NotAvailable(number) => peers[at].polls.on_not_available(number),
            Message::PeersRequest => exchange::on_request(cx, peers, at),
            Message::Peers(records) => exchange::on_reply(cx, peers, at, records),
            Message::PeersLimited(seconds) => peers[at].peer_exchange.on_limited(now, seconds),
            Message::SoftBan(seconds, reason) => peers.on_soft_ban(cx, at, seconds, reason),
            // Transactions take a shorter way.
            Message::Transaction(_) => {}
            Message::Unknown(_) => {
                cx.totals.drops.unknown_type += 1;
                return;
            }
        }
        if self.peers[at].strikes == strikes {
            self.peers[at].strikes = 0;
        }
    }

    /// `None` means that the message is malformed.
    fn on_backbone(&mut self, message: &gossip::Message<'_>) -> Option<()> {
        let Self { cx, peers, tree, syncer, backbone, backfill, .. } = self;
        match backbone.parse(message)? {
            Incoming::Block(block) => {
                peers[BACKBONE].phase = Phase::Active;
                syncer.on_block(cx, tree, peers, BACKBONE, &block);
            }
            Incoming::Offer(block) => self.offer(BACKBONE, &block),
            Incoming::Want { is_retry, request } => {
                let is_first_hand = peers.has_connected_source();
                backbone.answer_want(
                    cx,
                    &mut tree.store,
                    message.key,
                    request,
                    is_retry,
                    is_first_hand,
                );
            }
            Incoming::Range(blocks, tail) => {
                syncer.on_blocks(cx, tree, peers, BACKBONE, &blocks, Some(tail))
            }
            Incoming::Heartbeat(beat) if peers.is_followed(BACKBONE) => {
                backbone.on_heartbeat(tree, &mut peers[BACKBONE], &beat);
                backfill.note_log(beat.relay, beat.earliest);
            }
            Incoming::HistoryRequest { newest, count } => {
                backbone.answer_history(cx, &mut tree.store, newest, count)
            }
            Incoming::History(answer) => backfill.on_history(cx, &mut tree.store, answer)?,
            Incoming::Heartbeat(_) | Incoming::Other => {}
        }
        Some(())
    }

    #[inline]
    fn on_transaction(&mut self, at: usize, payload: &[u8]) -> Result<(), WireError> {
        let Self { cx, peers, tree, syncer, backbone, pool, .. } = self;
        pool.admit(cx, &tree.store, Fanout { peers, backbone, mode: syncer.mode() }, at, payload)
    }

    fn offer(&mut self, at: usize, block: &Block<'_>) {
        let Self { cx, peers, tree, backbone, offers, .. } = self;
        if offers.offer(cx, &tree.store, peers, backbone, at, block) {
            self.syncer.importer.doubt(block.id());
        }
    }

    fn begin_round(&mut self) {
        let Self { cx, peers, tree, backbone, .. } = self;
        peers.begin_round();
        self.offers.begin_round();
        backbone.begin_round(&mut peers[BACKBONE]);
        if !tree.store.is_paused {
            exchange::ask(cx, peers);
            polling::refresh_spans(cx, peers);
            if self.syncer.mode() == Mode::Forward && !tree.store.is_empty() {
                backbone.publish_heartbeat(cx, &tree.store);
            }
        }
        self.sweep_mempool();
    }

    /// Acts on whatever a call has changed.
    fn settle(&mut self) {
        let Self { cx, peers, tree, syncer, backbone, .. } = self;
        if peers.remove_closed() {
            syncer.fetcher.forget_closed(peers);
            peers.choose_fork(cx, tree);
        }
        let has_mode_changed = syncer.advance(cx, tree, peers, backbone);
        if has_mode_changed {
            peers.begin_round();
        }
        let has_caught_up = has_mode_changed && syncer.mode() == Mode::Forward;
        if has_caught_up && !tree.store.is_empty() {
            let height = tree.store.height();
            tree.store.changes.unannounced.get_or_insert(height);
            tree.store.changes.is_news_to_backbone = true;
        }
        if tree.store.can_write(cx.now.tick) {
            self.backfill.request(cx, &mut tree.store, backbone);
        }
        if has_caught_up || tree.store.changes.unswept.is_some() {
            self.sweep_mempool();
        }
        self.announce_blocks();
    }

    fn sweep_mempool(&mut self) {
        let Self { cx, peers, tree, syncer, backbone, pool, .. } = self;
        pool.sweep(cx, &mut tree.store, Fanout { peers, backbone, mode: syncer.mode() });
    }

    fn announce_blocks(&mut self) {
        let Self { cx, peers, tree, .. } = self;
        let Some(first) = tree.store.changes.unannounced.take() else { return };
        if std::mem::take(&mut tree.store.changes.is_news_to_backbone) {
            self.backbone.publish_blocks(cx, &mut tree.store, first);
        }
        for peer in peers.connections_mut() {
            peer.compare(tree);
            serve::announce(cx.now.tick, peer, first, tree.store.height());
        }
        self.offers.on_head(cx, peers, tree.store.head());
    }
}

impl Counters for Relay {
    fn read_into(&self, counts: &mut Vec<Count>) {
        let mut totals = self.cx.totals.clone();
        totals.work.storage_errors = self.tree.store.errors();
        totals.read_into(counts);
    }
}
