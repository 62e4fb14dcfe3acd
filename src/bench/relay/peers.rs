//! The source and the sinks: real lanes that join the relay as ordinary peers, all on one thread.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, ensure};
use rand::RngExt;

use super::Args;
use crate::bench::schedule::now;
use crate::gossip::{
    Ban, Config, Delivery, Identity, Keys, Lane, Profile, Sockets, StreamCommand, StreamKey,
};
use crate::io::{Driver, Event, Outbox, Setup, StreamId, socket};
use crate::time::Tick;

pub const SINKS: usize = 3;
const JOIN_TIMEOUT: Duration = Duration::from_secs(20);
pub const OUTBOX_BYTES: usize = 2 << 20;
pub const OUTBOX_TRAINS: usize = 1024;

pub struct Peers {
    driver: Driver,
    outbox: Outbox,
    /// The source's lanes, then each sink's. A lane's place is also the id of its socket.
    lanes: Vec<Lane>,
    lanes_each: usize,
    connections: Vec<(StreamId, usize, StreamKey)>,
    /// The share of datagrams to lose, and where they wait to be drawn.
    loss: Option<(f64, Outbox)>,
}

impl Peers {
    pub fn join(
        args: &Args,
        config: &Config,
        keys: &Keys,
        ip: IpAddr,
        relay: SocketAddr,
    ) -> Result<Self> {
        let (lanes_each, loss) = (args.lanes(), args.loss);
        let io_config = args.common.load_io();
        let mut setup = Setup::new(&io_config)?;
        let identities = [(); 1 + SINKS].map(|()| Identity::generate());
        // Should the relay stall, they must wait for it rather than link to each other.
        let each_other = identities.each_ref().map(|identity| Ban::Node(identity.id()));
        let mut lanes = Vec::new();
        for (peer, identity) in identities.into_iter().enumerate() {
            // A sink forwards nothing, so it keeps just enough to put messages in order.
            let retention_bytes =
                if peer == 0 { config.retention_bytes } else { crate::settings::Size::mib(64) };
            let cluster =
                if args.gateways { format!("peer-{peer}") } else { config.cluster.clone() };
            let mut profile = Profile::new(
                identity,
                Config { retention_bytes, cluster, ..config.clone() },
                SocketAddr::new(ip, 0),
            );
            for index in 0..lanes_each {
                let udp = socket::dial(ip, &io_config)?;
                (profile.address, profile.receive_buffer) =
                    (udp.local_addr(), udp.receive_buffer());
                let socket = setup.add_udp(udp);
                let sockets = Sockets { dial_v4: Some(socket), dial_v6: Some(socket) };
                let mut lane =
                    Lane::new(index, profile.clone(), keys.clone(), sockets, rand::random(), now());
                lane.set_bans(now(), &each_other);
                match args.gateways {
                    true => lane.set_gateways(now(), &[vec![relay]]),
                    false => lane.set_seeds(now(), &[relay], false),
                }
                lanes.push(lane);
            }
        }
        let outbox = || Outbox::new(OUTBOX_BYTES, OUTBOX_TRAINS);
        let mut peers = Self {
            driver: setup.start()?,
            outbox: outbox(),
            lanes,
            lanes_each: lanes_each.into(),
            connections: Vec::new(),
            loss: (loss > 0.0).then(|| (loss, outbox())),
        };
        let deadline = now() + JOIN_TIMEOUT;
        while peers.lanes.iter().any(|lane| lane.status(now()).links.is_empty()) {
            ensure!(
                peers.turn(deadline, |_, _, _| {})? < deadline,
                "the peers could not join the relay"
            );
        }
        Ok(peers)
    }

    /// The source's lanes.
    pub fn source(&mut self) -> &mut [Lane] {
        &mut self.lanes[..self.lanes_each]
    }

