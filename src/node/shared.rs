//! The member list and retained values, as a program reads them.

use std::sync::Arc;
use std::time::SystemTime;

use super::{Config, Error, Member, Node, OwnedMessage};
use crate::gossip::state::Boot;
use crate::gossip::{Profile, State};
use crate::io::Waker;

/// Call it as the node's clock starts. `waker` is that of the shard which has lane 0.
pub(super) fn start(profile: &Profile, config: &Config, waker: Waker) -> State {
    let boot = Boot {
        host: nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok()),
        epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        life: rand::random(),
    };
    State::new(profile, config.state.clone(), boot, Arc::new(move || waker.wake()))
}

impl Node {
    /// The members of this node's cluster, itself among them, by name. Those that have left or failed
    /// are listed for `member_memory`. Subscribe to `$BRUIT.member.*` to hear of changes.
    pub fn members(&self) -> Result<Vec<Member>, Error> {
        let (mut members, cluster) =
            (self.shards.members()?, self.state().config.gossip.cluster.clone());
        members.retain(|member| member.cluster == cluster);
        members.sort_by(|a, b| (&a.name, a.id).cmp(&(&b.name, b.id)));
        Ok(members)
    }

    /// The value that this node holds for a subject, if it has one.
    pub fn retained(&self, subject: &str) -> Option<OwnedMessage> {
        self.shared.values().get(self.shards.now(), subject.as_bytes(), |_, message| message.into())
    }
}
