//! `serial-first-touch`: arrays that one thread initializes and a team then partitions. Their pages are on one NUMA node.

use std::collections::BTreeMap;
use std::fmt;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stridescope_profile::faults::{find_serial_first_touches, group_faults_by_object, select_largest_group};
use stridescope_profile::units::{format_bytes, format_percent};
use stridescope_profile::{Cause, DataObject, Fault, Object, Profile, Resource, RuleDescription, Severity};

use crate::access_kind::is_unordered;
use crate::context::Context;
use crate::rule::{DraftFinding, Rule};
use crate::wording::{ObjectLabel, describe_function};

/// The arrays that one function initializes must have this size in total. Less data fits in cache, so its page placement is irrelevant.
const MIN_BYTES: u64 = 2 << 20;

/// They must also account for this fraction of the cache lines that the process fetches.
const MIN_TRAFFIC_FRACTION: f64 = 0.02;

/// A source line is listed if its arrays have this fraction of the process's traffic, or that one of the function's.
const MIN_LISTED_TRAFFIC_FRACTION: f64 = 0.005;
const MIN_LISTED_FUNCTION_FRACTION: f64 = 0.1;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "serial-first-touch",
        resource: Resource::Cpu,
        figure: None,
        meaning: "One thread initializes an array, so the first-touch policy places all its pages on one NUMA node, \
                  and threads on other nodes then make remote accesses.",
        before: &["for (i = 0; i < n; i++)", "    a[i] = 0;"],
        after: &["#pragma omp parallel for schedule(static)", "for (i = 0; i < n; i++)", "    a[i] = 0;"],
    },
    evaluate: |context, _| evaluate_rule(context),
};

#[derive(Serialize)]
struct FirstTouchEvidence<'a> {
    thread: u32,
    object: ObjectLabel<'a>,
    object_bytes: u64,
    thread_count: u32,
    /// The source line at which the threads partition the array, and its fraction of the CPU time.
    partitioned_at: String,
    time_fraction: f64,
    traffic_fraction: f64,
}

/// An array, and the page faults of the thread and source line that initialize it.
type FirstTouch<'a> = (&'a Object, Vec<&'a Fault>);

fn evaluate_rule(context: &Context) -> Vec<DraftFinding> {
    let profile = context.profile;
    let is_cost_measured = profile.runs.iter().any(|run| run.numa_nodes > Some(1));
    let first_touches =
        if profile.is_summed_over_ranks() { read_spreads(profile) } else { find_serial_first_touches(profile) };
    // Several processes, and several arrays that one source line initializes, are one finding.
    let mut lines = BTreeMap::<_, Vec<FirstTouch>>::new();
    for (object, faults) in first_touches {
        lines.entry(&faults[0].location).or_default().push((object, faults));
    }
    let traffic_fractions = compute_traffic_fractions(profile);
    let get_traffic =
        |object: &Object| traffic_fractions.get(&(object.process, &object.object)).copied().unwrap_or(0.0);
    let mut function_totals = FxHashMap::<_, (u64, f64)>::default();
    for (location, first_touches) in &lines {
        for (object, _) in first_touches {
            let (bytes, traffic) = function_totals.entry((&location.function, object.process)).or_default();
            *bytes = bytes.saturating_add(object.peak_bytes);
            *traffic += get_traffic(object);
        }
    }
    let build_draft = |first_touches: &Vec<FirstTouch>| {
        let (object, faults) = first_touches.iter().max_by_key(|(object, _)| (object.peak_bytes, &object.object))?;
        let location = &faults[0].location;
        let (function_bytes, function_traffic) = function_totals[&(&location.function, object.process)];
        let line_traffic: f64 = first_touches.iter().map(|(object, _)| get_traffic(object)).sum();
        if function_bytes < MIN_BYTES
            || function_traffic < MIN_TRAFFIC_FRACTION
            || line_traffic < MIN_LISTED_TRAFFIC_FRACTION.min(MIN_LISTED_FUNCTION_FRACTION * function_traffic)
        {
            return None;
        }
        let partitioned_at = object.partitioned_at.as_ref()?;
        let seconds = context.location_times.get_seconds(partitioned_at);
        let evidence = FirstTouchEvidence {
            thread: faults[0].context.thread?,
            object: ObjectLabel(Some(&object.object)),
            object_bytes: object.peak_bytes,
            thread_count: object.partitions?,
            partitioned_at: partitioned_at.format_short_name(),
            time_fraction: seconds / context.cpu_seconds,
            traffic_fraction: get_traffic(object),
        };
        let advice = format!(
            "Initialize {} in a parallel loop with the same schedule as the loop that uses it, and pin the threads \
             (OMP_PROC_BIND=true). A std::vector zeroes its elements in one thread, so allocate without it. Or run \
             under numactl --interleave=all.",
            evidence.object
        );
        let scope = format!("in {}", describe_function(location));
        let cause = Cause { kind: RULE.description.name.into(), object: None, scope: Some(scope.into()) };
        let draft = DraftFinding::new(&RULE, location, evidence.time_fraction, &evidence, advice, cause);
        Some(DraftFinding {
            timed_location: partitioned_at.clone(),
            severity: if is_cost_measured { draft.severity } else { Severity::Low },
            seconds: is_cost_measured.then_some(seconds),
            priority: evidence.traffic_fraction,
            callers: faults.iter().max_by_key(|row| row.count)?.callers.as_ref().map(|stack| stack.format_callers()),
            ..draft
        })
    };
    let mut drafts: Vec<_> = lines.values().filter_map(build_draft).collect();
    // The savings of a cause are summed, so its advice must cover all of its source lines.
    let mut line_counts = FxHashMap::<_, usize>::default();
    drafts.iter().for_each(|draft| *line_counts.entry(draft.cause.clone()).or_default() += 1);
    for draft in &mut drafts {
        if let line_count @ 2.. = line_counts[&draft.cause] {
            draft.advice += &format!(" This function initializes arrays on {line_count} lines; change them all.");
        }
    }
    drafts
}

