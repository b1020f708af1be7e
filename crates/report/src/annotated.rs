//! The source, with each line's fraction of each metric beside it and its findings under it.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use stridescope_profile::units::format_percent;
use stridescope_profile::{AccessKey, Finding, Metric, Name, Pattern, Profile};

use crate::coverage::write_coverage;
use crate::summary::format_pattern;
use crate::terminal::{TAB_REPLACEMENT, Terminal, escape_controls, truncate_end, truncate_middle, write_paragraph};

const CONTEXT_LINES: u32 = 3;
const MAX_METRICS: usize = 4;
const MIN_FRACTION: f64 = 0.005;

/// A pattern with a smaller fraction of its source line's bytes is not shown.
const MIN_PATTERN_FRACTION: f64 = 0.1;
const MAX_PATTERN_WIDTH: usize = 26;
const MAX_TEXT_WIDTH: usize = 130;
const MAX_HEADING_WIDTH: usize = 14;

/// The widths of the columns before the line number.
struct Columns {
    metric_widths: Vec<usize>,
    /// 0 if there is no such column.
    pattern_width: usize,
}

#[derive(Default)]
struct Line<'a> {
    fractions: [f64; MAX_METRICS],
    /// The bytes of each access pattern.
    patterns: BTreeMap<String, f64>,
    findings: Vec<&'a Finding>,
}

pub fn write_source(out: &mut dyn Write, profile: &Profile, terminal: Terminal) -> io::Result<()> {
    let mut amounts = profile.sum_by_line();
    let mut files = BTreeMap::<&Name, BTreeMap<u32, Line>>::new();
    // A few page faults, as any start-up has, are not worth a column.
    let is_shown = |&index: &usize| {
        let (metric, total) = amounts.metrics[index];
        index == 0 || !metric.is_within_noise(total)
    };
    let shown_indices: Vec<_> = (0..amounts.metrics.len()).filter(is_shown).take(MAX_METRICS).collect();
    amounts.metrics = shown_indices.iter().map(|&index| amounts.metrics[index]).collect();
    for (location, line_amounts) in &amounts.lines {
        let Some((file, number)) = location.file.as_ref().zip(location.line) else { continue };
        let fractions = &mut files.entry(file).or_default().entry(number).or_default().fractions;
        fractions
            .iter_mut()
            .zip(shown_indices.iter().map(|&index| line_amounts[index]))
            .zip(&amounts.metrics)
            .for_each(|((fraction, amount), (_, total))| *fraction += amount / total);
    }
    for (key, totals) in profile.summarize::<AccessKey>(&[]) {
        if let Some((file, number)) = key.location.file.as_ref().zip(key.location.line)
            && key.pattern != Pattern::Uniform
        {
            let patterns = &mut files.entry(file).or_default().entry(number).or_default().patterns;
            *patterns.entry(format_pattern(&key)).or_default() += totals.bytes.max(totals.accesses) as f64;
        }
    }
    for finding in &profile.findings {
        if let Some((file, number)) = finding.location.file.as_ref().zip(finding.location.line) {
            files.entry(file).or_default().entry(number).or_default().findings.push(finding);
        }
    }
    write_coverage(out, &profile.compute_coverage(), terminal.width)?;
    if files.is_empty() {
        return writeln!(out, "No row of the profile has a source line.");
    }
    let describe_total =
        |(metric, total): &(Metric, f64)| format!("{}: {}", metric.format_name(), metric.unit.format_amount(*total));
    let totals: Vec<_> = amounts.metrics.iter().map(describe_total).collect();
    if !totals.is_empty() {
        write_paragraph(out, "", &format!("Percentages are of these totals. {}.", totals.join("; ")), terminal.width)?;
    }
    let headings = amounts.metrics.iter().map(|&(metric, _)| <(String, String)>::from(format_heading(metric)));
    let (upper_headings, lower_headings): (Vec<String>, Vec<String>) = headings.unzip();
    let get_width =
        |(upper, lower): (&String, &String)| upper.chars().count().max(lower.chars().count()).max("100%".len());
    let mut files = Vec::from_iter(files);
    let sum_first_metric = |lines: &BTreeMap<u32, Line>| lines.values().map(|line| line.fractions[0]).sum::<f64>();
    files.sort_by(|a, b| sum_first_metric(&b.1).total_cmp(&sum_first_metric(&a.1)));
    let mut shown_count = 0;
    for (file, lines) in &files {
        let is_significant =
            |line: &Line| !line.findings.is_empty() || line.fractions.iter().any(|&fraction| fraction >= MIN_FRACTION);
        let significant = lines.iter().filter(|(_, line)| is_significant(line)).map(|(&number, _)| number);
        let numbers: BTreeSet<_> = significant
            .flat_map(|number| number.saturating_sub(CONTEXT_LINES)..=number.saturating_add(CONTEXT_LINES))
            .collect();
        let pattern_width = numbers.iter().filter_map(|number| Some(lines.get(number)?.format_patterns().len())).max();
        let columns = Columns {
            metric_widths: upper_headings.iter().zip(&lower_headings).map(get_width).collect(),
            pattern_width: pattern_width.filter(|&width| width > 0).map_or(0, |width| width.max("pattern".len())),
        };
        if !numbers.is_empty() {
            writeln!(
                out,
                "\n{}",
                terminal.format_bold(&truncate_middle(&escape_controls(file), terminal.max_table_width))
            )?;
            writeln!(out, "{}{:>6}", columns.format_gutter(&upper_headings, "access"), "source")?;
            writeln!(out, "{}{:>6}", columns.format_gutter(&lower_headings, "pattern"), "line")?;
        }
        let mut previous_number = None;
        for number in numbers {
            let line = lines.get(&number);
            let text = profile.sources.get(&((*file).clone(), number));
            if line.is_none() && text.is_none() {
                continue;
            }
            if previous_number.replace(number).is_some_and(|previous_number| previous_number + 1 < number) {
                writeln!(out)?;
            }
            shown_count += usize::from(line.is_some());
            write_line(out, (number, text), line, &columns, terminal)?;
        }
    }
    match files.iter().map(|(_, lines)| lines.len()).sum::<usize>() - shown_count {
        0 => Ok(()),
        hidden_count => {
            writeln!(out, "\nNot shown: {hidden_count} more, each under 0.5%. Filter with --file or --function.")
        }
    }
}

