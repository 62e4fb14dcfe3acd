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
use super::remote::Remote;
use crate::client::{self, Session, SessionError};
use crate::gossip::Message;

const READ_SIZE: usize = 256 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

#[derive(clap::Args)]
pub(super) struct Args {
    /// Where to publish, such as orders.eu.new
    subject: String,
    /// The payload. Without it, each line of stdin is a message
    message: Option<OsString>,
    /// An idempotency key: subscribers get one message for each subject and key
    #[arg(long, requires = "message")]
    key: Option<String>,
    /// Keep a byte-order mark, and carriage returns at the ends of lines
    #[arg(long, conflicts_with = "message")]
    raw: bool,
    #[command(flatten)]
    remote: Remote,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    if !client::is_subject(args.subject.as_bytes()) {
        let reason = format!("{:?} is not a subject without wildcards, such as a.b", args.subject);
        return Err(Usage(reason).into());
    }
    if args.key.as_ref().is_some_and(|key| !client::is_key(key.as_bytes())) {
        return Err(Usage("--key: expected visible ASCII characters".to_owned()).into());
    }
    let mut session = args.remote.connect()?;
    let Some(payload) = &args.message else {
        let mut lines = Lines { args: &args, session, sent: 0, confirmed: 0, marks: [].into() };
        return lines.publish_stdin().with_context(|| {
            format!("{} has confirmed {} lines", args.remote.server(), lines.confirmed)
        });
    };
    let (len, limit) = (payload.len(), session.max_payload());
    ensure!(len <= limit, "the message has {len} bytes, and the server takes at most {limit}");
    let key = args.key.as_deref().unwrap_or_default().as_bytes();
    session.publish(&Message::new(&args.subject, payload.as_bytes()).with_key(key))?;
    Ok(session.confirm()?)
}

/// Lines on their way. Nothing waits for an answer until the input has ended.
struct Lines<'a> {
    args: &'a Args,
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
        if !self.args.raw {
            line = line.strip_suffix(b"\r").unwrap_or(line);
            if self.sent == 0 {
                line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
            }
        }
        let (number, limit) = (self.sent + 1, self.session.max_payload());
        ensure!(line.len() <= limit, "line {number} is over the server's limit of {limit} bytes");
        self.session.publish(&Message::new(&self.args.subject, line))?;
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
