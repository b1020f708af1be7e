//! `repeated-allocation`: device memory that is freed, and then allocated again for the same array.

use std::cell::LazyCell;
use std::fmt;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;
use stridescope_profile::units::{format_bytes, format_percent, format_plural};
use stridescope_profile::{DataObject, Location, Mapping, Profile, Resource, RuleDescription, SavingsModel};

use crate::offload::residency::{Fix, Residency};
use crate::offload::variables::VariableList;
use crate::offload::{
    LineRows, MIN_LISTED_FRACTION, MIN_SAVINGS_FRACTION, group_by_line, is_array, select_cuda_advice,
    sum_known_seconds, sum_totals,
};
use crate::rule::{DraftFinding, Rule, build_line_cause};

/// The fraction of the run, and the time, that timed allocations must take if the copies that come with them are needed.
const MIN_TIME_FRACTION: f64 = 0.02;
const MIN_SECONDS: f64 = 0.05;

/// Allocations are timed by the wall clock. One that takes longer than this was preempted.
const MAX_SECONDS_PER_ALLOCATION: f64 = 1e-3;
const MAX_SECONDS_PER_BYTE: f64 = 1e-9;

/// Ranks these findings after those on the copies that come with the allocations, which cost more.
const PRIORITY_DIVISOR: f64 = 10_000.0;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "repeated-allocation",
        resource: Resource::Allocation,
        figure: None,
        meaning: "Device memory is freed and then allocated again for the same array.",
        before: &[
            "for (step = 0; step < steps; step++) {",
            "    cudaMalloc(&work, bytes);",
            "    advance<<<grid, block>>>(work);",
            "    cudaFree(work);",
            "}",
        ],
        after: &[
            "cudaMalloc(&work, bytes);",
            "for (step = 0; step < steps; step++)",
            "    advance<<<grid, block>>>(work);",
            "cudaFree(work);",
        ],
    },
    evaluate: |context, _| evaluate_rule(context.profile),
};

#[derive(Serialize)]
struct AllocationEvidence<'a> {
    variables: VariableList<'a>,
    count: u64,
    bytes: u64,
    /// Of all bytes allocated on devices.
    fraction: f64,
    predicted: bool,
}

fn evaluate_rule(profile: &Profile) -> Vec<DraftFinding> {
    let total_bytes = sum_totals(&profile.mappings, |row| row.all).bytes;
    let needed_copies = find_needed_copies(profile);
    let run_seconds = SavingsModel::new(profile).run_seconds;
    let rank_count = profile.count_ranks().max(1);
    // The data region that the advice asks for would have to make the same copies with `update`.
    let is_negligible = |row: &Mapping| {
        needed_copies.contains(&(&row.location, row.variable.as_ref().map(DataObject::get_base_name)))
            && row.seconds.zip(run_seconds).is_some_and(|(seconds, run_seconds)| {
                let process_count = if row.context.process.is_none() { rank_count } else { 1 };
                let max_seconds =
                    row.all.count as f64 * MAX_SECONDS_PER_ALLOCATION + row.all.bytes as f64 * MAX_SECONDS_PER_BYTE;
                seconds.min(max_seconds) / (process_count as f64) < MIN_SECONDS.max(MIN_TIME_FRACTION * run_seconds)
            })
    };
    let lines = group_by_line(
        profile.mappings.iter().filter(|row| row.repeated.count > 1 && is_array(row.repeated) && !is_negligible(row)),
        |row| &row.location,
        |row| row.repeated.bytes as f64 / total_bytes as f64,
    );
    if lines.iter().map(|line| line.weight).sum::<f64>() < MIN_SAVINGS_FRACTION {
        return Vec::new();
    }
    let residency = LazyCell::new(|| Residency::new(profile));
    lines.iter().filter(|line| line.weight >= MIN_LISTED_FRACTION).map(|line| build_draft(line, &residency)).collect()
}

/// The source lines and variables whose copies were all hashed, and none of which was wasted.
fn find_needed_copies(profile: &Profile) -> FxHashSet<(&Arc<Location>, Option<&str>)> {
    let mut variables = FxHashMap::default();
    for row in profile.transfers.iter().filter(|row| !row.is_metadata) {
        *variables.entry((&row.location, row.variable.as_ref().map(DataObject::get_base_name))).or_insert(true) &=
            row.get_wasted_bytes() == Some(0);
    }
    variables.into_iter().filter_map(|(key, is_needed)| is_needed.then_some(key)).collect()
}

fn build_draft(line: &LineRows<Mapping>, residency: &Residency) -> DraftFinding {
    let main_row = line.rows[0];
    let totals = sum_totals(&line.rows, |row| row.repeated);
    let evidence = AllocationEvidence {
        variables: line.rows.iter().map(|row| row.variable.as_ref()).collect(),
        count: totals.count,
        bytes: totals.bytes,
        fraction: line.weight,
        predicted: main_row.is_predicted,
    };
    let cuda_advice = select_cuda_advice(main_row.api, &evidence.variables, || {
        format!(
            "Allocate {} once, outside the loop, and reuse it; or use a memory pool with cudaMallocAsync. Each \
             cudaFree also synchronizes the device.",
            evidence.variables
        )
    });
    let Fix { cause, advice } = match cuda_advice {
        Some(advice) => Fix { cause: build_line_cause("the allocations", line.location), advice },
        None => residency.advise_region_around_loop(line.location, main_row.api),
    };
    let estimate_seconds = |row: &&Mapping| Some(row.seconds? * row.repeated.count as f64 / row.all.count as f64);
    DraftFinding {
        seconds: sum_known_seconds(line.rows.iter().map(estimate_seconds)),
        priority: line.weight / PRIORITY_DIVISOR,
        ..DraftFinding::new(&RULE, line.location, line.weight, &evidence, advice, cause)
    }
}

