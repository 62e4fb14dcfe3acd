//! What a client is told when a command is turned down and its connection stays open.
//!
//! nats.go and nats.py close for good on any `-ERR` that they do not know. The only kind that every
//! client survives begins `Permissions Violation`, so each refusal does, and gives its cause after.

use super::counters::Drops;

/// Clients take lines of 4 KiB, and a subject can grow sixfold when it is escaped.
const MAX_QUOTED: usize = 1100;

/// Why a command is turned down.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Permission,
    Subject,
    Reply,
    Headers,
    Key,
    StoreFull,
    Ttl,
    QueueName,
    TooManyGroups,
    TooManySubscriptions,
    NoInbox,
}

/// A command that is turned down, with its subject or pattern.
#[derive(Clone, Copy)]
pub(super) enum Refusal<'a> {
    Publish(&'a [u8], Cause),
    /// The pattern is followed by its queue group, or by nothing.
    Subscribe(&'a [u8], &'a [u8], Cause),
}

impl Refusal<'_> {
    /// Counts the refusal, and returns its text.
    pub fn record(self, drops: &mut Drops) -> String {
        let (what, subject, queue, cause) = match self {
            Self::Publish(subject, cause) => ("Publish", subject, &[][..], cause),
            Self::Subscribe(pattern, queue, cause) => ("Subscription", pattern, queue, cause),
        };
        let (why, counter) = match cause {
            Cause::Permission => (String::new(), &mut drops.permission),
            Cause::Subject => (": Invalid Subject".into(), &mut drops.bad_subject),
            Cause::Reply => (": Invalid Reply Subject".into(), &mut drops.bad_subject),
            Cause::Headers => (": Invalid Headers".into(), &mut drops.bad_headers),
            Cause::Key => (": Nats-Msg-Id is over 1024 bytes".into(), &mut drops.bad_headers),
            Cause::StoreFull => {
                (": the store of retained values is full".into(), &mut drops.store_full)
            }
            Cause::Ttl => {
                (": Bruit-TTL must be a time from 1ms to 49d".into(), &mut drops.bad_headers)
            }
            Cause::NoInbox => (
                ": first subscribe to its reply subject, without wildcards".into(),
                &mut drops.playback,
            ),
            Cause::QueueName => (": Invalid Queue Name".into(), &mut drops.queue_group),
            Cause::TooManyGroups => {
                (": maximum queue groups exceeded".into(), &mut drops.queue_group)
            }
            Cause::TooManySubscriptions => {
                (": maximum subscriptions exceeded".into(), &mut drops.subscription_limit)
            }
        };
        *counter += 1;
        let group = if queue.is_empty() {
            String::new()
        } else {
            format!(" using queue {}", quoted(queue))
        };
        format!("Permissions Violation for {what} to {}{group}{why}", quoted(subject))
    }
}

fn quoted(text: &[u8]) -> String {
    let mut quoted = format!("{:?}", String::from_utf8_lossy(text));
    if quoted.len() > MAX_QUOTED {
        quoted.truncate(quoted.floor_char_boundary(MAX_QUOTED));
        quoted.push_str("...\"");
    }
    quoted
}
