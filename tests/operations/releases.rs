//! A real node beside a later release, which a lane in this process plays.

use std::net::{SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use bruit::gossip::{
    BearerPolicy, Config, Delivery, Event, Identity, Keys, Lane, Message, Profile, Sockets,
};
use bruit::io::{Outbox, SocketId};
use bruit::time::Tick;

use crate::support::{Node, PATIENCE};

const MEMBERSHIP: u8 = 0x02;
const PROBE: u8 = 11;

struct Release {
    lane: Lane,
    socket: UdpSocket,
    born: Instant,
    heard: Vec<Vec<u8>>,
    refusals: Vec<String>,
}

impl Release {
    fn join(seed: SocketAddr, identity: &Identity, versions: RangeInclusive<u8>) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(5))).unwrap();
        let config = Config { lanes: 1, bearer: BearerPolicy::Udp, ..Config::default() };
        let mut profile = Profile::new(identity.clone(), config, socket.local_addr().unwrap());
        profile.versions = versions;
        let sockets = Sockets { dial_v4: Some(SocketId(0)), dial_v6: None };
        let mut lane = Lane::new(0, profile, Keys::default(), sockets, rand::random(), Tick::ZERO);
        lane.set_seeds(Tick::ZERO, &[seed], false);
        Self { lane, socket, born: Instant::now(), heard: Vec::new(), refusals: Vec::new() }
    }

    fn now(&self) -> Tick {
        Tick::ZERO + self.born.elapsed()
    }

    #[track_caller]
    fn run_until(&mut self, what: &str, mut is_done: impl FnMut(&mut Self) -> bool) {
        let (start, mut outbox, mut datagram) =
            (Instant::now(), Outbox::new(1 << 20, 64), [0; 2048]);
        while !is_done(self) {
            assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
            while let Ok((length, from)) = self.socket.recv_from(&mut datagram) {
                self.lane.handle_datagram(self.now(), SocketId(0), from, &mut datagram[..length]);
            }
            let now = self.now();
            self.lane.handle_timeout(now);
            self.lane.poll_deliveries(now, |delivery| {
                let Delivery::Run(run) = delivery else { panic!("a gap") };
                self.heard.extend(run.messages().map(|message| message.payload.to_vec()));
                true
            });
            while let Some(event) = self.lane.poll_event() {
                if let Event::Refused { reason, .. } = event {
                    self.refusals.push(reason);
                }
            }
            self.lane.poll_transmit(now, &mut outbox);
            for (train, datagram) in outbox.datagrams() {
                self.socket.send_to(datagram, train.to).unwrap();
            }
            outbox.clear();
        }
    }

    /// Sends a message each way.
    fn converse_with(&mut self, node: &Node) {
        let mut client = node.client();
        client.subscribe("to.node");
        let delivered = || node.metric("bruit_gossip_delivered_messages_total");
        let before = delivered();
        let message = Message::new("to.node", b"hello");
        self.run_until("room to publish", |it| {
            it.lane.publish(it.now(), &mut Default::default(), &message).is_ok()
        });
        client.publish("to.peer", "welcome");
        self.run_until("both messages", |it| {
            it.heard.ends_with(&[b"welcome".to_vec()]) && delivered() > before
        });
        assert_eq!(client.receive().payload, b"hello");
    }
}

#[test]
fn a_later_release_links_has_its_additions_skipped_and_can_be_rolled_back() {
    let (node, identity) = (Node::start(&["--lanes=1"]), Identity::generate());
    let drops = |why: &str| node.metric(&format!("bruit_link_drops_total{{reason=\"{why}\"}}"));
    let mut newer = Release::join(node.address("listen"), &identity, 2..=3);
    newer.run_until("a link", |it| it.lane.is_ready() && node.links().len() == 1);

    newer.lane.send_raw_frame(MEMBERSHIP, &[&[PROBE, 1, 0, 0, 0][..], b"a new field"].concat());
    newer.lane.send_raw_frame(MEMBERSHIP, b"\x63a new message");
    newer.lane.send_raw_frame(0x7f, b"a new protocol");
    newer.run_until("the additions to be counted", |_| drops("unknown_frame") == 2.0);
    newer.converse_with(&node);
    assert_eq!((drops("malformed"), node.metric("bruit_link_handshakes_total")), (0.0, 1.0));

    newer.lane.drain(newer.now());
    newer.run_until("the goodbye", |_| node.links().is_empty());
    let mut older = Release::join(node.address("listen"), &identity, 2..=2);
    older.run_until("a link", |it| it.lane.is_ready() && node.links().len() == 1);
    older.converse_with(&node);
    assert_eq!(node.failures(), 0.0);
}

#[test]
fn a_release_with_no_version_in_common_is_refused_with_both_named_at_both_ends() {
    let node = Node::start(&["--lanes=1"]);
    let mut stranger = Release::join(node.address("listen"), &Identity::generate(), 3..=4);
    stranger.run_until("the refusal", |it| {
        !it.refusals.is_empty() && node.log().contains("link refused")
    });
    assert_eq!(
        stranger.refusals[0],
        "the peer speaks versions 2 to 2, and this node speaks versions 3 to 4"
    );
    node.wait_log("the peer speaks versions 3 to 4, and this node speaks versions 2 to 2");
    assert!(node.links().is_empty());
}
