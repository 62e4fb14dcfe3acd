//! Leaves that find their relays, and the holders of grants.

use std::num::NonZeroU64;
use std::sync::Arc;

use super::*;
use crate::gossip::broadcast::frame::{Header, Mark, Preamble};
use crate::gossip::broadcast::route::Route;
use crate::gossip::broadcast::signal::{Absence, Introduction, Missing, Signal};
use crate::gossip::broadcast::{home_of, stream_id};
use crate::gossip::link::frame::protocol;
use crate::gossip::{ClusterKey, Grant, Keyring, Message, lone_cluster};

fn backbone(relays: usize, grants: Vec<Grant>) -> World {
    let mut world = World::observed();
    world.state = Some(Default::default());
    let grants = Vec::from_iter(grants.into_iter().map(Arc::new));
    for _ in 0..relays {
        let relay = world.add(0, &Config::default(), &[0, 1][..relays.min(2)]);
        world.hosts[relay].keys.grants = grants.clone();
        world.start(relay);
    }
    world.run_for(secs(2));
    world
}

fn key(number: u8) -> Keyring {
    [ClusterKey::from_secret([number; 32])].into_iter().collect()
}

/// The grant for cluster number `cluster`.
fn grant(cluster: u8, import: &str, export: &str) -> Grant {
    let (import, export) = ([import.to_owned()], [export.to_owned()]);
    Grant::new(&format!("cluster-{cluster}"), key(cluster), &import, &export)
}

/// Starts a leaf that knows only the first relay. Without a key of its own, it is a lone one.
fn leaf(world: &mut World, cluster: usize, key: Option<Keyring>) -> usize {
    let host = world.add(cluster, &Config::default(), &[]);
    match key {
        Some(key) => world.hosts[host].keys.gateway = key,
        None => world.hosts[host].config.cluster = lone_cluster(world.hosts[host].identity.id()),
    }
    world.start(host);
    world.with_lane(host, |lane, now| lane.set_backbone(now, &[address(0, LISTEN_PORT)], true));
    host
}

fn leaves_at(world: &mut World, relay: usize) -> usize {
    world.status(relay).links.iter().filter(|link| link.peer.role == Role::Gateway).count()
}

fn spread_and_fail_over(relays: usize, leaves: usize) {
    let mut world = backbone(relays, Vec::new());
    (world.network.conditions.wan_latency, world.network.conditions.loss) = (millis(20), 0.01);
    let hosts = Vec::from_iter((1..=leaves).map(|cluster| leaf(&mut world, cluster, None)));
    let assert_even = |world: &mut World, relays: &[usize]| {
        let loads = Vec::from_iter(relays.iter().map(|relay| leaves_at(world, *relay)));
        let share = 2.0 * leaves as f64 / relays.len() as f64;
        assert_eq!(loads.iter().sum::<usize>(), 2 * leaves, "{loads:?}");
        assert!(loads.iter().all(|it| (0.5..=1.5).contains(&(*it as f64 / share))), "{loads:?}");
    };
    world.run_for(secs(15));
    let mut running = Vec::from_iter(0..relays);
    assert_even(&mut world, &running);

    world.offer(relays - 1, 20, 64, secs(1));
    running.drain(..relays / 3).for_each(|relay| world.crash(relay));
    world.offer(relays - 1, 20, 64, secs(12));
    for _ in 0..relays / 3 {
        running.push(world.add(0, &Config::default(), &[relays - 1]));
        world.start(world.hosts.len() - 1);
    }
    world.offer(relays - 1, 20, 64, secs(8));
    world.run_for(secs(2));
    assert_even(&mut world, &running);
    assert!(hosts.iter().all(|host| world.audit.counted(*host, 0) == 21 * 20));
    assert_eq!((world.audit.gaps, &world.audit.violation), (0, &None));
}

#[test]
fn leaves_spread_from_one_address_and_lose_nothing_as_relays_fail_and_come() {
    spread_and_fail_over(6, 80);
}

#[test]
#[ignore = "the full form, which takes minutes"]
fn two_thousand_leaves_spread_over_thirty_relays() {
    spread_and_fail_over(30, 2000);
}

#[test]
fn a_holder_reads_and_publishes_only_what_it_is_granted_in_any_size() {
    let mut world = backbone(2, vec![grant(1, "prices.>", "orders.>")]);
    world.network.conditions = Conditions { loss: 0.05, reordering: 0.1, ..Conditions::default() };
    let shop = leaf(&mut world, 1, Some(key(1)));
    world.run_for(secs(4));
    let sources = [(0, "prices.tea"), (0, "wages"), (shop, "orders.new"), (shop, "prices.tea")];
    for round in 0..40 {
        for (host, subject) in sources {
            world.publish(host, subject, if round % 4 == 0 { 9000 } else { 100 }).unwrap();
        }
        world.run_for(millis(50));
    }
    world.run_for(secs(3));
    let counts = [(shop, 0), (shop, 1), (1, 2), (1, 3)].map(|(at, of)| world.audit.counted(at, of));
    assert_eq!((counts, world.audit.gaps), ([40, 0, 40, 0], 0));
    assert!(world.total(|each| each.grant_drops.export) >= 40);
    assert_eq!(world.total(|each| each.grant_drops.identity + each.grant_drops.stream), 0);
    let mut members = world.hosts[shop].lane.as_ref().unwrap().replica().unwrap().members();
    assert!(members.all(|it| it.cluster == "cluster-1" || it.address.ip().is_unspecified()));
}

