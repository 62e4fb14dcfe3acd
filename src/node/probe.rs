//! Runs a [`PathCheck`] on real sockets, with the keys and settings that a node would dial with.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::{Config, Error, secrets};
use crate::gossip::{
    BearerPolicy, Identity, PathCheck, PathReport, Profile, Role, Sockets, StreamCommand,
};
use crate::io::{self, Backend, Event, Outbox, Setup, socket};
use crate::time::Tick;

impl Config {
    /// Shakes hands with `peer` and probes the path, under a new id and without joining.
    pub(crate) fn probe(
        &self,
        peer: SocketAddr,
        role: Role,
        bearer: BearerPolicy,
    ) -> Result<PathReport, Error> {
        let plain = io::Config { io: Backend::Epoll, interface: None, ..self.io.clone() };
        let mut setup = Setup::new(&plain)?;
        let (v4, v6) = socket::dial_pair(self.node.dial_from(), &plain)?;
        let identity = Identity::generate();
        let gossip = self.clone().named_for(identity.id()).gossip;
        let profile = Profile::new(identity, gossip, v4.local_addr());
        let dial_v4 = Some(setup.add_udp(v4));
        let dial_v6 = v6.map(|socket| setup.add_udp(socket));
        let sockets = Sockets { dial_v4, dial_v6 };
        let mut driver = setup.start()?;

        let start = Instant::now();
        let clock = || Tick::ZERO + start.elapsed();
        let keys = secrets::read_keys(&self.node)?;
        let mut check = PathCheck::new(profile, &keys, sockets, (peer, role, bearer), clock());
        let mut outbox = Outbox::new(256 << 10, 64);
        // A check has one connection at a time.
        let mut connection = None;
        loop {
            let (streams, mut failed) = (driver.streams(), None);
            let report = check.poll(clock(), &mut outbox, |command| match (command, connection) {
                (StreamCommand::Connect(key, to), _) => match streams.connect(to) {
                    Ok(id) => connection = Some((key, id)),
                    Err(_) => failed = Some(key),
                },
                (StreamCommand::Write(key, bytes), Some((open, id))) if key == open => {
                    streams.write(id, &std::mem::take(bytes));
                }
                (StreamCommand::Write(_, bytes), _) => bytes.clear(),
                (StreamCommand::Close(key), Some((open, id))) if key == open => streams.close(id),
                (StreamCommand::Close(_), _) => {}
            });
            if let Some(report) = report {
                return Ok(report);
            }
            let timeout = match failed {
                Some(key) => {
                    check.handle_stream_closed(key);
                    Duration::ZERO
                }
                None => check.poll_timeout() - clock(),
            };
            driver.wait(&mut outbox, timeout).map_err(Error::during("wait for the peer"))?;
            let now = clock();
            driver.dispatch(|event, _| match (event, connection) {
                (Event::Datagrams { socket, from, segment_size, bytes }, _) => {
                    for datagram in bytes.chunks_mut(segment_size) {
                        check.handle_datagram(now, socket, from, datagram);
                    }
                }
                (Event::Connected { stream }, Some((key, id))) if stream == id => {
                    check.handle_stream_connected(now, key);
                }
                (Event::Received { stream, bytes }, Some((key, id))) if stream == id => {
                    check.handle_stream_bytes(now, key, bytes);
                }
                (Event::Closed { stream, .. }, Some((key, id))) if stream == id => {
                    check.handle_stream_closed(key);
                }
                _ => {}
            });
        }
    }
}
