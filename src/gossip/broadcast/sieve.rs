//! Which gateways want which messages: one look-up for each message, however many filters there are.
//!
//! New frames are sifted once, and only the peers that want something of them are woken. What was
//! found is kept for a moment, so that sending it reads no other message.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use slab::Slab;
use smallvec::SmallVec;

use super::frame::Mark;
use super::peers::PeerIndex;
use super::retention::Retention;
use super::stream::Stream;
use crate::gossip::filter::Filter;
use crate::gossip::index::{Index, Place};
use crate::gossip::replies::Token;
use crate::gossip::subject;
use crate::gossip::wants::{MAX_PATTERN_LEN, MAX_PATTERNS};
use crate::time::Tick;

/// What one peer's wants may take in the index, where each is split by the patterns of its filter.
const MAX_ENTRIES: usize = 2 * MAX_PATTERNS;
/// Findings are kept for this long, within this many bytes. A peer that lags more reads the frames.
const KEEP_TIME: Duration = Duration::from_millis(200);
const KEEP_BYTES: usize = 8 << 20;

type Keys = SmallVec<[u32; 1]>;

struct Patterns {
    index: Index,
    /// With a token, the pattern stands for that cluster's answers.
    entries: Slab<(PeerIndex, Option<Token>, Place)>,
    found: RefCell<Vec<u32>>,
}

impl Default for Patterns {
    fn default() -> Self {
        Self { index: Index::new(), entries: Slab::new(), found: RefCell::default() }
    }
}

impl Patterns {
    fn insert(&mut self, peer: PeerIndex, token: Option<Token>, pattern: &[u8]) -> u32 {
        let place = self.index.insert(pattern, self.entries.vacant_key() as u32);
        self.entries.insert((peer, token, place)) as u32
    }

    fn insert_filter(&mut self, peer: PeerIndex, filter: &Filter) -> Keys {
        let everything = filter.takes_everything().then_some(&b">"[..]);
        let patterns = filter.patterns().iter().map(Vec::as_slice).chain(everything);
        patterns
            .filter(|it| subject::is_pattern(it))
            .map(|it| self.insert(peer, None, it))
            .collect()
    }

    fn insert_answers(&mut self, peer: PeerIndex, filter: &Filter) -> Keys {
        filter
            .answers()
            .into_iter()
            .map(|token| self.insert(peer, Some(token), &token.pattern()))
            .collect()
    }

    fn remove(&mut self, keys: impl IntoIterator<Item = u32>) {
        for key in keys {
            let (.., place) = self.entries.remove(key as usize);
            if let Some(moved) = self.index.remove(place) {
                self.entries[moved as usize].2 = place;
            }
        }
    }

    /// Some peers may come more than once.
    #[inline]
    fn find(&self, subject: &[u8], mut take: impl FnMut(PeerIndex)) {
        let found = &mut *self.found.borrow_mut();
        found.clear();
        self.index.find(subject, found);
        for (peer, token, _) in found.iter().map(|key| &self.entries[*key as usize]) {
            if token.is_none_or(|token| token.is_in(subject)) {
                take(*peer);
            }
        }
    }
}

/// One peer's entries.
#[derive(Default)]
struct Importer {
    in_allowed: Keys,
    answers: Keys,
    /// Its whole filter, unless it takes only what it wants.
    whole: Option<Keys>,
    wanted: BTreeMap<Vec<u8>, Keys>,
    entries: usize,
    is_overfull: bool,
    /// The first findings that were made with its filter as it is.
    since: u64,
}

/// What was found in some consecutive frames of a stream.
#[derive(Default)]
pub struct Findings {
    number: u64,
    made_at: Tick,
    /// The messages that anybody wants: each one's frame, number and record.
    messages: Vec<(Mark, Range<u32>)>,
    records: Vec<u8>,
    /// Each peer, and a message that it wants, in order.
    hits: Vec<(PeerIndex, u32)>,
    pub seqs: Range<u64>,
}

impl Findings {
    fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.records.len()
            + size_of_val(&self.hits[..])
            + size_of_val(&self.messages[..])
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerIndex> {
        self.hits.chunk_by(|a, b| a.0 == b.0).map(|hits| hits[0].0)
    }

    /// What a peer wants from frame `seq` on.
    pub fn of(&self, peer: PeerIndex, seq: u64) -> impl Iterator<Item = (Mark, &[u8])> + Clone {
        let message = |index: u32| &self.messages[index as usize];
        let start = self
            .hits
            .partition_point(|it| it.0 < peer || (it.0 == peer && message(it.1).0.seq < seq));
        self.hits[start..].iter().take_while(move |it| it.0 == peer).map(move |it| {
            let (mark, range) = message(it.1);
            (*mark, &self.records[range.start as usize..range.end as usize])
        })
    }
}

#[derive(Default)]
pub struct Sieve {
    /// What each peer takes now, and all that it may take. Retained values go by the second, so
    /// that a subscriber who comes later finds them current.
    current: Patterns,
    allowed: Patterns,
    importers: BTreeMap<PeerIndex, Importer>,
    /// By stream and last frame, and the same keys by age.
    findings: BTreeMap<(u64, u64), Findings>,
    by_age: VecDeque<(u64, u64)>,
    bytes: usize,
    made: u64,
    spare: Findings,
}

