//! What only AF_XDP has to get right: frames, next hops, queues and interfaces.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use bruit::io::{self, Backend, BypassStats, Config, Interface, Setup, ZeroCopyObstacle};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

use crate::hosts::forbid;
use crate::rig::{Rig, Shard, pattern, receive};
use crate::support::{Host, wait_until};

fn rig() -> Option<(Rig, Host, Host)> {
    let rig = Rig::new(Backend::Xdp)?;
    let wire = rig.wire.as_ref()?;
    let (near, far) = (wire.near.clone(), wire.far.clone());
    Some((rig, near, far))
}

/// A rig whose driver is on `direct`, a veth pair with no bridge in between.
fn cabled(options: &str) -> Option<(Rig, Host, Host)> {
    let (mut rig, near, far) = rig()?;
    near.cable(&far, "direct", options);
    (rig.near[0], rig.far[0]) = ([10, 78, 0, 1].into(), [10, 78, 0, 2].into());
    near.run("ip address add 10.78.0.1/24 dev direct");
    far.run("ip address add 10.78.0.2/24 dev direct");
    rig.config.interface = Some("direct".into());
    Some((rig, near, far))
}

fn counted(shard: &Shard) -> BypassStats {
    shard.driver.stats().xdp.unwrap()
}

/// Sends a datagram to `peer`, and says whether it bypassed the kernel.
fn bypasses(shard: &mut Shard, peer: &UdpSocket) -> bool {
    let before = counted(shard).traffic.datagrams_sent;
    shard.send(peer.local_addr().unwrap(), &[b"hello".into()]);
    assert_eq!(receive(peer).0, b"hello");
    counted(shard).traffic.datagrams_sent > before
}

/// Puts a frame on the far host's wire, just as it is.
fn inject(far: &Host, frame: &[u8]) {
    far.enter(|| {
        let mut storage = SockAddrStorage::zeroed();
        // SAFETY: the storage has room for any kind of address.
        let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_ifindex = nix::net::if_::if_nametoindex("direct").unwrap() as i32;
        // SAFETY: it holds a `sockaddr_ll`, and this is the length of one.
        let address = unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32) };
        Socket::new(Domain::PACKET, Type::RAW, None).unwrap().send_to(frame, &address).unwrap();
    });
}

#[test]
fn bad_frames_are_dropped_or_passed_on_and_counted() {
    let Some((rig, _, far)) = cabled("") else { return };
    let (mut shard, address) = rig.shard();
    // From 10.78.0.2:9 to 10.78.0.1, with no UDP checksum, which IPv4 allows.
    let good = format!(
        "ffffffffffff 020000000001 0800 4500 0020 0000 4000 4011 262f 0a4e0002 0a4e0001 \
         0009 {:04x} 000c 0000 676f6f64",
        address.port()
    );
    let send = |from: &str, to: &str| {
        assert!(good.contains(from));
        inject(&far, &hex::decode(good.replace(from, to).replace(' ', "")).unwrap());
    };
    send(" 676f6f64", " 67");
    send(" 000c 0000 676f6f64", "");
    send("000c 0000", "0100 0000");
    send("000c 0000", "0007 0000");
    send("4011 262f", "4011 2630");
    send("000c 0000", "000c 1234");
    send("262f 0a4e0002", "b17d 7f000001");
    send("4000 4011 262f", "2000 4011 462f");
    send("0800 4500", "8100 0007 0800 4500");
    // A tag that only carries a priority leaves the frame on the untagged network.
    send("0800 4500", "8100 e000 0800 4500");
    send("0800", "0800");
    shard.until(|seen| seen.datagrams.len() >= 2);
    shard.idle();
    assert_eq!(shard.seen.payloads(), [b"good", b"good"]);
    let BypassStats { drops, passes, .. } = counted(&shard);
    assert_eq!((drops.malformed, drops.bad_checksum, drops.impossible_source), (4, 2, 1));
    assert_eq!(passes.fragment, 1);
}

