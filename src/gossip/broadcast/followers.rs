//! The subscribers that read a lane's retention with cursors of their own, at their own pace.
//!
//! They read the past and the present alike, so there is no seam between the two. Nothing is done
//! for them as a frame comes in: they find what has moved by looking at what retention has gained.

use std::collections::VecDeque;
use std::sync::Weak;
use std::time::Duration;

use super::delivery::Translation;
use super::frame::aliases;
use super::peers::PeerIndex;
use super::reader::Scratch;
use super::retention::{Birth, Offset};
use super::scope::{Scope, Shared};
use super::signal::Missing;
use super::stream::Stream;
use super::streams::{Slot, Streams};
use super::track::{Progress, Reading, Track};
use super::writer::Store;
use crate::gossip::archive::{Admission, Archive, Bookmark, Order, Tray, Trays};
use crate::gossip::context::Context;
use crate::gossip::{Delivery, Gap, NodeId};
use crate::time::Tick;

/// A tray takes no more once it holds this much.
const TRAY_BYTES: usize = 64 << 10;
/// What all followers together read in one turn, so that live traffic does not wait for them.
const TURN_BYTES: usize = 32 << 10;
/// What one of them reads of one stream before the next has its turn.
const STREAM_BYTES: usize = 32 << 10;
/// How long word of a stream may take to come, and how long after the node's start.
const NEWS_TIME: Duration = Duration::from_millis(500);
const STARTING_TIME: Duration = Duration::from_secs(2);
/// How long it waits before it calls a cursor foreign. A node that has crashed is found again by then.
const STRANGER_TIME: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_millis(20);
/// What turning to a stream costs, in bytes that could have been read instead.
const VISIT_COST: usize = 256;
const MAX_NOTICES: usize = 64;

/// What the lane knows of its node's past and present.
pub struct Standing<'a> {
    pub started_at: Tick,
    /// Since when the cluster has been running without a break.
    pub history: Birth,
    pub is_linked: bool,
    /// The version of the node's wants that holds for all that the lane has and will get.
    pub wants: u64,
    /// Whether a node is in the member list, on the lane that keeps it.
    pub knows: &'a dyn Fn(NodeId) -> Option<bool>,
}

struct Follower {
    order: Order,
    trays: Weak<Trays>,
    /// Until it is admitted, when it was ordered.
    ordered_at: Option<Tick>,
    /// By slot, each with whether it is in the queue.
    tracks: Vec<(Option<Track>, bool)>,
    queue: VecDeque<Slot>,
    /// The tracks that wait for something, and when to look at them again.
    waiting: Vec<Slot>,
    retry_at: Tick,
    notices: Vec<Gap>,
    /// Since when its tray has been full.
    stalled_at: Option<Tick>,
}

pub struct Followers {
    lane: u8,
    archive: Archive,
    all: VecDeque<Follower>,
    /// How far retention has been looked through.
    seen_to: Offset,
    due: Tick,
    scratch: Scratch,
    translation: Translation,
}

