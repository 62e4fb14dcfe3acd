use proptest::prelude::*;

use super::cursor::{Entry, MAX_LEN, seal};
use super::sketch::Sketch;
use super::*;
use crate::gossip::broadcast::route::mix;

fn cursor(places: Places) -> Cursor {
    let (issued_at, reach) = (Duration::from_secs(1 << 30), Duration::from_millis(1500));
    Cursor { lanes: 8, pattern: 7, issuer: NodeId([9; 16]), issued_at, reach, places }
}

fn listed() -> Cursor {
    let idle = Duration::from_secs(3);
    let entry = Entry {
        stream: u64::MAX,
        lane: 7,
        number: 1 << 40,
        idle,
        is_hearsay: true,
        is_relevant: false,
    };
    cursor(Places::Listed(vec![entry, Entry { stream: 1, is_relevant: true, ..entry }]))
}

#[test]
fn a_cursor_of_version_1_reads_as_it_did_and_no_damage_goes_unnoticed() {
    let text = listed().write();
    assert_eq!(
        text,
        "AQgHAAAACQkJCQkJCQkJCQkJCQkJCYCAgICgH9wLAEf__________4CAgICAIAPHAQAAAAAAAACAgICAgCADF3ehfKkV"
    );
    assert_eq!(Cursor::read(format!(" {text}\r\n").as_bytes()), Ok(listed()));
    for at in 0..text.len() {
        let mut changed = text.clone().into_bytes();
        changed[at] = if changed[at] == b'A' { b'B' } else { b'A' };
        assert_eq!(Cursor::read(&changed), Err(CursorError::Damaged));
        assert_eq!(Cursor::read(&text.as_bytes()[..at]), Err(CursorError::Damaged));
    }
    assert_eq!(Cursor::read(&vec![b'A'; MAX_LEN + 1]), Err(CursorError::Oversized));
    assert_eq!(Cursor::read(seal(vec![2, 0]).as_bytes()), Err(CursorError::LaterRelease));
}

#[test]
fn a_sketch_of_ten_thousand_streams_is_under_4_kib_and_corrects_two_hundred() {
    let truth = Vec::from_iter((0..10_000).map(|it| (mix(it), 1000 + mix(!it) % 5000)));
    let sketch = Sketch::of(260, truth.iter().copied());
    let text = cursor(Places::Sketched(sketch.clone())).write();
    assert!(text.len() < 4096, "{}", text.len());
    assert_eq!(Cursor::read(text.as_bytes()).unwrap().places, Places::Sketched(sketch.clone()));

    let guess = |wrong: usize| {
        let mut guesses = truth.clone();
        guesses[..wrong]
            .iter_mut()
            .for_each(|(stream, number)| *number = *number + *stream % 9 * 2 - 9);
        guesses
    };
    let numbers = Vec::from_iter(truth.iter().map(|(_, number)| *number as u32));
    assert_eq!(sketch.correct(&guess(200)), Some(numbers));
    assert_eq!(sketch.correct(&guess(400)), None);
    assert_eq!(sketch.correct(&truth[1..]), None);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_cursor_causes_a_panic(tail in prop::collection::vec(prop_oneof![0..3u8, any::<u8>()], 0..120)) {
        if let Ok(Cursor { places: Places::Sketched(sketch), .. }) = Cursor::read(seal([vec![1], tail].concat()).as_bytes()) {
            prop_assert!(sketch.correct(&[(1, 2)]).is_none_or(|numbers| numbers.len() == 1));
        }
    }
}
