//! Sleeping, and being woken.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use bruit::io::Spin;

use crate::rig::{PATIENCE, Rig};

on_every_backend! {
    no_wake_up_is_lost,
    an_idle_driver_sleeps_until_its_time_is_up,
    a_driver_polls_for_its_spin_time_after_input_and_then_sleeps,
}

fn no_wake_up_is_lost(rig: Rig) {
    const ROUNDS: usize = 500;
    let (mut shard, _) = rig.shard();
    let (waker, sent, start) = (shard.waker.clone(), AtomicUsize::new(0), Instant::now());
    let (acknowledge, acknowledged) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        let sent = &sent;
        scope.spawn(move || {
            for round in 1..=ROUNDS {
                sent.store(round, Ordering::Relaxed);
                waker.wake();
                acknowledged.recv().unwrap()
            }
        });
        for round in 1..=ROUNDS {
            while sent.load(Ordering::Relaxed) < round {
                shard.turn(PATIENCE);
            }
            acknowledge.send(()).unwrap();
        }
    });
    assert!(start.elapsed() < PATIENCE);
}

fn an_idle_driver_sleeps_until_its_time_is_up(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let _connection = rig.connection(&mut shard, address);
    rig.peer().0.send_to(b"stir", address).unwrap();
    shard.waker.wake();
    shard.idle();
    for span in [Duration::from_micros(200), Duration::from_millis(100)] {
        let (deadline, mut turns) = (Instant::now() + span, 0);
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            shard.turn(left);
            turns += 1;
        }
        assert!(turns < 10, "{turns} turns in {span:?}");
    }
}

fn a_driver_polls_for_its_spin_time_after_input_and_then_sleeps(mut rig: Rig) {
    const SPIN: Duration = Duration::from_millis(200);
    rig.config.spin = Spin::For(SPIN);
    let (mut shard, address) = rig.shard();
    let start = Instant::now();
    rig.peer().0.send_to(b"stir", address).unwrap();
    shard.until(|seen| !seen.payloads().is_empty());
    let sleeps = shard.driver.stats().traffic.sleeps;
    while shard.driver.stats().traffic.sleeps == sleeps {
        shard.turn(Duration::from_millis(1));
        assert!(start.elapsed() < PATIENCE, "it never slept");
    }
    assert!(start.elapsed() >= SPIN);
}
