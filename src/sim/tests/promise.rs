//! The rules of the promise, each in the case that is hardest on it.

use super::*;
use crate::gossip::broadcast::frame::{Header, Mark, Preamble};
use crate::gossip::broadcast::route::Route;
use crate::gossip::broadcast::signal::{Absence, Introduction, Missing, Signal, Summary};
use crate::gossip::link::frame::protocol;
use crate::settings::Size;
use crate::sim::liar;
use crate::sim::promise::End;

/// A settled cluster whose publishers flush, and whose gaps are examined.
fn cluster(nodes: usize) -> World {
    let mut world = World::cluster(nodes, &Config::default());
    world.examine_closely();
    world
}

impl World {
    pub(super) fn isolate(&mut self, host: usize) {
        self.network.ports[host].is_far_side = true;
        self.cut([true; 2]);
    }

    fn drain(&mut self, host: usize) {
        self.with_lane(host, |lane, now| lane.drain(now));
    }

    /// Lets a draining node go, if it is done within `patience`.
    fn leaves_within(&mut self, host: usize, patience: Duration) -> bool {
        let end = self.now + patience;
        while self.now < end {
            if self.with_lane(host, |lane, _| lane.has_left()) == Some(true) {
                self.stop(host, End::Left);
                return true;
            }
            self.run_for(millis(1));
        }
        false
    }

    /// Asserts that every node that runs has had exactly `count` messages of the first source.
    #[track_caller]
    fn assert_all_have(&self, count: u64) {
        let others = self.running().filter(|host| *host != self.audit.sources[0].host);
        let had = Vec::from_iter(others.map(|host| u64::from(self.audit.counted(host, 0))));
        assert!(had.iter().all(|had| *had == count), "{had:?} of {count}");
        assert_eq!((self.audit.gaps, self.verdict()), (0, Ok(())));
    }
}

#[test]
fn a_gateway_that_filters_it_out_does_not_keep_a_message_for_a_member() {
    let mut world = cluster(2);
    let config = Config { import: vec!["elsewhere".to_owned()], ..Config::default() };
    let gateway = world.add(1, &config, &[]);
    world.add_gateway(gateway, 1);
    world.start(gateway);
    world.isolate(0);
    world.run_for(secs(6));
    assert_eq!(world.offer(1, 10, 64, secs(1)), 10);
    world.run_for(secs(50));
    world.drain(1);
    assert!(!world.leaves_within(1, secs(8)));
    world.cut([false; 2]);
    assert!(world.leaves_within(1, secs(10)));
    world.run_for(secs(1));
    assert_eq!(world.audit.progress(0, 0).0, 10);
}

#[test]
fn what_a_node_accepts_while_cut_off_outlasts_retention_and_keeps_it_from_leaving() {
    let mut world = cluster(4);
    world.isolate(3);
    world.run_for(secs(6));
    assert_eq!(world.offer(3, 900, 64, secs(1)), 900);
    world.run_for(secs(50));
    world.pause(3);
    world.run_for(secs(50));
    world.resume(3);
    world.drain(3);
    assert!(!world.leaves_within(3, secs(8)));
    assert_eq!(
        (world.audit.sources[0].accepted, world.status(3).unacknowledged_messages),
        (900, 900)
    );
    world.cut([false; 2]);
    assert!(world.leaves_within(3, secs(10)));
    world.run_for(secs(1));
    world.assert_all_have(900);
}

#[test]
fn a_node_that_joins_late_is_owed_all_since_it_started_though_the_publisher_has_gone() {
    let mut world = cluster(3);
    world.offer(1, 500, 64, secs(2));
    let late = world.add(0, &Config::default(), &[0]);
    world.isolate(late);
    world.start(late);
    let accepted = world.offer(1, 500, 64, secs(8));
    world.drain(1);
    assert!(world.leaves_within(1, secs(1)));
    world.cut([false; 2]);
    world.run_for(secs(8));
    // Time on the wire is in no frame's age, so a few from just before its start come too.
    let had = world.audit.counted(late, 0).into();
    assert!((accepted..accepted + 10).contains(&had), "{had} of {accepted}");
    assert_eq!((world.audit.gaps, world.verdict()), (0, Ok(())));
}

