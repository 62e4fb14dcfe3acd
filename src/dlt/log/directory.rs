//! The files of a block log.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{FallocateFlags, fallocate};
use zerocopy::IntoBytes;

use super::segment::{Header, Mark, Segment};

const BLOCKS: &str = "blocks";
const INDEX: &str = "index";
/// From this size, reserving a block's space at once beats having it reserved page by page.
const LARGE_BLOCK: usize = 64 << 10;

/// The open files of the segment that begins at block `first`.
struct Files {
    first: u32,
    blocks: File,
    index: File,
}

pub(super) struct Directory {
    path: PathBuf,
    /// The segment last written and the segment last read. A log may have thousands.
    open: [Option<Files>; 2],
    lock: File,
}

#[derive(Clone, Copy)]
enum Access {
    Write,
    Read,
}

impl Directory {
    pub fn lock(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let lock = File::create(path.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another process is using it"),
            TryLockError::Error(error) => error,
        })?;
        Ok(Self { path: path.to_owned(), open: [None, None], lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The first block number of each segment that has a file, in order.
    pub fn list(&self) -> io::Result<Vec<u32>> {
        let mut firsts = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            if let Some((first, BLOCKS | INDEX)) = name.to_string_lossy().split_once('.') {
                firsts.extend(first.parse::<u32>());
            }
        }
        firsts.sort_unstable();
        firsts.dedup();
        Ok(firsts)
    }

    pub fn scan(&self, first: u32) -> io::Result<Segment> {
        let read = |extension| or_absent(fs::read(self.file(first, extension)));
        let segment = Segment::scan(&read(INDEX)?, &read(BLOCKS)?)?;
        Ok(if segment.first() == first { segment } else { Segment::default() })
    }

    /// Writes a block after the last of `segment`. It counts only once its mark is written, so a
    /// failure at any byte leaves the segment as it was.
    pub fn append(&mut self, segment: &Segment, block: &[u8], mark: Mark) -> io::Result<()> {
        let files = self.files(segment.first(), Access::Write)?;
        if segment.ids.is_empty() {
            files.index.write_all_at(Header::new(files.first).as_bytes(), 0)?;
        }
        let offset = segment.end().offset();
        if block.len() >= LARGE_BLOCK {
            // Only saves time: the write reports any lack of space.
            let _ = fallocate(
                &files.blocks,
                FallocateFlags::empty(),
                offset as i64,
                block.len() as i64,
            );
        }
        files.blocks.write_all_at(block, offset as u64)?;
        files.index.write_all_at(mark.as_bytes(), segment.index_len())
    }

    pub fn read(&mut self, first: u32, offset: usize, out: &mut [u8]) -> io::Result<()> {
        self.files(first, Access::Read)?.blocks.read_exact_at(out, offset as u64)
    }

    /// Cuts off whatever the files hold beyond `segment`.
    pub fn truncate(&mut self, segment: &Segment) -> io::Result<()> {
        let files = self.files(segment.first(), Access::Write)?;
        files.index.set_len(segment.index_len())?;
        files.blocks.set_len(segment.end().offset() as u64)
    }

    pub fn remove(&mut self, first: u32) -> io::Result<()> {
        for files in &mut self.open {
            files.take_if(|files| files.first == first);
        }
        or_absent(fs::remove_file(self.file(first, INDEX)))?;
        or_absent(fs::remove_file(self.file(first, BLOCKS)))
    }

    fn files(&mut self, first: u32, access: Access) -> io::Result<&Files> {
        let files = match self.open[access as usize].take() {
            Some(files) if files.first == first => files,
            _ => {
                let writes = matches!(access, Access::Write);
                let mut options = File::options();
                options.read(true).write(writes).create(writes).truncate(false);
                let blocks = options.open(self.file(first, BLOCKS))?;
                Files { first, blocks, index: options.open(self.file(first, INDEX))? }
            }
        };
        Ok(self.open[access as usize].insert(files))
    }

    fn file(&self, first: u32, extension: &str) -> PathBuf {
        self.path.join(format!("{first:010}.{extension}"))
    }
}

impl Drop for Directory {
    /// Closing is not enough while a child process that is being started shares the descriptor.
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

fn or_absent<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        result => result,
    }
}
