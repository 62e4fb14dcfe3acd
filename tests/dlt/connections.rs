//! Time-outs, back-off, limits, bans and peer exchange.

use std::net::{SocketAddr, SocketAddrV4};
use std::time::Duration;

use bruit::dlt::wire::*;
use bruit::dlt::{Config, Origin, PeerState};

use crate::strict::Strict;
use crate::world::{World, synced};

fn empty() -> Strict {
    Strict::holding(&[])
}

#[test]
fn dialling_gets_five_seconds_and_the_handshake_ten() {
    let mut world = World::with(
        Config { dlt_reconnect: Duration::from_secs(1), ..Config::default() },
        vec![empty()],
    );
    world.remotes[0].answers = None;
    world.hang_up(0);
    while world.status().peers[0].state != PeerState::Connecting {
        world.wait(1);
    }
    world.relay.handle_accepted(world.now, "203.0.113.9:1".parse().unwrap());
    for (seconds, timeouts) in [(4, 0), (1, 1), (4, 1), (1, 2)] {
        world.wait(seconds);
        assert_eq!(world.count("timeout"), timeouts);
    }
}

#[test]
fn back_off_doubles_to_an_hour_with_jitter_and_five_stable_minutes_reset_it() {
    let mut world = World::new(vec![empty(), empty()]);
    world.remotes[0].answers = Some(false);
    world.hang_up(0);
    world.wait(14_000);
    let waits: Vec<_> = world.remotes[0].dials.windows(2).map(|pair| pair[1] - pair[0]).collect();
    for (wait, nominal) in waits.iter().zip([30, 60, 120, 240, 480, 960, 1920, 3600, 3600]) {
        assert!((nominal * 3 / 4..=nominal * 5 / 4 + 1).contains(wait), "{waits:?}");
    }
    assert!(waits.len() >= 9 && waits[7] != waits[8]);

    world.remotes[0].answers = Some(true);
    for (stable, longest) in [(290, 2700..=4500), (310, 22..=38)] {
        while !world.is_connected(0) {
            world.wait(1);
        }
        world.wait(stable);
        world.hang_up(0);
        assert!(longest.contains(&world.status().peers[1].retry_in.unwrap()));
    }
}

#[test]
fn a_minute_alone_clears_our_bans_but_not_those_given_to_us() {
    let mut world = World::new(vec![empty(), empty()]);
    (0..10).for_each(|_| world.send(0, &Message::GapRequest(&[])));
    assert!(matches!(world[0].heard(5114)[..], [Message::SoftBan(3600, _)]));
    world.wait(100);
    world.send(1, &Message::SoftBan(600, b"\x1b[2Jgo away"));
    world.wait(59);
    assert!(world.status().peers.iter().all(|peer| peer.state == PeerState::Banned));
    world.wait(1);
    assert_eq!([0, 1].map(|peer| world.is_connected(peer)), [true, false]);
    world.wait(540);
    assert!(world.is_connected(1));
}

#[test]
fn any_good_message_resets_strikes() {
    let mut world = World::new(Vec::new());
    let peer = world.accept(empty());
    for _ in 0..3 {
        (0..9).for_each(|_| world.send(peer, &Message::GapRequest(&[[1; 4]; 101])));
        world.send(peer, &Message::NotAvailable(1));
    }
    assert!(world.is_connected(peer) && world.count("strikes") == 27);
}

#[test]
fn connections_are_capped_in_all_by_address_and_by_node_id() {
    let config =
        Config { dlt_max_connections: 5, dlt_max_connections_per_ip: 2, ..Config::default() };
    let mut world = World::with(config, Vec::new());
    let first = world.accept(empty());
    let mut twin = empty();
    twin.node_id = world[first].node_id;
    let twin = world.accept(twin);
    let neighbours = [1, 2, 3]
        .map(|host| world.accept_from(empty(), format!("[2001:db8::{host}]:9").parse().unwrap()));
    let others = [(); 3].map(|()| world.accept(empty()));
    assert_eq!([first, twin].map(|peer| world.is_connected(peer)), [true, false]);
    assert!(world[twin].heard(5101).is_empty());
    assert_eq!(neighbours.map(|peer| world.is_connected(peer)), [true, true, false]);
    assert_eq!(others.map(|peer| world.is_connected(peer)), [true, true, false]);
}

#[test]
fn naming_an_upstreams_node_id_neither_displaces_it_nor_earns_its_trust() {
    let (mut world, mut forge, blocks) = synced(Config::default(), 10);
    let mut impostor = Strict::holding(&blocks);
    impostor.node_id = world[0].node_id;
    let impostor = world.accept(impostor);
    world.send_block(impostor, &forge.block(&[]));
    world.hang_up(0);
    world.wait(40);
    assert!(world.is_connected(0));
    assert_eq!(world.head().number(), 10);
}

