//! The dht module.
