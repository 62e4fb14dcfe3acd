//! What containers and service managers do to a node: quotas, signals, process 1 and first starts.

use std::net::{TcpListener, UdpSocket};
use std::process::{Command, Stdio};

use bruit::bench::process::with_free_ports;
use nix::sys::signal::kill;
use nix::unistd::Pid;

use crate::support::{self, BRUIT, Node, Process, Signal, bruit, output, wait_for, wait_until};
use crate::{refusal, status};

/// Runs `script` and then `bruit`, in the new namespaces that `flags` name.
fn unshared(flags: &[&str], script: &str) -> Option<Command> {
    if !nix::unistd::geteuid().is_root() {
        support::skip("root, to make namespaces");
        return None;
    }
    let mut command = support::command(support::program("unshare")?);
    command.args(flags).args(["sh", "-ec", &format!("{script}\nexec \"$@\""), "sh", BRUIT]);
    Some(command)
}

fn children(pid: Pid) -> Vec<Pid> {
    let parent_of = |entry: &std::fs::DirEntry| {
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse().ok()
    };
    let all = std::fs::read_dir("/proc").unwrap().flatten();
    let own = all.filter(|entry| parent_of(entry) == Some(pid.as_raw()));
    own.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw)).collect()
}

#[test]
fn under_a_cpu_quota_shards_are_not_pinned_and_the_doctor_objects_if_they_are() {
    // What either version of cgroups shows a container that has a quota of one CPU.
    const QUOTA: &str = "mount -t tmpfs none /sys/fs/cgroup; cd /sys/fs/cgroup; mkdir cpu
        echo cpu >cgroup.controllers; echo 100000 100000 >cpu.max
        echo 100000 | tee cpu/cpu.cfs_quota_us >cpu/cpu.cfs_period_us";
    if core_affinity::get_core_ids().unwrap().len() < 2 {
        return support::skip("two CPUs");
    }
    let confined = || unshared(&["--mount", "--cgroup"], QUOTA);
    for (pin, is_pinned, verdict) in [("--pin=auto", false, "ok  "), ("--pin=always", true, "warn")]
    {
        let Some(mut run) = confined() else { return };
        let node = Node::spawn(None, run.arg("run").args(with_free_ports(&[pin])));
        assert!(status(&node).shards.iter().map(|shard| shard.pinned).eq([is_pinned]));
        let threads = std::fs::read_dir(format!("/proc/{}/task", node.process().pid())).unwrap();
        let cpus = threads.flatten().filter_map(|thread| {
            let text = std::fs::read_to_string(thread.path().join("status")).ok()?;
            text.lines().find(|line| line.starts_with("Cpus_allowed:")).map(str::to_owned)
        });
        assert_eq!(cpus.collect::<std::collections::BTreeSet<_>>().len() > 1, is_pinned);
        let findings = output(confined().unwrap().args(["doctor", pin]));
        assert!(findings.contains(&format!("{verdict}  CPUs")), "{findings}");
    }
}

#[test]
fn sigusr1_is_harmless_and_sigusr2_drains() {
    let mut node = Node::start(&["--shards=1"]);
    node.signal(Signal::SIGUSR1);
    node.signal(Signal::SIGHUP);
    node.wait_log("reloaded");
    assert!(node.is_ready());
    node.signal(Signal::SIGUSR2);
    assert!(node.wait_exit().success());
    node.wait_log("draining");
}

#[test]
fn as_the_first_process_a_node_reaps_orphans_and_every_command_ends_on_sigterm() {
    let first = |script| unshared(&["--pid", "--kill-child"], script);
    let Some(mut run) = first("sleep 600 &") else { return };
    let mut node = Node::spawn(None, run.arg("run").args(with_free_ports(&["--shards=1"])));
    let inner = children(node.process().pid())[0];
    kill(children(inner)[0], Signal::SIGKILL).unwrap();
    wait_until("the orphan to be reaped", || children(inner).is_empty());

    let server = format!("--server={}", node.address("client"));
    for command in ["sub", "pub"] {
        let (mut command_line, mut listener) = (first("").unwrap(), node.client());
        let (reader, mut writer) = std::io::pipe().unwrap();
        let (said, says) = std::io::pipe().unwrap();
        listener.subscribe("news");
        listener.flush();
        command_line.args([command, "news", &server]).stdin(reader).stderr(says);
        let mut process = Process::spawn(command_line.stdout(Stdio::null())).unwrap();
        // Either shows that the command is under way.
        if command == "sub" {
            std::io::Read::read_exact(&mut &said, &mut [0]).unwrap();
        } else {
            std::io::Write::write_all(&mut writer, b"hello\n").unwrap();
            listener.receive();
        }
        kill(children(process.pid())[0], Signal::SIGTERM).unwrap();
        assert_eq!(wait_for("the exit", || process.exit_status()).code(), Some(143));
    }
    kill(inner, Signal::SIGTERM).unwrap();
    assert!(node.wait_exit().success());
}

#[test]
fn the_first_of_a_set_of_seeds_is_ready_alone_and_the_others_join_it() {
    let Some(network) = support::Network::create() else { return };
    let hosts = [(); 3].map(|()| network.host());
    let seeds = format!("--seed={}:7740,{}:7740", hosts[0].ip, hosts[1].ip);
    let start = |host: &support::Host| {
        host.node(&["--listen=0.0.0.0:7740", &seeds, "--join-wait=200ms", "--lanes=2"])
    };
    hosts[2].drop_incoming("meta l4proto { tcp, udp }");
    let (first, no_seed) = (start(&hosts[0]), start(&hosts[2]));
    first.wait_ready();
    assert!(!no_seed.is_ready());
    let mut second = start(&hosts[1]);
    wait_until("links", || first.links().len() == 2);
    // Once it has had a neighbour, being alone is a fault.
    second.signal(Signal::SIGTERM);
    second.wait_exit();
    wait_until("the first to be alone", || !first.is_ready());
}

#[test]
fn a_seed_that_is_out_of_reach_gets_one_warning_from_all_lanes() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let _udp = UdpSocket::bind(silent.local_addr().unwrap());
    let node = Node::start(&["--shards=2", &format!("--seed={}", silent.local_addr().unwrap())]);
    node.wait_log("cannot reach");
    let dials = || node.metric("bruit_link_dials_total");
    let before = dials();
    wait_until("the lanes to try again", || dials() >= before + 4.0);
    node.signal(Signal::SIGHUP);
    node.wait_log("reloaded");
    assert_eq!(node.log().matches("cannot reach").count(), 1, "{}", node.log());
}

#[test]
fn the_unit_keeps_restarting_a_node_whose_address_is_not_up_yet() {
    let Some(network) = support::Network::create() else { return };
    let key = support::KeyFile::generate();
    let mut run = bruit(&["run", "--listen=10.77.0.99:7740", "--key-file", key.path()]);
    assert_eq!(network.host().enter(|| refusal(&mut run)).0, 1);
    let unit = include_str!("../../tools/systemd/bruit.service");
    let (head, service) = unit.split_once("[Service]").unwrap();
    assert!(head.contains("\nStartLimitIntervalSec=0\n"));
    assert!(service.contains("\nRestart=on-failure\n"));
    assert!(service.contains("\nRestartPreventExitStatus=2\n"));
}
