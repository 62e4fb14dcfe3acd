//! Tests on short text that take eight bytes at a time. A subject is too short to repay a call.

const EACH: u64 = u64::MAX / 0xff;
/// The top bit of each byte, which is where the tests here answer.
pub const MARKS: u64 = 0x80 * EACH;

/// Marks bytes below `limit`, which is at most 128. Only the first mark is sure to be right.
#[inline(always)]
pub fn below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(u64::from(limit) * EACH) & !word & MARKS
}

/// Marks the bytes that are `byte`.
#[inline(always)]
pub fn equal(word: u64, byte: u8) -> u64 {
    let difference = word ^ (u64::from(byte) * EACH);
    !(((difference & !MARKS) + !MARKS) | difference) & MARKS
}

/// Not zero if any byte is not visible ASCII.
#[inline(always)]
pub fn invisible(word: u64) -> u64 {
    below(word, b'!') | ((word.wrapping_add(EACH) | word) & MARKS)
}

/// Where the first byte lies that `mark` finds in a word. Zeroes fill the last word up.
#[inline(always)]
pub fn position(bytes: &[u8], mark: impl Fn(u64) -> u64) -> Option<usize> {
    let (words, rest) = bytes.as_chunks();
    let first = |marks: u64| marks.trailing_zeros() as usize / 8;
    for (index, word) in words.iter().enumerate() {
        if let marks @ 1.. = mark(u64::from_le_bytes(*word)) {
            return Some(8 * index + first(marks));
        }
    }
    let last = rest.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
    Some(first(mark(last))).filter(|at| *at < rest.len()).map(|at| 8 * words.len() + at)
}

/// Whether `fault` is zero for all words of `bytes`, or `None` if there are under eight. The words
/// overlap, so that each two neighbours meet in one.
#[inline(always)]
pub fn is_faultless(bytes: &[u8], fault: impl Fn(u64) -> u64) -> Option<bool> {
    let (mut faults, mut rest) = (fault(u64::from_le_bytes(*bytes.last_chunk()?)), bytes);
    while let Some(word) = rest.first_chunk() {
        faults |= fault(u64::from_le_bytes(*word));
        rest = &rest[7..];
    }
    Some(faults == 0)
}

/// Whether two texts are equal.
#[inline(always)]
pub fn is_same(one: &[u8], other: &[u8]) -> bool {
    fn has_same_ends<const N: usize>(one: &[u8], other: &[u8]) -> bool {
        one.last_chunk::<N>() == other.last_chunk() && one.first_chunk::<N>() == other.first_chunk()
    }
    one.len() == other.len()
        && match one.len() {
            0..4 => one.iter().zip(other).all(|(a, b)| a == b),
            4..8 => has_same_ends::<4>(one, other),
            8..16 => has_same_ends::<8>(one, other),
            16..=32 => has_same_ends::<16>(one, other),
            _ => one == other,
        }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn words_answer_as_bytes_do(
            mut bytes in prop::collection::vec(b'!'..=b'~', 1..40),
            (place, byte) in (0..40usize, any::<u8>()),
        ) {
            let before = bytes.clone();
            bytes[place % before.len()] = byte;
            prop_assert_eq!(is_same(&bytes, &before), bytes == before);
            let first = |test: &dyn Fn(&u8) -> bool| bytes.iter().position(test);
            prop_assert_eq!(position(&bytes, |word| equal(word, byte)), first(&|it| *it == byte));
            prop_assert_eq!(position(&bytes, |word| below(word, b'!')), first(&|it| *it < b'!'));
            let is_visible = (bytes.len() >= 8).then_some(byte.is_ascii_graphic());
            prop_assert_eq!(is_faultless(&bytes, invisible), is_visible);
        }
    }
}
