//! Every file system query of symbolization, so that a raw recording can log and replay the results.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
pub use stridescope_profile::diagnostic::ReadFailure;

/// Each result, with the bytes that were read.
type FileLog = Vec<(FileRecord, Vec<u8>)>;

/// Clones share their log.
#[derive(Clone, Debug, Default)]
pub enum FileSystem {
    #[default]
    Live,
    /// Reads the real files, and logs each result.
    Logging(Arc<Mutex<FileLog>>),
    /// Returns logged results, and never reads a real file.
    Replaying(Arc<Mutex<Snapshot>>),
}

/// One logged result. Paths are `OsString`s, which serde accepts in any encoding.
#[derive(Debug, Serialize, Deserialize)]
pub enum FileRecord {
    Metadata(OsString, Result<FileVersion, String>),
    Exists(OsString, bool),
    Canonical(OsString, Option<OsString>),
    Checksum(OsString, Option<u32>),
    /// The bytes at this offset accompany the record.
    Content(OsString, FileVersion, usize),
    Failure(OsString, FileVersion, ReadFailure),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileVersion {
    pub length: usize,
    /// Since 1970.
    pub modified: Duration,
}

/// The latest result of each query.
#[derive(Debug, Default)]
pub struct Snapshot {
    metadata: FxHashMap<OsString, Result<FileVersion, String>>,
    existence: FxHashMap<OsString, bool>,
    canonical_paths: FxHashMap<OsString, Option<OsString>>,
    checksums: FxHashMap<OsString, Option<u32>>,
    contents: FxHashMap<(OsString, FileVersion), Content>,
}

#[derive(Debug, Default)]
struct Content {
    /// By offset. They may overlap.
    extents: BTreeMap<usize, Vec<u8>>,
    failure: Option<ReadFailure>,
}

impl FileSystem {
    pub fn new_logging() -> Self {
        Self::Logging(Arc::default())
    }

    pub fn new_replaying() -> Self {
        Self::Replaying(Arc::default())
    }

    /// The results that were logged since the last call.
    pub fn take_records(&self) -> FileLog {
        if let Self::Logging(log) = self { std::mem::take(&mut lock(log)) } else { Vec::new() }
    }

    /// Adds a logged result to a replaying file system.
    pub fn add_record(&self, record: FileRecord, bytes: &[u8]) {
        let Self::Replaying(snapshot) = self else { return };
        let snapshot = &mut *lock(snapshot);
        match record {
            FileRecord::Metadata(path, result) => _ = snapshot.metadata.insert(path, result),
            FileRecord::Exists(path, result) => _ = snapshot.existence.insert(path, result),
            FileRecord::Canonical(path, result) => _ = snapshot.canonical_paths.insert(path, result),
            FileRecord::Checksum(path, result) => _ = snapshot.checksums.insert(path, result),
            FileRecord::Content(path, version, offset) => {
                let extent = snapshot.contents.entry((path, version)).or_default().extents.entry(offset).or_default();
                if bytes.len() > extent.len() {
                    *extent = bytes.to_vec();
                }
            }
            FileRecord::Failure(path, version, failure) => {
                snapshot.contents.entry((path, version)).or_default().failure = Some(failure)
            }
        }
    }

    pub(crate) fn exists(&self, path: &Path) -> bool {
        self.run_query(path, |snapshot| &snapshot.existence, FileRecord::Exists, || path.exists()).unwrap_or_default()
    }

    pub(crate) fn canonicalize(&self, path: &Path) -> Option<PathBuf> {
        let resolve = || path.canonicalize().ok().map(OsString::from);
        self.run_query(path, |snapshot| &snapshot.canonical_paths, FileRecord::Canonical, resolve)?.map(PathBuf::from)
    }

    pub(crate) fn compute_crc32(&self, path: &Path) -> Option<u32> {
        self.run_query(path, |snapshot| &snapshot.checksums, FileRecord::Checksum, || compute_crc32(path))?
    }

    /// Opens a regular file. There is no descriptor in a replay.
    pub(crate) fn open_file(&self, path: &Path) -> io::Result<(Option<File>, FileVersion)> {
        let mut descriptor = None;
        let open = || {
            let version = open_regular_file(path).and_then(|file| FileVersion::read(descriptor.insert(file)));
            version.map_err(|error| error.to_string())
        };
        let result = self.run_query(path, |snapshot| &snapshot.metadata, FileRecord::Metadata, open);
        let version = result.unwrap_or_else(|| Err("it is not in the recording".to_owned()));
        Ok((descriptor, version.map_err(io::Error::other)?))
    }

