//! The simulated network: what happens to a packet between two hosts, and the agenda of arrivals.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use rand_chacha::ChaCha8Rng;

use crate::time::Tick;

/// Time moves in steps of this many nanoseconds, and all that falls into one step is one turn.
const STEP_NANOS: u64 = 100_000;
const FIRST_IP: u32 = Ipv4Addr::new(10, 0, 0, 1).to_bits();
pub const LISTEN_PORT: u16 = 7740;
pub const DIAL_PORT: u16 = 40_000;
/// The longest wait in a host's queue. What would wait longer is dropped.
const MAX_QUEUE: Duration = Duration::from_millis(50);

pub fn address(host: usize, port: u16) -> SocketAddr {
    (Ipv4Addr::from_bits(FIRST_IP + host as u32), port).into()
}

pub fn host_at(address: SocketAddr) -> Option<usize> {
    let SocketAddr::V4(address) = address else { return None };
    address.ip().to_bits().checked_sub(FIRST_IP).map(|host| host as usize)
}

/// What holds for all paths.
#[derive(Clone, Debug)]
pub struct Conditions {
    /// One way inside a cluster. Each pair of hosts has its own, from half of it to one and a half.
    pub latency: Duration,
    /// Added between clusters.
    pub wan_latency: Duration,
    /// The shares of datagrams that are lost, that come twice, and that come late.
    pub loss: f64,
    pub duplication: f64,
    pub reordering: f64,
    /// The most by which those come late.
    pub lateness: Duration,
}

impl Default for Conditions {
    fn default() -> Self {
        Self {
            latency: Duration::from_millis(1),
            wan_latency: Duration::from_millis(40),
            loss: 0.0,
            duplication: 0.0,
            reordering: 0.0,
            lateness: Duration::from_millis(5),
        }
    }
}

/// One direction of a host's connection to the network.
#[derive(Clone, Debug, Default)]
pub struct Line {
    /// Bytes a second, if it is limited.
    pub bandwidth: Option<u64>,
    pub drops_udp: bool,
    busy_until: Tick,
}

impl Line {
    /// When bytes that reach the line at `at` have passed it. Only datagrams overflow.
    fn pass(&mut self, at: Tick, len: usize, is_datagram: bool) -> Option<Tick> {
        if is_datagram && (self.drops_udp || self.busy_until - at > MAX_QUEUE) {
            return None;
        }
        let Some(bandwidth) = self.bandwidth else { return Some(at) };
        self.busy_until =
            self.busy_until.max(at) + Duration::from_secs_f64(len as f64 / bandwidth as f64);
        Some(self.busy_until)
    }
}

/// A host's place in the network.
#[derive(Clone, Debug, Default)]
pub struct Port {
    pub cluster: usize,
    /// Which side of a partition it is on.
    pub is_far_side: bool,
    pub up: Line,
    pub down: Line,
    /// Larger datagrams to or from it vanish without a word.
    pub max_datagram: Option<usize>,
}

#[derive(Default)]
pub struct Network {
    pub conditions: Conditions,
    pub ports: Vec<Port>,
    /// Whether traffic is cut that leaves the near side, and that leaves the far side.
    pub is_cut: [bool; 2],
}

impl Network {
    pub fn is_open(&self, from: usize, to: usize) -> bool {
        let is_far = self.ports[from].is_far_side;
        is_far == self.ports[to].is_far_side || !self.is_cut[usize::from(is_far)]
    }

    pub fn latency(&self, from: usize, to: usize) -> Duration {
        let pair = (from.min(to) as u64) << 32 | from.max(to) as u64;
        let spread = pair
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .swap_bytes()
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            >> 54;
        let local =
            Duration::from_nanos(self.conditions.latency.as_nanos() as u64 * (512 + spread) / 1024);
        if self.ports[from].cluster == self.ports[to].cluster {
            local
        } else {
            local + self.conditions.wan_latency
        }
    }

