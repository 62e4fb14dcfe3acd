//! The flag that names a running node.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::Context;
use serde::de::DeserializeOwned;

use super::Usage;
use crate::admin::{DEFAULT_ADDRESS, fetch};

#[derive(clap::Args)]
pub struct AdminPort {
    /// The node's admin port
    #[arg(long, env = "BRUIT_ADMIN", value_name = "HOST:PORT")]
    #[arg(default_value_t = DEFAULT_ADDRESS.to_string())]
    admin: String,
}

impl AdminPort {
    pub fn status<T: DeserializeOwned>(&self) -> anyhow::Result<T> {
        self.get("/status")
    }

    pub fn get<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        let name = self.admin.trim_start_matches("http://").trim_end_matches('/');
        let addresses: Vec<SocketAddr> = match name.to_socket_addrs() {
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {
                return Err(Usage(format!("--admin: expected HOST:PORT, found {name:?}")).into());
            }
            addresses => addresses.with_context(|| format!("cannot resolve {name}"))?.collect(),
        };
        fetch(&addresses, path)
    }
}