impl Line<'_> {
    /// The most bytes first.
    fn format_patterns(&self) -> String {
        let min_bytes = MIN_PATTERN_FRACTION * self.patterns.values().sum::<f64>();
        let mut patterns: Vec<_> = self.patterns.iter().filter(|&(_, &bytes)| bytes >= min_bytes).collect();
        patterns.sort_by(|left, right| right.1.total_cmp(left.1));
        let names: Vec<_> = patterns.into_iter().map(|(name, _)| name.as_str()).collect();
        truncate_end(&names.join("; "), MAX_PATTERN_WIDTH)
    }
}

impl Columns {
    fn format_gutter(&self, cells: &[String], pattern: &str) -> String {
        let gutter: String =
            cells.iter().zip(&self.metric_widths).map(|(cell, &width)| format!("{cell:>width$}  ")).collect();
        match self.pattern_width {
            0 => gutter,
            width => format!("{gutter}{pattern:width$}"),
        }
    }
}

/// A metric's name on two rows, which keeps its column narrow.
fn format_heading(metric: Metric) -> [String; 2] {
    let name = escape_controls(&metric.format_name());
    let (start, last_word) = name.rsplit_once(' ').unwrap_or(("", &name));
    [start, last_word].map(|text| truncate_middle(text, MAX_HEADING_WIDTH))
}

fn write_line(
    out: &mut dyn Write,
    (number, text): (u32, Option<&String>),
    line: Option<&Line>,
    columns: &Columns,
    terminal: Terminal,
) -> io::Result<()> {
    let format_cell = |fraction: f64| if fraction > 0.0 { format_percent(fraction) } else { String::new() };
    let cells = line.map_or([0.0; MAX_METRICS], |line| line.fractions).map(format_cell);
    let gutter = columns.format_gutter(&cells, &line.map(Line::format_patterns).unwrap_or_default());
    let text = text.map_or("(the profile does not have this source line's text)".to_owned(), |text| {
        escape_controls(&text.replace('\t', TAB_REPLACEMENT))
    });
    let row = truncate_end(
        format!("{gutter}{number:>6} | {text}").trim_end(),
        terminal.max_table_width.min(gutter.len() + MAX_TEXT_WIDTH),
    );
    let findings = line.map_or(&[][..], |line| &line.findings);
    writeln!(out, "{}", if findings.is_empty() { row } else { terminal.format_bold(&row) })?;
    let label = format!("{:1$}^ ", "", gutter.len().min(terminal.width / 4) + 7);
    findings.iter().try_for_each(|finding| {
        write_paragraph(out, &label, &format!("{}: {}", finding.rule.get_name(), finding.advice), terminal.width)
    })
}
