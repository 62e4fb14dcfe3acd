//! Strict peers on real sockets, and a look at a running relay.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, SystemTime};

use bruit::dlt::wire::BlockId;
use bruit::dlt::{Mode, Status};

use crate::strict::Strict;
use crate::support::{Node, wait_until};

const PAUSE: Duration = Duration::from_millis(5);

pub fn unix_time() -> u32 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as u32
}

/// A strict peer on a thread of its own, which ends when this is dropped.
pub struct Live(Arc<Mutex<Strict>>);

impl Live {
    pub fn dial(node: Strict, address: SocketAddr) -> Self {
        let (node, stream) = (Arc::new(Mutex::new(node)), TcpStream::connect(address).unwrap());
        let weak = Arc::downgrade(&node);
        std::thread::spawn(move || converse(&weak, stream, false));
        let live = Self(node);
        wait_until("a handshake", || !live.node().heard(5101).is_empty());
        live
    }

    /// Takes one connection after another. Also returns its address.
    pub fn listen(node: Strict) -> (Self, SocketAddr) {
        let (node, listener) =
            (Arc::new(Mutex::new(node)), TcpListener::bind("127.0.0.1:0").unwrap());
        let (weak, address) = (Arc::downgrade(&node), listener.local_addr().unwrap());
        listener.set_nonblocking(true).unwrap();
        std::thread::spawn(move || {
            while weak.strong_count() > 0 {
                match listener.accept() {
                    Ok((stream, _)) => converse(&weak, stream, false),
                    Err(_) => std::thread::sleep(PAUSE),
                }
            }
        });
        (Self(node), address)
    }

    /// Has an upstream dial the relay too.
    pub fn dial_back(&self, address: SocketAddr) {
        let (weak, stream) = (Arc::downgrade(&self.0), TcpStream::connect(address).unwrap());
        std::thread::spawn(move || converse(&weak, stream, true));
        wait_until("a handshake", || self.node().dialled.as_ref().is_some_and(|it| it.is_active));
    }

    pub fn node(&self) -> MutexGuard<'_, Strict> {
        self.0.lock().unwrap()
    }

    #[track_caller]
    pub fn wait_head(&self, head: BlockId) {
        wait_until("a peer to reach the head", || self.node().head() == head);
    }
}

fn converse(node: &Weak<Mutex<Strict>>, mut stream: TcpStream, is_dialled_back: bool) {
    let on_link = |node: &Mutex<Strict>, act: &mut dyn FnMut(&mut Strict)| {
        let mut node = node.lock().unwrap();
        node.unix = unix_time();
        if is_dialled_back { node.on_dialled(act) } else { act(&mut node) }
    };
    stream.set_read_timeout(Some(PAUSE)).unwrap();
    node.upgrade().inspect(|node| on_link(node, &mut Strict::connect));
    let (mut buffer, mut output) = (vec![0; 1 << 16], Vec::new());
    while let Some(node) = node.upgrade() {
        on_link(&node, &mut |node| output = std::mem::take(&mut node.link.output));
        match stream.write_all(&output).and_then(|()| stream.read(&mut buffer)) {
            Ok(read @ 1..) => on_link(&node, &mut |node| node.receive(&buffer[..read])),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => return,
        }
    }
}

pub fn ledger(node: &Node) -> Status {
    serde_json::from_value(node.status()["shards"][0]["services"]["dlt"].take()).unwrap()
}

#[track_caller]
pub fn wait_forward(node: &Node, head: BlockId) {
    wait_until("a relay to be in FORWARD at the head", || {
        let status = ledger(node);
        status.mode == Mode::Forward && status.head_id == head.to_string()
    });
}
