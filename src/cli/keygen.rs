//! `bruit keygen`: makes a cluster key.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Context;

use crate::gossip::ClusterKey;

#[derive(clap::Args)]
pub struct Args {
    /// Write the key to a new file that only its owner can read
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let line = ClusterKey::generate().reveal() + "\n";
    let Some(path) = &args.output else {
        return Ok(std::io::stdout().write_all(line.as_bytes())?);
    };
    (File::options().write(true).create_new(true).mode(0o600).open(path))
        .and_then(|mut file| file.write_all(line.as_bytes()).and_then(|()| file.sync_all()))
        .with_context(|| format!("cannot create {}", path.display()))
}
