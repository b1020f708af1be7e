//! The commands that need the `capture` feature, and so x86-64 Linux.

pub mod arguments;
pub mod demo;
pub mod doctor;
pub mod flags;
mod gpu;
mod hardware;
mod rank;
mod raw_file;
pub mod run;
pub mod workload;

use std::ffi::OsString;
use std::process::ExitCode;

use stridescope_capture::{Error, Options};

use crate::command_line::{mask_credentials, quote_shell_word};
use crate::run_metadata::create_run;

const EXIT_NOT_EXECUTABLE: u8 = 126;
const EXIT_NOT_FOUND: u8 = 127;

/// The default options for profiling `program` on this machine.
fn create_options(program: OsString, arguments: Vec<OsString>) -> Options {
    let words: Vec<_> =
        std::iter::once(&program).chain(&arguments).map(|word| quote_shell_word(&word.to_string_lossy())).collect();
    let mut run = create_run(mask_credentials(&words.join(" ")));
    hardware::add_hardware(&mut run);
    Options { program, arguments, run, ..Options::default() }
}

/// The exit code that a shell would give, if `error` says that the program could not be started.
pub fn get_launch_exit_code(error: &anyhow::Error) -> Option<ExitCode> {
    match error.downcast_ref()? {
        Error::NotFound { .. } => Some(EXIT_NOT_FOUND.into()),
        Error::NotExecutable { .. } => Some(EXIT_NOT_EXECUTABLE.into()),
        _ => None,
    }
}
