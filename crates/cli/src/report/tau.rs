//! `stridescope report --format tau`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use stridescope_profile::Profile;

use crate::print_message;

pub fn write_tau_files(directory: Option<&Path>, profile: &Profile) -> Result<()> {
    let directory = directory.context("--format tau writes a file for each thread; name their directory with -o")?;
    let (files, unknown) = stridescope_report::tau::format_files(profile);
    ensure!(!files.is_empty(), "the profile has no times, regions or samples, so there is nothing to write for TAU");
    // They may be TAU's own, and its tools would mix in any that were left.
    if let Some(other) = list_tau_files(directory).first() {
        anyhow::bail!("will not replace the TAU profile {}; choose another directory, or remove it", other.display());
    }
    for (path, text) in files {
        let path = directory.join(path);
        std::fs::create_dir_all(path.parent().unwrap_or(directory))
            .and_then(|()| std::fs::write(&path, text))
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    unknown.iter().for_each(|event| print_message(format_args!("left out {event}, which was not counted everywhere")));
    Ok(())
}

fn list_tau_files(directory: &Path) -> Vec<PathBuf> {
    let paths = directory.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let list_files = |path: PathBuf| match path.file_name().unwrap_or_default().to_string_lossy() {
        name if name.starts_with("MULTI__") => list_tau_files(&path),
        name if name.starts_with("profile.") && name.ends_with(|char: char| char.is_ascii_digit()) => {
            vec![path.clone()]
        }
        _ => Vec::new(),
    };
    paths.flat_map(list_files).collect()
}
