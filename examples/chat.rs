//! Sends each line of stdin to a cluster on this machine, and prints what the others send.
//!
//! `cargo run --example chat` prints an address. In other terminals, `cargo run --example chat ADDRESS`.

use std::error::Error;
use std::time::Duration;

use bruit::{Config, Event, Message, Node};

fn main() -> Result<(), Box<dyn Error>> {
    let mut config = Config::ephemeral();
    config.node.seed.extend(std::env::args().skip(1).map(|seed| seed.as_str().into()));
    let node = Node::start(config)?;
    println!("others can join at {}", node.addresses().listen);

    let (mut chat, own) = (node.subscribe("chat")?, node.id());
    let printer = std::thread::spawn(move || {
        while let Some(event) = chat.recv() {
            match event {
                Event::Message { origin, message } if origin != own => {
                    println!("{origin}: {:?}", String::from_utf8_lossy(message.payload));
                }
                Event::Gap(_) => println!("some lines were missed"),
                Event::NeighborUp(peer) => println!("linked to {}", peer.id),
                Event::NeighborDown(peer, reason) => println!("lost {}: {reason}", peer.id),
                _ => {}
            }
        }
    });

    let mut publisher = node.publisher()?;
    for line in std::io::stdin().lines() {
        publisher.publish(Message::new("chat", line?.as_bytes()))?;
    }
    // This hands on what was published, and ends the subscription.
    node.shutdown(Duration::from_secs(5));
    printer.join().map_err(|_| "cannot print".into())
}
