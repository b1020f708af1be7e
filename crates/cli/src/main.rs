//! The `stridescope` command: arguments, messages and exit codes.

mod acc_trace;
mod arguments;
mod command_line;
mod completion;
mod destination;
mod fail_on;
mod gs_patterns;
mod import;
mod job_directory;
mod launcher;
#[cfg(feature = "capture")]
mod live;
mod manual;
mod merge;
mod output;
mod profiles;
mod program_identity;
mod report;
mod run_metadata;
mod segvprof;
mod user_code;

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use stridescope_report::escape_controls;

use self::arguments::{Arguments, Command};

const EXIT_CHECK_FAILED: u8 = 1;
const EXIT_BAD_INPUT: u8 = 2;

/// If `ulimit -s` leaves the main thread less than the first size, it switches to a stack of the second.
const MIN_STACK_BYTES: usize = 2 << 20;
const STACK_BYTES: usize = 4 << 20;

fn main() -> ExitCode {
    // Not a second thread: `run` forks, and changes the environment and the signal mask, as the only thread.
    stacker::maybe_grow(MIN_STACK_BYTES, STACK_BYTES, run_command)
}

fn run_command() -> ExitCode {
    let command = Arguments::parse().command;
    // A write past `ulimit -f` must fail with a message. A profiled program must inherit the original disposition.
    if !command.starts_program() {
        // SAFETY: ignoring a signal has no preconditions.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    }
    let result = match command {
        Command::Report(arguments) => report::run_report(&arguments),
        Command::Diff(arguments) => report::run_diff(&arguments),
        Command::Explain(arguments) => report::run_explain(arguments.rule),
        Command::Merge(arguments) => merge::run_merge(&arguments),
        Command::Import(arguments) => import::run_import(arguments),
        Command::GsPatterns(arguments) => Ok(gs_patterns::run_gs_patterns(&arguments.words)),
        Command::Segvprof(arguments) => segvprof::run_segvprof(&arguments.words),
        Command::AccTrace(arguments) => acc_trace::run_acc_trace(arguments),
        Command::Completions { shell } => manual::print_completions(shell),
        Command::Manual { directory } => manual::write_manual_pages(&directory),
        #[cfg(feature = "capture")]
        Command::Run(arguments) => live::run::run_program(arguments),
        #[cfg(feature = "capture")]
        Command::Flags(arguments) => live::flags::print_flags(&arguments),
        #[cfg(feature = "capture")]
        Command::Doctor => live::doctor::run_doctor(),
        #[cfg(feature = "capture")]
        Command::Demo(arguments) => live::demo::run_demo(arguments),
        #[cfg(feature = "capture")]
        Command::Workload { rounds } => Ok(live::workload::run_workload(rounds)),
        #[cfg(not(feature = "capture"))]
        Command::Run(_) => Err(anyhow::anyhow!(
            "run, demo, doctor and flags need the `capture` feature, which this build lacks; \
             use a default build on x86-64 Linux"
        )),
    };
    result.unwrap_or_else(|error| {
        print_message(format_args!("{error:#}"));
        #[cfg(feature = "capture")]
        if let Some(exit_code) = live::get_launch_exit_code(&error) {
            return exit_code;
        }
        ExitCode::from(EXIT_BAD_INPUT)
    })
}

/// Writes one line to standard error, which may be closed.
fn print_message(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "stridescope: {}", escape_controls(&message.to_string()));
}
