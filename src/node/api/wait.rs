//! Waiting, for threads and tasks alike: a blocked thread is a task whose waker unparks it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Instant;

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn unparker() -> Waker {
    thread_local!(static WAKER: Waker = new());
    fn new() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    // A handle may be used while its thread's locals are being destroyed.
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| new())
}

/// Runs `future` on this thread, unless `deadline` comes first.
pub(super) fn block_until<T>(
    deadline: Option<Instant>,
    future: impl Future<Output = T>,
) -> Option<T> {
    let (mut future, waker) = (pin!(future), unparker());
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(output);
        }
        match deadline {
            Some(deadline) => {
                thread::park_timeout(deadline.checked_duration_since(Instant::now())?)
            }
            None => thread::park(),
        }
    }
}

pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    block_until(None, future).expect("there is no deadline to pass")
}

/// Wakes a task from a shard, which must survive whatever the task's runtime does.
pub(super) fn wake(task: Option<Waker>) {
    if let Some(task) = task {
        let _ = catch_unwind(AssertUnwindSafe(|| task.wake()));
    }
}
