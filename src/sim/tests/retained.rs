//! Retained values.

use std::collections::BTreeMap;

use rand::RngExt;

use super::*;
use crate::gossip::state::{self, Readers, Version};
use crate::gossip::{Message, Producer, PublishError, Record};
use crate::settings::Size;

impl World {
    /// Publishes a retained message, as a shard does.
    fn retain(&mut self, host: usize, message: Message<'_>) -> Result<Version, PublishError> {
        let mut shared = self.hosts[host].shared.take().ok_or(PublishError::Draining)?;
        let stamp = self.with_lane(host, |lane, now| {
            let send = |record: Record<'_>| lane.publish(now, &mut Producer::default(), record);
            shared.applier.publish(now, &message, (1, Readers::MAX), send)
        });
        let id = self.hosts[host].identity.id();
        let version = stamp.unwrap_or(Err(PublishError::Draining)).map(|stamp| stamp.version(id));
        let seen = shared.seen.entry(message.subject.to_vec()).or_default();
        seen.extend(version.map(|version| (version, message.payload.to_vec())));
        self.hosts[host].shared = Some(shared);
        version
    }

    /// Waits while the lane is busy.
    fn write(&mut self, host: usize, subject: &str, payload: &str) {
        while let Err(error) = self.retain(host, Message::new(subject, payload.as_bytes())) {
            assert_eq!(error, PublishError::Busy);
            self.run_for(millis(1));
        }
    }

    fn value(&self, host: usize, subject: &str) -> Option<String> {
        let (now, state) = (self.now + self.hosts[host].clock, self.shared_state(host));
        state.values().get(now, subject.as_bytes(), |_, it| it.payload.escape_ascii().to_string())
    }

    fn seen(&self, host: usize, subject: &str) -> &[(Version, Vec<u8>)] {
        let seen = &self.hosts[host].shared.as_ref().unwrap().seen;
        seen.get(subject.as_bytes()).map_or(&[], Vec::as_slice)
    }
}

fn short_retention() -> Config {
    Config { retention_time: secs(2), ..Config::default() }
}

#[test]
fn values_outlive_their_publisher_and_a_joiner_gets_one_copy() {
    let mut world = World::listed(8);
    let large = "x".repeat(100_000);
    world.write(7, "large", &large);
    (0..5000).for_each(|index| world.write(7, &format!("a.{index}"), &format!("{index:064}")));
    world.run_for(secs(1));
    world.crash(7);
    let joiner = world.add(0, &Config::default(), &[0]);
    world.start(joiner);
    world.run_for(secs(3));
    assert_eq!(world.shared_state(joiner).values().usage().values, 5001);
    assert_eq!(world.value(joiner, "large"), Some(large));
    assert_eq!(world.seen(joiner, "a.17").len(), 1);
    assert!(world.counters(joiner).state.received_bytes < 5000 * 130 + 100_000);
}

#[test]
fn a_rolling_restart_that_waits_only_for_readiness_keeps_the_values() {
    let mut world = World::sharing(1);
    for _ in 0..2 {
        let host = world.add(0, &Config::default(), &[0, 1]);
        world.start(host);
    }
    world.run_for(secs(1));
    (0..20_000).for_each(|index| world.write(0, &format!("a.{index}"), "kept"));
    world.run_for(secs(1));
    for host in [0, 1, 0] {
        world.start(host);
        while !world.status(host).ready {
            world.run_for(millis(1));
        }
        assert_eq!(world.shared_state(host).values().usage().values, 20_000);
    }
}

#[test]
fn after_a_long_outage_only_what_changed_crosses_and_subscribers_get_it() {
    let mut world = World::sharing(1);
    world.launch(0, 3, &short_retention());
    (0..30_000).for_each(|index| world.write(0, &format!("a.{index}"), "old"));
    world.run_for(secs(5));
    world.isolate(2);
    world.run_for(secs(5));
    (0..10).for_each(|index| world.write(0, &format!("a.{index}"), ["new", ""][index % 2]));
    world.run_for(secs(20));
    let before = world.total(|it| it.state.sent_bytes);
    world.cut([false; 2]);
    world.run_for(secs(25));
    assert!(world.total(|it| it.state.sent_bytes) - before < 30_000);
    let payloads = |subject| Vec::from_iter(world.seen(2, subject).iter().map(|(_, it)| &it[..]));
    assert_eq!([payloads("a.0"), payloads("a.1")], [[&b"old"[..], b"new"], [b"old", b""]]);
    assert_eq!(payloads("a.10"), [b"old"]);
}

#[test]
fn reconciliation_overtakes_no_message_that_can_be_repaired() {
    let mut world = World::listed(6);
    world.network.conditions.loss = 0.05;
    for index in 0..6000 {
        match index {
            1000 => world.isolate(5),
            2000 => world.cut([false; 2]),
            _ => {}
        }
        world.write(0, "a", &index.to_string());
        world.run_for(millis(10));
    }
    world.run_for(secs(5));
    assert!((0..6).all(|host| world.seen(host, "a").len() == 6000));
}

