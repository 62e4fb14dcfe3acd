//! Tells a shard's services of the cluster's members. The first shard also logs and counts for the node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::events::EventLog;
use super::report::ShardReport;
use super::service::Service;
use crate::counters::{Counters, counters};
use crate::gossip::state::{Change, Member, MemberEvent, MemberState, Replica, Watcher};
use crate::gossip::{NodeId, Profile, State};
use crate::io::{Streams, Waker};
use crate::time::Tick;

/// A node that has crashed and started under a new id is its own namesake until the old is missed.
const CLASH_TIME: Duration = Duration::from_secs(10);
const CHANGES_IN_TURN: usize = 1024;

counters! {
    /// Changes to the member list.
    pub struct MemberEvents as "member_events" by "event" {
        /// A member started, or came back.
        join,
        /// A member shut down.
        leave,
        /// A member crashed, or went out of reach.
        fail,
        /// A member's tags or addresses changed.
        update,
    }
}

pub(super) struct Members {
    watcher: Watcher,
    cluster: String,
    recorder: Option<Recorder>,
}

struct Recorder {
    id: NodeId,
    name: String,
    log: EventLog,
    events: MemberEvents,
    /// The other members that have this node's name, and when that is to be logged.
    namesakes: BTreeMap<NodeId, (Arc<Member>, Tick)>,
    clash_at: Tick,
}

impl Members {
    pub fn new(
        state: &State,
        profile: &Profile,
        shard: usize,
        waker: Waker,
        log: EventLog,
    ) -> Self {
        let recorder = (shard == 0).then(|| Recorder {
            id: profile.identity.id(),
            name: state.name().to_owned(),
            log,
            events: MemberEvents::default(),
            namesakes: BTreeMap::new(),
            clash_at: Tick::NEVER,
        });
        let watcher = state.watch(Arc::new(move || waker.wake()));
        Self { watcher, cluster: profile.config.cluster.clone(), recorder }
    }

    /// Returns when the next turn is due.
    #[inline]
    pub fn turn(
        &mut self,
        now: Tick,
        streams: &mut Streams,
        services: &mut [Box<dyn Service>],
    ) -> Tick {
        for _ in 0..CHANGES_IN_TURN {
            match self.watcher.poll() {
                None => return self.recorder.as_mut().map_or(Tick::NEVER, |it| it.tend(now)),
                Some(Change::Member(event, member)) if member.cluster == self.cluster => {
                    services
                        .iter_mut()
                        .for_each(|it| it.handle_member(now, streams, event, &member));
                    self.recorder.iter_mut().for_each(|it| it.record(now, event, &member));
                }
                Some(_) => {}
            }
        }
        now
    }

    pub fn report(&self, replica: Option<&Replica>, report: &mut ShardReport) {
        let Some((recorder, replica)) = self.recorder.as_ref().zip(replica) else { return };
        recorder.events.read_into(&mut report.counts);
        let [alive, left, failed] = replica.census();
        let namesakes = recorder.namesakes.values().filter(|(_, at)| *at == Tick::NEVER).count();
        for (name, help, value) in [
            ("members_alive", "Members that are alive, with this node.", alive),
            ("members_left", "Members that are listed as having left.", left),
            ("members_failed", "Members that are listed as failed.", failed),
            (
                "member_namesakes",
                "Other members that are alive and have this node's name.",
                namesakes,
            ),
        ] {
            report.add_gauge(name, help, value as f64);
        }
    }
}

impl Recorder {
    fn record(&mut self, now: Tick, event: MemberEvent, member: &Arc<Member>) {
        if member.id == self.id {
            return;
        }
        *match event {
            MemberEvent::Join => &mut self.events.join,
            MemberEvent::Leave => &mut self.events.leave,
            MemberEvent::Fail => &mut self.events.fail,
            MemberEvent::Update => &mut self.events.update,
        } += 1;
        self.log.member(now, event, member);
        if member.name == self.name && member.state == MemberState::Alive {
            self.namesakes.entry(member.id).or_insert_with(|| (member.clone(), now + CLASH_TIME));
            self.clash_at = self.clash_at.min(now + CLASH_TIME);
        } else {
            self.namesakes.remove(&member.id);
        }
    }

    #[inline]
    fn tend(&mut self, now: Tick) -> Tick {
        if self.clash_at <= now {
            for (member, at) in self.namesakes.values_mut().filter(|(_, at)| *at <= now) {
                self.log.namesake(now, member);
                *at = Tick::NEVER;
            }
            self.clash_at = self.namesakes.values().map(|(_, at)| *at).min().unwrap_or(Tick::NEVER);
        }
        self.clash_at
    }
}
