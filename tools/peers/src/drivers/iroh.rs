//! iroh-gossip over QUIC, with no relay server and no address lookup.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Result;
use bytes::Bytes;
use futures::StreamExt;
use iroh::address_lookup::memory::MemoryLookup;
use iroh::endpoint::{Builder, presets};
use iroh::protocol::Router;
use iroh::{Endpoint, EndpointAddr, RelayMode, SecretKey};
use iroh_gossip::api::{Event, GossipTopic};
use iroh_gossip::{Gossip, TopicId};

use super::Relay;
use crate::load::Publisher;
use crate::tally::{SUBSCRIBERS, Tally};

const TOPIC: TopicId = TopicId::from_bytes([1; 32]);

pub(super) struct Member {
    topic: GossipTopic,
    /// The protocol stops when this is dropped.
    _gossip: Gossip,
}

pub(super) async fn serve(relay: Relay, ready: fn()) -> Result<()> {
    let endpoint = endpoint(relay.port)?.secret_key(relay_key()).bind().await?;
    let gossip = Gossip::builder().spawn(endpoint.clone());
    let _router = Router::builder(endpoint).accept(iroh_gossip::ALPN, gossip.clone()).spawn();
    let mut topic = gossip.subscribe(TOPIC, Vec::new()).await?;
    ready();
    while topic.next().await.is_some() {}
    Ok(())
}

pub(super) async fn connect(relay: Relay, tally: &Arc<Tally>) -> Result<Member> {
    for subscriber in 0..SUBSCRIBERS {
        let (mut member, tally) = (join(relay).await?, tally.clone());
        tokio::spawn(async move {
            while let Some(payload) = member.receive().await {
                tally.receive(subscriber, &payload);
            }
        });
    }
    join(relay).await
}

/// A member accepts no connections, so that the relay stays its only neighbour.
async fn join(relay: Relay) -> Result<Member> {
    let id = relay_key().public();
    let known =
        MemoryLookup::from_endpoint_info(
            [EndpointAddr::new(id).with_ip_addr(loopback(relay.port))],
        );
    let gossip = Gossip::builder().spawn(endpoint(0)?.address_lookup(known).bind().await?);
    Ok(Member { topic: gossip.subscribe_and_join(TOPIC, vec![id]).await?, _gossip: gossip })
}

fn endpoint(port: u16) -> Result<Builder> {
    let builder = Endpoint::builder(presets::Minimal).relay_mode(RelayMode::Disabled);
    Ok(builder.clear_ip_transports().bind_addr(loopback(port))?)
}

fn loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// Fixed, so that members know whom to dial.
fn relay_key() -> SecretKey {
    SecretKey::from_bytes(&[1; 32])
}

impl Member {
    async fn receive(&mut self) -> Option<Bytes> {
        loop {
            if let Event::Received(message) = self.topic.next().await?.ok()? {
                return Some(message.content);
            }
        }
    }
}

impl Publisher for Member {
    async fn publish(&mut self, payload: &[u8]) -> Result<()> {
        Ok(self.topic.broadcast(Bytes::copy_from_slice(payload)).await?)
    }
}
