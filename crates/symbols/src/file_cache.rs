//! Reads a file in blocks, on demand, and only while it has the content that it had when it was opened.
//!
//! A mapping would raise SIGBUS once the file is truncated, and show another program's bytes once it is overwritten.
//! That includes the copied pages of a private mapping.

use std::cell::{Cell, OnceCell, RefCell};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use crate::file_system::{FileSystem, FileVersion, ReadFailure, open_regular_file};
use crate::memory_limit::{Priority, can_allocate};

pub const BLOCK_BYTES: usize = 8 << 10;

/// The block table is allocated up front, and a corrupt recording can state any length.
const MAX_FILE_BYTES: usize = 64 << 30;

/// The most that one system call reads into blocks. Longer reads bypass the blocks, as their callers keep the bytes.
const MAX_BATCH_BYTES: usize = 32 * BLOCK_BYTES;

/// Open files take at most this fraction of `ulimit -n`. Further ones are reopened for each read.
pub const DESCRIPTOR_LIMIT_DIVISOR: u64 = 16;

static DESCRIPTOR_COUNT: AtomicU64 = AtomicU64::new(0);

type Block = [u8; BLOCK_BYTES];

#[derive(Debug)]
pub struct FileCache {
    pub files: FileSystem,
    pub path: PathBuf,
    pub length: usize,
    /// Since 1970.
    pub modified: Duration,
    blocks: Box<[OnceCell<Box<Block>>]>,
    /// Keeps the content readable after the file has been deleted or renamed.
    descriptor: RefCell<Option<CountedFile>>,
    /// The offset and the bytes of the note with the build id.
    signature: OnceCell<(u64, Box<[u8]>)>,
    pub failure: Cell<Option<ReadFailure>>,
}

#[derive(Debug)]
struct CountedFile(File);

impl CountedFile {
    fn new(file: File) -> Option<Self> {
        let max_count = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / DESCRIPTOR_LIMIT_DIVISOR;
        let is_within_limit = DESCRIPTOR_COUNT.fetch_add(1, Relaxed) < max_count;
        let counted = Self(file);
        is_within_limit.then_some(counted)
    }
}

impl Drop for CountedFile {
    fn drop(&mut self) {
        DESCRIPTOR_COUNT.fetch_sub(1, Relaxed);
    }
}

fn copy_block(bytes: &[u8]) -> Box<Block> {
    let mut block = Box::new([0; BLOCK_BYTES]);
    block[..bytes.len()].copy_from_slice(bytes);
    block
}

impl FileCache {
    pub fn open(files: &FileSystem, path: &Path) -> io::Result<Self> {
        let (file, version) = files.open_file(path)?;
        if version.length > MAX_FILE_BYTES {
            return Err(io::Error::other("it is larger than the limit of 64 GiB"));
        }
        let block_count = version.length.div_ceil(BLOCK_BYTES);
        let mut blocks = Vec::new();
        blocks.try_reserve_exact(block_count)?;
        blocks.resize_with(block_count, OnceCell::new);
        Ok(Self {
            files: files.clone(),
            path: path.to_owned(),
            length: version.length,
            modified: version.modified,
            blocks: blocks.into(),
            descriptor: RefCell::new(file.and_then(CountedFile::new)),
            ..Self::from_bytes(&[])
        })
    }

