//! Unpacks the embedded libraries to paths that the loader and the linker can read.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::session::{create_memory_file, get_file_size_limit};

const AGENT: &[u8] = include_bytes!(env!("AGENT_LIBRARY"));
const AGENT_NAME: &str = concat!("libstridescope-", env!("LIBRARY_HASH"), ".so");
const PLUG_IN: &[u8] = include_bytes!(env!("CUDA_LIBRARY"));
const PLUG_IN_NAME: &str = concat!("libstridescope-cuda-", env!("LIBRARY_HASH"), ".so");

const KIT_NAME: &str = concat!("kit-", env!("LIBRARY_HASH"));
const KIT: &[(&str, &[u8])] = &[
    ("libstridescope.a", include_bytes!(env!("API_LIBRARY"))),
    ("stridescope.h", include_bytes!("../kit/stridescope.h")),
    ("stridescope.f90", include_bytes!("../kit/stridescope.f90")),
];

pub struct EmbeddedLibrary {
    path: PathBuf,
    /// Keeps the library alive, if it is an anonymous file.
    _file: Option<File>,
}

impl EmbeddedLibrary {
    pub fn unpack_agent() -> io::Result<Self> {
        Self::unpack_as(AGENT_NAME, AGENT)
    }

    pub fn unpack_cuda_plug_in() -> io::Result<Self> {
        Self::unpack_as(PLUG_IN_NAME, PLUG_IN)
    }

    /// Prefers a file on disk, as the program's later children need it even if this process has exited.
    fn unpack_as(name: &str, content: &[u8]) -> io::Result<Self> {
        let try_directory = |directory: PathBuf| {
            let path = unpack_into(&directory, name, content).ok()?;
            check_executable(&File::open(&path).ok()?).ok().map(|()| path)
        };
        if let Some(path) = list_cache_directories().find_map(try_directory) {
            return Ok(Self { path, _file: None });
        }
        let mut file = create_memory_file(c"libstridescope.so")?;
        write_within_limit(&mut file, content)?;
        Ok(Self { path: format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into(), _file: Some(file) })
    }

    pub fn get_path(&self) -> &Path {
        &self.path
    }
}

/// Unpacks the header, the Fortran module and the static library, and returns their directory.
pub fn unpack_kit() -> io::Result<PathBuf> {
    let mut result = Err(io::ErrorKind::NotFound.into());
    for directory in list_cache_directories() {
        let kit = directory.join(KIT_NAME);
        result = create_private_directory(&directory)
            .and_then(|()| KIT.iter().try_for_each(|(name, content)| unpack_into(&kit, name, content).map(drop)))
            .map(|()| kit);
        if result.is_ok() {
            break;
        }
    }
    result
}

fn get_user_id() -> u32 {
    // SAFETY: `geteuid` has no preconditions.
    unsafe { libc::geteuid() }
}

fn list_cache_directories() -> impl Iterator<Item = PathBuf> {
    let read_variable = |name| std::env::var_os(name).map(PathBuf::from);
    let cache = read_variable("XDG_CACHE_HOME").or_else(|| Some(read_variable("HOME")?.join(".cache")));
    cache
        .map(|cache| cache.join("stridescope"))
        .into_iter()
        .chain([std::env::temp_dir().join(format!("stridescope-{}", get_user_id()))])
}

/// Creates `directory` if necessary. Fails if another user can write it.
fn create_private_directory(directory: &Path) -> io::Result<()> {
    // Neither LD_PRELOAD nor a shell's `$(...)` has a way to quote these.
    if !directory.is_absolute()
        || directory
            .as_os_str()
            .as_bytes()
            .iter()
            .any(|byte| b" :$*?[;'\"`&|<>()\\".contains(byte) || byte.is_ascii_control())
    {
        return Err(io::ErrorKind::InvalidFilename.into());
    }
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    let metadata = fs::symlink_metadata(directory)?;
    if !metadata.is_dir() || metadata.uid() != get_user_id() || metadata.mode() & 0o022 != 0 {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    Ok(())
}

fn unpack_into(directory: &Path, name: &str, content: &[u8]) -> io::Result<PathBuf> {
    create_private_directory(directory)?;
    let path = directory.join(name);
    if !fs::read(&path).is_ok_and(|bytes| bytes == content) {
        // Many ranks may do this concurrently, so each writes a temporary file and renames it atomically.
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        write_within_limit(file.as_file_mut(), content)?;
        file.as_file().set_permissions(fs::Permissions::from_mode(0o644))?;
        file.persist(&path)?;
    }
    Ok(path)
}

fn write_within_limit(file: &mut File, content: &[u8]) -> io::Result<()> {
    if content.len() as u64 > get_file_size_limit() {
        return Err(io::Error::other("its size exceeds `ulimit -f`"));
    }
    file.write_all(content)
}

/// Fails on a file system that is mounted `noexec`.
fn check_executable(file: &File) -> io::Result<()> {
    // SAFETY: the mapping is new, and is removed without being used.
    unsafe {
        let page = libc::mmap(
            std::ptr::null_mut(),
            1,
            libc::PROT_READ | libc::PROT_EXEC,
            libc::MAP_PRIVATE,
            file.as_raw_fd(),
            0,
        );
        if page == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        libc::munmap(page, 1);
    }
    Ok(())
}
