//! Sets of subjects: what a cluster imports, and what a grant allows.

use super::replies::Token;
use super::{Subjects, subject};

/// The subjects that some patterns cover. The default is all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Filter {
    /// `None` for everything.
    patterns: Option<Vec<Vec<u8>>>,
    /// The cluster whose answers pass as well.
    answers: Option<Token>,
}

impl Filter {
    /// A list of imports, of which an empty one takes everything.
    pub fn new(patterns: impl IntoIterator<Item = Vec<u8>>) -> Self {
        Some(Self::only(patterns)).filter(|it| !it.patterns().is_empty()).unwrap_or_default()
    }

    /// The same, as settings have them.
    pub fn of_imports(patterns: &[String]) -> Self {
        Self::new(patterns.iter().map(|it| it.clone().into_bytes()))
    }

    /// Order and repeats make no difference.
    pub fn only(patterns: impl IntoIterator<Item = Vec<u8>>) -> Self {
        let mut patterns: Vec<_> = patterns.into_iter().collect();
        patterns.sort();
        patterns.dedup();
        let is_everything = patterns.iter().any(|pattern| pattern == b">");
        Self { patterns: (!is_everything).then_some(patterns), answers: None }
    }

    /// The same, and the answers to the requests of cluster `home`.
    pub fn with_answers(self, home: u32) -> Self {
        Self { answers: Some(Token::of(home)), ..self }
    }

    pub fn answers(&self) -> Option<Token> {
        self.answers
    }

    /// What the patterns of both cover.
    pub fn intersect(&self, other: &Self) -> Self {
        let (Some(ours), Some(theirs)) = (&self.patterns, &other.patterns) else {
            let patterns = self.patterns.as_ref().or(other.patterns.as_ref()).cloned();
            return Self { patterns, answers: None };
        };
        Self::only(
            ours.iter().flat_map(|one| theirs.iter().filter_map(|it| subject::intersect(one, it))),
        )
    }

    /// There is none if it takes everything, or nothing.
    pub fn patterns(&self) -> &[Vec<u8>] {
        self.patterns.as_deref().unwrap_or_default()
    }

    /// A few patterns that cover its own.
    pub fn summary(&self) -> Subjects {
        self.patterns.as_ref().map_or_else(Subjects::all, |all| Subjects::of(&all.join(&b' ')))
    }

    pub fn takes_everything(&self) -> bool {
        self.patterns.is_none()
    }

    pub fn takes(&self, subject: &[u8]) -> bool {
        self.takes_everything()
            || self.patterns().iter().any(|pattern| subject::matches(pattern, subject))
            || self.answers.is_some_and(|token| token.is_in(subject))
    }

    /// Whether its patterns cover any subject that `pattern` does.
    pub fn overlaps(&self, pattern: &[u8]) -> bool {
        self.takes_everything() || self.patterns().iter().any(|it| subject::overlap(it, pattern))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_intersection_takes_what_both_take(
            sets in [prop::collection::vec("([ab*]\\.){0,2}[ab*>]", 0..4), prop::collection::vec("([ab*]\\.){0,2}[ab*>]", 0..4)],
            subjects in prop::collection::vec("([ab]\\.){0,3}[ab]", 20),
        ) {
            let [first, second] = sets.map(|set| Filter::only(set.into_iter().map(String::into_bytes)));
            for subject in subjects.iter().map(String::as_bytes) {
                let is_in_both = first.takes(subject) && second.takes(subject);
                prop_assert_eq!(first.intersect(&second).takes(subject), is_in_both);
            }
        }
    }
}
