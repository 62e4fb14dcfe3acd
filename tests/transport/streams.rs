//! TCP: flow control, the ways a connection ends, and hand-over between shards.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use bruit::io::{Event, Setup};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::SockRef;

use crate::rig::{PATIENCE, Rig, Shard, pattern};

on_every_backend! {
    a_long_stream_arrives_whole_and_then_its_end,
    a_slow_reader_shows_as_unsent_bytes_until_the_queue_drains,
    a_paused_stream_delivers_nothing_and_loses_nothing,
    closing_delivers_the_queue_even_with_input_unread,
    a_peer_that_half_closes_still_gets_its_answer,
    what_a_peer_sent_before_it_vanished_is_delivered,
    aborting_ends_the_connection_and_the_id_stays_dead,
    connecting_succeeds_with_early_bytes_or_says_why_not,
    a_stream_moves_to_another_shard_without_losing_a_byte,
    more_streams_than_buffers_are_all_served,
}

#[test]
fn only_a_port_on_loopback_leaves_the_congestion_control_of_the_host() {
    let name = |bytes: Vec<u8>| {
        String::from_utf8(bytes).unwrap().trim_end_matches(['\0', '\n']).to_owned()
    };
    let of_port = |address: &str| {
        let listener = bruit::io::socket::listen_tcp(address.parse().unwrap()).unwrap();
        name(SockRef::from(&listener).tcp_congestion().unwrap())
    };
    let of_host = name(std::fs::read("/proc/sys/net/ipv4/tcp_congestion_control").unwrap());
    assert_eq!([of_port("127.0.0.1:0"), of_port("0.0.0.0:0")], ["reno", &of_host]);
}

fn read_to_end(mut client: &TcpStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    client.read_to_end(&mut bytes).unwrap();
    bytes
}

fn a_long_stream_arrives_whole_and_then_its_end(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (mut client, stream) = rig.connection(&mut shard, address);
    let writer = std::thread::spawn(move || client.write_all(&pattern(0, 3 << 20)).unwrap());
    shard.until(|seen| !seen.closed.is_empty());
    writer.join().unwrap();
    assert!(shard.seen.received == pattern(0, 3 << 20));
    assert_eq!(shard.seen.closed, [(stream, None)]);
}

fn a_slow_reader_shows_as_unsent_bytes_until_the_queue_drains(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (mut client, stream) = rig.connection(&mut shard, address);
    let bytes = pattern(0, 12 << 20);
    let (first, second) = bytes.split_at(10 << 20);
    shard.driver.streams().write(stream, first);
    shard.driver.streams().notify_drained(stream);
    shard.idle();
    assert!((1..first.len()).contains(&shard.driver.streams().unsent(stream)));
    assert_eq!(shard.seen.drained, []);
    shard.driver.streams().output(stream).unwrap().extend_from_slice(second);
    let reader = std::thread::spawn(move || {
        let mut read = vec![0; 12 << 20];
        client.read_exact(&mut read).map(|()| (read, client))
    });
    shard.until(|seen| seen.drained == [stream]);
    assert!(!shard.driver.streams().has_unsent());
    assert!(reader.join().unwrap().unwrap().0 == bytes);
}

fn a_paused_stream_delivers_nothing_and_loses_nothing(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (mut client, stream) = rig.connection(&mut shard, address);
    shard.idle();
    shard.driver.streams().pause(stream);
    for part in [b"one ", b"two "] {
        client.write_all(part).unwrap();
        shard.idle();
    }
    drop(client);
    shard.idle();
    assert!(shard.seen.received.is_empty() && shard.seen.closed.is_empty());
    shard.driver.streams().resume(stream);
    shard.until(|seen| !seen.closed.is_empty());
    assert_eq!(shard.seen.received, b"one two ");
}

fn closing_delivers_the_queue_even_with_input_unread(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (mut client, stream) = rig.connection(&mut shard, address);
    client.write_all(&[0; 20_000]).unwrap();
    let bytes = pattern(0, 6 << 20);
    shard.driver.streams().write(stream, &bytes);
    shard.driver.streams().close(stream);
    shard.driver.streams().write(stream, b"too late");
    assert!(shard.during(|| read_to_end(&client)) == bytes);
    drop(client);
    shard.idle();
    assert!(shard.seen.received.is_empty() && shard.seen.closed.is_empty());
}

