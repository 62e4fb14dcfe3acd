//! Queries from many addresses through one socket, with every answer checked.

use std::cell::RefCell;
use std::fmt;
use std::io::IoSlice;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use rand::RngExt;
use rand::rngs::SmallRng;

use crate::bench::report::Report;
use crate::bench::schedule::{Latency, Schedule, now};
use crate::dht::Id;
use crate::dht::krpc::{Kind, MAX_DATAGRAM, Message};
use crate::dht::query::{MAX_TOKEN_LEN, Query, Sender};
use crate::io::RawPort;
use crate::time::Tick;

/// With no rate, this many queries are kept in flight. A default socket buffer holds them all.
const WINDOW: u32 = 128;
const BURST: usize = 32;
/// How many of the latest queries can still be matched with an answer.
const REMEMBERED: usize = 1 << 18;
/// After this long without an answer, whatever is in flight is given up.
const SILENCE: Duration = Duration::from_millis(500);
/// A shorter wait is spent spinning, since waking this thread would be charged to the node.
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
const TOKEN_LIFETIME: Duration = Duration::from_mins(4);
const TOKEN_ATTEMPTS: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Method {
    Ping,
    #[value(alias = "find_node")]
    FindNode,
    #[value(alias = "get_peers")]
    GetPeers,
    #[value(alias = "announce_peer")]
    Announce,
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Ping => "ping",
            Self::FindNode => "find_node",
            Self::GetPeers => "get_peers",
            Self::Announce => "announce_peer",
        })
    }
}

pub fn encode<'a>(
    query: Query<'_>,
    id: Id,
    read_only: bool,
    number: u32,
    buffer: &'a mut [u8],
) -> &'a [u8] {
    let len = query.write(Sender { id, long_id: None, read_only }, number.to_be_bytes(), buffer);
    &buffer[..len]
}

struct Source {
    /// With none, the kernel chooses.
    ip: Option<Ipv4Addr>,
    id: Id,
    token: Vec<u8>,
}

#[derive(Default)]
struct Totals {
    offered: u64,
    delivered: u64,
    refused: u64,
    duplicates: u64,
    nodes_listed: u64,
    elapsed: Duration,
    latency: Latency,
}

pub struct Load {
    socket: UdpSocket,
    /// Used in place of the socket. The loads of one run share it, and take turns.
    pub bypass: Option<Rc<RefCell<RawPort>>>,
    target: SocketAddr,
    sources: Vec<Source>,
    method: Method,
    read_only: bool,
    /// The number of the next query, which is its transaction id.
    next: u32,
    /// Queries before this one have been answered, overtaken or given up.
    settled: u32,
    /// When each query was due, by its number; `NEVER` once it is answered.
    due: Vec<Tick>,
    tokens_expire: Tick,
    totals: Totals,
    rng: SmallRng,
}

