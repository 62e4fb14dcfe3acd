//! A stand-in for a real node, which strikes and bans for all that one does. It has no sockets.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use bruit::dlt::wire::*;

/// How far its last irreversible block trails its head.
const LIB_DEPTH: u32 = 100;
/// The same, on a network of 21 validators that all take part.
const USUAL_LIB_DEPTH: u32 = 15;
const MAX_STRIKES: u32 = 10;

#[derive(Clone)]
struct Stored {
    id: BlockId,
    previous: BlockId,
    bytes: Vec<u8>,
}

#[derive(PartialEq)]
enum Taken {
    Applied,
    Aside,
    Known,
    Invalid,
    DeadFork,
}

/// What lasts for one connection.
#[derive(Default)]
pub struct Link {
    pub is_active: bool,
    pub exchange: bool,
    pub their: Position,
    pub their_status: u8,
    their_id: PublicKey,
    claim: u32,
    strikes: u32,
    idle_ranges: u32,
    is_asking: bool,
    input: Vec<u8>,
    pub output: Vec<u8>,
}

#[derive(Default)]
pub struct Strict {
    main: Vec<Stored>,
    aside: HashMap<BlockId, Stored>,
    /// The block that came first at each height.
    first_seen: HashMap<u32, BlockId>,
    /// Blocks that were pushed to it during a snapshot, while one is being taken.
    queued: Option<Vec<Vec<u8>>>,
    is_from_snapshot: bool,
    /// Its last irreversible block stays at this number, as when validators are missing.
    pub held_lib: Option<u32>,
    /// The keys that may sign a block, unless any may.
    pub validators: Option<Vec<PublicKey>>,
    pub node_id: PublicKey,
    pub unix: u32,
    pub is_syncing: bool,
    /// It records what comes, and answers nothing but a hello.
    pub is_deaf: bool,
    /// It says 0 for its earliest block, as a node that began without a snapshot does.
    pub hides_earliest: bool,
    pub link: Link,
    /// A second connection, which it made because the relay is among its own seeds.
    pub dialled: Option<Link>,
    /// Every strike and ban that it has given, whether or not later reset.
    pub offences: Vec<String>,
    /// Type and payload of every frame but ranges.
    pub heard: Vec<(u32, Vec<u8>)>,
    /// The number of blocks in each range.
    pub ranges: Vec<usize>,
    pub pushed: Vec<BlockId>,
}

impl Strict {
    pub fn holding(blocks: &[Vec<u8>]) -> Self {
        static NODES: AtomicU64 = AtomicU64::new(1);
        let mut node = Self::default();
        node.node_id.0[..8].copy_from_slice(&NODES.fetch_add(1, Ordering::Relaxed).to_le_bytes());
        node.main = blocks.iter().map(|bytes| stored(&Block::parse(bytes).unwrap())).collect();
        node
    }

    pub fn deaf(self) -> Self {
        Self { is_deaf: true, ..self }
    }

    /// As the shipped config has it: ranges end at its last irreversible block, and above that it
    /// answers with whichever block came first, even one of a branch that lost.
    pub fn started_from_snapshot(self) -> Self {
        Self { is_from_snapshot: true, ..self }
    }

    /// Until [`Self::end_snapshot`] it drops requests without a word.
    pub fn begin_snapshot(&mut self) {
        self.queued = Some(Vec::new());
    }

    /// Applies what came meanwhile, but passes none of it on. If nothing came, it says hello.
    pub fn end_snapshot(&mut self) {
        let queued = self.queued.take().expect("a snapshot has begun");
        if queued.is_empty() {
            self.say_hello();
        }
        queued.iter().for_each(|bytes| _ = self.learn(bytes));
    }

    pub fn head(&self) -> BlockId {
        self.main.last().map(|block| block.id).unwrap_or_default()
    }

