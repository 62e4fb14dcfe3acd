//! `bruit sub`: prints each payload as a line.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::Usage;
use super::exit::printable;
use super::payloads::Printer;
use super::remote::Remote;
use crate::client::resume::{Request, time_ago};
use crate::client::{self, GAP_SUBJECT, SessionError};
use crate::gossip::{Gap, subject::RESERVED_PREFIX};

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to receive: * stands for one token, and > for all that follow
    subject: String,
    /// Join this queue group, whose members share the messages among them
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Begin with what was published this long ago, such as 30s, or since this moment in UTC
    #[arg(long, value_name = "TIME", conflicts_with = "queue")]
    since: Option<String>,
    /// Keep a cursor in this file, begin there if it exists, and move among the servers when one fails
    #[arg(long, value_name = "FILE", conflicts_with = "queue")]
    resume: Option<PathBuf>,
    /// Exit after this many messages
    #[arg(long, short = 'n', value_name = "N")]
    count: Option<u64>,
    /// Print each message's subject and a space before its payload
    #[arg(long)]
    subjects: bool,
    #[command(flatten)]
    remote: Remote,
}

pub(super) fn run(args: Args) -> anyhow::Result<()> {
    if !client::is_pattern(args.subject.as_bytes()) {
        let reason = format!("{:?} is not a subject pattern such as orders.>", args.subject);
        return Err(Usage(reason).into());
    }
    if let Some(name) = args.queue.as_ref().filter(|name| !client::is_queue_name(name.as_bytes())) {
        return Err(Usage(format!(
            "{name:?} is not a queue group's name: one word of up to 1,024 bytes"
        ))
        .into());
    }
    if args.since.is_some() || args.resume.is_some() {
        // This host's clock gives the span, so the server's need not agree with it.
        let span = args
            .since
            .as_deref()
            .map(time_ago)
            .transpose()
            .map_err(|why| Usage(format!("--since: {why}")))?;
        let since = span.map(|span| format!("{}ms", span.as_millis()));
        let request = Request { subject: args.subject, cursor: None, since, max: args.count };
        return super::resume::run(request, args.resume, Printer::new(args.subjects), &args.remote);
    }
    let (mut session, server) = args.remote.connect()?;
    // Only a subscription that names the notices keeps the server from closing at a gap.
    session.subscribe(GAP_SUBJECT)?;
    match session.confirm() {
        Err(SessionError::Refused(why)) => {
            say(&format!("gaps will go unreported: {}", printable(&why)));
        }
        other => other.with_context(|| server.to_owned())?,
    }
    session.subscribe_in(&args.subject, args.queue.as_deref())?;
    // A job that was sent here after the last one that is printed would be lost to the group.
    if let Some(count) = args.count.filter(|_| args.queue.is_some()) {
        session.unsubscribe_after(count)?;
    }
    session.ping();
    session.flush()?;

    let (mut left, mut is_subscribed) = (args.count.unwrap_or(u64::MAX), false);
    let mut printer = Printer::new(args.subjects);
    while left > 0 || !is_subscribed {
        let received = session.receive_each(|sid, message| {
            let shown = || printable(&String::from_utf8_lossy(message.payload));
            if sid == b"1" {
                if concerns(message.payload, &args.subject) {
                    say(&format!("gap: {}", shown()));
                }
                return;
            }
            if left == 0 {
                return;
            }
            left -= 1;
            printer.push(&message);
        });
        if !is_subscribed && received.is_ok() && session.unanswered_pings() == 0 {
            is_subscribed = true;
            say(&format!("subscribed to {} on {server}", args.subject));
        }
        printer.flush()?;
        if left > 0 || !is_subscribed {
            received.with_context(|| server.to_owned())?;
        }
    }
    Ok(())
}

/// Whether a gap notice may be about messages that `pattern` covers.
fn concerns(notice: &[u8], pattern: &str) -> bool {
    let overlaps = |gap: Gap| gap.subjects.overlaps(pattern.as_bytes());
    !pattern.starts_with(RESERVED_PREFIX)
        && serde_json::from_slice(notice).ok().is_none_or(overlaps)
}

pub(super) fn say(line: &str) {
    // A closed stderr is no reason to stop printing messages.
    let _ = writeln!(std::io::stderr(), "bruit: {line}");
}