impl fmt::Display for AllocationEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "The line {} device memory for {} again after it was freed: {}, {}, {} of all bytes allocated.",
            if self.predicted { "would allocate" } else { "allocates" },
            self.variables,
            format_plural(self.count, "time", "times"),
            format_bytes(self.bytes),
            format_percent(self.fraction),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{CountAndBytes, OffloadApi, Profile};

    use crate::testing::*;

    /// Line 1 makes 10 allocations of 100 kB in 1 s, of which 9 are repeated.
    fn build_allocation_profile() -> Profile {
        let mut profile = build_profile();
        profile.add_mapping(1, 10, 1_000_000).repeated = CountAndBytes { count: 9, bytes: 900_000 };
        profile
    }

    /// Adds copies of which none is wasted, so that the time of the allocations decides.
    fn add_needed_copies(profile: &mut Profile, allocation_count: f64, seconds: f64) {
        profile.add_transfer(1, 10, 1_000_000);
        profile.mappings[0].all.count = allocation_count as u64;
        profile.mappings[0].seconds = Some(seconds);
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let base = build_allocation_profile();
        let finding = json!({"rule": "repeated-allocation", "line": 1, "partial_evidence": {"variables": ["a"]}});
        check_thresholds(
            &base,
            finding.clone(),
            &[
                ("fraction of the bytes", 0.0501, 0.0499, &|profile, fraction| {
                    profile.add_mapping(99, 1, (900_000.0 / fraction) as u64 - 1_000_000);
                }),
                ("repeats", 2.0, 1.0, &|profile, count| profile.mappings[0].repeated.count = count as u64),
                ("bytes of 9 repeats", 577.0, 576.0, &|profile, bytes| {
                    profile.mappings[0].all.bytes = 1000;
                    profile.mappings[0].repeated.bytes = bytes as u64;
                }),
                ("seconds in a run of 10 s", 0.201, 0.199, &|profile, seconds| {
                    add_needed_copies(profile, 1000.0, seconds)
                }),
                ("seconds in a run of 1 s", 0.051, 0.049, &|profile, seconds| {
                    profile.runs[0].wall_seconds = 1.0;
                    add_needed_copies(profile, 1000.0, seconds);
                }),
                ("preempted allocations of at most 1 ms", 200.0, 198.0, &|profile, count| {
                    add_needed_copies(profile, count, 1.0)
                }),
                ("preempted bytes of at most 1 ns", 191e6, 189e6, &|profile, bytes| {
                    add_needed_copies(profile, 10.0, 1.0);
                    profile.mappings[0].all.bytes = bytes as u64;
                    profile.mappings[0].repeated.bytes = bytes as u64 / 2;
                }),
            ],
        );
        check_transitions(
            &base,
            json!([finding, {"rule": "repeated-allocation", "line": 2}]),
            json!([finding]),
            &[("fraction of a second line", 0.0051, 0.0049, &|profile, fraction| {
                let bytes = (1e6 * fraction / (1.0 - fraction)) as u64;
                profile.add_mapping(2, 10, bytes).repeated = CountAndBytes { count: 2, bytes };
            })],
        );
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_allocation_profile(),
            &[
                (
                    "OpenMP",
                    &|_| {},
                    json!([{
                        "rule": "repeated-allocation", "line": 1, "resource": "allocation", "seconds": 0.9,
                        "cause": "a data region for main in app.c", "advice": "`#pragma omp target data map(alloc: a)`",
                        "message": "allocates device memory for `a` again after it was freed: 9 times, 879 KiB, 90% of \
                            all bytes allocated",
                        "evidence": {"variables": ["a"], "count": 9, "bytes": 900_000, "fraction": 0.9, "predicted": false},
                    }]),
                ),
                (
                    "CUDA",
                    &|profile| profile.mappings[0].api = Some(OffloadApi::Cuda),
                    json!([{
                        "rule": "repeated-allocation", "line": 1, "cause": "the allocations at app.c:1", "advice": "cudaMallocAsync",
                    }]),
                ),
                (
                    "without times, the copies rank first",
                    &|profile| {
                        profile.mappings[0].seconds = None;
                        let row = profile.add_transfer(2, 10, 1_000_000);
                        row.kinds.duplicate = CountAndBytes::new_single(100_000);
                        row.seconds = None;
                    },
                    json!([{"rule": "duplicate-transfer", "line": 2}, {"rule": "repeated-allocation", "line": 1, "seconds": null}]),
                ),
            ],
        );
    }
}
