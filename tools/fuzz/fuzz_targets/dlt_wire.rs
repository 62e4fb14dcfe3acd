//! The ledger's frames, blocks and transactions. What parses is written back in a form that
//! parses and writes the same.
#![no_main]

use std::hint::black_box;

use bruit::dlt::wire::{Block, Frame, Message, Transaction};

fn written(message: &Message<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.write(&mut bytes);
    bytes
}

fn check(frame: Frame<'_>) {
    let Ok(message) = Message::parse(frame) else { return };
    let bytes = written(&message);
    let frame = Frame::split_off(&mut &bytes[..]).unwrap().expect("a whole frame was written");
    assert_eq!(written(&Message::parse(frame).expect("what was written parses")), bytes);
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut stream = data;
    while let Ok(Some(frame)) = Frame::split_off(&mut stream) {
        check(frame);
    }
    // Again with the length taken as right, which mutation seldom leaves it.
    if let Some(([.., a, b, c, d], payload)) = data.split_first_chunk::<8>() {
        check(Frame { kind: u32::from_le_bytes([*a, *b, *c, *d]), payload });
    }
    if let Ok(block) = Block::parse(data) {
        black_box((block.id(), block.compute_merkle_root(), block.transactions().count()));
    }
    if let Ok(transaction) = Transaction::parse(data) {
        black_box(transaction.id());
    }
});
