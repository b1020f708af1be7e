//! Two profiles compared, as text.

use std::io::{self, Write};

use stridescope_profile::diff::{Change, Diff, ScopeChange, Status, TimeChange, Trend};
use stridescope_profile::units::{format_plural, format_seconds};
use stridescope_profile::{Profile, SavingsModel};

use crate::coverage::{describe_coverage, describe_gap};
use crate::summary::{format_function, format_location};
use crate::terminal::{Terminal, escape_controls, truncate_end, write_columns, write_paragraph};

const MAX_FINDINGS: usize = 20;
const MAX_LINES_PER_METRIC: usize = 8;

pub fn compose_headline(diff: &Diff) -> String {
    let count_findings = |status| diff.findings.iter().filter(|change| change.status == status).count() as u64;
    let findings = format!(
        "{}, {} fixed, {} unchanged.",
        format_plural(count_findings(Status::New), "new finding", "new findings"),
        count_findings(Status::Fixed),
        count_findings(Status::Unchanged)
    );
    let describe_total = |prefix: &str, total: &Change| {
        let [old, new] = [total.old, total.new].map(|amount| total.metric.unit.format_amount(amount));
        let trend = if total.trend == Trend::Noise { "within the noise" } else { total.trend.get_name() };
        (total.trend != Trend::Unknown).then(|| format!("{prefix} changed from {old} to {new}: {trend}."))
    };
    let wall_time = diff.wall_time.as_ref().and_then(|total| describe_total("Wall time", total));
    let first_total = diff.totals.first().and_then(|total| describe_total(&format!("Total {}", total.name), total));
    [wall_time, Some(findings), first_total].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

/// How much of each run was analysed, and what makes the two hard to compare.
pub fn list_caveats(diff: &Diff) -> Vec<String> {
    let Some((old, new)) = diff.old.runs.first().zip(diff.new.runs.first()) else { return Vec::new() };
    let caveats = [
        (old.is_exact != new.is_exact, "Only one of the runs was exact, so their times cannot be compared."),
        (old.processor != new.processor, "The runs were on different processors."),
        (
            (old.processes, old.threads) != (new.processes, new.threads),
            "The runs had different numbers of processes or threads.",
        ),
        (diff.is_new_incomplete, "The new run failed or ended early, so a finding that it lacks may not be fixed."),
        (diff.old.count_ranks() != diff.new.count_ranks(), "The profiles have different numbers of ranks."),
        (old.is_partial || new.is_partial, "One of the profiles covers only part of its run."),
    ];
    let mut caveats: Vec<_> = caveats.into_iter().filter(|caveat| caveat.0).map(|caveat| caveat.1.to_owned()).collect();
    for (name, coverage) in [("old", &diff.old_coverage), ("new", &diff.new_coverage)] {
        caveats.extend(describe_coverage(coverage).map(|text| format!("In the {name} run, {text}.")));
        caveats.extend(
            coverage
                .find_gap()
                .map(|gap| format!("Findings can be missing from the {name} run: {}.", describe_gap(gap))),
        );
    }
    caveats
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff, terminal: Terminal) -> io::Result<()> {
    let format_command = |profile: &Profile| {
        profile
            .runs
            .first()
            .map_or(String::new(), |run| truncate_end(&escape_controls(&run.command), terminal.width - 5))
    };
    writeln!(out, "old: {}\nnew: {}\n", format_command(diff.old), format_command(diff.new))?;
    write_paragraph(out, "", &[vec![compose_headline(diff)], list_caveats(diff)].concat().join(" "), terminal.width)?;
    let [old_model, new_model] = [diff.old, diff.new].map(SavingsModel::new);
    for changes in diff.findings.chunk_by(|a, b| a.status == b.status) {
        let title = match changes[0].status {
            Status::New => "New",
            Status::Fixed => "Fixed",
            Status::Unchanged => "Unchanged",
            Status::Unknown => "Not measured in the new run",
            Status::Borderline => "Near a rule's threshold, on a source line that measures the same in both runs",
        };
        writeln!(out, "\n{}", terminal.format_bold(title))?;
        for change in changes.iter().take(MAX_FINDINGS) {
            let estimates: Vec<_> =
                [(&old_model, change.old), (&new_model, change.is_in_new.then_some(change.finding))]
                    .into_iter()
                    .filter_map(|(model, finding)| {
                        Some(format_seconds(model.sum_savings(&[finding?])?.get_shown_seconds()))
                    })
                    .collect();
            let savings = if estimates.is_empty() {
                String::new()
            } else {
                format!(", savings: {} (est.)", estimates.join(" -> "))
            };
            write_paragraph(
                out,
                &format!("  {}  ", change.finding.rule.get_name()),
                &(format_location(&change.finding.location) + &savings),
                terminal.width,
            )?;
            if change.status == Status::New {
                write_paragraph(out, "     Evidence  ", &change.finding.message, terminal.width)?;
                write_paragraph(out, "     Try       ", &change.finding.advice, terminal.width)?;
            }
        }
        if changes.len() > MAX_FINDINGS {
            writeln!(out, "  and {} more", changes.len() - MAX_FINDINGS)?;
        }
    }
    write_scopes(out, ("Loops", "loop"), &diff.loops, terminal)?;
    write_scopes(out, ("Functions", "function"), &diff.functions, terminal)?;
    let mut rows = vec![["old", "new", "trend", "metric", "source line"].map(str::to_owned).to_vec()];
    for total in diff.wall_time.iter().chain(&diff.totals) {
        rows.push(format_change(total, total.name.clone(), "all".to_owned()));
        let lines: Vec<_> = diff.lines.iter().filter(|line| line.metric == total.metric).collect();
        for line in lines.iter().take(MAX_LINES_PER_METRIC) {
            let old_line_suffix = format_move(line.old_line, line.location.line);
            rows.push(format_change(line, String::new(), line.location.format_short_name() + &old_line_suffix));
        }
        if lines.len() > MAX_LINES_PER_METRIC {
            rows.push(
                ["", "", "", "", &format!("and {} more", lines.len() - MAX_LINES_PER_METRIC)]
                    .map(str::to_owned)
                    .to_vec(),
            );
        }
    }
    writeln!(out, "\n{}", terminal.format_bold("Totals, and the source lines that changed beyond the noise"))?;
    write_columns(out, terminal.max_table_width, "  ", &rows, |column| column < 2)
}

/// `title` and `heading` name the kind of scope.
fn write_scopes(
    out: &mut dyn Write,
    (title, heading): (&str, &str),
    changes: &[ScopeChange],
    terminal: Terminal,
) -> io::Result<()> {
    let mut changes: Vec<_> =
        changes.iter().filter(|change| change.own.is_significant() || change.total.is_significant()).collect();
    if changes.is_empty() {
        return Ok(());
    }
    changes.sort_by_key(|change| !change.own.is_significant());
    let format_times = |change: TimeChange| {
        let [old, new] = [change.old, change.new].map(|time| time.map_or("-".to_owned(), format_seconds));
        [old, new, change.trend.get_name().to_owned()]
    };
    let mut rows =
        vec![["old self", "new self", "trend", "old total", "new total", "trend", heading].map(str::to_owned).to_vec()];
    for change in changes.iter().take(MAX_LINES_PER_METRIC) {
        rows.push([&format_times(change.own)[..], &format_times(change.total), &[format_scope(change)]].concat());
    }
    writeln!(out, "\n{}", terminal.format_bold(&format!("{title} whose CPU time changed beyond the noise")))?;
    write_columns(out, terminal.max_table_width, "  ", &rows, |column| [0, 1, 3, 4].contains(&column))?;
    match changes.len().saturating_sub(MAX_LINES_PER_METRIC) {
        0 => Ok(()),
        hidden_count => writeln!(out, "  and {hidden_count} more"),
    }
}

fn format_scope(change: &ScopeChange) -> String {
    match change.source_loop {
        Some(source_loop) => {
            source_loop.get_short_name().to_owned() + &format_move(change.old_line, change.location.line)
        }
        None => format_function(change.location),
    }
}

fn format_move(old_line: Option<u32>, line: Option<u32>) -> String {
    old_line.filter(|&old| Some(old) != line).map_or(String::new(), |old| format!(" (was {old})"))
}

fn format_change(change: &Change, metric: String, location: String) -> Vec<String> {
    let format_amount = |amount: f64| {
        if amount == 0.0 && change.trend == Trend::Unknown {
            "-".to_owned()
        } else {
            change.metric.unit.format_amount(amount)
        }
    };
    vec![format_amount(change.old), format_amount(change.new), change.trend.get_name().to_owned(), metric, location]
}
