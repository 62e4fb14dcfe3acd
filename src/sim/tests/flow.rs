//! Congestion control, back-pressure and slow nodes.

use std::ops::Range;

use super::*;
use crate::settings::Size;

const LEN: usize = 1000;
/// A line that carries about 1,800 messages a second.
const LINE: u64 = 2_000_000;

#[test]
fn twice_the_load_that_a_line_carries_fills_it_loses_nothing_and_evicts_nobody() {
    // The narrow line is the publisher's own, and then one hop away.
    for narrow in [1, 2] {
        let mut world = World::star(2, &Config::default());
        world.network.ports[narrow].down.bandwidth = Some(LINE);
        let accepted = world.offer(0, 3600, LEN, secs(20));
        assert!((32_400..20 * LINE / LEN as u64).contains(&accepted), "{accepted} accepted");
        world.run_for(millis(500));
        assert_eq!(world.downs(), 0);
        assert!(world.total(|each| each.link.lost_packets) < 300);
        world.assert_complete();
    }
}

/// Gives every node the same uplink, and returns what `publishers` of them got accepted in ten
/// seconds, in which they offer four times that line between them.
fn overload(world: &mut World, publishers: Range<usize>) -> u64 {
    world.network.ports.iter_mut().for_each(|port| port.up.bandwidth = Some(LINE));
    let rate = 4 * LINE / (LEN * publishers.len()) as u64;
    let accepted = world.offer_on(publishers, rate, LEN, secs(10));
    world.run_for(secs(3));
    accepted
}

fn short_retention() -> Config {
    Config { retention_bytes: Size::mib(4), ..Config::default() }
}

#[test]
fn a_cluster_whose_lines_are_all_overloaded_holds_its_publishers_back_and_loses_nothing() {
    // With one tree most lines are idle. Many trees share the work out.
    for (nodes, publishers, least) in [(8, 1, 5000), (8, 8, 9000), (30, 10, 8000)] {
        let mut world = World::cluster(nodes, &short_retention());
        let accepted = overload(&mut world, 0..publishers);
        assert!(accepted > least, "{accepted} accepted from {publishers} of {nodes}");
        world.assert_complete();

        assert_eq!(world.status(0).publish_limit, None, "the limit outlives the overload");
        // The links take a few steps to find that their lines have widened.
        world.network.ports.iter_mut().for_each(|port| port.up.bandwidth = None);
        assert!(world.offer(0, 3000, LEN, secs(1)) > 2700);
        assert_eq!(world.offer(0, 3000, LEN, secs(1)), 3000);
    }
}

#[test]
fn a_node_far_too_slow_does_not_set_the_pace_of_an_overloaded_cluster() {
    let mut world = World::cluster(12, &short_retention());
    world.network.ports[11].down.bandwidth = Some(LINE / 50);
    let accepted = overload(&mut world, 0..3);
    assert!(accepted > 6000, "{accepted} accepted");
    assert!((0..11).all(|host| world.counters(host).broadcast.gaps == 0));
}

#[test]
fn a_node_far_too_slow_is_left_behind_with_gaps_and_the_rest_keep_their_rate() {
    let config = Config { retention_bytes: Size::mib(16), ..Config::default() };
    let mut world = World::star(3, &config);
    world.network.ports[3].down.bandwidth = Some(LINE / 10);
    world.offer(0, 4000, LEN, secs(6));
    assert_eq!(world.offer(0, 4000, LEN, secs(14)), 14 * 4000);
    assert!(world.status(1).retention_bytes <= 16 << 20);
    world.network.ports[3].down.bandwidth = None;
    world.run_for(secs(3));
    assert_eq!(world.counters(2).broadcast.gaps, 0);
    assert!(
        world.counters(3).broadcast.missed_messages > 40_000 && world.audit.counted(3, 0) > 3000
    );
    assert_eq!((world.downs(), world.verdict()), (0, Ok(())));
}

#[test]
fn in_a_mesh_one_narrow_line_costs_the_others_little_either_way() {
    for is_uplink in [true, false] {
        let mut world = World::cluster(10, &Config::default());
        world.offer(0, 3000, LEN, secs(1));
        let busiest =
            (1..10).max_by_key(|host| world.counters(*host).broadcast.forwarded_messages).unwrap();
        let port = &mut world.network.ports[busiest];
        if is_uplink { &mut port.up } else { &mut port.down }.bandwidth = Some(LINE / 7);
        let accepted = world.offer(0, 3000, LEN, secs(20));
        assert!(accepted > 20 * 3000 * 9 / 10, "{accepted} accepted");
        world.run_for(millis(50));
        let published = world.audit.sources[0].published;
        assert!((1..10).all(|host| host == busiest || world.audit.counted(host, 0) == published));
    }
}

#[test]
fn a_frozen_neighbour_or_a_stuck_subscriber_costs_the_others_nothing() {
    let mut world = World::cluster(10, &short_retention());
    world.offer(0, 2000, LEN, secs(1));
    let neighbors: Vec<_> = world.view(0).collect();
    world.pause(neighbors[0]);
    world.hosts[neighbors[1]].is_reading = false;
    assert!(world.offer(0, 2000, LEN, secs(6)) >= 11_700);
    world.run_for(millis(50));
    let published = world.audit.sources[0].published;
    assert!(
        (1..10)
            .filter(|host| !neighbors[..2].contains(host))
            .all(|host| world.audit.counted(host, 0) == published)
    );

    world.resume(neighbors[0]);
    world.hosts[neighbors[1]].is_reading = true;
    world.run_for(secs(5));
    assert!(neighbors[..2].iter().all(|host| world.counters(*host).broadcast.missed_messages > 0));
    assert_eq!(world.verdict(), Ok(()));
}

#[test]
fn a_long_path_with_random_loss_is_still_filled() {
    let mut world = World::observed();
    world.network.conditions =
        Conditions { latency: millis(40), loss: 0.01, ..Conditions::default() };
    world.launch(0, 2, &Config::default());
    world.network.ports[1].down.bandwidth = Some(5 * LINE);
    world.run_for(secs(2));
    world.offer(0, 20_000, LEN, secs(5));
    let accepted = world.offer(0, 20_000, LEN, secs(5));
    assert!(accepted > 5 * 7500, "{accepted} accepted");
    world.run_for(secs(2));
    world.assert_complete();
}

#[test]
fn crashes_under_loss_and_load_pause_nobody_for_a_second() {
    let mut world = World::cluster(30, &Config::default());
    world.network.conditions.loss = 0.05;
    world.offer(0, 500, 64, secs(2));
    world.view(0).take(3).collect::<Vec<_>>().into_iter().for_each(|host| world.crash(host));
    for _ in 0..6 {
        let published = world.audit.sources[0].published;
        world.offer(0, 500, 64, secs(1));
        assert!(world.running().skip(1).all(|host| world.audit.counted(host, 0) > published));
    }
    world.run_for(secs(1));
    world.assert_complete();
}
