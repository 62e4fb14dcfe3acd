//! The files that hold keys: the operator's key files, and the node's own key in its data directory.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::config::{NodeConfig, invalid};
use crate::gossip::{ClusterKey, Identity, Keyring, Keys};
use crate::settings::Invalid;

const MAX_KEY_FILE_BYTES: u64 = 1 << 20;
const NODE_KEY_FILE: &str = "node.key";
/// Begins a stored node key, and names the version of its format.
const NODE_KEY_PREFIX: &str = "bruit-node1-";
const OWNER_ONLY: u32 = 0o600;
/// A process that was just killed takes a moment to let go of its lock.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) fn read_keys(config: &NodeConfig) -> Result<Keys, Invalid> {
    let read = |name, path: &Option<PathBuf>| {
        let ring = path.as_deref().map(read_keyring).transpose();
        ring.map(Option::unwrap_or_default).map_err(|reason| invalid(name, reason))
    };
    let cluster = match config.is_keyless_leaf() {
        true => [ClusterKey::generate()].into_iter().collect(),
        false => read("key_file", &config.key_file)?,
    };
    let gateway = read("gateway_key_file", &config.gateway_key_file)?;
    let keys = Keys { cluster, gateway, grants: Vec::new() };
    let grants = match &config.gateway_grants_file {
        None => Ok(Vec::new()),
        #[cfg(feature = "client")]
        Some(path) => super::grants::read(path, &keys),
        #[cfg(not(feature = "client"))]
        Some(_) => Err("bruit was built without its `client` feature, which reads TOML".to_owned()),
    };
    Ok(Keys { grants: grants.map_err(|reason| invalid("gateway_grants_file", reason))?, ..keys })
}

pub(super) fn read_keyring(path: &Path) -> Result<Keyring, String> {
    read_text(path)
        .and_then(|text| Keyring::parse(&text).map_err(io::Error::other))
        .map_err(|error| format!("cannot use {}: {error}", path.display()))
}

pub(super) fn read_text(path: &Path) -> io::Result<String> {
    let mut text = String::new();
    File::open(path)?.take(MAX_KEY_FILE_BYTES + 1).read_to_string(&mut text)?;
    if text.len() as u64 > MAX_KEY_FILE_BYTES {
        return Err(io::Error::other("it is over 1 MiB, which no key file is"));
    }
    Ok(text)
}

/// Keeps other nodes out of a data directory.
pub(super) struct DirectoryLock(File);

impl Drop for DirectoryLock {
    /// Closing is not enough while a child that is being spawned holds a copy of the descriptor.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Creates the data directory if need be, and locks it.
pub(super) fn lock_directory(directory: &Path) -> io::Result<DirectoryLock> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    let (lock, start) = (File::open(directory)?, Instant::now());
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(DirectoryLock(lock)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(_) if start.elapsed() < LOCK_PATIENCE => std::thread::sleep(LOCK_PATIENCE / 100),
            Err(_) => return Err(io::Error::other("another node is using it")),
        }
    }
}

/// The identity stored in a locked directory, which is made at the first start.
pub(super) fn load_identity(directory: &Path) -> io::Result<Identity> {
    let path = directory.join(NODE_KEY_FILE);
    let text = match read_text(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return create_identity(directory);
        }
        text => text?,
    };
    let line = text.trim_start_matches('\u{feff}').trim().to_ascii_lowercase();
    let secret =
        line.strip_prefix(NODE_KEY_PREFIX).and_then(|hex| hex::FromHex::from_hex(hex).ok());
    let secret = secret.ok_or_else(|| {
        io::Error::other(format!(
            "{NODE_KEY_FILE} is damaged or from a later release: remove it to start with a new id"
        ))
    })?;
    if fs::metadata(&path)?.permissions().mode() & 0o077 != 0 {
        fs::set_permissions(&path, Permissions::from_mode(OWNER_ONLY))?;
    }
    Ok(Identity::from_secret(secret))
}

fn create_identity(directory: &Path) -> io::Result<Identity> {
    let identity = Identity::generate();
    let text = format!("{NODE_KEY_PREFIX}{}\n", hex::encode(identity.secret()));
    write_private(&directory.join(NODE_KEY_FILE), &text).map(|()| identity)
}

/// Replaces a file that only its owner may read. A crash leaves the old text or the new.
pub(crate) fn write_private(path: &Path, text: &str) -> io::Result<()> {
    let (draft, directory) = (path.with_added_extension("new"), path.with_file_name("."));
    // If one is left over and stays, creating it fails and says why.
    let _ = fs::remove_file(&draft);
    let mut file = File::options().write(true).create_new(true).mode(OWNER_ONLY).open(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(directory)?.sync_all()
}
