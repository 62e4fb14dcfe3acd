//! Requests and their answers.

use std::time::{Duration, Instant};

use super::wait::block_until;
use super::{Event, OwnedMessage, PublishError, Publisher, Subscription};
use crate::client;
use crate::client::interest::NO_RESPONDERS;
use crate::gossip::Message;
use crate::node::{Error, Node};

/// Why a request has no answer.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The request was not published, or the node stopped before an answer came.
    #[error(transparent)]
    Publish(#[from] PublishError),
    /// The node could not make an inbox.
    #[error(transparent)]
    Node(#[from] Error),
    /// No node has a subscriber for its subject.
    #[error("nobody listens on the subject")]
    NoResponders,
    /// None came in time.
    #[error("no answer came in time")]
    TimedOut,
}

/// Makes one request after another, through one inbox. [`Node::requester`] makes one.
#[derive(Debug)]
pub struct Requester {
    publisher: Publisher,
    answers: Subscription,
    inbox: String,
    count: u64,
}

impl Requester {
    /// Publishes `message` with a reply subject, and waits for the first answer.
    pub fn request(
        &mut self,
        message: Message<'_>,
        timeout: Duration,
    ) -> Result<OwnedMessage, RequestError> {
        let deadline = Instant::now().checked_add(timeout);
        block_until(deadline, self.request_async(message)).ok_or(RequestError::TimedOut)?
    }

    /// As [`Requester::request`], on any runtime and without a time limit. It can be cancelled.
    pub async fn request_async(
        &mut self,
        message: Message<'_>,
    ) -> Result<OwnedMessage, RequestError> {
        self.count += 1;
        let reply = format!("{}.{}", self.inbox, self.count);
        self.publisher.publish_async(message.with_reply(&reply)).await?;
        loop {
            // Late answers to earlier requests are passed over.
            if let Event::Message { message, .. } =
                self.answers.recv_async().await.ok_or(PublishError::Closed)?
                && message.subject == reply.as_bytes()
            {
                let is_unheard = message.headers == NO_RESPONDERS && message.payload.is_empty();
                return if is_unheard {
                    Err(RequestError::NoResponders)
                } else {
                    Ok(message.into())
                };
            }
        }
    }
}

impl Node {
    /// A new requester, with an inbox of its own.
    pub fn requester(&self) -> Result<Requester, Error> {
        let inbox = client::new_inbox();
        let (publisher, answers) = self.api.inbox(&self.shards, &format!("{inbox}.*"))?;
        Ok(Requester { publisher, answers, inbox, count: 0 })
    }

    /// Makes one request and waits for the first answer. For many, keep a [`Requester`].
    pub fn request(
        &self,
        message: Message<'_>,
        timeout: Duration,
    ) -> Result<OwnedMessage, RequestError> {
        self.requester()?.request(message, timeout)
    }
}
