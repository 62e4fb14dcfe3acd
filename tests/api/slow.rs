use std::thread;

use bruit::PublishError;

use super::*;

/// Checks that messages and gaps together cover `0..total` in order. Returns how many were missed.
fn account_for(subscription: &mut Subscription, publisher: NodeId, total: u64) -> u64 {
    let (mut expected, mut missed) = (0, 0);
    while expected < total {
        match subscription.recv_timeout(PATIENCE).expect("a message or a gap") {
            Event::Message { message, .. } => {
                assert_eq!(number(message), expected);
                expected += 1;
            }
            Event::Gap(gap) => {
                assert_eq!(gap.origin, Some(publisher));
                expected += gap.missed.unwrap();
                missed += gap.missed.unwrap();
            }
            _ => {}
        }
    }
    assert_eq!(expected, total);
    missed
}

#[test]
fn a_stuck_subscriber_gets_an_exact_gap_and_the_others_get_everything() {
    const TOTAL: u64 = 100_000;
    let node = ready(config(2));
    let mut stuck = [(); 2].map(|()| node.subscribe_with_buffer("ticks", 64 << 10).unwrap());
    let mut healthy = [(); 2].map(|()| node.subscribe("ticks").unwrap());
    let mut publisher = node.publisher().unwrap();
    publish_numbers(&mut publisher, "ticks", 0..TOTAL, 64);
    healthy.iter_mut().for_each(|each| expect_numbers(each, 0..TOTAL));
    // Nothing more is published, and the gap must still come.
    let missed = stuck.each_mut().map(|each| account_for(each, node.id(), TOTAL));
    assert!(missed.iter().all(|missed| *missed > TOTAL * 9 / 10), "{missed:?}");
    assert_eq!(count(&node, "slow_subscriber"), missed.iter().sum::<u64>());

    publish_numbers(&mut publisher, "ticks", 0..10, 64);
    stuck.iter_mut().for_each(|each| expect_numbers(each, 0..10));
}

#[test]
fn a_subscriber_that_keeps_pausing_can_account_for_every_message() {
    const TOTAL: u64 = 200_000;
    let node = ready(config(2));
    let subscriptions = [(); 2].map(|()| node.subscribe_with_buffer("ticks", 100_000).unwrap());
    let (id, mut publisher) = (node.id(), node.publisher().unwrap());
    thread::scope(|scope| {
        for mut subscription in subscriptions {
            scope.spawn(move || {
                thread::sleep(2 * SHORT);
                account_for(&mut subscription, id, TOTAL)
            });
        }
        publish_numbers(&mut publisher, "ticks", 0..TOTAL, 64);
    });
}

#[test]
fn a_message_larger_than_the_buffer_is_delivered_and_so_is_the_next() {
    let node = ready(config(1));
    let mut subscription = node.subscribe_with_buffer("blob", 0).unwrap();
    let mut publisher = node.publisher().unwrap();
    publish_numbers(&mut publisher, "blob", 0..1, 1 << 20);
    thread::sleep(2 * SHORT);
    expect_numbers(&mut subscription, 0..1);
    node.report(PATIENCE).unwrap();
    publish_numbers(&mut publisher, "blob", 1..2, 1 << 20);
    expect_numbers(&mut subscription, 1..2);
}

#[test]
fn a_publisher_is_held_back_until_its_node_has_joined_and_loses_nothing() {
    let seed = ready(config(1));
    let mut subscription = seed.subscribe("early").unwrap();
    let (open, gate) = crossbeam::channel::bounded::<()>(0);
    let mut config = config(1);
    config.node.seed.push("seed.test:1".into());
    config.gossip.join_wait = PATIENCE;
    let address = seed.addresses().listen;
    let node = Node::builder(config)
        .resolver(move |_| gate.recv().map_or(Ok(vec![address]), |()| unreachable!()));
    let node = node.start().unwrap();
    let mut publisher = node.publisher().unwrap();
    let mut accepted = 0u64;
    loop {
        let payload = [accepted.to_le_bytes(); 128].concat();
        match publisher.try_publish(Message::new("early", &payload)) {
            Ok(()) => accepted += 1,
            Err(error) => break assert_eq!(error, PublishError::Busy),
        }
        assert!(accepted < 10_000, "the queue has no cap");
    }
    assert_eq!(publisher.flush(SHORT), Err(PublishError::TimedOut));
    drop(open);
    assert_eq!(publisher.flush(PATIENCE), Ok(()));
    publish_numbers(&mut publisher, "early", accepted..accepted + 5000, 1024);
    expect_numbers(&mut subscription, 0..accepted + 5000);
}
