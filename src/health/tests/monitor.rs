//! A monitor against scripted peers, on virtual time.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{at, ms};
use crate::health::record::Record;
use crate::health::{Action, Config, Direction, Monitor, Peer, State};
use crate::time::Tick;

const STEP: u64 = 50;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Up,
    Down,
    /// Sends nothing, but later answers what it was sent.
    Starved,
}

struct Remote {
    peer: Peer,
    mode: Mode,
    next_beat: u64,
    last_packet: u64,
    /// Probes on their way: when the answer arrives, the id, and the peer's stamp.
    answers: Vec<(u64, u32, u64)>,
}

/// Times are in milliseconds.
struct World {
    monitor: Monitor,
    remotes: Vec<Remote>,
    now: u64,
    beat: u64,
    delays: (u64, u64),
    loss: f64,
    scalar: bool,
    log: Vec<(u64, Peer, Action)>,
    rng: SmallRng,
}

impl World {
    fn new(config: &Config, peers: usize) -> Self {
        let mut monitor = Monitor::new(config, 7);
        let remote =
            |peer| Remote { peer, mode: Mode::Up, next_beat: 0, last_packet: 0, answers: vec![] };
        let remotes = (0..peers).map(|_| remote(monitor.add(Tick::ZERO))).collect();
        let (beat, rng) =
            (config.heartbeat_interval.as_millis() as u64, SmallRng::seed_from_u64(7));
        Self {
            monitor,
            remotes,
            now: 0,
            beat,
            delays: (1, 1),
            loss: 0.0,
            scalar: false,
            log: vec![],
            rng,
        }
    }

    fn lan(peers: usize) -> Self {
        let mut world = Self::new(&Config::default(), peers);
        world.run(20_000);
        world
    }

    fn run(&mut self, millis: u64) {
        for _ in 0..millis / STEP {
            self.now += STEP;
            self.receive();
            self.sweep();
        }
    }

    fn receive(&mut self) {
        for remote in self.remotes.iter_mut().filter(|remote| remote.mode == Mode::Up) {
            if self.now >= remote.next_beat {
                remote.next_beat = self.now + self.beat;
                if !self.rng.random_bool(self.loss) {
                    self.monitor.heartbeat(remote.peer, at(self.now));
                    remote.last_packet = self.now;
                }
            }
            for (arrives, id, stamp) in remote.answers.extract_if(.., |each| each.0 <= self.now) {
                let arrives = if arrives + STEP > self.now { arrives } else { self.now };
                self.monitor.answered(remote.peer, id, at(arrives), at(stamp), at(stamp));
                remote.last_packet = arrives;
            }
        }
    }

    fn sweep(&mut self) {
        let act = |peer: Peer, action| {
            self.log.push((self.now, peer, action));
            let remote = &mut self.remotes[peer.index()];
            if let Action::Probe { id } = action
                && remote.mode != Mode::Down
                && self.rng.random_bool((1.0 - self.loss).powi(2))
            {
                let stamp = self.now + self.delays.0;
                remote.answers.push((stamp + self.delays.1, id, stamp));
            }
        };
        if self.scalar {
            self.monitor.sweep_scalar(at(self.now), act);
        } else {
            self.monitor.sweep(at(self.now), act);
        }
    }

    fn set(&mut self, index: usize, mode: Mode) -> Peer {
        self.remotes[index].mode = mode;
        self.log.clear();
        self.remotes[index].peer
    }

    fn changes(&self) -> Vec<State> {
        let change = |(_, _, action): &(_, _, Action)| match action {
            Action::Changed(state) => Some(*state),
            _ => None,
        };
        self.log.iter().filter_map(change).collect()
    }

    fn probes(&self, peer: Peer) -> Vec<u64> {
        let probes = self.log.iter().filter(|each| matches!(each.2, Action::Probe { .. }));
        probes.filter(|each| each.1 == peer).map(|each| each.0).collect()
    }

    /// How long after its last packet the peer entered `state`.
    fn silence_until(&self, peer: Peer, state: State) -> u64 {
        let entry = self.log.iter().find(|each| (each.1, each.2) == (peer, Action::Changed(state)));
        entry.expect("it never entered that state").0 - self.remotes[peer.index()].last_packet
    }
}

#[test]
fn a_dead_peer_is_unresponsive_three_seconds_after_its_last_packet_near_or_far() {
    for one_way in [1, 40] {
        let mut world = World::new(&Config::default(), 5);
        world.delays = (one_way, one_way);
        world.run(60_000);
        assert_eq!(world.changes(), []);
        let peer = world.set(0, Mode::Down);
        world.run(5000);
        assert_eq!(world.changes(), [State::Suspect, State::Unresponsive]);
        assert!((3000..3300).contains(&world.silence_until(peer, State::Unresponsive)));
    }
}

#[test]
fn a_peer_further_than_the_probe_time_out_settles_as_alive() {
    let mut world = World::new(&Config::default(), 1);
    world.delays = (300, 300);
    world.run(30_000);
    assert!(!world.changes().contains(&State::Unresponsive));
    let peer = world.set(0, Mode::Up);
    world.run(120_000);
    assert_eq!((world.changes(), world.monitor.state(peer)), (vec![], State::Alive));
}

