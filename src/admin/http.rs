//! A small read-only HTTP server: one thread, one request for each connection, and caps on the
//! number of connections, the size of a request and the time that either may take.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

const MAX_CONNECTIONS: usize = 64;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
const CONNECTION_LIFETIME: Duration = Duration::from_secs(10);
/// How soon to accept again after a failure, such as a lack of descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
const LISTENER: Token = Token(MAX_CONNECTIONS);

pub(super) struct Response {
    /// The code and its phrase.
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: String,
}

impl Response {
    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }

    fn into_bytes(self, with_body: bool) -> Vec<u8> {
        let Self { status, content_type, body } = self;
        let length = body.len();
        let body = if with_body { &body } else { "" };
        format!(
            "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\
             Allow: GET, HEAD\r\nCache-Control: no-store\r\nX-Content-Type-Options: nosniff\r\n\
             Connection: close\r\n\r\n{body}"
        )
        .into_bytes()
    }
}

/// A bound admin port. Connections wait in the kernel until it is served.
pub struct Server {
    poll: Poll,
    listener: TcpListener,
    address: SocketAddr,
    connections: Vec<Option<Connection>>,
}

struct Connection {
    stream: TcpStream,
    deadline: Instant,
    phase: Phase,
}

enum Phase {
    Reading(Vec<u8>),
    Writing { response: Vec<u8>, written: usize },
}

impl Server {
    /// Takes the port.
    pub fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let mut listener = TcpListener::from_std(crate::io::socket::listen_tcp(address)?);
        let poll = Poll::new()?;
        poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
        let connections = std::iter::repeat_with(|| None).take(MAX_CONNECTIONS).collect();
        Ok(Self { poll, address: listener.local_addr()?, listener, connections })
    }

    /// The address, with its real port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Answers each request with what `route` returns for its path and query, until polling fails.
    pub(super) fn serve(mut self, mut route: impl FnMut(&str) -> Response) -> io::Error {
        let local_only = self.address.ip().is_loopback();
        let mut events = Events::with_capacity(MAX_CONNECTIONS + 1);
        let mut retry = None;
        loop {
            let deadlines = self.connections.iter().flatten().map(|each| each.deadline);
            let wake = deadlines.chain(retry).min();
            let timeout = wake.map(|wake| wake.saturating_duration_since(Instant::now()));
            match self.poll.poll(&mut events, timeout) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return error,
                _ => {}
            }
            let now = Instant::now();
            for event in &events {
                if let Some(slot) = self.connections.get_mut(event.token().0) {
                    slot.take_if(|connection| {
                        let outcome = connection.advance(local_only, &mut route);
                        !outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
                    });
                }
            }
            for slot in &mut self.connections {
                slot.take_if(|connection| connection.deadline <= now);
            }
            retry = self.accept();
        }
    }

    /// Accepts a few connections, and says when to go on if more may be waiting. Taking only a few
    /// gives each a turn to be read before later ones can displace it.
    fn accept(&mut self) -> Option<Instant> {
        let now = Instant::now();
        for _ in 0..MAX_CONNECTIONS / 4 {
            let mut stream = match self.listener.accept() {
                Ok((stream, _)) => stream,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                Err(_) => return Some(now + ACCEPT_RETRY),
            };
            // A free slot, or else the oldest: idle connections cannot lock out a health check.
            let (index, slot) = (self.connections.iter_mut().enumerate())
                .min_by_key(|(_, slot)| slot.as_ref().map(|each| each.deadline))?;
            let interest = Interest::READABLE | Interest::WRITABLE;
            if self.poll.registry().register(&mut stream, Token(index), interest).is_ok() {
                let deadline = now + CONNECTION_LIFETIME;
                *slot = Some(Connection { stream, deadline, phase: Phase::Reading(Vec::new()) });
            }
        }
        Some(now)
    }
}

impl Connection {
    /// Returns `Ok` when the connection is finished.
    fn advance(
        &mut self,
        local_only: bool,
        route: &mut impl FnMut(&str) -> Response,
    ) -> io::Result<()> {
        loop {
            match &mut self.phase {
                Phase::Reading(request) => {
                    let mut chunk = [0; 4096];
                    let length = self.stream.read(&mut chunk)?;
                    if length == 0 {
                        return Ok(());
                    }
                    request.extend_from_slice(&chunk[..length]);
                    if let Some(response) = answer(request, local_only, route) {
                        self.phase = Phase::Writing { response, written: 0 };
                    }
                }
                Phase::Writing { response, written } if *written < response.len() => {
                    *written += self.stream.write(&response[*written..])?;
                }
                Phase::Writing { .. } => return Ok(()),
            }
        }
    }
}

