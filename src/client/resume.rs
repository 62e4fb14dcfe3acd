//! How a NATS client asks for a playback, and what it is sent beside the messages.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::playback::{CursorError, Playback, Start};
use crate::time::Tick;

/// Where a client sends its request, with the inbox that is to get the playback as the reply subject.
pub const RESUME_SUBJECT: &str = "$BRUIT.resume";
/// What follows each batch of messages.
pub const CURSOR_SUBJECT: &str = "$BRUIT.cursor";
/// What says why a playback cannot begin or go on.
pub const REFUSED_SUBJECT: &str = "$BRUIT.refused";

/// How often a subscriber that gets no messages is given a fresh cursor.
const REFRESH: Duration = Duration::from_secs(1);
/// A cursor comes after as many bytes of messages as it has itself, or after this long for each.
const TIME_PER_BYTE: Duration = Duration::from_nanos(2500);

/// When there is no cursor to be had, it is tried again as if it had been this long.
const RETRY_BYTES: usize = 16 << 10;

/// The request's payload.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Request {
    pub subject: String,
    pub cursor: Option<String>,
    pub since: Option<String>,
    /// It ends after this many messages, with the cursor that follows the last.
    pub max: Option<u64>,
}

impl Request {
    /// A cursor comes before a time, so a client may give both.
    pub fn start(&self) -> Result<Start<'_>, String> {
        match (&self.cursor, &self.since) {
            (Some(cursor), _) => Ok(Start::Cursor(cursor)),
            (None, Some(since)) => {
                time_ago(since).map(Start::Since).map_err(|why| format!("since: {why}"))
            }
            (None, None) => Ok(Start::Now),
        }
    }
}

/// Reads a span of time, or a moment in UTC.
pub(crate) fn time_ago(text: &str) -> Result<Duration, &'static str> {
    match humantime::parse_rfc3339_weak(&text.trim().to_ascii_uppercase()) {
        Ok(moment) => SystemTime::now().duration_since(moment).map_err(|_| "that is in the future"),
        Err(_) => humantime::parse_duration(&text.trim().to_ascii_lowercase()).map_err(
            |_| "expected a time such as 30s, or a moment in UTC such as 2027-01-31T09:00:00Z",
        ),
    }
}

/// A playback that goes to one of a client's subscriptions.
pub(super) struct Session {
    pub playback: Playback,
    /// The messages that it may still be sent.
    pub left: u64,
    /// What it has booked of the node's memory.
    pub booked: usize,
    /// The last cursor's time and length, and the bytes that have been sent since.
    cursor: Option<(Tick, usize)>,
    pub uncovered: usize,
}

impl Session {
    pub fn new(playback: Playback, max: Option<u64>) -> Self {
        Self { playback, left: max.unwrap_or(u64::MAX), booked: 0, cursor: None, uncovered: 0 }
    }

    pub fn has_begun(&self) -> bool {
        self.cursor.is_some()
    }

    pub fn cursor_due(&self) -> Tick {
        match self.cursor {
            None if self.playback.is_open() => Tick::ZERO,
            None => Tick::NEVER,
            Some((at, _)) if self.uncovered == 0 => at + REFRESH,
            Some((at, len)) => at + TIME_PER_BYTE * len.saturating_sub(self.uncovered) as u32,
        }
    }

    pub fn take_cursor(&mut self, now: Tick) -> Option<String> {
        let cursor = self.playback.cursor(now);
        self.cursor = Some((now, cursor.as_ref().map_or(RETRY_BYTES, String::len)));
        self.uncovered = usize::from(cursor.is_none());
        cursor
    }
}

impl From<CursorError> for String {
    fn from(error: CursorError) -> Self {
        error.to_string()
    }
}
