//! A subscription that can begin in the past, and go on at another node from where it stopped.
//!
//! The lanes read for it from retention, and hand it what they find in trays. It keeps a bookmark for
//! each stream, and those make its cursor. No node remembers anything of it once it has gone.

pub(crate) mod cursor;
mod places;
mod sketch;
mod survey;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use cursor::CursorError;
use cursor::{Cursor, Places, digest};
use places::Progress;
use survey::Survey;

use super::INBOX_PREFIX;
use super::interest::is_hidden;
use crate::dedup::{Sighting, Table};
use crate::gossip::archive::{Admission, Archive, Birth, Bookmarks, Order, Tray, Trays};
use crate::gossip::state::Wake;
use crate::gossip::wants::{Want, Wants};
use crate::gossip::{Config, Gap, Message, NodeId, Position, Profile, Subjects, batch};
use crate::time::Tick;

/// The keys that one playback remembers.
const KEYS: usize = 1 << 16;
/// How finely a cursor tells the time.
const CURSOR_TICK: Duration = Duration::from_millis(1);
/// How long a node that has just started waits before it guesses again.
const SURVEY_REST: Duration = Duration::from_millis(100);

/// Where a playback begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start<'a> {
    /// With what is published from now on.
    Now,
    /// With what was published this long ago.
    Since(Duration),
    /// After the last message that came before this cursor was given out.
    Cursor(&'a str),
}

/// What all of a node's playbacks draw on.
pub(crate) struct Source {
    archive: Archive,
    wants: Option<Wants>,
    id: NodeId,
    config: Arc<Config>,
    /// What the wall clock reads at some time.
    wall: Box<dyn Fn(Tick) -> Duration + Send + Sync>,
    member_memory: Duration,
    key_window: Duration,
}

impl Source {
    pub fn new(
        profile: &Profile,
        member_memory: Duration,
        key_window: Duration,
        wall: impl Fn(Tick) -> Duration + Send + Sync + 'static,
    ) -> Self {
        Self {
            archive: profile.archive.clone(),
            wants: profile.wants.clone(),
            id: profile.identity.id(),
            config: profile.config.clone(),
            wall: Box::new(wall),
            member_memory,
            key_window,
        }
    }

    /// A stream that has been silent for this long needs no bookmark.
    fn horizon(&self) -> Duration {
        self.config.forget_after() / 3
    }

    /// How far two nodes' clocks may differ.
    fn skew(&self) -> Duration {
        Duration::from_secs(10).min(self.horizon() / 4)
    }
}

enum Phase {
    /// Until every lane has admitted it.
    Opening,
    Playing,
    Refused(CursorError),
}

pub(crate) struct Playback {
    source: Arc<Source>,
    pattern: Box<[u8]>,
    wake: Wake,
    phase: Phase,
    /// Who gave out the cursor that it began with, and when.
    issue: Option<(NodeId, Birth)>,
    survey: Option<Box<Survey>>,
    /// What keeps its pattern imported, and the version of the node's wants that it waits for.
    want: Option<(Want, u64)>,
    trays: Option<Arc<Trays>>,
    round: Round,
    progress: Progress,
    /// A gap that comes before all else, and whether it is yet to be read.
    notice: (Gap, bool),
    keys: Option<Table>,
}

/// The trays that were taken together.
#[derive(Default)]
struct Round {
    taken: Vec<Tray>,
    taken_at: Tick,
    /// A bit for each lane whose tray is yet to be read, and the place in the lowest of those.
    unread: u64,
    cursor: batch::Cursor,
    /// Whether the key of the next message has been found to be new.
    is_checked: bool,
}

impl Playback {
    /// `pattern` is well-formed. Other threads call `wake` when there is something to fetch.
    pub fn open(
        source: &Arc<Source>,
        now: Tick,
        pattern: &[u8],
        start: Start<'_>,
        wake: Wake,
    ) -> Result<Self, CursorError> {
        let (mut issue, mut survey) = (None, None);
        let progress = match start {
            Start::Now => Progress::new(Birth::new(now, Duration::ZERO)),
            Start::Since(span) => Progress::new(Birth::new(now, span)),
            Start::Cursor(text) => {
                let cursor = Cursor::read(text.as_bytes())?;
                let wall = (source.wall)(now);
                if cursor.lanes != source.config.lanes {
                    return Err(CursorError::OtherNetwork);
                } else if cursor.pattern != u32::from_le_bytes(digest(pattern)) {
                    return Err(CursorError::OtherSubject);
                } else if cursor.issued_at > wall + source.skew() {
                    return Err(CursorError::Future);
                }
                let age = wall.saturating_sub(cursor.issued_at);
                // Its time is rounded down, which could put it before its own node's start.
                issue = Some((cursor.issuer, Birth::new(now, age.saturating_sub(CURSOR_TICK))));
                let mut progress = Progress::new(Birth::new(now, age + cursor.reach));
                match cursor.places {
                    Places::Listed(entries) => progress.restore(now, age, entries),
                    Places::Sketched(sketch) => survey = Some(Survey::new(sketch).into()),
                }
                progress
            }
        };
        let want = source.wants.as_ref().map(|wants| {
            let want = wants.add(pattern);
            let version = if start == Start::Now { want.version() } else { wants.rewind() };
            (want, version)
        });
        let taken = (0..source.config.lanes).map(|_| Tray::default()).collect();
        let mut playback = Self {
            source: source.clone(),
            pattern: pattern.into(),
            wake,
            phase: Phase::Opening,
            issue,
            survey,
            want,
            trays: None,
            round: Round { taken, ..Round::default() },
            progress,
            notice: (Gap { subjects: Subjects::of(pattern), ..Gap::unknown(None) }, false),
            keys: None,
        };
        playback.order(now, now);
        Ok(playback)
    }

