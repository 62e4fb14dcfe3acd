//! Who may connect: the authenticator, and the files that it is made from.

mod account;
mod responses;
mod secret;
mod users;

use std::path::Path;
use std::sync::Arc;

use hashbrown::HashMap;
use serde::Deserialize;

use super::Config;
use super::files::{read_secrets, read_text};
use super::transport::{self, Origins};
use super::workers::{Work, Workers};
use crate::settings::Invalid;
pub(super) use account::Account;
pub(super) use responses::Responses;
pub(super) use secret::Credential;
use secret::Hashed;
use users::User;

type Map<K, V> = HashMap<K, V, ahash::RandomState>;

/// The fields of `CONNECT` that say who a client is.
#[derive(Deserialize)]
pub(super) struct Claim {
    auth_token: Option<String>,
    user: Option<String>,
    pass: Option<String>,
    nkey: Option<String>,
    sig: Option<String>,
    jwt: Option<String>,
}

fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

impl Claim {
    /// The name to log. One that comes without a password may be a token, and an NKey may be a seed.
    pub fn name(&self) -> Option<&str> {
        let user = given(&self.user).filter(|_| given(&self.pass).is_some());
        user.or(given(&self.nkey).filter(|key| key.starts_with('U')))
    }
}

/// What the authenticator makes of a claim.
pub(super) enum Verdict {
    /// Look it up with [`Access::account`].
    Presented(Option<Credential>),
    /// It takes work to tell whether it has proved a credential.
    Unchecked(Work, Box<dyn FnOnce() -> Option<Credential> + Send>),
    Refused,
    Jwt,
}

/// What the files that a [`Config`] names hold. All shards share one, and a reload replaces it.
#[derive(Default)]
pub struct Access {
    /// If there are none, and no default user, everyone is admitted.
    accounts: Map<Credential, Arc<Account>>,
    /// By the user's name. Tokens have the empty one.
    hashed: Map<String, Arc<Vec<Hashed>>>,
    has_nkeys: bool,
    default_user: Option<Arc<Account>>,
    anyone: Arc<Account>,
    pub(super) tls: Option<Arc<rustls::ServerConfig>>,
    pub(super) demands_certificate: bool,
    pub(super) origins: Arc<Origins>,
}

impl Access {
    /// Reads the token, users and TLS files. An error names the setting and never quotes a secret.
    pub fn load(config: &Config) -> Result<Self, Invalid> {
        let blame = |name: &'static str| move |reason| Invalid { name: name.to_owned(), reason };
        let origins = Origins::new(&config.client_websocket_origin);
        let mut access = Self {
            origins: origins.map_err(blame("client_websocket_origin"))?.into(),
            demands_certificate: config.client_tls_ca.is_some(),
            ..Self::default()
        };
        if let Some(path) = &config.client_token_file {
            access.add_tokens(path).map_err(blame("client_token_file"))?;
        }
        if let Some(path) = &config.client_users_file {
            let added = read_text(path).and_then(|text| {
                access.add_users(&text, config).map_err(|why| format!("{}: {why}", path.display()))
            });
            added.map_err(blame("client_users_file"))?;
        }
        if let (Some(chain), Some(key)) = (&config.client_tls_cert, &config.client_tls_key) {
            let client_ca = config.client_tls_ca.as_deref();
            access.tls = Some(transport::server_config(chain, key, client_ca)?);
        }
        Ok(access)
    }

    fn add_tokens(&mut self, path: &Path) -> Result<(), String> {
        for (number, token) in (1..).zip(read_secrets(path)?) {
            let added = self.add_password("", &token, &self.anyone.clone());
            added.map_err(|why| format!("{}: token {number}: {why}", path.display()))?;
        }
        Ok(())
    }

    fn add_users(&mut self, text: &str, config: &Config) -> Result<(), String> {
        let file = users::parse(text)?;
        let is_guarded = config.client_anonymous || self.demands_certificate;
        if file.default_user.is_some() && config.exposed_port().is_some() && !is_guarded {
            return Err("off loopback, default_user needs --client-anonymous true".to_owned());
        }
        file.user.into_iter().try_for_each(|user| {
            let name = user.name.clone();
            let is_default = file.default_user.as_ref() == Some(&name);
            self.add_user(user, is_default).map_err(|why| format!("user {name:?}: {why}"))
        })
    }

