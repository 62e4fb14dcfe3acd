//! Three nodes in one process. One publishes, and the others get what passes their hook.
//!
//! `cargo run --example cluster`

use std::error::Error;
use std::time::Duration;

use bruit::config::Pin;
use bruit::{Config, Event, Message, Node};

fn start(seed: Option<&Node>) -> Result<Node, bruit::Error> {
    let mut config = Config::ephemeral();
    config.node.seed.extend(seed.map(|seed| seed.addresses().listen.into()));
    // They share this machine's cores.
    (config.node.shards, config.node.pin) = (Some(1), Pin::Off);
    Node::builder(config).validate(|_origin, message| message.payload != b"spam").start()
}

fn main() -> Result<(), Box<dyn Error>> {
    let first = start(None)?;
    let (second, third) = (start(Some(&first))?, start(Some(&first))?);
    let subscriptions = [first.subscribe("orders.>")?, second.subscribe("orders.>")?];

    let mut publisher = third.publisher()?;
    publisher.publish(Message::new("orders.new", b"spam"))?;
    publisher.publish(Message::new("orders.new", b"a kettle"))?;

    for (node, mut orders) in [&first, &second].into_iter().zip(subscriptions) {
        loop {
            if let Event::Message { origin, message } =
                orders.recv_timeout(Duration::from_secs(60))?
            {
                let text = str::from_utf8(message.payload)?;
                println!("{} got {text:?} from {origin}", node.id());
                assert_eq!(text, "a kettle");
                break;
            }
        }
    }
    Ok(())
}
