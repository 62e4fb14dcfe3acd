//! What lies between the NATS protocol and a socket: TLS, WebSocket, or one inside the other.

mod certificates;
mod pem;
mod tls;
mod upgrade;
mod websocket;

use std::io::IoSlice;

pub use certificates::client_config;
pub(super) use certificates::server_config;
pub(super) use tls::{HANDSHAKE_RECORD, Tls};
pub(super) use upgrade::Origins;
pub(super) use websocket::WebSocket;

/// Why a transport cannot go on.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The handshake or a record.
    #[error("TLS failed: {0}")]
    Tls(String),
    /// The upgrade or a frame.
    #[error("WebSocket failed: {0}")]
    WebSocket(String),
}

/// One end of a connection's layers. With neither, bytes pass as they are.
#[derive(Default)]
pub(super) struct Transport {
    pub tls: Option<Tls>,
    pub websocket: Option<WebSocket>,
}

impl Transport {
    /// Appends to `plain` the protocol's bytes that `wire` completes.
    pub fn open(&mut self, wire: &[u8], plain: &mut Vec<u8>) -> Result<(), Fault> {
        let mut take = |bytes: &[u8]| match &mut self.websocket {
            Some(websocket) => websocket.open(bytes, plain),
            None => {
                plain.extend_from_slice(bytes);
                Ok(())
            }
        };
        match &mut self.tls {
            Some(tls) => tls.open(wire, take),
            None => take(wire),
        }
    }

    /// Appends to `wire` what the layers owe, and then `plain`, which must be empty until a
    /// WebSocket is open.
    pub fn seal(&mut self, plain: &[IoSlice<'_>], wire: &mut Vec<u8>) {
        let mut put = |parts: &[IoSlice<'_>]| match &mut self.tls {
            Some(tls) => tls.seal(parts, wire),
            None => parts.iter().for_each(|part| wire.extend_from_slice(part)),
        };
        match &mut self.websocket {
            Some(websocket) => websocket.seal(plain, put),
            None => put(plain),
        }
    }

    /// Whether [`Transport::seal`] has something to write by itself.
    pub fn has_output(&self) -> bool {
        self.tls.as_ref().is_some_and(Tls::has_output)
            || self.websocket.as_ref().is_some_and(WebSocket::has_output)
    }

    /// Whether the next bytes may call for a signature to be made or checked.
    pub fn is_securing(&self) -> bool {
        self.tls.as_ref().is_some_and(Tls::is_handshaking)
    }

    /// Whether both handshakes are over.
    pub fn is_ready(&self) -> bool {
        !self.is_securing() && self.websocket.as_ref().is_none_or(WebSocket::is_open)
    }

    /// Whether the peer has said that it is done, and waits to hear the same.
    pub fn has_peer_closed(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_peer_closed)
            || self.websocket.as_ref().is_some_and(|websocket| websocket.has_peer_closed)
    }

    /// Appends to `wire` what ends each layer.
    pub fn close(&mut self, wire: &mut Vec<u8>) {
        self.websocket.iter_mut().for_each(WebSocket::close);
        self.seal(&[], wire);
        self.tls.iter_mut().for_each(|tls| tls.close(wire));
    }
}
