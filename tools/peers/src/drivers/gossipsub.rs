//! libp2p gossipsub over QUIC or TCP with Noise, without the signatures that it makes and checks by default.

use std::sync::Arc;

use anyhow::{Error, Result};
use futures::StreamExt;
use libp2p::gossipsub::{
    Behaviour, ConfigBuilder, Event, IdentTopic, MessageAuthenticity, MessageId, ValidationMode,
};
use libp2p::swarm::SwarmEvent;
use libp2p::{Multiaddr, Swarm, SwarmBuilder, noise, tcp, yamux};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{Goal, Relay, TOPIC};
use crate::load::Publisher;
use crate::tally::{SUBSCRIBERS, Tally};

pub(super) async fn serve(relay: Relay, ready: fn()) -> Result<()> {
    let mut swarm = subscribed_swarm()?;
    swarm.listen_on(address(relay)?)?;
    while let Some(event) = swarm.next().await {
        if let SwarmEvent::NewListenAddr { .. } = event {
            ready();
        }
    }
    Ok(())
}

pub(super) fn connect(relay: Relay, tally: &Arc<Tally>) -> Result<UnboundedSender<Vec<u8>>> {
    for subscriber in 0..SUBSCRIBERS {
        let (mut swarm, tally) = (subscribed_swarm()?, tally.clone());
        swarm.dial(address(relay)?)?;
        tokio::spawn(async move {
            while let Some(event) = swarm.next().await {
                if let SwarmEvent::Behaviour(Event::Message { message, .. }) = event {
                    tally.receive(subscriber, &message.data);
                }
            }
        });
    }

    let (sender, mut payloads) = unbounded_channel();
    let (mut swarm, topic) = (swarm()?, IdentTopic::new(TOPIC).hash());
    swarm.dial(address(relay)?)?;
    tokio::spawn(async move {
        loop {
            tokio::select! {
                // Probes are refused until the relay has subscribed. A later refusal fails the run as a loss.
                Some(payload) = payloads.recv() => drop(swarm.behaviour_mut().publish(topic.clone(), payload)),
                _ = swarm.next() => {}
            }
        }
    });
    Ok(sender)
}

/// Gossipsub writes each message by itself. QUIC packs those writes together, which costs less than TCP does even
/// with Nagle's algorithm; TCP is quicker with a lone message.
fn address(Relay { goal, port, .. }: Relay) -> Result<Multiaddr> {
    let transport = match goal {
        Goal::Throughput => format!("udp/{port}/quic-v1"),
        Goal::Latency => format!("tcp/{port}"),
    };
    Ok(format!("/ip4/127.0.0.1/{transport}").parse()?)
}

fn subscribed_swarm() -> Result<Swarm<Behaviour>> {
    let mut swarm = swarm()?;
    swarm.behaviour_mut().subscribe(&IdentTopic::new(TOPIC))?;
    Ok(swarm)
}

fn swarm() -> Result<Swarm<Behaviour>> {
    let config = ConfigBuilder::default()
        .validation_mode(ValidationMode::Anonymous)
        // The payload's sequence number is the cheapest id there is.
        .message_id_fn(|message| MessageId::new(&message.data[..8]))
        // A star has no second copies to ward off.
        .idontwant_message_size_threshold(usize::MAX)
        .build()?;
    let behaviour = Behaviour::new(MessageAuthenticity::Anonymous, config).map_err(Error::msg)?;
    Ok(SwarmBuilder::with_new_identity()
        .with_tokio()
        .with_tcp(tcp::Config::new(), noise::Config::new, yamux::Config::default)?
        .with_quic()
        .with_behaviour(|_| behaviour)?
        .build())
}

impl Publisher for UnboundedSender<Vec<u8>> {
    async fn publish(&mut self, payload: &[u8]) -> Result<()> {
        Ok(self.send(payload.to_vec())?)
    }
}
