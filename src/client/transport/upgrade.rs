//! The HTTP exchange that opens a WebSocket (RFC 6455, section 4), and which pages may open one.

use std::net::IpAddr;

use data_encoding::BASE64;
use sha1::{Digest, Sha1};

/// Browsers send every cookie of the host.
pub(super) const MAX_HEAD: usize = 16 << 10;
const MAX_HEADERS: usize = 100;

/// The web pages whose scripts may connect. A browser lets any page dial any port, even one on
/// loopback, and says only which page it is.
#[derive(Clone, Debug, Default)]
pub struct Origins(Vec<String>);

impl Origins {
    /// With an empty list, only pages from loopback are let in.
    pub fn new(list: &[String]) -> Result<Self, String> {
        let each = list.iter().map(|text| match text.as_str() {
            "*" => Ok(text.clone()),
            _ => canonical(text)
                .ok_or_else(|| format!("{text:?} is neither * nor like https://app.example.com")),
        });
        each.collect::<Result<_, _>>().map(Self)
    }

    fn admit(&self, origin: &str) -> bool {
        let origin = canonical(origin);
        if self.0.is_empty() {
            return origin.is_some_and(|origin| is_loopback(&origin));
        }
        self.0.iter().any(|listed| listed == "*" || Some(listed) == origin.as_ref())
    }
}

/// `scheme://host[:port]` as a browser writes it.
fn canonical(origin: &str) -> Option<String> {
    let origin = origin.trim_end_matches('/').to_ascii_lowercase();
    let (scheme, host) = origin.split_once("://")?;
    let usual_port = if scheme == "https" { ":443" } else { ":80" };
    let host = host.strip_suffix(usual_port).unwrap_or(host);
    let is_host = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:[]".contains(&byte);
    (!host.is_empty() && host.bytes().all(is_host)).then(|| format!("{scheme}://{host}"))
}

fn is_loopback(origin: &str) -> bool {
    let host = origin.split_once("://").map_or("", |(_, host)| host);
    let host = match host.strip_prefix('[') {
        Some(rest) => rest.split(']').next(),
        None => host.split(':').next(),
    };
    host.is_some_and(|it| it == "localhost" || it.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()))
}

fn accept_key(key: &str) -> String {
    BASE64.encode(&Sha1::digest(format!("{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11")))
}

fn field<'a>(headers: &[httparse::Header<'a>], name: &str) -> Option<std::borrow::Cow<'a, str>> {
    let header = headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))?;
    Some(String::from_utf8_lossy(header.value.trim_ascii()))
}

/// Answers the request at the start of `head` into `out`, and returns its length once it is whole.
pub(super) fn answer(
    head: &[u8],
    origins: &Origins,
    out: &mut Vec<u8>,
) -> Result<Option<usize>, String> {
    let mut refuse = |status: &str, cause: String| {
        let len = cause.len() + 1;
        let fields = format!(
            "Content-Type: text/plain\r\nX-Content-Type-Options: nosniff\r\n\
             Sec-WebSocket-Version: 13\r\nConnection: close\r\nContent-Length: {len}"
        );
        out.extend_from_slice(format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n{cause}\n").as_bytes());
        Err(cause)
    };
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let len = match request.parse(&head[..head.len().min(MAX_HEAD)]) {
        Ok(httparse::Status::Complete(len)) => len,
        Ok(httparse::Status::Partial) if head.len() < MAX_HEAD => return Ok(None),
        Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return refuse(
                "431 Request Header Fields Too Large",
                "the request is too large".into(),
            );
        }
        Err(_) => return refuse("400 Bad Request", "the request is not HTTP".into()),
    };
    let field = |name| field(request.headers, name);
    let is_upgrade = request.method == Some("GET")
        && field("Upgrade").is_some_and(|it| it.eq_ignore_ascii_case("websocket"))
        && field("Sec-WebSocket-Version").is_some_and(|it| it == "13");
    let Some(key) = field("Sec-WebSocket-Key").filter(|_| is_upgrade) else {
        return refuse("400 Bad Request", "this port speaks NATS over WebSocket only".into());
    };
    if let Some(origin) = field("Origin").filter(|origin| !origins.admit(origin)) {
        let cause = format!("the origin {origin:.100?} is not in --client-websocket-origin");
        return refuse("403 Forbidden", cause);
    }
    let response = format!(
        "HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
         Sec-WebSocket-Accept: {}\r\n\r\n",
        accept_key(&key)
    );
    out.extend_from_slice(response.as_bytes());
    Ok(Some(len))
}

/// Writes a client's request into `out`, and returns the key that the response must hold.
pub(super) fn request(host: &str, path: &str, out: &mut Vec<u8>) -> String {
    let key = BASE64.encode(&rand::random::<[u8; 16]>());
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: {host}\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\
         Sec-WebSocket-Key: {key}\r\nSec-WebSocket-Version: 13\r\n\r\n"
    );
    out.extend_from_slice(request.as_bytes());
    accept_key(&key)
}

/// The length of the response at the start of `head`, once it is whole.
pub(super) fn check_response(head: &[u8], key: &str) -> Result<Option<usize>, String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    match response.parse(head) {
        Ok(httparse::Status::Partial) if head.len() < MAX_HEAD => Ok(None),
        Ok(httparse::Status::Complete(len)) => {
            match field(response.headers, "Sec-WebSocket-Accept") {
                Some(accept) if accept == key && response.code == Some(101) => Ok(Some(len)),
                _ => Err(format!("it answered with HTTP status {}", response.code.unwrap_or(0))),
            }
        }
        _ => Err("it does not speak HTTP".to_owned()),
    }
}
