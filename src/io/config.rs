//! The settings that choose and size a backend.

use super::Spin;
use crate::settings::{Size, choice, settings};

choice! {
    /// A way to move packets.
    pub enum Backend {
        /// io_uring where it works, and epoll elsewhere.
        Auto = "auto",
        /// io_uring, with multishot receives into provided buffers.
        Uring = "uring",
        /// epoll, with `recvmmsg` and `sendmmsg`.
        Epoll = "epoll",
        /// AF_XDP for UDP on one interface, and sockets for the rest.
        Xdp = "xdp",
    }
}

settings! {
    /// How packets are moved.
    pub struct Config {
        /// The I/O backend. `auto` tries io_uring, then epoll, and says which.
        io: Backend = Backend::Auto,
        /// How long a shard polls for more input before it sleeps. Polling lowers latency, and
        /// keeps the shard's core busy meanwhile.
        spin: Spin = Spin::Off,
        /// The network interface that `--io xdp` attaches to.
        interface: Option<String> = None,
        /// Whether AF_XDP uses zero-copy mode where the driver has it and full-size frames pass.
        xdp_zero_copy: bool = true,
        /// Whether AF_XDP shards poll the device themselves and never sleep.
        /// It lowers latency, and keeps their cores fully busy.
        xdp_busy_poll: bool = false,
        /// The kernel buffer asked for each UDP socket, in each direction.
        /// Without CAP_NET_ADMIN, net.core.rmem_max and net.core.wmem_max cap it.
        socket_buffer: Size = Size::mib(4) => Size::kib(64)..=Size::mib(512),
    }
}
