//! The benchmark's end of a ledger connection.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::dlt::wire::{FORWARD, Frame, HEADER_LEN, Hello, MAX_PAYLOAD, Message, Position};

pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// Small enough to stay in the cache.
const READ_BYTES: usize = 256 << 10;

pub(super) struct Link {
    pub stream: TcpStream,
    /// Where the other end stood when it said hello.
    pub theirs: Position,
    buffer: Vec<u8>,
    filled: usize,
}

impl Link {
    /// Connects as a node that has no blocks.
    pub fn dial(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&address, PATIENCE);
        Self::greet(
            stream.with_context(|| format!("cannot connect to {address}"))?,
            Position::default(),
        )
    }

    /// Says hello, and waits for the other end's.
    pub fn greet(stream: TcpStream, position: Position) -> Result<Self> {
        let mut link = Self::new(stream)?;
        let mut header = [0; HEADER_LEN];
        link.stream.read_exact(&mut header).context("the node did not say hello")?;
        let mut frame = header.to_vec();
        frame.resize(Frame::measure(&header)?.unwrap_or_default(), 0);
        link.stream.read_exact(&mut frame[HEADER_LEN..])?;
        let hello = Frame::split_off(&mut frame.as_slice())?.map(Message::parse).transpose()?;
        let Some(Message::Hello(hello)) = hello else {
            anyhow::bail!("the node did not say hello")
        };
        link.theirs = hello.position;
        link.send(&Message::Hello(Hello {
            version: 1,
            position,
            node_status: FORWARD,
            ..Hello::default()
        }))?;
        Ok(link)
    }

    pub fn new(stream: TcpStream) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        let buffer = vec![0; HEADER_LEN + MAX_PAYLOAD + READ_BYTES];
        Ok(Self { stream, theirs: Position::default(), buffer, filled: 0 })
    }

    pub fn send(&mut self, message: &Message<'_>) -> Result<()> {
        let mut frame = Vec::new();
        message.write(&mut frame);
        Ok(self.stream.write_all(&frame)?)
    }

    /// Reads once, and hands over the frames that are then whole.
    pub fn receive(&mut self, mut take: impl FnMut(Frame<'_>) -> Result<()>) -> Result<()> {
        let read = self.stream.read(&mut self.buffer[self.filled..][..READ_BYTES]);
        let read = read.context("the node has stopped answering")?;
        ensure!(read > 0, "the node closed the connection");
        let end = self.filled + read;
        let mut rest = &self.buffer[..end];
        while let Some(frame) = Frame::split_off(&mut rest)? {
            take(frame)?;
        }
        self.filled = rest.len();
        if self.filled < end {
            self.buffer.copy_within(end - self.filled..end, 0);
        }
        Ok(())
    }
}
