//! Links on long, lossy and shared lines.

mod cubic;
mod rig;

use self::cubic::Cubic;
use self::rig::{Rig, Spell};
use super::{millis, secs};
use crate::gossip::Config;
use crate::sim::Line;

/// A line with one round trip of buffer.
fn line(mbit: u64, rtt_ms: u64) -> Line {
    Line {
        bandwidth: Some(mbit * 125_000),
        buffer: millis(rtt_ms),
        delay: millis(rtt_ms) / 2,
        ..Line::default()
    }
}

fn lanes(lanes: u8) -> Config {
    Config { lanes, ..Config::default() }
}

/// Fills the line, and then measures it.
fn bulk(line: Line, config: &Config) -> (Rig, Spell) {
    let mut rig = Rig::new(line, config);
    rig.run(None, secs(4));
    let spell = rig.run(None, secs(6));
    (rig, spell)
}

#[test]
fn random_loss_is_not_congestion_and_the_window_outgrows_the_socket() {
    for (rtt, loss, least) in
        [(20, 0.05, 150.0), (200, 0.0, 170.0), (200, 0.05, 150.0), (80, 0.1, 120.0)]
    {
        let (_, spell) = bulk(Line { loss, ..line(200, rtt) }, &lanes(1));
        assert!(spell.mbit >= least, "{rtt} ms, {loss}: {spell:?}");
    }
}

#[test]
fn bursts_of_loss_neither_slow_a_link_nor_shrink_its_packets() {
    let (rig, spell) = bulk(Line { loss: 0.03, burst: 8.0, ..line(50, 80) }, &lanes(1));
    assert!(spell.mbit >= 33.0, "{spell:?}");
    assert_eq!(rig.count(|each| each.link.black_holes), 0);
}

#[test]
fn delay_that_varies_as_on_a_busy_host_is_no_queue() {
    let (_, spell) =
        bulk(Line { reordering: 1.0, lateness: millis(30), ..line(50, 20) }, &lanes(1));
    assert!(spell.mbit >= 25.0, "{spell:?}");
}

#[test]
fn reordering_is_learned_and_then_costs_nothing() {
    let (mut rig, spell) =
        bulk(Line { reordering: 0.1, lateness: millis(5), ..line(200, 20) }, &lanes(1));
    assert!(spell.mbit >= 170.0, "{spell:?}");
    rig.lines.iter_mut().for_each(|line| line.lateness = millis(15));
    rig.run(None, secs(1));
    let learned = rig.count(|each| each.link.late_packets);
    assert!(rig.run(None, secs(2)).mbit >= 165.0);
    let since = rig.count(|each| each.link.late_packets) - learned;
    assert!(learned > 0 && since < 10, "{learned} taken for lost, and {since} since");
}

#[test]
fn alone_on_a_deep_buffer_the_queue_stays_short_on_one_lane_or_eight() {
    for count in [1, 8] {
        let (_, spell) = bulk(Line { buffer: millis(400), ..line(50, 40) }, &lanes(count));
        assert!(spell.mbit >= 42.0 && spell.queue < millis(25), "{count}: {spell:?}");
    }
}

#[test]
fn a_line_with_next_to_no_buffer_is_filled_but_not_flooded() {
    let (rig, spell) = bulk(Line { buffer: millis(3), ..line(50, 40) }, &lanes(1));
    let (lost, sent) =
        (rig.count(|each| each.link.lost_packets), rig.count(|each| each.link.sent_packets));
    assert!(spell.mbit >= 40.0 && lost < sent / 10, "{lost} of {sent}: {spell:?}");
}

#[test]
fn beside_cubic_neither_side_gets_less_than_a_quarter_whoever_came_first() {
    for (buffer, count) in [(40, 1), (40, 8), (400, 1), (400, 8)] {
        for is_first in [true, false] {
            let mut rig = Rig::new(Line { buffer: millis(buffer), ..line(50, 40) }, &lanes(count));
            rig.run(if is_first { None } else { Some(0) }, secs(2));
            rig.rivals.push(Cubic::new(count == 1));
            rig.run(if is_first { None } else { Some(0) }, secs(5));
            rig.run(None, secs(8));
            let shared = rig.run(None, secs(15));
            assert!(
                shared.mbit.min(shared.rival_mbit) >= 12.5,
                "{buffer} ms, {count}, {is_first}: {shared:?}"
            );

            rig.rivals.clear();
            rig.run(None, secs(3));
            let alone = rig.run(None, secs(2));
            assert!(
                alone.mbit >= 40.0 && alone.queue < millis(50),
                "{buffer} ms, {count}: {alone:?}"
            );
        }
    }
}

#[test]
fn a_path_that_changes_is_followed() {
    for (mbit, rtt, settling) in [(50, 200, 3000), (50, 10, 300), (5, 40, 1500), (200, 40, 1200)] {
        let mut rig = Rig::new(Line { buffer: millis(400), ..line(50, 40) }, &lanes(1));
        rig.run(None, secs(2));
        for each in &mut rig.lines {
            *each = Line { state: each.state.clone(), buffer: millis(400), ..line(mbit, rtt) };
        }
        rig.run(None, millis(settling));
        let spell = rig.run(None, secs(2));
        assert!(
            spell.mbit >= 0.75 * mbit as f64 && spell.queue < millis(80),
            "{mbit}, {rtt} ms: {spell:?}"
        );
    }
}

#[test]
fn parity_spares_sparse_traffic_the_round_trip() {
    for (rtt, loss, rate) in [(80, 0.01, 1000), (200, 0.05, 1000), (80, 0.05, 20)] {
        let latency = |fec| {
            let mut rig = Rig::new(Line { loss, ..line(200, rtt) }, &Config { fec, ..lanes(1) });
            rig.run(Some(rate), secs(5));
            rig.run(Some(rate), secs(10)).latency
        };
        let (with, without) = (latency(true), latency(false));
        assert!(
            with < millis(rtt / 2 + 25) && without > millis(rtt),
            "{rtt} ms, {loss}: {with:?}, {without:?}"
        );
    }
}

#[test]
fn a_clean_line_and_a_full_one_carry_no_parity() {
    let mut clean = Rig::new(line(200, 80), &lanes(1));
    clean.run(Some(1000), secs(5));
    assert_eq!(clean.count(|each| each.link.repair_packets), 0);

    // The second load leaves room for less parity than the loss calls for.
    for rate in [None, Some(4700)] {
        let mut full = Rig::new(Line { loss: 0.05, ..line(50, 80) }, &lanes(1));
        full.run(rate, secs(5));
        let before = full.count(|each| each.link.repair_packets);
        let spell = full.run(rate, secs(5));
        let parity = full.count(|each| each.link.repair_packets) - before;
        assert!(parity < 500 && spell.mbit > 37.0, "{parity}: {spell:?}");
    }
}
