//! Common code of `false-sharing` and `true-sharing`: cache lines that move between the cores of several threads.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use stridescope_profile::units::{format_count, format_percent, format_plural};
use stridescope_profile::{LINE_BYTES, Location, Sharing, SharingKind};

use crate::context::Context;
use crate::rule::{DraftFinding, Rule, build_object_cause};
use crate::wording::ObjectLabel;

/// The source lines of one cause must account for this fraction of the CPU time or of all accesses.
const MIN_SAVINGS_FRACTION: f64 = 0.01;

/// They must also move this many cache lines.
const MIN_TRANSFER_COUNT: u64 = 2000;

const MAX_LISTED_ACCESSORS: usize = 3;

#[derive(Serialize)]
struct SharingEvidence<'a> {
    #[serde(skip)]
    kind: SharingKind,
    object: ObjectLabel<'a>,
    variable: Option<&'a str>,
    /// The fields that this source line accesses.
    fields: Vec<&'a str>,
    thread_count: u32,
    spans_cache_lines: bool,
    accessors: Vec<Accessor<'a>>,
    /// An upper bound on this source line's accesses that move a cache line, and their fraction of its accesses.
    max_transfers: u64,
    transfer_fraction: f64,
}

/// One thread's accesses to the shared cache lines.
#[derive(Serialize)]
struct Accessor<'a> {
    thread: Option<u32>,
    writes: bool,
    object: ObjectLabel<'a>,
    variable: Option<&'a str>,
    field: Option<&'a str>,
    first_offset: Option<u64>,
    last_offset: Option<u64>,
    location: String,
}

pub fn evaluate_rule(
    context: &Context,
    rule: &'static Rule,
    kind: SharingKind,
    format_advice: fn(ObjectLabel) -> String,
) -> Vec<DraftFinding> {
    let Context { profile, location_times, .. } = context;
    let access_count: f64 = profile.streams.iter().map(|stream| stream.sum_accesses() as f64).sum();
    // Threads that are time-sliced on one core move no cache lines.
    let is_cost_measured = profile.runs.iter().all(|run| run.cores != Some(1));
    // A wrapper's time is divided among its calls.
    let mut wrapper_scores = BTreeMap::<_, f64>::new();
    for row in profile.sharing.iter().filter(|row| row.kind == kind && row.wrapper_call.is_some()) {
        *wrapper_scores.entry(&row.location).or_default() += row.score as f64;
    }
    let estimate_seconds = |rows: &[&Sharing]| {
        let wrapper_score = wrapper_scores.get(&rows[0].location).filter(|&&score| score > 0.0);
        let call_fraction = wrapper_score.map_or(1.0, |score| (count_transfers(rows) as f64 / score).min(1.0));
        location_times.get_seconds(&rows[0].location) * call_fraction * get_transfer_fraction(rows)
    };
    let mut groups = BTreeMap::<_, BTreeMap<_, Vec<&Sharing>>>::new();
    for row in profile.sharing.iter().filter(|row| row.kind == kind) {
        groups.entry(&row.group).or_default().entry(get_reported_location(row)).or_default().push(row);
    }
    let mut drafts = Vec::new();
    for (group, lines) in groups {
        let mut group_rows: Vec<_> = lines.values().flatten().copied().collect();
        group_rows.sort_by_key(|row| (Reverse(row.is_writer), row.context.thread, Reverse(row.score)));
        let transfer_count = count_transfers(&group_rows);
        let time_fraction = lines.values().map(|rows| estimate_seconds(rows)).sum::<f64>() / context.cpu_seconds;
        let savings_fraction = time_fraction.max(transfer_count as f64 / access_count.max(1.0)).min(1.0);
        if savings_fraction < MIN_SAVINGS_FRACTION || transfer_count < MIN_TRANSFER_COUNT {
            continue;
        }
        for (location, rows) in lines {
            let get_extent = |row: &&Sharing| Some(row.last_offset?.saturating_sub(row.first_offset?));
            let object = ObjectLabel(rows[0].object.as_ref());
            let own_rows = rows.iter().filter(|row| row.object == rows[0].object);
            let evidence = SharingEvidence {
                kind,
                object,
                variable: object.get_variable(),
                fields: Vec::from_iter(BTreeSet::from_iter(own_rows.filter_map(|row| row.field.as_deref()))),
                thread_count: rows.iter().map(|row| row.threads).max().unwrap_or(0),
                spans_cache_lines: rows.iter().filter_map(get_extent).any(|bytes| bytes >= LINE_BYTES),
                accessors: list_accessors(&group_rows, rows[0]),
                max_transfers: count_transfers(&rows),
                transfer_fraction: get_transfer_fraction(&rows),
            };
            let advice = format_advice(evidence.object);
            let cause = build_object_cause(rule, group.as_ref());
            drafts.push(DraftFinding {
                seconds: Some(estimate_seconds(&rows)).filter(|&seconds| is_cost_measured && seconds > 0.0),
                priority: savings_fraction * evidence.max_transfers as f64 / transfer_count as f64,
                timed_location: rows[0].location.clone(),
                callers: location_times.format_callers(location),
                ..DraftFinding::new(rule, location, savings_fraction, &evidence, advice, cause)
            });
        }
    }
    drafts
}

