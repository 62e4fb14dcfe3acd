//! A bounded summary of the subjects that a stream has carried, so that a gap can name them.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::subject;
use crate::words::is_same;

/// The most bytes that the patterns take, with a space between each two.
const CAPACITY: usize = u8::MAX as usize;
const MAX_PATTERNS: usize = 16;
const EVERYTHING: &[u8] = b">";

/// A few patterns that cover a set of subjects. Each is a subject, or a prefix of some and `>`.
///
/// Where there are too many to list, those with the longest common prefix become one. So the
/// patterns may cover more than the set, and never less.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Subjects {
    len: u8,
    text: [u8; CAPACITY],
}

impl Default for Subjects {
    /// No subject at all.
    fn default() -> Self {
        Self { len: 0, text: [0; CAPACITY] }
    }
}

impl Subjects {
    /// Every subject.
    pub fn all() -> Self {
        Self::of(EVERYTHING)
    }

    /// Covers these subjects or patterns, which have a space between each two.
    pub fn of(patterns: &[u8]) -> Self {
        let mut subjects = Self::default();
        split(patterns).for_each(|pattern| subjects.insert(pattern));
        subjects
    }

    /// Whether it covers no subject.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The patterns, in order.
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        split(self.as_bytes()).filter_map(|pattern| str::from_utf8(pattern).ok())
    }

    /// Whether some subject lies both in these and in `pattern`.
    pub fn overlaps(&self, pattern: &[u8]) -> bool {
        split(self.as_bytes()).any(|own| subject::overlap(own, pattern))
    }

    /// Widens the summary to cover `other` too.
    pub fn merge(&mut self, other: &Self) {
        split(other.as_bytes()).for_each(|pattern| self.insert(pattern));
    }

    /// Widens the summary to cover a subject or pattern.
    pub fn insert(&mut self, subject: &[u8]) {
        if split(self.as_bytes()).any(|pattern| covers(pattern, subject)) {
            return;
        }
        let mut patterns: Vec<_> = split(self.as_bytes()).map(<[u8]>::to_vec).collect();
        let mut next = Some(tidy(subject));
        while let Some(new) = next {
            patterns.retain(|pattern| !covers(&new, pattern));
            patterns.insert(patterns.partition_point(|pattern| *pattern < new), new);
            let len = patterns.iter().map(|pattern| pattern.len() + 1).sum::<usize>() - 1;
            next = (patterns.len() > MAX_PATTERNS || len > CAPACITY).then(|| {
                let merged = patterns.windows(2).map(|pair| common_cover(&pair[0], &pair[1]));
                merged.max_by_key(Vec::len).unwrap_or(EVERYTHING.to_vec())
            });
        }
        let text = patterns.join(&b' ');
        *self = Self { len: text.len() as u8, ..Self::default() };
        self.text[..text.len()].copy_from_slice(&text);
    }

    /// What [`Subjects::of`] reads.
    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.text[..self.len.into()]
    }
}

fn split(patterns: &[u8]) -> impl Iterator<Item = &[u8]> {
    patterns.split(|byte| *byte == b' ').filter(|pattern| !pattern.is_empty())
}

/// Whether a pattern of a summary covers a subject, or another such pattern.
#[inline]
pub(crate) fn covers(pattern: &[u8], subject: &[u8]) -> bool {
    match pattern {
        [b'>'] => true,
        [.., b'.', b'>'] => {
            let prefix = &pattern[..pattern.len() - 1];
            subject.get(..prefix.len()).is_some_and(|start| is_same(start, prefix))
        }
        _ => is_same(pattern, subject),
    }
}

/// Ends the subject in `>` at its first token that is a wildcard, is not plain text, or leaves too
/// little room for other patterns.
fn tidy(subject: &[u8]) -> Vec<u8> {
    let mut start = 0;
    for token in subject::tokens(subject) {
        let is_plain = |text: &str| !text.chars().any(|it| it.is_control() || it.is_whitespace());
        if !subject::is_literal(token)
            || !str::from_utf8(token).is_ok_and(is_plain)
            || start + token.len() > CAPACITY / 2
        {
            return [&subject[..start], EVERYTHING].concat();
        }
        start += token.len() + 1;
    }
    subject.to_vec()
}

fn common_cover(first: &[u8], second: &[u8]) -> Vec<u8> {
    let shared = first.iter().zip(second).take_while(|(a, b)| a == b).count();
    let prefix = first[..shared].iter().rposition(|byte| *byte == b'.').map_or(0, |dot| dot + 1);
    [&first[..prefix], EVERYTHING].concat()
}

impl fmt::Debug for Subjects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl Serialize for Subjects {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Subjects {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::of(Vec::<String>::deserialize(deserializer)?.join(" ").as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_large_family_of_subjects_becomes_its_prefix_and_leaves_the_others_exact() {
        let mut subjects = Subjects::of(b"alarms orders.eu.new");
        (0..1000).for_each(|index| subjects.insert(format!("sensor.{index}.heat").as_bytes()));
        assert_eq!(Vec::from_iter(subjects.iter()), ["alarms", "orders.eu.new", "sensor.>"]);
        for (pattern, overlaps) in [
            ("*", true),
            ("*.eu.>", true),
            ("sensor.7", true),
            ("sensor", false),
            ("orders.us.>", false),
            ("orders.eu.new.>", false),
        ] {
            assert_eq!(subjects.overlaps(pattern.as_bytes()), overlaps, "{pattern}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_subjects_stay_covered_by_well_formed_patterns(
            all in prop::collection::vec("[ab]{1,40}(\\.[abé*>\\x01 ]{0,30}){0,6}", 0..40)
        ) {
            let mut subjects = Subjects::default();
            all.iter().for_each(|subject| subjects.insert(subject.as_bytes()));
            for each in &all {
                let matches = |pattern: &str| subject::matches(pattern.as_bytes(), each.as_bytes());
                prop_assert!(subjects.iter().any(matches));
            }
            prop_assert!(subjects.iter().all(|pattern| subject::is_pattern(pattern.as_bytes())));
            prop_assert_eq!(Subjects::of(subjects.as_bytes()), subjects);
        }
    }
}
