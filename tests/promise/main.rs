//! The promise, on real processes, counted at the subscribers.
//!
//! The cases that wait out retention have two forms. The short one shortens retention. The full one
//! has the default settings, and wants an optimised build and a quiet host:
//! `cargo test --release --test promise -- --ignored --nocapture --test-threads=1`.

mod churn;
mod outages;
mod pace;
mod roaming;
#[path = "../support/mod.rs"]
pub mod support;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
