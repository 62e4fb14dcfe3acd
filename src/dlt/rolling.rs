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
/// Anyone can make a twin of a block, with another id, by lowering this byte of its signature by 4.
const LOWEST_SIGNERS_BYTE: u8 = 31;

/// A chain without state, kept in a rolling block log. It cannot know who the validators are, so
/// it takes the word of the configured upstream nodes and of the other relays of its cluster.
pub struct RollingChain {
    log: BlockLog,
    pinned: Vec<Validator>,
    /// Who signed for each name in the blocks of upstreams. `None` unless the fast path is on.
    learned: Option<HashMap<Vec<u8>, PublicKey, ahash::RandomState>>,
}

impl RollingChain {
    /// Opens the block log under `data_dir`. Without one, blocks are kept in memory.
    pub fn open(config: &Config, data_dir: Option<&Path>) -> io::Result<Self> {
        let capacity = config.dlt_block_log_max_blocks;
        let log = match data_dir {
            Some(data_dir) => BlockLog::open(&data_dir.join("blocks"), capacity)?,
            None => BlockLog::in_memory(capacity),
        };
        let learned = config.dlt_fast_path.then(HashMap::default);
        Ok(Self { log, pinned: config.dlt_validator.clone(), learned })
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
        let pins = self.pinned.iter().filter(|pin| pin.name.as_bytes() == block.validator);
        let is_pinned = pins.map(|pin| pin.key == *signer).reduce(|either, this| either || this);
        if is_pinned == Some(false) {
            // The validator may have changed its key, which is no fault of the sender's.
            return Err(ChainError::Unproven("its signer is not the key that dlt_validator names"));
        }
        if self.follows(origin) {
            if let Some(learned) = &mut self.learned
                && block.validator.len() <= MAX_NAME_LEN
            {
                if learned.len() == MAX_LEARNED_KEYS {
                    learned.clear();
                }
                learned.insert(block.validator.to_vec(), *signer);
            }
            return Ok(());
        }
        let is_vouched_for = self.learned.as_ref().is_some_and(|learned| {
            (is_pinned.is_some() || learned.get(block.validator) == Some(signer))
                && block.timestamp <= now.saturating_add(CLOCK_SLACK)
                && block.signature[0] >= LOWEST_SIGNERS_BYTE
                && signer.to_string() != GENESIS_KEY
        });
        is_vouched_for.then_some(()).ok_or(ChainError::Unproven("no upstream has sent it"))
    }

    /// Vote weights are state. But each validator fills only its own slots, so of two branches of
    /// one age the longer has more of them behind it.
    fn weigh(&self, _: &Block<'_>) -> u64 {
        1
    }

    fn append(&mut self, block: &Block<'_>) -> Result<(), ChainError> {
        Ok(self.log.append(block)?)
    }

    fn rewind(&mut self, keep: u32) -> io::Result<()> {
        self.log.rewind(keep)
    }

    fn restart(&mut self) -> io::Result<bool> {
        self.log.rewind(0).map(|()| true)
    }
}
