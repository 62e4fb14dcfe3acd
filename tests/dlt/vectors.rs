//! Bytes from the real serializer.

use bruit::dlt::wire::*;
use bruit::dlt::{Config, Validator};
use serde_json::{Value, json};

use crate::strict::Strict;
use crate::support::shared;
use crate::world::World;

fn load(path: &str) -> Option<Value> {
    Some(serde_json::from_slice(&std::fs::read(shared(path)?).unwrap()).unwrap())
}

pub fn vectors(name: &str) -> Option<Value> {
    load(&format!("vectors/dlt/{name}.json"))
}

pub fn items<'a>(file: &'a Value, key: &str) -> &'a [Value] {
    file[key].as_array().map_or(&[], Vec::as_slice)
}

pub fn bytes(text: &Value) -> Vec<u8> {
    hex::decode(text.as_str().unwrap()).unwrap()
}

#[test]
fn every_frame_has_the_fields_that_its_writer_meant_and_is_written_back_unchanged() {
    let Some(file) = vectors("messages") else { return };
    let mut kinds = std::collections::BTreeSet::new();
    for vector in items(&file, "messages") {
        let whole = bytes(&vector["frame_hex"]);
        let frame = Frame::split_off(&mut whole.as_slice()).unwrap().unwrap();
        let message = Message::parse(frame).unwrap();
        let mut written = Vec::new();
        message.write(&mut written);
        assert_eq!(written, whole, "{}", vector["name"]);
        for (name, value) in fields(&message).as_object().unwrap() {
            let expected = &vector["decoded"][name];
            let expected = match name.as_str() {
                "blocks" => items(&vector["decoded"], name)
                    .iter()
                    .map(|it| it["previous"].clone())
                    .collect(),
                "block" => expected["previous"].clone(),
                "trx" => expected["expiration"].clone(),
                _ => expected.clone(),
            };
            assert_eq!(*value, expected, "{name} of {}", vector["name"]);
        }
        kinds.insert(frame.kind);
    }
    assert!(kinds.into_iter().eq(5100..=5116));
}

fn fields(message: &Message<'_>) -> Value {
    let parents = |blocks: &Blocks<'_>| -> Value {
        blocks.list.iter().map(|block| block.previous.to_string()).collect()
    };
    let standing = |at: &Position, fork_status: u8, node_status: u8| {
        json!({"head_block_id": at.head.to_string(), "head_block_num": at.head_number,
            "lib_block_id": at.lib.to_string(), "lib_block_num": at.lib_number,
            "dlt_earliest_block": at.span.earliest, "dlt_latest_block": at.span.latest,
            "fork_status": fork_status, "node_status": node_status})
    };
    match message {
        Message::Hello(it) => {
            let mut fields = standing(&it.position, it.fork_status, it.node_status);
            fields["node_id"] = hex::encode(it.node_id.0).into();
            fields["has_emergency_key"] = it.has_emergency_key.into();
            fields
        }
        Message::HelloReply(it) => json!({"exchange_enabled": it.exchange_enabled,
            "fork_alignment": it.fork_alignment, "initiator_head_seen": it.head_seen.to_string(),
            "initiator_lib_seen": it.lib_seen.to_string(), "our_dlt_earliest": it.span.earliest,
            "our_fork_status": it.fork_status, "our_node_status": it.node_status}),
        Message::SpanRequest(it) => {
            json!({"block_num": it.number, "block_id": it.anchor.to_string()})
        }
        Message::SpanReply(span, has_blocks) => {
            json!({"range_start": span.earliest, "range_end": span.latest, "has_blocks": has_blocks})
        }
        Message::GetRange(it) => json!({"start_block_num": it.start, "end_block_num": it.end}),
        Message::Range(blocks, tail) => json!({"blocks": parents(blocks),
            "last_block_next_available": tail.next_available, "is_last": tail.is_last}),
        Message::GetBlock(it) => json!({"block_num": it.number}),
        Message::Block(block, tail) => {
            json!({"block": block.previous.to_string(), "next_available": tail.next_available})
        }
        Message::NotAvailable(number) => json!({"block_num": number}),
        Message::Status(it) => standing(&it.position, it.fork_status, it.node_status),
        Message::PeersRequest => json!({}),
        Message::Peers(records) => {
            let peers = records.iter().map(|record| {
                let (address, node_id) = read_peer_record(record);
                assert_eq!(peer_record(address, &node_id), *record);
                json!({"endpoint": address.to_string(), "node_id": hex::encode(node_id.0)})
            });
            json!({"peers": peers.collect::<Value>()})
        }
        Message::PeersLimited(seconds) => json!({"wait_seconds": seconds}),
        Message::Transaction(it) => json!({"trx": it.terms.expiration}),
        Message::SoftBan(seconds, reason) => {
            json!({"ban_duration_sec": seconds, "reason": str::from_utf8(reason).unwrap()})
        }
        Message::GapRequest(numbers) => {
            json!({"block_nums": numbers.iter().copied().map(u32::from_le_bytes).collect::<Value>()})
        }
        Message::GapReply(blocks) => json!({"blocks": parents(blocks)}),
        Message::Unknown(frame) => panic!("type {} is unknown", frame.kind),
    }
}

