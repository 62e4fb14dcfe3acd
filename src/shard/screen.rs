//! Runs the validation hook on a thread of its own, where it can be slow, or panic, in safety.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use crossbeam::channel::{self, Receiver, Sender};

use super::service::LaneSlot;
use crate::gossip::state::Fetched;
use crate::gossip::{Batch, Message, NodeId, Screen};
use crate::io::Waker;

/// Says whether a message from the given publisher may be delivered and forwarded.
pub(crate) type Hook = Arc<dyn Fn(NodeId, &Message<'_>) -> bool + Send + Sync>;

/// What goes to the hook thread, and comes back without what the hook has refused.
pub(super) enum Work {
    Frames(LaneSlot, Batch),
    Values(Fetched),
}

/// One shard's line to its hook thread, which ends when this is dropped.
///
/// The channels need no cap of their own: each lane bounds the bytes that it has out.
pub(super) struct Screener {
    unscreened: Sender<Work>,
    screened: Receiver<Work>,
}

impl Screener {
    /// Call it off the shard, whose pinning the thread would inherit.
    pub fn start(hook: Hook, lanes: usize, waker: Waker) -> io::Result<Self> {
        let (unscreened, work) = channel::unbounded();
        let (done, screened) = channel::unbounded();
        thread::Builder::new().name("bruit-hook".to_owned()).spawn(move || {
            let mut screens: Vec<Screen> = (0..lanes).map(|_| Screen::default()).collect();
            let accept = |origin, message: &Message<'_>| {
                catch_unwind(AssertUnwindSafe(|| hook(origin, message))).unwrap_or(false)
            };
            for work in work {
                let checked = match work {
                    Work::Frames(slot, batch) => {
                        Work::Frames(slot, screens[usize::from(slot.0)].check(batch, accept))
                    }
                    Work::Values(fetched) => Work::Values(fetched.screen(accept)),
                };
                if done.send(checked).is_err() {
                    return;
                }
                waker.wake();
            }
        })?;
        Ok(Self { unscreened, screened })
    }

    pub fn submit(&self, work: Work) {
        // The thread outlives the sender.
        let _ = self.unscreened.send(work);
    }

    pub fn poll(&self) -> Option<Work> {
        self.screened.try_recv().ok()
    }
}
