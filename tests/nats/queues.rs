//! Queue groups across shards, relays and clusters, while workers and relays come and go.

use std::io::Write;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::thread;

use crate::support::nats::{Delivery, Reply};
use crate::support::{Client, KeyFile, Node, Signal, alone, cluster, wait_until};

/// A client that has joined a group, under sid 100.
fn worker(node: &Node, pattern: &str, group: &str) -> Client {
    let mut client = node.client();
    client.send(format!("SUB {pattern} {group} 100\r\n"));
    client.flush();
    client
}

fn jobs(subject: &str, numbers: std::ops::Range<usize>) -> String {
    numbers.map(|number| format!("PUB {subject} 8\r\n{number:08}\r\n")).collect()
}

fn number(job: &Delivery) -> usize {
    str::from_utf8(&job.payload).unwrap().parse().unwrap()
}

/// Waits until the workers together have had `count` jobs, and returns the numbers that each had.
#[track_caller]
fn collect(workers: &mut [Client], count: usize) -> Vec<Vec<usize>> {
    let mut had = vec![Vec::new(); workers.len()];
    wait_until("all jobs to be done", || {
        for (worker, had) in workers.iter_mut().zip(&mut had) {
            had.extend(worker.drain().iter().map(number));
        }
        had.iter().map(Vec::len).sum::<usize>() >= count
    });
    had
}

#[track_caller]
fn assert_each_once(had: &[Vec<usize>], numbers: std::ops::Range<usize>) {
    let mut all = had.concat();
    all.sort_unstable();
    assert!(all.iter().copied().eq(numbers.clone()), "{} jobs for {numbers:?}", all.len());
}

/// Waits until each node's shards know of so many patterns.
fn wait_known(nodes: &[&Node], patterns: usize, shards: usize) {
    let knows = |node: &&Node| node.metric("bruit_interest_patterns") == (patterns * shards) as f64;
    wait_until("word of the workers to spread", || nodes.iter().all(knows));
}

#[test]
fn members_share_evenly_and_in_order_and_other_groups_and_plain_subscribers_get_everything() {
    let nodes = cluster(3, &["--shards=2"]);
    let mut workers = Vec::from_iter([0, 1, 1, 2, 2].map(|at| worker(&nodes[at], "job.*", "a")));
    workers.push(worker(&nodes[2], "job.>", "a"));
    let (mut other, mut plain) = ([worker(&nodes[1], ">", "b")], [nodes[2].client()]);
    plain[0].subscribe("job.x");
    wait_known(&[&nodes[0]], 7, 2);
    nodes[0].client().send(jobs("job.x", 0..6000));
    let had = collect(&mut workers, 6000);
    assert_each_once(&had, 0..6000);
    assert!(had.iter().all(|had| had.is_sorted() && (950..1050).contains(&had.len())));
    for all in [&mut other, &mut plain] {
        assert!(collect(all, 6000).concat().into_iter().eq(0..6000));
    }
}

#[test]
fn a_job_that_follows_a_confirmed_subscription_at_once_is_done_once() {
    let nodes = cluster(3, &["--shards=2"]);
    let mut publisher = nodes[0].client();
    let mut workers = [0, 1, 2].map(|at| nodes[at].client());
    for round in 0..300 {
        let present = &mut workers[round % 3..];
        for worker in present.iter_mut() {
            worker.send(format!("SUB job.{round} g{round} {round}\r\n"));
        }
        present[0].flush();
        publisher.send(jobs(&format!("job.{round}"), 5 * round..5 * round + 5));
    }
    assert_each_once(&collect(&mut workers, 1500), 0..1500);
}

#[test]
fn jobs_beyond_a_members_limit_go_to_another_and_a_key_counts_once() {
    let nodes = cluster(3, &["--shards=2"]);
    let mut workers = [1, 2, 2].map(|at| worker(&nodes[at], "job", "a"));
    for (worker, limit) in workers.iter_mut().zip([3, 7]) {
        worker.send(format!("UNSUB 100 {limit}\r\n"));
        worker.flush();
    }
    let mut plain = [nodes[1].client()];
    plain[0].subscribe("job");
    let keyed = |number| {
        format!("HPUB job 33 41\r\nNATS/1.0\r\nNats-Msg-Id: {number:06}\r\n\r\n{number:08}\r\n")
    };
    let mut publishers = [0, 1].map(|at| nodes[at].client());
    publishers[0].send(String::from_iter((0..500).map(keyed)));
    let had = collect(&mut workers, 500);
    assert_each_once(&had, 0..500);
    assert_eq!([had[0].len(), had[1].len()], [3, 7]);
    assert_each_once(&collect(&mut plain, 500), 0..500);

    let mut workers = [worker(&nodes[0], "job", "b"), worker(&nodes[2], "job", "b")];
    wait_known(&[&nodes[0], &nodes[1]], 3, 2);
    for publisher in &mut publishers {
        publisher.send(String::from_iter((500..1500).map(keyed)));
    }
    assert_each_once(&collect(&mut workers, 1000), 500..1500);
}

