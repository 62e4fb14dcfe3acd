//! Subscribers that resume, and leaves that follow interest.

use super::*;
use crate::client::playback::{CursorError, Start};
use crate::gossip::{Lane, Message, Producer, PublishError};
use crate::sim::network::{LISTEN_PORT, address};
use crate::sim::resume::{Roamer, Site};
use crate::sim::run_resume_case;

fn relays(count: usize, config: &Config) -> (World, Vec<Site>) {
    let mut world = World::observed();
    world.state = Some(Default::default());
    let start = |_| {
        let host = world.add(0, config, &[0]);
        Site::start(&mut world, host, None)
    };
    let sites = (0..count).map(start).collect();
    world.run_for(secs(3));
    (world, sites)
}

impl Roamer {
    fn read_for(&mut self, world: &mut World, duration: Duration) {
        for _ in 0..duration.as_millis() / 10 {
            world.run_for(millis(10));
            self.read(world, usize::MAX).unwrap();
        }
    }

    fn settled(world: &mut World, host: usize, site: &Site) -> Self {
        let mut roamer = Self::new(SUBJECT);
        roamer.move_to(world, host, site).unwrap();
        roamer.read_for(world, millis(200));
        roamer
    }

    fn visit(&mut self, world: &mut World, host: usize, site: &Site, duration: Duration) {
        self.move_to(world, host, site).unwrap();
        self.read_for(world, duration);
    }
}

#[test]
fn random_cases_give_roaming_subscribers_each_message_once() {
    for seed in 0..40 {
        assert_eq!(
            run_resume_case(seed),
            Ok(()),
            "replay with: bruit sim --chaos 1 --rng-seed {seed}"
        );
    }
}

#[test]
fn a_cursor_that_retention_has_passed_gets_an_exact_gap_and_then_all_that_is_left() {
    let (mut world, mut sites) =
        relays(3, &Config { retention_time: secs(2), ..Config::default() });
    let mut roamer = Roamer::settled(&mut world, 1, &sites[1]);
    world.offer(0, 100, 64, secs(1));
    roamer.read_for(&mut world, millis(100));
    roamer.at = None;
    world.offer(0, 100, 64, secs(1));
    world.run_for(secs(5));
    world.offer(0, 100, 64, millis(500));
    sites[2] = Site::start(&mut world, 2, None);
    roamer.visit(&mut world, 2, &sites[2], secs(3));
    assert_eq!(
        (roamer.received, Vec::from_iter(roamer.gaps.iter().map(|gap| gap.missed))),
        (150, vec![Some(100)])
    );
}

#[test]
fn a_playback_from_a_time_begins_there_even_at_a_node_that_started_later() {
    let (mut world, mut sites) = relays(2, &Config::default());
    world.offer(0, 100, 64, secs(4));
    sites[1] = Site::start(&mut world, 1, None);
    let mut roamer = Roamer::new(SUBJECT);
    roamer.open(&mut world, 1, &sites[1], Start::Since(millis(1495))).unwrap();
    roamer.read_for(&mut world, secs(2));
    assert_eq!((roamer.received, roamer.gaps.len()), (150, 0));
}

#[test]
fn a_quiet_subject_keeps_a_small_cursor_that_outlasts_the_memory_of_streams() {
    let config = Config { retention_time: secs(2), stream_memory: secs(30), ..Config::default() };
    let (mut world, mut sites) = relays(3, &config);
    let mut roamer = Roamer::settled(&mut world, 1, &sites[1]);
    world.offer(2, 10, 64, secs(1));
    for round in 0..30 {
        world.publish(0, "busy", 64).unwrap();
        roamer.read_for(&mut world, secs(1));
        if round % 2 == 1 {
            sites[2] = Site::start(&mut world, 2, None);
            world.run_for(secs(1));
            world.publish(2, "busy", 64).unwrap();
        }
    }
    assert!(roamer.cursor.as_ref().unwrap().len() < 160);
    roamer.at = None;
    world.offer(0, 10, 64, secs(1));
    roamer.visit(&mut world, 2, &sites[2], secs(3));
    assert_eq!((roamer.received, roamer.gaps), (20, Vec::new()));
}

