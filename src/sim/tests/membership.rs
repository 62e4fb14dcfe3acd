use super::*;
use crate::gossip::{ClusterKey, DownReason, Identity};
use crate::sim::network::{LISTEN_PORT, address};

#[test]
fn a_restarted_publisher_is_heard_at_once_on_its_old_address_and_on_a_new_one() {
    let mut world = World::cluster(10, &Config::default());
    world.offer(4, 100, 64, secs(1));
    let moved = world.add(0, &Config::default(), &[0]);
    world.hosts[moved].identity = world.hosts[4].identity.clone();
    for host in [4, moved] {
        world.crash(4);
        world.start(host);
        world.run_for(millis(100));
        assert_eq!(world.offer(host, 100, 64, secs(1)), 100);
        world.run_for(millis(600));
        assert_eq!(world.delivered_fraction(), 1.0);
    }
    world.run_for(secs(5));
    assert!(world.is_symmetric());
    world.assert_complete();
}

#[test]
fn halves_that_have_forgotten_each_other_merge_unaided_and_then_keep_still() {
    let mut world = World::cluster(20, &Config::default());
    (0..20).for_each(|host| world.network.ports[host].is_far_side = host % 2 == 1);
    world.cut([true; 2]);
    world.run_for(secs(400));
    assert_ne!(world.status(0).beacon, world.status(1).beacon);
    assert_eq!([world.status(0).cluster_size, world.status(1).cluster_size], [10, 10]);
    assert!(
        (0..20).all(|host| world.view(host).count() >= 4
            && world.view(host).all(|other| other % 2 == host % 2))
    );

    world.cut([false; 2]);
    world.run_for(secs(15));
    assert!(world.is_whole());
    world.run_for(secs(45));
    let downs = world.downs();
    world.run_for(secs(120));
    assert!(
        world.downs() <= downs + 4,
        "the merge set off {} more evictions",
        world.downs() - downs
    );
}

#[test]
fn a_stampede_on_a_seed_that_lists_itself_gives_one_overlay_that_outlives_the_seed() {
    let mut world = World::cluster(100, &Config { active_view: 3, ..Config::default() });
    assert!(world.total(|each| each.link.dials) < 100 * 12);
    world.crash(0);
    world.run_for(secs(6));
    world.offer(50, 20, 64, secs(1));
    world.run_for(secs(1));
    assert!(world.is_symmetric());
    world.assert_complete();
}

#[test]
fn a_seed_that_starts_late_is_found() {
    let mut world = World::observed();
    let hosts = [world.add(0, &Config::default(), &[]), world.add(0, &Config::default(), &[0])];
    world.start(hosts[1]);
    world.run_for(secs(600));
    assert!(!world.status(1).ready);
    assert!(world.count_events(|_, event| matches!(event, Event::Unreachable { .. })) > 10);
    world.start(hosts[0]);
    world.run_for(secs(5));
    assert!(world.status(1).ready && world.is_whole());
}

#[test]
fn a_wildcard_is_never_passed_on_and_an_address_that_never_answers_is_never_active() {
    let mut world = World::cluster(3, &Config::default());
    for advertised in ["0.0.0.0:7740", "10.9.9.9:7740"] {
        let host = world.add(0, &Config::default(), &[0]);
        world.start_with(host, |profile| profile.address = advertised.parse().unwrap());
    }
    world.run_for(secs(30));
    assert!(world.is_whole() && world.is_symmetric());
    let wildcard = world.hosts[3].identity.id();
    let links = world.status(0).links;
    assert_eq!(
        links.iter().find(|link| link.peer.id == wildcard).unwrap().peer.address,
        address(3, LISTEN_PORT)
    );
}

#[test]
fn another_cluster_on_a_dead_members_address_stays_apart() {
    let mut world = World::cluster(5, &Config::default());
    world.hosts[4].config.cluster = "other".to_owned();
    world.hosts[4].identity = Identity::from_secret([9; 32]);
    world.hosts[4].seeds.clear();
    world.start(4);
    world.run_for(secs(30));
    assert_eq!(world.view(4).count(), 0);
    assert!((0..4).all(|host| world.view(host).count() == 3));
    assert_eq!(
        world.count_events(|_, event| matches!(event, Event::Down(_, DownReason::Failed))),
        4
    );
    assert_eq!(world.counters(0).link_drops.mismatch, 1);
    assert_eq!(
        world.refusal(0),
        "the peer is in cluster other, and this node is in cluster cluster-0"
    );
}