    pub fn heard(&self, kind: u32) -> Vec<Message<'_>> {
        let frames = self.heard.iter().filter(|(heard, _)| *heard == kind);
        frames.map(|(_, payload)| Message::parse(Frame { kind, payload }).unwrap()).collect()
    }

    pub fn connect(&mut self) {
        self.link = Link::default();
        self.say_hello();
    }

    pub fn say_hello(&mut self) {
        let Status { position, node_status, .. } = self.status();
        let node_id = self.node_id;
        self.send(&Message::Hello(Hello {
            version: 1,
            position,
            node_status,
            node_id,
            ..Hello::default()
        }));
    }

    pub fn send(&mut self, message: &Message<'_>) {
        message.write(&mut self.link.output);
    }

    /// Takes a block from elsewhere, without telling anybody.
    pub fn learn(&mut self, bytes: &[u8]) -> bool {
        self.take(&Block::parse(bytes).unwrap()) == Taken::Applied
    }

    /// Takes a block from elsewhere, and pushes it if it becomes the head.
    pub fn produce(&mut self, bytes: &[u8]) {
        if let Some(queued) = &mut self.queued {
            queued.push(bytes.to_vec());
        } else if self.learn(bytes) {
            self.broadcast(|node| node.push(bytes));
        }
    }

    /// Sends once to each node id, and prefers the connection that it dialled.
    fn broadcast(&mut self, send: impl Fn(&mut Self)) {
        let is_open = |link: &Link| link.is_active && link.exchange && !link.is_asking;
        let reached = self.dialled.as_ref().filter(|link| is_open(link)).map(|link| link.their_id);
        if reached.is_some() {
            self.on_dialled(&send);
        }
        if is_open(&self.link) && reached != Some(self.link.their_id) {
            send(self);
        }
    }

    /// Acts with the connection that it dialled in place of the other.
    pub fn on_dialled<T>(&mut self, act: impl FnOnce(&mut Self) -> T) -> T {
        let other = std::mem::replace(&mut self.link, self.dialled.take().unwrap_or_default());
        let result = act(self);
        self.dialled = Some(std::mem::replace(&mut self.link, other));
        result
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.send(&Message::Block(
            Block::parse(bytes).unwrap(),
            Tail { next_available: 0, is_last: true },
        ));
    }

    pub fn send_transaction(&mut self, payload: &[u8]) {
        Frame { kind: 5113, payload }.write(&mut self.link.output);
    }

    pub fn status(&self) -> Status {
        let (head, lib) = (self.head(), self.at(self.lib()).map(|it| it.id).unwrap_or_default());
        let earliest = if self.hides_earliest { 0 } else { self.earliest() };
        let span = Span { earliest, latest: self.latest() };
        let position =
            Position { head, head_number: head.number(), lib, lib_number: lib.number(), span };
        Status {
            fork_status: 0,
            position,
            node_status: if self.is_syncing { SYNC } else { FORWARD },
        }
    }

    pub fn receive(&mut self, bytes: &[u8]) {
        let mut input = std::mem::take(&mut self.link.input);
        input.extend_from_slice(bytes);
        let mut rest = input.as_slice();
        while let Some(frame) = Frame::split_off(&mut rest).expect("no frame is over 2 MiB") {
            if frame.kind != 5105 {
                self.heard.push((frame.kind, frame.payload.to_vec()));
            }
            match Message::parse(frame) {
                Ok(message) => {
                    let strikes = self.link.strikes;
                    self.handle(message);
                    if self.link.strikes == strikes && frame.kind != 5113 {
                        self.link.strikes = 0;
                    }
                }
                Err(WireError::UnknownTag) if self.is_deaf => {}
                Err(error) => self.offences.push(format!("closed for {}: {error}", frame.kind)),
            }
        }
        let used = input.len() - rest.len();
        input.drain(..used);
        self.link.input = input;
    }

    fn handle(&mut self, message: Message<'_>) {
        match message {
            Message::Hello(hello) => {
                let theirs = hello.position;
                let is_aligned = theirs.head_number == 0
                    || self.knows(theirs.head)
                    || self.main.first().is_some_and(|first| first.previous == theirs.head)
                    || self.knows(theirs.lib);
                (self.link.exchange, self.link.their_id) = (is_aligned, hello.node_id);
                self.link.is_active |= is_aligned || self.is_syncing || hello.node_status == SYNC;
                let Status { position, node_status, .. } = self.status();
                self.send(&Message::HelloReply(HelloReply {
                    exchange_enabled: is_aligned,
                    fork_alignment: is_aligned,
                    span: position.span,
                    node_status,
                    ..HelloReply::default()
                }));
                self.note(theirs, hello.node_status);
            }
            Message::HelloReply(reply) => {
                self.link.is_active = true;
                self.link.exchange |= reply.exchange_enabled;
            }
            Message::Status(status) => {
                let has_caught_up = self.link.their_status == SYNC && status.node_status == FORWARD;
                self.link.exchange |= has_caught_up && self.knows(status.position.head);
                self.note(status.position, status.node_status);
            }
            Message::Block(block, _) if self.queued.is_some() => self.produce(block.bytes),
            _ if self.queued.is_some() => {}
            Message::Block(block, _) => {
                self.pushed.push(block.id());
                self.link.claim = self.link.claim.max(block.number());
                match self.take(&block) {
                    Taken::Applied => self.link.exchange = true,
                    Taken::Invalid => self.offend("strike: an invalid block"),
                    Taken::DeadFork => self.offend("ban: a dead-fork block"),
                    Taken::Aside | Taken::Known => {}
                }
                self.catch_up();
            }
            Message::Range(blocks, _) if self.is_deaf => self.ranges.push(blocks.list.len()),
            Message::Transaction(transaction) => {
                let life = i64::from(transaction.terms.expiration) - i64::from(self.unix);
                if !(0..=24 * 3600).contains(&life) || transaction.bytes.len() > 65_536 {
                    self.offend("strike: a transaction that is expired, distant or large");
                }
            }
            Message::GapRequest(numbers) if !(1..=100).contains(&numbers.len()) => {
                self.offend("strike: a gap fill of the wrong size");
            }
            Message::Unknown(_) => self.offend("strike: an unknown type"),
            _ if self.is_deaf => {}
            Message::Range(blocks, tail) => self.on_range(&blocks.list, tail),
            Message::GetRange(request) => self.serve_range(request),
            Message::GapRequest(numbers) => {
                // It does not cut the answer to the size of a frame.
                let held = numbers.iter().filter_map(|it| self.by_number(u32::from_le_bytes(*it)));
                let list = held.map(|held| Block::parse(&held.bytes).unwrap()).collect();
                let mut frame = Vec::new();
                Message::GapReply(Blocks { list, is_cut_short: false }).write(&mut frame);
                self.link.output.extend(frame);
            }
            Message::GetBlock(BlockRequest { number, .. }) => match self.by_number(number).cloned()
            {
                Some(held) => {
                    let block = Block::parse(&held.bytes).unwrap();
                    self.send(&Message::Block(block, self.tail_after(number)));
                }
                None => self.send(&Message::NotAvailable(number)),
            },
            Message::SpanRequest(request) => {
                let span = self.by_number(request.number).map(|_| self.status().position.span);
                self.send(&Message::SpanReply(span.unwrap_or_default(), span.is_some()));
            }
            _ => {}
        }
    }

    fn offend(&mut self, offence: &str) {
        self.offences.push(offence.to_owned());
        self.link.strikes += 1;
        if self.link.strikes == MAX_STRIKES {
            self.offences.push("ban: ten strikes".to_owned());
        }
    }

    fn note(&mut self, theirs: Position, status: u8) {
        (self.link.their, self.link.their_status) = (theirs, status);
        self.link.claim = self.link.claim.max(theirs.head_number).max(theirs.span.latest);
        self.catch_up();
    }

    fn catch_up(&mut self) {
        let head = self.head().number();
        if self.is_deaf || self.link.is_asking || self.link.claim <= head {
            return;
        }
        self.is_syncing |= self.link.claim > head + 2;
        let from =
            if self.link.claim > head + 2 && self.ranges.is_empty() { self.lib() } else { head };
        let start = from.max(self.link.their.span.earliest).max(1);
        self.link.is_asking = true;
        self.send(&Message::GetRange(RangeRequest {
            start,
            end: start + 199,
            anchor: self.head(),
        }));
    }

    fn on_range(&mut self, blocks: &[Block<'_>], tail: Tail) {
        self.ranges.push(blocks.len());
        let taken: Vec<_> = blocks.iter().map(|block| self.take(block)).collect();
        let has_applied = taken.contains(&Taken::Applied);
        self.link.idle_ranges = if has_applied { 0 } else { self.link.idle_ranges + 1 };
        if taken.contains(&Taken::DeadFork) {
            self.offend("ban: a dead-fork block in a range");
        } else if !blocks.is_empty() && !has_applied && !taken.contains(&Taken::Aside) {
            self.offend("strike: a range with nothing new");
        } else if self.is_syncing && self.link.idle_ranges >= 5 && !blocks.is_empty() {
            self.offend("ban: five ranges that never apply");
        }
        self.link.exchange |= has_applied;
        self.link.is_asking = false;
        if (tail.is_last || self.link.claim <= self.head().number()) && self.is_syncing {
            self.is_syncing = false;
            self.send(&Message::Status(self.status()));
        } else if has_applied {
            self.catch_up();
        }
    }

    fn serve_range(&mut self, request: RangeRequest) {
        let (mut size, end) = (0, request.end.min(self.latest()));
        let held = (request.start..=end).filter_map(|number| self.at(number));
        let list: Vec<_> = held
            .take_while(|held| {
                let is_first = size == 0;
                size += held.bytes.len();
                is_first || size <= MAX_PAYLOAD - 65_536
            })
            .map(|held| Block::parse(&held.bytes).unwrap())
            .collect();
        let tail = list.last().map_or(Tail::default(), |last| self.tail_after(last.number()));
        let mut frame = Vec::new();
        Message::Range(Blocks { list, is_cut_short: false }, tail).write(&mut frame);
        self.link.output.extend(frame);
    }

    fn tail_after(&self, number: u32) -> Tail {
        let is_last = number >= self.latest();
        Tail { next_available: if is_last { 0 } else { number + 1 }, is_last }
    }

    fn take(&mut self, block: &Block<'_>) -> Taken {
        let new = stored(block);
        if self.knows(new.id) {
            return Taken::Known;
        }
        if !block.is_opaque() && block.compute_merkle_root() != *block.merkle_root {
            return Taken::Invalid;
        }
        let head = self.head();
        let is_forged = (self.validators.as_ref())
            .is_some_and(|keys| block.signer().is_none_or(|key| !keys.contains(&key)));
        if self.main.is_empty() || new.previous == head {
            if is_forged {
                return Taken::Invalid;
            }
            self.main.push(new);
            return Taken::Applied;
        }
        if block.number() <= head.number() && !self.knows(new.previous) {
            return Taken::DeadFork;
        }
        let parent = |block: &Stored| self.aside.get(&block.previous).cloned();
        let branch: Vec<_> = std::iter::successors(Some(new.clone()), parent).collect();
        let base = branch[branch.len() - 1].previous;
        // It checks the signer only of a block that it applies.
        if block.number() <= head.number() || !self.is_on_main(base) || is_forged {
            // What cannot be linked is of no use later, as far as this stand-in goes.
            if self.knows(new.previous) {
                if block.number() > head.number() {
                    self.first_seen.entry(block.number()).or_insert(new.id);
                }
                self.aside.insert(new.id, new);
            }
            return Taken::Aside;
        }
        if base.number() < self.lib() {
            return Taken::DeadFork;
        }
        let undone = self.main.split_off((base.number() + 1 - self.earliest()) as usize);
        for block in &undone {
            self.first_seen.entry(block.id.number()).or_insert(block.id);
        }
        self.aside.extend(undone.into_iter().map(|block| (block.id, block)));
        for block in branch.into_iter().rev() {
            self.aside.remove(&block.id);
            self.main.push(block);
        }
        Taken::Applied
    }

    fn earliest(&self) -> u32 {
        self.main.first().map_or(0, |block| block.id.number())
    }

    fn lib(&self) -> u32 {
        let depth = if self.is_from_snapshot { USUAL_LIB_DEPTH } else { LIB_DEPTH };
        self.held_lib.unwrap_or(self.head().number().saturating_sub(depth)).max(self.earliest())
    }

    fn latest(&self) -> u32 {
        if self.is_from_snapshot { self.lib() } else { self.head().number() }
    }

    fn by_number(&self, number: u32) -> Option<&Stored> {
        let first = self.first_seen.get(&number).filter(|_| self.is_from_snapshot);
        first.filter(|_| number > self.lib()).and_then(|id| self.aside.get(id)).or(self.at(number))
    }

    fn at(&self, number: u32) -> Option<&Stored> {
        self.main.get(number.checked_sub(self.earliest())? as usize)
    }

    fn is_on_main(&self, id: BlockId) -> bool {
        self.at(id.number()).is_some_and(|block| block.id == id)
    }

    fn knows(&self, id: BlockId) -> bool {
        self.is_on_main(id) || self.aside.contains_key(&id)
    }
}

fn stored(block: &Block<'_>) -> Stored {
    Stored { id: block.id(), previous: block.previous, bytes: block.bytes.to_vec() }
}
