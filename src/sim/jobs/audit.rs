//! What workers and requesters see: no job twice, none lost in silence, and no false status 503.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::gossip::Message;
use crate::time::Tick;

/// One audited message. Its payload is its number.
#[derive(Debug)]
pub struct Job {
    pub number: usize,
    pub host: usize,
    pub subject: &'static str,
    pub at: Tick,
    /// The groups that have had it, each with the host of its member.
    pub done: Vec<(&'static str, usize)>,
    /// The hosts whose plain subscribers have had it.
    seen_on: Vec<usize>,
    /// The hosts that it has reached when their members had gone.
    pub refused_on: Vec<usize>,
    /// A host at which it reached a subscription that was older than it.
    pub heard_on: Option<usize>,
    pub is_unheard: bool,
}

#[derive(Default)]
pub struct JobAudit {
    pub jobs: Vec<Job>,
    /// For each group, the jobs that have been announced as lost.
    pub announced: BTreeMap<String, u64>,
    /// The ordinary gaps at all nodes.
    pub gaps: u64,
    pub violation: Option<String>,
}

impl JobAudit {
    /// The payload of the next message.
    pub fn next_payload(&self) -> [u8; 8] {
        (self.jobs.len() as u64).to_le_bytes()
    }

    pub fn note_published(&mut self, at: Tick, host: usize, subject: &'static str) {
        let (done, seen_on, refused_on, heard_on, is_unheard) = Default::default();
        let number = self.jobs.len();
        self.jobs.push(Job {
            number,
            host,
            subject,
            at,
            done,
            seen_on,
            refused_on,
            heard_on,
            is_unheard,
        });
    }

    pub fn note_notice(&mut self, notice: &[u8]) {
        #[derive(Deserialize)]
        struct Notice {
            queue: String,
            missed: u64,
        }
        match serde_json::from_slice(notice) {
            Ok(Notice { queue, missed }) => *self.announced.entry(queue).or_default() += missed,
            Err(_) => self.violation = Some("a notice of lost jobs is malformed".to_owned()),
        }
    }

    pub fn job(&mut self, message: &Message<'_>) -> Option<&mut Job> {
        let number = u64::from_le_bytes(*message.payload.first_chunk()?);
        self.jobs.get_mut(number as usize)
    }

    /// A subscription on `host`, which was confirmed before job number `since`, has got a message.
    pub fn take(
        &mut self,
        (host, since): (usize, usize),
        group: Option<&'static str>,
        message: &Message<'_>,
    ) {
        let job = self.job(message).filter(|job| job.subject.as_bytes() == message.subject);
        let Some(job) = job else {
            self.violation = Some(format!("node {host} got a job that nobody published"));
            return;
        };
        job.heard_on = job.heard_on.or((since <= job.number).then_some(host));
        let is_repeat = match group {
            Some(group) => job.done.iter().any(|(other, _)| *other == group),
            None => job.seen_on.contains(&host),
        };
        match group {
            Some(group) => job.done.push((group, host)),
            None => job.seen_on.push(host),
        }
        if is_repeat {
            let what = format!("node {host} got a job of node {} again, for {group:?}", job.host);
            self.violation.get_or_insert(what);
        }
    }
}
