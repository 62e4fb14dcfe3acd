//! How `pub`, `sub` and `request` reach a server.

use std::net::{Ipv6Addr, TcpStream, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::bail;
use percent_encoding::percent_decode_str;

use super::Usage;
use crate::client::{self, Login, Session, SessionError};

const LOGIN_TIME: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Remote {
    /// A relay's client port, or any NATS server: HOST:PORT, or a nats://, tls://, ws:// or wss://
    /// URL, which may hold credentials. Of several, the first that answers is used
    #[arg(long, short, value_name = "URL", default_value = "127.0.0.1:4222")]
    server: Vec<String>,
    /// Log in with the first token in this file
    #[arg(long, value_name = "FILE", conflicts_with = "user")]
    token_file: Option<PathBuf>,
    /// Log in as this user
    #[arg(long, value_name = "NAME", requires = "password_file")]
    user: Option<String>,
    /// The file that holds the user's password
    #[arg(long, value_name = "FILE", requires = "user")]
    password_file: Option<PathBuf>,
    /// Require TLS, and trust the system's certificate authorities
    #[arg(long)]
    tls: bool,
    /// Require TLS, and trust the certificate authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Require TLS, and begin it before the server's greeting
    #[arg(long)]
    tls_first: bool,
    /// Require TLS, and show the certificate chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

/// One server, as `--server` names it.
#[derive(Debug, PartialEq)]
struct Url<'a> {
    host: &'a str,
    port: u16,
    is_secure: bool,
    /// For WebSocket.
    path: Option<&'a str>,
    /// A token, or a user and a password.
    credentials: Option<(String, Option<String>)>,
}

impl<'a> Url<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("nats", text.trim()));
        let (is_secure, is_websocket, usual_port) = match scheme.to_ascii_lowercase().as_str() {
            "nats" => (false, false, 4222),
            "tls" => (true, false, 4222),
            "ws" => (false, true, 80),
            "wss" => (true, true, 443),
            _ => return None,
        };
        let (login, rest) = rest.rsplit_once('@').map_or((None, rest), |(a, b)| (Some(a), b));
        let (server, path) = rest.find('/').map_or((rest, "/"), |at| rest.split_at(at));
        let has_port = !server.ends_with(']') && server.parse::<Ipv6Addr>().is_err();
        let (host, port) = match server.rsplit_once(':').filter(|_| has_port) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (server, usual_port),
        };
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let credentials = login.map(|login| match login.split_once(':') {
            Some((user, password)) => (decode(user), Some(decode(password))),
            None => (decode(login), None),
        });
        let is_plain = rest.bytes().all(|byte| byte.is_ascii_graphic());
        let host = host.trim_matches(['[', ']']);
        (is_plain && !host.is_empty() && (is_websocket || path == "/")).then_some(Self {
            host,
            port,
            is_secure,
            path: is_websocket.then_some(path),
            credentials,
        })
    }

    /// `HOST:PORT`, which holds no secret.
    fn name(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

/// The URLs in a list. A comma in a password is no separator, since `@` follows before a scheme.
fn split_list(list: &str) -> Vec<&str> {
    let mut urls = Vec::new();
    let mut start = 0;
    for (at, _) in list.match_indices(',') {
        let before_next_scheme = list[at..].split("://").next().unwrap_or_default();
        if list[start..at].contains('@') || !before_next_scheme.contains('@') {
            urls.push(&list[std::mem::replace(&mut start, at + 1)..at]);
        }
    }
    urls.push(&list[start..]);
    urls
}

impl Remote {
    /// A session with the first server that takes one, and that server's name.
    pub fn connect(&self) -> anyhow::Result<(Session<TcpStream>, String)> {
        self.connect_from(0).map(|(session, name, _)| (session, name))
    }

    /// The same, going round from the server with this number, and with the number of the one that took it.
    pub fn connect_from(
        &self,
        first: usize,
    ) -> anyhow::Result<(Session<TcpStream>, String, usize)> {
        let urls = self.server.iter().flat_map(|list| split_list(list)).map(Url::parse);
        // The text is not quoted, since a URL may hold a password.
        let expected = "--server: expected HOST:PORT, or a nats://, tls://, ws:// or wss:// URL";
        let urls: Vec<_> = urls.collect::<Option<_>>().ok_or_else(|| Usage(expected.to_owned()))?;
        let mut failures = Vec::new();
        for (number, url) in urls.iter().enumerate().cycle().skip(first).take(urls.len()) {
            match open(url.host, url.port, &self.login(url).map_err(Usage)?) {
                Ok(session) => return Ok((session, url.name(), number)),
                Err(error) => failures.push(format!("{}: {error:#}", url.name())),
            }
        }
        bail!("cannot connect to {}", failures.join("; nor to "))
    }

    fn login(&self, url: &Url<'_>) -> Result<Login, String> {
        let secret = |path: &Option<PathBuf>| {
            let first = |path| client::read_secrets(path).map(|mut all| all.swap_remove(0));
            path.as_deref().map(first).transpose()
        };
        let (ca, identity) =
            (self.tls_ca.as_deref(), self.tls_cert.as_deref().zip(self.tls_key.as_deref()));
        let is_secure =
            url.is_secure || self.tls || self.tls_first || ca.is_some() || identity.is_some();
        let trust = is_secure.then(|| client::client_config(ca, identity)).transpose()?;
        let (token, user) = match url.credentials.clone() {
            Some((user, Some(password))) => (None, Some((user, password))),
            Some((token, None)) => (Some(token), None),
            None => {
                (secret(&self.token_file)?, self.user.clone().zip(secret(&self.password_file)?))
            }
        };
        Ok(Login {
            token,
            user,
            tls: trust.map(|trust| (trust, url.host.to_owned())),
            is_tls_first: self.tls_first,
            websocket: url.path.map(|path| (url.name(), path.to_owned())),
        })
    }
}

fn open(host: &str, port: u16, login: &Login) -> anyhow::Result<Session<TcpStream>> {
    let mut stream = Err(std::io::ErrorKind::NotFound.into());
    for address in (host, port).to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, LOGIN_TIME));
    }
    let stream = stream?;
    stream.set_nodelay(true)?;
    // A quiet subscriber would otherwise wait for ever on a host that has vanished.
    let keepalive = socket2::TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
    socket2::SockRef::from(&stream).set_tcp_keepalive(&keepalive)?;
    stream.set_read_timeout(Some(LOGIN_TIME))?;
    let session = match Session::open(stream, login) {
        Err(SessionError::Io(error)) if error.kind() == std::io::ErrorKind::WouldBlock => {
            bail!("no NATS server answered within {LOGIN_TIME:?}")
        }
        other => other?,
    };
    session.stream().set_read_timeout(None)?;
    Ok(session)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_read_as_nats_clients_write_them() {
        let list = "a, [::1]:5,TLS://ann:p%40,s/s@b:7,wss://t0ken@c/nats";
        let urls = Vec::from_iter(split_list(list).into_iter().flat_map(Url::parse));
        assert_eq!(
            Vec::from_iter(urls.iter().map(Url::name)),
            ["a:4222", "[::1]:5", "b:7", "c:443"]
        );
        assert_eq!(urls[2].credentials, Some(("ann".into(), Some("p@,s/s".into()))));
        assert_eq!((urls[3].path, urls[3].is_secure), (Some("/nats"), true));
        for wrong in ["", "http://a", "a:port", "nats://a/b", "ws://a/b c", "nats://ann:secret"] {
            assert_eq!(Url::parse(wrong), None, "{wrong}");
        }
    }
}
