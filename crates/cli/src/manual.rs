//! Shell completions and manual pages, from the same definitions as `--help`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::arguments::Arguments;
use crate::output::write_output;

pub fn print_completions(shell: Shell) -> Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "stridescope", &mut script);
    write_output(None, |out, _| out.write_all(&script)).map(|()| ExitCode::SUCCESS)
}

pub fn write_manual_pages(directory: &Path) -> Result<ExitCode> {
    let written =
        std::fs::create_dir_all(directory).and_then(|()| clap_mangen::generate_to(Arguments::command(), directory));
    written.with_context(|| format!("cannot write to {}", directory.display())).map(|()| ExitCode::SUCCESS)
}