impl Followers {
    pub fn new(lane: u8, archive: Archive) -> Self {
        let (all, seen_to, scratch, translation) = Default::default();
        Self { lane, archive, all, seen_to, due: Tick::NEVER, scratch, translation }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    #[inline]
    pub fn deadline(&self, shared: &Shared) -> Tick {
        if !self.is_empty() && self.seen_to < shared.retention.extent().end {
            Tick::ZERO
        } else {
            self.due
        }
    }

    /// Takes new orders, and goes on for those whose trays have been emptied.
    pub fn answer_bell(&mut self, now: Tick, shared: &mut Shared) {
        if self.is_empty() {
            self.seen_to = shared.retention.extent().end;
        }
        for (order, trays) in self.archive.take_orders(self.lane) {
            let (tracks, queue, waiting, notices, stalled_at) = Default::default();
            let (ordered_at, retry_at) = (Some(now), Tick::NEVER);
            self.all.push_back(Follower {
                order,
                trays,
                ordered_at,
                tracks,
                queue,
                waiting,
                retry_at,
                notices,
                stalled_at,
            });
        }
    }

    pub fn handle_missing(
        &mut self,
        scope: &Scope<'_>,
        stream: &Stream,
        from: PeerIndex,
        missing: &Missing<'_>,
    ) {
        let tracks = self
            .all
            .iter_mut()
            .filter_map(|it| it.tracks.get_mut(stream.tag.slot as usize)?.0.as_mut());
        for recall in tracks.filter_map(|track| track.recall.as_mut()) {
            recall.handle_missing(scope, stream, from, missing);
        }
    }

    pub fn poll(&mut self, store: &mut Store<'_>, standing: &Standing<'_>) {
        self.all.retain(|follower| follower.trays.strong_count() > 0);
        self.take_news(store);
        let (mut budget, mut served) = (TURN_BYTES, 0);
        self.due = Tick::NEVER;
        for follower in &mut self.all {
            served += usize::from(budget > 0);
            if follower.ordered_at.is_some() {
                follower.admit(self.lane, store, standing);
            }
            if follower.ordered_at.is_none() && budget > 0 {
                follower.serve(
                    self.lane,
                    store,
                    &mut budget,
                    (&mut self.scratch, &mut self.translation),
                );
            }
            self.due = self.due.min(follower.deadline(store.cx.now));
        }
        // Those who got nothing in this turn come first in the next.
        self.all.rotate_left(served);
    }

    fn take_news(&mut self, Store { shared, streams, .. }: &mut Store<'_>) {
        let (retention, is_wanted) = (&shared.retention, !self.all.is_empty());
        let mut news = shared.deliveries.news.take().unwrap_or_default();
        if self.seen_to < retention.extent().start {
            news.stirred.extend(0..streams.end());
        }
        let mut last = None;
        let moved = retention.frames_from(self.seen_to).flat_map(aliases);
        news.stirred.extend(moved.filter(|slot| last.replace(*slot) != Some(*slot)));
        self.seen_to = retention.extent().end;

        for follower in self.all.iter_mut().filter(|it| it.ordered_at.is_none()) {
            for slot in &news.restarted {
                follower
                    .tracks
                    .get_mut(*slot as usize)
                    .and_then(|it| it.0.as_mut())
                    .into_iter()
                    .for_each(Track::unseat);
            }
            news.stirred.iter().for_each(|slot| follower.stir(*slot));
            for gap in
                news.notices.iter().filter(|gap| gap.subjects.overlaps(&follower.order.pattern))
            {
                follower.notices.truncate(MAX_NOTICES);
                follower.notices.push(if follower.notices.len() < MAX_NOTICES {
                    *gap
                } else {
                    Gap::unknown(None)
                });
            }
        }
        news.clear();
        shared.deliveries.news = is_wanted.then_some(news);
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        self.archive.close();
        let unanswered = self.archive.take_orders(self.lane).into_iter().map(|(_, trays)| trays);
        for trays in unanswered.chain(self.all.drain(..).map(|it| it.trays)) {
            trays.upgrade().inspect(|trays| trays.announce(self.lane, true));
        }
    }
}

impl Follower {
    fn deadline(&self, now: Tick) -> Tick {
        match (self.ordered_at, self.stalled_at) {
            (Some(_), _) => now + RETRY,
            (_, Some(_)) => Tick::NEVER,
            _ if self.queue.is_empty() && self.notices.is_empty() => self.retry_at,
            _ => now,
        }
    }

    fn stir(&mut self, slot: Slot) {
        if self.tracks.len() <= slot as usize {
            self.tracks.resize_with(slot as usize + 1, Default::default);
        }
        if !std::mem::replace(&mut self.tracks[slot as usize].1, true) {
            self.queue.push_back(slot);
        }
    }

    /// Begins once the lane knows all that the order refers to, or has had time to.
    fn admit(&mut self, lane: u8, Store { cx, streams, .. }: &Store<'_>, standing: &Standing<'_>) {
        let (order, Some(trays)) = (&mut self.order, self.trays.upgrade()) else { return };
        if cx.now < order.not_before || standing.wants < order.wants {
            return;
        }
        let starting_time =
            if standing.is_linked { STARTING_TIME } else { STARTING_TIME.max(cx.config.join_wait) };
        let is_settled = cx.now - standing.started_at >= starting_time;
        let is_known = |stream: &u64| streams.find(*stream).is_some();
        let knows_issuer = order.issue.and_then(|(issuer, _)| (standing.knows)(issuer));
        let admission = Admission {
            is_continuous: order.issue.is_none_or(|(_, at)| standing.history <= at),
            is_familiar: knows_issuer.unwrap_or(lane == 0) || order.bookmarks.keys().any(is_known),
            lacks_stream: order.bookmarks.iter().any(|(id, it)| it.is_relevant && !is_known(id)),
            is_settled,
        };
        let is_stranger = knows_issuer == Some(false) && !admission.is_familiar;
        let patience = if is_stranger { STRANGER_TIME } else { NEWS_TIME };
        let may_wait = !is_settled || self.ordered_at.is_some_and(|at| cx.now - at < patience);
        if may_wait && (!admission.is_continuous || admission.lacks_stream || is_stranger) {
            return;
        }

        let mut tray = trays.lock(lane);
        // They are kept, in case the streams turn up, but cause no further notice.
        let unknown = order.bookmarks.iter().filter(|(id, _)| !is_known(id));
        tray.bookmarks.extend(
            unknown.map(|(id, it)| (*id, Bookmark { is_relevant: false, is_at_end: true, ..*it })),
        );
        (tray.admission, tray.is_behind, self.ordered_at) =
            (Some(admission), streams.len() > 0, None);
        drop(tray);
        trays.announce(lane, true);
        (0..streams.end()).for_each(|slot| self.stir(slot));
    }

