//! This node's own reserved entries. It has the last word on them: whatever else turns up under its
//! id, be it an accusation or something from an earlier life, it writes over.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use super::directory::Directory;
use super::entry::Item;
use super::handle::{Mail, State};
use super::member::{Claim, Member, MemberState};
use crate::gossip::Profile;
use crate::gossip::link::LinkId;
use crate::time::Tick;

/// The least time between refutations, so that two nodes with one id cannot flood the cluster.
const REFUTE_INTERVAL: Duration = Duration::from_millis(200);
/// The rest turn up again at the next reconciliation.
const MAX_CONTESTED: usize = 16_384;

pub struct Author {
    state: State,
    member: Member,
    /// Whether the node listens on a wildcard, and so must learn its address from others.
    is_unplaced: bool,
    /// The keys under which others hold something else, and its clock.
    contested: BTreeMap<Vec<u8>, u64>,
    refute_at: Tick,
    /// When it last wrote its member entry.
    pub asserted_at: Tick,
}

impl Author {
    pub fn new(state: State, profile: &Profile) -> Self {
        let member = Member {
            id: profile.identity.id(),
            name: state.name().to_owned(),
            address: profile.address,
            client_address: profile.client_address.clone(),
            cluster: profile.config.cluster.clone(),
            tags: state.config().tags().unwrap_or_default(),
            state: MemberState::Alive,
        };
        Self {
            state,
            is_unplaced: member.address.ip().is_unspecified(),
            member,
            contested: BTreeMap::new(),
            refute_at: Tick::ZERO,
            asserted_at: Tick::ZERO,
        }
    }

    #[inline]
    pub fn deadline(&self) -> Tick {
        if self.contested.is_empty() { Tick::NEVER } else { self.refute_at }
    }

    fn write(&self, now: Tick, directory: &mut Directory, key: &[u8], payload: &[u8], above: u64) {
        let (is_member, key) = (key.is_empty(), [&self.member.id.0, key].concat());
        let place = directory.table().find(&key);
        let before = directory.table().at(place.slot).map_or(0, |entry| entry.version().clock);
        let is_mortal = is_member && self.member.state == MemberState::Left;
        let item = Item {
            key: &key,
            payload,
            version: self.state.values().version_after(now, before.max(above)),
            home: self.state.values().home(),
            ttl_ms: if is_mortal {
                self.state.config().member_memory.as_millis() as u32
            } else {
                0
            },
            ..Item::default()
        };
        directory.put(now, place, &item, LinkId::NONE);
    }

    /// Says again that the node is there, or that it has left.
    pub fn assert(&mut self, now: Tick, directory: &mut Directory) {
        let claim = if self.member.state == MemberState::Left { Claim::Left } else { Claim::Alive };
        let above = self.contested.remove(&[][..]).unwrap_or(0);
        self.write(now, directory, &[], &self.member.encode(claim), above);
        self.asserted_at = now;
    }

    pub fn leave(&mut self, now: Tick, directory: &mut Directory) {
        self.member.state = MemberState::Left;
        self.assert(now, directory);
    }

    /// Takes the address at which a neighbour reaches this node. One off loopback is worth more.
    pub fn place(&mut self, now: Tick, directory: &mut Directory, seen_at: SocketAddr) {
        if self.is_unplaced && seen_at != self.member.address && !seen_at.ip().is_unspecified() {
            (self.member.address, self.is_unplaced) = (seen_at, seen_at.ip().is_loopback());
            self.assert(now, directory);
        }
    }

    /// Takes an item under this node's id that would win.
    pub fn contest(&mut self, item: &Item<'_>) {
        let key = &item.key[size_of_val(&self.member.id)..];
        if self.contested.len() < MAX_CONTESTED || key.is_empty() {
            let clock = self.contested.entry(key.to_vec()).or_default();
            *clock = item.version.clock.max(*clock);
        }
    }

    /// Writes what other threads have asked for, and what is contested. Returns whether any was.
    pub fn write_due(&mut self, now: Tick, directory: &mut Directory) -> bool {
        let state = self.state.clone();
        let mut mail = state.take_mail();
        let Mail { own, changed, tags, newcomers, .. } = &mut *mail;
        let value = |key: &[u8]| own.get(key).map_or(&[][..], Vec::as_slice);
        let is_refuting = self.deadline() <= now;
        let tags = tags.take().filter(|tags| *tags != self.member.tags);
        if tags.is_some() || (is_refuting && self.contested.contains_key(&[][..])) {
            tags.into_iter().for_each(|tags| self.member.tags = tags);
            self.assert(now, directory);
        }
        if is_refuting {
            self.refute_at = now + REFUTE_INTERVAL;
            for (key, above) in std::mem::take(&mut self.contested) {
                self.write(now, directory, &key, value(&key), above);
            }
        }
        for key in std::mem::take(changed) {
            let held = directory.table().get(&[&self.member.id.0, &key[..]].concat());
            if held.map_or(&[][..], |entry| entry.payload()) != value(&key) {
                self.write(now, directory, &key, value(&key), 0);
            }
        }
        let newcomers = std::mem::take(newcomers);
        drop(mail);
        for inbox in newcomers {
            directory.notify();
            directory.add_watcher(inbox);
        }
        is_refuting
    }
}
