//! Asks a running node for its status.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, bail};
use serde::de::DeserializeOwned;

/// Longer than a node waits for its shards, so that it is the node that names a stuck one.
const PATIENCE: Duration = super::SHARD_PATIENCE.saturating_mul(2);
const MAX_RESPONSE_BYTES: u64 = 256 << 20;

/// The status, as [`Status`](super::Status) or as plain JSON, from the first of one admin port's
/// `addresses` that takes a connection.
pub(crate) fn fetch_status<T: DeserializeOwned>(addresses: &[SocketAddr]) -> anyhow::Result<T> {
    fetch(addresses, "/status")
}

/// As [`fetch_status`], for any path that answers in JSON.
pub(crate) fn fetch<T: DeserializeOwned>(
    addresses: &[SocketAddr],
    path: &str,
) -> anyhow::Result<T> {
    let mut outcome = Err(anyhow::anyhow!("the admin port's name has no address"));
    for address in addresses {
        outcome = outcome.or_else(|_| {
            TcpStream::connect_timeout(address, PATIENCE)
                .map(|stream| (address, stream))
                .with_context(|| format!("no node has its --admin port at {address}"))
        });
    }
    let (address, stream) = outcome?;
    let body = get(stream, path).with_context(|| format!("no status from {address}"))?;
    serde_json::from_slice(&body).with_context(|| format!("cannot read the status of {address}"))
}

fn get(mut stream: TcpStream, path: &str) -> anyhow::Result<Vec<u8>> {
    stream.set_read_timeout(Some(PATIENCE))?;
    let request = format!("GET {path} HTTP/1.0\r\nHost: {}\r\n\r\n", stream.peer_addr()?);
    stream.write_all(request.as_bytes())?;

    let mut bytes = Vec::new();
    let outcome = stream.take(MAX_RESPONSE_BYTES).read_to_end(&mut bytes);
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    let Ok(httparse::Status::Complete(head)) = response.parse(&bytes) else {
        if bytes.is_empty() && outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            bail!("it did not answer within {PATIENCE:?}");
        }
        bail!("it does not speak HTTP; is that the admin port?");
    };
    outcome?;
    if response.code != Some(200) {
        let body = String::from_utf8_lossy(&bytes[head..]);
        bail!("{} {:.200}", response.code.unwrap_or(0), body.lines().next().unwrap_or(""));
    }
    Ok(bytes.split_off(head))
}
