//! The chain that the nodes follow.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bruit::dlt::forge::{Forge, transfer};

use crate::live::{Live, unix_time, wait_forward};
use crate::strict::Strict;
use crate::support::Node;

const BLOCK_SECONDS: u32 = 3;
const FIRST_BLOCKS: u32 = 200;
const TRANSACTIONS_PER_BLOCK: u32 = 30;

/// A validator behind a peer that takes offence at whatever a real one does.
pub struct Upstream {
    forge: Forge,
    peer: Live,
    address: SocketAddr,
    transactions: u64,
}

impl Upstream {
    pub fn listen() -> Self {
        let mut forge = Forge::new("ann", unix_time() - FIRST_BLOCKS * BLOCK_SECONDS);
        let blocks = Vec::from_iter((0..FIRST_BLOCKS).map(|_| forge.block(&[])));
        let (peer, address) = Live::listen(Strict::holding(&blocks));
        Self { forge, peer, address, transactions: 0 }
    }

    pub fn as_seed(&self) -> String {
        format!("--dlt-seed={}", self.address)
    }

    /// Sends transactions at an even pace, and then the block that holds them.
    pub fn produce_until(&mut self, end: Instant) {
        let pause = Duration::from_secs(BLOCK_SECONDS.into()) / TRANSACTIONS_PER_BLOCK;
        while Instant::now() < end {
            let transactions = Vec::from_iter((0..TRANSACTIONS_PER_BLOCK).map(|_| {
                self.transactions += 1;
                let transaction =
                    transfer(self.forge.head, unix_time() + 60, self.transactions, 40);
                self.peer.node().send_transaction(&transaction);
                sleep(pause);
                transaction
            }));
            self.peer.node().produce(&self.forge.block(&transactions));
        }
    }

    pub fn wait_for(&self, nodes: &[Node]) {
        nodes.iter().for_each(|node| wait_forward(node, self.forge.head));
    }

    /// Each node is at the head, applied each block once, and was neither struck nor banned.
    pub fn assert_followed_by(&self, nodes: &[Node]) {
        let blocks = self.forge.head.number();
        self.wait_for(nodes);
        for node in nodes {
            let admitted = node.metric("bruit_dlt_transactions_admitted_total");
            println!(
                "ledger: {blocks} blocks; {admitted} of {} transactions admitted",
                self.transactions
            );
            assert!(admitted > 0.0 && admitted <= self.transactions as f64);
            assert_eq!(node.metric("bruit_dlt_blocks_applied_total"), f64::from(blocks));
            assert_eq!(node.metric("bruit_dlt_bans_received_total"), 0.0);
        }
        assert_eq!(self.peer.node().offences, [""; 0]);
    }
}
