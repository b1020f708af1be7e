//! Selects the output path of a new profile, saves it, and prints its summary.

use std::io::{BufWriter, IsTerminal, Write};
use std::os::fd::AsRawFd;
use std::path::Path;

use crate::command_line::quote_shell_word;
use anyhow::{Result, anyhow};
use stridescope_profile::{Profile, Shard};
use stridescope_report::{escape_controls, render_diagnostic, summary};
use stridescope_store::Output;

use crate::job_directory::{create_rank_output, format_saved_message, get_output_stem};
use crate::launcher::LaunchInfo;
use crate::output::detect_terminal;
use crate::print_message;

/// The file that the user named, or else a new one that is named after `name_source`.
pub fn choose_output(path: Option<&Path>, name_source: &Path) -> Result<Output> {
    Ok(path.map_or_else(|| Output::from_stem(get_output_stem(name_source).as_ref()), Output::from_path)?)
}

/// Where `import` and `merge` save: a file, or under `--shard` this rank's file in a directory.
pub struct Destination {
    output: Output,
    pub shard: Option<Shard>,
}

impl Destination {
    pub fn new(path: Option<&Path>, name_source: &Path, is_sharded: bool) -> Result<Self> {
        Ok(match is_sharded.then(LaunchInfo::detect_shard).transpose()? {
            Some((launch, shard)) => {
                Self { output: create_rank_output(&launch, path, name_source)?, shard: Some(shard) }
            }
            None => Self { output: choose_output(path, name_source)?, shard: None },
        })
    }

    pub fn save_profile(mut self, profile: &Profile) -> Result<()> {
        let Some(shard) = self.shard else { return save_and_summarize(profile, self.output, std::io::stdout()) };
        self.output.write_profile(profile, render_diagnostic).map_err(|error| save_rank_fallback(profile, &error))?;
        if shard.number == 0 {
            let _ = writeln!(
                std::io::stdout(),
                "{}",
                escape_controls(&format_saved_message(&self.output, Some(shard.count as usize)))
            );
        }
        Ok(())
    }
}

/// The summary is written even if the profile cannot be.
pub fn save_and_summarize(
    profile: &Profile,
    mut output: Output,
    stream: impl Write + AsRawFd + IsTerminal,
) -> Result<()> {
    let saved = output
        .write_profile(profile, render_diagnostic)
        .map(|()| output)
        .or_else(|error| save_fallback(profile, &error));
    let layout = summary::Layout { terminal: detect_terminal(&stream), max_causes: 3, max_lines: 8, by: &[] };
    let mut out = BufWriter::new(stream);
    let separator = if profile.runs.iter().any(|run| run.is_imported) { "" } else { "\n" };
    let _ = write!(out, "{separator}").and_then(|()| summary::write_summary(&mut out, profile, &layout));
    let path = escape_controls(&quote_shell_word(&saved?.get_path().to_string_lossy()));
    let _ = writeln!(out, "\nSaved to {path}. For more: stridescope report {path}");
    Ok(())
}

/// Saves a rank's profile elsewhere after a write error, and returns an error that names the new path.
pub fn save_rank_fallback(profile: &Profile, error: &stridescope_store::Error) -> anyhow::Error {
    save_fallback(profile, error).map_or_else(
        |error| error,
        |output| anyhow!("saved to {} on this node instead", quote_shell_word(&output.get_path().to_string_lossy())),
    )
}

/// Saves to the temporary directory, so that a full or deleted output directory does not lose a long run.
fn save_fallback(profile: &Profile, error: &stridescope_store::Error) -> Result<Output> {
    print_message(error);
    let suffix = format!(".{}", stridescope_store::EXTENSION);
    let (_, path) = tempfile::Builder::new().prefix("rescued-").suffix(&suffix).tempfile()?.keep()?;
    let mut output = Output::from_path(&path)?;
    output.write_profile(profile, render_diagnostic).inspect_err(|_| drop(std::fs::remove_file(&path)))?;
    Ok(output)
}
