use super::*;
use crate::gossip::broadcast::signal::Signal;
use crate::gossip::link::frame::protocol;
use crate::gossip::{MAX_FLOOD_PAYLOAD, PublishError};
use crate::settings::Size;

fn flood() -> Config {
    Config { broadcast: Mode::Flood, ..Config::default() }
}

#[test]
fn every_size_up_to_the_limit_arrives_and_one_more_byte_is_refused() {
    for (config, limit) in [(flood(), MAX_FLOOD_PAYLOAD), (Config::default(), 1 << 20)] {
        let mut world = World::cluster(4, &config);
        assert_eq!(world.publish(1, SUBJECT, limit + 1), Err(PublishError::TooLarge { limit }));
        for len in (1070..1100).chain(2150..2190).chain([
            0,
            1199,
            1200,
            1201,
            1471,
            1472,
            1473,
            limit - 1,
            limit,
        ]) {
            assert_eq!(world.publish(1, SUBJECT, len), Ok(()));
            world.run_for(millis(if len > 3000 { 200 } else { 2 }));
        }
        world.assert_complete();
    }
}

#[test]
fn a_flood_stops_at_its_ttl_and_keeps_within_its_fanout() {
    let mut world = World::cluster(60, &Config { ttl: 2, ..flood() });
    world.publish(7, SUBJECT, 64).unwrap();
    world.run_for(secs(1));
    let mut near: Vec<_> = world
        .view(7)
        .flat_map(|first| world.view(first).chain([first]))
        .filter(|host| *host != 7)
        .collect();
    near.sort_unstable();
    near.dedup();
    assert_eq!((world.audit.delivered, world.audit.max_hops), (near.len() as u64, 2));

    let mut world = World::cluster(60, &Config { fanout: Some(2), ..flood() });
    world.offer(7, 100, 3000, secs(1));
    world.run_for(secs(1));
    assert!(
        world.total(|each| each.broadcast.forwarded_messages) <= 2 * (world.audit.delivered + 100)
    );
    assert!((0.6..0.99).contains(&world.delivered_fraction()), "{}", world.delivered_fraction());
}

#[test]
fn a_flood_never_goes_back_to_its_sender() {
    let mut world = World::star(3, &flood());
    world.offer(0, 100, 64, secs(1));
    world.run_for(secs(1));
    assert_eq!(world.total(|each| each.broadcast.received_messages), 300);
    world.assert_complete();
}

#[test]
fn late_copies_are_not_delivered_again_and_late_first_copies_still_arrive() {
    let config = Config { retention_bytes: Size::mib(1), max_payload: Size::kib(64), ..flood() };
    let mut world = World::cluster(6, &config);
    world.network.conditions =
        Conditions { reordering: 0.1, lateness: millis(50), ..Conditions::default() };
    world.offer(1, 2000, 500, secs(2));
    world.run_for(secs(1));
    world.assert_complete();

    // One slow line holds its copies until everybody's retention has turned over.
    world.network.ports[3].up.bandwidth = Some(100_000);
    world.offer(1, 8000, 1000, secs(3));
    world.run_for(secs(5));
    assert!(world.total(|each| each.broadcast_drops.too_old + each.broadcast_drops.shed) > 0);
    assert_eq!((world.audit.duplicates, world.verdict()), (0, Ok(())));
}

#[test]
fn a_publisher_is_held_back_until_it_has_a_neighbour_and_what_was_accepted_arrives() {
    let mut world = World::cluster(3, &Config::default());
    let host = world.add(0, &Config::default(), &[0]);
    world.network.ports[host].is_far_side = true;
    world.cut([true; 2]);
    world.start(host);
    assert_eq!(world.offer(host, 10, 64, secs(4)), 0);
    // In the end it serves its own clients, counts what it accepts alone, and hands that on later.
    let accepted = world.offer(host, 10, 64, secs(4));
    assert!(accepted >= 29 && world.counters(host).broadcast.published_alone_messages == accepted);
    world.cut([false; 2]);
    world.run_for(secs(6));
    world.assert_complete();
}

#[test]
fn when_everyone_publishes_the_trees_settle_at_one_copy() {
    let mut world = World::cluster(50, &Config::default());
    let round = |world: &mut World| {
        for _ in 0..30 {
            (0..50).for_each(|host| world.publish(host, SUBJECT, 256).unwrap());
            world.run_for(millis(100));
        }
        world.total(|each| each.broadcast.grafts)
    };
    let grafts = [(); 3].map(|()| round(&mut world));
    assert!(grafts[0] < 51 * 49 && grafts[2] == grafts[1], "{grafts:?}");
    world.assert_complete();
    assert!(
        world.total(|each| each.broadcast.received_messages) as f64
            <= 1.01 * world.audit.delivered as f64
    );
}

