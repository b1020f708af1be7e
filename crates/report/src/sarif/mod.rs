//! The findings as SARIF 2.1.0, for editors and code review, with every property that GitHub's code scanning requires.

mod model;

use std::io::{self, Write};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustc_hash::FxHashMap;
use stridescope_profile::{Coverage, Finding, Location, Profile, RuleDescription, Severity, get_file_name};

use self::model::{AnalysisResult, Level, Message, Notification};
use crate::coverage::{describe_coverage, describe_gap};
use crate::diagnostic::render_diagnostic;
use crate::json::{CoverageRow, write_json};

const SCHEMA_URI: &str = "https://json.schemastore.org/sarif-2.1.0.json";
const URI_ESCAPES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

/// The log, its runs, the run, and its results.
const RESULT_DEPTH: usize = 4;

/// GitHub rejects a whole file if one result has no artifact.
const UNKNOWN_ARTIFACT: &str = "unknown-location";

/// GitHub ignores `suppressions` and would open an alert, so accepted findings are in `results` only with
/// `keeps_accepted`. Otherwise they are in the run's `properties`.
pub fn write_log(
    out: &mut dyn Write,
    profile: &Profile,
    rules: &[RuleDescription],
    is_accepted: &dyn Fn(&Finding) -> bool,
    keeps_accepted: bool,
) -> io::Result<()> {
    let coverage = profile.compute_coverage();
    let mut results = Vec::new();
    let mut accepted_results = Vec::new();
    for (finding, fingerprint) in profile.findings.iter().zip(compute_fingerprints(profile)) {
        let is_accepted = is_accepted(finding);
        let list = if is_accepted && !keeps_accepted { &mut accepted_results } else { &mut results };
        list.push(build_result(profile, finding, fingerprint, is_accepted));
    }
    let driver = model::ToolComponent {
        name: "stridescope",
        version: env!("CARGO_PKG_VERSION"),
        rules: rules.iter().map(build_rule).collect(),
    };
    let run = model::Run {
        tool: model::Tool { driver },
        invocations: [build_invocation(profile, &coverage)],
        column_kind: "unicodeCodePoints",
        properties: model::RunProperties { coverage: CoverageRow::from(&coverage), accepted_results },
        results,
    };
    write_json(out, &model::Log { schema: SCHEMA_URI, version: "2.1.0", runs: [run] }, RESULT_DEPTH)
}

fn build_rule(rule: &RuleDescription) -> model::ReportingDescriptor {
    let RuleDescription { name, meaning, before, after, .. } = *rule;
    let help =
        format!("{meaning}\n\nBefore:\n\n    {}\n\nAfter:\n\n    {}\n", before.join("\n    "), after.join("\n    "));
    model::ReportingDescriptor {
        id: name,
        short_description: Message { text: meaning.to_owned() },
        full_description: Message { text: meaning.to_owned() },
        help: model::MultiformatMessage { text: help.clone(), markdown: help },
        properties: model::RuleProperties { tags: ["performance"] },
    }
}

/// An empty `results` with `executionSuccessful` would read as a clean run.
fn build_invocation(profile: &Profile, coverage: &Coverage) -> model::Invocation {
    let build_notification = |level, text: String| Notification { level, message: build_message(&text) };
    let gap = coverage.find_gap();
    let mut notifications = Vec::new();
    notifications.extend(
        gap.map(|gap| build_notification(Level::Error, format!("Findings can be missing: {}.", describe_gap(gap)))),
    );
    notifications.extend(describe_coverage(coverage).map(|text| build_notification(Level::Note, format!("{text}."))));
    notifications.extend(
        profile.diagnostics.iter().map(|diagnostic| build_notification(Level::Note, render_diagnostic(diagnostic))),
    );
    model::Invocation { execution_successful: gap.is_none(), tool_execution_notifications: notifications }
}

/// In a message, brackets would make a link and braces a placeholder.
fn build_message(text: &str) -> Message {
    Message {
        text: text.replace('\\', "\\\\").replace('[', "\\[").replace(']', "\\]").replace('{', "{{").replace('}', "}}"),
    }
}

/// One for each finding. It depends on the line's text, so that it survives edits above the line and another build directory.
fn compute_fingerprints(profile: &Profile) -> Vec<String> {
    let mut by_location: Vec<_> = profile.findings.iter().enumerate().collect();
    // Equal lines are numbered in source order, as the order of findings changes from run to run.
    by_location.sort_by_key(|(_, finding)| (&finding.location, &finding.cause));
    let mut occurrence_counts = FxHashMap::<_, u32>::default();
    let mut fingerprints = vec![String::new(); by_location.len()];
    for (index, Finding { location, rule, .. }) in by_location {
        let mut checksum = flate2::Crc::new();
        for part in [
            Some(rule.get_name()),
            get_artifact(location).map(get_file_name),
            location.function.as_deref(),
            profile.get_source_text(location),
        ] {
            checksum.update(part.unwrap_or_default().trim().as_bytes());
            checksum.update(b"\n");
        }
        let occurrence = occurrence_counts.entry(checksum.sum()).or_default();
        *occurrence += 1;
        fingerprints[index] = format!("{:08x}:{occurrence}", checksum.sum());
    }
    fingerprints
}

fn get_artifact(location: &Location) -> Option<&str> {
    [location.file.as_deref(), location.get_module_path()].into_iter().flatten().find(|path| !path.is_empty())
}

/// GitHub requires a region, so a finding without a source line is at the start of its artifact.
fn build_location<'a>(profile: &Profile, location: &'a Location) -> model::Location<'a> {
    let path = get_artifact(location).unwrap_or(UNKNOWN_ARTIFACT);
    let uri =
        format!("{}{}", if path.starts_with('/') { "file://" } else { "" }, utf8_percent_encode(path, URI_ESCAPES));
    let line = location.line.filter(|&line| line > 0 && location.file.is_some());
    let end_column = 1 + profile.get_source_text(location).map_or(0, |text| text.chars().count());
    let start_line = line.unwrap_or(1);
    let region = model::Region { start_line, start_column: 1, end_line: start_line, end_column };
    let build_logical_location = |name| [model::LogicalLocation { fully_qualified_name: name, kind: "function" }];
    model::Location {
        physical_location: model::PhysicalLocation { artifact_location: model::ArtifactLocation { uri }, region },
        message: line
            .is_none()
            .then(|| build_message(&format!("The source line is not known: {}.", location.format_short_name()))),
        logical_locations: location.function.as_deref().map(build_logical_location),
    }
}

fn build_result<'a>(
    profile: &Profile,
    finding: &'a Finding,
    fingerprint: String,
    is_accepted: bool,
) -> AnalysisResult<'a> {
    AnalysisResult {
        rule_id: finding.rule.get_name(),
        level: if finding.severity == Severity::Low { Level::Note } else { Level::Warning },
        message: build_message(&format!("{} {}", finding.message, finding.advice)),
        locations: [build_location(profile, &finding.location)],
        partial_fingerprints: model::PartialFingerprints { primary_location_line_hash: fingerprint },
        suppressions: Vec::from_iter(is_accepted.then_some(model::Suppression { kind: "external" })),
        properties: model::ResultProperties {
            severity: finding.severity.get_name(),
            estimated_savings_seconds: finding.seconds,
            cause: finding.cause.to_string(),
        },
    }
}
