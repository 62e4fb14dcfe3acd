//! The two servers at the ends of the line: bruit nodes, or nats-servers.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Args;
use super::emulator::Site;
use crate::bench::process::{Process, Relay, allowed_cpus, tethered};
use crate::bench::relay::key_file;
use crate::bench::schedule::now;

const PATIENCE: Duration = Duration::from_secs(60);
/// Each site has a loopback and ports of its own.
const CLIENT: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 4222);
const PEER_PORT: u16 = 7740;
/// What a host grants that nobody has tuned.
const STOCK_BUFFER: &str = "208KiB";

/// They run until this is dropped.
pub struct Servers(Vec<Process>);

impl Servers {
    pub fn bruit(sites: &[Site; 2], args: &Args) -> Result<Self> {
        let (_, key) = key_file()?;
        let key_path = format!("/proc/{}/fd/{}", std::process::id(), key.as_raw_fd());
        let cpus = allowed_cpus();
        let start = |(index, site): (usize, &Site)| {
            let mut flags = vec![
                format!("--listen={}:{PEER_PORT}", site.server_ip),
                format!("--client={CLIENT}"),
                format!("--key-file={key_path}"),
                format!("--socket-buffer={STOCK_BUFFER}"),
            ];
            if args.gateway {
                flags.extend([
                    format!("--cluster=site-{index}"),
                    format!("--gateway-key-file={key_path}"),
                ]);
            }
            if index == 1 {
                let flag = if args.gateway { "gateway" } else { "seed" };
                flags.push(format!("--{flag}={}:{PEER_PORT}", sites[0].server_ip));
            }
            let cpu = cpus.iter().cycle().nth(index).copied();
            Ok(site.namespace.enter(|| Relay::start(cpu.as_slice(), &flags))?.process)
        };
        sites.iter().enumerate().map(start).collect::<Result<_>>().map(Self)
    }

    pub fn nats(sites: &[Site; 2], program: &Path) -> Result<Self> {
        let bruit = std::env::current_exe()?;
        let start = |(index, site): (usize, &Site)| {
            let mut command = tethered(&bruit, &[], program);
            command.args([
                "--addr",
                &CLIENT.ip().to_string(),
                "--port",
                &CLIENT.port().to_string(),
            ]);
            command.args([
                "--cluster_name",
                "bench",
                "--cluster",
                &format!("nats://{}:{PEER_PORT}", site.server_ip),
            ]);
            if index == 1 {
                command.args(["--routes", &format!("nats://{}:{PEER_PORT}", sites[0].server_ip)]);
            }
            let mut process =
                site.namespace.enter(|| Process::spawn(command.stderr(Stdio::null())))?;
            let deadline = now() + PATIENCE;
            while dial(site).is_err() {
                let is_starting = process.exit_status().is_none() && now() < deadline;
                ensure!(
                    is_starting,
                    "{} did not start: name the program with --nats-server",
                    program.display()
                );
                std::thread::sleep(Duration::from_millis(20));
            }
            Ok(process)
        };
        sites.iter().enumerate().map(start).collect::<Result<_>>().map(Self)
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.0.iter().map(Process::cpu_time).sum()
    }
}

/// A client's connection to the server at a site.
pub fn dial(site: &Site) -> Result<TcpStream> {
    let stream = site
        .namespace
        .enter(|| TcpStream::connect(CLIENT))
        .context("cannot connect to a server")?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}