fn a_peer_that_half_closes_still_gets_its_answer(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (mut client, stream) = rig.connection(&mut shard, address);
    client.write_all(b"ask").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    shard.until(|seen| seen.received == b"ask");
    shard.driver.streams().write(stream, &pattern(0, 6 << 20));
    assert!(shard.during(|| read_to_end(&client)) == pattern(0, 6 << 20));
    assert_eq!(shard.seen.closed, [(stream, None)]);
}

fn what_a_peer_sent_before_it_vanished_is_delivered(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (mut client, stream) = rig.connection(&mut shard, address);
    client.write_all(b"last words").unwrap();
    SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
    drop(client);
    shard.driver.streams().write(stream, b"to nobody");
    shard.until(|seen| !seen.closed.is_empty());
    assert_eq!(shard.seen.received, b"last words");
}

fn aborting_ends_the_connection_and_the_id_stays_dead(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (first_client, first) = rig.connection(&mut shard, address);
    shard.idle();
    shard.driver.streams().write(first, b"discarded");
    shard.driver.streams().abort(first);
    let (second_client, second) = rig.connection(&mut shard, address);
    assert_eq!(read_to_end(&first_client), b"");
    assert!(first != second && first.index() == second.index());
    let streams = shard.driver.streams();
    streams.write(first, b"stale");
    streams.abort(first);
    streams.write(second, b"fresh");
    streams.close(second);
    assert_eq!(shard.during(|| read_to_end(&second_client)), b"fresh");
    assert_eq!(shard.seen.closed, []);
}

fn connecting_succeeds_with_early_bytes_or_says_why_not(rig: Rig) {
    let (mut shard, _) = rig.shard();
    let (server, address) = rig.server();
    let stream = rig.here(|| shard.driver.streams().connect(address)).unwrap();
    shard.driver.streams().write(stream, b"early");
    shard.until(|seen| seen.connected == [stream]);
    let (mut accepted, _) = server.accept().unwrap();
    accepted.write_all(b"reply").unwrap();
    shard.until(|seen| seen.received == b"reply");
    shard.driver.streams().close(stream);
    assert_eq!(shard.during(|| read_to_end(&accepted)), b"early");

    // A connection's own port is held, and nothing listens on it.
    let holder = rig.client(address);
    let closed_port = holder.local_addr().unwrap();
    let refused = rig.here(|| shard.driver.streams().connect(closed_port)).unwrap();
    shard.until(|seen| !seen.closed.is_empty());
    assert_eq!(shard.seen.closed, [(refused, Some(ErrorKind::ConnectionRefused))]);
}

fn a_stream_moves_to_another_shard_without_losing_a_byte(rig: Rig) {
    let (mut first, address) = rig.shard();
    let (mut client, _) = rig.connection(&mut first, address);
    client.write_all(b"lane").unwrap();
    let mut detached = None;
    while detached.is_none() {
        first.driver.wait(&mut first.outbox, PATIENCE).unwrap();
        first.driver.dispatch(|event, streams| {
            let Event::Received { stream, bytes } = event else { panic!("{event:?}") };
            assert_eq!(bytes, b"lane");
            detached = Some(streams.detach(stream).unwrap());
        });
    }
    client.write_all(b"the rest").unwrap();
    first.idle();
    let mut second = Shard::start(Setup::new(&Default::default()).unwrap());
    second.driver.streams().adopt(detached.unwrap()).unwrap();
    second.until(|seen| seen.received == b"the rest");
    assert!(first.seen.received.is_empty());
}

fn more_streams_than_buffers_are_all_served(rig: Rig) {
    const COUNT: usize = 300;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let (mut shard, address) = rig.shard();
    let clients: Vec<_> = (0..COUNT).map(|_| rig.client(address)).collect();
    shard.until(|seen| seen.adopted.len() == COUNT);
    for round in 1..=3 {
        clients.iter().for_each(|mut client| client.write_all(b"x").unwrap());
        shard.until(|seen| seen.received.len() == round * COUNT);
    }
    for &stream in &shard.seen.adopted {
        shard.driver.streams().write(stream, b"bye");
        shard.driver.streams().close(stream);
    }
    assert!(shard.during(|| clients.iter().all(|client| read_to_end(client) == b"bye")));
}
