//! One node's answers to hand-made queries.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::{address, at, host, name, secs, small};
use crate::dht::address::Family;
use crate::dht::bencode::is_canonical;
use crate::dht::krpc::{MAX_DATAGRAM, Message};
use crate::dht::query::{Query, Sender};
use crate::dht::snapshot::Snapshot;
use crate::dht::{Config, Contact, Engine, Id, Identity, Item, ItemKey, Shared};
use crate::io::{Outbox, SocketId};
use crate::settings::Size;
use crate::time::Tick;

const ID: &str = "2:id20:abcdefghij0123456789";

/// A node of two shards, which take turns to answer.
pub struct Probe {
    shared: Arc<Shared>,
    shards: [Engine; 2],
    outbox: Outbox,
    now: Tick,
}

impl Probe {
    pub fn new(config: &Config) -> Self {
        let mut rng = SmallRng::seed_from_u64(1);
        let shared = Shared::new(config, Identity::generate(&mut rng).into(), 2, &mut rng);
        let shards = [1, 2].map(|seed| Engine::new(shared.clone(), seed));
        Self { shared, shards, outbox: Outbox::new(4096, 2), now: at(1) }
    }

    pub fn send(&mut self, from: SocketAddr, datagram: &[u8]) -> Option<Vec<u8>> {
        self.outbox.clear();
        self.shards.swap(0, 1);
        self.shards[0].handle_datagram(self.now, SocketId(0), from, datagram, &mut self.outbox);
        let (train, answer) = self.outbox.datagrams().next()?;
        assert!(train.to == from && is_canonical(answer), "{}", answer.escape_ascii());
        Some(answer.to_vec())
    }

    fn ask(&mut self, from: SocketAddr, query: Query<'_>) -> Vec<u8> {
        let mut buffer = [0; MAX_DATAGRAM];
        let sender = Sender { id: name(0), long_id: None, read_only: false };
        let len = query.write(sender, *b"abcd", &mut buffer);
        self.send(from, &buffer[..len]).expect("it answers")
    }

    fn call(&mut self, from: SocketAddr, method: &str, arguments: &str) -> Option<Vec<u8>> {
        let (len, transaction) = (method.len(), "t".repeat(32));
        self.send(
            from,
            format!("d1:ad{arguments}e1:q{len}:{method}1:t32:{transaction}1:y1:qe").as_bytes(),
        )
    }

    fn token(&mut self, from: SocketAddr) -> Vec<u8> {
        let reply = self.ask(from, Query::Get { target: Id::default() });
        Message::parse(&reply).unwrap().body.token.unwrap().to_vec()
    }

    fn announce(&mut self, from: SocketAddr, info_hash: Id, port: u16) -> Option<i64> {
        let token = &self.token(from);
        code(&self.ask(from, Query::Announce { info_hash, port, implied_port: false, token }))
    }

    fn peers(&mut self, from: SocketAddr, info_hash: Id) -> Vec<SocketAddr> {
        Message::parse(&self.ask(from, Query::GetPeers { info_hash }))
            .unwrap()
            .body
            .peers()
            .collect()
    }

    fn put(&mut self, item: &Item, cas: Option<i64>) -> Option<i64> {
        let token = &self.token(host(1));
        code(&self.ask(host(1), Query::Put { item, cas, token }))
    }

    fn get(&mut self, target: Id, salt: &[u8]) -> Option<Item> {
        let reply = self.ask(host(2), Query::Get { target });
        Item::from_body(&Message::parse(&reply).unwrap().body, salt).ok()
    }

    fn sweep(&mut self) {
        (0..self.shared.swarms.stripes())
            .for_each(|stripe| self.shared.swarms.sweep(stripe, self.now));
        (0..self.shared.items.stripes())
            .for_each(|stripe| self.shared.items.sweep(stripe, self.now));
    }
}

fn code(answer: &[u8]) -> Option<i64> {
    Message::parse(answer).unwrap().error().map(|(code, _)| code)
}

fn probe() -> Probe {
    Probe::new(&small(host(0)))
}

#[test]
fn only_queries_that_involve_a_signature_are_deferred() {
    let mut probe = probe();
    let (item, token) = (Item::from_bytes(b"value").unwrap(), &probe.token(host(1)));
    let signed = item.clone().sign(&ItemKey::from_secret(&[7; 32]), b"", 1).unwrap();
    for (query, expected) in [
        (Query::Ping { challenge: None }, false),
        (Query::Ping { challenge: Some(&[0; 16]) }, true),
        (Query::Put { item: &item, cas: None, token }, false),
        (Query::Put { item: &signed, cas: None, token }, true),
    ] {
        let (mut buffer, mut is_deferred) = ([0; MAX_DATAGRAM], false);
        let sender = Sender { id: name(0), long_id: Some(&[0; 32]), read_only: false };
        let len = query.write(sender, *b"abcd", &mut buffer);
        let (engine, outbox) = (&mut probe.shards[0], &mut probe.outbox);
        outbox.clear();
        let defer = Some(|| is_deferred = true);
        engine.handle_or_defer(probe.now, (SocketId(0), host(1)), &buffer[..len], outbox, defer);
        assert_eq!((is_deferred, outbox.is_empty()), (expected, expected));
    }
}

