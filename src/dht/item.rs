//! The values of BEP 44: immutable ones, found by their hash, and mutable ones, by their key.

use std::fmt;

use ed25519_dalek::{Signer, SigningKey};

use super::Id;
use super::bencode::{Reader, is_canonical};
use super::identity::is_signed;
use super::krpc::{Body, Refusal};

const MAX_VALUE_LEN: usize = 1000;
const MAX_SALT_LEN: usize = 64;

/// Why something cannot be an [`Item`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ItemError {
    /// The value is too long.
    #[error("the value is over 1000 bytes once encoded, which leaves 996 for a string")]
    ValueTooLong,
    /// The salt is too long.
    #[error("the salt is over 64 bytes")]
    SaltTooLong,
    /// The value is not in its one proper encoding.
    #[error("the value is not canonical bencode, with sorted keys and at most 32 levels")]
    NotCanonical,
    /// The sequence number is missing or negative.
    #[error("the sequence number must be 0 or more")]
    BadSeq,
    /// The signature is not the key's.
    #[error("the signature does not match")]
    BadSignature,
}

impl From<ItemError> for Refusal {
    fn from(error: ItemError) -> Self {
        match error {
            ItemError::ValueTooLong => Self::VALUE_TOO_LONG,
            ItemError::SaltTooLong => Self::SALT_TOO_LONG,
            ItemError::NotCanonical | ItemError::BadSeq => Self::BAD_ARGUMENT,
            ItemError::BadSignature => Self::BAD_SIGNATURE,
        }
    }
}

/// An Ed25519 key that signs mutable items.
#[derive(Clone)]
pub struct ItemKey(SigningKey);

impl ItemKey {
    /// The key whose RFC 8032 private key is `secret`.
    pub fn from_secret(secret: &[u8; 32]) -> Self {
        Self(SigningKey::from_bytes(secret))
    }

    /// The public key, by which readers find its items.
    pub fn public(&self) -> [u8; 32] {
        self.0.verifying_key().to_bytes()
    }
}

impl fmt::Debug for ItemKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ItemKey({})", hex::encode(self.public()))
    }
}

/// What makes an item mutable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Signed {
    /// The owner's public key.
    pub key: [u8; 32],
    /// Tells apart the items of one key.
    pub salt: Box<[u8]>,
    /// The version. A higher one replaces a lower.
    pub seq: i64,
    /// The owner's signature of the salt, the version and the value.
    pub signature: [u8; 64],
}

/// A value that the DHT can store. It is always within the limits, and rightly signed if at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    encoded: Box<[u8]>,
    signed: Option<Box<Signed>>,
}

impl Item {
    /// An immutable item that holds `bytes` as a string.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ItemError> {
        Self::from_encoded(&[format!("{}:", bytes.len()).as_bytes(), bytes].concat())
    }

    /// An immutable item that holds any bencoded value.
    pub fn from_encoded(encoded: &[u8]) -> Result<Self, ItemError> {
        if encoded.len() > MAX_VALUE_LEN {
            return Err(ItemError::ValueTooLong);
        }
        if !is_canonical(encoded) {
            return Err(ItemError::NotCanonical);
        }
        Ok(Self { encoded: encoded.into(), signed: None })
    }

    /// The same value as version `seq` of the mutable item that `key` and `salt` name.
    pub fn sign(self, key: &ItemKey, salt: &[u8], seq: i64) -> Result<Self, ItemError> {
        let signature = key.0.sign(&self.signed_bytes(salt, seq)?).to_bytes();
        let signed = Signed { key: key.public(), salt: salt.into(), seq, signature };
        Ok(Self { signed: Some(Box::new(signed)), ..self })
    }

    /// Checks the item in a `put`, or in the reply to a `get`, which leaves out the salt.
    pub(super) fn from_body(body: &Body<'_>, salt: &[u8]) -> Result<Self, ItemError> {
        let item = Self::from_encoded(body.value.ok_or(ItemError::NotCanonical)?)?;
        if body.key.is_none() && body.signature.is_none() {
            return Ok(item);
        }
        let seq = body.seq.ok_or(ItemError::BadSeq)?;
        let message = item.signed_bytes(salt, seq)?;
        let parts = || Some((body.key?.try_into().ok()?, body.signature?.try_into().ok()?));
        let (key, signature): ([u8; 32], [u8; 64]) = parts()
            .filter(|(key, signature): &([u8; 32], [u8; 64])| is_signed(key, &message, signature))
            .ok_or(ItemError::BadSignature)?;
        let signed = Signed { key, salt: salt.into(), seq, signature };
        Ok(Self { signed: Some(Box::new(signed)), ..item })
    }

    pub(super) fn signed_bytes(&self, salt: &[u8], seq: i64) -> Result<Vec<u8>, ItemError> {
        if salt.len() > MAX_SALT_LEN {
            return Err(ItemError::SaltTooLong);
        }
        if seq < 0 {
            return Err(ItemError::BadSeq);
        }
        let salt_key =
            if salt.is_empty() { String::new() } else { format!("4:salt{}:", salt.len()) };
        let seq = format!("3:seqi{seq}e1:v");
        Ok([salt_key.as_bytes(), salt, seq.as_bytes(), &self.encoded].concat())
    }

    /// Where it is stored.
    pub fn target(&self) -> Id {
        match &self.signed {
            Some(signed) => Self::mutable_target(&signed.key, &signed.salt),
            None => Id::digest(&[&self.encoded]),
        }
    }

    /// Where the mutable item of this public key and salt is stored.
    pub fn mutable_target(key: &[u8; 32], salt: &[u8]) -> Id {
        Id::digest(&[key, salt])
    }

    /// The value, bencoded.
    pub fn encoded(&self) -> &[u8] {
        &self.encoded
    }

    /// The value, if it is a string.
    pub fn bytes(&self) -> Option<&[u8]> {
        Reader::new(&self.encoded).string().ok()
    }

    /// Its key, version and signature, if it is mutable.
    pub fn signed(&self) -> Option<&Signed> {
        self.signed.as_deref()
    }

    pub(super) fn seq(&self) -> Option<i64> {
        self.signed().map(|signed| signed.seq)
    }
}
