//! Each formula against values worked out by hand.

use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;

use super::{at, ms};
use crate::health::asymmetry::{Asymmetry, Legs};
use crate::health::phi::{Rhythm, deviations_at};
use crate::health::score::transition_score;
use crate::health::{Backoff, Breaker, Direction, Latency, Rtt, retry};
use crate::time::Tick;

const SAMPLES: [u64; 5] = [42, 180, 38, 210, 45];

#[track_caller]
fn assert_millis(actual: Duration, expected: f64) {
    let actual = actual.as_secs_f64() * 1e3;
    assert!((actual - expected).abs() < 0.06, "{actual} ms, not {expected} ms");
}

fn latency_of(samples: impl IntoIterator<Item = u64>) -> Latency {
    let mut latency = Latency::default();
    samples.into_iter().for_each(|sample| latency.observe(ms(sample)));
    latency
}

#[test]
fn the_round_trip_is_smoothed_as_in_rfc_6298() {
    let mut rtt = Rtt::default();
    for (sample, smoothed) in SAMPLES.into_iter().zip([42.0, 59.25, 56.59, 75.77, 71.92]) {
        rtt.observe(ms(sample));
        assert_millis(rtt.smoothed(), smoothed);
    }
    assert_millis(rtt.variation(), 60.64);
    assert_eq!(rtt.min(), ms(38));
}

#[test]
fn time_outs_follow_the_samples_and_double_up_to_three_seconds() {
    let latency = latency_of(SAMPLES);
    assert_millis(latency.slow_after(), 300.8);
    assert_millis(latency.timeout(0), 314.5);
    assert_eq!(latency.timeout(2), 4 * latency.timeout(0));
    assert_eq!(latency.timeout(u32::MAX), ms(3000));

    let unmeasured = latency_of([42]);
    assert_eq!([unmeasured.slow_after(), unmeasured.timeout(0)], [ms(800); 2]);
    assert_eq!(unmeasured.timeout(1), ms(1600));
    assert_eq!(latency_of([1, 1, 1]).slow_after(), ms(200));
}

#[test]
fn the_slow_bound_uses_students_t_for_the_number_of_samples() {
    for (count, t) in [(2, 6.314), (8, 1.895), (16, 1.753), (32, 1.696)] {
        let latency = latency_of([400, 600].into_iter().cycle().take(count));
        let count = count as f64;
        let deviation = 100.0 * (count / (count - 1.0)).sqrt();
        assert_millis(latency.slow_after(), 500.0 + t * deviation * (1.0 + 1.0 / count).sqrt());
    }
}

#[test]
fn a_spike_is_filtered_out_but_a_lasting_step_passes_at_its_fifth_sample() {
    let mut latency = latency_of([20; 32]);
    for _ in 0..4 {
        latency.observe(ms(100));
        assert_eq!(latency.rtt().smoothed(), ms(20));
    }
    latency.observe(ms(100));
    assert_eq!(latency.rtt().smoothed(), ms(30));
}

#[test]
fn the_third_miss_opens_the_breaker_and_replies_close_it() {
    let mut breaker = Breaker::default();
    for (score, open) in [(87.5, false), (76.6, false), (67.0, true)] {
        breaker.miss();
        assert!((breaker.score() - score).abs() < 0.05);
        assert_eq!(breaker.is_open(), open);
    }
    breaker.reply();
    assert!(!breaker.is_open());

    (0..200).for_each(|_| breaker.miss());
    for _ in 0..10 {
        assert!(breaker.is_open());
        breaker.reply();
    }
    assert!(!breaker.is_open());
}

#[test]
fn retries_are_budgeted_spaced_and_stopped_by_the_breaker() {
    assert_eq!([0, 9, 20, 35, 1000].map(retry::budget), [1, 1, 2, 3, 3]);
    let mut breaker = Breaker::default();
    assert_eq!(retry::earliest(&breaker, at(1000), 0, None), Some(at(1100)));
    assert_eq!(retry::earliest(&breaker, at(1000), 9, None), Some(at(3000)));
    assert_eq!(retry::earliest(&breaker, at(1000), 1, Some(at(900))), Some(at(1400)));
    (0..3).for_each(|_| breaker.miss());
    assert_eq!(retry::earliest(&breaker, at(1000), 0, None), None);
}

