//! The Unix socket through which a node's owner bans peers. A connection carries one request and
//! one answer, each as JSON that ends where its sender stops writing.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Shutdown};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::{Deserialize, Serialize};

use super::{Admin, SHARD_PATIENCE};
use crate::gossip::Ban;

const MAX_MESSAGE_BYTES: u64 = 4096;
const PATIENCE: Duration = SHARD_PATIENCE.saturating_mul(2);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// The fewest digits of an id that may stand for it.
const MIN_PREFIX: usize = 4;

/// A peer is named by its id, the start of a neighbour's id, a neighbour's address, or an IP address.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    Ban { peer: String, duration: Option<Duration> },
    Unban { peer: String },
}

/// What was done, or why not.
type Answer = Result<String, String>;

/// A bound control socket.
pub struct Socket {
    listener: UnixListener,
    /// A path, or `@` and an abstract name.
    pub name: String,
}

fn address(name: &str) -> io::Result<SocketAddr> {
    match name.strip_prefix('@') {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(name),
    }
}

impl Socket {
    /// Binds a file at `path`, or else an abstract name that no other user can guess and take first.
    pub fn bind(path: Option<&Path>) -> io::Result<Self> {
        let Some(path) = path else {
            let name = format!("@bruit-{:016x}", rand::random::<u64>());
            return Ok(Self { listener: UnixListener::bind_addr(&address(&name)?)?, name });
        };
        // A node that was killed leaves its socket behind. Nothing else is ever removed.
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        if is_socket
            && UnixStream::connect(path).is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Self { listener, name: std::path::absolute(path)?.display().to_string() })
    }

    /// Answers for as long as the process lives.
    pub fn serve(self, admin: Arc<Admin>) -> io::Result<()> {
        let serve = move || {
            for stream in self.listener.incoming() {
                let Ok(mut stream) = stream else {
                    std::thread::sleep(ACCEPT_RETRY);
                    continue;
                };
                let answer: Answer = answer(&stream, &admin).map_err(|error| error.to_string());
                // A caller that has left needs no answer.
                let _ = send(&mut stream, &answer);
            }
        };
        std::thread::Builder::new().name("bruit-control".to_owned()).spawn(serve).map(drop)
    }
}

/// Sends a request to the socket called `name`, and returns what the node did.
pub fn ask(name: &str, request: &Request) -> anyhow::Result<String> {
    let mut stream = address(name)
        .and_then(|address| UnixStream::connect_addr(&address))
        .with_context(|| format!("cannot reach the control socket {name}, on this host"))?;
    // A node that refuses the caller does not read the request, but it does say why.
    let sent = send(&mut stream, request);
    let answer = receive::<Answer>(&stream).or_else(|error| sent.and(Err(error)));
    answer.with_context(|| format!("no answer from {name}"))?.map_err(|reason| anyhow!(reason))
}

fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(message)?)?;
    stream.shutdown(Shutdown::Write)
}

fn receive<T: serde::de::DeserializeOwned>(stream: &UnixStream) -> io::Result<T> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let reader = io::BufReader::new(stream.take(MAX_MESSAGE_BYTES));
    Ok(T::deserialize(&mut serde_json::Deserializer::from_reader(reader))?)
}

fn answer(stream: &UnixStream, admin: &Admin) -> anyhow::Result<String> {
    // Nothing is read from a stranger, who therefore cannot keep the owner waiting.
    let user = getsockopt(stream, PeerCredentials)?.uid();
    if user != 0 && user != nix::unistd::geteuid().as_raw() {
        tracing::warn!(user, "refused a control connection from another user");
        bail!("only the user that runs the node, and root, may do that");
    }
    match receive(stream)? {
        Request::Ban { peer, duration } => {
            let ban = resolve(&peer, admin)?;
            admin.node.ban(ban, duration)?;
            let term = match duration {
                Some(duration) => format!("for {}", humantime::format_duration(duration)),
                None => "until the node stops".to_owned(),
            };
            tracing::warn!(peer = %name(ban), term, user, "banned");
            Ok(format!("banned {} {term}", name(ban)))
        }
        Request::Unban { peer } => {
            let ban = resolve(&peer, admin)?;
            ensure!(admin.node.unban(ban)?, "{} is not banned", name(ban));
            tracing::info!(peer = %name(ban), user, "unbanned");
            Ok(format!("unbanned {}", name(ban)))
        }
    }
}

/// The id or the address that a ban is for.
pub fn name(ban: Ban) -> String {
    match ban {
        Ban::Node(id) => id.to_string(),
        Ban::Address(ip) => ip.to_string(),
    }
}

/// Whether `peer` has one of the forms that a [`Request`] takes.
pub fn is_peer(peer: &str) -> bool {
    let is_id =
        (MIN_PREFIX..=32).contains(&peer.len()) && peer.bytes().all(|b| b.is_ascii_hexdigit());
    is_id || peer.parse::<IpAddr>().is_ok() || peer.parse::<std::net::SocketAddr>().is_ok()
}

fn resolve(peer: &str, admin: &Admin) -> anyhow::Result<Ban> {
    ensure!(is_peer(peer), "expected a node id or an address");
    if let Ok(ban) = peer.parse().map(Ban::Node).or_else(|_| peer.parse().map(Ban::Address)) {
        return Ok(ban);
    }
    let status = admin.snapshot(SHARD_PATIENCE)?.status;
    let neighbors = status.neighbors().into_iter().map(|it| (it.peer.id, Some(it.peer.address)));
    let banned = status.bans.iter().filter_map(|each| match each.ban {
        Ban::Node(id) => Some((id, None)),
        Ban::Address(_) => None,
    });
    let (prefix, address) = (peer.to_ascii_lowercase(), peer.parse().ok());
    let ids: std::collections::BTreeSet<_> = (neighbors.chain(banned))
        .filter(|(id, at)| id.to_string().starts_with(&prefix) || (at.is_some() && *at == address))
        .map(|(id, _)| id)
        .collect();
    ensure!(ids.len() < 2, "{} nodes match {peer}: give more of the id", ids.len());
    let id = ids
        .first()
        .with_context(|| format!("no neighbour or ban matches {peer}: give a whole id"))?;
    Ok(Ban::Node(*id))
}
