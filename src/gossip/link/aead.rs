//! The ciphers that seal packets, behind one type.

use aegis::aegis128x2::Aegis128X2;
use aws_lc_rs::aead::{self as aws_lc, Aad, LessSafeKey, UnboundKey};

use crate::gossip::Cipher;

pub const KEY_LEN: usize = 16;
pub const TAG_LEN: usize = 16;

pub type Nonce = [u8; 12];

pub enum Key {
    Aegis([u8; KEY_LEN]),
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
            Cipher::Aegis => Self::Aegis(*bytes),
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
