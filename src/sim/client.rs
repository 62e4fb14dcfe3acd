//! A simulated connection, which publishes audited messages on one subject.

use std::time::Duration;

use super::audit::{Audit, STAMP_LEN};
use crate::gossip::{Lane, Message, Producer, PublishError};
use crate::time::Tick;

pub struct Client {
    pub source: usize,
    producer: Producer,
    /// A flush that has not returned: the messages that it covers, and the producer as it was then.
    flush: Option<(u32, Producer)>,
    payload: Vec<u8>,
}

impl Client {
    pub fn new(source: usize) -> Self {
        Self { source, producer: Producer::default(), flush: None, payload: Vec::new() }
    }

    /// `clock` is how far the node's clock is ahead of the world's.
    pub fn publish(
        &mut self,
        audit: &mut Audit,
        lane: &mut Lane,
        (now, clock): (Tick, Duration),
        len: usize,
    ) -> Result<(), PublishError> {
        // A message that was told to wait is offered again as it is.
        if self.payload.len() != len.max(STAMP_LEN) {
            audit.write_payload(self.source, len, &mut self.payload);
        }
        let message = Message::new(audit.sources[self.source].subject, &self.payload);
        lane.publish(now + clock, &mut self.producer, &message)?;
        audit.note_published(now, self.source);
        audit.write_payload(self.source, 0, &mut self.payload);
        Ok(())
    }

    /// Flushes again as soon as the last flush has returned.
    pub fn flush(&mut self, audit: &mut Audit, lane: &mut Lane) {
        let source = &mut audit.sources[self.source];
        while source.accepted < source.published {
            let (count, producer) = *self.flush.get_or_insert((source.published, self.producer));
            if !lane.is_accepted(&producer) {
                break;
            }
            if lane.active_view().next().is_some() {
                source.replicated = source.accepted..count;
            }
            (source.accepted, self.flush) = (count, None);
        }
    }
}
