//! The grants file.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;

use super::secrets::read_keyring;
use crate::client::read_text;
use crate::gossip::{self, Grant, Keys, subject};
use crate::settings::{Size, Value};

const VERSION: u32 = 1;
/// Each message is matched against them.
const MAX_PATTERNS: usize = 256;
const MIN_QUOTA: Size = Size::kib(16);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    version: Option<u32>,
    #[serde(default)]
    grant: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    cluster: String,
    key_file: PathBuf,
    #[serde(default)]
    import: Vec<String>,
    #[serde(default)]
    export: Vec<String>,
    bytes_per_second: Option<toml::Value>,
    max_nodes: Option<usize>,
    max_stored: Option<toml::Value>,
}

/// Reads the grants and their keys, none of which may be among `others`.
pub(super) fn read(path: &Path, others: &Keys) -> Result<Vec<Arc<Grant>>, String> {
    let (text, place) = (read_text(path)?, path.display());
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    // The parser's own message quotes the line, which may hold a key that was pasted there.
    let file: File = toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("{place}, line {}: {}", before.matches('\n').count() + 1, error.message())
    })?;
    match file.version {
        Some(VERSION) => {}
        None if !file.grant.is_empty() => {}
        // An empty file is more likely half written than meant to revoke everything.
        None => return Err(format!("{place} is empty: to grant nothing, write `version = 1`")),
        Some(other) => return Err(format!("{place} has version {other}, and this is {VERSION}")),
    }
    let mut keys: Vec<_> =
        others.cluster.keys().iter().chain(others.gateway.keys()).cloned().collect();
    let mut grants: Vec<Arc<Grant>> = Vec::new();
    for entry in file.grant {
        let fail = |why: &str| format!("{place}: the grant for {:?}: {why}", entry.cluster);
        let grant = entry.load(path).map_err(|why| fail(&why))?;
        if grants.iter().any(|earlier| earlier.cluster == grant.cluster) {
            return Err(fail("that cluster has a grant already"));
        }
        if grant.keys.keys().iter().any(|key| keys.contains(key)) {
            return Err(fail("its key is in use elsewhere: make one with `bruit keygen`"));
        }
        keys.extend_from_slice(grant.keys.keys());
        grants.push(Arc::new(grant));
    }
    Ok(grants)
}

impl Entry {
    fn load(&self, file: &Path) -> Result<Grant, String> {
        gossip::check_cluster_name(&self.cluster).map_err(|why| format!("cluster: {why}"))?;
        for (name, patterns) in [("import", &self.import), ("export", &self.export)] {
            if let Some(bad) = patterns.iter().find(|it| !subject::is_pattern(it.as_bytes())) {
                return Err(format!("{name}: {bad:?} is not a subject pattern such as orders.>"));
            }
            if patterns.len() > MAX_PATTERNS {
                return Err(format!("{name} has over {MAX_PATTERNS} patterns: use wildcards"));
            }
        }
        let size = |name: &str, value: &toml::Value| {
            let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
            let size = Size::parse(text.trim()).ok().filter(|size| *size >= MIN_QUOTA);
            size.map(|size| size.0)
                .ok_or(format!("{name} must be a size of at least 16KiB, such as \"8MiB\""))
        };
        let rate =
            self.bytes_per_second.as_ref().map(|it| size("bytes_per_second", it)).transpose()?;
        let keys = read_keyring(&file.with_file_name("").join(&self.key_file))?;
        let mut grant = Grant::new(&self.cluster, keys, &self.import, &self.export)
            .with_rate(rate.and_then(|it| NonZeroU64::new(it as u64)));
        grant.max_nodes = self.max_nodes.unwrap_or(Grant::MAX_NODES);
        if let Some(most) = &self.max_stored {
            grant.max_stored = size("max_stored", most)?;
        }
        Ok(grant)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gossip::ClusterKey;

    const SHOP: &str = "[[grant]]\ncluster = \"shop\"\nkey_file = \"shop.key\"\n";

    fn load(text: &str) -> Result<Vec<Arc<Grant>>, String> {
        let folder = tempfile::tempdir().unwrap();
        let key = ClusterKey::from_secret([7; 32]).reveal();
        std::fs::write(folder.path().join("shop.key"), key).unwrap();
        std::fs::write(folder.path().join("grants.toml"), text).unwrap();
        read(&folder.path().join("grants.toml"), &Keys::default())
    }

    #[test]
    fn it_reads_the_same_however_it_was_saved_and_grants_nothing_unasked() {
        let text =
            format!("version = 1\n\n{SHOP}import = [\"a.>\"]\nbytes_per_second = \"8MiB\"\n");
        let grants = load(&text).unwrap();
        assert_eq!(load(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap(), grants);
        assert!(grants[0].import.takes(b"a.b") && !grants[0].export.overlaps(b">"));
        assert_eq!(load("version = 1"), Ok(Vec::new()));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            (String::new(), "is empty"),
            ("version = 2".to_owned(), "has version 2"),
            (format!("{SHOP}imports = []"), "line 4: unknown field `imports`"),
            (format!("{SHOP}export = [\"a b\"]"), "is not a subject pattern"),
            (format!("{SHOP}bytes_per_second = 5"), "at least 16KiB"),
            (SHOP.replace("shop.key", "none.key"), "none.key"),
            (SHOP.repeat(2), "has a grant already"),
            (format!("{SHOP}{}", SHOP.replace("\"shop\"", "\"kiosk\"")), "in use elsewhere"),
        ] {
            let error = load(&text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
