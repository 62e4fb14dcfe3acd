//! Binds and tunes sockets. Every backend runs on the same ones.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use libc::c_int;
use socket2::{Domain, Socket, Type};

use super::address::canonical;
use super::sources::Sources;
use super::{Config, Error};

/// The kernel tears down a dead process's rings in the background, and they hold its sockets.
const RELEASE_TIME: Duration = Duration::from_secs(1);
/// How many free TCP ports are tried, in search of one whose UDP twin is free too.
const PORT_ATTEMPTS: usize = 32;
/// The kernel caps this at net.core.somaxconn.
const BACKLOG: c_int = 65_535;

/// A bound, non-blocking UDP socket, ready for [`Setup::add_udp`](super::Setup::add_udp).
#[derive(Debug)]
pub struct Udp {
    pub(super) socket: Socket,
    address: SocketAddr,
    /// Whether the kernel coalesces what it receives.
    pub(super) coalesces: bool,
    /// Whether the kernel segments what it sends.
    pub(super) segments: bool,
    /// Whether it is one of a group in which a datagram's first byte picks the socket.
    pub(super) steered: bool,
    /// Only for one that listens on every address.
    pub(super) sources: Option<Sources>,
}

impl Udp {
    /// The address that it is bound to, with the real port.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The receive buffer that the kernel granted, in the terms of [`Config::socket_buffer`]: less
    /// than that means that it was clamped. The kernel allows as much again for its own overhead.
    pub fn receive_buffer(&self) -> usize {
        self.socket.recv_buffer_size().unwrap_or(0) / 2
    }

    /// The send buffer that the kernel granted, in the same terms.
    pub fn send_buffer(&self) -> usize {
        self.socket.send_buffer_size().unwrap_or(0) / 2
    }

    pub(super) fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// The address to send to `peer` from, if that is not for the kernel to choose.
    #[inline]
    pub(super) fn source_for(&self, peer: SocketAddr) -> Option<IpAddr> {
        self.sources.as_ref()?.get(peer)
    }

    /// What the kernel has dropped on the way to this socket.
    pub(super) fn kernel_drops(&self) -> u64 {
        const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
        let info = get_option::<[u32; DROPS + 1]>(&self.socket, libc::SOL_SOCKET, libc::SO_MEMINFO);
        info.map_or(0, |info| info[DROPS].into())
    }

