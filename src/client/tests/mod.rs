//! The server on virtual time, with its connections in memory.

mod access;
mod flow;
mod logins;
mod memory;
mod promise;
mod properties;
mod protocol;
mod websocket;

use std::time::Duration;

use super::rig::Rig;
use super::{Access, Config};
use crate::io::StreamId;

const QUIET: &str = "CONNECT {\"verbose\":false,\"headers\":true,\"protocol\":1}\r\n";

impl Rig {
    fn open() -> Self {
        Self::new(&Config::default(), Access::default())
    }

    /// A client that wants no `+OK`, and has sent `commands`.
    fn client(&mut self, commands: &str) -> StreamId {
        self.connect(&format!("{QUIET}{commands}"))
    }

    fn read(&mut self, stream: StreamId) -> String {
        String::from_utf8(self.take(stream)).unwrap()
    }

    fn ask(&mut self, stream: StreamId, commands: &str) -> String {
        self.send(stream, commands.as_bytes());
        self.read(stream)
    }

    fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        while self.now < end {
            self.now = self.turn().min(end);
        }
        self.turn();
        self.turn();
    }

    fn is_closed(&self, stream: StreamId) -> bool {
        self.host.wires[stream.index()].is_closed
    }

    fn is_paused(&self, stream: StreamId) -> bool {
        self.host.wires[stream.index()].is_paused
    }
}

fn info(line: &str) -> serde_json::Value {
    serde_json::from_str(line.strip_prefix("INFO ").unwrap()).unwrap()
}

fn hpub(subject: &str, headers: &str, payload: &str) -> String {
    let (part, all) = (headers.len(), headers.len() + payload.len());
    format!("HPUB {subject} {part} {all}\r\n{headers}{payload}\r\n")
}
