//! Passing on the blocks of validators that reach the network through us.
//!
//! Without the chain's state we cannot tell a validator's block from a forgery, but an upstream
//! can. So a stranger's block that follows our head is *offered*: pushed to the upstreams alone,
//! and at once asked back. It is stored, and goes to other peers, only when one of them sends it.
//!
//! A forgery costs us a strike, which the request that follows it takes back. It cannot be a
//! dead-fork block, because it goes only to an upstream that has its parent.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::backbone::Backbone;
use super::peers::{BACKBONE, Peers};
use super::store::Store;
use super::{Context, PeerId, import, polling};
use crate::dlt::Origin;
use crate::dlt::wire::{Block, BlockId};

/// What may be offered in a round that is signed by keys which the chain does not know. Blocks by
/// known keys are not counted, so that forgers cannot crowd them out.
const UNKNOWN_PER_PEER: usize = 2;
const UNKNOWN_BLOCKS: usize = 32;
const UNKNOWN_BYTES: usize = 8 << 20;

/// A block on its way to an upstream.
#[derive(Clone)]
pub(super) struct Offer {
    pub previous: BlockId,
    pub is_signer_known: bool,
    pub bytes: Arc<[u8]>,
}

/// What has been offered in this round.
#[derive(Default)]
pub(super) struct Offers {
    senders: BTreeMap<BlockId, PeerId>,
    /// Who sent each block by an unknown key, and its size.
    unknown: Vec<(PeerId, usize)>,
}

impl Offers {
    pub fn begin_round(&mut self) {
        *self = Self::default();
    }

    /// Offers a block from the peer `at`, over the backbone if we have no upstream. Returns whether
    /// it has gone out although its signer is unknown.
    pub fn offer(
        &mut self,
        cx: &mut Context,
        store: &Store,
        peers: &mut Peers,
        backbone: &mut Backbone,
        at: usize,
        block: &Block<'_>,
    ) -> bool {
        let (id, sender, len) = (block.id(), peers[at].id, block.bytes.len());
        // An upstream that also dials us sends its own blocks that way.
        let node_id = Some(peers[at].node_id).filter(|id| *id != Default::default());
        let upstreams: Vec<_> = (peers.sources())
            .filter(|(other, peer)| *other != BACKBONE && Some(peer.node_id) != node_id)
            .map(|(other, _)| other)
            .collect();
        let is_for_backbone = at != BACKBONE && !peers.has_connected_source();
        if upstreams.is_empty() && !is_for_backbone
            || block.previous != store.head()
            || block.is_malleated()
            || block.has_later_tag() && !cx.are_later_tags_known
            || self.senders.contains_key(&id)
        {
            return false;
        }
        let Ok(signer) = import::check(block, Origin::Stranger) else { return false };
        let is_signer_known = match store.chain().authorizes(block, &signer) {
            Some(false) => return false,
            verdict => verdict.is_some(),
        };
        if !is_signer_known {
            let from_sender = self.unknown.iter().filter(|(peer, _)| *peer == sender).count();
            if at != BACKBONE && from_sender >= UNKNOWN_PER_PEER
                || self.unknown.len() >= UNKNOWN_BLOCKS
                || self.unknown.iter().map(|(_, len)| len).sum::<usize>() + len > UNKNOWN_BYTES
            {
                cx.totals.drops.offer_limit += 1;
                return false;
            }
            self.unknown.push((sender, len));
        }
        self.senders.insert(id, sender);
        cx.totals.work.blocks_offered += 1;
        if is_for_backbone {
            backbone.publish_offer(cx, block);
        }
        let offer = Offer { previous: block.previous, is_signer_known, bytes: block.bytes.into() };
        upstreams.into_iter().for_each(|to| peers[to].backlog.queue_offer(cx, offer.clone()));
        !is_signer_known
    }

    /// Acts on a new head, which may be a block that we offered.
    pub fn on_head(&mut self, cx: &mut Context, peers: &mut Peers, head: BlockId) {
        let sender = self.senders.remove(&head).and_then(|peer| peers.find(peer));
        let Some(at) = sender.filter(|at| *at != BACKBONE) else { return };
        let peer = &mut peers[at];
        // It gets no push of its own block, and may be a relay that is waiting for our word.
        (peer.backlog.needs_status, peer.checks) = (true, 0);
        if peer.view.claim > head.number() {
            polling::ask_for_block(cx, peer, head.number() + 1);
        }
    }
}
