//! The keys of one direction of a link.
//!
//! Each key and the next secret are hashed from a secret that is then wiped, so what a node holds
//! opens nothing that it sent or received a few minutes ago. A packet's header names its key by the
//! low bits of a count, so rekeying needs no signal.

use std::time::Duration;

use zerocopy::IntoBytes;
use zeroize::Zeroizing;

use super::aead::Key;
use super::packet::{HEADER_LEN, Header, kind};
use crate::gossip::Cipher;

/// The longest that a key is used, and that it is kept afterwards for late packets.
pub const KEY_LIFE: Duration = Duration::from_secs(60);
/// Half of what RFC 9001 allows AES-GCM for packets four times as large.
const MAX_PACKETS: u64 = 1 << 22;
/// One step of the count, in the bits of the kind byte that hold it.
const PHASE: u8 = kind::MASK + 1;

fn derive(secret: &[u8; 32], label: &[u8]) -> Zeroizing<[u8; 32]> {
    Zeroizing::new(blake3::keyed_hash(secret, label).into())
}

/// The key for a direction's unsealed packets, given its secret from the handshake.
pub fn mac_key(secret: &[u8; 32]) -> [u8; 32] {
    *derive(secret, b"path")
}

pub struct KeyChain {
    cipher: Cipher,
    phase: u8,
    key: Key,
    /// What all later keys descend from.
    secret: Zeroizing<[u8; 32]>,
    previous: Option<Box<Key>>,
    /// The first packet that was sealed with `key`, if there has been one.
    first_sealed: Option<u64>,
}

impl KeyChain {
    pub fn new(cipher: Cipher, secret: &[u8; 32]) -> Self {
        let key = Key::new(
            cipher,
            derive(secret, b"key").first_chunk().expect("a hash is longer than a key"),
        );
        Self {
            cipher,
            phase: 0,
            key,
            secret: derive(secret, b"next"),
            previous: None,
            first_sealed: None,
        }
    }

    fn next(&self) -> Self {
        Self { phase: self.phase.wrapping_add(PHASE), ..Self::new(self.cipher, &self.secret) }
    }

    /// Moves on to the next key, if the peer is known to have this one: it can follow by only one
    /// step. `acked_end` is one more than the newest packet that it has acknowledged.
    pub fn renew(&mut self, acked_end: u64) -> bool {
        let is_known = self.first_sealed.is_some_and(|first| first < acked_end);
        if is_known {
            *self = self.next();
        }
        is_known
    }

    pub fn forget_previous(&mut self) {
        self.previous = None;
    }

    /// Writes the header and the tag around the frames in `packet`, and encrypts those.
    /// Numbers must rise.
    #[inline]
    pub fn seal(&mut self, mut header: Header, packet: &mut [u8]) {
        let number = header.number();
        if number - *self.first_sealed.get_or_insert(number) >= MAX_PACKETS {
            *self = Self { first_sealed: Some(number), ..self.next() };
        }
        header.prefix.kind |= self.phase;
        let (head, body) = packet.split_at_mut(HEADER_LEN);
        head.copy_from_slice(header.as_bytes());
        self.key.seal(header.nonce(), body);
    }

    /// Decrypts `body`, which is all that follows the header, and returns its frames.
    #[inline]
    pub fn open<'a>(&mut self, header: &Header, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        match (header.prefix.kind & !kind::MASK).wrapping_sub(self.phase) {
            0 => self.key.open(header.nonce(), body),
            PHASE => self.open_with_next(header, body),
            step if step == PHASE.wrapping_neg() => {
                self.previous.as_ref()?.open(header.nonce(), body)
            }
            _ => None,
        }
    }

    #[cold]
    fn open_with_next<'a>(&mut self, header: &Header, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let next = self.next();
        let frames = next.key.open(header.nonce(), body)?;
        self.previous = Some(Box::new(std::mem::replace(self, next).key));
        Some(frames)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromBytes;

    use super::*;
    use crate::gossip::link::packet::Prefix;

    fn pair() -> [KeyChain; 2] {
        [(); 2].map(|()| KeyChain::new(Cipher::Aegis, &[1; 32]))
    }

    fn sealed(keys: &mut KeyChain, number: u64) -> Vec<u8> {
        let mut packet = vec![42; 100];
        keys.seal(Header::new(Prefix::new(0, kind::SEALED, 7), number), &mut packet);
        packet
    }

    fn opens(keys: &mut KeyChain, packet: &[u8]) -> bool {
        let (header, body) = Header::read_from_prefix(packet).unwrap();
        keys.open(&header, &mut body.to_vec()).is_some()
    }

    #[test]
    fn a_late_packet_opens_until_its_key_is_forgotten_and_then_under_no_count() {
        let [mut sender, mut receiver] = pair();
        let old = sealed(&mut sender, 0);
        assert!(!sender.renew(0) && sender.renew(1));
        assert!(opens(&mut receiver, &sealed(&mut sender, 1)) && opens(&mut receiver, &old));
        receiver.forget_previous();
        assert!(!opens(&mut receiver, &old));
        // The count comes round again, and the keys do not.
        for step in 1..40 {
            assert!(opens(&mut receiver, &sealed(&mut sender, 1 + step * MAX_PACKETS)));
            assert!(
                !opens(&mut receiver, &old) && sender.phase == (step as u8 + 1).wrapping_mul(PHASE)
            );
        }
    }

    #[test]
    fn the_header_is_authenticated() {
        let [mut sender, mut receiver] = pair();
        let packet = sealed(&mut sender, 5);
        for bit in 0..8 * HEADER_LEN {
            let mut altered = packet.clone();
            altered[bit / 8] ^= 1 << (bit % 8);
            assert!(!opens(&mut receiver, &altered));
        }
        assert!(opens(&mut receiver, &packet));
    }
}
