//! The face that every backend shows to a shard.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::RawFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::epoll::Epoll;
use super::spin::Spinner;
use super::uring::Uring;
#[cfg(feature = "xdp")]
use super::xdp::{self, Share, Xdp};
use super::{
    Backend, Config, Error, ListenerId, Outbox, SocketId, Stats, StreamId, Streams, Train, Udp,
    Waker,
};

/// Something that arrived. Its bytes are lent for the call, and may be changed in place.
#[derive(Debug)]
pub enum Event<'a> {
    /// Datagrams from one sender: `bytes.chunks_mut(segment_size)`. None is empty.
    Datagrams {
        /// The socket that they reached.
        socket: SocketId,
        /// The sender. It is never IPv4-mapped.
        from: SocketAddr,
        /// The length of each; the last may be shorter.
        segment_size: usize,
        /// The datagrams, end to end.
        bytes: &'a mut [u8],
    },
    /// A new connection. [`Streams::adopt`] it, on this shard or another, or drop it.
    Accepted {
        /// The listener that it reached.
        listener: ListenerId,
        /// The connection.
        socket: TcpStream,
        /// The peer. It is never IPv4-mapped.
        from: SocketAddr,
    },
    /// [`Streams::connect`] succeeded.
    Connected {
        /// The connection.
        stream: StreamId,
    },
    /// The next bytes of a stream.
    Received {
        /// The connection.
        stream: StreamId,
        /// At least one byte.
        bytes: &'a mut [u8],
    },
    /// The answer to [`Streams::notify_drained`].
    Drained {
        /// The connection.
        stream: StreamId,
    },
    /// The peer finished or the connection failed, and the id is dead. What was already queued is
    /// still sent, if the peer takes it.
    Closed {
        /// The connection.
        stream: StreamId,
        /// Why, unless the peer closed it in good order.
        error: Option<io::Error>,
    },
}

pub(super) type Handler<'a> = dyn FnMut(Event<'_>, &mut Streams) + 'a;

/// What every backend works on.
pub(super) struct Core {
    pub sockets: Vec<Udp>,
    pub streams: Streams,
    pub stats: Stats,
    pub waker: Waker,
    /// Descriptors that end a wait each time they become readable.
    pub bells: Vec<RawFd>,
}

/// What differs between backends.
pub(super) trait Engine {
    /// Sends `trains`, which lie in `bytes`, and the streams' queues, then waits for input.
    fn wait(
        &mut self,
        core: &mut Core,
        trains: &[Train],
        bytes: &[u8],
        timeout: Duration,
    ) -> io::Result<()>;
    /// Sends `trains` alone.
    fn send(&mut self, core: &mut Core, trains: &[Train], bytes: &[u8]) -> io::Result<()>;
    /// Hands over one turn's worth of input.
    fn dispatch(&mut self, core: &mut Core, handler: &mut Handler<'_>);
    /// Adds the counters that it keeps itself.
    fn add_stats(&self, _stats: &mut Stats) {}
    /// Says what it is.
    fn add_description(&self, description: &mut Description);
}

/// A shard's sockets, gathered before its thread starts.
pub struct Setup {
    config: Config,
    sockets: Vec<Udp>,
    waker: Waker,
    #[cfg(feature = "xdp")]
    share: Option<Share>,
}

impl Setup {
    /// A set-up with no sockets yet.
    pub fn new(config: &Config) -> Result<Self, Error> {
        let waker = Waker::new().map_err(Error::during("create an eventfd"))?;
        Ok(Self {
            config: config.clone(),
            sockets: Vec::new(),
            waker,
            #[cfg(feature = "xdp")]
            share: None,
        })
    }

    /// Adds a socket. Ids count up from zero.
    pub fn add_udp(&mut self, socket: Udp) -> SocketId {
        self.sockets.push(socket);
        SocketId(self.sockets.len() as u16 - 1)
    }

    /// The waker of the driver that this will become.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Starts the backend, for the calling thread alone to use.
    pub fn start(self) -> Result<Driver, Error> {
        let Self { config, sockets, waker, .. } = self;
        let bells = std::iter::empty();
        #[cfg(feature = "xdp")]
        let bells = bells.chain(self.share.iter().flat_map(Share::bells));
        let bells = bells.chain([waker.fd()]).collect();
        let core =
            Core { sockets, streams: Streams::default(), stats: Stats::default(), waker, bells };
        let epoll = || Epoll::new(&core).map(Box::new).map_err(Error::during("set up epoll"));
        let (engine, fallback): (Box<dyn Engine>, _) =
            match (config.io != Backend::Epoll).then(|| Uring::new(&core)) {
                Some(Ok(uring)) => (Box::new(uring), None),
                Some(Err(error)) if config.io == Backend::Uring => return Err(error),
                Some(Err(error)) => (epoll()?, Some(error.to_string())),
                None => (epoll()?, None),
            };
        #[cfg(feature = "xdp")]
        let engine = match self.share {
            Some(share) => Box::new(Xdp::new(share, engine)),
            None => engine,
        };
        let driver = Driver { engine, core, spinner: Spinner::new(config.spin), fallback, config };
        if driver.config.io == Backend::Xdp && driver.describe().xdp.is_none() {
            let reason = if cfg!(feature = "xdp") {
                "it was not prepared for this use"
            } else {
                "bruit was built without its `xdp` feature"
            };
            return Err(Error::Unavailable {
                backend: Backend::Xdp,
                reason: reason.into(),
                fix: "use --io auto".into(),
            });
        }
        Ok(driver)
    }
}

/// Does what a node's shards must do together, which for AF_XDP is to share out the interface's
/// queues. Call it once, with every shard's set-up in order, after the last [`Setup::add_udp`].
#[cfg(feature = "xdp")]
pub fn prepare(setups: &mut [Setup]) -> Result<(), Error> {
    let Some(first) = setups.first().filter(|first| first.config.io == Backend::Xdp) else {
        return Ok(());
    };
    let shards: Vec<_> = setups.iter().map(|setup| (&setup.sockets[..], setup.waker())).collect();
    let shares = xdp::attach(&first.config, &shards)?;
    setups.iter_mut().zip(shares).for_each(|(setup, share)| setup.share = Some(share));
    Ok(())
}

/// What a running backend is and can do.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Description {
    /// The backend in use; never `auto`.
    pub backend: Backend,
    /// Why `auto` passed over io_uring, and the fix.
    pub fallback: Option<String>,
    /// Whether the kernel segments sends (GSO) on every socket.
    pub gso: bool,
    /// Whether the kernel coalesces receives (GRO).
    pub gro: bool,
    /// The smallest [`Udp::receive_buffer`].
    pub receive_buffer: usize,
    /// Whether the kernel granted less than [`Config::socket_buffer`].
    pub buffer_clamped: bool,
    /// How AF_XDP is running, if it is.
    pub xdp: Option<XdpDescription>,
}

