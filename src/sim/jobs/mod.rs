//! Queue groups and requests in the simulator: each node's real dispatcher, with subscribers that
//! report to one audit.

mod audit;
mod case;
mod workers;

pub use audit::JobAudit;
pub use case::run_case;
pub use workers::Workers;