#[test]
fn the_publishers_cluster_is_preferred_and_another_takes_over_within_its_filter() {
    let key = KeyFile::generate();
    let key = format!("--gateway-key-file={}", key.path());
    let home = Node::start(&["--shards=1", "--cluster=home", &key]);
    let gateway = format!("--gateway={}", home.address("listen"));
    let away = Node::start(&["--shards=1", "--cluster=away", "--import=job.in", &key, &gateway]);
    let mut workers = [worker(&home, "job.*", "a"), worker(&away, "job.*", "a")];
    wait_known(&[&home, &away], 2, 1);
    home.client().send(jobs("job.in", 0..100));
    away.client().send(jobs("job.in", 100..200));
    assert_eq!(collect(&mut workers, 200), [Vec::from_iter(0..100), Vec::from_iter(100..200)]);

    workers[0].send("UNSUB 100\r\n");
    workers[0].flush();
    let mut publisher = super::requests::requester(&home);
    publisher.send(jobs("job.in", 200..300) + "PUB job.out inbox.1 0\r\n\r\n");
    assert_eq!(collect(&mut workers, 100), [Vec::new(), Vec::from_iter(200..300)]);
    super::requests::expect_503(&mut publisher, "inbox.1");
}

#[test]
fn jobs_for_a_relay_that_crashed_are_announced_with_their_group_and_close_nobody() {
    let _turn = alone();
    let mut nodes = cluster(3, &["--shards=1"]);
    let (mut survivor, _doomed) = ([worker(&nodes[1], "job", "a")], worker(&nodes[2], "job", "a"));
    let (mut publisher, mut watcher) = (nodes[0].client(), nodes[1].client());
    watcher.subscribe("$BRUIT.gap");
    wait_known(&[&nodes[0]], 2, 1);
    nodes[2].signal(Signal::SIGKILL);
    nodes[2].wait_exit();
    publisher.send(jobs("job", 0..1000));
    let notice: serde_json::Value = serde_json::from_slice(&watcher.receive().payload).unwrap();
    let missed = notice["missed"].as_u64().unwrap() as usize;
    assert_eq!((&notice["queue"], &notice["subjects"][0]), (&"a".into(), &"job".into()));
    assert_eq!(collect(&mut survivor, 1000 - missed)[0].len(), 1000 - missed);
    assert_eq!(nodes[0].metric("bruit_interest_lost_jobs_total"), missed as f64);
    publisher.send(jobs("job", 1000..1100));
    assert_each_once(&collect(&mut survivor, 100), 1000..1100);
}

#[test]
fn churn_and_crowds_of_subscriptions_cost_the_cluster_little() {
    let nodes = cluster(2, &["--shards=2"]);
    let mut client = nodes[0].client();
    client.send(String::from_iter(
        (0..50_000).map(|it| format!("SUB a.{it} {it}\r\nUNSUB {}\r\n", it / 2)),
    ));
    client.flush();
    assert_eq!(nodes[0].metric("bruit_interest_entries_total"), 0.0);

    let start = std::time::Instant::now();
    client.send(String::from_iter(
        (0..50_000).map(|it| format!("SUB b.{it} g{it} x\r\nUNSUB x\r\n")),
    ));
    client.flush();
    let entries = nodes[0].metric("bruit_interest_entries_total");
    assert!(entries <= 102.0 + 500.0 * start.elapsed().as_secs_f64(), "{entries}");

    let name = "g".repeat(1000);
    client.send(String::from_iter((0..1200).map(|it| format!("SUB c.{it} {name} c{it}\r\n"))));
    assert!(
        matches!(client.read(), Reply::Line(it) if it.ends_with("maximum queue groups exceeded'"))
    );
    nodes[1].client().send(jobs("c.0", 0..1));
    let job = std::iter::repeat_with(|| client.read()).find(|it| !matches!(it, Reply::Line(_)));
    assert!(matches!(job, Some(Reply::Message(job)) if job.sid == "c0"));
}

/// Which jobs are done, and how often.
struct Tally {
    times: Vec<AtomicU8>,
    total: AtomicUsize,
    is_over: AtomicBool,
}

impl Tally {
    /// Works until it is told to stop or is closed. After `quota` jobs it drains, as clients do.
    /// Returns how many it has done.
    fn work(&self, mut worker: Client, quota: usize) -> usize {
        let mut done = 0;
        loop {
            match worker.read() {
                Reply::Message(job) if job.sid == "100" => {
                    self.times[number(&job)].fetch_add(1, Relaxed);
                    self.total.fetch_add(1, Relaxed);
                    done += 1;
                    if done == quota {
                        // Its relay may have closed it, and what came before that is still to be read.
                        let _ = worker.stream().write_all(b"UNSUB 100\r\nPING\r\n");
                    }
                }
                Reply::Line(line) if line.starts_with("INFO") => {}
                _ => return done,
            }
        }
    }
}

