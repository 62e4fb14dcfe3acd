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
/// Some nodes, libtorrent among them, hold this many in their farthest bucket, and half as many in
/// each of the next.
const WIDEST_BUCKET: usize = 128;
pub const USUAL_TIME: Duration = Duration::from_secs(4);
const TIME_LIMIT: Duration = Duration::from_secs(60);
const ROUND: Duration = Duration::from_millis(100);
/// A node that has asked no new stand-in for this long has all that it wants.
const SETTLED: Duration = Duration::from_secs(1);

struct StandIn {
    socket: UdpSocket,
    bucket: usize,
    /// Chosen once the node has shown its own.
    id: Option<Id>,
    was_asked: bool,
}

pub struct Contacts(Vec<StandIn>);

impl Contacts {
    /// Binds them within the /16 of `base`, so that no two of a bucket share a /24.
    pub fn bind(base: IpAddr) -> Result<Self> {
        let size = |bucket: usize| (WIDEST_BUCKET >> bucket).max(BUCKET_SIZE);
        let buckets = (0..BUCKETS).flat_map(|bucket| std::iter::repeat_n(bucket, size(bucket)));
        let ips = (2..).flat_map(|host| super::spread(base, host, 256, 256));
        let bind = |(bucket, ip)| {
            let socket = UdpSocket::bind((ip, 0))?;
            socket.set_nonblocking(true)?;
            Ok(StandIn { socket, bucket, id: None, was_asked: false })
        };
        buckets.zip(ips).map(bind).collect::<Result<_>>().map(Self)
    }

    pub fn addresses(&self) -> Result<Vec<String>> {
        self.0.iter().map(|each| Ok(each.socket.local_addr()?.to_string())).collect()
    }

    /// Pings `node` from each, and answers it, until it takes no more of them.
    pub fn fill(&mut self, node: SocketAddr) -> Result<()> {
        let (start, mut last_taken, mut taken) = (Instant::now(), Instant::now(), 0);
        while taken < BUCKETS * BUCKET_SIZE || last_taken.elapsed() < SETTLED {
            ensure!(start.elapsed() < TIME_LIMIT, "the DHT node at {node} does not take contacts");
            for stand_in in self.0.iter().filter(|each| !each.was_asked) {
                let mut buffer = [0; MAX_DATAGRAM];
                let (id, ping) = (stand_in.id.unwrap_or_default(), Query::Ping { challenge: None });
                stand_in
                    .socket
                    .send_to(encode(ping, id, stand_in.id.is_none(), 0, &mut buffer), node)?;
            }
            std::thread::sleep(ROUND);
            self.answer()?;
            let asked = self.0.iter().filter(|each| each.was_asked).count();
            if asked > taken {
                (taken, last_taken) = (asked, Instant::now());
            }
        }
        Ok(())
    }

    /// Answers every query that is waiting.
    pub fn answer(&mut self) -> Result<()> {
        let mut buffer = [0; MAX_DATAGRAM];
        for stand_in in &mut self.0 {
            while let Ok((len, from)) = stand_in.socket.recv_from(&mut buffer) {
                let Ok(message) = Message::parse(&buffer[..len]) else { continue };
                let Some(node_id) = message.body.id() else { continue };
                let in_bucket = || node_id.random_sharing(stand_in.bucket, &mut rand::rng());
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
