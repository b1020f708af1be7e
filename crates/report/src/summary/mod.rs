//! The terminal summary: a headline, the hottest loops, the findings, and the diagnostics.

mod cells;
mod counters;
mod faults;
mod findings;
mod functions;
mod hot_lines;
mod lanes;
mod loops;
mod offload;
mod ranks;
mod warps;

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, Write};

use stridescope_profile::diagnostic::{CounterDiagnostic, RecordingDiagnostic};
use stridescope_profile::tables::Dimension;
use stridescope_profile::units::{format_percent, format_plural, format_seconds};
use stridescope_profile::{Coverage, Diagnostic, Gap, Profile, Run, TraceCounts};

pub(crate) use self::cells::{format_function, format_location, format_pattern};
pub(crate) use self::findings::compose_headline;
pub(crate) use self::ranks::describe_ranks;
use crate::coverage::write_coverage;
use crate::diagnostic::render_diagnostic;
use crate::terminal::{Terminal, escape_controls, truncate_end, write_paragraph};

/// The kernel tears a large process down after its last timer sample, which is no gap in the counts.
const MIN_EXACT_FRACTION: f64 = 0.9;

const MAX_NEGLIGIBLE_COUNT: f64 = 100.0;
const MAX_NEGLIGIBLE_FRACTION: f64 = 0.01;

pub struct Layout<'a> {
    pub terminal: Terminal,
    pub max_causes: usize,
    pub max_lines: usize,
    pub by: &'a [Dimension],
}

/// How a run ended.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum RunStatus {
    Checkpoint,
    Imported { is_partial: bool },
    Exited { exit_code: i32 },
    Killed { signal: i32 },
}

pub fn write_summary(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let coverage = profile.compute_coverage();
    write_header(out, profile, &coverage, layout.terminal.width)?;
    write_coverage(out, &coverage, layout.terminal.width)?;
    let has_loops = loops::write_section(out, profile, layout)?;
    findings::write_section(out, profile, &coverage, layout)?;
    ranks::write_section(out, profile, layout)?;
    offload::write_section(out, profile, layout)?;
    warps::write_section(out, profile, layout)?;
    functions::write_section(out, profile, layout)?;
    hot_lines::write_section(out, profile, layout, has_loops)?;
    counters::write_section(out, profile, layout)?;
    lanes::write_section(out, profile, layout)?;
    faults::write_section(out, profile, layout)?;
    let diagnostics: Vec<_> =
        profile.diagnostics.iter().filter(|diagnostic| !is_negligible(diagnostic, profile)).collect();
    if !diagnostics.is_empty() {
        writeln!(out, "\nNot measured")?;
    }
    diagnostics
        .into_iter()
        .try_for_each(|diagnostic| write_paragraph(out, "  - ", &render_diagnostic(diagnostic), layout.terminal.width))
}

/// Whether it reports so few lost samples that no figure of the summary changes. The `notes` table keeps it.
fn is_negligible(diagnostic: &Diagnostic, profile: &Profile) -> bool {
    use CounterDiagnostic::{FaultsBeyondLimits, FaultsOutsideAffinity, LostFaultSamples};
    let is_few = |count: u64, total: f64| count as f64 <= (MAX_NEGLIGIBLE_FRACTION * total).max(MAX_NEGLIGIBLE_COUNT);
    match *diagnostic.resolve_equivalent() {
        Diagnostic::Counter(
            LostFaultSamples { count } | FaultsBeyondLimits { count } | FaultsOutsideAffinity { count },
        ) => is_few(count, profile.faults.iter().map(|row| row.count as f64).sum()),
        // One lost event makes an exact count or a list of transfers wrong.
        Diagnostic::Recording(RecordingDiagnostic::DroppedEvents { count }) => {
            is_few(count, profile.time.iter().map(|row| row.samples as f64).sum())
                && profile.runs.iter().all(|run| !run.is_exact)
                && profile.transfers.is_empty()
                && profile.kernels.is_empty()
        }
        _ => false,
    }
}

