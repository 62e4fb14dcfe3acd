//! The floor: a relay that only receives the payloads in datagrams, opens each once, and seals and
//! sends it three times. It runs on the same backend, and knows no protocol.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::peers::{OUTBOX_BYTES, OUTBOX_TRAINS, SINKS};
use crate::bench::process::{Relay, tethered};
use crate::bench::progress::Progress;
use crate::bench::schedule::{Latency, Schedule, now};
use crate::bench::wire::Wire;
use crate::gossip::Cipher;
use crate::gossip::link::aead::{KEY_LEN, Key, Nonce};
use crate::gossip::link::packet::{HEADER_LEN, TAG_LEN};
use crate::io::{self, Backend, Event, Outbox, Setup, Spin, socket};
use crate::settings::Value;
use crate::time::Tick;

/// What is sent in one turn when the pace is free.
const BATCH_BYTES: usize = 256 << 10;
/// How long a datagram may be missing before it is written off.
const PATIENCE: Duration = Duration::from_millis(50);

/// The traffic to copy.
pub struct Datagrams {
    pub size: usize,
    pub per_message: f64,
    /// Datagrams in a batch, and batches a second. `None` for as fast as they go.
    pub pace: Option<(u64, u64)>,
}

/// The contents are zeros, so one key and one nonce give nothing away, and cost what any would.
const KEY: [u8; KEY_LEN] = [0; _];
const NONCE: Nonce = [0; _];

/// Seals the plain body of the packet `from` into `to`, which is as long.
#[inline]
fn seal(key: &Key, from: &[u8], to: &mut [u8]) {
    let (head, body) = to.split_at_mut(HEADER_LEN);
    head.copy_from_slice(&from[..HEADER_LEN]);
    key.seal_from(NONCE, &from[HEADER_LEN..from.len() - TAG_LEN], body);
}

/// The floor's process.
#[derive(Debug, clap::Args)]
pub struct Reflector {
    #[arg(long, value_parser = Backend::parse)]
    io: Backend,
    #[arg(long, value_parser = Cipher::parse)]
    cipher: Cipher,
    #[arg(long, default_value = "off", value_parser = Spin::parse)]
    spin: Spin,
    #[arg(long)]
    interface: Option<String>,
    listen: SocketAddr,
    sinks: Vec<SocketAddr>,
}

impl Reflector {
    pub fn run(self) -> Result<()> {
        let Self { io, spin, interface, .. } = self;
        let config = io::Config { io, spin, interface, ..io::Config::default() };
        let port = socket::listen(self.listen, 1, &config)?;
        let mut setups = [Setup::new(&config)?];
        port.udp.into_iter().for_each(|udp| _ = setups[0].add_udp(udp));
        io::prepare(&mut setups)?;
        let [setup] = setups;
        let (mut driver, mut outbox, key) =
            (setup.start()?, Outbox::new(OUTBOX_BYTES, OUTBOX_TRAINS), Key::new(self.cipher, &KEY));
        eprintln!("floor INFO started listen={}", port.address);
        loop {
            driver.wait(&mut outbox, Duration::from_secs(1))?;
            driver.dispatch(|event, _| {
                let Event::Datagrams { socket, segment_size, bytes, .. } = event else { return };
                for datagram in bytes.chunks_mut(segment_size) {
                    let Some((_, body)) = datagram.split_at_mut_checked(HEADER_LEN) else {
                        return;
                    };
                    if key.open(NONCE, body).is_none() {
                        return;
                    }
                }
                for sink in &self.sinks {
                    for datagram in bytes.chunks(segment_size) {
                        if let Some(room) = outbox.reserve(datagram.len()) {
                            seal(&key, datagram, room);
                            outbox.commit(socket, *sink, datagram.len());
                        }
                    }
                }
            });
        }
    }
}

/// What the floor took for the same payloads.
pub struct Floor {
    /// CPU time for each message, in nanoseconds.
    pub cost: f64,
    pub latency: Latency,
    /// The share of its copies that never came. They are not counted as work done.
    pub lost: f64,
}