    fn add_user(&mut self, mut user: User, is_default: bool) -> Result<(), &'static str> {
        let (password, nkey) = (user.password.take(), user.nkey.take());
        let (certificate, account) = (user.certificate.take(), Arc::new(user.into_account()?));
        if account.name.is_empty() {
            return Err("the name is empty");
        }
        if password.is_none() && nkey.is_none() && certificate.is_none() && !is_default {
            return Err("it needs a password, an nkey or a certificate");
        }
        if let Some(password) = password {
            let password = password.as_str().filter(|password| !password.is_empty());
            let password = password.ok_or("the password must be text in quotes, and not empty")?;
            self.add_password(&account.name, password, &account)?;
        }
        if let Some(nkey) = &nkey {
            secret::parse_nkey(nkey).ok_or("nkey must be a user's public key, which begins U")?;
            self.has_nkeys = true;
        }
        if certificate.is_some() && !self.demands_certificate {
            return Err("a certificate needs --client-tls-ca");
        }
        let nkey = nkey.as_deref().map(Credential::nkey);
        for credential in
            nkey.into_iter().chain(certificate.as_deref().map(Credential::certificate))
        {
            if self.accounts.insert(credential, account.clone()).is_some() {
                return Err("another user has the same nkey or certificate");
            }
        }
        if is_default {
            self.default_user = Some(account);
        }
        Ok(())
    }

    fn add_password(
        &mut self,
        name: &str,
        text: &str,
        account: &Arc<Account>,
    ) -> Result<(), &'static str> {
        let mut credential = Credential::password(name, text);
        if let Some(hashed) = Hashed::parse(name, text)? {
            credential = hashed.credential;
            let all = Arc::get_mut(self.hashed.entry_ref(name).or_default());
            all.expect("nothing is shared while loading").push(hashed);
        }
        self.accounts.insert(credential, account.clone());
        Ok(())
    }

    /// Starts `count` threads for each kind of work that these logins call for.
    pub fn staff(&self, workers: &Workers, count: usize) -> std::io::Result<()> {
        let signs = self.tls.is_some() || self.has_nkeys;
        workers.start(Work::Signature, if signs { count } else { 0 })?;
        workers.start(Work::PasswordHash, if self.hashed.is_empty() { 0 } else { count })
    }

    pub(super) fn needs_credentials(&self) -> bool {
        !self.accounts.is_empty() || self.default_user.is_some()
    }

    /// Something new for a client to sign, if any user has an NKey.
    pub(super) fn nonce(&self) -> Option<String> {
        self.has_nkeys.then(|| data_encoding::BASE64URL_NOPAD.encode(&rand::random::<[u8; 16]>()))
    }

    /// Judges a claim, from a client that was sent `nonce` and whose certificate bears `names`.
    pub(super) fn judge(&self, claim: &Claim, nonce: Option<&str>, names: &[String]) -> Verdict {
        if given(&claim.jwt).is_some() && self.needs_credentials() {
            return Verdict::Jwt;
        }
        if let Some(nkey) = given(&claim.nkey).filter(|_| self.needs_credentials()) {
            let credential = Credential::nkey(nkey);
            let (Some(nonce), true) = (nonce, self.accounts.contains_key(&credential)) else {
                return Verdict::Refused;
            };
            let signature = given(&claim.sig).unwrap_or_default();
            let [nkey, nonce, signature] = [nkey, nonce, signature].map(str::to_owned);
            let check = move || secret::is_signed(&nkey, &nonce, &signature).then_some(credential);
            return Verdict::Unchecked(Work::Signature, Box::new(check));
        }
        match (given(&claim.auth_token), given(&claim.user), given(&claim.pass)) {
            (_, Some(name), Some(password)) => self.judge_password(name, password),
            // Some clients pass the token of `nats://token@host` as a user without a password.
            (Some(token), ..) | (_, Some(token), _) => self.judge_password("", token),
            _ => {
                let mut shown = names.iter().map(|name| Credential::certificate(name));
                Verdict::Presented(shown.find(|each| self.accounts.contains_key(each)))
            }
        }
    }

    fn judge_password(&self, name: &str, password: &str) -> Verdict {
        let plain = Credential::password(name, password);
        let Some(hashed) = self.hashed.get(name).filter(|_| !self.accounts.contains_key(&plain))
        else {
            return Verdict::Presented(Some(plain));
        };
        if let Some(known) = hashed.iter().find(|each| each.is_known_match(password)) {
            return Verdict::Presented(Some(known.credential));
        }
        let (hashed, password) = (hashed.clone(), password.to_owned());
        let check = move || Some(hashed.iter().find(|each| each.matches(&password))?.credential);
        Verdict::Unchecked(Work::PasswordHash, Box::new(check))
    }

    pub(super) fn account(&self, credential: Option<Credential>) -> Option<Arc<Account>> {
        match credential {
            _ if !self.needs_credentials() => Some(self.anyone.clone()),
            Some(credential) => self.accounts.get(&credential).cloned(),
            None => self.default_user.clone(),
        }
    }

    /// Whether only the password itself, which is not kept, can tell if the user still gets in.
    pub(super) fn has_hash_for(&self, account: &Account) -> bool {
        self.hashed.contains_key(&account.name)
    }
}
