//! `--fail-on`, and the findings that a user has accepted.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use stridescope_profile::diff::{Diff, Status};
use stridescope_profile::{Coverage, Finding, Gap, Location, Profile, RuleDescription};
use stridescope_report::{describe_coverage, describe_gap};
use stridescope_rules::{describe_rules, find_rule};

use crate::{EXIT_CHECK_FAILED, print_message};

const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_LISTED_MESSAGES: usize = 20;
const ACCEPT_COMMENT: &str = "stridescope: accept";

#[derive(Args)]
pub struct FailOnArguments {
    /// Exit with 1 if one of these rules fired; for diff, only new findings count
    #[arg(long, value_name = "RULES", value_delimiter = ',', value_parser = PossibleValuesParser::new(describe_rules().iter().map(|rule| rule.name).chain(["all"])))]
    pub fail_on: Vec<String>,
    /// Known findings that pass: on each line a rule, then a function, file or file:line
    #[arg(long, value_name = "FILE")]
    pub accept: Option<PathBuf>,
    #[command(flatten)]
    pub coverage: CoverageArguments,
}

#[derive(Args, Clone, Copy)]
pub struct CoverageArguments {
    /// For --fail-on, fail if less of the CPU time was analysed; 0 also passes a run that is too short to sample
    #[arg(long, value_name = "PERCENT", requires = "fail_on", value_parser = parse_percentage, default_value_t = 100.0 * Coverage::DEFAULT_MIN_FRACTION)]
    min_coverage: f64,
    /// For --fail-on, accept a run that failed or was killed, a checkpoint or a truncated input
    #[arg(long, requires = "fail_on")]
    allow_incomplete: bool,
}

fn parse_percentage(text: &str) -> Result<f64, &'static str> {
    let percentage = text.trim_end_matches('%').parse().ok();
    match percentage.filter(|percentage| (0.0..=100.0).contains(percentage)) {
        // As a percentage, 0.8 would disable the check.
        Some(percentage) if percentage == 0.0 || percentage >= 1.0 => Ok(percentage),
        _ => Err("expected 0, or a percentage from 1 to 100 such as 80"),
    }
}

pub struct FailOnCheck {
    rules: Vec<RuleDescription>,
    coverage: CoverageArguments,
    accept_path: PathBuf,
    accepted: Vec<AcceptEntry>,
}

struct AcceptEntry {
    line_number: usize,
    rule: RuleDescription,
    /// A function, the end of a file's path, or that and `:LINE`.
    name: String,
}

impl AcceptEntry {
    fn matches_finding(&self, finding: &Finding) -> bool {
        self.rule.name == finding.rule.get_name() && matches_location(&finding.location, &self.name)
    }
}

impl FailOnCheck {
    pub fn new(arguments: &FailOnArguments) -> Result<Self> {
        let is_named = |rule: &RuleDescription| arguments.fail_on.iter().any(|name| name == "all" || name == rule.name);
        Ok(Self {
            rules: describe_rules().into_iter().filter(is_named).collect(),
            coverage: arguments.coverage,
            accept_path: arguments.accept.clone().unwrap_or_default(),
            accepted: arguments.accept.as_deref().map(read_accept_file).transpose()?.unwrap_or_default(),
        })
    }

    pub fn accepts_finding(&self, profile: &Profile, finding: &Finding) -> bool {
        let location = &finding.location;
        let get_source_line =
            |lines_above| profile.sources.get(&(location.file.clone()?, location.line?.checked_sub(lines_above)?));
        let names_rule = |text: &String| {
            let rules = text.split_once(ACCEPT_COMMENT).map_or("", |(_, rules)| rules);
            rules.split(|char: char| !char.is_alphanumeric() && char != '-').any(|word| word == finding.rule.get_name())
        };
        // A comment at the end of the line above applies to that line only.
        let above = get_source_line(1).filter(|text| {
            text.split_once(ACCEPT_COMMENT).is_some_and(|(code, _)| !code.contains(char::is_alphanumeric))
        });
        get_source_line(0).into_iter().chain(above).any(names_rule)
            || self.accepted.iter().any(|entry| entry.matches_finding(finding))
    }

    pub fn check_profile(&self, profile: &Profile) -> ExitCode {
        let coverage = profile.compute_coverage();
        self.check_findings(profile, &coverage, coverage.early_end, profile.findings.iter())
    }

    pub fn check_diff(&self, diff: &Diff) -> ExitCode {
        let added = diff.findings.iter().filter(|change| change.status == Status::New).map(|change| change.finding);
        let early_end = diff.new_coverage.early_end.filter(|_| diff.is_new_incomplete);
        self.check_findings(diff.new, &diff.new_coverage, early_end, added)
    }

