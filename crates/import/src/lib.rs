//! Reads traces, logs and other tools' profiles, each in one pass.

pub mod acc_trace;
mod container;
mod cpu;
mod faults;
mod files;
mod format;
mod gpu;
pub mod gs_patterns;
mod input;
mod observer;
mod offload;
mod reader;
mod recording;
pub mod segvprof;
mod tau;
mod text;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{Profile, Shard};
use stridescope_symbols::{ElfModule, FileSystem, Sources, UserCode};

pub use self::gpu::nvbit_writer::{TraceWriter, is_warp_trace};
pub use self::text::read_text_file;

use self::cpu::ExecutableMatch;
use self::files::InputFile;
use self::input::InputError;
use self::observer::{NoObserver, Observer};
use self::reader::{ImportedInput, Reader};

/// Each worker loads its own copy of the debug information.
const MAX_WORKERS: usize = 16;

#[derive(Clone, Default)]
pub struct Options {
    pub paths: Vec<PathBuf>,
    pub executable: Option<PathBuf>,
    /// The address of the executable's first page in the traced process.
    pub load_address: Option<u64>,
    pub user_code: UserCode,
    pub shard: Option<Shard>,
    pub progress: Progress,
}

/// In bytes before decompression. The total stays 0 if a pipe is among the inputs.
#[derive(Clone, Default)]
pub struct Progress {
    pub read_bytes: Arc<AtomicU64>,
    pub total_bytes: Arc<AtomicU64>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error("{} {reason}; the known formats are {}", path.display(), format::KNOWN_FORMATS)]
    UnknownFormat { path: PathBuf, reason: &'static str },
    #[error(
        "{} is corrupt at {}byte {}{}: {}",
        path.display(),
        input_error.line.map_or(String::new(), |line| format!("line {line}, ")),
        input_error.offset,
        if *is_compressed { " of its decompressed content" } else { "" },
        input_error.cause
    )]
    Corrupt { path: PathBuf, input_error: InputError, is_compressed: bool },
    #[error("{} is a raw recording, whose symbols and user code were fixed by `run`; omit -e, --source-root and --exclude", path.display())]
    RecordingOptions { path: PathBuf },
    #[error("{} does not match the trace, so it was not used for source lines: {reason}", path.display())]
    WrongExecutable { path: PathBuf, reason: &'static str },
}

/// The imported data and the errors. The profile has no `runs` yet.
pub struct ImportResult {
    /// The rows of all inputs but raw recordings, and the diagnostics of `errors`.
    pub profile: Profile,
    /// The profile of each raw recording, with its run.
    pub recordings: Vec<Profile>,
    pub has_only_recordings: bool,
    pub errors: Vec<Error>,
}

/// Reads all inputs, on all cores. It fails only if no input has usable content.
pub fn import_files(options: &Options) -> Result<ImportResult, Error> {
    let items = list_inputs(options)?;
    let worker_count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_WORKERS).min(items.len());
    let next_index = AtomicUsize::new(0);
    let read_inputs = || {
        let mut reader = Reader::new(options);
        let indices =
            std::iter::repeat_with(|| next_index.fetch_add(1, Relaxed)).take_while(|&index| index < items.len());
        indices.map(|index| (index, reader.read_item(&items[index], &mut NoObserver))).collect::<Vec<_>>()
    };
    let mut results = std::thread::scope(|scope| {
        let threads: Vec<_> = (1..worker_count).map(|_| scope.spawn(read_inputs)).collect();
        let mut results = read_inputs();
        results.extend(
            threads
                .into_iter()
                .flat_map(|handle| handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))),
        );
        results
    });
    results.sort_by_key(|&(index, _)| index);
    combine_results(options, items.iter().zip(results.into_iter().map(|(_, result)| result)))
}

/// Whether the file starts like a raw recording.
pub fn is_recording(path: &std::path::Path) -> bool {
    let item = InputFile { path: path.to_owned(), is_optional: false, secondary_clock: None };
    reader::OpenedInput::new(&item, &Options::default()).is_ok_and(|opened| opened.format == format::Format::Recording)
}

