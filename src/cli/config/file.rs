//! The TOML file: reading one, and writing one that shows the defaults.

use std::io::Read;
use std::path::Path;

use toml::de::{DeTable, DeValue};

use super::sources::{Origin, Origins};
use super::{Config, nearest};
use crate::cli::{Usage, secrets};
use crate::gossip::Keyring;
use crate::settings::Field;

const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) fn read(
    path: &Path,
    fields: &mut [Field<'_>],
    origins: &mut Origins,
) -> Result<(), Usage> {
    let mut text = String::new();
    let length = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| Usage(format!("cannot read {}: {error}", path.display())))?;
    if length as u64 > MAX_FILE_BYTES {
        return Err(Usage(format!("{}: a config file may hold at most 1MiB", path.display())));
    }
    apply(path, &text, fields, origins)
}

pub(super) fn apply(
    path: &Path,
    text: &str,
    fields: &mut [Field<'_>],
    origins: &mut Origins,
) -> Result<(), Usage> {
    let line_at = |offset: usize| text.bytes().take(offset).filter(|&b| b == b'\n').count() + 1;
    let refuse = |line: usize, reason: &str| Usage(format!("{}:{line}: {reason}", path.display()));

    let table = DeTable::parse(text).map_err(|error| {
        let line = line_at(error.span().map_or(0, |span| span.start));
        let text = text.lines().nth(line - 1).unwrap_or("");
        refuse(line, &syntax_fault(error.message(), text, fields))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);

    for (key, value) in entries {
        let line = line_at(key.span().start);
        let (key, value) = (key.get_ref(), value.get_ref());
        if value.is_table() {
            let reason = format!("`{key}` is a table, but every key belongs at the top level");
            return Err(refuse(line, &reason));
        }
        let name = setting_name(key);
        let Some(field) = fields.iter_mut().find(|field| field.name == name) else {
            let advice = match nearest(&name, fields.iter().map(|field| field.name)) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => "`bruit config` lists the keys".to_owned(),
            };
            return Err(refuse(line, &format!("unknown key `{key}`; {advice}")));
        };
        if let Some(Origin::Line(_, first)) = origins.0.get(field.name) {
            return Err(refuse(line, &format!("{name} is already set on line {first}")));
        }
        let texts = texts_of(value, field, path.parent().unwrap_or(path))
            .map_err(|reason| refuse(line, &format!("{name}: {reason}")))?;
        let texts: Vec<&str> = texts.iter().map(String::as_str).collect();
        origins.set(field, &texts, Origin::Line(path.to_owned(), line))?;
    }
    Ok(())
}

fn setting_name(key: &str) -> String {
    key.trim_start_matches('\u{feff}').to_ascii_lowercase().replace('-', "_")
}

/// The usual slip is `retention_time = 30s`, which the parser takes for a malformed number.
fn syntax_fault(message: &str, line: &str, fields: &[Field<'_>]) -> String {
    if line.contains('\u{a0}') {
        return "this line has a no-break space, as web pages do: type a plain one".to_owned();
    }
    let bare = line.split_once('=').and_then(|(key, value)| {
        // A password may hold a `#`, and cutting there would hide the `@` that gives it away.
        let value = if value.contains('@') { value } else { value.split('#').next()? }.trim();
        let unquoted = !value.is_empty() && !value.contains(['"', '\'', '[', '{']);
        let is_slip = unquoted && DeValue::parse(value).is_err() && Keyring::parse(value).is_err();
        is_slip.then(|| (key.trim(), value.trim_matches(['“', '”', '‘', '’'])))
    });
    match bare {
        Some((key, value)) if fields.iter().any(|field| field.name == setting_name(key)) => {
            let value = secrets::conceal(value);
            format!("this value needs plain quotes: {key:.64} = \"{value:.200}\"")
        }
        // The value of a key that is no setting may be anything, such as a password.
        Some(_) => "this value needs plain quotes".to_owned(),
        None => message.to_owned(),
    }
}

fn texts_of(value: &DeValue<'_>, field: &Field<'_>, home: &Path) -> Result<Vec<String>, String> {
    let text_of = |value: &DeValue<'_>| match value {
        // A service's working directory is rarely where its files are.
        DeValue::String(text) if field.hint == "PATH" && !text.eq_ignore_ascii_case("off") => {
            match text.trim() {
                "" => Err("expected a path, or off".to_owned()),
                key if Keyring::parse(key).is_ok() => Ok(key.to_owned()),
                path => Ok(home.join(path).display().to_string()),
            }
        }
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|error| error.to_string()),
        DeValue::Float(number) => Ok(number.as_str().to_owned()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        other => Err(format!("expected text or a number, found a TOML {}", other.type_str())),
    };
    let Some(items) = value.as_array() else { return Ok(vec![text_of(value)?]) };
    let texts: Vec<_> =
        items.iter().map(|item| text_of(item.get_ref())).collect::<Result<_, _>>()?;
    match field.hint {
        _ if field.repeats => Ok(texts),
        "LIST" => Ok(vec![texts.join(",")]),
        _ => Err("expected one value, found a list".to_owned()),
    }
}

/// A setting as a line of TOML.
pub(super) fn assignment(field: &Field<'_>) -> String {
    let literal = |text: &String| {
        let bare = matches!(field.hint, "N" | "X" | "BOOL") && DeValue::parse(text).is_ok();
        if bare { text.clone() } else { toml::Value::from(text.as_str()).to_string() }
    };
    let values = field.value.get().iter().map(literal).collect::<Vec<_>>().join(", ");
    if field.repeats {
        format!("{} = [{values}]", field.name)
    } else {
        format!("{} = {values}", field.name)
    }
}

/// Every setting with its help and its default. All are commented out, so that a file made from
/// this one follows the defaults of later releases wherever its owner has not chosen.
pub(super) fn template() -> String {
    let mut lines = vec![
        "## Settings for `bruit run --config FILE`, shown with their defaults.".to_owned(),
        "## Remove the `#` before a key to change it, then run `bruit config check FILE`."
            .to_owned(),
    ];
    for (heading, group) in Config::default().groups() {
        lines.push(format!("\n## {:-<96}", format!("{heading} ")));
        for field in group.fields() {
            lines.push(String::new());
            lines.extend(field.help.lines().map(|line| format!("##{line}")));
            lines.push(format!("# {}", assignment(&field)));
        }
    }
    lines.join("\n") + "\n"
}
