//! A shard's answers to the roll calls of others, which all travel in one entry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::accounts::Sent;
use super::entry::items;
use super::ids::ShardId;
use super::nodes::Nodes;
use super::roll_call::MAX_CALLED;
use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};
use crate::time::Tick;

const MAX_ENTRY_BYTES: usize = 60 << 10;
/// How many heard requests are remembered for each caller, for how many callers, and how long.
const MAX_HEARD: usize = 4096;
const MAX_CALLERS: usize = 4096;
const MEMORY: Duration = Duration::from_secs(10);

/// A caller's questions whose requests have reached a subscriber here. That subscription may have
/// ended by the time of the call, as one for a single message does.
#[derive(Default)]
struct Heard {
    numbers: BTreeSet<u64>,
    /// All before this one count as heard, since there was no room to tell.
    floor: u64,
    at: Tick,
}

struct Call {
    node: NodeId,
    entry: Arc<[u8]>,
    /// What stands for it in the entry of answers, once that has been worked out.
    answer: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Answers {
    calls: BTreeMap<ShardId, Call>,
    heard: BTreeMap<ShardId, Heard>,
    /// Until when every request counts as heard, since there was no room for a caller.
    crowded_until: Tick,
    pub is_due: bool,
    has_left_out: bool,
}

impl Answers {
    /// Takes a call, or its end. Returns whether it is a farewell.
    pub fn handle_call(
        &mut self,
        (node, from): (NodeId, ShardId),
        call: Option<Arc<[u8]>>,
    ) -> bool {
        let Some(entry) = call else {
            self.calls.remove(&from);
            return false;
        };
        let is_farewell = entry.first().is_some_and(|flags| flags & 1 != 0);
        self.calls.insert(from, Call { node, entry, answer: None });
        self.is_due = true;
        is_farewell
    }

    /// Notes that a caller may have come back, whose answer was left out while it was away.
    pub fn review(&mut self) {
        self.is_due |= self.has_left_out;
    }

    pub fn forget_calls(&mut self) {
        self.calls.clear();
    }

    pub fn note_heard(&mut self, now: Tick, caller: ShardId, number: u64) {
        if !self.heard.contains_key(&caller) {
            self.heard.retain(|_, heard| now - heard.at < MEMORY);
            if self.heard.len() >= MAX_CALLERS {
                self.crowded_until = now + MEMORY;
                return;
            }
        }
        let heard = self.heard.entry(caller).or_default();
        heard.at = now;
        heard.numbers.insert(number);
        if heard.numbers.len() > MAX_HEARD {
            heard.floor = heard.numbers.pop_first().map_or(0, |oldest| oldest + 1).max(heard.floor);
        }
    }

    /// The entry. Every caller must know the first of `peers`, and those of this cluster the second too.
    /// `listens` says whether a subscriber here would get what a node publishes on a subject.
    pub fn write(
        &mut self,
        now: Tick,
        (shards, peers): (u8, [Vec<NodeId>; 2]),
        (nodes, sent): (&Nodes, &Sent),
        mut listens: impl FnMut(NodeId, &[u8]) -> bool,
    ) -> Vec<u8> {
        (self.is_due, self.has_left_out) = (false, false);
        let mut entry = vec![shards];
        for peers in peers {
            entry.put_bytes(&Vec::from_iter(
                peers.iter().flat_map(|peer| peer.prefix().to_le_bytes()),
            ));
        }
        for (caller, call) in &mut self.calls {
            let mut fields = Reader(&call.entry);
            let Some(((_, round), first)) = fields.u8().zip(fields.varint()).zip(fields.varint())
            else {
                continue;
            };
            let answer = call.answer.get_or_insert_with(|| {
                let (heard, mut bits) = (self.heard.get(caller), Vec::new());
                let subjects = items(fields, Reader::bytes).take(MAX_CALLED).enumerate();
                for (index, subject) in subjects.filter(|(_, subject)| !subject.is_empty()) {
                    let number = first + index as u64;
                    if now < self.crowded_until
                        || heard.is_some_and(|it| number < it.floor || it.numbers.contains(&number))
                        || listens(call.node, subject)
                    {
                        bits.resize(index / 8 + 1, 0);
                        bits[index / 8] |= 1 << (index % 8);
                    }
                }
                let mut answer = caller.0.to_le_bytes().to_vec();
                answer.put_varint(round);
                answer.put_varint(sent.total(*caller));
                answer.put_bytes(&bits);
                answer
            });
            if entry.len() < MAX_ENTRY_BYTES && nodes.get(call.node).is_none_or(|it| it.is_alive) {
                entry.put(answer);
            } else {
                self.has_left_out = true;
            }
        }
        entry
    }
}