    /// Sends what is due, waits for input until `deadline` at most, and hands each sink's deliveries
    /// to `take`. Returns the time.
    pub fn turn(
        &mut self,
        deadline: Tick,
        mut take: impl FnMut(usize, Tick, Delivery<'_>),
    ) -> Result<Tick> {
        let before = now();
        let mut deadline = deadline;
        for index in 0..self.lanes.len() {
            self.transmit(index, before)?;
            deadline = deadline.min(self.lanes[index].poll_timeout());
        }
        self.driver.wait(&mut self.outbox, deadline - before)?;

        let (time, mut rng) = (now(), rand::rng());
        let Self { driver, lanes, connections, loss, lanes_each, .. } = self;
        driver.dispatch(|event, _| {
            let find = |stream| {
                connections.iter().find(|each| each.0 == stream).map(|(_, lane, key)| (*lane, *key))
            };
            let index = match event {
                Event::Datagrams { socket, from, segment_size, bytes } => {
                    let arrived = bytes
                        .chunks_mut(segment_size)
                        .filter(|_| loss.as_ref().is_none_or(|loss| !rng.random_bool(loss.0)));
                    arrived.for_each(|datagram| {
                        lanes[usize::from(socket.0)].handle_datagram(time, socket, from, datagram)
                    });
                    Some(usize::from(socket.0))
                }
                Event::Connected { stream } => find(stream)
                    .inspect(|(lane, key)| lanes[*lane].handle_stream_connected(time, *key))
                    .map(|found| found.0),
                Event::Received { stream, bytes } => find(stream)
                    .inspect(|(lane, key)| lanes[*lane].handle_stream_bytes(time, *key, bytes))
                    .map(|found| found.0),
                Event::Closed { stream, .. } => find(stream)
                    .inspect(|(lane, key)| lanes[*lane].handle_stream_closed(time, *key))
                    .map(|found| found.0),
                Event::Accepted { .. } | Event::Drained { .. } => None,
            };
            if let Some(index) = index {
                deliver(lanes, index, *lanes_each, &mut take);
            }
        });
        for index in 0..self.lanes.len() {
            if self.lanes[index].poll_timeout() <= time {
                self.lanes[index].handle_timeout(time);
                deliver(&mut self.lanes, index, self.lanes_each, &mut take);
            }
        }
        Ok(now())
    }

    fn transmit(&mut self, index: usize, now: Tick) -> Result<()> {
        let lane = &mut self.lanes[index];
        match &mut self.loss {
            None => lane.poll_transmit(now, &mut self.outbox),
            Some((loss, drawn)) => {
                lane.poll_transmit(now, drawn);
                for (train, datagram) in drawn.datagrams().filter(|_| !rand::random_bool(*loss)) {
                    while !self.outbox.push(train.socket, train.to, datagram) {
                        self.driver.send(&mut self.outbox)?;
                    }
                }
                drawn.clear();
            }
        }
        let (streams, mut failure) = (self.driver.streams(), Ok(()));
        lane.poll_streams(|command| {
            let stream_of = |key| {
                self.connections
                    .iter()
                    .find(|each| (each.1, each.2) == (index, key))
                    .map(|each| each.0)
            };
            match command {
                StreamCommand::Write(key, bytes) => {
                    stream_of(key).into_iter().for_each(|stream| streams.write(stream, bytes))
                }
                StreamCommand::Close(key) => {
                    stream_of(key).into_iter().for_each(|stream| streams.close(stream))
                }
                StreamCommand::Connect(key, to) => {
                    failure = streams
                        .connect(to)
                        .map(|stream| self.connections.push((stream, index, key)))
                }
            }
        });
        while lane.poll_event().is_some() {}
        Ok(failure?)
    }
}

fn deliver(
    lanes: &mut [Lane],
    index: usize,
    lanes_each: usize,
    take: &mut impl FnMut(usize, Tick, Delivery<'_>),
) {
    if let Some(sink) = (index / lanes_each).checked_sub(1) {
        let time = now();
        lanes[index].poll_deliveries(time, |delivery| {
            take(sink, time, delivery);
            true
        });
    }
}
