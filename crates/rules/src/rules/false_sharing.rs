//! `false-sharing`: threads that access different bytes of one cache line.

use stridescope_profile::{Figure, LINE_BYTES, Resource, RuleDescription, SharingKind};

use crate::rule::Rule;
use crate::sharing;
use crate::wording::ObjectLabel;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "false-sharing",
        resource: Resource::Cpu,
        figure: Some(Figure::Sharing),
        meaning: "Threads write different bytes of one cache line, so they invalidate each other's copies (cache line \
                  ping-pong) although they share no data.",
        before: &[
            "#pragma omp parallel for",
            "for (i = 0; i < n; i++)",
            "    hits[omp_get_thread_num()] += is_hit(i);",
        ],
        after: &["#pragma omp parallel for reduction(+ : hits)", "for (i = 0; i < n; i++)", "    hits += is_hit(i);"],
    },
    evaluate: |context, _| sharing::evaluate_rule(context, &RULE, SharingKind::False, format_advice),
};

fn format_advice(object: ObjectLabel) -> String {
    format!(
        "Put each thread's part of {object} in a separate cache line: align and pad it to {LINE_BYTES} B, with alignas \
         or aligned_alloc. Or accumulate in a thread-private variable and store it once. In a parallel loop, increase \
         the schedule's chunk size."
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::SharingKind;

    use crate::sharing::tests::*;
    use crate::testing::*;

    #[test]
    fn fires_only_within_its_thresholds() {
        check_common_thresholds("false-sharing", &build_sharing_profile(SharingKind::False));
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_sharing_profile(SharingKind::False),
            &[
                (
                    "two writers",
                    &|_| {},
                    json!([{
                        "rule": "false-sharing", "line": 1, "severity": "high", "cause": "false-sharing of x", "advice": "pad it to 64 B",
                        "message": "2 threads access different bytes of one 64 B cache line of `x`, with no barrier in \
                            between: thread 0 writes bytes 0-7 (app.c:1), thread 1 writes bytes 8-15 (app.c:1). At \
                            most 2.0 million of this source line's accesses to it (50%, estimated) cause a \
                            cache-to-cache transfer.",
                        "evidence": {
                            "object": "x", "variable": "x", "fields": [],
                            "thread_count": 2, "spans_cache_lines": false, "max_transfers": 2e6, "transfer_fraction": 0.5,
                            "accessors": [
                                {"thread": 0, "writes": true, "object": "x", "variable": "x", "field": null, "first_offset": 0, "last_offset": 7, "location": "app.c:1"},
                                {"thread": 1, "writes": true, "object": "x", "variable": "x", "field": null, "first_offset": 8, "last_offset": 15, "location": "app.c:1"},
                            ],
                        },
                    }]),
                ),
                (
                    "only three threads are listed",
                    &|profile| {
                        profile.add_sharing(1, SharingKind::False, 2).object = Some(build_allocation(7));
                        profile.add_sharing(1, SharingKind::False, 3);
                    },
                    json!([{
                        "rule": "false-sharing", "line": 1,
                        "message": "thread 2 writes bytes 16-23 of the data allocated at app.c:7 (app.c:1). At most",
                    }]),
                ),
            ],
        );
    }
}
