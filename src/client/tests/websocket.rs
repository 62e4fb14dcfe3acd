//! The WebSocket port, byte by byte.

use super::*;
use crate::client::rig::UPGRADE;

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let mask = [0x37, 0xfa, 0x21, 0x3d];
    let masked = payload.iter().zip(mask.iter().cycle()).map(|(byte, key)| byte ^ key);
    [first, 0x80 | payload.len() as u8].into_iter().chain(mask).chain(masked).collect()
}

fn upgrade(rig: &mut Rig, fields: &str) -> (StreamId, String) {
    let client = rig.accept(true);
    rig.send(client, format!("{UPGRADE}{fields}\r\n").as_bytes());
    (client, String::from_utf8_lossy(&rig.take(client)).into_owned())
}

#[test]
fn commands_may_be_cut_anywhere_by_fragments_and_pings() {
    let mut rig = Rig::open();
    let (client, greeting) = upgrade(&mut rig, "");
    assert!(greeting.starts_with("HTTP/1.1 101 ") && greeting.contains("INFO {"));
    let frames = [frame(0x01, b"PI"), frame(0x89, b"hi"), frame(0x00, b""), frame(0x80, b"NG\r\n")];
    frames.concat().chunks(1).for_each(|byte| rig.send(client, byte));
    assert_eq!(rig.take(client), b"\x8a\x02hi\x82\x06PONG\r\n");
    rig.send(client, &frame(0x88, b""));
    assert!(rig.take(client) == b"\x88\x02\x03\xe8" && rig.is_closed(client));
}

#[test]
fn a_bad_frame_closes_its_connection_and_an_unfinished_request_times_out() {
    let mut rig = Rig::open();
    let long_ping = [0x89, 0xfe, 1, 0, 0, 0, 0, 0];
    for bad in
        [&b"\x82\x01x"[..], &frame(0xc2, b"x"), &frame(0x83, b""), &frame(0x09, b""), &long_ping]
    {
        let (client, _) = upgrade(&mut rig, "");
        rig.send(client, bad);
        assert!(rig.take(client) == b"\x88\x02\x03\xea" && rig.is_closed(client), "{bad:?}");
    }
    assert!(upgrade(&mut rig, &format!("Cookie: {}\r\n", "x".repeat(20_000))).1.contains(" 431 "));
    let dawdler = rig.accept(true);
    rig.send(dawdler, UPGRADE.as_bytes());
    rig.wait(Duration::from_secs(6));
    assert!(rig.is_closed(dawdler) && rig.take(dawdler).is_empty());
}

#[test]
fn only_listed_pages_or_else_those_from_loopback_may_connect() {
    let cases = [
        (&[][..], "http://localhost:5173", true),
        (&[], "http://[::1]:8000", true),
        (&[], "http://localhost.example.com", false),
        (&[], "null", false),
        (&["HTTPS://App.example.com:443/"], "https://app.example.com", true),
        (&["https://app.example.com"], "http://app.example.com", false),
        (&["https://app.example.com"], "http://localhost", false),
        (&["*"], "null", true),
    ];
    for (list, origin, is_admitted) in cases {
        let client_websocket_origin = list.iter().map(|it| (*it).to_owned()).collect();
        let config = Config { client_websocket_origin, ..Config::default() };
        let mut rig = Rig::new(&config, Access::load(&config).unwrap());
        let (_, answer) = upgrade(&mut rig, &format!("Origin: {origin}\r\n"));
        assert_eq!(&answer[9..12], if is_admitted { "101" } else { "403" }, "{origin}");
    }
}
