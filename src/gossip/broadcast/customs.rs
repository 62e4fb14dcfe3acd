//! Checking what a gateway sends: against this cluster's import, and against the peer's grant.
//!
//! A holder speaks only of its own cluster's streams. Their ids are hashed from that cluster's name,
//! so it cannot come by another's, and their summary is its export, so no gap of its making names more.

use std::collections::BTreeMap;
use std::time::Duration;

use super::frame::Frame;
use super::selector::Selector;
use super::signal::{Introduction, Missing, Signal, Summary};
use super::stream::SEALED;
use super::streams::Streams;
use super::{home_of, stream_id};
use crate::gossip::border::Border;
use crate::gossip::context::Context;
use crate::gossip::message::leading_subject;
use crate::gossip::{Denial, Message, NodeId, State};
use crate::time::Tick;

/// How often a grant's streams are counted afresh while it has too many.
const RECOUNT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Customs {
    /// For each grant: the streams that its holders have begun here, and when to count them next.
    streams: BTreeMap<String, (Vec<u64>, Tick)>,
}

impl Customs {
    /// Whether a holder may begin stream `id`, which is then counted against its grant.
    pub fn admit_stream(
        &mut self,
        cx: &mut Context,
        streams: &Streams,
        border: &Border,
        (id, origin): (u64, NodeId),
    ) -> bool {
        let Some(grant) = &border.grant else { return true };
        let is_its = |cluster: &String| home_of(cluster) == border.home;
        let is_own_node = origin == border.peer
            || (!border.is_lone
                && origin != cx.id
                && cx.atlas().members.get(&origin).is_none_or(|it| is_its(&it.cluster)));
        if !is_own_node {
            cx.deny(grant, Denial::Identity, &[]);
            return false;
        }
        let (ids, count_at) = self.streams.entry(grant.cluster.clone()).or_default();
        if ids.len() >= grant.max_streams() && *count_at <= cx.now {
            ids.retain(|id| streams.find(*id).is_some());
            *count_at = cx.now + RECOUNT_INTERVAL;
        }
        let has_room = ids.len() < grant.max_streams();
        if has_room {
            ids.push(id);
        } else {
            cx.deny(grant, Denial::Quota, &[]);
        }
        has_room
    }

    /// A gateway's signal about stream `id`, as far as it is believed.
    pub fn check_signal<'a>(
        &mut self,
        cx: &mut Context,
        streams: &Streams,
        border: &'a Border,
        (id, signal): (u64, Signal<'a>),
    ) -> Option<Signal<'a>> {
        let Some(grant) = &border.grant else { return Some(signal) };
        let home = streams.find(id).map(|slot| streams[slot].tag.home);
        let summary = Summary { patterns: border.exports.as_bytes(), covers: SEALED };
        let denial = match signal {
            Signal::Introduce(it)
                if it.home != border.home || id != stream_id(it.home, it.salt) =>
            {
                Denial::Identity
            }
            Signal::Ask
            | Signal::Graft { .. }
            | Signal::Prune
            | Signal::Want { .. }
            | Signal::Held { .. }
            | Signal::Import { .. }
            | Signal::Sync { .. }
            | Signal::Synced(_)
            | Signal::Uptime(_) => return Some(signal),
            Signal::Slow(_) | Signal::Intake(_) | Signal::History(_) => return None,
            _ if home.is_some_and(|home| home != border.home) => Denial::Stream,
            Signal::Introduce(it) => {
                let sealed = Introduction { summary, is_partial: false, marks_replies: true, ..it };
                let is_admitted =
                    home.is_some() || self.admit_stream(cx, streams, border, (id, it.origin));
                return is_admitted.then_some(Signal::Introduce(sealed));
            }
            // Asking about a stream that was refused would only have it refused again.
            _ if home.is_none() => return None,
            Signal::Missing(it) => return Some(Signal::Missing(Missing { summary, ..it })),
            Signal::Head { .. } | Signal::Confirm { .. } => return Some(signal),
        };
        cx.deny(grant, denial, &[]);
        None
    }
}

/// The numbers of a holder's retained messages that claim another cluster, or are beyond its quota.
fn refused_values(cx: &mut Context, border: &Border, frame: &Frame<'_>) -> Vec<u64> {
    let (mut refused, mut messages) = (Vec::new(), frame.messages());
    let Some(grant) =
        border.grant.as_ref().filter(|_| frame.header.piece.is_none_or(|it| it.index == 0))
    else {
        return refused;
    };
    // Of a message in pieces, what the first has stands for the whole.
    let start = || {
        Some(Message {
            subject: leading_subject(frame.body)?,
            payload: frame.body,
            ..Message::default()
        })
    };
    let mut start = frame.header.piece.and_then(|_| start());
    while let Some(message) = messages.next().or_else(|| start.take()) {
        let check = |state: &State| {
            state.values().check_holder(&message, messages.stamp(), border.home, grant.max_stored)
        };
        if let Some(Err(denial)) = cx.state().filter(|_| messages.is_stamped()).map(check) {
            cx.deny(grant, denial, message.subject);
            refused.push(messages.number());
        }
    }
    refused
}

/// A gateway's frame, with what may not come left out. `None` if it is over its quota.
pub fn check_frame<'a>(
    cx: &mut Context,
    border: &Border,
    frame: Frame<'a>,
    selector: &'a mut Selector,
) -> Option<Frame<'a>> {
    if let Some(grant) = &border.grant
        && let Some(quota) = &grant.bytes
    {
        if quota.opens() > cx.now {
            cx.deny(grant, Denial::Quota, &[]);
            return None;
        }
        // A merged frame takes a place in the log for each that it stands for.
        let places = size_of::<u64>() * usize::from(frame.header.span - 1);
        quota.charge(cx.now, (frame.bytes.len() + places) as u64);
    }
    let unkept = refused_values(cx, border, &frame);
    let takes = |subject: &[u8]| border.may_publish(subject) && border.inward.takes(subject);
    // Without its first piece a message is never delivered, so the others need no check.
    let first = frame.header.piece.map(|piece| (piece.index == 0, leading_subject(frame.body)));
    let is_allowed = match first {
        Some((is_first, subject)) => !is_first || subject.is_some_and(takes),
        None => frame.messages().all(|message| takes(message.subject)),
    };
    let is_sealed = border.grant.is_some();
    if is_allowed && unkept.is_empty() && (!is_sealed || frame.extensions.is_empty()) {
        return Some(frame);
    }
    let mut judge = |subject: &[u8]| {
        match &border.grant {
            Some(grant) if !border.may_publish(subject) => cx.deny(grant, Denial::Export, subject),
            _ if takes(subject) => return true,
            _ => cx.counters.broadcast_drops.not_imported += 1,
        }
        false
    };
    if let Some((true, subject)) = first {
        judge(subject.unwrap_or_default());
    }
    selector.start(&frame);
    selector.absorb(&frame, |number, message| !unkept.contains(&number) && judge(message.subject));
    if is_sealed {
        selector.set_extensions(&[]);
    }
    selector.finish()
}