    fn travel(
        &mut self,
        now: Tick,
        from: usize,
        to: usize,
        len: usize,
        is_datagram: bool,
    ) -> Option<Tick> {
        let left_at =
            self.ports[from].up.pass(now, len, is_datagram).filter(|_| self.is_open(from, to))?;
        // A line is booked in the order of sending, so latency is added after both.
        Some(self.ports[to].down.pass(left_at, len, is_datagram)? + self.latency(from, to))
    }

    /// When the copies of a datagram arrive.
    pub fn send_datagram(
        &mut self,
        rng: &mut ChaCha8Rng,
        now: Tick,
        from: usize,
        to: usize,
        len: usize,
    ) -> [Option<Tick>; 2] {
        let is_too_large =
            |host: usize| self.ports[host].max_datagram.is_some_and(|most| len > most);
        let mut chance = |share: f64| share > 0.0 && rng.random_bool(share);
        if to >= self.ports.len() || is_too_large(from) || is_too_large(to) {
            return [None; 2];
        }
        let Conditions { loss, duplication, reordering, lateness, .. } = self.conditions;
        let arrival = self.travel(now, from, to, len, true).filter(|_| !chance(loss));
        let (is_late, is_doubled) = (chance(reordering), chance(duplication));
        let mut delayed = |at: Tick| at + lateness.mul_f64(rng.random());
        [
            arrival.map(|at| if is_late { delayed(at) } else { at }),
            arrival.filter(|_| is_doubled).map(&mut delayed),
        ]
    }

    /// When bytes on a TCP connection arrive. Loss shows as the delay of a retransmission.
    pub fn send_bytes(
        &mut self,
        rng: &mut ChaCha8Rng,
        now: Tick,
        from: usize,
        to: usize,
        len: usize,
    ) -> Option<Tick> {
        let arrival = self.travel(now, from, to, len, false)?;
        Some(if rng.random_bool(self.conditions.loss) {
            arrival + 3 * self.latency(from, to)
        } else {
            arrival
        })
    }
}

/// What happens to a host.
#[derive(Clone, Copy, Debug)]
pub enum Happening {
    Timer,
    Datagram {
        from: SocketAddr,
        to_port: u16,
    },
    /// On the TCP connection with this number, at its dialling end or at the other.
    Stream {
        connection: u32,
        is_dialler: bool,
        step: StreamStep,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum StreamStep {
    Opened,
    Bytes,
    Closed,
}

/// All that happens in one step of time.
#[derive(Default)]
pub struct Step {
    pub happenings: Vec<(u32, Happening, Range<u32>)>,
    pub bytes: Vec<u8>,
}

impl Step {
    pub fn push(&mut self, host: usize, happening: Happening, bytes: &[u8]) {
        let start = self.bytes.len() as u32;
        self.bytes.extend_from_slice(bytes);
        self.happenings.push((host as u32, happening, start..self.bytes.len() as u32));
    }
}

#[derive(Default)]
pub struct Agenda {
    steps: BTreeMap<u64, Step>,
    spare: Vec<Step>,
}

impl Agenda {
    /// Returns the time at which it will happen, which is always after `now`.
    pub fn add(
        &mut self,
        now: Tick,
        at: Tick,
        host: usize,
        happening: Happening,
        bytes: &[u8],
    ) -> Tick {
        let step = at.as_nanos().div_ceil(STEP_NANOS).max(now.as_nanos() / STEP_NANOS + 1);
        self.steps
            .entry(step)
            .or_insert_with(|| self.spare.pop().unwrap_or_default())
            .push(host, happening, bytes);
        Tick::from_nanos(step * STEP_NANOS)
    }

    pub fn take_next(&mut self, until: Tick) -> Option<(Tick, Step)> {
        let next =
            self.steps.first_entry().filter(|next| next.key() * STEP_NANOS <= until.as_nanos())?;
        Some((Tick::from_nanos(next.key() * STEP_NANOS), next.remove()))
    }

    /// Takes back a step's memory, unless a burst has made it large.
    pub fn recycle(&mut self, mut step: Step) {
        if step.bytes.capacity() <= 64 << 10 {
            step.happenings.clear();
            step.bytes.clear();
            self.spare.push(step);
        }
    }
}
