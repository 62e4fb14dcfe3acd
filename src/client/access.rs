//! Who may connect and what they may do: tokens, users, permissions, quotas and the certificate.

use std::io::Read;
use std::num::NonZeroU64;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;
use serde::Deserialize;

use super::{Config, tls};
use crate::gossip::subject;
use crate::settings::{Invalid, Size, Value};
use crate::time::Tick;

const MAX_FILE: Size = Size::mib(16);
const USERS_VERSION: u32 = 1;
const SECOND_NANOS: u64 = 1_000_000_000;

/// A digest of what a client presented. Digests are compared in constant time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Credential(blake3::Hash);

impl Credential {
    pub fn token(token: &str) -> Self {
        Self(blake3::derive_key("bruit client token", token.as_bytes()).into())
    }

    pub fn user(name: &str, password: &str) -> Self {
        let key = blake3::derive_key("bruit client user", name.as_bytes());
        Self(blake3::keyed_hash(&key, password.as_bytes()))
    }
}

/// What the files that a [`Config`] names hold. All shards share one, and a reload replaces it.
#[derive(Default)]
pub struct Access {
    /// `None` admits everyone.
    accounts: Option<HashMap<Credential, Arc<Account>, ahash::RandomState>>,
    anyone: Arc<Account>,
    pub(super) tls: Option<Arc<rustls::ServerConfig>>,
}

impl Access {
    /// Reads the token, users and TLS files. An error names the setting and never quotes a secret.
    pub fn load(config: &Config) -> Result<Self, Invalid> {
        let blame = |name: &'static str| move |reason| Invalid { name: name.to_owned(), reason };
        let mut access = Self::default();
        if let Some(path) = &config.client_token_file {
            for token in read_secrets(path).map_err(blame("client_token_file"))? {
                let accounts = access.accounts.get_or_insert_default();
                accounts.insert(Credential::token(&token), Arc::default());
            }
        }
        if let Some(path) = &config.client_users_file {
            let users = read_text(path).and_then(|text| {
                parse_users(&text).map_err(|reason| format!("{}: {reason}", path.display()))
            });
            let users = users.map_err(blame("client_users_file"))?;
            access.accounts.get_or_insert_default().extend(users);
        }
        if let (Some(chain), Some(key)) = (&config.client_tls_cert, &config.client_tls_key) {
            let chain = tls::read_certificates(chain).map_err(blame("client_tls_cert"))?;
            access.tls = Some(tls::server_config(chain, key).map_err(blame("client_tls_key"))?);
        }
        Ok(access)
    }

    pub(super) fn needs_credentials(&self) -> bool {
        self.accounts.is_some()
    }

    pub(super) fn account(&self, credential: Option<Credential>) -> Option<Arc<Account>> {
        match &self.accounts {
            None => Some(self.anyone.clone()),
            Some(accounts) => accounts.get(&credential?).cloned(),
        }
    }
}

/// The rights of one user. By default it may do everything.
#[derive(Default)]
pub(super) struct Account {
    pub publish: Rule,
    pub subscribe: Rule,
    messages: Option<Quota>,
    bytes: Option<Quota>,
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

/// A rate, shared by a user's connections on every shard, with one second's worth of burst.
struct Quota {
    per_second: NonZeroU64,
    /// When everything booked so far will have been paid for.
    paid_at: AtomicU64,
}

impl Quota {
    fn new(per_second: NonZeroU64) -> Self {
        Self { per_second, paid_at: AtomicU64::new(0) }
    }

    fn opens(&self) -> Tick {
        Tick::from_nanos(self.paid_at.load(Relaxed).saturating_sub(SECOND_NANOS))
    }

    fn charge(&self, now: Tick, amount: u64) {
        self.paid_at.fetch_max(now.as_nanos(), Relaxed);
        self.paid_at.fetch_add((amount * SECOND_NANOS).div_ceil(self.per_second.get()), Relaxed);
    }
}

/// The subjects that a user may use in one direction.
#[derive(Default)]
pub(super) struct Rule {
    /// `None` allows everything.
    allow: Option<Vec<Pattern>>,
    deny: Vec<Pattern>,
}

impl Rule {
    /// Whether `pattern`, which may be a plain subject, lies within an allowed one and no denied one.
    #[inline(always)]
    pub fn allows(&self, pattern: &[u8]) -> bool {
        let is_allowed = |allow: &Vec<Pattern>| allow.iter().any(|each| each.covers(pattern));
        self.allow.as_ref().is_none_or(is_allowed) && !self.denies(pattern)
    }

