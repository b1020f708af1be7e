//! One page that works offline. It embeds the profile as JSON, which a script renders into text nodes.

mod escape;
mod figures;
mod heat_maps;
mod tables;

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;
use stridescope_profile::diff::Diff;
use stridescope_profile::tables::{Dimension, FAULTS, View};
use stridescope_profile::units::{self, UnitTable};
use stridescope_profile::{Finding, LineAmounts, Profile, RuleDescription, Savings, SavingsModel, run_concurrently};

use self::escape::{escape_html, write_script_json};
use self::figures::{Figures, build_figures};
use self::heat_maps::{HeatMap, build_heat_maps};
use self::tables::Tables;
use crate::coverage::describe_coverage;
use crate::json::{RunRow, list_runs};
use crate::summary;
use crate::terminal::{Terminal, escape_controls};

const STYLE: &str = include_str!("page.css");
const SCRIPTS: [&str; 9] = [
    include_str!("format.js"),
    include_str!("base.js"),
    include_str!("table.js"),
    include_str!("figures.js"),
    include_str!("source.js"),
    include_str!("findings.js"),
    include_str!("heat_maps.js"),
    include_str!("views.js"),
    include_str!("main.js"),
];

const MAX_CAUSES: usize = 100;
const MAX_FINDINGS_PER_CAUSE: usize = 12;

/// For the text that a browser without scripts shows.
const NOSCRIPT_TERMINAL: Terminal = Terminal { width: 100, max_table_width: usize::MAX, has_color: false };

/// The `data` of the scripts.
#[derive(Serialize)]
struct PageData<'a, Content> {
    units: UnitTable,
    headline: Option<String>,
    runs: Vec<RunRow<'a>>,
    metrics: Vec<PageMetric<'a>>,
    #[serde(flatten)]
    content: Content,
    #[serde(flatten)]
    tables: Tables,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename = "report", rename_all = "camelCase")]
struct ReportContent<'a> {
    coverage: Option<String>,
    rank_overview: Option<String>,
    rules: BTreeMap<&'static str, PageRule>,
    cause_count: usize,
    causes: Vec<PageCause>,
    heat_maps: Vec<HeatMap<'a>>,
    #[serde(flatten)]
    figures: Figures<'a>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename = "diff")]
struct DiffContent {
    caveats: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PageMetric<'a> {
    name: String,
    unit: &'static str,
    total: f64,
    /// The condition on the `faults` table that gives the metric's rows.
    fault_filter: Option<FaultFilter<'a>>,
}

#[derive(Serialize)]
struct FaultFilter<'a> {
    kind: Option<&'a str>,
}

#[derive(Serialize)]
struct PageRule {
    meaning: &'static str,
    before: &'static [&'static str],
    after: &'static [&'static str],
    figure: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PageCause {
    savings_seconds: Option<f64>,
    finding_count: usize,
    /// Indices into the `findings` table.
    finding_indices: Vec<usize>,
}

