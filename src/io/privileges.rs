//! Gives up the capabilities that only start-up needed.

use std::time::{Duration, Instant};
use std::{fs, io};

use super::Error;

/// CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH, without which root could not read again, on a reload,
/// the files that it read at start-up.
const KEPT: u32 = 0b110;
const ABI_VERSION_3: u32 = 0x2008_0522;
const PATIENCE: Duration = Duration::from_secs(10);

/// Takes every capability but those for access to files from every thread of the process, for good.
///
/// Capabilities belong to threads, and each can drop only its own, so this asks the others with the
/// signal `SIGRTMAX`.
pub fn drop_capabilities() -> Result<(), Error> {
    drop_everywhere().map_err(Error::during("drop capabilities"))
}

fn drop_everywhere() -> io::Result<()> {
    // SAFETY: zero is valid for every field, and the handler makes only system calls.
    let status = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = drop_here as extern "C" fn(libc::c_int) as usize;
        action.sa_flags = libc::SA_RESTART;
        libc::sigaction(libc::SIGRTMAX(), &action, std::ptr::null_mut())
    };
    nix::errno::Errno::result(status)?;
    // A thread may start another before it has been asked, so this repeats until none is left.
    let start = Instant::now();
    while let threads = privileged_threads()?
        && !threads.is_empty()
    {
        if start.elapsed() > PATIENCE {
            return Err(io::Error::other("a thread kept them; is the capset call forbidden?"));
        }
        for thread in threads {
            // SAFETY: this signals a thread of this process, whose handler was just set.
            unsafe {
                libc::syscall(libc::SYS_tgkill, std::process::id(), thread, libc::SIGRTMAX())
            };
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn privileged_threads() -> io::Result<Vec<libc::pid_t>> {
    let privileged = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).ok()?;
        let permitted = status.lines().find_map(|line| line.strip_prefix("CapPrm:"))?;
        let extra = u64::from_str_radix(permitted.trim(), 16).ok()? & !u64::from(KEPT);
        task.file_name().to_str()?.parse().ok().filter(|_| extra != 0)
    };
    Ok(fs::read_dir("/proc/self/task")?.flatten().filter_map(privileged).collect())
}

extern "C" fn drop_here(_signal: libc::c_int) {
    let interrupted_errno = nix::errno::Errno::last_raw();
    let mut header = [ABI_VERSION_3, 0];
    // The effective, permitted and inheritable sets: their low words, and then their high words.
    let mut sets = [0u32; 6];
    // SAFETY: both calls take this header and six words. If one fails, the caller finds out.
    unsafe {
        libc::syscall(libc::SYS_capget, &mut header, &mut sets);
        sets = [sets[0] & KEPT, sets[1] & KEPT, 0, 0, 0, 0];
        libc::syscall(libc::SYS_capset, &mut header, &sets);
    }
    // Otherwise root would get them back by running a program.
    let _ = nix::sys::prctl::set_no_new_privs();
    nix::errno::Errno::set_raw(interrupted_errno);
}
