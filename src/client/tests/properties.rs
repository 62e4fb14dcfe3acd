use proptest::prelude::*;
use proptest::sample::select;

use crate::client::{fuzz, text};
use crate::gossip::index::Index;
use crate::gossip::subject;

const FRAGMENTS: &[&[u8]] = &[
    b"PUB a 1\r\nx\r\n",
    b"pub\ta.b  r 0 \n\r\n",
    b"HPUB a 12 13\r\nNATS/1.0\r\n\r\nx\r\n",
    b"HPUB a 28 28\r\nNATS/1.0\r\nNats-Msg-Id: k\r\n\r\n\r\n",
    b"PUB a r 1\r\nx\r\n",
    b"PUB a 7 0\r\n\r\n",
    b"HPUB a 7 0 0\r\n\r\n",
    b"SUB * 1\r\n",
    b"SUB a.> 2\r\n",
    b"UNSUB 1 2\r\n",
    b"UNSUB 2\r\n",
    b"PING\r\n",
    b"CONNECT {\"echo\":false}\r\n",
    b"PUB $JS.x a 0\r\n\r\n",
];

/// With a mask of zeroes, so that damage to a payload shows in the commands.
const FRAMES: &[&[u8]] = &[
    b"\x82\x8c\0\0\0\0PUB a 1\r\nx\r\n",
    b"\x01\xfe\0\x02\0\0\0\0PI",
    b"\x80\xff\0\0\0\0\0\0\0\x04\0\0\0\0NG\r\n",
    b"\x89\x82\x01\x02\x03\x04hi",
    b"\x8a\x80\0\0\0\0",
];

fn dotted(tokens: &'static [&'static str]) -> impl Strategy<Value = String> {
    prop::collection::vec(select(tokens), 1..4).prop_map(|tokens| tokens.join("."))
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn damaged_input_harms_nobody_else_however_it_is_cut_up(
        fragments in prop::collection::vec(select(FRAGMENTS), 1..40),
        damage in prop::collection::vec((any::<usize>(), select(&b"\0\r\n .*>19\xff"[..])), 0..4),
    ) {
        let mut data = fragments.concat();
        for (at, byte) in damage {
            data.insert(at % data.len(), byte);
        }
        fuzz(&data);
    }

    #[test]
    fn damaged_frames_harm_nobody_else_however_they_are_cut_up(
        frames in prop::collection::vec(select(FRAMES), 1..20),
        damage in prop::collection::vec(any::<(usize, u8)>(), 0..4),
    ) {
        let mut data = frames.concat();
        for (at, byte) in damage {
            let len = data.len();
            data[at % len] = byte;
        }
        fuzz(&data);
    }

    #[test]
    fn the_quick_check_of_a_subject_agrees_with_the_rules(text in "[a.*> é\r\x7f]{0,6}") {
        let bytes = text.as_bytes();
        prop_assert_eq!(text::is_subject(bytes), text::is_word(bytes) && subject::is_literal(bytes));
    }

    #[test]
    fn a_key_is_visible_ascii(key in "[!-~]{0,20}", at: usize, byte: u8) {
        let mut key = key.into_bytes();
        key.insert(at % (key.len() + 1), byte);
        prop_assert_eq!(text::is_key(&key), byte.is_ascii_graphic());
    }

    #[test]
    fn the_index_finds_what_a_scan_finds_and_gives_its_memory_back(
        patterns in prop::collection::vec((dotted(&["a", "b", "*", ">"]), any::<bool>()), 0..40),
        subjects in prop::collection::vec(dotted(&["a", "b", "c"]), 10),
    ) {
        let mut index = Index::new();
        let patterns: Vec<_> = patterns.iter().filter(|it| text::is_pattern(it.0.as_bytes())).collect();
        let mut places: Vec<_> =
            patterns.iter().zip(0..).map(|(it, id)| index.insert(it.0.as_bytes(), id)).collect();
        let mut remove = |index: &mut Index, stays| {
            for id in (0..patterns.len()).filter(|id| patterns[*id].1 == stays) {
                assert_eq!(index.pattern(places[id]), patterns[id].0.as_bytes());
                if let Some(moved) = index.remove(places[id]) {
                    places[moved as usize] = places[id];
                }
            }
        };
        remove(&mut index, false);
        for subject in subjects.iter().map(String::as_bytes) {
            let mut found = Vec::new();
            index.find(subject, &mut found);
            found.sort_unstable();
            let scan = patterns.iter().zip(0..);
            let scan = scan.filter(|(it, _)| it.1 && subject::matches(it.0.as_bytes(), subject));
            prop_assert_eq!(found, scan.map(|(_, id)| id).collect::<Vec<_>>());
        }
        remove(&mut index, true);
        prop_assert_eq!(index.bytes(), 0);
    }
}
