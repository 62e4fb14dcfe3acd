//! A server wired to memory instead of sockets, for tests and fuzzing.

use std::collections::HashSet;
use std::io::IoSlice;
use std::sync::Arc;

use super::interest::Published;
use super::parser::{Command, Line, Words, parse, parse_usual, verb};
use super::transport::WebSocket;
use super::{Access, Config, Host, Server, Shared, Wires, Workers, text};
use crate::budget::Budget;
use crate::dedup::Key;
use crate::gossip::{Message, Producer, PublishError};
use crate::io::StreamId;
use crate::time::Tick;

pub(super) const MAX_PAYLOAD: usize = 1 << 20;
/// What a socket takes in one write.
const SOCKET_BYTES: usize = 64 << 10;
pub(super) const UPGRADE: &str =
    "GET / HTTP/1.1\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: k\r\n";

#[derive(Default)]
pub(super) struct Wire {
    pub queue: Vec<u8>,
    pub is_paused: bool,
    pub is_closed: bool,
}

#[derive(Default)]
pub(super) struct Memory {
    pub wires: Vec<Wire>,
    /// How many more messages the cluster takes before it is busy.
    pub room: usize,
    /// Whether the cluster has accepted all that it has taken.
    pub is_accepting: bool,
    keys: HashSet<(Vec<u8>, Vec<u8>)>,
}

impl Wires for Memory {
    fn output(&mut self, stream: StreamId) -> Option<&mut Vec<u8>> {
        let wire = &mut self.wires[stream.index()];
        (!wire.is_closed).then_some(&mut wire.queue)
    }

    fn unsent(&self, stream: StreamId) -> usize {
        self.wires[stream.index()].queue.len()
    }

    fn is_writable(&self, stream: StreamId) -> bool {
        self.unsent(stream) == 0
    }

    fn send(&mut self, stream: StreamId, parts: &[IoSlice<'_>]) -> usize {
        let queue = &mut self.wires[stream.index()].queue;
        for part in parts {
            queue.extend_from_slice(&part[..part.len().min(SOCKET_BYTES - queue.len())]);
        }
        queue.len()
    }

    fn notify_drained(&mut self, _: StreamId) {}

    fn set_paused(&mut self, stream: StreamId, is_paused: bool) {
        self.wires[stream.index()].is_paused = is_paused;
    }

    fn close(&mut self, stream: StreamId) {
        self.wires[stream.index()].is_closed = true;
    }

    fn abort(&mut self, stream: StreamId) {
        self.wires[stream.index()] = Wire { is_closed: true, ..Wire::default() };
    }
}

impl Host for Memory {
    fn wires(&mut self) -> &mut impl Wires {
        self
    }

    fn key(&self, message: &Message<'_>) -> Option<Key> {
        (!message.key.is_empty()).then(Key::default)
    }

    fn publish(
        &mut self,
        _: &mut Producer,
        message: &Message<'_>,
        key: Option<Key>,
        _: Option<StreamId>,
    ) -> Result<Published, PublishError> {
        self.room = self.room.checked_sub(1).ok_or(PublishError::Busy)?;
        let is_fresh =
            key.is_none() || self.keys.insert((message.subject.into(), message.key.into()));
        Ok(if is_fresh { Published::Fresh } else { Published::Repeat })
    }

    fn is_accepted(&mut self, _: &Producer) -> bool {
        self.is_accepting
    }
}

pub(super) struct Rig {
    pub server: Server,
    pub host: Memory,
    pub now: Tick,
    pub workers: Arc<Workers>,
}

impl Rig {
    pub fn new(config: &Config, access: Access) -> Self {
        Self::with_budget(config, access, 1 << 40)
    }

    pub fn with_budget(config: &Config, access: Access, bytes: usize) -> Self {
        let workers = Arc::<Workers>::default();
        let profile = crate::gossip::Profile::new(
            crate::gossip::Identity::from_secret([0; 32]),
            Default::default(),
            ([127, 0, 0, 1], 7740).into(),
        );
        let (never, wall) = (std::time::Duration::ZERO, |now| now - Tick::ZERO);
        let shared = Shared {
            playbacks: super::playback::Source::new(&profile, never, never, wall).into(),
            wants: None,
            server_id: "rig".to_owned(),
            cluster: "rig".to_owned(),
            address: ([127, 0, 0, 1], 4222).into(),
            max_payload: MAX_PAYLOAD,
            shards: 1,
            budget: Budget::new(bytes, 1),
            bystanders: Default::default(),
            workers: workers.clone(),
        };
        let server = Server::new(config, shared, 0, Arc::new(access), Arc::new(|| {}));
        let host = Memory { room: usize::MAX, is_accepting: true, ..Memory::default() };
        Self { server, host, now: Tick::ZERO, workers }
    }

