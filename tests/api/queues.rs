//! Queue groups and requests of embedded nodes.

use bruit::{Error, Event, Message, Node, RequestError, Subscription};

use crate::support::{PATIENCE, wait_until};
use crate::{config, expect_numbers, joining, next, number, publish_numbers, ready};

fn take_waiting(worker: &mut Subscription, done: &mut Vec<u64>) {
    while let Ok(event) = worker.try_recv() {
        if let Event::Message { message, .. } = event {
            done.push(number(message));
        }
    }
}

#[test]
fn members_on_two_nodes_share_the_jobs_and_one_that_drains_leaves_none_undone() {
    let first = ready(config(2));
    let second = ready(joining(&first, 2));
    let join = |node: &Node| node.queue_subscribe("jobs.*", "workers").unwrap();
    let (mut workers, mut leaver) = ([&first, &first, &second].map(join), join(&second));
    let mut plain = second.subscribe("jobs.>").unwrap();
    let mut publisher = first.publisher().unwrap();
    let mut done = Vec::new();
    std::thread::scope(|scope| {
        let mut end = 0;
        wait_until("the member on the second node to get jobs", || {
            publish_numbers(&mut publisher, "jobs.a", end..end + 100, 8);
            end += 100;
            take_waiting(&mut leaver, &mut done);
            !done.is_empty()
        });
        scope.spawn(move || publish_numbers(&mut publisher, "jobs.a", end..end + 50_000, 8));
        done.push(next(&mut leaver, |_, message| number(message)));
        leaver.drain();
        while let Some(event) = leaver.recv() {
            if let Event::Message { message, .. } = event {
                done.push(number(message));
            }
        }
        wait_until("all jobs to be done", || {
            workers.iter_mut().for_each(|worker| take_waiting(worker, &mut done));
            done.len() as u64 >= end + 50_000
        });
        done.sort_unstable();
        assert!(done.iter().copied().eq(0..end + 50_000));
        expect_numbers(&mut plain, 0..end + 50_000);
    });
    assert!(matches!(first.queue_subscribe("jobs", "two words"), Err(Error::BadQueueName(_))));
}

#[test]
fn the_jobs_of_a_node_that_starts_publishes_and_stops_are_done_in_order() {
    let home = ready(config(2));
    let mut worker = home.queue_subscribe("jobs", "workers").unwrap();
    for round in 0..3 {
        let visitor = Node::start(joining(&home, 2)).unwrap();
        let numbers = 1000 * round..1000 * (round + 1);
        publish_numbers(&mut visitor.publisher().unwrap(), "jobs", numbers.clone(), 8);
        assert!(visitor.shutdown(PATIENCE));
        expect_numbers(&mut worker, numbers);
    }
}

#[test]
fn a_request_fails_at_once_until_a_member_on_another_node_hears_it() {
    let first = ready(config(2));
    let second = ready(joining(&first, 1));
    let mut requester = first.requester().unwrap();
    let request = Message::new("ask", b"");
    assert!(matches!(requester.request(request, PATIENCE), Err(RequestError::NoResponders)));
    let mut worker = second.queue_subscribe("ask", "workers").unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let inbox = next(&mut worker, |_, request| request.reply_str().unwrap().to_owned());
            second.publisher().unwrap().publish(Message::new(&inbox, b"here")).unwrap();
        });
        assert_eq!(requester.request(request, PATIENCE).unwrap().payload(), b"here");
    });
}
