//! `bruit clients`: who is connected to a running node.

use std::io::Write;
use std::net::SocketAddr;

use super::admin_port::AdminPort;
use super::{status, units};
use crate::admin::Connz;
use crate::client::ClientStatus;

const EVERYONE: &str = "/connz?limit=1000000000";
pub(super) const COLUMNS: [&str; 8] =
    ["name", "user", "address", "via", "subs", "in", "out", "backlog"];

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    node: AdminPort,
    /// Print an array with all that is known of each, as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(args: &Args) -> anyhow::Result<()> {
    let text = if args.json {
        let connz: serde_json::Value = args.node.get(EVERYONE)?;
        serde_json::to_string_pretty(&connz["connections"])? + "\n"
    } else {
        let connz: Connz = args.node.get(EVERYONE)?;
        let rows = connz.connections.iter().map(cells);
        let rows = [COLUMNS.map(str::to_uppercase)].into_iter().chain(rows);
        status::aligned(&Vec::from_iter(rows.map(Vec::from)))
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// One for each of [`COLUMNS`]. They hold the client's own words, which are not yet escaped.
pub(super) fn cells(client: &ClientStatus) -> [String; 8] {
    let or_dash = |text: &str| if text.is_empty() { "-".to_owned() } else { format!("{text:.40}") };
    let rate = |messages: u64| units::count(messages as f64) + "/s";
    let via = match (client.protocol == "websocket", client.tls) {
        (false, false) => "tcp",
        (false, true) => "tls",
        (true, false) => "ws",
        (true, true) => "wss",
    };
    [
        or_dash(&client.name),
        or_dash(&client.authorized_user),
        SocketAddr::new(client.ip, client.port).to_string(),
        via.to_owned(),
        client.subscriptions.to_string(),
        rate(client.per_second.in_msgs),
        rate(client.per_second.out_msgs),
        units::size(client.pending_bytes),
    ]
}