pub fn measure(
    (wire, config): (&Wire, &io::Config),
    cpu: usize,
    cipher: Cipher,
    datagrams: &Datagrams,
    duration: Duration,
) -> Result<Floor> {
    let mut setup = Setup::new(config)?;
    let bruit = std::env::current_exe()?;
    let mut command = tethered(&bruit, &[cpu], &bruit);
    command
        .args(["bench", "relay-floor", &format!("--cipher={cipher}")])
        .args(wire.node_flags())
        .arg(SocketAddr::new(wire.node_ip, 0).to_string());
    let source = socket::dial(wire.load_ip, config)?;
    let window = (source.receive_buffer().min(4 * BATCH_BYTES) / datagrams.size.max(1024)) as u64;
    let source = setup.add_udp(source);
    for _ in 0..SINKS {
        let sink = socket::dial(wire.load_ip, config)?;
        command.arg(sink.local_addr().to_string());
        setup.add_udp(sink);
    }
    let floor = wire.at_node(|| Relay::spawn(&mut command))?;
    let to = floor.address("listen")?;
    let (mut driver, mut outbox) = (setup.start()?, Outbox::new(OUTBOX_BYTES, OUTBOX_TRAINS));
    let mut datagram = vec![0; datagrams.size];
    seal(&Key::new(cipher, &KEY), &vec![0; datagrams.size], &mut datagram);

    let (batch, rate) = datagrams
        .pace
        .map_or(((BATCH_BYTES / datagrams.size) as u64, None), |(batch, rate)| (batch, Some(rate)));
    let batch = batch.min(window / 2).max(1);
    let mut run = |duration| -> Result<Floor> {
        let (mut time, cpu_before) = (now(), floor.process.cpu_time()?);
        let mut schedule = Schedule::new(time, duration, rate);
        let (mut underway, mut copies, mut heard_at) = (0, 0, time);
        let (mut sent, mut latency) = (0, Latency::default());
        while !schedule.is_over(time) || underway > 0 {
            let has_room =
                !schedule.is_over(time) && underway + batch * SINKS as u64 <= window * SINKS as u64;
            if let Some(due) = schedule.due(time).filter(|_| has_room) {
                schedule.advance();
                // The header is passed on as it is.
                datagram[..8].copy_from_slice(&due.as_nanos().to_le_bytes());
                let pushed = (0..batch).filter(|_| outbox.push(source, to, &datagram)).count();
                let expected = (pushed * SINKS) as u64;
                (underway, sent, heard_at) = (underway + expected, sent + expected, time);
            }
            driver
                .wait(&mut outbox, if has_room { schedule.next_time() - time } else { PATIENCE })?;
            time = now();
            driver.dispatch(|event, _| {
                if let Event::Datagrams { segment_size, bytes, .. } = event {
                    if let Some(due) = bytes.first_chunk() {
                        latency.record(Tick::from_nanos(u64::from_le_bytes(*due)), time);
                    }
                    let count = bytes.len().div_ceil(segment_size) as u64;
                    (underway, copies, heard_at) =
                        (underway.saturating_sub(count), copies + count, time);
                }
            });
            if time - heard_at > PATIENCE {
                underway = 0;
            }
        }
        let cpu = (floor.process.cpu_time()? - cpu_before).as_nanos() as f64;
        let cost = cpu / (copies as f64 / SINKS as f64) * datagrams.per_message;
        Ok(Floor { cost, latency, lost: sent.saturating_sub(copies) as f64 / sent as f64 })
    };
    let _progress = Progress::start("measuring the floor", duration + duration / 10);
    run(duration / 10)?;
    let measured = run(duration)?;
    ensure!(
        measured.cost.is_finite() || !datagrams.per_message.is_finite(),
        "nothing came back from the floor"
    );
    Ok(measured)
}
