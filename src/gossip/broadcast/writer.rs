//! Writing this node's own streams: records are gathered into a frame until it is full or the turn ends.

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;

use super::frame::{
    Header, MAX_HEADER_LEN, MAX_PLACE_LEN, Mark, Piece, max_body, max_piece, subjects_extension,
};
use super::peers::{Extent, PeerIndex};
use super::retention::Arrival;
use super::scope::{Shared, Tag};
use super::signal::{Predecessor, Summary};
use super::stream::{Life, Stream};
use super::streams::{LOOK_AHEAD, Slot, Streams};
use crate::gossip::context::Context;
use crate::gossip::summary::covers;
use crate::gossip::{Message, Mode, NodeId, Record, Subjects};
use crate::words::is_same;

/// What the writer writes into.
pub struct Store<'a> {
    pub cx: &'a mut Context,
    pub shared: &'a mut Shared,
    pub streams: &'a mut Streams,
}

/// The stream of one origin that publishes here.
#[derive(Clone, Copy)]
struct Own {
    slot: Slot,
    id: u64,
    /// The last version of the summary of subjects that it has carried.
    version: u32,
}

/// A record that is being cut into pieces.
#[derive(Default)]
pub struct Cutting {
    origin: usize,
    record: Vec<u8>,
    is_value: bool,
    /// How much of it is done, and the piece that was written last.
    cut: usize,
    last: Option<Piece>,
}

impl Cutting {
    pub fn start(&mut self, origin: usize, message: Record<'_>) {
        self.record.clear();
        message.write(true, &mut self.record);
        self.is_value = message.stamp.is_some();
        (self.origin, self.cut, self.last) = (origin, 0, None);
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.cut == self.record.len()
    }
}

/// The subjects that have been published on the lane.
#[derive(Default)]
struct Seen {
    subjects: Subjects,
    version: u32,
    /// The same patterns, with the one that was needed last in front.
    patterns: Vec<Vec<u8>>,
}

impl Seen {
    #[inline]
    fn note(&mut self, subject: &[u8]) {
        match self.patterns.iter().position(|pattern| covers(pattern, subject)) {
            Some(0) => {}
            Some(index) => self.patterns.swap(0, index),
            None => {
                self.subjects.insert(subject);
                self.patterns = self.subjects.iter().map(|pattern| pattern.into()).collect();
                self.version += 1;
            }
        }
    }
}

#[derive(Default)]
pub struct Writer {
    /// By origin. A node is one; the load generator plays many.
    own: Vec<Option<Own>>,
    /// The origin of `records`, or of the frame before them.
    origin: usize,
    /// The frame that is being gathered: its records, their count, and where the last subject lies.
    records: Vec<u8>,
    count: u16,
    subject: Range<usize>,
    has_values: bool,
    seen: Seen,
    /// The frames written since this was last taken.
    pub written: u64,
}

impl Writer {
    pub fn is_open(&self) -> bool {
        self.count > 0
    }

