//! Starts nats-server, for the benchmarks that give it the same load.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::client::dial;
use super::process::{Process, tethered};
use super::schedule::now;

const PATIENCE: Duration = Duration::from_secs(30);

/// Loopback addresses that nothing listened on a moment ago.
pub(super) fn free_ports<const N: usize>() -> Result<[SocketAddr; N]> {
    let free = [(); N].map(|()| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let free: Result<Vec<_>, _> = free.into_iter().map(|port| port?.local_addr()).collect();
    Ok(free.context("cannot find a free port")?.try_into().expect("there are as many"))
}

/// Returns once it takes clients at `client`.
pub(super) fn nats_server(
    program: &Path,
    cpus: &[usize],
    client: SocketAddr,
    flags: &[&str],
) -> Result<Process> {
    let mut command = tethered(&std::env::current_exe()?, cpus, program);
    command.args(["-a", &client.ip().to_string(), "-p", &client.port().to_string()]).args(flags);
    // With its default, collecting garbage is much of what a busy server does.
    let mut process = Process::spawn(command.env("GOGC", "800").stderr(Stdio::null()))?;
    let deadline = now() + PATIENCE;
    while dial(client).is_err() {
        ensure!(
            process.exit_status().is_none() && now() < deadline,
            "{} did not start",
            program.display()
        );
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(process)
}
