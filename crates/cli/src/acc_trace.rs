//! `stridescope acc-trace`.

use std::io::{self, BufWriter};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use stridescope_import::{Options, acc_trace};
use stridescope_report::{escape_controls, render_diagnostic};

use crate::{EXIT_BAD_INPUT, print_message};

#[derive(Args)]
pub struct AccTraceArguments {
    /// Show only this variable, under any of its names, and regions and kernels
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub variable: Option<String>,
    /// Logs, which are read as one, or - for standard input
    #[arg(value_name = "FILE", default_value = "-")]
    pub files: Vec<PathBuf>,
}

pub fn run_acc_trace(arguments: AccTraceArguments) -> Result<ExitCode> {
    let options = Options { paths: arguments.files, ..Options::default() };
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    let result = acc_trace::write_transcript(&options, arguments.variable.as_deref(), &mut out, &escape_controls)?;
    match result.write_result {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(ExitCode::SUCCESS),
        written => written.context("cannot write standard output")?,
    }
    result.diagnostics.iter().map(render_diagnostic).for_each(print_message);
    result.errors.iter().for_each(print_message);
    if !result.errors.is_empty() {
        return Ok(ExitCode::from(EXIT_BAD_INPUT));
    }
    if let Some(variable) = arguments.variable {
        ensure!(result.has_variable, "the log has no variable {variable:?}");
    }
    Ok(ExitCode::SUCCESS)
}