/// In a sum over ranks, those that initialize an array in parallel would hide those that do not.
fn read_spreads(profile: &Profile) -> Vec<FirstTouch<'_>> {
    let faults = group_faults_by_object(profile);
    let mut locations = FxHashMap::<&DataObject, Vec<_>>::default();
    for row in &profile.spreads {
        row.object.iter().for_each(|object| locations.entry(object).or_default().push(&row.location));
    }
    let mut first_touches = Vec::new();
    for object in profile.objects.iter().filter(|object| object.partitioned_at.is_some()) {
        for &location in locations.get(&object.object).into_iter().flatten() {
            let rows = faults.get(&(object.process, &object.object)).into_iter().flatten().copied();
            let rows = select_largest_group(&Vec::from_iter(rows.filter(|row| row.location == *location)), |row| {
                row.context.thread
            });
            first_touches.extend((!rows.is_empty()).then_some((object, rows)));
        }
    }
    first_touches
}

/// Each object's fraction of the cache lines that its process fetches, without the unordered streams that span over
/// three quarters of it. Their samples can look partitioned by chance, but no page placement would help them.
fn compute_traffic_fractions(profile: &Profile) -> FxHashMap<(Option<u32>, &DataObject), f64> {
    let mut object_fetches = FxHashMap::<_, f64>::default();
    let mut process_fetches = FxHashMap::<_, f64>::default();
    let sizes: FxHashMap<_, _> =
        profile.objects.iter().map(|object| ((object.process, &object.object), object.peak_bytes)).collect();
    for stream in &profile.streams {
        let fetches = stream.fetched_lines.unwrap_or(0.0);
        *process_fetches.entry(stream.context.process).or_default() += fetches;
        let Some(key) = stream.object.as_ref().map(|object| (stream.context.process, object)) else { continue };
        if !is_unordered(stream) || stream.span_bytes <= sizes.get(&key).map(|size| size / 4 * 3) {
            *object_fetches.entry(key).or_default() += fetches;
        }
    }
    object_fetches.iter_mut().for_each(|((process, _), fetches)| *fetches /= process_fetches[process].max(1.0));
    object_fetches
}