    #[inline(always)]
    pub fn denies(&self, pattern: &[u8]) -> bool {
        self.deny.iter().any(|each| each.covers(pattern))
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Pattern(String);

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if subject::is_pattern(text.as_bytes()) {
            return Ok(Self(text));
        }
        Err(format!("{text:?} is not a subject pattern such as orders.>"))
    }
}

impl Pattern {
    /// Whether every subject that `inner` matches is matched by this pattern too.
    #[inline(never)]
    fn covers(&self, inner: &[u8]) -> bool {
        let is_open_ended = |pattern: &[u8]| pattern == b">" || pattern.ends_with(b".>");
        let outer = self.0.as_bytes();
        // Matching takes `>` for one token, which a `*` would then seem to cover.
        subject::matches(outer, inner) && (is_open_ended(outer) || !is_open_ended(inner))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UsersFile {
    version: Option<u32>,
    #[serde(default)]
    user: Vec<User>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct User {
    name: String,
    /// Any type, because the parser's complaint about a wrong one would quote the value.
    password: toml::Value,
    publish: Option<Vec<Pattern>>,
    subscribe: Option<Vec<Pattern>>,
    #[serde(default)]
    deny_publish: Vec<Pattern>,
    #[serde(default)]
    deny_subscribe: Vec<Pattern>,
    messages_per_second: Option<NonZeroU64>,
    bytes_per_second: Option<toml::Value>,
}

impl User {
    fn into_account(self) -> Result<(Credential, Arc<Account>), &'static str> {
        if self.name.is_empty() {
            return Err("the name is empty");
        }
        let password = self.password.as_str().filter(|password| !password.is_empty());
        let password = password.ok_or("the password must be text in quotes, and not empty")?;
        let bytes = self.bytes_per_second.map(|rate| {
            let text = rate.as_str().map_or_else(|| rate.to_string(), str::to_owned);
            let rate = Size::parse(&text).ok().and_then(|size| NonZeroU64::new(size.0 as u64));
            rate.map(Quota::new).ok_or("bytes_per_second must be a size such as \"1MiB\"")
        });
        let account = Account {
            publish: Rule { allow: self.publish, deny: self.deny_publish },
            subscribe: Rule { allow: self.subscribe, deny: self.deny_subscribe },
            messages: self.messages_per_second.map(Quota::new),
            bytes: bytes.transpose()?,
        };
        Ok((Credential::user(&self.name, password), Arc::new(account)))
    }
}

fn parse_users(text: &str) -> Result<Vec<(Credential, Arc<Account>)>, String> {
    let file: UsersFile = toml::from_str(text).map_err(|error| {
        // The error's own display quotes the line, which may hold a password.
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        format!("line {}: {}", before.filter(|byte| *byte == b'\n').count() + 1, error.message())
    })?;
    if let Some(version) = file.version.filter(|version| *version != USERS_VERSION) {
        return Err(format!("it has version {version}, and this release reads {USERS_VERSION}"));
    }
    let mut names = std::collections::BTreeSet::new();
    let accounts = file.user.into_iter().map(|user| {
        let name = user.name.clone();
        let is_new = names.insert(name.clone());
        let account = if is_new { user.into_account() } else { Err("it is listed twice") };
        account.map_err(|reason| format!("user {name:?}: {reason}"))
    });
    accounts.collect()
}

/// The lines of a file of tokens or passwords, trimmed, without blank ones. There is at least one.
pub fn read_secrets(path: &Path) -> Result<Vec<String>, String> {
    let text = read_text(path)?;
    let lines = text.split(['\r', '\n']).map(str::trim);
    // A comment that counted as a token would let in anyone who guessed it.
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let secrets: Vec<_> = lines.map(str::to_owned).collect();
    if secrets.is_empty() {
        return Err(format!("{} holds only blank lines and # comments", path.display()));
    }
    Ok(secrets)
}

pub(super) fn read_text(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    let limit = MAX_FILE.0 as u64 + 1;
    let read =
        std::fs::File::open(path).and_then(|file| file.take(limit).read_to_string(&mut text));
    match read {
        Ok(len) if len <= MAX_FILE.0 => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Ok(_) => Err(format!("{} is over {}", path.display(), MAX_FILE.show().concat())),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}