    fn bind(address: SocketAddr, config: &Config, shared: bool) -> io::Result<Self> {
        let socket = open(address, Type::DGRAM)?;
        socket.set_reuse_port(shared)?;
        let bytes = c_int::try_from(config.socket_buffer.0).unwrap_or(c_int::MAX);
        for (forced, capped) in
            [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
        {
            set_option(&socket, libc::SOL_SOCKET, forced, bytes)
                .or_else(|_| set_option(&socket, libc::SOL_SOCKET, capped, bytes))?;
        }
        let segments = set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        socket.bind(&address.into())?;
        Ok(Self {
            address: local_addr(&socket)?,
            socket,
            coalesces: false,
            segments,
            steered: false,
            sources: None,
        })
    }

    fn for_listening(mut self) -> io::Result<Self> {
        if self.address.ip().is_unspecified() {
            match self.address {
                SocketAddr::V4(_) => set_option(&self.socket, libc::SOL_IP, libc::IP_PKTINFO, 1)?,
                SocketAddr::V6(_) => {
                    set_option(&self.socket, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?
                }
            }
            self.sources = Some(Sources::new());
        }
        Ok(self)
    }

    /// Links find the path's MTU by probing, so their datagrams must never be fragmented, nor
    /// limited by what an ICMP message once claimed.
    fn for_links(mut self) -> io::Result<Self> {
        let socket = &self.socket;
        set_option(socket, libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        if self.address.is_ipv6() {
            set_option(socket, libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
            set_option(socket, libc::SOL_IPV6, libc::IPV6_DONTFRAG, 1)?;
        }
        self.coalesces = set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1).is_ok();
        Ok(self)
    }
}

impl AsFd for Udp {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// One port, for TCP and UDP.
#[derive(Debug)]
pub struct Port {
    /// The address, with the real port.
    pub address: SocketAddr,
    /// The only TCP listener. It keeps a second node off the port.
    pub tcp: TcpListener,
    /// A socket for each shard. A datagram goes to the one at `first byte % shards`.
    pub udp: Vec<Udp>,
}

/// Binds the gossip port. `[::]` takes IPv4 too, and port 0 picks a free one.
pub fn listen(address: SocketAddr, shards: usize, config: &Config) -> Result<Port, Error> {
    let mut spare_attempts = if address.port() == 0 { PORT_ATTEMPTS } else { 0 };
    loop {
        let tcp = listen_tcp(address)?;
        let bound = tcp.local_addr().map_err(Error::during("read a socket's address"))?;
        let patience = if address.port() == 0 { Duration::ZERO } else { RELEASE_TIME };
        match while_busy(patience, || steered_group(bound, shards, config)) {
            Ok(udp) => return Ok(Port { address: bound, tcp, udp }),
            Err(_) if spare_attempts > 0 => spare_attempts -= 1,
            Err(cause) => return Err(Error::Bind { protocol: "UDP", address, cause }),
        }
    }
}

/// Binds a non-blocking TCP listener that no other socket can share.
pub fn listen_tcp(address: SocketAddr) -> Result<TcpListener, Error> {
    let bind = || {
        let socket = open(address, Type::STREAM)?;
        socket.set_reuse_address(true)?;
        if canonical(address).ip().is_loopback() {
            // Loopback has no line to pace for, and BBR would set a timer for each segment. Reno is
            // built into every kernel, and a refusal costs only speed.
            let _ = socket.set_tcp_congestion(b"reno");
        }
        socket.bind(&canonical(address).into())?;
        socket.listen(BACKLOG)?;
        Ok(socket.into())
    };
    while_busy(RELEASE_TIME, bind).map_err(|cause| Error::Bind { protocol: "TCP", address, cause })
}

/// Binds a UDP socket for each shard on one port. The kernel spreads senders over them by hash.
pub fn listen_udp(address: SocketAddr, shards: usize, config: &Config) -> Result<Vec<Udp>, Error> {
    while_busy(RELEASE_TIME, || group(canonical(address), shards, config))
        .map_err(|cause| Error::Bind { protocol: "UDP", address, cause })
}

/// Binds a socket for a lane to dial from, on a free port of `ip`.
pub fn dial(ip: IpAddr, config: &Config) -> Result<Udp, Error> {
    let address = SocketAddr::new(ip.to_canonical(), 0);
    Udp::bind(address, config, false).and_then(Udp::for_links).map_err(|cause| Error::Bind {
        protocol: "UDP",
        address,
        cause,
    })
}

/// Binds the IPv4 and IPv6 dialling sockets of a node that listens on `listen`. The one of the same
/// family leaves from that address, and a node on loopback opens nothing to the network.
/// There is no IPv6 socket on a host without IPv6.
pub fn dial_pair(listen: IpAddr, config: &Config) -> Result<(Udp, Option<Udp>), Error> {
    let (v4, v6) = match listen.to_canonical() {
        IpAddr::V4(ip) if ip.is_loopback() => (ip, Ipv6Addr::LOCALHOST),
        IpAddr::V6(ip) if ip.is_loopback() => (Ipv4Addr::LOCALHOST, ip),
        IpAddr::V4(ip) => (ip, Ipv6Addr::UNSPECIFIED),
        IpAddr::V6(ip) => (Ipv4Addr::UNSPECIFIED, ip),
    };
    let no_ipv6 = |cause: &io::Error| {
        matches!(cause.raw_os_error(), Some(libc::EAFNOSUPPORT | libc::EADDRNOTAVAIL))
    };
    let v6 = match dial(v6.into(), config) {
        Err(Error::Bind { cause, .. }) if no_ipv6(&cause) => None,
        other => Some(other?),
    };
    Ok((dial(v4.into(), config)?, v6))
}

/// A TCP socket with which to reach `to`.
pub(super) fn open_from(from: Option<IpAddr>, to: SocketAddr) -> io::Result<Socket> {
    let socket = open(to, Type::STREAM)?;
    if let Some(from) =
        from.map(|ip| ip.to_canonical()).filter(|ip| ip.is_ipv4() == canonical(to).is_ipv4())
    {
        // Otherwise binding takes a port for itself, where connections to different peers could share one.
        set_option(&socket, libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1)?;
        socket.bind(&SocketAddr::new(from, 0).into())?;
    }
    Ok(socket)
}

fn group(address: SocketAddr, shards: usize, config: &Config) -> io::Result<Vec<Udp>> {
    // Bound without SO_REUSEPORT, the first socket fails rather than join another process's group.
    let first = Udp::bind(address, config, false)?;
    let address = first.address;
    first.socket.set_reuse_port(shards > 1)?;
    let rest = (1..shards).map(|_| Udp::bind(address, config, true));
    std::iter::once(Ok(first)).chain(rest).map(|udp| udp?.for_listening()).collect()
}

fn steered_group(address: SocketAddr, shards: usize, config: &Config) -> io::Result<Vec<Udp>> {
    use libc::{BPF_A, BPF_ABS, BPF_ALU, BPF_B, BPF_K, BPF_LD, BPF_MOD, BPF_RET};
    let sockets = group(address, shards, config)?;
    if shards > 1 {
        let step = |code: u32, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf: 0, k };
        let mut steps = [
            step(BPF_LD | BPF_B | BPF_ABS, 0),
            step(BPF_ALU | BPF_MOD | BPF_K, shards as u32),
            step(BPF_RET | BPF_A, 0),
        ];
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        set_option(&sockets[0].socket, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program)?;
    }
    sockets.into_iter().map(|udp| Udp { steered: true, ..udp }.for_links()).collect()
}

pub(super) fn open(address: SocketAddr, kind: Type) -> io::Result<Socket> {
    let domain = Domain::for_address(canonical(address));
    let socket = Socket::new(domain, kind.nonblocking(), None)?;
    if domain == Domain::IPV6 {
        socket.set_only_v6(false)?;
    }
    Ok(socket)
}

fn local_addr(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| io::ErrorKind::Unsupported.into())
}

/// Repeats `attempt` for up to `patience`, while what it wants is in use.
pub(super) fn while_busy<T>(
    patience: Duration,
    mut attempt: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    use io::ErrorKind::{AddrInUse, ResourceBusy};
    let start = Instant::now();
    loop {
        match attempt() {
            Err(error)
                if matches!(error.kind(), AddrInUse | ResourceBusy)
                    && start.elapsed() < patience => {}
            result => return result,
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub(super) fn get_option<T: zerocopy::FromBytes>(
    socket: &impl AsRawFd,
    level: c_int,
    name: c_int,
) -> io::Result<T> {
    let (mut value, mut len) = (T::new_zeroed(), size_of::<T>() as libc::socklen_t);
    let place = (&raw mut value).cast();
    // SAFETY: the kernel writes at most `len` bytes to `value`, for which any bytes are valid.
    let status = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, place, &mut len) };
    Ok(nix::errno::Errno::result(status).map(|_| value)?)
}

pub(super) fn set_option<T>(
    socket: &impl AsRawFd,
    level: c_int,
    name: c_int,
    value: T,
) -> io::Result<()> {
    let (place, len) = ((&raw const value).cast(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel only reads `value`, which is `len` bytes long, and only during the call.
    let status = unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, place, len) };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}
