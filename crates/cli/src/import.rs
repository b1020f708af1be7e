//! `stridescope import`.

use std::io::IsTerminal;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use stridescope_import::{ImportResult, Options, Progress};
use stridescope_profile::{Merger, Profile, Run};

use crate::command_line::quote_shell_word;
use crate::completion::complete_profile;
use crate::destination::Destination;
use crate::run_metadata::create_run;
use crate::user_code::CodeArguments;
use crate::{EXIT_BAD_INPUT, print_message};

/// How often the bar is drawn. An import that takes less shows none.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(300);

#[derive(Args)]
pub struct ImportArguments {
    /// Where to write the profile [default: FILE.stridescope in this directory, numbered if that exists]
    #[arg(short, long, value_name = "PROFILE")]
    pub output: Option<PathBuf>,
    /// Under a launcher, import only this rank's shard of the files; -o then names a directory
    #[arg(long)]
    pub shard: bool,
    /// The program that was traced, for source lines
    #[arg(short, long)]
    pub executable: Option<PathBuf>,
    /// The address of the executable's first page [default: from the trace]
    #[arg(long, value_name = "HEX", requires = "executable", value_parser = parse_address)]
    pub load_address: Option<u64>,
    #[command(flatten)]
    pub code: CodeArguments,
    /// Files, directories, or - for standard input
    #[arg(value_name = "FILE", required = true)]
    pub files: Vec<PathBuf>,
}

fn parse_address(text: &str) -> Result<u64, &'static str> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).map_err(|_| "expected an address such as 0x555555554000")
}

pub fn run_import(arguments: ImportArguments) -> Result<ExitCode> {
    ensure!(
        !arguments.shard || arguments.files.iter().all(|file| file != "-"),
        "--shard cannot partition standard input"
    );
    let destination = Destination::new(arguments.output.as_deref(), &arguments.files[0], arguments.shard)?;
    let options = Options {
        paths: arguments.files,
        executable: arguments.executable,
        load_address: arguments.load_address,
        user_code: arguments.code.resolve_user_code()?,
        shard: destination.shard,
        progress: Progress::default(),
    };
    let files: Vec<_> = options.paths.iter().map(|path| quote_shell_word(&path.to_string_lossy())).collect();
    let run = create_run(format!("import {}", files.join(" ")));
    let started = Instant::now();
    let mut result = with_progress_bar(&options.progress, || stridescope_import::import_files(&options))?;
    let run = Run {
        wall_seconds: started.elapsed().as_secs_f64(),
        is_exact: true,
        is_imported: true,
        is_partial: result.is_partial(),
        ..run
    };
    let saved = destination.save_profile(&combine_profiles(&mut result, run));
    result.errors.iter().for_each(print_message);
    saved.map(|()| if result.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(EXIT_BAD_INPUT) })
}

/// `run` describes the inputs that are not raw recordings.
fn combine_profiles(result: &mut ImportResult, run: Run) -> Profile {
    let mut imported = std::mem::take(&mut result.profile);
    let mut profiles = std::mem::take(&mut result.recordings);
    if result.has_only_recordings {
        profiles[0].diagnostics.splice(..0, imported.diagnostics);
    } else {
        imported.runs.push(run);
        profiles.push(imported);
    }
    let profiles: Vec<_> = profiles.into_iter().map(complete_profile).collect();
    <[Profile; 1]>::try_from(profiles).map_or_else(merge_profiles, |[profile]| profile)
}

fn merge_profiles(profiles: Vec<Profile>) -> Profile {
    let mut merger = Merger::default();
    profiles.into_iter().for_each(|profile| merger.add_profile(profile));
    let mut profile = merger.finish();
    profile.findings = stridescope_rules::evaluate_rules(&profile);
    profile
}

pub fn with_progress_bar<T>(progress: &Progress, task: impl FnOnce() -> T) -> T {
    if !std::io::stderr().is_terminal() {
        return task();
    }
    let (done_sender, done_receiver) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let bar = ProgressBar::no_length();
            while done_receiver.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let total = progress.total_bytes.load(Relaxed);
                let template = if total == 0 {
                    "Reading {bytes}"
                } else {
                    "Reading {wide_bar} {bytes} of {total_bytes}, {eta} left"
                };
                bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
                bar.set_length(total);
                bar.set_position(progress.read_bytes.load(Relaxed));
            }
            bar.finish_and_clear();
        });
        let result = task();
        drop(done_sender);
        result
    })
}
