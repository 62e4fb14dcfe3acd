use super::*;
use crate::gossip::link::frame::protocol;
use crate::gossip::{Bearer, Cipher, Keys};
use crate::sim::network::{DIAL_PORT, address};

fn bearer(world: &mut World, host: usize) -> (Bearer, bool) {
    let link = world.status(host).links.remove(0);
    (link.bearer, link.udp_blocked)
}

#[test]
fn a_link_moves_to_tcp_while_udp_is_blocked_either_way_and_comes_back() {
    for (is_up, rate) in [(true, 0), (false, 0), (true, 500), (false, 500)] {
        let mut world = World::cluster(2, &Config::default());
        world.offer(0, 10, 64, secs(1));
        let port = &mut world.network.ports[1];
        (port.up.drops_udp, port.down.drops_udp) = (is_up, !is_up);
        world.offer(0, rate, 2000, secs(20));
        assert_eq!([bearer(&mut world, 0), bearer(&mut world, 1)], [(Bearer::Tcp, true); 2]);

        world.network.ports[1] = Default::default();
        world.offer(0, rate, 2000, secs(5));
        world.run_for(secs(1));
        assert_eq!([bearer(&mut world, 0), bearer(&mut world, 1)], [(Bearer::Udp, false); 2]);
        assert_eq!((world.downs(), world.total(|each| each.link.bearer_changes)), (0, 4));
        world.assert_complete();
    }
}

#[test]
fn a_link_is_sealed_with_aes_gcm_if_either_end_asks_for_it() {
    use Cipher::{Aegis, Gcm};
    for [seed, dialler, agreed] in [[Aegis; 3], [Aegis, Gcm, Gcm], [Gcm, Aegis, Gcm], [Gcm; 3]] {
        let mut world = World::cluster(1, &Config { cipher: seed, ..Config::default() });
        let host = world.add(0, &Config { cipher: dialler, ..Config::default() }, &[0]);
        world.start(host);
        world.run_for(secs(1));
        world.offer_on(0..2, 100, 2000, secs(1));
        world.run_for(secs(1));
        world.assert_complete();
        assert_eq!([0, 1].map(|host| world.status(host).links[0].cipher), [agreed; 2]);
    }
}

#[test]
fn a_node_with_no_udp_at_all_joins_over_tcp() {
    let mut world = World::cluster(3, &Config::default());
    let host = world.add(0, &Config::default(), &[0]);
    world.network.ports[host].down.drops_udp = true;
    world.start(host);
    world.run_for(secs(3));
    world.offer(host, 100, 5000, secs(1));
    world.run_for(secs(1));
    assert_eq!(bearer(&mut world, host), (Bearer::Tcp, true));
    world.assert_complete();
}

#[test]
fn datagrams_grow_by_probing_and_shrink_when_the_path_does() {
    let mut world = World::cluster(2, &Config::default());
    let packets = |world: &mut World, most| {
        world.network.ports[1].max_datagram = most;
        world.offer(0, 200, 5000, secs(3));
        world.run_for(secs(1));
        world.assert_complete();
        let link = world.status(0).links.remove(0);
        (link.bearer, link.packet_size)
    };
    assert_eq!(packets(&mut world, None), (Bearer::Udp, 1472));
    assert!(matches!(packets(&mut world, Some(1252)), (Bearer::Udp, 1240..=1252)));
    assert_eq!(packets(&mut world, Some(1000)).0, Bearer::Tcp);
    assert_eq!(world.downs(), 0);
}

#[test]
fn mixed_sizes_fill_every_datagram_of_a_burst() {
    let mut world = World::cluster(2, &Config::default());
    world.offer(0, 2000, 5000, secs(1));
    world.run_for(millis(100));
    let captured = world.capture();
    (0..100).for_each(|index| world.publish(0, SUBJECT, index * 7 % 300).unwrap());
    world.run_for(millis(1));
    let sizes: Vec<_> =
        captured.borrow().iter().filter(|each| each.0 == 0).map(|each| each.2.len()).collect();
    assert!(
        sizes.len() > 8 && sizes[..sizes.len() - 1].iter().all(|size| *size == 1468),
        "{sizes:?}"
    );
}

