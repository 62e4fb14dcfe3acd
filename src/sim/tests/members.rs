//! The member list, and the reserved entries beside it.

use std::sync::Arc;

use rand::seq::SliceRandom;

use super::*;
use crate::gossip::State;
use crate::gossip::link::frame::protocol;
use crate::gossip::state::{self, Change, MemberEvent, MemberState, Watcher};

impl World {
    /// A world whose nodes keep shared state, with none yet.
    pub(super) fn sharing(seed: u64) -> Self {
        let mut world = Self::new(seed);
        world.state = Some(state::Config::default());
        world
    }

    pub(super) fn listed(nodes: usize) -> Self {
        let mut world = Self::sharing(1);
        world.launch(0, nodes, &Config::default());
        world.run_for(secs(5));
        assert!(world.are_lists_right());
        world
    }

    pub(super) fn shared_state(&self, host: usize) -> State {
        self.hosts[host].shared.as_ref().unwrap().state.clone()
    }

    fn watch(&mut self, host: usize) -> Watcher {
        let mut watcher = self.shared_state(host).watch(Arc::new(|| {}));
        self.with_lane(host, |_, _| {});
        self.run_for(Duration::ZERO);
        while watcher.poll().is_some() {}
        watcher
    }

    fn state_at(&self, host: usize, of: usize) -> Option<MemberState> {
        let mut members = self.hosts[host].lane.as_ref()?.replica()?.members();
        members.find(|member| member.id == self.hosts[of].identity.id()).map(|member| member.state)
    }

    /// Whether the nodes that `host` lists as alive are those for which `is_alive` holds.
    fn lists_as_alive(&self, host: usize, is_alive: impl Fn(usize) -> bool) -> bool {
        let replica = self.hosts[host].lane.as_ref().unwrap().replica().unwrap();
        let is_due = |other: &usize| self.are_members(host, *other) && is_alive(*other);
        replica.census()[0] == (0..self.hosts.len()).filter(is_due).count()
            && replica.members().all(|member| {
                let other = self.host_of(member.id).unwrap();
                member.state != MemberState::Alive
                    || is_alive(other)
                    || !self.are_members(host, other)
            })
    }

    pub(super) fn are_lists_right(&self) -> bool {
        self.running().all(|host| self.lists_as_alive(host, |other| self.is_running(other)))
    }

    /// How long it takes until every list is right.
    fn time_to_agree(&mut self, step: Duration) -> Duration {
        let start = self.now;
        while !self.are_lists_right() {
            assert!(self.now - start < secs(60), "the lists stay wrong");
            self.run_for(step);
        }
        self.now - start
    }

    /// Has a node leave in good order.
    pub(super) fn retire(&mut self, host: usize) {
        self.with_lane(host, |lane, now| lane.drain(now));
        for _ in 0..100 {
            if self.with_lane(host, |lane, _| lane.has_left()) == Some(false) {
                self.run_for(millis(20));
            }
        }
        self.crash(host);
    }
}

fn events(watcher: &mut Watcher) -> Vec<MemberEvent> {
    let changes = std::iter::from_fn(|| watcher.poll());
    changes
        .filter_map(|it| if let Change::Member(event, _) = it { Some(event) } else { None })
        .collect()
}

/// The entries that a watcher is told of, each as `key=value`.
fn entries(watcher: &mut Watcher) -> Vec<String> {
    let text = |change| match change {
        Change::Entry { key, value, .. } => {
            Some(format!("{}={}", key.escape_ascii(), value.unwrap_or_default().escape_ascii()))
        }
        _ => None,
    };
    std::iter::from_fn(|| watcher.poll()).filter_map(text).collect()
}

#[test]
fn all_hear_once_of_a_join_an_update_a_crash_and_a_leave() {
    let mut world = World::listed(16);
    let mut watchers = Vec::from_iter((0..14).map(|host| world.watch(host)));
    let mut expect = |event| watchers.iter_mut().for_each(|it| assert_eq!(events(it), [event]));

    let joiner = world.add(0, &Config::default(), &[0]);
    world.start(joiner);
    assert!(world.time_to_agree(millis(10)) <= millis(100));
    expect(MemberEvent::Join);

    world.shared_state(joiner).set_tags([("role".into(), "web".into())].into());
    world.with_lane(joiner, |_, _| {});
    world.run_for(secs(2));
    expect(MemberEvent::Update);

    world.crash(15);
    assert!(world.time_to_agree(millis(10)) <= millis(3500));
    world.run_for(secs(20));
    expect(MemberEvent::Fail);

    world.retire(14);
    assert!(world.are_lists_right());
    world.run_for(secs(20));
    expect(MemberEvent::Leave);
    let states = [14, 15].map(|of| world.state_at(joiner, of));
    assert_eq!(states, [Some(MemberState::Left), Some(MemberState::Failed)]);
}

