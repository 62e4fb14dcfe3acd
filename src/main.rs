//! The `bruit` command.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    // On huge pages, every sparsely used table and buffer pool is resident 2 MiB at a time. This
    // must come before the first allocation, which reserves the arena.
    mimalloc::option_set(mimalloc::sys::mi_option_allow_thp, 0);
    bruit::cli::main()
}
