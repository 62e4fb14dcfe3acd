//! What the holder of a grant may write in shared state, and see of it.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use super::directory::Directory;
use super::entry::Item;
use super::member::{self, Claim, Member, MemberState};
use super::message::{Kind, Message};
use crate::gossip::border::Border;
use crate::gossip::{Denial, NodeId};
use crate::time::Tick;

/// How old a member's word must be before a holder can make it repeat it.
const ACCUSATION_SPACING: Duration = Duration::from_secs(10);

/// Which way an entry crosses a link that rests on a grant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    ToHolder,
    FromHolder,
}

/// Takes the key and value of an entry that [`State::put`](super::State::put) wrote, and returns as
/// much of the value as may cross.
pub(crate) type Censor = fn(&Border, Way, &[u8], &[u8]) -> Vec<u8>;

/// Appends an entry for a peer. A holder learns of other nodes only their id, cluster and state.
pub(super) fn write(
    grant: Option<(&Border, Censor)>,
    kind: Kind,
    item: Item<'_>,
    out: &mut Vec<u8>,
) {
    let Some((border, censor)) = grant.filter(|(border, _)| {
        kind == Kind::Reserved && !item.is_deleted() && item.home != border.home
    }) else {
        return Message::Entry(kind, item).write(out);
    };
    let payload = if member::is_key(item.key) {
        let Some(member) = Member::decode(item.version.origin, item.payload, MemberState::Alive)
        else {
            return;
        };
        let (name, client_address, tags) = Default::default();
        let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0));
        let claim = Claim::of(item.payload).unwrap_or(Claim::Alive);
        Member { name, address, client_address, tags, ..member }.encode(claim)
    } else {
        censor(border, Way::ToHolder, &item.key[size_of::<NodeId>()..], item.payload)
    };
    Message::Entry(kind, Item { payload: &payload, ..item }).write(out);
}

/// Checks that an item from a holder is its own cluster's, and by a node that is no other's.
pub(super) fn check_writer(
    border: &Border,
    directory: &Directory,
    item: &Item<'_>,
) -> Result<(), Denial> {
    let origin = item.version.origin;
    let listed = directory.table().get(&origin.0).filter(|entry| !entry.is_deleted());
    let is_its = if border.is_lone {
        origin == border.peer
    } else {
        listed.is_none_or(|entry| entry.home() == border.home)
    };
    (is_its && item.home == border.home).then_some(()).ok_or(Denial::Identity)
}

/// Whether a holder's item says that it has lost sight of another cluster's member, as one that was
/// cut off does, and that member has not spoken lately.
pub(super) fn is_fair_accusation(now: Tick, directory: &Directory, item: &Item<'_>) -> bool {
    let held = directory.table().get(item.key).filter(|_| member::is_key(item.key));
    held.is_some_and(|held| {
        held.version().clock.checked_add(1) == Some(item.version.clock)
            && held.item(now).age >= ACCUSATION_SPACING
    })
}