fn get_reported_location(row: &Sharing) -> &Arc<Location> {
    row.wrapper_call.as_ref().unwrap_or(&row.location)
}

fn count_transfers(rows: &[&Sharing]) -> u64 {
    rows.iter().map(|row| row.score).fold(0, u64::saturating_add)
}

fn get_transfer_fraction(rows: &[&Sharing]) -> f64 {
    rows.iter().map(|row| row.fraction).fold(0.0, f64::max)
}

/// The first few threads of the process of `own_row`, starting with one at its location.
fn list_accessors<'a>(group_rows: &[&'a Sharing], own_row: &Sharing) -> Vec<Accessor<'a>> {
    let mut accessors = Vec::<Accessor>::new();
    let at_own_location = group_rows.iter().find(|row| get_reported_location(row) == get_reported_location(own_row));
    let rows = at_own_location.into_iter().chain(group_rows);
    for row in rows.filter(|row| row.context.process == own_row.context.process) {
        if accessors.len() < MAX_LISTED_ACCESSORS && accessors.iter().all(|other| other.thread != row.context.thread) {
            accessors.push(Accessor {
                thread: row.context.thread,
                writes: row.is_writer,
                object: ObjectLabel(row.object.as_ref()),
                variable: ObjectLabel(row.object.as_ref()).get_variable(),
                field: row.field.as_deref(),
                first_offset: row.first_offset,
                last_offset: row.last_offset,
                location: get_reported_location(row).format_short_name(),
            });
        }
    }
    accessors
}

impl fmt::Display for SharingEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let threads = format_plural(self.thread_count.into(), "thread", "threads");
        let overlap = if self.kind == SharingKind::False { "different" } else { "the same" };
        let extent = match self.spans_cache_lines {
            true => format!("{LINE_BYTES} B cache lines"),
            false => format!("one {LINE_BYTES} B cache line"),
        };
        write!(out, "{threads} access {overlap} bytes of {extent} of {}, with no barrier in between:", self.object)?;
        for (index, accessor) in self.accessors.iter().enumerate() {
            let separator = if index == 0 { "" } else { "," };
            let thread = accessor.thread.map_or("a thread".to_owned(), |thread| format!("thread {thread}"));
            write!(out, "{separator} {thread} {}", if accessor.writes { "writes" } else { "reads" })?;
            let field = accessor.field.and_then(|field| accessor.object.describe_field(field));
            field.iter().try_for_each(|field| write!(out, " {field}"))?;
            if let Some((first, last)) = accessor.first_offset.zip(accessor.last_offset) {
                write!(out, "{} bytes {first}-{last}", if field.is_some() { " at" } else { "" })?;
            }
            if field.is_none() && accessor.object.0.is_some() && accessor.object != self.object {
                write!(out, " of {}", accessor.object)?;
            }
            write!(out, " ({})", accessor.location)?;
        }
        write!(
            out,
            ". At most {} of this source line's accesses to it ({}, estimated) cause a cache-to-cache transfer.",
            format_count(self.max_transfers),
            format_percent(self.transfer_fraction),
        )
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;
    use stridescope_profile::{Pattern, Profile, SharingKind};

    use crate::testing::*;

    /// Two threads share a cache line on line 1. Line 99 makes 10^12 accesses.
    pub fn build_sharing_profile(kind: SharingKind) -> Profile {
        let mut profile = build_profile();
        profile.add_stream(99, Pattern::Unit, 1e12);
        profile.add_sharing(1, kind, 0);
        profile.add_sharing(1, kind, 1);
        profile
    }

    pub fn check_common_thresholds(rule: &str, base: &Profile) {
        let set_fraction =
            |profile: &mut Profile, fraction| profile.sharing.iter_mut().for_each(|row| row.fraction = fraction);
        let set_transfers = |profile: &mut Profile, count: f64| {
            profile.sharing[0].score = count as u64 - 1;
            profile.sharing[1].score = 1;
        };
        let finding = json!({"rule": rule, "line": 1, "partial_evidence": {"object": "x", "spans_cache_lines": false}});
        check_thresholds(
            base,
            finding.clone(),
            &[
                ("fraction of the CPU time", 0.0101, 0.0099, &|profile, fraction| {
                    set_fraction(profile, 2.0 * fraction)
                }),
                ("fraction of the accesses", 0.0101, 0.0099, &|profile, fraction| {
                    set_fraction(profile, 0.0);
                    set_transfers(profile, 1e12 * fraction);
                }),
                ("cache line transfers", 2000.0, 1999.0, &set_transfers),
            ],
        );
        let spanning = json!([{"rule": rule, "line": 1, "partial_evidence": {"spans_cache_lines": true}}]);
        check_transitions(
            base,
            json!([finding]),
            spanning,
            &[("last offset", 63.0, 64.0, &|profile, offset| profile.sharing[0].last_offset = Some(offset as u64))],
        );
        let list_finding = |seconds: Option<f64>| json!([{"rule": rule, "line": 1, "seconds": seconds}]);
        check_transitions(
            base,
            list_finding(Some(2.5)),
            list_finding(None),
            &[("cores", 2.0, 1.0, &|profile, count| profile.runs[0].cores = Some(count as u32))],
        );
    }
}
