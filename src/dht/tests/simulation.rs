//! Lookups in a large network that has been built by real joins and then damaged.

use std::time::Duration;

use rand::RngExt;

use super::network::Network;
use super::{host, secs, small};
use crate::dht::{Config, Id, Request};

const NODES: usize = 5000;

/// The share of lookups that found the closest live node, and their median time.
fn summarise(mut lookups: Vec<(Duration, bool)>) -> (f64, Duration) {
    lookups.sort();
    let found = lookups.iter().filter(|(_, found)| *found).count();
    (found as f64 / lookups.len() as f64, lookups[lookups.len() / 2].0)
}

#[test]
fn lookups_among_5000_nodes_survive_30_percent_dead_and_5_percent_loss() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    // Odd nodes wait a fixed three seconds, which makes no difference until something is lost.
    let config = |number: usize| Config {
        dht_timeout: (number % 2 == 1).then_some(secs(3)),
        ..small(host(number))
    };
    let mut network = Network::settled(seed, NODES, config);
    network.loss = 0.05;
    for host in &mut network.hosts {
        host.dead = network.rng.random_bool(0.3);
    }
    let live = (0..NODES).filter(|index| !network.hosts[*index].dead);
    let live: Vec<_> = live.map(|index| (index, network.hosts[index].contact())).collect();

    // One lookup for each live node, all at once, so that no table has learned who is dead.
    let started = network.now;
    let mut start = |&(index, _): &(usize, _)| {
        let target = Id(network.rng.random());
        (index, target, network.start(index, Request::FindNode(target)))
    };
    let lookups: Vec<_> = live.iter().map(&mut start).collect();
    network.run(secs(31));

    let mut results = [Vec::new(), Vec::new()];
    for (index, target, ticket) in lookups {
        let (ended, outcome) = &network.finished[&(index, ticket)];
        let others = live.iter().filter(|(other, _)| *other != index).map(|(_, contact)| contact);
        let closest = others.min_by_key(|contact| contact.id.distance(&target));
        results[index % 2].push((*ended - started, outcome.closest.first() == closest));
    }
    let [(found, adaptive), (found_fixed, fixed)] = results.map(summarise);
    println!("adaptive: {found:.4} found, median {adaptive:?}; fixed: {found_fixed:.4}, {fixed:?}");
    assert!(found >= 0.99, "{found} found the closest live node; replay with SEED={seed}");
    assert!(2 * adaptive <= fixed, "{adaptive:?} against {fixed:?}; replay with SEED={seed}");
}
