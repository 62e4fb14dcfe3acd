//! Flags that several benchmarks share. Each one flattens the groups that apply to it.

use std::time::Duration;

use super::check::Stamp;
use crate::io::{self, Spin};
use crate::settings::{Size, Value};

/// Flags of every benchmark.
#[derive(Clone, Debug, clap::Args)]
pub struct Common {
    /// Messages a second to offer [default: the highest rate that loses nothing]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000_000))]
    pub rate: Option<u64>,
    /// How long to measure
    #[arg(long = "seconds", value_name = "N", default_value = "5", value_parser = parse_seconds)]
    pub duration: Duration,
    /// The I/O backend of the nodes that are measured
    #[arg(long, default_value = "auto", value_parser = ["auto", "uring", "epoll", "xdp"], ignore_case = true)]
    pub io: String,
    /// Poll instead of sleeping: the nodes, the floor and the relay's load. Each needs a core
    #[arg(long)]
    pub spin: bool,
    /// Print one JSON object instead of a table
    #[arg(long)]
    pub json: bool,
}

impl Common {
    /// The flags that give a measured node its backend.
    pub fn node_flags(&self) -> Vec<String> {
        let spin = self.spin.then(|| "--spin=always".to_owned());
        [format!("--io={}", self.io.to_ascii_lowercase())].into_iter().chain(spin).collect()
    }

    /// How the load moves its packets.
    pub fn load_io(&self) -> io::Config {
        io::Config { spin: if self.spin { Spin::Always } else { Spin::Off }, ..Default::default() }
    }
}

/// Flags of the benchmarks that publish messages.
#[derive(Clone, Debug, clap::Args)]
pub struct Traffic {
    /// The size of each message
    #[arg(long, value_name = "BYTES", default_value = "64", value_parser = parse_payload)]
    pub payload: usize,
    /// How many publishers take turns
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub origins: u32,
    /// How messages spread
    #[arg(long, default_value = "tree", value_parser = ["tree", "flood"], ignore_case = true)]
    pub broadcast: String,
}

pub(super) fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.01..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.01 to 86400".to_owned())
}

pub(super) fn parse_payload(text: &str) -> Result<usize, String> {
    let Size(bytes) = Size::parse(text)?;
    if !(Stamp::LEN..=Size::mib(64).0).contains(&bytes) {
        return Err(format!("expected {} bytes, which hold a stamp, to 64MiB", Stamp::LEN));
    }
    Ok(bytes)
}
