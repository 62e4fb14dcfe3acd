use bruit::Builder;

use super::*;

/// A publisher and a listener whose only path to each other is the node that `middle` makes.
fn chain(middle: impl FnOnce(Builder) -> Builder) -> [Node; 3] {
    let middle = middle(Node::builder(config(2))).start().unwrap();
    let [source, sink] = [(); 2].map(|()| {
        let mut config = joining(&middle, 1);
        config.gossip.active_view = 1;
        ready(config)
    });
    wait_until("both ends are linked to the middle alone", || {
        [&source, &sink].iter().all(|end| {
            let report = end.report(PATIENCE).unwrap();
            report
                .lanes()
                .iter()
                .all(|lane| lane.links.iter().map(|link| link.peer.id).eq([middle.id()]))
        })
    });
    [source, middle, sink]
}

#[test]
fn what_the_hook_refuses_or_panics_on_is_neither_delivered_nor_forwarded() {
    let [source, middle, sink] = chain(|builder| {
        builder.validate(|_, message| {
            assert_ne!(message.payload, b"panic", "this hook is meant to panic");
            message.payload != b"bad"
        })
    });
    let mut subscriptions = [&middle, &sink].map(|node| node.subscribe("blocks").unwrap());
    let texts = ["bad", "one", "panic", "bad", "two"];
    source
        .publisher()
        .unwrap()
        .publish_batch(&texts.map(|text| Message::new("blocks", text.as_bytes())))
        .unwrap();
    for subscription in &mut subscriptions {
        assert_eq!([next_text(subscription), next_text(subscription)], ["one", "two"]);
    }
    assert!(middle.is_ready());
}

#[test]
fn a_hook_that_blocks_stops_no_shard_and_loses_nothing() {
    let (open, gate) = crossbeam::channel::bounded::<()>(0);
    let (enter, entered) = crossbeam::channel::unbounded();
    let [source, middle, sink] = chain(|builder| {
        builder.validate(move |origin, _| enter.send(origin).is_ok() && gate.recv().is_err())
    });
    let mut subscription = sink.subscribe(">").unwrap();
    publish_numbers(&mut source.publisher().unwrap(), "held", 0..1000, 64);
    assert_eq!(entered.recv_timeout(PATIENCE), Ok(source.id()));
    for _ in 0..2 {
        middle.publisher().unwrap().publish(Message::new("own", b"still alive")).unwrap();
        assert_eq!(next_text(&mut subscription), "still alive");
    }
    drop(open);
    expect_numbers(&mut subscription, 0..1000);
}
