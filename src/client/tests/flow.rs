//! Back-pressure: from the cluster, and from subscribers that are slow or stuck.

use super::*;
use crate::settings::Size;

const STEP: Duration = Duration::from_millis(1);
const PAYLOAD: usize = 1000;
/// The length of the `MSG` for each publication.
const DELIVERY: usize = PAYLOAD + "MSG a 1 1000\r\n\r\n".len();

/// A publisher, a subscriber that keeps up, and one that reads as it is told.
struct Race {
    rig: Rig,
    publisher: StreamId,
    quick: StreamId,
    slow: StreamId,
    read_by_quick: usize,
    read_by_slow: usize,
    paused_steps: usize,
}

impl Race {
    fn new() -> Self {
        let config = Config {
            client_max_pending: Size::mib(2),
            client_stall_rate: Size::mib(1),
            ..Config::default()
        };
        let mut rig = Rig::new(&config, Access::default());
        let [publisher, quick, slow] = ["", "SUB a 1\r\n", "SUB a 1\r\n"].map(|it| rig.client(it));
        Self { rig, publisher, quick, slow, read_by_quick: 0, read_by_slow: 0, paused_steps: 0 }
    }

    /// For `steps` milliseconds, offers and reads this many messages in each.
    fn run(&mut self, steps: usize, offered: usize, read: usize) {
        let burst = format!("PUB a {PAYLOAD}\r\n{}\r\n", "x".repeat(PAYLOAD)).repeat(offered);
        for _ in 0..steps {
            if self.rig.is_paused(self.publisher) {
                self.paused_steps += 1;
            } else {
                self.rig.send(self.publisher, burst.as_bytes());
            }
            let read = if self.rig.is_closed(self.slow) { 0 } else { read };
            let queue = &mut self.rig.host.wires[self.slow.index()].queue;
            self.read_by_slow += queue.drain(..queue.len().min(read * DELIVERY)).len();
            self.read_by_quick += self.rig.take(self.quick).len();
            self.rig.wait(STEP);
        }
    }

    fn published_bytes(&self) -> usize {
        self.rig.server.tally().traffic.published_messages as usize * DELIVERY
    }

    fn assert_only_the_slow_one_was_cut_off(&mut self) {
        self.run(2, 0, 0);
        let messages = self.rig.read(self.slow);
        assert!(self.rig.is_closed(self.slow) && !messages.contains("-ERR"));
        let received = self.read_by_slow + messages.len();
        assert_eq!(received % DELIVERY, 0, "it is cut off between two messages");
        assert_eq!(self.read_by_quick, self.published_bytes());
        let tally = self.rig.server.tally();
        let reached = (received + self.read_by_quick) / DELIVERY;
        assert_eq!(tally.traffic.delivered_messages, reached as u64 + tally.drops.slow_consumer);
        assert_eq!(self.rig.server.load().pending_bytes, 0);
    }
}

#[test]
fn a_stuck_subscriber_is_cut_off_without_the_publisher_ever_waiting() {
    let mut race = Race::new();
    race.run(1500, 2, 0);
    race.assert_only_the_slow_one_was_cut_off();
    assert_eq!(race.paused_steps, 0);
}

#[test]
fn at_any_rate_a_stuck_subscriber_costs_at_most_the_stall_time_once() {
    let mut race = Race::new();
    race.run(300, 100, 0);
    race.assert_only_the_slow_one_was_cut_off();
    assert!((1..=250).contains(&race.paused_steps), "{}", race.paused_steps);
}

#[test]
fn a_slower_subscriber_that_delays_no_other_sets_the_pace_and_survives_a_hiccup() {
    let mut race = Race::new();
    race.rig.send(race.quick, b"UNSUB 1\r\n");
    race.run(400, 50, 5);
    race.run(200, 50, 0);
    race.run(400, 50, 5);
    race.run(50, 0, 100);
    assert!(!race.rig.is_closed(race.slow));
    assert!(race.published_bytes() > 4 << 20);
    assert_eq!(race.read_by_slow, race.published_bytes());
}

#[test]
fn a_subscriber_that_is_slower_now_and_then_is_waited_for() {
    let mut race = Race::new();
    for _ in 0..3 {
        race.run(200, 50, 5);
        race.run(100, 0, 100);
        race.rig.wait(Duration::from_secs(1));
    }
    assert!(race.paused_steps > 300 && !race.rig.is_closed(race.slow));
    assert_eq!([race.read_by_slow, race.read_by_quick], [race.published_bytes(); 2]);
}

#[test]
fn a_subscriber_that_stays_slower_delays_the_others_for_the_stall_time_and_is_cut_off() {
    let mut race = Race::new();
    race.run(600, 50, 12);
    race.assert_only_the_slow_one_was_cut_off();
    assert!(race.paused_steps <= 280, "{}", race.paused_steps);
}

#[test]
fn a_subscriber_that_only_trickles_cannot_keep_the_publisher_waiting() {
    let mut race = Race::new();
    for _ in 0..50 {
        race.run(1, 20, 1);
        race.run(9, 20, 0);
    }
    race.assert_only_the_slow_one_was_cut_off();
    assert!(race.paused_steps < 280, "{}", race.paused_steps);
}

#[test]
fn many_stuck_subscribers_together_stay_within_the_total() {
    let config = Config { client_total_pending: Size::mib(4), ..Config::default() };
    let mut rig = Rig::new(&config, Access::default());
    (0..50).for_each(|_| _ = rig.client("SUB a 1\r\n"));
    let healthy = rig.client("SUB a 1\r\n");
    let publication = format!("PUB a 20000\r\n{}\r\n", "x".repeat(20_000));
    for _ in 0..300 {
        assert!(rig.ask(healthy, &publication).starts_with("MSG a 1 20000"));
        assert!(rig.server.load().pending_bytes < 5 << 20);
    }
    assert_eq!(rig.server.tally().closes.slow_consumer, 50);
}

#[test]
fn a_busy_cluster_pauses_publishers_in_turn_and_pong_waits_for_what_came_before() {
    let mut rig = Rig::open();
    let reader = rig.connect("CONNECT {\"verbose\":false}\r\nSUB * 1\r\n");
    rig.host.room = 0;
    let keyed = |key| hpub("b", &format!("NATS/1.0\r\nNats-Msg-Id: {key}\r\n\r\n"), key);
    let first = rig.client("PUB a 1\r\n1\r\nPUB a 1\r\n2\r\nPING\r\nPU");
    let second = rig.client(&format!("{}{}PING\r\n", keyed("3"), keyed("4")));
    assert!(rig.is_paused(first) && rig.is_paused(second));
    assert_eq!(rig.read(first) + &rig.read(second), "");
    for _ in 0..4 {
        rig.host.room = 1;
        rig.turn();
    }
    let payloads: String = rig.read(reader).lines().skip(1).step_by(2).collect();
    assert!(["1324", "3142"].contains(&&*payloads), "{payloads}");
    assert!(!rig.is_paused(first) && !rig.is_paused(second));
    assert_eq!(rig.read(first) + &rig.read(second), "PONG\r\nPONG\r\n");
}
