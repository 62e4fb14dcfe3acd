//! The bencode reader, the DHT's messages on top of it, and the DHT's saved state.
#![no_main]

use bruit::dht::bencode::{Reader, is_canonical};
use bruit::dht::{Saved, krpc};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let value = Reader::new(data).raw();
    if let Ok(value) = value {
        assert!(data.starts_with(value));
        assert_eq!(Reader::new(value).raw(), Ok(value), "what follows a value is no part of it");
        assert!(Reader::new(&value[..value.len() - 1]).raw().is_err(), "no value starts another");
    }
    assert!(!is_canonical(data) || value == Ok(data));

    if let Ok(message) = krpc::Message::parse(data) {
        std::hint::black_box((message.error(), message.body.id(), message.body.peers().count()));
    }

    if let Some(saved) = str::from_utf8(data).ok().and_then(|text| Saved::from_json(text).ok()) {
        let text = saved.to_json();
        assert_eq!(Saved::from_json(&text).expect("what was saved opens").to_json(), text);
    }
});
