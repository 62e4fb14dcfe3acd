//! `bruit pub`: publishes one message, or each line of stdin.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::Read;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Usage;
use super::payloads::{Envelope, check_size};
use super::remote::Remote;
use crate::client::{Session, SessionError};
use crate::gossip::Message;

const READ_SIZE: usize = 256 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    envelope: Envelope,
    /// The payload. Without it, each line of stdin is a message
    message: Option<OsString>,
    /// An idempotency key: subscribers get one message for each subject and key
    #[arg(long, requires = "message")]
    key: Option<String>,
    /// Make it the subject's retained value, which later subscribers start with. An empty message
    /// deletes the value
    #[arg(long)]
    retain: bool,
    /// Keep a byte-order mark, and carriage returns at the ends of lines
    #[arg(long, conflicts_with = "message")]
    raw: bool,
    #[command(flatten)]
    remote: Remote,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    let headers = args.envelope.headers(args.key.as_deref(), args.retain)?;
    let blank = Message::new(&args.envelope.subject, b"").with_headers(&headers);
    if args.message.is_none() && blank.header("Nats-Msg-Id").is_some() {
        return Err(Usage(
            "with one Nats-Msg-Id, every line but the first would be dropped".into(),
        )
        .into());
    }
    let (mut session, server) = args.remote.connect()?;
    let Some(payload) = &args.message else {
        let (is_raw, marks) = (args.raw, VecDeque::new());
        let mut lines = Lines { blank, is_raw, session, sent: 0, confirmed: 0, marks };
        let published = lines.publish_stdin();
        return published
            .with_context(|| format!("{server} has confirmed {} lines", lines.confirmed));
    };
    let message = Message { payload: payload.as_bytes(), ..blank };
    check_size(&message, session.max_payload())?;
    session.publish(&message)?;
    session.confirm().with_context(|| format!("{server} has not confirmed the message"))
}

/// Lines on their way. Nothing waits for an answer until the input has ended.
struct Lines<'a> {
    /// Each line's subject and headers.
    blank: Message<'a>,
    is_raw: bool,
    session: Session<TcpStream>,
    sent: u64,
    confirmed: u64,
    /// How many lines had been sent before each unanswered ping.
    marks: VecDeque<u64>,
}

impl Lines<'_> {
    fn publish_stdin(&mut self) -> anyhow::Result<()> {
        let sent = self.send_all();
        if sent.as_ref().is_err_and(|error| error.is::<SessionError>()) {
            return sent;
        }
        // The lines before a bad one are seen through, so that the count is exact.
        self.mark()?;
        while !self.marks.is_empty() {
            self.receive()?;
        }
        sent
    }

    fn send_all(&mut self) -> anyhow::Result<()> {
        // Reading past the standard library's buffer keeps `poll` truthful.
        let mut stdin = std::fs::File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
        let longest = self.session.max_payload().saturating_add(BYTE_ORDER_MARK.len() + 1);
        let (mut buffer, mut held) = (Vec::new(), 0);
        loop {
            self.serve_until_readable(&stdin)?;
            buffer.resize(buffer.len().max(held + READ_SIZE), 0);
            let end = held + stdin.read(&mut buffer[held..]).context("cannot read stdin")?;
            let mut start = 0;
            for newline in memchr::memchr_iter(b'\n', &buffer[held..end]) {
                self.send(&buffer[start..held + newline])?;
                start = held + newline + 1;
            }
            if end == held || end - start > longest {
                // The last line needs no newline, and an endless one is refused here.
                return if start < end { self.send(&buffer[start..end]) } else { Ok(()) };
            }
            if start > 0 {
                buffer.copy_within(start..end, 0);
                self.mark()?;
            }
            held = end - start;
        }
    }

    #[inline]
    fn send(&mut self, mut line: &[u8]) -> anyhow::Result<()> {
        if !self.is_raw {
            line = line.strip_suffix(b"\r").unwrap_or(line);
            if self.sent == 0 {
                line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
            }
        }
        let (number, limit) = (self.sent + 1, self.session.max_payload());
        let message = Message { payload: line, ..self.blank };
        ensure!(
            message.size() <= limit,
            "line {number} is over the server's limit of {limit} bytes"
        );
        self.session.publish(&message)?;
        self.sent = number;
        Ok(())
    }

    fn mark(&mut self) -> Result<(), SessionError> {
        self.marks.push_back(self.sent);
        self.session.ping();
        self.session.flush()
    }

    fn receive(&mut self) -> Result<(), SessionError> {
        self.session.receive(|_| {})?;
        let answered = self.marks.len() - self.session.unanswered_pings();
        self.confirmed = self.marks.drain(..answered).next_back().unwrap_or(self.confirmed);
        Ok(())
    }

    /// Takes the server's answers, pings and errors while stdin has nothing.
    fn serve_until_readable(&mut self, stdin: &impl AsFd) -> anyhow::Result<()> {
        loop {
            let sources = [stdin.as_fd(), self.session.stream().as_fd()];
            let mut sources = sources.map(|source| PollFd::new(source, PollFlags::POLLIN));
            match poll(&mut sources, PollTimeout::NONE) {
                Err(Errno::EINTR) => continue,
                other => other?,
            };
            let [has_lines, has_answers] = sources.map(|source| source.any().unwrap_or(true));
            if has_answers {
                self.receive()?;
            }
            if has_lines {
                return Ok(());
            }
        }
    }
}
