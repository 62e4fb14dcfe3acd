//! The numbers by which records and entries name shards, their members and queue groups.

/// One shard in one life of its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShardId(pub(super) u64);

impl ShardId {
    /// `life` is random, and the same for all of a node's shards.
    pub fn new(life: u64, shard: u8) -> Self {
        Self((life | 1) << 16 | u64::from(shard) << 8)
    }

    pub(super) fn pool(self, service: u8) -> Pool {
        Pool(self.0 | u64::from(service))
    }
}

/// The subscribers that one service, such as the NATS port, has on one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Pool(pub u64);

impl Pool {
    /// Stands in a job for which no member is known.
    pub const NONE: Self = Self(0);

    #[inline]
    pub fn shard(self) -> ShardId {
        ShardId(self.0 & !0xff)
    }

    #[inline]
    pub fn service(self) -> u8 {
        self.0 as u8
    }
}

/// A hash of a queue group's name. Subscriptions with one name are one group, whatever their patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GroupId(pub(super) u64);

impl GroupId {
    /// The group with this name.
    pub fn of(name: &[u8]) -> Self {
        Self(digest(name))
    }
}

/// A hash that is the same on every node.
pub(super) fn digest(bytes: &[u8]) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = *blake3::hash(bytes).as_bytes();
    u64::from_le_bytes([a, b, c, d, e, f, g, h])
}

/// Some subscription among a route's plain ones and its members, or among its members of `group`.
pub fn any_listener(
    plain: &[u32],
    members: &[(GroupId, u32)],
    group: Option<GroupId>,
) -> Option<u32> {
    let member = members.iter().find(|(its, _)| group.is_none_or(|group| group == *its));
    plain.first().filter(|_| group.is_none()).or(member.map(|(_, id)| id)).copied()
}

/// Chooses evenly. Steps of the golden ratio stay even on every n-th choice too, so jobs that come
/// in a repeating pattern starve nobody, as they can with a plain rotation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wheel(pub(super) u64);

impl Wheel {
    /// Moves on to the next choice.
    #[inline]
    pub fn step(&mut self) {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    pub(super) fn below(self, count: u64) -> u64 {
        ((u128::from(self.0) * u128::from(count)) >> 64) as u64
    }

    /// One of the members of `group` that `is_fit`. The list is sorted.
    #[inline]
    pub fn choose(
        &mut self,
        members: &[(GroupId, u32)],
        group: GroupId,
        mut is_fit: impl FnMut(u32) -> bool,
    ) -> Option<u32> {
        let members = &members[members.partition_point(|(its, _)| *its < group)..];
        let members = &members[..members.partition_point(|(its, _)| *its == group)];
        self.step();
        let (before, after) = members.split_at(self.below(members.len() as u64) as usize);
        after.iter().chain(before).map(|(_, id)| *id).find(|id| is_fit(*id))
    }
}