#[test]
fn a_cluster_that_has_lost_its_memory_says_so_and_another_network_refuses() {
    let (mut world, mut sites) = relays(1, &Config::default());
    let stranger = world.add(1, &Config::default(), &[]);
    let elsewhere = Site::start(&mut world, stranger, None);
    world.run_for(secs(3));
    let mut roamer = Roamer::settled(&mut world, 0, &sites[0]);
    roamer.move_to(&mut world, stranger, &elsewhere).unwrap();
    world.run_for(secs(6));
    assert!(roamer.read(&mut world, 1).unwrap_err().ends_with("from another network"));

    let cursor = roamer.cursor.clone().unwrap();
    let opened = Roamer::new("b").open(&mut world, 0, &sites[0], Start::Cursor(&cursor));
    assert_eq!(opened, Err(CursorError::OtherSubject));
    world.hosts[stranger].wall -= secs(60);
    let behind = Site::start(&mut world, stranger, None);
    assert_eq!(roamer.move_to(&mut world, stranger, &behind), Err(CursorError::Future));

    world.offer(0, 10, 64, secs(1));
    sites[0] = Site::start(&mut world, 0, None);
    roamer.visit(&mut world, 0, &sites[0], secs(3));
    assert_eq!(
        Vec::from_iter(roamer.gaps.iter().map(|gap| (gap.origin, gap.missed))),
        [(None, None)]
    );
}

/// Each origin publishes once a second, and the subscriber moves between nodes whose clocks differ.
fn move_among_origins(origins: usize) {
    let mut world = World::observed();
    let start = |skew| {
        let host = world.add(0, &Config::default(), &[0]);
        world.hosts[host].wall += millis(skew);
        Site::start(&mut world, host, None)
    };
    let sites = [0, 0, 120].map(start);
    world.run_for(secs(3));
    let mut roamer = Roamer::settled(&mut world, 1, &sites[1]);
    let id = world.hosts[0].identity.id();
    let sources =
        Vec::from_iter((0..origins).map(|_| world.audit.add_source(0, id, SUBJECT, false)));
    let mut payload = Vec::new();
    for step in 0..6000 {
        for origin in (step % 1000..origins).step_by(1000) {
            world.audit.write_payload(sources[origin], 64, &mut payload);
            let message = Message::new(SUBJECT, &payload);
            let publish = |lane: &mut Lane, now| {
                lane.publish_as(now, origin, &mut Producer::default(), &message)
            };
            // While thousands of streams begin at once, the lane holds its publishers back.
            while let Err(error) = world.with_lane(0, publish).unwrap() {
                assert!(error == PublishError::Busy && step < 1000, "{error} at {step} ms");
                world.run_for(millis(1));
            }
            world.audit.note_published(world.now, sources[origin]);
        }
        world.run_for(millis(1));
        match step % 1000 {
            500 if step > 2000 => {
                let len = roamer.cursor.as_ref().unwrap().len();
                println!("the cursor is {len} B long");
                assert!(len < 4096);
                roamer.at = None;
            }
            600 if step > 2000 => roamer
                .move_to(&mut world, 1 + step / 1000 % 2, &sites[1 + step / 1000 % 2])
                .unwrap(),
            at if at % 5 == 4 => roamer.read(&mut world, usize::MAX).unwrap(),
            _ => {}
        }
    }
    roamer.read_for(&mut world, secs(1));
    assert_eq!((roamer.received, roamer.gaps), (6 * origins as u64, Vec::new()));
}

#[test]
fn among_a_thousand_origins_a_cursor_is_small_and_exact() {
    move_among_origins(1000);
}

#[test]
#[ignore = "the full form"]
fn among_ten_thousand_origins_a_cursor_is_small_and_exact() {
    move_among_origins(10_000);
}

#[test]
fn a_leaf_imports_a_feed_only_while_it_is_wanted_or_a_plain_member_is_there() {
    let (mut world, _relays) = relays(2, &Config::default());
    let leaf = world.add(1, &Config::default(), &[]);
    let site = Site::start(&mut world, leaf, Some("rare"));
    world.with_lane(leaf, |lane, now| lane.set_backbone(now, &[address(0, LISTEN_PORT)], true));
    world.run_for(secs(3));
    let share = |world: &mut World| {
        let before = world.counters(leaf).link.received_bytes;
        let sent = 1000 * world.offer(0, 3000, 1000, secs(1));
        (world.counters(leaf).link.received_bytes - before) as f64 / sent as f64
    };
    share(&mut world);
    assert!(share(&mut world) < 0.001);

    let roamer = Roamer::settled(&mut world, leaf, &site);
    assert!(share(&mut world) > 0.99);
    drop(roamer);
    world.run_for(secs(3));
    assert!(share(&mut world) < 0.001);

    let member = world.add(1, &Config::default(), &[leaf]);
    world.start(member);
    world.audit.count_from_here();
    share(&mut world);
    world.run_for(secs(2));
    assert_eq!(
        (world.audit.counted(member, 0), world.audit.gaps, &world.audit.violation),
        (3000, 0, &None)
    );
}
