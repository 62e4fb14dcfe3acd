//! What an operator sees of a running node, and the little that can be changed from outside: a
//! read-only HTTP port for metrics, health and status, and an owner-only socket for bans.

pub(crate) mod control;
mod fetch;
mod http;
mod metrics;
mod monitoring;
mod status;

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use prometheus_client::encoding::prometheus_text;

use self::http::Response;
use self::monitoring::{CpuUse, Failure, Query};
use crate::counters::Counters;
use crate::node::{self, Node};
use crate::settings::settings;
pub(crate) use fetch::{fetch, fetch_status};
pub(crate) use http::Server;
pub(crate) use monitoring::Connz;
pub use status::{KeyUse, ShardStatus, Status};
pub(crate) use status::{Neighbor, Snapshot, resident_bytes};

pub(crate) const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 7741);
/// A shard that takes longer than this to answer counts as stuck.
pub(crate) const SHARD_PATIENCE: Duration = Duration::from_secs(4);

const OK: &str = "200 OK";
const UNAVAILABLE: &str = "503 Service Unavailable";

settings! {
    /// How an operator reaches and stops a node.
    pub struct Config {
        /// Read-only HTTP: /metrics, /healthz, /readyz, /status and /members. It has no authentication,
        /// and shows peers' addresses but no secret or message.
        admin: Option<SocketAddr> = Some(DEFAULT_ADDRESS),
        /// Serves /varz, /connz and /subsz on an admin port that is not on loopback. They show
        /// clients' addresses, user names and subscriptions.
        admin_clients: bool = false,
        /// The file of the Unix socket that `bruit ban` uses. With off, the socket has an abstract
        /// name, which `bruit ban` learns from the admin port. Either way only the node's own user
        /// and root are served.
        control: Option<PathBuf> = None,
        /// How long a node that is told to stop may take to hand over what it has accepted.
        drain_timeout: Duration = Duration::from_secs(10) => Duration::ZERO..=Duration::from_secs(3600),
    }
}

/// A node, and what only the process around it knows.
pub(crate) struct Admin {
    pub node: Node,
    /// The admin port, if it is on.
    pub address: Option<SocketAddr>,
    /// The control socket's name.
    pub control: String,
    /// The process's own counters.
    pub counters: Box<dyn Counters + Send + Sync>,
    /// Why the latest reload was refused.
    pub reload_error: Mutex<Option<String>>,
}

impl Admin {
    /// Answers on `server` for as long as the process lives.
    pub fn serve(self: &Arc<Self>, server: Server, config: &Config) -> io::Result<()> {
        let (admin, mut cpu) = (self.clone(), CpuUse::default());
        let shows_clients =
            config.admin_clients || server.address().ip().to_canonical().is_loopback();
        let serve = move || {
            let error = server.serve(|target| {
                let (path, query) = target.split_once('?').unwrap_or((target, ""));
                match path {
                    "/varz" | "/connz" | "/subsz" if shows_clients => {
                        admin.monitor(path, Query(query), &mut cpu)
                    }
                    "/varz" | "/connz" | "/subsz" => Response::text(
                        "403 Forbidden",
                        "off loopback, this needs --admin-clients true",
                    ),
                    _ => admin.answer(path),
                }
            });
            tracing::error!(%error, "the admin port has failed");
        };
        std::thread::Builder::new().name("bruit-admin".to_owned()).spawn(serve).map(drop)
    }

    pub fn set_reload_error(&self, error: Option<String>) {
        *self.reload_error.lock().unwrap_or_else(PoisonError::into_inner) = error;
    }

    pub fn snapshot(&self, patience: Duration) -> Result<Snapshot, node::Error> {
        let mut snapshot = Snapshot::new(self.node.report(patience)?, &*self.counters);
        let status = &mut snapshot.status;
        status.addresses.extend(self.address.map(|address| ("admin".to_owned(), address)));
        status.control.clone_from(&self.control);
        status
            .reload_error
            .clone_from(&self.reload_error.lock().unwrap_or_else(PoisonError::into_inner));
        Ok(snapshot)
    }

    fn monitor(&self, path: &str, query: Query<'_>, cpu: &mut CpuUse) -> Response {
        let status = || self.snapshot(SHARD_PATIENCE).map(|it| it.status).map_err(Failure::from);
        let answer = match path {
            "/varz" => status().map(|status| monitoring::varz(&self.node, &status, cpu)),
            "/connz" => monitoring::connz(&self.node, query),
            _ => status().and_then(|status| monitoring::subsz(&self.node, &status, query)),
        };
        match answer {
            Ok(json) => {
                Response { status: OK, content_type: "application/json", body: format!("{json}\n") }
            }
            Err(wrong @ Failure::Parameter(_)) => {
                Response::text("400 Bad Request", &wrong.to_string())
            }
            Err(error) => Response::text(UNAVAILABLE, &error.to_string()),
        }
    }

    fn answer(&self, path: &str) -> Response {
        self.route(path).unwrap_or_else(|error| Response::text(UNAVAILABLE, &error.to_string()))
    }

    fn route(&self, path: &str) -> anyhow::Result<Response> {
        Ok(match path {
            "/metrics" => {
                let body = metrics::render(&self.snapshot(SHARD_PATIENCE)?)?;
                Response { status: OK, content_type: prometheus_text::CONTENT_TYPE, body }
            }
            "/status" => {
                let body = serde_json::to_string(&self.snapshot(SHARD_PATIENCE)?.status)? + "\n";
                Response { status: OK, content_type: "application/json", body }
            }
            "/members" => {
                let body = serde_json::to_string(&self.node.members()?)? + "\n";
                Response { status: OK, content_type: "application/json", body }
            }
            "/healthz" => {
                self.node.report(SHARD_PATIENCE).map(|_| Response::text(OK, "healthy"))?
            }
            "/readyz" if self.node.is_ready() => Response::text(OK, "ready"),
            "/readyz" => {
                let status = self.snapshot(SHARD_PATIENCE)?.status;
                Response::text(if status.ready { OK } else { UNAVAILABLE }, &status.state())
            }
            "/" => Response::text(
                OK,
                "bruit: /metrics /healthz /readyz /status /members /varz /connz /subsz",
            ),
            _ => Response::text("404 Not Found", "try /metrics, /healthz, /readyz or /status"),
        })
    }
}
