//! Both ends' counts of the jobs that pass from one shard to another.
//!
//! The difference is what a shard that stops still waits for, and what one that crashed may have lost.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::directory::Label;
use super::entry::{Topic, Writes, items};
use super::ids::{GroupId, ShardId};
use super::nodes::Nodes;
use crate::gossip::NodeId;
use crate::gossip::wire::{Put, Reader};
use crate::time::Tick;

/// The most senders that one entry has room for.
const MAX_SENDERS: usize = 4000;
/// About what an entry costs beside its value.
const ENTRY_OVERHEAD: u64 = 128;
/// The most groups whose receipts are kept.
const MAX_GROUPS: usize = 1 << 14;
/// How long after its last job and member a group's receipts are kept.
pub(super) const MEMORY: Duration = Duration::from_secs(60);

/// Jobs of a group that may not have reached a member.
pub(super) struct Loss {
    pub origin: NodeId,
    pub label: Arc<Label>,
    pub jobs: u64,
}

struct Account {
    node: NodeId,
    label: Arc<Label>,
    sent: u64,
    /// How many have a receipt, or have been reported as lost.
    settled: u64,
}

impl Account {
    fn write_off(&mut self, origin: NodeId) -> Option<Loss> {
        let jobs = self.sent - std::mem::replace(&mut self.settled, self.sent);
        (jobs > 0).then(|| Loss { origin, label: self.label.clone(), jobs })
    }
}

/// What this shard has sent.
#[derive(Default)]
pub(super) struct Sent(BTreeMap<(ShardId, GroupId), Account>);

fn of(shard: ShardId) -> RangeInclusive<(ShardId, GroupId)> {
    (shard, GroupId(0))..=(shard, GroupId(u64::MAX))
}

impl Sent {
    #[inline]
    pub fn add(
        &mut self,
        (node, shard): (NodeId, ShardId),
        group: GroupId,
        jobs: u64,
        label: impl FnOnce() -> Option<Arc<Label>>,
    ) {
        if let Some(account) = self.0.get_mut(&(shard, group)) {
            account.sent = account.sent.saturating_add(jobs);
        } else if let Some(label) = label() {
            self.0.insert((shard, group), Account { node, label, sent: jobs, settled: 0 });
        }
    }

    pub fn total(&self, shard: ShardId) -> u64 {
        self.0.range(of(shard)).fold(0, |sum, (_, account)| sum.saturating_add(account.sent))
    }

    pub fn handle_receipts(&mut self, own: ShardId, from: ShardId, group: GroupId, entry: &[u8]) {
        let mut counts = items(Reader(entry), |it| Some((ShardId(it.u64()?), it.varint()?)));
        if let Some(account) = self.0.get_mut(&(from, group))
            && let Some((_, count)) = counts.find(|(sender, _)| *sender == own)
        {
            account.settled = count.clamp(account.settled, account.sent);
        }
    }

    /// Ends a shard's accounts, or its account for one group.
    pub fn close(&mut self, origin: NodeId, shard: ShardId, group: Option<GroupId>) -> Vec<Loss> {
        let range = group.map_or(of(shard), |group| (shard, group)..=(shard, group));
        let closed = self.0.extract_if(range, |_, _| true);
        closed.filter_map(|(_, mut account)| account.write_off(origin)).collect()
    }

    pub fn is_settled(&self) -> bool {
        self.0.values().all(|account| account.settled == account.sent)
    }

    /// Gives up what some nodes have yet to acknowledge. They may come back, so their counts stay.
    pub fn write_off(&mut self, origin: NodeId, is_gone: impl Fn(NodeId) -> bool) -> Vec<Loss> {
        let accounts = self.0.values_mut().filter(|account| is_gone(account.node));
        accounts.filter_map(|account| account.write_off(origin)).collect()
    }

    pub fn forget(&mut self, node: NodeId) {
        self.0.retain(|_, account| account.node != node);
    }
}

#[derive(Default)]
struct Receipts {
    by_sender: BTreeMap<ShardId, (NodeId, u64)>,
    is_changed: bool,
    used_at: Tick,
}

/// What this shard has been sent.
#[derive(Default)]
pub(super) struct Received {
    groups: BTreeMap<GroupId, Receipts>,
    changed: Vec<GroupId>,
}

impl Received {
    pub fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    #[inline]
    pub fn is_changed(&self) -> bool {
        !self.changed.is_empty()
    }

    #[inline]
    pub fn add(&mut self, now: Tick, (node, sender): (NodeId, ShardId), group: GroupId) {
        if self.groups.len() >= MAX_GROUPS && !self.groups.contains_key(&group) {
            return;
        }
        let Receipts { by_sender, is_changed, used_at } = self.groups.entry(group).or_default();
        *used_at = now;
        if !std::mem::replace(is_changed, true) {
            self.changed.push(group);
        }
        if let Some((_, count)) = by_sender.get_mut(&sender) {
            *count += 1;
        } else if by_sender.len() < MAX_SENDERS {
            by_sender.insert(sender, (node, 1));
        }
    }

    pub fn total(&self, sender: ShardId) -> u64 {
        self.groups.values().filter_map(|it| it.by_sender.get(&sender)).map(|it| it.1).sum()
    }

    /// Writes the receipts that have changed, and returns their size.
    pub fn write(&mut self, writes: &mut Writes) -> u64 {
        let mut bytes = 0;
        for group in self.changed.drain(..) {
            let Some(receipts) = self.groups.get_mut(&group) else { continue };
            receipts.is_changed = false;
            let mut entry = Vec::new();
            for (sender, (_, count)) in &receipts.by_sender {
                entry.put(&sender.0.to_le_bytes());
                entry.put_varint(*count);
            }
            bytes += ENTRY_OVERHEAD + entry.len() as u64;
            writes.push((Topic::Receipts(group), Some(entry)));
        }
        bytes
    }

    /// Forgets the groups that are no longer `held` here, and the nodes that have gone for good.
    pub fn sweep(&mut self, now: Tick, held: &BTreeSet<GroupId>, nodes: &Nodes, out: &mut Writes) {
        self.groups.retain(|group, receipts| {
            receipts.by_sender.retain(|_, (node, _)| nodes.get(*node).is_some());
            if held.contains(group) {
                receipts.used_at = now;
            }
            let is_kept = now - receipts.used_at < MEMORY;
            out.extend((!is_kept).then_some((Topic::Receipts(*group), None)));
            is_kept
        });
    }
}