#[test]
fn peers_that_all_die_at_once_become_unresponsive_but_no_worse() {
    let mut world = World::lan(5);
    let peers = [0, 1, 2, 3, 4].map(|index| world.set(index, Mode::Down));
    world.run(600_000);
    for peer in peers {
        assert!(world.silence_until(peer, State::Unresponsive) < 3300);
        assert_eq!(world.monitor.state(peer), State::Unresponsive);
    }
}

#[test]
fn five_percent_loss_on_five_thousand_links_for_ten_minutes_evicts_nobody() {
    let mut world = World::new(&Config::default(), 5000);
    world.loss = 0.05;
    world.run(600_000);
    assert!(world.changes().contains(&State::Suspect));
    assert!(!world.changes().contains(&State::Unresponsive));
}

#[test]
fn a_starved_peer_is_kept_even_when_doubted_and_is_alive_again_soon() {
    for phase in (0..500).step_by(STEP as usize) {
        let mut world = World::lan(1);
        world.run(phase);
        let peer = world.set(0, Mode::Starved);
        world.monitor.doubt(peer, at(world.now));
        world.run(1500);
        world.remotes[0].mode = Mode::Up;
        world.run(3000);
        assert_eq!(world.changes(), [State::Suspect, State::Alive]);
    }
}

#[test]
fn a_node_that_stalls_for_ten_seconds_accuses_nobody_and_still_detects_a_death() {
    for reads_first in [true, false] {
        let mut world = World::lan(5);
        let peer = world.set(0, Mode::Up);
        world.monitor.doubt(peer, at(world.now));
        world.run(STEP);
        world.now += 8000;
        if !reads_first {
            world.sweep();
        }
        world.run(2000);
        world.now += 10_000;
        world.sweep();
        world.run(10_000);
        assert_eq!(world.changes(), []);
        assert_eq!(world.monitor.report(peer, at(world.now)).unwrap().rtt, Some(ms(2)));

        world.set(0, Mode::Down);
        world.run(3500);
        assert_eq!(world.monitor.state(peer), State::Unresponsive);
    }
}

#[test]
fn a_peer_that_sends_one_heartbeat_or_none_expires_after_eight_intervals() {
    for beats in [0, 1] {
        let mut world = World::new(&Config::default(), 1);
        let peer = world.set(0, Mode::Down);
        (0..beats).for_each(|_| world.monitor.heartbeat(peer, Tick::ZERO));
        world.run(5000);
        assert_eq!(world.silence_until(peer, State::Unresponsive), 4000);
    }
}

#[test]
fn a_perfectly_regular_peer_that_is_once_late_is_kept() {
    let mut world = World::lan(1);
    world.remotes[0].next_beat += 100;
    world.run(5000);
    assert_eq!(world.changes(), []);
}

#[test]
fn an_outage_does_not_slow_the_next_detection() {
    let mut world = World::lan(2);
    world.set(0, Mode::Down);
    world.run(100_000);
    world.set(0, Mode::Up);
    world.run(4000);
    assert_eq!(world.changes(), [State::Suspect, State::Alive]);
    let peer = world.set(0, Mode::Down);
    world.run(5000);
    assert!(world.silence_until(peer, State::Suspect) < 1500);
    assert!(world.silence_until(peer, State::Unresponsive) < 3300);
}

#[test]
fn other_traffic_keeps_a_peer_whose_heartbeats_and_answers_are_lost() {
    let mut world = World::lan(1);
    let peer = world.set(0, Mode::Down);
    for _ in 0..60 {
        world.monitor.heard(peer, at(world.now));
        world.run(1000);
    }
    assert_eq!(world.changes(), [State::Suspect]);
}

#[test]
fn a_healthy_peer_is_probed_rarely_but_at_once_on_a_hint() {
    let mut world = World::lan(1);
    let peer = world.set(0, Mode::Up);
    world.run(60_000);
    assert!((11..=13).contains(&world.probes(peer).len()));
    world.log.clear();
    (0..100).for_each(|_| world.monitor.doubt(peer, at(world.now)));
    world.run(STEP);
    assert_eq!(world.probes(peer), [world.now]);
    assert_eq!(world.changes(), []);
}

fn internet(peers: usize) -> World {
    let mut world = World::new(&Config { probe_jitter: 0.0, ..Config::internet() }, peers);
    world.run(60_000);
    world
}

#[test]
fn internet_probes_back_off_to_thirty_seconds_with_one_extra_at_the_third_miss() {
    let mut world = internet(2);
    let peer = world.set(0, Mode::Down);
    world.run(100_000);
    let probes = world.probes(peer);
    let offsets: Vec<_> = probes.iter().map(|sent| sent - probes[0]).collect();
    assert_eq!(offsets, [0, 2000, 6000, 6850, 14_000, 30_000, 60_000, 90_000]);
    assert!((33_000..34_100).contains(&world.silence_until(peer, State::Unresponsive)));
}

