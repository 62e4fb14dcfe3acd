//! Keeping the children that have filters up to date, without a look at each for every frame.

use super::peers::PeerIndex;
use super::scope::Shared;
use super::signal::Signal;
use super::streams::Streams;
use crate::gossip::Denial;
use crate::gossip::context::Context;

/// Sifts the frames that have come in this turn, and wakes the children that want any of them.
pub fn sift(cx: &Context, shared: &mut Shared, streams: &mut Streams) {
    let Shared { peers, sieve, retention, .. } = shared;
    while let Some(slot) = peers.unsifted.pop() {
        let Some(stream) = streams.get_mut(slot) else { continue };
        let Some(from) = stream.children.unsifted.take() else { continue };
        let sieve = sieve.as_mut().filter(|_| !stream.tag.is_flood);
        match sieve.and_then(|it| it.sift(cx.now, retention, stream, from..stream.log.end())) {
            Some(findings) => {
                findings.peers().for_each(|peer| stream.children.rouse(peers, slot, peer, from))
            }
            None => peers.indices().for_each(|peer| stream.children.rouse(peers, slot, peer, from)),
        }
    }
}

/// Takes a gateway's word on what it wants.
pub fn handle_wants(
    cx: &mut Context,
    shared: &mut Shared,
    streams: &mut Streams,
    from: PeerIndex,
    signal: &Signal<'_>,
) {
    let Shared { peers, sieve, .. } = shared;
    let border = peers.get(from).filter(|peer| peer.follows).and_then(|peer| peer.border.clone());
    let Some((border, sieve)) = border.zip(sieve.as_mut()) else {
        return cx.counters.link_drops.forbidden += 1;
    };
    match *signal {
        Signal::Import { pattern, is_wanted } => {
            if !sieve.set_wanted(from, &border.outward, pattern, is_wanted)
                && let Some(grant) = &border.grant
            {
                cx.deny(grant, Denial::Quota, &[]);
            }
        }
        Signal::Sync { round, is_narrow, rewinds } => {
            sieve.set_narrow(from, &border.outward, is_narrow, rewinds);
            for stream in streams.iter_mut().take_while(|_| rewinds) {
                stream.children.reconsider(peers, stream.tag.slot, from);
            }
            peers.signal(cx, from, 0, &Signal::Synced(round));
        }
        _ => {}
    }
}
