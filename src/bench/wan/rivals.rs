//! TCP downloads that compete for the line.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};

use super::emulator::Site;

const CHUNK: usize = 64 << 10;

/// They run until this is dropped.
pub struct Rivals {
    streams: Vec<TcpStream>,
    received: Arc<AtomicU64>,
}

impl Rivals {
    pub fn start([near, far]: &[Site; 2], count: u8) -> Result<Self> {
        let listener = far.namespace.enter(|| TcpListener::bind((far.rival_ip, 0)))?;
        let mut rivals = Self { streams: Vec::new(), received: Arc::default() };
        for _ in 0..count {
            let sender = near.namespace.enter(|| TcpStream::connect(listener.local_addr()?));
            let mut sender = sender.context("a competing flow cannot connect")?;
            let (mut receiver, _) = listener.accept()?;
            rivals.streams.extend([sender.try_clone()?, receiver.try_clone()?]);
            let received = Arc::clone(&rivals.received);
            std::thread::spawn(move || while sender.write_all(&[0; CHUNK]).is_ok() {});
            std::thread::spawn(move || {
                let mut chunk = [0; CHUNK];
                while let Ok(len @ 1..) = receiver.read(&mut chunk) {
                    received.fetch_add(len as u64, Ordering::Relaxed);
                }
            });
        }
        Ok(rivals)
    }

    /// The bytes that have arrived so far, of all flows together.
    pub fn received(&self) -> u64 {
        self.received.load(Ordering::Relaxed)
    }
}

impl Drop for Rivals {
    fn drop(&mut self) {
        // This fails only for a connection that has ended already.
        self.streams.iter().for_each(|stream| drop(stream.shutdown(Shutdown::Both)));
    }
}