#[test]
fn checksums_that_a_kernel_computed_are_accepted() {
    let Some((rig, _, far)) = rig() else { return };
    far.run("ethtool --offload eth0 tx off");
    let (mut shard, address) = rig.shard_on("::".parse().unwrap());
    for (near, far) in rig.near.into_iter().zip(rig.far) {
        let (peer, _) = rig.peer_on(far);
        (1..=20).for_each(|len| drop(peer.send_to(&pattern(len, len), (near, address.port()))));
        peer.send_to(&pattern(0, 3000), (near, address.port())).unwrap();
    }
    shard.until(|seen| seen.datagrams.len() == 42);
    let stats = counted(&shard);
    assert_eq!((stats.traffic.datagrams_received, stats.passes.fragment), (40, 2));
}

#[test]
fn other_ports_and_loopback_peers_stay_with_the_kernel() {
    let Some((rig, near, _)) = rig() else { return };
    let (mut shard, address) = rig.shard_on(Ipv4Addr::UNSPECIFIED.into());
    for ip in [Ipv4Addr::LOCALHOST.into(), rig.near[0]] {
        let local = near.enter(|| UdpSocket::bind((ip, 0))).unwrap();
        assert!(!bypasses(&mut shard, &local));
        local.send_to(b"local", (ip, address.port())).unwrap();
    }
    shard.until(|seen| seen.datagrams.len() == 2);
    let (other, other_address) =
        near.enter(|| Rig::new(Backend::Auto).unwrap().peer_on(rig.near[0]));
    rig.peer().0.send_to(b"not for the node", other_address).unwrap();
    assert_eq!(receive(&other).0, b"not for the node");
    assert_eq!(counted(&shard), BypassStats::default());
}

#[test]
fn an_unresolved_or_stale_neighbour_is_left_to_the_kernel_until_it_is_known() {
    let Some((rig, near, far)) = rig() else { return };
    let (mut shard, _) = rig.shard();
    let (peer, _) = rig.peer();
    assert!(bypasses(&mut shard, &peer));
    near.run(&format!("ip neighbour change {} dev eth0 nud stale", far.ip));
    wait_until("the kernel to be given a datagram", || !bypasses(&mut shard, &peer));
    assert!(!near.run(&format!("ip neighbour show {}", far.ip)).contains("STALE"));

    far.run("ip address add 10.77.0.200/24 dev eth0");
    let (stranger, _) = rig.peer_on([10, 77, 0, 200].into());
    assert!(!bypasses(&mut shard, &stranger));
    wait_until("the neighbour to be learnt", || bypasses(&mut shard, &stranger));
}

#[test]
fn a_new_hardware_address_is_followed() {
    let Some((rig, near, far)) = rig() else { return };
    let (mut shard, _) = rig.shard();
    let (peer, to) = rig.peer();
    far.run("ip link set eth0 address 02:00:00:00:00:99");
    near.run(&format!("ip neighbour replace {} lladdr 02:00:00:00:00:99 dev eth0", far.ip));
    peer.set_nonblocking(true).unwrap();
    wait_until("a frame to arrive", || {
        shard.send(to, &[b"moved".into()]);
        peer.recv(&mut [0; 8]).is_ok()
    });
    assert_eq!(counted(&shard).traffic.datagrams_sent, shard.driver.stats().traffic.datagrams_sent);
}

#[test]
fn routes_are_followed_and_policy_rules_are_left_to_the_kernel() {
    let Some((rig, near, far)) = rig() else { return };
    let (mut shard, _) = rig.shard();
    far.run("ip address add 10.88.0.1/32 dev lo");
    let (peer, to) = rig.peer_on([10, 88, 0, 1].into());
    near.run(&format!("ip route add 10.88.0.0/16 via {}", far.ip));
    wait_until("the route to be used", || bypasses(&mut shard, &peer));

    near.run("ip rule add from 10.99.0.0/16 table 7");
    wait_until("the rule to be noticed", || !bypasses(&mut shard, &peer));
    near.run("ip rule delete from 10.99.0.0/16 table 7");
    wait_until("the rule to be forgotten", || bypasses(&mut shard, &peer));

    near.run("ip route add prohibit 10.88.0.0/24");
    wait_until("the narrower route to win", || {
        shard.send(to, &[b"barred".into()]);
        shard.driver.stats().drops.unreachable > 0
    });
}

