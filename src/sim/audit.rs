//! What each subscriber sees, against what publishers had accepted: no repeat, the publisher's
//! order, and no message skipped without a gap notice that names its subject and counts it.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::gossip::{Delivery, Gap, Message, NodeId, Position};
use crate::time::Tick;

/// What begins each payload: its source, and its number there.
pub const STAMP_LEN: usize = 8;

/// What one connection publishes. It has one subject, and lasts for a life of its node.
pub struct Source {
    pub host: usize,
    /// The index of its node's id, which outlasts a restart.
    origin: usize,
    pub subject: &'static str,
    pub is_flood: bool,
    /// When each message was published.
    times: Vec<Tick>,
    pub published: u32,
    pub accepted: u32,
    /// Those of them that were accepted while the node had a neighbour.
    pub replicated: Range<u32>,
    /// Once its node has gone: the messages that subscribers are still owed.
    pub bequest: Option<u32>,
    /// The first message that counts toward the delivered fraction.
    pub counted_from: u32,
}

impl Source {
    pub fn published_at(&self, number: u32) -> Tick {
        self.times[number as usize]
    }

    /// The messages that every subscriber must get, or be told of.
    pub fn promised(&self) -> u32 {
        self.bequest.unwrap_or(self.published)
    }
}

#[derive(Clone, Default)]
struct Track {
    /// One more than the highest number delivered.
    next: u32,
    /// Delivered messages that count.
    counted: u32,
    /// The messages that existed at the last notice that named this source's subject, and at the
    /// last such notice of unknown size.
    named: u32,
    excused: u32,
    /// For a flood, a bit for each message.
    seen: Vec<u64>,
}

/// A subscription to everything, confirmed as its node started.
#[derive(Default)]
struct Subscriber {
    since: Tick,
    /// The one subject that it is for instead, on a node that follows interest.
    only: Option<&'static str>,
    tracks: Vec<Track>,
    /// By origin: the messages that gaps have counted, less those that were seen to be skipped.
    credits: Vec<u64>,
    /// Where each stream goes on. It is kept only if gaps are examined.
    positions: BTreeMap<u64, u64>,
}

#[derive(Default)]
pub struct Audit {
    pub sources: Vec<Source>,
    origins: BTreeMap<NodeId, usize>,
    subscribers: Vec<Subscriber>,
    /// If it is set: each gap's host, stream and message numbers, for someone to examine.
    pub unexamined: Option<Vec<(usize, u64, Range<u64>)>>,
    /// Whether a gap may count messages that never were, or that came after all.
    pub allows_overstatement: bool,
    pub delivered: u64,
    pub duplicates: u64,
    pub gaps: u64,
    pub max_hops: u8,
    /// The first broken promise.
    pub violation: Option<String>,
}

fn grown<T: Default>(items: &mut Vec<T>, index: usize) -> &mut T {
    if items.len() <= index {
        items.resize_with(index + 1, T::default);
    }
    &mut items[index]
}

/// The source of an audited message, and its number there.
pub fn stamp(message: &Message<'_>) -> Option<(usize, u32)> {
    let stamp = u64::from_le_bytes(*message.payload.first_chunk::<STAMP_LEN>()?);
    Some((stamp as u32 as usize, (stamp >> 32) as u32))
}

impl Audit {
    pub fn violate(&mut self, what: String) {
        self.violation.get_or_insert(what);
    }

    /// A node has started, and is owed all that is published from now on.
    pub fn start(&mut self, now: Tick, host: usize, only: Option<&'static str>) {
        // What was published in this very step, but before, gets the time just before it.
        for source in &mut self.sources {
            let earlier = Tick::from_nanos(now.as_nanos().saturating_sub(1));
            source.times.iter_mut().rev().take_while(|at| **at == now).for_each(|at| *at = earlier);
        }
        *grown(&mut self.subscribers, host) =
            Subscriber { since: now, only, ..Subscriber::default() };
    }

    pub fn add_source(
        &mut self,
        host: usize,
        id: NodeId,
        subject: &'static str,
        is_flood: bool,
    ) -> usize {
        let origins = self.origins.len();
        self.sources.push(Source {
            host,
            origin: *self.origins.entry(id).or_insert(origins),
            subject,
            is_flood,
            times: Vec::new(),
            published: 0,
            accepted: 0,
            replicated: 0..0,
            bequest: None,
            counted_from: 0,
        });
        self.sources.len() - 1
    }

    /// Writes a source's next payload, of `len` bytes but at least the stamp.
    pub fn write_payload(&self, source: usize, len: usize, payload: &mut Vec<u8>) {
        let number = self.sources[source].published;
        payload.clear();
        payload.extend_from_slice(&(source as u32).to_le_bytes());
        payload.extend_from_slice(&number.to_le_bytes());
        payload.extend((STAMP_LEN..len).map(|index| filler(number, index)));
    }

    pub fn note_published(&mut self, now: Tick, source: usize) {
        self.sources[source].times.push(now);
        self.sources[source].published += 1;
    }

    /// Starts the delivered fraction afresh, from the next message of each source.
    pub fn count_from_here(&mut self) {
        self.sources.iter_mut().for_each(|source| source.counted_from = source.published);
        let tracks = self.subscribers.iter_mut().flat_map(|subscriber| &mut subscriber.tracks);
        tracks.for_each(|track| track.counted = 0);
    }

    pub fn take(&mut self, host: usize, delivery: Delivery<'_>) {
        let run = match delivery {
            Delivery::Run(run) => run,
            Delivery::Gap(gap) => return self.take_gap(host, gap),
        };
        self.max_hops = self.max_hops.max(run.hops);
        let mut last = None;
        for (position, message) in run.positioned() {
            last = position;
            if self.subscribers[host].only.is_some_and(|only| only.as_bytes() != message.subject) {
                continue;
            }
            if let Err(what) = self.take_message(host, &message) {
                self.violate(format!("node {host} {what}"));
            }
        }
        if let Some(Position { stream, number }) = last.filter(|_| self.unexamined.is_some()) {
            self.subscribers[host].positions.insert(stream, number + 1);
        }
    }