#[test]
fn the_transition_score_weighs_delay_loss_and_trust() {
    for (violations, trust, score) in [(3, 1.0, 0.8), (2, 0.5, 0.733), (2, 0.0, 0.833)] {
        assert!((transition_score(violations, 0.15, trust) - score).abs() < 0.001);
    }
}

#[test]
fn back_off_doubles_to_its_cap_and_jitters_both_ways() {
    let backoff = Backoff::new(ms(1000), ms(30_000), 0.1);
    let waits = [0, 1, 2, 3, 4, 5, u32::MAX].map(|each| backoff.nominal(each).as_secs());
    assert_eq!(waits, [1, 2, 4, 8, 16, 30, 30]);
    let mut rng = SmallRng::seed_from_u64(1);
    let mut delays: Vec<_> = (0..200).map(|_| backoff.delay(0, &mut rng)).collect();
    delays.sort();
    assert!((ms(900)..ms(920)).contains(&delays[0]));
    assert!((ms(1080)..=ms(1100)).contains(&delays[199]));
}

#[test]
fn phi_gives_no_verdict_under_three_samples_and_reaches_eight_at_2_7_intervals() {
    let deviations = deviations_at(8.0);
    let mut rhythm = Rhythm::new(ms(500), deviations);
    for beat in 0..4 {
        assert_eq!(rhythm.phi(ms(60_000)), 0.0);
        rhythm.beat(at(400 * beat), ms(500), deviations);
    }
    assert_millis(rhythm.allowance(), 400.0 * (1.0 + 0.3 * 5.612));
    assert!((rhythm.phi(rhythm.allowance()) - 8.0).abs() < 0.01);
    assert!(rhythm.phi(Duration::MAX).is_finite());
}

#[test]
fn a_slower_rhythm_than_expected_is_learned() {
    let deviations = deviations_at(8.0);
    let mut rhythm = Rhythm::new(ms(500), deviations);
    (0..30).for_each(|beat| rhythm.beat(at(2000 * beat), ms(500), deviations));
    assert!(rhythm.phi(ms(2100)) < 1.0);
}

/// The flag after each probe of `legs`, given in microseconds, to a peer whose clock is offset.
fn flags(offset: u64, legs: &[(u64, u64)]) -> Vec<Option<Direction>> {
    let mut asymmetry = Asymmetry::default();
    let flag = |(second, &(out, back)): (u64, &(u64, u64))| {
        let sent = at(1000 * second);
        let stamp = Tick::from_nanos((sent.as_nanos() + 1000 * out).wrapping_add(offset));
        let now = sent + Duration::from_micros(out + back);
        asymmetry.observe(now, Legs::new(sent, stamp, stamp, now));
        asymmetry.flag()
    };
    (0..).zip(legs).map(flag).collect()
}

#[test]
fn one_slowed_direction_is_flagged_at_the_third_probe_whatever_the_clock_offset() {
    let (base, up, down, both) = ((4600, 3400), (36_500, 5500), (5500, 36_500), (35_900, 31_100));
    let [outbound, inbound] = [Direction::Outbound, Direction::Inbound].map(Some);
    for offset in [0, 40_000_000, u64::MAX / 2, u64::MAX - 999] {
        assert_eq!(flags(offset, &[base, up, up, up, base]), [None, None, None, outbound, None]);
        assert_eq!(flags(offset, &[base, down, down, down])[3], inbound);
        assert_eq!(flags(offset, &[base, both, both, both]), [None; 4]);
    }
    let lasting: Vec<_> = [base].into_iter().chain([up; 300]).collect();
    assert_eq!(flags(0, &lasting)[300], outbound, "the baseline is frozen while flagged");
}
