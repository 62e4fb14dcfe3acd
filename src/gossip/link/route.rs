//! The ways by which a packet reaches a peer, and the TCP connections behind one of them.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::time::Duration;

use super::LinkId;
use super::packet::MAX_SIZE;
use crate::gossip::{StreamCommand, StreamKey};
use crate::io::{Outbox, SocketId};
use crate::time::Tick;

const LENGTH_LEN: usize = 2;
/// Inbound connections that have not yet shown a key.
const MAX_STRANGERS: usize = 512;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(5);
/// Handshake packets that wait for the next turn.
const MAX_LOOSE: usize = 1024;

/// The UDP sockets through which a lane dials.
#[derive(Clone, Copy, Debug)]
pub struct Sockets {
    /// The lane's own socket for dialling over IPv4.
    pub dial_v4: Option<SocketId>,
    /// The lane's own socket for dialling over IPv6.
    pub dial_v6: Option<SocketId>,
}

impl Sockets {
    pub(super) fn route_to(&self, to: SocketAddr) -> Option<Route> {
        if to.is_ipv4() { self.dial_v4 } else { self.dial_v6 }.map(|socket| Route::Udp(socket, to))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Udp(SocketId, SocketAddr),
    Tcp(StreamKey),
}

/// Where one link's packets are written.
pub enum Sink<'a> {
    Udp(&'a mut Outbox, SocketId, SocketAddr),
    Tcp(&'a mut Vec<u8>),
}

impl Sink<'_> {
    /// Stops trains to the peer's address, on every lane of the shard. Returns whether that is new.
    pub fn send_singly(&mut self) -> bool {
        match self {
            Self::Udp(outbox, _, to) => outbox.send_singly(*to),
            Self::Tcp(_) => false,
        }
    }

    /// Has `write` fill at most `size` bytes and return their number. Returns false when full.
    #[inline]
    pub fn write(&mut self, size: usize, write: impl FnOnce(&mut [u8]) -> usize) -> bool {
        match self {
            Self::Udp(outbox, socket, to) => {
                let Some(room) = outbox.reserve(size) else { return false };
                let len = write(room);
                if len > 0 {
                    outbox.commit(*socket, *to, len);
                }
            }
            Self::Tcp(output) => {
                let start = output.len();
                output.resize(start + LENGTH_LEN + size, 0);
                let len = write(&mut output[start + LENGTH_LEN..]);
                output[start..][..LENGTH_LEN].copy_from_slice(&(len as u16).to_le_bytes());
                output.truncate(if len > 0 { start + LENGTH_LEN + len } else { start });
            }
        }
        true
    }
}

/// A TCP connection. The dialler opens with the lane byte; then each packet follows its length.
pub struct Connection {
    pub address: SocketAddr,
    pub link: Option<LinkId>,
    pub input: Vec<u8>,
    pub awaits_lane: bool,
    output: Vec<u8>,
    is_flush_queued: bool,
}

/// Splits the next packet off `input`, if all of it is there. `Err` means that no packet can follow.
pub fn next_packet<'a>(input: &mut &'a mut [u8]) -> Result<Option<&'a mut [u8]>, ()> {
    let Some(len) = input.first_chunk().map(|len| usize::from(u16::from_le_bytes(*len))) else {
        return Ok(None);
    };
    if len == 0 || len > MAX_SIZE {
        return Err(());
    }
    Ok(input.split_off_mut(..LENGTH_LEN + len).map(|packet| &mut packet[LENGTH_LEN..]))
}

enum Job {
    Connect(SocketAddr),
    Flush,
    Close(Vec<u8>),
}

/// A lane's TCP connections, and its packets that belong to no link.
#[derive(Default)]
pub struct Routes {
    connections: BTreeMap<StreamKey, Connection>,
    last_key: u64,
    strangers: VecDeque<(StreamKey, Tick)>,
    jobs: Vec<(StreamKey, Job)>,
    loose: VecDeque<(SocketId, SocketAddr, Vec<u8>)>,
}

impl Routes {
    fn insert(&mut self, address: SocketAddr, link: Option<LinkId>) -> StreamKey {
        self.last_key += 1;
        let (input, output, awaits_lane) = (Vec::new(), Vec::new(), link.is_none());
        let connection =
            Connection { address, link, input, output, awaits_lane, is_flush_queued: false };
        self.connections.insert(StreamKey(self.last_key), connection);
        StreamKey(self.last_key)
    }

