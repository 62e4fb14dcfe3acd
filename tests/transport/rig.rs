//! A driver under test, and a place for its peers.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use bruit::io::{
    self, Backend, Config, Driver, Event, Outbox, Setup, SocketId, StreamId, Streams, Udp, Waker,
    socket,
};
use nix::sys::socket::{setsockopt, sockopt};

use crate::support::{Host, Network};

pub const PATIENCE: Duration = Duration::from_secs(30);
pub const FIRST: SocketId = SocketId(0);

/// The socket backends run on loopback, unless a test asks for a wire. AF_XDP always has one.
pub struct Rig {
    pub config: Config,
    /// The driver's IPv4 and IPv6 addresses.
    pub near: [IpAddr; 2],
    /// The peers' addresses.
    pub far: [IpAddr; 2],
    pub wire: Option<Wire>,
}

pub struct Wire {
    pub near: Host,
    pub far: Host,
    _network: Network,
}

impl Rig {
    pub fn new(io: Backend) -> Option<Self> {
        let loopback = [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()];
        let config = Config { io, ..Config::default() };
        let rig = Self { config, near: loopback, far: loopback, wire: None };
        if io == Backend::Xdp { rig.wired() } else { Some(rig) }
    }

    /// Puts the driver and its peers on two hosts that already know each other's hardware address.
    pub fn wired(mut self) -> Option<Self> {
        if self.wire.is_some() {
            return Some(self);
        }
        let network = Network::create()?;
        let [near, far] = [network.host(), network.host()];
        [self.near, self.far] = [&near, &far].map(|host| {
            let ipv6 = Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, 0, host.ip.octets()[3].into());
            host.run(&format!("ip address add {ipv6}/64 dev eth0 nodad"));
            [host.ip.into(), ipv6.into()]
        });
        for (host, other, ips) in [(&near, &far, self.far), (&far, &near, self.near)] {
            let link = other.run("ip -brief link show eth0");
            let mac = link.split_whitespace().nth(2).unwrap();
            for ip in ips {
                host.run(&format!("ip neighbour replace {ip} lladdr {mac} dev eth0"));
            }
        }
        self.config.interface = (self.config.io == Backend::Xdp).then(|| "eth0".into());
        Some(Self { wire: Some(Wire { near, far, _network: network }), ..self })
    }

    pub fn bypasses(&self) -> bool {
        self.config.io == Backend::Xdp
    }

    pub fn here<T>(&self, action: impl FnOnce() -> T) -> T {
        match &self.wire {
            Some(wire) => wire.near.enter(action),
            None => action(),
        }
    }

    pub fn there<T>(&self, action: impl FnOnce() -> T) -> T {
        match &self.wire {
            Some(wire) => wire.far.enter(action),
            None => action(),
        }
    }

    pub fn bind(&self, ip: IpAddr, shards: usize) -> socket::Port {
        self.here(|| socket::listen((ip, 0).into(), shards, &self.config)).unwrap()
    }

    /// Starts a shard for each list of sockets.
    pub fn shards(&self, sockets: Vec<Vec<Udp>>) -> Vec<Shard> {
        let set_up = |sockets: Vec<Udp>| {
            let mut setup = Setup::new(&self.config).unwrap();
            for socket in sockets {
                setup.add_udp(socket);
            }
            setup
        };
        let mut setups: Vec<Setup> = sockets.into_iter().map(set_up).collect();
        self.here(|| io::prepare(&mut setups)).unwrap();
        let shards: Vec<Shard> = setups.into_iter().map(Shard::start).collect();
        assert!(shards.iter().all(|shard| shard.driver.describe().backend == self.config.io));
        shards
    }

    /// One shard that listens on `ip` for UDP and TCP, and its address.
    pub fn shard_on(&self, ip: IpAddr) -> (Shard, SocketAddr) {
        let port = self.bind(ip, 1);
        let mut shard = self.shards(vec![port.udp]).remove(0);
        shard.driver.streams().listen(port.tcp);
        (shard, port.address)
    }

    pub fn shard(&self) -> (Shard, SocketAddr) {
        self.shard_on(self.near[0])
    }

    pub fn peer_on(&self, ip: IpAddr) -> (UdpSocket, SocketAddr) {
        let peer = self.there(|| UdpSocket::bind((ip, 0))).unwrap();
        peer.set_read_timeout(Some(PATIENCE)).unwrap();
        let bytes = 4 << 20;
        setsockopt(&peer, sockopt::RcvBufForce, &bytes)
            .or_else(|_| setsockopt(&peer, sockopt::RcvBuf, &bytes))
            .unwrap();
        let address = peer.local_addr().unwrap();
        (peer, address)
    }

    pub fn peer(&self) -> (UdpSocket, SocketAddr) {
        self.peer_on(self.far[0])
    }

    pub fn server(&self) -> (TcpListener, SocketAddr) {
        let server = self.there(|| TcpListener::bind((self.far[0], 0))).unwrap();
        let address = server.local_addr().unwrap();
        (server, address)
    }

    pub fn client(&self, to: SocketAddr) -> TcpStream {
        let client = self.there(|| TcpStream::connect(to)).unwrap();
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        client
    }

    /// Connects a client, and has `shard` adopt the other end.
    pub fn connection(&self, shard: &mut Shard, to: SocketAddr) -> (TcpStream, StreamId) {
        let (client, known) = (self.client(to), shard.seen.adopted.len());
        shard.until(|seen| seen.adopted.len() > known);
        (client, shard.seen.adopted[known])
    }
}

