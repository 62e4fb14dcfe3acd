//! The subjects that a cluster imports through its gateways.

use std::fmt;

use super::subject;

/// A set of subject patterns. The empty set imports everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Filter(Vec<Vec<u8>>);

impl Filter {
    /// Order and repeats make no difference, so members that list the same patterns agree.
    pub fn new(patterns: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut patterns: Vec<_> = patterns.into_iter().collect();
        patterns.sort();
        patterns.dedup();
        if patterns.iter().any(|pattern| pattern == b">") {
            patterns.clear();
        }
        Self(patterns)
    }

    pub fn patterns(&self) -> &[Vec<u8>] {
        &self.0
    }

    pub fn takes_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub fn takes(&self, subject: &[u8]) -> bool {
        self.takes_everything() || self.0.iter().any(|pattern| subject::matches(pattern, subject))
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.takes_everything() {
            return f.write_str("everything");
        }
        write!(f, "[{}]", self.0.join(&b' ').escape_ascii())
    }
}
