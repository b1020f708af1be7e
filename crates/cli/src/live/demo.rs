//! `stridescope demo`: profiles this binary's own hidden workload.

use std::process::ExitCode;

use anyhow::{Context, Result};
use stridescope_capture::Options;
use stridescope_profile::{Profile, get_file_name};
use stridescope_symbols::CONTEXT_LINES;

use super::arguments::CaptureArguments;
use super::run::{profile_program, propagate_exit_status};
use crate::destination::choose_output;

const SOURCE: &str = include_str!("workload.rs");
const ROUNDS: usize = 40;

pub fn run_demo(arguments: CaptureArguments) -> Result<ExitCode> {
    let output = choose_output(arguments.output.as_deref(), "demo".as_ref())?;
    profile_program(&create_workload_options(ROUNDS, arguments.exact)?, output, add_source).map(propagate_exit_status)
}

pub fn create_workload_options(rounds: usize, is_exact: bool) -> Result<Options> {
    let program = std::env::current_exe().context("cannot find the stridescope binary")?.into();
    Ok(Options { is_exact, ..super::create_options(program, vec!["workload".into(), rounds.to_string().into()]) })
}

/// An installed binary has no source tree.
fn add_source(profile: &mut Profile) {
    for location in profile.streams.iter().map(|stream| &stream.location) {
        if let Some((file, line)) =
            location.file.clone().zip(location.line).filter(|(file, _)| get_file_name(file) == "workload.rs")
        {
            let context_lines =
                (1..).zip(SOURCE.lines()).filter(|(number, _): &(u32, _)| number.abs_diff(line) <= CONTEXT_LINES);
            profile.sources.extend(context_lines.map(|(number, text)| ((file.clone(), number), text.to_owned())));
        }
    }
}
