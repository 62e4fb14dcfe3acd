//! Entry points for fuzzers: arbitrary bytes against a real lane that has a neighbour.

use std::time::Duration;

use data_encoding::BASE64URL_NOPAD;

use super::jobs::JobAudit;
use super::network::{DIAL_PORT, address};
use super::resume::{Roamer, Site};
use super::world::World;
use crate::client::playback::Start;
use crate::client::playback::cursor::seal;
use crate::gossip::link::frame::protocol;
use crate::gossip::{Config, Message, Producer, Record, state};

/// A node, a member and a filtering gateway peer, with one stream flowing.
fn trio() -> World {
    let mut world = World::new(0);
    start_trio(&mut world);
    world
}

fn start_trio(world: &mut World) -> [Site; 3] {
    let config = Config { retention_time: Duration::from_secs(2), ..Config::default() };
    let hosts = [
        world.add(0, &config, &[]),
        world.add(0, &config, &[0]),
        world.add(1, &Config { import: vec!["a".to_owned()], ..config.clone() }, &[]),
    ];
    world.add_gateway(2, 0);
    let sites = hosts.map(|host| Site::start(world, host, None));
    world.run_for(Duration::from_millis(200));
    _ = world.publish(0, "a", 2000);
    world.run_for(Duration::from_millis(100));
    sites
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

/// Has a neighbour say anything about shared state, interest and jobs. It may do harm, but never panic.
pub fn shared_state(data: &[u8]) {
    let mut world = World::new(0);
    (world.state, world.jobs) = (Some(state::Config::default()), Some(JobAudit::default()));
    start_trio(&mut world);
    world.hosts[0].workers.iter_mut().for_each(|it| it.subscribe(0, "a", Some("group"), false));
    for (selector, part) in parts(data) {
        let sender = 1 + usize::from(selector >> 4 & 1);
        let state = world.hosts[sender].shared.as_ref().map(|it| it.state.clone());
        // The lengths that the keys of interest have.
        let (key, value) = part.split_at(part.len().min(9 + 8 * usize::from(selector >> 2 & 3)));
        world.with_lane(sender, |lane, now| match selector & 3 {
            0 => lane.send_raw_frame(protocol::STATE, part),
            1 => lane.send_raw_frame(protocol::GOSSIP, part),
            2 => state.iter().for_each(|state| _ = state.put(key, value)),
            _ => {
                let message = &Message::new("a", b"").with_reply("b");
                let record = Record { routing: part, ..message.into() };
                _ = lane.publish(now, &mut Producer::default(), record);
            }
        });
        world.run_for(Duration::from_millis(1 << (selector >> 5)));
    }
    world.run_for(Duration::from_millis(500));
}

/// Resumes from a cursor with a right checksum, whose start is a real one's and whose rest is anything.
pub fn cursor(data: &[u8]) {
    let Some((&kept, rest)) = data.split_first() else { return };
    let (mut world, mut roamer) = (World::new(0), Roamer::new("a"));
    let [site, ..] = &start_trio(&mut world);
    let mut play = |start: Start<'_>| {
        roamer.open(&mut world, 0, site, start).ok()?;
        for millis in [1, 600] {
            _ = world.publish(1, "a", 8);
            world.run_for(Duration::from_millis(millis));
            // A forged cursor may well repeat messages or pass over them.
            _ = roamer.read(&mut world, 100);
        }
        roamer.cursor.clone()
    };
    let real = play(Start::Now).expect("a playback is given a cursor");
    let real = BASE64URL_NOPAD.decode(real.as_bytes()).expect("the node wrote it");
    play(Start::Cursor(&seal([&real[..real.len().min(kept.into())], rest].concat())));
}
