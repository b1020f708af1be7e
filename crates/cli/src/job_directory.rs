//! A job's directory, with a profile for each rank.
//!
//! A file's name has its rank, the job's size and the job: `rank-0007-of-4096.JOB.stridescope`. So ranks need no
//! messages, none overwrites an earlier job, and a listing shows which ranks are missing.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use crate::command_line::quote_shell_word;
use anyhow::{Context, Result, ensure};
use stridescope_profile::RankList;
use stridescope_profile::diagnostic::SelectionDiagnostic;
use stridescope_store::{EXTENSION, Output};

use crate::launcher::LaunchInfo;

/// Leaves space in a file name for the number and the extension.
const MAX_STEM_CHARS: usize = 56;

/// The start of the default name of a profile or a job directory.
pub fn get_output_stem(name_source: &Path) -> String {
    let name = name_source.file_name().filter(|name| *name != "-").unwrap_or("profile".as_ref());
    name.to_string_lossy().chars().take(MAX_STEM_CHARS).collect()
}

/// Creates the directory that the user named, or one that is named after `name_source` and the job.
pub fn create_rank_output(launch: &LaunchInfo, directory: Option<&Path>, name_source: &Path) -> Result<Output> {
    let LaunchInfo { rank, size, job } = launch;
    let directory =
        directory.map_or_else(|| format!("{}.{job}.{EXTENSION}", get_output_stem(name_source)).into(), Path::to_owned);
    ensure!(
        !directory.is_file(),
        "cannot write to {}: under a launcher -o names a directory, and that is a file",
        directory.display()
    );
    std::fs::create_dir_all(&directory)
        .with_context(|| format!("cannot create the directory {}", directory.display()))?;
    let digits = size.map_or(1, |size| size.to_string().len());
    let size_suffix = size.map_or(String::new(), |size| format!("-of-{size}"));
    // A launcher can start a script that runs twice, or reuse an id.
    Ok(Output::from_stem(&directory.join(format!("rank-{rank:0digits$}{size_suffix}.{job}")))?)
}

/// The message that one rank prints for the whole job.
pub fn format_saved_message(output: &Output, ranks: Option<usize>) -> String {
    let directory = quote_shell_word(&output.get_path().parent().unwrap_or(Path::new(".")).to_string_lossy());
    let subject = ranks.map_or("Each rank".to_owned(), |ranks| {
        if ranks == 1 { "One rank".to_owned() } else { format!("Each of {ranks} ranks") }
    });
    format!("{subject} saves its profile in {directory}. Once all have ended: stridescope report {directory}")
}

