//! Real processes under the faults that networks and hosts really have.

pub mod support;
