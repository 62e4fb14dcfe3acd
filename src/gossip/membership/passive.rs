//! Peers that are known but not linked: the passive view, and a seed's sample of past joiners.

use std::net::SocketAddr;
use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::message::Contact;
use crate::gossip::NodeId;
use crate::gossip::context::Context;
use crate::time::Tick;

const JOINER_SAMPLE: usize = 256;

/// How long a contact lasts when nobody renews it.
pub fn full_life(cx: &Context) -> Duration {
    30 * cx.config.shuffle_interval
}

#[derive(Clone, Copy)]
struct Entry {
    id: NodeId,
    address: SocketAddr,
    has_room: bool,
    until: Tick,
    retry_at: Tick,
}

impl Entry {
    fn new(cx: &Context, contact: &Contact) -> Self {
        let until = cx.now + contact.life.min(full_life(cx));
        Self {
            id: contact.id,
            address: contact.address,
            has_room: contact.has_room,
            until,
            retry_at: Tick::ZERO,
        }
    }

    fn contact(&self, now: Tick) -> Contact {
        Contact {
            id: self.id,
            address: self.address,
            life: self.until - now,
            has_room: self.has_room,
        }
    }
}

fn sample(cx: &mut Context, entries: &[Entry], count: usize) -> Vec<Contact> {
    let chosen = entries.sample(&mut cx.rng, count).filter(|entry| entry.until > cx.now);
    chosen.map(|entry| entry.contact(cx.now)).collect()
}

/// The passive view, newest first.
#[derive(Default)]
pub struct Passive(Vec<Entry>);

impl Passive {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn insert(&mut self, cx: &Context, contact: &Contact) {
        let mut entry = Entry::new(cx, contact);
        // One address has one node, so the newer of two that claim it wins.
        let is_rival = |other: &Entry| other.id == entry.id || other.address == entry.address;
        if let Some(index) = self.0.iter().position(is_rival) {
            if self.0[index].until >= entry.until {
                return;
            }
            entry.retry_at = self.0.remove(index).retry_at;
        }
        let index = self.0.partition_point(|other| other.until > entry.until);
        self.0.truncate(cx.config.passive_view - usize::from(index < cx.config.passive_view));
        if index < cx.config.passive_view {
            self.0.insert(index.min(self.0.len()), entry);
        }
    }

    pub fn remove(&mut self, id: NodeId) {
        self.0.retain(|entry| entry.id != id);
    }

    pub fn expire(&mut self, now: Tick) {
        while self.0.pop_if(|entry| entry.until <= now).is_some() {}
    }

    pub fn sample(&self, cx: &mut Context, count: usize) -> Vec<Contact> {
        sample(cx, &self.0, count)
    }

    /// The newest peer that has not been tried lately, preferring those that had room.
    pub fn next_to_try(&mut self, cx: &Context, must_have_room: bool) -> Option<Contact> {
        let untried = self.0.iter_mut().filter(|entry| entry.retry_at <= cx.now);
        let fit = untried.filter(|entry| entry.has_room || !must_have_room);
        let entry = fit.min_by_key(|entry| !entry.has_room)?;
        (entry.has_room, entry.retry_at) = (false, cx.now + cx.config.shuffle_interval);
        Some(entry.contact(cx.now))
    }
}

/// A uniform sample of those who joined through this node. Walks that all began at the seed would
/// crowd its neighbourhood, and the overlay would grow as a chain.
#[derive(Default)]
pub struct Joiners {
    entries: Vec<Entry>,
    seen: usize,
}

impl Joiners {
    pub fn insert(&mut self, cx: &mut Context, joiner: &Contact) {
        let before = self.entries.len();
        self.entries.retain(|entry| entry.until > cx.now && entry.address != joiner.address);
        self.seen = self.seen * self.entries.len() / before.max(1) + 1;
        let entry = Entry { has_room: false, ..Entry::new(cx, joiner) };
        if self.entries.len() < JOINER_SAMPLE {
            self.entries.push(entry);
        } else if let Some(place) = self.entries.get_mut(cx.rng.random_range(0..self.seen)) {
            *place = entry;
        }
    }

    pub fn sample(&self, cx: &mut Context, count: usize) -> Vec<Contact> {
        sample(cx, &self.entries, count)
    }
}
