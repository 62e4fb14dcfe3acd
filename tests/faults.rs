//! Real processes under the faults that networks and hosts really have.
//!
//! The scenarios with a target for speed have two forms. The short one checks what must hold on
//! any machine. The full one also checks the target, and wants an optimised build and a quiet host:
//! `cargo test --release --test faults -- --ignored --nocapture --test-threads=1`.

pub mod support;

use std::time::{Duration, Instant};

use bruit::gossip::{Bearer, LaneStatus, LinkStatus};
use support::load::{
    Publisher, assert_accounted_for, assert_complete, busiest, delivery_rate, failures,
    longest_pause, stop, subscribers, total, wait_flow,
};
use support::{Host, Network, Node, Process, Signal, cluster, command, program, wait_until};

const SECOND: Duration = Duration::from_secs(1);

/// Ten nodes lose 5% of their packets, and the three that relay most are killed. Returns the
/// longest pause at a survivor.
fn kill_three_under_loss(rate: u64, seconds: u64) -> Option<Duration> {
    let (hosts, mut nodes) = Network::create()?.cluster(10, &[]);
    hosts.iter().for_each(|host| host.lose(5));
    let sources = nodes.split_off(8);
    let mut watchers = subscribers(&nodes, 2);
    let at_sources = subscribers(&sources, 2);
    let publishers = [sources[0].publisher(0, 64, rate), sources[1].publisher(1, 700, rate)];
    wait_flow(&watchers, 2 * rate * seconds);

    let mut victims = Vec::new();
    for _ in 0..3 {
        let busiest = busiest(&nodes);
        victims.push((nodes.remove(busiest), watchers.remove(busiest)));
    }
    victims.iter().for_each(|(node, _)| node.signal(Signal::SIGKILL));
    watchers.extend(at_sources);
    wait_flow(&watchers, 2 * rate * seconds);

    assert_complete(&watchers, stop(publishers));
    assert!(hosts.iter().all(|host| host.dropped() > 0), "a host lost no packet");
    Some(longest_pause(&watchers))
}

#[test]
fn survivors_miss_nothing_when_three_of_ten_are_killed_under_loss() {
    kill_three_under_loss(500, 1);
}

#[test]
#[ignore = "the full form, which is timed"]
fn survivors_pause_under_a_second_when_three_of_ten_are_killed_under_loss() {
    let Some(pause) = kill_three_under_loss(10_000, 5) else { return };
    println!("longest pause: {pause:?}");
    assert!(pause < SECOND);
}

/// Freezes the busiest relay of ten. Returns the others' rate meanwhile, as a share of that before.
fn freeze_one_of_ten(rate: Option<u64>, span: Duration) -> f64 {
    let mut nodes = cluster(10, &[]);
    let source = nodes.remove(9);
    let mut watchers = subscribers(&nodes, 1);
    let publisher = source.publisher(0, 256, rate);
    wait_flow(&watchers, 1000);
    std::thread::sleep(span / 2);
    let before = delivery_rate(&watchers, span);

    let busiest = busiest(&nodes);
    let frozen = [watchers.remove(busiest)];
    nodes[busiest].signal(Signal::SIGSTOP);
    let during = delivery_rate(&watchers, span);
    wait_flow(&watchers, 1000);
    let sent = stop([publisher]);
    assert_complete(&watchers, sent);

    nodes[busiest].signal(Signal::SIGCONT);
    let missed = assert_accounted_for(&frozen, sent);
    println!("{before:.0} a second, then {during:.0}; the frozen node missed {missed} of {sent}");
    during / before
}

#[test]
fn a_frozen_node_holds_up_nobody_and_accounts_for_every_message_when_it_wakes() {
    // The span includes the repair, which those below the frozen node wait for.
    let kept = freeze_one_of_ten(Some(2000), SECOND);
    assert!(kept >= 0.5, "{kept} of the rate was kept");
}

#[test]
#[ignore = "the full form, which is timed"]
fn the_rest_keep_nine_tenths_of_their_rate_while_one_of_ten_is_frozen() {
    for rate in [Some(50_000), None] {
        let kept = freeze_one_of_ten(rate, 8 * SECOND);
        assert!(kept >= 0.9, "{kept} of the rate was kept, with {rate:?} offered");
    }
}

