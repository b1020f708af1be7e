//! `stridescope segvprof`: the script's options, which follow Perl's Getopt::Long.

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use stridescope_import::Options;
use stridescope_import::segvprof::{Report, View};
use stridescope_profile::Run;
use stridescope_profile::tables::Dimension;
use stridescope_report::{escape_controls, html, render_diagnostic};

use crate::import::with_progress_bar;
use crate::output::write_output;
use crate::{EXIT_BAD_INPUT, print_message};

const USAGE: &str = "Usage: stridescope segvprof -e EXECUTABLE [OPTIONS] FILE...";

const HELP: &str = "
Reports Cluster OpenMP fault profiles, binary (.gmon) or ASCII, by region and line.

Options take one dash or two, and may be abbreviated. The switches have --no forms.
  --executable FILE  The program that ran
  --threshold N      Hide rows with a count below N [default: 50]
  --pc               One row for each instruction, instead of each line
  --procs            Split every row by process
  --fullpath         Show full source paths
  --no-html          Do not write SEGVprof_EXECUTABLE.html
  --usage, --help, --doc, --version

Example:
  stridescope segvprof -e app --procs app_*.gmon";

const OPTIONS: [&str; 10] =
    ["executable", "threshold", "pc", "procs", "fullpath", "html", "usage", "help", "doc", "version"];
const SWITCHES: [&str; 4] = ["pc", "procs", "fullpath", "html"];

pub fn run_segvprof(words: &[OsString]) -> Result<ExitCode> {
    let mut options = Options::default();
    let mut view = View::default();
    let mut words = words.iter();
    let mut writes_html = true;
    let mut out = BufWriter::with_capacity(1 << 16, io::stdout().lock());
    while let Some(word) = words.next() {
        let ([b'-', b'-', option @ ..] | [b'-', option @ ..], true) = (word.as_bytes(), word != "-") else {
            options.paths.push(word.into());
            continue;
        };
        if option.is_empty() {
            options.paths.extend(words.by_ref().map(Into::into));
            break;
        }
        let mut parts = option.splitn(2, |&byte| byte == b'=').map(std::ffi::OsStr::from_bytes);
        let (name, is_enabled) = find_option(&parts.next().unwrap_or_default().to_string_lossy())?;
        let mut take_value = || {
            parts
                .next()
                .or_else(|| words.next().map(|word| &**word))
                .with_context(|| format!("--{name} needs a value. {USAGE}"))
        };
        match name {
            "executable" => options.executable = Some(take_value()?.into()),
            "threshold" => {
                let text = take_value()?.to_string_lossy();
                ensure!(
                    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()),
                    "--threshold takes digits, not {text:?}"
                );
                view.threshold = text.parse().unwrap_or(u64::MAX);
            }
            "pc" => view.is_by_pc = is_enabled,
            "procs" => view.is_by_process = is_enabled,
            "html" => writes_html = is_enabled,
            "fullpath" => view.has_full_paths = is_enabled,
            _ => {
                let text = match name {
                    "version" => format!("segvprof version 1.1 (stridescope {})", env!("CARGO_PKG_VERSION")),
                    "usage" => USAGE.to_owned(),
                    _ => format!("{USAGE}\n{HELP}"),
                };
                let _ = writeln!(out, "{text}");
                return Ok(ExitCode::SUCCESS);
            }
        }
    }
    ensure!(
        options.executable.is_some() && !options.paths.is_empty(),
        "an executable and at least one profile are needed. {USAGE}"
    );
    let report = with_progress_bar(&options.progress, || Report::read(&options))?;
    if let Err(error) = report.write_text(&mut out, &view, &escape_controls).and_then(|()| out.flush())
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        return Err(error).context("cannot write standard output");
    }
    match (writes_html && !report.is_empty()).then(|| write_page(&report, &view, &options)) {
        Some(Ok(name)) => {
            drop(writeln!(out, "\n*****  Open ./{} file to view more detailed results *****\n", escape_controls(&name)))
        }
        // The text report is still valid without it, as in a directory that cannot be written.
        Some(Err(error)) => print_message(format_args!("{error:#}")),
        None => {}
    }
    report.diagnostics.iter().map(render_diagnostic).for_each(print_message);
    report.errors.iter().for_each(print_message);
    Ok(if report.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(EXIT_BAD_INPUT) })
}

/// Returns the file's name, which is the script's.
fn write_page(report: &Report, view: &View, options: &Options) -> Result<String> {
    let executable = options.executable.as_deref().unwrap_or("".as_ref()).to_string_lossy();
    let mut profile = report.build_profile(view);
    let name = format!("SEGVprof_{}.html", executable.replace(['.', '/'], "_"));
    profile.runs.push(Run {
        command: format!("segvprof -e {executable}"),
        is_imported: true,
        is_exact: true,
        ..Run::default()
    });
    let by = [view.is_by_process.then_some(Dimension::Process), view.is_by_pc.then_some(Dimension::Pc)];
    write_output(Some(name.as_ref()), |out, _| {
        html::write_report(
            out,
            &profile,
            &Vec::from_iter(by.into_iter().flatten()),
            &stridescope_rules::describe_rules(),
        )
    })?;
    Ok(name)
}

/// The option of which `given` is a prefix, and whether it is enabled.
fn find_option(prefix: &str) -> Result<(&'static str, bool)> {
    let negated = SWITCHES
        .iter()
        .flat_map(|&name| [format!("no{name}"), format!("no-{name}")].map(|spelling| (spelling, (name, false))));
    let spellings = OPTIONS.iter().map(|&name| (name.to_owned(), (name, true))).chain(negated);
    let mut found: Vec<_> =
        spellings.filter(|(spelling, _)| spelling.starts_with(prefix)).map(|(_, option)| option).collect();
    found.dedup();
    // The script has no `--html`, so `-h` means its help.
    found.retain(|&(name, _)| name != "html" || prefix != "h");
    match found[..] {
        [option] => Ok(option),
        [] => bail!("unknown option -{prefix}. {USAGE}"),
        _ => bail!("the option -{prefix} is ambiguous. {USAGE}"),
    }
}