fn host6(number: usize) -> SocketAddr {
    address(&format!("[fd00::{:x}]:6881", number + 1))
}

/// A node on both families, with contacts in each.
fn dual_stack() -> Probe {
    let probe = Probe::new(&Config { dht_dual_id: true, ..small(address("[::]:6881")) });
    for (family, place) in [(Family::V4, host as fn(_) -> _), (Family::V6, host6)] {
        let contacts = (0..50).map(|number| Contact { id: name(number), address: place(number) });
        probe.shared.publish(family, Snapshot::new(family, name(99), contacts.collect()));
    }
    probe
}

#[test]
fn bad_queries_get_their_error_and_what_is_no_query_gets_silence() {
    let mut probe = probe();
    let target = format!("{ID}6:target20:{:20}", "");
    for (method, arguments, expected) in [
        ("ping", ID, None),
        ("ping", &format!("1:zli1ee{ID}1:a0:"), None),
        ("ping", "", Some(203)),
        ("ping", "2:id3:abc", Some(203)),
        ("ping", "2:idi1e", Some(203)),
        ("find_node", ID, Some(203)),
        ("get_peers", &target, Some(203)),
        ("get", &format!("{target}3:seq1:1"), Some(203)),
        ("vote", ID, Some(204)),
        ("vote", &target, None),
    ] {
        let answer = probe.call(host(1), method, arguments).unwrap();
        assert_eq!(code(&answer), expected, "{method} {arguments}");
        assert_eq!(Message::parse(&answer).unwrap().seen_as, Some(&[10, 0, 1, 1, 26, 225][..]));
    }
    let ping = format!("d1:ad{ID}e1:q4:ping1:t2:aa1:y1:qe");
    for datagram in [
        format!("d1:rd{ID}e1:t2:aa1:y1:re"),
        "d1:eli201e0:e1:t2:aa1:y1:ee".to_owned(),
        ping.replace("1:t2:aa", ""),
        ping.replace("2:aa", &format!("33:{:33}", "")),
        ping.replace("1:q4", &format!("1:p2048:{:2048}1:q4", "")),
        format!("{ping}x"),
    ] {
        assert_eq!(probe.send(host(1), datagram.as_bytes()), None, "{datagram:.60}");
    }
    for source in ["10.0.0.1:0", "224.0.0.1:1", "255.255.255.255:1", "[ff02::1]:1"] {
        assert_eq!(probe.send(address(source), ping.as_bytes()), None);
    }
    let read_only = Config { dht_read_only: true, ..small(host(0)) };
    assert_eq!(Probe::new(&read_only).send(host(1), ping.as_bytes()), None);
}

#[test]
fn want_picks_the_families_of_nodes_but_peers_follow_the_transport() {
    let mut probe = dual_stack();
    for (from, want, expected) in [
        (host(1), "", [8, 0]),
        (host6(1), "", [0, 8]),
        (host(1), "4:wantl2:n6e", [0, 8]),
        (host6(1), "4:wantl2:zzi1e2:n42:n6e", [8, 8]),
        (host(1), "4:wantl2:zze", [8, 0]),
    ] {
        let reply =
            probe.call(from, "find_node", &format!("{ID}6:target20:{:20}{want}", "")).unwrap();
        let body = Message::parse(&reply).unwrap().body;
        assert_eq!(Family::BOTH.map(|family| body.contacts(family).count()), expected, "{want}");
    }
    for from in [host(1), host6(1)] {
        probe.announce(from, name(1), 6881);
    }
    assert_eq!([host(2), host6(2)].map(|from| probe.peers(from, name(1))), [[host(1)], [host6(1)]]);
}

