//! The shared secrets that admit a node to a cluster, and the files that hold them.

use std::fmt;
use std::sync::Arc;

use super::Grant;

/// Begins a written key, and names the version of its format.
const KEY_PREFIX: &str = "bruit1-";

/// Names a key in handshakes and in status without giving anything of it away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyId(pub(crate) [u8; 8]);

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

/// A 256-bit secret that every member of a cluster, or both ends of a gateway, hold.
#[derive(Clone, PartialEq, Eq)]
pub struct ClusterKey {
    secret: [u8; 32],
    id: KeyId,
}

impl ClusterKey {
    /// A new, random key.
    pub fn generate() -> Self {
        Self::from_secret(rand::random())
    }

    pub(crate) fn from_secret(secret: [u8; 32]) -> Self {
        let mut id = [0; 8];
        id.copy_from_slice(&blake3::derive_key("bruit 1 key id", &secret)[..8]);
        Self { secret, id: KeyId(id) }
    }

    /// The secret as a line of a key file.
    pub fn reveal(&self) -> String {
        format!("{KEY_PREFIX}{}", hex::encode(self.secret))
    }

    /// The key's public name.
    pub fn id(&self) -> KeyId {
        self.id
    }

    /// A secret of its own for each `purpose`, from which the key cannot be recovered.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        blake3::derive_key(purpose, &self.secret)
    }
}

impl fmt::Debug for ClusterKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ClusterKey({})", self.id)
    }
}

/// Why a key file cannot be used. It never quotes the file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyFileError {
    /// The file holds only blank lines and comments.
    #[error("it holds no key: make one with `bruit keygen`")]
    Empty,
    /// The line with this number, counted from 1, is not a key.
    #[error(
        "line {0} is not a key: expected `{KEY_PREFIX}` and 64 hex digits, as `bruit keygen` prints"
    )]
    NotAKey(usize),
}

/// The keys that a node accepts. It dials with the first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keyring(Vec<ClusterKey>);

impl Keyring {
    /// Reads a key file: one key a line, with blank lines and `#` comments allowed.
    pub fn parse(text: &str) -> Result<Self, KeyFileError> {
        let mut keys = Vec::new();
        for (index, line) in text.lines().flat_map(|line| line.split('\r')).enumerate() {
            let line = line.split('#').next().unwrap_or_default();
            // Files that were joined can have a byte-order mark on any line.
            let line = line.trim_start_matches('\u{feff}').trim().to_ascii_lowercase();
            if line.is_empty() {
                continue;
            }
            let secret =
                line.strip_prefix(KEY_PREFIX).and_then(|hex| hex::FromHex::from_hex(hex).ok());
            keys.push(ClusterKey::from_secret(secret.ok_or(KeyFileError::NotAKey(index + 1))?));
        }
        if keys.is_empty() { Err(KeyFileError::Empty) } else { Ok(Self(keys)) }
    }

    /// The keys, the one in use first.
    pub fn keys(&self) -> &[ClusterKey] {
        &self.0
    }

    /// Whether it holds no key.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromIterator<ClusterKey> for Keyring {
    fn from_iter<I: IntoIterator<Item = ClusterKey>>(keys: I) -> Self {
        Self(keys.into_iter().collect())
    }
}

/// Everything that admits a peer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// Admits members. When it is empty, links use a key that is no secret, and stay on loopback.
    pub cluster: Keyring,
    /// Admits gateways. When it is empty, none is dialled.
    pub gateway: Keyring,
    /// Admit gateways that are not trusted.
    pub grants: Vec<Arc<Grant>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_reads_the_same_however_it_was_saved() {
        let keys = [ClusterKey::generate(), ClusterKey::generate()];
        let [first, second] = keys.each_ref().map(ClusterKey::reveal);
        let saved = format!("\u{feff}# ours\r\n\r\n  {first} # new\r\n{}", second.to_uppercase());
        assert_eq!(Keyring::parse(&saved), Ok(keys.into_iter().collect()));
    }

    #[test]
    fn a_bad_key_file_names_the_line_and_never_the_secret() {
        let key = ClusterKey::generate();
        let error = Keyring::parse(&format!("\n{}0\n", key.reveal())).unwrap_err();
        assert_eq!(error, KeyFileError::NotAKey(2));
        assert_eq!(Keyring::parse("# none\n"), Err(KeyFileError::Empty));
        assert!(!format!("{error} {key:?}").contains(&hex::encode(key.secret)[..8]));
    }
}
