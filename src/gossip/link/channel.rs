//! The sealed packets of one link: what goes into the next, and what comes out of each.

mod receive;

use std::collections::VecDeque;
use std::time::Duration;

use super::LinkId;
use super::congestion::Congestion;
use super::control::Control;
use super::fec::{self, Protector, Restorer};
use super::frame::{FRAME_HEADER_LEN, MAX_FRAME, Overhang, Writer, protocol, put_frame};
use super::handshake::Session;
use super::hello::Capabilities;
use super::keychain::{KEY_LIFE, KeyChain};
use super::packet::{HEADER_LEN, Header, MAX_SIZE, Prefix, TAG_LEN, full_size, kind};
use super::received::{Ack, MAX_ACK_DELAY, Received};
use super::recovery::{Found, Recovery, Sent};
use super::route::Sink;
use super::size::{BlackHole, PacketSize};
use super::splicer::Splicer;
use crate::gossip::Role;
use crate::gossip::context::Context;
use crate::time::Tick;

const MIN_ACK_INTERVAL: Duration = Duration::from_millis(2);

/// Supplies a link with gossip frames, only as fast as it can send them.
pub trait Source {
    fn has_frames(&self) -> bool;
    /// Pushes frames until the packet is full or none is left.
    fn fill(&mut self, cx: &mut Context, packet: &mut Writer<'_>);
}

/// The link that a gossip frame came by.
#[derive(Clone, Copy)]
pub struct Sender {
    pub link: LinkId,
    pub role: Role,
}

/// Takes the gossip frames that a link receives.
pub trait Inlet {
    fn take(&mut self, cx: &mut Context, sender: Sender, frame: &[u8]);
}

/// Stands at both ends of a link that carries no gossip.
impl Inlet for () {
    fn take(&mut self, _: &mut Context, _: Sender, _: &[u8]) {}
}

impl Source for () {
    fn has_frames(&self) -> bool {
        false
    }

    fn fill(&mut self, _: &mut Context, _: &mut Writer<'_>) {}
}

/// What a packet is for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Plain,
    /// Parity will follow.
    Protected,
    Repair,
    SizeProbe,
}

/// What one link has carried.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub sent_bytes: u64,
    pub received_bytes: u64,
    pub lost_packets: u64,
}

pub struct Channel {
    pub to_peer: Prefix,
    sealing: KeyChain,
    opening: KeyChain,
    renew_at: Tick,
    next_number: u64,
    received: Received,
    splicer: Splicer,
    overhang: Overhang,
    pub recovery: Recovery,
    pub congestion: Congestion,
    /// The two sides of forward error correction, if the link has agreed on it.
    protector: Option<Box<Protector>>,
    restorer: Option<Box<Restorer>>,
    rebuilt: VecDeque<(u64, Vec<u8>)>,
    /// Whether the source has nothing more to send, and when that was last so.
    is_drained: bool,
    drained_at: Tick,
    pub size: PacketSize,
    pub control: Control,
    /// Frames that are sent once, ahead of all data, and never again.
    notes: Vec<u8>,
    needs_ping: bool,
    /// Bytes sent since the last packet that asked for a prompt acknowledgement.
    unasked: usize,
    asked_at: Tick,
    /// The window that this node offers the peer.
    pub offered_window: usize,
    /// Set when not even the smallest full datagram passes.
    pub is_black_holed: bool,
    /// Set when trains seem not to pass, until the outbox has been told.
    loses_trains: bool,
    pub traffic: Traffic,
    ack: Vec<u8>,
}

