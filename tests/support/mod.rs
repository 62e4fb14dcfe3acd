//! What the tests on real processes share. Declare it as `pub mod support;`: each test program
//! uses only a part, and public items are not reported as unused.

pub mod load;
pub mod nats;
pub mod network;
pub mod node;

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

pub use bruit::bench::process::Process;
use bruit::bench::process::tethered;
pub use nats::Client;
pub use network::{Host, Network};
pub use nix::sys::signal::Signal;
pub use node::{KeyFile, Node, cluster};

/// The binary under test.
pub const BRUIT: &str = env!("CARGO_BIN_EXE_bruit");

/// How long anything that should happen may take, on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// A command for any program, whose process dies with the thread that spawns it.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    tethered(Path::new(BRUIT), &[], program)
}

/// A command for `bruit` with these arguments.
pub fn bruit(args: &[&str]) -> Command {
    let mut command = command(BRUIT);
    command.args(args);
    command
}

/// Runs a command to its end and returns its standard output. It must succeed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command
        .stdin(Stdio::null())
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?}: {status}: {}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).expect("the output is text")
}

/// Polls until `probe` yields a value. Fails, naming `what`, when [`PATIENCE`] runs out.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        let pause = start.elapsed() / 10;
        std::thread::sleep(pause.clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
}

/// Polls until `condition` holds. Fails, naming `what`, when [`PATIENCE`] runs out.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Keeps the tests of one program that load the machine from running at the same time.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says that the calling test is skipped for want of something, or fails it if `CI` is set.
#[track_caller]
pub fn skip(wanted: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{test} needs {wanted}, and may not skip in CI");
    // Unlike `eprintln!`, this gets past the test runner's capture.
    let line = format!("skipped: {test} needs {wanted}\n");
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).expect("stderr is open");
}

/// A path under `../shared`, where outside test files lie, or a [`skip`].
#[track_caller]
pub fn shared(path: &str) -> Option<PathBuf> {
    let full = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(path);
    if !full.exists() {
        skip(&format!("../shared/{path}"));
        return None;
    }
    Some(full)
}

/// A program on the `PATH`, or a [`skip`].
#[track_caller]
pub fn program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path).map(|dir| dir.join(name)).find(|file| file.is_file());
    if found.is_none() {
        skip(&format!("the program {name}"));
    }
    found
}
