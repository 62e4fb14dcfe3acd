//! Signals, and the duties of a container's first process.
//!
//! The kernel gives process 1 only the signals that it catches, and hands it every orphan.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};

use nix::sys::wait::{WaitPidFlag, waitpid};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::flag;

/// What an operator can ask of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Reload,
    Drain,
}

fn is_first_process() -> bool {
    std::process::id() == 1
}

/// Has `signal` end the process while `condition` holds. Process 1 cannot be killed by it, so it
/// exits with the status that a shell would report.
fn end_on(signal: i32, condition: Arc<AtomicBool>) -> io::Result<()> {
    if is_first_process() {
        flag::register_conditional_shutdown(signal, 128 + signal, condition).map(drop)
    } else {
        flag::register_conditional_default(signal, condition).map(drop)
    }
}

/// For a command that catches no signals: has them end process 1 as they end any other.
pub fn end_as_usual() -> io::Result<()> {
    let mut signals = [SIGHUP, SIGINT, SIGQUIT, SIGTERM].into_iter().filter(|_| is_first_process());
    signals.try_for_each(|signal| end_on(signal, Arc::new(true.into())))
}

/// Catches the signals that are sent to servers, for a process that starts no children.
pub fn requests() -> io::Result<Receiver<Request>> {
    // A second Ctrl-C ends the process at once. A second SIGTERM, which supervisors send, does not.
    let interrupted = Arc::new(AtomicBool::new(false));
    end_on(SIGINT, interrupted.clone())?;
    let mut signals =
        signal_hook::iterator::Signals::new([SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2])?;
    if is_first_process() {
        end_on(SIGQUIT, Arc::new(true.into()))?;
        signals.add_signal(SIGCHLD)?;
    }
    let (sender, receiver) = mpsc::sync_channel(4);
    std::thread::Builder::new().name("bruit-signals".to_owned()).spawn(move || {
        signals.forever().try_for_each(|signal| {
            interrupted.fetch_or(signal == SIGINT, Ordering::SeqCst);
            match signal {
                SIGHUP => sender.send(Request::Reload)?,
                // It asks other servers to reopen their log file. A node has none.
                SIGUSR1 => {}
                SIGCHLD => reap_orphans(),
                _ => sender.send(Request::Drain)?,
            }
            Ok::<(), mpsc::SendError<Request>>(())
        })
    })?;
    Ok(receiver)
}

fn reap_orphans() {
    while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|status| status.pid().is_some()) {}
}