impl Channel {
    pub fn new(
        now: Tick,
        lane: u8,
        session: &Session,
        rtt: Duration,
        congestion: Congestion,
        max_datagram: usize,
        offered_window: usize,
    ) -> Self {
        let has_fec = session.terms.capabilities.has(Capabilities::FEC);
        Self {
            to_peer: Prefix::new(lane, kind::SEALED, session.token),
            sealing: KeyChain::new(session.terms.cipher(), &session.sending),
            opening: KeyChain::new(session.terms.cipher(), &session.receiving),
            renew_at: now + KEY_LIFE,
            next_number: 0,
            received: Received::new(),
            splicer: Splicer::default(),
            overhang: Overhang::default(),
            recovery: Recovery::new(rtt),
            congestion,
            protector: has_fec.then(Box::default),
            restorer: has_fec.then(Box::default),
            rebuilt: VecDeque::new(),
            is_drained: true,
            drained_at: Tick::ZERO,
            size: PacketSize::new(max_datagram),
            control: Control::default(),
            notes: Vec::new(),
            needs_ping: false,
            unasked: 0,
            asked_at: Tick::ZERO,
            offered_window,
            is_black_holed: false,
            loses_trains: false,
            traffic: Traffic::default(),
            ack: Vec::new(),
        }
    }

    /// Replaces a guess by the handshake's round trip. One that is longer may include a resend.
    pub fn shorten_first_rtt(&mut self, rtt: Duration) {
        self.recovery = Recovery::new(rtt.min(self.recovery.rtt.smoothed()));
    }

    /// When the newest packet arrived.
    pub fn heard_at(&self) -> Tick {
        self.received.newest_at()
    }

    /// Queues a frame that may be lost. With a packet's worth waiting, it is.
    pub fn note(&mut self, protocol: u8, body: &[u8]) {
        if self.notes.len() + FRAME_HEADER_LEN + body.len() <= MAX_FRAME {
            put_frame(&mut self.notes, protocol, body);
        }
    }

    /// Makes the next packet one that the peer must acknowledge.
    pub fn ping(&mut self) {
        self.needs_ping = true;
    }

    /// Whether all control messages have arrived, both ways.
    pub fn is_settled(&self) -> bool {
        self.control.is_idle() && self.received.ack_due() == Tick::NEVER
    }

    fn handle_ack(&mut self, cx: &mut Context, body: &[u8]) -> Option<()> {
        let ack = Ack::parse(body).filter(|ack| ack.end <= self.next_number)?;
        let mut acked = 0;
        let sample = self.recovery.handle_ack(cx.now, &ack, |packet, found| {
            acked += usize::from(packet.len);
            self.size.acked(packet.len.into());
            if found == Found::Late {
                if !packet.is_size_probe {
                    self.congestion.found(packet.at, packet.len.into());
                    cx.counters.link.late_packets += 1;
                }
                return;
            }
            if packet.is_size_probe {
                self.size.probe_ended(cx.now, true);
            }
            if let Some(batch) = packet.batch {
                self.control.settle(batch, true);
            }
        });
        self.settle(cx);
        self.congestion.set_limit(ack.window);
        self.congestion.acked(cx.now, acked, sample);
        Some(())
    }

    fn settle(&mut self, cx: &mut Context) {
        let mut largest_lost = 0;
        self.recovery.settle(cx.now, |packet| {
            if packet.is_size_probe {
                return self.size.probe_ended(cx.now, false);
            }
            if let Some(batch) = packet.batch {
                self.control.settle(batch, false);
            }
            self.congestion.lost(packet.at, packet.len.into());
            self.traffic.lost_packets += 1;
            cx.counters.link.lost_packets += 1;
            largest_lost = largest_lost.max(usize::from(packet.len));
        });
        // Larger ones left before the size fell, or over TCP.
        if largest_lost <= self.size.get()
            && let Some(verdict) = self.size.lost(cx.now, largest_lost)
        {
            cx.counters.link.black_holes += 1;
            self.loses_trains |= verdict == BlackHole::Relapsed;
            if verdict == BlackHole::Unusable {
                self.is_black_holed = true;
                self.note(protocol::BLACK_HOLE, &[]);
            }
        }
    }

    /// Declares losses, and arms a probe if acknowledgements are overdue.
    pub fn handle_timeout(&mut self, cx: &mut Context) {
        self.settle(cx);
        self.needs_ping |= self.recovery.take_probe(cx.now);
        if self.renew_at <= cx.now {
            self.renew_keys(cx.now);
        }
        if let Some(protector) = self.protector.as_mut().filter(|each| each.deadline() <= cx.now) {
            protector.close(self.congestion.repairable_loss());
        }
    }

