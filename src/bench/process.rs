//! Child processes that cannot outlive their parent, and what they cost in CPU time and memory.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const START_DEADLINE: Duration = Duration::from_secs(60);
const KEPT_LOG_LINES: usize = 4096;

/// The CPUs that the calling thread may use. Ask before pinning it.
pub fn allowed_cpus() -> Vec<usize> {
    core_affinity::get_core_ids().unwrap_or_default().iter().map(|core| core.id).collect()
}

/// Keeps the calling thread, and whatever it starts from now on, on these CPUs.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().try_for_each(|cpu| set.set(*cpu))?;
    sched_setaffinity(Pid::from_raw(0), &set).with_context(|| format!("cannot use CPUs {cpus:?}"))
}

/// A command that runs `program` on `cpus` (any, if empty), by way of the binary at `bruit`.
///
/// The kernel kills the child when the *thread* that spawned it ends, however that happens.
pub fn tethered(bruit: &Path, cpus: &[usize], program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(bruit);
    command.args(["bench", "tether", &format!("--parent={}", std::process::id())]);
    command.args(cpus.iter().map(|cpu| format!("--cpu={cpu}"))).arg("--").arg(program);
    // Settings meant for the user's own node must not reach one that is measured.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"BRUIT_") {
            command.env_remove(name);
        }
    }
    command
}

/// The child's side of [`tethered`]. Doing this in a program of its own, rather than between fork
/// and exec, needs no unsafe code.
#[derive(Debug, clap::Args)]
pub(super) struct Tether {
    #[arg(long)]
    parent: i32,
    #[arg(long)]
    cpu: Vec<usize>,
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

impl Tether {
    pub fn exec(self) -> Result<()> {
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
        ensure!(Pid::parent().as_raw() == self.parent, "the parent process has already ended");
        if !self.cpu.is_empty() {
            pin(&self.cpu)?;
        }
        let error = Command::new(&self.command[0]).args(&self.command[1..]).exec();
        Err(error).with_context(|| format!("cannot run {}", self.command[0].display()))
    }
}

/// User and system time of all the threads of a process so far, to the nanosecond.
pub fn cpu_time(pid: Pid) -> Result<Duration> {
    let time = nix::time::clock_getcpuclockid(pid).and_then(|clock| clock.now());
    Ok(time.with_context(|| format!("cannot read the CPU time of process {pid}"))?.into())
}

/// The most memory that a process has had resident, in bytes.
pub fn peak_rss(pid: Pid) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    Ok(kib.with_context(|| format!("cannot read the memory use of process {pid}"))? << 10)
}

/// A child process, killed when this is dropped.
#[derive(Debug)]
pub struct Process(pub Child);

impl Process {
    /// Starts `command`, which should come from [`tethered`].
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command.spawn();
        child.map(Self).with_context(|| format!("cannot run {}", command.get_program().display()))
    }

    /// The process id.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Sends a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    /// How it ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().ok().flatten()
    }

    /// See [`cpu_time`].
    pub fn cpu_time(&self) -> Result<Duration> {
        cpu_time(self.pid())
    }

    /// See [`peak_rss`].
    pub fn peak_rss(&self) -> Result<u64> {
        peak_rss(self.pid())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the child is gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A running `bruit run`, whose log is read as it comes.
#[derive(Debug)]
pub struct Relay {
    /// The process itself.
    pub process: Process,
    started: String,
    log: Arc<Mutex<VecDeque<String>>>,
}

impl Relay {
    /// Runs this same binary as a relay on `cpus`. See [`with_free_ports`] for its addresses.
    pub fn start(cpus: &[usize], flags: &[impl AsRef<str>]) -> Result<Self> {
        let bruit = std::env::current_exe()?;
        Self::spawn(tethered(&bruit, cpus, &bruit).arg("run").args(with_free_ports(flags)))
    }

    /// Starts a command that runs a relay, and waits until that has bound its sockets.
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let mut process = Process::spawn(command.stdin(Stdio::null()).stderr(Stdio::piped()))?;
        let stderr = process.0.stderr.take().expect("it was piped");
        let log = Arc::new(Mutex::new(VecDeque::new()));
        let (announce, started) = mpsc::sync_channel(1);
        let lines = Arc::clone(&log);
        std::thread::Builder::new().name("relay-log".into()).spawn(move || {
            for line in BufReader::new(stderr).lines().map_while(Result::ok) {
                let mut lines = lines.lock().expect("no holder panics");
                if line.contains("started") && line.contains(" listen=") {
                    let _ = announce.try_send(line.clone());
                }
                if lines.len() == KEPT_LOG_LINES {
                    lines.pop_front();
                }
                lines.push_back(line);
            }
        })?;
        let started = started.recv_timeout(START_DEADLINE).unwrap_or_default();
        let relay = Self { process, started, log };
        if relay.started.is_empty() {
            bail!("the relay did not start: {}", relay.log());
        }
        Ok(relay)
    }

    /// A field of the line that it logged at start-up.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.started.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// Where it bound `listen`, `client`, `admin`, `dht` or `dlt`.
    pub fn address(&self, name: &str) -> Result<SocketAddr> {
        let address = self.field(name).and_then(|text| text.parse().ok());
        address.with_context(|| format!("the relay has no {name} address: {}", self.started))
    }

    /// The latest lines of its log.
    pub fn log(&self) -> String {
        self.log.lock().expect("no holder panics").make_contiguous().join("\n")
    }
}

/// `flags`, and a free loopback port for each of `--listen`, `--client` and `--admin` that they
/// leave out.
pub fn with_free_ports(flags: &[impl AsRef<str>]) -> Vec<String> {
    let mut flags: Vec<String> = flags.iter().map(|flag| flag.as_ref().to_owned()).collect();
    for face in ["--listen", "--client", "--admin"] {
        if !flags.iter().any(|flag| flag.split('=').next() == Some(face)) {
            flags.push(format!("{face}=127.0.0.1:0"));
        }
    }
    flags
}
