//! The settings of members and retained values.

use std::collections::BTreeMap;
use std::time::Duration;

use super::member::is_plain;
use crate::gossip::subject;
use crate::settings::{Invalid, Settings, Size, settings};

const MAX_NAME: usize = 128;
const MAX_TAGS: usize = 64;
const MAX_TAG_BYTES: usize = 1024;

settings! {
    /// The member list and retained values.
    pub struct Config {
        /// What this node is called in the member list. With off: the host's name.
        name: Option<String> = None,
        /// A KEY=VALUE that the member list shows with this node.
        tag: Vec<String> = Vec::new(),
        /// How long a member that has left or failed stays in the list.
        member_memory: Duration = Duration::from_secs(3600) => Duration::from_secs(10)..=Duration::from_secs(604_800),
        /// A subject pattern. What is published here on it is retained, as if it had the header
        /// Bruit-Retain: true.
        retain: Vec<String> = Vec::new(),
        /// Memory for retained values, each of which counts 128 bytes beside its subject, headers and
        /// payload. Past it, new ones are refused. All nodes should agree.
        retained_bytes: Size = Size::mib(256) => Size::kib(4)..=Size::mib(1 << 18),
    }
}

impl Config {
    /// Checks each setting.
    pub fn validate(&self) -> Result<(), Invalid> {
        self.check_ranges()?;
        let invalid = |name: &str, reason: String| Invalid { name: name.to_owned(), reason };
        if self.name.as_deref().is_some_and(|name| !is_name(name)) {
            let reason = format!("expected 1 to {MAX_NAME} bytes, without spaces");
            return Err(invalid("name", reason));
        }
        if let Some(bad) = self.retain.iter().find(|each| !subject::is_pattern(each.as_bytes())) {
            return Err(invalid(
                "retain",
                format!("{bad:?} is not a subject pattern such as prices.>"),
            ));
        }
        self.tags().map(drop).map_err(|reason| invalid("tag", reason))
    }

    /// The name to go by, on a host that is called `host`.
    pub(super) fn name_on(&self, host: Option<&str>) -> String {
        self.name.as_deref().or(host.filter(|it| is_name(it))).unwrap_or("unnamed").to_owned()
    }

    pub(crate) fn tags(&self) -> Result<BTreeMap<String, String>, String> {
        let mut tags = BTreeMap::new();
        for tag in &self.tag {
            let (key, value) = parse_tag(tag)?;
            if tags.insert(key.to_owned(), value.to_owned()).is_some() {
                return Err(format!("{key:?} is given twice"));
            }
        }
        if tags.len() > MAX_TAGS || self.tag.iter().map(String::len).sum::<usize>() > MAX_TAG_BYTES
        {
            return Err(format!(
                "a node has at most {MAX_TAGS} tags, of {MAX_TAG_BYTES} bytes in all"
            ));
        }
        Ok(tags)
    }
}

fn is_name(name: &str) -> bool {
    (1..=MAX_NAME).contains(&name.len()) && is_plain(name) && !name.contains(' ')
}

/// Splits `KEY=VALUE`. A key is visible ASCII, and a value one line of text.
pub fn parse_tag(tag: &str) -> Result<(&str, &str), String> {
    let is_sound = |(key, value): &(&str, &str)| {
        !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic()) && is_plain(value)
    };
    let parts = tag.split_once('=').filter(is_sound);
    parts.ok_or_else(|| format!("{tag:?} is not a KEY=VALUE such as role=web"))
}
