//! Bytes from a NATS client, whole and in pieces, beside a bystander who must come to no harm.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| bruit::client::fuzz(data));
