//! Where a node takes a stream up. It is owed all that was published since it started, whenever it
//! comes to hear of it, and nothing from before.

use std::time::Duration;

use super::frame::Mark;
use super::log::Log;
use super::peers::PeerIndex;
use super::reader::Reader;
use super::repair::Repair;
use super::retention::Birth;
use super::scope::{Scope, Shared, Tag};
use super::signal::{Introduction, Signal};
use super::stream::{Life, Stream};
use super::streams::Streams;
use crate::gossip::context::Context;
use crate::gossip::{Gap, Subjects};
use crate::time::Tick;

/// The introduction for a peer that has run for `uptime`. The log must have been trimmed.
pub fn compose<'a>(
    scope: &Scope<'_>,
    stream: &'a Stream,
    to: PeerIndex,
    uptime: Duration,
) -> Introduction<'a> {
    let (now, log, retention) = (scope.cx.now, &stream.log, &scope.shared.retention);
    let birth = |offset| retention.arrival(offset).map_or(Birth::UNKNOWN, |it| it.birth());
    let oldest = log.next_entry(0).unwrap_or(log.end());
    let newer = log.bisect(oldest..log.end(), |offset| birth(offset).age(now) > uptime);
    let (age, floor) = (stream.life.birth.age(now), log.floor().0);
    let age_before = |seq| stream.birth_before(retention, seq).age(now);
    let sure = [log.end(), newer, floor].into_iter().filter(|seq| age_before(*seq) > uptime).max();
    let sure = sure.or((age <= uptime).then_some(0));
    // The summary of subjects must cover all that the peer will never see.
    let start = sure.unwrap_or(oldest).min(stream.repair.frontier());
    let start_number = log
        .held(start, retention)
        .map(|held| held.frame.header)
        .filter(|header| header.seq == start)
        .map(|header| header.number)
        .or(Some(stream.end())
            .filter(|end| end.seq == start && end.number > 0)
            .map(|end| end.number));
    Introduction {
        alias: stream.tag.slot,
        origin: stream.tag.origin,
        home: stream.tag.home,
        salt: stream.life.salt,
        is_partial: scope.is_partial()
            || scope.shared.peers.get(to).is_some_and(|it| it.filter(stream.tag.home).is_some()),
        marks_replies: stream.tag.marks_replies
            || (scope.shared.is_filtering && stream.tag.home == scope.shared.home),
        age,
        life: stream.forget_at(scope.cx) - now,
        start,
        start_number,
        is_start_sure: sure.is_some(),
        start_age: age_before(start),
        summary: stream.summary(),
        predecessor: stream.life.predecessor,
    }
}

/// Takes an introduction to stream `id`, at a node that started at `started_at`.
pub fn handle(
    cx: &mut Context,
    (shared, streams): (&mut Shared, &mut Streams),
    started_at: Tick,
    (from, id): (PeerIndex, u64),
    introduction: &Introduction<'_>,
) {
    let Some(peer) = shared.peers.get_mut(from) else { return };
    peer.last_introduced = Some(id);
    if streams.find(id).is_none() {
        take_up(cx, shared, streams, started_at, id, introduction);
    }
    let Some(stream) = streams.by_id(id).filter(|stream| !stream.tag.is_flood) else { return };
    if stream.tree.has_say(&stream.scope(cx, shared), from) || stream.tree.parent().is_none() {
        let flags = (stream.tag.is_partial, stream.tag.marks_replies);
        stream.tag.is_partial |= introduction.is_partial;
        stream.tag.marks_replies |= introduction.marks_replies;
        if flags != (stream.tag.is_partial, stream.tag.marks_replies)
            && stream.tree.parent().is_some()
        {
            stream.tree.reintroduce(&mut stream.scope(cx, shared));
        }
    }
    let scope = &mut stream.scope(cx, shared);
    let Some(aliases) = scope.shared.peers.get_mut(from).map(|peer| &mut peer.aliases) else {
        return;
    };
    let old = stream.tree.edge_mut(from).alias.replace(introduction.alias);
    old.into_iter().for_each(|old| aliases.remove(old, stream.tag.slot));
    aliases.insert(introduction.alias, stream.tag.slot);
    if old.is_some_and(|old| old != introduction.alias) {
        // If the new alias is wrong, no frame will be recognised, and nothing else would show it.
        scope.signal(from, Signal::Ask);
    }

    if introduction.is_start_sure && !stream.tag.is_own && stream.tree.has_say(scope, from) {
        stream.repair.anchor(scope.cx.now, &stream.log, introduction.start);
        // The first introduction may have been wrong. While nothing has come of it, it can be undone.
        let is_untouched = stream.log.next_entry(0).is_none()
            && stream.head() == stream.end()
            && !stream.delivering.has_begun();
        if is_untouched
            && let Some(since) = stream.delivering.since()
            && introduction.start < stream.log.end()
        {
            begin(scope, stream, introduction, since, true);
            stream.tree.detach(scope, stream.log.end());
        }
    }
    stream.settle(scope);
}

