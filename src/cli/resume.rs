//! `bruit sub --since` and `--resume`: a subscription that begins in the past, and outlives its server.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::Usage;
use super::exit::printable;
use super::payloads::Printer;
use super::remote::Remote;
use super::subscribe::say;
use crate::client::resume::{CURSOR_SUBJECT, REFUSED_SUBJECT, RESUME_SUBJECT, Request};
use crate::client::{self, GAP_SUBJECT, Session, SessionError};
use crate::gossip::Message;
use crate::node::write_private;

const FILE_VERSION: u32 = 1;
/// How long the file may lag behind what has been printed.
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
/// A server sends a cursor each second, once it has joined its cluster.
const MAX_SILENCE: Duration = Duration::from_secs(10);
const RECONNECT_REST: Duration = Duration::from_millis(50);

#[derive(Serialize, Deserialize)]
struct Saved {
    version: u32,
    #[serde(default)]
    subject: String,
    #[serde(default)]
    cursor: String,
}

/// The file that keeps the cursor.
struct Bookmark {
    path: PathBuf,
    saved_at: Option<Instant>,
    is_stale: bool,
}

impl Bookmark {
    fn load(path: &Path, subject: &str) -> Result<Option<String>, Usage> {
        if !path.try_exists().unwrap_or(true) {
            return Ok(None);
        }
        let refuse = |why: &str| Usage(format!("{}: {why}", path.display()));
        let damaged = |cause| {
            refuse(&format!("it is not a cursor file ({cause}): remove it to start afresh"))
        };
        let saved = serde_json::from_str::<Saved>(&client::read_text(path).map_err(Usage)?);
        match saved.map_err(damaged)? {
            Saved { version: FILE_VERSION, subject: its, cursor } if its == subject => {
                Ok(Some(cursor))
            }
            Saved { version: FILE_VERSION, subject: its, .. } => {
                Err(refuse(&format!("it is for {its:?}")))
            }
            Saved { version, .. } => Err(refuse(&format!(
                "it has version {version}, and this release reads {FILE_VERSION}"
            ))),
        }
    }

    fn save(&mut self, request: &Request) -> Result<()> {
        if let Some(cursor) = request.cursor.clone().filter(|_| std::mem::take(&mut self.is_stale))
        {
            let saved = Saved { version: FILE_VERSION, subject: request.subject.clone(), cursor };
            let text = serde_json::to_string(&saved)? + "\n";
            write_private(&self.path, &text)
                .with_context(|| format!("cannot write {}", self.path.display()))?;
            self.saved_at = Some(Instant::now());
        }
        Ok(())
    }
}

struct Reader {
    /// Its cursor and count are kept up with what has been printed.
    request: Request,
    bookmark: Option<Bookmark>,
    printer: Printer,
    /// The signal that has asked it to stop, or zero.
    signal: Arc<AtomicUsize>,
}

/// Why a connection has ended before the subscription has.
enum Break {
    Server(anyhow::Error),
    Fatal(anyhow::Error),
}

pub(super) fn run(
    mut request: Request,
    file: Option<PathBuf>,
    printer: Printer,
    remote: &Remote,
) -> Result<()> {
    let signal = Arc::<AtomicUsize>::default();
    if let Some(path) = &file {
        request.cursor = Bookmark::load(path, &request.subject)?;
        for number in [SIGINT, SIGTERM] {
            signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
        }
    }
    let bookmark = file.map(|path| Bookmark { path, saved_at: None, is_stale: false });
    let mut reader = Reader { request, bookmark, printer, signal };
    let outcome = reader.follow(remote);
    reader.bookmark.as_mut().map_or(Ok(()), |it| it.save(&reader.request)).and(outcome)?;
    match reader.signal.load(Ordering::Relaxed) {
        0 => Ok(()),
        signal => std::process::exit(128 + signal as i32),
    }
}

impl Reader {
    fn is_stopped(&self) -> bool {
        self.signal.load(Ordering::Relaxed) != 0
    }

    fn follow(&mut self, remote: &Remote) -> Result<()> {
        let (mut turn, mut complaint) = (0, String::new());
        while !self.is_stopped() {
            let error = match remote.connect_from(turn) {
                Ok((mut session, server, number)) => {
                    complaint.clear();
                    turn = number + 1;
                    match self.read(&mut session, &server) {
                        Ok(()) => break,
                        Err(Break::Server(error)) => error.context(server),
                        Err(Break::Fatal(error)) => return Err(error),
                    }
                }
                Err(error) => error,
            };
            // With no cursor there is no place to keep, and the address is more likely wrong.
            let may_wait = self.request.cursor.is_some() && !error.is::<Usage>();
            let Some(bookmark) = self.bookmark.as_mut().filter(|_| may_wait) else {
                return Err(error);
            };
            bookmark.save(&self.request)?;
            let cause = printable(&format!("{error:#}"));
            if cause != complaint {
                say(&format!("{cause}: reconnecting"));
                complaint = cause;
            }
            std::thread::sleep(RECONNECT_REST);
        }
        Ok(())
    }

