use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use bruit::config::Size;
use bruit::{MemberEvent, MemberState, PublishError};

use super::*;

/// Writes rising numbers to each of `subjects` in turn, until told to stop.
fn write_on(node: &Node, subjects: &[String], is_done: &AtomicBool) {
    let mut publisher = node.publisher().unwrap();
    for number in (0u64..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
        let payload = number.to_le_bytes();
        subjects.iter().for_each(|it| publisher.publish(Message::retained(it, &payload)).unwrap());
        publisher.flush(PATIENCE).unwrap();
    }
}

#[test]
fn a_subscription_goes_from_values_to_messages_with_nothing_missed_or_repeated() {
    let near = Node::start(config(2)).unwrap();
    let (far, is_done) = (ready(joining(&near, 2)), AtomicBool::new(false));
    let subjects = |writer: usize| Vec::from_iter((0..40).map(|it| format!("a.{writer}.{it}")));
    std::thread::scope(|scope| {
        for (writer, node) in [&near, &near, &far, &far].into_iter().enumerate() {
            let is_done = &is_done;
            scope.spawn(move || write_on(node, &subjects(writer), is_done));
        }
        let reader = scope.spawn(|| {
            for _ in 0..100 {
                let (mut subscription, mut last) =
                    (near.subscribe("a.>").unwrap(), BTreeMap::new());
                let mut moved = 0;
                while last.len() < 160 || moved < 500 {
                    next(&mut subscription, |_, message| {
                        if let Some(before) = last.insert(message.subject.to_vec(), number(message))
                        {
                            assert_eq!(
                                (number(message), message.is_from_store()),
                                (before + 1, false)
                            );
                            moved += 1;
                        }
                    });
                }
            }
        });
        let outcome = reader.join();
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn with_writers_on_every_shard_each_subscriber_ends_on_the_value_that_all_nodes_hold() {
    let near = Node::start(config(2)).unwrap();
    let far = ready(joining(&near, 2));
    let mut subscriptions = [&near, &near, &far, &far].map(|node| node.subscribe("a").unwrap());
    let mut publishers = [&near, &near, &far, &far].map(|node| node.publisher().unwrap());
    for round in 0..200u8 {
        for (writer, publisher) in (0..).zip(&mut publishers) {
            publisher.publish(Message::retained("a", &[round, writer])).unwrap();
        }
        publishers.iter_mut().for_each(|publisher| publisher.flush(PATIENCE).unwrap());
        wait_until("the nodes agree", || near.retained("a") == far.retained("a"));
        let value = near.retained("a").unwrap();
        for subscription in &mut subscriptions {
            while !next(subscription, |_, message| {
                assert_eq!(message.payload[0], round, "a value came after a later one");
                message.payload == value.payload()
            }) {}
        }
    }
}

#[test]
fn values_of_many_times_the_buffer_all_come_and_a_full_store_is_told_at_the_flush() {
    let mut config = config(1);
    config.state.retained_bytes = Size::mib(4);
    let node = Node::start(config).unwrap();
    let mut publisher = node.publisher().unwrap();
    for number in 0..5000 {
        publisher.publish(Message::retained(&format!("a.{number}"), &[1; 1000])).unwrap();
    }
    assert_eq!(publisher.flush(PATIENCE), Err(PublishError::StoreFull));
    publisher.publish(Message::retained("a.0", b"")).unwrap();
    assert_eq!(publisher.flush(PATIENCE), Ok(()));
    let held = 5000 - 1 - count(&node, "refused");
    assert!(held > 3000 && node.retained("a.0").is_none());
    let mut subscription = node.subscribe_with_buffer("a.*", 64 << 10).unwrap();
    for _ in 0..held {
        assert!(next(&mut subscription, |origin, it| origin == node.id() && it.is_from_store()));
    }
    assert!(subscription.recv_timeout(SHORT).is_err());
}

#[test]
fn the_hook_sees_values_that_come_by_reconciliation() {
    let first = Node::start(config(1)).unwrap();
    let mut publisher = first.publisher().unwrap();
    for number in 0..100 {
        let payload: &[u8] = if number % 2 == 0 { b"good" } else { b"bad" };
        publisher.publish(Message::retained(&format!("a.{number}"), payload)).unwrap();
    }
    publisher.flush(PATIENCE).unwrap();
    std::thread::sleep(SHORT);
    let picky =
        Node::builder(joining(&first, 2)).validate(|_, it| it.payload != b"bad").start().unwrap();
    let mut subscription = picky.subscribe(">").unwrap();
    (0..50).for_each(|_| assert_eq!(next_text(&mut subscription), "good"));
    assert!((0..100).all(|it| picky.retained(&format!("a.{it}")).is_some() == (it % 2 == 0)));
}

#[test]
fn a_program_lists_members_and_hears_of_them() {
    let first = Node::start(config(2)).unwrap();
    let mut changes = first.subscribe("$BRUIT.member.>").unwrap();
    let mut config = joining(&first, 1);
    (config.state.name, config.state.tag) = (Some("second".into()), vec!["role=db".into()]);
    let second = Node::start(config).unwrap();
    let (event, member) = next(&mut changes, |_, message| message.member_event().unwrap());
    assert_eq!((event, member.id, &*member.tags["role"]), (MemberEvent::Join, second.id(), "db"));
    wait_until("the lists agree", || first.members().unwrap() == second.members().unwrap());
    assert!(first.members().unwrap().contains(&member));
    drop(second);
    let (event, member) = next(&mut changes, |_, message| message.member_event().unwrap());
    assert_eq!((event, member.state), (MemberEvent::Leave, MemberState::Left));
}