/// Every event so far.
#[derive(Debug, Default)]
pub struct Seen {
    pub datagrams: Vec<(SocketId, SocketAddr, Vec<u8>)>,
    pub adopted: Vec<StreamId>,
    pub connected: Vec<StreamId>,
    pub received: Vec<u8>,
    pub drained: Vec<StreamId>,
    pub closed: Vec<(StreamId, Option<std::io::ErrorKind>)>,
}

impl Seen {
    fn record(&mut self, event: Event<'_>, streams: &mut Streams) {
        match event {
            Event::Datagrams { socket, from, segment_size, bytes } => {
                self.datagrams
                    .extend(bytes.chunks(segment_size).map(|it| (socket, from, it.into())));
            }
            Event::Accepted { socket, .. } => self.adopted.push(streams.adopt(socket).unwrap()),
            Event::Connected { stream } => self.connected.push(stream),
            Event::Received { bytes, .. } => self.received.extend_from_slice(bytes),
            Event::Drained { stream } => self.drained.push(stream),
            Event::Closed { stream, error } => {
                self.closed.push((stream, error.map(|it| it.kind())))
            }
        }
    }

    pub fn payloads(&self) -> Vec<Vec<u8>> {
        self.datagrams.iter().map(|(_, _, payload)| payload.clone()).collect()
    }
}

pub struct Shard {
    pub driver: Driver,
    pub waker: Waker,
    pub outbox: Outbox,
    pub seen: Seen,
}

impl Shard {
    pub fn start(setup: Setup) -> Self {
        let (waker, outbox) = (setup.waker(), Outbox::new(2 << 20, 1024));
        Self { driver: setup.start().unwrap(), waker, outbox, seen: Seen::default() }
    }

    pub fn turn(&mut self, timeout: Duration) {
        self.driver.wait(&mut self.outbox, timeout).unwrap();
        self.driver.dispatch(|event, streams| self.seen.record(event, streams));
    }

    /// Turns until `done`. No timer helps it along, so a lost wake-up fails the test.
    #[track_caller]
    pub fn until(&mut self, done: impl Fn(&Seen) -> bool) {
        let start = Instant::now();
        while !done(&self.seen) {
            self.turn(PATIENCE);
            assert!(start.elapsed() < PATIENCE, "gave up waiting; {:?}", self.driver.stats());
        }
    }

    /// Turns while another thread runs `action`.
    pub fn during<T: Send>(&mut self, action: impl FnOnce() -> T + Send) -> T {
        std::thread::scope(|scope| {
            let thread = scope.spawn(action);
            while !thread.is_finished() {
                self.turn(Duration::from_millis(5));
            }
            thread.join().unwrap()
        })
    }

    /// Turns for long enough that anything on its way would arrive.
    pub fn idle(&mut self) {
        self.during(|| std::thread::sleep(Duration::from_millis(30)));
    }

    pub fn send(&mut self, to: SocketAddr, datagrams: &[Vec<u8>]) {
        assert!(datagrams.iter().all(|datagram| self.outbox.push(FIRST, to, datagram)));
        self.turn(Duration::ZERO);
    }
}

pub fn receive(peer: &UdpSocket) -> (Vec<u8>, SocketAddr) {
    let mut buffer = vec![0; 65_536];
    let (len, from) = peer.recv_from(&mut buffer).expect("a datagram arrives");
    (buffer[..len].to_vec(), from)
}

/// Bytes that differ with the seed and with their place.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (seed + at + at / 251) as u8).collect()
}
