//! The reply to each method, written straight into the send buffer with its keys in order.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::address::{Family, with_compact};
use super::bencode::Writer;
use super::krpc::{CLOSEST, Kind, MAX_END_LEN, Message, Refusal, write_end};
use super::shelf::Shelved;
use super::snapshot::Snapshot;
use super::stats::Served;
use super::swarm::{Peer, Swarm};
use super::{Id, Item, Shared};
use crate::time::Tick;

/// Where a reply's values must end for the datagram to stay within the 1,024 bytes of BEP 32.
const VALUES_END: usize = 1024 - MAX_END_LEN - 1;
/// A full item cannot meet that limit, but still fits one Ethernet frame.
const ITEM_VALUES_END: usize = 1400 - MAX_END_LEN - 1;
const TOKEN_FIELD_LEN: usize = "5:token8:".len() + 8;
/// The most that `seq`, `sig` and the key `v` take.
const SIGNED_FIELDS_LEN: usize = "3:seqi9223372036854775807e3:sig64:1:v".len() + 64;
/// The most that `num`, and the key and length of `samples`, take.
const SAMPLE_FIELDS_LEN: usize = "3:numi9999999999e7:samples999:".len();
const SAMPLE_INTERVAL: Duration = Duration::from_secs(60);

/// One query, and all that its reply depends on.
pub(super) struct Answer<'a> {
    pub shared: &'a Shared,
    pub snapshots: &'a [Arc<Snapshot>; 2],
    pub query: &'a Message<'a>,
    pub from: SocketAddr,
    pub now: Tick,
    pub random: u32,
    pub may_prove: bool,
}

