//! `gather`: irregular loads through an index array.

use stridescope_profile::{Figure, Resource, RuleDescription};

use crate::access_kind::{has_indexed_store, is_indexed};
use crate::cache_lines::{CacheLineEvidence, CacheLineRule};
use crate::rule::Rule;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "gather",
        resource: Resource::Cpu,
        figure: Some(Figure::AccessPattern),
        meaning: "A loop makes indirect, irregular loads from more data than the cache holds, and fetches a \
                  whole cache line for each element.",
        before: &[
            "for (step = 0; step < steps; step++)",
            "    for (i = 0; i < n; i++)",
            "        y[i] += x[index[i]];",
        ],
        after: &[
            "for (i = 0; i < n; i++)",
            "    packed[i] = x[index[i]];",
            "for (step = 0; step < steps; step++)",
            "    for (i = 0; i < n; i++)",
            "        y[i] += packed[i];",
        ],
    },
    evaluate: |context, _| CACHE_LINE_RULE.evaluate(context),
};

static CACHE_LINE_RULE: CacheLineRule = CacheLineRule {
    rule: &RULE,
    matches: |stream, line_streams| is_indexed(stream) && !has_indexed_store(stream, line_streams),
    is_latency_bound: false,
    describe_accesses: |evidence| format!("{} loads from {}", evidence.describe_irregularity(), evidence.object),
    format_advice: |CacheLineEvidence { object, .. }| {
        format!(
            "Sort the iterations by index, or renumber {object} so that elements that are used together are adjacent \
             (spatial locality). If the indices rarely change, gather once into a packed copy and loop over that."
        )
    },
};

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{AddressSource, Pattern, Runtime};

    use crate::cache_lines::tests::*;
    use crate::testing::*;

    #[test]
    fn fires_only_within_its_thresholds() {
        let base = build_base_profile(Pattern::Irregular, AddressSource::Index);
        check_common_thresholds("gather", &base);
        check_line_use_threshold("gather", &base);
        check_irregular_thresholds("gather", &base);
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_base_profile(Pattern::Irregular, AddressSource::Index),
            &[
                (
                    "heap array",
                    &|profile| {
                        profile.streams[0].object = Some(build_allocation(7));
                        profile.streams[0].span_bytes = Some(1 << 30);
                        profile.time[0].callers = Some(build_stack(50));
                    },
                    json!([{
                        "rule": "gather", "line": 1, "severity": "high", "resource": "cpu", "seconds": 4.375,
                        "cause": "gather of /src/app.c:7 in main", "callers": "main (app.c:50)",
                        "message": "The line takes 5.00 s (50% of the CPU time). Indirect, irregular loads from the data allocated at \
                            app.c:7 use 8 B of each 64 B cache line, over a footprint of about 256 MiB in a range of 1.0 GiB \
                            (1.0 thousand accesses recorded).",
                        "evidence": {
                            "subject": "line", "pc": null, "via": null, "line_count": 1, "cpu_seconds": 5, "fraction": 0.5,
                            "object": "app.c:7", "variable": null, "fields": [],
                            "op": "load", "pattern": "irregular", "address_source": "index",
                            "stride_bytes": null, "line_use": 0.125, "footprint_bytes": 256 << 20, "span_bytes": 1 << 30,
                            "recorded_accesses": 1000,
                        },
                    }]),
                ),
                (
                    "trace without symbols",
                    &|profile| {
                        profile.runs[0].is_exact = true;
                        profile.time.clear();
                        profile.streams[0].location = Default::default();
                        profile.streams[0].object = None;
                        profile.streams[0].address_source = None;
                    },
                    json!([{
                        "rule": "gather", "line": null, "seconds": null, "cause": "gather of unnamed memory in unknown code at 0x1234",
                        "message": "The instruction at 0x1234 accounts for 100% of the memory traffic. Irregular loads from its data",
                        "partial_evidence": {"subject": "instruction", "pc": "0x1234", "cpu_seconds": null, "fraction": 1},
                    }]),
                ),
                ("sorted indices", &|profile| profile.streams[0].is_ordered = true, json!([])),
                ("time in page faults", &|profile| profile.time[0].is_fault = true, json!([])),
                ("time in a barrier", &|profile| profile.time[0].runtime = Some(Runtime::OpenMp), json!([])),
            ],
        );
    }
}
