//! Publishing and subscribing from Rust.
//!
//! Each handle has a far end on one shard: a [`Publisher`] an intake, and a [`Subscription`] a feed.
//! A shard never waits for a handle, and runs none of the program's code but its tasks' wakers.

mod feed;
mod intake;
mod message;
mod neighbors;
mod playback;
mod publisher;
mod request;
mod service;
mod subscription;
mod wait;

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Config, Error, Unresponsive};
use crate::client::playback::{Source, Start};
use crate::client::{self, Bystanders, Pacer};
use crate::gossip::Profile;
use crate::gossip::wants::Wants;
use crate::io::Waker;
use crate::shard::{Builder, Shards};
pub use message::{OwnedEvent, OwnedMessage, header_block};
use neighbors::Neighbors;
pub use playback::Playback;
pub use publisher::{PublishError, Publisher};
pub use request::{RequestError, Requester};
use service::ApiService;
use std::sync::Arc;
use std::time::Duration;
pub use subscription::{Event, Subscription};

pub(super) const DEFAULT_BUFFER: usize = 32 << 20;

/// It outlasts the link to a relay that has died.
const IMPORT_PATIENCE: Duration = Duration::from_secs(60);

/// Makes handles, and shares them out among the shards.
pub(super) struct Api {
    payload_limit: usize,
    playbacks: Arc<Source>,
    wants: Option<Wants>,
    wakers: Vec<Waker>,
    publishers: AtomicUsize,
    subscriptions: AtomicUsize,
}

impl Api {
    pub fn install(
        shards: &mut Builder,
        profile: &Profile,
        config: &Config,
        bystanders: &Bystanders,
        playbacks: Arc<Source>,
    ) -> Self {
        let (id, payload_limit) = (profile.identity.id(), config.gossip.payload_limit());
        #[cfg(feature = "client")]
        let readers = &config.client;
        #[cfg(not(feature = "client"))]
        let readers = &client::Config::default();
        let wakers = shards.wakers();
        for (shard, neighbors) in Neighbors::for_shards(&wakers).into_iter().enumerate() {
            let pacer = Pacer::new(readers, bystanders.clone());
            shards.install(shard, ApiService::new(id, neighbors, pacer, wakers.len()));
        }
        let (publishers, subscriptions) = Default::default();
        Self {
            payload_limit,
            playbacks,
            wants: profile.wants.clone(),
            wakers,
            publishers,
            subscriptions,
        }
    }

    pub fn publisher(&self, shards: &Shards) -> Result<Publisher, Error> {
        let shard = self.publishers.fetch_add(1, Ordering::Relaxed) % shards.count();
        self.publisher_on(shards, shard, None)
    }

    fn publisher_on(
        &self,
        shards: &Shards,
        shard: usize,
        inbox: Option<u32>,
    ) -> Result<Publisher, Error> {
        let (publisher, mut intake) =
            Publisher::new(self.payload_limit, self.wakers[shard].clone());
        intake.inbox = inbox;
        let add = shards.call(shard, |api: &mut ApiService, cx| api.add_intake(cx, intake));
        add?.ok_or(Unresponsive { shard })?;
        Ok(publisher)
    }

    pub fn subscribe(
        &self,
        shards: &Shards,
        pattern: &str,
        queue: Option<&str>,
        buffer: usize,
    ) -> Result<Subscription, Error> {
        self.add_feed(shards, pattern, queue, buffer).map(|(subscription, ..)| subscription)
    }

    pub fn playback(
        &self,
        shards: &Shards,
        pattern: &str,
        start: Start<'_>,
    ) -> Result<Playback, Error> {
        if !client::is_pattern(pattern.as_bytes()) {
            return Err(Error::BadPattern(pattern.to_owned()));
        }
        Playback::open(&self.playbacks, shards.clock(), pattern, start)
    }

    /// An inbox, and a publisher on its shard whose requests it is told of when nobody hears them.
    fn inbox(&self, shards: &Shards, pattern: &str) -> Result<(Publisher, Subscription), Error> {
        let (answers, shard, feed) = self.add_feed(shards, pattern, None, DEFAULT_BUFFER)?;
        Ok((self.publisher_on(shards, shard, Some(feed))?, answers))
    }

    /// Returns the subscription with its shard, and its feed's number there.
    fn add_feed(
        &self,
        shards: &Shards,
        pattern: &str,
        queue: Option<&str>,
        buffer: usize,
    ) -> Result<(Subscription, usize, u32), Error> {
        let (pattern, queue) = (pattern.to_owned(), queue.map(str::to_owned));
        if let Some(name) = queue.as_ref().filter(|name| !client::is_queue_name(name.as_bytes())) {
            return Err(Error::BadQueueName(name.clone()));
        }
        if !client::is_pattern(pattern.as_bytes()) {
            return Err(Error::BadPattern(pattern));
        }
        let shard = self.subscriptions.fetch_add(1, Ordering::Relaxed) % shards.count();
        let (subscription, mut feed) =
            Subscription::new(&pattern, buffer, self.wakers[shard].clone());
        feed.want = self.wants.as_ref().map(|wants| wants.add(pattern.as_bytes()));
        let awaited = self.wants.as_ref().zip(feed.want.as_ref().map(|want| want.version()));
        let add = shards.call(shard, move |api: &mut ApiService, cx| {
            api.add_feed(cx, &pattern, queue.as_deref(), feed)
        });
        let feed = add?.ok_or(Unresponsive { shard })?.ok_or(Error::TooManyGroups)?;
        if awaited.is_some_and(|(wants, version)| !wants.wait(version, IMPORT_PATIENCE)) {
            return Err(Unresponsive { shard }.into());
        }
        Ok((subscription, shard, feed))
    }
}

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust-api.md")]
struct Manual;
