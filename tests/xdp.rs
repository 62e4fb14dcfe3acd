//! Real nodes on AF_XDP, in network namespaces: clusters, the host's other traffic, privileges and
//! restarts. The backend's own behaviour is tested with the other backends', in `transport`.

pub mod support;

use std::io::Read;
use std::net::TcpStream;

use bruit::bench::process::with_free_ports;
use nix::sys::signal::Signal;
use support::{Host, KeyFile, Network, Node, command, program, wait_until};

const ON_XDP: [&str; 2] = ["--io=xdp", "--interface=wire"];

/// Three hosts in a row, with the middle one as the router. The first has two queues.
struct Row {
    edge: Host,
    router: Host,
    remote: Host,
    _network: Network,
}

impl Row {
    fn create() -> Option<Self> {
        let network = Network::create()?;
        let [edge, router, remote] = [(); 3].map(|()| network.host());
        edge.cable(&router, "wire", "numrxqueues 2 numtxqueues 2");
        router.cable(&remote, "beyond", "");
        for (host, link, subnet, number) in [
            (&edge, "wire", 1, 2),
            (&router, "wire", 1, 1),
            (&router, "beyond", 2, 1),
            (&remote, "beyond", 2, 2),
        ] {
            host.run("ip link set eth0 down");
            host.run(&format!("ip address add 10.{subnet}.0.{number}/24 dev {link}"));
            host.run(&format!("ip address add fd0{subnet}::{number}/64 dev {link} nodad"));
        }
        for (host, subnet) in [(&edge, 1), (&remote, 2)] {
            host.run(&format!("ip route add default via 10.{subnet}.0.1"));
            host.run(&format!("ip route add default via fd0{subnet}::1"));
        }
        for switch in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
            router.enter(|| std::fs::write(format!("/proc/sys/net/{switch}"), "1")).unwrap();
        }
        Some(Self { edge, router, remote, _network: network })
    }

    fn has_program(&self) -> bool {
        self.edge.run("ip link show wire").contains("prog/xdp")
    }
}

/// The UDP datagrams that a host's kernel has received and sent, over IPv4 and IPv6.
fn kernel_datagrams(host: &Host) -> u64 {
    let read =
        |file| host.enter(|| std::fs::read_to_string(format!("/proc/thread-self/net/{file}")));
    let (v4, v6) = (read("snmp").unwrap(), read("snmp6").unwrap());
    let mut rows = v4.lines().filter(|line| line.starts_with("Udp:")).map(str::split_whitespace);
    let v4 = rows.next().unwrap().zip(rows.next().unwrap());
    let v6 =
        v6.lines().filter_map(|line| line.strip_prefix("Udp6")?.split_once(char::is_whitespace));
    let wanted = v4.chain(v6).filter(|(name, _)| matches!(*name, "InDatagrams" | "OutDatagrams"));
    wanted.map(|(_, count)| count.trim().parse::<u64>().unwrap()).sum()
}

/// Has every node publish, and checks that every node gets all of it, once and in order.
fn exchange(nodes: &[&Node], messages: usize) {
    let payload = |sender: usize, number: usize| format!("{sender} {number:0900}");
    let mut subscribers: Vec<_> = nodes.iter().map(|node| node.client()).collect();
    for subscriber in &mut subscribers {
        subscriber.subscribe("news");
        subscriber.flush();
    }
    for (sender, node) in nodes.iter().enumerate() {
        let mut publisher = node.client();
        (0..messages).for_each(|number| publisher.publish("news", payload(sender, number)));
        publisher.flush();
        for subscriber in &mut subscribers {
            for number in 0..messages {
                assert_eq!(subscriber.receive().payload, payload(sender, number).as_bytes());
            }
        }
    }
}