#[test]
fn traffic_on_a_queue_with_no_socket_still_arrives() {
    let Some((rig, near, far)) = cabled("numrxqueues 2 numtxqueues 2") else { return };
    far.run("ethtool --set-channels direct tx 1");
    near.run("ethtool --set-channels direct rx 1");
    let (mut shard, address) = rig.shard();
    near.run("ethtool --set-channels direct rx 2");
    far.run("ethtool --set-channels direct tx 2");
    for sender in 0..40 {
        rig.peer().0.send_to(&[sender], address).unwrap();
    }
    shard.until(|seen| seen.datagrams.len() == 40);
    let stats = counted(&shard);
    assert!(stats.passes.no_socket > 0);
    assert_eq!(stats.passes.no_socket + stats.traffic.datagrams_received, 40);
}

#[test]
fn the_program_drops_what_a_stalled_shard_has_no_quota_for_and_resumes_with_the_shard() {
    const QUOTA: usize = 2048;
    let Some((rig, ..)) = cabled("") else { return };
    let (mut shard, address) = rig.shard();
    let (peer, _) = rig.peer();
    wait_until("the neighbour to be learnt", || bypasses(&mut shard, &peer));
    for round in 1..=2 {
        let dropped = || shard.driver.stats().drops.receive_buffer_full;
        let before = dropped();
        wait_until("the quota to be reached", || {
            (0..200).for_each(|_| drop(peer.send_to(b"flood", address)));
            dropped() > before
        });
        shard.until(|seen| seen.datagrams.len() >= round * QUOTA);
        shard.idle();
        assert_eq!(shard.seen.datagrams.len(), round * QUOTA);
    }
}

#[test]
fn zero_copy_needs_a_neighbour_that_echoes_a_full_size_frame_over_either_family() {
    let Some((_rig, near, far)) = cabled("") else { return };
    let obstacle = || near.enter(|| Interface::zero_copy_obstacle("direct")).unwrap();
    assert_eq!(obstacle(), Some(ZeroCopyObstacle::Unproven));
    far.run("ip address add fe80::2/64 dev direct nodad");
    near.run("ip address add fe80::1/64 dev direct nodad");
    for gateway in ["fe80::2", "10.78.0.2"] {
        near.run("ip neighbour flush dev direct");
        near.run(&format!("ip route add default via {gateway} dev direct"));
        assert_eq!(obstacle(), None, "{gateway}");
        near.run(&format!("ip route delete default via {gateway} dev direct"));
    }
    // As a driver does that has rounded its buffers down.
    near.run("nft add table inet faults");
    near.run("nft add chain inet faults in { type filter hook prerouting priority -500 ; }");
    near.run("nft add rule inet faults in meta length > 1024 drop");
    assert_eq!(obstacle(), Some(ZeroCopyObstacle::Unproven));
    near.run("ip link set direct mtu 9000");
    assert_eq!(obstacle(), Some(ZeroCopyObstacle::Mtu));
}

#[test]
fn a_queue_that_binds_but_cannot_send_gives_way_to_sockets() {
    let Some((rig, ..)) = rig() else { return };
    let confined = move || {
        let (mut shard, address) = rig.shard();
        let (peer, to) = rig.peer();
        shard.idle();
        // Only AF_XDP makes this call.
        forbid(libc::SYS_sendto, libc::EINVAL);
        shard.send(to, &[b"lost".into()]);
        assert!(!bypasses(&mut shard, &peer));
        assert_eq!(counted(&shard).traffic.send_stalls, 1);
        socket2::SockRef::from(&peer)
            .send_to_vectored(&[std::io::IoSlice::new(b"in")], &address.into())
            .unwrap();
        shard.until(|seen| seen.payloads() == [b"in"]);
    };
    std::thread::spawn(confined).join().unwrap();
}

