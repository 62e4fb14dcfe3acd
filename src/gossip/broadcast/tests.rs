//! One node, given exactly the frames and signals that a case needs. The simulator tests the rest.

use std::time::Duration;

use super::Broadcast;
use super::frame::{Frame, MAX_PIECE};
use super::peers::Peer;
use super::signal::{Introduction, Mark, Signal};
use crate::gossip::context::Context;
use crate::gossip::link::{Inlet, LinkId, Sender};
use crate::gossip::{Config, Delivery, Identity, Message, Profile, Role};
use crate::time::Tick;

const PARENT: Sender = Sender { link: LinkId::NONE, role: Role::Member };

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
        let mut cx = Context::new(&profile, [0; 32], Tick::ZERO);
        Self { broadcast: Broadcast::new(&mut cx, 0, &profile, false), cx, seen: Vec::new() }
    }

    /// A node that has been introduced to the stream of `frame` by its only neighbour.
    fn awaiting(frame: Frame<'_>) -> Self {
        let mut node = Self::new();
        node.broadcast.peers.insert(Peer::new(PARENT.link, PARENT.role, None, Duration::ZERO));
        let (age, silence, head) = Default::default();
        let (origin, home) = (frame.head.origin, frame.head.home.get());
        node.signal(frame, Signal::Introduce(Introduction { origin, home, age, silence, head }));
        node
    }

    fn signal(&mut self, about: Frame<'_>, signal: Signal) {
        let mut body = Vec::new();
        signal.write(about.head.stream.get(), &mut body);
        self.broadcast.handle_signals(&mut self.cx, PARENT.link, &body);
        self.deliver();
    }

    fn take(&mut self, frame: Frame<'_>) {
        self.broadcast.take(&mut self.cx, PARENT, frame.bytes);
        self.deliver();
    }

    fn deliver(&mut self) {
        self.broadcast.poll_deliveries(&mut self.cx, |delivery| {
            match delivery {
                Delivery::Run(run) => {
                    self.seen.extend(run.messages().map(|it| Some(it.payload[0])))
                }
                Delivery::Gap(gap) => self.seen.extend((0..gap.missed.unwrap()).map(|_| None)),
            }
            true
        });
    }
}

#[test]
fn a_message_that_lost_its_first_pieces_is_counted_in_a_gap() {
    const MESSAGES: u8 = 3;
    const PIECES: usize = 3;
    let mut origin = Node::new();
    for number in 0..MESSAGES {
        let payload = vec![number; (PIECES - 1) * MAX_PIECE];
        origin.broadcast.publish(&mut origin.cx, 0, &Message::new("a", &payload)).unwrap();
    }
    let Broadcast { streams, retention, .. } = &origin.broadcast;
    let positions = (0..).map_while(|seq| streams[0].window.get(seq));
    let frames = Vec::from_iter(positions.map(|position| retention.get(position).unwrap().frame));
    assert_eq!(frames.len(), usize::from(MESSAGES) * PIECES);

    for upto in 1..frames.len() {
        let last_begun = upto / PIECES;
        for number in 0..=last_begun {
            let mut node = Node::awaiting(frames[0]);
            let head = Mark { seq: (number * PIECES) as u64, number: number as u64 };
            node.signal(frames[0], Signal::Decline { upto: upto as u64, head });
            frames[upto..].iter().for_each(|frame| node.take(*frame));

            let is_whole = |number: &u8| usize::from(*number) * PIECES >= upto;
            let expected =
                Vec::from_iter((0..MESSAGES).map(|number| Some(number).filter(is_whole)));
            assert_eq!(node.seen, expected, "declined up to {upto}, with {head:?}");
        }
    }
}