#[test]
fn a_node_that_is_introduced_by_a_later_joiner_finds_its_own_start() {
    let mut world = cluster(2);
    world.offer(1, 500, 64, secs(2));
    // The late node's only seed is one that starts after it.
    let [late, later] = [3, 0].map(|seed| world.add(0, &Config::default(), &[seed]));
    world.hosts[late].config.active_view = 1;
    world.start(late);
    let accepted = world.offer(1, 500, 64, secs(4));
    world.start(later);
    let accepted = accepted + world.offer(1, 500, 64, secs(6));
    world.run_for(secs(2));
    // Time on the wire is in no frame's age, so a few from just before its start come too.
    let had = world.audit.counted(late, 0).into();
    assert!((accepted..accepted + 10).contains(&had), "{had} of {accepted}");
    assert_eq!((world.audit.gaps, world.verdict()), (0, Ok(())));
}

#[test]
fn a_crash_right_after_acceptance_loses_nothing_on_a_long_and_narrow_line() {
    let mut world = cluster(2);
    world.network.conditions.latency = millis(40);
    world.network.ports[1].up.bandwidth = Some(2_500_000);
    while world.audit.sources.first().is_none_or(|source| source.accepted < 1000) {
        while world.audit.sources.first().is_none_or(|source| source.published < 1000)
            && world.publish(1, SUBJECT, 1000).is_ok()
        {}
        world.run_for(millis(1));
    }
    world.crash(1);
    world.run_for(secs(5));
    world.assert_all_have(1000);
}

#[test]
fn acceptance_takes_one_round_trip() {
    let mut world = World::star(1, &Config::default());
    world.examine_closely();
    world.network.conditions.latency = millis(20);
    world.offer(0, 10, 64, secs(2));
    world.run_for(secs(1));
    world.publish(0, SUBJECT, 64).unwrap();
    let round_trip = 2 * world.network.latency(0, 1);
    world.run_for(round_trip - millis(1));
    assert_eq!(world.audit.sources[0].accepted, 20);
    world.run_for(millis(2));
    assert_eq!(world.audit.sources[0].accepted, 21);
}

#[test]
fn a_node_that_has_the_only_copy_hands_it_on_before_it_leaves() {
    let mut world = World::star(2, &Config::default());
    world.examine_closely();
    world.isolate(2);
    world.offer(0, 100, 64, millis(500));
    world.run_for(millis(20));
    world.crash(0);
    world.drain(1);
    assert!(!world.leaves_within(1, secs(1)));
    world.cut([false; 2]);
    assert!(world.leaves_within(1, secs(5)));
    world.assert_all_have(50);
}

#[test]
fn a_new_gateway_fetches_what_its_site_missed_from_the_far_side() {
    let mut world = World::observed();
    world.examine_closely();
    let [far, inner] = [0, 1].map(|cluster| world.add(cluster, &Config::default(), &[]));
    let edge = world.add(1, &Config::default(), &[inner]);
    world.add_gateway(edge, far);
    [far, inner, edge].into_iter().for_each(|host| world.start(host));
    world.offer(far, 1000, 64, secs(2));
    world.drain(edge);
    assert!(world.leaves_within(edge, secs(1)));
    world.offer(far, 1000, 64, secs(3));
    world.start(edge);
    world.offer(far, 1000, 64, secs(2));
    world.run_for(secs(1));
    assert_eq!(
        (world.audit.counted(inner, 0), world.audit.gaps, world.verdict()),
        (7000, 0, Ok(()))
    );
}

#[test]
fn a_node_whose_neighbours_have_all_joined_since_gets_what_it_missed_through_them() {
    let mut world = cluster(4);
    world.offer(1, 100, 64, secs(1));
    world.isolate(3);
    world.offer(1, 100, 64, secs(2));
    for _ in 0..60 {
        let joiner = world.add(0, &Config::default(), &[0]);
        world.start(joiner);
        world.offer(1, 100, 64, millis(50));
    }
    world.offer(1, 100, 64, secs(1));
    world.cut([false; 2]);
    world.offer(1, 100, 64, secs(8));
    world.run_for(secs(1));
    assert_eq!((world.audit.counted(3, 0), world.audit.gaps, world.verdict()), (1500, 0, Ok(())));
}

#[test]
fn a_line_that_recovers_after_the_feed_has_ended_brings_all_of_it() {
    let mut world = cluster(3);
    world.network.ports[2].down.bandwidth = Some(500_000);
    let accepted = world.offer(0, 3000, 1000, secs(22));
    world.network.ports[2].down.bandwidth = None;
    world.run_for(secs(5));
    world.assert_all_have(accepted);
}

