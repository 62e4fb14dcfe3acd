//! `bruit dht`: one question to the DHT, from a read-only node that lasts as long as the command.

use std::io::{IsTerminal, Read, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hex::FromHex;
use serde_json::json;

use super::Usage;
use super::exit::printable;
use crate::dht::{Contact, Id, Item, ItemKey};
use crate::gossip::Keyring;
use crate::node::{Dht, DhtError, HostPort};
use crate::settings::Value;

/// More than any value or key file holds, so that one that is too long is refused as such.
const MAX_INPUT: u64 = 65_536;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    question: Question,
    /// A DHT node to start from. Repeatable; there is no built-in router
    #[arg(
        long,
        global = true,
        visible_alias = "dht-bootstrap",
        env = "BRUIT_DHT_BOOTSTRAP",
        value_name = "HOST:PORT",
        value_delimiter = ',',
        value_parser = parse_host
    )]
    bootstrap: Vec<HostPort>,
    /// Print one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Question {
    /// Ask one node for its id
    Ping(OneNode),
    /// List the live nodes closest to an id
    FindNode {
        /// 40 hex digits
        target: Id,
    },
    /// List the peers of an infohash
    GetPeers(Torrent),
    /// Announce this host as a peer of an infohash
    Announce {
        #[command(flatten)]
        torrent: Torrent,
        /// The port on which this host takes peers
        #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
        port: u16,
    },
    /// Print a stored item
    Get {
        /// An item's target (40 hex digits), or the public key of a mutable one (64)
        #[arg(value_name = "TARGET|KEY")]
        name: String,
        /// The salt of a mutable item
        #[arg(long, default_value = "", hide_default_value = true)]
        salt: String,
    },
    /// Store an item, and print what `get` finds it by
    Put(Put),
    /// List some of the infohashes that one node holds peers for
    Sample(OneNode),
}

#[derive(clap::Args)]
struct OneNode {
    /// The node to ask [default: the first bootstrap node]
    #[arg(value_name = "HOST:PORT", value_parser = parse_host)]
    node: Option<HostPort>,
}

#[derive(clap::Args)]
struct Torrent {
    /// 40 hex digits, 32 of base32, or a magnet link that holds them
    #[arg(value_name = "INFOHASH", value_parser = super::magnet::info_hash)]
    info_hash: Id,
}

#[derive(clap::Args)]
struct Put {
    /// Up to 996 bytes [default: all of stdin]
    value: Option<std::ffi::OsString>,
    /// Take the value as bencode rather than as a string
    #[arg(long)]
    bencoded: bool,
    /// Make the item mutable, signed with this key: from `bruit keygen`, or an Ed25519 seed in hex
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Tells apart the mutable items of one key
    #[arg(long, requires = "key_file")]
    salt: Option<String>,
    /// The version to store [default: one more than the newest found]
    #[arg(long, value_name = "N", requires = "key_file", value_parser = clap::value_parser!(i64).range(0..))]
    seq: Option<i64>,
    /// Store only over this version
    #[arg(long, value_name = "N", requires = "key_file", value_parser = clap::value_parser!(i64).range(0..))]
    cas: Option<i64>,
}

fn parse_host(text: &str) -> Result<HostPort, String> {
    HostPort::parse(text.trim())
}

/// An answer, in both its forms.
struct Answer {
    text: Vec<u8>,
    json: serde_json::Value,
}

impl Answer {
    fn lines<T: ToString>(lines: impl IntoIterator<Item = T>, json: serde_json::Value) -> Self {
        let text: String = lines.into_iter().map(|line| line.to_string() + "\n").collect();
        Self { text: text.into(), json }
    }

    fn contacts(contacts: &[Contact], json: serde_json::Value) -> Self {
        Self::lines(contacts.iter().map(|each| format!("{} {}", each.id, each.address)), json)
    }
}