/// Limits every host's uplink, and offers small and large messages at twice that limit on one of
/// them. Returns the payload that reached each other node, as a share of what the uplink could carry
/// in full datagrams with no protocol at all.
fn offer_twice_the_path(size: usize, megabits: u32, span: Duration) -> Option<f64> {
    const RETENTION: u64 = 32 << 20;
    const SIZES: [u64; 2] = [1000, 200_000];
    let retention = format!("--retention-bytes={RETENTION}");
    let (hosts, nodes) = Network::create()?.cluster(size, &[&retention]);
    hosts.iter().for_each(|host| host.limit(megabits));
    // A datagram of 1,472 bytes takes 1,514 with its UDP, IP and Ethernet headers.
    let capacity = u64::from(megabits) * 1_000_000 / 8 * 1472 / 1514;
    let watchers = subscribers(&nodes[1..], 2);
    let start = Instant::now();
    let publishers = [0, 1].map(|origin| {
        let size = SIZES[origin as usize];
        nodes[0].publisher(origin, size as usize, capacity / size)
    });
    std::thread::sleep(span);
    let sent = Publisher::stop_all(publishers).unwrap();
    assert_complete(&watchers, sent[0].sent() + sent[1].sent());
    let bytes = sent[0].sent() * SIZES[0] + sent[1].sent() * SIZES[1];
    let share = bytes as f64 / start.elapsed().as_secs_f64() / capacity as f64;

    assert!(nodes[0].metric("bruit_gossip_publish_stalls_total") > 0.0, "nobody was held back");
    assert_eq!(failures(&nodes), 0.0, "a neighbour was declared dead");
    let peak = nodes.iter().map(|node| node.process().peak_rss().unwrap()).max()?;
    println!("{size} nodes: {share:.3} of the path's capacity, peak memory {} MiB", peak >> 20);
    assert!(peak < RETENTION + (48 << 20), "{peak} bytes were resident");
    Some(share)
}

#[test]
fn twice_the_load_that_a_path_carries_holds_publishers_back_and_evicts_nobody() {
    let Some(share) = offer_twice_the_path(3, 100, 2 * SECOND) else { return };
    // The source may send each of the two others a copy, which leaves half of its uplink for each.
    assert!(share >= 0.25, "payload filled {share} of the path");
}

#[test]
#[ignore = "the full form, which is timed"]
fn a_path_offered_twice_its_capacity_for_a_minute_stays_nine_tenths_full() {
    let Some(share) = offer_twice_the_path(2, 200, 60 * SECOND) else { return };
    assert!(share >= 0.9);
}

#[test]
#[ignore = "the full form, which is long"]
fn eight_nodes_offered_twice_their_uplinks_lose_nothing() {
    let Some(share) = offer_twice_the_path(8, 100, 60 * SECOND) else { return };
    // A relay may send a copy to each of five neighbours.
    assert!(share >= 0.18, "payload filled {share} of the path");
}

#[test]
#[ignore = "long"]
fn sixteen_publishers_that_each_offer_a_whole_uplink_lose_nothing() {
    const LINE: u64 = 50_000_000 / 8;
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(8, &["--retention-bytes=32MiB"]);
    hosts.iter().for_each(|host| host.limit(50));
    let (watchers, start) = (subscribers(&nodes, 16), Instant::now());
    let sources = (0..16).zip(nodes.iter().cycle());
    let publishers =
        Vec::from_iter(sources.map(|(origin, node)| node.publisher(origin, 1000, LINE / 1000)));
    std::thread::sleep(20 * SECOND);
    let sent = stop(publishers);
    assert_complete(&watchers, sent);
    assert_eq!(failures(&nodes), 0.0);
    let rate = (sent * 1000) as f64 / start.elapsed().as_secs_f64();
    println!("payload filled {:.2} of a line", rate / LINE as f64);
    assert!(rate >= 0.6 * LINE as f64);
}

#[test]
fn a_node_that_was_stopped_until_it_was_given_up_blames_nobody_and_catches_up() {
    let nodes = cluster(4, &[]);
    let watchers = subscribers(&nodes, 1);
    let publisher = nodes[0].publisher(0, 64, 500);
    wait_flow(&watchers, 100);

    nodes[3].signal(Signal::SIGSTOP);
    let address = nodes[3].address("listen");
    wait_until("the others to give it up", || {
        nodes[..3].iter().flat_map(Node::links).all(|link| link.peer.address != address)
    });
    nodes[3].signal(Signal::SIGCONT);
    wait_flow(&watchers, 100);
    wait_until("it to be linked again on every lane", || {
        let is_linked =
            |lane: &LaneStatus| lane.links.iter().any(|link| link.peer.address == address);
        let lanes: Vec<_> = nodes[..3].iter().map(Node::lanes).collect();
        (0..lanes[0].len()).all(|lane| lanes.iter().any(|node| is_linked(&node[lane])))
    });
    assert_complete(&watchers, stop([publisher]));
    assert_eq!(nodes[3].failures(), 0.0);
}