/// The bytes to send back, or `None` while the request is incomplete.
fn answer(
    bytes: &[u8],
    local_only: bool,
    route: &mut impl FnMut(&str) -> Response,
) -> Option<Vec<u8>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let response = match request.parse(bytes) {
        Ok(httparse::Status::Partial) if bytes.len() < MAX_REQUEST_BYTES => return None,
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            Response::text("431 Request Header Fields Too Large", "the request is too large")
        }
        Err(error) => Response::text("400 Bad Request", &error.to_string()),
        Ok(_) if !matches!(request.method, Some("GET" | "HEAD")) => {
            Response::text("405 Method Not Allowed", "this port is read-only")
        }
        Ok(_) if local_only && request.headers.iter().any(names_another_host) => Response::text(
            "421 Misdirected Request",
            "on loopback, the Host header must be localhost or an IP address",
        ),
        Ok(_) => route(request.path?),
    };
    Some(response.into_bytes(request.method != Some("HEAD")))
}

/// A web page can point its own name at 127.0.0.1, and read the port through its visitor's browser.
fn names_another_host(header: &httparse::Header<'_>) -> bool {
    let value = String::from_utf8_lossy(header.value);
    let host = value.split(':').next().unwrap_or_default();
    let local = host.starts_with('[')
        || host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok();
    header.name.eq_ignore_ascii_case("host") && !local
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn reply_to(request: &[u8]) -> Option<String> {
        let reply = answer(request, true, &mut |path| Response::text("200 OK", path));
        reply.map(|bytes| String::from_utf8(bytes).unwrap())
    }

    #[test]
    fn each_request_gets_the_status_that_it_deserves() {
        let endless = format!("GET /{}", "a".repeat(MAX_REQUEST_BYTES));
        for (request, status) in [
            ("GET /status?pretty HTTP/1.1\r\nHost: [::1]:7741\r\n\r\n", "200"),
            ("GET /status HTTP/1.0\n\n", "200"),
            ("GET /status HTTP/1.1\r\nHost: LocalHost:7741\r\n\r\n", "200"),
            ("GET /status HTTP/1.1\r\nhost: localhost.example:7741\r\n\r\n", "421"),
            ("POST /status HTTP/1.1\r\n\r\n", "405"),
            ("\u{16}\u{3}\u{1}", "400"),
            (&endless, "431"),
        ] {
            assert_eq!(&reply_to(request.as_bytes()).unwrap()[9..12], status, "{request:.60}");
        }
        assert_eq!(reply_to(b"GET /status HTTP/1.1\r\nHost"), None);
    }

    #[test]
    fn head_gives_the_length_without_the_body() {
        let reply = reply_to(b"HEAD /abc HTTP/1.1\r\n\r\n").unwrap();
        assert!(reply.contains("Content-Length: 5\r\n") && reply.ends_with("\r\n\r\n"), "{reply}");
    }

    #[test]
    fn idle_connections_cannot_lock_out_a_request() {
        let server = Server::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let address = server.address();
        let large = "x".repeat(8 << 20);
        std::thread::spawn(move || server.serve(|_| Response::text("200 OK", &large)));
        let connect = || std::net::TcpStream::connect(address).unwrap();
        let _idle: Vec<_> = (0..MAX_CONNECTIONS + 20).map(|_| connect()).collect();
        let mut stream = connect();
        stream.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        let reply = io::read_to_string(stream).unwrap();
        assert_eq!(reply.split_once("\r\n\r\n").unwrap().1.len(), (8 << 20) + 1);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_bytes_get_an_http_reply_or_none(tail: Vec<u8>, cut in 0usize..28) {
            let request = [&b"GET /status HTTP/1.1\r\nHost: a"[..cut], &tail, b"\r\n\r\n"].concat();
            prop_assert!(reply_to(&request).is_none_or(|reply| reply.starts_with("HTTP/1.1 ")));
        }
    }
}