#[test]
fn a_peer_that_announces_and_withholds_is_passed_over_and_then_avoided() {
    let mut world = World::cluster(4, &Config::default());
    // Node 3's small datagrams pass, and its data does not.
    world.tap = Some(Box::new(|from, to, bytes| !(from == 3 && to == 2 && bytes.len() > 500)));
    world.hosts[2].config.bearer = crate::gossip::BearerPolicy::Udp;
    world.hosts[3].config.bearer = crate::gossip::BearerPolicy::Udp;
    [2, 3].into_iter().for_each(|host| world.start(host));
    world.run_for(secs(5));
    assert!(world.view(2).any(|host| host == 3));
    world.publish(3, SUBJECT, 900).unwrap();
    world.run_for(millis(150));
    assert_eq!((world.audit.delivered, world.counters(2).broadcast.grafts), (2, 1));
    world.run_for(millis(300));
    assert_eq!((world.audit.delivered, world.counters(2).broadcast.grafts), (3, 2));
    world.offer(3, 10, 900, secs(4));
    world.run_for(millis(20));
    assert_eq!(world.counters(2).broadcast.grafts, 2);
    world.assert_complete();
}

#[test]
fn large_messages_survive_loss_and_hold_up_no_other_stream() {
    let mut world = World::star(3, &Config { max_payload: Size::mib(4), ..Config::default() });
    world.network.conditions.loss = 0.01;
    world.network.ports[3].down.bandwidth = Some(4 << 20);
    [0, 2].into_iter().for_each(|host| world.publish(host, SUBJECT, 64).unwrap());
    world.run_for(millis(100));
    world.publish(0, SUBJECT, 4 << 20).unwrap();
    for sent in 2..8 {
        world.publish(2, SUBJECT, 64).unwrap();
        world.run_for(millis(120));
        assert_eq!((world.audit.counted(3, 0), world.audit.counted(3, 1)), (1, sent));
    }
    world.run_for(secs(2));
    assert_eq!(world.downs(), 0);
    world.assert_complete();
}

#[test]
fn a_lost_tail_is_repaired_with_no_further_traffic() {
    let mut world = World::cluster(8, &Config::default());
    world.offer(1, 100, 64, secs(1));
    world.network.conditions.loss = 1.0;
    world.publish(1, SUBJECT, 64).unwrap();
    world.run_for(millis(5));
    world.network.conditions.loss = 0.0;
    world.run_for(millis(100));
    world.assert_complete();
}

#[test]
fn an_outage_longer_than_retention_is_a_gap_of_exact_size_even_at_the_tail() {
    for quiet_after in [0, 60] {
        let mut world = World::cluster(6, &Config::default());
        world.offer(1, 10, 64, secs(1));
        world.network.ports[4].is_far_side = true;
        world.cut([true; 2]);
        world.offer(1, 10, 1500, secs(60));
        world.run_for(secs(quiet_after));
        world.cut([false; 2]);
        world.run_for(secs(10));
        let (counters, had) = (&world.counters(4).broadcast, u64::from(world.audit.counted(4, 0)));
        assert_eq!((had + counters.missed_messages, world.verdict()), (610, Ok(())));
        assert_eq!(had > 200, quiet_after == 0);
    }
}

#[test]
fn neighbours_that_lack_the_same_expired_frames_do_not_wait_for_each_other() {
    let mut world = World::cluster(8, &Config::default());
    (4..8).for_each(|host| world.network.ports[host].is_far_side = true);
    world.offer(1, 10, 64, secs(1));
    world.cut([true; 2]);
    world.offer(1, 10, 64, secs(60));
    world.cut([false; 2]);
    while !world.is_whole() {
        world.offer(1, 10, 64, millis(100));
    }
    world.offer(1, 10, 64, secs(2));
    world.run_for(millis(50));
    assert_eq!(world.verdict(), Ok(()));
}

#[test]
fn a_burst_that_follows_a_gap_is_passed_on_whole() {
    let mut world = World::star(2, &Config { retention_time: secs(2), ..Config::default() });
    world.offer(0, 10, 64, secs(1));
    world.run_for(millis(50));
    world.network.ports[2].is_far_side = true;
    world.cut([true; 2]);
    world.publish(0, SUBJECT, 64).unwrap();
    world.run_for(secs(8));
    world.cut([false; 2]);
    world.run_for(secs(30));
    assert_eq!(world.counters(2).broadcast.missed_messages, 1);

    world.audit.count_from_here();
    (0..20).for_each(|_| world.publish(0, SUBJECT, 1000).unwrap());
    world.run_for(secs(1));
    world.assert_complete();
}

