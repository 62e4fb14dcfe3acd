//! An AF_XDP socket on one of the interface's queues, with its frames.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use libc::{SOL_SOCKET, SOL_XDP, xdp_desc};
use socket2::{Domain, Socket, Type};

use super::filter::Filter;
use super::mode::{Mode, RECEIVE_FRAMES};
use super::netlink::Link;
use super::quota::Quota;
use super::ring::Ring;
use super::stall::{Progress, StallDetector};
use crate::io::buffers::{Pages, TURN_BYTES};
use crate::io::socket::{get_option, set_option, while_busy};
use crate::io::udp;

const SEND_FRAMES: u32 = 1024;
const FRAMES_PER_TURN: u32 = 256;
/// The kernel frees a dead process's queue in the background.
const RELEASE_TIME: Duration = Duration::from_secs(3);
const BUSY_POLL_MICROSECONDS: libc::c_int = 20;

/// Each frame is always in one place: a ring, `idle`, or a borrow of this queue.
pub(super) struct Queue {
    // Declared first, to be closed before the memory that it uses goes.
    pub socket: Socket,
    fill: Ring<u64>,
    receive: Ring<xdp_desc>,
    send: Ring<xdp_desc>,
    completions: Ring<u64>,
    frames: Pages,
    chunk_bytes: usize,
    pub longest_frame: usize,
    mode: Mode,
    quota: Quota,
    /// The send frames that the kernel does not hold, the warmest last.
    idle: Vec<u64>,
    stall: StallDetector,
}