impl Answer<'_> {
    /// Carries out the query and writes the reply. After a refusal, what was written is void.
    #[inline]
    pub fn write(&self, writer: &mut Writer<'_>, served: &mut Served) -> Result<(), Refusal> {
        let body = &self.query.body;
        let method = self.query.method.filter(|_| body.id().is_some() && !body.mistyped);
        self.write_address(writer.raw(b"d"));
        writer.raw(b"1:rd");
        let counter = match method.ok_or(Refusal::BAD_ARGUMENT)? {
            b"find_node" => {
                self.find_node(writer, &id(body.target)?);
                &mut served.find_node
            }
            b"get_peers" => {
                self.get_peers(writer, &id(body.info_hash)?);
                &mut served.get_peers
            }
            b"ping" => {
                self.ping(writer);
                &mut served.ping
            }
            b"announce_peer" => {
                self.announce(&id(body.info_hash)?)?;
                self.write_ids(writer);
                &mut served.announce_peer
            }
            b"get" => {
                self.get(writer, &id(body.target)?);
                &mut served.get
            }
            b"put" => {
                self.put()?;
                self.write_ids(writer);
                &mut served.put
            }
            b"sample_infohashes" => {
                self.sample(writer, &id(body.target)?);
                &mut served.sample_infohashes
            }
            // Routing a method that we do not know lets newer clients work through us.
            _ => {
                let target = id(body.target.or(body.info_hash));
                self.find_node(writer, &target.map_err(|_| Refusal::UNKNOWN_METHOD)?);
                &mut served.find_node
            }
        };
        *counter += 1;
        write_end(writer.raw(b"e"), self.query.transaction, Kind::Reply);
        Ok(())
    }

    pub fn write_refusal(&self, writer: &mut Writer<'_>, refusal: Refusal) {
        writer.raw(b"d1:el").integer(refusal.code.into()).string(refusal.text.as_bytes());
        self.write_address(writer.raw(b"e"));
        write_end(writer, self.query.transaction, Kind::Error);
    }

    fn ping(&self, writer: &mut Writer<'_>) {
        self.write_ids(writer);
        let challenge = self.query.body.challenge.and_then(|bytes| bytes.try_into().ok());
        if let Some(challenge) = challenge.filter(|_| self.may_prove && self.long_id().is_some()) {
            let identity = &self.shared.identity;
            let signature = with_compact(self.from, |asker| identity.prove(challenge, asker));
            writer.raw(b"1:k").string(&identity.public_key());
            writer.raw(b"4:salt").string(identity.salt()).raw(b"3:sig").string(&signature);
        }
    }

    #[inline]
    fn find_node(&self, writer: &mut Writer<'_>, target: &Id) {
        self.write_ids(writer);
        self.write_nodes(writer, target, VALUES_END);
    }

    #[inline]
    fn get_peers(&self, writer: &mut Writer<'_>, info_hash: &Id) {
        let (body, family) = (&self.query.body, Family::of(self.from));
        self.shared.swarms.read(info_hash, |swarm| {
            if let Some(swarm) = swarm.filter(|_| body.scrape) {
                let [downloaders, seeds] = swarm.scrape(self.now);
                writer.raw(b"4:BFpe").string(&downloaders).raw(b"4:BFsd").string(&seeds);
            }
            self.write_ids(writer);
            self.write_nodes(writer, info_hash, VALUES_END - TOKEN_FIELD_LEN);
            if !swarm.is_some_and(|swarm| swarm.is_closed_to(self.from.ip())) {
                self.write_token(writer);
            }
            let Some(swarm) = swarm else { return };
            let room = VALUES_END.saturating_sub(writer.len() + "6:valuesle".len());
            let count = room / (family.peer_len() + ["6:", "18:"][family].len());
            let mut peers =
                swarm.pick(self.now, family, body.no_seeds, count, self.random).peekable();
            if peers.peek().is_some() {
                writer.raw(b"6:valuesl");
                peers.for_each(|peer| write_compact(writer, peer));
                writer.raw(b"e");
            }
        });
    }

    fn announce(&self, info_hash: &Id) -> Result<(), Refusal> {
        let body = &self.query.body;
        let given = body.port.and_then(|port| u16::try_from(port).ok()).filter(|port| *port > 0);
        let port = if body.implied_port { Some(self.from.port()) } else { given };
        let address = SocketAddr::new(self.from.ip(), port.ok_or(Refusal::BAD_ARGUMENT)?);
        self.check_token()?;
        let peer = Peer::new(address, body.seed, self.now + self.shared.config.dht_peer_lifetime);
        let join = |swarm: &mut Swarm, may_grow| swarm.announce(peer, may_grow);
        self.shared.swarms.write(info_hash, || Swarm::new(peer), join)
    }

    fn get(&self, writer: &mut Writer<'_>, target: &Id) {
        self.shared.items.read(target, |shelved| {
            let held = shelved.and_then(|shelved| shelved.current(self.now));
            let seq = held.and_then(Item::seq);
            let asker_has_it = seq.is_some() && self.query.body.seq >= seq;
            let item = held.filter(|_| !asker_has_it);
            let signed = item.and_then(Item::signed);

            self.write_ids(writer);
            if let Some(signed) = signed {
                writer.raw(b"1:k").string(&signed.key);
            }
            let fields = if seq.is_some() { SIGNED_FIELDS_LEN } else { "1:v".len() };
            let rest = fields + TOKEN_FIELD_LEN + item.map_or(0, |item| item.encoded().len());
            self.write_nodes(writer, target, ITEM_VALUES_END - rest);
            if let Some(seq) = seq {
                writer.raw(b"3:seq").integer(seq);
            }
            if let Some(signed) = signed {
                writer.raw(b"3:sig").string(&signed.signature);
            }
            self.write_token(writer);
            if let Some(item) = item {
                writer.raw(b"1:v").raw(item.encoded());
            }
        });
    }

    fn put(&self) -> Result<(), Refusal> {
        // First, since checking a signature is the dearest thing that a query can ask.
        self.check_token()?;
        let body = &self.query.body;
        let item = Item::from_body(body, body.salt.unwrap_or_default())?;
        let new = Shelved { item, expires: self.now + self.shared.config.dht_item_lifetime };
        let replace =
            |held: &mut Shelved, may_grow| held.replace(self.now, &new, body.cas, may_grow);
        self.shared.items.write(&new.item.target(), || new.clone(), replace)
    }

    fn sample(&self, writer: &mut Writer<'_>, target: &Id) {
        self.write_ids(writer);
        writer.raw(b"8:interval").integer(SAMPLE_INTERVAL.as_secs() as i64);
        self.write_nodes(writer, target, VALUES_END);
        let room = VALUES_END.saturating_sub(writer.len() + SAMPLE_FIELDS_LEN);
        let period = self.now.as_nanos() / SAMPLE_INTERVAL.as_nanos() as u64;
        // The golden ratio spreads successive periods over the store.
        let place = period.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let mut samples = [0; VALUES_END];
        let mut gathered = Writer::new(&mut samples);
        self.shared.swarms.sample(place, room / 20, |info_hash| {
            gathered.raw(&info_hash.0);
        });
        let len = gathered.len();
        writer.raw(b"3:num").integer(self.shared.swarms.len() as i64);
        writer.raw(b"7:samples").string(&samples[..len]);
    }

    fn check_token(&self) -> Result<(), Refusal> {
        let token = self.query.body.token.unwrap_or_default();
        let accepted = self.shared.tokens.accepts(self.now, self.from.ip(), token);
        if accepted { Ok(()) } else { Err(Refusal::BAD_TOKEN) }
    }

    /// Our 256-bit id, for an asker that has shown its own.
    #[inline]
    fn long_id(&self) -> Option<&[u8; 32]> {
        self.query.body.long_id.and(self.shared.long_id())
    }

    #[inline(always)]
    fn write_address(&self, writer: &mut Writer<'_>) {
        write_compact(writer.raw(b"2:ip"), self.from);
    }

    #[inline(always)]
    fn write_ids(&self, writer: &mut Writer<'_>) {
        writer.raw(b"2:id20:").raw(&self.snapshots[Family::of(self.from)].own_id.0);
        if let Some(long_id) = self.long_id() {
            writer.raw(b"3:id2").string(long_id);
        }
    }

    #[inline(always)]
    fn write_token(&self, writer: &mut Writer<'_>) {
        writer.raw(b"5:token8:").raw(&self.shared.tokens.issue(self.now, self.from.ip()));
    }

    /// Writes the closest nodes of each wanted family, or as many as fit before `end`.
    #[inline]
    fn write_nodes(&self, writer: &mut Writer<'_>, target: &Id, end: usize) {
        let wanted = self.query.body.wanted(Family::of(self.from));
        for family in Family::BOTH.into_iter().filter(|family| wanted[*family]) {
            let Some(room) = end.checked_sub(writer.len() + "6:nodes6304:".len()) else { return };
            let snapshot = &self.snapshots[family];
            let fitting = if room >= CLOSEST * family.node_len() {
                CLOSEST
            } else {
                room / family.node_len()
            };
            let count = fitting.min(snapshot.len());
            match family {
                Family::V4 => writer.raw(b"5:nodes"),
                Family::V6 => writer.raw(b"6:nodes6"),
            };
            writer.length(count * family.node_len());
            snapshot.closest(target, count, |nodes| {
                writer.raw(nodes);
            });
        }
    }
}

#[inline(always)]
fn write_compact(writer: &mut Writer<'_>, address: SocketAddr) {
    with_compact(address, |bytes| {
        writer.string(bytes);
    });
}

#[inline]
fn id(bytes: Option<&[u8]>) -> Result<Id, Refusal> {
    bytes.and_then(Id::from_slice).ok_or(Refusal::BAD_ARGUMENT)
}
