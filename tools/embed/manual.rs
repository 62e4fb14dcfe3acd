//! Each Rust example and path in the manual of 0.1.0, which must go on compiling with the default
//! features. None of it is run.
#![cfg(feature = "defaults")]

use std::time::Duration;

pub use bruit::health::Monitor;
pub use bruit::io::drop_capabilities;
use bruit::{Config, Event, Message, Node};

type Outcome = Result<(), Box<dyn std::error::Error>>;

pub fn publish_and_subscribe() -> Outcome {
    let node = Node::start(Config::ephemeral())?;
    let mut orders = node.subscribe("orders.>")?;

    let mut publisher = node.publisher()?;
    publisher.publish(Message::new("orders.new", b"a kettle"))?;
    node.shutdown(Duration::from_secs(5));

    while let Some(event) = orders.recv() {
        match event {
            Event::Message { origin, message } => println!("{origin}: {:?}", message.payload),
            Event::Gap(gap) => println!("missed {:?} from {:?}", gap.missed, gap.origin),
            Event::NeighborUp(peer) => println!("linked to {}", peer.address),
            Event::NeighborDown(peer, reason) => println!("lost {}: {reason}", peer.address),
            _ => {}
        }
    }
    Ok(())
}

pub fn configure() -> Outcome {
    let mut config = Config::default();
    config.node.listen = "0.0.0.0:7740".parse()?;
    config.node.key_file = Some("/etc/bruit/cluster.key".into());
    config.node.seed.push("relay-1.example.com:7740".into());
    config.node.cpus = Some(bruit::node::CpuList(vec![2, 3]));
    config.client.client = None;
    let _node = Node::start(config)?;
    Ok(())
}

pub fn validate() -> Outcome {
    let _node = Node::builder(Config::ephemeral())
        .validate(|_origin, message| {
            message.subject != b"blocks" || message.payload.starts_with(b"BLK1")
        })
        .start()?;
    Ok(())
}

pub fn store_in_the_dht(secret: [u8; 32]) -> Outcome {
    use bruit::dht::{Item, ItemKey};

    let dht = bruit::node::Dht::connect(&["127.0.0.1:6881".into()])?;
    let key = ItemKey::from_secret(&secret);
    dht.put(&Item::from_bytes(b"v1")?.sign(&key, b"release", 1)?, None)?;
    let _newest = dht.get_mutable(&key.public(), b"release")?;
    Ok(())
}

pub fn bring_a_chain(chain: impl bruit::dlt::Chain + 'static) -> Outcome {
    let mut config = bruit::Config::default();
    config.dlt.dlt = Some("0.0.0.0:2001".parse()?);
    let node = bruit::Node::builder(config).chain(chain).start()?;
    let ledger = node.ledger().expect("the ledger is on");

    ledger.pause();
    ledger.resume();
    let _is_on_majority_fork: bool = ledger.status().is_on_majority_fork();
    Ok(())
}