#[test]
fn a_node_that_has_fallen_off_retention_spends_its_line_on_whole_messages() {
    let mut world = World::cluster(3, &Config::default());
    world.network.ports[2].down.bandwidth = Some(500_000);
    world.offer(0, 3, 1 << 20, secs(50));
    let before = world.audit.counted(2, 0);
    world.offer(0, 3, 1 << 20, secs(42));
    let delivered = world.audit.counted(2, 0) - before;
    assert!(delivered >= 15, "{delivered} of the 19 that its line carries");
    assert!(world.counters(2).broadcast.gaps > 0 && world.counters(1).broadcast.gaps == 0);
}

#[test]
fn a_bulk_publisher_delays_neither_a_small_one_nor_another_like_it() {
    for bulk in [1 << 20, 1000] {
        let mut world = World::cluster(2, &Config::default());
        world.network.ports[0].up.bandwidth = Some(6_250_000);
        let subjects = ["small", "bulk", "more"];
        subjects.into_iter().for_each(|subject| world.publish(0, subject, 64).unwrap());
        for step in 0..5000 {
            while subjects[1..]
                .iter()
                .filter(|subject| world.publish(0, subject, bulk).is_ok())
                .count()
                > 0
            {}
            if step % 50 == 0 && step > 1500 {
                assert_eq!(
                    world.audit.counted(1, 0),
                    world.audit.sources[0].published,
                    "at {step} ms"
                );
                world.publish(0, "small", 64).unwrap();
            }
            world.run_for(millis(1));
        }
        let [first, second] = [1, 2].map(|source| world.audit.counted(1, source) as usize * bulk);
        assert!(first.min(second) > 11 << 20, "{first} and {second} bytes");
    }
}

#[test]
fn a_capped_gateway_does_not_slow_a_cluster_of_one() {
    let mut world = World::observed();
    let capped = Config { gateway_bandwidth: Some(Size::kib(256)), ..Config::default() };
    let hosts = [world.add(0, &capped, &[]), world.add(1, &Config::default(), &[])];
    world.add_gateway(1, 0);
    hosts.into_iter().for_each(|host| world.start(host));
    world.run_for(secs(1));
    assert_eq!(world.offer(0, 2500, 1000, secs(4)), 10_000);
}

#[test]
fn slow_children_of_one_relay_do_not_add_up_to_hold_the_publisher_below_its_floor() {
    let mut world = World::star(6, &Config { active_view: 6, ..Config::default() });
    (3..7).for_each(|host| world.network.ports[host].down.bandwidth = Some(700_000));
    for second in 0..12 {
        let accepted = world.offer(0, 4000, 1000, secs(1));
        assert!(accepted >= 950, "{accepted} of 4,000 in second {second}");
    }
    assert_eq!(world.counters(2).broadcast.gaps, 0);
}

#[test]
fn no_signal_silences_a_stream() {
    let (huge, summary) = (1 << 50, Summary::default());
    let missing = |absence, head| {
        Signal::Missing(Missing { seqs: 0..huge, absence, head, summary, ..Missing::default() })
    };
    for lie in [
        missing(Absence::Expired, Mark::default()),
        missing(Absence::Expired, Mark { seq: huge, number: huge }),
        missing(Absence::Skipped, Mark { seq: huge, number: 0 }),
        Signal::Head { end: huge, route: Route::default() },
        Signal::Introduce(Introduction { alias: 1 << 20, ..Introduction::default() }),
    ] {
        let mut world = World::star(3, &Config::default());
        world.offer(0, 100, 64, secs(1));
        let stream = world.streams(1)[0].stream;
        liar::tell(&mut world, 1, stream, &lie);
        world.run_for(secs(40));
        world.offer(0, 100, 64, secs(1));
        world.run_for(secs(1));
        assert!((1..4).all(|host| world.audit.counted(host, 0) == 200), "{lie:?}");
        assert_eq!(world.verdict(), Ok(()), "{lie:?}");
    }
}

#[test]
fn the_origin_of_a_quiet_stream_refutes_a_false_claim_before_it_is_a_gap() {
    let mut world = cluster(5);
    world.offer(0, 100, 64, secs(1));
    let (stream, head) = (world.streams(1)[0].stream, Mark { seq: 1 << 40, number: 1 << 40 });
    let lie = Missing { seqs: 0..head.seq, absence: Absence::Sought, head, ..Missing::default() };
    liar::tell(&mut world, 1, stream, &Signal::Missing(lie));
    world.run_for(secs(100));
    assert_eq!((world.audit.gaps, world.verdict()), (0, Ok(())));
}