#[test]
fn the_fullest_replies_stay_within_their_size_limits() {
    let mut probe = dual_stack();
    let info_hash = Id([b' '; 20]);
    for number in 0..300 {
        probe.announce(host(number), info_hash, 1);
        probe.announce(host6(number), info_hash, 1);
        probe.announce(host(number), name(number), 1);
    }
    let item = Item::from_bytes(&[0; 996]).unwrap();
    let item = item.sign(&ItemKey::from_secret(&[1; 32]), b"", i64::MAX).unwrap();
    assert_eq!(probe.put(&item, None), None);
    let (keys, want) = (format!("{ID}3:id232:{:32}", ""), "4:wantl2:n42:n6e");
    for from in [host(1), host6(1)] {
        for (method, extra) in
            [("get_peers", ""), ("get_peers", "6:scrapei1e"), ("sample_infohashes", "")]
        {
            let arguments = format!("{keys}9:info_hash20:{0:20}6:target20:{0:20}{extra}{want}", "");
            let len = probe.call(from, method, &arguments).unwrap().len();
            assert!((900..=1024).contains(&len), "{method} {extra}: {len} bytes");
        }
        let tail = format!("{want}e1:q3:get1:t32:{:32}1:y1:qe", "");
        let get =
            [b"d1:ad", keys.as_bytes(), b"6:target20:", &item.target().0, tail.as_bytes()].concat();
        assert!((1300..=1400).contains(&probe.send(from, &get).unwrap().len()));
    }
}

#[test]
fn a_token_is_good_at_any_shard_but_only_for_its_address_and_ten_minutes() {
    let mut probe = probe();
    let token = &probe.token(host(1));
    let announce = Query::Announce { info_hash: name(1), port: 9, implied_port: true, token };
    assert_eq!(code(&probe.ask(host(2), announce)), Some(203));
    probe.now = at(599);
    let other_port = SocketAddr::new(host(1).ip(), 7000);
    assert_eq!(code(&probe.ask(other_port, announce)), None);
    assert_eq!(probe.peers(host(3), name(1)), [other_port]);
    probe.now = at(600);
    assert_eq!(code(&probe.ask(host(1), announce)), Some(203));
}

#[test]
fn an_address_has_one_peer_in_a_swarm_until_it_expires() {
    let mut probe = probe();
    assert_eq!(
        [1, 0, 6881].map(|port| probe.announce(host(1), name(1), port)),
        [None, Some(203), None]
    );
    probe.now += secs(44 * 60);
    probe.announce(host(2), name(1), 6881);
    assert_eq!(BTreeSet::from_iter(probe.peers(host(3), name(1))), [host(1), host(2)].into());
    probe.now += secs(60);
    assert_eq!(probe.peers(host(3), name(1)), [host(2)]);
    probe.now += secs(45 * 60);
    probe.sweep();
    assert_eq!((probe.shared.status().info_hashes, probe.shared.status().peer_bytes), (0, 0));
}

#[test]
fn a_large_swarm_is_handed_out_in_turns_and_withholds_its_token_when_full() {
    let mut probe = probe();
    assert!((0..6000).all(|number| probe.announce(host(number), name(1), 6881).is_none()));
    let seen: BTreeSet<_> = (0..600).flat_map(|_| probe.peers(host(1), name(1))).collect();
    assert!(seen.len() > 5900, "{}", seen.len());
    for (from, has_token) in [(host(1), true), (host(6000), false)] {
        let reply = probe.ask(from, Query::GetPeers { info_hash: name(1) });
        assert_eq!(Message::parse(&reply).unwrap().body.token.is_some(), has_token);
    }
    assert_eq!(probe.announce(host(6000), name(1), 1), Some(202));
}

#[test]
fn full_stores_refuse_what_is_new_and_lose_nothing() {
    let (dht_peer_bytes, dht_item_bytes) = (Size::kib(64), Size::kib(64));
    let mut probe = Probe::new(&Config { dht_peer_bytes, dht_item_bytes, ..small(host(0)) });
    let item = |number: usize| Item::from_bytes(format!("{number:500}").as_bytes()).unwrap();
    let swarms =
        (0..).take_while(|number| probe.announce(host(1), name(*number), 6881).is_none()).count();
    let items = (0..).take_while(|number| probe.put(&item(*number), None).is_none()).count();
    assert!(swarms > 200 && items > 50, "{swarms} and {items}");
    assert_eq!(
        [probe.announce(host(1), name(swarms), 1), probe.put(&item(items), None)],
        [Some(202); 2]
    );
    assert!((0..swarms).all(|number| probe.peers(host(2), name(number)) == [host(1)]));
    assert!((0..items).all(|number| probe.get(item(number).target(), b"") == Some(item(number))));

    let joined =
        (2..).take_while(|number| probe.announce(host(*number), name(0), 1).is_none()).count();
    assert!(joined > 50, "a swarm that is already here still grows");
    assert!(probe.shared.status().peer_bytes.max(probe.shared.status().item_bytes) <= 64 << 10);
    probe.now += secs(3 * 3600);
    probe.sweep();
    assert_eq!(
        [probe.announce(host(1), name(swarms), 1), probe.put(&item(items), None)],
        [None; 2]
    );
}

