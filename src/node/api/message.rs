//! Reading a message's fields as text, writing headers, and messages that own their bytes.

use super::{Event, PublishError};
use crate::client;
use crate::gossip::state::{Member, MemberEvent};
use crate::gossip::{DownReason, Gap, Message, NodeId, Peer};

impl<'a> Message<'a> {
    /// A message that becomes its subject's retained value, or deletes that if `payload` is empty.
    /// It has the header `Bruit-Retain: true`, which does the same for any other.
    pub fn retained(subject: &'a str, payload: &'a [u8]) -> Self {
        Self::new(subject, payload).with_headers(b"NATS/1.0\r\nBruit-Retain: true\r\n\r\n")
    }

    /// Whether it comes from the store of retained values, and not straight from its publisher.
    pub fn is_from_store(&self) -> bool {
        self.header("Bruit-Retained") == Some("true")
    }

    /// What a message on `$BRUIT.member.*` says.
    pub fn member_event(&self) -> Option<(MemberEvent, Member)> {
        let event = MemberEvent::ALL.into_iter().find(|it| it.subject() == self.subject_str())?;
        Some((event, serde_json::from_slice(self.payload).ok()?))
    }

    /// The subject as text, which it is in every message that a subscription yields.
    pub fn subject_str(&self) -> &'a str {
        str::from_utf8(self.subject).unwrap_or_default()
    }

    /// The subject that answers should go to, if there is one.
    pub fn reply_str(&self) -> Option<&'a str> {
        str::from_utf8(self.reply).ok().filter(|reply| !reply.is_empty())
    }

    /// The value of the first header with this name, in any letter case.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.header_fields().find(|(own, _)| own.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// Each header's name and value, in order.
    pub fn header_fields(&self) -> impl Iterator<Item = (&'a str, &'a str)> + use<'a> {
        let lines = str::from_utf8(self.headers).unwrap_or_default().split("\r\n").skip(1);
        lines
            .filter_map(|line| line.split_once(':'))
            .map(|(name, value)| (name, value.trim_ascii()))
    }

    /// The same message with headers, as [`header_block`] writes them.
    pub fn with_headers(self, headers: &'a [u8]) -> Self {
        Self { headers, ..self }
    }

    /// The same message with a subject for answers.
    pub fn with_reply(self, reply: &'a str) -> Self {
        Self { reply: reply.as_bytes(), ..self }
    }
}

/// Writes names and values as a NATS header block. A name is visible ASCII without a colon, and a
/// value is one line.
pub fn header_block<'a>(
    fields: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<Vec<u8>, PublishError> {
    let line = |(name, value): (&str, &str)| {
        let is_name = client::is_key(name.as_bytes()) && !name.contains(':');
        (is_name && !value.contains(['\r', '\n'])).then(|| format!("{name}: {value}\r\n"))
    };
    let lines: Option<String> = fields.into_iter().map(line).collect();
    Ok(format!("NATS/1.0\r\n{}\r\n", lines.ok_or(PublishError::BadHeaders)?).into_bytes())
}

/// A [`Message`] that can be kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnedMessage {
    bytes: Vec<u8>,
    /// Of the subject, the reply subject, the key and the headers. The rest is the payload.
    lengths: [usize; 4],
}

impl OwnedMessage {
    /// Its fields.
    pub fn as_message(&self) -> Message<'_> {
        let mut payload = &self.bytes[..];
        let [subject, reply, key, headers] =
            self.lengths.map(|len| payload.split_off(..len).unwrap_or_default());
        Message { subject, reply, key, headers, payload }
    }

    /// Its content.
    pub fn payload(&self) -> &[u8] {
        self.as_message().payload
    }
}

impl From<Message<'_>> for OwnedMessage {
    fn from(Message { subject, reply, key, headers, payload }: Message<'_>) -> Self {
        let lengths = [subject, reply, key, headers].map(<[u8]>::len);
        Self { bytes: [subject, reply, key, headers, payload].concat(), lengths }
    }
}

/// An [`Event`] that can be kept. A subscription yields these when it is used as a `Stream`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OwnedEvent {
    /// See [`Event::Message`].
    Message {
        /// The node on which it was published.
        origin: NodeId,
        /// The message.
        message: OwnedMessage,
    },
    /// See [`Event::Gap`].
    Gap(Box<Gap>),
    /// See [`Event::NeighborUp`].
    NeighborUp(Peer),
    /// See [`Event::NeighborDown`].
    NeighborDown(Peer, DownReason),
}

impl From<Event<'_>> for OwnedEvent {
    fn from(event: Event<'_>) -> Self {
        match event {
            Event::Message { origin, message } => Self::Message { origin, message: message.into() },
            Event::Gap(gap) => Self::Gap(Box::new(gap)),
            Event::NeighborUp(peer) => Self::NeighborUp(peer.clone()),
            Event::NeighborDown(peer, reason) => Self::NeighborDown(peer.clone(), reason),
        }
    }
}