#[test]
fn tables_level_off_while_short_lived_nodes_come_and_go() {
    let config = Config {
        retention_time: secs(2),
        stream_memory: secs(10),
        shuffle_interval: secs(1),
        ..Config::default()
    };
    let mut world = World::cluster(10, &config);
    let mut peak = [0; 2];
    for visitor in 10..610 {
        world.launch_visitor(&config);
        world.run_for(millis(200));
        _ = world.publish(visitor, SUBJECT, 64);
        if visitor >= 12 {
            world.crash(visitor - 2);
        }
        let status = world.status(visitor % 10);
        peak = [peak[0].max(status.streams), peak[1].max(status.open_links)];
    }
    assert!(peak[0] < 100 && peak[1] < 60, "streams and links peaked at {peak:?}");
    [608, 609].into_iter().for_each(|visitor| world.crash(visitor));
    world.run_for(secs(60));
    assert!(world.is_whole() && world.audit.violation.is_none());
    for status in (0..10).map(|host| world.status(host)) {
        assert!(status.passive_peers <= 9 - status.links.len(), "the dead are still passed around");
        assert_eq!((status.streams, status.retention_bytes, status.cluster_size), (0, 0, 10));
    }
}

impl World {
    fn launch_visitor(&mut self, config: &Config) {
        let visitor = self.add(0, config, &[0]);
        self.start(visitor);
    }
}

#[test]
fn a_node_that_was_frozen_accuses_nobody_and_catches_up() {
    let mut world = World::cluster(12, &Config::default());
    world.offer(1, 50, 64, secs(1));
    world.pause(5);
    world.offer(1, 50, 64, secs(10));
    world.resume(5);
    world.run_for(secs(5));
    assert_eq!(world.counters(5).downs.failed, 0);
    assert_eq!((world.false_evictions, world.audit.gaps), (0, 0));
    world.assert_complete();
}

#[test]
fn survivors_of_a_mass_crash_get_everything() {
    let outcome = Scenario { nodes: 200, crash: 0.8, ..scenario() }.run(&mut |_| {});
    assert_eq!(
        (outcome.verdict, outcome.delivered_fraction, outcome.false_evictions),
        (Ok(()), 1.0, 0)
    );
    assert!(outcome.heal.is_some_and(|heal| heal < secs(10)));
}

#[test]
fn clocks_a_year_apart_and_a_clock_set_back_make_no_difference() {
    let mut world = World::cluster(4, &Config::default());
    for clock in [secs(365 * 86_400), Duration::ZERO] {
        world.hosts[2].clock = clock;
        world.start(2);
        world.run_for(secs(1));
        world.offer(2, 50, 64, secs(5));
        world.run_for(secs(1));
        world.assert_complete();
    }
    assert_eq!((world.false_evictions, world.audit.gaps), (0, 0));
}

#[test]
fn a_key_is_rotated_under_load_without_a_link_ending_for_it() {
    let mut world = World::cluster(6, &Config::default());
    let (old, new) = (world.hosts[0].keys.cluster.keys()[0].clone(), ClusterKey::generate());
    for ring in [vec![old.clone(), new.clone()], vec![new.clone(), old], vec![new.clone()]] {
        for host in 0..6 {
            world.hosts[host].keys.cluster = ring.iter().cloned().collect();
            let keys = world.hosts[host].keys.clone();
            world.with_lane(host, |lane, now| lane.set_keys(now, keys));
            world.offer(1, 200, 64, millis(200));
        }
    }
    world.run_for(secs(1));
    assert_eq!(world.total(|each| each.downs.key_removed), 0);
    assert!(world.status(0).links.iter().all(|link| link.key == new.id().to_string()));
    world.assert_complete();

    let stale = world.add(0, &Config::default(), &[0]);
    world.start(stale);
    world.run_for(secs(3));
    let names_key = |event: &Event| matches!(event, Event::Unreachable { reason, .. } if reason.contains("key"));
    assert!(world.count_events(|host, event| host == stale && names_key(event)) > 0);
}
