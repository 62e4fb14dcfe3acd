//! What a node keeps across restarts, and its stored form.

use std::net::IpAddr;

use hex::FromHex;
use serde::{Deserialize, Serialize};

use super::{Contact, Identity};

const VERSION: u32 = 1;
/// Two tables of the largest size hold fewer on a network of any real size.
const MAX_CONTACTS: usize = 2048;

/// A node's identity, its addresses as others see them, and its contacts.
#[derive(Clone)]
pub struct Saved {
    pub(super) identity: Identity,
    pub(super) external: Vec<IpAddr>,
    pub(super) contacts: Vec<Contact>,
}

/// Why stored text cannot be used. It never quotes the text, which holds a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SavedError {
    /// It is not what this module writes.
    #[error("it is damaged; delete it to start with a new DHT id")]
    Damaged,
    /// A later release wrote it.
    #[error("it has format {0}, and this release reads format {VERSION}")]
    Version(u32),
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    secret: String,
    salt: String,
    external: Vec<IpAddr>,
    contacts: Vec<Contact>,
}

impl From<Identity> for Saved {
    fn from(identity: Identity) -> Self {
        Self { identity, external: Vec::new(), contacts: Vec::new() }
    }
}

impl Saved {
    /// Reads what [`Saved::to_json`] wrote.
    pub fn from_json(text: &str) -> Result<Self, SavedError> {
        let text = text.trim_start_matches('\u{feff}');
        let Header { version } = serde_json::from_str(text).map_err(|_| SavedError::Damaged)?;
        if version != VERSION {
            return Err(SavedError::Version(version));
        }
        let read = || {
            let Stored { secret, salt, external, mut contacts, .. } =
                serde_json::from_str(text).ok()?;
            let (secret, salt) = (FromHex::from_hex(secret).ok()?, FromHex::from_hex(salt).ok()?);
            contacts.truncate(MAX_CONTACTS);
            Some(Self { identity: Identity::from_parts(&secret, salt), external, contacts })
        };
        read().ok_or(SavedError::Damaged)
    }

    /// The stored form, which includes the private key.
    pub fn to_json(&self) -> String {
        let stored = Stored {
            version: VERSION,
            secret: hex::encode(self.identity.secret()),
            salt: hex::encode(self.identity.salt()),
            external: self.external.clone(),
            contacts: self.contacts.clone(),
        };
        serde_json::to_string_pretty(&stored).expect("every field is plain data") + "\n"
    }
}
