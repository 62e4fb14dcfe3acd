//! A block log whose files were damaged. It opens, serves only the blocks that were written, and
//! takes the next one.
#![no_main]

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::LazyLock;

use bruit::dlt::forge::{Forge, transfer};
use bruit::dlt::log::BlockLog;
use bruit::dlt::wire::Block;

const WRITTEN: usize = 6;
const CAPACITY: u32 = 100;

/// One more than are written.
static BLOCKS: LazyLock<Vec<Vec<u8>>> = LazyLock::new(|| {
    let mut forge = Forge::new("ann", 0);
    let block = |count| forge.quick_block(&vec![transfer(forge.head, 0, 1, 8); count % 3]);
    (0..=WRITTEN).map(block).collect()
});

/// The name and contents of each file of the sound log.
static FILES: LazyLock<Vec<(PathBuf, Vec<u8>)>> = LazyLock::new(|| {
    let directory = tempfile::tempdir().unwrap();
    let mut log = BlockLog::open(directory.path(), CAPACITY).unwrap();
    BLOCKS[..WRITTEN].iter().for_each(|bytes| log.append(&Block::parse(bytes).unwrap()).unwrap());
    let entries = fs::read_dir(directory.path()).unwrap().map(Result::unwrap);
    let mut files =
        Vec::from_iter(entries.map(|it| (it.file_name().into(), fs::read(it.path()).unwrap())));
    files.sort();
    files
});

/// Which file, where, how many bytes to take out, and what to put in their place.
type Damage<'a> = (u8, u16, u8, &'a [u8]);

libfuzzer_sys::fuzz_target!(|damage: Vec<Damage<'_>>| {
    let mut files = FILES.clone();
    for (file, at, removed, added) in damage {
        let bytes = &mut files[usize::from(file) % FILES.len()].1;
        let at = usize::from(at) % (bytes.len() + 1);
        bytes.splice(at..bytes.len().min(at + usize::from(removed)), added.iter().copied());
    }
    let directory = tempfile::tempdir_in("/dev/shm").unwrap();
    files.iter().for_each(|(name, bytes)| fs::write(directory.path().join(name), bytes).unwrap());

    let mut log = match BlockLog::open(directory.path(), CAPACITY) {
        Ok(log) => log,
        // The damage made a sound header of a later format.
        Err(error) => return assert_eq!(error.kind(), ErrorKind::Unsupported),
    };
    let kept = log.span().map_or(0, |span| *span.end());
    log.append(&Block::parse(&BLOCKS[kept as usize]).unwrap()).unwrap();
    let mut served = Vec::new();
    assert_eq!(log.read(1..=kept + 1, usize::MAX, &mut served).unwrap(), kept + 1);
    assert_eq!(served, BLOCKS[..=kept as usize].concat());
});
