//! `scatter`: irregular stores through an index array.

use stridescope_profile::{AccessStream, Figure, Op, Resource, RuleDescription};

use crate::access_kind::{has_indexed_store, is_indexed};
use crate::cache_lines::{CacheLineEvidence, CacheLineRule};
use crate::rule::Rule;

/// Stores of elements up to this size, with this cache line utilization, append to a few bins.
const MAX_BINNED_ELEMENT_BYTES: u32 = 16;
const MIN_BINNED_LINE_USE: f64 = 0.5;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "scatter",
        resource: Resource::Cpu,
        figure: Some(Figure::AccessPattern),
        meaning: "A loop makes indirect, irregular stores, each of which fetches a cache line, changes one element and \
                  writes the line back.",
        before: &["for (p = 0; p < n; p++)", "    grid[cell[p]] += charge[p];"],
        after: &[
            "sort_by_cell(cell, charge, n);  /* every few steps */",
            "for (p = 0; p < n; p++)",
            "    grid[cell[p]] += charge[p];",
        ],
    },
    evaluate: |context, _| CACHE_LINE_RULE.evaluate(context),
};

static CACHE_LINE_RULE: CacheLineRule = CacheLineRule {
    rule: &RULE,
    matches: |stream, line_streams| {
        is_indexed(stream) && has_indexed_store(stream, line_streams) && !is_binning(stream, line_streams)
    },
    is_latency_bound: false,
    describe_accesses: |evidence| {
        let accesses = if evidence.op == Op::Load { "updates of" } else { "stores to" };
        format!("{} {accesses} {}", evidence.describe_irregularity(), evidence.object)
    },
    format_advice: |CacheLineEvidence { object, .. }| {
        format!(
            "Sort or bin the updates by index, so that each block of {object} is completed while it is in cache. \
             Or invert the mapping, so that each element gathers its own contributions."
        )
    },
};

/// Binning is what the advice asks for, so it is no finding.
fn is_binning(stream: &AccessStream, line_streams: &[&AccessStream]) -> bool {
    let is_object_read = line_streams.iter().any(|other| other.op == Op::Load && other.object == stream.object);
    !is_object_read && stream.element_bytes <= MAX_BINNED_ELEMENT_BYTES && stream.line_use >= Some(MIN_BINNED_LINE_USE)
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{AccessStream, AddressSource, Op, Pattern, Profile};

    use crate::cache_lines::tests::*;
    use crate::testing::*;

    fn build_scatter_profile() -> Profile {
        let mut profile = build_base_profile(Pattern::Irregular, AddressSource::Index);
        profile.streams[0].op = Op::Store;
        profile.streams[0].element_bytes = 32;
        profile
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let base = build_scatter_profile();
        check_common_thresholds("scatter", &base);
        check_line_use_threshold("scatter", &base);
        check_irregular_thresholds("scatter", &base);
        let set_binning = |profile: &mut Profile, element_bytes: f64, line_use: f64| {
            profile.streams[0].element_bytes = element_bytes as u32;
            profile.streams[0].line_use = Some(line_use);
        };
        check_thresholds(
            &base,
            json!({"rule": "scatter", "line": 1, "partial_evidence": {"op": "store"}}),
            &[
                ("element size of binning", 17.0, 16.0, &|profile, bytes| set_binning(profile, bytes, 0.5)),
                ("line use of binning", 0.499, 0.5, &|profile, line_use| set_binning(profile, 8.0, line_use)),
            ],
        );
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_scatter_profile(),
            &[
                (
                    "store",
                    &|_| {},
                    json!([{
                        "rule": "scatter", "line": 1, "seconds": 4.375, "message": "Indirect, irregular stores to `x`",
                        "partial_evidence": {"op": "store", "recorded_accesses": 1000},
                    }]),
                ),
                (
                    "read-modify-write, which is neither a gather nor binning",
                    &|profile| {
                        profile.streams[0].element_bytes = 8;
                        profile.streams[0].line_use = Some(0.5);
                        profile.streams.push(AccessStream { op: Op::Load, ..profile.streams[0].clone() });
                    },
                    json!([{
                        "rule": "scatter", "line": 1, "seconds": 2.5, "message": "Indirect, irregular updates of `x`",
                        "partial_evidence": {"op": "load", "recorded_accesses": 2000},
                    }]),
                ),
            ],
        );
    }
}
