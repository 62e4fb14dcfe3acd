//! A plain NATS client that shares no code with the product, so that it can judge it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

/// A message as a subscriber got it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delivery {
    /// Its subject.
    pub subject: String,
    /// The subscription that it matched.
    pub sid: String,
    /// Where answers should go, or nothing.
    pub reply: String,
    /// Its header block, or nothing.
    pub headers: Vec<u8>,
    /// Its content.
    pub payload: Vec<u8>,
}

/// What a server sends, apart from the pings that the client answers by itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    /// `MSG` or `HMSG`.
    Message(Delivery),
    /// Any other line, without its ending: `PONG`, `+OK`, `-ERR ...` or `INFO ...`.
    Line(String),
    /// The server closed the connection.
    Closed,
}

/// One connection. A read that outlasts the stream's time-out fails the test.
pub struct Client {
    /// The server's `INFO`.
    pub info: serde_json::Value,
    reader: BufReader<TcpStream>,
    /// Messages that arrived while a `PONG` was awaited.
    early: VecDeque<Delivery>,
    subscriptions: u32,
}

impl Client {
    /// Reads the server's `INFO`, and sends nothing.
    #[track_caller]
    pub fn open(stream: TcpStream) -> Self {
        let mut reader = BufReader::new(stream);
        let mut line = String::new();
        reader.read_line(&mut line).expect("the server greets");
        let info = line.strip_prefix("INFO ").and_then(|json| serde_json::from_str(json).ok());
        let info = info.unwrap_or_else(|| panic!("expected INFO, got {line:?}"));
        Self { info, reader, early: VecDeque::new(), subscriptions: 0 }
    }

    /// Opens a session that understands headers.
    #[track_caller]
    pub fn connect(stream: TcpStream) -> Self {
        let mut client = Self::open(stream);
        client.send(b"CONNECT {\"verbose\":false,\"headers\":true,\"protocol\":1}\r\n");
        client.flush();
        client
    }

    /// The connection itself.
    pub fn stream(&self) -> &TcpStream {
        self.reader.get_ref()
    }

    /// Writes bytes as they are.
    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream().write_all(bytes.as_ref()).expect("the server takes what is sent");
    }

    /// Publishes a message.
    #[track_caller]
    pub fn publish(&mut self, subject: &str, payload: impl AsRef<[u8]>) {
        let payload = payload.as_ref();
        self.send(
            [format!("PUB {subject} {}\r\n", payload.len()).as_bytes(), payload, b"\r\n"].concat(),
        );
    }

    /// Subscribes, waits until the server has taken note, and returns the subscription's id.
    #[track_caller]
    pub fn subscribe(&mut self, subject: &str) -> u32 {
        self.subscriptions += 1;
        self.send(format!("SUB {subject} {}\r\n", self.subscriptions));
        self.flush();
        self.subscriptions
    }

    /// Waits until the server has handled all that was sent. It must have had no complaint.
    #[track_caller]
    pub fn flush(&mut self) {
        self.send(b"PING\r\n");
        loop {
            match self.read_wire() {
                Reply::Message(delivery) => self.early.push_back(delivery),
                Reply::Line(line) if line == "PONG" => return,
                Reply::Line(line) if !line.starts_with("-ERR") => {}
                other => panic!("expected PONG, got {other:?}"),
            }
        }
    }

    /// The next message. Nothing else may come first.
    #[track_caller]
    pub fn receive(&mut self) -> Delivery {
        match self.read() {
            Reply::Message(delivery) => delivery,
            other => panic!("expected a message, got {other:?}"),
        }
    }

    /// Every message that the server has sent by the time that it answers a ping.
    #[track_caller]
    pub fn drain(&mut self) -> Vec<Delivery> {
        self.flush();
        self.early.drain(..).collect()
    }

    /// Whatever the server sends next.
    #[track_caller]
    pub fn read(&mut self) -> Reply {
        match self.early.pop_front() {
            Some(delivery) => Reply::Message(delivery),
            None => self.read_wire(),
        }
    }

    #[track_caller]
    fn read_wire(&mut self) -> Reply {
        match self.try_read_wire() {
            Ok(reply) => reply,
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                panic!("gave up waiting for the server")
            }
            Err(error) if error.kind() == std::io::ErrorKind::InvalidData => panic!("{error}"),
            Err(_) => Reply::Closed,
        }
    }

    fn try_read_wire(&mut self) -> std::io::Result<Reply> {
        loop {
            let mut line = String::new();
            self.reader.read_line(&mut line)?;
            let Some(line) = line.strip_suffix("\r\n") else { return Ok(Reply::Closed) };
            let (subject, sid, reply, header_len, total_len) =
                match line.split(' ').collect::<Vec<_>>()[..] {
                    ["PING"] => {
                        self.stream().write_all(b"PONG\r\n")?;
                        continue;
                    }
                    ["MSG", subject, sid, total] => (subject, sid, "", "0", total),
                    ["MSG", subject, sid, reply, total] => (subject, sid, reply, "0", total),
                    ["HMSG", subject, sid, header, total] => (subject, sid, "", header, total),
                    ["HMSG", subject, sid, reply, header, total] => {
                        (subject, sid, reply, header, total)
                    }
                    _ => return Ok(Reply::Line(line.to_owned())),
                };
            let length = |text: &str| text.parse::<usize>().expect("a length is a number");
            let mut body = vec![0; length(total_len) + 2];
            self.reader.read_exact(&mut body)?;
            let body = body.strip_suffix(b"\r\n").expect("a message ends in CRLF");
            let (headers, payload) = body.split_at(length(header_len));
            return Ok(Reply::Message(Delivery {
                subject: subject.to_owned(),
                sid: sid.to_owned(),
                reply: reply.to_owned(),
                headers: headers.to_vec(),
                payload: payload.to_vec(),
            }));
        }
    }
}
