//! The addresses that the relay dials, and the ones that it refuses.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use rand::Rng;

use crate::dlt::Config;
use crate::health::Backoff;
use crate::time::Tick;

const MAX_CONTACTS: usize = 1024;
const MAX_BLOCKED: usize = 4096;
const LONGEST_BACKOFF: Duration = Duration::from_secs(3600);
const JITTER: f64 = 0.25;
/// A connection that lasts this long resets the back-off.
const STABLE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Contact {
    pub is_seed: bool,
    /// Whether it is being dialled or is connected.
    pub is_in_use: bool,
    pub banned_until: Tick,
    /// A ban that it gave us. We sit that out even in an emergency.
    pub unwelcome_until: Tick,
    pub retry_at: Tick,
    failures: u32,
    answered_at: Tick,
}

impl Contact {
    pub fn ban_end(&self) -> Tick {
        self.banned_until.max(self.unwelcome_until)
    }

    pub fn next_dial(&self) -> Tick {
        self.retry_at.max(self.ban_end())
    }
}

pub(super) struct Book {
    /// By `HOST:PORT`.
    pub contacts: BTreeMap<String, Contact>,
    /// Until when each address may not connect to us.
    blocked: BTreeMap<IpAddr, Tick>,
    backoff: Backoff,
    forget_after: Duration,
    /// When we last had a peer, or last gave everybody a fresh start for want of one.
    pub accompanied_at: Tick,
}

impl Book {
    pub fn new(config: &Config, now: Tick) -> Self {
        let seed = || Contact { is_seed: true, ..Contact::default() };
        Self {
            contacts: config.dlt_seed.iter().map(|name| (name.to_string(), seed())).collect(),
            blocked: BTreeMap::new(),
            backoff: Backoff::new(config.dlt_reconnect, LONGEST_BACKOFF, JITTER),
            forget_after: config.dlt_peer_max_disconnect,
            accompanied_at: now,
        }
    }

    pub fn learn(&mut self, now: Tick, target: String) {
        if self.contacts.len() < MAX_CONTACTS {
            self.contacts
                .entry(target)
                .or_insert(Contact { answered_at: now, ..Contact::default() });
        }
    }

    /// Takes a contact whose time has come into use.
    pub fn take_due(&mut self, now: Tick, is_seed: bool) -> Option<String> {
        let due = self.contacts.iter_mut().filter(|(_, contact)| {
            contact.is_seed == is_seed && !contact.is_in_use && contact.next_dial() <= now
        });
        let (target, contact) = due.min_by_key(|(_, contact)| contact.next_dial())?;
        contact.is_in_use = true;
        Some(target.clone())
    }

    /// Ends a use. `active_for` is how long the connection lasted, if the handshake succeeded.
    pub fn release(
        &mut self,
        now: Tick,
        target: &str,
        active_for: Option<Duration>,
        rng: &mut impl Rng,
    ) {
        let Some(contact) = self.contacts.get_mut(target) else { return };
        if let Some(active_for) = active_for {
            contact.answered_at = now;
            if active_for > STABLE {
                contact.failures = 0;
            }
        }
        contact.is_in_use = false;
        contact.retry_at = now + self.backoff.delay(contact.failures, rng);
        contact.failures = contact.failures.saturating_add(1);
    }

    pub fn block(&mut self, ip: IpAddr, until: Tick) {
        if self.blocked.len() < MAX_BLOCKED {
            self.blocked.insert(ip, until);
        }
    }

    pub fn is_blocked(&self, ip: IpAddr) -> bool {
        self.blocked.contains_key(&ip)
    }

    pub fn expire(&mut self, now: Tick) {
        self.blocked.retain(|_, until| *until > now);
        self.contacts.retain(|_, contact| {
            contact.is_seed || contact.is_in_use || now - contact.answered_at < self.forget_after
        });
    }

    /// Clears every back-off, and every ban that we gave.
    pub fn forgive_all(&mut self, now: Tick) {
        self.accompanied_at = now;
        self.blocked.clear();
        for contact in self.contacts.values_mut() {
            (contact.failures, contact.retry_at, contact.banned_until) = (0, now, now);
        }
    }
}