pub fn write_report(
    out: &mut dyn Write,
    profile: &Profile,
    by: &[Dimension],
    rules: &[RuleDescription],
) -> io::Result<()> {
    let summarize = || {
        let layout = summary::Layout { terminal: NOSCRIPT_TERMINAL, max_causes: 20, max_lines: 30, by: &[] };
        let mut text = Vec::new();
        summary::write_summary(&mut text, profile, &layout)?;
        let amounts = profile.sum_by_line();
        io::Result::Ok((text, build_heat_maps(profile, &amounts), amounts))
    };
    let (summarized, (tables, figures)) =
        run_concurrently(summarize, || (encode_tables(profile, by), build_figures(profile)));
    let (text, heat_maps, amounts) = summarized?;
    let mut tables = tables?;
    tables.add_source_lines(profile, &amounts)?;
    let coverage = profile.compute_coverage();
    let causes = profile.group_findings_by_cause();
    let model = SavingsModel::new(profile);
    let content = ReportContent {
        coverage: describe_coverage(&coverage),
        rank_overview: summary::describe_ranks(profile),
        rules: rules.iter().map(|rule| (rule.name, PageRule::from(rule))).collect(),
        cause_count: causes.len(),
        causes: causes.iter().take(MAX_CAUSES).map(|findings| build_cause(profile, &model, findings)).collect(),
        heat_maps,
        figures,
    };
    let data = PageData {
        units: units::UNIT_TABLE,
        headline: summary::compose_headline(profile, &coverage, &causes),
        runs: list_runs(profile),
        metrics: list_metrics(&amounts),
        content,
        tables,
    };
    write_document(out, profile, &data, &text)
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff, includes_source: bool) -> io::Result<()> {
    let mut tables = Tables::default();
    diff.build_tables().iter().try_for_each(|(name, table)| tables.add_table(name, table))?;
    let empty_profile = Profile::default();
    let source_profile = if includes_source { diff.new } else { &empty_profile };
    let amounts = source_profile.sum_by_line();
    tables.add_source_lines(source_profile, &amounts)?;
    let data = PageData {
        units: units::UNIT_TABLE,
        headline: Some(crate::diff::compose_headline(diff)),
        runs: [diff.old, diff.new].iter().filter_map(|profile| profile.runs.first()).map(RunRow::from).collect(),
        metrics: list_metrics(&amounts),
        content: DiffContent { caveats: crate::diff::list_caveats(diff) },
        tables,
    };
    let mut text = Vec::new();
    crate::diff::write_diff(&mut text, diff, NOSCRIPT_TERMINAL)?;
    write_document(out, diff.new, &data, &text)
}

fn encode_tables(profile: &Profile, by: &[Dimension]) -> serde_json::Result<Tables> {
    // The totals by region link to the faults of one region.
    let mut faults_by = by.to_vec();
    faults_by.extend(profile.faults.iter().any(|row| row.context.region.is_some()).then_some(Dimension::Region));
    let mut tables = Tables::default();
    for view in View::list_reported() {
        tables.add_table(view.name, &profile.build_table(view, if *view == FAULTS { &faults_by } else { by }))?;
    }
    Ok(tables)
}

fn list_metrics<'a>(amounts: &LineAmounts<'a>) -> Vec<PageMetric<'a>> {
    let metrics = amounts.metrics.iter().map(|&(metric, total)| PageMetric {
        name: metric.format_name(),
        unit: metric.unit.get_name(),
        total,
        fault_filter: metric.counts_faults().then(|| FaultFilter { kind: metric.get_fault_kind() }),
    });
    metrics.collect()
}

fn build_cause(profile: &Profile, model: &SavingsModel, findings: &[&Finding]) -> PageCause {
    let indices = findings.iter().filter_map(|&finding| profile.findings.element_offset(finding));
    PageCause {
        savings_seconds: model.sum_savings(findings).map(Savings::get_shown_seconds),
        finding_count: findings.len(),
        finding_indices: indices.take(MAX_FINDINGS_PER_CAUSE).collect(),
    }
}

fn write_document(
    out: &mut dyn Write,
    profile: &Profile,
    data: &impl Serialize,
    noscript_text: &[u8],
) -> io::Result<()> {
    let command = profile.runs.first().map_or(String::new(), |run| escape_controls(&run.command));
    write!(
        out,
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n<link rel=\"icon\" href=\"data:,\">\n\
         <title>stridescope: {}</title>\n<style>\n{STYLE}</style>\n<body>\n<noscript><pre>{}</pre></noscript>\n\
         <script type=\"application/json\" id=\"data\">",
        escape_html(&command),
        escape_html(&String::from_utf8_lossy(noscript_text)),
    )?;
    write_script_json(out, data)?;
    writeln!(out, "</script>\n<script>\n\"use strict\";\n{}</script>\n</html>", SCRIPTS.join("\n"))
}

impl From<&RuleDescription> for PageRule {
    fn from(rule: &RuleDescription) -> Self {
        Self {
            meaning: rule.meaning,
            before: rule.before,
            after: rule.after,
            figure: rule.figure.map(|figure| figure.get_name()),
        }
    }
}
