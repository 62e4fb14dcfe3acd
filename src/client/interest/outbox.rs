//! What a dispatcher itself has to publish: jobs that it hands on, and notices of lost ones.

use std::collections::VecDeque;

use super::accounts::Loss;
use super::job::Job;

pub(super) const MAX_JOB_BYTES: usize = 64 << 20;
const MAX_NOTICES: usize = 4096;

#[derive(Default)]
pub(super) struct Outbox {
    jobs: VecDeque<Job>,
    pub bytes: usize,
    notices: VecDeque<Loss>,
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.notices.is_empty()
    }

    pub fn has_room(&self) -> bool {
        self.bytes < MAX_JOB_BYTES
    }

    pub fn push_job(&mut self, job: Job) {
        self.bytes += job.size();
        self.jobs.push_back(job);
    }

    pub fn job(&self) -> Option<&Job> {
        self.jobs.front()
    }

    pub fn pop_job(&mut self) {
        self.bytes -= self.jobs.pop_front().map_or(0, |job| job.size());
    }

    /// Returns false if there is no room for another notice.
    pub fn push_loss(&mut self, loss: Loss) -> bool {
        let is_alike = |last: &&mut Loss| last.origin == loss.origin && last.label == loss.label;
        if let Some(last) = self.notices.back_mut().filter(is_alike) {
            last.jobs = last.jobs.saturating_add(loss.jobs);
        } else if self.notices.len() < MAX_NOTICES {
            self.notices.push_back(loss);
        } else {
            return false;
        }
        true
    }

    /// The payload of the next notice.
    pub fn notice(&self) -> Option<Vec<u8>> {
        let Loss { origin, label, jobs } = self.notices.front()?;
        let [name, pattern] = [&label.name, &label.pattern].map(|it| String::from_utf8_lossy(it));
        let notice = serde_json::json!({
            "origin": origin, "missed": jobs, "subjects": [pattern], "queue": name,
        });
        Some(notice.to_string().into_bytes())
    }

    pub fn pop_notice(&mut self) {
        self.notices.pop_front();
    }
}
