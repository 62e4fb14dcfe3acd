//! What a user may do: its permissions and quotas.

use serde::Deserialize;

use crate::gossip::subject;
use crate::quota::Quota;
use crate::time::Tick;

/// The rights of one user. By default it may do everything.
#[derive(Default)]
pub struct Account {
    /// Empty for the holder of a token, and where no login is needed.
    pub name: String,
    /// Whether it may answer the requests that it is sent, whatever it may publish.
    pub may_respond: bool,
    pub publish: Rule,
    pub subscribe: Rule,
    pub(super) messages: Option<Quota>,
    pub(super) bytes: Option<Quota>,
}

impl Account {
    /// When the user may next publish, if that is after `now`.
    #[inline(always)]
    pub fn over_quota_until(&self, now: Tick) -> Option<Tick> {
        let opens = |quota: &Option<Quota>| quota.as_ref().map_or(Tick::ZERO, Quota::opens);
        Some(opens(&self.messages).max(opens(&self.bytes))).filter(|opens| *opens > now)
    }

    /// Books one message of `size` bytes.
    #[inline(always)]
    pub fn charge(&self, now: Tick, size: usize) {
        if let Some(quota) = &self.messages {
            quota.charge(now, 1);
        }
        if let Some(quota) = &self.bytes {
            quota.charge(now, size as u64);
        }
    }
}

/// The subjects that a user may use in one direction.
#[derive(Default)]
pub struct Rule {
    /// `None` allows everything.
    pub(super) allow: Option<Vec<Pattern>>,
    pub(super) deny: Vec<Pattern>,
}

impl Rule {
    /// Whether `pattern`, which may be a plain subject, lies within an allowed one and no denied one.
    #[inline(always)]
    pub fn allows(&self, pattern: &[u8]) -> bool {
        let is_allowed = |allow: &Vec<Pattern>| allow.iter().any(|each| each.covers(pattern, &[]));
        self.allow.as_ref().is_none_or(is_allowed) && !self.denies(pattern)
    }

    #[inline(always)]
    pub fn denies(&self, pattern: &[u8]) -> bool {
        self.denies_in(pattern, &[])
    }

    /// The same for a subscription in a queue group, or with an empty name in none. As in nats-server,
    /// patterns that name groups limit those subjects to those groups.
    pub fn allows_in(&self, pattern: &[u8], queue: &[u8]) -> bool {
        let is_allowed = |allow: &Vec<Pattern>| {
            let is_limited = !queue.is_empty()
                && allow.iter().any(|each| each.queue.is_some() && each.covers_subjects(pattern));
            allow
                .iter()
                .any(|each| each.queue.is_some() == is_limited && each.covers(pattern, queue))
        };
        self.allow.as_ref().is_none_or(is_allowed) && !self.denies_in(pattern, queue)
    }

    #[inline(always)]
    pub fn denies_in(&self, pattern: &[u8], queue: &[u8]) -> bool {
        self.deny.iter().any(|each| each.covers(pattern, queue))
    }

    pub fn denies_any(&self) -> bool {
        !self.deny.is_empty()
    }

    pub(super) fn names_a_queue(&self) -> bool {
        self.allow.iter().flatten().chain(&self.deny).any(|each| each.queue.is_some())
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Pattern {
    subjects: String,
    /// What follows a space: a pattern for the names of queue groups.
    queue: Option<String>,
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (subjects, queue) =
            text.split_once(' ').map_or((&text[..], None), |(a, b)| (a, Some(b)));
        if [subjects].into_iter().chain(queue).all(|it| subject::is_pattern(it.as_bytes())) {
            return Ok(Self { subjects: subjects.to_owned(), queue: queue.map(str::to_owned) });
        }
        Err(format!("{text:?} is not a subject pattern such as orders.>"))
    }
}

impl Pattern {
    #[inline(never)]
    fn covers(&self, inner: &[u8], queue: &[u8]) -> bool {
        let is_named =
            |names: &String| !queue.is_empty() && subject::matches(names.as_bytes(), queue);
        self.queue.as_ref().is_none_or(is_named) && self.covers_subjects(inner)
    }

    /// Whether every subject that `inner` matches is matched by this pattern too.
    fn covers_subjects(&self, inner: &[u8]) -> bool {
        let is_open_ended = |pattern: &[u8]| pattern == b">" || pattern.ends_with(b".>");
        let outer = self.subjects.as_bytes();
        // Matching takes `>` for one token, which a `*` would then seem to cover.
        subject::matches(outer, inner) && (is_open_ended(outer) || !is_open_ended(inner))
    }
}
