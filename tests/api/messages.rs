use std::thread;

use bruit::{Error, PublishError};

use super::*;
use crate::support::Client;

#[test]
fn every_field_and_the_origin_reach_subscribers_on_every_shard_of_every_node() {
    let first = ready(config(2));
    let second = ready(joining(&first, 3));
    let nodes = [&first, &first, &second, &second, &second];
    let mut subscriptions = nodes.map(|node| node.subscribe("orders.*").unwrap());
    let sent = Message {
        reply: b"inbox.1",
        headers: b"NATS/1.0\r\nColour: red\r\n\r\n",
        ..Message::new("orders.new", b"a kettle").with_key(b"\0\xff")
    };
    let mut publisher = second.publisher().unwrap();
    publisher
        .publish_batch(&[Message::new("orders.new.eu", b""), Message::new("other", b""), sent])
        .unwrap();
    for subscription in &mut subscriptions {
        next(subscription, |origin, message| assert_eq!((origin, message), (second.id(), sent)));
    }
}

#[test]
fn each_publishers_order_holds_across_shards_and_nodes() {
    const EACH: u64 = 50_000;
    let first = ready(config(3));
    let second = ready(joining(&first, 2));
    let subscriptions =
        [&first, &first, &second, &second].map(|node| node.subscribe("from.*").unwrap());
    thread::scope(|scope| {
        for (index, node) in [&first, &first, &first, &second].into_iter().enumerate() {
            let mut publisher = node.publisher().unwrap();
            scope.spawn(move || {
                publish_numbers(&mut publisher, &format!("from.{index}"), 0..EACH, 64)
            });
        }
        for mut subscription in subscriptions {
            scope.spawn(move || {
                let mut expected = [0; 4];
                while expected != [EACH; 4] {
                    next(&mut subscription, |_, message| {
                        let expected = &mut expected[usize::from(message.subject[5] - b'0')];
                        assert_eq!(number(message), *expected);
                        *expected += 1;
                    });
                }
            });
        }
    });
}

#[test]
fn every_size_up_to_the_limit_arrives_and_one_byte_more_is_refused() {
    const LIMIT: usize = 1 << 20;
    let first = ready(config(2));
    let second = ready(joining(&first, 1));
    let mut subscriptions = [&first, &first, &second].map(|node| node.subscribe("blob").unwrap());
    let bytes: Vec<u8> = (0..=LIMIT).map(|index| (index % 251) as u8).collect();
    let mut publisher = first.publisher().unwrap();
    let refusal = publisher.publish(Message::new("blob", &bytes));
    assert_eq!(refusal, Err(PublishError::TooLarge { limit: LIMIT }));
    let sizes = [0, 1, 1199, 1473, 65_535, 65_536, LIMIT, LIMIT, 2];
    publisher.publish_batch(&sizes.map(|size| Message::new("blob", &bytes[..size]))).unwrap();
    for subscription in &mut subscriptions {
        for size in sizes {
            assert!(next(subscription, |_, message| message.payload == &bytes[..size]), "{size}");
        }
    }
}

#[test]
fn a_malformed_message_is_refused_with_its_whole_batch() {
    let node = ready(config(1));
    let mut subscription = node.subscribe(">").unwrap();
    let mut publisher = node.publisher().unwrap();
    let (good, long) = (Message::new("good", b"refused"), "x".repeat(1025));
    let subjects = ["", "a b", "a..b", "a.*", ">", "a\r\nPING", &long];
    let subjects = subjects.map(|subject| (Message::new(subject, b""), PublishError::BadSubject));
    for (bad, error) in subjects.into_iter().chain([
        (Message::new("$BRUIT.gap", b""), PublishError::ReservedSubject),
        (Message { reply: b"a b", ..good }, PublishError::BadSubject),
        (good.with_key(long.as_bytes()), PublishError::KeyTooLong),
        (Message { headers: b"Colour: red", ..good }, PublishError::BadHeaders),
    ]) {
        assert_eq!(publisher.try_publish(bad), Err(error), "{bad:?}");
        assert_eq!(publisher.publish_batch(&[good, bad]), Err(error), "{bad:?}");
    }
    publisher.publish(Message::new("good", b"accepted")).unwrap();
    assert_eq!(next_text(&mut subscription), "accepted");
    for pattern in ["", "a.>.b", "a b", "a."] {
        assert!(matches!(node.subscribe(pattern), Err(Error::BadPattern(_))), "{pattern}");
    }
}

#[test]
fn dropping_one_subscription_leaves_the_others_alone() {
    let node = ready(config(1));
    let mut publisher = node.publisher().unwrap();
    let mut subscriptions: Vec<_> = (0..5).map(|_| node.subscribe("news").unwrap()).collect();
    for round in 0..4 {
        subscriptions.remove(0);
        publish_numbers(&mut publisher, "news", round..round + 1, 8);
        subscriptions.iter_mut().for_each(|each| expect_numbers(each, round..round + 1));
    }
}

#[test]
fn nats_clients_and_the_rust_api_hear_each_other_once() {
    let mut config = config(2);
    config.client.client = Some(config.node.listen);
    let node = ready(config);
    let connect =
        || Client::connect(std::net::TcpStream::connect(node.addresses().client.unwrap()).unwrap());
    let mut clients = [connect(), connect()];
    let mut subscriptions = [(); 2].map(|()| node.subscribe("chat").unwrap());
    for client in &mut clients {
        client.subscribe("chat");
        client.flush();
    }
    let mut publisher = node.publisher().unwrap();
    for text in ["from NATS", "from Rust", "from NATS"] {
        match text {
            "from NATS" => clients[0].publish("chat", text),
            _ => publisher.publish(Message::new("chat", text.as_bytes())).unwrap(),
        }
        assert!(subscriptions.iter_mut().all(|each| next_text(each) == text));
        assert!(clients.iter_mut().all(|each| each.receive().payload == text.as_bytes()));
    }
}

#[test]
fn what_was_flushed_arrives_with_consecutive_positions() {
    let first = ready(config(1));
    let second = ready(joining(&first, 1));
    let mut subscription = first.subscribe("ticks").unwrap();
    let mut publisher = second.publisher().unwrap();
    assert_eq!(publisher.flush(Duration::ZERO), Ok(()));
    publish_numbers(&mut publisher, "ticks", 0..5000, 64);
    assert_eq!(publisher.flush(PATIENCE), Ok(()));
    publish_numbers(&mut publisher, "other", 0..1, 64);
    publish_numbers(&mut publisher, "ticks", 5001..5002, 64);
    let mut start = None;
    for expected in (0..5000).chain([5001]) {
        expect_numbers(&mut subscription, expected..expected + 1);
        let position = subscription.position().unwrap();
        let start = *start.get_or_insert(position);
        assert_eq!((position.stream, position.number), (start.stream, start.number + expected));
    }
}

#[test]
fn subscriptions_read_one_copy_of_a_large_message_in_its_place() {
    let node = ready(config(1));
    let mut subscriptions = [(); 3].map(|()| node.subscribe("blob").unwrap());
    let mut publisher = node.publisher().unwrap();
    for (number, size) in (0..).zip([64, 1 << 20, 64]) {
        publish_numbers(&mut publisher, "blob", number..number + 1, size);
    }
    let places = subscriptions.each_mut().map(|subscription| {
        expect_numbers(subscription, 0..1);
        next(subscription, |_, message| (number(message), message.payload.as_ptr()))
    });
    assert_eq!(places, [(1, places[0].1); 3]);
    subscriptions.iter_mut().for_each(|subscription| expect_numbers(subscription, 2..3));
}
