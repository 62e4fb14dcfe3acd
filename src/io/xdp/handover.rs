//! Carries datagrams from the shard whose queue they reached to the shard that they are for.

use std::net::{IpAddr, SocketAddr};

use rtrb::{Consumer, Producer, RingBuffer};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::routes::bits;
use crate::io::buffers::TURN_BYTES;
use crate::io::{SocketId, Waker};

/// What all the rings into one shard hold together, unless that would make each too small.
const INBOX_BYTES: usize = 4 << 20;
const LONGEST_PAYLOAD: usize = 4096;

/// Goes before each payload. It is shorter than the headers that it is written over.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
    /// The sender's and this host's, IPv4-mapped if need be.
    ips: [[u8; 16]; 2],
    port: u16,
    socket: u16,
    len: u16,
}

/// Where a datagram came from, and what it reached.
#[derive(Clone, Copy)]
pub(super) struct Target {
    pub socket: SocketId,
    pub from: SocketAddr,
    pub local: IpAddr,
}

struct Outlet {
    ring: Producer<u8>,
    waker: Waker,
    used: bool,
}

/// One shard's ends of the rings.
pub(super) struct Handover {
    /// By shard.
    outlets: Vec<Option<Outlet>>,
    inlets: Vec<Consumer<u8>>,
    payload: Box<[u8; LONGEST_PAYLOAD]>,
}

impl Handover {
    /// Joins each of the first `senders` shards to every other shard.
    pub fn mesh(wakers: &[Waker], senders: usize) -> Vec<Self> {
        let blank = |_| Self { outlets: Vec::new(), inlets: Vec::new(), payload: Box::new([0; _]) };
        let mut ends: Vec<Self> = wakers.iter().map(blank).collect();
        for sender in 0..senders {
            for (receiver, waker) in wakers.iter().enumerate() {
                let outlet = (receiver != sender).then(|| {
                    let (ring, inlet) = RingBuffer::new((INBOX_BYTES / senders).max(TURN_BYTES));
                    ends[receiver].inlets.push(inlet);
                    Outlet { ring, waker: waker.clone(), used: false }
                });
                ends[sender].outlets.push(outlet);
            }
        }
        ends
    }

    /// Copies `frame[start..]` to `shard`, spoiling what precedes it. Returns false if it is full.
    #[inline]
    pub fn send(&mut self, shard: usize, target: Target, frame: &mut [u8], start: usize) -> bool {
        let Some(outlet) = &mut self.outlets[shard] else { return false };
        let label = Label {
            ips: [target.from.ip(), target.local].map(|ip| bits(ip).to_be_bytes()),
            port: target.from.port(),
            socket: target.socket.0,
            len: (frame.len() - start) as u16,
        };
        let parcel = &mut frame[start - size_of::<Label>()..];
        parcel[..size_of::<Label>()].copy_from_slice(label.as_bytes());
        outlet.used = true;
        outlet.ring.push_entire_slice(parcel).is_ok()
    }

    /// Wakes the shards that have been sent something.
    pub fn wake(&mut self) {
        for outlet in self.outlets.iter_mut().flatten() {
            if std::mem::take(&mut outlet.used) {
                outlet.waker.wake();
            }
        }
    }

    pub fn has_input(&self) -> bool {
        self.inlets.iter().any(|inlet| !inlet.is_empty())
    }

    /// Lends `visit` one turn's worth of what other shards have sent.
    pub fn receive(&mut self, mut visit: impl FnMut(Target, &mut [u8])) {
        let share = TURN_BYTES / self.inlets.len().max(1);
        for inlet in &mut self.inlets {
            let (mut label, mut bytes) = (Label::new_zeroed(), 0);
            while bytes < share && inlet.pop_entire_slice(label.as_mut_bytes()).is_ok() {
                let payload = &mut self.payload[..label.len.into()];
                inlet.pop_entire_slice(payload).expect("a label is sent together with its payload");
                // A short datagram costs more than its bytes.
                bytes += payload.len().max(1024);
                let [from, local] = label.ips.map(|ip| IpAddr::from(ip).to_canonical());
                let (socket, from) = (SocketId(label.socket), SocketAddr::new(from, label.port));
                visit(Target { socket, from, local }, payload);
            }
        }
    }
}