    #[cold]
    fn renew_keys(&mut self, now: Tick) {
        if self.sealing.renew(self.recovery.acked_end()) {
            self.opening.forget_previous();
            self.renew_at = now + KEY_LIFE;
        } else {
            self.needs_ping |= self.recovery.in_flight == 0;
        }
    }

    /// When the link needs attention next, given whether it has frames to send.
    pub fn deadline(&self, has_frames: bool) -> Tick {
        let is_paced = (has_frames || self.has_repair()) && self.has_window();
        let resume_at = if is_paced { self.congestion.resume_at() } else { Tick::NEVER };
        let block_at = self.protector.as_deref().map_or(Tick::NEVER, Protector::deadline);
        self.recovery.deadline().min(self.received.ack_due()).min(resume_at).min(block_at)
    }

    #[inline]
    fn has_repair(&self) -> bool {
        self.protector.as_deref().is_some_and(Protector::has_repair)
    }

    /// Parity only ever takes the room that messages leave.
    #[inline]
    fn wants_protection(&self, now: Tick) -> bool {
        let rtt = self.recovery.rtt.smoothed();
        self.protector.is_some()
            && Protector::is_worthwhile(self.congestion.repairable_loss(), rtt)
            && now - self.drained_at < rtt
    }

    #[inline]
    fn has_window(&self) -> bool {
        self.recovery.in_flight < self.congestion.window() && !self.recovery.is_full()
    }

    #[inline]
    fn may_send_data(&self, now: Tick) -> bool {
        self.has_window() && self.congestion.resume_at() <= now
    }

    /// Control is never held back by the window.
    #[inline]
    fn must_send(&self, now: Tick) -> bool {
        self.overhang.is_pending()
            || self.received.ack_due() <= now
            || self.needs_ping
            || !self.notes.is_empty()
            || self.control.has_unsent()
    }

    /// Writes all that may be sent now. Returns false if the sink filled up first.
    #[inline]
    pub fn transmit(
        &mut self,
        cx: &mut Context,
        sink: &mut Sink<'_>,
        source: &mut impl Source,
    ) -> bool {
        if self.loses_trains {
            self.loses_trains = false;
            cx.counters.link.unsegmented_peers += u64::from(sink.send_singly());
        }
        let is_udp = matches!(sink, Sink::Udp(..));
        let size = full_size(if is_udp { self.size.get() } else { MAX_SIZE });
        if self.is_drained {
            self.drained_at = cx.now;
        }
        let (purpose, data_size) = match is_udp && self.wants_protection(cx.now) {
            true => (Purpose::Protected, size - fec::OVERHEAD),
            false => (Purpose::Plain, size),
        };
        let mut has_filled_one = false;
        loop {
            self.is_drained = !source.has_frames();
            let may_send = self.may_send_data(cx.now);
            let has_data = may_send && !self.is_drained;
            let has_room = if has_data || self.must_send(cx.now) {
                sink.write(data_size, |room| {
                    let len = self.write_packet(cx, room, purpose, |cx, packet| {
                        if has_data {
                            source.fill(cx, packet);
                        }
                    });
                    has_filled_one |= len == data_size;
                    len
                })
            } else if may_send && self.has_repair() {
                sink.write(size, |room| self.write_packet(cx, room, Purpose::Repair, |_, _| {}))
            } else {
                break;
            };
            if !has_room {
                return false;
            }
        }
        // Only a link that fills its packets has a use for larger ones.
        if is_udp && has_filled_one {
            self.probe_size(cx, sink);
        }
        true
    }

    /// Sends a padded ping to try a larger size, if one is due.
    pub fn probe_size(&mut self, cx: &mut Context, sink: &mut Sink<'_>) {
        if let Some(size) = self.size.next_probe(cx.now) {
            sink.write(size, |room| {
                self.size.probe_sent(size);
                self.needs_ping = true;
                self.write_packet(cx, room, Purpose::SizeProbe, |_, packet| packet.pad())
            });
        }
    }

