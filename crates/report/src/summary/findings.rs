//! The headline, and the findings by cause.

use std::collections::BTreeSet;
use std::io::{self, Write};

use rustc_hash::FxHashSet;
use stridescope_profile::units::{format_percent, format_plural, format_seconds};
use stridescope_profile::{Coverage, Finding, Profile, RankList, RuleId, Savings, SavingsModel};

use super::Layout;
use super::cells::format_location;
use crate::coverage::{describe_gap, get_scope_options};
use crate::terminal::{escape_controls, truncate_end, write_paragraph};

const MAX_OTHER_LINES: usize = 8;

/// Savings whose wall time is less than this fraction of their sum are those of several threads or ranks.
const MIN_SERIAL_FRACTION: f64 = 0.95;

pub fn write_section(out: &mut dyn Write, profile: &Profile, coverage: &Coverage, layout: &Layout) -> io::Result<()> {
    let causes = profile.group_findings_by_cause();
    let Some(headline) = compose_headline(profile, coverage, &causes) else { return Ok(()) };
    let model = SavingsModel::new(profile);
    writeln!(out)?;
    write_paragraph(out, "", &headline, layout.terminal.width)?;
    for (number, findings) in (1..).zip(&causes).take(layout.max_causes) {
        let savings = model.sum_savings(findings).map_or(String::new(), |savings| {
            format!("  savings: {} (est.)", format_seconds(savings.get_shown_seconds()))
        });
        let first = findings[0];
        let title = format!("{number}. {}  {}", first.rule.get_name(), format_location(&first.location));
        // Only the function, which follows the line number, may be cut.
        let min_title_width = title.chars().count() + 3
            - first
                .location
                .line
                .and(first.location.function.as_deref())
                .map_or(0, |function| function.chars().count());
        let title_width = layout.terminal.width.saturating_sub(savings.len());
        writeln!(
            out,
            "\n{}",
            layout.terminal.format_bold(
                format!(
                    "{:title_width$}{savings}",
                    truncate_end(&escape_controls(&title), title_width.max(min_title_width))
                )
                .trim_end()
            )
        )?;
        write_cause(out, profile, findings, layout.terminal.width)?;
    }
    match causes.len().saturating_sub(layout.max_causes) {
        0 => Ok(()),
        hidden_count => {
            writeln!(out, "\nNot shown: {}.", format_plural(hidden_count as u64, "smaller finding", "smaller findings"))
        }
    }
}

/// `None` for a profile that has nothing for the rules to evaluate.
pub fn compose_headline(profile: &Profile, coverage: &Coverage, causes: &[Vec<&Finding>]) -> Option<String> {
    let Some(first) = causes.first().map(|findings| findings[0]) else { return explain_no_findings(profile, coverage) };
    let model = SavingsModel::new(profile);
    let savings = model.sum_savings(&causes.concat()).map(|savings| describe_savings(savings, model.run_seconds));
    let start = match first.location.is_nameless() && savings.is_none() {
        true => "Start at the first finding.".to_owned(),
        false => format!("Start at {}.", first.location.format_short_name()),
    };
    let caveat = coverage.find_gap().map(|gap| format!("Findings can be missing: {}.", describe_gap(gap)));
    Some([savings, Some(start), caveat].into_iter().flatten().collect::<Vec<_>>().join(" "))
}

fn describe_savings(savings: Savings, run_seconds: Option<f64>) -> String {
    let saved_time = format_seconds(savings.get_shown_seconds());
    let is_parallel = savings.get_shown_seconds() < MIN_SERIAL_FRACTION * savings.summed_seconds;
    match (run_seconds.filter(|_| is_parallel).map(format_seconds), savings.thread_fraction.map(format_percent)) {
        (Some(run), Some(fraction)) => {
            format!("Estimated savings: {saved_time} of the run's {run} ({fraction} of its threads' time).")
        }
        (Some(run), None) => format!("Estimated savings: {saved_time} of the run's {run}."),
        (None, Some(fraction)) => format!("Estimated savings: {saved_time} ({fraction} of the CPU time)."),
        (None, None) => format!("Estimated savings: {saved_time}."),
    }
}

/// "No findings" is only for a whole run, of which enough was analysed.
fn explain_no_findings(profile: &Profile, coverage: &Coverage) -> Option<String> {
    if let Some(count @ 1..) = profile.unfiltered.as_ref().map(|unfiltered| unfiltered.finding_count) {
        return Some(format!("The filter hides the run's {}.", format_plural(count as u64, "finding", "findings")));
    }
    if let Some(gap) = coverage.find_gap() {
        return Some(format!("Inconclusive: {}. No rule fired on what was measured.", describe_gap(gap)));
    }
    if let Some(options) = coverage.scope.map(get_scope_options) {
        return Some(format!("No rule fired in the measured part of the run. The rest was excluded ({options})."));
    }
    if let Some(missing_ranks) = count_missing_ranks(profile) {
        let ranks = format_plural(missing_ranks as u64, "rank", "ranks");
        return Some(format!("No rule fired in the ranks that were read. The job has {ranks}."));
    }
    let text = if !profile.transfers.is_empty() || !profile.kernels.is_empty() {
        "No findings: no source line wastes a significant fraction of the transfers or the time."
    } else if !profile.mappings.is_empty()
        || profile.streams.is_empty()
            && (!profile.counters.is_empty() || profile.time.is_empty() && !profile.faults.is_empty())
    {
        return None;
    } else if profile.streams.is_empty() {
        "No memory accesses were recorded."
    } else if profile.streams.iter().all(|stream| stream.warps.requests > 0) {
        "No findings: the frequent accesses are coalesced."
    } else {
        "No findings: no hot source line has poor cache line utilization, false or true sharing, or redundant page faults."
    };
    Some(text.to_owned())
}

/// The ranks that were to be profiled and are not in the profile, if there are any.
fn count_missing_ranks(profile: &Profile) -> Option<usize> {
    let profiled: RankList = profile.runs.iter().find_map(|run| run.rank.profiled.as_ref())?.parse().ok()?;
    profiled.len().checked_sub(profile.count_ranks()).filter(|&count| count > 0)
}

fn write_cause(out: &mut dyn Write, profile: &Profile, findings: &[&Finding], width: usize) -> io::Result<()> {
    let first = findings[0];
    if let Some((line, source)) = first.location.line.zip(profile.get_source_text(&first.location)) {
        writeln!(out, "{}", truncate_end(&format!("{line:>7} | {}", escape_controls(source.trim())), width))?;
    }
    write_paragraph(out, "   Evidence  ", &first.message, width)?;
    let mut seen = FxHashSet::from_iter([first.location.format_short_name()]);
    let mut others: Vec<_> = findings
        .iter()
        .map(|finding| finding.location.format_short_name())
        .filter(|name| seen.insert(name.clone()))
        .collect();
    if others.len() > MAX_OTHER_LINES {
        let omitted_count = others.split_off(MAX_OTHER_LINES).len();
        others.push(format!("and {omitted_count} more"));
    }
    if !others.is_empty() {
        write_paragraph(out, "   Also at   ", &others.join(", "), width)?;
    }
    let rules: BTreeSet<_> = findings
        .iter()
        .map(|finding| &finding.rule)
        .filter(|&rule| *rule != first.rule)
        .map(RuleId::get_name)
        .collect();
    if !rules.is_empty() {
        write_paragraph(out, "   Also      ", &Vec::from_iter(rules).join(", "), width)?;
    }
    if let Some(callers) = &first.callers {
        write_paragraph(out, "   Called by ", callers, width)?;
    }
    write_paragraph(out, "   Try       ", &first.advice, width)
}
