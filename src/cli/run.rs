//! `bruit run`: a node, and the process around it.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tracing::field::display;

use super::config::{Config, Origins, Sources};
use super::logs::Logs;
use super::memory;
use super::secrets;
use super::signals::{self, Request};
use crate::admin::{self, Admin, SHARD_PATIENCE, control};
use crate::node::{self, Node};
use crate::settings::{Settings, Size};

/// How often the main thread looks at the node.
const TICK: Duration = Duration::from_millis(100);
/// How long after the drain's deadline the shards have to stop.
const STOP_GRACE: Duration = Duration::from_secs(2);

struct Process {
    sources: Sources,
    /// As the process was started.
    config: Config,
    logs: Logs,
    admin: Arc<Admin>,
}

pub fn run(sources: Sources) -> anyhow::Result<()> {
    memory::purge_promptly();
    let huge_pages = memory::Withheld::new();
    // From here on a signal waits its turn: one that comes during start-up still ends in a drain.
    let signals = signals::requests().context("cannot catch signals")?;
    let (config, origins) = sources.load()?;
    let logs = Logs::install(&config.logs)?;
    let outcome = Process::start(sources, config, &origins, logs.clone()).and_then(|process| {
        let outcome = process.supervise(&signals, huge_pages);
        outcome.and(process.stop())
    });
    logs.flush();
    outcome
}

/// Tells systemd, if it started the process and asked to be told.
fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::warn!(%error, "cannot notify the service manager");
    }
}

pub(super) fn buffer_fix(Size(bytes): Size) -> String {
    format!("sysctl -w net.core.rmem_max={bytes} net.core.wmem_max={bytes}")
}

fn locate(error: node::Error, origins: &Origins) -> anyhow::Error {
    match error {
        node::Error::Config(invalid) => origins.locate(&invalid).into(),
        other => other.into(),
    }
}

impl Process {
    fn start(
        sources: Sources,
        config: Config,
        origins: &Origins,
        logs: Logs,
    ) -> anyhow::Result<Self> {
        // The usual soft limit of 1,024 exists for programs that call select(2).
        getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
            .unwrap_or_else(|error| tracing::warn!(%error, "cannot raise the limit on open files"));

        // Whatever can fail comes before the node, which starts to join at once.
        config.node.check().map_err(|invalid| origins.locate(&invalid))?;
        let server = config.admin.admin.map(admin::Server::bind).transpose();
        let server = server.with_context(|| origins.place("admin").to_string())?;
        let socket = control::Socket::bind(config.admin.control.as_deref());
        let socket =
            socket.with_context(|| format!("{}: cannot listen", origins.place("control")))?;
        let node = Node::start(config.node.clone()).map_err(|error| locate(error, origins))?;
        if config.node.io.io == crate::io::Backend::Xdp {
            crate::io::drop_capabilities()?;
        }

        let admin = Arc::new(Admin {
            node,
            address: server.as_ref().map(admin::Server::address),
            control: socket.name.clone(),
            counters: Box::new(logs.clone()),
            reload_error: Mutex::new(None),
        });
        server
            .map(|server| admin.serve(server, &config.admin))
            .transpose()
            .context("cannot start a thread")?;
        socket.serve(admin.clone()).context("cannot start a thread")?;
        let process = Self { sources, config, logs, admin };
        process.announce()?;
        Ok(process)
    }

    fn announce(&self) -> anyhow::Result<()> {
        let status = self.admin.snapshot(Duration::MAX)?.status;
        let port = |name: &str| status.addresses.get(name).map(display);
        tracing::info!(
            version = status.version,
            node = %status.node,
            cluster = status.cluster,
            io = status.backend,
            shards = status.shards.len(),
            listen = port("listen"),
            client = port("client"),
            websocket = port("websocket"),
            admin = port("admin"),
            dht = port("dht"),
            dlt = port("dlt"),
            control = status.control,
            "started"
        );
        if let Some(reason) = status.shards.iter().find_map(|shard| shard.io.fallback.as_ref()) {
            tracing::warn!(reason, "running on epoll");
        }
        if let Some(shard) = status.shards.iter().find(|shard| shard.io.buffer_clamped) {
            tracing::warn!(
                granted = shard.io.receive_buffer,
                fix = buffer_fix(self.config.node.io.socket_buffer),
                "the kernel clamped the socket buffers"
            );
        }
        for (variable, meant) in self.sources.misspelt_variables() {
            tracing::warn!(variable, meant, "ignoring a variable that is no setting");
        }
        for path in self.config.exposed_secrets() {
            tracing::warn!(file = %path.display(), fix = "chmod o-r", "every user can read a secret");
        }
        Ok(())
    }