    /// Each acknowledgement costs both ends a trip through the kernel, so they are asked for only as
    /// often as keeps the window open and the model of a busy line current.
    #[inline]
    fn asks_for_ack(&mut self, now: Tick, len: usize, is_pressing: bool) -> bool {
        self.unasked += len;
        let is_sample_due =
            || now - self.asked_at >= (self.recovery.rtt.min() / 8).max(MIN_ACK_INTERVAL);
        let asks = is_pressing
            || 4 * self.unasked >= self.congestion.window()
            || (self.congestion.is_filling() && is_sample_due());
        if asks {
            (self.unasked, self.asked_at) = (0, now);
            self.recovery.sent_urgent(now);
        }
        asks
    }

    #[inline]
    fn write_packet(
        &mut self,
        cx: &mut Context,
        room: &mut [u8],
        purpose: Purpose,
        fill: impl FnOnce(&mut Context, &mut Writer<'_>),
    ) -> usize {
        let tickets_before = self.recovery.tickets.len();
        let (end, number) = (room.len() - TAG_LEN, self.next_number);
        let frames = &mut room[HEADER_LEN..end];
        let mut packet = Writer::new(frames, &mut self.overhang, &mut self.recovery.tickets);
        let is_repair = purpose == Purpose::Repair
            && (self.protector.as_mut().and_then(|each| each.next_repair(number)))
                .is_some_and(|repair| packet.try_frame(protocol::REPAIR, repair));
        let is_size_probe = purpose == Purpose::SizeProbe;
        // One that is nearly due rides along, which saves it a packet of its own.
        if self.received.ack_due() <= cx.now + MAX_ACK_DELAY / 3 && !is_size_probe {
            self.ack.clear();
            self.received.write_ack(cx.now, self.offered_window, &mut self.ack);
            if packet.try_frame(protocol::ACK, &self.ack) {
                self.received.ack_sent();
            }
        }
        if !self.notes.is_empty() && packet.try_bytes(&self.notes) {
            self.notes.clear();
        }
        let is_ping = self.needs_ping && packet.try_frame(protocol::PING, &[]);
        self.needs_ping &= !is_ping;
        let batch = self.control.send(|batch| packet.try_frame(protocol::CONTROL, batch));
        fill(cx, &mut packet);
        let (frames_len, gossip_len) = packet.finish();
        if frames_len == 0 {
            return 0;
        }

        let len = HEADER_LEN + frames_len + TAG_LEN;
        let mut prefix = self.to_peer;
        if gossip_len > 0 || is_ping || is_repair || batch.is_some() {
            let tickets = (self.recovery.tickets.len() - tickets_before) as u16;
            let at = cx.now;
            self.recovery.sent(Sent {
                number,
                at,
                len: len as u16,
                tickets,
                batch,
                is_size_probe,
                is_acked: false,
            });
            self.congestion.sent(cx.now, len);
            let is_urgent = self.asks_for_ack(
                cx.now,
                len,
                is_ping || (batch.is_some() && self.control.is_pressing()),
            );
            let protector = self.protector.as_mut().filter(|_| purpose == Purpose::Protected);
            prefix.kind = if protector.is_some() { kind::PROTECTED } else { kind::SEALED }
                + u8::from(is_urgent);
            if let Some(protector) = protector {
                let (loss, rtt) = (self.congestion.repairable_loss(), self.recovery.rtt.smoothed());
                protector.add(cx.now, number, &room[HEADER_LEN..][..frames_len], loss, rtt);
            }
        }
        self.sealing.seal(Header::new(prefix, number), &mut room[..len]);
        self.next_number += 1;

        self.traffic.sent_bytes += len as u64;
        let counters = &mut cx.counters.link;
        counters.sent_packets += 1;
        counters.repair_packets += u64::from(is_repair);
        counters.sent_bytes += len as u64;
        counters.control_bytes += if gossip_len > 0 { frames_len - gossip_len } else { len } as u64;
        len
    }
}
