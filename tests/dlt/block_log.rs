//! The rolling block log, and what crashes and bad disks do to it.

use std::fs;
use std::path::{Path, PathBuf};

use bruit::dlt::log::BlockLog;
use bruit::dlt::wire::Block;

use crate::world::{extend, forge};

fn filled(path: &Path, capacity: u32, blocks: &[Vec<u8>]) -> BlockLog {
    let mut log = BlockLog::open(path, capacity).unwrap();
    blocks.iter().for_each(|bytes| log.append(&Block::parse(bytes).unwrap()).unwrap());
    log
}

fn contents(log: &mut BlockLog) -> Vec<u8> {
    let mut bytes = Vec::new();
    log.span().into_iter().for_each(|span| _ = log.read(span, usize::MAX, &mut bytes).unwrap());
    bytes
}

fn file(path: &Path, first: u32, extension: &str) -> PathBuf {
    path.join(format!("{first:010}.{extension}"))
}

#[test]
fn the_log_rolls_rewinds_across_segments_and_opens_as_it_was_left() {
    let (dir, mut forge) = (tempfile::tempdir().unwrap(), forge());
    let mut blocks = extend(&mut forge, 16_380);
    let mut rival = forge.rival("ben");
    blocks.extend(extend(&mut forge, 20));
    let mut log = filled(dir.path(), 5000, &blocks);
    assert_eq!(log.span(), Some(11_401..=16_400));
    assert_eq!(contents(&mut log), blocks[11_400..].concat());
    assert!(!file(dir.path(), 1, "blocks").exists());
    assert!(
        BlockLog::open(dir.path(), 5000).is_err_and(|error| error.to_string().contains("using it"))
    );

    log.rewind(16_380).unwrap();
    drop(log);
    blocks.splice(16_380.., extend(&mut rival, 30));
    drop(filled(dir.path(), 5000, &blocks[16_380..]));
    assert_eq!(contents(&mut filled(dir.path(), 100, &[])), blocks[16_310..].concat());
}

#[test]
fn a_write_torn_or_damaged_at_any_byte_leaves_a_prefix_that_can_be_added_to() {
    let (dir, blocks) = (tempfile::tempdir().unwrap(), extend(&mut forge(), 3));
    drop(filled(dir.path(), 10, &blocks));
    for (extension, header, each) in [("blocks", 0, blocks[0].len()), ("index", 20, 8)] {
        let path = file(dir.path(), 1, extension);
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 0x10;
            for broken in [&whole[..at], &flipped] {
                fs::write(&path, broken).unwrap();
                let intact = at.saturating_sub(header) / each;
                assert_eq!(contents(&mut filled(dir.path(), 10, &[])), blocks[..intact].concat());
                drop(filled(dir.path(), 10, &blocks[intact..]));
                assert_eq!(fs::read(&path).unwrap(), whole, "{extension} at {at}");
            }
        }
    }
}

#[test]
fn an_index_that_has_lost_a_mark_ends_the_log_there() {
    let (dir, blocks) = (tempfile::tempdir().unwrap(), extend(&mut forge(), 4));
    drop(filled(dir.path(), 10, &blocks));
    let path = file(dir.path(), 1, "index");
    let mut index = fs::read(&path).unwrap();
    index.drain(28..36);
    fs::write(&path, index).unwrap();
    assert_eq!(contents(&mut filled(dir.path(), 10, &[])), blocks[0]);
}

#[test]
fn a_block_that_rots_while_the_log_is_open_is_never_served() {
    let (dir, blocks) = (tempfile::tempdir().unwrap(), extend(&mut forge(), 10));
    let mut log = filled(dir.path(), 10, &blocks);
    let mut rotten = blocks.concat();
    rotten[300] ^= 1;
    fs::write(file(dir.path(), 1, "blocks"), rotten).unwrap();
    let mut served = Vec::new();
    assert!(log.read(1..=5, usize::MAX, &mut served).is_err() && served.is_empty());
    assert_eq!(contents(&mut log), blocks[5..].concat());
}

#[test]
fn a_full_disk_gives_a_clear_error_and_a_log_that_still_opens() {
    let (dir, blocks) = (tempfile::tempdir().unwrap(), extend(&mut forge(), 8193));
    let mut log = filled(dir.path(), 10_000, &blocks[..8192]);
    std::os::unix::fs::symlink("/dev/full", file(dir.path(), 8193, "blocks")).unwrap();
    let error = log.append(&Block::parse(&blocks[8192]).unwrap()).unwrap_err().to_string();
    assert!(
        error.contains("No space left") && error.contains(dir.path().to_str().unwrap()),
        "{error}"
    );
    assert_eq!(log.span(), Some(1..=8192));
    drop(log);
    fs::remove_file(file(dir.path(), 8193, "blocks")).unwrap();
    assert_eq!(contents(&mut filled(dir.path(), 10_000, &blocks[8192..])), blocks.concat());
}

#[test]
fn format_one_stays_as_it_is_and_a_later_format_is_left_untouched() {
    let (dir, blocks) = (tempfile::tempdir().unwrap(), extend(&mut forge(), 1));
    drop(filled(dir.path(), 10, &blocks));
    let index = |version: u32| {
        let header = [&b"BRUITDLT"[..], &version.to_le_bytes(), &1u32.to_le_bytes()].concat();
        let rest = [crc32c::crc32c(&header), blocks[0].len() as u32, crc32c::crc32c(&blocks[0])];
        [&header, rest.map(u32::to_le_bytes).as_flattened()].concat()
    };
    let path = file(dir.path(), 1, "index");
    assert_eq!(fs::read(&path).unwrap(), index(1));
    fs::write(&path, index(2)).unwrap();
    assert!(
        BlockLog::open(dir.path(), 10).is_err_and(|error| error.to_string().contains("format 2"))
    );
    assert_eq!(fs::read(&path).unwrap(), index(2));
}

#[test]
fn older_blocks_go_before_the_earliest_if_they_link_and_fit_and_a_torn_run_of_them_is_dropped() {
    let (dir, blocks) = (tempfile::tempdir().unwrap(), extend(&mut forge(), 30));
    let parsed: Vec<_> = blocks.iter().map(|bytes| Block::parse(bytes).unwrap()).collect();
    let mut log = filled(dir.path(), 25, &blocks[20..]);
    assert_eq!(log.room_for_history(), 15);
    for unfit in [&parsed[10..19], &parsed[4..20], &[parsed[17], parsed[19]]] {
        assert!(log.prepend(unfit).is_err());
    }
    log.prepend(&parsed[12..20]).unwrap();
    log.prepend(&parsed[5..12]).unwrap();
    assert_eq!((contents(&mut log), log.room_for_history()), (blocks[5..].concat(), 0));
    drop(log);
    assert_eq!(contents(&mut filled(dir.path(), 25, &[])), blocks[5..].concat());

    fs::write(file(dir.path(), 6, "blocks"), blocks[5..9].concat()).unwrap();
    let mut log = filled(dir.path(), 25, &[]);
    assert_eq!(contents(&mut log), blocks[12..].concat());
    log.prepend(&parsed[5..12]).unwrap();
}
