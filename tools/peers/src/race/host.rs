//! The namespace, the two cores and the processes that run on them.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, CpuSet, sched_getaffinity, unshare};
use nix::unistd::Pid;

const START_TIME: Duration = Duration::from_secs(20);

pub struct Host {
    pub relay_core: usize,
    pub load_core: usize,
}

impl Host {
    /// Moves this process, and so all that it starts, to a new network namespace that has only loopback.
    pub fn isolate() -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET).context(
            "cannot make a network namespace: run as root, or under `unshare --map-root-user`",
        )?;
        output(Command::new("ip").args(["link", "set", "lo", "up"]))?;

        let allowed = sched_getaffinity(Pid::this())?;
        let cores: Vec<_> =
            (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true)).collect();
        let [relay_core, load_core, ..] = cores[..] else { bail!("the race needs two cores") };
        Ok(Self { relay_core, load_core })
    }
}

/// A command that runs on `core` alone, and does not outlive this process.
pub fn pinned(core: usize, program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "taskset", "--cpu-list", &core.to_string()]).arg(program);
    command
}

/// Runs `command` to its end and returns what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("cannot run {}", command.get_program().display()))?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

/// Ports that nothing listens on. Nobody else can take them, since the namespace is ours.
pub fn free_ports<const N: usize>() -> Result<[u16; N]> {
    let listeners = [(); N].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let mut ports = [0; N];
    for (port, listener) in ports.iter_mut().zip(listeners) {
        *port = listener?.local_addr()?.port();
    }
    Ok(ports)
}

/// A running server, killed when dropped.
pub struct Server(Child);

impl Server {
    /// Starts a server that prints a line when it is ready.
    pub fn announced(command: &mut Command) -> Result<Self> {
        let mut server = Self(command.stdout(Stdio::piped()).spawn()?);
        let stdout = server.0.stdout.as_mut().context("no pipe")?;
        ensure!(BufReader::new(stdout).skip_until(b'\n')? > 0, "{command:?} did not start");
        Ok(server)
    }

    /// Starts a server that is ready when it accepts connections on `port`.
    pub fn listening(command: &mut Command, port: u16) -> Result<Self> {
        let (mut server, start) = (Self(command.stderr(Stdio::null()).spawn()?), Instant::now());
        while TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
            ensure!(
                server.0.try_wait()?.is_none() && start.elapsed() < START_TIME,
                "{command:?} did not start"
            );
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(server)
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
