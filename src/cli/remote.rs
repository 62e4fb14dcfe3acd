//! How `pub` and `sub` reach a server.

use std::net::{Ipv6Addr, TcpStream, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;

use super::Usage;
use crate::client::{self, Login, Session, SessionError};

const DEFAULT_PORT: u16 = 4222;
const SYSTEM_AUTHORITIES: &str = "/etc/ssl/certs/ca-certificates.crt";
const LOGIN_TIME: Duration = Duration::from_secs(10);
const KEEPALIVE: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Remote {
    /// The client port of a relay, or of any NATS server
    #[arg(long, short, value_name = "HOST:PORT", default_value = "127.0.0.1:4222")]
    server: String,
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
}

impl Remote {
    pub fn server(&self) -> &str {
        &self.server
    }

    pub fn connect(&self) -> anyhow::Result<Session<TcpStream>> {
        let (host, port) = self.host_and_port()?;
        let login = self.login(host).map_err(Usage)?;
        open(host, port, &login).with_context(|| format!("cannot connect to {}", self.server))
    }

    fn host_and_port(&self) -> Result<(&str, u16), Usage> {
        let server = self.server.strip_prefix("nats://").unwrap_or(&self.server);
        let has_port = !server.ends_with(']') && server.parse::<Ipv6Addr>().is_err();
        let (host, port) = match server.rsplit_once(':').filter(|_| has_port) {
            Some((host, port)) => (host, port.parse().ok()),
            None => (server, Some(DEFAULT_PORT)),
        };
        // The text is not quoted, since a URL may hold a password.
        let port = port.filter(|_| !host.is_empty() && !host.contains(['@', '/']));
        let port = port.ok_or_else(|| Usage("--server: expected HOST:PORT".to_owned()))?;
        Ok((host.trim_matches(['[', ']']), port))
    }

    fn login(&self, host: &str) -> Result<Login, String> {
        let secret = |path: &Option<PathBuf>| {
            let first = |path| client::read_secrets(path).map(|mut all| all.swap_remove(0));
            path.as_deref().map(first).transpose()
        };
        let system = self.tls.then_some(Path::new(SYSTEM_AUTHORITIES));
        let trust = self.tls_ca.as_deref().or(system).map(client::trusting).transpose()?;
        Ok(Login {
            token: secret(&self.token_file)?,
            user: self.user.clone().zip(secret(&self.password_file)?),
            tls: trust.map(|trust| (trust, host.to_owned())),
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
            anyhow::bail!("no NATS server answered within {LOGIN_TIME:?}")
        }
        other => other?,
    };
    session.stream().set_read_timeout(None)?;
    Ok(session)
}
