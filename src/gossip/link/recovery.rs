//! Packets in flight: what became of them, and when to ask.

use std::collections::VecDeque;
use std::time::Duration;

use super::frame::Ticket;
use super::received::{Ack, MAX_ACK_DELAY};
use crate::health::Rtt;
use crate::time::Tick;

/// A packet is lost once one this much newer has arrived, as in RFC 9002.
const REORDERING: u64 = 3;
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

pub struct Recovery {
    packets: VecDeque<Sent>,
    /// The tickets of all `packets`, in order.
    pub tickets: VecDeque<Ticket>,
    /// Frames whose packets were lost, for broadcast to collect.
    pub lost: Vec<Ticket>,
    pub rtt: Rtt,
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
            rtt,
            in_flight: 0,
            acked_end: 0,
            waiting_since: Tick::NEVER,
            probe_at: Tick::NEVER,
            probes: 0,
        }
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
        mut on_acked: impl FnMut(&Sent),
    ) -> Option<Duration> {
        let (mut sample, before) = (None, self.in_flight);
        for range in ack.ranges() {
            let first = self.packets.partition_point(|packet| packet.number < *range.start());
            let covered = self.packets.range_mut(first..);
            for packet in covered.take_while(|packet| packet.number <= *range.end()) {
                if !std::mem::replace(&mut packet.is_acked, true) {
                    self.in_flight -= usize::from(packet.len);
                    on_acked(packet);
                    if packet.number + 1 == ack.end {
                        sample = Some((now - packet.at).saturating_sub(ack.delay));
                    }
                }
            }
        }
        self.acked_end = self.acked_end.max(ack.end);
        if let Some(sample) = sample {
            self.rtt.observe(sample);
        }
        if self.in_flight < before {
            self.await_ack(now);
        }
        sample
    }

    /// When the oldest packet counts as lost.
    fn loss_at(&self) -> Tick {
        match self.packets.front() {
            Some(oldest) if oldest.number + REORDERING < self.acked_end => Tick::ZERO,
            Some(oldest) if oldest.number < self.acked_end => {
                oldest.at + (self.rtt.smoothed() * 9 / 8).max(GRANULARITY)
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
