//! Starts a node's ledger relay.

use super::config::invalid;
use super::faces::Site;
use super::{Builder, Error, Ledger, Node};
use crate::dlt::{Chain, RollingChain, SUBJECT_PREFIX};
use crate::io::socket;
use crate::shard::dlt::LedgerThread;

impl Builder {
    /// Has the ledger relay validate, weigh and store blocks through `chain`, in place of the
    /// built-in [`RollingChain`].
    pub fn chain(mut self, chain: impl Chain + 'static) -> Self {
        self.chain = Some(Box::new(chain));
        self
    }
}

impl Node {
    /// The node's ledger relay, unless that is off or the node has stopped.
    pub fn ledger(&self) -> Option<Ledger> {
        Some(self.state().faces.as_ref()?.ledger.as_ref()?.handle.clone())
    }
}

/// Binds the ledger port, if it is on, and runs the relay on the given chain or the built-in one.
pub(super) fn install(site: &mut Site<'_>) -> Result<Option<LedgerThread>, Error> {
    let (config, data_dir) = (&site.config.dlt, site.config.node.data_dir.as_deref());
    let Some(address) = config.dlt else {
        let unused = site.chain.as_ref().map(|_| invalid("dlt", "is off, but a chain was given"));
        return unused.map_or(Ok(None), |unused| Err(unused.into()));
    };
    let listener = socket::listen_tcp(address)?;
    site.addresses.dlt =
        Some(listener.local_addr().map_err(Error::during("read the ledger port"))?);
    let chain = match site.chain.take() {
        Some(chain) => chain,
        None => Box::new(RollingChain::open(config, data_dir).map_err(|cause| Error::DataDir {
            path: data_dir.map(Into::into).unwrap_or_default(),
            cause,
        })?),
    };
    let want = site
        .profile
        .wants
        .as_ref()
        .filter(|_| config.dlt_backbone)
        .map(|wants| wants.add(format!("{SUBJECT_PREFIX}>").as_bytes()));
    let io = &site.config.io;
    Ok(Some(LedgerThread::start(config, chain, listener, io, site.shards, site.lookup, want)?))
}
