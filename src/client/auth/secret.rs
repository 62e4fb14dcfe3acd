//! The things by which a client proves who it is.

use std::sync::OnceLock;

use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};
use ed25519_dalek::{Signature, VerifyingKey};

/// What a user's public NKey begins with, which base32 shows as `U`.
const USER_PREFIX: u8 = 20 << 3;

/// A digest of one way to log in. Digests are compared in constant time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Credential(blake3::Hash);

impl Credential {
    /// `name` is a user's, or empty for a token.
    pub(super) fn password(name: &str, password: &str) -> Self {
        Self::of("bruit client password", name, password)
    }

    pub(super) fn nkey(key: &str) -> Self {
        Self::of("bruit client nkey", key, "")
    }

    pub(super) fn certificate(name: &str) -> Self {
        Self::of("bruit client certificate", name, "")
    }

    fn of(kind: &str, name: &str, secret: &str) -> Self {
        Self(blake3::keyed_hash(&blake3::derive_key(kind, name.as_bytes()), secret.as_bytes()))
    }
}

/// A password or token that is stored as its bcrypt hash.
pub(super) struct Hashed {
    hash: String,
    /// Nothing that a client can send has this digest.
    pub credential: Credential,
    /// What matched the hash, so that thousands of one user's clients cost one check.
    matched: OnceLock<Credential>,
}

impl Hashed {
    /// `None` if `text` is a plain password.
    pub fn parse(name: &str, text: &str) -> Result<Option<Self>, &'static str> {
        const OTHERS: [&str; 6] = ["$argon2", "$apr1$", "$scrypt$", "$pbkdf2", "$5$", "$6$"];
        if OTHERS.iter().any(|prefix| text.starts_with(prefix)) && text.matches('$').count() > 2 {
            return Err("that kind of hash is not known here: use bcrypt");
        }
        if !["$2a$", "$2b$", "$2x$", "$2y$"].iter().any(|prefix| text.starts_with(prefix)) {
            return Ok(None);
        }
        let parts = text.parse::<bcrypt::HashParts>().ok();
        parts.filter(|it| (4..=31).contains(&it.get_cost())).ok_or("the bcrypt hash is damaged")?;
        let credential = Credential::of("bruit client hash", name, text);
        Ok(Some(Self { hash: text.to_owned(), credential, matched: OnceLock::new() }))
    }

    pub fn is_known_match(&self, password: &str) -> bool {
        self.matched.get() == Some(&Credential::password(&self.hash, password))
    }

    /// This takes up to seconds.
    pub fn matches(&self, password: &str) -> bool {
        if self.is_known_match(password) {
            return true;
        }
        let is_match = bcrypt::verify(password, &self.hash).unwrap_or(false);
        if is_match {
            self.matched.get_or_init(|| Credential::password(&self.hash, password));
        }
        is_match
    }
}

/// A user's public NKey: a prefix, an Ed25519 key and a CRC-16/XMODEM, in base32.
pub(super) fn parse_nkey(text: &str) -> Option<VerifyingKey> {
    let bytes = BASE32_NOPAD.decode(text.as_bytes()).ok()?;
    let (body, sum) = bytes.split_last_chunk()?;
    let shift = |crc: u16, _| if crc & 0x8000 == 0 { crc << 1 } else { crc << 1 ^ 0x1021 };
    let crc = body.iter().fold(0, |crc, byte| (0..8).fold(crc ^ u16::from(*byte) << 8, shift));
    let key = body.strip_prefix(&[USER_PREFIX]).filter(|_| crc == u16::from_le_bytes(*sum))?;
    VerifyingKey::try_from(key).ok()
}

/// Whether `signature` is the NKey's of `nonce`. Clients use either alphabet of base64.
pub(super) fn is_signed(nkey: &str, nonce: &str, signature: &str) -> bool {
    let signature = signature.trim_end_matches('=').replace('+', "-").replace('/', "_");
    let signature = BASE64URL_NOPAD.decode(signature.as_bytes()).ok();
    let signature = signature.and_then(|bytes| Signature::from_slice(&bytes).ok());
    let pair = parse_nkey(nkey).zip(signature);
    pair.is_some_and(|(key, signature)| key.verify_strict(nonce.as_bytes(), &signature).is_ok())
}