    /// Returns when the process is to stop.
    fn supervise(
        &self,
        signals: &Receiver<Request>,
        mut huge_pages: Option<memory::Withheld>,
    ) -> anyhow::Result<()> {
        let node = &self.admin.node;
        let watchdog = sd_notify::watchdog_enabled();
        let mut petted = Instant::now();
        // A restart that returns once the node has joined makes a rolling restart safe. But the
        // first node of a cluster has nobody to join, and must not be killed for it.
        let mut joining_until = Some(Instant::now() + self.config.node.gossip.join_wait);
        loop {
            if joining_until.take_if(|until| node.is_ready() || Instant::now() > *until).is_some() {
                notify(&[NotifyState::Ready]);
            }
            if let Some(withheld) = huge_pages.take_if(|withheld| withheld.is_outgrown()) {
                drop(withheld);
                // Keys touch their whole table sooner than this loop can notice.
                node.gather_huge_pages();
            }
            memory::purge();
            match signals.recv_timeout(TICK) {
                Ok(Request::Reload) => self.reload(),
                Ok(Request::Drain) => return Ok(()),
                Err(_) if !node.is_running() => bail!("a shard has failed"),
                Err(_) => {}
            }
            if joining_until.is_none() && watchdog.is_some_and(|it| petted.elapsed() > it / 4) {
                petted = Instant::now();
                match node.report(SHARD_PATIENCE) {
                    Ok(_) => notify(&[NotifyState::Watchdog]),
                    Err(error) => tracing::error!(%error, "not petting the watchdog"),
                }
            }
        }
    }

    fn reload(&self) {
        if let Ok(now) = NotifyState::monotonic_usec_now() {
            notify(&[NotifyState::Reloading, now]);
        }
        let outcome = self.apply_sources().map_err(|error| secrets::scrub(&format!("{error:#}")));
        self.admin.set_reload_error(outcome.as_ref().err().cloned());
        match outcome {
            Ok(ignored) if ignored.is_empty() => tracing::info!("reloaded"),
            Ok(ignored) => {
                tracing::warn!(settings = ignored.join(","), "reloaded, but these need a restart");
            }
            Err(error) => tracing::error!(error, "reload refused, and nothing has changed"),
        }
        notify(&[NotifyState::Ready]);
    }

    /// Returns the settings that have changed and cannot be applied.
    fn apply_sources(&self) -> anyhow::Result<Vec<&'static str>> {
        let (mut new, origins) = self.sources.load()?;
        let mut ignored = self.admin.node.reload(&new.node).map_err(|e| locate(e, &origins))?;
        self.logs.set_level(new.logs.log_level);
        let mut old = self.config.clone();
        old.logs.log_level = new.logs.log_level;
        let old = old.admin.fields().into_iter().chain(old.logs.fields());
        let pairs = old.zip(new.admin.fields().into_iter().chain(new.logs.fields()));
        ignored.extend(pairs.filter(|(a, b)| a.value.get() != b.value.get()).map(|(a, _)| a.name));
        Ok(ignored)
    }

    fn stop(&self) -> anyhow::Result<()> {
        let timeout = self.config.admin.drain_timeout;
        tracing::info!(timeout = %humantime::format_duration(timeout), "draining");
        notify(&[NotifyState::Stopping]);
        // On a thread of its own, so that even a shard that is stuck cannot delay the exit.
        let (admin, (sender, done)) = (self.admin.clone(), mpsc::sync_channel(1));
        std::thread::spawn(move || sender.send(admin.node.stop(timeout)));
        let outcome = done.recv_timeout(timeout + STOP_GRACE).unwrap_or(Err(0));
        if outcome.is_ok() {
            tracing::info!("stopped");
        } else {
            tracing::warn!("stopped before all that was accepted had been handed over");
        }
        if let Some(path) = &self.config.admin.control {
            // One that is left behind is replaced at the next start.
            let _ = std::fs::remove_file(path);
        }
        match outcome {
            Err(messages @ 1..) => {
                bail!("{messages} accepted messages may be lost: no peer acknowledged them")
            }
            _ => Ok(()),
        }
    }
}
