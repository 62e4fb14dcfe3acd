//! The simulator: the real link, membership and broadcast code of many nodes, on virtual time.
//!
//! A run is decided by its seed alone. Promises are checked as it goes, and once more after the
//! network has healed.
#![forbid(unsafe_code)]

mod audit;
mod chaos;
mod client;
#[doc(hidden)]
pub mod fuzz;
mod jobs;
mod liar;
mod network;
mod overlay;
mod promise;
mod resume;
mod scenario;
mod shared;
#[cfg(test)]
mod tests;
mod world;

pub(crate) use chaos::run_case;
pub(crate) use jobs::run_case as run_job_case;
pub(crate) use network::{Conditions, Line};
pub(crate) use resume::run_case as run_resume_case;
pub(crate) use scenario::{Outcome, Scenario};
