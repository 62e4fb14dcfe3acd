//! Syncing a chain into the relay, and fetching it back.

use std::collections::VecDeque;
use std::hint::black_box;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::link::{Link, PATIENCE};
use super::{cpu_time_of, nanos_each};
use crate::bench::process::{Relay, pin};
use crate::bench::progress::Progress;
use crate::bench::report::Report;
use crate::dlt::forge::{Forge, transfer};
use crate::dlt::wire::{
    self, Block, BlockId, FORWARD, MAX_PAYLOAD, Message, Position, RangeRequest, Span, Tail, kind,
};

const MAX_HISTORY_BYTES: usize = 2 << 30;
const MAX_RANGE_BYTES: usize = MAX_PAYLOAD - (64 << 10);
const RANGE_BLOCKS: u32 = 200;
/// Requests that are kept under way, so that the server never waits for the next.
const PIPELINE: usize = 16;

/// A chain that begins at block 1.
pub(super) struct History {
    pub bytes: Vec<u8>,
    /// Where each block begins, and where the last ends.
    offsets: Vec<usize>,
    pub head: BlockId,
}

impl History {
    pub fn forge(blocks: u32, transactions: u32, memo_len: usize) -> Result<Self> {
        let size = transactions as usize * transfer(BlockId::default(), 0, 0, memo_len).len();
        ensure!(size < MAX_RANGE_BYTES, "a block holds less than 2 MiB of transactions");
        ensure!(size * (blocks as usize) < MAX_HISTORY_BYTES, "the chain would be over 2 GiB");
        let mut forge = Forge::new("validator", 0);
        let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
        for _ in 0..blocks {
            let transfer = |amount: u32| transfer(forge.head, forge.time, amount.into(), memo_len);
            let transactions: Vec<_> = (0..transactions).map(transfer).collect();
            bytes.extend(forge.quick_block(&transactions));
            offsets.push(bytes.len());
        }
        Ok(Self { bytes, offsets, head: forge.head })
    }

    /// The frame that answers a request, and the number of the last block in it.
    fn range(&self, start: u32, end: u32) -> (Vec<u8>, u32) {
        let offsets = &self.offsets[start as usize - 1..=end.min(self.head.number()) as usize];
        let count = offsets[1..].partition_point(|end| end - offsets[0] <= MAX_RANGE_BYTES).max(1);
        let (last, mut frame) = (start + count as u32 - 1, Vec::new());
        let is_last = last == self.head.number();
        wire::write_frame(kind::RANGE, &mut frame, |out| {
            wire::write_varint(count, out);
            out.extend_from_slice(&self.bytes[offsets[0]..offsets[count]]);
            Tail { next_available: if is_last { 0 } else { last + 1 }, is_last }.append_to(out);
        });
        (frame, last)
    }

    /// The CPU time of the hashes and signatures alone, on blocks that are already taken apart.
    fn verification_time(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for bounds in self.offsets.windows(2).collect::<Vec<_>>().chunks(RANGE_BLOCKS as usize) {
            let mut parsed = Vec::new();
            for bounds in bounds {
                let block = Block::parse(&self.bytes[bounds[0]..bounds[1]])?;
                parsed.push((block, block.transactions().map(|it| it.bytes).collect::<Vec<_>>()));
            }
            total += cpu_time_of(|| {
                for (block, transactions) in &parsed {
                    black_box((
                        block.id(),
                        block.signer(),
                        wire::merkle_root(transactions.iter().copied()),
                    ));
                }
                Ok(())
            })?;
        }
        Ok(total)
    }
}

/// Plays the relay's upstream until the relay says that it has caught up.
pub(super) fn measure_sync(
    relay: &Relay,
    upstream: &TcpListener,
    history: &History,
    report: &mut Report,
) -> Result<()> {
    let (head, blocks) = (history.head, history.head.number());
    let span = Span { earliest: 1, latest: blocks };
    let mut dialled = [PollFd::new(std::os::fd::AsFd::as_fd(upstream), PollFlags::POLLIN)];
    ensure!(
        poll(&mut dialled, PollTimeout::try_from(PATIENCE)?)? > 0,
        "the relay did not dial its seed"
    );
    let (start, cpu_before) = (Instant::now(), relay.process.cpu_time()?);
    let position = Position { head, head_number: blocks, span, ..Position::default() };
    let mut link = Link::greet(upstream.accept()?.0, position)?;
    let (mut writer, mut reached) = (link.stream.try_clone()?, None);
    while reached.is_none() {
        link.receive(|frame| {
            match Message::parse(frame)? {
                Message::GetRange(it) => writer.write_all(&history.range(it.start, it.end).0)?,
                Message::Status(it) if it.node_status == FORWARD => {
                    reached = Some(it.position.head)
                }
                _ => {}
            }
            Ok(())
        })?;
    }
    let (elapsed, cpu) = (start.elapsed(), relay.process.cpu_time()? - cpu_before);
    ensure!(reached == Some(head), "the relay stopped at {reached:?}: {}", relay.log());
    let floor = history.verification_time()?;
    report
        .count(
            "sync_blocks_per_s",
            "sync: blocks a second",
            (blocks as f64 / elapsed.as_secs_f64()) as u64,
        )
        .number(
            "sync_cpu_ns_per_block",
            "sync: relay CPU a block",
            nanos_each(cpu, blocks.into()),
            "ns",
        )
        .number(
            "sync_floor_ns_per_block",
            "sync: hashes and signature",
            nanos_each(floor, blocks.into()),
            "ns",
        )
        .number("sync_ratio", "sync: ratio", cpu.div_duration_f64(floor), "");
    Ok(())
}

