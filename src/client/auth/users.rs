//! The users file.

use std::num::NonZeroU64;

use serde::Deserialize;

use super::account::{Account, Pattern, Rule};
use crate::quota::Quota;
use crate::settings::{Size, Value};

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UsersFile {
    version: Option<u32>,
    pub default_user: Option<String>,
    #[serde(default)]
    pub user: Vec<User>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct User {
    pub name: String,
    /// Any type, because the parser's complaint about a wrong one would quote the value.
    pub password: Option<toml::Value>,
    pub nkey: Option<String>,
    pub certificate: Option<String>,
    publish: Option<Vec<Pattern>>,
    subscribe: Option<Vec<Pattern>>,
    #[serde(default)]
    deny_publish: Vec<Pattern>,
    #[serde(default)]
    deny_subscribe: Vec<Pattern>,
    #[serde(default)]
    allow_responses: bool,
    messages_per_second: Option<NonZeroU64>,
    bytes_per_second: Option<toml::Value>,
}

impl User {
    pub fn into_account(self) -> Result<Account, &'static str> {
        let bytes = self.bytes_per_second.map(|rate| {
            let text = rate.as_str().map_or_else(|| rate.to_string(), str::to_owned);
            let rate = Size::parse(&text).ok().and_then(|size| NonZeroU64::new(size.0 as u64));
            rate.map(Quota::new).ok_or("bytes_per_second must be a size such as \"1MiB\"")
        });
        // As in nats-server, a user that only answers need not list what else it may not publish.
        let allow = self.publish.or(self.allow_responses.then(Vec::new));
        let publish = Rule { allow, deny: self.deny_publish };
        if publish.names_a_queue() {
            return Err("only subscribe and deny_subscribe can name a queue group after a space");
        }
        Ok(Account {
            name: self.name,
            may_respond: self.allow_responses,
            publish,
            subscribe: Rule { allow: self.subscribe, deny: self.deny_subscribe },
            messages: self.messages_per_second.map(Quota::new),
            bytes: bytes.transpose()?,
        })
    }
}

pub(super) fn parse(text: &str) -> Result<UsersFile, String> {
    // Old Mac line ends are no part of TOML.
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let file: UsersFile = toml::from_str(&text).map_err(|error| {
        // The error's own display quotes the line, which may hold a password.
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        format!("line {}: {}", before.filter(|byte| *byte == b'\n').count() + 1, error.message())
    })?;
    if let Some(version) = file.version.filter(|version| *version != VERSION) {
        return Err(format!("it has version {version}, and this release reads {VERSION}"));
    }
    if file.user.is_empty() {
        return Err("it has no [[user]]".to_owned());
    }
    let mut names = std::collections::BTreeSet::new();
    if let Some(twice) = file.user.iter().find(|user| !names.insert(&user.name)) {
        return Err(format!("user {:?} is listed twice", twice.name));
    }
    if let Some(name) = file.default_user.as_ref().filter(|name| !names.contains(name)) {
        return Err(format!("default_user {name:?} is not listed"));
    }
    Ok(file)
}
