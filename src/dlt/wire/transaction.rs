//! Signed transactions, borrowed from the bytes that carried them.

use sha2::{Digest as _, Sha256};

use super::layout::{Marks, TRANSACTION_BODY};
use super::reader::{Reader, Result};
use super::{Digest, PublicKey, leading};

/// What a transaction says before its operations: where on the chain it belongs, and until when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    /// The low 16 bits of the number of a block that it depends on (TaPoS).
    pub ref_block_num: u16,
    /// Bytes 4 to 7 of that block's id.
    pub ref_block_prefix: u32,
    /// Unix seconds.
    pub expiration: u32,
}

impl Terms {
    /// Reads them from the start of a transaction.
    #[inline]
    pub(crate) fn parse(transaction: &[u8]) -> Result<Self> {
        Self::read(&mut Reader(transaction))
    }

    #[inline]
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let (ref_block_num, ref_block_prefix) = (reader.get()?, reader.get()?);
        Ok(Self { ref_block_num, ref_block_prefix, expiration: reader.get()? })
    }
}

/// A signed transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transaction<'a> {
    /// All of it, as received.
    pub bytes: &'a [u8],
    /// The part before the signatures.
    pub unsigned: &'a [u8],
    /// Its reference block and expiration.
    pub terms: Terms,
    signatures: &'a [[u8; 65]],
    pub(super) marks: Marks,
}

impl<'a> Transaction<'a> {
    /// Reads the transaction that `bytes` begins with.
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Self::read(&mut Reader(bytes))
    }

    /// Takes all of `bytes` for a transaction with an operation that this release cannot read.
    pub(crate) fn opaque(bytes: &'a [u8]) -> Result<Self> {
        let marks = Marks { has_later: true, has_virtual: false };
        Ok(Self { bytes, unsigned: bytes, terms: Terms::parse(bytes)?, signatures: &[], marks })
    }

    #[inline]
    pub(super) fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let start = *reader;
        let terms = Terms::read(reader)?;
        let mut marks = Marks::default();
        marks.skip(TRANSACTION_BODY, reader)?;
        let unsigned = reader.since(start);
        let signatures = reader.arrays()?;
        Ok(Self { bytes: reader.since(start), unsigned, terms, signatures, marks })
    }

    /// The id that the chain knows it by. It does not cover the signatures.
    pub fn id(&self) -> [u8; 20] {
        leading(&Sha256::digest(self.unsigned))
    }

    /// The hash of all its bytes, which is its leaf in a block's merkle tree.
    #[inline]
    pub fn digest(&self) -> Digest {
        Sha256::digest(self.bytes).into()
    }

    /// The key behind each signature, on the chain with the given id.
    pub fn signers(&self, chain_id: &Digest) -> impl Iterator<Item = Option<PublicKey>> + use<'a> {
        let digest =
            Sha256::new_with_prefix(chain_id).chain_update(self.unsigned).finalize().into();
        self.signatures.iter().map(move |signature| PublicKey::recover(&digest, signature))
    }

    /// Whether it holds an operation that only the chain itself may issue.
    pub fn has_virtual_operation(&self) -> bool {
        self.marks.has_virtual
    }

    /// Whether it holds something that a node of chain version 3.2.0 cannot read.
    pub fn has_later_tag(&self) -> bool {
        self.marks.has_later
    }
}
