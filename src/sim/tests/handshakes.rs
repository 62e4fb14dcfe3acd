//! Who gets a link, and who keeps one.

use super::*;
use crate::gossip::link::packet::kind;
use crate::gossip::{Bearer, BearerPolicy};
use crate::sim::network::{DIAL_PORT, LISTEN_PORT, address};

#[test]
fn an_initiation_replayed_over_tcp_takes_no_place_and_delays_no_join() {
    let mut world = World::observed();
    let captured = world.capture();
    world.launch(0, 2, &Config::default());
    world.run_for(secs(6));
    let initiation = captured.take().into_iter().find(|each| each.0 == 1).unwrap().2;
    let bytes = [&[0][..], &(initiation.len() as u16).to_le_bytes(), &initiation].concat();
    let replay = |world: &mut World, ports: Range<u16>| {
        for port in ports {
            world.with_lane(0, |lane, now| {
                let stream = lane.handle_stream_accepted(now, address(9, port)).unwrap();
                lane.handle_stream_bytes(now, stream, &bytes);
            });
            world.run_for(millis(2));
        }
    };
    replay(&mut world, 0..1000);
    assert_eq!((world.status(0).open_links, world.counters(0).link.cookies), (1, 1000));

    for bearer in [BearerPolicy::Udp, BearerPolicy::Tcp] {
        let joiner = world.add(0, &Config { bearer, ..Config::default() }, &[0]);
        world.start(joiner);
        replay(&mut world, 1000..1025);
        assert!(world.view(0).any(|host| host == joiner));
    }
}

#[test]
fn under_load_a_dialler_over_tcp_shows_a_cookie_too() {
    let mut world = World::cluster(
        2,
        &Config { handshake_rate: 0, bearer: BearerPolicy::Tcp, ..Config::default() },
    );
    assert!(world.counters(0).link.cookies > 0);
    assert_eq!(world.status(0).links[0].bearer, Bearer::Tcp);
}

/// Starts another host with the identity of host 1.
fn start_copy(world: &mut World) -> usize {
    let copy = world.add(0, &Config::default(), &[0]);
    world.hosts[copy].identity = world.hosts[1].identity.clone();
    world.start(copy);
    copy
}

#[test]
fn a_copy_of_a_running_node_is_refused_with_both_addresses_and_disturbs_nobody() {
    let mut world = World::cluster(4, &Config::default());
    let copy = start_copy(&mut world);
    world.run_for(secs(30));
    let both = format!("at {} and at {}", address(1, LISTEN_PORT), address(copy, LISTEN_PORT));
    assert!(world.refusal(0).contains(&both) && world.refusal(copy) == world.refusal(0));
    assert_eq!((world.downs(), world.status(copy).links.len()), (0, 0));
}

#[test]
fn a_node_that_restarts_at_another_address_is_no_copy() {
    let mut world = World::cluster(4, &Config::default());
    world.crash(1);
    let moved = start_copy(&mut world);
    world.run_for(millis(400));
    assert!(world.view(moved).any(|host| host == 0));
    assert_eq!(world.refusal(0), "");
}

#[test]
fn a_link_follows_a_new_address_only_once_the_peer_has_answered_there() {
    for (source, migrations) in [(address(1, DIAL_PORT + 1), 1), (address(9, DIAL_PORT), 0)] {
        let mut world =
            World::cluster(2, &Config { bearer: BearerPolicy::Udp, ..Config::default() });
        let diverted = Rc::new(RefCell::new(Vec::new()));
        let sink = diverted.clone();
        world.tap = Some(Box::new(move |from, to, bytes| {
            assert!(to != 9 || bytes[1] == kind::CHALLENGE && bytes.len() < 31);
            sink.borrow_mut().extend((from == 1).then(|| bytes.to_vec()));
            from != 1
        }));
        for _ in 0..100 {
            world.offer(0, 1000, 64, millis(1));
            diverted.take().iter().for_each(|datagram| world.inject(source, 0, datagram));
        }
        assert_eq!(world.counters(0).link.migrations, migrations);
        world.tap = None;
        world.run_for(secs(1));
        world.assert_complete();
        assert_eq!(world.downs(), 0);
    }
}

#[test]
fn an_idle_link_changes_its_keys_every_minute() {
    let mut world = World::cluster(2, &Config::default());
    let captured = world.capture();
    world.run_for(secs(190));
    for host in 0..2 {
        let captured = captured.borrow();
        let newest = captured.iter().filter(|each| each.0 == host).map(|each| each.2[1] >> 4).max();
        assert_eq!((newest, world.counters(host).link_drops.forged), (Some(3), 0));
    }
    assert_eq!(world.downs(), 0);
}