#[test]
fn a_tracer_that_comes_and_goes_disturbs_neither_backend() {
    let (Some(strace), Some(_root)) = (program("strace"), Network::create()) else { return };
    let first = Node::start(&["--io=uring"]);
    let nodes = [first.join(&["--io=epoll"]), first];
    nodes[0].wait_ready();
    let watchers = subscribers(&nodes, 2);
    let publishers = [nodes[0].publisher(0, 64, 500), nodes[1].publisher(1, 64, 500)];
    for node in &nodes {
        let pid = node.process().pid();
        let mut trace = command(&strace);
        let tracer =
            Process::spawn(trace.args(["-fqq", "-o/dev/null", &format!("-p{pid}")])).unwrap();
        let is_traced = || {
            let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
            !status.contains("TracerPid:\t0\n")
        };
        wait_until("the tracer to attach", is_traced);
        wait_flow(&watchers, 100);
        tracer.signal(Signal::SIGINT).unwrap();
        wait_until("the tracer to detach", || !is_traced());
        wait_flow(&watchers, 100);
    }
    assert_complete(&watchers, stop(publishers));
    assert_eq!(failures(&nodes), 0.0);
}

fn block_udp_towards(blocked: usize) {
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(2, &["--lanes=2"]);
    let watchers = subscribers(&nodes, 2);
    let publishers = [nodes[0].publisher(0, 64, 500), nodes[1].publisher(1, 2000, 500)];
    let all_use = |bearer: Bearer| {
        let links: Vec<_> = nodes.iter().flat_map(Node::links).collect();
        let is_blocked = links.iter().any(|link| link.udp_blocked);
        links.len() == 4
            && links.iter().all(|link| link.bearer == bearer)
            && is_blocked == (bearer == Bearer::Tcp)
    };
    wait_flow(&watchers, 100);

    hosts[blocked].drop_incoming("meta l4proto udp");
    wait_until("the links to move to TCP", || all_use(Bearer::Tcp));
    let before = total(&nodes, "bruit_link_bearer_changes_total");
    wait_flow(&watchers, 1500);
    assert_eq!(total(&nodes, "bruit_link_bearer_changes_total"), before, "the links flap");
    hosts[blocked].heal();
    wait_until("the links to return to UDP", || all_use(Bearer::Udp));
    wait_flow(&watchers, 100);

    assert_complete(&watchers, stop(publishers));
    assert_eq!(failures(&nodes), 0.0);
}

#[test]
fn links_move_to_tcp_and_back_when_udp_is_blocked_towards_the_seed() {
    block_udp_towards(0);
}

#[test]
fn links_move_to_tcp_and_back_when_udp_is_blocked_towards_the_joiner() {
    block_udp_towards(1);
}

#[test]
fn a_path_that_silently_shrinks_to_1280_bytes_loses_nothing() {
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(2, &["--lanes=2"]);
    let watchers = subscribers(&nodes, 3);
    let publishers = [(0, 64), (1, 1300), (2, 20_000)]
        .map(|(origin, size)| nodes[origin as usize % 2].publisher(origin, size, 200));
    wait_until("both ends to send full-sized packets", || {
        nodes.iter().all(|node| node.links().iter().any(|link| link.packet_size > 1400))
    });

    for host in &hosts {
        for rule in ["ip length > 1280", "ip frag-off & 0x3fff != 0", "meta l4proto icmp"] {
            host.drop_incoming(rule);
        }
    }
    wait_flow(&watchers, 600);
    assert_complete(&watchers, stop(publishers));
    assert!(nodes.iter().all(|node| node.metric("bruit_link_black_holes_total") > 0.0));
    assert_eq!(failures(&nodes), 0.0);
}

#[test]
fn a_host_whose_interface_flaps_shrinks_and_refuses_udp_loses_nothing() {
    let Some(network) = Network::create() else { return };
    let hosts = [network.host(), network.host()];
    let seed = hosts[0].node(&["--lanes=2", "--io=uring"]);
    let nodes = [hosts[1].node(&["--lanes=2", "--io=epoll", &seed.as_seed()]), seed];
    let watchers = subscribers(&nodes, 2);
    let publishers = [nodes[0].publisher(0, 5000, 200), nodes[1].publisher(1, 5000, 200)];
    let on_both = |lines: &[&str]| {
        wait_flow(&watchers, 100);
        for line in lines {
            hosts.iter().for_each(|host| drop(host.run(line)));
        }
    };
    // Each of these makes sends fail at once, with another error.
    on_both(&["ip link set eth0 down", "ip link set eth0 up"]);
    on_both(&["ip link set eth0 mtu 1300"]);
    on_both(&[
        "nft add table inet wall",
        "nft add chain inet wall out { type filter hook output priority 0 ; }",
        "nft add rule inet wall out meta l4proto udp drop",
    ]);
    wait_flow(&watchers, 100);
    assert_complete(&watchers, stop(publishers));
    assert!(nodes.iter().all(|node| node.metric("bruit_io_drops_total") > 0.0));
}

