//! What the socket backends share for UDP: message headers, and what a failed send means.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use zerocopy::FromZeros;

use super::address::RawAddress;
use super::control::{CONTROL_BYTES, Control};
use super::driver::{Core, Handler};
use super::{Event, SocketId, Stats, Train, Udp};

/// Room for a full outbox of sends, so that planning them does not allocate.
pub(super) const PLANNED_SENDS: usize = 4096;

/// What a `msghdr` points to, other than the payload.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub address: RawAddress,
    pub control: [u8; CONTROL_BYTES],
    payload: libc::iovec,
}

impl Envelope {
    pub fn blank() -> Self {
        let payload = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        Self { address: FromZeros::new_zeroed(), control: [0; _], payload }
    }

    /// A header that points into `self`, and so is good only until that moves.
    #[inline]
    pub fn header(&mut self, payload: *mut u8, len: usize) -> libc::msghdr {
        self.payload = libc::iovec { iov_base: payload.cast(), iov_len: len };
        let mut header = blank_header();
        header.msg_name = (&raw mut self.address).cast();
        header.msg_namelen = RawAddress::LEN;
        header.msg_iov = &raw mut self.payload;
        header.msg_iovlen = 1;
        header.msg_control = (&raw mut self.control).cast();
        header.msg_controllen = CONTROL_BYTES as _;
        header
    }

    /// The header that sends `train`, whose range lies in `bytes`, from `local`.
    #[inline]
    pub fn seal(&mut self, train: &Train, bytes: &[u8], local: Option<IpAddr>) -> libc::msghdr {
        let payload = &bytes[train.range.clone()];
        let segment_size = Some(train.segment_size).filter(|&size| size < payload.len());
        self.address = RawAddress::new(train.to);
        let control_len = Control { segment_size, local }.write(&mut self.control);
        let mut header = self.header(payload.as_ptr().cast_mut(), payload.len());
        header.msg_controllen = control_len as _;
        header
    }
}

pub(super) fn blank_header() -> libc::msghdr {
    // SAFETY: a `msghdr` is integers and pointers, for all of which zero is valid.
    unsafe { std::mem::zeroed() }
}

/// One receive, as the kernel described it.
pub(super) struct Arrival<'a> {
    pub socket: SocketId,
    pub from: SocketAddr,
    pub control: Control,
    pub truncated: bool,
    pub bytes: &'a mut [u8],
}

impl Arrival<'_> {
    /// Counts it, and hands it to `handler` unless it is to be dropped.
    #[inline]
    pub fn deliver(self, core: &mut Core, handler: &mut Handler<'_>) {
        let (Self { socket, from, control, truncated, bytes }, stats) = (self, &mut core.stats);
        if truncated || bytes.is_empty() {
            return *if truncated { &mut stats.drops.truncated } else { &mut stats.drops.empty } +=
                1;
        }
        if let Some(local) = control.local
            && let Some(sources) = &mut core.sockets[usize::from(socket.0)].sources
        {
            sources.remember(from, local);
        }
        let segment_size = control.segment_size.unwrap_or(bytes.len());
        stats.traffic.trains_received += 1;
        stats.traffic.datagrams_received += bytes.len().div_ceil(segment_size) as u64;
        stats.traffic.datagram_bytes_received += bytes.len() as u64;
        handler(Event::Datagrams { socket, from, segment_size, bytes }, &mut core.streams);
    }
}

/// Lists the sends that `trains` take: they are cut up where a socket cannot segment.
pub(super) fn plan_sends(
    trains: &[Train],
    sockets: &[Udp],
    stats: &mut Stats,
    sends: &mut Vec<Train>,
) {
    sends.clear();
    for train in trains {
        let datagrams = train.datagram_count();
        stats.traffic.datagrams_sent += datagrams;
        stats.traffic.datagram_bytes_sent += train.range.len() as u64;
        match sockets.get(usize::from(train.socket.0)) {
            Some(udp) if udp.segments || datagrams == 1 => sends.push(train.clone()),
            Some(_) => sends.extend(train.singles()),
            None => stats.drops.unreachable += datagrams,
        }
    }
    stats.traffic.trains_sent += sends.len() as u64;
}

/// Deals with a send that the kernel refused.
///
/// A train is refused with the same errors whether the device cannot segment or the segments
/// exceed its MTU. Sending them one by one tells which, and saves those that can be saved.
#[cold]
pub(super) fn recover(train: &Train, bytes: &[u8], errno: i32, udp: &mut Udp, stats: &mut Stats) {
    let (datagrams, local) = (train.datagram_count(), udp.source_for(train.to));
    // The host may have lost that address. The peer's next datagram tells of a good one.
    if let (libc::EINVAL | libc::ENETUNREACH, Some(sources)) = (errno, &mut udp.sources) {
        sources.forget(train.to);
    }
    if datagrams == 1 || !matches!(errno, libc::EIO | libc::EINVAL | libc::EMSGSIZE) {
        return count_refusal(errno, datagrams, stats);
    }
    for (index, single) in train.singles().enumerate() {
        let header = &mut Envelope::blank();
        // SAFETY: the header points into the envelope and `bytes`, which both outlive the call.
        let sent = unsafe { libc::sendmsg(udp.fd(), &header.seal(&single, bytes, local), 0) };
        if sent < 0 {
            count_refusal(last_errno(), 1, stats);
        } else if index == 0 && std::mem::take(&mut udp.segments) {
            stats.traffic.segmentation_failures += 1;
            let (socket, error) = (udp.local_addr(), io::Error::from_raw_os_error(errno));
            tracing::warn!(%socket, %error, "a segmented send failed; sending datagrams singly");
        }
    }
}

fn count_refusal(errno: i32, datagrams: u64, stats: &mut Stats) {
    *match errno {
        libc::EAGAIN | libc::ENOBUFS | libc::ENOMEM => &mut stats.drops.send_buffer_full,
        libc::EMSGSIZE => &mut stats.drops.too_large,
        _ => &mut stats.drops.unreachable,
    } += datagrams;
}

pub(super) fn last_errno() -> i32 {
    nix::errno::Errno::last_raw()
}

impl Train {
    #[inline]
    pub(super) fn datagram_count(&self) -> u64 {
        self.range.len().div_ceil(self.segment_size) as u64
    }

    /// Each datagram as a train of its own.
    #[inline]
    pub(super) fn singles(&self) -> impl Iterator<Item = Self> {
        let Range { start, end } = self.range;
        (start..end)
            .step_by(self.segment_size)
            .map(move |start| Self { range: start..end.min(start + self.segment_size), ..*self })
    }
}
