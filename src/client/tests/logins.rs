//! Logins beyond plain passwords, and what is logged of those that fail.

use data_encoding::{BASE32_NOPAD, BASE64URL_NOPAD};
use ed25519_dalek::{Signer, SigningKey};

use super::access::{VIOLATION, load};
use super::*;

/// Of `hunter2`, by libxcrypt.
const HASH: &str = "$2b$04$abcdefghijklmnopqrstuuV3duMsC0HpUex6N9qapiuOHHWkwRXVm";
/// A pair that nkeys.js made.
const NKEY: &str = "UAUGTH3BRLRKG3DM7TBCWEZIMZ6QYZUY56X4CAJPJG4USO2FAG34RMLK";
const SEED: &str = "SUAJRKT74RDST7UKBZIWGPX3SS3MWGKAQOBMEN7QBIQSJ3LI2YNIU6KLII";

fn with_users(text: &str) -> Rig {
    Rig::new(&Config::default(), load(text).unwrap())
}

fn ann(password: &str) -> String {
    format!("[[user]]\nname = 'ann'\npassword = '{password}'\n")
}

fn log_in(rig: &mut Rig, fields: &str) -> (StreamId, String) {
    let client = rig.connect(&format!("CONNECT {{\"verbose\":false{fields}}}\r\nPING\r\n"));
    (client, rig.read(client))
}

fn as_ann(rig: &mut Rig, password: &str) -> (StreamId, String) {
    log_in(rig, &format!(r#","user":"ann","pass":"{password}""#))
}

#[test]
fn a_bcrypt_hash_admits_its_password_and_not_itself() {
    let mut rig = with_users(&ann(HASH));
    for (password, answer) in [(HASH, VIOLATION), ("hunter2", "PONG\r\n"), ("hunter3", VIOLATION)] {
        assert_eq!(as_ann(&mut rig, password).1, answer);
    }
    let error = load(&ann(&HASH[..50])).err().unwrap().to_string();
    assert!(error.contains("bcrypt hash is damaged") && !error.contains("abcdef"), "{error}");
}

#[test]
fn a_hash_is_checked_off_the_shard_and_only_once() {
    let mut rig = with_users(&ann(HASH));
    for waits in [true, false] {
        let client = rig.accept(false);
        let login = b"CONNECT {\"user\":\"ann\",\"pass\":\"hunter2\"}\r\nPING\r\n";
        rig.take(client);
        rig.server.handle_bytes(rig.now, &mut rig.host, client, login);
        assert_eq!(rig.is_paused(client), waits);
        rig.turn();
        assert_eq!(rig.read(client), "+OK\r\nPONG\r\n");
    }
}

#[test]
fn a_client_whose_password_is_newly_hashed_is_closed_so_that_it_comes_back() {
    let mut rig = with_users(&ann("hunter2"));
    let (client, _) = as_ann(&mut rig, "hunter2");
    rig.server.set_access(rig.now, &mut rig.host, load(&ann(HASH)).unwrap().into());
    assert!(rig.is_closed(client) && rig.read(client).is_empty());
    let (client, _) = as_ann(&mut rig, "hunter2");
    rig.server.set_access(rig.now, &mut rig.host, load(&ann(HASH)).unwrap().into());
    assert_eq!(rig.ask(client, "PING\r\n"), "PONG\r\n");
}

#[test]
fn an_nkey_admits_only_a_signature_of_this_connections_nonce() {
    let mut rig = with_users(&format!("[[user]]\nname = 'ann'\nnkey = '{NKEY}'"));
    let key = SigningKey::try_from(&BASE32_NOPAD.decode(SEED.as_bytes()).unwrap()[2..34]).unwrap();
    let mut signature = None;
    for answer in ["PONG\r\n", VIOLATION] {
        let client = rig.accept(false);
        let nonce = info(&rig.read(client))["nonce"].as_str().unwrap().to_owned();
        let sig =
            signature.get_or_insert(BASE64URL_NOPAD.encode(&key.sign(nonce.as_bytes()).to_bytes()));
        let options = format!(r#"{{"verbose":false,"nkey":"{NKEY}","sig":"{sig}"}}"#);
        assert_eq!(rig.ask(client, &format!("CONNECT {options}\r\nPING\r\n")), answer);
    }
    assert_eq!(log_in(&mut rig, &format!(r#","nkey":"{NKEY}""#)).1, VIOLATION);
    assert!(log_in(&mut rig, r#","jwt":"e30.e30.x""#).1.contains("Violation: bruit takes no JWT"));
    for wrong in [SEED, &NKEY.replace("UAUG", "UAUH")] {
        let error = load(&format!("[[user]]\nname = 'a'\nnkey = '{wrong}'")).err().unwrap();
        assert!(error.reason.contains("public key") && !error.reason.contains(wrong));
    }
}

#[test]
fn the_default_user_is_for_those_who_show_nothing() {
    let users =
        format!("default_user = 'guest'\n[[user]]\nname = 'guest'\npublish = []\n{}", ann("a"));
    let mut rig = with_users(&users);
    let (guest, _) = log_in(&mut rig, "");
    assert!(rig.ask(guest, "PUB a 0\r\n\r\n").contains("Permissions Violation"));
    assert_eq!(as_ann(&mut rig, "wrong").1, VIOLATION);
    assert_eq!(log_in(&mut rig, r#","user":"guest","pass":"x""#).1, VIOLATION);
}

#[test]
fn a_responder_may_answer_each_request_once_and_publish_nothing_else() {
    let mut rig = with_users(&(ann("a") + "allow_responses = true"));
    let ((responder, _), (asker, _)) =
        (as_ann(&mut rig, "a"), log_in(&mut rig, r#","user":"first""#));
    rig.send(responder, b"SUB ask 1\r\n");
    rig.send(
        asker,
        b"SUB in.* 1\r\nPUB ask in.1 0\r\n\r\nPUB ask $BRUIT.gap 0\r\n\r\nPUB ask in.3 0\r\n\r\n",
    );
    rig.read(responder);
    for (subject, is_allowed) in
        [("in.2", false), ("in.1", true), ("in.1", false), ("$BRUIT.gap", false)]
    {
        assert_eq!(rig.ask(responder, &format!("PUB {subject} 0\r\n\r\n")).is_empty(), is_allowed);
    }
    rig.now += Duration::from_secs(240);
    assert!(rig.ask(responder, "PUB in.3 0\r\n\r\n").contains("Permissions Violation"));
    assert!(rig.read(asker).starts_with("MSG in.1 1 0\r\n\r\n"));
}

#[test]
fn refusals_are_reported_with_the_user_at_a_limited_rate_and_without_secrets() {
    let mut rig = with_users(&(ann("a") + "publish = []"));
    as_ann(&mut rig, "wrong");
    log_in(&mut rig, r#","user":"a mistyped token""#);
    let (client, _) = as_ann(&mut rig, "a");
    rig.send(client, "PUB orders 0\r\n\r\n".repeat(1000).as_bytes());
    let told =
        Vec::from_iter(rig.server.take_incidents().map(|it| format!("{}: {}", it.user, it.reason)));
    let denied = "ann: Permissions Violation for Publish to \"orders\"";
    assert_eq!(told[..3], ["ann: Authorization Violation", ": Authorization Violation", denied]);
    assert!(told.len() < 20 && rig.server.tally().drops.permission == 1000);
}