fn write_header(out: &mut dyn Write, profile: &Profile, coverage: &Coverage, width: usize) -> io::Result<()> {
    let Some(run) = profile.runs.first() else { return Ok(()) };
    let status = match (profile.runs.len(), run.rank.number) {
        (1, None) => RunStatus::from(run).to_string(),
        (1, Some(rank)) => format!("rank {rank}, {}", RunStatus::from(run)),
        (runs, _) if runs == profile.count_ranks() => format!("{runs} ranks"),
        (runs, _) => format!("{runs} runs"),
    };
    let status = format!(
        "({status}, {} wall time)",
        format_seconds(profile.runs.iter().map(|run| run.wall_seconds).fold(0.0, f64::max))
    );
    writeln!(
        out,
        "stridescope: {}  {status}",
        truncate_end(&escape_controls(&run.command), width.saturating_sub(status.len() + 15))
    )?;
    write_trace_counts(out, &profile.traces, width)?;
    let sum_counts = |count: fn(&Run) -> u32| profile.runs.iter().map(|run| u64::from(count(run))).sum();
    let cpu_seconds = profile.sum_cpu_seconds();
    if sum_counts(|run| run.processes) == 0 || cpu_seconds <= 0.0 {
        return Ok(());
    }
    let seconds_with_lines: f64 =
        profile.time.iter().filter(|time| time.location.line.is_some()).map(|time| time.cpu_seconds).sum();
    let text = format!(
        "{}, {}, {} of CPU time ({} with source lines). {}",
        format_plural(sum_counts(|run| run.processes), "process", "processes"),
        format_plural(sum_counts(|run| run.threads), "thread", "threads"),
        format_seconds(cpu_seconds),
        format_percent(seconds_with_lines.abs() / cpu_seconds),
        describe_method(profile, coverage),
    );
    write_paragraph(out, "", &text, width)
}

fn describe_method(profile: &Profile, coverage: &Coverage) -> &'static str {
    let is_complete = matches!(coverage.early_end, None | Some(Gap::Failed { .. }))
        && !coverage.has_unmeasured_accesses
        && coverage.get_analysed_fraction().is_none_or(|fraction| fraction >= MIN_EXACT_FRACTION)
        && profile.streams.iter().all(|stream| stream.is_exact);
    match profile.runs.iter().all(|run| run.is_exact) {
        true if is_complete => "Every access counted.",
        true => "Counted under --exact, with gaps.",
        false => "Sampled.",
    }
}

fn write_trace_counts(out: &mut dyn Write, traces: &[TraceCounts], width: usize) -> io::Result<()> {
    if traces.is_empty() {
        return Ok(());
    }
    let threads: BTreeSet<_> =
        traces.iter().filter_map(|trace| Some((trace.context.process, trace.context.thread?))).collect();
    let sum_counts =
        |count: fn(&TraceCounts) -> Option<u64>| traces.iter().filter_map(count).reduce(u64::saturating_add);
    let counts = [
        (Some(threads.len() as u64).filter(|&count| count > 0), "thread", "threads"),
        (sum_counts(|trace| Some(trace.records)), "record", "records"),
        (sum_counts(|trace| trace.instructions), "instruction", "instructions"),
        (sum_counts(|trace| Some(trace.loads)), "load", "loads"),
        (sum_counts(|trace| Some(trace.stores)), "store", "stores"),
    ];
    let counts: Vec<_> = counts
        .into_iter()
        .filter_map(|(count, singular, plural_form)| Some(format_plural(count?, singular, plural_form)))
        .collect();
    let formats: BTreeSet<_> = traces.iter().map(|trace| &*trace.format).collect();
    write_paragraph(out, "", &format!("{}: {}.", Vec::from_iter(formats).join(", "), counts.join(", ")), width)
}

impl From<&Run> for RunStatus {
    fn from(run: &Run) -> Self {
        match (run.exit_code, run.signal) {
            _ if run.is_imported => Self::Imported { is_partial: run.is_partial },
            (Some(exit_code), _) => Self::Exited { exit_code },
            (_, Some(signal)) => Self::Killed { signal },
            _ => Self::Checkpoint,
        }
    }
}

impl fmt::Display for RunStatus {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Checkpoint => out.write_str("checkpoint"),
            Self::Imported { is_partial } => out.write_str(if *is_partial { "partial" } else { "complete" }),
            Self::Exited { exit_code } => write!(out, "exit {exit_code}"),
            Self::Killed { signal } => write!(out, "killed by signal {signal}"),
        }
    }
}
