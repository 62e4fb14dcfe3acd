//! Passes each signal to the part that it concerns.

use std::time::Duration;

use super::peers::PeerIndex;
use super::signal::{Absence, Missing, Signal};
use super::stream::Stream;
use super::streams::Slot;
use super::{Birth, Broadcast, gateways, introduction, serve};
use crate::gossip::context::Context;
use crate::gossip::link::LinkId;
use crate::gossip::wire;

/// A longer history is passed on only if it is longer by this much.
const HISTORY_STEP: Duration = Duration::from_millis(5);

impl Broadcast {
    /// Returns whether the link must refuse the packets that were sent before this one.
    pub fn handle_signals(&mut self, cx: &mut Context, link: LinkId, body: &[u8]) -> bool {
        let mut refuses_stragglers = false;
        let (from, mut reader) = (self.shared.peers.of_link(link), wire::Reader(body));
        let holder = self.shared.peers.get(from).and_then(|peer| peer.holder()).cloned();
        while let Some(peer) = self.shared.peers.get_mut(from).filter(|_| !reader.is_empty()) {
            let read = match (Signal::read(&mut reader), &holder) {
                (Some((id, Some(signal))), Some(border)) => {
                    match self.customs.check_signal(cx, &self.streams, border, (id, signal)) {
                        None => continue,
                        checked => Some((id, checked)),
                    }
                }
                (read, _) => read,
            };
            match read {
                Some((_, Some(Signal::Uptime(uptime)))) => {
                    peer.set_uptime(uptime);
                    self.shared.peers.wake(from);
                }
                Some((_, Some(Signal::Intake(rate)))) => peer.intake = rate,
                Some((_, Some(Signal::History(span)))) => {
                    let gain = span.saturating_sub(self.history.age(cx.now));
                    self.history = self.history.min(Birth::new(cx.now, span));
                    if gain >= HISTORY_STEP {
                        self.shared
                            .peers
                            .indices()
                            .filter(|to| *to != from)
                            .for_each(|to| self.tell_history(cx, to));
                    }
                }
                Some((_, Some(signal @ (Signal::Import { .. } | Signal::Sync { .. })))) => {
                    gateways::handle_wants(cx, &mut self.shared, &mut self.streams, from, &signal)
                }
                Some((_, Some(Signal::Synced(round)))) => {
                    refuses_stragglers |=
                        self.imports.as_mut().is_some_and(|it| it.excuse(from, Some(round)))
                }
                Some((id, Some(Signal::Introduce(introduction)))) => {
                    let state = (&mut self.shared, &mut self.streams);
                    introduction::handle(cx, state, self.started_at, (from, id), &introduction);
                }
                Some((id, Some(signal))) => match self.streams.find(id) {
                    Some(slot) => {
                        refuses_stragglers |= writes_off_tail(&signal, &self.streams[slot]);
                        self.handle_signal(cx, from, slot, signal)
                    }
                    None => self.handle_stray_signal(cx, from, id, signal),
                },
                Some((_, None)) => cx.counters.link_drops.unknown_frame += 1,
                None => {
                    cx.counters.broadcast_drops.malformed += 1;
                    break;
                }
            }
        }
        refuses_stragglers
    }

    fn handle_signal(&mut self, cx: &mut Context, from: PeerIndex, slot: Slot, signal: Signal<'_>) {
        let stream = &mut self.streams[slot];
        let (tag, held) = (stream.tag, stream.log.end());
        let scope = &mut stream.scope(cx, &mut self.shared);
        let (is_member, edge) = (scope.shared.peers.is_member(from), stream.tree.edge(from));
        let border = scope.shared.peers.get(from).and_then(|peer| peer.border.as_ref());
        let is_filtered = border.is_some_and(|border| border.is_filtered());
        let has_members = scope.shared.peers.members > 0 || scope.shared.expects_members;
        let is_served = (edge.is_introduced || edge.has_news) && scope.may_export(from);
        match signal {
            Signal::Slow(hint) if is_member => stream.pass_hint(scope, hint),
            Signal::Slow(_) => {}
            _ if tag.is_flood => scope.cx.counters.broadcast_drops.malformed += 1,
            Signal::Ask => {
                stream.tree.edge_mut(from).is_introduced = false;
                stream.tree.tell(scope, from);
            }
            Signal::Head { end, .. } if tag.is_own => {
                if is_member && end > held {
                    let (publisher, store) = self.publishing(cx);
                    publisher.disown(&store, tag.id);
                }
                return;
            }
            Signal::Head { .. } if edge.alias.is_none() => scope.signal(from, Signal::Ask),
            Signal::Head { end, route } => stream.tree.handle_head(
                scope,
                held,
                from,
                (end, route),
                stream.children.contains(from),
            ),
            Signal::Prune => {
                // Its new parent may never get what was still to be sent from here.
                stream.children.remove(from);
                stream.tree.tell(scope, from);
            }
            Signal::Graft { from: seq, falling_for } if is_served => {
                serve::handle_graft(scope, stream, from, seq, falling_for)
            }
            Signal::Want { seqs, limit, lease } if is_served => {
                let is_misled = tag.is_own && seqs.end > held;
                serve::handle_want(scope, stream, from, seqs, (limit, lease));
                if is_misled {
                    let (publisher, mut store) = self.publishing(cx);
                    return publisher.refute(&mut store, tag.id);
                }
            }
            Signal::Graft { .. } | Signal::Want { .. } => stream.tree.tell(scope, from),
            Signal::Missing(missing) if !tag.is_own => {
                self.followers.handle_missing(scope, stream, from, &missing);
                stream.handle_missing(scope, from, &missing)
            }
            Signal::Confirm { seqs, insists } => {
                self.custody.handle_confirm(scope, stream, from, seqs, insists)
            }
            // Neither a stranger's word nor a filtered copy stands in for a member's.
            Signal::Held { .. } if is_filtered && has_members => {}
            Signal::Held { seqs, is_leaving } => {
                self.publisher.acceptance.handle_held(scope, stream, from, &seqs, is_leaving);
                self.custody.handle_held(tag.id, from, &seqs, is_leaving);
            }
            _ => {}
        }
        stream.settle(scope);
    }

    /// Takes a signal about a stream that this node does not know.
    fn handle_stray_signal(
        &mut self,
        cx: &mut Context,
        from: PeerIndex,
        id: u64,
        signal: Signal<'_>,
    ) {
        let Some(peer) = self.shared.peers.get_mut(from) else { return };
        let answer = match signal {
            // An introduction comes with a head. Asking again for one that was just turned down would never end.
            Signal::Head { .. }
                if peer.last_introduced.take() != Some(id)
                    && self.streams.has_room(cx.config.max_streams) =>
            {
                Signal::Ask
            }
            Signal::Want { seqs, .. } => Signal::Missing(Missing { seqs, ..Missing::default() }),
            _ => return,
        };
        self.shared.peers.signal(cx, from, id, &answer);
    }
}

/// Whether a peer says that the last frames of a stream are gone. Ages leave out time on the line, so a
/// copy that this word has overtaken would pass for new, and be delivered although a gap has counted it.
fn writes_off_tail(signal: &Signal<'_>, stream: &Stream) -> bool {
    matches!(signal, Signal::Missing(Missing { seqs, absence, head, .. })
        if *absence != Absence::Sought && seqs.end > stream.log.end() && seqs.end >= head.seq)
}
