//! The datagrams that one turn of a loop sends. Protocols write into it; a backend empties it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;

/// The most segments that every kernel with UDP segmentation takes in one send.
const MAX_TRAIN_SEGMENTS: usize = 64;
/// The kernel cuts a train up in software once it is 64 KiB long with its Ethernet, VLAN, IPv6 and
/// UDP headers.
const MAX_TRAIN_BYTES: usize = 65_535 - 18 - 40 - 8;
/// How many addresses are remembered as ones that trains do not reach.
const MAX_SINGLES: usize = 256;

/// One of a shard's UDP sockets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SocketId(pub u16);

/// Datagrams for one address that leave in one send. All but the last are `segment_size` long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Train {
    /// The socket that sends them.
    pub socket: SocketId,
    /// Where they go.
    pub to: SocketAddr,
    /// The length of each datagram; the last may be shorter.
    pub segment_size: usize,
    /// Where they lie in [`Outbox::bytes`].
    pub range: Range<usize>,
}

impl Train {
    fn takes(&self, socket: SocketId, to: SocketAddr, len: usize) -> bool {
        let held = self.range.len();
        self.socket == socket
            && self.to == to
            && len <= self.segment_size
            && held.is_multiple_of(self.segment_size)
            && held < MAX_TRAIN_SEGMENTS * self.segment_size
            && held + len <= MAX_TRAIN_BYTES
    }
}

/// A fixed buffer in which datagrams are built in place and joined into trains.
///
/// Write a datagram into [`Outbox::reserve`], then [`Outbox::commit`] it.
pub struct Outbox {
    bytes: Box<[u8]>,
    used: usize,
    trains: Vec<Train>,
    max_trains: usize,
    /// The addresses that get each datagram in a send of its own, oldest first.
    singles: VecDeque<SocketAddr>,
}

impl Outbox {
    /// An outbox that holds `bytes` in at most `max_trains` sends, and never allocates again.
    pub fn new(bytes: usize, max_trains: usize) -> Self {
        let trains = Vec::with_capacity(max_trains);
        let singles = VecDeque::with_capacity(MAX_SINGLES);
        Self { bytes: vec![0; bytes].into(), used: 0, trains, max_trains, singles }
    }

    /// Forms no more trains for `to`. Returns whether it did until now.
    #[cold]
    pub fn send_singly(&mut self, to: SocketAddr) -> bool {
        if self.singles.contains(&to) {
            return false;
        }
        if self.singles.len() == MAX_SINGLES {
            self.singles.pop_front();
        }
        self.singles.push_back(to);
        true
    }

    /// Whether a datagram of `len` bytes still fits.
    #[inline]
    pub fn has_room(&self, len: usize) -> bool {
        self.trains.len() < self.max_trains && self.used + len <= self.bytes.len()
    }

    /// Room for a datagram of up to `len` bytes, holding stale data, or `None` when full.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        self.has_room(len).then(|| &mut self.bytes[self.used..self.used + len])
    }

    /// Queues the first `len` bytes of the last reservation, which must not be none of it.
    #[inline]
    pub fn commit(&mut self, socket: SocketId, to: SocketAddr, len: usize) {
        debug_assert!(len > 0 && self.has_room(len));
        let range = self.used..self.used + len;
        self.used = range.end;
        match self.trains.last_mut() {
            Some(train)
                if train.takes(socket, to, len)
                    && (self.singles.is_empty() || !self.singles.contains(&to)) =>
            {
                train.range.end = range.end;
            }
            _ => self.trains.push(Train { socket, to, segment_size: len, range }),
        }
    }

    /// Queues a copy of `datagram`. Returns false, and queues nothing, when full.
    pub fn push(&mut self, socket: SocketId, to: SocketAddr, datagram: &[u8]) -> bool {
        let Some(room) = self.reserve(datagram.len()) else { return false };
        room.copy_from_slice(datagram);
        self.commit(socket, to, datagram.len());
        true
    }

    /// The queued trains, in the order they were written.
    pub fn trains(&self) -> &[Train] {
        &self.trains
    }

    /// The bytes that [`Train::range`] refers to.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.used]
    }

    /// Each queued datagram with its train.
    pub fn datagrams(&self) -> impl Iterator<Item = (&Train, &[u8])> {
        self.trains.iter().flat_map(|train| {
            let datagrams = self.bytes[train.range.clone()].chunks(train.segment_size);
            datagrams.map(move |datagram| (train, datagram))
        })
    }

    /// Whether nothing is queued.
    pub fn is_empty(&self) -> bool {
        self.trains.is_empty()
    }

    /// Forgets what was queued.
    pub fn clear(&mut self) {
        self.used = 0;
        self.trains.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_train_with_its_headers_stays_below_what_devices_segment() {
        let mut outbox = Outbox::new(1 << 17, 10);
        while outbox.push(SocketId(0), SocketAddr::from(([127, 0, 0, 1], 1)), &[0; 8188]) {}
        assert_eq!(outbox.trains()[0].range.len(), 7 * 8188);
    }

    #[test]
    fn only_an_address_that_is_sent_to_singly_gets_no_trains() {
        let [single, other] = [1, 2].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let mut outbox = Outbox::new(1000, 10);
        assert!(outbox.send_singly(single) && !outbox.send_singly(single));
        outbox.clear();
        for to in [single, single, other, other] {
            outbox.push(SocketId(0), to, &[0; 100]);
        }
        let sends = outbox.trains().iter().map(|train| (train.to, train.range.len()));
        assert!(sends.eq([(single, 100), (single, 100), (other, 200)]));
    }
}
