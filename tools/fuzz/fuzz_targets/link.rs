//! A stranger's datagrams and TCP bytes into a lane, whose traffic must go on undisturbed.
#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| bruit::sim::fuzz::link(data));