    fn check_findings<'a>(
        &self,
        profile: &Profile,
        coverage: &Coverage,
        early_end: Option<Gap>,
        findings: impl Iterator<Item = &'a Finding>,
    ) -> ExitCode {
        self.warn_of_unused_entries(profile);
        if self.rules.is_empty() {
            return ExitCode::SUCCESS;
        }
        let describe_failure = |finding: &Finding| {
            let rule = finding.rule.get_name();
            let location = finding.location.format_short_name();
            let name = finding.location.function.as_deref().unwrap_or(&location);
            format!("{rule} fired at {location}; to accept it, list `{rule} {name}` in the file for --accept")
        };
        let failing = findings.filter(|finding| {
            self.rules.iter().any(|rule| rule.name == finding.rule.get_name())
                && !self.accepts_finding(profile, finding)
        });
        let mut failures = self.describe_gaps(coverage, early_end);
        failures.extend(failing.map(describe_failure));
        print_list("--fail-on", &failures);
        print_message(format_args!(
            "--fail-on: {}; {}",
            if failures.is_empty() { "passed" } else { "failed" },
            describe_coverage(coverage)
                .as_deref()
                .unwrap_or("the profile has no CPU time whose coverage could be checked")
        ));
        if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::from(EXIT_CHECK_FAILED) }
    }

    /// A run that could not be analysed fails the check.
    fn describe_gaps(&self, coverage: &Coverage, early_end: Option<Gap>) -> Vec<String> {
        let needs_cpu_time = self.rules.iter().any(|rule| !rule.resource.is_on_device());
        let min_fraction = if needs_cpu_time { self.coverage.min_coverage / 100.0 } else { 0.0 };
        let early_end = early_end
            .filter(|_| !self.coverage.allow_incomplete)
            .map(|gap| format!("the run ended early: {}; to accept that, pass --allow-incomplete", describe_gap(gap)));
        let measurement_gap = coverage.find_measurement_gap(min_fraction).map(|gap| match gap {
            Gap::Unmeasured => describe_gap(gap),
            Gap::ShortRun { .. } => format!("{}; to accept that, pass --min-coverage 0", describe_gap(gap)),
            _ => format!("{}; to accept that, lower --min-coverage", describe_gap(gap)),
        });
        early_end.into_iter().chain(measurement_gap).collect()
    }

    /// Such an entry is mistyped, or its finding has moved or is fixed.
    fn warn_of_unused_entries(&self, profile: &Profile) {
        let scope = if profile.unfiltered.is_some() { " within --file and --function" } else { "" };
        let unused =
            self.accepted.iter().filter(|entry| !profile.findings.iter().any(|finding| entry.matches_finding(finding)));
        let warnings = unused.map(|AcceptEntry { line_number, rule, name }| {
            format!("{}:{line_number}: `{} {name}` matches no finding{scope}", self.accept_path.display(), rule.name)
        });
        print_list("--accept", &warnings.collect::<Vec<_>>());
    }
}

fn print_list(option: &str, messages: &[String]) {
    messages.iter().take(MAX_LISTED_MESSAGES).for_each(|message| print_message(format_args!("{option}: {message}")));
    if messages.len() > MAX_LISTED_MESSAGES {
        print_message(format_args!("{option}: and {} more", messages.len() - MAX_LISTED_MESSAGES));
    }
}

fn matches_location(location: &Location, name: &str) -> bool {
    let is_file = |name: &str| location.file.as_deref().is_some_and(|file| Path::new(file).ends_with(name));
    location.function.as_deref() == Some(name)
        || location.format_short_name() == name
        || is_file(name)
        || name.rsplit_once(':').is_some_and(|(file, line)| is_file(file) && line.parse().ok() == location.line)
}

fn read_accept_file(path: &Path) -> Result<Vec<AcceptEntry>> {
    let bytes = stridescope_import::read_text_file(path, MAX_FILE_BYTES + 1)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "{} is over the limit of 1 MiB", path.display());
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n");
    let mut accepted = Vec::new();
    for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
        // The names of lambdas have a `#`, but no space before it.
        let line = line.replace('\t', " ");
        let line = line.split(" #").next().unwrap_or_default().trim();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let is_separator = |char: char| char.is_whitespace() || ",;".contains(char);
        let parts = line.split_once(is_separator).map(|(rule, name)| (rule, name.trim_matches(is_separator)));
        let is_rule = |word: &str| find_rule(&word.to_lowercase()).is_ok();
        let starts_with_rule = |name: &str| name.split_once(is_separator).is_some_and(|(word, _)| is_rule(word));
        let Some((rule, name)) = parts.filter(|(_, name)| !name.is_empty() && !starts_with_rule(name)) else {
            bail!("{}:{number}: expected one rule, then a function or file", path.display())
        };
        let rule = find_rule(&rule.to_lowercase()).map_err(|cause| anyhow!("{}:{number}: {cause}", path.display()))?;
        accepted.push(AcceptEntry { line_number: number, rule, name: name.to_owned() });
    }
    Ok(accepted)
}
