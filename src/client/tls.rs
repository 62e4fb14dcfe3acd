//! Runs rustls over byte slices, for the server and the client alike.

use std::io::{BufRead, Write};
use std::path::Path;
use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{
    ClientConfig, ConfigBuilder, ConfigSide, Connection, RootCertStore, ServerConfig,
    WantsVerifier, WantsVersions,
};

use super::access::read_text;

/// The first byte that a TLS client sends.
pub(super) const HANDSHAKE_RECORD: u8 = 22;

/// One end of a TLS connection.
pub(super) struct Tls {
    connection: Connection,
    /// Whether the peer has sent its closing alert, after which it waits for ours.
    pub has_peer_closed: bool,
}

impl Tls {
    pub fn accept(config: Arc<ServerConfig>) -> Result<Self, rustls::Error> {
        rustls::ServerConnection::new(config).map(Self::new)
    }

    pub fn connect(config: Arc<ClientConfig>, host: &str) -> Result<Self, rustls::Error> {
        let name = ServerName::try_from(host.to_owned());
        let name = name.map_err(|_| rustls::Error::UnsupportedNameType)?;
        rustls::ClientConnection::new(config, name).map(Self::new)
    }

    fn new(connection: impl Into<Connection>) -> Self {
        let mut connection = connection.into();
        // Callers bound what they write at once.
        connection.set_buffer_limit(None);
        Self { connection, has_peer_closed: false }
    }

    /// Appends to `plain` what `sealed` completes.
    pub fn open(&mut self, mut sealed: &[u8], plain: &mut Vec<u8>) -> std::io::Result<()> {
        // After the peer's closing alert, nothing more is read.
        while !sealed.is_empty() && self.connection.read_tls(&mut sealed)? > 0 {
            let state = self.connection.process_new_packets().map_err(std::io::Error::other)?;
            self.has_peer_closed = state.peer_has_closed();
            let mut reader = self.connection.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                plain.extend_from_slice(chunk);
                let len = chunk.len();
                reader.consume(len);
            }
        }
        Ok(())
    }

    /// Appends to `sealed` what the handshake owes and, once that is over, `plain`.
    pub fn seal(&mut self, plain: &[u8], sealed: &mut Vec<u8>) {
        // Neither an unlimited buffer nor a vector refuses a write.
        let _ = self.connection.writer().write_all(plain);
        while self.connection.wants_write() && self.connection.write_tls(sealed).is_ok() {}
    }

    /// Whether [`Tls::seal`] has something to write by itself.
    pub fn has_output(&self) -> bool {
        self.connection.wants_write()
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    /// Appends the alert that ends the connection.
    pub fn close(&mut self, sealed: &mut Vec<u8>) {
        self.connection.send_close_notify();
        self.seal(&[], sealed);
    }
}

pub(super) fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let text = read_text(path)?;
    let all = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>();
    let all = all.ok().filter(|all| !all.is_empty());
    all.ok_or_else(|| format!("{} holds no certificate in PEM", path.display()))
}

pub(super) fn server_config(
    chain: Vec<CertificateDer<'static>>,
    key_file: &Path,
) -> Result<Arc<ServerConfig>, String> {
    let key = PrivateKeyDer::from_pem_slice(read_text(key_file)?.as_bytes())
        .map_err(|_| format!("{} holds no unencrypted private key in PEM", key_file.display()))?;
    let config = with_defaults(ServerConfig::builder_with_provider)
        .with_no_client_auth()
        .with_single_cert(chain, key);
    config.map(Arc::new).map_err(|error| format!("it does not fit the certificate: {error}"))
}

/// A client's TLS settings, trusting the certificate authorities in the PEM file at `path`.
pub fn trusting(path: &Path) -> Result<Arc<ClientConfig>, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(read_certificates(path)?);
    Ok(Arc::new(
        with_defaults(ClientConfig::builder_with_provider)
            .with_root_certificates(roots)
            .with_no_client_auth(),
    ))
}

fn with_defaults<Side: ConfigSide>(
    start: fn(Arc<CryptoProvider>) -> ConfigBuilder<Side, WantsVersions>,
) -> ConfigBuilder<Side, WantsVerifier> {
    let builder = start(aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions();
    builder.expect("the default provider has the default versions")
}