pub(super) struct Fetched {
    bytes: u64,
    elapsed: Duration,
}

impl Fetched {
    pub fn add_to(&self, report: &mut Report) {
        let rate = self.bytes as f64 / self.elapsed.as_secs_f64() / 1e6;
        report.number("serve_mb_per_s", "serving: throughput", rate, "MB/s");
    }
}

/// Fetches a node's blocks over and over, a range at a time.
pub(super) fn fetch(link: &mut Link, duration: Duration) -> Result<Fetched> {
    let Span { earliest, latest } = link.theirs.span;
    ensure!(latest > 0, "the node has no blocks");
    let _progress = Progress::start("serving", duration);
    let (start, mut bytes, mut asked) = (Instant::now(), 0, VecDeque::new());
    let mut starts = (earliest.clamp(1, latest)..=latest).step_by(RANGE_BLOCKS as usize).cycle();
    let mut unfinished = Vec::new();
    loop {
        let mut requests = Vec::new();
        let is_time = start.elapsed() < duration && asked.len() <= PIPELINE / 2;
        while is_time && asked.len() < PIPELINE {
            let fresh =
                || starts.next().map(|start| (start, start.saturating_add(RANGE_BLOCKS - 1)));
            let (start, end) = unfinished.pop().or_else(fresh).context("there are no blocks")?;
            // Anchors differ, because a relay answers a request that is sent twice only once.
            let anchor = BlockId(rand::random());
            Message::GetRange(RangeRequest { start, end, anchor }).write(&mut requests);
            asked.push_back(end);
        }
        link.stream.write_all(&requests)?;
        if asked.is_empty() {
            ensure!(bytes > 0, "the node served no blocks");
            return Ok(Fetched { bytes, elapsed: start.elapsed() });
        }
        link.receive(|frame| {
            if let (kind::RANGE, Some((blocks, tail))) =
                (frame.kind, frame.payload.split_last_chunk::<5>())
            {
                let end = asked.pop_front().context("the node sent a range unasked")?;
                let next = u32::from_le_bytes([tail[0], tail[1], tail[2], tail[3]]);
                unfinished.extend((1..=end).contains(&next).then_some((next, end)));
                bytes += blocks.len().saturating_sub(1) as u64;
            }
            Ok(())
        })?;
    }
}

/// Compares the relay with a thread on the same core that writes the same frames from memory.
pub(super) fn measure_serving(
    relay: &Relay,
    relay_cpus: &[usize],
    history: &History,
    duration: Duration,
    report: &mut Report,
) -> Result<()> {
    let mut link = Link::dial(relay.address("dlt")?)?;
    let cpu_before = relay.process.cpu_time()?;
    let served = fetch(&mut link, duration)?;
    let cpu = nanos_each(relay.process.cpu_time()? - cpu_before, served.bytes);

    let (mut frames, mut last) = (Vec::new(), 0);
    while last < history.head.number() {
        let frame;
        (frame, last) = history.range(last + 1, last + RANGE_BLOCKS);
        frames.push(frame);
    }
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let mut sender = TcpStream::connect(listener.local_addr()?)?;
    sender.set_nodelay(true)?;
    let mut receiver = Link::new(listener.accept()?.0)?;
    let copy = move || {
        pin(relay_cpus)?;
        let mut sent = 0;
        let time = cpu_time_of(|| {
            for frame in frames.iter().cycle() {
                sender.write_all(frame)?;
                sent += frame.len() as u64;
                if sent >= served.bytes {
                    break;
                }
            }
            Ok(())
        })?;
        anyhow::Ok(nanos_each(time, sent))
    };
    let floor = std::thread::scope(|scope| {
        let copier = scope.spawn(copy);
        // Reading ends when the copier hangs up.
        while receiver.receive(|_| Ok(())).is_ok() {}
        copier.join().expect("copying does not panic")
    })?;
    served.add_to(report);
    report
        .number("serve_cpu_ns_per_kb", "serving: relay CPU a kB", cpu * 1e3, "ns")
        .number("serve_floor_ns_per_kb", "serving: plain TCP copy", floor * 1e3, "ns")
        .number("serve_ratio", "serving: ratio", cpu / floor, "");
    Ok(())
}
