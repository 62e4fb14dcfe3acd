use std::pin::pin;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, TryRecvError};
use std::task::{Context, Wake, Waker};

use super::*;

struct Notify(usize, mpsc::Sender<usize>);

impl Wake for Notify {
    fn wake(self: Arc<Self>) {
        let _ = self.1.send(self.0);
    }
}

/// Runs tasks on one thread, and polls each only when it has been woken.
fn run_all(tasks: Vec<Box<dyn Future<Output = ()> + Send + '_>>) {
    let (sender, woken) = mpsc::channel();
    let mut tasks: Vec<_> = tasks.into_iter().map(|task| Some(Box::into_pin(task))).collect();
    (0..tasks.len()).for_each(|index| sender.send(index).unwrap());
    while tasks.iter().any(Option::is_some) {
        let index = woken.recv_timeout(PATIENCE).expect("a wake-up");
        let waker = Arc::new(Notify(index, sender.clone())).into();
        tasks[index]
            .take_if(|task| task.as_mut().poll(&mut Context::from_waker(&waker)).is_ready());
    }
}

#[test]
fn one_thread_can_publish_and_subscribe_as_two_tasks() {
    const TOTAL: u64 = 20_000;
    let first = ready(config(1));
    let second = ready(joining(&first, 2));
    let mut subscription = second.subscribe("ticks").unwrap();
    let mut publisher = first.publisher().unwrap();
    let publish = async move {
        for number in 0..TOTAL {
            let payload = [number.to_le_bytes(); 128].concat();
            publisher.publish_async(Message::new("ticks", &payload)).await.unwrap();
        }
    };
    let subscribe = async move {
        let mut expected = 0;
        while expected < TOTAL {
            if let Event::Message { message, .. } = subscription.recv_async().await.unwrap() {
                assert_eq!(number(message), expected);
                expected += 1;
            }
        }
    };
    run_all(vec![Box::new(publish), Box::new(subscribe)]);
}

#[test]
fn a_cancelled_receive_loses_nothing_and_a_panicking_waker_stops_no_shard() {
    struct Panic(mpsc::Sender<()>);
    impl Wake for Panic {
        fn wake(self: Arc<Self>) {
            self.0.send(()).unwrap();
            panic!("this waker is meant to panic");
        }
    }
    let node = ready(config(1));
    let mut subscription = node.subscribe("news").unwrap();
    assert_eq!(subscription.try_recv(), Err(TryRecvError::Empty));
    assert_eq!(subscription.recv_timeout(Duration::from_millis(1)), Err(RecvTimeoutError::Timeout));
    let (sender, woken) = mpsc::channel();
    let waker: Waker = Arc::new(Panic(sender)).into();
    assert!(pin!(subscription.recv_async()).poll(&mut Context::from_waker(&waker)).is_pending());
    let mut publisher = node.publisher().unwrap();
    publish_numbers(&mut publisher, "news", 0..1, 8);
    woken.recv_timeout(PATIENCE).unwrap();
    publish_numbers(&mut publisher, "news", 1..2, 8);
    expect_numbers(&mut subscription, 0..2);
}

#[test]
fn a_subscription_is_a_stream_whose_task_can_answer_requests() {
    let node = ready(config(2));
    let (mut requests, mut publisher) =
        (node.subscribe("greet").unwrap(), node.publisher().unwrap());
    let headers = bruit::header_block([("Name", "José"), ("Nats-Msg-Id", "7")]).unwrap();
    let request = Message::new("greet", b"").with_headers(&headers);
    assert!(matches!(
        node.request(Message::new("void", b""), PATIENCE),
        Err(bruit::RequestError::NoResponders)
    ));
    let _silent = node.subscribe("silent").unwrap();
    assert!(matches!(
        node.request(Message::new("silent", b""), SHORT),
        Err(bruit::RequestError::TimedOut)
    ));
    let mut requester = node.requester().unwrap();
    let ask = async move {
        for _ in 0..2 {
            assert_eq!(
                requester.request_async(request).await.unwrap().payload(),
                "José".as_bytes()
            );
        }
    };
    let answer = async move {
        for _ in 0..2 {
            let next = |cx: &mut Context<'_>| {
                futures_core::Stream::poll_next(std::pin::Pin::new(&mut requests), cx)
            };
            let event = std::future::poll_fn(next).await;
            let Some(bruit::OwnedEvent::Message { message, .. }) = event else {
                panic!("{event:?}")
            };
            let request = message.as_message();
            assert_eq!(request.subject_str(), "greet");
            let (inbox, name) = (request.reply_str().unwrap(), request.header("name").unwrap());
            let answer = Message::new(inbox, name.as_bytes()).with_headers(request.headers);
            publisher.publish_async(answer).await.unwrap();
        }
    };
    run_all(vec![Box::new(ask), Box::new(answer)]);
}
