//! Write tokens, which prove that an announcer receives at its address.

use std::net::IpAddr;
use std::time::Duration;

use subtle::ConstantTimeEq;

use crate::time::Tick;

/// A token is good for the period in which it was issued, and the next.
const PERIOD: Duration = Duration::from_mins(5);

/// Holds no state but its key, so a token from one shard is good at any other.
pub(super) struct Tokens {
    pub key: [u8; 32],
}

impl Tokens {
    #[inline]
    pub fn issue(&self, now: Tick, ip: IpAddr) -> [u8; 8] {
        self.sign(period(now), ip)
    }

    pub fn accepts(&self, now: Tick, ip: IpAddr, token: &[u8]) -> bool {
        let periods = [period(now), period(now).wrapping_sub(1)];
        periods.into_iter().any(|period| self.sign(period, ip).ct_eq(token).into())
    }

    fn sign(&self, period: u64, ip: IpAddr) -> [u8; 8] {
        let ip = match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let mut input = [0; 24];
        input[..8].copy_from_slice(&period.to_le_bytes());
        input[8..].copy_from_slice(&ip.octets());
        let hash = blake3::keyed_hash(&self.key, &input);
        std::array::from_fn(|index| hash.as_bytes()[index])
    }
}

fn period(now: Tick) -> u64 {
    now.as_nanos() / PERIOD.as_nanos() as u64
}