impl Load {
    /// A load from `ips`, which must be this host's, or from the default address if there are none.
    pub fn new(
        target: SocketAddr,
        ips: Vec<Ipv4Addr>,
        method: Method,
        read_only: bool,
    ) -> Result<Self> {
        let socket = match target {
            SocketAddr::V4(_) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)),
            SocketAddr::V6(_) => UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)),
        }?;
        socket.set_nonblocking(true)?;
        socket2::SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
        let mut rng: SmallRng = rand::make_rng();
        let ips = if ips.is_empty() { vec![None] } else { ips.into_iter().map(Some).collect() };
        let sources = ips
            .into_iter()
            .map(|ip| Source { ip, id: Id(rng.random()), token: Vec::new() })
            .collect();
        let (due, totals) = (vec![Tick::NEVER; REMEMBERED], Totals::default());
        Ok(Self {
            socket,
            bypass: None,
            target,
            sources,
            method,
            read_only,
            next: 0,
            settled: 0,
            due,
            tokens_expire: Tick::ZERO,
            totals,
            rng,
        })
    }

    /// Asks at `rate` for `duration`, and waits for the last answers.
    pub fn run(&mut self, duration: Duration, rate: Option<u64>) -> Result<()> {
        self.renew_tokens()?;
        let start = now();
        let mut schedule = Schedule::new(start, duration, rate);
        let mut last_news = start;
        loop {
            let time = now();
            for _ in 0..BURST {
                let has_room = rate.is_some() || self.in_flight() < WINDOW;
                let Some(due) = schedule.due(time).filter(|_| has_room) else { break };
                if self.in_flight() == 0 {
                    last_news = time;
                }
                self.send(self.method, due)?;
                schedule.advance();
            }
            if self.receive() {
                last_news = time;
            } else if time - last_news > SILENCE {
                self.settled = self.next;
            }
            if schedule.is_over(time) && self.in_flight() == 0 {
                break;
            }
            self.renew_tokens()?;
            let is_paced = rate.is_some() && !schedule.is_over(time);
            self.wait(if is_paced {
                schedule.next_time() - now()
            } else {
                (time - last_news) / 4
            })?;
        }
        self.totals.offered += schedule.offered();
        self.totals.elapsed += duration.max(last_news - start);
        self.check_answered()
    }

    pub fn answered(&self) -> u64 {
        self.totals.delivered + self.totals.refused
    }

    pub fn nodes_per_reply(&self) -> f64 {
        self.totals.nodes_listed as f64 / self.totals.delivered as f64
    }

    pub fn report(&self, report: &mut Report) {
        let totals = &self.totals;
        report
            .count("offered", "offered", totals.offered)
            .count("delivered", "answered", totals.delivered)
            .count("refused", "refused", totals.refused)
            .count("lost", "lost", totals.offered.saturating_sub(self.answered()))
            .count("duplicates", "duplicates", totals.duplicates)
            .number("nodes_per_reply", "nodes in a reply", self.nodes_per_reply(), "")
            .rate(self.answered(), totals.elapsed)
            .latency(&totals.latency);
    }

    fn in_flight(&self) -> u32 {
        self.next.wrapping_sub(self.settled)
    }

    fn wait(&self, longest: Duration) -> Result<()> {
        let mut bypass = self.bypass.as_ref().map(|bypass| bypass.borrow_mut());
        bypass.iter_mut().for_each(|bypass| bypass.flush());
        if longest >= SHORTEST_SLEEP {
            let fd = bypass.as_ref().map_or(self.socket.as_fd(), |bypass| bypass.as_fd());
            let readable = PollFd::new(fd, PollFlags::POLLIN);
            ppoll(&mut [readable], Some(longest.min(SILENCE).into()), None)?;
        }
        Ok(())
    }

    /// Has each source fetch a token, if the method needs one. None of that is counted.
    fn renew_tokens(&mut self) -> Result<()> {
        if self.method != Method::Announce || now() < self.tokens_expire {
            return Ok(());
        }
        self.settle(self.next)?;
        let totals = std::mem::take(&mut self.totals);
        self.sources.iter_mut().for_each(|source| source.token.clear());
        for round in 1..=TOKEN_ATTEMPTS * self.sources.len().div_ceil(WINDOW as usize) {
            self.fetch_some_tokens()?;
            // With few sources, one lost datagram can silence a whole round.
            if round >= TOKEN_ATTEMPTS {
                self.check_answered()?;
            }
        }
        (self.totals, self.tokens_expire) = (totals, now() + TOKEN_LIFETIME);
        Ok(())
    }

    fn fetch_some_tokens(&mut self) -> Result<()> {
        let mut end = self.next;
        for _ in 0..self.sources.len().min(WINDOW as usize) {
            if self.sources[self.next as usize % self.sources.len()].token.is_empty() {
                self.send(Method::GetPeers, now())?;
                end = self.next;
            } else {
                self.next = self.next.wrapping_add(1);
            }
        }
        self.settle(end)
    }

    /// Waits for the answers to the queries before number `end`.
    fn settle(&mut self, end: u32) -> Result<()> {
        let limit = now() + SILENCE;
        while self.settled != end && now() < limit {
            self.wait(limit - now())?;
            self.receive();
        }
        self.settled = self.next;
        Ok(())
    }

    fn check_answered(&self) -> Result<()> {
        ensure!(self.answered() > 0, "the DHT node at {} does not answer", self.target);
        Ok(())
    }

    fn send(&mut self, method: Method, due: Tick) -> Result<()> {
        let (source, id) =
            (&self.sources[self.next as usize % self.sources.len()], Id(self.rng.random()));
        let query = match method {
            Method::Ping => Query::Ping { challenge: None },
            Method::FindNode => Query::FindNode { target: id, both_families: false },
            Method::GetPeers => Query::GetPeers { info_hash: id },
            Method::Announce => Query::Announce {
                info_hash: id,
                port: 6881,
                implied_port: false,
                token: &source.token,
            },
        };
        let mut buffer = [0; MAX_DATAGRAM];
        let datagram = encode(query, source.id, self.read_only, self.next, &mut buffer);
        match self.bypass.as_ref().zip(source.ip) {
            Some((bypass, ip)) => bypass.borrow_mut().send(ip.into(), self.target, datagram),
            None => self.send_from(source.ip, datagram)?,
        }
        self.due[self.next as usize % REMEMBERED] = due;
        self.next = self.next.wrapping_add(1);
        Ok(())
    }

    fn send_from(&self, ip: Option<Ipv4Addr>, datagram: &[u8]) -> Result<()> {
        let from = ip.map(|ip| {
            let ip = libc::in_addr { s_addr: ip.to_bits().to_be() };
            libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: ip, ipi_addr: ip }
        });
        let control = from.as_ref().map(ControlMessage::Ipv4PacketInfo);
        let to = SockaddrStorage::from(self.target);
        match sendmsg(
            self.socket.as_raw_fd(),
            &[IoSlice::new(datagram)],
            control.as_slice(),
            MsgFlags::empty(),
            Some(&to),
        ) {
            // A query that this host has no room for, or that its own filter drops, counts as lost.
            Ok(_) | Err(nix::Error::EAGAIN | nix::Error::ENOBUFS | nix::Error::EPERM) => {}
            Err(error) => {
                return Err(error).with_context(|| format!("cannot send to {}", self.target));
            }
        }
        Ok(())
    }

    /// Takes some of the answers that are waiting, and says whether there were any.
    fn receive(&mut self) -> bool {
        let (mut buffer, before) = ([0; MAX_DATAGRAM], self.answered());
        if let Some(bypass) = self.bypass.clone() {
            bypass.borrow_mut().receive(|from, datagram| {
                if from == self.target {
                    self.take(datagram);
                }
            });
        } else {
            for _ in 0..2 * BURST {
                let Ok(len) = self.socket.recv(&mut buffer) else { break };
                self.take(&buffer[..len]);
            }
        }
        self.answered() > before
    }

    fn take(&mut self, datagram: &[u8]) {
        let Ok(answer) = Message::parse(datagram) else { return };
        let Ok(number) = answer.transaction.try_into().map(u32::from_be_bytes) else {
            return;
        };
        let age = self.next.wrapping_sub(number);
        if answer.kind == Kind::Query || !(1..=REMEMBERED as u32).contains(&age) {
            return;
        }
        let due = std::mem::replace(&mut self.due[number as usize % REMEMBERED], Tick::NEVER);
        if due == Tick::NEVER {
            self.totals.duplicates += 1;
            return;
        }
        if age <= self.in_flight() {
            self.settled = number.wrapping_add(1);
        }
        self.totals.latency.record(due, now());
        self.count(number, &answer);
    }

    fn count(&mut self, number: u32, answer: &Message<'_>) {
        if answer.kind == Kind::Error || answer.body.id().is_none() {
            self.totals.refused += 1;
            return;
        }
        self.totals.delivered += 1;
        let [v4, v6] = answer.body.nodes.map(|list| list.map_or(0, <[u8]>::len));
        self.totals.nodes_listed += (v4 / 26 + v6 / 38) as u64;
        if let Some(token) = answer
            .body
            .token
            .filter(|token| self.method == Method::Announce && token.len() <= MAX_TOKEN_LEN)
        {
            let source = number as usize % self.sources.len();
            token.clone_into(&mut self.sources[source].token);
        }
    }
}