    /// The stream of an origin, unless it has been forgotten.
    #[inline]
    pub fn stream<'a>(&self, streams: &'a Streams, origin: usize) -> Option<&'a Stream> {
        let own = (*self.own.get(origin)?)?;
        streams.get(own.slot).filter(|stream| stream.tag.id == own.id)
    }

    /// The stream that was last written to.
    #[inline]
    pub fn current<'a>(&self, streams: &'a Streams) -> Option<&'a Stream> {
        self.stream(streams, self.origin)
    }

    /// Adds a message to the open frame, or to a new one. Returns false if it needs pieces.
    #[inline(always)]
    pub fn write(&mut self, store: &mut Store<'_>, origin: usize, message: Record<'_>) -> bool {
        let room = max_body(store.cx.config.broadcast == Mode::Flood);
        let is_open = self.is_open() && self.origin == origin;
        let mut with_subject =
            !is_open || !is_same(&self.records[self.subject.clone()], message.subject);
        let version = self.seen.version;
        if with_subject {
            self.seen.note(message.subject);
        }
        if !is_open
            || version != self.seen.version
            || self.records.len() + message.len(with_subject) > room
        {
            self.start_frame(store, origin);
            if message.len(true) > room {
                return false;
            }
            with_subject = true;
        }
        if with_subject {
            let start = self.records.len() + Message::SUBJECT_OFFSET;
            self.subject = start..start + message.subject.len();
        }
        message.write(with_subject, &mut self.records);
        self.has_values |= message.stamp.is_some();
        self.count += 1;
        true
    }

    /// Closes the frame that is being gathered.
    #[inline]
    pub fn close(&mut self, store: &mut Store<'_>) {
        if self.is_open() {
            let content =
                (std::mem::take(&mut self.count), None, std::mem::take(&mut self.has_values));
            self.written += append(store, self.own[self.origin], content, &[], &self.records);
            self.records.clear();
        }
    }

    /// Writes the next piece of a record that [`Writer::write`] has turned down.
    pub fn cut(&mut self, store: &mut Store<'_>, cutting: &mut Cutting) {
        self.start_frame(store, cutting.origin);
        let Some(stream) = self.current(store.streams) else { return };
        let (seq, rest) = (stream.log.end(), &cutting.record[cutting.cut..]);
        let part = &rest[..rest.len().min(max_piece(stream.tag.is_flood))];
        let piece = cutting.last.map_or(Piece { index: 0, first: seq, previous: seq }, |last| {
            Piece { index: last.index + 1, ..last }
        });
        let content = ((part.len() == rest.len()).into(), Some(piece), cutting.is_value);
        self.written += append(store, self.own[self.origin], content, &[], part);
        (cutting.cut, cutting.last) =
            (cutting.cut + part.len(), Some(Piece { previous: seq, ..piece }));
    }

    /// Closes the open frame, makes an origin's stream the current one, and has it carry any new
    /// subjects. After a long silence it is a new stream, since peers may forget the old.
    #[inline(never)]
    fn start_frame(&mut self, store: &mut Store<'_>, origin: usize) {
        self.close(store);
        let (now, memory) = (store.cx.now, store.cx.config.forget_after());
        if self
            .stream(store.streams, origin)
            .is_none_or(|stream| stream.forget_at(store.cx) - now <= memory / 2)
        {
            self.begin(store, origin, None);
        }
        self.origin = origin;
        store
            .streams
            .prefetch(self.own.get(origin + LOOK_AHEAD).and_then(|next| Some((*next)?.slot)));
        if let Some(own) = self.own[origin].as_mut().filter(|own| own.version != self.seen.version)
        {
            own.version = self.seen.version;
            let (stream, patterns) = (&mut store.streams[own.slot], self.seen.subjects.as_bytes());
            if !stream.tag.is_flood {
                stream.coverage.merge(Summary { patterns, covers: 0 });
                self.written +=
                    append(store, Some(*own), (0, None, false), &subjects_extension(patterns), &[]);
            }
        }
    }

    /// Adds a frame to this node's stream that has its subjects again, and no message.
    pub fn repeat_subjects(&mut self, store: &mut Store<'_>) {
        self.own.iter_mut().take(1).flatten().for_each(|own| own.version = 0);
        self.start_frame(store, 0);
    }

    /// Gives an origin a new stream.
    pub fn begin(
        &mut self,
        store: &mut Store<'_>,
        origin: usize,
        predecessor: Option<Predecessor>,
    ) {
        let Store { cx, shared, streams } = store;
        let salt = cx.rng.random();
        let tag = Tag {
            id: super::stream_id(shared.home, salt),
            origin: NodeId((u128::from_be_bytes(cx.id.0) ^ origin as u128).to_be_bytes()),
            home: shared.home,
            is_flood: cx.config.broadcast == Mode::Flood,
            is_own: true,
            marks_replies: shared.is_filtering,
            ..Tag::default()
        };
        let life = Life { salt, ..Life::new(cx, Duration::ZERO, predecessor) };
        let stream = streams.insert(tag, |tag| Stream::new(tag, Mark::default(), life));
        let scope = &mut stream.scope(cx, shared);
        if tag.is_flood {
            scope.shared.peers.indices().for_each(|peer| stream.flood_to(scope, peer));
        } else {
            stream.tree.spread_news(scope);
        }
        self.own.resize(self.own.len().max(origin + 1), None);
        self.own[origin] = Some(Own { slot: stream.tag.slot, id: tag.id, version: 0 });
    }
}

/// Adds a frame with this count and place to a stream, and returns how many it added.
#[inline]
fn append(
    store: &mut Store<'_>,
    own: Option<Own>,
    (count, piece, has_values): (u16, Option<Piece>, bool),
    extensions: &[u8],
    body: &[u8],
) -> u64 {
    let Store { cx, shared, streams } = store;
    let Some(stream) = own.and_then(|own| streams.get_mut(own.slot)) else { return 0 };
    let (Mark { seq, number }, is_flood) = (stream.end(), stream.tag.is_flood);
    let header =
        Header { alias: stream.tag.slot, hops: 0, seq, span: 1, number, count, piece, has_values };
    let arrival = Arrival {
        at: cx.now,
        age: 0,
        from: PeerIndex::NONE,
        ttl: if is_flood { cx.config.ttl } else { 0 },
    };
    shared
        .retention
        .prepare(arrival, MAX_HEADER_LEN + MAX_PLACE_LEN + extensions.len() + body.len());
    let (offset, len) = shared.retention.write(&header, extensions, body);
    let live = stream.append(cx, shared, &header, offset, &arrival);
    shared.peers.send_live(live, Extent { offset, arrival, messages: count.into(), len, is_flood });
    shared.pacer.spend(cx, len.into());
    1
}
