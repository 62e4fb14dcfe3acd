use std::sync::Barrier;
use std::thread;

use super::*;

const WINDOW: Duration = Duration::from_secs(160);

fn at(seconds: u64) -> Tick {
    Tick::ZERO + Duration::from_secs(seconds)
}

fn insert(table: &Table, now: Tick, id: u64) -> Sighting {
    table.insert(now, table.key(b"orders", &id.to_le_bytes()))
}

#[test]
fn a_key_repeats_for_the_whole_window_and_at_most_a_sixteenth_longer() {
    for start in 0..25 {
        let table = Table::new(100, WINDOW).unwrap();
        let key = table.key(b"orders", b"1");
        assert!(!table.contains(at(start), key));
        assert_eq!(table.insert(at(start), key), Sighting::First);
        assert!(table.contains(at(start + 160), key));
        assert_eq!(table.insert(at(start + 160), key), Sighting::Repeat);
        assert_eq!(table.insert(at(start + 171), key), Sighting::First);
    }
}

#[test]
fn an_expired_key_never_comes_back() {
    let table = Table::new(100, WINDOW).unwrap();
    let key = table.key(b"orders", b"1");
    table.insert(at(0), key);
    assert!((18..100_000).all(|epoch| !table.contains(at(10 * epoch), key)));
}

#[test]
fn a_thread_whose_clock_lags_still_sees_the_key() {
    let table = Table::new(100, WINDOW).unwrap();
    assert_eq!(insert(&table, at(1000), 1), Sighting::First);
    assert_eq!(insert(&table, at(900), 1), Sighting::Repeat);
}

#[test]
fn a_key_whose_action_failed_is_still_new_and_a_repeat_runs_no_action() {
    let table = Table::new(100, WINDOW).unwrap();
    let key = table.key(b"orders", b"1");
    assert_eq!(table.insert_after(at(0), key, || Err("busy")), Err("busy"));
    assert_eq!(table.insert(at(0), key), Sighting::First);
    assert_eq!(table.insert_after(at(0), key, || Err("busy")), Ok(Sighting::Repeat));
}

#[test]
fn scope_and_id_do_not_run_together() {
    let table = Table::new(100, WINDOW).unwrap();
    for (scope, id) in [("a", "bc"), ("ab", "c"), ("bc", "a"), ("", "abc"), ("abc", "")] {
        let key = table.key(scope.as_bytes(), id.as_bytes());
        assert_eq!(table.insert(at(0), key), Sighting::First, "{scope} {id}");
    }
}

#[test]
fn every_key_forgotten_early_is_reported() {
    let table = Table::new(1000, WINDOW).unwrap();
    let evictions = (0..10_000).filter(|id| insert(&table, at(0), *id) == Sighting::FirstEvicting);
    let evictions = evictions.count();
    let is_held = |id: &u64| table.contains(at(0), table.key(b"orders", &id.to_le_bytes()));
    assert_eq!((0..10_000).filter(is_held).count(), 10_000 - evictions);
    assert!((9_900..10_000).all(|id| is_held(&id)), "the newest keys stay");
}

#[test]
fn replacing_expired_keys_is_no_eviction_however_old_they_are() {
    let table = Table::new(1, WINDOW).unwrap();
    assert!((0..10_000).all(|id| insert(&table, at(id * 160), id) == Sighting::First));
}

#[test]
fn racing_threads_agree_on_one_winner_for_each_key() {
    const THREADS: u64 = 16;
    const ROUNDS: u64 = 400;
    // A single row, so that every insert contends, and few enough keys a round that none is evicted.
    for (capacity, keys) in [(1, WAYS as u64), (100_000, 500)] {
        let table = Table::new(capacity, WINDOW).unwrap();
        let barrier = Barrier::new(THREADS as usize);
        let race = |thread: u64| {
            let mut won = Vec::new();
            for round in 0..ROUNDS {
                barrier.wait();
                let now = at(round * 400 + thread);
                let ids = (0..keys).map(|index| round * keys + (index + thread / 2) % keys);
                won.extend(ids.filter(|id| insert(&table, now, *id) != Sighting::Repeat));
            }
            won
        };
        let mut won: Vec<u64> = thread::scope(|scope| {
            let racers: Vec<_> = (0..THREADS).map(|id| scope.spawn(move || race(id))).collect();
            racers.into_iter().flat_map(|racer| racer.join().unwrap()).collect()
        });
        won.sort_unstable();
        assert!(won.into_iter().eq(0..ROUNDS * keys));
    }
}

#[test]
fn a_table_grows_within_its_budget_to_keep_the_window_and_then_shrinks() {
    let budget = Budget::new(256 << 10, 1);
    let table = Table::growing(1024, WINDOW, budget.clone()).unwrap();
    table.tend(at(0), true);
    assert!((0..6000).all(|id| insert(&table, at(0), id) == Sighting::First));
    assert!((0..6000).all(|id| insert(&table, at(50), id) == Sighting::Repeat));
    assert_eq!(table.held_window(at(50)), WINDOW);
    (6000..16_000).for_each(|id| _ = insert(&table, at(55), id));
    assert_eq!((budget.lasting(), table.held_window(at(55))), (128 << 10, WINDOW * 5 / 16));
    (0..3).for_each(|_| table.tend(at(240), true));
    assert_eq!((budget.lasting(), table.held_window(at(240))), (32 << 10, WINDOW));
    assert!((0..6000).all(|id| insert(&table, at(240), id) == Sighting::First));
}
