//! A TCP listener, which rests while the process is out of descriptors.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use socket2::SockRef;

use super::Stats;
use super::address::canonical;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Listener {
    pub socket: TcpListener,
    /// Whether connections may be waiting.
    pub ready: bool,
    /// Whether the kernel will report the next connection.
    pub polled: bool,
    pub resting_until: Option<Instant>,
}

impl Listener {
    pub fn may_accept(&self) -> bool {
        self.ready && self.resting_until.is_none()
    }

    pub fn accept(&mut self, stats: &mut Stats) -> Option<(TcpStream, SocketAddr)> {
        match self.may_accept().then(|| SockRef::from(&self.socket).accept())? {
            Ok((socket, from)) => {
                stats.traffic.streams_accepted += 1;
                return Some((socket.into(), canonical(from.as_socket()?)));
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.ready = false,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(_) => {
                stats.traffic.accept_pauses += 1;
                self.resting_until = Some(Instant::now() + ACCEPT_PAUSE);
            }
        }
        None
    }
}
