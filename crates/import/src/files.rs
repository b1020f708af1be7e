//! Expands a path on the command line into input files.

use std::io;
use std::path::{Path, PathBuf};

use crate::format::{Format, detect_format};
use crate::gpu::accel_sim;
use crate::input::PROBED_BYTES;
use crate::text::{read_text_file, split_lines};

/// DynamoRIO's directories are nested three levels deep.
const MAX_DEPTH: usize = 8;

const MAX_LIST_BYTES: u64 = 256 << 20;

/// The files that tracers write next to their traces.
const AUXILIARY_FILES: [&str; 7] =
    ["schedule.bin", "modules.log", "funclist.log", "encodings.bin", "v2p.textproto", "stats.csv", ".stridescope"];

pub struct InputFile {
    pub path: PathBuf,
    /// A file that was found in a directory is skipped if its format is unknown.
    pub is_optional: bool,
    /// The metric of a TAU profile, if another input has the same thread's time by a preferred wall clock.
    pub secondary_clock: Option<&'static str>,
}

impl InputFile {
    fn new(path: PathBuf, is_optional: bool) -> Self {
        Self { path, is_optional, secondary_clock: None }
    }
}

pub fn expand_path(path: &Path) -> io::Result<Vec<InputFile>> {
    let mut items = Vec::new();
    if path == Path::new("-") || !path.metadata()?.is_dir() {
        match path.is_file().then(|| list_kernel_files(path)).flatten() {
            Some(kernels) => items.extend(kernels.into_iter().map(|path| InputFile::new(path, false))),
            None => items.push(InputFile::new(path.to_owned(), false)),
        }
        return Ok(items);
    }
    add_directory(path, MAX_DEPTH, &mut items)?;
    match items.is_empty() {
        false => Ok(items),
        true if path.ends_with("raw") || path.join("raw").is_dir() => Err(io::Error::other(
            "it contains only DynamoRIO's raw files; convert them with `drrun -t drmemtrace -indir DIRECTORY`",
        )),
        true => Err(io::Error::other("the directory contains no traces")),
    }
}

/// The kernels' files, if `path` is an Accel-Sim kernel list.
fn list_kernel_files(path: &Path) -> Option<Vec<PathBuf>> {
    (detect_format(&read_text_file(path, PROBED_BYTES as u64).ok()?) == Format::AccelSimList).then_some(())?;
    let text = read_text_file(path, MAX_LIST_BYTES).ok()?;
    // Users often compress the traces afterwards.
    let find_kernel_file = |name: String| {
        let mut paths = ["", ".xz", ".gz", ".zst", ".lz4"]
            .into_iter()
            .map(|extension| path.with_file_name(name.clone() + extension));
        paths.find(|path| path.exists()).unwrap_or_else(|| path.with_file_name(&name))
    };
    Some(split_lines(&text).filter_map(accel_sim::parse_kernel_file_name).map(find_kernel_file).collect())
}

fn add_directory(directory: &Path, depth: usize, items: &mut Vec<InputFile>) -> io::Result<()> {
    // Accel-Sim keeps each kernel twice, before and after it is grouped by block.
    if let Some(list) =
        ["kernelslist.g", "kernelslist"].iter().map(|name| directory.join(name)).find(|list| list.is_file())
    {
        return expand_path(&list).map(|kernels| items.extend(kernels));
    }
    let mut entries = directory.read_dir()?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries {
        let path = entry.path();
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_raw = name.split('.').skip(1).any(|extension| extension == "raw");
        if name.starts_with('.') || is_raw || AUXILIARY_FILES.iter().any(|part| name.contains(part)) {
            continue;
        }
        if entry.file_type()?.is_dir() && depth > 0 {
            add_directory(&path, depth - 1, items)?;
        } else if path.is_file() {
            items.push(InputFile::new(path, !name.contains(".trace")));
        }
    }
    Ok(())
}
