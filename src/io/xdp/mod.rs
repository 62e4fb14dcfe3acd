//! The AF_XDP backend: UDP that crosses one interface bypasses the kernel's network stack.
//!
//! It sits on top of a socket backend, which keeps TCP, does the sleeping, and carries every
//! datagram that the bypass does not. So whatever is in doubt is left to the kernel, and still works.

mod attach;
mod bpf;
mod echo;
mod filter;
mod frame;
mod handover;
mod interface;
mod mode;
mod netlink;
mod queue;
mod quota;
mod raw_port;
mod ring;
mod routes;
mod stall;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use self::attach::Attachment;
pub(super) use self::attach::attach;
use self::frame::{Flaw, LINK_HEADER_BYTES, Path};
use self::handover::{Handover, Target};
pub use self::interface::Interface;
pub use self::mode::ZeroCopyObstacle;
use self::queue::Queue;
pub(crate) use self::raw_port::RawPort;
use self::routes::{Neighbour, Tables};
use super::address::canonical;
use super::control::Control;
use super::driver::{Core, Engine, Handler, XdpDescription};
use super::udp::{self, Arrival};
use super::{Backend, BypassStats, Description, Error, Stats, Train, Udp};

/// How soon to try again when the device has not taken every frame, and when it has stopped.
const BACKLOG_RETRY: Duration = Duration::from_micros(100);
const STALL_RETRY: Duration = Duration::from_millis(100);

pub(super) fn unavailable(reason: impl Into<String>, fix: impl Into<String>) -> Error {
    Error::Unavailable { backend: Backend::Xdp, reason: reason.into(), fix: fix.into() }
}

/// One shard's part of an attachment.
pub(super) struct Share {
    shard: usize,
    /// It receives on all, and sends on the first.
    queues: Vec<Queue>,
    handover: Handover,
    attachment: Arc<Attachment>,
}

impl Share {
    /// The descriptors that must end a sleep.
    pub fn bells(&self) -> impl Iterator<Item = RawFd> {
        self.queues.iter().map(|queue| queue.socket.as_raw_fd())
    }
}

pub(super) struct Xdp {
    sockets: Box<dyn Engine>,
    share: Share,
    tables: Tables,
    /// The turn's trains that go through sockets.
    detours: Vec<Train>,
    stats: BypassStats,
}

impl Xdp {
    pub fn new(share: Share, sockets: Box<dyn Engine>) -> Self {
        let detours = Vec::with_capacity(udp::PLANNED_SENDS);
        Self { sockets, share, tables: Tables::default(), detours, stats: BypassStats::default() }
    }

    /// Sends the trains that can bypass the kernel, and lists the others in `detours`.
    fn send_frames(&mut self, core: &mut Core, trains: &[Train], bytes: &[u8]) {
        self.detours.clear();
        let Some(queue) = self.share.queues.first_mut() else {
            return self.detours.extend_from_slice(trains);
        };
        self.share.attachment.watcher.update(&mut self.tables);
        let (was_stalled, stats) = (queue.is_stalled(), &mut core.stats);
        for (index, train) in trains.iter().enumerate() {
            let longest = queue.longest_frame - LINK_HEADER_BYTES;
            let Some((path, neighbour)) = find_path(&self.tables, &core.sockets, train, longest)
            else {
                self.detours.push(train.clone());
                continue;
            };
            let count = train.datagram_count();
            if queue.idle_frames() < count as usize {
                stats.drops.send_buffer_full += queue.flush();
            }
            if queue.is_stalled()
                || queue.idle_frames() < count as usize
                || neighbour.needs_confirming()
            {
                // Frames leave first, so the rest must follow this train or they would overtake it.
                self.detours.extend_from_slice(&trains[index..]);
                break;
            }
            for payload in bytes[train.range.clone()].chunks(train.segment_size) {
                queue.push(|frame| path.write(payload, frame));
            }
            self.stats.traffic.datagrams_sent += count;
            stats.traffic.datagrams_sent += count;
            stats.traffic.trains_sent += 1;
            stats.traffic.datagram_bytes_sent += train.range.len() as u64;
        }
        stats.drops.send_buffer_full += queue.flush();
        if queue.is_stalled() && !was_stalled {
            self.stats.traffic.send_stalls += 1;
        }
        // A driver that keeps failing and recovering must not flood the log.
        if queue.is_stalled() && !was_stalled && self.stats.traffic.send_stalls.is_power_of_two() {
            let interface = &self.share.attachment.description.interface;
            tracing::warn!(
                interface,
                "AF_XDP has stopped sending; using sockets until it recovers"
            );
        }
    }
}