impl fmt::Display for FirstTouchEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "Thread {} initializes {} ({}) serially. Then {} threads each work on a partition of it, at {} ({} of the \
             CPU time). It accounts for {} of the memory traffic. The first-touch policy places all its pages on one \
             NUMA node.",
            self.thread,
            self.object,
            format_bytes(self.object_bytes),
            self.thread_count,
            self.partitioned_at,
            format_percent(self.time_fraction),
            format_percent(self.traffic_fraction),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{Pattern, Profile};

    use crate::testing::*;

    /// Thread 0 initializes an array of 64 MiB on `line`, and 4 threads partition it on line 99.
    fn add_array(profile: &mut Profile, line: u32, fetch_count: f64) {
        let allocation_line = 50 + line;
        let object = profile.add_object(allocation_line, 64 << 20);
        object.partitioned_at = Some(build_location(99));
        object.partitions = Some(4);
        profile.add_faults(line, Some(allocation_line), 16_384);
        profile.add_stream(99, Pattern::Unit, fetch_count).object = Some(build_allocation(allocation_line));
    }

    fn build_first_touch_profile() -> Profile {
        let mut profile = build_profile();
        profile.runs[0].numa_nodes = Some(2);
        add_array(&mut profile, 1, 1e6);
        profile
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let base = build_first_touch_profile();
        let finding = json!({"rule": "serial-first-touch", "line": 1, "partial_evidence": {"object": "app.c:51"}});
        check_thresholds(
            &base,
            finding.clone(),
            &[
                ("bytes", 2_097_152.0, 2_097_151.0, &|profile, bytes| profile.objects[0].peak_bytes = bytes as u64),
                ("traffic fraction", 0.0201, 0.0199, &|profile, fraction| {
                    profile.add_stream(2, Pattern::Unit, 1e6 * (1.0 / fraction - 1.0));
                }),
                ("fraction of the faults in one thread", 0.901, 0.899, &|profile, fraction| {
                    profile.add_faults(2, Some(51), (16_384.0 * (1.0 / fraction - 1.0)) as u64).context.thread =
                        Some(1);
                }),
                ("faults", 8192.0, 8191.0, &|profile, count| profile.faults[0].count = count as u64),
                ("faults with huge pages", 32.0, 31.0, &|profile, count| {
                    profile.runs[0].huge_pages = Some("always".to_owned());
                    profile.faults[0].count = count as u64;
                }),
                ("span of an irregular stream", 50_331_648.0, 50_331_649.0, &|profile, bytes| {
                    profile.streams[0].pattern = Pattern::Irregular;
                    profile.streams[0].span_bytes = Some(bytes as u64);
                }),
            ],
        );
        let second =
            json!({"rule": "serial-first-touch", "line": 2, "seconds": 2.5, "advice": "on 2 lines; change them all"});
        check_transitions(
            &base,
            json!([finding, second]),
            json!([finding]),
            &[
                ("a second line's fraction of the process's traffic", 0.0051, 0.0049, &|profile, fraction| {
                    add_array(profile, 2, 1e6 * fraction / (1.0 - fraction));
                }),
                ("a second line's fraction of the function's traffic", 0.101, 0.099, &|profile, fraction| {
                    add_array(profile, 2, 1e6 * fraction / (1.0 - fraction));
                    profile.add_stream(3, Pattern::Unit, 36e6);
                }),
            ],
        );
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_first_touch_profile(),
            &[
                (
                    "two NUMA nodes",
                    &|_| {},
                    json!([{
                        "rule": "serial-first-touch", "line": 1, "severity": "high", "seconds": 5, "cause": "serial-first-touch in main",
                        "message": "Thread 0 initializes the data allocated at app.c:51 (64 MiB) serially. Then 4 \
                            threads",
                        "evidence": {
                            "thread": 0, "object": "app.c:51", "object_bytes": 64 << 20, "thread_count": 4,
                            "partitioned_at": "app.c:99", "time_fraction": 0.5, "traffic_fraction": 1,
                        },
                    }]),
                ),
                (
                    "one NUMA node",
                    &|profile| profile.runs[0].numa_nodes = Some(1),
                    json!([{"rule": "serial-first-touch", "line": 1, "severity": "low", "seconds": null}]),
                ),
                ("not partitioned", &|profile| profile.objects[0].partitioned_at = None, json!([])),
            ],
        );
    }
}
