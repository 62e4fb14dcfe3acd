//! Opens the client ports, reloads their credentials, and lists who is connected.

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use super::faces::Site;
use super::{Error, Node};
use crate::client::{Access, ClientStatus, Config, Server, Shared, SubscriptionStatus, Workers};
use crate::io::socket;
use crate::shard::client::Clients;
use crate::shard::{Context, Shards};

/// The client ports of a running node.
pub(super) struct Port {
    /// The settings that they were opened with.
    config: Config,
    workers: Arc<Workers>,
}

impl Port {
    /// Binds the ports, unless both are off, and gives every shard a server.
    pub fn install(site: &mut Site<'_>) -> Result<Option<Self>, Error> {
        let config = &site.config.client;
        let mut listeners = Vec::new();
        site.addresses.client = bind(config.client, &mut listeners)?;
        site.addresses.websocket = bind(config.client_websocket, &mut listeners)?;
        let (plain, websocket) = (site.addresses.client, site.addresses.websocket);
        let Some(address) = plain.or(websocket) else { return Ok(None) };
        site.profile.client_address = plain.and_then(|at| config.advertised(at.port()));
        let port = Self { config: config.clone(), workers: Arc::default() };
        let access = port.load(config, site.shards.count())?;
        let shared = Shared {
            server_id: site.profile.identity.id().to_string(),
            cluster: site.config.gossip.cluster.clone(),
            address,
            max_payload: site.config.gossip.payload_limit(),
            shards: site.shards.count(),
            budget: site.budget.clone(),
            bystanders: site.bystanders.clone(),
            workers: port.workers.clone(),
            playbacks: site.playbacks.clone(),
            wants: site.profile.wants.clone(),
        };
        for (shard, waker) in site.shards.wakers().into_iter().enumerate() {
            let wake = Arc::new(move || waker.wake());
            let server = Server::new(config, shared.clone(), shard, access.clone(), wake);
            let listeners = std::mem::take(&mut listeners);
            let id = site.profile.identity.id();
            site.shards.install(
                shard,
                Clients::new(id, server, listeners, websocket, site.budget.limit()),
            );
        }
        Ok(Some(port))
    }

    fn load(&self, config: &Config, shards: usize) -> Result<Arc<Access>, Error> {
        let access = Access::load(config)?;
        access.staff(&self.workers, shards).map_err(Error::during("start a thread"))?;
        Ok(Arc::new(access))
    }

    /// Reads the files again. If any is bad, nothing changes.
    pub fn reload(&self, config: &Config, shards: &Shards) -> Result<(), Error> {
        // The credentials must suit the ports as they are in use, whatever the new config says.
        let Config { client, client_websocket, client_tls_first, .. } = self.config;
        let config = Config { client, client_websocket, client_tls_first, ..config.clone() };
        config.validate()?;
        let access = self.load(&config, shards.count())?;
        for shard in 0..shards.count() {
            let access = access.clone();
            shards.call(shard, |clients: &mut Clients, cx| clients.set_access(cx, access))?;
        }
        Ok(())
    }
}

fn bind(
    address: Option<SocketAddr>,
    listeners: &mut Vec<TcpListener>,
) -> Result<Option<SocketAddr>, Error> {
    let Some(address) = address else { return Ok(None) };
    let listener = listeners.push_mut(socket::listen_tcp(address)?);
    listener.local_addr().map(Some).map_err(Error::during("find the client port"))
}

impl Node {
    /// The NATS clients that are connected, oldest first.
    pub fn clients(&self) -> Result<Vec<ClientStatus>, Error> {
        self.list_clients(false)
    }

    pub(crate) fn list_clients(&self, with_patterns: bool) -> Result<Vec<ClientStatus>, Error> {
        let mut all = Vec::new();
        let page = move |server: &mut Server, cx: &mut Context<'_>, start| {
            server.list_clients(cx.now, cx.streams, start, with_patterns)
        };
        self.page_through(page, |client| all.push(client))?;
        all.sort_by(|a, b| b.uptime_seconds.total_cmp(&a.uptime_seconds));
        Ok(all)
    }

    pub(crate) fn each_subscription(
        &self,
        take: impl FnMut(SubscriptionStatus),
    ) -> Result<(), Error> {
        self.page_through(|server, _, start| server.list_subscriptions(start), take)
    }

    fn page_through<T: Send + 'static>(
        &self,
        page: impl Fn(&mut Server, &mut Context<'_>, usize) -> (Vec<T>, Option<usize>)
        + Copy
        + Send
        + 'static,
        mut take: impl FnMut(T),
    ) -> Result<(), Error> {
        for shard in 0..self.shards.count() {
            let mut next = Some(0);
            while let Some(start) = next {
                let ask =
                    move |it: &mut Clients, cx: &mut Context<'_>| page(&mut it.server, cx, start);
                let items;
                (items, next) = self.shards.call(shard, ask)?.unwrap_or_default();
                items.into_iter().for_each(&mut take);
            }
        }
        Ok(())
    }
}