/// The headers for `train`, if its IP packets can leave as frames of up to `longest` bytes.
#[inline]
fn find_path<'a>(
    tables: &'a Tables,
    sockets: &[Udp],
    train: &Train,
    longest: usize,
) -> Option<(Path, &'a Neighbour)> {
    let (socket, to) = (sockets.get(usize::from(train.socket.0))?, canonical(train.to));
    let (route, neighbour) = tables.next_hop(to.ip())?;
    let bound = socket.local_addr();
    let source = match bound.ip() {
        ip if ip.is_unspecified() && (ip.is_ipv6() || to.is_ipv4()) => {
            socket.source_for(to).or(route.source)?
        }
        ip => ip,
    };
    let from = SocketAddr::new(source, bound.port());
    let path = Path { macs: [neighbour.mac, route.mac], vlan: route.vlan, from, to };
    let fits = path.packet_len(train.segment_size) <= route.mtu.min(longest);
    let sound = from.is_ipv4() == to.is_ipv4()
        && !source.is_loopback()
        && to.port() != 0
        && !is_link_local(to);
    (fits && sound).then_some((path, neighbour))
}

fn is_link_local(address: SocketAddr) -> bool {
    matches!(address, SocketAddr::V6(address) if address.ip().is_unicast_link_local())
}

impl Engine for Xdp {
    fn wait(
        &mut self,
        core: &mut Core,
        trains: &[Train],
        bytes: &[u8],
        timeout: Duration,
    ) -> io::Result<()> {
        self.send_frames(core, trains, bytes);
        let Share { queues, handover, attachment, .. } = &self.share;
        let busy_poll = attachment.description.busy_poll && !queues.is_empty();
        queues.iter().for_each(|queue| queue.prompt_receive(busy_poll));
        let limit = match queues.first() {
            _ if busy_poll || handover.has_input() || queues.iter().any(Queue::has_input) => {
                Duration::ZERO
            }
            Some(queue) if queue.is_stalled() => STALL_RETRY,
            Some(queue) if queue.has_backlog() => BACKLOG_RETRY,
            _ => timeout,
        };
        self.sockets.wait(core, &self.detours, bytes, timeout.min(limit))
    }

    fn send(&mut self, core: &mut Core, trains: &[Train], bytes: &[u8]) -> io::Result<()> {
        self.send_frames(core, trains, bytes);
        self.sockets.send(core, &self.detours, bytes)
    }

    fn dispatch(&mut self, core: &mut Core, handler: &mut Handler<'_>) {
        let Self { share: Share { shard: here, queues, handover, attachment }, stats, .. } = self;
        let mut deliver = |Target { socket, mut from, local }, bytes: &mut [u8]| {
            if let (true, SocketAddr::V6(from)) = (is_link_local(from), &mut from) {
                from.set_scope_id(attachment.interface);
            }
            let control = Control { segment_size: None, local: Some(local) };
            let arrival = Arrival { socket, from, control, truncated: false, bytes };
            arrival.deliver(core, handler);
        };
        for queue in queues {
            queue.receive(|frame| {
                let frame::Datagram { from, to, payload } = match frame::parse(frame) {
                    Ok(datagram) => datagram,
                    Err(Flaw::Malformed) => return stats.drops.malformed += 1,
                    Err(Flaw::Checksum) => return stats.drops.bad_checksum += 1,
                    Err(Flaw::Source) => return stats.drops.impossible_source += 1,
                };
                let Some(port) = attachment.ports.iter().find(|port| port.takes(to)) else {
                    return stats.drops.malformed += 1;
                };
                stats.traffic.datagrams_received += 1;
                let frame = &mut frame[..payload.end];
                let (shard, socket) =
                    port.choose(frame.get(payload.start).copied().unwrap_or(0), *here);
                let target = Target { socket, from, local: to.ip() };
                if shard == *here {
                    deliver(target, &mut frame[payload]);
                } else if handover.send(shard, target, frame, payload.start) {
                    stats.traffic.handed_over += 1;
                } else {
                    stats.drops.handover_full += 1;
                }
            });
        }
        handover.wake();
        handover.receive(deliver);
        self.sockets.dispatch(core, handler);
    }

    fn add_stats(&self, stats: &mut Stats) {
        let Share { shard, queues, attachment, .. } = &self.share;
        stats.drops.receive_buffer_full += queues.iter().map(Queue::kernel_drops).sum::<u64>();
        // The program counts for the whole node, and shards' counters are added up.
        let passes = if *shard == 0 { attachment.filter.passes() } else { Default::default() };
        stats.xdp = Some(BypassStats { passes, ..self.stats.clone() });
    }

    fn add_description(&self, description: &mut Description) {
        description.backend = Backend::Xdp;
        description.xdp = Some(self.share.attachment.description.clone());
    }
}
