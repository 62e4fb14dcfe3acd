//! The ring itself: setting it up, finding out why that failed, and entering it.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use io_uring::types::{CancelBuilder, Fd, SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};

use crate::io::{Backend, Error, udp};

/// Small enough that two rings and their buffer rings fit in 64 KiB of locked memory.
pub(super) const ENTRIES: usize = 128;

/// A ring whose operations make progress only inside [`Ring::enter`], on the owner's thread.
pub(super) struct Ring {
    pub uring: IoUring,
    wait_flags: EnterFlags,
    /// Entries pushed and not yet submitted.
    queued: usize,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let uring: IoUring = IoUring::builder()
            .setup_single_issuer()
            .setup_defer_taskrun()
            .setup_taskrun_flag()
            .setup_submit_all()
            .build(ENTRIES as u32)?;
        // Otherwise an idle shard shows in `top` as a core that waits for a disk.
        let mut wait_flags = EnterFlags::empty();
        wait_flags.set(EnterFlags::NO_IOWAIT, uring.params().is_feature_no_iowait());
        Ok(Self { uring, wait_flags, queued: 0 })
    }

    /// Tries a multishot receive on `not_a_socket`. A kernel that knows the operation gets as far
    /// as objecting to the descriptor.
    pub fn try_multishot(&mut self, not_a_socket: RawFd) -> io::Result<()> {
        let header = udp::blank_header();
        // SAFETY: the operation fails during its submission, which `header` outlives.
        unsafe { self.push(&opcode::RecvMsgMulti::new(Fd(not_a_socket), &header, 0).build()) };
        self.enter(Duration::from_secs(1))?;
        match self.next_completion().map_or(libc::EINVAL, |done| -done.result()) {
            libc::ENOTSOCK => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    pub fn queued(&self) -> usize {
        self.queued
    }

    /// Queues an operation, for which the caller has made room.
    ///
    /// # Safety
    /// What `entry` points to must stay valid until the operation ends.
    #[inline]
    pub unsafe fn push(&mut self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise is the one that this needs.
        unsafe { self.uring.submission().push(entry) }.expect("room was made for the entry");
        self.queued += 1;
    }

    /// Submits all that is queued, and waits up to `timeout` for a completion.
    pub fn enter(&mut self, timeout: Duration) -> io::Result<()> {
        let limit = Timespec::from(timeout);
        loop {
            let submitter = self.uring.submitter();
            let result = if timeout.is_zero() {
                let flags = EnterFlags::GETEVENTS.bits();
                // SAFETY: there is no argument, and `push` vouches for the entries.
                unsafe { submitter.enter::<libc::sigset_t>(self.queued as u32, 0, flags, None) }
            } else {
                let args = SubmitArgs::new().timespec(&limit);
                submitter.submit_with_args_and_flags(1, &args, self.wait_flags)
            };
            match result.map_err(|error| (error.raw_os_error(), error)) {
                Ok(submitted) => self.queued -= submitted,
                Err((Some(libc::ETIME | libc::EINTR | libc::EAGAIN | libc::EBUSY), _)) => {}
                Err((_, error)) => return Err(error),
            }
            if self.queued == 0 {
                return Ok(());
            }
        }
    }

    #[inline]
    pub fn next_completion(&mut self) -> Option<cqueue::Entry> {
        self.uring.completion().next()
    }

    /// Whether entering would bring completions.
    pub fn has_work(&mut self) -> bool {
        let submissions = self.uring.submission();
        self.queued > 0 || submissions.taskrun() || submissions.cq_overflow()
    }
}

impl Drop for Ring {
    /// Left to the kernel, the operations would hold their sockets, and so the ports, for a while.
    fn drop(&mut self) {
        let limit = Timespec::from(Duration::from_secs(1));
        let submitter = self.uring.submitter();
        let _ = submitter.register_sync_cancel(Some(limit), CancelBuilder::any());
        while self.uring.submission().taskrun() {
            let flags = EnterFlags::GETEVENTS.bits();
            // SAFETY: this submits nothing; it only lets the cancelled operations end.
            if unsafe { self.uring.submitter().enter::<libc::sigset_t>(0, 0, flags, None) }.is_err()
            {
                break;
            }
        }
    }
}

/// Names the likely cause of a failure in `step`, and its fix.
pub(super) fn unavailable(step: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| {
        let fix = match cause.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                "allow io_uring_setup, io_uring_enter and io_uring_register in the seccomp \
                 profile, and set the sysctl kernel.io_uring_disabled to 0"
            }
            Some(libc::ENOMEM) => {
                "raise the locked-memory limit (ulimit -l, or LimitMEMLOCK= in the unit) to 8 MiB"
            }
            Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (ulimit -n)",
            _ => "it needs Linux 6.1 or later",
        };
        let reason = format!("cannot {step}: {cause}");
        Error::Unavailable { backend: Backend::Uring, reason, fix: fix.to_owned() }
    }
}
