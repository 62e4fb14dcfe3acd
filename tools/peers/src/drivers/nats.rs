//! Pipelined clients of the NATS protocol on bare sockets, so that no client library holds a server back.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::TOPIC;
use crate::load::Publisher;
use crate::tally::{SUBSCRIBERS, Tally};

const READ_BYTES: usize = 1 << 20;

pub(super) struct Connection {
    stream: TcpStream,
    /// The `PUB` line, made once: all payloads of a run have one size.
    line: String,
    pending: Vec<u8>,
}

pub(super) async fn connect(
    publish_port: u16,
    subscribe_port: u16,
    tally: &Arc<Tally>,
) -> Result<Connection> {
    for subscriber in 0..SUBSCRIBERS {
        let (stream, tally) = (open(subscribe_port).await?, tally.clone());
        tokio::spawn(async move {
            if let Err(error) = subscribe(stream, subscriber, &tally).await {
                eprintln!("subscriber {subscriber}: {error:#}");
            }
        });
    }
    Ok(Connection { stream: open(publish_port).await?, line: String::new(), pending: Vec::new() })
}

async fn open(port: u16) -> Result<TcpStream> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    stream.set_nodelay(true)?;
    stream.write_all(b"CONNECT {\"verbose\":false,\"pedantic\":false}\r\n").await?;
    Ok(stream)
}

async fn subscribe(mut stream: TcpStream, subscriber: usize, tally: &Tally) -> Result<()> {
    stream.write_all(format!("SUB {TOPIC} 1\r\n").as_bytes()).await?;
    let mut input = BytesMut::new();
    loop {
        input.reserve(READ_BYTES);
        ensure!(stream.read_buf(&mut input).await? > 0, "the server closed the connection");
        while let Some(newline) = input.iter().position(|&byte| byte == b'\n') {
            let (line, rest) = input.split_at(newline + 1);
            let mut used = line.len();
            if line.starts_with(b"MSG ") {
                let digits =
                    line.trim_ascii_end().rsplit(|&byte| byte == b' ').next().context("no size")?;
                let size: usize = str::from_utf8(digits)?.parse()?;
                let Some(payload_and_crlf) = rest.get(..size + 2) else { break };
                tally.receive(subscriber, &payload_and_crlf[..size]);
                used += payload_and_crlf.len();
            } else if line.starts_with(b"PING") {
                stream.write_all(b"PONG\r\n").await?;
            } else if line.starts_with(b"-ERR") {
                bail!("the server said {}", line.escape_ascii());
            }
            input.advance(used);
        }
    }
}

impl Publisher for Connection {
    async fn publish(&mut self, payload: &[u8]) -> Result<()> {
        if self.line.is_empty() {
            self.line = format!("PUB {TOPIC} {}\r\n", payload.len());
        }
        for part in [self.line.as_bytes(), payload, b"\r\n"] {
            self.pending.extend_from_slice(part);
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        self.stream.write_all(&self.pending).await?;
        self.pending.clear();
        Ok(())
    }
}
