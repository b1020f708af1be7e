//! The output file of a profile. Each write replaces the previous one atomically.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, linkat};
use stridescope_profile::Profile;
use tempfile::{Builder, TempPath};

use crate::write::build_database;
use crate::{EXTENSION, Error, is_profile};

const TEMPORARY_PREFIX: &str = ".stridescope-";

pub struct Output {
    path: PathBuf,
    /// The path without its number and extension, while an unused name is still to be claimed.
    default_stem: Option<PathBuf>,
    /// Whether the file system supports `O_TMPFILE`, with which a killed writer leaves no temporary file.
    supports_unnamed_files: bool,
}

impl Output {
    /// For an explicit output path. It may replace a profile or an empty file, and nothing else.
    pub fn from_path(path: &Path) -> Result<Self, Error> {
        // Through a symbolic link, the file is replaced and the link stays.
        let path = if path.is_symlink() { path.canonicalize().unwrap_or(path.to_owned()) } else { path.to_owned() };
        let output = Self { path, default_stem: None, supports_unnamed_files: true };
        output.check_replaceable()?;
        output.probe_directory()
    }

    /// `STEM.stridescope`, or `STEM.2.stridescope` and so on if that exists. The first write claims the name atomically.
    pub fn from_stem(stem: &Path) -> Result<Self, Error> {
        Self {
            path: stem.with_added_extension(EXTENSION),
            default_stem: Some(stem.to_owned()),
            supports_unnamed_files: true,
        }
        .probe_directory()
    }

    pub fn get_path(&self) -> &Path {
        &self.path
    }

    pub fn write_profile(&mut self, profile: &Profile, render: crate::RenderDiagnostic) -> Result<(), Error> {
        let wrap_error = |cause| self.wrap_io_error(io::Error::other(cause));
        let mut database = build_database(profile, render).map_err(wrap_error)?;
        let content = database.serialize(rusqlite::MAIN_DB).map_err(wrap_error)?;
        let mut file = self.write_temporary_file(&content).map_err(|cause| self.wrap_io_error(cause))?;
        let Some(stem) = self.default_stem.clone() else {
            self.check_replaceable()?;
            return file.persist(&self.path).map_err(|error| self.wrap_io_error(error.error));
        };
        for number in 2.. {
            match file.persist_noclobber(&self.path) {
                Ok(()) => break,
                Err(error) if error.error.kind() == io::ErrorKind::AlreadyExists => file = error.path,
                Err(error) => return Err(self.wrap_io_error(error.error)),
            }
            self.path = stem.with_added_extension(number.to_string()).with_added_extension(EXTENSION);
        }
        self.default_stem = None;
        Ok(())
    }

    fn check_replaceable(&self) -> Result<(), Error> {
        let metadata = match self.path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !self.path.to_string_lossy().ends_with('/') => {
                return Ok(());
            }
            result => result.map_err(|cause| self.wrap_io_error(cause))?,
        };
        if metadata.is_dir() {
            return Err(self.wrap_io_error(io::Error::other("it is a directory")));
        }
        if !metadata.is_file() || metadata.len() > 0 && !is_profile(&self.path) {
            return Err(Error::WouldReplace { path: self.path.clone() });
        }
        if metadata.permissions().readonly() {
            return Err(self.wrap_io_error(io::Error::other("it is read-only")));
        }
        Ok(())
    }

    /// Fails before the run if the directory is not writable, and detects support for unnamed files.
    fn probe_directory(mut self) -> Result<Self, Error> {
        self.supports_unnamed_files = self.write_temporary_file(&[]).is_ok();
        if !self.supports_unnamed_files {
            self.write_temporary_file(&[]).map_err(|cause| self.wrap_io_error(cause))?;
        }
        Ok(self)
    }

    fn write_temporary_file(&self, content: &[u8]) -> io::Result<TempPath> {
        let directory = self.path.parent().filter(|directory| *directory != Path::new("")).unwrap_or(Path::new("."));
        // The library's own message would name the temporary file.
        let convert_error = |error: io::Error| {
            if directory.is_dir() { error.kind().into() } else { io::Error::other("its directory does not exist") }
        };
        let replaced = self.default_stem.is_none().then(|| self.path.metadata().ok()).flatten();
        let write_content = |mut file: &File| {
            if let Some(replaced) = &replaced {
                // Some file systems have no groups or modes. The group's permissions must not pass to another group.
                let has_group = fchown(file, None, Some(replaced.gid())).is_ok();
                let mode = replaced.mode() & if has_group { 0o777 } else { 0o707 };
                let _ = file.set_permissions(Permissions::from_mode(mode));
            }
            // A network file system reports a full disk only when it is flushed, and that must precede the rename.
            match content {
                [] => Ok(()),
                _ => file.write_all(content).and_then(|()| file.sync_data()),
            }
        };
        let mut builder = Builder::new();
        builder.prefix(TEMPORARY_PREFIX);
        // In both cases the umask determines the mode of a new profile.
        if self.supports_unnamed_files {
            let file = tempfile::tempfile_in(directory).map_err(convert_error)?;
            write_content(&file)?;
            Ok(builder.make_in(directory, |path| link_file(&file, path)).map_err(convert_error)?.into_temp_path())
        } else {
            let mode = replaced.as_ref().map_or(0o666, |replaced| replaced.mode() & 0o700);
            let file =
                builder.permissions(Permissions::from_mode(mode)).tempfile_in(directory).map_err(convert_error)?;
            write_content(file.as_file()).map(|()| file.into_temp_path())
        }
    }

    fn wrap_io_error(&self, cause: io::Error) -> Error {
        Error::Unwritable { path: self.path.clone(), cause }
    }
}

/// Gives a name to a file that was opened without one.
fn link_file(file: &File, path: &Path) -> io::Result<()> {
    Ok(linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}
