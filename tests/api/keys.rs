use std::thread;

use super::*;

#[test]
fn two_relays_that_publish_the_same_million_keyed_messages_give_each_subscriber_one_million() {
    const MILLION: u64 = 1_000_000;
    let first = ready(config(2));
    let second = ready(joining(&first, 1));
    let third = ready(joining(&first, 2));
    let subscribe = |node: &Node| node.subscribe_with_buffer("events", 256 << 20).unwrap();
    let subscriptions = [&first, &second, &third].map(subscribe);
    thread::scope(|scope| {
        for node in [&first, &second] {
            let mut publisher = node.publisher().unwrap();
            scope.spawn(move || {
                for start in (0..MILLION).step_by(1000) {
                    let ids: Vec<_> = (start..start + 1000).map(u64::to_le_bytes).collect();
                    let batch: Vec<_> =
                        ids.iter().map(|id| Message::new("events", id).with_key(id)).collect();
                    publisher.publish_batch(&batch).unwrap();
                }
                publisher.publish(Message::new("events", b"")).unwrap();
            });
        }
        for mut subscription in subscriptions {
            scope.spawn(move || {
                let (mut copies, mut ends) = (vec![0; MILLION as usize], 0);
                while ends < 2 {
                    next(&mut subscription, |_, message| match message.payload {
                        [] => ends += 1,
                        _ => copies[number(message) as usize] += 1,
                    });
                }
                assert_eq!(copies.iter().position(|copies| *copies != 1), None);
            });
        }
    });
    assert_eq!(count(&third, "shard_early_key_evictions"), 0);
}

#[test]
fn a_key_is_scoped_by_its_subject_and_shared_by_all_shards() {
    let node = ready(config(2));
    let mut subscription = node.subscribe(">").unwrap();
    let mut publishers = [(); 2].map(|()| node.publisher().unwrap());
    publishers[0].publish(Message::new("a", b"first").with_key(b"1")).unwrap();
    assert_eq!(next_text(&mut subscription), "first");
    let headers = b"NATS/1.0\r\nNats-Msg-Id: 1\r\n\r\n";
    let batch = [
        Message::new("a", b"repeat").with_key(b"1"),
        Message { headers, ..Message::new("a", b"repeat, by its header") },
        Message::new("b", b"another subject").with_key(b"1"),
    ];
    publishers[1].publish_batch(&batch).unwrap();
    assert_eq!(next_text(&mut subscription), "another subject");
    assert_eq!(count(&node, "repeated_key_at_publish"), 2);
}

#[test]
fn a_repeat_from_a_peer_is_cut_out_of_its_run() {
    let first = ready(config(1));
    let mut subscription = first.subscribe(">").unwrap();
    first.publisher().unwrap().publish(Message::new("a", b"first").with_key(b"1")).unwrap();
    assert_eq!(next_text(&mut subscription), "first");
    // It has no subscriber, so it notes no key that it relays.
    let second = ready(joining(&first, 1));
    let batch = [
        Message::new("a", b"repeat").with_key(b"1"),
        Message::new("a", b"plain"),
        Message::new("a", b"new").with_key(b"2"),
    ];
    second.publisher().unwrap().publish_batch(&batch).unwrap();
    for expected in &batch[1..] {
        next(&mut subscription, |_, message| assert_eq!(message, *expected));
    }
    assert_eq!(count(&first, "repeated_key_at_delivery"), 1);
}

#[test]
fn keys_beyond_the_memory_budget_are_forgotten_early_and_counted() {
    let mut config = config(1);
    config.node.dedup_keys = 1024;
    config.node.memory_budget = Some(bruit::settings::Size::kib(256));
    let node = ready(config);
    let mut publisher = node.publisher().unwrap();
    for id in (0..20_000).map(u64::to_le_bytes) {
        publisher.publish(Message::new("a", b"").with_key(&id)).unwrap();
    }
    wait_until("evictions are counted", || {
        count(&node, "shard_early_key_evictions") >= 20_000 - 4 * 4096
    });
}

#[test]
fn a_small_table_grows_to_keep_its_window_and_with_no_window_every_repeat_passes() {
    for (window, copies) in [("2m", 1), ("off", 2)] {
        let mut config = config(1);
        config.node.dedup_keys = 1024;
        config.node.dedup_window = bruit::settings::Value::parse(window).unwrap();
        let node = ready(config);
        let (mut subscription, mut publisher) =
            (node.subscribe("a").unwrap(), node.publisher().unwrap());
        for id in (0..10_000).chain(0..10_001).map(u64::to_le_bytes) {
            publisher.publish(Message::new("a", &id).with_key(&id)).unwrap();
        }
        (0..copies).for_each(|_| expect_numbers(&mut subscription, 0..10_000));
        expect_numbers(&mut subscription, 10_000..10_001);
    }
}
