//! `bruit members`: who is in a running node's cluster.

use std::collections::BTreeMap;
use std::io::Write;

use super::admin_port::AdminPort;
use super::status;
use crate::gossip::state::{Member, MemberState, parse_tag};

const COLUMNS: [&str; 5] = ["NAME", "ID", "ADDRESS", "STATE", "TAGS"];

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    node: AdminPort,
    /// List only those with this tag. Repeat it, and they must have all
    #[arg(long, value_name = "KEY=VALUE", value_parser = owned_tag)]
    tag: Vec<(String, String)>,
    /// Print an array with all that is known of each, as JSON
    #[arg(long)]
    json: bool,
}

fn owned_tag(tag: &str) -> Result<(String, String), String> {
    parse_tag(tag).map(|(key, value)| (key.to_owned(), value.to_owned()))
}

pub(super) fn run(args: &Args) -> anyhow::Result<()> {
    let mut members: Vec<Member> = args.node.get("/members")?;
    for (name, count) in clashes(&members) {
        eprintln!("warning: {count} members are called {name:?}: give each its own with --name");
    }
    members
        .retain(|member| args.tag.iter().all(|(key, value)| member.tags.get(key) == Some(value)));
    let text = if args.json {
        serde_json::to_string_pretty(&members)? + "\n"
    } else {
        let rows = [COLUMNS.map(str::to_owned)].into_iter().chain(members.iter().map(cells));
        status::aligned(&Vec::from_iter(rows.map(Vec::from)))
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// The names that several live members have, and how many.
fn clashes(members: &[Member]) -> impl Iterator<Item = (&str, usize)> {
    let mut counts = BTreeMap::new();
    for member in members.iter().filter(|member| member.state == MemberState::Alive) {
        *counts.entry(member.name.as_str()).or_default() += 1;
    }
    counts.into_iter().filter(|(_, count)| *count > 1)
}

fn cells(member: &Member) -> [String; 5] {
    let tags = Vec::from_iter(member.tags.iter().map(|(key, value)| format!("{key}={value}")));
    [
        member.name.clone(),
        format!("{:.8}", member.id),
        member.address.to_string(),
        member.state.to_string(),
        if tags.is_empty() { "-".to_owned() } else { tags.join(",") },
    ]
}