    fn serve(
        &mut self,
        lane: u8,
        store: &mut Store<'_>,
        budget: &mut usize,
        (scratch, translation): (&mut Scratch, &mut Translation),
    ) {
        let Store { cx, shared, streams } = store;
        if self.retry_at <= cx.now {
            self.retry_at = Tick::NEVER;
            std::mem::take(&mut self.waiting).into_iter().for_each(|slot| self.stir(slot));
        }
        let has_work = !self.queue.is_empty() || !self.notices.is_empty();
        let Some(trays) = has_work.then(|| self.trays.upgrade()).flatten() else { return };
        let mut guard = trays.lock(lane);
        let tray = &mut *guard;
        let (size, was_behind) = (tray.batch.size(), tray.is_behind);
        if size < TRAY_BYTES {
            // Whole streams may have come and gone meanwhile.
            let was_away = self
                .stalled_at
                .take()
                .is_some_and(|at| cx.now - at >= cx.config.forget_after() / 2);
            let notices = self.notices.drain(..).chain(was_away.then(|| Gap::unknown(None)));
            notices.for_each(|gap| tray.batch.push(Delivery::Gap(&gap), 0));
        }
        while *budget > 0
            && tray.batch.size() < TRAY_BYTES
            && let Some(slot) = self.queue.pop_front()
        {
            self.tracks[slot as usize].1 = false;

            let progress = if self.awaits_predecessor(cx, streams, slot) {
                Progress::Waiting
            } else if let Some(stream) = streams.get_mut(slot) {
                let (order, track) = (&mut self.order, &mut self.tracks[slot as usize].0);
                track.take_if(|track| track.stream != stream.tag.id);
                let track = track.get_or_insert_with(|| {
                    Track::new(stream, order.bookmarks.remove(&stream.tag.id), order.since)
                });
                let mut reading = Reading {
                    order,
                    out: &mut tray.batch,
                    has_keys: &mut tray.has_keys,
                    budget: STREAM_BYTES,
                    scratch,
                    translation,
                };
                let scope = &mut stream.scope(cx, shared);
                track.read(scope, stream, &mut reading);
                *budget = budget.saturating_sub(STREAM_BYTES - reading.budget + VISIT_COST);
                note(tray, scope, stream, track.bookmark(scope, stream, lane, &order.pattern));
                track.progress
            } else {
                self.tracks[slot as usize].0 = None;
                continue;
            };
            match progress {
                Progress::AtEnd => {}
                Progress::OutOfBudget => self.stir(slot),
                Progress::Waiting => {
                    self.waiting.push(slot);
                    self.retry_at = self.retry_at.min(cx.now + RETRY);
                }
            }
        }
        tray.is_full = tray.batch.size() >= TRAY_BYTES;
        tray.is_behind = !self.queue.is_empty() || !self.waiting.is_empty();
        self.stalled_at = self.stalled_at.or(Some(cx.now)).filter(|_| tray.is_full);
        let is_urgent = (size == 0 && !tray.batch.is_empty()) || (was_behind && !tray.is_behind);
        drop(guard);
        trays.announce(lane, is_urgent);
    }

    /// Whether a stream that its origin gave up for this one may still have messages that come first.
    fn awaits_predecessor(&self, cx: &Context, streams: &Streams, slot: Slot) -> bool {
        let is_unread = |it: &&Stream| {
            self.tracks[slot as usize].0.as_ref().is_none_or(|track| track.stream != it.tag.id)
        };
        let Some(stream) = streams.get(slot).filter(is_unread) else { return false };
        let Some(link) = stream.life.predecessor else { return false };
        let known_for = cx.now - stream.life.learned_at;
        let Some(before) = streams.find(link.stream).map(|slot| &streams[slot]) else {
            return known_for < NEWS_TIME;
        };
        let is_read =
            self.tracks.get(before.tag.slot as usize).is_some_and(|(track, is_queued)| {
                !is_queued
                    && track.as_ref().is_some_and(|it| {
                        it.stream == link.stream && it.progress == Progress::AtEnd
                    })
            });
        let is_whole = before.settled_end().is_some_and(|end| end.seq >= link.end);
        // A peer could name any stream, this one too, so a predecessor must be older.
        before.tag.origin == stream.tag.origin
            && before.life.birth < stream.life.birth
            && (!is_read || (!is_whole && known_for < 3 * cx.config.retention_time))
    }
}

fn note(tray: &mut Tray, scope: &Scope<'_>, stream: &Stream, bookmark: Option<Bookmark>) {
    tray.is_partial |= scope.is_partial();
    tray.bookmarks.extend(bookmark.map(|it| (stream.tag.id, it)));
}
