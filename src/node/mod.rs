//! The node module.
