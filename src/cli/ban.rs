//! `bruit ban` and `bruit unban`: quarantine a peer on a running node.

use std::io::Write;
use std::time::Duration;

use super::admin_port::AdminPort;
use super::exit::printable;
use crate::admin::Status;
use crate::admin::control::{self, Request};
use crate::settings::Value;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: Target,
    /// Lift the ban after this long, such as 10m [default: when the node stops]
    #[arg(long = "for", value_name = "TIME", value_parser = <Duration as Value>::parse)]
    duration: Option<Duration>,
}

#[derive(clap::Args)]
pub struct Target {
    /// A node's id, the id or ADDR:PORT that `bruit status` shows, or an IP address for all its nodes
    #[arg(value_parser = peer)]
    peer: String,
    #[command(flatten)]
    node: AdminPort,
    /// The node's control socket [default: ask its admin port]
    #[arg(long, env = "BRUIT_CONTROL", value_name = "PATH")]
    control: Option<String>,
}

fn peer(text: &str) -> Result<String, &'static str> {
    let expected = "expected a node id, at least four digits of one, or an IP address";
    control::is_peer(text).then(|| text.to_owned()).ok_or(expected)
}

pub fn ban(Args { target, duration }: Args) -> anyhow::Result<()> {
    target.ask(&Request::Ban { peer: target.peer.clone(), duration })
}

pub fn unban(target: &Target) -> anyhow::Result<()> {
    target.ask(&Request::Unban { peer: target.peer.clone() })
}

impl Target {
    fn ask(&self, request: &Request) -> anyhow::Result<()> {
        let socket = match self.control.clone().filter(|name| name != "off") {
            Some(socket) => socket,
            None => self.node.status::<Status>()?.control,
        };
        Ok(writeln!(std::io::stdout(), "{}", printable(&control::ask(&socket, request)?))?)
    }
}