#[test]
fn the_dead_age_out_with_their_entries_and_a_joiner_does_not_bring_them_back() {
    let mut world = World::sharing(1);
    world.state = Some(state::Config { member_memory: secs(20), ..state::Config::default() });
    world.launch(0, 4, &Config::default());
    world.shared_state(3).put(b"k", b"v").unwrap();
    world.run_for(secs(2));
    let mut watcher = world.watch(0);
    world.crash(3);
    world.run_for(secs(15));
    assert_eq!((world.state_at(0, 3), entries(&mut watcher)), (Some(MemberState::Failed), vec![]));
    world.run_for(secs(15));
    world.start(2);
    world.run_for(secs(2));
    assert_eq!([0, 1, 2].map(|host| world.state_at(host, 3)), [None; 3]);
    assert_eq!(entries(&mut watcher), ["k="]);
}

#[test]
fn a_new_life_takes_over_from_the_old_whatever_its_clock_says() {
    let mut world = World::sharing(1);
    world.launch(0, 1, &Config::default());
    let host = world.add(0, &Config::default(), &[0]);
    world.hosts[host].wall *= 2;
    world.start(host);
    let mut watcher = world.watch(0);
    [b"a", b"b"].iter().for_each(|key| world.shared_state(host).put(*key, b"old").unwrap());
    world.run_for(secs(1));
    assert_eq!(entries(&mut watcher).len(), 2);

    world.hosts[host].wall /= 4;
    world.start(0);
    world.run_for(secs(10));
    let mut watcher = world.watch(0);
    world.start(host);
    world.shared_state(host).put(b"b", b"new").unwrap();
    world.run_for(secs(10));
    assert_eq!(entries(&mut watcher), ["a=", "b=new"]);
    assert!(world.are_lists_right());
}

#[test]
fn each_side_of_a_partition_lists_the_other_as_failed_and_only_the_other() {
    for far in [1, 3, 20] {
        let mut world = World::listed(40);
        let mut watchers = Vec::from_iter((0..40).map(|host| world.watch(host)));
        let is_far = |host| host >= 40 - far;
        (0..40).for_each(|host| world.network.ports[host].is_far_side = is_far(host));
        world.cut([true; 2]);
        world.run_for(secs(10));
        assert!((0..40).all(|host| world.lists_as_alive(host, |it| is_far(it) == is_far(host))));
        world.run_for(secs(20));
        world.cut([false; 2]);
        world.time_to_agree(millis(500));
        world.run_for(secs(10));
        for (host, watcher) in watchers.iter_mut().enumerate() {
            let others = if is_far(host) { 40 - far } else { far };
            let expected = [MemberEvent::Fail, MemberEvent::Join].map(|event| vec![event; others]);
            assert_eq!(events(watcher), expected.concat(), "at {host}, with {far} cut off");
        }
    }
}

#[test]
fn a_node_that_is_deaf_or_stalls_makes_nobody_else_look_dead() {
    let mut world = World::listed(16);
    let mut watchers = Vec::from_iter((0..15).map(|host| world.watch(host)));
    let sick = world.hosts[15].identity.id();
    for spell in [2700, 3500, 12_000].map(millis) {
        world.tap = Some(Box::new(|_, to, _| to != 15));
        world.network.ports[15].is_far_side = true;
        for is_cut in [[true, false], [false, true]] {
            world.cut(is_cut);
            world.run_for(spell);
            world.tap = None;
            world.cut([false; 2]);
            world.run_for(secs(8));
        }
        world.pause(15);
        world.run_for(spell);
        world.resume(15);
        world.run_for(secs(8));
    }
    world.time_to_agree(secs(1));
    assert!(world.counters(15).state.accusations > 0);
    for change in watchers.iter_mut().flat_map(|it| std::iter::from_fn(|| it.poll())) {
        assert!(matches!(&change, Change::Member(_, member) if member.id == sick), "{change:?}");
    }
}

#[test]
fn other_clusters_are_seen_through_gateways_and_missed_when_those_go() {
    let mut world = World::sharing(1);
    let [near, far] = [0, 1].map(|cluster| world.launch(cluster, 4, &Config::default()));
    world.add_gateway(near, far);
    world.start(near);
    world.run_for(secs(5));
    let mut watcher = world.watch(near + 3);
    world.shared_state(far + 3).put(b"k", b"v").unwrap();
    world.run_for(secs(1));
    assert_eq!(entries(&mut watcher), ["k=v"]);

    (far..far + 4).for_each(|host| world.network.ports[host].is_far_side = true);
    world.cut([true; 2]);
    world.run_for(secs(12));
    assert_eq!(events(&mut watcher), [MemberEvent::Fail; 4]);
    world.cut([false; 2]);
    world.run_for(secs(30));
    assert_eq!(events(&mut watcher), [MemberEvent::Join; 4]);
}