#[test]
fn a_sluggish_peer_is_probed_half_again_as_slowly_and_before_the_others() {
    let mut world = internet(2);
    let [quick, sluggish] = [0, 1].map(|index| world.set(index, Mode::Up));
    world.delays = (150, 150);
    world.run(60_000);
    let probes = world.probes(sluggish);
    assert_eq!(probes[probes.len() - 1] - probes[probes.len() - 2], 1500);

    world.remotes[1].mode = Mode::Starved;
    world.delays = (1, 1);
    world.run(10_000);
    world.log.clear();
    world.now += 60_000;
    world.sweep();
    assert_eq!(world.log.iter().map(|each| each.1).collect::<Vec<_>>(), [sluggish, quick]);
}

#[test]
fn a_silent_peer_is_quarantined_after_five_minutes_and_dead_after_three_days() {
    let mut world = internet(3);
    let [lost, held] = [0, 1].map(|index| world.set(index, Mode::Down));
    world.monitor.hold(held, at(world.now));
    world.run(73 * 3_600_000);
    let [unresponsive, quarantined, dead] = [State::Unresponsive, State::Quarantined, State::Dead]
        .map(|to| world.silence_until(lost, to));
    assert_eq!([quarantined - unresponsive, dead - quarantined], [300_000, 72 * 3_600_000]);
    assert!(world.probes(lost).len() < 72 * 4 + 20);
    assert_eq!(world.monitor.state(held), State::Unresponsive);
}

#[test]
fn an_answer_lifts_an_automatic_quarantine_but_only_an_operator_lifts_an_ordered_one() {
    let mut world = internet(2);
    world.set(0, Mode::Down);
    world.run(400_000);
    let peer = world.set(0, Mode::Up);
    world.run(1_000_000);
    assert_eq!(world.changes(), [State::Suspect, State::Alive]);

    world.log.clear();
    world.monitor.quarantine(peer, at(world.now));
    world.run(2_000_000);
    assert_eq!(world.probes(peer), [0; 0]);
    world.monitor.release(peer, at(world.now));
    world.run(1000);
    assert_eq!(world.changes(), [State::Quarantined, State::Suspect, State::Alive]);
}

#[test]
fn a_slowed_direction_is_reported_and_canvassed_but_demotes_nobody() {
    let mut world = World::lan(1);
    let peer = world.set(0, Mode::Up);
    world.delays = (37, 5);
    world.run(30_000);
    let report = world.monitor.report(peer, at(world.now)).unwrap();
    assert_eq!((report.state, report.asymmetry), (State::Alive, Some(Direction::Outbound)));
    assert_eq!(world.log.iter().filter(|each| each.2 == Action::Canvass).count(), 1);
}

#[test]
fn the_neighbours_word_decides_a_borderline_lossy_peer() {
    for (reached, expected) in [(true, State::Alive), (false, State::Suspect)] {
        let mut world = internet(2);
        let [witness, peer] = [1, 0].map(|index| world.set(index, Mode::Up));
        // Every fifth probe is lost: much loss, but never three misses in eight.
        for answered in (0..26).map(|probe| probe % 5 != 0) {
            world.set(0, if answered { Mode::Up } else { Mode::Down });
            while world.probes(peer).is_empty() {
                world.run(STEP);
            }
            world.run(500);
        }
        assert_eq!(world.monitor.state(peer), State::Alive);
        world.monitor.witnessed(peer, witness, reached, at(world.now));
        world.run(STEP);
        assert_eq!(world.monitor.state(peer), expected);
    }
}

#[test]
fn the_vector_and_scalar_sweeps_give_the_same_verdicts() {
    let [vector, scalar] = [false, true].map(|scalar| {
        let mut world = World::new(&Config::default(), 1001);
        (world.scalar, world.loss) = (scalar, 0.2);
        for round in 0..10 {
            let modes = [Mode::Up, Mode::Down, Mode::Up, Mode::Starved].into_iter().cycle();
            world
                .remotes
                .iter_mut()
                .zip(modes.skip(round))
                .for_each(|(each, mode)| each.mode = mode);
            world.run(4000);
        }
        assert!(world.changes().contains(&State::Unresponsive));
        world.log
    });
    assert!(vector == scalar);
}

#[test]
fn detection_is_the_same_when_the_agenda_wraps_and_after_a_year() {
    for start in
        [Duration::from_nanos(1 << 51), Duration::from_nanos(1 << 52), ms(365 * 86_400_000)]
    {
        let mut world = World::lan(2);
        world.now = start.as_millis() as u64 - 21_000;
        world.run(20_000);
        let peer = world.set(0, Mode::Down);
        world.run(5000);
        assert_eq!(world.changes(), [State::Suspect, State::Unresponsive]);
        assert!(world.silence_until(peer, State::Unresponsive) < 3300);
    }
}

#[test]
fn a_removed_peer_is_left_alone_and_its_row_is_reused() {
    let mut world = World::lan(2);
    let peer = world.set(0, Mode::Down);
    world.monitor.remove(peer);
    world.run(10_000);
    assert!(world.log.iter().all(|each| each.1 != peer));
    assert_eq!(world.monitor.add(at(world.now)), peer);
    assert!(size_of::<Option<Record>>() < 640);
}
