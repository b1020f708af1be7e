//! Classifies the findings of two profiles as new, fixed, unchanged or borderline.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use super::matching::LocationMap;
use super::{FindingChange, LineKey, Status};
use crate::{DataObject, Finding, Location, ObjectKey, Pattern, Profile, RuleId, Severity, get_file_name};

/// The first finding of each rule and function, by whether it has a line number.
type FunctionIndex<'a> = FxHashMap<(&'a RuleId, &'a str, bool), &'a Finding>;

/// `changed_lines` are those at which a metric changed significantly.
pub fn compare_findings<'a>(
    old: &'a Profile,
    new: &'a Profile,
    new_locations: &LocationMap<'a>,
    changed_lines: &FxHashSet<LineKey<'a>>,
) -> Vec<FindingChange<'a>> {
    let find_new_location = |finding: &'a Finding| new_locations.get(&*finding.location).copied();
    let old_locations: LocationMap = new_locations.iter().map(|(&old, &new)| (new, old)).collect();
    let old_findings: FxHashMap<_, _> = (old.findings.iter().rev())
        .filter_map(|finding| Some(((&finding.rule, find_new_location(finding)?), finding)))
        .collect();
    let find_old_finding = |finding: &'a Finding| old_findings.get(&(&finding.rule, &*finding.location)).copied();
    let new_keys: FxHashSet<_> = new.findings.iter().map(|finding| (&finding.rule, &*finding.location)).collect();
    let old_patterns = collect_non_unit_patterns(old);
    let new_patterns = collect_non_unit_patterns(new);
    let is_line_unchanged = |old_location: &Location, new_location: &'a Location| {
        !changed_lines.contains(&LineKey::InNew(new_location))
            && old.get_source_text(old_location).map(str::trim) == new.get_source_text(new_location).map(str::trim)
            && old_patterns.get(old_location) == new_patterns.get(new_location)
    };
    // Which of the colder lines of one cause are reported varies from run to run.
    let (old_causes, new_causes): (FxHashSet<_>, FxHashSet<_>) =
        new.findings.iter().filter_map(|finding| Some((&find_old_finding(finding)?.cause, &finding.cause))).unzip();
    let old_functions = index_by_function(old);
    let new_functions = index_by_function(new);

    let mut changes = Vec::new();
    for finding in &new.findings {
        let old_finding = find_old_finding(finding).or_else(|| match_by_function(finding, &old_functions));
        let is_marginal = finding.severity == Severity::Low || new_causes.contains(&finding.cause);
        let status = match old_locations.get(&*finding.location) {
            _ if old_finding.is_some() => Status::Unchanged,
            Some(location) if is_marginal && is_line_unchanged(location, &finding.location) => Status::Borderline,
            _ => Status::New,
        };
        changes.push(FindingChange { status, finding, old: old_finding, is_in_new: true });
    }
    for finding in &old.findings {
        let is_marginal = finding.severity == Severity::Low || old_causes.contains(&finding.cause);
        let status = match find_new_location(finding) {
            _ if match_by_function(finding, &new_functions).is_some() => continue,
            Some(location) if new_keys.contains(&(&finding.rule, location)) => continue,
            Some(location) if is_marginal && is_line_unchanged(&finding.location, location) => Status::Borderline,
            _ => Status::Fixed,
        };
        changes.push(FindingChange { status, finding, old: Some(finding), is_in_new: false });
    }
    changes
}

fn index_by_function(profile: &Profile) -> FunctionIndex<'_> {
    let entries = profile.findings.iter().rev().filter_map(|finding| {
        Some(((&finding.rule, finding.location.function.as_deref()?, finding.location.line.is_some()), finding))
    });
    entries.collect()
}

/// The same finding in the other profile, if only one of the builds has line information.
fn match_by_function<'a>(finding: &'a Finding, other: &FunctionIndex<'a>) -> Option<&'a Finding> {
    other.get(&(&finding.rule, finding.location.function.as_deref()?, finding.location.line.is_none())).copied()
}

/// The part of an object's identity that an edit does not change by moving the allocating line.
fn get_stable_name(object: &DataObject) -> &str {
    match object.get_key() {
        ObjectKey::AllocatedAt { file, .. } => get_file_name(file),
        _ => object.get_name(),
    }
}

/// The strided and irregular patterns of each source line, with their objects.
fn collect_non_unit_patterns(profile: &Profile) -> FxHashMap<&Location, BTreeSet<(Pattern, Option<&str>)>> {
    let mut patterns = FxHashMap::<_, BTreeSet<_>>::default();
    for stream in &profile.streams {
        if matches!(stream.pattern, Pattern::Strided | Pattern::Irregular) {
            let object_name = stream.object.as_ref().map(get_stable_name);
            patterns.entry(&*stream.location).or_default().insert((stream.pattern, object_name));
        }
    }
    patterns
}
