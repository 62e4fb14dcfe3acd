//! The layout of a sealed packet, and the keys that seal and open it.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::aead::Nonce;
pub use super::aead::TAG_LEN;

/// Every path is taken to carry a packet of this size, and handshakes are padded to prove it.
pub const BASE_SIZE: usize = 1200;
/// The size of packets over TCP, and the most that a peer may send on any bearer.
pub const MAX_SIZE: usize = 16 << 10;
pub const HEADER_LEN: usize = size_of::<Header>();

/// The largest packet within `size` that holds whole AES blocks, which AES-GCM seals a tenth faster.
#[inline]
pub const fn full_size(size: usize) -> usize {
    size - (size - HEADER_LEN - TAG_LEN) % 16
}

/// The second byte of everything that is sent.
pub mod kind {
    pub const INITIATION: u8 = 1;
    pub const RESPONSE: u8 = 2;
    pub const COOKIE: u8 = 3;
    pub const SEALED: u8 = 4;
    /// A sealed packet that asks to be acknowledged without delay.
    pub const SEALED_URGENT: u8 = 5;
    pub const PATH_PROBE: u8 = 6;
    pub const PATH_ECHO: u8 = 7;
    /// The two kinds of sealed packet again, when parity will follow.
    pub const PROTECTED: u8 = 8;
    pub const PROTECTED_URGENT: u8 = 9;
    /// Asks whether the peer is at a new address, and says so.
    pub const CHALLENGE: u8 = 10;
    pub const ANSWER: u8 = 11;
    /// In a sealed packet, the other bits count its keys.
    pub const MASK: u8 = 0x0f;
}

/// How every packet begins.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Prefix {
    pub lane: u8,
    pub kind: u8,
    /// Names the link at the receiver. In an initiation, at the sender.
    pub token: U32,
}

impl Prefix {
    pub fn new(lane: u8, kind: u8, token: u32) -> Self {
        Self { lane, kind, token: token.into() }
    }
}

/// The clear, authenticated start of a sealed packet.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Header {
    pub prefix: Prefix,
    number: [u8; 6],
}

impl Header {
    #[inline]
    pub fn new(prefix: Prefix, number: u64) -> Self {
        let [a, b, c, d, e, f, ..] = number.to_le_bytes();
        Self { prefix, number: [a, b, c, d, e, f] }
    }

    #[inline]
    pub fn number(&self) -> u64 {
        let [a, b, c, d, e, f] = self.number;
        u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
    }

    /// The header is the nonce. That authenticates it, without the cost of associated data.
    #[inline]
    pub(super) fn nonce(&self) -> Nonce {
        zerocopy::transmute!(*self)
    }
}

/// Pads an unsealed packet to at least `size` and ends it with a MAC over all of it.
pub fn sign(key: &[u8; 32], mut packet: Vec<u8>, size: usize) -> Vec<u8> {
    packet.resize(packet.len().max(size.saturating_sub(TAG_LEN)), 0);
    let mac = mac(key, &packet);
    packet.extend_from_slice(&mac);
    packet
}

/// Whether [`sign`] made `packet` with this key.
pub fn is_signed(key: &[u8; 32], packet: &[u8]) -> bool {
    packet
        .split_last_chunk::<TAG_LEN>()
        .is_some_and(|(signed, tag)| is_same(&mac(key, signed), tag))
}

pub fn mac(key: &[u8; 32], bytes: &[u8]) -> [u8; TAG_LEN] {
    let mut mac = [0; TAG_LEN];
    blake3::Hasher::new_keyed(key).update(bytes).finalize_xof().fill(&mut mac);
    mac
}

/// Compares in constant time.
pub fn is_same(a: &[u8; TAG_LEN], b: &[u8; TAG_LEN]) -> bool {
    subtle::ConstantTimeEq::ct_eq(&a[..], &b[..]).into()
}