    fn read(&mut self, session: &mut Session<TcpStream>, server: &str) -> Result<(), Break> {
        let lost = |error: SessionError| Break::Server(error.into());
        let (inbox, request) =
            (client::new_inbox(), serde_json::to_vec(&self.request).expect("it is plain data"));
        let request = Message { reply: inbox.as_bytes(), ..Message::new(RESUME_SUBJECT, &request) };
        super::payloads::check_size(&request, session.max_payload()).map_err(Break::Fatal)?;
        session
            .subscribe(&inbox)
            .and_then(|()| session.publish(&request))
            .and_then(|()| session.flush())
            .map_err(lost)?;
        session
            .stream()
            .set_read_timeout(Some(SAVE_INTERVAL))
            .map_err(|it| Break::Server(it.into()))?;

        // Messages are printed once their cursor has come, so none is printed again after a move.
        let mut batch = Batch::default();
        let (mut heard_at, mut is_subscribed) = (Instant::now(), false);
        self.printer.discard();
        while !self.is_stopped() && (self.request.max != Some(0) || !is_subscribed) {
            let received =
                session.receive(|message| batch.take(&message, &inbox, &mut self.printer));
            if let Some((cursor, count)) = batch.covered.take() {
                batch.gaps.drain(..batch.covered_gaps).for_each(|gap| say(&format!("gap: {gap}")));
                self.printer.flush_covered().map_err(|it| Break::Fatal(it.into()))?;
                (self.request.cursor, self.request.max) =
                    (Some(cursor), self.request.max.map(|it| it.saturating_sub(count)));
                self.bookmark.iter_mut().for_each(|it| it.is_stale = true);
            }
            let is_due = |it: &&mut Bookmark| {
                !is_subscribed || it.saved_at.is_none_or(|at| at.elapsed() >= SAVE_INTERVAL)
            };
            self.bookmark
                .as_mut()
                .filter(is_due)
                .map_or(Ok(()), |it| it.save(&self.request))
                .map_err(Break::Fatal)?;
            if batch.has_begun && !std::mem::replace(&mut is_subscribed, true) {
                say(&format!("subscribed to {} on {server}", self.request.subject));
            }
            if let Some(reason) = batch.refusal.take() {
                return Err(Break::Fatal(anyhow!("{server}: {reason}")));
            }
            match received {
                Ok(()) => heard_at = Instant::now(),
                Err(SessionError::Io(it)) if it.kind() == ErrorKind::WouldBlock => {
                    check_silence(heard_at).map_err(Break::Server)?
                }
                Err(error @ SessionError::Refused(_)) if !is_subscribed => {
                    return Err(Break::Fatal(anyhow!("{server}: {error}")));
                }
                Err(error) => return Err(lost(error)),
            }
        }
        Ok(())
    }
}

fn check_silence(heard_at: Instant) -> Result<()> {
    if heard_at.elapsed() > MAX_SILENCE {
        bail!("it has been silent for {MAX_SILENCE:?}");
    }
    Ok(())
}

/// What has come on one connection and has not been printed.
#[derive(Default)]
struct Batch {
    has_begun: bool,
    /// The last cursor, and the messages before it.
    covered: Option<(String, u64)>,
    uncovered: u64,
    gaps: Vec<String>,
    covered_gaps: usize,
    refusal: Option<String>,
}

impl Batch {
    #[inline]
    fn take(&mut self, message: &Message<'_>, inbox: &str, printer: &mut Printer) {
        let text = || printable(&String::from_utf8_lossy(message.payload));
        match str::from_utf8(message.subject).unwrap_or_default() {
            CURSOR_SUBJECT => {
                let count = self.covered.take().map_or(0, |(_, count)| count)
                    + std::mem::take(&mut self.uncovered);
                (self.covered, self.covered_gaps, self.has_begun) =
                    (Some((text(), count)), self.gaps.len(), true);
                printer.cover();
            }
            GAP_SUBJECT => self.gaps.push(text()),
            REFUSED_SUBJECT => self.refusal = Some(text()),
            subject if subject == inbox => {
                self.refusal = Some("it is not a server that can resume".to_owned())
            }
            _ => {
                printer.push(message);
                self.uncovered += 1;
            }
        }
    }
}
