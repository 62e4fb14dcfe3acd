//! Members of queue groups, and requesters that nobody hears.

use super::Server;
use super::deliver::Audience;
use crate::client::group::Extent;
use crate::client::interest::{GroupId, NO_RESPONDERS, Roster};
use crate::client::{Host, Wires, text};
use crate::gossip::Message;
use crate::io::StreamId;
use crate::time::Tick;

impl Server {
    /// The queue groups of its clients.
    pub fn roster(&mut self) -> &mut Roster {
        &mut self.subscriptions.roster
    }

    /// Gives a job to one member of `group`. False means that there is none who may have it.
    #[inline]
    pub fn handle_job(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        group: GroupId,
        message: &Message<'_>,
    ) -> bool {
        if !text::is_fit(message) {
            self.tally.drops.unfit_message += 1;
            return true;
        }
        self.give_job(now, wires, group, message, Audience::All).is_some()
    }

    /// Returns whether the member wants publishers to wait, if there was one.
    #[inline]
    fn give_job(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        group: GroupId,
        message: &Message<'_>,
        audience: Audience,
    ) -> Option<bool> {
        self.subscriptions.resolve(message.subject, &mut self.connections).then_some(())?;
        let subscriptions = &self.subscriptions;
        let is_fit = |id| audience.includes(subscriptions.all[id].stream);
        let member = self.wheel.choose(&subscriptions.route.members, group, is_fit)?;
        let one = std::slice::from_ref(message);
        Some(self.fan_out(now, wires, one, Extent::of(one), Audience::Member(member)))
    }

    /// Gives out the jobs among `messages`, which a client here has just published, that are for
    /// members here. Returns whether the last message went to any, and whether publishers should wait.
    pub(super) fn give_own_jobs(
        &mut self,
        now: Tick,
        host: &mut impl Host,
        messages: &[Message<'_>],
        audience: Audience,
    ) -> (bool, bool) {
        let (mut jobs, mut is_last_taken, mut is_held) =
            (std::mem::take(&mut self.own_jobs), false, false);
        for (index, group) in jobs.drain(..) {
            let outcome = self.give_job(now, host.wires(), group, &messages[index], audience);
            host.settle_job(group, &messages[index], outcome.is_some());
            is_last_taken |= outcome.is_some() && index + 1 == messages.len();
            is_held |= outcome == Some(true);
        }
        self.own_jobs = jobs;
        (is_last_taken, is_held)
    }

    /// The pattern of some subscription that gets `subject`, in `group` if one is given.
    pub fn listener(&mut self, subject: &[u8], group: Option<GroupId>) -> Option<Vec<u8>> {
        self.subscriptions.resolve(subject, &mut self.connections).then_some(())?;
        Some(self.subscriptions.pattern(self.subscriptions.route.any(group)?))
    }

    /// Sends status 503 to one of a requester's subscriptions for `reply`. As in nats-server, that
    /// does not count toward the subscription's limit.
    pub fn handle_unheard(
        &mut self,
        now: Tick,
        wires: &mut impl Wires,
        stream: StreamId,
        reply: &[u8],
    ) {
        if !self.subscriptions.resolve(reply, &mut self.connections) {
            return;
        }
        let mut inboxes =
            self.subscriptions.route.targets.iter().map(|id| &self.subscriptions.all[*id]);
        let Some(inbox) = inboxes.find(|inbox| inbox.stream == stream) else { return };
        let status = Message { subject: reply, headers: NO_RESPONDERS, ..Message::default() };
        let mut line = Vec::new();
        text::write_delivery(&status, &inbox.sid, text::Headers::AsSent, &mut line);
        self.say(now, wires, stream, &String::from_utf8_lossy(&line));
    }
}