#[test]
fn altered_payloads_get_the_real_decoders_verdict() {
    let Some(file) = vectors("payload-edges") else { return };
    for vector in items(&file, "payloads") {
        let (kind, payload) =
            (vector["type"].as_u64().unwrap() as u32, bytes(&vector["payload_hex"]));
        let parsed = Message::parse(Frame { kind, payload: &payload });
        assert_eq!(parsed.is_ok(), vector["decodes"], "{}", vector["name"]);
    }
}

#[test]
fn every_transaction_has_the_real_length_id_digest_and_signers() {
    for name in ["transactions", "transactions-later", "mainnet"] {
        let Some(file) = vectors(name) else { return };
        assert!(!items(&file, "transactions").is_empty());
        for vector in items(&file, "transactions") {
            let whole = bytes(&vector["hex"]);
            let padded = [&whole[..], &[1; 80]].concat();
            let transaction = Transaction::parse(&padded).unwrap();
            assert_eq!(transaction.bytes, whole, "{}", vector["name"]);
            assert_eq!(transaction.unsigned.len(), vector["unsigned_len"]);
            assert_eq!(hex::encode(transaction.id()), vector["id"]);
            assert_eq!(transaction.terms.ref_block_prefix, vector["decoded"]["ref_block_prefix"]);
            assert_eq!(
                transaction.has_later_tag(),
                name == "transactions-later",
                "{}",
                vector["name"]
            );
            if name != "transactions-later" {
                assert_eq!(hex::encode(transaction.digest()), vector["merkle_digest"]);
                let chain_id = bytes(&file["chain_id"]).try_into().unwrap();
                let signers = transaction.signers(&chain_id).map(|key| hex::encode(key.unwrap().0));
                assert_eq!(signers.collect::<Value>(), vector["signers"]);
            }
        }
    }
}

#[test]
fn every_block_has_the_real_id_digest_merkle_root_and_signer() {
    let (Some(chain), Some(mainnet)) = (vectors("chain"), vectors("mainnet")) else { return };
    let groups = ["main", "fork", "invalid", "malleated"].map(|group| items(&chain, group));
    for vector in groups.concat().iter().chain(items(&mainnet, "blocks")) {
        let whole = bytes(&vector["hex"]);
        let block = Block::parse(&whole).unwrap();
        let found = json!({"id": block.id().to_string(), "num": block.number(),
            "digest": hex::encode(block.digest()), "hex": hex::encode(block.bytes),
            "computed_merkle_root": hex::encode(block.compute_merkle_root()),
            "signer": block.signer().map(|key| hex::encode(key.0)),
            "transaction_ids": block.transactions().map(|it| hex::encode(it.id())).collect::<Value>()});
        for (name, value) in found.as_object().unwrap() {
            assert_eq!(*value, vector[name], "{name} of {}", vector["name"]);
        }
    }
    for validator in items(&chain, "validators") {
        let key: PublicKey = validator["public_key_text"].as_str().unwrap().parse().unwrap();
        assert_eq!(hex::encode(key.0), validator["public_key"]);
        assert_eq!(key.to_string(), validator["public_key_text"]);
    }
}

