//! Links between real hosts: their addresses, and the emulated line.

pub mod support;

use support::{Host, Network, Node, bruit, output, program, wait_until};

fn bearers(node: &Node) -> Vec<String> {
    node.links().iter().map(|link| link.bearer.to_string()).collect()
}

#[test]
fn a_node_on_the_wildcard_dials_from_the_address_that_it_advertises() {
    for bearer in ["udp", "tcp"] {
        let Some(network) = Network::create() else { return };
        let (strict, host) = (network.host(), network.host());
        host.run("ip address add 10.77.1.1/8 dev eth0");
        strict.run(&format!("ip route add blackhole {}", host.ip));
        let seed = strict.node(&["--lanes=1"]);
        let flags = ["--lanes=1", "--listen=0.0.0.0:7740", "--advertise=10.77.1.1:7740"];
        let _node =
            host.node(&[&flags[..], &[&seed.as_seed(), &format!("--bearer={bearer}")]].concat());
        wait_until("a link", || bearers(&seed) == [bearer]);
    }
}

#[test]
fn hosts_on_link_local_addresses_stay_together_when_their_seed_leaves() {
    let Some(network) = Network::create() else { return };
    let hosts: Vec<Host> = (0..3).map(|_| network.host()).collect();
    let start = |(number, host): (usize, &Host)| {
        // Without a scope, the kernel would pick this interface.
        host.run("ip link add other0 up type veth peer name other1");
        host.run("ip link set other1 up");
        host.run("ip route add fe80::/64 dev other0 metric 1");
        host.run(&format!("ip address add fe80::{}/64 dev eth0 nodad", number + 1));
        let listen = format!("--listen=[fe80::{}%eth0]:7740", number + 1);
        host.node(&["--lanes=1", &listen, "--seed=[fe80::1%eth0]:7740"])
    };
    let mut nodes: Vec<Node> = hosts.iter().enumerate().map(start).collect();
    wait_until("a full mesh", || nodes.iter().all(|node| bearers(node) == ["udp"; 2]));
    drop(nodes.remove(0));
    wait_until("the seed's eviction", || nodes.iter().all(|node| bearers(node) == ["udp"]));
}

#[test]
fn the_emulated_line_delays_and_loses_and_every_message_crosses_it() {
    let Some(nats) = Network::create().and_then(|_| program("nats-server")) else { return };
    let flags = "bench wan --rtt 40ms --mbit 20 --loss 0.02 --rate 200 --gateway --tcp-flows 1 --nats cubic \
                 --warm-up 500ms --seconds 1 --json --nats-server";
    let report = output(bruit(&Vec::from_iter(flags.split_whitespace())).arg(nats));
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let figure = |key: &str| report[key].as_f64().unwrap();
    assert!(figure("accepted") > 0.0 && figure("delivered") == figure("accepted"), "{report}");
    assert!(figure("p50_us") >= 20_000.0 && figure("nats_p50_us") >= 20_000.0, "{report}");
    assert!(figure("tcp_mbit") > 0.0 && figure("tcp_mbit") < 20.0, "{report}");
}
