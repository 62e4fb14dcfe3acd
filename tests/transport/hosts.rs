//! Hosts that withhold something: io_uring, locked memory, a port, IPv6 or large buffers.

use std::net::{Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket};

use bruit::io::{Backend, Config, Setup, socket};
use bruit::settings::Size;
use nix::sys::resource::{Resource, setrlimit};

use crate::rig::{Rig, Shard};
use crate::support::{Network, command, output, skip};

on_every_backend! {
    the_port_is_free_as_soon_as_the_driver_is_dropped,
}

fn the_port_is_free_as_soon_as_the_driver_is_dropped(rig: Rig) {
    // In a namespace of its own, no other test can be given the port in between.
    let Some(rig) = rig.wired() else { return };
    let (mut shard, address) = rig.shard();
    shard.idle();
    drop(shard);
    rig.here(|| socket::listen(address, 2, &rig.config)).unwrap();
}

/// Makes a system call fail on this thread from now on, as a container's seccomp profile would.
pub fn forbid(call: libc::c_long, errno: i32) {
    let step = |code: u32, k: u32, jf: u8| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, call as u32, 1),
        step(libc::BPF_RET, libc::SECCOMP_RET_ERRNO | errno as u32, 0),
        step(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the kernel copies the program during the call.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0);
}

/// Starts the default backend, and has it receive a datagram.
fn working_shard() -> Shard {
    let socket = socket::dial(Ipv4Addr::LOCALHOST.into(), &Config::default()).unwrap();
    UdpSocket::bind("127.0.0.1:0").unwrap().send_to(b"hello", socket.local_addr()).unwrap();
    let mut setup = Setup::new(&Config::default()).unwrap();
    setup.add_udp(socket);
    let mut shard = Shard::start(setup);
    shard.until(|seen| seen.payloads() == [b"hello"]);
    shard
}

#[test]
fn without_io_uring_auto_falls_back_and_a_forced_backend_fails_and_both_name_the_fix() {
    for (call, errno, fix) in [
        (libc::SYS_io_uring_setup, libc::EPERM, "seccomp"),
        (libc::SYS_io_uring_setup, libc::ENOSYS, "seccomp"),
        (libc::SYS_io_uring_enter, libc::EPERM, "seccomp"),
        (libc::SYS_io_uring_setup, libc::ENOMEM, "ulimit -l"),
        (libc::SYS_io_uring_setup, libc::EINVAL, "Linux 6.1"),
        (libc::SYS_io_uring_register, libc::EINVAL, "Linux 6.1"),
    ] {
        let confined = move || {
            forbid(call, errno);
            let description = working_shard().driver.describe();
            assert_eq!(description.backend, Backend::Epoll);
            assert!(description.fallback.unwrap().contains(fix));
            let forced = Setup::new(&Config { io: Backend::Uring, ..Config::default() }).unwrap();
            assert!(forced.start().err().unwrap().to_string().contains(fix));
        };
        std::thread::spawn(confined).join().unwrap();
    }
}

#[test]
fn an_ordinary_user_with_little_locked_memory_gets_a_working_backend() {
    const NAME: &str = "hosts::an_ordinary_user_with_little_locked_memory_gets_a_working_backend";
    if !nix::unistd::geteuid().is_root() {
        return skip("root, to become another user");
    }
    if std::env::var_os("CONFINED").is_none() {
        // A limit and a user belong to a whole process.
        let mut child = command(std::env::current_exe().unwrap());
        return assert!(
            output(child.args(["--exact", NAME]).env("CONFINED", "1")).contains("1 passed")
        );
    }
    setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10).unwrap();
    // The kernel adds up the locked memory of all of a user's processes.
    nix::unistd::setuid((1_000_000 + std::process::id()).into()).unwrap();
    let shards: Vec<Shard> = (0..8).map(|_| working_shard()).collect();
    for (index, description) in shards.iter().map(|shard| shard.driver.describe()).enumerate() {
        match description.fallback {
            Some(reason) => assert!(index >= 2 && reason.contains("ulimit -l"), "{reason}"),
            None => assert_eq!(description.backend, Backend::Uring),
        }
    }
    let config = Config { socket_buffer: Size::mib(512), ..Config::default() };
    let mut setup = Setup::new(&config).unwrap();
    setup.add_udp(socket::dial(Ipv4Addr::LOCALHOST.into(), &config).unwrap());
    let cap = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap();
    let description = setup.start().unwrap().describe();
    assert_eq!(description.receive_buffer, cap.trim().parse::<usize>().unwrap().min(512 << 20));
    assert_eq!(description.buffer_clamped, description.receive_buffer < 512 << 20);
}

#[test]
fn a_second_node_cannot_join_a_port_that_is_in_use() {
    let config = Config::default();
    let any = (Ipv4Addr::LOCALHOST, 0).into();
    let gossip = socket::listen(any, 2, &config).unwrap();
    let dht = socket::listen_udp(any, 2, &config).unwrap();
    std::thread::scope(|scope| {
        let gossip = scope.spawn(|| socket::listen(gossip.address, 2, &config).unwrap_err());
        let dht = socket::listen_udp(dht[0].local_addr(), 2, &config).unwrap_err();
        for error in [gossip.join().unwrap(), dht] {
            assert!(error.to_string().contains("holds the port"), "{error}");
        }
    });
}

#[test]
fn binding_waits_for_a_port_that_is_about_to_be_released() {
    let Some(network) = Network::create() else { return };
    network.host().enter(|| {
        let holder = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = holder.local_addr().unwrap();
        let binder = std::thread::spawn(move || socket::listen(address, 1, &Config::default()));
        std::thread::sleep(std::time::Duration::from_millis(30));
        drop(holder);
        assert_eq!(binder.join().unwrap().unwrap().address, address);
    });
}

#[test]
fn dialling_sockets_follow_the_listener_and_do_without_ipv6() {
    let config = Config::default();
    let (v4, v6) = socket::dial_pair(Ipv4Addr::LOCALHOST.into(), &config).unwrap();
    assert_eq!(v4.local_addr().ip(), Ipv4Addr::LOCALHOST);
    assert_eq!(v6.unwrap().local_addr().ip(), Ipv6Addr::LOCALHOST);

    let Some(network) = Network::create() else { return };
    let host = network.host();
    host.run("ip address delete ::1/128 dev lo");
    let (_, v6) = host.enter(|| socket::dial_pair(Ipv4Addr::LOCALHOST.into(), &config)).unwrap();
    assert!(v6.is_none());
}