impl Queue {
    /// Takes queue `number` of `link`, and has `filter` send it the node's datagrams.
    pub fn open(link: &Link, number: u32, mode: Mode, filter: &Filter) -> io::Result<Self> {
        let chunk_bytes = mode.chunk_bytes(link.mtu);
        let socket = Socket::new(Domain::from(libc::AF_XDP), Type::RAW, None)?;
        let address_of = |frame: u32| u64::from(frame) * chunk_bytes as u64;
        let len = address_of(RECEIVE_FRAMES + SEND_FRAMES);
        let frames = Pages::new(len as usize)?;
        let region = libc::xdp_umem_reg {
            addr: frames.pointer(0) as u64,
            len,
            chunk_size: chunk_bytes as u32,
            headroom: 0,
            flags: 0,
            tx_metadata_len: 0,
        };
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_REG, region)?;
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_FILL_RING, RECEIVE_FRAMES)?;
        set_option(&socket, SOL_XDP, libc::XDP_RX_RING, RECEIVE_FRAMES)?;
        set_option(&socket, SOL_XDP, libc::XDP_TX_RING, SEND_FRAMES)?;
        set_option(&socket, SOL_XDP, libc::XDP_UMEM_COMPLETION_RING, SEND_FRAMES)?;
        // In copy mode, frames on their way out count against the socket's buffer.
        set_option(&socket, SOL_SOCKET, libc::SO_SNDBUFFORCE, len as libc::c_int)?;
        let layouts: [[u64; 4]; 4] = get_option(&socket, SOL_XDP, libc::XDP_MMAP_OFFSETS)?;
        let [rx, tx, fr, cr] = layouts.map(|[producer, consumer, desc, flags]| {
            libc::xdp_ring_offset { producer, consumer, desc, flags }
        });
        let fd = socket.as_fd();
        // SAFETY: each ring has the layout that the kernel just gave, and the size just set.
        let (mut fill, receive, send, completions) = unsafe {
            (
                Ring::map(fd, libc::XDP_UMEM_PGOFF_FILL_RING as i64, fr, RECEIVE_FRAMES)?,
                Ring::map(fd, libc::XDP_PGOFF_RX_RING, rx, RECEIVE_FRAMES)?,
                Ring::map(fd, libc::XDP_PGOFF_TX_RING, tx, SEND_FRAMES)?,
                Ring::map(fd, libc::XDP_UMEM_PGOFF_COMPLETION_RING as i64, cr, SEND_FRAMES)?,
            )
        };
        (0..RECEIVE_FRAMES).for_each(|frame| fill.push(address_of(frame)));
        fill.publish_pushed();
        bind(&socket, link.index, number, mode)?;
        let quota = filter.connect(number, &socket)?;
        quota.grant(|| mode.quota());
        Ok(Self {
            socket,
            fill,
            receive,
            send,
            completions,
            frames,
            chunk_bytes,
            longest_frame: mode.longest_frame(link.mtu),
            mode,
            quota,
            idle: (RECEIVE_FRAMES..RECEIVE_FRAMES + SEND_FRAMES).map(address_of).collect(),
            stall: StallDetector::default(),
        })
    }

    /// Has the driver run from [`Queue::prompt_receive`], rather than from interrupts.
    pub fn enable_busy_poll(&self) -> io::Result<()> {
        set_option(&self.socket, SOL_SOCKET, libc::SO_PREFER_BUSY_POLL, 1)?;
        set_option(&self.socket, SOL_SOCKET, libc::SO_BUSY_POLL, BUSY_POLL_MICROSECONDS)?;
        set_option(&self.socket, SOL_SOCKET, libc::SO_BUSY_POLL_BUDGET, FRAMES_PER_TURN)
    }

    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.stall.is_stalled()
    }

    pub fn has_input(&self) -> bool {
        self.receive.available() > 0
    }

    /// Has the driver look for input, if it has asked for that or `busy_poll` leaves it to us.
    pub fn prompt_receive(&self, busy_poll: bool) {
        if busy_poll || self.fill.needs_wakeup() {
            // SAFETY: nothing is read: on this socket the call only runs the driver.
            unsafe {
                libc::recv(self.socket.as_raw_fd(), std::ptr::null_mut(), 0, libc::MSG_DONTWAIT)
            };
        }
    }

    /// Lends `visit` one turn's worth of received frames.
    #[inline]
    pub fn receive(&mut self, mut visit: impl FnMut(&mut [u8])) {
        let mut bytes = 0;
        for _ in 0..self.receive.available().min(FRAMES_PER_TURN) {
            let xdp_desc { addr, len, .. } = self.receive.pop();
            // SAFETY: the kernel has handed over the frame, until the fill ring is next published.
            visit(unsafe { self.frames.slice(addr as usize, len as usize) });
            self.fill.push(addr & !(self.chunk_bytes as u64 - 1));
            bytes += len as usize;
            if bytes >= TURN_BYTES {
                break;
            }
        }
        if bytes > 0 {
            self.receive.release_popped();
            self.fill.publish_pushed();
        }
        self.quota.grant(|| self.mode.quota().saturating_sub(self.receive.available()));
    }

    pub fn idle_frames(&self) -> usize {
        self.idle.len()
    }

    /// Queues the frame that `build` writes, and whose length it returns, if one is idle.
    #[inline]
    pub fn push(&mut self, build: impl FnOnce(&mut [u8]) -> usize) {
        let Some(addr) = self.idle.pop() else { return };
        // SAFETY: the kernel does not hold an idle frame.
        let len = build(unsafe { self.frames.slice(addr as usize, self.chunk_bytes) });
        self.send.push(xdp_desc { addr, len: len as u32, options: 0 });
    }

    /// Whether there are queued frames that the kernel has not started on.
    pub fn has_backlog(&self) -> bool {
        self.send.untaken() > 0
    }

    /// Sends what is queued and takes back what has left. Returns how many the device dropped.
    pub fn flush(&mut self) -> u64 {
        if self.idle.len() == SEND_FRAMES as usize {
            self.stall.handle_completion();
            return 0;
        }
        self.send.publish_pushed();
        let (mut dropped, mut failed) = (0, false);
        // In copy mode the call itself sends, but only a few dozen frames at a time.
        while let backlog @ 1.. = self.send.untaken()
            && self.send.needs_wakeup()
        {
            // SAFETY: nothing is written: on this socket the call only starts on the ring.
            let status = unsafe {
                libc::send(self.socket.as_raw_fd(), std::ptr::null(), 0, libc::MSG_DONTWAIT)
            };
            match (status < 0).then(udp::last_errno) {
                None | Some(libc::EAGAIN | libc::ENOBUFS | libc::EINTR) => {}
                Some(libc::EBUSY) => dropped += u64::from(self.send.untaken() < backlog),
                Some(_) => failed = true,
            }
            if self.mode == Mode::ZeroCopy || self.send.untaken() == backlog {
                break;
            }
        }
        let completed = self.completions.available();
        self.idle.extend((0..completed).map(|_| self.completions.pop()));
        self.completions.release_popped();
        if failed {
            self.stall.handle_failure();
        } else if completed > 0 {
            self.stall.handle_completion();
        } else {
            let progress = Progress { taken: self.send.taken(), has_backlog: self.has_backlog() };
            self.stall.handle_wait(Instant::now(), progress);
        }
        dropped
    }

    /// What the kernel has dropped at the quota, or for want of a frame or of room in the ring.
    pub fn kernel_drops(&self) -> u64 {
        let statistics = get_option::<[u64; 6]>(&self.socket, SOL_XDP, libc::XDP_STATISTICS);
        self.quota.dropped()
            + statistics.map_or(0, |[no_frame, _, _, ring_full, ..]| no_frame + ring_full)
    }
}

fn bind(socket: &Socket, interface: u32, queue: u32, mode: Mode) -> io::Result<()> {
    let address = libc::sockaddr_xdp {
        sxdp_family: libc::AF_XDP as u16,
        sxdp_flags: libc::XDP_USE_NEED_WAKEUP
            | if mode == Mode::ZeroCopy { libc::XDP_ZEROCOPY } else { libc::XDP_COPY },
        sxdp_ifindex: interface,
        sxdp_queue_id: queue,
        sxdp_shared_umem_fd: 0,
    };
    let (fd, len) = (socket.as_raw_fd(), size_of_val(&address) as libc::socklen_t);
    while_busy(RELEASE_TIME, || {
        // SAFETY: the kernel reads `len` bytes of `address`, during the call.
        let status = unsafe { libc::bind(fd, (&raw const address).cast(), len) };
        Ok(nix::errno::Errno::result(status).map(drop)?)
    })
}
