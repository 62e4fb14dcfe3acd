//! Stand-ins that fill a node's routing table as a network of millions would.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::load::encode;
use crate::dht::Id;
use crate::dht::krpc::{Kind, MAX_DATAGRAM, Message};
use crate::dht::query::Query;

const BUCKETS: usize = 20;
const BUCKET_SIZE: usize = 8;
pub const USUAL_TIME: Duration = Duration::from_secs(3);
const TIME_LIMIT: Duration = Duration::from_secs(60);
const ROUND: Duration = Duration::from_millis(50);

struct StandIn {
    socket: UdpSocket,
    /// Chosen once the node has shown its own.
    id: Option<Id>,
    was_asked: bool,
}

pub struct Contacts(Vec<StandIn>);

impl Contacts {
    /// Binds each in a /24 of its own, within the /16 of `base`.
    pub fn bind(base: IpAddr) -> Result<Self> {
        let bind = |ip| {
            let socket = UdpSocket::bind((ip, 0))?;
            socket.set_nonblocking(true)?;
            Ok(StandIn { socket, id: None, was_asked: false })
        };
        let ips = super::spread(base, 2, (BUCKETS * BUCKET_SIZE) as u32, 256);
        ips.into_iter().map(bind).collect::<Result<_>>().map(Self)
    }

    pub fn addresses(&self) -> Result<Vec<String>> {
        self.0.iter().map(|each| Ok(each.socket.local_addr()?.to_string())).collect()
    }

    /// Pings `node` from each until it has asked them all something, and so had their answers.
    pub fn fill(&mut self, node: SocketAddr) -> Result<()> {
        let start = Instant::now();
        while self.0.iter().any(|each| !each.was_asked) {
            ensure!(start.elapsed() < TIME_LIMIT, "the DHT node at {node} does not take contacts");
            for stand_in in self.0.iter().filter(|each| !each.was_asked).take(4 * BUCKET_SIZE) {
                let mut buffer = [0; MAX_DATAGRAM];
                let (id, ping) = (stand_in.id.unwrap_or_default(), Query::Ping { challenge: None });
                stand_in
                    .socket
                    .send_to(encode(ping, id, stand_in.id.is_none(), 0, &mut buffer), node)?;
            }
            std::thread::sleep(ROUND);
            self.answer()?;
        }
        Ok(())
    }

    /// Answers every query that is waiting.
    pub fn answer(&mut self) -> Result<()> {
        let mut buffer = [0; MAX_DATAGRAM];
        for (number, stand_in) in self.0.iter_mut().enumerate() {
            while let Ok((len, from)) = stand_in.socket.recv_from(&mut buffer) {
                let Ok(message) = Message::parse(&buffer[..len]) else { continue };
                let Some(node_id) = message.body.id() else { continue };
                let in_bucket = || node_id.random_sharing(number / BUCKET_SIZE, &mut rand::rng());
                let id = stand_in.id.get_or_insert_with(in_bucket);
                if message.kind == Kind::Query {
                    let middle = format!("5:nodes0:5:token1:te1:t{}:", message.transaction.len());
                    let parts = [
                        b"d1:rd2:id20:",
                        &id.0[..],
                        middle.as_bytes(),
                        message.transaction,
                        b"1:y1:re",
                    ];
                    stand_in.socket.send_to(&parts.concat(), from)?;
                    stand_in.was_asked = true;
                }
            }
        }
        Ok(())
    }
}