pub fn run(Args { question, bootstrap, json }: Args) -> Result<()> {
    let answer = match question {
        Question::Ping(one) => ping(one.resolve(&bootstrap)?)?,
        Question::Sample(one) => sample(one.resolve(&bootstrap)?)?,
        Question::FindNode { target } => {
            let nodes = connect(&bootstrap)?.find_node(target)?;
            Answer::contacts(&nodes, json!({ "nodes": nodes }))
        }
        Question::GetPeers(Torrent { info_hash }) => {
            let peers = connect(&bootstrap)?.get_peers(info_hash)?;
            Answer::lines(&peers, json!({ "peers": peers }))
        }
        Question::Announce { torrent, port } => {
            let nodes = connect(&bootstrap)?.announce(torrent.info_hash, Some(port))?;
            Answer::contacts(&nodes, json!({ "stored_on": nodes }))
        }
        Question::Get { name, salt } => get(&bootstrap, name.trim(), &salt)?,
        Question::Put(put) => put.run(&bootstrap)?,
    };
    let output = if json { format!("{}\n", answer.json).into() } else { answer.text };
    Ok(std::io::stdout().write_all(&output)?)
}

fn resolve(name: &HostPort) -> Result<Vec<SocketAddr>> {
    let addresses = name.to_string().to_socket_addrs();
    Ok(addresses.with_context(|| format!("cannot resolve {name}"))?.collect())
}

/// Resolves the names first, so that a wrong one is reported as such.
fn connect(bootstrap: &[HostPort]) -> Result<Dht> {
    ensure!(
        !bootstrap.is_empty(),
        Usage("name a DHT node to start from with --bootstrap HOST:PORT".into())
    );
    let (found, failed): (Vec<_>, Vec<_>) = bootstrap.iter().map(resolve).partition(Result::is_ok);
    let names = if found.is_empty() { failed } else { found };
    let addresses = names.into_iter().collect::<Result<Vec<_>>>()?.concat();
    Ok(Dht::connect(&addresses.into_iter().map(HostPort::from).collect::<Vec<_>>())?)
}

impl OneNode {
    fn resolve(&self, bootstrap: &[HostPort]) -> Result<Vec<SocketAddr>> {
        let name = self.node.as_ref().or(bootstrap.first());
        resolve(name.ok_or_else(|| Usage("name the node to ask, as HOST:PORT".into()))?)
    }
}

/// Asks each of a name's addresses in turn, IPv4 first, until one answers.
fn ask<T>(
    mut addresses: Vec<SocketAddr>,
    ask: impl Fn(&Dht, SocketAddr) -> Result<T, DhtError>,
) -> Result<T> {
    addresses.sort();
    let dht = Dht::connect(&[])?;
    let mut answers = addresses.iter().map(|address| ask(&dht, *address));
    let answer = answers.find(|answer| !matches!(answer, Err(DhtError::NoAnswer)));
    Ok(answer.unwrap_or(Err(DhtError::NoAnswer))?)
}

fn ping(addresses: Vec<SocketAddr>) -> Result<Answer> {
    let pong = ask(addresses, Dht::ping)?;
    let (Contact { id, address }, millis) = (pong.contact, pong.round_trip.as_secs_f64() * 1e3);
    let client = pong.client.map(|version| {
        let (name, number) = version.split_at(version.len().min(2));
        format!("{}/{:.16}", name.escape_ascii(), hex::encode(number))
    });
    let id2 = pong.id2.map(hex::encode);
    let mut line = format!("{id} {address} time={millis:.2}ms");
    for (name, value) in
        [("client", &client), ("seen_as", &pong.seen_as.map(|at| at.to_string())), ("id2", &id2)]
    {
        line.extend(value.as_ref().map(|value| format!(" {name}={value}")));
    }
    let json = json!({
        "id": id, "address": address, "rtt_ms": millis, "client": client, "seen_as": pong.seen_as, "id2": id2,
    });
    Ok(Answer::lines([line], json))
}

