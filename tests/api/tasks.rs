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
