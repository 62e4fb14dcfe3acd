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

/// One direction of a line: a queue, a rate, and then delay, loss and reordering.
#[derive(Clone, Debug)]
pub struct Line {
    /// Bytes a second, if it is limited.
    pub bandwidth: Option<u64>,
    /// The longest wait in its queue. A packet that would wait longer is dropped.
    pub buffer: Duration,
    pub delay: Duration,
    /// The share of packets that are lost, and how many go in a row on average.
    pub loss: f64,
    pub burst: f64,
    /// The share of packets that come late, and the most by which they do.
    pub reordering: f64,
    pub lateness: Duration,
    pub drops_udp: bool,
    pub state: LineState,
}

/// What a line remembers of the packets before.
#[derive(Clone, Debug, Default)]
pub struct LineState {
    busy_until: Tick,
    is_losing: bool,
}

impl Default for Line {
    fn default() -> Self {
        Self {
            bandwidth: None,
            buffer: Duration::from_millis(50),
            delay: Duration::ZERO,
            loss: 0.0,
            burst: 1.0,
            reordering: 0.0,
            lateness: Duration::ZERO,
            drops_udp: false,
            state: LineState::default(),
        }
    }
}

impl Line {
    /// How long a packet that came at `at` would wait.
    pub fn queue(&self, at: Tick) -> Duration {
        self.state.busy_until - at
    }

    /// When a packet that reaches the line at `at` arrives, if it does.
    pub fn carry(&mut self, rng: &mut impl RngExt, at: Tick, len: usize) -> Option<Tick> {
        if self.drops_udp || self.queue(at) > self.buffer {
            return None;
        }
        let arrival = self.carry_reliably(at, len);
        let mut chance = |share: f64| share > 0.0 && rng.random_bool(share.min(1.0));
        // Gilbert's model: the chance of a loss depends on whether the packet before was lost.
        self.state.is_losing = chance(match self.state.is_losing {
            _ if self.burst <= 1.0 || self.loss <= 0.0 => self.loss,
            true => 1.0 - 1.0 / self.burst,
            false => self.loss / (1.0 - self.loss) / self.burst,
        });
        let lateness = if chance(self.reordering) {
            self.lateness.mul_f64(rng.random())
        } else {
            Duration::ZERO
        };
        (!self.state.is_losing).then_some(arrival + lateness)
    }

    /// When bytes arrive that are never dropped, as on a connection.
    fn carry_reliably(&mut self, at: Tick, len: usize) -> Tick {
        let Some(bandwidth) = self.bandwidth else { return at + self.delay };
        self.state.busy_until =
            self.state.busy_until.max(at) + Duration::from_secs_f64(len as f64 / bandwidth as f64);
        self.state.busy_until + self.delay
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
        mut carry: impl FnMut(&mut Line, Tick) -> Option<Tick>,
    ) -> Option<Tick> {
        let left_at = carry(&mut self.ports[from].up, now).filter(|_| self.is_open(from, to))?;
        // A line is booked in the order of sending, so latency is added after both.
        Some(carry(&mut self.ports[to].down, left_at)? + self.latency(from, to))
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
        if to >= self.ports.len() || is_too_large(from) || is_too_large(to) {
            return [None; 2];
        }
        let Conditions { loss, duplication, reordering, lateness, .. } = self.conditions;
        let mut core = Line { loss, reordering, lateness, ..Line::default() };
        let arrival = self.travel(now, from, to, |line, at| line.carry(rng, at, len));
        let arrival = arrival.and_then(|at| core.carry(rng, at, len));
        let is_doubled = duplication > 0.0 && rng.random_bool(duplication);
        [arrival, arrival.filter(|_| is_doubled).map(|at| at + lateness.mul_f64(rng.random()))]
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
        let arrival = self.travel(now, from, to, |line, at| Some(line.carry_reliably(at, len)))?;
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
