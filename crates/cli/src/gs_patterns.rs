//! `stridescope gs-patterns`: the original's arguments, messages and exit codes.

use std::ffi::OsString;
use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

use stridescope_import::gs_patterns::{self, Config};
use stridescope_import::{Error, Options};
use stridescope_report::escape_controls;

use crate::EXIT_BAD_INPUT;
use crate::import::with_progress_bar;

const EXIT_DATA_ERROR: u8 = 1;
const EXIT_FILE_ERROR: u8 = 255;

pub fn run_gs_patterns(arguments: &[OsString]) -> ExitCode {
    if arguments.len() < 2 {
        print_labelled(
            "Usage:",
            "stridescope gs-patterns TRACE BINARY, or stridescope gs-patterns TRACE -nv [-ow] [-v]",
        );
        print_labelled("ERROR:", "<GSError> Invalid program arguments");
        return ExitCode::from(EXIT_DATA_ERROR);
    }
    ExitCode::from(extract_patterns(arguments).unwrap_or_else(|error| {
        let is_file_error = matches!(error, Error::Unreadable { .. } | Error::Unwritable { .. });
        print_labelled(if is_file_error { "ERROR: <GSFileError>" } else { "ERROR: <GSDataError>" }, error);
        if is_file_error { EXIT_FILE_ERROR } else { EXIT_DATA_ERROR }
    }))
}

fn extract_patterns(arguments: &[OsString]) -> Result<u8, Error> {
    let has_flag = |flag| arguments.iter().any(|word| word == flag);
    let file = std::env::var_os("GSNV_CONFIG_FILE").filter(|path| has_flag("-nv") && !path.is_empty());
    let mut config = file.map(|path| Config::read(path.as_ref())).transpose()?.unwrap_or_default();
    config.is_one_warp |= has_flag("-ow");
    config.log_level = if has_flag("-v") { 1 } else { config.log_level };
    config.warnings.iter().for_each(|warning| print_labelled("WARNING:", warning));

    let mut out = std::io::stdout();
    for (key, value) in config.settings.iter().filter(|_| config.log_level > 0) {
        let _ = writeln!(out, "CONFIG: name: {key} value: {}", escape_controls(value));
    }
    let options = Options {
        paths: vec![(&arguments[0]).into()],
        executable: (!has_flag("-nv")).then(|| (&arguments[1]).into()),
        ..Options::default()
    };
    let result = with_progress_bar(&options.progress, || gs_patterns::extract_patterns(&options, &config, &mut out))?;
    for error in &result.errors {
        print_labelled(
            "WARNING:",
            format_args!(
                "{error}{}",
                if matches!(error, Error::Corrupt { .. }) { "; the result is partial" } else { "" }
            ),
        );
    }
    Ok(if result.errors.is_empty() { 0 } else { EXIT_BAD_INPUT })
}

fn print_labelled(label: &str, message: impl Display) {
    let _ = writeln!(std::io::stderr(), "{label} {}", escape_controls(&message.to_string()));
}
