//! `bruit doctor`: checks this host, and the path to each seed, for the node that the same flags
//! would run. Features are probed by trying them.

mod host;
mod path;

use std::io::{IsTerminal, Write};

use anyhow::ensure;
use ratatui::crossterm::style::{Color, Stylize};
use serde::Serialize;

use super::config::Sources;
use super::exit::printable;

#[derive(clap::Args)]
pub struct Args {
    /// Print the findings as a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sources: Sources,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// The node would run, but not at its best.
    Warn,
    /// The node would not start, or not join.
    Fail,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: &'static str,
    verdict: Verdict,
    detail: String,
    fix: Option<String>,
}

/// The name of something that is checked.
#[derive(Clone, Copy)]
struct Check(&'static str);

impl Check {
    fn ok(self, detail: impl ToString) -> Finding {
        Finding { check: self.0, verdict: Verdict::Ok, detail: detail.to_string(), fix: None }
    }

    fn warn(self, detail: impl ToString, fix: impl ToString) -> Finding {
        Finding { verdict: Verdict::Warn, fix: Some(fix.to_string()), ..self.ok(detail) }
    }

    fn fail(self, detail: impl ToString, fix: impl ToString) -> Finding {
        Finding { verdict: Verdict::Fail, ..self.warn(detail, fix) }
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let (config, origins) = args.sources.load()?;
    config.node.check().map_err(|invalid| origins.locate(&invalid))?;
    let mut findings = host::examine(&config);
    findings.extend(path::examine(&config.node));

    let mut out = std::io::stdout();
    if args.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&findings)?)?;
    } else {
        let has_color = out.is_terminal();
        findings.iter().try_for_each(|finding| writeln!(out, "{}", finding.text(has_color)))?;
    }
    let failed = findings.iter().filter(|finding| finding.verdict == Verdict::Fail).count();
    ensure!(failed == 0, "{failed} of {} checks failed", findings.len());
    Ok(())
}

impl Finding {
    fn text(&self, has_color: bool) -> String {
        let (word, color) = match self.verdict {
            Verdict::Ok => ("ok  ", Color::DarkGreen),
            Verdict::Warn => ("warn", Color::DarkYellow),
            Verdict::Fail => ("FAIL", Color::DarkRed),
        };
        let word = if has_color { word.with(color).to_string() } else { word.to_owned() };
        let line = format!("{word}  {:15}{}", self.check, printable(&self.detail));
        match &self.fix {
            Some(fix) => format!("{line}\n{:21}fix: {}", "", printable(fix)),
            None => line,
        }
    }
}