impl Sieve {
    pub fn add_peer(&mut self, peer: PeerIndex, filter: &Filter) {
        let mut in_allowed = self.allowed.insert_filter(peer, filter);
        in_allowed.extend(self.allowed.insert_answers(peer, filter));
        let (answers, whole) = (
            self.current.insert_answers(peer, filter),
            Some(self.current.insert_filter(peer, filter)),
        );
        self.importers.insert(
            peer,
            Importer { in_allowed, answers, whole, since: self.made, ..Importer::default() },
        );
    }

    pub fn remove_peer(&mut self, peer: PeerIndex) {
        if let Some(Importer { in_allowed, answers, whole, wanted, .. }) =
            self.importers.remove(&peer)
        {
            self.allowed.remove(in_allowed);
            self.current.remove(wanted.into_values().chain(whole).chain([answers]).flatten());
        }
    }

    /// Returns false if the peer wants too many patterns. It is then sent all that it may take.
    pub fn set_wanted(
        &mut self,
        peer: PeerIndex,
        filter: &Filter,
        pattern: &[u8],
        is_wanted: bool,
    ) -> bool {
        let Some(importer) = self.importers.get_mut(&peer) else { return true };
        if let Some(keys) = importer.wanted.remove(pattern) {
            importer.entries -= keys.len().max(1);
            self.current.remove(keys);
        }
        if !is_wanted {
            return true;
        }
        let is_fit = importer.entries < MAX_ENTRIES
            && pattern.len() <= MAX_PATTERN_LEN
            && subject::is_pattern(pattern);
        importer.is_overfull |= !is_fit;
        if is_fit {
            let keys = self
                .current
                .insert_filter(peer, &Filter::only([pattern.to_vec()]).intersect(filter));
            importer.entries += keys.len().max(1);
            importer.wanted.insert(pattern.to_vec(), keys);
        }
        is_fit
    }

    pub fn set_narrow(&mut self, peer: PeerIndex, filter: &Filter, is_narrow: bool, rewinds: bool) {
        let Some(importer) = self.importers.get_mut(&peer) else { return };
        if is_narrow && !importer.is_overfull {
            self.current.remove(importer.whole.take().into_iter().flatten());
        } else {
            importer.whole.get_or_insert_with(|| self.current.insert_filter(peer, filter));
        }
        if rewinds {
            importer.since = self.made;
        }
    }

    /// Whether a peer with this filter takes a message that is not retained.
    pub fn takes(&self, peer: PeerIndex, filter: &Filter, subject: &[u8]) -> bool {
        if self.importers.get(&peer).is_none_or(|it| it.whole.is_some()) {
            return filter.takes(subject);
        }
        let mut is_found = false;
        self.current.find(subject, |each| is_found |= each == peer);
        is_found
    }

    /// Looks up each message of some frames. `None` if any of them needs more care than that.
    pub fn sift(
        &mut self,
        now: Tick,
        retention: &Retention,
        stream: &Stream,
        seqs: Range<u64>,
    ) -> Option<&Findings> {
        self.expire(now);
        let Findings { messages, records, hits, .. } = &mut self.spare;
        messages.clear();
        records.clear();
        hits.clear();
        let mut peers = SmallVec::<[PeerIndex; 32]>::new();
        for seq in seqs.clone() {
            let frame = retention.frame(stream.log.get(seq)?)?;
            let is_plain = frame.header.span == 1
                && frame.header.piece.is_none()
                && frame.extensions.is_empty();
            (is_plain && records.len() + size_of_val(&hits[..]) < KEEP_BYTES).then_some(())?;
            let patterns = if frame.header.has_values { &self.allowed } else { &self.current };
            let (mut reader, mut last) = (frame.messages(), None);
            while let Some(message) =
                reader.next().filter(|_| reader.number() < frame.header.end().number)
            {
                if last
                    .replace(message.subject)
                    .is_none_or(|last| !std::ptr::eq(last, message.subject))
                {
                    peers.clear();
                    patterns.find(message.subject, |peer| peers.push(peer));
                }
                if !peers.is_empty() {
                    let start = records.len() as u32;
                    reader.write_last(records);
                    hits.extend(peers.iter().map(|peer| (*peer, messages.len() as u32)));
                    messages
                        .push((Mark { seq, number: reader.number() }, start..records.len() as u32));
                }
            }
        }
        hits.sort_unstable_by_key(|(peer, message)| u64::from(peer.0) << 32 | u64::from(*message));
        hits.dedup();
        let key = (stream.tag.id, seqs.clone().next_back()?);
        let findings =
            Findings { number: self.made, made_at: now, seqs, ..std::mem::take(&mut self.spare) };
        (self.made, self.bytes) = (self.made + 1, self.bytes + findings.bytes());
        self.by_age.push_back(key);
        self.bytes -= self.findings.insert(key, findings).map_or(0, |old| old.bytes());
        self.findings.get(&key)
    }

    pub fn expire(&mut self, now: Tick) {
        while let Some(key) = self.by_age.pop_front_if(|key| {
            self.bytes > KEEP_BYTES
                || self.findings.get(key).is_none_or(|it| now - it.made_at > KEEP_TIME)
        }) {
            if let Some(findings) = self.findings.remove(&key) {
                self.bytes -= findings.bytes();
                self.spare = findings;
            }
        }
    }

    /// The findings that cover a frame, if they hold for the peer.
    #[inline]
    pub fn findings(&self, peer: PeerIndex, stream: u64, seq: u64) -> Option<&Findings> {
        let (_, findings) = self.findings.range((stream, seq)..=(stream, u64::MAX)).next()?;
        (findings.seqs.start <= seq && self.importers.get(&peer)?.since <= findings.number)
            .then_some(findings)
    }
}
