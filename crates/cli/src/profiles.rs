//! Reads the profiles that a command names, as one.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use stridescope_profile::diagnostic::SelectionDiagnostic;
use stridescope_profile::{Location, Merger, Profile, RankList, Shard, remap_path};
use stridescope_report::render_diagnostic;

use crate::job_directory::{Selection, parse_rank, select_profiles};
use crate::program_identity::Programs;
use crate::{EXIT_BAD_INPUT, print_message};

const MAX_READERS: usize = 16;
const MAX_LISTED_ERRORS: usize = 5;

/// The merged profiles, without those that could not be read.
pub struct LoadedProfile {
    pub profile: Profile,
    has_read_errors: bool,
}

impl LoadedProfile {
    /// A read error takes precedence over the result of `--fail-on`.
    pub fn get_exit_code(&self, default_code: ExitCode) -> ExitCode {
        if self.has_read_errors { ExitCode::from(EXIT_BAD_INPUT) } else { default_code }
    }
}

/// It fails only if no profile can be read.
pub fn load_profiles(paths: &[PathBuf], shard: Option<Shard>) -> Result<LoadedProfile> {
    let Selection { mut files, mut diagnostics } = select_profiles(paths)?;
    if let Some(shard) = shard {
        files = shard.select_items(files);
        diagnostics.retain(|_| shard.number == 0);
    }
    let (mut profile, mut errors) = match &files[..] {
        [file] => (stridescope_store::read_profile(file)?, Vec::new()),
        _ => merge_files(&files, &mut diagnostics),
    };
    if errors.len() == files.len() && !files.is_empty() && shard.is_none() {
        return Err(errors.swap_remove(0).1.into());
    }
    // Version 1 profiles have their arguments in clear text.
    for runs in profile.runs.chunk_by_mut(|a, b| a.command == b.command) {
        let masked = crate::command_line::mask_credentials(&runs[0].command);
        runs.iter_mut().for_each(|run| run.command.clone_from(&masked));
    }
    let mut seen = std::collections::BTreeSet::new();
    let mut live = profile.runs.iter().filter(|run| !run.is_imported);
    if !live.all(|run| seen.insert((&run.host, run.rank.number, run.started_at, run.wall_seconds.to_bits()))) {
        diagnostics.push(SelectionDiagnostic::DuplicateRuns);
    }
    diagnostics.iter().map(|diagnostic| render_diagnostic(&diagnostic.clone().into())).for_each(print_message);
    errors.iter().take(MAX_LISTED_ERRORS).for_each(|(_, error)| print_message(error));
    let unreadable_ranks: RankList = errors.iter().filter_map(|(file, _)| parse_rank(file)).collect();
    diagnostics.extend(
        (!unreadable_ranks.is_empty()).then_some(SelectionDiagnostic::UnreadableRanks { ranks: unreadable_ranks }),
    );
    diagnostics.extend(
        errors
            .iter()
            .filter(|(file, _)| parse_rank(file).is_none())
            .take(MAX_LISTED_ERRORS)
            .map(|(_, error)| SelectionDiagnostic::UnreadableProfile { error: error.to_string() }),
    );
    if errors.len() > MAX_LISTED_ERRORS {
        print_message(format_args!("{} more profiles could not be read", errors.len() - MAX_LISTED_ERRORS));
    }
    // A profile that `merge` saved already has some of them.
    let diagnostics = Vec::from_iter(diagnostics.into_iter().map(Into::into));
    profile.diagnostics.retain(|saved| !diagnostics.contains(saved));
    profile.diagnostics.splice(..0, diagnostics);
    Ok(LoadedProfile { profile, has_read_errors: !errors.is_empty() })
}

