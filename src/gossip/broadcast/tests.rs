//! One node, given exactly the frames and signals that a case needs. The simulator tests the rest.

use std::time::Duration;

use proptest::prelude::*;

use super::Broadcast;
use super::frame::{Frame, Header, Mark, Piece, Preamble, max_piece};
use super::log::Log;
use super::peers::Peer;
use super::retention::{Birth, Budget, Retention};
use super::route::Route;
use super::selector::Selector;
use super::signal::{Absence, Introduction, Missing, Signal, Summary};
use crate::gossip::context::Context;
use crate::gossip::link::{Inlet, LinkId, Sender};
use crate::gossip::wire::Reader;
use crate::gossip::{Config, Delivery, Identity, Message, Producer, Profile, Role};
use crate::time::Tick;

const PARENT: Sender = Sender { link: LinkId(0), role: Role::Member };
const STREAM: u64 = 7;

struct Node {
    cx: Context,
    broadcast: Broadcast,
    /// Each message by its first byte, with a `None` for each that a gap stood for.
    seen: Vec<Option<u8>>,
}

impl Node {
    fn new() -> Self {
        let address = ([127, 0, 0, 1], 0).into();
        let profile = Profile::new(Identity::generate(), Config::default(), address);
        let cx = Context::new(&profile, [0; 32], Tick::ZERO);
        Self { broadcast: Broadcast::new(&cx, 0, &profile, false), cx, seen: Vec::new() }
    }

    /// A node that has been introduced to a new stream by its only neighbour.
    fn awaiting() -> Self {
        let mut node = Self::new();
        node.broadcast
            .insert_peer(&mut node.cx, Peer::new(PARENT.link, PARENT.role, 0, None, Tick::ZERO));
        let life = node.cx.config.forget_after();
        node.signal(&Signal::Introduce(Introduction {
            life,
            is_start_sure: true,
            ..Introduction::default()
        }));
        node.signal(&Signal::Head { end: 0, route: Route::default() });
        node
    }

    fn signal(&mut self, signal: &Signal<'_>) {
        let mut body = Vec::new();
        signal.write(STREAM, &mut body);
        self.broadcast.handle_signals(&mut self.cx, PARENT.link, &body);
        self.deliver();
    }

    fn take(&mut self, frame: &[u8]) {
        self.take_aged(0, frame);
    }

    fn take_aged(&mut self, age: u32, frame: &[u8]) {
        self.broadcast.inlet().take(
            &mut self.cx,
            PARENT,
            &[Preamble::bundle(age).bytes(), frame].concat(),
        );
        self.deliver();
    }

    fn deliver(&mut self) {
        self.broadcast.poll_deliveries(&mut self.cx, true, |delivery| {
            match delivery {
                Delivery::Run(run) => {
                    self.seen.extend(run.messages().map(|it| Some(it.payload[0])))
                }
                Delivery::Gap(gap) => self.seen.extend((0..gap.missed.unwrap()).map(|_| None)),
            }
            true
        });
    }

    /// The frames of its only stream, as it would send them.
    fn frames(&self) -> Vec<Frame<'_>> {
        let held = |seq| self.broadcast.streams[0].log.held(seq, &self.broadcast.shared.retention);
        (0..).map_while(held).map(|held| held.frame).collect()
    }
}

fn frame(seq: u64, number: u64, count: u16, extensions: &[u8], records: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    Header { seq, number, count, span: 1, ..Header::default() }
        .write(extensions, records, &mut bytes);
    bytes
}

#[test]
fn a_message_that_lost_its_first_pieces_is_counted_in_a_gap() {
    const MESSAGES: u8 = 3;
    const PIECES: usize = 3;
    let mut origin = Node::new();
    for number in 0..MESSAGES {
        let payload = vec![number; (PIECES - 1) * max_piece(false)];
        let message = Message::new("a", &payload);
        origin.broadcast.publish(&mut origin.cx, 0, &mut Producer::default(), &message).unwrap();
    }
    // The first frame names the subjects.
    let frames = origin.frames();
    assert_eq!(frames.len(), 1 + usize::from(MESSAGES) * PIECES);

    for upto in 1..=frames.len() {
        let mut node = Node::awaiting();
        let (head, summary) = (origin.broadcast.streams[0].end(), Summary::default());
        node.signal(&Signal::Missing(Missing {
            seqs: 0..upto as u64,
            absence: Absence::Expired,
            head,
            summary,
            ..Missing::default()
        }));
        frames[upto..].iter().for_each(|frame| node.take(frame.bytes));

        let is_whole = |number: &u8| 1 + usize::from(*number) * PIECES >= upto;
        let expected = Vec::from_iter((0..MESSAGES).map(|number| Some(number).filter(is_whole)));
        assert_eq!(node.seen, expected, "expired up to {upto}");
    }
}