#[test]
fn a_time_to_live_runs_out_everywhere_at_once_and_leaves_no_older_value() {
    let mut world = World::sharing(1);
    world.launch(0, 3, &short_retention());
    world.write(0, "a", "lasting");
    world.run_for(secs(5));
    world.isolate(2);
    let brief = |headers| Message::new("a", b"brief").with_headers(headers);
    let refusal = world.retain(0, brief(b"NATS/1.0\r\nBruit-TTL: soon\r\n\r\n"));
    assert_eq!(refusal, Err(PublishError::BadTtl));
    world.retain(0, brief(b"NATS/1.0\r\nBruit-TTL: 10s\r\n\r\n")).unwrap();
    world.run_for(secs(5));
    world.start(1);
    world.run_for(millis(4900));
    assert_eq!([0, 1].map(|host| world.value(host, "a").unwrap()), ["brief"; 2]);
    world.run_for(millis(200));
    assert_eq!([0, 1].map(|host| world.value(host, "a")), [None, None]);
    world.cut([false; 2]);
    world.run_for(secs(25));
    assert!((0..3).all(|host| world.value(host, "a").is_none()));
}

#[test]
fn values_cross_gateways_within_their_filters() {
    let mut world = World::sharing(1);
    let filtering = Config { import: vec!["in.>".into()], ..short_retention() };
    let [hub, leaf, beyond] = [(0, short_retention()), (1, filtering), (2, short_retention())]
        .map(|(cluster, config)| world.launch(cluster, 2, &config));
    world.run_for(secs(1));
    (0..10_000).for_each(|index| world.write(hub + 1, &format!("out.{index}"), "hub"));
    world.write(hub + 1, "in.a", "hub");
    world.write(leaf + 1, "own", "leaf");
    world.run_for(secs(5));
    world.add_gateway(leaf, hub);
    world.add_gateway(leaf, beyond);
    let gateways = world.hosts[leaf].gateways.clone();
    world.with_lane(leaf, |lane, now| lane.set_gateways(now, &gateways));
    world.run_for(secs(8));
    let held =
        |host| ["in.a", "out.1", "own"].map(|subject| world.value(host + 1, subject).is_some());
    assert_eq!(
        [hub, leaf, beyond].map(held),
        [[true; 3], [true, false, true], [false, false, true]]
    );
}

#[test]
fn a_full_store_refuses_new_values_and_evicts_none() {
    let mut world = World::sharing(1);
    world.state = Some(state::Config { retained_bytes: Size::kib(4), ..state::Config::default() });
    world.launch(0, 2, &Config::default());
    world.run_for(secs(1));
    let mut write =
        |index: usize, len| world.retain(0, Message::new(&format!("a.{index}"), &vec![1; len]));
    let taken = (0..9).take_while(|index| write(*index, 800).is_ok()).count();
    assert_eq!((taken, write(9, 800)), (4, Err(PublishError::StoreFull)));
    assert!([(0, 800), (1, 0), (9, 800)].iter().all(|(index, len)| write(*index, *len).is_ok()));
    world.run_for(secs(1));
    let held =
        Vec::from_iter((0..10).filter(|index| world.value(1, &format!("a.{index}")).is_some()));
    assert_eq!(held, [0, 2, 3, 9]);
}

#[test]
fn a_clock_that_is_far_ahead_or_behind_does_not_decide_who_wins() {
    let mut world = World::sharing(1);
    for years in [0, 0, 0, 20, -20] {
        let host = world.add(0, &short_retention(), &[0]);
        world.hosts[host].wall = secs((1u64 << 30).saturating_add_signed(years << 25));
        world.start(host);
    }
    world.run_for(secs(5));
    for (odd, subject) in [(3, "a"), (4, "b")] {
        world.network.ports.iter_mut().for_each(|port| port.is_far_side = false);
        world.isolate(odd);
        for (subject, writers) in
            [(subject.to_owned(), [odd, 0]), (format!("{subject}2"), [0, odd])]
        {
            for host in writers {
                world.write(host, &subject, &host.to_string());
                world.run_for(millis(100));
            }
        }
        world.cut([false; 2]);
        world.run_for(secs(5));
    }
    for host in 0..5 {
        assert_eq!(
            ["a", "a2", "b", "b2"].map(|it| world.value(host, it).unwrap()),
            ["0", "3", "0", "4"]
        );
    }
}

const SUBJECTS: [&str; 5] = ["a", "b", "c.1", "c.2", "d"];

