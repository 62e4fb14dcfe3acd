//! The main chain: the [`Chain`], where its head and its irreversible block are, and whether it can
//! be written.

use std::io;
use std::ops::RangeInclusive;

use super::ROUND;
use crate::dlt::wire::{Block, BlockId, PublicKey, Span};
use crate::dlt::{Chain, ChainError, Origin};
use crate::time::Tick;

/// The deepest fork that the relay follows when no upstream has named an irreversible block.
const MAX_REORG: u32 = 1024;

/// What has happened to the chain that other parts have yet to act on. Each takes its own field.
#[derive(Default)]
pub(super) struct Changes {
    /// The first block that peers have not been told of.
    pub unannounced: Option<u32>,
    /// Whether the other relays may lack those blocks.
    pub is_news_to_backbone: bool,
    /// The first block whose transactions may still be in the mempool.
    pub unswept: Option<u32>,
    /// The lowest number that the head has gone back to.
    pub rewound_to: Option<u32>,
}

pub(super) struct Store {
    chain: Box<dyn Chain>,
    head: BlockId,
    head_time: u32,
    /// The highest block that is known to be irreversible.
    lib: u32,
    /// The parent of the earliest block, as it was when last looked up.
    root: Option<BlockId>,
    /// Why the last write failed, and when to try again.
    write_error: Option<(String, Tick)>,
    errors: u64,
    pub is_paused: bool,
    pub changes: Changes,
}

impl Store {
    pub fn new(chain: Box<dyn Chain>) -> Self {
        let (head, head_time, lib, root, write_error, errors, is_paused, changes) =
            Default::default();
        let mut store =
            Self { chain, head, head_time, lib, root, write_error, errors, is_paused, changes };
        store.reload_head();
        store
    }

    pub fn chain(&self) -> &dyn Chain {
        &*self.chain
    }

    #[inline]
    pub fn head(&self) -> BlockId {
        self.head
    }

    /// The number of the head.
    #[inline]
    pub fn height(&self) -> u32 {
        self.head.number()
    }

    pub fn head_time(&self) -> u32 {
        self.head_time
    }

    pub fn is_empty(&self) -> bool {
        self.height() == 0
    }

    pub fn earliest(&self) -> u32 {
        self.chain.span().map_or(0, |span| *span.start())
    }

    pub fn span(&self) -> Span {
        Span { earliest: self.earliest(), latest: self.height() }
    }

    #[inline]
    pub fn id(&self, number: u32) -> Option<BlockId> {
        self.chain.id(number)
    }

    pub fn contains(&self, id: BlockId) -> bool {
        self.id(id.number()) == Some(id)
    }

    /// The highest block that is known to be irreversible, if it is held.
    pub fn lib(&self) -> Option<BlockId> {
        self.id(self.lib)
    }

    /// Notes that a block is irreversible, if it is on the chain.
    pub fn finalize(&mut self, id: BlockId) {
        if id.number() > self.lib && self.contains(id) {
            self.lib = id.number();
        }
    }

    /// The last block that no fork may undo.
    pub fn floor(&self) -> u32 {
        let height = self.height();
        self.lib.max(self.earliest()).max(height.saturating_sub(MAX_REORG)).min(height)
    }

    /// The parent of the earliest block.
    pub fn root(&mut self) -> Option<BlockId> {
        let earliest = self.earliest();
        if self.root.is_none_or(|root| root.number() + 1 != earliest) {
            self.root = self.with_block(earliest, |_, block| block.previous);
        }
        self.root
    }

    /// Reads one block.
    pub fn with_block<T>(
        &mut self,
        number: u32,
        act: impl FnOnce(&dyn Chain, &Block<'_>) -> T,
    ) -> Option<T> {
        let mut bytes = Vec::new();
        self.read(number..=number, 0, &mut bytes);
        Some(act(self.chain(), &Block::parse(&bytes).ok()?))
    }

    /// As [`Chain::read`], but a failure is logged and reads nothing.
    pub fn read(
        &mut self,
        numbers: RangeInclusive<u32>,
        max_bytes: usize,
        out: &mut Vec<u8>,
    ) -> u32 {
        let before = out.len();
        self.chain.read(numbers, max_bytes, out).unwrap_or_else(|error| {
            tracing::error!("cannot read {error}");
            self.errors += 1;
            out.truncate(before);
            if self.chain.span().is_none() {
                self.reload_head();
            }
            0
        })
    }

    pub fn validate(
        &mut self,
        block: &Block<'_>,
        signer: &PublicKey,
        origin: Origin,
        now: u32,
    ) -> Result<(), ChainError> {
        self.chain.validate(block, signer, origin, now)
    }

    pub fn append(&mut self, id: BlockId, block: &Block<'_>) -> Result<(), ChainError> {
        self.chain.append(block)?;
        if self.write_error.take().is_some() {
            tracing::info!("blocks can be stored again");
        }
        (self.head, self.head_time) = (id, block.timestamp);
        lower(&mut self.changes.unannounced, id.number());
        lower(&mut self.changes.unswept, id.number());
        Ok(())
    }

    pub fn prepend(&mut self, blocks: &[Block<'_>]) -> io::Result<()> {
        self.chain.prepend(blocks)
    }

    pub fn rewind(&mut self, keep: u32) -> io::Result<()> {
        let rewound = self.chain.rewind(keep);
        self.reload_head();
        rewound
    }

    /// See [`Chain::restart`].
    pub fn restart(&mut self) -> io::Result<bool> {
        let restarted = self.chain.restart();
        if !matches!(restarted, Ok(false)) {
            self.reload_head();
        }
        restarted
    }

    /// Catches up with a chain that has just been opened or has lost blocks.
    fn reload_head(&mut self) {
        let number = self.chain.span().map_or(0, |span| *span.end());
        self.head = self.id(number).unwrap_or_default();
        (self.lib, self.root, self.changes.unannounced) = (self.lib.min(number), None, None);
        lower(&mut self.changes.rewound_to, number);
        self.head_time = 0;
        if number > 0 {
            self.head_time = self.with_block(number, |_, block| block.timestamp).unwrap_or(0);
        }
    }

    pub fn can_write(&self, now: Tick) -> bool {
        !self.is_paused && self.write_error.as_ref().is_none_or(|(_, retry)| *retry <= now)
    }

    pub fn note_write_failure(&mut self, now: Tick, error: &io::Error) {
        self.errors += 1;
        if self.write_error.replace((error.to_string(), now + ROUND)).is_none() {
            tracing::error!("cannot write {error}; serving the blocks held, and trying again");
        }
    }

    pub fn write_error(&self) -> Option<&str> {
        self.write_error.as_ref().map(|(error, _)| error.as_str())
    }

    /// How many reads and writes have failed.
    pub fn errors(&self) -> u64 {
        self.errors
    }
}

fn lower(lowest: &mut Option<u32>, number: u32) {
    *lowest = Some(lowest.map_or(number, |lowest| lowest.min(number)));
}