#[test]
fn a_watcher_that_does_not_keep_up_starts_afresh() {
    let mut world = World::listed(2);
    let (mut watcher, state) = (world.watch(0), world.shared_state(0));
    (0..70_000u32).for_each(|number| state.put(b"k", number.to_string().as_bytes()).unwrap());
    world.run_for(secs(1));
    assert_eq!(watcher.poll(), Some(Change::Reset));
    assert_eq!(entries(&mut watcher), ["k=69999"]);
    assert_eq!(world.counters(0).state_drops.overflow, 1);
}

/// A message about shared state that is well framed, and often nearly right.
fn wrong_message() -> impl Strategy<Value = Vec<u8>> {
    let byte = prop_oneof![4 => 0..3u8, 1 => 14..18u8, 1 => Just(255), 1 => any::<u8>()];
    (1..=8u8, 0..=2u8, prop::collection::vec(byte, 0..200)).prop_map(|(tag, kind, fields)| {
        [&(fields.len() as u32 + 2).to_le_bytes()[..], &[tag, kind], &fields].concat()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 30, ..crate::seeded() })]

    #[test]
    fn no_message_about_state_causes_a_panic_or_a_wrong_list(
        messages in prop::collection::vec(wrong_message(), 200),
    ) {
        let mut world = World::listed(3);
        for message in messages {
            world.with_lane(0, |lane, _| lane.send_raw_frame(protocol::STATE, &message));
            world.run_for(millis(2));
        }
        world.run_for(secs(5));
        prop_assert!(world.counters(1).state_drops.malformed > 0 && world.are_lists_right());
    }
}

/// Returns how long the lists take to be right after all start at once, and after a fifth crash.
fn start_and_crash(nodes: usize) -> [Duration; 2] {
    let mut world = World::sharing(2);
    world.launch(0, nodes, &Config::default());
    let started = world.time_to_agree(millis(250));
    world.run_for(secs(10) - started.min(secs(10)));
    let mut victims = Vec::from_iter(0..nodes);
    victims.shuffle(&mut world.rng);
    victims[..nodes / 5].iter().for_each(|host| world.crash(*host));
    let crashed = world.time_to_agree(millis(250));
    world.run_for(secs(10) - crashed.min(secs(10)));
    assert!(world.are_lists_right());
    [started, crashed]
}

#[test]
fn lists_are_right_soon_after_all_start_at_once_and_after_a_fifth_crash() {
    assert!(start_and_crash(150).iter().all(|time| *time <= secs(10)));
}

#[test]
#[ignore = "takes minutes"]
fn so_are_those_of_two_thousand() {
    let times = start_and_crash(2000);
    println!("right after {:?} of the start, and {:?} of the crash", times[0], times[1]);
    assert!(times.iter().all(|time| *time <= secs(10)));
}

/// Ten nodes at a time pause for two seconds, on a network that loses a twentieth. Returns the bytes
/// that a node sends in a second. No node may be listed as failed.
fn idle_traffic(nodes: usize, time: Duration, has_list: bool) -> f64 {
    let mut world = if has_list { World::sharing(3) } else { World::new(3) };
    world.launch(0, nodes, &Config::default());
    world.run_for(secs(15));
    let watched = if has_list { 0..nodes } else { 0..0 };
    let mut watchers = Vec::from_iter(watched.map(|host| world.watch(host)));
    world.network.conditions.loss = 0.05;
    let (before, end) = (world.total(|it| it.link.sent_bytes), world.now + time);
    let mut hosts = Vec::from_iter(0..nodes);
    while world.now < end {
        // Each has time to recover before its next pause.
        hosts[..nodes / 2].shuffle(&mut world.rng);
        hosts[..10].iter().for_each(|host| world.pause(*host));
        world.run_for(secs(2));
        hosts[..10].iter().for_each(|host| world.resume(*host));
        hosts.rotate_left(10);
    }
    assert!(watchers.iter_mut().all(|watcher| events(watcher).is_empty()));
    (world.total(|it| it.link.sent_bytes) - before) as f64 / nodes as f64 / time.as_secs_f64()
}

#[test]
fn loss_and_pauses_make_nobody_look_dead() {
    let [without, with] = [false, true].map(|has_list| idle_traffic(100, secs(40), has_list));
    assert!(with < 1.2 * without, "{with} B/s, against {without}");
}

#[test]
#[ignore = "takes minutes"]
fn nor_do_they_among_a_thousand_in_ten_minutes() {
    let [without, with] = [false, true].map(|has_list| idle_traffic(1000, secs(600), has_list));
    println!("an idle node sends {with:.0} B/s with the member list, and {without:.0} without");
    assert!(with < 1.2 * without);
}