#[test]
fn fields_of_a_later_release_lose_no_message_and_are_passed_on_untouched() {
    // Three records on subject `a`. The second has two fields that this release does not know.
    let later = b"\xc0\x03\0new\x01\0!\x01\0\x02";
    let records = [&b"\x01\x01\0a\x01\0\x01"[..], later, b"\0\x01\0\x03"].concat();
    let extensions = b"\x63\x05later";
    let mut node = Node::awaiting();
    node.take(&frame(0, 0, 3, extensions, &records));
    assert_eq!(node.seen, [Some(1), Some(2), Some(3)]);
    let retained = node.frames()[0];
    assert_eq!((retained.extensions, retained.body), (&extensions[..], &records[..]));

    let mut selector = Selector::default();
    selector.start(&retained);
    selector.absorb(&retained, |number, _| number == 1);
    let filtered = selector.finish().unwrap();
    assert!(filtered.extensions == extensions && filtered.body.ends_with(&later[1..]));
}

#[test]
fn the_messages_after_a_malformed_record_are_counted_in_a_gap() {
    let mut node = Node::awaiting();
    node.take(&frame(0, 0, 3, &[], b"\x01\x01\0a\x01\0\x01\0\xff\xff"));
    node.take(&frame(1, 3, 1, &[], b"\x01\x01\0a\x01\0\x04"));
    assert_eq!(node.seen, [Some(1), None, None, Some(4)]);
}

#[test]
fn what_was_reported_lost_is_delivered_only_if_it_was_published_after_the_report() {
    for (age, expected) in [(0, &[None, None, Some(1)][..]), (2000, &[None, None])] {
        let mut node = Node::awaiting();
        let (head, absence) = (Mark { seq: 2, number: 2 }, Absence::Expired);
        node.cx.now += Duration::from_secs(5);
        node.signal(&Signal::Missing(Missing { seqs: 0..2, absence, head, ..Missing::default() }));
        node.cx.now += Duration::from_secs(1);
        node.take_aged(age, &frame(0, 0, 1, &[], b"\x01\x01\0a\x01\0\x01"));
        assert_eq!(node.seen, expected);
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_frame_reads_back_as_it_was_written(
        (alias, hops, seq, number) in (0..1u32 << 24, any::<u8>(), 9..1u64 << 55, 0..1u64 << 55),
        (span, count, index) in (1..=u8::MAX, any::<u16>(), prop::option::of(1..u16::MAX)),
        extensions in prop::collection::vec(any::<u8>(), 0..3),
        body in prop::collection::vec(any::<u8>(), 0..1000),
    ) {
        let piece = index.map(|index| Piece { index, first: seq - 9, previous: seq - 2 });
        let (span, count) = if piece.is_some() { (1, count % 2) } else { (span, count) };
        let (header, mut bytes) = (Header { alias, hops, seq, span, number, count, piece, has_values: hops % 2 == 1 }, Vec::new());
        header.write(&extensions, &body, &mut bytes);
        bytes.extend(b"the next");
        let frame = Frame::parse(&bytes).unwrap();
        prop_assert_eq!((frame.header, frame.extensions, frame.body), (header, &extensions[..], &body[..]));
    }

    #[test]
    fn any_signal_that_can_be_read_reads_back_as_it_is_written(
        tag in 1..=10u8,
        fields in prop::collection::vec(prop_oneof![0..4u8, any::<u8>()], 8..100),
    ) {
        let bytes = [&[fields.len() as u8 + 1, tag][..], &fields].concat();
        if let Some((stream, Some(signal))) = Signal::read(&mut Reader(&bytes)) {
            let mut again = Vec::new();
            signal.write(stream, &mut again);
            prop_assert_eq!(Signal::read(&mut Reader(&again)), Some((stream, Some(signal))));
        }
    }

    #[test]
    fn a_log_knows_its_entries_and_holes_in_whatever_order_they_come(
        frames in prop::collection::vec((0..120u64, 1..4u64), 0..80),
    ) {
        let retention = Retention::new(Budget::new(1 << 20, 1), 0, Duration::MAX);
        let (mut log, mut model) = (Log::new(40, (0, Birth::UNKNOWN)), [None; 130]);
        for (offset, (seq, span)) in (0..).zip(frames) {
            log.insert(seq..seq + span, offset, &retention);
            model[seq as usize..][..span as usize].iter_mut().for_each(|it| _ = it.get_or_insert(offset));
        }
        prop_assert!((0..130).all(|seq| log.get(seq) == model[seq as usize]));
        let holes = Vec::from_iter(log.holes(0..130).flatten());
        prop_assert_eq!(holes, Vec::from_iter((0..130).filter(|seq| model[*seq as usize].is_none())));
    }
}