#[test]
fn a_split_that_outlasts_retention_heals_unaided_and_is_reported_to_the_message() {
    let Some(network) = Network::create() else { return };
    let (hosts, nodes) = network.cluster(6, &["--lanes=2", "--retention-time=2s"]);
    let watchers = subscribers(&nodes, 2);
    let publishers = [nodes[1].publisher(0, 64, 200), nodes[4].publisher(1, 64, 200)];
    wait_flow(&watchers, 100);

    let halves = [&hosts[..3], &hosts[3..]];
    for (half, other) in [(halves[0], halves[1]), (halves[1], halves[0])] {
        let rule = format!("ip saddr {}-{}", other[0].ip, other[2].ip);
        half.iter().for_each(|host| host.drop_incoming(&rule));
    }
    wait_until("the halves to give each other up", || {
        let is_across =
            |link: &LinkStatus| halves[0].iter().any(|host| host.ip == link.peer.address.ip());
        !nodes[3..].iter().flat_map(Node::links).any(|link| is_across(&link))
    });
    // An origin keeps frames for longer if the neighbour that it asked about them was cut off.
    std::thread::sleep(3 * SECOND);
    hosts.iter().for_each(Host::heal);
    wait_until("every subscriber to be told", || {
        watchers.iter().all(|each| each.seen().missed > 0)
    });
    wait_flow(&watchers, 100);
    assert_accounted_for(&watchers, stop(publishers));
}

#[test]
#[ignore = "the full form, which is timed"]
fn the_rest_keep_nine_tenths_of_their_rate_while_one_of_ten_has_a_slow_link() {
    const RATE: u64 = 3000;
    for direction in ["uplink", "downlink"] {
        let Some(network) = Network::create() else { return };
        let (hosts, nodes) = network.cluster(10, &["--lanes=1"]);
        let mut watchers = subscribers(&nodes[..9], 1);
        let publisher = nodes[9].publisher(0, 1000, RATE);
        wait_flow(&watchers, RATE);
        let slow = busiest(&nodes[..9]);
        watchers.remove(slow);
        match direction {
            "uplink" => hosts[slow].limit(8),
            _ => hosts[slow].drop_incoming("limit rate over 300 kbytes/second"),
        }
        let rates: Vec<f64> = (0..20).map(|_| delivery_rate(&watchers, SECOND)).collect();
        assert_complete(&watchers, stop([publisher]));
        println!("with a slow {direction}, each second brought {rates:.0?}");
        assert!(rates.iter().sum::<f64>() >= 0.9 * 20.0 * RATE as f64);
    }
}

#[test]
fn a_node_is_heard_through_steps_of_its_wall_clock_and_restarts_at_other_times() {
    let (Some(faketime), Some(_root)) = (program("faketime"), Network::create()) else { return };
    let library = support::output(command(faketime).args(["-m", "now", "printenv", "LD_PRELOAD"]));
    let data = tempfile::tempdir().unwrap();
    let clock = data.path().join("clock");
    let set_clock = |offset: &str| {
        std::fs::write(clock.with_extension("new"), offset).unwrap();
        std::fs::rename(clock.with_extension("new"), &clock).unwrap();
    };
    let others = cluster(2, &[]);
    let start = |uptime_seconds: u32| {
        let mut run = command("unshare");
        run.args(["--time", &format!("--monotonic={uptime_seconds}"), "env"]);
        run.args([&format!("LD_PRELOAD={}", library.trim()), support::BRUIT, "run"]);
        run.env("FAKETIME_TIMESTAMP_FILE", &clock).env("FAKETIME_NO_CACHE", "1");
        let flags = [others[0].as_seed(), format!("--data-dir={}/node", data.path().display())];
        let flags = bruit::bench::process::with_free_ports(&flags);
        Node::spawn(None, run.env("FAKETIME_DONT_FAKE_MONOTONIC", "1").args(flags))
    };
    let watchers = subscribers(&others, 3);
    let mut sent = 0;
    const YEAR: u32 = 365 * 86_400;
    let lives = [(0, &["+0", "+1h", "-1h", "+0"][..]), (YEAR, &["+365d"]), (0, &["-365d"])];
    let mut logged_years = Vec::new();
    for (life, (uptime, offsets)) in (0..).zip(lives) {
        set_clock(offsets[0]);
        let node = start(uptime);
        let publisher = node.publisher(life, 64, 1000);
        for offset in offsets {
            set_clock(offset);
            wait_flow(&watchers, 200);
        }
        sent += stop([publisher]);
        assert_complete(&watchers, sent);
        assert_eq!(node.failures(), 0.0);
        logged_years.push(node.wait_log("started")[..4].to_owned());
    }
    assert!(logged_years[2] < logged_years[1], "the clock was not moved: {logged_years:?}");
}
