//! Signed blocks, borrowed from the bytes that carried them.

use std::fmt;

use ripemd::Ripemd160;
use sha2::{Digest as _, Sha224, Sha256};

use super::layout::{HEADER_EXTENSIONS, Marks};
use super::reader::{Field, Reader, Result, WireError};
use super::{Digest, PublicKey, Transaction, leading};

/// A block's id: its number, then 16 bytes of its hash. All zeros stands before block 1.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct BlockId(pub [u8; 20]);

impl BlockId {
    /// The block's number.
    #[inline]
    pub fn number(&self) -> u32 {
        u32::from_be_bytes(leading(&self.0))
    }

    /// What a transaction that depends on the block gives as its `ref_block_prefix`.
    #[inline]
    pub fn prefix(&self) -> u32 {
        u32::from_le_bytes(leading(&self.0[4..]))
    }
}

impl fmt::Display for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&hex::encode(self.0))
    }
}

impl fmt::Debug for BlockId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{} {self}", self.number())
    }
}

impl Field for BlockId {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        reader.get().map(Self)
    }

    fn write(&self, out: &mut Vec<u8>) {
        self.0.write(out);
    }
}

/// A signed block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block<'a> {
    /// All of it, as received.
    pub bytes: &'a [u8],
    /// The id of its parent.
    pub previous: BlockId,
    /// Unix seconds.
    pub timestamp: u32,
    /// The name that it claims to be signed by. Not checked to be text.
    pub validator: &'a [u8],
    /// The merkle root that the header states.
    pub merkle_root: &'a [u8; 20],
    /// The validator's signature.
    pub signature: &'a [u8; 65],
    header_len: usize,
    has_later_tag: bool,
    is_opaque: bool,
}

impl<'a> Block<'a> {
    /// Reads `bytes`, which hold one block. If it has an operation that this release does not
    /// know, the block [is opaque](Block::is_opaque).
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        match Self::read(&mut Reader(bytes)) {
            Err(WireError::UnknownTag) => Self::opaque(bytes),
            read => read,
        }
    }

    /// Takes all of `bytes` for a block, and reads only its header.
    pub(crate) fn opaque(bytes: &'a [u8]) -> Result<Self> {
        let header = Self::read_header(&mut Reader(bytes))?;
        Ok(Self { bytes, has_later_tag: true, is_opaque: true, ..header })
    }

    pub(super) fn read(reader: &mut Reader<'a>) -> Result<Self> {
        let start = *reader;
        let mut block = Self::read_header(reader)?;
        for _ in 0..reader.count()? {
            block.has_later_tag |= Transaction::read(reader)?.has_later_tag();
        }
        block.bytes = reader.since(start);
        Ok(block)
    }

    fn read_header(reader: &mut Reader<'a>) -> Result<Self> {
        let start = *reader;
        let previous: BlockId = reader.get()?;
        // Leaves room for the number after this block's, so that no arithmetic on them overflows.
        if previous.number() >= u32::MAX - 1 {
            return Err(WireError::Range);
        }
        let (timestamp, validator, merkle_root) =
            (reader.get()?, reader.string()?, reader.array()?);
        let mut marks = Marks::default();
        marks.skip(HEADER_EXTENSIONS, reader)?;
        let header_len = reader.since(start).len();
        let signature = reader.array()?;
        Ok(Self {
            bytes: reader.since(start),
            previous,
            timestamp,
            validator,
            merkle_root,
            signature,
            header_len,
            has_later_tag: marks.has_later,
            is_opaque: false,
        })
    }

    /// Its height: one more than its parent's.
    pub fn number(&self) -> u32 {
        self.previous.number() + 1
    }

    /// Hashes the header and the signature.
    pub fn id(&self) -> BlockId {
        let mut id: [u8; 20] = leading(&Sha224::digest(&self.bytes[..self.signed_len()]));
        id[..4].copy_from_slice(&self.number().to_be_bytes());
        BlockId(id)
    }

    /// What the validator signed.
    pub fn digest(&self) -> Digest {
        Sha256::digest(&self.bytes[..self.header_len]).into()
    }

    /// Recovers the key that signed it.
    pub fn signer(&self) -> Option<PublicKey> {
        PublicKey::recover(&self.digest(), self.signature)
    }

    /// Its transactions; in an opaque block, those before the first that cannot be read.
    pub fn transactions(&self) -> impl Iterator<Item = Transaction<'a>> + use<'a> {
        let mut reader = Reader(&self.bytes[self.signed_len()..]);
        (0..reader.count().unwrap_or(0)).map_while(move |_| Transaction::read(&mut reader).ok())
    }

    /// Whether it holds an unknown operation, which hides where its transactions end and so makes
    /// its merkle root impossible to check.
    pub fn is_opaque(&self) -> bool {
        self.is_opaque
    }

    /// Whether it holds something that a node of chain version 3.2.0 cannot read.
    pub fn has_later_tag(&self) -> bool {
        self.has_later_tag
    }

    /// The merkle root of its transactions.
    pub fn compute_merkle_root(&self) -> [u8; 20] {
        merkle_root(self.transactions().map(|transaction| transaction.bytes))
    }

    /// Whether its transactions are those that its header names, as far as that can be told.
    pub(crate) fn matches_merkle_root(&self) -> bool {
        self.is_opaque || self.compute_merkle_root() == *self.merkle_root
    }

    /// Whether it is the twin, with another id, that anyone can make of a block by lowering the
    /// first byte of its signature by 4.
    pub(crate) fn is_malleated(&self) -> bool {
        self.signature[0] < 31
    }

    fn signed_len(&self) -> usize {
        self.header_len + self.signature.len()
    }
}

/// The merkle root over signed transactions.
pub(crate) fn merkle_root<'a>(transactions: impl Iterator<Item = &'a [u8]>) -> [u8; 20] {
    let join = |left: Digest, right: Digest| Sha256::digest([left, right].as_flattened()).into();
    // The roots of the complete subtrees so far, largest first: one for each bit set in the count.
    let mut subtrees = smallvec::SmallVec::<[Digest; 20]>::new();
    for (index, transaction) in transactions.enumerate() {
        let finished = subtrees.len() - index.trailing_ones() as usize;
        let leaf = Sha256::digest(transaction).into();
        let root = subtrees.drain(finished..).rfold(leaf, |right, left| join(left, right));
        subtrees.push(root);
    }
    let root = subtrees.into_iter().rev().reduce(|right, left| join(left, right));
    root.map_or([0; 20], |root| Ripemd160::digest(root).into())
}
