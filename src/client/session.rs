//! The other end of the protocol: a small blocking client, for the command line and the benchmarks.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::sync::Arc;

use serde::Deserialize;

use super::parser::{Line, Unparsed, Words, verb};
use super::text;
use super::transport::{Fault, Tls, Transport, WebSocket};
use crate::gossip::Message;

const READ_SIZE: usize = 256 << 10;
/// Buffered commands are written out at this size.
const WRITE_SIZE: usize = 64 << 10;
/// An `INFO` line lists addresses, so it can be far longer than a command.
const MAX_LINE: usize = 1 << 20;
/// The most that any NATS server can be set to carry.
const MAX_PAYLOAD: usize = 64 << 20;

/// How a [`Session`] proves who it is, and checks the server.
#[derive(Clone, Default)]
pub struct Login {
    /// A token.
    pub token: Option<String>,
    /// A user's name and password.
    pub user: Option<(String, String)>,
    /// Whom to trust, and the name that the certificate must bear. With it, TLS is required.
    pub tls: Option<(Arc<rustls::ClientConfig>, String)>,
    /// Whether TLS begins before the server's greeting.
    pub is_tls_first: bool,
    /// The `Host` and the path to ask for, if the server is reached over WebSocket.
    pub websocket: Option<(String, String)>,
}

