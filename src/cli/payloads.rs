//! What `pub`, `sub` and `request` share: checking what is to be sent, and printing what came.

use std::io::{IsTerminal, Write};

use super::Usage;
use super::exit::printable;
use crate::client;
use crate::gossip::Message;
use crate::node::header_block;

/// Where a message goes, and its headers.
#[derive(clap::Args)]
pub(super) struct Envelope {
    /// Where to publish, such as orders.eu.new
    pub subject: String,
    /// A header for each message. Repeatable
    #[arg(long, short = 'H', value_name = "NAME:VALUE")]
    header: Vec<String>,
}

impl Envelope {
    /// Checks the arguments, and returns the header block, which is empty if there are no headers.
    pub fn headers(&self, key: Option<&str>, is_retained: bool) -> Result<Vec<u8>, Usage> {
        if !client::is_subject(self.subject.as_bytes()) {
            let subject = &self.subject;
            return Err(Usage(format!(
                "{subject:?} is not a subject without wildcards, such as a.b"
            )));
        }
        if key.is_some_and(|key| !client::is_key(key.as_bytes())) {
            return Err(Usage("--key: expected visible ASCII characters".to_owned()));
        }
        let fields = self.header.iter().map(|text| text.split_once(':').unwrap_or(("", "")));
        let key = key.map(|key| ("Nats-Msg-Id", key));
        let own = key.into_iter().chain(is_retained.then_some(("Bruit-Retain", "true")));
        let fields = Vec::from_iter(own.chain(fields.map(|(a, b)| (a, b.trim()))));
        if fields.is_empty() {
            return Ok(Vec::new());
        }
        header_block(fields).map_err(|_| Usage("--header: expected NAME:VALUE on one line".into()))
    }
}

pub(super) fn check_size(message: &Message<'_>, limit: usize) -> anyhow::Result<()> {
    let len = message.size();
    anyhow::ensure!(
        len <= limit,
        "the message has {len} bytes, and the server takes at most {limit}"
    );
    Ok(())
}

/// Prints payloads as lines: as they are, or escaped for a terminal.
pub(super) struct Printer {
    is_terminal: bool,
    with_subjects: bool,
    lines: Vec<u8>,
    /// How much of that a cursor has come for.
    covered: usize,
}

impl Printer {
    pub fn new(with_subjects: bool) -> Self {
        Self {
            is_terminal: std::io::stdout().is_terminal(),
            with_subjects,
            lines: Vec::new(),
            covered: 0,
        }
    }

    #[inline]
    pub fn push(&mut self, message: &Message<'_>) {
        if self.with_subjects {
            self.push_text(message.subject, b' ');
        }
        self.push_text(message.payload, b'\n');
    }

    #[inline]
    fn push_text(&mut self, text: &[u8], end: u8) {
        if self.is_terminal {
            self.lines.extend_from_slice(printable(&String::from_utf8_lossy(text)).as_bytes());
        } else {
            self.lines.extend_from_slice(text);
        }
        self.lines.push(end);
    }

    pub fn flush(&mut self) -> std::io::Result<()> {
        self.cover();
        self.flush_covered()
    }

    pub fn cover(&mut self) {
        self.covered = self.lines.len();
    }

    pub fn flush_covered(&mut self) -> std::io::Result<()> {
        std::io::stdout().write_all(&self.lines[..self.covered])?;
        self.lines.drain(..std::mem::take(&mut self.covered));
        Ok(())
    }

    pub fn discard(&mut self) {
        self.lines.clear();
        self.covered = 0;
    }
}
