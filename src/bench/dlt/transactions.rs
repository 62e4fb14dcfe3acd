//! One peer offers transactions, and three others count what the relay passes on.

use std::hint::black_box;
use std::io::Write;
use std::os::fd::AsFd;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use sha2::{Digest, Sha256};

use super::link::Link;
use super::{Args, cpu_time_of, nanos_each};
use crate::bench::check::Tally;
use crate::bench::process::Relay;
use crate::bench::progress::Progress;
use crate::bench::report::Report;
use crate::bench::schedule::{Latency, Schedule, now};
use crate::dlt::forge::transfer;
use crate::dlt::wire::{BlockId, Frame, HEADER_LEN, kind};
use crate::time::Tick;

const RECEIVERS: usize = 3;
const BATCH_BYTES: usize = 128 << 10;
/// Without a rate, how far the sender may run ahead of the slowest receiver.
const WINDOW_BYTES: usize = 1 << 20;
/// How long to wait for what is still on its way before calling it lost.
const DRAIN: Duration = Duration::from_secs(2);
/// Expirations are spread over this many seconds, so that the mempool has to order them.
const EXPIRY_SPREAD: u64 = 600;
const HASHES_TIMED_BYTES: usize = 100 << 20;

/// Where the fields that vary lie in a transfer.
const EXPIRATION: usize = 6;
const AMOUNT: usize = 28;
/// The end of the memo, counted back from the end.
const AFTER_MEMO: usize = 67;

struct Receiver {
    link: Link,
    next: u64,
}

pub(super) fn measure(
    relay: &Relay,
    head: BlockId,
    args: &Args,
    report: &mut Report,
) -> Result<()> {
    let dial = || {
        let mut link = Link::dial(relay.address("dlt")?)?;
        // The answer to our hello shows that the relay now pushes to us.
        link.receive(|_| Ok(()))?;
        anyhow::Ok(Receiver { link, next: 0 })
    };
    let mut sender = dial()?.link;
    let mut receivers = (0..RECEIVERS).map(|_| dial()).collect::<Result<Vec<_>>>()?;
    let mut transaction = transfer(head, 0, 0, args.memo as usize);
    let stamp = transaction.len() - AFTER_MEMO - size_of::<u64>();
    let window = (WINDOW_BYTES / (HEADER_LEN + transaction.len())) as u64;

    let progress = Progress::start("transactions", args.common.duration);
    let (start, cpu_before) = (now(), relay.process.cpu_time()?);
    let mut schedule = Schedule::new(start, args.common.duration, args.common.rate);
    let (mut tally, mut latency, mut batch) = (Tally::default(), Latency::default(), Vec::new());
    let mut heard_at = start;
    loop {
        let (time, slowest) = (now(), receivers.iter().map(|it| it.next).min().unwrap_or(0));
        let is_over = schedule.is_over(time);
        if is_over && (slowest == schedule.sent() || time - heard_at > DRAIN) {
            break;
        }
        let soonest = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() + 60;
        batch.clear();
        let has_room = args.common.rate.is_some() || schedule.sent() - slowest < window;
        while let Some(due) = schedule.due(time).filter(|_| has_room && batch.len() < BATCH_BYTES) {
            let number = schedule.sent();
            let expiration = (soonest + number % EXPIRY_SPREAD) as u32;
            transaction[EXPIRATION..][..4].copy_from_slice(&expiration.to_le_bytes());
            transaction[AMOUNT..][..8].copy_from_slice(&number.to_le_bytes());
            transaction[stamp..][..8].copy_from_slice(&due.as_nanos().to_le_bytes());
            Frame { kind: kind::TRANSACTION, payload: &transaction }.write(&mut batch);
            schedule.advance();
        }
        sender.stream.write_all(&batch)?;

        let streams = receivers.iter().map(|it| it.link.stream.as_fd());
        let mut watched: Vec<_> = streams.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut watched, u8::from(batch.is_empty()))?;
        let ready: Vec<_> = watched.iter().map(|it| it.any().unwrap_or(true)).collect();
        for (Receiver { link, next }, _) in
            receivers.iter_mut().zip(ready).filter(|(_, ready)| *ready)
        {
            let time = now();
            link.receive(|frame| {
                if frame.kind != kind::TRANSACTION {
                    return Ok(());
                }
                let field = |at: usize| {
                    frame.payload.get(at..)?.first_chunk().copied().map(u64::from_le_bytes)
                };
                match (field(AMOUNT), field(stamp)) {
                    (Some(number), _) if number < *next => tally.duplicates += 1,
                    (Some(number), Some(due)) if frame.payload.len() == transaction.len() => {
                        (*next, heard_at) = (number + 1, time);
                        tally.delivered += 1;
                        latency.record(Tick::from_nanos(due), time);
                    }
                    _ => tally.damaged += 1,
                }
                Ok(())
            })?;
        }
        progress.show_rate(slowest);
    }
    let cpu = nanos_each(relay.process.cpu_time()? - cpu_before, schedule.sent());
    drop(progress);

    let hashes = HASHES_TIMED_BYTES / transaction.len();
    let hashing = cpu_time_of(|| {
        (0..hashes).for_each(|_| _ = black_box(Sha256::digest(black_box(&transaction))));
        Ok(())
    })?;
    let floor = nanos_each(hashing, hashes as u64);
    report
        .totals(schedule.offered(), schedule.sent(), RECEIVERS as u64, tally)
        .rate(tally.delivered / RECEIVERS as u64, heard_at - start)
        .number("relay_cpu_ns_per_msg", "relay CPU a transaction", cpu, "ns")
        .number("floor_cpu_ns_per_msg", "hashing it", floor, "ns")
        .number("transaction_ratio", "ratio", cpu / floor, "")
        .latency(&latency);
    Ok(())
}
