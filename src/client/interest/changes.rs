//! What a dispatcher does with each change to the shared state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::departure::LAST_JOBS;
use super::entry::Topic;
use super::ids::{GroupId, ShardId};
use super::nodes::Standing;
use super::{Dispatcher, LISTENERS};
use crate::gossip::NodeId;
use crate::gossip::state::{Change, MemberEvent};
use crate::time::Tick;

/// How far word that a node has left may run ahead of its last receipts.
const LAST_RECEIPTS: Duration = Duration::from_secs(1);

type ClaimKey = (ShardId, u64, GroupId);

/// What has to wait for a turn, or for its time.
#[derive(Default)]
pub(super) struct Deferred {
    claims: BTreeMap<ClaimKey, (NodeId, Arc<[u8]>)>,
    /// The claims that have a ruling of this shard's.
    ruled: BTreeSet<ClaimKey>,
    leavers: VecDeque<(Tick, NodeId)>,
}

impl Dispatcher {
    #[inline(always)]
    pub(super) fn refresh(&mut self, now: Tick) {
        if self.watcher.has_changes() {
            self.take_changes(now);
        }
    }

    #[cold]
    fn take_changes(&mut self, now: Tick) {
        while let Some(change) = self.watcher.poll() {
            self.handle_change(now, change);
        }
    }

    #[inline(never)]
    pub(super) fn handle_change(&mut self, now: Tick, change: Change) {
        self.timers.turn = Tick::ZERO;
        match change {
            Change::Entry { node, key, value } => {
                if let Some((from, topic)) = Topic::read(&key).filter(|it| it.0 != self.own.id) {
                    self.handle_entry(now, (node, from), topic, value);
                }
                return;
            }
            Change::Member(event, member) => {
                let is_alive = matches!(event, MemberEvent::Join | MemberEvent::Update);
                let is_foreign = member.cluster != self.own.cluster;
                let was_alive = self.nodes.get(member.id).is_some_and(|it| it.is_alive);
                if was_alive && event != MemberEvent::Update && member.id != self.nodes.own {
                    self.drops.request_in_doubt += self.roll_call.abandon();
                }
                self.nodes.set(member.id, Some(Standing { is_alive, is_foreign }));
                self.deferred.leavers.retain(|(_, node)| *node != member.id);
                match event {
                    MemberEvent::Fail => self.give_up_on(member.id),
                    MemberEvent::Leave => {
                        self.deferred.leavers.push_back((now + LAST_RECEIPTS, member.id))
                    }
                    MemberEvent::Join | MemberEvent::Update => self.answers.review(),
                }
            }
            Change::Forgotten(node) => {
                self.nodes.set(node, None);
                self.sent.forget(node);
            }
            Change::Reset => {
                self.nodes.forget_all();
                self.directory.forget_others();
                self.answers.forget_calls();
            }
        }
        self.directory.forget_route();
    }

    fn give_up_on(&mut self, node: NodeId) {
        self.claims.give_up(node);
        let losses = self.sent.write_off(self.nodes.own, |it| it == node);
        self.report_losses(losses);
    }

    fn handle_entry(
        &mut self,
        now: Tick,
        (node, from): (NodeId, ShardId),
        topic: Topic,
        value: Option<Arc<[u8]>>,
    ) {
        let own = self.own.id;
        match (topic, value) {
            (Topic::Page { service, number }, Some(page)) => {
                self.directory.set_page(node, from.pool(service), number, &page);
                if service != LISTENERS && node != self.nodes.own {
                    self.departure.expect_claims(now);
                }
            }
            // A shard only ever empties its pages. They are deleted when its life is over.
            (Topic::Page { service, number }, None) => {
                self.directory.set_page(node, from.pool(service), number, &[]);
                let losses = self.sent.close(self.nodes.own, from, None);
                self.report_losses(losses);
            }
            (Topic::Receipts(group), Some(entry)) => {
                self.sent.handle_receipts(own, from, group, &entry)
            }
            (Topic::Receipts(group), None) => {
                let losses = self.sent.close(self.nodes.own, from, Some(group));
                self.report_losses(losses);
            }
            (Topic::Call, call) => {
                let is_farewell = self.answers.handle_call((node, from), call);
                if is_farewell {
                    (self.timers.receipts, self.timers.haste) = (now, now + LAST_JOBS);
                }
                // A node that stops still serves its own publishers to the end.
                self.directory.set_closed(from, is_farewell && node != self.nodes.own);
            }
            (Topic::Answers, Some(entry)) => {
                self.roll_call.handle_answers(own, (node, from), &entry)
            }
            (Topic::Claim { stream, group }, Some(claim)) => {
                self.deferred.claims.insert((from, stream, group), (node, claim));
            }
            (Topic::Claim { stream, group }, None) => {
                self.deferred.claims.remove(&(from, stream, group));
                if self.deferred.ruled.remove(&(from, stream, group)) {
                    let ruling = Topic::Ruling { claimant: from, stream, group };
                    self.announcer.writes.push((ruling, None));
                }
            }
            (Topic::Ruling { claimant, stream, group }, Some(ruling)) if claimant == own => {
                self.claims.handle_ruling((node, from), stream, group, &ruling)
            }
            (Topic::Answers | Topic::Ruling { .. }, _) => {}
        }
    }

    /// Returns when it next has anything to do.
    pub(super) fn run_deferred(&mut self, now: Tick, owns: impl Fn(u64) -> bool) -> Tick {
        while let Some((key, (node, claim))) = self.deferred.claims.pop_first() {
            let (claimant, stream, group) = key;
            let rule =
                || self.grants.rule((node, claimant), (stream, group), &claim, &mut self.sent);
            if let Some(ruling) = owns(stream).then(rule).flatten() {
                self.deferred.ruled.insert(key);
                self.announcer
                    .writes
                    .push((Topic::Ruling { claimant, stream, group }, Some(ruling)));
                self.departure.expect_claims(now);
            }
        }
        while let Some((_, node)) = self.deferred.leavers.pop_front_if(|(at, _)| *at <= now) {
            self.give_up_on(node);
        }
        self.deferred.leavers.front().map_or(Tick::NEVER, |(at, _)| *at)
    }
}
