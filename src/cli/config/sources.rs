//! Where settings come from: a flag wins over a variable, and a variable over the file.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use clap::{Arg, ArgAction, ArgMatches, ValueHint};

use super::{Config, file, nearest, summary};
use crate::cli::{Usage, secrets};
use crate::gossip::Keyring;
use crate::settings::{Field, Invalid};

/// The settings that `-h` shows. `--help` shows all.
pub(super) const MAIN_SETTINGS: &[&str] = &[
    "listen",
    "advertise",
    "seed",
    "key_file",
    "cluster",
    "shards",
    "lanes",
    "cpus",
    "name",
    "tag",
    "retain",
    "retention_bytes",
    "retention_time",
    "gateway",
    "import",
    "gateway_key_file",
    "backbone",
    "follow_interest",
    "gateway_grants_file",
    "io",
    "interface",
    "broadcast",
    "client",
    "client_token_file",
    "admin",
    "dht",
    "dht_bootstrap",
    "dlt",
    "dlt_seed",
    "data_dir",
    "log_level",
];

/// Where a setting got its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    Flag,
    Variable,
    Line(PathBuf, usize),
}

/// The origin of each setting that does not have its default.
#[derive(Debug, Default)]
pub struct Origins(pub(super) BTreeMap<&'static str, Origin>);

impl Origins {
    /// Names a setting as the user wrote it.
    pub fn place<'a>(&'a self, name: &'a str) -> impl fmt::Display + 'a {
        fmt::from_fn(move |f| match self.0.get(name) {
            Some(Origin::Line(path, line)) => write!(f, "{}:{line}: {name}", path.display()),
            Some(Origin::Variable) => f.write_str(&variable(name)),
            Some(Origin::Flag) | None => write!(f, "--{}", flag(name)),
        })
    }

    /// Points a refusal at the flag, variable or line that caused it.
    pub fn locate(&self, invalid: &Invalid) -> Usage {
        Usage(format!("{}: {}", self.place(&invalid.name), invalid.reason))
    }

    pub(super) fn set(
        &mut self,
        field: &mut Field<'_>,
        texts: &[&str],
        origin: Origin,
    ) -> Result<(), Usage> {
        self.0.insert(field.name, origin);
        // Any other complaint would quote it.
        if texts.iter().any(|text| Keyring::parse(text).is_ok()) {
            let advice = "this is a key itself: save it in a file, and name that with --key-file";
            return Err(Usage(format!("{}: {advice}", self.place(field.name))));
        }
        field.value.set(texts).map_err(|expected| {
            let found = secrets::conceal(&texts.join(","));
            Usage(format!("{}: {expected}, found {found:?}", self.place(field.name)))
        })
    }
}

/// The settings given to this process. They are kept so that a reload can lay them over the file
/// again.
#[derive(Debug, Default)]
pub struct Sources {
    pub(super) file: Option<PathBuf>,
    flags: BTreeMap<&'static str, Vec<String>>,
    variables: BTreeMap<String, String>,
}

impl Sources {
    /// Reads the file, lays the variables and flags over it, and checks each value's range.
    pub fn load(&self) -> Result<(Config, Origins), Usage> {
        let mut config = Config::default();
        let mut origins = Origins::default();
        let mut fields = config.fields();
        if let Some(path) = &self.file {
            file::read(path, &mut fields, &mut origins)?;
        }
        for field in &mut fields {
            let (given, origin) = if let Some(given) = self.flags.get(field.name) {
                (given.as_slice(), Origin::Flag)
            } else if let Some(given) = self.variables.get(&variable(field.name)) {
                (std::slice::from_ref(given), Origin::Variable)
            } else {
                continue;
            };
            let texts = given.iter().map(String::as_str);
            let texts: Vec<&str> = if field.repeats {
                texts.flat_map(|text| text.split(',')).filter(|text| !text.is_empty()).collect()
            } else {
                texts.collect()
            };
            origins.set(field, &texts, origin)?;
        }
        for (_, group) in config.groups() {
            group.check_ranges().map_err(|invalid| origins.locate(&invalid))?;
        }
        Ok((config, origins))
    }

    /// Each variable that looks like a misspelt setting, with the name that it resembles. They are
    /// not errors, because others define `BRUIT_*` too: Kubernetes does for a service of that name.
    pub fn misspelt_variables(&self) -> Vec<(&str, String)> {
        let mut names: Vec<_> = Config::default().fields().iter().map(|field| field.name).collect();
        names.push("config");
        let resembles = |given: &str| {
            let name = given.strip_prefix("BRUIT_")?.to_ascii_lowercase();
            let meant = nearest(&name, names.iter().copied())?;
            (variable(meant) != given && strsim::osa_distance(&name, meant) <= 2)
                .then(|| variable(meant))
        };
        // A service's port is given as `tcp://ADDRESS`.
        let ours = self
            .variables
            .iter()
            .filter(|(name, value)| !(name.ends_with("_PORT") && value.contains("://")));
        ours.filter_map(|(given, _)| Some((&**given, resembles(given)?))).collect()
    }
}

fn flag(name: &str) -> String {
    name.replace('_', "-")
}

fn variable(name: &str) -> String {
    format!("BRUIT_{}", name.to_ascii_uppercase())
}

fn argument(field: &Field<'_>) -> Arg {
    let default = match field.value.get().join(",") {
        shown if shown.is_empty() || shown == "off" => String::new(),
        shown => format!(" [default: {shown}]"),
    };
    let help = field.help.split_whitespace().collect::<Vec<_>>().join(" ");
    let argument = Arg::new(field.name)
        .long(flag(field.name))
        .value_name(field.hint)
        .help(format!("{}{default}", summary(field.help)))
        .long_help(format!("{help}{default}"))
        .hide_short_help(!MAIN_SETTINGS.contains(&field.name))
        .allow_negative_numbers(true)
        .action(if field.repeats { ArgAction::Append } else { ArgAction::Set });
    match field.hint {
        "BOOL" => argument.num_args(0..=1).default_missing_value("true"),
        "PATH" => argument.value_hint(ValueHint::AnyPath),
        _ => argument.value_hint(ValueHint::Other),
    }
}

impl clap::Args for Sources {
    fn augment_args(command: clap::Command) -> clap::Command {
        let file = Arg::new("config")
            .long("config")
            .short('c')
            .value_name("FILE")
            .value_parser(clap::value_parser!(PathBuf))
            .value_hint(ValueHint::FilePath)
            .help("A TOML file of settings. `bruit config` prints one to start from");
        let mut command = command.arg(file).args_override_self(true).after_help(
            "Each flag is also a key in the file and a variable: --key-file, key_file, \
             BRUIT_KEY_FILE.\nA flag wins over a variable, and a variable over the file. \
             --help lists every setting.",
        );
        for (heading, group) in Config::default().groups() {
            let fields = group.fields();
            command = command.args(fields.iter().map(|each| argument(each).help_heading(heading)));
        }
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for Sources {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |name| Some((name, matches.get_many::<String>(name)?.cloned().collect()));
        let flags = Config::default().fields().iter().filter_map(|each| given(each.name)).collect();
        // An empty variable counts as unset, which is what templates write for "no value".
        let variables: BTreeMap<String, String> = std::env::vars_os()
            .map(|(name, value)| (name.display().to_string(), value.display().to_string()))
            .filter(|(name, value)| name.starts_with("BRUIT_") && !value.trim().is_empty())
            .collect();
        let file = matches.get_one::<PathBuf>("config").cloned();
        let file = file.or_else(|| variables.get("BRUIT_CONFIG").map(PathBuf::from));
        Ok(Self { file, flags, variables })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
