//! Forward error correction: Reed-Solomon parity over small blocks of packets.
//!
//! A packet that is rebuilt from parity gives up its frames but is never acknowledged. So the sender
//! still sees the line's true loss, and sends those frames again as it would have anyway.

use std::collections::VecDeque;
use std::time::Duration;

use reed_solomon_simd::{ReedSolomonDecoder, ReedSolomonEncoder};

use super::frame::FRAME_HEADER_LEN;
use crate::gossip::wire::{Put, Reader};
use crate::time::Tick;

/// A repair frame holds the distance back to its block's first packet, a mask of the block's
/// packets, the number of repairs and its own index. A shard is a length and frames, made even.
const REPAIR_HEADER_LEN: usize = 2 + 4 + 1 + 1;
/// A protected packet is this much smaller than others, so that its parity fits a packet too.
pub const OVERHEAD: usize = FRAME_HEADER_LEN + REPAIR_HEADER_LEN + 2 + 1;
const MAX_SPAN: u64 = u32::BITS as u64;
const MAX_REPAIRS: usize = 24;
/// The share of blocks that may lose more than their parity makes up for. One such block holds up a
/// round trip's worth of messages, so this must be far below the percentile that is to be spared.
const FAILURE: f64 = 1e-4;
/// On a shorter path, a frame is sent again about as soon as it could be rebuilt.
const MIN_RTT: Duration = Duration::from_millis(5);
const MAX_BLOCK_TIME: Duration = Duration::from_millis(20);
/// The protected packets and unfinished blocks that a receiver keeps.
const KEPT_PACKETS: usize = 128;
const KEPT_BLOCKS: usize = 4;

/// Which packets a block holds: a bit for each, counted from the first.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Members {
    first: u64,
    mask: u32,
}

impl Members {
    fn len(self) -> usize {
        self.mask.count_ones() as usize
    }

    fn numbers(self) -> impl Iterator<Item = u64> {
        (0..MAX_SPAN).filter(move |bit| self.mask >> bit & 1 != 0).map(move |bit| self.first + bit)
    }
}

fn put_shard(shard: &mut Vec<u8>, frames: &[u8]) {
    shard.clear();
    shard.put(&(frames.len() as u16).to_le_bytes());
    shard.put(frames);
}

/// The fewest repairs with which a block of `packets` fails no more often than it may.
fn repairs_for(packets: usize, loss: f64) -> usize {
    let failure = |repairs: usize| {
        let total = packets + repairs;
        let (mut term, mut survival) = ((1.0 - loss).powi(total as i32), 0.0);
        for lost in 0..=repairs {
            survival += term;
            term *= (total - lost) as f64 / (lost + 1) as f64 * loss / (1.0 - loss);
        }
        1.0 - survival
    };
    let most = MAX_REPAIRS.min(packets + 3);
    (1..most).find(|repairs| failure(*repairs) <= FAILURE).unwrap_or(most)
}

/// The sender's side.
#[derive(Default)]
pub struct Protector {
    open: Members,
    shards: Vec<Vec<u8>>,
    closes_at: Tick,
    /// The last block that was closed, its parity, and how much of that has left.
    closed: Members,
    parity: Vec<Vec<u8>>,
    repairs: usize,
    sent: usize,
    encoder: Option<ReedSolomonEncoder>,
    frame: Vec<u8>,
}

impl Protector {
    pub fn is_worthwhile(loss: f64, rtt: Duration) -> bool {
        loss > 0.0 && rtt >= MIN_RTT
    }

    /// Adds the frames of a packet to the open block.
    pub fn add(&mut self, now: Tick, number: u64, frames: &[u8], loss: f64, rtt: Duration) {
        if number - self.open.first >= MAX_SPAN {
            self.close(loss);
        }
        if self.open.mask == 0 {
            (self.open.first, self.closes_at) = (number, now + (rtt / 8).min(MAX_BLOCK_TIME));
        }
        let index = self.open.len();
        self.shards.resize_with(self.shards.len().max(index + 1), Vec::new);
        put_shard(&mut self.shards[index], frames);
        self.open.mask |= 1 << (number - self.open.first);
    }

