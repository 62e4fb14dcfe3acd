//! The dlt module.