/// Twenty steady workers on two relays, five there that keep draining and returning, and five on a
/// third relay that keeps being stopped and replaced.
fn churn(count: usize) {
    let _turn = alone();
    let flags = ["--shards=2", "--client-lame-duck=10ms"];
    let nodes = cluster(2, &flags);
    let times = Vec::from_iter((0..count).map(|_| AtomicU8::new(0)));
    let tally = &Tally { times, total: 0.into(), is_over: false.into() };
    let join = |node: &Node| {
        let mut client = node.client();
        client.send("SUB stop 1\r\nSUB job work 100\r\nPING\r\n");
        while client.read() != Reply::Line("PONG".to_owned()) {}
        client
    };
    let steady = Vec::from_iter((0..20).map(|at| join(&nodes[at % 2])));
    wait_known(&[&nodes[0], &nodes[1]], 4, 2);
    let (drains, restarts) = (&AtomicUsize::new(0), &AtomicUsize::new(0));
    let (nodes, join) = (&nodes, &|node: &Node| {
        let mut client = node.client();
        client.send("SUB stop 1\r\nSUB job work 100\r\n");
        client
    });
    let shares = thread::scope(|scope| {
        let work = |worker| scope.spawn(move || tally.work(worker, usize::MAX));
        let steady = Vec::from_iter(steady.into_iter().map(work));
        let fickle = Vec::from_iter((0..5).map(|at| {
            scope.spawn(move || {
                while !tally.is_over.load(Relaxed) {
                    tally.work(join(&nodes[at % 2]), 100 << at);
                    drains.fetch_add(1, Relaxed);
                }
            })
        }));
        scope.spawn(move || {
            while !tally.is_over.load(Relaxed) {
                let mut relay = nodes[0].join(&flags);
                relay.wait_ready();
                let workers = Vec::from_iter((0..5).map(|_| work(join(&relay))));
                wait_until("the new relay to get jobs", || {
                    relay.metric("bruit_interest_jobs_total") > 500.0 || tally.is_over.load(Relaxed)
                });
                relay.signal(Signal::SIGTERM);
                assert!(relay.wait_exit().success());
                workers.into_iter().for_each(|worker| _ = worker.join().unwrap());
                restarts.fetch_add(1, Relaxed);
            }
        });
        let mut publishers = [0, 1].map(|at| nodes[at].client());
        let mut patience = (std::time::Instant::now(), 0);
        for (batch, first) in (0..count).step_by(1000).enumerate() {
            publishers[batch % 2].send(jobs("job", first..first + 1000));
            // It goes slowly until the third relay has been stopped twice, and keeps little ahead.
            let pause = if restarts.load(Relaxed) < 2 { 20 } else { 0 };
            thread::sleep(std::time::Duration::from_millis(pause));
            let ahead = if first + 1000 == count { 0 } else { 50_000 };
            while tally.total.load(Relaxed) + ahead < first + 1000
                && patience.0.elapsed().as_secs() < 20
            {
                if patience.1 != tally.total.load(Relaxed) {
                    patience = (std::time::Instant::now(), tally.total.load(Relaxed));
                }
                thread::sleep(std::time::Duration::from_millis(1));
            }
        }
        tally.is_over.store(true, Relaxed);
        wait_until("the workers to stop", || {
            publishers[0].publish("stop", "");
            fickle.iter().all(|it| it.is_finished()) && steady.iter().all(|it| it.is_finished())
        });
        Vec::from_iter(steady.into_iter().map(|worker| worker.join().unwrap()))
    });
    let [lost, repeated] = [0..1, 2..u8::MAX]
        .map(|times| tally.times.iter().filter(|it| times.contains(&it.load(Relaxed))).count());
    let (least, most) = (*shares.iter().min().unwrap(), *shares.iter().max().unwrap());
    println!(
        "{count} jobs, {lost} lost, {repeated} repeated, shares {least} to {most}, {drains:?} workers drained, {restarts:?} relays stopped"
    );
    assert_eq!((lost, repeated), (0, 0));
    assert!(most * 10 <= least * 11);
    nodes.iter().for_each(|node| assert_eq!(node.metric("bruit_interest_lost_jobs_total"), 0.0));
}

#[test]
fn each_job_is_done_once_while_workers_and_relays_drain_and_join() {
    churn(150_000);
}

#[test]
#[ignore = "takes a minute without optimisation"]
fn ten_million_jobs_are_each_done_once() {
    churn(10_000_000);
}
