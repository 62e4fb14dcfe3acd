//! What the socket backends share for UDP: message headers, and what a failed send means.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::address::RawAddress;
use super::{Event, SocketId, Stats, Train, Udp};

/// Room for a full outbox of sends, so that planning them does not allocate.
pub(super) const PLANNED_SENDS: usize = 4096;

/// A control message that holds a segment size: a `u16` going out, an `int` coming in.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct SegmentSize {
    len: usize,
    level: i32,
    kind: i32,
    value: [u8; size_of::<usize>()],
}

impl SegmentSize {
    fn outgoing(size: u16) -> Self {
        let mut value = [0; size_of::<usize>()];
        value[..2].copy_from_slice(&size.to_ne_bytes());
        let len = std::mem::offset_of!(Self, value) + 2;
        Self { len, level: libc::SOL_UDP, kind: libc::UDP_SEGMENT, value }
    }

    /// The size that the kernel reported, given how many control bytes it wrote.
    #[inline]
    pub fn incoming(&self, written: usize) -> Option<usize> {
        let size = u32::from_ne_bytes(*self.value.first_chunk()?) as usize;
        let present = written > 0 && (self.level, self.kind) == (libc::SOL_UDP, libc::UDP_GRO);
        (present && size > 0).then_some(size)
    }
}

/// What a `msghdr` points to, other than the payload.
#[derive(Clone, Copy)]
pub(super) struct Envelope {
    pub address: RawAddress,
    pub segment_size: SegmentSize,
    payload: libc::iovec,
}

impl Envelope {
    pub fn blank() -> Self {
        let payload = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        Self { address: FromZeros::new_zeroed(), segment_size: FromZeros::new_zeroed(), payload }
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
        header.msg_control = (&raw mut self.segment_size).cast();
        header.msg_controllen = size_of::<SegmentSize>() as _;
        header
    }

    /// The header that sends `train`, whose range lies in `bytes`.
    #[inline]
    pub fn seal(&mut self, train: &Train, bytes: &[u8]) -> libc::msghdr {
        let payload = &bytes[train.range.clone()];
        self.address = RawAddress::new(train.to);
        self.segment_size = SegmentSize::outgoing(train.segment_size as u16);
        let mut header = self.header(payload.as_ptr().cast_mut(), payload.len());
        if payload.len() <= train.segment_size {
            header.msg_controllen = 0;
        }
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
    pub segment_size: Option<usize>,
    pub truncated: bool,
    pub bytes: &'a mut [u8],
}

impl<'a> Arrival<'a> {
    /// Counts it, and makes an event of it unless it is to be dropped.
    #[inline]
    pub fn admit(self, stats: &mut Stats) -> Option<Event<'a>> {
        let Self { socket, from, bytes, .. } = self;
        if self.truncated || bytes.is_empty() {
            *if self.truncated { &mut stats.drops.truncated } else { &mut stats.drops.empty } += 1;
            return None;
        }
        let segment_size = self.segment_size.unwrap_or(bytes.len());
        stats.traffic.trains_received += 1;
        stats.traffic.datagrams_received += bytes.len().div_ceil(segment_size) as u64;
        stats.traffic.datagram_bytes_received += bytes.len() as u64;
        Some(Event::Datagrams { socket, from, segment_size, bytes })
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
    let datagrams = train.datagram_count();
    if datagrams == 1 || !matches!(errno, libc::EIO | libc::EINVAL | libc::EMSGSIZE) {
        return count_refusal(errno, datagrams, stats);
    }
    for (index, single) in train.singles().enumerate() {
        let header = &mut Envelope::blank();
        // SAFETY: the header points into the envelope and `bytes`, which both outlive the call.
        let sent = unsafe { libc::sendmsg(udp.fd(), &header.seal(&single, bytes), 0) };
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
