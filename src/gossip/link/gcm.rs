//! AES-128-GCM, from the library whose assembly suits the processor.
//!
//! aws-lc uses the vector AES instructions only together with AVX-512, and ring only with AVX2.
//! On a processor that has them without AVX-512, such as AMD's Zen 3, ring takes a third less time.

use aws_lc_rs::aead as aws_lc;
use ring::aead as ring;

pub const KEY_LEN: usize = 16;
pub const TAG_LEN: usize = 16;

pub type Nonce = [u8; 12];

pub enum Key {
    AwsLc(aws_lc::LessSafeKey),
    Ring(Box<ring::LessSafeKey>),
}

fn is_ring_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

impl Key {
    pub fn new(bytes: &[u8; KEY_LEN]) -> Self {
        if is_ring_faster() { Self::ring(bytes) } else { Self::aws_lc(bytes) }
    }

    fn aws_lc(bytes: &[u8; KEY_LEN]) -> Self {
        let key = aws_lc::UnboundKey::new(&aws_lc::AES_128_GCM, bytes);
        Self::AwsLc(aws_lc::LessSafeKey::new(key.expect("AES-128 takes 16 bytes")))
    }

    fn ring(bytes: &[u8; KEY_LEN]) -> Self {
        let key = ring::UnboundKey::new(&ring::AES_128_GCM, bytes);
        Self::Ring(ring::LessSafeKey::new(key.expect("AES-128 takes 16 bytes")).into())
    }

    /// Encrypts `body` in place, but for its last [`TAG_LEN`] bytes, which get the tag.
    #[inline]
    pub fn seal(&self, nonce: Nonce, body: &mut [u8]) {
        const FITS: &str = "a packet is far below the cipher's limit";
        let (text, tag) = body.split_at_mut(body.len() - TAG_LEN);
        match self {
            Self::AwsLc(key) => {
                let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
                let made = key.seal_in_place_separate_tag(nonce, aws_lc::Aad::empty(), text);
                tag.copy_from_slice(made.expect(FITS).as_ref());
            }
            Self::Ring(key) => {
                let nonce = ring::Nonce::assume_unique_for_key(nonce);
                let made = key.seal_in_place_separate_tag(nonce, ring::Aad::empty(), text);
                tag.copy_from_slice(made.expect(FITS).as_ref());
            }
        }
    }

    /// Seals `text` into `body`, which is a tag longer, with no copy first if the library can.
    #[inline]
    pub fn seal_from(&self, nonce: Nonce, text: &[u8], body: &mut [u8]) {
        let (sealed, tag) = body.split_at_mut(text.len());
        if let Self::AwsLc(key) = self {
            let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
            key.seal_out_of_place_scatter(nonce, aws_lc::Aad::empty(), text, sealed, &[], tag)
                .expect("the body is a tag longer than the text");
        } else {
            sealed.copy_from_slice(text);
            self.seal(nonce, body);
        }
    }

    /// Decrypts `body` in place, and returns it without its tag if it is authentic.
    #[inline]
    pub fn open<'a>(&self, nonce: Nonce, body: &'a mut [u8]) -> Option<&'a mut [u8]> {
        match self {
            Self::AwsLc(key) => {
                let nonce = aws_lc::Nonce::assume_unique_for_key(nonce);
                key.open_in_place(nonce, aws_lc::Aad::empty(), body).ok()
            }
            Self::Ring(key) => {
                let nonce = ring::Nonce::assume_unique_for_key(nonce);
                key.open_in_place(nonce, ring::Aad::empty(), body).ok()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_library_opens_what_the_other_sealed_and_nothing_else() {
        let keys = [Key::aws_lc(&[7; KEY_LEN]), Key::ring(&[7; KEY_LEN])];
        for (sealing, opening) in [(&keys[0], &keys[1]), (&keys[1], &keys[0])] {
            for len in (0..300).chain([1440, 16_000]) {
                let text = Vec::from_iter((0..len).map(|index| index as u8));
                let mut body = [&text[..], &[0; TAG_LEN]].concat();
                let mut copy = vec![0; body.len()];
                sealing.seal([1; 12], &mut body);
                sealing.seal_from([1; 12], &text, &mut copy);
                assert_eq!(body, copy);
                assert_eq!(opening.open([1; 12], &mut body).as_deref(), Some(&text[..]));
                copy[len / 2] ^= 1;
                assert_eq!(opening.open([1; 12], &mut copy), None);
            }
        }
    }
}
