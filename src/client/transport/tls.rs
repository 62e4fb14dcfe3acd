//! Runs rustls over byte slices, for the server and the client alike.

use std::io::{BufRead, IoSlice, Write};
use std::sync::Arc;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, Connection, ServerConfig};

use super::Fault;
use super::certificates::{explain, names};

/// The first byte that a TLS client sends.
pub const HANDSHAKE_RECORD: u8 = 22;

/// One end of a TLS connection.
pub struct Tls {
    connection: Connection,
    /// Whether the peer has sent its closing alert, after which it waits for ours.
    pub has_peer_closed: bool,
}

impl From<rustls::Error> for Fault {
    fn from(error: rustls::Error) -> Self {
        Self::Tls(explain(&error))
    }
}

impl Tls {
    pub fn accept(config: Arc<ServerConfig>) -> Result<Self, Fault> {
        Ok(Self::new(rustls::ServerConnection::new(config)?))
    }

    pub fn connect(config: Arc<ClientConfig>, host: &str) -> Result<Self, Fault> {
        let name = ServerName::try_from(host.to_owned());
        let name = name.map_err(|_| rustls::Error::UnsupportedNameType)?;
        Ok(Self::new(rustls::ClientConnection::new(config, name)?))
    }

    fn new(connection: impl Into<Connection>) -> Self {
        let mut connection = connection.into();
        // Callers bound what they write at once.
        connection.set_buffer_limit(None);
        Self { connection, has_peer_closed: false }
    }

    /// Hands `take` the plain text that `sealed` completes.
    pub fn open(
        &mut self,
        mut sealed: &[u8],
        mut take: impl FnMut(&[u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let overfull = |error: std::io::Error| Fault::Tls(error.to_string());
        // After the peer's closing alert, nothing more is read.
        while !sealed.is_empty() && self.connection.read_tls(&mut sealed).map_err(overfull)? > 0 {
            self.has_peer_closed = self.connection.process_new_packets()?.peer_has_closed();
            let mut reader = self.connection.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                take(chunk)?;
                let len = chunk.len();
                reader.consume(len);
            }
        }
        Ok(())
    }

    /// Appends to `sealed` what the handshake owes and, once that is over, `plain`.
    pub fn seal(&mut self, plain: &[IoSlice<'_>], sealed: &mut Vec<u8>) {
        // Neither an unlimited buffer nor a vector takes less than all.
        let _ = self.connection.writer().write_vectored(plain);
        while self.connection.wants_write() && self.connection.write_tls(sealed).is_ok() {}
    }

    /// Whether [`Tls::seal`] has something to write by itself.
    pub fn has_output(&self) -> bool {
        self.connection.wants_write()
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    /// The names in the peer's certificate, which the handshake has verified.
    pub fn peer_names(&self) -> Vec<String> {
        let leaf = self.connection.peer_certificates().and_then(<[_]>::first);
        leaf.map(|der| names(der)).unwrap_or_default()
    }

    /// Appends the alert that ends the connection.
    pub fn close(&mut self, sealed: &mut Vec<u8>) {
        self.connection.send_close_notify();
        self.seal(&[], sealed);
    }
}
