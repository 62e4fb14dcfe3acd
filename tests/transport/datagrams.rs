//! UDP: trains, addresses, steering, overload and refused sends.

use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use bruit::io::{SocketId, socket};
use bruit::settings::Size;
use nix::sys::socket::{setsockopt, sockopt};

use crate::rig::{FIRST, PATIENCE, Rig, pattern, receive};

on_every_backend! {
    datagrams_of_every_size_cross_both_ways_over_both_families,
    a_dual_stack_socket_never_shows_a_mapped_address,
    a_socket_on_every_address_answers_from_the_one_that_was_called,
    a_full_outbox_leaves_whole_and_in_order,
    a_coalesced_train_with_a_short_tail_is_split_where_it_was_joined,
    the_largest_datagram_arrives_whole_and_an_empty_one_is_counted,
    the_first_byte_picks_the_shard,
    a_hashed_group_hears_every_sender_once,
    a_burst_that_overruns_every_buffer_is_accounted_for_and_reception_goes_on,
    a_flooded_socket_does_not_starve_another,
    a_failed_segmented_send_is_repeated_singly_and_segmentation_stops,
    an_oversized_probe_is_lost_alone_and_segmentation_stays_on,
    an_unreachable_address_does_not_hold_up_the_rest,
}

fn datagrams_of_every_size_cross_both_ways_over_both_families(rig: Rig) {
    let sockets = rig.near.map(|ip| rig.bind(ip, 1).udp.remove(0));
    let addresses = sockets.each_ref().map(|socket| socket.local_addr());
    let mut shard = rig.shards(vec![sockets.into()]).remove(0);
    for (family, address) in addresses.into_iter().enumerate() {
        let (peer, peer_address) = rig.peer_on(rig.far[family]);
        let socket = SocketId(family as u16);
        for len in (1..80).chain([1199, 1200, 1451, 1452]) {
            let datagram = pattern(len, len);
            peer.send_to(&datagram, address).unwrap();
            shard.until(|seen| !seen.datagrams.is_empty());
            assert_eq!(shard.seen.datagrams.remove(0), (socket, peer_address, datagram.clone()));
            shard.outbox.push(socket, peer_address, &datagram);
            shard.driver.send(&mut shard.outbox).unwrap();
            assert_eq!(receive(&peer), (datagram, address));
        }
    }
}

fn a_dual_stack_socket_never_shows_a_mapped_address(rig: Rig) {
    let Some(rig) = rig.wired() else { return };
    let (mut shard, address) = rig.shard_on(Ipv6Addr::UNSPECIFIED.into());
    for (near, far) in rig.near.into_iter().zip(rig.far) {
        let (peer, peer_address) = rig.peer_on(far);
        let address = SocketAddr::new(near, address.port());
        peer.send_to(b"ping", address).unwrap();
        shard.until(|seen| !seen.datagrams.is_empty());
        assert_eq!(shard.seen.datagrams.remove(0).1, peer_address);
        shard.send(peer_address, &[b"pong".into()]);
        assert_eq!(receive(&peer), (b"pong".into(), address));
    }
}

fn a_socket_on_every_address_answers_from_the_one_that_was_called(rig: Rig) {
    let Some(rig) = rig.wired() else { return };
    let near = &rig.wire.as_ref().unwrap().near;
    near.run("ip address add 10.77.0.100/24 dev eth0");
    near.run("ip address add fd77::100/64 dev eth0 nodad");
    let [second_v4, second_v6] = ["10.77.0.100", "fd77::100"].map(|ip| ip.parse().unwrap());
    let called = [rig.near[0], second_v4, rig.near[1], second_v6];
    for (any, called) in [("0.0.0.0", &called[..2]), ("::", &called[..])] {
        let (mut shard, address) = rig.shard_on(any.parse().unwrap());
        for address in called.iter().map(|&ip| SocketAddr::new(ip, address.port())) {
            let (peer, to) = rig.peer_on(rig.far[usize::from(address.is_ipv6())]);
            setsockopt(&peer, sockopt::UdpGsoSegment, &2).unwrap();
            peer.send_to(b"ping", address).unwrap();
            shard.until(|seen| seen.datagrams.len() == 2);
            shard.seen.datagrams.clear();
            shard.send(to, &[b"a".into(), b"bb".into(), b"cc".into()]);
            assert_eq!([(); 3].map(|()| receive(&peer).1), [address; 3]);
        }
    }
}