    pub fn accept(&mut self, is_websocket: bool) -> StreamId {
        let stream = StreamId::from_bits(self.host.wires.len() as u64);
        self.host.wires.push(Wire::default());
        let (from, producer) = (([127, 0, 0, 1], 1).into(), Producer::default());
        self.server.handle_accepted(self.now, &mut self.host, stream, from, is_websocket, producer);
        stream
    }

    /// A client that has read the greeting and sent `commands`.
    pub fn connect(&mut self, commands: &str) -> StreamId {
        let stream = self.accept(false);
        self.take(stream);
        self.send(stream, commands.as_bytes());
        stream
    }

    pub fn send(&mut self, stream: StreamId, bytes: &[u8]) {
        self.server.handle_bytes(self.now, &mut self.host, stream, bytes);
        self.turn();
    }

    pub fn turn(&mut self) -> Tick {
        self.workers.run_queued();
        self.server.turn(self.now, &mut self.host)
    }

    /// Everything that is waiting for a client.
    pub fn take(&mut self, stream: StreamId) -> Vec<u8> {
        let mut taken = Vec::new();
        while self.host.unsent(stream) > 0 {
            taken.append(&mut self.host.wires[stream.index()].queue);
            self.turn();
        }
        taken
    }
}

/// Feeds `data` to a server as a client's bytes, as a WebSocket's request and frames, and as the
/// fields of a peer's message.
///
/// # Panics
/// If the two parsers disagree, if the outcome depends on how the bytes are cut up, or if a
/// bystander who subscribes to everything is closed or is sent anything but well-formed messages.
pub fn fuzz(data: &[u8]) {
    for start in (0..data.len()).filter(|at| *at == 0 || data[at - 1] == b'\n') {
        if let Some((message, len)) = parse_usual(&data[start..], MAX_PAYLOAD) {
            assert_eq!(parse(&data[start..], MAX_PAYLOAD), Ok((Command::Publish(message), len)));
        }
    }
    let piece = data.last().map_or(1, |last| usize::from(last % 16) + 1);
    let mut ends = [WebSocket::connect("rig", "/"), WebSocket::accept(Arc::default())];
    for (from, sent) in [(0, &[][..]), (1, &[]), (0, data), (1, data)] {
        let (mut wire, mut received) = (Vec::new(), Vec::new());
        ends[from]
            .seal(&[IoSlice::new(sent)], |parts| parts.iter().for_each(|it| wire.extend(&**it)));
        assert!(wire.chunks(piece).all(|bytes| ends[1 - from].open(bytes, &mut received).is_ok()));
        assert_eq!(received, sent);
    }
    let [whole, in_pieces] = [data.len().max(1), piece].map(|piece| {
        let mut rig = Rig::new(&Config::default(), Access::default());
        let bystander = rig.connect("CONNECT {\"verbose\":false,\"headers\":true}\r\nSUB > 1\r\n");
        let client = rig.connect("CONNECT {\"headers\":true}\r\n");
        data.chunks(piece).for_each(|bytes| rig.send(client, bytes));
        for start in [String::new(), UPGRADE.to_owned(), format!("{UPGRADE}\r\n")] {
            let browser = rig.accept(true);
            let bytes = [start.as_bytes(), data].concat();
            bytes.chunks(piece).for_each(|bytes| rig.send(browser, bytes));
        }
        let mut fields = data.split(|byte| *byte == 0);
        let [subject, reply, headers, payload] = [(); 4].map(|()| fields.next().unwrap_or(&[]));
        let message = Message { subject, reply, key: &[], headers, payload };
        rig.server.handle_messages(rig.now, &mut rig.host, [message]);
        assert!(!rig.host.wires[bystander.index()].is_closed);
        [bystander, client].map(|stream| rig.take(stream))
    });
    assert_eq!(whole, in_pieces);

    let mut sent = &whole[0][..];
    while !sent.is_empty() {
        let line = Line::read(sent, usize::MAX).expect("a whole line");
        assert!([verb(b"msg"), verb(b"hmsg")].contains(&line.verb));
        let mut words = Words(line.arguments);
        let subject = words.next();
        assert!(text::is_word(subject) && words.next() == b"1");
        let body = line.body(sent, subject, words, line.verb == verb(b"hmsg"), sent.len());
        sent = &sent[body.expect("a whole message").1..];
    }
}