    /// Has the lanes begin afresh.
    fn order(&mut self, now: Tick, not_before: Tick) {
        let since = match (&self.survey, self.issue) {
            (Some(survey), Some((_, issued_at))) => survey.time(now, issued_at),
            // It has had nothing of a stream that it has no bookmark for, so an earlier start repeats nothing.
            (None, Some(_)) => Birth::new(now, self.progress.since.age(now) + self.source.skew()),
            (_, None) => self.progress.since,
        };
        let mut by_lane = vec![Bookmarks::default(); self.source.config.lanes.into()];
        self.progress
            .bookmarks
            .iter()
            .for_each(|(id, it)| _ = by_lane[usize::from(it.lane)].insert(*id, *it));
        let order = |lane| Order {
            pattern: self.pattern.clone(),
            bookmarks: std::mem::take(&mut by_lane[usize::from(lane)]),
            since,
            issue: self.issue,
            is_survey: self.survey.is_some(),
            not_before,
            wants: self.want.as_ref().map_or(0, |(_, version)| *version),
            is_hidden,
        };
        self.trays = Some(self.source.archive.open(self.wake.clone(), order));
    }

    pub fn pattern(&self) -> &[u8] {
        &self.pattern
    }

    /// Whether every lane has taken it on, so that it has a cursor.
    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Playing)
    }

    /// Whether the node has stopped.
    pub fn is_over(&self) -> bool {
        self.source.archive.is_closed()
    }

    /// About the most memory that it and its lanes hold for it.
    pub fn bytes(&self) -> usize {
        (256 << 10) + 256 * self.progress.bookmarks.len()
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.trays.as_ref().is_some_and(|trays| trays.has_news())
    }

    /// Takes what the lanes have read, if all that was taken before has been read. Returns whether
    /// there is anything for [`Playback::next`].
    pub fn fetch(&mut self, now: Tick) -> Result<bool, CursorError> {
        if matches!(self.phase, Phase::Opening) {
            self.take_admissions(now);
        }
        match self.phase {
            Phase::Opening => return Ok(false),
            Phase::Refused(error) => return Err(error),
            Phase::Playing => {}
        }
        if self.has_next() {
            return Ok(true);
        }
        let (Some(trays), round) = (&self.trays, &mut self.round) else { return Ok(false) };
        (round.unread, round.taken_at) = (trays.take_news(), now);
        for lane in (0..round.taken.len() as u8).filter(|lane| round.unread >> lane & 1 != 0) {
            let (mut tray, taken) = (trays.lock(lane), &mut round.taken[usize::from(lane)]);
            std::mem::swap(&mut tray.batch, &mut taken.batch);
            std::mem::swap(&mut tray.bookmarks, &mut taken.bookmarks);
            (taken.is_behind, taken.is_partial, taken.has_keys) =
                (tray.is_behind, tray.is_partial, std::mem::take(&mut tray.has_keys));
            if std::mem::take(&mut tray.is_full) {
                drop(tray);
                self.source.archive.bells.ring(lane);
            }
        }
        Ok(self.has_next())
    }

    fn take_admissions(&mut self, now: Tick) {
        let Some(trays) = self.trays.clone() else { return };
        let lanes = 0..self.source.config.lanes;
        trays.take_news();
        let admission = |lane| {
            let tray = trays.lock(lane);
            tray.admission.filter(|_| self.survey.is_none() || !tray.is_behind)
        };
        let Some(all) = lanes.clone().map(admission).collect::<Option<Vec<Admission>>>() else {
            return;
        };
        // Every tray has had news by now, though the flags were cleared above.
        lanes.clone().for_each(|lane| trays.announce(lane, false));

        let age = self.issue.map_or(Duration::ZERO, |(_, at)| at.age(now));
        let is_continuous = all.iter().all(|it| it.is_continuous);
        if is_continuous
            && self.issue.is_some()
            && age < self.source.member_memory
            && !all.iter().any(|it| it.is_familiar)
        {
            (self.phase, self.trays) = (Phase::Refused(CursorError::OtherNetwork), None);
            return;
        }
        let Some(mut survey) = self.survey.take() else {
            let is_stale = age >= self.source.config.forget_after() / 2;
            self.notice.1 |= is_stale || !is_continuous || all.iter().any(|it| it.lacks_stream);
            self.phase = Phase::Playing;
            return;
        };

        lanes.for_each(|lane| survey.found.extend(trays.lock(lane).bookmarks.drain()));
        let mut not_before = now;
        if let Some(bookmarks) = survey.conclude(Birth::new(now, age + self.source.horizon())) {
            self.progress.bookmarks = bookmarks;
        } else if !all.iter().all(|it| it.is_settled) {
            (self.survey, not_before) = (Some(survey), now + SURVEY_REST);
        } else if age < self.source.config.retention_time && survey.try_another() {
            self.survey = Some(survey);
        } else {
            (self.progress.since, self.issue, self.notice.1) = (Birth::new(now, age), None, true);
        }
        self.order(now, not_before);
    }

    /// Whether there is more of what was last fetched. It notes the trays that have been read.
    #[inline]
    pub fn has_next(&mut self) -> bool {
        let Round { taken, taken_at, unread, cursor, is_checked } = &mut self.round;
        while *unread != 0 {
            let lane = unread.trailing_zeros() as u8;
            let tray = &mut taken[usize::from(lane)];
            while tray.has_keys && !*is_checked && cursor.has_more(&tray.batch) {
                let mut ahead = cursor.clone();
                let next = ahead.next(&tray.batch).and_then(Result::ok);
                *is_checked = next
                    .is_none_or(|(_, it)| !is_repeat(&mut self.keys, &self.source, *taken_at, &it));
                if !*is_checked {
                    ahead.position.inspect(|at| self.progress.pass(lane, *at));
                    *cursor = ahead;
                }
            }
            if cursor.has_more(&tray.batch) {
                return true;
            }
            self.progress.take(&mut tray.bookmarks);
            tray.batch.clear();
            (*unread, *cursor) = (*unread & (*unread - 1), cursor.restart());
        }
        self.notice.1
    }

    /// The next message with its origin, or the next gap. Ask [`Playback::has_next`] first.
    #[inline]
    pub fn next(&mut self) -> Option<Result<(NodeId, Message<'_>), &Gap>> {
        if std::mem::take(&mut self.notice.1) {
            return Some(Err(&self.notice.0));
        }
        let lane = self.round.unread.trailing_zeros();
        let next = self.round.cursor.next(&self.round.taken.get(lane as usize)?.batch)?;
        self.round.is_checked = false;
        self.round
            .cursor
            .position
            .filter(|_| next.is_ok())
            .inspect(|at| self.progress.pass(lane as u8, *at));
        Some(next)
    }

    /// Where the last message stands in its stream.
    pub fn position(&self) -> Option<Position> {
        self.round.cursor.position
    }

    /// The cursor after the last message that was read. There is none until it is open, nor while
    /// a great many streams are at different times.
    pub fn cursor(&mut self, now: Tick) -> Option<String> {
        let is_read = !self.has_next();
        if !self.is_open() || self.notice.1 {
            return None;
        }
        let Round { taken, taken_at, .. } = &self.round;
        let is_level = is_read && taken.iter().all(|tray| !tray.is_behind && !tray.is_partial);
        let places = self.progress.places(*taken_at, &self.source, is_level);
        let cursor = Cursor {
            lanes: self.source.config.lanes,
            pattern: u32::from_le_bytes(digest(&self.pattern)),
            issuer: self.source.id,
            issued_at: (self.source.wall)(now).saturating_sub(now - *taken_at),
            reach: self.progress.since.age(*taken_at),
            places,
        };
        Some(cursor.write()).filter(|text| text.len() <= cursor::MAX_LEN)
    }
}

/// Its own node drops what a publisher repeats, so this is for those that two nodes have published.
fn is_repeat(keys: &mut Option<Table>, source: &Source, now: Tick, message: &Message<'_>) -> bool {
    // Catching up squeezes time, so with a shorter window it would drop keys that were rightly used again.
    let applies = source.key_window >= source.config.retention_time
        && !message.key.is_empty()
        && message.reply.is_empty()
        && !message.subject.starts_with(INBOX_PREFIX.as_bytes());
    if applies && keys.is_none() {
        *keys = Table::new(KEYS, source.key_window).ok();
    }
    keys.as_ref().is_some_and(|it| {
        applies && it.insert(now, it.key(message.subject, message.key)) == Sighting::Repeat
    })
}
