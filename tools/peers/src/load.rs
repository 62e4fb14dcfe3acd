//! The load generator that every peer faces: one publisher, three subscribers, and a meter on the relay's CPU.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{self, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use crate::tally::{Stamp, Tally, now_ns};

/// At full speed, long enough for heaps and buffers to reach their size, so that page faults are not counted.
const WARM_UP: Duration = Duration::from_millis(900);
const CONNECT_TIME: Duration = Duration::from_secs(20);
const PROBE_INTERVAL: Duration = Duration::from_millis(20);

/// How fast to publish.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Pace {
    /// As fast as the subscribers receive, with at most this many messages on their way.
    Window(u64),
    /// This many messages a second, each timed from when it was due.
    Rate(u64),
}

/// One measurement to make.
#[derive(Serialize, Deserialize)]
pub struct Workload {
    pub payload_bytes: usize,
    pub pace: Pace,
    pub seconds: f64,
    /// The processes whose CPU time is the cost of relaying.
    pub relay_pids: Vec<u32>,
}

/// What a measurement found, under the names that `bruit bench --json` uses.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Figures {
    pub msgs_per_s: f64,
    pub relay_cpu_ns_per_msg: f64,
    pub p50_us: f64,
    pub p99_us: f64,
}

pub(crate) trait Publisher {
    /// Whether the clients run on other threads, so that the publisher's may sleep.
    const OWN_THREADS: bool = false;

    async fn publish(&mut self, payload: &[u8]) -> Result<()>;

    /// Sends what `publish` has held back.
    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Runs `workload` through `publisher`. Fails unless every subscriber gets every message once.
pub(crate) async fn measure(
    workload: &Workload,
    publisher: impl Publisher,
    tally: &Tally,
) -> Result<Figures> {
    let mut source =
        Source { publisher, tally, payload: vec![b'x'; workload.payload_bytes], sent: 0 };
    source.probe().await?;
    source.run(workload.pace, WARM_UP, false).await?;

    let (sent_before, cpu_before, start) =
        (source.sent, cpu_time(&workload.relay_pids)?, Instant::now());
    source.run(workload.pace, Duration::from_secs_f64(workload.seconds), true).await?;
    let (cpu, elapsed) = (cpu_time(&workload.relay_pids)? - cpu_before, start.elapsed());
    tally.check(source.sent)?;

    let messages = (source.sent - sent_before) as f64;
    Ok(Figures {
        msgs_per_s: messages / elapsed.as_secs_f64(),
        relay_cpu_ns_per_msg: cpu.as_nanos() as f64 / messages,
        p50_us: tally.latency_us(0.5),
        p99_us: tally.latency_us(0.99),
    })
}

/// User and system time of all threads of the processes.
fn cpu_time(pids: &[u32]) -> Result<Duration> {
    let of = |pid| ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32))?.now();
    pids.iter().map(|&pid| Ok(Duration::from(of(pid)?))).sum()
}

struct Source<'a, P> {
    publisher: P,
    tally: &'a Tally,
    payload: Vec<u8>,
    sent: u64,
}

impl<P: Publisher> Source<'_, P> {
    /// Returns once subscriptions have spread far enough for a message to reach everyone.
    async fn probe(&mut self) -> Result<()> {
        let (start, mut sequence) = (Instant::now(), 0);
        while !self.tally.everyone_was_probed() {
            ensure!(start.elapsed() < CONNECT_TIME, "no message reached all the subscribers");
            sequence -= 1;
            self.publish(Stamp { sequence, due_ns: None }).await?;
            self.publisher.flush().await?;
            tokio::time::sleep(PROBE_INTERVAL).await;
        }
        Ok(())
    }

    /// Publishes for `duration`, then waits for the last delivery.
    async fn run(&mut self, pace: Pace, duration: Duration, timed: bool) -> Result<()> {
        match pace {
            Pace::Window(window) => self.saturate(window, duration).await?,
            Pace::Rate(rate) => self.keep_rate(rate, duration, timed).await?,
        }
        self.tally.reach(self.sent).await
    }

    /// Publishes half a window at a time, so that the relay always has a batch to work on.
    async fn saturate(&mut self, window: u64, duration: Duration) -> Result<()> {
        let (start, burst) = (Instant::now(), window / 2);
        while start.elapsed() < duration {
            self.tally.reach(self.sent.saturating_sub(burst)).await?;
            self.send(burst, None).await?;
        }
        Ok(())
    }

    /// Tokio's timer ticks in milliseconds, which would count as the peer's latency; a timerfd is exact.
    async fn keep_rate(&mut self, rate: u64, duration: Duration, timed: bool) -> Result<()> {
        let timer = TimerFd::new(timerfd::ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
        // SAFETY: the descriptor is borrowed from `timer`, which outlives `expiry` and never replaces it.
        let expiry = unsafe { AsyncFd::register(timer.as_fd()) }.map_err(std::io::Error::from)?;
        let start_ns = now_ns();
        for index in 1..=(duration.as_secs_f64() * rate as f64) as u64 {
            let due_ns = start_ns + index * 1_000_000_000 / rate;
            let due = Expiration::OneShot(TimeSpec::from(Duration::from_nanos(due_ns)));
            timer.set(due, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?;
            while now_ns() < due_ns {
                if P::OWN_THREADS {
                    timer.wait()?;
                } else {
                    expiry.readable().await?.clear_ready();
                }
            }
            self.send(1, timed.then_some(due_ns)).await?;
        }
        Ok(())
    }

    async fn send(&mut self, count: u64, due_ns: Option<u64>) -> Result<()> {
        for _ in 0..count {
            self.sent += 1;
            self.publish(Stamp { sequence: self.sent as i64, due_ns }).await?;
        }
        self.publisher.flush().await
    }

    async fn publish(&mut self, stamp: Stamp) -> Result<()> {
        stamp.write(&mut self.payload);
        self.publisher.publish(&self.payload).await
    }
}
