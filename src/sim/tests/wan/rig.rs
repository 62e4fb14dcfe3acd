//! Two nodes with a stock host's sockets, of any number of lanes, at the ends of one line.

use std::collections::BTreeMap;
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::cubic::Cubic;
use crate::gossip::{
    ClusterKey, Config, Delivery, Identity, Keys, Lane, LaneCounters, Message, Producer, Profile,
    Sockets,
};
use crate::io::{Outbox, SocketId};
use crate::sim::Line;
use crate::sim::network::{LISTEN_PORT, address};
use crate::time::Tick;

const STEP: Duration = Duration::from_micros(250);
const PAYLOAD: usize = 1000;
/// The IP and UDP headers.
const HEADERS: usize = 28;
const SOCKET: SocketId = SocketId(0);

pub struct Rig {
    now: Tick,
    rng: ChaCha8Rng,
    /// The publisher's lanes, and the subscriber's.
    nodes: [Vec<Lane>; 2],
    /// The line from each of them.
    pub lines: [Line; 2],
    pub rivals: Vec<Cubic>,
    in_transit: BTreeMap<(Tick, u64), (usize, Vec<u8>)>,
    sent: u64,
    outbox: Outbox,
}

/// What one spell of load achieved.
#[derive(Debug)]
pub struct Spell {
    /// Of payloads, and of the rivals together.
    pub mbit: f64,
    pub rival_mbit: f64,
    /// The 99th percentiles of the messages' delay and of the line's queue.
    pub latency: Duration,
    pub queue: Duration,
}

fn p99(mut samples: Vec<Duration>) -> Duration {
    samples.sort_unstable();
    samples.get(samples.len() * 99 / 100).copied().unwrap_or_default()
}

impl Rig {
    pub fn new(line: Line, config: &Config) -> Self {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let keys = Keys {
            cluster: [ClusterKey::from_secret(rng.random())].into_iter().collect(),
            ..Keys::default()
        };
        let nodes = [0, 1].map(|host| {
            let identity = Identity::from_secret(rng.random());
            let mut profile = Profile::new(identity, config.clone(), address(host, LISTEN_PORT));
            profile.receive_buffer = 208 << 10;
            let sockets = Sockets { dial_v4: Some(SOCKET), dial_v6: None };
            let start = |index| {
                let mut lane = Lane::new(
                    index,
                    profile.clone(),
                    keys.clone(),
                    sockets,
                    rng.random(),
                    Tick::ZERO,
                );
                lane.set_seeds(Tick::ZERO, &[address(0, LISTEN_PORT)][..host], false);
                lane
            };
            (0..config.lanes).map(start).collect()
        });
        let mut rig = Self {
            now: Tick::ZERO,
            rng,
            nodes,
            lines: [line.clone(), line],
            rivals: Vec::new(),
            in_transit: BTreeMap::new(),
            sent: 0,
            outbox: Outbox::new(2 << 20, 1024),
        };
        rig.run(Some(0), Duration::from_secs(2));
        rig
    }

    /// The sum of a counter over the publisher's lanes.
    pub fn count(&self, read: impl Fn(&LaneCounters) -> u64) -> u64 {
        self.nodes[0].iter().map(|lane| read(lane.counters())).sum()
    }

    /// Publishes `rate` messages a second on the lanes in turn, or on each all that it takes.
    pub fn run(&mut self, rate: Option<u64>, duration: Duration) -> Spell {
        let rivals = |rig: &Self| rig.rivals.iter().map(|rival| rival.delivered).sum::<usize>();
        let (start, rivals_before) = (self.now, rivals(self));
        let (mut published, mut latencies, mut queues) = (0, Vec::new(), Vec::new());
        while self.now < start + duration {
            self.now += STEP;
            let (now, lanes) = (self.now, &mut self.nodes[0]);
            let publish = |lane: &mut Lane, due: Tick| {
                let mut payload = [0; PAYLOAD];
                payload[..8].copy_from_slice(&due.as_nanos().to_le_bytes());
                lane.publish(now, &mut Producer::default(), &Message::new("a", &payload)).is_ok()
            };
            match rate {
                None => lanes.iter_mut().for_each(|lane| _ = (0..32).all(|_| publish(lane, now))),
                Some(rate) => {
                    while let Some(nanos) = (published * 1_000_000_000u64).checked_div(rate)
                        && let (due, lane) =
                            (start + Duration::from_nanos(nanos), published as usize % lanes.len())
                        && due <= now
                        && publish(&mut lanes[lane], due)
                    {
                        published += 1;
                    }
                }
            }
            self.step(&mut latencies);
            queues.push(self.lines[0].queue(now));
        }
        let mbit = |bytes: usize| bytes as f64 * 8e-6 / duration.as_secs_f64();
        Spell {
            mbit: mbit(latencies.len() * PAYLOAD),
            rival_mbit: mbit(rivals(self) - rivals_before),
            latency: p99(latencies),
            queue: p99(queues),
        }
    }

    fn step(&mut self, latencies: &mut Vec<Duration>) {
        let now = self.now;
        while let Some(entry) = self.in_transit.first_entry().filter(|entry| entry.key().0 <= now) {
            let (from, mut datagram) = entry.remove();
            let lane = &mut self.nodes[1 - from][usize::from(datagram[0])];
            lane.handle_datagram(now, SOCKET, address(from, LISTEN_PORT), &mut datagram);
        }
        for (host, lanes) in self.nodes.iter_mut().enumerate() {
            for lane in lanes {
                if lane.poll_timeout() <= now {
                    lane.handle_timeout(now);
                }
                lane.poll_deliveries(now, |delivery| {
                    let Delivery::Run(run) = delivery else { panic!("{delivery:?}") };
                    let due = |message: Message<'_>| {
                        u64::from_le_bytes(*message.payload.first_chunk().unwrap())
                    };
                    latencies
                        .extend(run.messages().map(|message| now - Tick::from_nanos(due(message))));
                    true
                });
                lane.poll_transmit(now, &mut self.outbox);
                while lane.poll_event().is_some() {}
            }
            for (_, datagram) in self.outbox.datagrams() {
                if let Some(at) =
                    self.lines[host].carry(&mut self.rng, now, datagram.len() + HEADERS)
                {
                    self.sent += 1;
                    self.in_transit.insert((at, self.sent), (host, datagram.to_vec()));
                }
            }
            self.outbox.clear();
        }
        self.rivals.iter_mut().for_each(|rival| rival.run(&mut self.rng, now, &mut self.lines[0]));
    }
}