#[test]
fn the_relay_takes_the_real_chain_but_no_invalid_block_and_no_twin() {
    let Some(file) = vectors("chain") else { return };
    let blocks = |group| items(&file, group).iter().map(|it| bytes(&it["hex"])).collect::<Vec<_>>();
    let pin = |validator: &Value| Validator {
        name: validator["name"].as_str().unwrap().to_owned(),
        key: validator["public_key_text"].as_str().unwrap().parse().unwrap(),
    };
    let dlt_validator = items(&file, "validators").iter().map(pin).collect();
    let config = Config { dlt_validator, dlt_fast_path: true, ..Config::default() };
    let main = blocks("main");
    let mut world = World::with(config, vec![Strict::holding(&main[..2])]);
    let consumer = world.accept(Strict::holding(&main[..2]));

    for sender in [0, world.accept(Strict::holding(&main[..2]))] {
        for block in blocks("invalid") {
            world.send_block(sender, &block);
        }
    }
    let stranger = world.accept(Strict::holding(&main[..2]));
    world.send_block(stranger, &blocks("malleated")[0]);
    assert_eq!(world.head(), world[0].head());
    assert_eq!((world.count("invalid_block"), world.count("unproven_block")), (4, 5));

    main[2..10].iter().for_each(|block| world.produce(0, block));
    world.send_block(0, &blocks("malleated")[0]);
    blocks("fork")[..1].iter().for_each(|block| world.produce(0, block));
    main[10..].iter().for_each(|block| world.produce(0, block));
    world.wait(5);
    assert_eq!(world.head().to_string(), file["main"][15]["id"]);
    assert_eq!(world[consumer].head(), world.head());
    assert_eq!(world[consumer].pushed.len(), 15);
    world.assert_blameless();
}

/// A value of a type of the published schema, with every list and option filled.
fn example(types: &Value, name: &str, variant: usize, out: &mut Vec<u8>) {
    let fixed = match name {
        "u8" | "i8" => 1,
        "u16" | "i16" => 2,
        "u32" | "time_point_sec" => 4,
        "u64" | "i64" => 8,
        "id20" => 20,
        "bytes32" => 32,
        "public_key" => 33,
        "signature" => 65,
        "bool" => return out.push(1),
        "string" | "account_name" => return out.extend(b"\x03\xff\xff\xff"),
        _ => 0,
    };
    out.resize(out.len() + fixed, 0xfe);
    if let Some((container, inner)) = name.strip_suffix('>').and_then(|it| it.split_once('<')) {
        let count = if container == "optional" { 1 } else { 2 };
        out.push(count);
        for item in (0..count).flat_map(|_| inner.split(',')) {
            example(types, item, variant, out);
        }
    } else if let Some(choices) = types[name]["variant"].as_array() {
        let tag = variant % if name == "operation" { 22 } else { choices.len() };
        out.push(tag as u8);
        example(types, choices[tag]["type"].as_str().unwrap(), variant, out);
    }
    for field in items(&types[name], "struct") {
        example(types, field[1].as_str().unwrap(), variant, out);
    }
}

#[test]
fn the_layout_table_agrees_with_the_published_schema_on_every_tag() {
    let Some(schema) = load("specs/dlt-operations.json") else { return };
    let types = &schema["types"];
    for variant in 0..7 {
        for operation in items(&types["operation"], "variant") {
            let mut whole = [&[0; 10][..], &[1, operation["tag"].as_u64().unwrap() as u8]].concat();
            example(types, operation["type"].as_str().unwrap(), variant, &mut whole);
            whole.extend([0, 0]);
            let transaction = Transaction::parse(&whole).unwrap();
            assert_eq!(transaction.bytes, whole, "{}", operation["name"]);
            assert_eq!(transaction.has_virtual_operation(), operation["virtual"]);
        }
        let mut whole = Vec::new();
        example(types, "signed_block", variant, &mut whole);
        let block = Block::parse(&whole).unwrap();
        assert_eq!((block.bytes, block.is_opaque()), (&whole[..], false));
        assert_eq!(block.has_later_tag(), variant >= 3);
    }
}
