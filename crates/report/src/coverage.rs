//! Describes how much of a run was analysed, and why findings can be missing.

use std::io::{self, Write};

use stridescope_profile::diagnostic::Scope;
use stridescope_profile::units::{format_percent, format_plural};
use stridescope_profile::{Coverage, Gap};

use crate::terminal::write_paragraph;

/// A smaller fraction of the CPU time is omitted from the description.
const MIN_DESCRIBED_FRACTION: f64 = 0.03;

/// The analysed fraction and a breakdown of the rest, with no full stop. `None` without CPU time.
pub fn describe_coverage(coverage: &Coverage) -> Option<String> {
    let mut text = format!("{} of the CPU time was analysed", format_fraction(coverage.get_analysed_fraction()?));
    if let Some(scope) = coverage.scope {
        text += &format!(" in the measured part of the run ({})", get_scope_options(scope));
    }
    let timed_only = match coverage.has_unmeasured_accesses {
        true => "is on source lines whose accesses were not measured",
        false => "was analysed for time only, as no access was recorded on its source lines",
    };
    for (seconds, reason) in [
        (coverage.unsampled_seconds, "had no timer sample"),
        (coverage.generated_code_seconds, "is in generated code"),
        (coverage.timed_only_seconds, timed_only),
    ] {
        if seconds >= MIN_DESCRIBED_FRACTION * coverage.cpu_seconds {
            text += &format!("; {} {reason}", format_percent(seconds / coverage.cpu_seconds));
        }
    }
    Some(text)
}

pub(crate) fn write_coverage(out: &mut dyn Write, coverage: &Coverage, width: usize) -> io::Result<()> {
    describe_coverage(coverage).map_or(Ok(()), |text| write_paragraph(out, "", &format!("{text}."), width))
}

/// A clause, with no full stop.
pub fn describe_gap(gap: Gap) -> String {
    match gap {
        Gap::Unmeasured => "the program was not measured, as the profile's notes explain".into(),
        Gap::Killed { signal } => format!("the program was killed by signal {signal}"),
        Gap::Checkpoint => "the profile is a checkpoint of a program that was still running".into(),
        Gap::CorruptInput => "an input was truncated, corrupt or unreadable".into(),
        Gap::Failed { exit_code } => format!("the program failed with exit code {exit_code}"),
        Gap::ShortRun { samples, min_samples } => format!(
            "the run had {}, and {min_samples} are needed without --exact",
            format_plural(samples, "timer sample", "timer samples")
        ),
        Gap::LowCoverage { fraction, min_fraction } => format!(
            "the analysed fraction of the CPU time is {}, below the minimum of {}",
            format_fraction(fraction),
            format_percent(min_fraction)
        ),
    }
}

pub(crate) fn get_scope_options(scope: Scope) -> &'static str {
    match scope {
        Scope::TimeWindow => "--delay, --duration",
        Scope::AfterDelay => "--delay",
        Scope::Region => "--only-region",
    }
}

/// Rounded down, so that a fraction below the minimum never reads as equal to it.
fn format_fraction(fraction: f64) -> String {
    format_percent((fraction * 100.0 + 1e-6).floor() / 100.0)
}