#[test]
fn a_holder_gains_nothing_by_speaking_for_others() {
    let mut world = backbone(2, vec![grant(1, ">", "orders.>"), grant(2, ">", "stock")]);
    let [rogue, honest] = [1, 2].map(|it| leaf(&mut world, it.into(), Some(key(it))));
    world.run_for(secs(3));
    world.offer(0, 100, 64, secs(1));
    let (victim, relay) = (world.streams(rogue)[0].stream, world.hosts[0].identity.id());
    let (theirs, own) = (home_of("cluster-0"), home_of("cluster-1"));
    let introduce = |origin, home| {
        let (life, alias) = (secs(900), 77);
        Signal::Introduce(Introduction { origin, home, alias, life, ..Introduction::default() })
    };
    let (far, itself) = (Mark { seq: 1 << 30, number: 1 << 30 }, world.hosts[rogue].identity.id());
    let missing =
        Missing { seqs: 0..far.seq, absence: Absence::Expired, head: far, ..Missing::default() };
    for (stream, signal) in [
        (victim, introduce(relay, theirs)),
        (victim, introduce(itself, own)),
        (stream_id(theirs, 0), introduce(itself, theirs)),
        (stream_id(own, 0), introduce(world.hosts[honest].identity.id(), own)),
        (victim, Signal::Head { end: far.seq, route: Route::default() }),
        (victim, Signal::Missing(missing)),
        (victim, Signal::Confirm { seqs: 0..far.seq, insists: true }),
    ] {
        let (before, mut body) = (world.counters(0).refusals.get("cluster-1").copied(), Vec::new());
        signal.write(stream, &mut body);
        world.with_lane(rogue, |lane, _| lane.send_raw_frame(protocol::TREE, &body));
        world.offer(0, 100, 64, millis(200));
        assert_eq!(world.counters(0).refusals["cluster-1"], before.unwrap_or(0) + 1, "{signal:?}");
    }
    let (mut records, mut frame) = (Vec::new(), Vec::new());
    Message::new(SUBJECT, &[0; 64]).write_record(true, &mut records);
    Header { alias: 77, seq: 240, number: 240, span: 1, count: 1, ..Header::default() }.write(
        &[],
        &records,
        &mut frame,
    );
    let forged = [Preamble::bundle(0).bytes(), &frame].concat();
    world.with_lane(rogue, |lane, _| lane.send_raw_frame(protocol::GOSSIP, &forged));
    world.offer(0, 100, 64, secs(3));
    world.run_for(secs(1));
    assert_eq!(world.audit.gaps, 0);
    world.assert_complete();
}

#[test]
fn a_key_admits_only_its_cluster_and_a_changed_grant_holds_at_once() {
    let mut world = backbone(2, vec![grant(1, ">", ">")]);
    let [shop, thief] = [1, 2].map(|cluster| leaf(&mut world, cluster, Some(key(1))));
    world.run_for(secs(3));
    let cause = "granted to cluster cluster-1, and its holder is in cluster-2";
    assert!([0, thief].iter().all(|host| world.refusal(*host).contains(cause)));
    assert!(world.status(thief).cut_off && !world.status(shop).cut_off);

    let regrant = |world: &mut World, grants: Vec<Grant>| {
        let grants = grants.into_iter().map(Arc::new).collect();
        let keys = Keys { grants, ..world.hosts[0].keys.clone() };
        (0..2).for_each(|it| _ = world.with_lane(it, |lane, now| lane.set_keys(now, keys.clone())));
        ["kept", "other"].into_iter().for_each(|it| world.publish(1, it, 64).unwrap());
        world.run_for(secs(2));
        [0, 1].map(|source| world.audit.counted(shop, source))
    };
    assert_eq!(regrant(&mut world, vec![grant(1, ">", ">")]), [1, 1]);
    assert_eq!(regrant(&mut world, vec![grant(1, "kept", ">")]), [2, 1]);
    assert_eq!(regrant(&mut world, Vec::new()), [2, 1]);
    assert!(world.status(shop).cut_off);
}

#[test]
fn a_handshake_that_is_under_way_as_its_grant_is_revoked_gives_no_link() {
    let mut world = backbone(1, vec![grant(1, ">", ">")]);
    let shop = leaf(&mut world, 1, Some(key(1)));
    while world.status(0).open_links == 0 {
        world.run_for(Duration::from_micros(100));
    }
    let keys = Keys { grants: Vec::new(), ..world.hosts[0].keys.clone() };
    world.with_lane(0, |lane, now| lane.set_keys(now, keys));
    world.run_for(secs(2));
    assert!(world.status(shop).cut_off && world.counters(0).link.handshakes == 1);
}

#[test]
fn a_holder_is_held_to_its_rate_and_loses_nothing_by_it() {
    let limited = grant(1, ">", ">").with_rate(NonZeroU64::new(100_000));
    let mut world = backbone(2, vec![limited]);
    let shop = leaf(&mut world, 1, Some(key(1)));
    world.run_for(secs(3));
    world.offer(shop, 1000, 1000, secs(1));
    world.run_for(secs(1));
    assert!((100..500).contains(&world.audit.counted(0, 0)), "{}", world.audit.counted(0, 0));
    world.run_for(secs(15));
    world.assert_complete();
}