#[test]
fn an_upstream_that_also_dials_the_relay_still_pushes_where_it_is_believed() {
    let (mut world, mut forge, _) = synced(Config::default(), 10);
    world.dial_back(0);
    for _ in 0..20 {
        world.produce(0, &forge.quick_block(&[]));
        assert_eq!(world.head(), forge.head);
        world.wait(3);
    }
    assert!(world.remotes[0].return_connection.is_some());
    world.assert_blameless();
}

#[test]
fn a_malformed_payload_closes_and_an_oversized_header_also_blocks_the_address() {
    let mut world = World::new(Vec::new());
    let peer = world.accept(empty());
    let garbage = |kind| Message::Unknown(Frame { kind, payload: &[0xff, 0xff, 0xff, 0xff, 0x0f] });
    world.send(peer, &garbage(5105));
    assert!(world.is_connected(peer));
    world.send(peer, &garbage(5115));
    assert!(!world.is_connected(peer) && world.count("strikes") == 0);

    world.redial(peer);
    world[peer].link.output.extend((MAX_PAYLOAD as u64 + 1).to_le_bytes());
    world.run();
    assert_eq!(world.count("oversized_frame"), 1);
    for (seconds, is_let_in) in [(3599, false), (1, true)] {
        world.wait(seconds);
        world.redial(peer);
        assert_eq!(world.is_connected(peer), is_let_in);
    }
}

#[test]
fn a_peer_that_stops_reading_is_closed_after_two_minutes() {
    let mut world = World::new(Vec::new());
    let peer = world.accept(empty());
    world.remotes[peer].is_stalled = true;
    (0..1000).for_each(|number| {
        world.send(peer, &Message::GetBlock(BlockRequest { number, ..Default::default() }))
    });
    world.wait(119);
    assert!(world.is_connected(peer) && world.count("request_queue_full") == 850);
    world.wait(1);
    assert!(!world.is_connected(peer));
}

fn offer(world: &mut World, from: usize, addresses: &[&str]) {
    let record = |address: &&str| peer_record(address.parse().unwrap(), &PublicKey::default());
    world.send(from, &Message::Peers(&addresses.iter().map(record).collect::<Vec<_>>()));
}

#[test]
fn learned_peers_are_dialled_without_trust_and_forgotten_after_eight_hours() {
    let mut world = World::new(vec![empty()]);
    let learned = world.listen(empty(), "192.0.2.1:2001".parse().unwrap());
    // The world fails the test if the relay dials an address that nobody listens on.
    offer(&mut world, 0, &["192.0.2.99:2001"]);
    world.wait(5);
    offer(
        &mut world,
        0,
        &["127.0.0.1:22", "10.0.0.1:80", "169.254.1.1:80", "224.0.0.1:1", "192.0.2.1:2001"],
    );
    world.wait(1);
    assert_eq!(world.status().peers[learned].origin, Origin::Stranger);
    world.remotes[learned].answers = Some(false);
    world.hang_up(learned);
    world.wait(11 * 3600);
    assert!((6 * 3600..=8 * 3600 + 6).contains(world.remotes[learned].dials.last().unwrap()));
    assert!(world[0].heard(5110).len() <= 1 + 11 * 12);
}

#[test]
fn peer_exchange_filters_by_uptime_direction_and_subnet_and_is_rate_limited() {
    let mut world = World::new(vec![empty()]);
    let crowded = ["192.0.2.1:1", "192.0.2.2:1", "192.0.2.3:1"];
    crowded.iter().for_each(|address| _ = world.listen(empty(), address.parse().unwrap()));
    world.wait(5);
    offer(&mut world, 0, &crowded);
    let [asker, _inbound] = [(); 2].map(|()| world.accept(empty()));
    let ask = |world: &mut World| {
        world.send(asker, &Message::PeersRequest);
        let Some(Message::Peers(records)) = world[asker].heard(5111).pop() else { panic!() };
        records.iter().map(|record| read_peer_record(record).0).collect::<Vec<SocketAddrV4>>()
    };
    assert_eq!(ask(&mut world), []);
    world.wait(595);
    assert_eq!(
        ask(&mut world).into_iter().map(SocketAddr::V4).collect::<Vec<_>>(),
        [world.remotes[0].address]
    );
    world.wait(10);
    assert_eq!(ask(&mut world).len(), 1 + 2);
    ask(&mut world);
    ask(&mut world);
    assert_eq!(world[asker].heard(5112), [Message::PeersLimited(290)]);
}
