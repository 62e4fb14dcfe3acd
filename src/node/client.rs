//! Opens the NATS port, and reloads its credentials.

use std::net::SocketAddr;
use std::sync::Arc;

use super::Error;
use super::faces::Site;
use crate::client::{About, Access, Bystanders, Config, Server};
use crate::io::socket;
use crate::shard::Shards;
use crate::shard::client::Clients;

/// The NATS port of a running node.
pub(super) struct Port {
    address: SocketAddr,
}

impl Port {
    /// Binds the port, unless it is off, and gives every shard a server.
    pub fn install(site: &mut Site<'_>) -> Result<Option<Self>, Error> {
        let config = &site.config.client;
        let Some(address) = config.client else { return Ok(None) };
        let access = Arc::new(Access::load(config)?);
        let listener = socket::listen_tcp(address)?;
        let address = listener.local_addr().map_err(Error::during("find the client port"))?;
        site.addresses.client = Some(address);
        site.profile.client_address = config.advertised(address.port());
        let server_id = site.profile.identity.id().to_string();
        let about = About { server_id, address, max_payload: site.config.gossip.payload_limit() };
        let (mut listener, bystanders) = (Some(listener), Bystanders::default());
        for shard in 0..site.shards.count() {
            let server = Server::new(config, about.clone(), access.clone(), bystanders.clone());
            site.shards.install(shard, Clients::new(server, listener.take()));
        }
        Ok(Some(Self { address }))
    }

    /// Reads the files again. If any is bad, nothing changes.
    pub fn reload(&self, config: &Config, shards: &Shards) -> Result<(), Error> {
        // The credentials must suit the address that is in use, whatever the new config says.
        Config { client: Some(self.address), ..config.clone() }.validate()?;
        let access = Arc::new(Access::load(config)?);
        for shard in 0..shards.count() {
            let access = access.clone();
            shards.call(shard, |clients: &mut Clients, cx| clients.set_access(cx, access))?;
        }
        Ok(())
    }
}
