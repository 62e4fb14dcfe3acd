//! The built-in chain.

use std::io;
use std::ops::RangeInclusive;
use std::path::Path;

use hashbrown::HashMap;

use super::log::BlockLog;
use super::wire::{Block, BlockId, PublicKey};
use super::{Chain, ChainError, Config, Origin, Validator};

/// The key that signed mainnet block 1. Its secret is public.
const GENESIS_KEY: &str = "VIZ6Yt7d6LsngBoXQr47aLv97bJVs7jyr7esZTM4UUSpLUf3nbRKS";
const MAX_LEARNED_KEYS: usize = 1024;
const MAX_NAME_LEN: usize = 32;
/// How far a validator's clock may be ahead of ours, in seconds.
const CLOCK_SLACK: u32 = 1;
/// From how many of the newest blocks in the log the validators' keys are learned again.
const RECENT_BLOCKS: u32 = 1024;

/// A chain without state, kept in a rolling block log. It cannot know who the validators are, so
/// it takes the word of the configured upstream nodes and of the other relays of its cluster.
pub struct RollingChain {
    log: BlockLog,
    pinned: Vec<Validator>,
    /// Who last signed for each name in the blocks of upstreams.
    learned: HashMap<Vec<u8>, PublicKey, ahash::RandomState>,
    has_fast_path: bool,
}

impl RollingChain {
    /// Opens the block log under `data_dir`. Without one, blocks are kept in memory.
    pub fn open(config: &Config, data_dir: Option<&Path>) -> io::Result<Self> {
        let capacity = config.dlt_block_log_max_blocks;
        let log = match data_dir {
            Some(data_dir) => BlockLog::open(&data_dir.join("blocks"), capacity)?,
            None => BlockLog::in_memory(capacity),
        };
        let (pinned, has_fast_path) = (config.dlt_validator.clone(), config.dlt_fast_path);
        let mut chain = Self { log, pinned, learned: HashMap::default(), has_fast_path };
        chain.learn_from_log(u32::MAX);
        Ok(chain)
    }

    /// Learns the keys of validators not yet known, from the recent blocks up to number `newest`.
    fn learn_from_log(&mut self, newest: u32) {
        let Some((earliest, head)) = self.log.span().map(RangeInclusive::into_inner) else {
            return;
        };
        let mut bytes = Vec::new();
        for number in (earliest.max(head.saturating_sub(RECENT_BLOCKS))..=newest.min(head)).rev() {
            bytes.clear();
            if self.log.read(number..=number, 0, &mut bytes).is_ok()
                && let Ok(block) = Block::opaque(&bytes)
                && !self.learned.contains_key(block.validator)
                && let Some(signer) = block.signer()
            {
                self.learn(block.validator, signer);
            }
        }
    }

    fn learn(&mut self, name: &[u8], signer: PublicKey) {
        if self.learned.len() == MAX_LEARNED_KEYS {
            self.learned.clear();
        }
        if name.len() <= MAX_NAME_LEN {
            self.learned.entry_ref(name).insert(signer);
        }
    }

    /// Whether `signer` is a key that is pinned for the block's validator, if any is.
    fn is_pinned(&self, block: &Block<'_>, signer: &PublicKey) -> Option<bool> {
        let pins = self.pinned.iter().filter(|pin| pin.name.as_bytes() == block.validator);
        pins.map(|pin| pin.key == *signer).reduce(|either, this| either || this)
    }
}

impl Chain for RollingChain {
    fn span(&self) -> Option<RangeInclusive<u32>> {
        self.log.span()
    }

    fn id(&self, number: u32) -> Option<BlockId> {
        self.log.id(number)
    }

    fn read(
        &mut self,
        numbers: RangeInclusive<u32>,
        max_bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<u32> {
        self.log.read(numbers, max_bytes, out)
    }

    fn follows(&self, origin: Origin) -> bool {
        origin != Origin::Stranger
    }

    fn validate(
        &mut self,
        block: &Block<'_>,
        signer: &PublicKey,
        origin: Origin,
        now: u32,
    ) -> Result<(), ChainError> {
        if self.is_pinned(block, signer) == Some(false) {
            // The validator may have changed its key, which is no fault of the sender's.
            return Err(ChainError::Unproven("its signer is not the key that dlt_validator names"));
        }
        if self.follows(origin) {
            self.learn(block.validator, *signer);
            return Ok(());
        }
        let takes_fast_path = self.has_fast_path
            && self.authorizes(block, signer) == Some(true)
            && block.timestamp <= now.saturating_add(CLOCK_SLACK)
            && !block.is_malleated();
        takes_fast_path.then_some(()).ok_or(ChainError::Unproven("no upstream has sent it"))
    }

    /// A key other than the one learned may be the validator's new one.
    fn authorizes(&self, block: &Block<'_>, signer: &PublicKey) -> Option<bool> {
        match self.is_pinned(block, signer) {
            Some(false) => Some(false),
            None if self.learned.get(block.validator) != Some(signer) => None,
            _ => (signer.to_string() != GENESIS_KEY).then_some(true),
        }
    }

    /// Vote weights are state. But each validator fills only its own slots, so of two branches of
    /// one age the longer has more of them behind it.
    fn weigh(&self, _: &Block<'_>) -> u64 {
        1
    }

    fn append(&mut self, block: &Block<'_>) -> Result<(), ChainError> {
        Ok(self.log.append(block)?)
    }

    fn room_for_history(&self) -> u32 {
        self.log.room_for_history()
    }

    fn prepend(&mut self, blocks: &[Block<'_>]) -> io::Result<()> {
        self.log.prepend(blocks)?;
        self.learn_from_log(blocks.last().map_or(0, Block::number));
        Ok(())
    }

    fn rewind(&mut self, keep: u32) -> io::Result<()> {
        self.log.rewind(keep)
    }

    fn restart(&mut self) -> io::Result<bool> {
        self.log.rewind(0).map(|()| true)
    }
}