    fn take_gap(&mut self, host: usize, gap: &Gap) {
        self.gaps += 1;
        let subscriber = &mut self.subscribers[host];
        let origin = gap.origin.map(|origin| self.origins.get(&origin).copied());
        for (index, source) in self.sources.iter().enumerate() {
            if origin.is_none_or(|origin| origin == Some(source.origin))
                && gap.subjects.overlaps(source.subject.as_bytes())
            {
                let track = grown(&mut subscriber.tracks, index);
                track.named = source.published;
                if gap.missed.is_none() {
                    track.excused = source.published;
                }
            }
        }
        if let Some((origin, missed)) = origin.flatten().zip(gap.missed) {
            let credit = grown(&mut subscriber.credits, origin);
            *credit = credit.saturating_add(missed);
        }
        if let Some((unexamined, next)) = self.unexamined.as_mut().zip(gap.resumes_at) {
            let from = subscriber.positions.insert(next.stream, next.number).unwrap_or(0);
            unexamined.push((host, next.stream, from..next.number));
        }
    }

    fn take_message(&mut self, host: usize, message: &Message<'_>) -> Result<(), String> {
        let (index, number) = stamp(message).ok_or("got a cut payload")?;
        let source = self.sources.get(index).filter(|source| number < source.published);
        let source = source.ok_or("got what nobody published")?;
        let mut filled = message.payload.iter().enumerate().skip(STAMP_LEN);
        if message.subject != source.subject.as_bytes()
            || filled.any(|(at, byte)| *byte != filler(number, at))
        {
            return Err(format!("got message {number} of source {index} damaged"));
        }
        let subscriber = &mut self.subscribers[host];
        let track = grown(&mut subscriber.tracks, index);
        let is_repeat = if source.is_flood {
            let (word, bit) = (grown(&mut track.seen, number as usize / 64), 1 << (number % 64));
            std::mem::replace(word, *word | bit) & bit != 0
        } else {
            number < track.next
        };
        if is_repeat {
            self.duplicates += 1;
            return Err(format!("got message {number} of source {index} again, or out of order"));
        }
        self.delivered += 1;
        track.counted += u32::from(number >= source.counted_from);
        if number > track.next && !source.is_flood {
            let skipped = subscriber.uncounted(index, source, number)?;
            let credit = grown(&mut subscriber.credits, source.origin);
            *credit = credit.checked_sub(skipped).ok_or_else(|| {
                format!("missed {skipped} before message {number} of source {index}, and was told of {credit}")
            })?;
        }
        subscriber.tracks[index].next = number + 1;
        Ok(())
    }

    /// How many of a source's counted messages a node has had.
    pub fn counted(&self, host: usize, source: usize) -> u32 {
        self.subscribers[host].track(source).counted
    }

    /// How far a node's subscriber has had a source, and how far notices may have covered it.
    pub fn progress(&self, host: usize, source: usize) -> (u32, u32) {
        let track = self.subscribers[host].track(source);
        (track.next, track.named)
    }

    pub fn is_owed(&self, host: usize, source: usize, number: u32) -> bool {
        self.sources[source].published_at(number) >= self.subscribers[host].since
    }

    /// Checks that delivered and gaps add up to what was promised, once all has settled. `is_due`
    /// says whether a source is meant for the node.
    pub fn balance(&self, host: usize, is_due: impl Fn(usize) -> bool) -> Result<(), String> {
        let subscriber = &self.subscribers[host];
        // For each origin: the least and the most that gaps may have counted at its sources' ends.
        let mut tails = vec![(0, 0); self.origins.len()];
        let trees = self.sources.iter().enumerate().filter(|(_, source)| !source.is_flood);
        for (index, source) in trees {
            let (tail, track) = (&mut tails[source.origin], subscriber.track(index));
            if is_due(index) {
                let uncounted = subscriber.uncounted(index, source, source.promised());
                tail.0 += uncounted.map_err(|what| format!("node {host} {what}"))?;
            }
            let is_plain = track.excused == 0 && source.times.first() >= Some(&subscriber.since);
            tail.1 += u64::from(source.published - if is_plain { track.next } else { 0 });
        }
        for (origin, (least, most)) in tails.into_iter().enumerate() {
            let told = subscriber.credits.get(origin).copied().unwrap_or_default();
            if told < least || (told > most && !self.allows_overstatement) {
                return Err(format!(
                    "node {host} lacks the last {least} of origin {origin}, and was told of {told}"
                ));
            }
        }
        Ok(())
    }
}

impl Subscriber {
    fn track(&self, source: usize) -> &Track {
        static NOTHING: Track =
            Track { next: 0, counted: 0, named: 0, excused: 0, seen: Vec::new() };
        self.tracks.get(source).unwrap_or(&NOTHING)
    }

    /// How many messages before `end` were skipped that a gap must count.
    fn uncounted(&self, index: usize, source: &Source, end: u32) -> Result<u64, String> {
        let track = self.track(index);
        if track.next >= end {
            return Ok(0);
        }
        let first = track.next.max(source.times.partition_point(|at| *at < self.since) as u32);
        if first < end && track.named < end {
            return Err(format!("missed messages {first} to {end} of source {index} in silence"));
        }
        Ok(end.saturating_sub(first.max(track.excused)).into())
    }
}

fn filler(number: u32, index: usize) -> u8 {
    (number as usize + index + index / 251) as u8
}
