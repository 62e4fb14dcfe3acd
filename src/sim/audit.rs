//! The promises of delivery, checked at each delivery: no repeat, the publisher's order, and no
//! message skipped without a gap notice that counts it.

use std::collections::BTreeMap;

use crate::gossip::{Delivery, Message, NodeId};

/// What begins each payload: its source, and its number there.
pub const STAMP_LEN: usize = 8;

/// What one node publishes on one subject in one life.
pub struct Source {
    pub host: usize,
    /// The index of its node's id, which outlasts a restart.
    origin: usize,
    pub subject: &'static str,
    pub is_flood: bool,
    /// How many nodes had started when its node first published in this life.
    starts_before: u64,
    pub published: u32,
    /// The first message that counts toward the delivered fraction.
    pub counted_from: u32,
}

#[derive(Clone, Default)]
struct Track {
    /// One more than the highest number delivered.
    next: u32,
    /// Delivered messages that count.
    counted: u32,
    /// For a flood, a bit for each message.
    seen: Vec<u64>,
}

/// The gap notices that one node has had about one origin, less the messages that it has missed.
#[derive(Clone, Copy, Default)]
struct Credit {
    messages: u64,
    /// Whether there was a gap of unknown size.
    is_unknown: bool,
}

#[derive(Default)]
struct Reader {
    tracks: Vec<Track>,
    credits: Vec<Credit>,
    has_had_outage: bool,
    /// How many nodes had started before it.
    starts_before: u64,
}

#[derive(Default)]
pub struct Audit {
    pub sources: Vec<Source>,
    origins: BTreeMap<NodeId, usize>,
    readers: Vec<Reader>,
    starts: u64,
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

impl Audit {
    pub fn violate(&mut self, what: String) {
        self.violation.get_or_insert(what);
    }

    /// A node has started. It is owed nothing of what began before, until it has had a part.
    pub fn start(&mut self, host: usize) {
        *grown(&mut self.readers, host) =
            Reader { starts_before: self.starts, ..Reader::default() };
        self.starts += 1;
    }

    /// `sibling` is another source of the same life, with which the new one shares its stream.
    pub fn add_source(
        &mut self,
        host: usize,
        id: NodeId,
        subject: &'static str,
        is_flood: bool,
        sibling: Option<usize>,
    ) -> usize {
        let origins = self.origins.len();
        let origin = *self.origins.entry(id).or_insert(origins);
        let starts_before =
            sibling.map_or(self.starts, |sibling| self.sources[sibling].starts_before);
        self.sources.push(Source {
            host,
            origin,
            subject,
            is_flood,
            starts_before,
            published: 0,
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

    /// Starts the delivered fraction afresh, from the next message of each source.
    pub fn count_from_here(&mut self) {
        self.sources.iter_mut().for_each(|source| source.counted_from = source.published);
        self.readers
            .iter_mut()
            .flat_map(|reader| &mut reader.tracks)
            .for_each(|track| track.counted = 0);
    }

    pub fn take(&mut self, host: usize, delivery: Delivery<'_>) {
        match delivery {
            Delivery::Run(run) => {
                self.max_hops = self.max_hops.max(run.hops);
                for message in run.messages() {
                    if let Err(what) = self.take_message(host, &message) {
                        self.violate(format!("node {host} {what}"));
                    }
                }
            }
            Delivery::Gap(gap) => {
                self.gaps += 1;
                let reader = &mut self.readers[host];
                match (gap.origin.and_then(|origin| self.origins.get(&origin)), gap.missed) {
                    (Some(origin), Some(missed)) => {
                        grown(&mut reader.credits, *origin).messages += missed
                    }
                    (Some(origin), None) => grown(&mut reader.credits, *origin).is_unknown = true,
                    (None, _) => reader.has_had_outage = true,
                }
            }
        }
    }

    fn take_message(&mut self, host: usize, message: &Message<'_>) -> Result<(), String> {
        let stamp =
            message.payload.first_chunk::<STAMP_LEN>().map(|stamp| u64::from_le_bytes(*stamp));
        let (index, number) = stamp
            .map(|stamp| (stamp as u32 as usize, (stamp >> 32) as u32))
            .ok_or("got a cut payload")?;
        let source = self
            .sources
            .get(index)
            .filter(|source| number < source.published)
            .ok_or("got what nobody published")?;
        let mut filled = message.payload.iter().enumerate().skip(STAMP_LEN);
        if message.subject != source.subject.as_bytes()
            || filled.any(|(at, byte)| *byte != filler(number, at))
        {
            return Err(format!("got message {number} of source {index} damaged"));
        }
        let reader = &mut self.readers[host];
        let track = grown(&mut reader.tracks, index);
        let is_repeat = match source.is_flood {
            true => {
                let (word, bit) =
                    (grown(&mut track.seen, number as usize / 64), 1 << (number % 64));
                std::mem::replace(word, *word | bit) & bit != 0
            }
            false => number < track.next,
        };
        if is_repeat {
            self.duplicates += 1;
            return Err(format!("got message {number} of source {index} again, or out of order"));
        }
        self.delivered += 1;
        track.counted += u32::from(number >= source.counted_from);
        let is_late_start = track.next == 0 && source.starts_before <= reader.starts_before;
        let skipped =
            u64::from(number.saturating_sub(std::mem::replace(&mut track.next, number + 1)));
        if source.is_flood || is_late_start || skipped == 0 {
            return Ok(());
        }
        let credit = grown(&mut reader.credits, source.origin);
        match credit.messages.checked_sub(skipped) {
            Some(left) => credit.messages = left,
            None if credit.is_unknown || reader.has_had_outage => {}
            None => {
                return Err(format!(
                    "missed {skipped} before message {number} of source {index}, and was told of {}",
                    credit.messages
                ));
            }
        }
        Ok(())
    }

    /// How many of a source's counted messages a node has had.
    pub fn counted(&self, host: usize, source: usize) -> u32 {
        self.readers[host].tracks.get(source).map_or(0, |track| track.counted)
    }

    /// Checks that delivered and gaps add up to published, once all has settled. `is_due` says
    /// whether the node should have the whole of a source by now.
    pub fn balance(&self, host: usize, is_due: impl Fn(usize) -> bool) -> Result<(), String> {
        let reader = &self.readers[host];
        // For each origin: the messages missing at the ends of its sources, and whether that is all.
        let mut tails = vec![(0, true); self.origins.len()];
        for (index, source) in
            self.sources.iter().enumerate().filter(|(_, source)| !source.is_flood)
        {
            let next = reader.tracks.get(index).map_or(0, |track| track.next);
            let (is_late, tail) =
                (source.starts_before <= reader.starts_before, &mut tails[source.origin]);
            if is_due(index) && (next > 0 || !is_late) {
                tail.0 += u64::from(source.published - next);
            }
            tail.1 &= is_due(index) && !is_late;
        }
        for (origin, (missing, is_all)) in tails.into_iter().enumerate() {
            let credit = reader.credits.get(origin).copied().unwrap_or_default();
            let is_overstated = credit.messages > missing && is_all;
            if (credit.messages < missing && !credit.is_unknown && !reader.has_had_outage)
                || is_overstated
            {
                return Err(format!(
                    "node {host} lacks the last {missing} of origin {origin}, and was told of {}",
                    credit.messages
                ));
            }
        }
        Ok(())
    }
}

fn filler(number: u32, index: usize) -> u8 {
    (number as usize + index + index / 251) as u8
}
