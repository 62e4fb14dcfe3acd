//! The settings of `bruit run`, and `bruit config`. Flags, variables and the file's keys are all
//! derived from the groups that each part of the node declares.

mod file;
mod sources;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub use self::sources::{Origins, Sources};
use super::exit::printable;
use super::{Usage, logs};
use crate::settings::{Field, Settings};
use crate::{admin, node};

/// Everything that can be set on a running process.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Config {
    pub node: node::Config,
    pub admin: admin::Config,
    pub logs: logs::Config,
}

impl Config {
    fn groups(&mut self) -> Vec<(&'static str, &mut dyn Settings)> {
        let mut groups = self.node.groups();
        groups.push(("Operations", &mut self.admin));
        groups.push(("Logs", &mut self.logs));
        groups
    }

    fn fields(&mut self) -> Vec<Field<'_>> {
        self.groups().into_iter().flat_map(|(_, group)| group.fields()).collect()
    }

    /// The files of secrets that every user of the host may read.
    pub fn exposed_secrets(&self) -> impl Iterator<Item = &Path> {
        let (node, client) = (&self.node.node, &self.node.client);
        let files = [
            &node.key_file,
            &node.gateway_key_file,
            &client.client_token_file,
            &client.client_users_file,
            &client.client_tls_key,
        ];
        let allows =
            |path: &Path, bit| path.metadata().is_ok_and(|it| it.permissions().mode() & bit != 0);
        files.into_iter().flatten().map(PathBuf::as_path).filter(move |path| {
            let reachable = |real: PathBuf| real.ancestors().skip(1).all(|dir| allows(dir, 0o001));
            allows(path, 0o004) && path.canonicalize().is_ok_and(reachable)
        })
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Check a config, and the files that it names, as `bruit run` would; list what it sets
    Check {
        /// The TOML file
        #[arg(value_name = "FILE", conflicts_with = "config")]
        file: Option<PathBuf>,
        #[command(flatten)]
        sources: Sources,
    },
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let text = match args.action {
        None => file::template(),
        Some(Action::Check { file, mut sources }) => {
            sources.file = file.or(sources.file);
            check(&sources)?
        }
    };
    Ok(std::io::stdout().write_all(text.as_bytes())?)
}

/// What differs from the defaults, as a config file of its own.
fn check(sources: &Sources) -> Result<String, Usage> {
    let (mut config, origins) = sources.load()?;
    config.node.check().map_err(|invalid| origins.locate(&invalid))?;
    if origins.0.is_empty() && sources.file.is_none() {
        return Err(Usage("there is nothing to check: name a file".to_owned()));
    }
    let mut lines = vec!["# The config is valid. It sets:".to_owned()];
    for field in config.fields().iter().filter(|field| origins.0.contains_key(field.name)) {
        let place = origins.place(field.name).to_string();
        let source = place.strip_suffix(&format!(": {}", field.name)).unwrap_or(&place);
        lines.push(format!("{:47} # {}", file::assignment(field), printable(source)));
    }
    Ok(lines.join("\n") + "\n")
}

/// The first sentence of a setting's help.
fn summary(help: &str) -> String {
    let help = help.split_whitespace().collect::<Vec<_>>().join(" ");
    help.split(". ").next().unwrap_or_default().trim_end_matches('.').to_owned()
}

/// The one of `names` that `given` most resembles, if it is close enough to have been meant.
fn nearest<'a>(given: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given: String = given.chars().take(64).collect();
    let likeness = |name: &str| {
        let shares_words = given.len() > 3 && (name.contains(&given) || given.contains(name));
        strsim::normalized_damerau_levenshtein(&given, name) + if shares_words { 0.3 } else { 0.0 }
    };
    let scored = names.map(|name| (likeness(name), name)).filter(|&(score, _)| score >= 0.6);
    scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