fn sample(addresses: Vec<SocketAddr>) -> Result<Answer> {
    let samples = ask(addresses, Dht::sample)?;
    let json = json!({
        "info_hashes": samples.info_hashes, "stored": samples.stored, "interval_s": samples.interval.as_secs(),
    });
    Ok(Answer::lines(&samples.info_hashes, json))
}

fn get(bootstrap: &[HostPort], name: &str, salt: &str) -> Result<Answer> {
    let item = if let Ok(key) = <[u8; 32]>::from_hex(name) {
        connect(bootstrap)?.get_mutable(&key, salt.as_bytes())?
    } else {
        let expected = "expected a target of 40 hex digits, or a public key of 64";
        let target = name.parse().map_err(|_| Usage(expected.into()))?;
        ensure!(salt.is_empty(), Usage("--salt goes with a public key, not with a target".into()));
        connect(bootstrap)?.get(target)?
    };
    let item = item.context("no node holds that item")?;
    let value = item.bytes().unwrap_or(item.encoded());
    let mut json = describe(&item);
    json["value"] = item.bytes().and_then(|bytes| str::from_utf8(bytes).ok()).into();
    json["encoded_hex"] = hex::encode(item.encoded()).into();
    if std::io::stdout().is_terminal() {
        return Ok(Answer::lines(String::from_utf8_lossy(value).lines().map(printable), json));
    }
    Ok(Answer { text: value.to_vec(), json })
}

fn describe(item: &Item) -> serde_json::Value {
    let (key, seq) = item.signed().map(|signed| (hex::encode(signed.key), signed.seq)).unzip();
    json!({ "target": item.target(), "key": key, "seq": seq })
}

impl Put {
    fn run(self, bootstrap: &[HostPort]) -> Result<Answer> {
        let wrong = |error| Usage(format!("{error}"));
        let value = match self.value {
            Some(value) => value.into_vec(),
            None => read(std::io::stdin()).context("cannot read stdin")?,
        };
        let item = if self.bencoded {
            Item::from_encoded(value.trim_ascii_end())
        } else {
            Item::from_bytes(&value)
        };
        let mut item = item.map_err(wrong)?;
        let key = self.key_file.as_deref().map(read_key).transpose()?;
        let dht = connect(bootstrap)?;
        if let Some(key) = key {
            let salt = self.salt.unwrap_or_default().into_bytes();
            let next = match self.seq.or(self.cas.map(|cas| cas.saturating_add(1))) {
                Some(seq) => seq,
                None => next_seq(dht.get_mutable(&key.public(), &salt)?.as_ref(), &item),
            };
            item = item.sign(&key, &salt, next).map_err(wrong)?;
        }
        let mut json = describe(&item);
        json["stored_on"] = json!(dht.put(&item, self.cas)?);
        let name =
            item.signed().map_or(item.target().to_string(), |signed| hex::encode(signed.key));
        Ok(Answer::lines([name], json))
    }
}

/// Storing the same value again only renews it.
fn next_seq(newest: Option<&Item>, new: &Item) -> i64 {
    let Some((newest, signed)) = newest.and_then(|item| Some((item, item.signed()?))) else {
        return 1;
    };
    signed.seq.saturating_add((newest.encoded() != new.encoded()).into())
}

fn read(source: impl Read) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(MAX_INPUT).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn read_key(path: &Path) -> Result<ItemKey, Usage> {
    let unusable =
        |reason: &dyn std::fmt::Display| Usage(format!("cannot use {}: {reason}", path.display()));
    let bytes = std::fs::File::open(path).and_then(read).map_err(|error| unusable(&error))?;
    let text = String::from_utf8_lossy(&bytes);
    let secret = match FromHex::from_hex(text.trim_start_matches('\u{feff}').trim()) {
        Ok(seed) => seed,
        Err(_) => {
            Keyring::parse(&text).map_err(|error| unusable(&error))?.keys()[0].derive("dht items")
        }
    };
    Ok(ItemKey::from_secret(&secret))
}
