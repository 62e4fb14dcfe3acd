//! How answers find their way back through a filter.
//!
//! Where a request from a cluster behind a filter is delivered elsewhere, its reply subject gains a
//! token that names that cluster: `_INBOX.x` becomes `_INBOX.~1a2b3c4d.x`. Every filter toward that
//! cluster passes the token, and delivery there takes it out again. So no node keeps a list of
//! requests, an answer may come by any gateway and lane, and no cluster reads another's.

use super::message::{MAX_SUBJECT, Selection};
use super::{Messages, Subjects, subject};

/// What the first token of an inbox begins with. Only those are marked, or taking the token out
/// could make any subject of one that a publisher is allowed.
const INBOX: &[u8] = b"_INBOX";

/// A cluster's token, with the dot that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Token([u8; 10]);

impl Token {
    pub fn of(home: u32) -> Self {
        let mut token = *b"~00000000.";
        hex::encode_to_slice(home.to_be_bytes(), &mut token[1..9]).expect("it is twice as long");
        Self(token)
    }

    /// Covers the subjects that are marked with it, and some more.
    pub fn pattern(&self) -> Vec<u8> {
        [b"*.", &self.0[..], b">"].concat()
    }

    /// Whether a subject is marked with it.
    #[inline]
    pub fn is_in(&self, subject: &[u8]) -> bool {
        split(subject).is_some_and(|(_, rest)| rest.starts_with(&self.0))
    }
}

/// An inbox's first token with its dot, and the rest.
#[inline]
fn split(subject: &[u8]) -> Option<(&[u8], &[u8])> {
    let dot = memchr::memchr(b'.', subject.strip_prefix(INBOX)?)?;
    Some(subject.split_at(INBOX.len() + dot + 1))
}

/// Covers the answers that may be among these subjects, as their requesters see them.
pub(crate) fn inboxes(subjects: &Subjects) -> Subjects {
    let mut inboxes = Subjects::default();
    for pattern in subjects.iter().map(str::as_bytes) {
        match split(pattern) {
            Some((first, _)) => inboxes.insert(&[first, b">"].concat()),
            None if subject::overlap(pattern, b"_INBOX.>") => inboxes.insert(b"_INBOX.>"),
            None => {}
        }
    }
    inboxes
}

/// Marks the reply subjects in `records` with `theirs`, and takes `ours` out of the subjects. It
/// uses `out` if that changes anything.
pub(crate) fn translate<'a>(
    (records, first_number): (&'a [u8], u64),
    (theirs, ours): (Option<Token>, Option<Token>),
    out: &'a mut Vec<u8>,
) -> &'a [u8] {
    let mark = |reply| {
        let (token, (first, rest)) = theirs.as_ref().zip(split(reply))?;
        // A job that is handed on was marked when it first came.
        let fits = reply.len() + token.0.len() <= MAX_SUBJECT && !rest.starts_with(b"~");
        fits.then_some([first, &token.0[..], rest])
    };
    let unmark = |subject| {
        let (token, (first, rest)) = ours.zip(split(subject))?;
        Some([first, rest.strip_prefix(&token.0[..])?])
    };
    let mut messages = Messages::new(records, first_number);
    if !messages.clone().any(|it| mark(it.reply).is_some() || unmark(it.subject).is_some()) {
        return records;
    }
    out.clear();
    let mut selection = Selection::new(first_number);
    while let Some(message) = messages.next() {
        let subject = unmark(message.subject).unwrap_or([message.subject, &[]]);
        let reply = mark(message.reply).unwrap_or([message.reply, &[], &[]]);
        selection.keep_as(&messages, &subject, &reply, out);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gossip::Message;

    fn pass(subject: &str, reply: &str, tokens: (Option<Token>, Option<Token>)) -> [String; 2] {
        let (mut records, mut out) = (Vec::new(), Vec::new());
        let message = Message { reply: reply.as_bytes(), key: b"k", ..Message::new(subject, b"x") };
        message.write_record(true, &mut records);
        message.write_record(false, &mut records);
        let all = Vec::from_iter(Messages::new(translate((&records, 7), tokens, &mut out), 7));
        assert!(all.len() == 2 && all[0] == all[1] && (all[0].key, all[0].payload) == (b"k", b"x"));
        [all[0].subject, all[0].reply].map(|it| String::from_utf8_lossy(it).into_owned())
    }

    #[test]
    fn only_an_inbox_is_marked_and_only_its_own_cluster_takes_the_mark_out() {
        let (shop, kiosk) = (Some(Token::of(0xab)), Some(Token::of(1)));
        assert_eq!(pass("ask", "_INBOX_a.b.c", (shop, kiosk))[1], "_INBOX_a.~000000ab.b.c");
        assert_eq!(pass("ask", "orders.new", (shop, None))[1], "orders.new");
        assert_eq!(pass("_INBOX.~000000ab.b", "", (kiosk, shop)), ["_INBOX.b", ""]);
        assert_eq!(pass("_INBOX.~000000ab.b", "", (None, kiosk))[0], "_INBOX.~000000ab.b");
        assert_eq!(pass("orders.~000000ab.b", "", (None, shop))[0], "orders.~000000ab.b");
    }
}
