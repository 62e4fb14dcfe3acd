//! Learns the node's global address from what other nodes say it is.

use std::collections::VecDeque;
use std::net::IpAddr;

use super::address::{Scope, network};

const VOTERS: usize = 16;
const QUORUM: usize = 4;

/// The latest word from each of a few networks, so that no one party can change the node's id.
#[derive(Debug, Default)]
pub(super) struct Votes(VecDeque<(IpAddr, IpAddr)>);

impl Votes {
    /// Counts a vote, and returns `claimed` if a quorum, and two thirds of the voters, agree on it.
    pub fn cast(&mut self, voter: IpAddr, claimed: IpAddr) -> Option<IpAddr> {
        if Scope::of(claimed) != Scope::Global || voter.is_ipv4() != claimed.is_ipv4() {
            return None;
        }
        self.0.retain(|(earlier, _)| *earlier != network(voter));
        self.0.truncate(VOTERS - 1);
        self.0.push_front((network(voter), claimed));
        let agreeing = self.0.iter().filter(|(_, vote)| *vote == claimed).count();
        (agreeing >= QUORUM && 3 * agreeing >= 2 * self.0.len()).then_some(claimed)
    }
}