    /// For a section that was decompressed.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self {
            files: FileSystem::default(),
            path: PathBuf::new(),
            length: bytes.len(),
            modified: Duration::ZERO,
            blocks: bytes.chunks(BLOCK_BYTES).map(|chunk| copy_block(chunk).into()).collect(),
            descriptor: RefCell::new(None),
            signature: OnceCell::new(),
            failure: Cell::new(None),
        }
    }

    /// From now on these bytes identify the content. Unlike the modification time they are unchanged by `touch`, and
    /// changed by two writes within the file system's time resolution.
    pub fn set_signature(&self, offset: u64, bytes: &[u8]) {
        self.signature.get_or_init(|| (offset, bytes.into()));
    }

    /// The bytes from `offset` to the end of its block, which is padded with zeros after the end of the file.
    #[inline]
    pub fn get_block_tail(&self, offset: usize, priority: Priority) -> Option<&[u8]> {
        let index = offset / BLOCK_BYTES;
        let cell = self.blocks.get(index)?;
        let block = cell.get().or_else(|| self.load_blocks(index..index + 1, priority).and(cell.get()))?;
        Some(&block[offset % BLOCK_BYTES..])
    }

    pub fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: usize, priority: Priority) -> Option<()> {
        let end = offset.checked_add(buffer.len()).filter(|&end| end <= self.length)?;
        if buffer.len() > MAX_BATCH_BYTES && !self.is_cached(offset / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES)) {
            return self.read_verified(buffer, offset, priority);
        }
        while !buffer.is_empty() {
            let tail = self.get_block_tail(offset, priority)?;
            let (filled, rest) = buffer.split_at_mut(tail.len().min(buffer.len()));
            filled.copy_from_slice(&tail[..filled.len()]);
            offset += filled.len();
            buffer = rest;
        }
        Some(())
    }

    /// Reads a range now, so that it outlasts the file's content. A failure is reported only once the bytes are needed.
    pub fn preload(&self, range: Range<usize>) {
        let end = range.end.min(self.length).div_ceil(BLOCK_BYTES);
        let earlier_failure = self.failure.get();
        for first in (range.start / BLOCK_BYTES..end).step_by(MAX_BATCH_BYTES / BLOCK_BYTES) {
            let indices = first..end.min(first + MAX_BATCH_BYTES / BLOCK_BYTES);
            if !self.is_cached(indices.clone()) && self.load_blocks(indices, Priority::Preload).is_none() {
                return self.failure.set(earlier_failure);
            }
        }
        if self.is_cached(0..self.blocks.len()) {
            self.descriptor.take();
        }
    }

    fn is_cached(&self, indices: Range<usize>) -> bool {
        self.blocks[indices].iter().all(|block| block.get().is_some())
    }

    #[cold]
    fn load_blocks(&self, indices: Range<usize>, priority: Priority) -> Option<()> {
        let offset = indices.start * BLOCK_BYTES;
        let mut bytes = vec![0; (indices.end * BLOCK_BYTES).min(self.length) - offset];
        self.read_verified(&mut bytes, offset, priority)?;
        for (block, chunk) in self.blocks[indices].iter().zip(bytes.chunks(BLOCK_BYTES)) {
            block.get_or_init(|| copy_block(chunk));
        }
        Some(())
    }

    fn read_verified(&self, buffer: &mut [u8], offset: usize, priority: Priority) -> Option<()> {
        let read_from = |file: &File, buffer: &mut [u8]| {
            let result = file.read_exact_at(buffer, offset as u64);
            // After the read, so that a write during the read is detected.
            self.is_unmodified(file).ok_or(ReadFailure::Modified)?;
            result.map_err(|_| ReadFailure::Unreadable)
        };
        let read_live = |buffer: &mut [u8]| match &*self.descriptor.borrow() {
            _ if !can_allocate(buffer.len() as u64, priority) => Err(ReadFailure::OutOfMemory),
            Some(CountedFile(file)) => read_from(file, buffer),
            None => open_regular_file(&self.path).map_or(Err(ReadFailure::Unreadable), |file| read_from(&file, buffer)),
        };
        let version = FileVersion { length: self.length, modified: self.modified };
        let result = self.files.read_range((&self.path, version), offset, buffer, read_live);
        result.map_err(|failure| self.failure.set(Some(failure))).ok()
    }

    fn is_unmodified(&self, file: &File) -> bool {
        let Ok(version) = FileVersion::read(file) else { return false };
        let has_signature = |(offset, expected): &(u64, Box<[u8]>)| {
            let mut found = vec![0; expected.len()];
            file.read_exact_at(&mut found, *offset).is_ok() && *found == **expected
        };
        version.length == self.length && self.signature.get().map_or(version.modified == self.modified, has_signature)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_modified_file_yields_cached_bytes_or_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let original: Vec<_> = (0..4 * BLOCK_BYTES + 5).map(|index| (index % 251) as u8).collect();
        let read = |cache: &FileCache, offset| {
            let mut bytes = vec![0; 20];
            cache.read_exact_at(&mut bytes, offset, Priority::Symbols).map(|()| bytes)
        };
        for replacement in [vec![], vec![7; original.len()]] {
            std::fs::write(&file, &original).unwrap();
            let cache = FileCache::open(&FileSystem::Live, file.path()).unwrap();
            cache.set_signature(0, &original[..20]);
            file.as_file().set_modified(std::time::SystemTime::UNIX_EPOCH).unwrap();
            let offset = 2 * BLOCK_BYTES - 10;
            assert_eq!(read(&cache, offset).unwrap(), original[offset..][..20]);
            assert_eq!((read(&cache, original.len() - 10), cache.failure.get()), (None, None));
            std::fs::write(&file, replacement).unwrap();
            assert_eq!(read(&cache, offset).unwrap(), original[offset..][..20]);
            assert_eq!((read(&cache, 3 * BLOCK_BYTES), cache.failure.get()), (None, Some(ReadFailure::Modified)));
        }
    }
}