/// Like [`import_files`], but one input after another, and `observer` sees every access.
fn import_with_observer(options: &Options, observer: &mut impl Observer) -> Result<ImportResult, Error> {
    let items = list_inputs(options)?;
    let mut reader = Reader::new(options);
    combine_results(options, items.iter().map(|item| (item, reader.read_item(item, observer))))
}

fn list_inputs(options: &Options) -> Result<Vec<InputFile>, Error> {
    let map_read_error = |path: &PathBuf| {
        let path = path.clone();
        move |cause| Error::Unreadable { path, cause }
    };
    if let Some(path) = &options.executable {
        ElfModule::open(&FileSystem::Live, path, None).map_err(map_read_error(path))?;
    }
    let mut items = Vec::new();
    for path in &options.paths {
        items.extend(files::expand_path(path).map_err(map_read_error(path))?);
    }
    // Before sharding, as the clocks of one thread can go to different shards.
    let clocks = tau::find_secondary_clocks(items.iter().map(|item| &*item.path));
    items.iter_mut().zip(clocks).for_each(|(item, clock)| item.secondary_clock = clock);
    if let Some(shard) = options.shard {
        items = shard.select_items(items);
    }
    let get_size = |item: &InputFile| {
        item.path.metadata().ok().filter(|metadata| metadata.is_file()).map(|metadata| metadata.len())
    };
    options.progress.total_bytes.store(items.iter().map(get_size).sum::<Option<u64>>().unwrap_or(0), Relaxed);
    Ok(items)
}

fn combine_results<'a>(
    options: &Options,
    results: impl Iterator<Item = (&'a InputFile, Result<ImportedInput, Error>)>,
) -> Result<ImportResult, Error> {
    let mut profile = Profile::default();
    let mut errors = Vec::new();
    let mut skipped = Vec::new();
    let mut executable_match = None;
    let mut has_content = false;
    let mut recordings = Vec::new();
    for (item, result) in results {
        match result {
            Ok(imported) if imported.is_recording => {
                recordings.push(imported.profile);
                errors.extend(imported.error);
            }
            Ok(mut imported) => {
                if let Some(clock) = item.secondary_clock {
                    tau::rename_clock(&mut imported.profile, clock);
                }
                profile.merge(imported.profile);
                errors.extend(imported.error);
                executable_match = executable_match.max(imported.executable_match);
                has_content = true;
            }
            Err(error @ Error::UnknownFormat { .. }) if item.is_optional => skipped.push((item, error)),
            Err(error) => errors.push(error),
        }
    }
    // The traces of a directory may all have gone to other shards.
    if !has_content
        && recordings.is_empty()
        && let Some(error) =
            errors.drain(..).chain(skipped.extract_if(.., |_| options.shard.is_none()).map(|(_, error)| error)).next()
    {
        return Err(error);
    }
    if let Some((first, _)) = skipped.first() {
        let first_path = first.path.display().to_string();
        profile.add_diagnostic(ImportDiagnostic::UnknownFormats { count: skipped.len() as u64, first_path });
    }
    if let Some((path, Some(reason))) =
        options.executable.clone().zip(executable_match.map(ExecutableMatch::describe_mismatch))
    {
        errors.push(Error::WrongExecutable { path, reason });
    }
    profile.diagnostics.splice(
        ..0,
        errors.iter().map(|error| match error {
            Error::Corrupt { .. } => ImportDiagnostic::CorruptInput { error: error.to_string() }.into(),
            _ => ImportDiagnostic::InputError { error: error.to_string() }.into(),
        }),
    );
    Sources::default().add_to(&mut profile);
    let mut result =
        ImportResult { profile, has_only_recordings: !has_content && !recordings.is_empty(), recordings, errors };
    if result.is_partial() {
        // The missing data of one input may belong to any row.
        result.profile.clear_exact_flags();
    }
    Ok(result)
}

impl ImportResult {
    pub fn is_partial(&self) -> bool {
        self.errors.iter().any(|error| !matches!(error, Error::WrongExecutable { .. }))
    }
}
