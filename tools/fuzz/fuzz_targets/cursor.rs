//! Cursors with a right checksum and any content, given to a node that has a stream flowing.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| bruit::sim::fuzz::cursor(data));
