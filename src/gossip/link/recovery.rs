//! Packets in flight: what became of them, and when to ask.
//!
//! Loss is judged by time, as in RFC 8985: a packet is lost when a later one has arrived and it is
//! overdue by more than the path has lately been seen to reorder.

use std::collections::VecDeque;
use std::time::Duration;

use super::congestion::Sample;
use super::frame::Ticket;
use super::received::{Ack, MAX_ACK_DELAY};
use crate::health::Rtt;
use crate::time::Tick;

/// How long the worst reordering is remembered, and the most that is waited for.
const REORDERING_MEMORY: Duration = Duration::from_secs(10);
const MAX_REORDERING: Duration = Duration::from_millis(100);
/// Lost packets that are remembered, in case they were only late.
const MAX_MISSING: usize = 512;
const GRANULARITY: Duration = Duration::from_millis(1);
/// Probes never come further apart, unless the round trip is longer, so a path that heals is
/// noticed soon.
const MAX_PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// A peer that never acknowledges cannot make the record grow past this.
const MAX_PACKETS: usize = 1 << 18;

/// A packet that expects an acknowledgement.
#[derive(Clone, Copy)]
pub struct Sent {
    pub number: u64,
    pub at: Tick,
    pub len: u16,
    pub tickets: u16,
    /// The control batch that it holds.
    pub batch: Option<u32>,
    pub is_size_probe: bool,
    pub is_acked: bool,
}

/// How an acknowledgement finds a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Found {
    InFlight,
    /// It had been given up for lost.
    Late,
}

pub struct Recovery {
    packets: VecDeque<Sent>,
    missing: VecDeque<Sent>,
    /// The tickets of all `packets`, in order.
    pub tickets: VecDeque<Ticket>,
    /// Frames whose packets were lost, for broadcast to collect.
    pub lost: Vec<Ticket>,
    pub rtt: Rtt,
    /// The newest sample. Until there is one, `rtt` holds a guess.
    latest_rtt: Option<Duration>,
    /// The most by which a packet has lately been overtaken, and until when that counts.
    reordering: (Duration, Tick),
    pub in_flight: usize,
    acked_end: u64,
    /// Since when an acknowledgement has been awaited in vain.
    waiting_since: Tick,
    probe_at: Tick,
    probes: u32,
}

impl Recovery {
    pub fn new(first_rtt: Duration) -> Self {
        let mut rtt = Rtt::default();
        rtt.observe(first_rtt);
        Self {
            packets: VecDeque::new(),
            tickets: VecDeque::new(),
            lost: Vec::new(),
            missing: VecDeque::new(),
            rtt,
            latest_rtt: None,
            reordering: (Duration::ZERO, Tick::ZERO),
            in_flight: 0,
            acked_end: 0,
            waiting_since: Tick::NEVER,
            probe_at: Tick::NEVER,
            probes: 0,
        }
    }

    /// One more than the newest packet that has been acknowledged.
    pub fn acked_end(&self) -> u64 {
        self.acked_end
    }

    pub fn is_full(&self) -> bool {
        self.packets.len() >= MAX_PACKETS
    }

    #[inline]
    pub fn sent(&mut self, packet: Sent) {
        if self.packets.is_empty() {
            self.await_ack(packet.at);
        }
        self.in_flight += usize::from(packet.len);
        self.packets.push_back(packet);
    }

    /// Brings the probe forward, since the peer was asked not to delay.
    pub fn sent_urgent(&mut self, now: Tick) {
        if self.probes == 0 {
            self.probe_at = self.probe_at.min(now + self.patience());
        }
    }

    fn await_ack(&mut self, now: Tick) {
        (self.waiting_since, self.probes) = (now, 0);
        self.probe_at = now + self.patience() + MAX_ACK_DELAY;
    }

    fn patience(&self) -> Duration {
        self.rtt.smoothed() + (4 * self.rtt.variation()).max(GRANULARITY)
    }

