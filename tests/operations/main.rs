//! What an operator does to real processes: configure, watch, reload, ban, restart and diagnose.

#[path = "../support/mod.rs"]
pub mod support;

mod accounting;
mod bans;
mod config;
mod containers;
mod doctor;
mod lifecycle;
mod members;
mod monitoring;
mod packages;
mod releases;
mod reload;
mod stored;

use std::path::Path;
use std::process::{Command, Stdio};

use support::{Node, bruit};

/// Keeps a starved process from being declared dead, in tests that count failures.
const FORBEARING: &str = "--unresponsive-after=20s";
/// The user `nobody`.
const STRANGER: &str = "65534";

/// Runs a command that must fail with one line on stderr, and returns its status and that line.
#[track_caller]
fn refusal(command: &mut Command) -> (i32, String) {
    let output = command.stdin(Stdio::null()).output().unwrap();
    let complaint = String::from_utf8(output.stderr).unwrap();
    let line = complaint.strip_prefix("bruit: ").and_then(|line| line.strip_suffix('\n'));
    let line = line.filter(|line| !line.contains('\n'));
    (output.status.code().unwrap(), line.unwrap_or_else(|| panic!("{complaint:?}")).to_owned())
}

/// A command that is aimed at `node`.
fn at(node: &Node, args: &[&str]) -> Command {
    let mut command = bruit(args);
    command.arg(format!("--admin={}", node.address("admin")));
    command
}

/// Writes a file in `directory`, and returns its path.
fn save(directory: impl AsRef<Path>, name: &str, text: &str) -> String {
    let path = directory.as_ref().join(name);
    std::fs::write(&path, text).unwrap();
    path.to_str().unwrap().to_owned()
}

fn new_key() -> String {
    support::output(&mut bruit(&["keygen"])).trim().to_owned()
}

fn status(node: &Node) -> bruit::admin::Status {
    serde_json::from_value(node.status()).unwrap()
}