fn a_full_outbox_leaves_whole_and_in_order(rig: Rig) {
    let (mut shard, _) = rig.shard();
    let (peer, to) = rig.peer();
    // Growing sizes cannot share a train, so these take more sends than any queue holds at once.
    let singles = (1..300).map(|len| pattern(len, len));
    let datagrams: Vec<_> = singles.chain((0..150).map(|seed| pattern(seed, 1200))).collect();
    shard.send(to, &datagrams);
    for datagram in &datagrams {
        assert_eq!(&receive(&peer).0, datagram);
    }
    let traffic = shard.driver.stats().traffic;
    assert_eq!((traffic.datagrams_sent, traffic.trains_sent), (449, 299 + 3));
}

fn a_coalesced_train_with_a_short_tail_is_split_where_it_was_joined(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (peer, _) = rig.peer();
    setsockopt(&peer, sockopt::UdpGsoSegment, &1000).unwrap();
    let train = pattern(0, 63 * 1000 + 17);
    peer.send_to(&train, address).unwrap();
    shard.until(|seen| seen.datagrams.len() >= 64);
    assert_eq!(shard.seen.payloads(), train.chunks(1000).collect::<Vec<_>>());
    assert!(rig.bypasses() || shard.driver.stats().traffic.trains_received == 1);
}

fn the_largest_datagram_arrives_whole_and_an_empty_one_is_counted(rig: Rig) {
    for (family, largest) in [(0, 65_507), (1, 65_527)] {
        let (mut shard, address) = rig.shard_on(rig.near[family]);
        let (peer, _) = rig.peer_on(rig.far[family]);
        peer.send_to(&[], address).unwrap();
        peer.send_to(&pattern(1, largest), address).unwrap();
        shard.until(|seen| !seen.datagrams.is_empty());
        assert_eq!(shard.seen.payloads(), [pattern(1, largest)]);
        assert_eq!(shard.driver.stats().drops.empty, 1);
    }
}

fn the_first_byte_picks_the_shard(rig: Rig) {
    let port = rig.bind(rig.near[0], 3);
    let mut shards = rig.shards(port.udp.into_iter().map(|socket| vec![socket]).collect());
    let (peer, _) = rig.peer();
    for lane in 0..9 {
        peer.send_to(&[lane, 7], port.address).unwrap();
    }
    for (index, shard) in (0..).zip(&mut shards) {
        shard.until(|seen| seen.datagrams.len() >= 3);
        shard.idle();
        assert_eq!(shard.seen.payloads(), [[index, 7], [index + 3, 7], [index + 6, 7]]);
    }
}

fn a_hashed_group_hears_every_sender_once(rig: Rig) {
    let group = rig.here(|| socket::listen_udp((rig.near[0], 0).into(), 2, &rig.config)).unwrap();
    let address = group[0].local_addr();
    let mut shards = rig.shards(group.into_iter().map(|socket| vec![socket]).collect());
    for sender in 0..40 {
        rig.peer().0.send_to(&[sender], address).unwrap();
    }
    let (start, mut heard) = (Instant::now(), Vec::new());
    while heard.len() < 40 && start.elapsed() < PATIENCE {
        shards.iter_mut().for_each(|shard| shard.turn(Duration::from_millis(1)));
        heard = shards.iter().flat_map(|shard| shard.seen.payloads()).flatten().collect();
    }
    heard.sort_unstable();
    assert_eq!(heard, (0..40).collect::<Vec<u8>>());
}

