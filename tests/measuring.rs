//! The load generator and the simulator, as people run them.

pub mod support;

use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use support::{Process, alone, bruit, output, wait_for};

fn json(line: &str) -> Value {
    serde_json::from_str(&output(&mut bruit(&line.split(' ').collect::<Vec<_>>()))).unwrap()
}

#[track_caller]
fn assert_all_arrived(report: &Value) {
    let count = |key: &str| report[key].as_u64().unwrap();
    assert!(count("offered") > 0 && count("accepted") == count("offered"), "{report}");
    assert_eq!(count("delivered"), 3 * count("offered"), "{report}");
    assert_eq!([count("lost"), count("duplicates"), count("damaged")], [0; 3], "{report}");
}

#[test]
fn the_relay_benchmark_accounts_for_every_message_in_each_of_its_modes() {
    let _alone = alone();
    for flags in [
        "--origins 1000 --keyed",
        "--broadcast flood --io epoll --payload 0",
        "--mix 64,1KiB,100KiB --loss 0.02",
        "--tcp --gateways",
    ] {
        let report = json(&format!("bench {flags} --rate 2000 --seconds 0.3 --json"));
        assert_all_arrived(&report);
        for key in ["msgs_per_s", "relay_cpu_ns_per_msg", "floor_cpu_ns_per_msg", "peak_rss_bytes"]
        {
            assert!(report[key].as_f64().unwrap() > 0.0, "{flags}: {report}");
        }
    }
}

#[test]
fn a_relay_frozen_for_five_seconds_shows_in_the_latency_and_loses_nothing() {
    let _alone = alone();
    let mut command = bruit(&["bench", "--rate=1000", "--seconds=10", "--json"]);
    let mut bench = Process::spawn(command.stdout(Stdio::piped())).unwrap();
    let children = format!("/proc/{0}/task/{0}/children", bench.pid());
    let relay = wait_for("the relay to start", || {
        std::fs::read_to_string(&children).ok()?.trim().parse().ok().map(Pid::from_raw)
    });
    for (wait, signal) in [(3, Signal::SIGSTOP), (5, Signal::SIGCONT)] {
        std::thread::sleep(Duration::from_secs(wait));
        kill(relay, signal).unwrap();
    }
    let report: Value = serde_json::from_reader(bench.0.stdout.take().unwrap()).unwrap();
    assert_all_arrived(&report);
    assert_eq!(report["offered"], 10_000);
    assert!(report["p99_us"].as_f64().unwrap() > 4e6, "{report}");
}

#[test]
fn the_simulator_reports_the_same_for_the_same_seed() {
    let _alone = alone();
    let line = "sim --nodes 40 --loss 0.05 --crash 0.5 --seconds 3 --rng-seed 9 --json";
    let report = json(line);
    assert_eq!(report, json(line));
    assert_eq!((&report["delivered_fraction"], &report["duplicates"]), (&1.0.into(), &0.into()));
    assert!(report["heal_ms"].as_f64().unwrap() > 0.0 && report["max_hops"].as_u64().unwrap() > 1);
}
