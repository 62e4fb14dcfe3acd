//! The layout of a sealed packet, and the keys that seal and open it.

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub use super::aead::TAG_LEN;
use super::aead::{Key, Nonce};
use crate::gossip::Cipher;

/// Every path is taken to carry a packet of this size, and handshakes are padded to prove it.
pub const BASE_SIZE: usize = 1200;
/// The size of packets over TCP, and the most that a peer may send on any bearer.
pub const MAX_SIZE: usize = 16 << 10;
pub const HEADER_LEN: usize = size_of::<Header>();
/// A key seals 2^22 packets: half of what RFC 9001 allows AES-GCM for packets four times as large.
const EPOCH_BITS: u32 = 22;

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
    fn nonce(&self) -> Nonce {
        zerocopy::transmute!(*self)
    }
}

/// The keys of one direction of a link. The packet number says which applies, so rekeying needs no
/// signal, and the key before stays at hand for late packets.
pub struct KeyChain {
    cipher: Cipher,
    secret: [u8; 32],
    current: (u64, Key),
    adjacent: Option<Box<(u64, Key)>>,
}

impl KeyChain {
    /// The keys that descend from one of a handshake's two secrets.
    pub fn new(cipher: Cipher, secret: [u8; 32]) -> Self {
        Self { cipher, secret, current: Self::key(cipher, &secret, 0), adjacent: None }
    }

    fn key(cipher: Cipher, secret: &[u8; 32], epoch: u64) -> (u64, Key) {
        let bytes = blake3::keyed_hash(secret, &epoch.to_le_bytes());
        (
            epoch,
            Key::new(cipher, bytes.as_bytes().first_chunk().expect("a hash is longer than a key")),
        )
    }

    /// A key for this direction's unsealed packets.
    pub fn mac_key(&self) -> [u8; 32] {
        blake3::keyed_hash(&self.secret, b"path").into()
    }

    /// Writes the header and the tag around the frames in `packet`, and encrypts those.
    /// A number must never be used twice.
    #[inline]
    pub fn seal(&mut self, header: Header, packet: &mut [u8]) {
        let epoch = header.number() >> EPOCH_BITS;
        if epoch != self.current.0 {
            self.current = Self::key(self.cipher, &self.secret, epoch);
        }
        let (head, body) = packet.split_at_mut(HEADER_LEN);
        head.copy_from_slice(header.as_bytes());
        self.current.1.seal(header.nonce(), body);
    }

    /// Decrypts `body`, which is all that follows the header, and returns its frames.
    #[inline]
    pub fn open<'a>(&mut self, header: &Header, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let epoch = header.number() >> EPOCH_BITS;
        if epoch == self.current.0 {
            return self.current.1.open(header.nonce(), body);
        }
        if epoch.abs_diff(self.current.0) > 1 {
            return None;
        }
        self.adjacent.take_if(|adjacent| adjacent.0 != epoch);
        let adjacent = self
            .adjacent
            .get_or_insert_with(|| Box::new(Self::key(self.cipher, &self.secret, epoch)));
        let frames = adjacent.1.open(header.nonce(), body)?;
        if epoch > self.current.0 {
            std::mem::swap(&mut self.current, adjacent);
        }
        Some(frames)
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

#[cfg(test)]
mod tests {
    use super::*;

    fn sealed(keys: &mut KeyChain, number: u64) -> (Header, Vec<u8>) {
        let header = Header::new(Prefix::new(0, kind::SEALED, 7), number);
        let mut packet = vec![42; 100];
        keys.seal(header, &mut packet);
        (header, packet.split_off(HEADER_LEN))
    }

    #[test]
    fn keys_change_with_the_packet_number_and_late_packets_still_open() {
        let (mut sender, mut receiver) =
            (KeyChain::new(Cipher::Aegis, [1; 32]), KeyChain::new(Cipher::Aegis, [1; 32]));
        let epoch = 1 << EPOCH_BITS;
        let mut packets = [epoch - 1, epoch, 2 * epoch, 4 * epoch].map(|n| sealed(&mut sender, n));
        packets.swap(0, 1);
        let opened = packets.map(|(header, mut body)| receiver.open(&header, &mut body).is_some());
        assert_eq!(opened, [true, true, true, false]);
    }

    #[test]
    fn the_header_is_authenticated() {
        let (mut header, mut body) = sealed(&mut KeyChain::new(Cipher::Aegis, [1; 32]), 5);
        header.prefix.kind = kind::SEALED_URGENT;
        assert!(KeyChain::new(Cipher::Aegis, [1; 32]).open(&header, &mut body).is_none());
    }
}
