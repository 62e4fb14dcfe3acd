//! Whom to accuse, and when.
//!
//! A member is accused by a neighbour that has not heard from it. That misses one whose neighbours
//! went with it. So failures bring on a roll call: every node says again that it is there, and those
//! that do not are accused. As a last resort, so is one that has said nothing for very long.

use std::time::Duration;

use super::author::Author;
use super::directory::{Directory, Grace};
use super::member::MemberState;
use crate::gossip::NodeId;
use crate::gossip::context::Context;
use crate::health;
use crate::time::Tick;

/// Up to this many members, one failure or leave brings on a roll call. With more it takes two
/// failures, close together.
const FEW: usize = 64;
const FAILURE_WINDOW: Duration = Duration::from_secs(10);
/// These two are for each member, since what every node says reaches every node.
const ROLL_CALL_SPACING: Duration = Duration::from_millis(10);
const REFRESH_SPACING: Duration = Duration::from_secs(10);
const MIN_REFRESH: Duration = Duration::from_secs(60);
const REVIEW_INTERVAL: Duration = Duration::from_secs(30);

pub struct Detector {
    heartbeat: Duration,
    /// How long a neighbour may be silent. The grace follows, so it is less than a link allows.
    pub patience: Duration,
    memory: Duration,
    ticked_at: Tick,
    /// After its own pause, a node accuses nobody until it has had time to hear them.
    listens_until: Tick,
    /// Those whose link ended while they were quiet, and when they will have been so for too long.
    doubted: Vec<(NodeId, Tick)>,
    linked_at: Tick,
    failed_at: Option<Tick>,
    wants_roll_call: bool,
    /// When the roll call that is under way began.
    roll_call: Option<Tick>,
    next_roll_call: Tick,
    review_at: Tick,
}

impl Detector {
    pub fn new(now: Tick, health: &health::Config, memory: Duration) -> Self {
        let heartbeat = health.heartbeat_interval;
        Self {
            heartbeat,
            patience: (health.unresponsive_after * 7 / 8).max(4 * heartbeat),
            memory,
            ticked_at: now,
            listens_until: now,
            doubted: Vec::new(),
            linked_at: now,
            failed_at: None,
            wants_roll_call: false,
            roll_call: None,
            next_roll_call: now,
            review_at: now + REVIEW_INTERVAL,
        }
    }

    /// Time for an accusation to reach a member, and for its answer to reach everyone.
    pub fn grace(&self, members: usize, rtt: Duration) -> Grace {
        let hops = members.max(2).ilog2();
        let fresh = self.heartbeat * 7 / 5 * hops.max(4) / 4 + rtt.min(self.heartbeat) * hops;
        Grace { fresh, stale: fresh + self.patience }
    }

    /// How long a neighbour must be silent to be accused. Every member gets each accusation and its
    /// refutation, so a large cluster waits as long as a link does, which outlasts a short pause
    /// and a lost heartbeat together.
    pub fn silence_limit(&self, members: usize) -> Duration {
        if members <= FEW { self.patience } else { self.patience * 8 / 7 }
    }

    pub fn accuse(&self, cx: &mut Context, directory: &mut Directory, node: NodeId) {
        let is_new = node != cx.id && directory.accuse(cx.now, node, Duration::ZERO, self.memory);
        cx.counters.state.accusations += u64::from(is_new);
    }

    /// Passes on an accusation from another cluster, with all the time that an old one gets.
    pub fn relay(&self, now: Tick, directory: &mut Directory, node: NodeId) {
        directory.accuse(now, node, directory.grace.fresh, self.memory);
    }

    pub fn handle_link_up(&mut self, node: NodeId) {
        self.doubted.retain(|(doubted, _)| *doubted != node);
    }

    pub fn handle_link_down(&mut self, now: Tick, node: NodeId, heard_at: Tick) {
        if now - heard_at > self.patience / 2 && self.is_listening(now) {
            self.doubted.push((node, heard_at + self.patience));
        }
    }

    pub fn is_listening(&self, now: Tick) -> bool {
        self.listens_until <= now && now - self.ticked_at <= self.heartbeat
    }

    /// Lists as failed those whose time is up, unless this node has been paused itself.
    pub fn pass_verdicts(&mut self, now: Tick, directory: &mut Directory, own_home: u32) {
        if now - self.ticked_at > self.heartbeat {
            directory.defer_verdicts(now);
        }
        for home in directory.pass_verdicts(now) {
            // The rest of another cluster may have been in reach through that node alone.
            let has_kin = || {
                let mut kin = directory.table().iter().filter(|entry| entry.home() == home);
                kin.any(|entry| directory.state_of(entry) == Some(MemberState::Alive))
            };
            let is_second = self.failed_at.replace(now).is_some_and(|at| now - at < FAILURE_WINDOW);
            self.wants_roll_call = self.wants_roll_call
                || is_second
                || directory.alive() <= FEW
                || (home != own_home && has_kin());
        }
    }

    /// One that has left may have been the only neighbour of one that has crashed.
    pub fn note_leaves(&mut self, directory: &mut Directory) {
        self.wants_roll_call |=
            std::mem::take(&mut directory.has_leaver) && directory.alive() <= FEW;
    }

    pub fn tick(
        &mut self,
        cx: &mut Context,
        directory: &mut Directory,
        author: &mut Author,
        has_links: bool,
    ) {
        let (now, members) = (cx.now, directory.alive() as u32);
        if now - std::mem::replace(&mut self.ticked_at, now) > self.heartbeat {
            self.listens_until = now + 2 * self.heartbeat;
            directory.defer_verdicts(now);
        }
        if has_links || !self.is_listening(now) {
            self.linked_at = now;
        }
        let refresh = MIN_REFRESH.max(REFRESH_SPACING * members);
        if now - author.asserted_at >= refresh {
            author.assert(now, directory);
        }
        if !self.is_listening(now) {
            return;
        }
        while let Some(index) = self.doubted.iter().position(|(_, at)| *at <= now) {
            let (node, _) = self.doubted.swap_remove(index);
            self.accuse(cx, directory, node);
        }
        if self.review_at <= now {
            self.review_at = now + REVIEW_INTERVAL;
            self.accuse_silent(cx, directory, 3 * refresh);
            directory.delete_orphans(now);
        }

        let Grace { fresh, .. } = directory.grace;
        if let Some(began) =
            self.roll_call.take_if(|began| now - *began >= self.patience.max(fresh))
        {
            // Others may have begun theirs a little earlier.
            self.accuse_silent(cx, directory, now - began + fresh);
        }
        let is_cut_off = members > 1 && now - self.linked_at > self.patience;
        if (self.wants_roll_call || is_cut_off)
            && self.roll_call.is_none()
            && self.next_roll_call <= now
        {
            (self.wants_roll_call, self.roll_call) = (false, Some(now));
            self.next_roll_call = now + ROLL_CALL_SPACING * members;
            cx.counters.state.roll_calls += 1;
            author.assert(now, directory);
        }
    }

    fn accuse_silent(&self, cx: &mut Context, directory: &mut Directory, silence: Duration) {
        let silent = directory.table().iter().filter(|entry| {
            directory.state_of(entry) == Some(MemberState::Alive)
                && entry.item(cx.now).age > silence
        });
        for node in Vec::from_iter(silent.map(|entry| entry.version().origin)) {
            self.accuse(cx, directory, node);
        }
    }
}
