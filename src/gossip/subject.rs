//! Subjects and the patterns that match them, by the rules of NATS.

use super::message::MAX_SUBJECT;

/// Subjects that begin so belong to the node: clients may read them, and only the node publishes.
pub const RESERVED_PREFIX: &str = "$BRUIT.";

/// The dot-separated parts of a subject or pattern.
#[inline]
pub fn tokens(subject: &[u8]) -> impl Iterator<Item = &[u8]> {
    subject.split(|byte| *byte == b'.')
}

/// Whether `pattern` can be subscribed to: no empty token, no white space, and `>` only at the end.
pub fn is_pattern(pattern: &[u8]) -> bool {
    let mut is_closed = false;
    pattern.len() <= MAX_SUBJECT
        && !pattern.iter().any(u8::is_ascii_whitespace)
        && tokens(pattern)
            .all(|token| !std::mem::replace(&mut is_closed, token == b">") && !token.is_empty())
}

/// Whether `subject` can be published to: a pattern without wildcards.
pub fn is_literal(subject: &[u8]) -> bool {
    is_pattern(subject) && tokens(subject).all(|token| token != b"*" && token != b">")
}

/// Whether `pattern` covers `subject`. `*` stands for one token, `>` for one or more.
pub fn matches(pattern: &[u8], subject: &[u8]) -> bool {
    let mut subject = tokens(subject);
    for wanted in tokens(pattern) {
        match subject.next() {
            Some(_) if wanted == b">" => return true,
            Some(token) if wanted == b"*" || wanted == token => {}
            _ => return false,
        }
    }
    subject.next().is_none()
}

/// Whether some subject matches both patterns.
pub fn overlap(first: &[u8], second: &[u8]) -> bool {
    let mut second = tokens(second);
    for one in tokens(first) {
        match second.next() {
            Some(other) if one == b">" || other == b">" => return true,
            Some(other) if one == b"*" || other == b"*" || one == other => {}
            _ => return false,
        }
    }
    second.next().is_none()
}

/// The pattern that covers just the subjects that both do, if there are any.
pub fn intersect(first: &[u8], second: &[u8]) -> Option<Vec<u8>> {
    overlap(first, second).then(|| {
        let (mut both, mut first, mut second) = (Vec::new(), tokens(first), tokens(second));
        while let Some((one, other)) = first.next().zip(second.next()) {
            match (one, other) {
                (b">", _) => both.extend([other].into_iter().chain(&mut second)),
                (_, b">") => both.extend([one].into_iter().chain(&mut first)),
                (b"*", _) => both.push(other),
                _ => both.push(one),
            }
        }
        both.join(&b'.')
    })
}
