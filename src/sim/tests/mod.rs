//! Promises of the protocols, each tested on virtual time.

mod broadcast;
mod flow;
mod gateways;
mod handshakes;
mod links;
mod members;
mod membership;
mod promise;
mod resume;
mod retained;
mod wan;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use proptest::prelude::*;

use super::world::World;
use super::{Conditions, Scenario, fuzz, run_case, run_job_case};
use crate::gossip::{Config, Event, LaneCounters, LaneStatus, Mode};

const SUBJECT: &str = "a";

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// One sent datagram: from, to, and its bytes.
type Captured = (usize, usize, Vec<u8>);

impl World {
    /// A world that keeps events, with no nodes yet.
    fn observed() -> Self {
        let mut world = Self::new(1);
        world.events = Some(Vec::new());
        world
    }

    /// Nodes that have joined through the first and settled.
    fn cluster(nodes: usize, config: &Config) -> Self {
        let mut world = Self::observed();
        world.launch(0, nodes, config);
        world.run_for(secs(5));
        assert!(world.is_whole() && world.is_symmetric());
        world.events = Some(Vec::new());
        world
    }

    /// Node 0 is linked to node 1 alone, and so are all the others.
    fn star(leaves: usize, config: &Config) -> Self {
        let mut world = Self::observed();
        let leaf = Config { active_view: 1, ..config.clone() };
        for index in 0..=leaves {
            world.add(
                0,
                if index == 1 { config } else { &leaf },
                if index == 1 { &[] } else { &[1] },
            );
        }
        (0..=leaves).for_each(|index| world.start(index));
        world.run_for(secs(2));
        assert_eq!(world.view(1).count(), leaves);
        world
    }

    /// Starts a cluster's nodes, and returns the first, which is their seed.
    fn launch(&mut self, cluster: usize, nodes: usize, config: &Config) -> usize {
        let seed = self.hosts.len();
        for _ in 0..nodes {
            let host = self.add(cluster, config, &[seed]);
            self.start(host);
        }
        seed
    }

    /// Offers `rate` messages a second for `duration`, and returns how many were accepted.
    fn offer(&mut self, host: usize, rate: u64, len: usize, duration: Duration) -> u64 {
        self.offer_on(host..host + 1, rate, len, duration)
    }

    /// The same on each of several hosts at once.
    fn offer_on(&mut self, hosts: Range<usize>, rate: u64, len: usize, duration: Duration) -> u64 {
        let (mut offered, mut accepted) = (0, 0);
        for step in 1..=duration.as_millis() as u64 {
            while offered < rate * step / 1000 {
                offered += 1;
                for host in hosts.clone() {
                    accepted += u64::from(self.publish(host, SUBJECT, len).is_ok());
                }
            }
            self.run_for(millis(1));
        }
        accepted
    }

    fn capture(&mut self) -> Rc<RefCell<Vec<Captured>>> {
        let captured = Rc::new(RefCell::new(Vec::new()));
        let sink = captured.clone();
        self.tap = Some(Box::new(move |from, to, bytes| {
            sink.borrow_mut().push((from, to, bytes.to_vec()));
            true
        }));
        captured
    }

    fn counters(&self, host: usize) -> &LaneCounters {
        self.hosts[host].lane.as_ref().unwrap().counters()
    }

    fn status(&mut self, host: usize) -> LaneStatus {
        self.with_lane(host, |lane, now| lane.status(now)).unwrap()
    }

    fn count_events(&self, is_wanted: impl Fn(usize, &Event) -> bool) -> usize {
        self.events.iter().flatten().filter(|(host, event)| is_wanted(*host, event)).count()
    }

    fn downs(&self) -> usize {
        self.count_events(|_, event| matches!(event, Event::Down(..)))
    }

    fn refusal(&self, at: usize) -> String {
        let mut reasons = self.events.iter().flatten().filter_map(|(host, event)| match event {
            Event::Refused { reason, .. } if *host == at => Some(reason.clone()),
            _ => None,
        });
        reasons.next_back().unwrap_or_default()
    }

    /// Asserts that every counted message has reached every node, with no promise broken.
    #[track_caller]
    fn assert_complete(&self) {
        assert_eq!((self.verdict(), self.delivered_fraction()), (Ok(()), 1.0));
    }
}

fn scenario() -> Scenario {
    Scenario {
        seed: 7,
        nodes: 60,
        clusters: 1,
        backbone: 0,
        gateways: 2,
        conditions: Conditions::default(),
        bandwidth: None,
        broadcast: Mode::Tree,
        publishers: 5,
        rate: 40.0,
        payload: 64,
        duration: secs(5),
        crash: 0.0,
        restart: 0.0,
        pause: 0.0,
        partition: Duration::ZERO,
        is_one_way: false,
    }
}

#[test]
fn a_run_replays_exactly_from_its_seed() {
    let conditions = Conditions { loss: 0.05, reordering: 0.05, ..Conditions::default() };
    let run = |seed| {
        format!(
            "{:?}",
            Scenario { seed, nodes: 30, crash: 0.3, conditions: conditions.clone(), ..scenario() }
                .run(&mut |_| {})
        )
    };
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

fn run_cases(seeds: impl IntoIterator<Item = u64>) {
    for seed in seeds {
        assert_eq!(run_case(seed), Ok(()), "replay with: bruit sim --chaos 1 --rng-seed {seed}");
    }
}

#[test]
fn random_faults_break_no_promise() {
    run_cases(0..100);
}

#[test]
fn further_random_faults_break_no_promise() {
    run_cases(100..200);
}

#[test]
fn random_cases_do_each_job_once_and_give_no_false_503() {
    for seed in 0..100 {
        assert_eq!(
            run_job_case(seed),
            Ok(()),
            "replay with: bruit sim --chaos 1 --rng-seed {seed}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, ..crate::seeded() })]

    #[test]
    fn bytes_from_a_stranger_change_nothing(data in prop::collection::vec(prop_oneof![0..9u8, any::<u8>()], 0..2000)) {
        fuzz::link(&data);
    }

    #[test]
    fn no_frame_from_a_neighbour_causes_a_panic(data in prop::collection::vec(prop_oneof![0..24u8, any::<u8>()], 0..2000)) {
        fuzz::frames(&data);
    }

    #[test]
    fn nor_does_its_word_on_shared_state(data in prop::collection::vec(prop_oneof![0..24u8, any::<u8>()], 0..2000)) {
        fuzz::shared_state(&data);
    }

    #[test]
    fn nor_does_a_forged_cursor(data in prop::collection::vec(prop_oneof![0..48u8, any::<u8>()], 0..60)) {
        fuzz::cursor(&data);
    }
}