    /// When the open block's time is up.
    pub fn deadline(&self) -> Tick {
        if self.open.mask == 0 { Tick::NEVER } else { self.closes_at }
    }

    /// Works out the open block's parity. What has not left of the last block's never will.
    pub fn close(&mut self, loss: f64) -> Option<()> {
        let block = std::mem::take(&mut self.open);
        let shards = &mut self.shards[..block.len()];
        let size = shards.iter().map(Vec::len).max().filter(|_| loss > 0.0)?.next_multiple_of(2);
        let repairs = repairs_for(block.len(), loss);
        // A coder that has refused its sizes cannot be used again.
        let mut encoder = match self.encoder.take() {
            Some(mut encoder) => encoder.reset(block.len(), repairs, size).map(|()| encoder),
            None => ReedSolomonEncoder::new(block.len(), repairs, size),
        }
        .ok()?;
        for shard in shards {
            shard.resize(size, 0);
            encoder.add_original_shard(shard).ok()?;
        }
        self.parity.resize_with(self.parity.len().max(repairs), Vec::new);
        for (kept, made) in self.parity.iter_mut().zip(encoder.encode().ok()?.recovery_iter()) {
            made.clone_into(kept);
        }
        self.encoder = Some(encoder);
        (self.closed, self.repairs, self.sent) = (block, repairs, 0);
        Some(())
    }

    #[inline]
    pub fn has_repair(&self) -> bool {
        self.sent < self.repairs
    }

    /// The body of the next repair frame, which packet `number` is to carry.
    pub fn next_repair(&mut self, number: u64) -> Option<&[u8]> {
        let index = self.sent;
        self.sent += 1;
        self.frame.clear();
        self.frame.put(&u16::try_from(number - self.closed.first).ok()?.to_le_bytes());
        self.frame.put(&self.closed.mask.to_le_bytes());
        self.frame.put(&[self.repairs as u8, index as u8]);
        self.frame.put(self.parity.get(index)?);
        Some(&self.frame)
    }
}

/// The parity that has arrived for a block with packets missing.
struct Block {
    members: Members,
    parity: Vec<(u8, Vec<u8>)>,
}

/// The receiver's side.
#[derive(Default)]
pub struct Restorer {
    /// The shards of recent packets, each in the place that its number gives it.
    shards: Vec<(u64, Vec<u8>)>,
    blocks: VecDeque<Block>,
    decoder: Option<ReedSolomonDecoder>,
}

impl Restorer {
    pub fn keep(&mut self, number: u64, frames: &[u8]) {
        self.shards.resize_with(KEPT_PACKETS, || (u64::MAX, Vec::new()));
        let (held, shard) = &mut self.shards[number as usize % KEPT_PACKETS];
        *held = number;
        put_shard(shard, frames);
    }

    fn has(&self, number: u64) -> bool {
        self.shards.get(number as usize % KEPT_PACKETS).is_some_and(|(held, _)| *held == number)
    }

    /// Takes a repair frame from packet `number`, and returns the packets that it rebuilds, each as
    /// its number and frames. `None`: the frame makes no sense.
    pub fn repair(&mut self, number: u64, body: &[u8]) -> Option<Vec<(u64, Vec<u8>)>> {
        let mut reader = Reader(body);
        let first = number.checked_sub(u16::from_le_bytes(reader.array()?).into())?;
        let members = Members { first, mask: reader.u32()? };
        let [repairs, index] =
            reader.array().filter(|[repairs, _]| usize::from(*repairs) <= MAX_REPAIRS)?;
        let missing = members.numbers().filter(|number| !self.has(*number)).count();
        if missing == 0 {
            return Some(Vec::new());
        }
        let known = self.blocks.iter().position(|block| block.members == members);
        let mut block = known
            .and_then(|at| self.blocks.remove(at))
            .unwrap_or(Block { members, parity: Vec::new() });
        block.parity.push((index, reader.0.to_vec()));
        if block.parity.len() >= missing {
            return self.decode(&block, repairs.into(), reader.0.len());
        }
        self.blocks.truncate(KEPT_BLOCKS - 1);
        self.blocks.push_front(block);
        Some(Vec::new())
    }

