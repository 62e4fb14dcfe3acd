//! The shard module.
