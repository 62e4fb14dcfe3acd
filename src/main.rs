//! The `bruit` command.

use std::process::ExitCode;

use mimalloc::sys::{mi_option_allow_thp, mi_option_purge_delay};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // Freed memory goes back to the kernel at once, even if that splits a huge page. Left for later,
    // it is reused for long-lived pages that fill little of it, so resident memory creeps up.
    mimalloc::option_set(mi_option_purge_delay, 0);
    mimalloc::option_set(mi_option_allow_thp, 1);
    bruit::cli::main()
}
