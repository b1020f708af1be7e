//! The file of `--save-raw`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use stridescope_capture::RawOutput;

pub struct RawFile {
    path: PathBuf,
    is_new: bool,
    pub output: Arc<RawOutput>,
}

impl RawFile {
    /// It may replace a recording or an empty file, and nothing else. A rank's file has `rank` after its name.
    pub fn open(path: &Path, rank: Option<u32>, profile_path: Option<&Path>) -> Result<Self> {
        let path = rank.map_or(path.to_owned(), |rank| path.with_added_extension(rank.to_string()));
        let existing = path.metadata().ok();
        let has_content = existing.as_ref().is_some_and(|metadata| metadata.is_file() && metadata.len() > 0);
        ensure!(
            !has_content || stridescope_import::is_recording(&path),
            "will not replace {}: it is not a raw recording",
            path.display()
        );
        let file = File::options().write(true).create(true).truncate(false).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let raw_file = Self { path, is_new: existing.is_none(), output: Arc::new(RawOutput::new(file)) };
        let profile_path = profile_path.and_then(|path| path.canonicalize().ok());
        ensure!(
            profile_path.is_none() || profile_path != raw_file.path.canonicalize().ok(),
            "--save-raw and --output both name {}",
            raw_file.path.display()
        );
        Ok(raw_file)
    }

    pub fn finish(self) -> Result<()> {
        self.output.finish().with_context(|| format!("the raw recording {} is truncated", self.path.display()))
    }
}

impl Drop for RawFile {
    /// A program that did not start leaves no file.
    fn drop(&mut self) {
        if self.is_new && self.path.metadata().is_ok_and(|metadata| metadata.len() == 0) {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}
