//! Opens a packet, and hands each of its frames to the part that it is for.

use zerocopy::FromBytes;

use super::{Channel, Inlet, Sender};
use crate::gossip::context::Context;
use crate::gossip::link::frame::{frames, protocol, put_frame};
use crate::gossip::link::packet::{Header, kind};
use crate::gossip::link::received::MAX_ACK_DELAY;

impl Channel {
    /// Opens a packet. Gossip frames go to `inlet` in place, and the other frames for the
    /// layers above are appended to `inbox`. Returns whether it is the newest, if it is authentic.
    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Context,
        packet: &mut [u8],
        inbox: &mut Vec<u8>,
        sender: Sender,
        inlet: &mut impl Inlet,
    ) -> Option<bool> {
        let len = packet.len() as u64;
        let drops = &mut cx.counters.link_drops;
        let Ok((header, body)) = Header::mut_from_prefix(packet) else {
            drops.malformed += 1;
            return None;
        };
        let number = header.number();
        if !self.received.is_fresh(number) || self.splicer.is_too_late(number) {
            drops.replayed += 1;
            return None;
        }
        let Some(plain) = self.opening.open(header, body) else {
            drops.forged += 1;
            return None;
        };
        let is_in_turn = self.received.insert(cx.now, number);
        cx.counters.link.received_packets += 1;
        cx.counters.link.received_bytes += len;
        self.traffic.received_bytes += len;

        let kind = header.prefix.kind & kind::MASK;
        if let (kind::PROTECTED | kind::PROTECTED_URGENT, Some(restorer)) =
            (kind, &mut self.restorer)
        {
            restorer.keep(number, plain);
        }
        if self.take_frames(cx, (number, plain), inbox, sender, inlet) {
            let is_urgent =
                matches!(kind, kind::SEALED_URGENT | kind::PROTECTED_URGENT) || !is_in_turn;
            self.received.owe_ack(if is_urgent { cx.now } else { cx.now + MAX_ACK_DELAY });
        }
        while let Some((number, plain)) = self.rebuilt.pop_front() {
            if self.received.is_fresh(number) && !self.splicer.is_too_late(number) {
                cx.counters.link.rebuilt_packets += 1;
                self.take_frames(cx, (number, &plain), inbox, sender, inlet);
            }
        }
        Some(self.received.is_newest(number))
    }

    /// Refuses all packets that have been overtaken so far. The peer takes them for lost.
    pub fn refuse_stragglers(&mut self) {
        self.splicer.refuse_before(self.received.end());
    }

    /// Returns whether the packet must be acknowledged.
    #[inline]
    fn take_frames(
        &mut self,
        cx: &mut Context,
        (number, plain): (u64, &[u8]),
        inbox: &mut Vec<u8>,
        sender: Sender,
        inlet: &mut impl Inlet,
    ) -> bool {
        // One that was rebuilt has not been received, and its other frames are stale or may come twice.
        let is_rebuilt = self.received.is_fresh(number);
        let mut wants_ack = false;
        for frame in frames(plain) {
            wants_ack |= !matches!(
                frame.protocol,
                protocol::ACK | protocol::MEMBERSHIP | protocol::PROBE_SEEN
            );
            let (mut gossip, mut outcome) = (None, Some(()));
            match (frame.protocol, frame.is_cut) {
                (protocol::GOSSIP, false) => gossip = Some(frame.body),
                (protocol::GOSSIP, true) => gossip = self.splicer.join(number, true, frame.body),
                (protocol::CONTINUATION, false) => {
                    gossip = self.splicer.join(number.wrapping_sub(1), false, frame.body)
                }
                (_, true) => outcome = None,
                (protocol::CONTROL, _) => outcome = self.control.receive(frame.body, inbox),
                _ if is_rebuilt => {}
                (protocol::ACK, _) => outcome = self.handle_ack(cx, frame.body),
                (protocol::REPAIR, _) => {
                    let rebuilt =
                        self.restorer.as_mut().and_then(|each| each.repair(number, frame.body));
                    outcome = rebuilt.map(|packets| self.rebuilt.extend(packets));
                }
                (protocol::PING, _) => {}
                (protocol::BLACK_HOLE, _) => self.is_black_holed = true,
                (other, _) => put_frame(inbox, other, frame.body),
            }
            if let Some(frame) = gossip {
                inlet.take(cx, sender, frame);
            }
            cx.counters.link_drops.malformed += u64::from(outcome.is_none());
        }
        wants_ack
    }
}
