//! Answers the DHT queries that need a signature made or checked, on a thread beside the shard.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use crossbeam::channel::{self, Receiver, Sender};

use crate::counters::{Count, Counters};
use crate::dht::krpc::MAX_DATAGRAM;
use crate::dht::{Engine, Shared, Stats};
use crate::io::{Outbox, SocketId, Waker};
use crate::time::Tick;

/// Of queries, and of replies.
const QUEUE_LEN: usize = 64;

/// A query or its reply, with the socket and the asker.
struct Datagram {
    socket: SocketId,
    asker: SocketAddr,
    len: usize,
    bytes: [u8; MAX_DATAGRAM],
}

impl Datagram {
    fn new(socket: SocketId, asker: SocketAddr, content: &[u8]) -> Self {
        let (len, mut bytes) = (content.len().min(MAX_DATAGRAM), [0; MAX_DATAGRAM]);
        bytes[..len].copy_from_slice(&content[..len]);
        Self { socket, asker, len, bytes }
    }
}

/// The shard's end. The thread ends when this is dropped.
pub(crate) struct Signer {
    queries: Sender<(Tick, Datagram)>,
    replies: Receiver<Datagram>,
    /// What the thread has counted.
    stats: Arc<Mutex<Stats>>,
    /// The queries and replies that found no room.
    dropped: u64,
}

impl Signer {
    /// Starts the thread of the shard that `shard` wakes. `shared` must count it as one more shard.
    pub fn start(shared: Arc<Shared>, shard: Waker, keeper: Waker) -> io::Result<Self> {
        let (queries, asked) = channel::bounded::<(Tick, Datagram)>(QUEUE_LEN);
        let (answered, replies) = channel::bounded(QUEUE_LEN);
        let stats = Arc::<Mutex<Stats>>::default();
        let counted = stats.clone();
        thread::Builder::new().name("bruit-dht-signer".to_owned()).spawn(move || {
            let mut engine = Engine::new(shared, rand::random());
            let mut outbox = Outbox::new(2 * MAX_DATAGRAM, 2);
            for (now, Datagram { socket, asker, len, bytes }) in asked {
                engine.handle_datagram(now, socket, asker, &bytes[..len], &mut outbox);
                counted.lock().unwrap_or_else(PoisonError::into_inner).clone_from(engine.stats());
                for (_, reply) in outbox.datagrams() {
                    // It fails only when the shard has stopped, which also ends the loop.
                    let _ = answered.send(Datagram::new(socket, asker, reply));
                    shard.wake();
                }
                outbox.clear();
                if engine.poll_mailed() {
                    keeper.wake();
                }
            }
        })?;
        Ok(Self { queries, replies, stats, dropped: 0 })
    }

    #[inline(never)]
    pub fn submit(&mut self, now: Tick, socket: SocketId, from: SocketAddr, query: &[u8]) {
        let is_full = self.queries.try_send((now, Datagram::new(socket, from, query))).is_err();
        self.dropped += u64::from(is_full);
    }

    #[inline]
    pub fn send_replies(&mut self, outbox: &mut Outbox) {
        for reply in self.replies.try_iter().take(self.replies.len()) {
            let is_sent = outbox.push(reply.socket, reply.asker, &reply.bytes[..reply.len]);
            self.dropped += u64::from(!is_sent);
        }
    }
}

impl Counters for Signer {
    fn read_into(&self, counts: &mut Vec<Count>) {
        let mut stats = self.stats.lock().unwrap_or_else(PoisonError::into_inner).clone();
        stats.drops.queue_full += self.dropped;
        stats.read_into(counts);
    }
}