#[test]
fn recorded_datagrams_change_nothing_when_replayed_cut_or_altered() {
    let mut world = World::observed();
    let captured = world.capture();
    world.launch(0, 3, &Config::default());
    world.run_for(secs(1));
    world.offer(1, 50, 64, secs(1));
    world.run_for(secs(1));
    let (recorded, events, delivered) =
        (captured.take(), world.count_events(|_, _| true), world.audit.delivered);

    for (from, to, bytes) in recorded {
        let mut altered = bytes.clone();
        *altered.last_mut().unwrap() ^= 1;
        for (target, datagram) in [
            (to, &bytes[..]),
            ((to + 1) % 3, &bytes),
            (to, &altered),
            (to, &bytes[..bytes.len() / 2]),
        ] {
            world.inject(address(from, DIAL_PORT), target, datagram);
        }
    }
    world.run_for(secs(10));
    let is_change = |event: &Event| !matches!(event, Event::WantsAddresses);
    assert!(!world.events.iter().flatten().skip(events).any(|(_, event)| is_change(event)));
    assert_eq!(world.audit.delivered, delivered);
    let drops = &world.counters(0).link_drops;
    assert!(
        drops.replayed > 0
            && drops.unknown_link > 0
            && drops.unknown_key > 0
            && drops.malformed > 0,
        "{drops:?}"
    );
    assert_eq!(world.status(0).open_links, 2);
    world.assert_complete();
}

#[test]
fn an_unproven_address_gets_less_than_it_sent_and_under_load_only_a_cookie() {
    for (handshake_rate, most) in [(200, 300), (0, 40)] {
        let mut world = World::observed();
        let captured = world.capture();
        world.launch(0, 2, &Config { handshake_rate, ..Config::default() });
        world.run_for(secs(1));
        assert!(world.is_whole());
        let initiation = captured.take().into_iter().find(|each| each.0 == 1).unwrap().2;

        let victim = world.add(0, &Config::default(), &[]);
        (0..10).for_each(|_| world.inject(address(victim, DIAL_PORT), 0, &initiation));
        world.run_for(secs(20));
        let reflected: Vec<_> = captured
            .take()
            .into_iter()
            .filter(|each| each.1 == victim)
            .map(|each| each.2.len())
            .collect();
        assert!(reflected.len() == 10 && reflected.iter().all(|len| *len <= most), "{reflected:?}");
    }
}

#[test]
fn a_node_with_the_wrong_key_gets_not_one_datagram() {
    let mut world = World::cluster(1, &Config::default());
    let captured = world.capture();
    let stranger = world.add(0, &Config::default(), &[0]);
    world.hosts[stranger].keys =
        Keys { cluster: world.hosts[0].keys.gateway.clone(), ..Keys::default() };
    world.start(stranger);
    world.run_for(secs(10));
    assert!(captured.borrow().iter().all(|each| each.1 != stranger));
    assert!(world.counters(0).link_drops.unknown_key > 0);
}

#[test]
fn a_node_without_a_key_dials_nothing_off_loopback() {
    let mut world = World::observed();
    let captured = world.capture();
    let host = world.add(0, &Config::default(), &[1]);
    world.hosts[host].keys = Keys::default();
    world.start(host);
    world.run_for(secs(10));
    assert!(captured.borrow().is_empty());
}

#[test]
fn another_lane_count_is_refused_with_both_counts_named() {
    let mut world = World::cluster(1, &Config::default());
    let host = world.add(0, &Config::default(), &[0]);
    world.hosts[host].config.lanes = 4;
    world.start(host);
    world.run_for(secs(1));
    assert_eq!(
        world.refusal(host),
        "the peer has a lane count of 1, and this node has a lane count of 4"
    );
    assert_eq!(
        world.refusal(0),
        "the peer has a lane count of 4, and this node has a lane count of 1"
    );
    assert_eq!(world.view(0).count(), 0);
}

#[test]
fn frames_and_messages_of_a_later_release_are_skipped_and_counted() {
    let mut world = World::cluster(2, &Config::default());
    world.with_lane(1, |lane, _| {
        lane.send_raw_frame(0x7f, b"new protocol");
        lane.send_raw_frame(protocol::MEMBERSHIP, &[99, 1, 2]);
        lane.send_raw_frame(protocol::TREE, &[9, 99, 0, 0, 0, 0, 0, 0, 0, 0]);
    });
    world.offer(1, 10, 64, secs(1));
    world.run_for(secs(1));
    assert_eq!((world.counters(0).link_drops.unknown_frame, world.downs()), (3, 0));
    world.assert_complete();
}
