//! The NATS port of real processes.

#[path = "../support/mod.rs"]
pub mod support;

mod browser;
mod clients;
mod command_line;
mod crowds;
mod differential;
mod differential_groups;
mod logins;
mod monitoring;
mod port;
mod queues;
mod requests;
mod resume;
mod retained;

use support::{command, output, program};
use tempfile::TempDir;

const TOKEN: &str = "correct-horse";

/// A directory with a token file, and a fresh certificate for 127.0.0.1 with its key.
struct Secrets(TempDir);

impl Secrets {
    /// `None` if the test has to be skipped.
    fn create() -> Option<Self> {
        let secrets = Self(TempDir::new().unwrap());
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \
                       -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1,DNS:localhost \
                       -addext basicConstraints=critical,CA:FALSE -keyout key -out cert";
        output(command(program("openssl")?).args(request.split(' ')).current_dir(&secrets.0));
        std::fs::write(secrets.path("token"), format!("{TOKEN}\n")).unwrap();
        Some(secrets)
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    /// The flags of a node that demands TLS and the token.
    fn flags(&self) -> Vec<String> {
        let files = [("token-file", "token"), ("tls-cert", "cert"), ("tls-key", "key")];
        files.map(|(flag, name)| format!("--client-{flag}={}", self.path(name))).into()
    }
}

fn borrowed(flags: &[String]) -> Vec<&str> {
    flags.iter().map(String::as_str).collect()
}
