//! How a command ends: its exit status, and one line that says why.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::error::{ContextValue, ErrorKind as Refusal};

use super::secrets;
use crate::settings::Invalid;

const FAILED: u8 = 1;
const WRONG_CALL: u8 = 2;

/// A wrong call or config, which trying again will not cure. The command exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Usage(pub String);

pub(super) fn after_command(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    // A bare broken pipe is stdout's reader leaving, as `head` does. Sockets add context to theirs.
    let bare = error.chain().next().and_then(|cause| cause.downcast_ref::<std::io::Error>());
    if bare.is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let wrong_call = error.chain().any(|cause| cause.is::<Usage>() || cause.is::<Invalid>());
    fail(&format!("{error:#}"), if wrong_call { WRONG_CALL } else { FAILED })
}

pub(super) fn after_parsing(refusal: &clap::Error) -> ExitCode {
    if !refusal.use_stderr() || refusal.kind() == Refusal::DisplayHelpOnMissingArgumentOrSubcommand
    {
        refusal.exit();
    }
    // Clap writes paragraphs: the fault, any tips, then the usage and a pointer to the help.
    let mut text = refusal.render().to_string();
    for (_, quoted) in refusal.context() {
        if let ContextValue::String(value) = quoted {
            text = text.replace(value, &secrets::conceal(value));
        }
    }
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let sentences: Vec<String> = paragraphs
        .take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more"))
        .map(|text| text.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    fail(&sentences.join("; "), WRONG_CALL)
}

fn fail(reason: &str, status: u8) -> ExitCode {
    // With stderr closed there is nobody left to tell; the status still says it.
    let _ = writeln!(std::io::stderr(), "bruit: {}", printable(&secrets::scrub(reason)));
    ExitCode::from(status)
}

/// Escapes whatever could start a new line, steer a terminal or reorder the text around it.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control()
            || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        {
            shown.extend(letter.escape_default());
        } else {
            shown.push(letter);
        }
    }
    shown
}