/// How AF_XDP is running.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct XdpDescription {
    /// The interface's name.
    pub interface: String,
    /// How many of its queues have a socket. A shard with no queue sends through the kernel.
    pub queues: u32,
    /// Whether the device reads and writes the node's memory itself, rather than the kernel copying.
    pub zero_copy: bool,
    /// Whether the program runs in the driver. If not, little is gained.
    pub native: bool,
    /// Whether the shards spin on the queues, rather than sleep.
    pub busy_poll: bool,
}

/// One shard's I/O.
pub struct Driver {
    // Declared first, to be dropped first: it may have operations under way on the sockets.
    engine: Box<dyn Engine>,
    core: Core,
    spinner: Spinner,
    fallback: Option<String>,
    config: Config,
}

impl Driver {
    /// Sends and clears `outbox`, sends what streams have queued, and then sleeps until there is
    /// input, a [`Waker`] is used, or `timeout` has passed. It may return early, and while it
    /// [spins](super::Spin) it always does.
    pub fn wait(&mut self, outbox: &mut Outbox, timeout: Duration) -> io::Result<()> {
        const LONGEST_SLEEP: Duration = Duration::from_secs(3600);
        let core = &mut self.core;
        let timeout = timeout.min(core.streams.expire().unwrap_or(LONGEST_SLEEP));
        let timeout = if self.spinner.is_spinning() { Duration::ZERO } else { timeout };
        core.stats.traffic.turns += 1;
        let result = self.engine.wait(core, outbox.trains(), outbox.bytes(), timeout);
        if core.waker.mark_awake() {
            self.spinner.note_input();
        }
        outbox.clear();
        result
    }

    /// Hands `handler` the input that the last wait found, up to what stays in the cache. If more
    /// is left, the next wait does not sleep.
    pub fn dispatch(&mut self, mut handler: impl FnMut(Event<'_>, &mut Streams)) {
        let mut handler = |event: Event<'_>, streams: &mut Streams| {
            self.spinner.note_input();
            handler(event, streams);
        };
        self.core.streams.dispatch(&mut self.core.stats, &mut handler);
        self.engine.dispatch(&mut self.core, &mut handler);
    }

    /// Sends and clears `outbox` at once, for when it fills in the middle of a turn.
    pub fn send(&mut self, outbox: &mut Outbox) -> io::Result<()> {
        let result = self.engine.send(&mut self.core, outbox.trains(), outbox.bytes());
        outbox.clear();
        result
    }

    /// The TCP connections and listeners.
    #[inline]
    pub fn streams(&mut self) -> &mut Streams {
        &mut self.core.streams
    }

    /// The counters. Reading them costs a system call for each UDP socket.
    pub fn stats(&self) -> Stats {
        let mut stats = self.core.stats.clone();
        stats.drops.receive_buffer_full = self.core.sockets.iter().map(Udp::kernel_drops).sum();
        self.engine.add_stats(&mut stats);
        stats
    }

    /// The backend and its offloads, as they are now.
    pub fn describe(&self) -> Description {
        let sockets = &self.core.sockets;
        let smallest = sockets.iter().map(Udp::receive_buffer).min();
        let mut description = Description {
            backend: self.config.io,
            fallback: self.fallback.clone(),
            gso: sockets.iter().all(|udp| udp.segments),
            gro: sockets.iter().any(|udp| udp.coalesces),
            receive_buffer: smallest.unwrap_or(0),
            buffer_clamped: smallest.is_some_and(|bytes| bytes < self.config.socket_buffer.0),
            xdp: None,
        };
        self.engine.add_description(&mut description);
        description
    }
}

impl Core {
    /// How long a backend may sleep, given whether it has input of its own left over.
    pub fn sleep_time(&mut self, timeout: Duration, has_input: bool) -> Duration {
        if timeout.is_zero() || has_input || self.streams.has_events() || !self.waker.may_sleep() {
            return Duration::ZERO;
        }
        self.stats.traffic.sleeps += 1;
        timeout
    }
}