fn forms_a_cluster_past_the_kernel([edge, router, remote]: [&str; 3]) {
    let Some(row) = Row::create() else { return };
    let listen = |ip: &str| format!("--listen={ip}:0");
    let xdp = row.edge.node(&[&listen(edge), "--shards=2", ON_XDP[0], ON_XDP[1]]);
    let near = row.router.node(&[&listen(router), "--shards=1", "--io=uring", &xdp.as_seed()]);
    let far = row.remote.node(&[&listen(remote), "--shards=2", "--io=epoll", &xdp.as_seed()]);
    let nodes = [&xdp, &near, &far];
    nodes.iter().for_each(|node| node.wait_ready());

    let before = kernel_datagrams(&row.edge);
    exchange(&nodes, 1000);
    let through_kernel = kernel_datagrams(&row.edge) - before;
    assert!(through_kernel < 50, "{through_kernel} datagrams went through the kernel");
    assert!(xdp.metric("bruit_xdp_datagrams_sent_total") > 500.0);
    assert!(xdp.metric("bruit_xdp_datagrams_received_total") > 500.0);
    assert!(xdp.metric("bruit_xdp_handed_over_total") > 0.0);
    assert_eq!(xdp.metric("bruit_xdp_passed_total") + xdp.metric("bruit_xdp_drops_total"), 0.0);

    row.remote.run(&format!("ping -c 1 -W 20 {}", xdp.address("listen").ip()));
    let server =
        row.edge.enter(|| std::net::TcpListener::bind((xdp.address("listen").ip(), 0))).unwrap();
    let mut client = row.remote.enter(|| TcpStream::connect(server.local_addr().unwrap())).unwrap();
    std::io::Write::write_all(&mut server.accept().unwrap().0, b"still here").unwrap();
    let mut greeting = String::new();
    client.read_to_string(&mut greeting).unwrap();
    assert_eq!(greeting, "still here");
}

#[test]
fn an_xdp_node_and_socket_nodes_form_a_cluster_over_ipv4() {
    forms_a_cluster_past_the_kernel(["10.1.0.2", "10.1.0.1", "10.2.0.2"]);
}

#[test]
fn an_xdp_node_and_socket_nodes_form_a_cluster_over_ipv6() {
    forms_a_cluster_past_the_kernel(["[fd01::2]", "[fd01::1]", "[fd02::2]"]);
}

#[test]
fn a_killed_node_leaves_no_program_and_restarts_at_once_on_the_same_port() {
    let Some(row) = Row::create() else { return };
    let start = || row.edge.node(&["--listen=0.0.0.0:7740", ON_XDP[0], ON_XDP[1]]);
    for _ in 0..2 {
        let mut node = start();
        assert!(row.has_program());
        node.signal(Signal::SIGKILL);
        node.wait_exit();
    }
    wait_until("the program to go", || !row.has_program());
    let (xdp, peer) = (start(), row.remote.node(&["--listen=10.2.0.2:0", "--seed=10.1.0.2:7740"]));
    peer.wait_ready();
    exchange(&[&xdp, &peer], 10);
    assert!(xdp.metric("bruit_xdp_datagrams_sent_total") > 0.0);
}

#[test]
fn four_capabilities_are_enough_each_is_needed_and_none_is_kept() {
    const NEEDED: [&str; 4] = ["bpf", "net_admin", "net_raw", "ipc_lock"];
    let (Some(row), Some(setpriv)) = (Row::create(), program("setpriv")) else { return };
    let key = KeyFile::generate();
    let confined = |missing: &str| {
        let granted =
            NEEDED.iter().filter(|name| **name != missing).map(|name| format!(",+{name}"));
        let mut confined = command(&setpriv);
        confined.arg(format!("--bounding-set=-all{}", granted.collect::<String>()));
        confined.args([
            "--inh-caps=-all",
            "prlimit",
            "--memlock=1048576",
            env!("CARGO_BIN_EXE_bruit"),
            "run",
        ]);
        confined.args(with_free_ports(&[
            "--listen=10.1.0.2:0",
            ON_XDP[0],
            ON_XDP[1],
            "--key-file",
            key.path(),
        ]));
        confined
    };
    for missing in NEEDED {
        let refusal = row.edge.enter(|| confined(missing).output()).unwrap();
        let message = String::from_utf8_lossy(&refusal.stderr);
        assert_eq!(refusal.status.code(), Some(1), "{message}");
        assert!(message.contains(&format!("CAP_{}", missing.to_uppercase())), "{message}");
    }

    let xdp = Node::spawn(Some(&row.edge), &mut confined(""));
    for thread in std::fs::read_dir(format!("/proc/{}/task", xdp.process().pid())).unwrap() {
        let Ok(status) = std::fs::read_to_string(thread.unwrap().path().join("status")) else {
            continue;
        };
        assert!(status.contains("CapPrm:\t0000000000000000"), "{status}");
    }
    let peer = row.remote.node(&["--listen=10.2.0.2:0", "--key-file", key.path(), &xdp.as_seed()]);
    peer.wait_ready();
    exchange(&[&xdp, &peer], 10);
    assert!(xdp.metric("bruit_xdp_datagrams_sent_total") > 0.0);
}
