//! The binary behind an upstream with a real node's habits: it is back at the head within 5 s.

use std::time::{Duration, Instant};

use bruit::dlt::forge::Forge;
use bruit::dlt::wire::BlockId;
use tempfile::TempDir;

use crate::live::{Live, ledger, wait_forward};
use crate::strict::Strict;
use crate::support::{Node, Signal, wait_until};
use crate::world::{extend, extend_large, forge};

struct Rig {
    forge: Forge,
    upstream: Live,
    relay: Node,
    flags: [String; 3],
    _data_dir: TempDir,
}

impl Rig {
    fn start() -> Self {
        let (mut forge, data_dir) = (forge(), tempfile::tempdir().unwrap());
        let blocks = extend(&mut forge, 300);
        let (upstream, address) = Live::listen(Strict::holding(&blocks).started_from_snapshot());
        let flags = [
            "--dlt=127.0.0.1:0".to_owned(),
            format!("--dlt-seed={address}"),
            format!("--data-dir={}", data_dir.path().display()),
        ];
        let relay = Node::start(&flags.each_ref().map(String::as_str));
        wait_forward(&relay, forge.head);
        Self { forge, upstream, relay, flags, _data_dir: data_dir }
    }

    fn produce(&self, blocks: &[Vec<u8>]) {
        blocks.iter().for_each(|block| self.upstream.node().produce(block));
    }

    /// Restarts the relay, which misses `blocks`.
    fn restart(&mut self, blocks: &[Vec<u8>]) {
        self.relay.signal(Signal::SIGTERM);
        self.relay.wait_exit();
        blocks.iter().for_each(|block| _ = self.upstream.node().learn(block));
        self.relay = Node::start(&self.flags.each_ref().map(String::as_str));
    }

    /// Has the upstream get ahead, and begin a snapshot before the relay can ask for what it lacks.
    fn swallow_a_request(&mut self) {
        let mut upstream = self.upstream.node();
        extend(&mut self.forge, 5).iter().for_each(|block| _ = upstream.learn(block));
        upstream.produce(&self.forge.quick_block(&[]));
        upstream.heard.clear();
        upstream.begin_snapshot();
        drop(upstream);
        wait_until("a request", || !self.upstream.node().heard(5115).is_empty());
    }

    #[track_caller]
    fn assert_reaches(&self, head: BlockId) {
        let start = Instant::now();
        wait_forward(&self.relay, head);
        let taken = start.elapsed();
        println!("{}: at the head after {taken:?}", std::thread::current().name().unwrap_or(""));
        assert!(taken < Duration::from_secs(5), "it took {taken:?}");
        assert_eq!(self.upstream.node().offences, [""; 0]);
    }
}

#[test]
fn after_its_upstream_dials_it() {
    let mut rig = Rig::start();
    rig.upstream.dial_back(rig.relay.address("dlt"));
    let blocks = extend(&mut rig.forge, 3);
    rig.produce(&blocks);
    rig.assert_reaches(rig.forge.head);
}

#[test]
fn after_a_short_stop() {
    let mut rig = Rig::start();
    let missed = extend(&mut rig.forge, 3);
    rig.restart(&missed);
    rig.assert_reaches(rig.forge.head);
}

#[test]
fn after_stopping_on_a_dead_branch() {
    let mut rig = Rig::start();
    let mut loser = rig.forge.rival("ben");
    rig.upstream.node().held_lib = Some(300);
    extend(&mut loser, 15).iter().for_each(|block| rig.upstream.node().push(block));
    wait_forward(&rig.relay, loser.head);
    let winners = extend(&mut rig.forge, 23);
    rig.restart(&winners);
    rig.assert_reaches(rig.forge.head);
}

#[test]
fn after_missing_large_blocks() {
    let mut rig = Rig::start();
    rig.upstream.node().held_lib = Some(290);
    let missed = extend_large(&mut rig.forge, 52);
    rig.restart(&missed);
    rig.assert_reaches(rig.forge.head);
}

#[test]
fn after_its_upstream_leaves_a_fork_and_can_serve_the_winner() {
    let mut rig = Rig::start();
    let mut loser = rig.forge.rival("ben");
    rig.produce(&extend(&mut loser, 3));
    wait_forward(&rig.relay, loser.head);
    let winners = extend(&mut rig.forge, 18);
    rig.upstream.node().heard.clear();
    rig.produce(&winners[..17]);
    wait_until("the relay to ask twice", || rig.upstream.node().heard(5115).len() >= 2);
    rig.produce(&winners[17..]);
    rig.assert_reaches(rig.forge.head);
}

#[test]
fn a_relay_that_cannot_get_back_is_not_ready_and_follows_the_irreversible_block_when_it_can() {
    let mut rig = Rig::start();
    rig.swallow_a_request();
    wait_until("the relay to stall", || {
        rig.relay.get("/readyz") == (503, "ledger stalled\n".to_owned())
    });
    let gauges = ["stalled", "forward", "blocks_behind"]
        .map(|it| rig.relay.metric(&format!("bruit_dlt_{it}")));
    assert_eq!((gauges, ledger(&rig.relay).stalled), ([1.0, 0.0, 6.0], true));

    let meanwhile = extend(&mut rig.forge, 1);
    rig.produce(&meanwhile);
    rig.upstream.node().end_snapshot();
    rig.assert_reaches(rig.forge.head);
    assert!(rig.relay.is_ready());
    wait_until("the irreversible block to follow", || ledger(&rig.relay).lib == 307 - 15);
}

#[test]
fn after_a_snapshot_that_ends_with_a_hello_or_without() {
    let mut rig = Rig::start();
    for says_hello in [true, false] {
        rig.swallow_a_request();
        let meanwhile = extend(&mut rig.forge, usize::from(!says_hello));
        rig.produce(&meanwhile);
        rig.upstream.node().end_snapshot();
        rig.assert_reaches(rig.forge.head);
    }
}