#[test]
fn a_message_that_a_peer_still_has_is_delivered_however_short_the_own_retention() {
    let mut world = World::cluster(1, &Config::default());
    let host = world.add(0, &Config { retention_time: secs(1), ..Config::default() }, &[0]);
    world.network.ports[host].is_far_side = true;
    world.cut([true; 2]);
    world.start(host);
    world.run_for(secs(1));
    world.publish(0, SUBJECT, 64).unwrap();
    world.run_for(secs(3));
    world.cut([false; 2]);
    world.run_for(secs(30));
    assert_eq!((world.audit.counted(host, 0), world.audit.gaps, world.verdict()), (1, 0, Ok(())));
}

#[test]
fn an_outage_longer_than_memory_is_a_gap_of_unknown_size_on_both_sides() {
    let mut world = World::cluster(
        8,
        &Config { retention_time: secs(5), stream_memory: secs(60), ..Config::default() },
    );
    (0..8).for_each(|host| world.network.ports[host].is_far_side = host >= 4);
    world.cut([true; 2]);
    world.run_for(secs(10));
    [1, 5].into_iter().for_each(|host| world.publish(host, SUBJECT, 64).unwrap());
    world.run_for(secs(200));
    assert_eq!(world.status(2).streams, 0);
    world.cut([false; 2]);
    world.run_for(secs(20));
    assert!((0..8).all(|host| world.counters(host).broadcast.gaps == 1));
    assert_eq!(world.verdict(), Ok(()));
}

#[test]
fn a_joiner_takes_older_streams_from_their_head_and_newer_ones_whole() {
    let mut world = World::cluster(4, &Config::default());
    world.offer(1, 100, 64, secs(1));
    world.run_for(millis(100));
    let joiner = world.add(0, &Config::default(), &[0]);
    world.start(joiner);
    world.publish(2, SUBJECT, 64).unwrap();
    world.run_for(millis(100));
    world.publish(1, SUBJECT, 64).unwrap();
    world.run_for(millis(100));
    assert_eq!(
        (world.audit.counted(joiner, 0), world.audit.counted(joiner, 1), world.audit.gaps),
        (1, 1, 0)
    );
}

#[test]
fn a_full_table_refuses_new_streams_until_old_ones_fall_silent() {
    let mut world =
        World::cluster(5, &Config { max_streams: 2, retention_time: secs(2), ..Config::default() });
    for host in 1..4 {
        world.publish(host, SUBJECT, 64).unwrap();
        world.run_for(millis(100));
    }
    assert_eq!(world.status(0).streams, 2);
    assert!(world.counters(0).broadcast_drops.table_full > 0);
    world.offer(3, 2, 64, secs(20));
    world.run_for(secs(2));
    assert!(world.audit.counted(0, 2) > 10 && world.counters(0).broadcast.gaps > 0);
    assert_eq!(world.audit.violation, None);
}

#[test]
fn a_peer_that_asks_for_the_same_frames_for_ever_runs_out_of_budget() {
    let mut world = World::cluster(2, &Config::default());
    world.offer(0, 1000, 1000, secs(1));
    let stream = world.streams(0)[0].stream;
    let mut want = Vec::new();
    Signal::Want { seqs: 0..u64::MAX, limit: u64::MAX, lease: Duration::ZERO }
        .write(stream, &mut want);
    for _ in 0..200 {
        world.with_lane(1, |lane, _| lane.send_raw_frame(protocol::TREE, &want));
        world.run_for(millis(50));
    }
    let counters = world.counters(0);
    assert!(
        counters.broadcast.repaired_frames < 7000 && counters.broadcast_drops.over_budget > 190
    );
    world.assert_complete();
}

#[test]
fn a_draining_node_hands_on_what_it_accepted_before_it_leaves() {
    let mut world = World::cluster(8, &Config::default());
    world.network.conditions.loss = 0.1;
    (0..200).for_each(|_| world.publish(3, SUBJECT, 1000).unwrap());
    world.with_lane(3, |lane, now| lane.drain(now));
    assert_eq!(world.publish(3, SUBJECT, 8), Err(PublishError::Draining));
    while !world.with_lane(3, |lane, _| lane.has_left()).unwrap() {
        world.run_for(millis(1));
    }
    world.crash(3);
    world.run_for(secs(1));
    assert_eq!(
        (world.audit.delivered, world.total(|each| each.downs.failed), world.verdict()),
        (7 * 200, 0, Ok(()))
    );
}
