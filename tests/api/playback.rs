//! Playbacks: from a time, and from a cursor at another node.

use std::time::Duration;

use bruit::{Config, CursorError, Error, Event, Message, Node, Playback, Start};

fn take(playback: &mut Playback, count: u32) -> Vec<u32> {
    let next = |_| match playback.recv_timeout(Duration::from_secs(60)).unwrap() {
        Event::Message { message, .. } => {
            u32::from_le_bytes(*message.payload.first_chunk().unwrap())
        }
        other => panic!("{other:?}"),
    };
    (0..count).map(next).collect()
}

#[test]
fn a_cursor_stands_for_the_very_next_message_at_any_node_and_the_end_is_told() {
    let first = Node::start(Config::ephemeral()).unwrap();
    let mut publisher = first.publisher().unwrap();
    for number in 0..3000u32 {
        let payload = number.to_le_bytes().repeat(if number % 500 == 7 { 20_000 } else { 1 });
        publisher.publish(Message::new("n", &payload)).unwrap();
    }
    let mut playback = first.playback("n", Start::Since(Duration::from_secs(60))).unwrap();
    assert!(take(&mut playback, 1007).into_iter().eq(0..1007));
    let cursor = playback.cursor().unwrap();

    let mut config = Config::ephemeral();
    config.node.seed.push(first.addresses().listen.into());
    let second = Node::start(config).unwrap();
    let refusal = second.playback("m", Start::Cursor(&cursor)).unwrap_err();
    assert!(matches!(refusal, Error::Cursor(CursorError::OtherSubject)));
    let mut playback = second.playback("n", Start::Cursor(&cursor)).unwrap();
    assert!(take(&mut playback, 1993).into_iter().eq(1007..3000));

    std::thread::scope(|scope| {
        let reader = scope.spawn(move || playback.recv().is_none());
        second.shutdown(Duration::from_secs(5));
        assert!(reader.join().unwrap());
    });
}

#[test]
fn a_cursor_from_the_first_moment_of_a_node_brings_no_gap() {
    for _ in 0..100 {
        let node = Node::start(Config::ephemeral()).unwrap();
        let cursor = node.playback("n", Start::Now).unwrap().cursor().unwrap();
        node.publisher().unwrap().publish(Message::new("n", &7u32.to_le_bytes())).unwrap();
        assert_eq!(take(&mut node.playback("n", Start::Cursor(&cursor)).unwrap(), 1), [7]);
    }
}