/// Why a [`Session`] cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum SessionError {
    /// The stream failed, or its time-out passed.
    #[error("{0}")]
    Io(std::io::Error),
    /// TLS or WebSocket failed.
    #[error("{0}")]
    Transport(#[from] Fault),
    /// The server sent `-ERR`. After some errors, such as a lack of permission, it carries on.
    #[error("the server said: {0}")]
    Refused(String),
    /// The server hung up.
    #[error("the server closed the connection")]
    Closed,
    /// What came back is not the NATS protocol.
    #[error("it does not speak the NATS protocol")]
    Garbled,
    /// The server requires TLS, and the login has none.
    #[error("the server requires TLS: give --tls or --tls-ca")]
    TlsRequired,
    /// The login requires TLS, and the server has none.
    #[error("the server does not offer TLS")]
    TlsMissing,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Info {
    max_payload: usize,
    tls_required: bool,
    tls_available: bool,
}

/// A connection to any NATS server, over a stream that the caller has opened.
pub struct Session<S> {
    stream: S,
    transport: Transport,
    info: Option<Info>,
    /// What the stream reads into. It grows while reads fill it.
    scratch: Vec<u8>,
    input: Vec<u8>,
    output: Vec<u8>,
    sealed: Vec<u8>,
    subscriptions: u64,
    unanswered_pings: usize,
}

impl<S: Read + Write> Session<S> {
    /// Greets the server and logs in.
    pub fn open(stream: S, login: &Login) -> Result<Self, SessionError> {
        let mut session = Self {
            stream,
            transport: Transport::default(),
            info: None,
            scratch: vec![0; 512],
            input: Vec::new(),
            output: Vec::new(),
            sealed: Vec::new(),
            subscriptions: 0,
            unanswered_pings: 0,
        };
        let start_tls = || {
            let tls = login.tls.as_ref();
            tls.map(|(config, host)| Tls::connect(config.clone(), host)).transpose()
        };
        let is_wrapped = login.is_tls_first || login.websocket.is_some();
        if is_wrapped {
            let websocket = login.websocket.as_ref();
            let websocket = websocket.map(|(host, path)| WebSocket::connect(host, path));
            session.transport = Transport { tls: start_tls()?, websocket };
            session.flush()?;
        }
        let info = loop {
            session.receive(|_| {})?;
            if let Some(info) = &session.info {
                break info;
            }
        };
        match &login.tls {
            _ if is_wrapped => {}
            None if info.tls_required => return Err(SessionError::TlsRequired),
            None => {}
            Some(_) if !info.tls_required && !info.tls_available => {
                return Err(SessionError::TlsMissing);
            }
            Some(_) => session.transport.tls = start_tls()?,
        }
        let (user, pass) = login.user.clone().unzip();
        let options = serde_json::json!({
            "verbose": false, "pedantic": false, "headers": true, "no_responders": true, "protocol": 1,
            "lang": "rust", "name": "bruit", "version": env!("CARGO_PKG_VERSION"),
            "auth_token": login.token, "user": user, "pass": pass,
        });
        session.output.extend_from_slice(format!("CONNECT {options}\r\n").as_bytes());
        session.confirm()?;
        Ok(session)
    }

    /// The stream, for setting time-outs and waiting on it.
    pub fn stream(&self) -> &S {
        &self.stream
    }

    /// The largest message, payload and headers, that the server takes.
    pub fn max_payload(&self) -> usize {
        self.info.as_ref().map_or(0, |info| info.max_payload)
    }

    /// Buffers a publication, and writes the buffer out when it is full.
    #[inline]
    pub fn publish(&mut self, message: &Message<'_>) -> Result<(), SessionError> {
        text::write_publication(message, &mut self.output);
        if self.output.len() >= WRITE_SIZE { self.flush() } else { Ok(()) }
    }

    /// Buffers a subscription. It is in force after the next [`Session::confirm`].
    pub fn subscribe(&mut self, pattern: &str) -> Result<(), SessionError> {
        self.subscribe_in(pattern, None)
    }

    /// The same, in a queue group if one is given.
    pub fn subscribe_in(&mut self, pattern: &str, queue: Option<&str>) -> Result<(), SessionError> {
        self.subscriptions += 1;
        let queue = queue.map(|name| format!("{name} ")).unwrap_or_default();
        write!(self.output, "SUB {pattern} {queue}{}\r\n", self.subscriptions)
            .map_err(SessionError::Io)
    }

    /// Buffers the end of the last subscription, for when it has had `limit` messages in all.
    pub fn unsubscribe_after(&mut self, limit: u64) -> Result<(), SessionError> {
        write!(self.output, "UNSUB {} {limit}\r\n", self.subscriptions).map_err(SessionError::Io)
    }

    /// Buffers a `PING`. Its answer shows that the server has accepted everything before it.
    pub fn ping(&mut self) {
        self.output.extend_from_slice(b"PING\r\n");
        self.unanswered_pings += 1;
    }

    /// How many pings are still to be answered.
    pub fn unanswered_pings(&self) -> usize {
        self.unanswered_pings
    }

    /// Writes out what is buffered.
    pub fn flush(&mut self) -> Result<(), SessionError> {
        let bytes = match &mut self.transport {
            Transport { tls: None, websocket: None } => &self.output,
            transport => {
                self.sealed.clear();
                transport.seal(&[IoSlice::new(&self.output)], &mut self.sealed);
                &self.sealed
            }
        };
        let written = self.stream.write_all(bytes);
        self.output.clear();
        written.map_err(SessionError::Io)
    }

    /// Waits until the server has accepted everything so far. Messages that arrive meanwhile are
    /// dropped; to keep them, use [`Session::ping`] and [`Session::receive`].
    pub fn confirm(&mut self) -> Result<(), SessionError> {
        self.ping();
        self.flush()?;
        while self.unanswered_pings > 0 {
            self.receive(|_| {})?;
        }
        Ok(())
    }

    /// Reads the stream once, hands each complete message to `take`, and answers pings.
    #[inline]
    pub fn receive(&mut self, mut take: impl FnMut(Message<'_>)) -> Result<(), SessionError> {
        self.receive_each(|_, message| take(message))
    }

    /// As [`Session::receive`], with each message's subscription. They count from 1.
    #[inline]
    pub fn receive_each(
        &mut self,
        mut take: impl FnMut(&[u8], Message<'_>),
    ) -> Result<(), SessionError> {
        self.read()?;
        let input = std::mem::take(&mut self.input);
        let (mut rest, mut outcome) = (&input[..], Ok(()));
        loop {
            match self.step(rest, &mut take, &mut outcome) {
                Ok(len) => rest = &rest[len..],
                Err(Unparsed::ShortLine | Unparsed::ShortPayload(_)) => break,
                Err(_) => return Err(SessionError::Garbled),
            }
        }
        let used = input.len() - rest.len();
        self.input = input;
        self.input.drain(..used);
        outcome.and_then(|()| self.flush())
    }

    fn read(&mut self) -> Result<(), SessionError> {
        if self.transport.has_peer_closed() {
            return Err(SessionError::Closed);
        }
        let len = match self.stream.read(&mut self.scratch) {
            Ok(0) => return Err(SessionError::Closed),
            Ok(len) => len,
            Err(error) if error.kind() == ErrorKind::Interrupted => 0,
            Err(error) => return Err(SessionError::Io(error)),
        };
        self.transport.open(&self.scratch[..len], &mut self.input)?;
        if len == self.scratch.len() && len < READ_SIZE {
            self.scratch.resize(2 * len, 0);
        }
        Ok(())
    }

    /// Acts on what `input` starts with, and returns its length.
    #[inline]
    fn step(
        &mut self,
        input: &[u8],
        take: &mut impl FnMut(&[u8], Message<'_>),
        outcome: &mut Result<(), SessionError>,
    ) -> Result<usize, Unparsed> {
        const MSG: u64 = verb(b"msg");
        const HMSG: u64 = verb(b"hmsg");
        const PING: u64 = verb(b"ping");
        const PONG: u64 = verb(b"pong");
        const INFO: u64 = verb(b"info");
        const OK: u64 = verb(b"+ok");
        const ERR: u64 = verb(b"-err");

        let line = Line::read(input, MAX_LINE)?;
        match line.verb {
            MSG | HMSG => {
                let mut words = Words(line.arguments);
                let (subject, sid) = (words.next(), words.next());
                let (message, len) =
                    line.body(input, subject, words, line.verb == HMSG, MAX_PAYLOAD)?;
                take(sid, message);
                return Ok(len);
            }
            PING => self.output.extend_from_slice(b"PONG\r\n"),
            PONG => self.unanswered_pings = self.unanswered_pings.saturating_sub(1),
            INFO if self.info.is_none() => {
                let info = serde_json::from_slice(line.arguments);
                self.info = Some(info.map_err(|_| Unparsed::BadArguments)?);
            }
            ERR if outcome.is_ok() => {
                let text = String::from_utf8_lossy(line.arguments);
                *outcome = Err(SessionError::Refused(text.trim_matches([' ', '\'']).to_owned()));
            }
            INFO | OK | ERR => {}
            _ => return Err(Unparsed::UnknownOperation),
        }
        Ok(line.len)
    }
}
