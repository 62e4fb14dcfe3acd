//! The ciphers that seal packets, behind one type.

use aegis::aegis128x2::Aegis128X2;
use aws_lc_rs::aead::{self as aws_lc, Aad, LessSafeKey, UnboundKey};
use zeroize::Zeroizing;

use crate::gossip::Cipher;

pub const KEY_LEN: usize = 16;
pub const TAG_LEN: usize = 16;

pub type Nonce = [u8; 12];

impl Cipher {
    /// The faster of the two on this processor.
    pub fn fastest() -> Self {
        #[cfg(target_arch = "x86_64")]
        return Self::fastest_with(
            is_x86_feature_detected!("aes"),
            is_x86_feature_detected!("avx"),
        );
        #[cfg(target_arch = "aarch64")]
        return Self::fastest_with(std::arch::is_aarch64_feature_detected!("aes"), true);
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        Self::fastest_with(false, false)
    }

    /// libaegis uses AES instructions only in their vector encoding, and else runs in software.
    fn fastest_with(has_aes: bool, has_vectors: bool) -> Self {
        if has_aes && has_vectors { Self::Aegis } else { Self::Gcm }
    }
}

/// It is wiped when it is dropped.
pub enum Key {
    Aegis(Zeroizing<[u8; KEY_LEN]>),
    Gcm(LessSafeKey),
}

#[inline]
fn aegis(key: &[u8; KEY_LEN], nonce: Nonce) -> Aegis128X2<TAG_LEN> {
    let mut padded = [0; 16];
    padded[..nonce.len()].copy_from_slice(&nonce);
    Aegis128X2::new(key, &padded)
}

impl Key {
    pub fn new(cipher: Cipher, bytes: &[u8; KEY_LEN]) -> Self {
        match cipher {
            Cipher::Aegis => Self::Aegis(Zeroizing::new(*bytes)),
            Cipher::Gcm => Self::Gcm(LessSafeKey::new(
                UnboundKey::new(&aws_lc::AES_128_GCM, bytes).expect("AES-128 takes 16 bytes"),
            )),
        }
    }

    /// Encrypts `body` in place, but for its last [`TAG_LEN`] bytes, which get the tag.
    #[inline]
    pub fn seal(&self, nonce: Nonce, body: &mut [u8]) {
        let (text, tag) = body.split_at_mut(body.len() - TAG_LEN);
        match self {
            Self::Aegis(key) => tag.copy_from_slice(&aegis(key, nonce).encrypt_in_place(text, &[])),
            Self::Gcm(key) => {
                let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
                let made = key.seal_in_place_separate_tag(nonce, Aad::empty(), text);
                tag.copy_from_slice(made.expect("a packet is far below the limit").as_ref());
            }
        }
    }

    /// Seals `text` into `body`, which is a tag longer, in the quickest way that the library has.
    #[inline]
    pub fn seal_from(&self, nonce: Nonce, text: &[u8], body: &mut [u8]) {
        let (sealed, tag) = body.split_at_mut(text.len());
        match self {
            Self::Aegis(_) => {
                sealed.copy_from_slice(text);
                self.seal(nonce, body);
            }
            Self::Gcm(key) => {
                let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
                key.seal_out_of_place_scatter(nonce, Aad::empty(), text, sealed, &[], tag)
                    .expect("the body is a tag longer than the text");
            }
        }
    }

    /// Decrypts `body` in place, and returns it without its tag if it is authentic.
    #[inline]
    pub fn open<'a>(&self, nonce: Nonce, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        match self {
            Self::Aegis(key) => {
                let (text, tag) = body.split_last_chunk_mut()?;
                aegis(key, nonce).decrypt_in_place(text, tag, &[]).ok().map(|()| text)
            }
            Self::Gcm(key) => {
                let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
                key.open_in_place(nonce, Aad::empty(), body).ok()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aegis_is_chosen_only_where_it_runs_in_hardware() {
        let chosen = [(true, true), (true, false), (false, true)]
            .map(|(aes, avx)| Cipher::fastest_with(aes, avx));
        assert_eq!(chosen, [Cipher::Aegis, Cipher::Gcm, Cipher::Gcm]);
    }

    #[test]
    fn a_key_opens_what_it_sealed_and_nothing_else() {
        let keys = [Cipher::Aegis, Cipher::Gcm].map(|cipher| Key::new(cipher, &[7; KEY_LEN]));
        for (key, other) in [(&keys[0], &keys[1]), (&keys[1], &keys[0])] {
            for len in (0..300).chain([1440, 16_000]) {
                let text = Vec::from_iter((0..len).map(|index| index as u8));
                let mut body = [&text[..], &[0; TAG_LEN]].concat();
                let mut copy = vec![0; body.len()];
                key.seal([1; 12], &mut body);
                key.seal_from([1; 12], &text, &mut copy);
                assert_eq!(body, copy);
                assert_eq!(other.open([1; 12], &mut body.clone()), None);
                assert_eq!(key.open([1; 12], &mut body.clone()[..len / 2]), None);
                assert_eq!(key.open([1; 12], &mut body).as_deref(), Some(&text[..]));
                copy[len / 2] ^= 1;
                assert_eq!(key.open([1; 12], &mut copy), None);
            }
        }
    }
}
