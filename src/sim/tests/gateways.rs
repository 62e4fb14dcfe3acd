mod leaves;

use super::*;
use crate::gossip::{Keys, Role};
use crate::settings::Size;
use crate::sim::network::{LISTEN_PORT, address};

fn importing(pattern: &str) -> Config {
    Config { import: vec![pattern.to_owned()], ..Config::default() }
}

/// Clusters of four, joined by gateways between the given nodes.
fn clusters(configs: &[Config], gateways: &[(usize, usize)]) -> World {
    let mut world = World::observed();
    for (cluster, config) in configs.iter().enumerate() {
        (0..4).for_each(|_| _ = world.add(cluster, config, &[4 * cluster]));
    }
    gateways.iter().for_each(|(from, to)| world.add_gateway(*from, *to));
    (0..world.hosts.len()).for_each(|host| world.start(host));
    world.run_for(secs(3));
    world
}

fn imports(world: &World, cluster: usize) -> u64 {
    let hosts = (4 * cluster..4 * cluster + 4).filter(|host| world.is_running(*host));
    hosts.map(|host| world.counters(host).broadcast.imported_messages).sum()
}

#[test]
fn in_a_ring_with_spare_gateways_a_message_enters_once_and_outlives_the_active_one() {
    let mut world =
        clusters(&vec![Config::default(); 3], &[(0, 4), (1, 5), (6, 8), (7, 9), (10, 0), (11, 1)]);
    world.offer(3, 200, 64, secs(5));
    world.run_for(millis(300));
    assert!(
        imports(&world, 0) == 0
            && (1..3).all(|cluster| (1000..1050).contains(&imports(&world, cluster)))
    );

    let active =
        (4..8).max_by_key(|host| world.counters(*host).broadcast.imported_messages).unwrap();
    world.crash(active);
    world.offer(3, 200, 64, secs(1));
    assert!(
        world.running().filter(|host| *host != 3).all(|host| world.audit.counted(host, 0) > 1000)
    );
    world.offer(3, 200, 64, secs(5));
    world.run_for(secs(1));
    assert_eq!(world.audit.gaps, 0);
    world.assert_complete();
}

#[test]
fn what_a_filter_leaves_out_is_no_gap_and_costs_next_to_nothing() {
    for broadcast in [Mode::Tree, Mode::Flood] {
        let mut world = clusters(
            // Parity would count as the filter's cost.
            &[Config { broadcast, fec: false, ..Config::default() }, importing("wanted.*")],
            &[(4, 0)],
        );
        world.network.conditions.loss = 0.01;
        for step in 0..5000 {
            for index in 0..20 {
                let subject = if (step * 20 + index) % 100 == 7 { "wanted.1" } else { "unwanted" };
                world.publish(0, subject, 128).unwrap();
            }
            world.run_for(millis(1));
        }
        world.run_for(millis(500));
        let links = world.status(0).links;
        let sent = |role| {
            links
                .iter()
                .filter(|link| link.peer.role == role)
                .map(|link| link.sent_bytes)
                .min()
                .unwrap()
        };
        assert!(
            50 * sent(Role::Gateway) <= sent(Role::Member),
            "{} of {}",
            sent(Role::Gateway),
            sent(Role::Member)
        );

        ["wanted.1", "unwanted", "wanted.1"]
            .into_iter()
            .for_each(|subject| world.publish(0, subject, 20_000).unwrap());
        world.run_for(secs(1));
        assert_eq!((world.audit.delivered, world.audit.gaps), (3 * 100_003 + 4 * 1002, 0));
        world.assert_complete();
    }
}

#[test]
fn two_filtering_gateways_that_merge_frames_differently_repeat_nothing() {
    let mut world = clusters(&[Config::default(), importing("wanted")], &[(4, 0), (5, 1)]);
    world.network.conditions.loss = 0.05;
    for step in 0..8000 {
        if step == 3000 {
            let active = (4..6)
                .max_by_key(|host| world.counters(*host).broadcast.imported_messages)
                .unwrap();
            world.crash(active - 4);
        }
        world.publish(2, if step % 7 == 0 { "wanted" } else { "unwanted" }, step % 1500).unwrap();
        world.run_for(millis(1));
    }
    world.run_for(secs(2));
    assert_eq!(world.audit.gaps, 0);
    world.assert_complete();
}

#[test]
fn a_filtering_cluster_exports_its_own_streams_and_passes_on_no_others() {
    let mut world =
        clusters(&[Config::default(), importing(SUBJECT), Config::default()], &[(4, 0), (5, 8)]);
    world.offer(1, 10, 64, secs(1));
    world.offer(6, 10, 64, secs(1));
    world.run_for(secs(2));
    let had = |host| [0, 1].map(|source| world.audit.counted(host, source));
    assert_eq!([had(2), had(7), had(9)], [[10, 10], [10, 10], [0, 10]]);
}

#[test]
fn an_import_changes_node_by_node_without_a_split_or_a_loss() {
    let mut world = World::cluster(2, &Config::default());
    let site = world.launch(1, 3, &importing("kept"));
    world.add_gateway(site, 0);
    world.start(site);
    world.run_for(secs(5));
    for host in [site + 1, site, site + 2] {
        world.publish(1, "kept", 64).unwrap();
        world
            .with_lane(host, |lane, now| lane.set_import(now, &["kept", "new"].map(str::to_owned)));
        world.publish(1, "kept", 64).unwrap();
        world.run_for(secs(2));
        assert!(world.is_whole());
    }
    world.publish(1, "new", 64).unwrap();
    world.run_for(secs(1));
    assert!((site..site + 3).all(|host| [0, 1].map(|it| world.audit.counted(host, it)) == [6, 1]));
    assert_eq!(world.audit.gaps, 0);
}

#[test]
fn the_gateway_key_opens_no_view_and_the_cluster_key_no_gateway() {
    let mut world = World::cluster(2, &Config::default());
    let Keys { cluster, gateway, grants } = world.hosts[0].keys.clone();
    let host = world.add(0, &Config::default(), &[0]);
    world.hosts[host].keys = Keys { cluster: gateway, gateway: cluster, grants };
    world.hosts[host].gateways = vec![vec![address(1, LISTEN_PORT)]];
    world.start(host);
    world.run_for(secs(10));
    assert!(world.status(host).links.is_empty());
}

#[test]
fn a_gateway_keeps_to_its_bandwidth_cap_and_redials_for_ever() {
    let capped = Config { gateway_bandwidth: Some(Size(100_000)), ..Config::default() };
    let mut world = clusters(&[capped, Config::default()], &[(4, 0)]);
    assert_eq!(world.offer(1, 1000, 1000, secs(5)), 5000, "the cap slowed its own cluster");
    let rate = world
        .status(0)
        .links
        .iter()
        .find(|link| link.peer.role == Role::Gateway)
        .unwrap()
        .send_rate;
    assert!((90_000..=103_000).contains(&rate), "{rate}");

    world.crash(0);
    world.run_for(secs(600));
    world.start(0);
    world.run_for(secs(6));
    assert!(world.status(4).links.iter().any(|link| link.peer.role == Role::Gateway));
}

#[test]
fn a_backbone_brings_each_message_into_each_cluster_once() {
    let conditions = Conditions { loss: 0.01, ..Conditions::default() };
    let outcome =
        Scenario { nodes: 8, clusters: 8, backbone: 6, conditions, ..scenario() }.run(&mut |_| {});
    assert_eq!((outcome.verdict, outcome.delivered_fraction), (Ok(()), 1.0));
    assert!(outcome.entries_per_cluster <= 1.1, "{}", outcome.entries_per_cluster);
}
