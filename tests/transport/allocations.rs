//! The packet path allocates nothing once it is warm.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::time::Duration;

use bruit::io::Event;

use crate::rig::{PATIENCE, Rig, Shard};

on_every_backend! {
    steady_echoing_allocates_nothing,
}

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn steady_echoing_allocates_nothing(rig: Rig) {
    let (mut shard, address) = rig.shard();
    let (mut client, _) = rig.connection(&mut shard, address);
    let (peer, _) = rig.peer();
    let Shard { driver, outbox, .. } = &mut shard;
    let mut buffer = [7; 1000];
    let mut round = || {
        for _ in 0..10 {
            peer.send_to(&buffer, address).unwrap();
        }
        client.write_all(&buffer).unwrap();
        let mut echoed = 0;
        while echoed < 11 * buffer.len() {
            driver.wait(outbox, PATIENCE).unwrap();
            driver.dispatch(|event, streams| match event {
                Event::Datagrams { socket, from, bytes, .. } => {
                    outbox.push(socket, from, bytes);
                    echoed += bytes.len();
                }
                Event::Received { stream, bytes } => {
                    streams.write(stream, bytes);
                    echoed += bytes.len();
                }
                other => panic!("{other:?}"),
            });
        }
        driver.wait(outbox, Duration::ZERO).unwrap();
        assert!((0..10).all(|_| peer.recv(&mut buffer).unwrap() == buffer.len()));
        client.read_exact(&mut buffer).unwrap();
    };
    (0..5).for_each(|_| round());
    let warm = ALLOCATIONS.get();
    (0..200).for_each(|_| round());
    assert_eq!(ALLOCATIONS.get(), warm);
}