#[test]
fn a_mutable_item_only_moves_forward() {
    let (mut probe, key) = (probe(), ItemKey::from_secret(&[1; 32]));
    let version =
        |text: &str, seq| Item::from_bytes(text.as_bytes()).unwrap().sign(&key, b"s", seq).unwrap();
    for (item, cas, expected) in [
        (version("five", 5), Some(77), None),
        (version("four", 4), None, Some(302)),
        (version("other", 5), None, Some(302)),
        (version("six", 6), Some(4), Some(301)),
        (version("six", 6), Some(5), None),
        (version("six", 6), Some(5), None),
    ] {
        assert_eq!(probe.put(&item, cas), expected, "{:?} over {cas:?}", item.seq());
    }
    let target = Item::mutable_target(&key.public(), b"s");
    probe.now += secs(7000);
    probe.put(&version("six", 6), None);
    probe.now += secs(7000);
    assert_eq!(probe.get(target, b"s"), Some(version("six", 6)), "the same value renews it");
    for (seq, has_value) in [(5, true), (6, false)] {
        let head = format!("d1:ad{ID}3:seqi{seq}e6:target20:");
        let get = [head.as_bytes(), &target.0, b"e1:q3:get1:t0:1:y1:qe"].concat();
        let reply = probe.send(host(1), &get).unwrap();
        let body = Message::parse(&reply).unwrap().body;
        assert_eq!(
            (body.seq, body.value.is_some(), body.key.is_some()),
            (Some(6), has_value, has_value)
        );
    }
    probe.now += secs(200);
    assert_eq!(probe.get(target, b"s"), None);
}

#[test]
fn an_item_that_breaks_a_rule_gets_that_rules_code() {
    let mut probe = probe();
    let token = probe.token(host(1));
    let signed = format!("1:k32:{:32}3:sig64:{:64}1:v1:a", "", "");
    for (fields, expected) in [
        (format!("1:v997:{:997}", ""), 205),
        ("1:vd1:b0:1:a0:e".to_owned(), 203),
        (String::new(), 203),
        (format!("{signed}3:seqi1e"), 206),
        (format!("{signed}3:seqi-1e"), 203),
        (format!("{signed}3:seqi1e4:salt65:{:65}", ""), 207),
        (signed, 203),
    ] {
        let head = format!("d1:ad{ID}{fields}5:token8:");
        let put = [head.as_bytes(), &token, b"e1:q3:put1:t0:1:y1:qe"].concat();
        assert_eq!(code(&probe.send(host(1), &put).unwrap()), Some(expected), "{fields:.20}");
    }
    assert_eq!(probe.shared.status().items, 0);
}

#[test]
fn samples_hold_for_their_interval_and_then_change() {
    let mut probe = Probe::new(&Config { dht_peer_bytes: Size::mib(8), ..small(host(0)) });
    let sample = |probe: &mut Probe| {
        let reply = probe.ask(host(1), Query::Sample { target: name(0) });
        let body = Message::parse(&reply).unwrap().body;
        (
            body.stored.unwrap(),
            BTreeSet::from_iter(body.samples.unwrap().as_chunks().0.iter().copied().map(Id)),
        )
    };
    assert_eq!(sample(&mut probe), (0, BTreeSet::new()));
    (0..5).for_each(|number| assert_eq!(probe.announce(host(1), name(number), 1), None));
    assert_eq!(sample(&mut probe), (5, (0..5).map(name).collect()));
    (5..500).for_each(|number| assert_eq!(probe.announce(host(1), name(number), 1), None));
    let first = sample(&mut probe);
    assert!(first.0 == 500 && first.1.len() > 30 && first == sample(&mut probe));
    probe.now += secs(60);
    assert_ne!(first, sample(&mut probe));
}

#[test]
fn by_default_one_address_gets_fifty_answers_a_second_over_all_ports_and_shards() {
    let mut probe = Probe::new(&Config { dht: Some(address("[::]:6881")), ..Config::default() });
    let floods: [fn(usize) -> String; 2] =
        [|port| format!("10.0.0.1:{port}"), |number| format!("[2001:db8::{number:x}]:1")];
    for flood in floods {
        for _ in 0..3 {
            let pings = (1..1000).filter_map(|each| probe.call(address(&flood(each)), "ping", ID));
            assert!((49..=51).contains(&pings.count()));
            assert!(probe.call(host(7), "ping", ID).is_some());
            probe.now += secs(1);
        }
    }
}

#[test]
fn by_default_replies_to_all_addresses_together_stay_within_the_byte_limit() {
    let mut probe = Probe::new(&Config { dht: Some(host(0)), ..Config::default() });
    for _ in 0..2 {
        let answers = (0..60_000).filter_map(|number| probe.call(host(number), "ping", ID));
        let bytes: usize = answers.map(|answer| answer.len()).sum();
        assert!(bytes.abs_diff(4 << 20) < 140_000, "{bytes}");
        probe.now += secs(1);
    }
}
