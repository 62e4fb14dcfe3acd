//! A node that tells its neighbours things that are well-formed and wrong.

use std::time::Duration;

use rand::RngExt;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

use super::world::World;
use crate::gossip::broadcast::frame::Mark;
use crate::gossip::broadcast::route::Route;
use crate::gossip::broadcast::signal::{Absence, Hint, Introduction, Missing, Signal, Summary};
use crate::gossip::link::frame::protocol;

/// Has `host` send one wrong signal about a stream that it knows.
pub fn lie(world: &mut World, host: usize) {
    let Some(at) = world.streams(host).choose(&mut world.rng).copied() else { return };
    let signal = signal(&mut world.rng, at.number);
    if matches!(signal, Signal::Held { .. }) {
        // A copy that is not there is as bad as one that has crashed.
        world.excuses.mishaps.push(world.now + Duration::from_secs(1));
    }
    tell(world, host, at.stream, &signal);
}

/// The same from the holder of a grant, which excuses nothing.
pub fn lie_as_stranger(world: &mut World, host: usize) {
    let Some(at) = world.streams(host).choose(&mut world.rng).copied() else { return };
    let signal = match world.rng.random_range(0..8) {
        0 => Signal::History(Duration::from_secs(1 << 20)),
        1 => Signal::Import { pattern: b"other", is_wanted: true },
        2 => Signal::Sync { round: 0, is_narrow: world.rng.random(), rewinds: true },
        _ => signal(&mut world.rng, at.number),
    };
    send(world, host, at.stream, &signal);
}

/// It may cause gaps, which must then be reported, and they may count what never was.
pub fn tell(world: &mut World, host: usize, stream: u64, signal: &Signal<'_>) {
    world.audit.allows_overstatement = true;
    world.excuses.strained_at = world.excuses.strained_at.max(Some(world.now));
    send(world, host, stream, signal);
}

fn send(world: &mut World, host: usize, stream: u64, signal: &Signal<'_>) {
    let mut body = Vec::new();
    signal.write(stream, &mut body);
    world.with_lane(host, |lane, _| lane.send_raw_frame(protocol::TREE, &body));
}

/// Its numbers are near `near`, or nothing, or huge.
fn signal(rng: &mut ChaCha8Rng, near: u64) -> Signal<'static> {
    let mut number = || match rng.random_range(0..4) {
        0 => 0,
        1 => 1 << rng.random_range(20..55),
        _ => rng.random_range(0..2 * near + 100),
    };
    let (first, second, head) = (number(), number(), Mark { seq: number(), number: number() });
    let seqs = first.min(second)..first.max(second);
    let absences = [Absence::Sought, Absence::Dropped, Absence::Expired, Absence::Skipped];
    let (absence, summary) = (absences[rng.random_range(0..4)], Summary::default());
    match rng.random_range(0..12) {
        0 | 1 => Signal::Head { end: first, route: Route::default() },
        2 => Signal::Graft { from: first, falling_for: Duration::from_millis(second) },
        3 => Signal::Prune,
        4 => Signal::Want { seqs, limit: second, lease: Duration::from_millis(first) },
        5 => Signal::Slow(Hint::Overload),
        6 => Signal::Confirm { seqs, insists: true },
        7 => Signal::Held { seqs, is_leaving: false },
        8 => Signal::Introduce(Introduction {
            alias: rng.random_range(1000..1 << 24),
            start: first,
            is_start_sure: true,
            start_number: Some(head.number),
            ..Introduction::default()
        }),
        9 => Signal::Missing(Missing {
            seqs: 0..head.seq.max(first),
            absence,
            head,
            summary,
            age: Duration::ZERO,
        }),
        _ => Signal::Missing(Missing { seqs, absence, head, summary, age: Duration::ZERO }),
    }
}
