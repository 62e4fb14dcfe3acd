//! What a member or a gateway says about members, retained values, interest and jobs.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| bruit::sim::fuzz::shared_state(data));
