//! Makes well-formed, signed blocks and transactions, for benchmarks, tests and fuzzers.

use secp256k1::ecdsa::RecoverableSignature;
use secp256k1::{Message, SecretKey};
use sha2::{Digest as _, Sha256};

use super::wire::{self, Block, BlockId, Digest, PublicKey, write_string, write_varint};

const SLOT_SECONDS: u32 = 3;

/// A validator that extends a chain of its own.
#[derive(Clone)]
pub struct Forge {
    /// The newest block.
    pub head: BlockId,
    /// That block's timestamp.
    pub time: u32,
    /// The name that it signs under.
    pub name: String,
    secret: SecretKey,
}

impl Forge {
    /// A validator, with a key that follows from its name, whose first block comes after `time`.
    pub fn new(name: &str, time: u32) -> Self {
        let secret = Sha256::digest(format!("validator-{name}")).into();
        let secret =
            SecretKey::from_secret_bytes(secret).expect("a hash is below the curve's order");
        Self { head: BlockId::default(), time, name: name.to_owned(), secret }
    }

    /// Another validator that builds on the same head.
    pub fn rival(&self, name: &str) -> Self {
        Self { head: self.head, ..Self::new(name, self.time) }
    }

    /// The key that its blocks recover to.
    pub fn key(&self) -> PublicKey {
        PublicKey(secp256k1::PublicKey::from_secret_key(&self.secret).serialize())
    }

    /// Signs the next block.
    pub fn block(&mut self, transactions: &[Vec<u8>]) -> Vec<u8> {
        self.block_signed_by(transactions, Self::sign)
    }

    /// The next block, signed a hundred times sooner: its signature is well formed and recovers to
    /// some key, which is all that a relay can ask of an upstream's block, but not to [`Self::key`].
    pub fn quick_block(&mut self, transactions: &[Vec<u8>]) -> Vec<u8> {
        self.block_signed_by(transactions, |_, digest| {
            let mut signature = [31; 65];
            signature[1..33].copy_from_slice(&secp256k1::constants::GENERATOR_X);
            signature[34..].copy_from_slice(&digest[..31]);
            signature
        })
    }

    fn block_signed_by(
        &mut self,
        transactions: &[Vec<u8>],
        sign: impl Fn(&Self, Digest) -> [u8; 65],
    ) -> Vec<u8> {
        self.time += SLOT_SECONDS;
        let mut bytes = [&self.head.0[..], &self.time.to_le_bytes()].concat();
        write_string(self.name.as_bytes(), &mut bytes);
        bytes.extend(wire::merkle_root(transactions.iter().map(Vec::as_slice)));
        write_varint(0, &mut bytes);
        bytes.extend(sign(self, Sha256::digest(&bytes).into()));
        write_varint(transactions.len(), &mut bytes);
        transactions.iter().for_each(|transaction| bytes.extend_from_slice(transaction));
        self.head = Block::opaque(&bytes).expect("the header was just written").id();
        bytes
    }

    fn sign(&self, digest: Digest) -> [u8; 65] {
        let mut signature = [0; 65];
        let mut nonce = digest;
        while !wire::is_canonical(&signature) {
            nonce = Sha256::digest(nonce).into();
            let message = Message::from_digest(digest);
            let (id, compact) = RecoverableSignature::sign_ecdsa_recoverable_with_noncedata(
                message,
                &self.secret,
                &nonce,
            )
            .serialize_compact();
            signature[0] = 31 + id.to_u8();
            signature[1..].copy_from_slice(&compact);
        }
        signature
    }
}

/// A transfer of `amount` that depends on the block `reference`, with a memo of `memo_len` bytes.
/// Its signature is a filler: relays pass transactions on without checking who signed them.
pub fn transfer(reference: BlockId, expiration: u32, amount: u64, memo_len: usize) -> Vec<u8> {
    const ONE_TRANSFER: [u8; 2] = [1, 2];
    const NO_EXTENSION_ONE_SIGNATURE: [u8; 2] = [0, 1];
    let mut bytes = Vec::with_capacity(128 + memo_len);
    bytes.extend((reference.number() as u16).to_le_bytes());
    bytes.extend(reference.prefix().to_le_bytes());
    bytes.extend(expiration.to_le_bytes());
    bytes.extend(ONE_TRANSFER);
    write_string(b"sender", &mut bytes);
    write_string(b"receiver", &mut bytes);
    bytes.extend(amount.to_le_bytes());
    bytes.extend(b"\x03VIZ\0\0\0\0");
    write_varint(memo_len, &mut bytes);
    bytes.resize(bytes.len() + memo_len, b'm');
    bytes.extend(NO_EXTENSION_ONE_SIGNATURE);
    bytes.extend([31; 65]);
    bytes
}