/// The profiles that the given paths select, and the diagnostics of that selection.
#[derive(Default)]
pub struct Selection {
    pub files: Vec<PathBuf>,
    pub diagnostics: Vec<SelectionDiagnostic>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Job {
    name: String,
    size: Option<u32>,
}

type RankFiles = Vec<(u32, PathBuf)>;

pub fn parse_rank(file: &Path) -> Option<u32> {
    parse_file_name(file).map(|(rank, _)| rank)
}

fn parse_file_name(file: &Path) -> Option<(u32, Job)> {
    let name = file.file_name()?.to_str()?.strip_prefix("rank-")?.strip_suffix(EXTENSION)?.strip_suffix('.')?;
    let (numbers, job) = name.split_once('.')?;
    // A copy that a file manager has renamed is not a separate job.
    let (id, time) = job.split_once('.').unwrap_or((job, "1"));
    time.parse::<u32>().ok().filter(|_| id.chars().all(|char| char.is_ascii_alphanumeric() || char == '-'))?;
    let (rank, size) = numbers.split_once("-of-").map_or((numbers, None), |(rank, size)| (rank, Some(size)));
    Some((
        rank.parse().ok().filter(|&rank| rank < RankList::MAX_RANKS)?,
        Job {
            name: job.to_owned(),
            size: size.map(str::parse).transpose().ok()?.filter(|&size| size <= RankList::MAX_RANKS),
        },
    ))
}

/// Selects only the newest job of each directory.
pub fn select_profiles(paths: &[PathBuf]) -> Result<Selection> {
    let mut selection = Selection::default();
    let mut directories = BTreeMap::<PathBuf, BTreeMap<Job, RankFiles>>::new();
    let canonicalize =
        |directory: &Path| Path::new(".").join(directory).canonicalize().unwrap_or_else(|_| directory.to_owned());
    for path in paths {
        let files = list_profiles(path)?;
        let directory = canonicalize(if path.is_dir() { path } else { path.parent().unwrap_or(path) });
        let is_job = files.iter().any(|file| parse_rank(file).is_some());
        for file in files {
            match parse_file_name(&file) {
                Some((rank, job)) => {
                    directories.entry(directory.clone()).or_default().entry(job).or_default().push((rank, file))
                }
                None if is_job => selection
                    .diagnostics
                    .push(SelectionDiagnostic::NotARankProfile { path: file.display().to_string() }),
                None => selection.files.push(file),
            }
        }
    }
    for (directory, jobs) in directories {
        let mut jobs: Vec<_> = jobs.into_iter().map(|(job, files)| (read_job_metadata(&files), job, files)).collect();
        jobs.sort_by_key(|(job_metadata, ..)| job_metadata.as_ref().map(|(started, _)| *started));
        let Some((job_metadata, job, mut files)) = jobs.pop() else { continue };
        if let Some((_, earlier, earlier_files)) = jobs.last() {
            let count = jobs.iter().map(|(.., files)| files.len() as u64).sum();
            let shell_pattern = format!(
                "{}*.{}.{EXTENSION}",
                quote_shell_word(&earlier_files[0].1.with_file_name("rank-").to_string_lossy()),
                earlier.name
            );
            selection.diagnostics.push(SelectionDiagnostic::EarlierJobs { count, shell_pattern });
        }
        files.sort_by(|a, b| (a.0, a.1.file_name()).cmp(&(b.0, b.1.file_name())));
        files.dedup_by(|a, b| a.1.file_name() == b.1.file_name());
        // Missing ranks are reported for a directory, but not for an explicit list of files.
        if paths.iter().any(|path| path.is_dir() && canonicalize(path) == directory) {
            let present: RankList = files.iter().map(|&(rank, _)| rank).collect();
            let list_all_ranks = || (0..job.size.or(present.iter().last()).unwrap_or(0)).collect();
            let fits_job_size =
                |profiled: &RankList| job.size.is_none_or(|size| profiled.iter().all(|rank| rank < size));
            let expected: RankList =
                job_metadata.and_then(|(_, profiled)| profiled).filter(fits_job_size).unwrap_or_else(list_all_ranks);
            let missing: RankList = expected.iter().filter(|&rank| !present.contains(rank)).collect();
            selection
                .diagnostics
                .extend((!missing.is_empty()).then_some(SelectionDiagnostic::MissingRanks { ranks: missing }));
        }
        selection.files.extend(files.into_iter().map(|(_, file)| file));
    }
    Ok(selection)
}

/// When a job ran, and the ranks that it was to profile, from the first of its files that can be read.
fn read_job_metadata(files: &RankFiles) -> Option<((u64, std::time::SystemTime), Option<RankList>)> {
    let readable = files.iter().find_map(|entry| Some((entry, stridescope_store::read_runs(&entry.1).ok()?)));
    // A job whose files are all corrupt must not be ordered as an old one.
    readable.or_else(|| Some((files.first()?, Vec::new()))).and_then(|((rank, file), runs)| {
        let written = file.metadata().and_then(|metadata| metadata.modified()).ok()?;
        // The file of a shard has the runs of others, and only its modification time gives its age.
        let rank_run = runs.first().filter(|run| runs.len() == 1 && run.rank.number == Some(*rank));
        let started = rank_run
            .map_or(written.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs(), |run| run.started_at);
        Some(((started, written), rank_run.and_then(|run| run.rank.profiled.as_ref()?.parse().ok())))
    })
}

/// The path itself, or the profiles in it if it is a directory. There is at least one.
fn list_profiles(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let entries =
        path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>());
    let mut files = entries.with_context(|| format!("cannot read {}", path.display()))?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == EXTENSION) && file.is_file());
    files.sort();
    ensure!(!files.is_empty(), "{} is a directory with no .{EXTENSION} files in it", path.display());
    Ok(files)
}