#[test]
fn the_bypass_resumes_after_the_interface_has_been_down() {
    let Some((rig, near, _)) = rig() else { return };
    let (mut shard, address) = rig.shard();
    let (peer, to) = rig.peer();
    near.run("ip link set eth0 down");
    shard.send(to, &[b"hello".into()]);
    shard.idle();
    near.run("ip link set eth0 up");
    wait_until("the bypass to resume", || bypasses(&mut shard, &peer));
    peer.send_to(b"back", address).unwrap();
    shard.until(|seen| seen.payloads() == [b"back"]);
    assert_eq!(counted(&shard).traffic.datagrams_received, 1);
}

#[test]
fn jumbo_datagrams_cross_whether_or_not_they_fit_a_frame() {
    let Some((rig, ..)) = cabled("mtu 9000") else { return };
    let (mut shard, address) = rig.shard();
    let (peer, to) = rig.peer();
    wait_until("the neighbour to be learnt", || bypasses(&mut shard, &peer));
    for len in [3000, 3798, 3799, 8972] {
        peer.send_to(&pattern(0, len), address).unwrap();
        shard.until(|seen| seen.datagrams.last().is_some_and(|last| last.2 == pattern(0, len)));
        shard.send(to, &[pattern(1, len)]);
        assert_eq!(receive(&peer).0, pattern(1, len));
    }
    assert_eq!(counted(&shard).passes.oversized, 2);
}

#[test]
fn busy_polling_carries_traffic_and_never_sleeps() {
    let Some((mut rig, ..)) = rig() else { return };
    rig.config.xdp_busy_poll = true;
    let (mut shard, address) = rig.shard();
    let (peer, _) = rig.peer();
    peer.send_to(b"in", address).unwrap();
    shard.until(|seen| seen.payloads() == [b"in"]);
    assert!(bypasses(&mut shard, &peer));
    shard.turn(Duration::from_secs(60));
    assert_eq!(shard.driver.stats().traffic.sleeps, 0);
}

#[test]
fn an_unfit_interface_is_refused_with_the_reason() {
    let Some((rig, near, _)) = rig() else { return };
    near.run("ip link add switch type bridge");
    near.run("ip link add member master switch type veth peer name spare");
    let refusal = |interface: Option<&str>, listen: SocketAddr| {
        let config = Config { interface: interface.map(str::to_owned), ..rig.config.clone() };
        let mut setup = Setup::new(&config).unwrap();
        setup.add_udp(rig.bind(listen.ip(), 1).udp.remove(0));
        near.enter(|| io::prepare(&mut [setup])).unwrap_err().to_string()
    };
    let (_running, address) = rig.shard();
    for (interface, reason) in [
        (None, "add --interface"),
        (Some("eth9"), "no interface called \"eth9\"; this host has lo, eth0"),
        (Some("lo"), "not an Ethernet interface"),
        (Some("switch"), "is a bridge device"),
        (Some("member"), "is a port of switch"),
        (Some("spare"), "is down"),
        (Some("eth0"), "stop the other program"),
    ] {
        let refusal = refusal(interface, address);
        assert!(refusal.contains(reason), "{refusal}");
    }
    assert!(
        refusal(Some("eth0"), (Ipv4Addr::LOCALHOST, 0).into()).contains("listens on no address")
    );
}

#[test]
fn inspection_reports_what_an_interface_supports() {
    let Some((_rig, near, _)) = rig() else { return };
    let inspect = |name| near.enter(|| Interface::inspect(name)).unwrap();
    let veth = inspect("eth0");
    assert_eq!((veth.mtu, veth.rx_queues, veth.xdp_refusal), (1500, 1, None));
    assert!(veth.xdp_native != Some(false) && veth.xdp_zero_copy != Some(true));
    assert_eq!((veth.tx_checksum, veth.udp_segmentation, veth.gro), (true, true, false));
    near.run("ethtool --offload eth0 tx off gro on");
    assert_eq!((inspect("eth0").tx_checksum, inspect("eth0").gro), (false, true));
    assert!(inspect("lo").xdp_refusal.is_some());
}