/// Uses all cores, each for a contiguous range of `files`.
fn merge_files<'a>(
    files: &'a [PathBuf],
    diagnostics: &mut Vec<SelectionDiagnostic>,
) -> (Profile, Vec<(&'a PathBuf, stridescope_store::Error)>) {
    fn read_files(files: &[PathBuf]) -> (Profile, Programs, Vec<(&PathBuf, stridescope_store::Error)>) {
        let mut programs = Programs::default();
        let mut merger = Merger::default();
        let mut errors = Vec::new();
        for file in files {
            match stridescope_store::read_profile(file) {
                Ok(profile) => {
                    programs.add_profile(&profile, parse_rank(file).and(file.parent()));
                    merger.add_profile(profile);
                }
                Err(error) => errors.push((file, error)),
            }
        }
        (merger.finish(), programs, errors)
    }
    let readers = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_READERS);
    let mut merger = Merger::default();
    let mut errors = Vec::new();
    let mut programs = Programs::default();
    std::thread::scope(|scope| {
        let readers: Vec<_> =
            files.chunks(files.len().div_ceil(readers).max(1)).map(|files| scope.spawn(|| read_files(files))).collect();
        for (part, part_programs, part_errors) in
            readers.into_iter().map(|reader| reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        {
            merger.add_profile(part);
            programs.merge(part_programs);
            errors.extend(part_errors);
        }
    });
    diagnostics.extend(programs.diagnose_mixture());
    let mut loaded = merger.finish();
    loaded.findings = stridescope_rules::evaluate_rules(&loaded);
    (loaded, errors)
}

#[derive(Args)]
pub struct ViewArguments {
    /// Show only the files whose path contains this text; can be repeated
    #[arg(long, value_name = "TEXT")]
    pub file: Vec<String>,
    /// Show only the functions whose name contains this text; can be repeated
    #[arg(long, value_name = "TEXT")]
    pub function: Vec<String>,
    /// Replace a directory at the start of source paths; can be repeated
    #[arg(long, value_name = "OLD=NEW", value_parser = parse_remapping)]
    pub remap: Vec<(String, String)>,
    /// Omit the text of source lines
    #[arg(long)]
    pub no_source: bool,
}

fn parse_remapping(text: &str) -> Result<(String, String), &'static str> {
    let (old, new) = text
        .split_once('=')
        .filter(|(old, _)| !old.is_empty())
        .ok_or("expected OLD=NEW, such as /build/app=/home/me/app")?;
    Ok((old.to_owned(), new.to_owned()))
}

/// Applies `--remap`, `--file` and `--function`. No file of this machine is read.
/// Returns whether the filters left any row.
pub fn apply_view(profile: &mut Profile, view: &ViewArguments) -> bool {
    let remap = |path: &str| {
        view.remap.iter().fold(path.to_owned(), |path, (old, new)| remap_path(&path, old, new).unwrap_or(path))
    };
    let is_filtered = !view.file.is_empty() || !view.function.is_empty();
    let contains_any = |name: Option<&str>, parts: &[String]| {
        parts.is_empty() || parts.iter().any(|part| name.is_some_and(|name| name.contains(part)))
    };
    if is_filtered {
        profile.retain_locations(|location: &Location| {
            let file = location.file.as_deref();
            (contains_any(file, &view.file) || contains_any(file.map(remap).as_deref(), &view.file))
                && contains_any(location.function.as_deref(), &view.function)
        });
        let files: std::collections::BTreeSet<_> =
            profile.iter_locations().filter_map(|location| location.file.clone()).collect();
        profile.sources.retain(|(file, _), _| files.contains(file));
        let diagnostic = SelectionDiagnostic::Filtered { files: view.file.clone(), functions: view.function.clone() };
        profile.diagnostics.insert(0, diagnostic.into());
    }
    view.remap.iter().for_each(|(old, new)| profile.remap_paths(old, new));
    let has_function = profile.unfiltered.as_ref().is_some_and(|unfiltered| !unfiltered.selected_functions.is_empty());
    !is_filtered || has_function || profile.iter_locations().next().is_some()
}
