//! Link, membership and broadcast frames from a member or a gateway, sealed as they should be.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| bruit::sim::fuzz::frames(data));
