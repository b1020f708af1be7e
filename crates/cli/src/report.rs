//! `stridescope report`, `diff` and `explain`.

mod arguments;
mod tau;

use std::io::{self, IsTerminal, Write};
use std::mem::ManuallyDrop;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use stridescope_profile::diff::Diff;
use stridescope_profile::tables::{ACCESS, View};
use stridescope_profile::{Profile, RuleDescription, run_concurrently};
use stridescope_report::{
    Terminal, annotated, csv, diff, explain, folded, html, json, pprof, sarif, spatter, summary, text_table,
};
use stridescope_rules::describe_rules;

pub use self::arguments::{DiffArguments, ExplainArguments, ReportArguments};
use self::arguments::{DiffFormat, Format};
use crate::fail_on::FailOnCheck;
use crate::output::write_output;
use crate::print_message;
use crate::profiles::{apply_view, load_profiles};

const NO_MATCH: &str = "no measured line matches --file and --function, whose text is case-sensitive";

pub fn run_report(arguments: &ReportArguments) -> Result<ExitCode> {
    let format = arguments.format;
    let output = arguments.output.as_deref();
    let has_tables = [Format::Text, Format::Json, Format::Csv].contains(&format);
    ensure!(has_tables || arguments.table.is_none(), "--table applies only to --format text, json and csv");
    ensure!(
        has_tables || [Format::Html, Format::Folded].contains(&format) || arguments.by.is_empty(),
        "--by applies only to --format text, html, json, csv and folded"
    );
    ensure!(
        format == Format::Spatter || arguments.pattern_length.is_none(),
        "--pattern-length applies only to --format spatter"
    );
    ensure!(format == Format::Sarif || !arguments.keep_accepted, "--keep-accepted applies only to --format sarif");
    ensure!(
        format != Format::Pprof || output.is_some() || !io::stdout().is_terminal(),
        "--format pprof is binary; name a file with -o"
    );
    let fail_on_check = FailOnCheck::new(&arguments.fail_on_check)?;
    // Freeing a large profile would take a tenth of the time.
    let mut loaded = ManuallyDrop::new(load_profiles(&arguments.profiles, None)?);
    let profile = &mut loaded.profile;
    ensure!(apply_view(profile, &arguments.view), NO_MATCH);
    // SARIF has no source text, and needs the comments that accept findings.
    let sources = (arguments.view.no_source && format != Format::Sarif).then(|| std::mem::take(&mut profile.sources));
    match format {
        Format::Tau => tau::write_tau_files(output, profile)?,
        _ => write_output(output, |out, terminal| write_report(out, terminal, profile, &fail_on_check, arguments))?,
    }
    profile.sources.extend(sources.into_iter().flatten());
    Ok(loaded.get_exit_code(fail_on_check.check_profile(&loaded.profile)))
}

fn write_report(
    out: &mut dyn Write,
    terminal: Terminal,
    profile: &Profile,
    fail_on_check: &FailOnCheck,
    arguments: &ReportArguments,
) -> io::Result<()> {
    let by = &arguments.by[..];
    match (arguments.format, arguments.table) {
        (Format::Text, None) => summary::write_summary(
            out,
            profile,
            &summary::Layout { terminal, max_causes: usize::MAX, max_lines: 30, by },
        ),
        (Format::Text, Some(name)) => {
            text_table::write_table(out, &profile.build_table(name, by), terminal.max_table_width)
        }
        (Format::Source, _) => annotated::write_source(out, profile, terminal),
        (Format::Html, _) => html::write_report(out, profile, by, &describe_rules()),
        (Format::Json, None) => json::write_report(out, profile, &Vec::from_iter(View::list_reported()), by),
        (Format::Json, Some(name)) => json::write_report(out, profile, &[name], by),
        (Format::Csv, name) => csv::write_table(out, &profile.build_table(name.unwrap_or(&ACCESS), by)),
        (Format::Pprof, _) => pprof::write_profile(out, profile),
        (Format::Folded, _) => {
            if profile.call_times.is_empty() {
                print_message("the profile has no CPU time, so there are no stacks");
            } else if !profile.has_call_stacks() {
                print_message("profiles of format version 1 and imported ones have no whole stacks");
            }
            folded::write_stacks(out, profile, by)
        }
        (Format::Sarif, _) => sarif::write_log(
            out,
            profile,
            &describe_rules(),
            &|finding| fail_on_check.accepts_finding(profile, finding),
            arguments.keep_accepted,
        ),
        (Format::Tau, _) => Ok(()),
        (Format::Spatter, _) => {
            if spatter::write_patterns(out, profile, arguments.pattern_length.map(usize::from))? == 0 {
                print_message("the profile has no irregular or strided accesses, so there are no patterns");
            }
            Ok(())
        }
    }
}

pub fn run_diff(arguments: &DiffArguments) -> Result<ExitCode> {
    let fail_on_check = FailOnCheck::new(&arguments.fail_on_check)?;
    let load_view = |path| {
        load_profiles(std::slice::from_ref(path), None)
            .map(|mut loaded| (apply_view(&mut loaded.profile, &arguments.view), loaded))
    };
    let (old, new) = run_concurrently(|| load_view(&arguments.old), || load_view(&arguments.new));
    let (old_matches, old) = old?;
    let (new_matches, new) = new?;
    ensure!(old_matches || new_matches, NO_MATCH);
    let old = ManuallyDrop::new(old);
    let new = ManuallyDrop::new(new);
    let changes = Diff::new(&old.profile, &new.profile);
    write_output(arguments.output.as_deref(), |out, terminal| match arguments.format {
        DiffFormat::Text => diff::write_diff(out, &changes, terminal),
        DiffFormat::Json => json::write_diff(out, &changes),
        DiffFormat::Html => html::write_diff(out, &changes, !arguments.view.no_source),
    })?;
    Ok(old.get_exit_code(new.get_exit_code(fail_on_check.check_diff(&changes))))
}

pub fn run_explain(rule: Option<RuleDescription>) -> Result<ExitCode> {
    write_output(None, |out, terminal| match rule {
        Some(rule) => explain::write_rule(out, &rule, terminal),
        None => explain::write_rule_list(out, &describe_rules(), terminal),
    })?;
    Ok(ExitCode::SUCCESS)
}
