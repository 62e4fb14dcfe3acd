//! `bruit request`: asks, and prints the answers.

use std::ffi::OsString;
use std::io::{ErrorKind, Read};
use std::num::NonZeroU64;
use std::os::unix::ffi::OsStringExt;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};

use super::payloads::{Envelope, Printer, check_size};
use super::remote::Remote;
use crate::client::{self, SessionError};
use crate::gossip::Message;
use crate::settings::Value;

const ALL: u64 = u64::MAX;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    envelope: Envelope,
    /// The payload. Without it, all of stdin
    message: Option<OsString>,
    /// How many answers to wait for. `all` takes those that come until the time-out
    #[arg(long, value_name = "N|all", default_value = "1", value_parser = parse_replies)]
    replies: u64,
    /// How long to wait
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = <Duration as Value>::parse)]
    timeout: Duration,
    #[command(flatten)]
    remote: Remote,
}

fn parse_replies(text: &str) -> Result<u64, &'static str> {
    let number = text.parse().map(NonZeroU64::get).map_err(|_| "expected a number from 1, or all");
    if text.eq_ignore_ascii_case("all") { Ok(ALL) } else { number }
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    let (subject, headers) = (&args.envelope.subject, args.envelope.headers(None, false)?);
    let (mut session, server) = args.remote.connect()?;
    let mut payload = args.message.clone().unwrap_or_default().into_vec();
    if args.message.is_none() {
        let mut stdin = std::io::stdin().take((session.max_payload() as u64).saturating_add(1));
        stdin.read_to_end(&mut payload).context("cannot read stdin")?;
    }
    let inbox = client::new_inbox();
    let request = Message::new(subject, &payload).with_headers(&headers).with_reply(&inbox);
    check_size(&request, session.max_payload())?;
    session.subscribe(&inbox)?;
    session.publish(&request)?;
    session.flush()?;

    let (start, mut printer) = (Instant::now(), Printer::new(false));
    let (mut count, mut is_unheard) = (0, false);
    while count < args.replies
        && let Some(left) = args.timeout.checked_sub(start.elapsed()).filter(|it| !it.is_zero())
    {
        session.stream().set_read_timeout(Some(left))?;
        let received = session.receive(|answer| {
            is_unheard |= answer.payload.is_empty() && answer.headers.starts_with(b"NATS/1.0 503");
            if count < args.replies && !is_unheard {
                count += 1;
                printer.push(&answer);
            }
        });
        printer.flush()?;
        ensure!(!is_unheard, "nobody listens on {subject}");
        match received {
            Err(SessionError::Io(error)) if error.kind() == ErrorKind::WouldBlock => {}
            other if count < args.replies => other.with_context(|| server.clone())?,
            _ => {}
        }
    }
    let (wanted, time) = (args.replies, humantime::format_duration(args.timeout));
    ensure!(count > 0, "no answer came on {subject} within {time}");
    ensure!(
        count == wanted || wanted == ALL,
        "only {count} of {wanted} answers came within {time}"
    );
    Ok(())
}
