//! The dedup module.
