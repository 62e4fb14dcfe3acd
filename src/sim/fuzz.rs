//! Entry points for fuzzers: arbitrary bytes against a real lane that has a neighbour.

use std::time::Duration;

use super::network::{DIAL_PORT, address};
use super::world::World;
use crate::gossip::Config;

/// A node, a member and a filtering gateway peer, with one stream flowing.
fn trio() -> World {
    let mut world = World::new(0);
    let config = Config { retention_time: Duration::from_secs(2), ..Config::default() };
    let hosts = [
        world.add(0, &config, &[]),
        world.add(0, &config, &[0]),
        world.add(1, &Config { import: vec!["a".to_owned()], ..config.clone() }, &[]),
    ];
    world.add_gateway(2, 0);
    hosts.into_iter().for_each(|host| world.start(host));
    world.run_for(Duration::from_millis(200));
    _ = world.publish(0, "a", 2000);
    world.run_for(Duration::from_millis(100));
    world
}

/// Cuts the input into parts: a byte that selects, a length byte, and that many bytes.
fn parts(mut data: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (&[selector, len], rest) = data.split_first_chunk()?;
        let part;
        (part, data) = rest.split_at(rest.len().min(len.into()));
        Some((selector, part))
    })
}

/// Gives a lane datagrams and TCP bytes from a stranger. None of it may change anything.
pub fn link(data: &[u8]) {
    let mut world = trio();
    let stranger = address(9, DIAL_PORT);
    let stream =
        world.with_lane(0, |lane, now| lane.handle_stream_accepted(now, stranger)).flatten();
    for (selector, part) in parts(data) {
        let mut bytes = part.to_vec();
        if selector & 1 != 0 {
            bytes.resize(1200, 0);
        }
        match stream.filter(|_| selector & 2 != 0) {
            Some(stream) => {
                _ = world.with_lane(0, |lane, now| lane.handle_stream_bytes(now, stream, &bytes))
            }
            None => world.inject(stranger, 0, &bytes),
        }
        world.run_for(Duration::from_millis(1));
    }
    assert_eq!(world.publish(1, "a", 8), Ok(()));
    world.run_for(Duration::from_millis(500));
    assert_eq!((world.verdict(), world.delivered_fraction()), (Ok(()), 1.0));
}

/// Has a neighbour send any frames at all, properly sealed. They may do harm, but never panic.
pub fn frames(data: &[u8]) {
    let mut world = trio();
    for (selector, part) in parts(data) {
        let sender = 1 + usize::from(selector >> 4 & 1);
        world.with_lane(sender, |lane, _| lane.send_raw_frame(selector & 0xf, part));
        world.run_for(Duration::from_millis(1 << (selector >> 5)));
    }
    world.run_for(Duration::from_millis(500));
    world.with_lane(0, |lane, now| lane.status(now));
}
