//! The field of a record that says who is to do it as a job, and whether its publisher wonders if
//! anybody listens.

use super::ids::{GroupId, Pool, ShardId};
use crate::gossip::wire::{Put, Reader};

const ASKS: u8 = 1;
const IS_HANDED_ON: u8 = 1 << 1;
const IS_REPEAT: u8 = 1 << 2;
/// The most groups that one record can name.
pub(super) const MAX_PICKS: usize = 4000;

#[derive(Clone, Copy)]
pub(super) struct Routing<'a> {
    flags: u8,
    pub sender: ShardId,
    /// The sender's number for the question whether anybody hears this request.
    pub question: Option<u64>,
    picks: &'a [[u8; 16]],
}

impl<'a> Routing<'a> {
    #[inline]
    pub fn read(field: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(field);
        let (flags, sender) = (reader.u8()?, ShardId(reader.u64()?));
        let question = if flags & ASKS != 0 { Some(reader.varint()?) } else { None };
        Some(Self { flags, sender, question, picks: reader.0.as_chunks().0 })
    }

    /// Starts a field, to which [`Routing::write_pick`] adds.
    #[inline]
    pub fn write(sender: ShardId, question: Option<u64>, is_handed_on: bool, out: &mut Vec<u8>) {
        out.clear();
        out.push(question.map_or(0, |_| ASKS) | if is_handed_on { IS_HANDED_ON } else { 0 });
        out.put(&sender.0.to_le_bytes());
        question.into_iter().for_each(|number| out.put_varint(number));
    }

    #[inline]
    pub fn write_pick(group: GroupId, pool: Pool, out: &mut Vec<u8>) {
        out.put(&(u128::from(pool.0) << 64 | u128::from(group.0)).to_le_bytes());
    }

    /// Whether it is a second copy, which only one group is to see.
    #[inline]
    pub fn is_handed_on(&self) -> bool {
        self.flags & IS_HANDED_ON != 0
    }

    /// Whether it stands for a message whose key was seen before, and is only to be counted.
    #[inline]
    pub fn is_repeat(&self) -> bool {
        self.flags & IS_REPEAT != 0
    }

    #[inline]
    fn pairs(&self) -> impl Iterator<Item = (GroupId, Pool)> + use<'a> {
        let split = |pair: u128| (GroupId(pair as u64), Pool((pair >> 64) as u64));
        self.picks.iter().map(move |pair| split(u128::from_le_bytes(*pair)))
    }

    /// Each group, and the pool that is to serve it.
    #[inline]
    pub fn picks(&self) -> impl Iterator<Item = (GroupId, Pool)> + use<'a> {
        self.pairs().take(if self.is_handed_on() { 1 } else { usize::MAX })
    }

    /// The pools that have had this job already, and no member for it.
    pub fn tried(&self) -> impl Iterator<Item = Pool> + use<'a> {
        self.pairs().skip(if self.is_handed_on() { 1 } else { usize::MAX }).map(|(_, pool)| pool)
    }

    /// Whether a member of `group` that is not named may claim it.
    #[inline]
    pub fn is_open_to(&self, group: GroupId) -> bool {
        match self.picks().find(|(its, _)| *its == group) {
            Some((_, pool)) => pool == Pool::NONE,
            None => !self.is_handed_on(),
        }
    }
}

/// Whether a record with this field is hidden from plain subscribers, and from the table of keys.
#[inline]
pub fn is_hidden(field: &[u8]) -> bool {
    field.first().is_some_and(|flags| flags & (IS_HANDED_ON | IS_REPEAT) != 0)
}

/// The field for a stand-in of a message that was dropped for its key, which its sender has counted.
pub fn as_repeat(field: &[u8]) -> Vec<u8> {
    let mut field = field.to_vec();
    field.iter_mut().take(1).for_each(|flags| *flags |= IS_REPEAT);
    field
}