fn take_up(
    cx: &mut Context,
    shared: &mut Shared,
    streams: &mut Streams,
    started_at: Tick,
    id: u64,
    introduction: &Introduction<'_>,
) {
    let &Introduction { origin, home, age, life, summary, start, predecessor, .. } = introduction;
    let (memory, retention_time) = (cx.config.forget_after(), cx.config.retention_time);
    // A stream that is about to be forgotten must not pass back and forth for ever.
    if life <= retention_time.max(memory / 10) {
        return;
    }
    let subjects =
        if summary.covers >= start { Subjects::of(summary.patterns) } else { Subjects::all() };
    let notice = Gap { subjects, ..Gap::unknown(Some(origin)) };
    if !streams.has_room(cx.config.max_streams) {
        cx.counters.broadcast_drops.table_full += 1;
        return shared.deliveries.push_notice(notice);
    }
    // A node that has frames which the origin never published has dropped real ones as repeats.
    if let Some(link) = predecessor
        && let Some(before) = streams.by_id(link.stream).filter(|it| it.tag.origin == origin)
        && before.log.next_entry(link.end).is_some()
    {
        shared.deliveries.push_notice(before.unknown_gap());
    }
    // If this node has known the stream before, what it had then is over three retention times old.
    let forgot_at = streams.forgot_at.filter(|at| (cx.now - *at) + 3 * retention_time <= age);
    let since = forgot_at.map_or(started_at, |at| {
        started_at.max(Tick::ZERO + (at - (Tick::ZERO + 2 * retention_time)))
    });
    if forgot_at.is_some() {
        shared.deliveries.push_notice(notice);
    }
    let life = Life {
        kept_until: cx.now + life.min(memory),
        salt: introduction.salt,
        ..Life::new(cx, age, predecessor)
    };
    let tag = Tag { id, origin, home, ..Tag::default() };
    let stream = streams.insert(tag, |tag| Stream::new(tag, Mark::default(), life));
    begin(&mut stream.scope(cx, shared), stream, introduction, since, forgot_at.is_none());
}

/// `is_counted` says that all that is missing from the start on is missed.
fn begin(
    scope: &mut Scope<'_>,
    stream: &mut Stream,
    introduction: &Introduction<'_>,
    since: Tick,
    is_counted: bool,
) {
    let &Introduction { start, start_number, start_age, .. } = introduction;
    let is_sure = introduction.is_start_sure || !is_counted;
    let number = start_number.or((start == 0).then_some(0)).filter(|_| is_counted);
    let floor = if introduction.is_start_sure {
        (start, Birth::new(scope.cx.now, start_age))
    } else {
        (0, Birth::UNKNOWN)
    };
    let repair = Repair::new(start, is_sure);
    let reader = match repair.start() {
        Some(first) if first < start => Reader::new(first, Some(0), Some(since)),
        _ => Reader::new(start, number, Some(since)),
    };
    stream.restart(Log::new(start, floor), start_number.unwrap_or_default(), repair, reader);
    stream.coverage.merge(introduction.summary);
    scope.shared.deliveries.news.iter_mut().for_each(|news| news.restarted.push(stream.tag.slot));
    stream.repair.begin(scope, &stream.log, &stream.tree);
}