    /// Fills `buffer` with the bytes at `offset`: by `read_live`, unless this is a replay.
    pub(crate) fn read_range(
        &self,
        (path, version): (&Path, FileVersion),
        offset: usize,
        buffer: &mut [u8],
        read_live: impl FnOnce(&mut [u8]) -> Result<(), ReadFailure>,
    ) -> Result<(), ReadFailure> {
        if let Self::Replaying(snapshot) = self {
            let snapshot = lock(snapshot);
            let content = snapshot.contents.get(&(path.into(), version)).ok_or(ReadFailure::Unreadable)?;
            return content.copy_range(offset, buffer).ok_or(content.failure.unwrap_or(ReadFailure::Unreadable));
        }
        let result = read_live(buffer);
        if let Self::Logging(log) = self {
            lock(log).push(match result {
                Ok(()) => (FileRecord::Content(path.into(), version, offset), buffer.to_vec()),
                Err(failure) => (FileRecord::Failure(path.into(), version, failure), Vec::new()),
            });
        }
        result
    }

    /// `None` in a replay whose log lacks the result.
    fn run_query<T: Clone>(
        &self,
        path: &Path,
        get_results: fn(&Snapshot) -> &FxHashMap<OsString, T>,
        build_record: fn(OsString, T) -> FileRecord,
        query_live: impl FnOnce() -> T,
    ) -> Option<T> {
        if let Self::Replaying(snapshot) = self {
            return get_results(&lock(snapshot)).get(path.as_os_str()).cloned();
        }
        let result = query_live();
        if let Self::Logging(log) = self {
            lock(log).push((build_record(path.into(), result.clone()), Vec::new()));
        }
        Some(result)
    }
}

impl FileVersion {
    pub(crate) fn read(file: &File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let modified = metadata.modified()?.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        Ok(Self { length: metadata.len() as usize, modified })
    }
}

impl Content {
    fn copy_range(&self, mut offset: usize, mut buffer: &mut [u8]) -> Option<()> {
        while !buffer.is_empty() {
            let mut earlier = self.extents.range(..=offset).rev();
            let tail =
                earlier.find_map(|(start, bytes)| bytes.get(offset - start..).filter(|tail| !tail.is_empty()))?;
            let (filled, rest) = buffer.split_at_mut(tail.len().min(buffer.len()));
            filled.copy_from_slice(&tail[..filled.len()]);
            offset += filled.len();
            buffer = rest;
        }
        Some(())
    }
}

pub(crate) fn open_regular_file(path: &Path) -> io::Result<File> {
    // Opening a pipe would block indefinitely.
    if path.metadata()?.is_file() { File::open(path) } else { Err(io::Error::other("it is not a file")) }
}

fn compute_crc32(path: &Path) -> Option<u32> {
    let mut reader = BufReader::new(File::open(path).ok()?);
    let mut hasher = crc32fast::Hasher::new();
    while let bytes @ [_, ..] = reader.fill_buf().ok()? {
        hasher.update(bytes);
        let count = bytes.len();
        reader.consume(count);
    }
    Some(hasher.finalize())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Priority;
    use crate::file_cache::{BLOCK_BYTES, FileCache};

    #[test]
    fn a_replay_has_exactly_what_was_read_before_the_file_was_deleted() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("module");
        let content: Vec<_> = (0..4 * BLOCK_BYTES).map(|index| (index % 251) as u8).collect();
        std::fs::write(&path, &content).unwrap();
        let read_bytes = |files: &FileSystem, offset| {
            let mut bytes = vec![0; 20];
            let cache = FileCache::open(files, &path).ok()?;
            cache.read_exact_at(&mut bytes, offset, Priority::Symbols).map(|()| bytes)
        };
        let logging = FileSystem::new_logging();
        assert!(logging.exists(&path) && read_bytes(&logging, BLOCK_BYTES - 10).is_some());
        std::fs::remove_file(&path).unwrap();

        let replaying = FileSystem::new_replaying();
        logging.take_records().into_iter().for_each(|(record, bytes)| replaying.add_record(record, &bytes));
        assert_eq!(read_bytes(&replaying, BLOCK_BYTES - 5).unwrap(), content[BLOCK_BYTES - 5..][..20]);
        assert_eq!(read_bytes(&replaying, 3 * BLOCK_BYTES), None);
        assert!(replaying.exists(&path));
        assert!(!replaying.exists(directory.path()), "a replay must not query the real file system");
    }
}