    fn decode(
        &mut self,
        block: &Block,
        repairs: usize,
        size: usize,
    ) -> Option<Vec<(u64, Vec<u8>)>> {
        let members = block.members;
        let mut decoder = match self.decoder.take() {
            Some(mut decoder) => decoder.reset(members.len(), repairs, size).map(|()| decoder),
            None => ReedSolomonDecoder::new(members.len(), repairs, size),
        }
        .ok()?;
        for (index, number) in members.numbers().enumerate() {
            if let Some((_, shard)) = self
                .shards
                .get_mut(number as usize % KEPT_PACKETS)
                .filter(|(held, _)| *held == number)
            {
                shard.resize(size, 0);
                decoder.add_original_shard(index, shard).ok()?;
            }
        }
        for (index, shard) in &block.parity {
            decoder.add_recovery_shard((*index).into(), shard).ok()?;
        }
        let mut packets = Vec::new();
        for (index, shard) in decoder.decode().ok()?.restored_original_iter() {
            let (len, rest) = shard.split_first_chunk()?;
            let frames = rest.get(..u16::from_le_bytes(*len).into())?;
            packets.push((members.numbers().nth(index)?, frames.to_vec()));
        }
        self.decoder = Some(decoder);
        packets.iter().for_each(|(number, frames)| self.keep(*number, frames));
        Some(packets)
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn a_block_is_rebuilt_whichever_of_its_packets_are_lost_up_to_its_parity() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
        let (mut protector, mut restorer, mut number) =
            (Protector::default(), Restorer::default(), 0);
        for _ in 0..100 {
            let mut packets = Vec::new();
            for _ in 0..rng.random_range(1..=16) {
                number += rng.random_range(1..=2);
                let frames =
                    Vec::from_iter((0..rng.random_range(1..1400)).map(|_| rng.random::<u8>()));
                protector.add(Tick::ZERO, number, &frames, 0.05, MIN_RTT);
                packets.push((number, frames));
            }
            protector.close(0.05).unwrap();
            packets.shuffle(&mut rng);
            let mut lost = packets
                .split_off(packets.len().saturating_sub(rng.random_range(0..=protector.repairs)));
            packets.iter().for_each(|(number, frames)| restorer.keep(*number, frames));
            let mut rebuilt = Vec::new();
            while protector.has_repair() {
                number += 1;
                rebuilt.extend(
                    restorer.repair(number, protector.next_repair(number).unwrap()).unwrap(),
                );
            }
            lost.sort();
            assert_eq!(rebuilt, lost);
        }
    }

    #[test]
    fn no_repair_frame_causes_a_panic() {
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(2);
        let (mut restorer, mut refused) = (Restorer::default(), 0);
        for number in 0..3000 {
            let mut small =
                |len| Vec::from_iter((0..len).map(|_| rng.random_range(0..8u8).saturating_sub(4)));
            if number % 3 == 0 {
                restorer.keep(number, &small(number % 11));
            }
            refused += usize::from(restorer.repair(number, &small(number % 17)).is_none());
        }
        assert!(refused > 1000);
    }

    #[test]
    fn parity_grows_with_loss_and_more_slowly_than_the_block() {
        let repairs = [(1, 0.01), (1, 0.05), (32, 0.001), (32, 0.01), (32, 0.05)]
            .map(|(k, p)| repairs_for(k, p));
        assert_eq!(repairs, [1, 3, 2, 4, 9]);
    }
}