fn a_burst_that_overruns_every_buffer_is_accounted_for_and_reception_goes_on(mut rig: Rig) {
    const BURST: u64 = 6000;
    rig.config.socket_buffer = Size::kib(208);
    let (mut shard, address) = rig.shard();
    let (peer, _) = rig.peer();
    shard.idle();
    for round in 1..=2 {
        for _ in 0..BURST {
            peer.send_to(&[1; 100], address).unwrap();
        }
        let dropped = |shard: &crate::rig::Shard| shard.driver.stats().drops.receive_buffer_full;
        let start = Instant::now();
        while shard.seen.datagrams.len() as u64 + dropped(&shard) != round * BURST {
            assert!(start.elapsed() < PATIENCE, "unaccounted for: {:?}", shard.driver.stats());
            shard.turn(Duration::from_millis(1));
        }
        assert!(dropped(&shard) > 0 && shard.seen.datagrams.len() as u64 > round * 200);
    }
    peer.send_to(b"after", address).unwrap();
    shard.until(|seen| seen.datagrams.last().unwrap().2 == b"after");
}

fn a_flooded_socket_does_not_starve_another(rig: Rig) {
    let sockets = [(); 2].map(|()| rig.here(|| socket::dial(rig.near[0], &rig.config)).unwrap());
    let [flooded, quiet] = sockets.each_ref().map(|socket| socket.local_addr());
    let mut shard = rig.shards(vec![sockets.into()]).remove(0);
    let (peer, _) = rig.peer();
    for turn in 0..20 {
        for _ in 0..100 {
            peer.send_to(b"flood", flooded).unwrap();
        }
        if turn == 5 {
            peer.send_to(b"quiet", quiet).unwrap();
        }
        shard.turn(Duration::ZERO);
    }
    assert!(shard.seen.datagrams.iter().any(|(socket, ..)| *socket != FIRST));
}

fn a_failed_segmented_send_is_repeated_singly_and_segmentation_stops(rig: Rig) {
    let socket = rig.bind(rig.near[0], 1).udp.remove(0);
    let same_socket = socket.as_fd().try_clone_to_owned().unwrap();
    let mut shard = rig.shards(vec![vec![socket]]).remove(0);
    let (peer, to) = rig.peer();
    let train: Vec<_> = (0..10).map(|seed| pattern(seed, 500)).collect();
    for round in 0..3 {
        if round == 1 {
            // The kernel refuses to segment for a socket that sends no checksums.
            let (fd, on) = (same_socket.as_raw_fd(), std::ptr::from_ref(&1i32).cast());
            // SAFETY: the option's value is the four bytes of a constant.
            let status =
                unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_NO_CHECK, on, 4) };
            assert_eq!(status, 0);
        }
        shard.send(to, &train);
        assert_eq!(train.iter().map(|_| receive(&peer).0).collect::<Vec<_>>(), train);
        assert_eq!(shard.driver.describe().gso, round == 0 || rig.bypasses());
    }
    assert_eq!(shard.driver.stats().traffic.segmentation_failures, u64::from(!rig.bypasses()));
}

fn an_oversized_probe_is_lost_alone_and_segmentation_stays_on(rig: Rig) {
    let Some(rig) = rig.wired() else { return };
    for family in 0..2 {
        let (mut shard, _) = rig.shard_on(rig.near[family]);
        let (peer, to) = rig.peer_on(rig.far[family]);
        shard.send(to, &[pattern(0, 1600)]);
        // The shorter datagram joins the probes' train.
        shard.send(to, &[pattern(0, 1600), pattern(0, 1600), pattern(1, 1200)]);
        assert_eq!(receive(&peer).0, pattern(1, 1200));
        assert_eq!(shard.driver.stats().drops.too_large, 3);
        assert!(shard.driver.describe().gso);
    }
}

fn an_unreachable_address_does_not_hold_up_the_rest(rig: Rig) {
    let (mut shard, _) = rig.shard();
    let (peer, to) = rig.peer();
    shard.outbox.push(FIRST, to, b"before");
    shard.outbox.push(FIRST, (rig.far[1], to.port()).into(), b"wrong family");
    shard.outbox.push(FIRST, (to.ip(), 0).into(), b"no port");
    shard.outbox.push(SocketId(9), to, b"no socket");
    shard.send(to, &[b"after".into()]);
    assert_eq!([receive(&peer).0, receive(&peer).0], [&b"before"[..], b"after"]);
    assert_eq!(shard.driver.stats().drops.unreachable, 3);
}
