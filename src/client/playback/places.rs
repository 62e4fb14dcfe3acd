//! How far a playback has come in each stream.

use std::time::Duration;

use super::Source;
use super::cursor::{Entry, Places};
use super::sketch::Sketch;
use super::survey::TOLERANCE;
use crate::gossip::Position;
use crate::gossip::archive::{Birth, Bookmark, Bookmarks};
use crate::time::Tick;

/// Up to this many streams a cursor lists them. Either way it is then under 4 KiB.
const MAX_LISTED: usize = 180;
const MIN_ERRORS: usize = 260;

pub(super) struct Progress {
    pub bookmarks: Bookmarks,
    /// Where the streams begin that have none.
    pub since: Birth,
    /// The last message that was read, and its lane, until its bookmark has been moved.
    last: Option<(u8, Position)>,
}

impl Progress {
    pub fn new(since: Birth) -> Self {
        Self { bookmarks: Bookmarks::default(), since, last: None }
    }

    /// Takes the entries of a cursor of this age.
    pub fn restore(&mut self, now: Tick, age: Duration, entries: Vec<Entry>) {
        for Entry { stream, lane, number, idle, is_hearsay, is_relevant } in entries {
            let active_at = Birth::new(now, age.saturating_add(idle));
            self.bookmarks.insert(
                stream,
                Bookmark { lane, number, active_at, is_hearsay, is_relevant, is_at_end: false },
            );
        }
    }

    #[inline]
    pub fn pass(&mut self, lane: u8, position: Position) {
        if self.last.is_some_and(|(_, last)| last.stream != position.stream) {
            self.settle();
        }
        self.last = Some((lane, position));
    }

    fn settle(&mut self) {
        if let Some((lane, Position { stream, number })) = self.last.take() {
            let (number, active_at) = (number + 1, Birth::UNKNOWN);
            self.bookmarks.insert(
                stream,
                Bookmark {
                    lane,
                    number,
                    active_at,
                    is_hearsay: false,
                    is_relevant: true,
                    is_at_end: false,
                },
            );
        }
    }

    /// Takes a lane's bookmarks, once all that came with them has been read.
    pub fn take(&mut self, bookmarks: &mut Bookmarks) {
        self.settle();
        self.bookmarks.extend(bookmarks.drain());
        bookmarks.shrink_to(64);
    }

    /// `is_level` says that every stream has been read as far as it had come by `now`.
    pub fn places(&mut self, now: Tick, source: &Source, is_level: bool) -> Places {
        self.settle();
        self.bookmarks.retain(|_, it| {
            let is_kept = !it.is_at_end || it.active_at.age(now) < source.horizon();
            if !is_kept {
                self.since =
                    self.since.max(Birth::new(now, it.active_at.age(now) - 2 * source.skew()));
            }
            is_kept
        });
        if is_level && self.bookmarks.len() > MAX_LISTED {
            let busy =
                self.bookmarks.values().filter(|it| it.active_at.age(now) < TOLERANCE).count();
            let numbers = self.bookmarks.iter().map(|(stream, it)| (*stream, it.number));
            return Places::Sketched(Sketch::of(busy.max(MIN_ERRORS), numbers));
        }
        let entry = |(stream, it): (&u64, &Bookmark)| Entry {
            stream: *stream,
            lane: it.lane,
            number: it.number,
            idle: Duration::from_secs(it.active_at.age(now).as_secs()),
            is_hearsay: it.is_hearsay,
            is_relevant: it.is_relevant,
        };
        Places::Listed(self.bookmarks.iter().map(entry).collect())
    }
}
