//! What the relay asks of whoever keeps the chain.

use std::io;
use std::ops::RangeInclusive;

use super::wire::{Block, BlockId, PublicKey};

/// Where a block came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// A connection that this relay made to one of its configured seeds.
    Upstream,
    /// Another relay of the cluster, over gossip.
    Backbone,
    /// Anybody else.
    Stranger,
}

/// Why a chain does not take a block.
#[derive(Debug, thiserror::Error)]
pub enum ChainError {
    /// The block breaks a rule. Its sender gets a strike.
    #[error("{0}")]
    Invalid(String),
    /// The block may be good, but its sender's word is not enough. Nobody is punished.
    #[error("{0}")]
    Unproven(&'static str),
    /// The block could not be stored. The relay will fetch it again.
    #[error(transparent)]
    Storage(#[from] io::Error),
}

/// Validates, weighs and stores one line of blocks.
///
/// The relay holds the side branches, and has checked a block's structure, parent, rising timestamp,
/// merkle root (unless it [is opaque](Block::is_opaque)) and signature before the chain sees it.
/// All calls come from the ledger's own thread, so a slow one delays ledger peers but not gossip.
pub trait Chain: Send {
    /// The numbers of the blocks that can be read. The last is the head.
    fn span(&self) -> Option<RangeInclusive<u32>>;

    /// The id of a block within the span.
    fn id(&self, number: u32) -> Option<BlockId>;

    /// Appends to `out` the blocks with these numbers, from the first, while they are held and fit
    /// in `max_bytes`, and returns how many. The first need not fit.
    fn read(
        &mut self,
        numbers: RangeInclusive<u32>,
        max_bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<u32>;

    /// Whether to fetch blocks from such peers and heed their choice of fork. The others may only
    /// offer a child of the head.
    fn follows(&self, origin: Origin) -> bool;

    /// Judges a block, which may be on a side branch. `now` is in Unix seconds.
    fn validate(
        &mut self,
        block: &Block<'_>,
        signer: &PublicKey,
        origin: Origin,
        now: u32,
    ) -> Result<(), ChainError>;

    /// Whether `signer` may sign for the validator that the block names, if the chain can tell. An
    /// [unproven](ChainError::Unproven) block is offered to the upstreams ahead of others if so,
    /// never if not, and within a ration otherwise.
    fn authorizes(&self, _block: &Block<'_>, _signer: &PublicKey) -> Option<bool> {
        None
    }

    /// What a block adds to the weight of its branch.
    fn weigh(&self, block: &Block<'_>) -> u64;

    /// Makes a validated child of the head the new head. An empty chain is given any block.
    fn append(&mut self, block: &Block<'_>) -> Result<(), ChainError>;

    /// How many blocks from before its span the chain would take through [`Chain::prepend`].
    fn room_for_history(&self) -> u32 {
        0
    }

    /// Adds consecutive blocks, oldest first, of which the last is the parent of the earliest held.
    fn prepend(&mut self, _blocks: &[Block<'_>]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Undoes the blocks after number `keep`.
    fn rewind(&mut self, keep: u32) -> io::Result<()>;

    /// Called when no peer has the blocks that follow the head any more. Returns whether the chain
    /// has emptied itself to go on from a later block; one that keeps state needs a snapshot instead.
    fn restart(&mut self) -> io::Result<bool> {
        Ok(false)
    }
}
