//! Public keys, and the signatures that they are recovered from.

use std::fmt;
use std::str::FromStr;

use ripemd::{Digest as _, Ripemd160};
use secp256k1::ecdsa::{RecoverableSignature, RecoveryId};

use super::Digest;
use super::reader::{Field, Reader, WireError};

const TEXT_PREFIX: &str = "VIZ";

/// A compressed secp256k1 key, written `VIZ5eYF…`. All zeros stands for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PublicKey(pub [u8; 33]);

impl Default for PublicKey {
    fn default() -> Self {
        Self([0; 33])
    }
}

impl PublicKey {
    /// The key that made `signature` over `digest`, if the signature has the form that nodes demand.
    pub fn recover(digest: &Digest, signature: &[u8; 65]) -> Option<Self> {
        if !is_canonical(signature) {
            return None;
        }
        let id = RecoveryId::from_u8_masked(signature[0] - 27);
        let signature = RecoverableSignature::from_compact(&signature[1..], id).ok()?;
        let key = signature.recover_ecdsa(secp256k1::Message::from_digest(*digest)).ok()?;
        Some(Self(key.serialize()))
    }

    fn checksum(&self) -> [u8; 4] {
        let digest = Ripemd160::digest(self.0);
        [digest[0], digest[1], digest[2], digest[3]]
    }
}

/// Whether r and s each fill 32 bytes exactly as signed numbers, behind a known first byte.
pub(crate) fn is_canonical(signature: &[u8; 65]) -> bool {
    let fills =
        |at: usize| signature[at] < 0x80 && (signature[at] > 0 || signature[at + 1] >= 0x80);
    (27..=34).contains(&signature[0]) && fills(1) && fills(33)
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let checked = [&self.0[..], &self.checksum()].concat();
        write!(f, "{TEXT_PREFIX}{}", bs58::encode(checked).into_string())
    }
}

impl FromStr for PublicKey {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let digits = text.strip_prefix(TEXT_PREFIX).ok_or("a key begins with VIZ")?;
        let bytes = bs58::decode(digits).into_vec().or(Err("the key is not base58"))?;
        match bytes.split_first_chunk() {
            Some((key, checksum)) if Self(*key).checksum() == checksum => Ok(Self(*key)),
            _ => Err("the key's checksum does not match"),
        }
    }
}

impl Field for PublicKey {
    fn read(reader: &mut Reader<'_>) -> Result<Self, WireError> {
        reader.get().map(Self)
    }

    fn write(&self, out: &mut Vec<u8>) {
        self.0.write(out);
    }
}