#[test]
fn a_false_claim_about_a_busy_stream_dies_out() {
    for rate in [1, 3, 5, 20] {
        let mut world = cluster(13);
        world.offer(0, 10, 64, secs(1));
        let (stream, head) = (world.streams(1)[0].stream, Mark { seq: 1 << 40, number: 1 << 40 });
        let lie =
            Missing { seqs: 0..head.seq, absence: Absence::Expired, head, ..Missing::default() };
        liar::tell(&mut world, 1, stream, &Signal::Missing(lie));
        // Each frame then reaches some nodes long after others.
        world.network.conditions.loss = 0.1;
        world.offer(0, rate, 64, secs(5));
        let gaps = world.audit.gaps;
        world.offer(0, rate, 64, secs(20));
        world.run_for(secs(3));
        assert_eq!((world.audit.gaps, world.verdict()), (gaps, Ok(())), "{rate} a second");
    }
}

#[test]
fn a_false_claim_of_fewer_messages_hides_none_from_a_node_that_was_cut_off() {
    let mut world = cluster(4);
    world.isolate(3);
    world.offer(0, 10, 64, secs(1));
    world.run_for(secs(1));
    let (stream, head) = (world.streams(1)[0].stream, Mark { seq: 100, number: 0 });
    world.crash(0);
    world.run_for(secs(5));
    let lie = Missing { seqs: 0..head.seq, absence: Absence::Expired, head, ..Missing::default() };
    liar::tell(&mut world, 1, stream, &Signal::Missing(lie));
    world.run_for(secs(70));
    world.cut([false; 2]);
    world.run_for(secs(100));
    assert_eq!(world.verdict(), Ok(()));
}

#[test]
fn a_frame_that_the_origin_never_published_is_reported_and_silences_nothing() {
    let mut world = cluster(4);
    world.offer(0, 100, 64, secs(1));
    // Each node has one stream, so that is what its first alias stands for.
    let mut forged = Preamble::bundle(0).bytes().to_vec();
    Header { seq: 1 << 40, number: 1 << 40, span: 1, ..Header::default() }.write(
        &[],
        &[],
        &mut forged,
    );
    (world.audit.allows_overstatement, world.audit.unexamined) = (true, None);
    world.with_lane(1, |lane, _| lane.send_raw_frame(protocol::GOSSIP, &forged));
    world.run_for(secs(40));
    world.offer(0, 100, 64, secs(1));
    world.run_for(secs(1));
    assert!((1..4).all(|host| world.audit.counted(host, 0) == 200));
    assert!((2..4).all(|host| world.counters(host).broadcast.gaps > 0));
}

#[test]
fn a_packet_that_the_word_of_its_loss_has_overtaken_is_refused() {
    for (absence, is_refused) in [(Absence::Sought, false), (Absence::Expired, true)] {
        let mut world = cluster(2);
        world.offer(0, 100, 64, secs(1));
        world.network.ports[1].down.delay = millis(100);
        world.offer(0, 1000, 64, millis(1));
        world.network.ports[1].down.delay = Duration::ZERO;
        let (stream, head) = (world.streams(0)[0].stream, Mark { seq: 200, number: 200 });
        let missing = Missing { seqs: 0..head.seq, absence, head, ..Missing::default() };
        liar::tell(&mut world, 0, stream, &Signal::Missing(missing));
        world.run_for(secs(1));
        assert_eq!(world.counters(1).link_drops.replayed > 0, is_refused);
    }
}

#[test]
fn a_gateway_has_no_say_over_a_stream_that_did_not_come_through_it() {
    let mut world = World::observed();
    let origin = world.launch(0, 3, &Config::default());
    let leaf = world.add(1, &Config::default(), &[]);
    world.add_gateway(leaf, 1);
    world.start(leaf);
    world.offer(origin, 100, 64, secs(2));
    let (stream, head) = (world.streams(leaf)[0].stream, Mark { seq: 1 << 40, number: 1 << 40 });
    for _ in 0..40 {
        let (seqs, summary) = (0..head.seq, Summary::default());
        liar::tell(
            &mut world,
            leaf,
            stream,
            &Signal::Head { end: head.seq, route: Route::default() },
        );
        world.run_for(millis(500));
        liar::tell(
            &mut world,
            leaf,
            stream,
            &Signal::Missing(Missing {
                seqs,
                absence: Absence::Expired,
                head,
                summary,
                ..Missing::default()
            }),
        );
        world.run_for(millis(500));
    }
    world.offer(origin, 100, 64, secs(1));
    world.run_for(secs(1));
    world.assert_all_have(300);
    assert_eq!(world.status(2).streams, 1);
}
