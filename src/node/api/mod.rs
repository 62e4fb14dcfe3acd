//! Publishing and subscribing from Rust.
//!
//! Each handle has a far end on one shard: a [`Publisher`] an intake, and a [`Subscription`] a feed.
//! A shard never waits for a handle, and runs none of the program's code but its tasks' wakers.

mod feed;
mod intake;
mod message;
mod neighbors;
mod publisher;
mod request;
mod service;
mod subscription;
mod wait;

use std::sync::atomic::{AtomicUsize, Ordering};

use super::{Config, Error, Unresponsive};
use crate::client::{self, Bystanders, Pacer};
use crate::gossip::NodeId;
use crate::io::Waker;
use crate::shard::{Builder, Shards};
pub use message::{OwnedEvent, OwnedMessage, header_block};
use neighbors::Neighbors;
pub use publisher::{PublishError, Publisher};
pub use request::{RequestError, Requester};
use service::ApiService;
pub use subscription::{Event, Subscription};

pub(super) const DEFAULT_BUFFER: usize = 32 << 20;

/// Makes handles, and shares them out among the shards.
pub(super) struct Api {
    payload_limit: usize,
    wakers: Vec<Waker>,
    publishers: AtomicUsize,
    subscriptions: AtomicUsize,
}

impl Api {
    pub fn install(
        shards: &mut Builder,
        id: NodeId,
        config: &Config,
        bystanders: &Bystanders,
    ) -> Self {
        let payload_limit = config.gossip.payload_limit();
        #[cfg(feature = "client")]
        let readers = &config.client;
        #[cfg(not(feature = "client"))]
        let readers = &client::Config::default();
        let wakers = shards.wakers();
        for (shard, neighbors) in Neighbors::for_shards(&wakers).into_iter().enumerate() {
            let pacer = Pacer::new(readers, bystanders.clone());
            shards.install(shard, ApiService::new(id, neighbors, pacer));
        }
        let (publishers, subscriptions) = Default::default();
        Self { payload_limit, wakers, publishers, subscriptions }
    }

    pub fn publisher(&self, shards: &Shards) -> Result<Publisher, Error> {
        let shard = self.publishers.fetch_add(1, Ordering::Relaxed) % shards.count();
        let (publisher, intake) = Publisher::new(self.payload_limit, self.wakers[shard].clone());
        let add = shards.call(shard, |api: &mut ApiService, cx| api.add_intake(cx, intake));
        add?.ok_or(Unresponsive { shard })?;
        Ok(publisher)
    }

    pub fn subscribe(
        &self,
        shards: &Shards,
        pattern: &str,
        buffer: usize,
    ) -> Result<Subscription, Error> {
        let pattern = pattern.to_owned();
        if !client::is_pattern(pattern.as_bytes()) {
            return Err(Error::BadPattern(pattern));
        }
        let shard = self.subscriptions.fetch_add(1, Ordering::Relaxed) % shards.count();
        let (subscription, feed) = Subscription::new(&pattern, buffer, self.wakers[shard].clone());
        let add =
            shards.call(shard, move |api: &mut ApiService, cx| api.add_feed(cx, &pattern, feed));
        add?.ok_or(Unresponsive { shard })?;
        Ok(subscription)
    }
}

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust-api.md")]
struct Manual;