    pub fn connect(&mut self, to: SocketAddr, link: LinkId) -> StreamKey {
        let key = self.insert(to, Some(link));
        self.jobs.push((key, Job::Connect(to)));
        key
    }

    /// Takes an inbound connection. When there are too many strangers the oldest goes, and `true`
    /// says so: a peer proves itself within a round trip, so idlers cannot lock it out.
    pub fn accept(&mut self, now: Tick, from: SocketAddr) -> (StreamKey, bool) {
        let is_crowded = self.strangers.len() >= MAX_STRANGERS && self.expire_oldest();
        let key = self.insert(from, None);
        self.strangers.push_back((key, now + STRANGER_TIMEOUT));
        (key, is_crowded)
    }

    fn expire_oldest(&mut self) -> bool {
        let oldest = self.strangers.pop_front().map(|(key, _)| key);
        let stranger =
            oldest.filter(|key| self.connections.get(key).is_some_and(|c| c.link.is_none()));
        stranger.and_then(|key| self.close(key)).is_some()
    }

    pub fn expire_strangers(&mut self, now: Tick) {
        while self.strangers.front().is_some_and(|(_, deadline)| *deadline <= now) {
            self.expire_oldest();
        }
    }

    pub fn get(&mut self, key: StreamKey) -> Option<&mut Connection> {
        self.connections.get_mut(&key)
    }

    pub fn address(&self, route: Route) -> Option<SocketAddr> {
        match route {
            Route::Udp(_, address) => Some(address),
            Route::Tcp(key) => self.connections.get(&key).map(|connection| connection.address),
        }
    }

    /// Forgets a connection that has ended, and returns its link.
    pub fn forget(&mut self, key: StreamKey) -> Option<LinkId> {
        self.connections.remove(&key)?.link
    }

    /// Ends a connection, and returns its link if it was open.
    pub fn close(&mut self, key: StreamKey) -> Option<Option<LinkId>> {
        let connection = self.connections.remove(&key)?;
        self.jobs.push((key, Job::Close(connection.output)));
        Some(connection.link)
    }

    pub fn output(&mut self, key: StreamKey) -> Option<&mut Vec<u8>> {
        let connection = self.connections.get_mut(&key)?;
        if !std::mem::replace(&mut connection.is_flush_queued, true) {
            self.jobs.push((key, Job::Flush));
        }
        Some(&mut connection.output)
    }

    #[inline]
    pub fn sink<'a>(&'a mut self, route: Route, outbox: &'a mut Outbox) -> Option<Sink<'a>> {
        match route {
            Route::Udp(socket, to) => Some(Sink::Udp(outbox, socket, to)),
            Route::Tcp(key) => self.output(key).map(Sink::Tcp),
        }
    }

    /// Queues an unsealed packet. Its sender repeats it if there was no room.
    pub fn send(&mut self, route: Route, packet: Vec<u8>) {
        match route {
            Route::Udp(socket, to) if self.loose.len() < MAX_LOOSE => {
                self.loose.push_back((socket, to, packet));
            }
            Route::Udp(..) => {}
            Route::Tcp(key) => {
                if let Some(output) = self.output(key) {
                    output.extend_from_slice(&(packet.len() as u16).to_le_bytes());
                    output.extend_from_slice(&packet);
                }
            }
        }
    }

    pub fn has_loose(&self) -> bool {
        !self.loose.is_empty()
    }

    /// Writes the unsealed packets that fit, and returns their bytes.
    pub fn flush_loose(&mut self, outbox: &mut Outbox) -> usize {
        let mut bytes = 0;
        while let Some(sent) =
            self.loose.pop_front_if(|(socket, to, packet)| outbox.push(*socket, *to, packet))
        {
            bytes += sent.2.len();
        }
        bytes
    }

    pub fn poll(&mut self, mut run: impl FnMut(StreamCommand<'_>)) {
        for (key, job) in self.jobs.drain(..) {
            match (job, self.connections.get_mut(&key)) {
                (Job::Connect(to), _) => run(StreamCommand::Connect(key, to)),
                (Job::Flush, Some(connection)) => {
                    connection.is_flush_queued = false;
                    if !connection.output.is_empty() {
                        run(StreamCommand::Write(key, &mut connection.output));
                        connection.output.clear();
                    }
                }
                (Job::Flush, None) => {}
                (Job::Close(mut output), _) => {
                    if !output.is_empty() {
                        run(StreamCommand::Write(key, &mut output));
                    }
                    run(StreamCommand::Close(key));
                }
            }
        }
    }
}
