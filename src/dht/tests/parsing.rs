//! The reader and writer, against a model and against damage.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::serving::Probe;
use super::{address, host, name, small};
use crate::dht::address::Family;
use crate::dht::bencode::{Reader, Writer, is_canonical};
use crate::dht::krpc::{Kind, MAX_DATAGRAM, Message};
use crate::dht::query::{Query, Sender};
use crate::dht::{Item, ItemKey};

fn string(bytes: &[u8]) -> Vec<u8> {
    [format!("{}:", bytes.len()).as_bytes(), bytes].concat()
}

fn dictionary(entries: BTreeMap<Vec<u8>, Vec<u8>>) -> Vec<u8> {
    let entries = entries.into_iter().flat_map(|(key, value)| [string(&key), value].concat());
    [b'd'].into_iter().chain(entries).chain([b'e']).collect()
}

fn value() -> impl Strategy<Value = Vec<u8>> {
    let bytes = |len| prop::collection::vec(any::<u8>(), len);
    let leaf = prop_oneof![
        any::<i64>().prop_map(|number| format!("i{number}e").into_bytes()),
        bytes(0..130).prop_map(|bytes| string(&bytes)),
    ];
    leaf.prop_recursive(4, 16, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(|list| [
                b"l",
                &list.concat()[..],
                b"e"
            ]
            .concat()),
            prop::collection::btree_map(bytes(0..4), inner, 0..4).prop_map(dictionary),
        ]
    })
}

/// One of each query, at its largest.
fn queries() -> Vec<Vec<u8>> {
    let item = Item::from_bytes(&[7; 996]).unwrap();
    let signed = item.clone().sign(&ItemKey::from_secret(&[1; 32]), &[2; 64], i64::MAX).unwrap();
    let (target, token) = (name(1), &[9; 64]);
    let queries = [
        Query::Ping { challenge: Some(&[3; 16]) },
        Query::FindNode { target, both_families: true },
        Query::GetPeers { info_hash: target },
        Query::Announce { info_hash: target, port: 1, implied_port: true, token },
        Query::Get { target },
        Query::Put { item: &item, cas: None, token },
        Query::Put { item: &signed, cas: Some(i64::MAX), token },
        Query::Sample { target },
    ];
    let write = |query: Query<'_>| {
        let mut buffer = [0; MAX_DATAGRAM];
        let sender = Sender { id: name(2), long_id: Some(&[4; 32]), read_only: true };
        let len = query.write(sender, *b"abcd", &mut buffer);
        buffer[..len].to_vec()
    };
    queries.map(write).into()
}

#[test]
fn every_query_is_canonical_fits_a_frame_and_reads_back() {
    for query in queries() {
        assert!(is_canonical(&query) && query.len() <= 1472, "{}", query.escape_ascii());
        let message = Message::parse(&query).unwrap();
        assert_eq!((message.kind, message.transaction), (Kind::Query, &b"abcd"[..]));
        assert!(message.read_only && message.body.id() == Some(name(2)));
    }
}

#[test]
fn improper_encodings_are_read_but_are_not_canonical() {
    for text in ["i03e", "i-0e", "03:abc", "d1:b0:1:a0:e", "d1:a0:1:a0:e"] {
        assert_eq!(Reader::new(text.as_bytes()).raw(), Ok(text.as_bytes()));
        assert!(!is_canonical(text.as_bytes()), "{text}");
    }
}

#[test]
fn broken_huge_and_deep_input_is_refused() {
    let (deep, huge) = ("l".repeat(33) + &"e".repeat(33), "9".repeat(30) + ":a");
    for text in
        ["", "ie", "i-e", "i1", "2:a", "-1:a", "+1:a", ":", "l", "di1e0:e", "d0:e", &deep, &huge]
    {
        assert!(Reader::new(text.as_bytes()).raw().is_err(), "{text}");
    }
    assert!(is_canonical(&deep.as_bytes()[1..65]));
    assert_eq!(Reader::new(b"i99999999999999999999e").integer(), Ok(None));
}

#[test]
fn replies_may_mix_families_of_peers_but_a_ragged_node_list_counts_as_none() {
    let v6 = "\0".repeat(15) + "\x01\0\x02";
    let text = format!(
        "d1:rd5:nodes27:{:27}6:valuesl6:\x01\x02\x03\x04\0\x01i1e3:odd18:{v6}ee1:t0:1:y1:re",
        ""
    );
    let reply = Message::parse(text.as_bytes()).unwrap();
    assert!(reply.body.peers().eq(["1.2.3.4:1", "[::1]:2"].map(address)));
    assert_eq!(reply.body.contacts(Family::V4).count(), 0);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_value_is_read_whole_and_no_part_of_it_is(value in value(), cut: prop::sample::Index) {
        prop_assert!(is_canonical(&value));
        prop_assert!(Reader::new(&value[..cut.index(value.len())]).raw().is_err());
    }

    #[test]
    fn what_is_written_reads_back(number: i64, bytes in prop::collection::vec(any::<u8>(), 0..1200)) {
        let mut buffer = [0; MAX_DATAGRAM];
        let len = Writer::new(&mut buffer).integer(number).string(&bytes).len();
        let mut reader = Reader::new(&buffer[..len]);
        prop_assert_eq!((reader.integer(), reader.string()), (Ok(Some(number)), Ok(&bytes[..])));
        prop_assert!(reader.is_empty());
    }

    #[test]
    fn a_damaged_query_gets_a_well_formed_answer_or_none(
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let mut probe = Probe::new(&small(host(0)));
        for mut query in queries() {
            for (place, byte) in &damage {
                *place.get_mut(&mut query) = *byte;
            }
            // The probe checks that whatever comes back is canonical.
            if let Some(answer) = probe.send(host(1), &query) {
                prop_assert_ne!(Message::parse(&answer).unwrap().kind, Kind::Query);
            }
        }
    }
}