/// Each write, with the one that its node held when it was made. That order needs no clock.
#[derive(Default)]
struct History(BTreeMap<(&'static str, Version), Option<Version>>);

impl History {
    fn precedes(&self, subject: &'static str, earlier: Version, later: Version) -> bool {
        std::iter::successors(Some(later), |it| self.0[&(subject, *it)]).any(|it| it == earlier)
    }

    /// Checks that a subscriber has seen no value twice, nor after one that was written over it.
    fn audit(&self, world: &World, host: usize) -> Result<(), String> {
        for subject in SUBJECTS {
            let seen = world.seen(host, subject);
            for (index, (version, _)) in seen.iter().enumerate() {
                if seen[..index].iter().any(|(before, _)| self.precedes(subject, *version, *before))
                {
                    return Err(format!("{subject} went back at node {host}"));
                }
            }
        }
        Ok(())
    }
}

/// Writes and deletions on both sides of partitions, with restarts, pauses and wrong clocks.
fn run_random_case(seed: u64) -> Result<(), String> {
    let (mut world, mut history) = (World::sharing(seed), History::default());
    let (nodes, clusters) = (world.rng.random_range(2..=9), world.rng.random_range(1..=2));
    let config = if world.rng.random() { short_retention() } else { Config::default() };
    let config = Config { merge_interval: secs(3), ..config };
    world.network.conditions.loss = [0.0, 0.0, 0.1][world.rng.random_range(0..3)];
    let restart = |world: &mut World, host: usize| {
        let error = [0, 0, 1, 3600, 1 << 28][world.rng.random_range(0..5)];
        world.hosts[host].wall = secs((1 << 30) + world.rng.random_range(0..=2 * error) - error);
        world.start(host);
    };
    for host in 0..nodes {
        let seeds = Vec::from_iter((0..nodes).filter(|other| other % clusters == host % clusters));
        world.add(host % clusters, &config, &seeds);
    }
    if clusters == 2 {
        world.add_gateway(0, 1);
    }
    (0..nodes).for_each(|host| restart(&mut world, host));
    for step in 0..120 {
        let host = world.rng.random_range(0..nodes);
        match world.rng.random_range(0..30) {
            0 | 1 => {
                history.audit(&world, host)?;
                restart(&mut world, host);
            }
            2 | 3 => {
                world
                    .network
                    .ports
                    .iter_mut()
                    .for_each(|port| port.is_far_side = world.rng.random());
                let is_cut = [true, world.rng.random_ratio(3, 4)];
                world.cut(is_cut);
            }
            4 => world.cut([false; 2]),
            5 => world.pause(host),
            6 | 7 => (0..nodes).for_each(|host| world.resume(host)),
            8 => {
                let time = secs(world.rng.random_range(1..20));
                world.run_for(time);
            }
            choice => {
                let subject = SUBJECTS[world.rng.random_range(0..SUBJECTS.len())];
                let payload = if choice % 3 == 0 { String::new() } else { step.to_string() };
                let held = world.seen(host, subject).last().map(|(version, _)| *version);
                if let Ok(version) = world.retain(host, Message::new(subject, payload.as_bytes())) {
                    history.0.insert((subject, version), held);
                }
            }
        }
        let time = millis([0, 1, 30, 400][world.rng.random_range(0..4)]);
        world.run_for(time);
    }

    (0..nodes).for_each(|host| world.resume(host));
    world.cut([false; 2]);
    let last = |world: &World, host, subject| world.seen(host, subject).last().cloned();
    let survivors =
        SUBJECTS.map(|it| Vec::from_iter((0..nodes).filter_map(|host| last(&world, host, it))));
    let is_settled = |world: &World| {
        let agrees = |host| SUBJECTS.iter().all(|it| world.value(host, it) == world.value(0, it));
        world.is_whole() && world.are_lists_right() && (0..nodes).all(agrees)
    };
    let deadline = world.now + secs(200);
    while !is_settled(&world) {
        (world.now < deadline).then(|| world.run_for(secs(5))).ok_or("the nodes never agree")?;
    }
    for host in 0..nodes {
        history.audit(&world, host)?;
        for (subject, survivors) in SUBJECTS.into_iter().zip(&survivors) {
            let Some((version, payload)) = last(&world, host, subject) else { continue };
            if world.value(host, subject).unwrap_or_default().as_bytes() != payload {
                return Err(format!(
                    "the subscriber at node {host} has not had the last of {subject}"
                ));
            }
            let is_over_it =
                |(it, _): &(Version, _)| *it != version && history.precedes(subject, version, *it);
            if !payload.is_empty() && survivors.iter().any(is_over_it) {
                return Err(format!(
                    "a value of {subject} that was written over is back at node {host}"
                ));
            }
        }
    }
    Ok(())
}

#[test]
fn random_writes_faults_and_clocks_converge_and_nothing_goes_back() {
    (0..150).for_each(|seed| assert_eq!(run_random_case(seed), Ok(()), "seed {seed}"));
}

#[test]
#[ignore = "takes minutes"]
fn so_do_three_thousand_more_cases() {
    (150..3150).for_each(|seed| assert_eq!(run_random_case(seed), Ok(()), "seed {seed}"));
}