    /// Marks what `ack` covers, and returns the round trip if it gives one.
    pub fn handle_ack(
        &mut self,
        now: Tick,
        ack: &Ack<'_>,
        mut on_acked: impl FnMut(&Sent, Found),
    ) -> Option<Sample> {
        let (mut sample, mut overtaken_at, before) = (None, Tick::NEVER, self.in_flight);
        for range in ack.ranges() {
            for (packets, found) in
                [(&mut self.packets, Found::InFlight), (&mut self.missing, Found::Late)]
            {
                let first = packets.partition_point(|packet| packet.number < *range.start());
                for packet in
                    packets.range_mut(first..).take_while(|packet| packet.number <= *range.end())
                {
                    if std::mem::replace(&mut packet.is_acked, true) {
                        continue;
                    }
                    if found == Found::InFlight {
                        self.in_flight -= usize::from(packet.len);
                    }
                    on_acked(packet, found);
                    if packet.number < self.acked_end {
                        overtaken_at = overtaken_at.min(packet.at);
                    } else if packet.number + 1 == ack.end {
                        let rtt = (now - packet.at).saturating_sub(ack.delay);
                        sample = Some(Sample { sent_at: packet.at, rtt });
                    }
                }
            }
        }
        self.acked_end = self.acked_end.max(ack.end);
        if let Some(Sample { rtt, .. }) = sample {
            if self.latest_rtt.replace(rtt).is_none() {
                self.rtt = Rtt::default();
            }
            self.rtt.observe(rtt);
        }
        let lateness = (now - overtaken_at).saturating_sub(self.expected_rtt());
        let allowance = (lateness + lateness / 4).min(MAX_REORDERING);
        if allowance > self.reordering.0 || self.reordering.1 <= now {
            self.reordering = (allowance, now + REORDERING_MEMORY);
        }
        if self.in_flight < before {
            self.await_ack(now);
        }
        sample
    }

    fn expected_rtt(&self) -> Duration {
        self.rtt.smoothed().max(self.latest_rtt.unwrap_or_default())
    }

    /// When the oldest packet counts as lost.
    #[inline]
    fn loss_at(&self) -> Tick {
        match self.packets.front() {
            Some(oldest) if oldest.number < self.acked_end => {
                let rtt = self.expected_rtt();
                oldest.at + rtt + self.reordering.0.max(rtt / 16).max(GRANULARITY)
            }
            _ => Tick::NEVER,
        }
    }

    /// Forgets the oldest packets while their fate is known, and reports those that were lost.
    pub fn settle(&mut self, now: Tick, mut on_lost: impl FnMut(&Sent)) {
        while let Some(&oldest) = self.packets.front() {
            if !oldest.is_acked && self.loss_at() > now {
                return;
            }
            self.packets.pop_front();
            let tickets = self.tickets.drain(..usize::from(oldest.tickets));
            if !oldest.is_acked {
                self.in_flight -= usize::from(oldest.len);
                self.lost.extend(tickets);
                on_lost(&oldest);
                if self.missing.len() == MAX_MISSING {
                    self.missing.pop_front();
                }
                self.missing.push_back(oldest);
            }
        }
        (self.waiting_since, self.probe_at, self.probes) = (Tick::NEVER, Tick::NEVER, 0);
    }

    /// Whether to send a ping now, whose acknowledgement will show what was lost.
    pub fn take_probe(&mut self, now: Tick) -> bool {
        let is_due = self.probe_at <= now;
        if is_due {
            self.probes += 1;
            let longest = MAX_PROBE_INTERVAL.max(self.patience());
            self.probe_at = now + (self.patience() * (1 << self.probes.min(8))).min(longest);
        }
        is_due
    }

    /// Whether several probes in a row, over at least `time`, went unanswered.
    pub fn is_stalled(&self, now: Tick, time: Duration) -> bool {
        self.probes >= 3 && now - self.waiting_since >= time
    }

    pub fn deadline(&self) -> Tick {
        self.probe_at.min(self.loss_at())
    }
}
