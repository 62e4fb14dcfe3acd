use std::time::Duration;

use crate::time::Tick;

mod estimators;
mod monitor;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Tick {
    Tick::ZERO + ms(millis)
}
