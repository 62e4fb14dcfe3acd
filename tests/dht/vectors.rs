//! The test vectors of the BEPs, and packets captured from real clients.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bruit::dht::bencode::is_canonical;
use bruit::dht::krpc::{Kind, Message};
use bruit::dht::{Config, Contact, Engine, Id, Identity, Item, Shared};
use bruit::io::{Outbox, SocketId};
use bruit::time::Tick;
use serde_json::Value;

use crate::support::shared;

const ASKER: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));

fn load(name: &str) -> Option<Value> {
    let path = shared(&format!("vectors/dht/{name}.json"))?;
    Some(serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap())
}

fn list(value: &Value) -> &[Value] {
    value.as_array().filter(|list| !list.is_empty()).unwrap()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn bytes(value: &Value) -> Vec<u8> {
    hex::decode(text(value)).unwrap()
}

fn field(key: &str, value: &[u8]) -> Vec<u8> {
    [format!("{}:{key}{}:", key.len(), value.len()).as_bytes(), value].concat()
}

fn after<'a>(reply: &'a [u8], marker: &[u8]) -> Option<&'a [u8]> {
    memchr::memmem::find(reply, marker).map(|at| &reply[at + marker.len()..])
}

struct Server(Engine);

impl Server {
    fn new() -> Self {
        let config =
            Config { dht: "[::]:6881".parse().ok(), dht_rate_limit: None, ..Config::default() };
        let saved = Identity::generate(&mut rand::rng()).into();
        Self(Engine::new(Shared::new(&config, saved, 1, &mut rand::rng()), 1))
    }

    fn send(&mut self, from: IpAddr, datagram: &[u8]) -> Option<Vec<u8>> {
        let mut outbox = Outbox::new(4096, 1);
        self.0.handle_datagram(
            Tick::ZERO,
            SocketId(0),
            SocketAddr::new(from, 1),
            datagram,
            &mut outbox,
        );
        (!outbox.is_empty()).then(|| outbox.bytes().to_vec())
    }

    fn call(&mut self, from: IpAddr, method: &str, arguments: &[u8]) -> Vec<u8> {
        let (id, method) = (field("id", &[1; 20]), field("q", method.as_bytes()));
        self.send(from, &[b"d1:ad", &id[..], arguments, b"e", &method, b"1:t2:aa1:y1:qe"].concat())
            .unwrap()
    }

    fn write(&mut self, from: IpAddr, method: &str, arguments: &[u8]) -> Kind {
        let reply = self.call(from, "get", &field("target", &[0; 20]));
        let token = field("token", &after(&reply, b"5:token8:").unwrap()[..8]);
        Message::parse(&self.call(from, method, &[arguments, &token].concat())).unwrap().kind
    }
}

#[test]
fn every_captured_packet_parses_and_only_the_queries_are_answered() {
    let Some(captured) = load("captured") else { return };
    let mut server = Server::new();
    for packet in list(&captured["packets"]) {
        let datagram = bytes(&packet["hex"]);
        let message = Message::parse(&datagram).unwrap_or_else(|_| panic!("{packet}"));
        assert_eq!(hex::encode(message.transaction), packet["t"], "{packet}");
        let id = message.body.id().map(|id| id.to_string());
        match message.kind {
            Kind::Query => assert_eq!(message.method, Some(text(&packet["method"]).as_bytes())),
            Kind::Reply => assert_eq!(packet["y"], "r"),
            Kind::Error => assert_eq!(packet["error_code"], message.error().unwrap().0),
        }
        assert!(message.kind == Kind::Error || id.as_deref() == packet["id"].as_str(), "{packet}");

        let answer = server.send(ASKER, &datagram);
        assert_eq!(answer.is_some(), packet["y"] == "q", "{packet}");
        if let Some(answer) = answer {
            assert!(is_canonical(&answer));
            // The tokens in captured writes are some other node's.
            let is_write = ["announce_peer", "put"].contains(&text(&packet["method"]));
            let error = Message::parse(&answer).unwrap().error();
            assert_eq!(error, is_write.then_some((203, &b"bad token"[..])), "{packet}");
        }
    }
}

#[test]
fn the_examples_of_bep_5_parse() {
    let Some(examples) = load("bep5") else { return };
    for example in list(&examples["packets"]) {
        let (datagram, name) = (bytes(&example["hex"]), text(&example["name"]));
        let message = Message::parse(&datagram).unwrap();
        assert_eq!(message.kind == Kind::Query, name.contains("query"), "{name}");
        assert_eq!(message.error().map(|(code, _)| code), (name == "error").then_some(201));
        assert_eq!(message.body.peers().count(), if name.contains("with values") { 2 } else { 0 });
    }
}

#[test]
fn the_ids_of_bep_42_conform_and_no_longer_do_with_any_prefix_bit_flipped() {
    let Some(vectors) = load("bep42") else { return };
    for vector in list(&vectors["vectors"]) {
        let address = SocketAddr::new(text(&vector["ip"]).parse().unwrap(), 1);
        for bit in 0..32 {
            let mut id: Id = text(&vector["node_id"]).parse().unwrap();
            id.0[bit / 8] ^= 0x80 >> (bit % 8);
            assert_eq!(Contact { id, address }.conforms(), bit >= 21, "{vector}");
        }
    }
}

#[test]
fn the_items_of_bep_44_are_stored_under_their_targets() {
    let Some(vectors) = load("bep44") else { return };
    let mut server = Server::new();
    for vector in list(&vectors["vectors"]) {
        let value = [b"1:v", text(&vector["value_bencoded"]).as_bytes()].concat();
        let mut put = value.clone();
        let target = if let Some(salt) = vector["salt"].as_str() {
            let key = bytes(&vector["public_key"]);
            let signed = [
                field("k", &key),
                field("salt", salt.as_bytes()),
                field("sig", &bytes(&vector["signature"])),
            ];
            put.extend(signed.concat());
            assert_eq!(server.write(ASKER, "put", &[&put[..], b"3:seqi2e"].concat()), Kind::Error);
            put.extend(format!("3:seqi{}e", vector["seq"]).bytes());
            Item::mutable_target(&key.try_into().unwrap(), salt.as_bytes())
        } else {
            Item::from_encoded(&value[3..]).unwrap().target()
        };
        assert_eq!(target.to_string(), vector["target"]);
        assert_eq!(server.write(ASKER, "put", &put), Kind::Reply);
        assert!(after(&server.call(ASKER, "get", &field("target", &target.0)), &value).is_some());
    }
}

#[test]
fn a_scrape_gives_the_filter_of_bep_33_and_seeds_can_be_left_out() {
    let Some(vector) = load("bep33") else { return };
    let (mut server, info_hash) = (Server::new(), field("info_hash", &[7; 20]));
    let v4 = (0..=255).map(|last| IpAddr::from([192, 0, 2, last]));
    let v6 = (0..1000).map(|last| Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, last).into());
    for ip in v4.chain(v6) {
        let seed = [&info_hash[..], b"4:porti1e4:seedi1e"].concat();
        assert_eq!(server.write(ip, "announce_peer", &seed), Kind::Reply);
    }
    let reply =
        server.call(ASKER, "get_peers", &[&info_hash[..], b"6:noseedi1e6:scrapei1e"].concat());
    assert_eq!(after(&reply, b"4:BFsd256:").unwrap()[..256], bytes(&vector["filter"]));
    assert_eq!(after(&reply, b"4:BFpe256:").unwrap()[..256], [0; 256]);
    assert_eq!(Message::parse(&reply).unwrap().body.peers().count(), 0);
}
