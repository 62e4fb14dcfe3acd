//! A node's two ids, both derived from one Ed25519 key, and the proof that it holds that key.
//!
//! Routing uses only the 160-bit id, whose first 21 bits follow the node's address and whose other
//! 139 stay bound to the key. The 256-bit id travels under the key `id2`, which other clients ignore.

use std::net::IpAddr;

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use rand::{Rng, RngExt};
use sha3::{Digest, Sha3_256};

use super::Id;
use super::krpc::Body;

const PROOF_CONTEXT: &[u8] = b"bruit dht id proof 1";
pub(super) const CHALLENGE_LEN: usize = 16;

/// The key and salt from which a node's ids follow.
#[derive(Clone)]
pub struct Identity {
    key: SigningKey,
    salt: [u8; 8],
    long_id: [u8; 32],
}

impl Identity {
    /// A new identity.
    pub fn generate(rng: &mut impl Rng) -> Self {
        Self::from_parts(&rng.random(), rng.random())
    }

    pub(super) fn from_parts(secret: &[u8; 32], salt: [u8; 8]) -> Self {
        let key = SigningKey::from_bytes(secret);
        Self { long_id: long_id(key.verifying_key().as_bytes(), &salt), key, salt }
    }

    pub(super) fn secret(&self) -> &[u8; 32] {
        self.key.as_bytes()
    }

    pub(super) fn public_key(&self) -> [u8; 32] {
        self.key.verifying_key().to_bytes()
    }

    pub(super) fn salt(&self) -> &[u8; 8] {
        &self.salt
    }

    /// The id to route on, for a node that others see at `ip`.
    pub(super) fn id(&self, ip: Option<IpAddr>) -> Id {
        let id = Id::digest(&[&self.public_key(), &self.salt]);
        ip.map_or(id, |ip| id.tied_to(ip))
    }

    pub(super) fn long_id(&self) -> &[u8; 32] {
        &self.long_id
    }

    /// Answers a challenge. The signature covers the compact address that it came from, so a node
    /// in the middle cannot pass the answer off as its own.
    pub(super) fn prove(&self, challenge: &[u8; CHALLENGE_LEN], asker: &[u8]) -> [u8; 64] {
        self.key.sign(&[PROOF_CONTEXT, challenge, asker].concat()).to_bytes()
    }
}

fn long_id(public_key: &[u8], salt: &[u8]) -> [u8; 32] {
    Sha3_256::new().chain_update(public_key).chain_update(salt).chain_update("v2").finalize().into()
}

/// The 256-bit id that `reply` proves, if it answers `challenge` with the key behind both its ids.
pub(super) fn proven_id(
    reply: &Body<'_>,
    challenge: &[u8; CHALLENGE_LEN],
    asker: &[u8],
) -> Option<[u8; 32]> {
    let (key, salt) = (reply.key?, reply.salt.filter(|salt| salt.len() == 8)?);
    let (derived, claimed) = (Id::digest(&[key, salt]).0, reply.id()?.0);
    let bound = derived[2] & 7 == claimed[2] & 7 && derived[3..] == claimed[3..];
    let long_id = long_id(key, salt);
    let signed = [PROOF_CONTEXT, challenge, asker].concat();
    (bound && reply.long_id? == long_id && is_signed(key, &signed, reply.signature?))
        .then_some(long_id)
}

/// Whether `signature` is the Ed25519 signature of `message` by `key`.
pub(super) fn is_signed(key: &[u8], message: &[u8], signature: &[u8]) -> bool {
    VerifyingKey::try_from(key)
        .and_then(|key| key.verify_strict(message, &Signature::from_slice(signature)?))
        .is_ok()
}
