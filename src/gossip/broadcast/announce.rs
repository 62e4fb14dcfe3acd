//! Telling peers which streams exist and how far they have come.

use std::collections::VecDeque;

use super::peers::PeerIndex;
use super::retention::Offset;
use super::scope::{Scope, Shared};
use super::search::Refuted;
use super::signal::{Missing, Signal};
use super::stream::Stream;
use super::streams::{Slot, Streams};
use super::{gateways, introduction, serve};
use crate::gossip::context::Context;
use crate::gossip::link::frame::protocol;
use crate::gossip::link::{Link, MAX_CONTROL};
use crate::gossip::wire::Reader;
use crate::time::Tick;

/// Heads that each peer is told in one interval, however little data there is.
const MIN_HEADS: usize = 6;
/// About what one head takes on the wire.
const HEAD_COST: f64 = 15.0;

/// The streams whose heads have moved, oldest first.
#[derive(Default)]
pub struct Announcer {
    moved: VecDeque<Slot>,
    due: Option<Tick>,
    /// Where retention ended at the last announcements.
    counted_to: Offset,
}

impl Announcer {
    pub fn deadline(&self) -> Tick {
        self.due.unwrap_or(Tick::NEVER)
    }

    #[inline(always)]
    pub fn note(&mut self, cx: &Context, stream: &mut Stream) {
        if !std::mem::replace(&mut stream.is_announcing, true) {
            self.moved.push_back(stream.tag.slot);
            self.due.get_or_insert_with(|| cx.now + cx.config.announce_interval);
        }
    }
}

/// Announces the heads that have moved, as far as the budget goes. Children lose nothing, so
/// announcements only matter when a tree breaks and need not keep pace with data.
pub fn announce(cx: &mut Context, shared: &mut Shared, streams: &mut Streams) {
    gateways::sift(cx, shared, streams);
    let end = shared.retention.extent().end;
    let traffic = end.saturating_sub(std::mem::replace(&mut shared.announcer.counted_to, end));
    let budget = traffic as f64 * cx.config.announce_share / HEAD_COST;
    for _ in 0..(budget as usize / shared.peers.members.max(1)).max(MIN_HEADS) {
        let Some(slot) = shared.announcer.moved.pop_front() else { break };
        let Some(stream) = streams.get_mut(slot) else { continue };
        let scope = &mut stream.scope(cx, shared);
        for peer in scope.shared.peers.indices() {
            // A child whose cursor is beyond the end is sent nothing, so it must hear like anybody else.
            let end = stream.log.end();
            if stream.children.cursor(peer, end).is_some_and(|cursor| cursor <= end) {
                stream.children.tell_left_out(&mut scope.shared.peers, slot, peer, end);
            } else if stream.tree.is_worth_telling(peer, end) {
                tell_head(scope, stream, peer);
            }
        }
        stream.tree.finish_announcing();
        stream.is_announcing = false;
    }
    let has_more = !shared.announcer.moved.is_empty();
    shared.announcer.due = has_more.then(|| cx.now + cx.config.announce_interval);
}

fn tell_head(scope: &mut Scope<'_>, stream: &mut Stream, to: PeerIndex) {
    let uptime = scope.shared.peers.get(to).and_then(|peer| peer.uptime(scope.cx.now));
    let Some(uptime) = uptime.filter(|_| !scope.tag.is_flood && scope.may_export(to)) else {
        return;
    };
    // Leaves that publish would otherwise each track the streams of all the others.
    let border = scope.shared.peers.get(to).and_then(|peer| peer.border.as_ref());
    if stream.coverage.is_sealed()
        && !stream.tree.edge(to).is_introduced
        && border.is_some_and(|it| {
            it.home != stream.tag.home && it.clip(&stream.coverage.subjects()).is_empty()
        })
    {
        return;
    }
    if !std::mem::replace(&mut stream.tree.edge_mut(to).is_introduced, true) {
        stream.log.trim(&scope.shared.retention);
        let introduction = introduction::compose(scope, stream, to, uptime);
        scope.signal(to, Signal::Introduce(introduction));
    }
    let end = stream.log.end();
    scope.signal(to, Signal::Head { end, route: stream.tree.route() });
    if let Some((tail, absence)) = stream.repair.lost_tail() {
        serve::tell_missing(scope, stream, to, end..tail.end.seq, absence);
    } else if let Some(&Refuted { claim, absence, at }) = stream.refuted.as_deref()
        && claim.end.seq > end
        && scope.cx.now - at < scope.cx.config.retention_time
    {
        // The frame may only have been long on its way, and the peer may have yet to report the claim.
        let (seqs, age) = (end..claim.end.seq, claim.birth.age(scope.cx.now));
        let missing = Missing { seqs, absence, age, head: claim.end, summary: stream.summary() };
        scope.signal(to, Signal::Missing(missing));
    }
}

/// Hands a link the signals that it has room for. News is put into words only then.
#[inline]
pub fn post(
    cx: &mut Context,
    shared: &mut Shared,
    streams: &mut Streams,
    to: PeerIndex,
    link: &mut Link,
) {
    let mut sent = 0;
    while let Some(mail) = shared.peers.get_mut(to).map(|peer| &mut peer.mail) {
        let unsent = &mail.encoded[sent..];
        if unsent.len() < MAX_CONTROL
            && let Some(slot) = mail.news.pop_front().or_else(|| {
                mail.round = mail.round.filter(|slot| *slot < streams.end());
                mail.round.as_mut().map(|next| std::mem::replace(next, *next + 1))
            })
        {
            if let Some(stream) = streams.get_mut(slot) {
                stream.tree.edge_mut(to).has_news = false;
                tell_head(&mut stream.scope(cx, shared), stream, to);
            }
        } else if mail.encoded.len() == sent || !link.channel.control.has_room() {
            mail.encoded.drain(..sent);
            return;
        } else {
            let len = whole_signals(&mail.encoded[sent..]);
            link.channel.control.push(protocol::TREE, &mail.encoded[sent..][..len]);
            sent += len;
        }
    }
}

/// The length of as many signals as fit one control message.
fn whole_signals(mail: &[u8]) -> usize {
    let mut reader = Reader(mail);
    let ends = std::iter::from_fn(|| reader.bytes().map(|_| mail.len() - reader.0.len()));
    ends.take_while(|end| *end <= MAX_CONTROL).last().unwrap_or_default()
}
