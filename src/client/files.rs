//! Reads the files that hold secrets and certificates, however an editor saved them.

use std::io::Read;
use std::path::Path;

use crate::settings::{Size, Value};

const MAX_FILE: Size = Size::mib(16);

pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let limit = MAX_FILE.0 as u64 + 1;
    match std::fs::File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes)) {
        Ok(len) if len <= MAX_FILE.0 => Ok(bytes),
        Ok(_) => Err(format!("{} is over {}", path.display(), MAX_FILE.show().concat())),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

/// UTF-8, or the UTF-16 that PowerShell writes. Joined files have byte-order marks in the middle.
pub(super) fn decode(bytes: &[u8]) -> Option<String> {
    let wide = |unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(unit))).ok(),
        _ => None,
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes)?,
        _ => str::from_utf8(bytes).ok()?.to_owned(),
    };
    (!text.contains('\0')).then(|| text.replace('\u{feff}', ""))
}

pub(crate) fn read_text(path: &Path) -> Result<String, String> {
    decode(&read_bytes(path)?)
        .ok_or_else(|| format!("{} is not text: save it as UTF-8", path.display()))
}

/// The lines of a file of tokens or passwords, trimmed, without blank ones. There is at least one.
pub fn read_secrets(path: &Path) -> Result<Vec<String>, String> {
    let text = read_text(path)?;
    let lines = text.split(['\r', '\n']).map(str::trim);
    // A comment that counted as a token would let in anyone who guessed it.
    let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let secrets: Vec<_> = lines.map(str::to_owned).collect();
    if secrets.is_empty() {
        return Err(format!("{} holds only blank lines and # comments", path.display()));
    }
    Ok(secrets)
}
