//! `pointer-chase`: loads whose result is their own next address.

use stridescope_profile::{AddressSource, Figure, Resource, RuleDescription};

use crate::access_kind::is_unordered;
use crate::cache_lines::{CacheLineEvidence, CacheLineRule};
use crate::rule::Rule;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "pointer-chase",
        resource: Resource::Cpu,
        figure: Some(Figure::AccessPattern),
        meaning: "Each load yields the address of the next, so the processor stalls for the memory latency at every \
                  node and cannot overlap the misses.",
        before: &["for (node = head; node; node = node->next)", "    sum += node->value;"],
        after: &["for (i = 0; i < n; i++)", "    sum += values[i];"],
    },
    evaluate: |context, _| CACHE_LINE_RULE.evaluate(context),
};

static CACHE_LINE_RULE: CacheLineRule = CacheLineRule {
    rule: &RULE,
    matches: |stream, _| {
        is_unordered(stream) && matches!(stream.address_source, Some(AddressSource::Chase | AddressSource::Chased))
    },
    is_latency_bound: true,
    describe_accesses: |CacheLineEvidence { object, address_source, .. }| match address_source {
        Some(AddressSource::Chase) => format!("Dependent loads that chase pointers through {object}"),
        _ => format!("Accesses to {object} that depend on a pointer chase"),
    },
    format_advice: |CacheLineEvidence { object, .. }| {
        format!(
            "Store {object} in an array, in traversal order, or pack several items into each node (an unrolled list). \
             If the order is not known in advance, interleave several traversals so that their cache misses overlap."
        )
    },
};

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{AccessStream, AddressSource, Pattern};

    use crate::cache_lines::tests::*;
    use crate::testing::*;

    #[test]
    fn fires_only_within_its_thresholds() {
        check_common_thresholds("pointer-chase", &build_base_profile(Pattern::Irregular, AddressSource::Chased));
        check_irregular_thresholds("pointer-chase", &build_base_profile(Pattern::Irregular, AddressSource::Chase));
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_base_profile(Pattern::Irregular, AddressSource::Chase),
            &[
                (
                    "fully used cache lines",
                    &|profile| profile.streams[0].line_use = Some(1.0),
                    json!([{
                        "rule": "pointer-chase", "line": 1, "seconds": 5, "message": "Dependent loads that chase pointers through `x`",
                        "partial_evidence": {"address_source": "chase", "line_use": 1, "line_count": 1},
                    }]),
                ),
                (
                    "the stall is sampled on another line",
                    &|profile| {
                        let address_source = Some(AddressSource::Chased);
                        profile.streams.push(AccessStream {
                            location: build_location(99),
                            address_source,
                            ..profile.streams[0].clone()
                        });
                        profile.set_time_fraction(0.1);
                    },
                    json!([{
                        "rule": "pointer-chase", "line": 1, "seconds": 10, "message": "Including the lines that access the same nodes",
                        "partial_evidence": {"line_count": 2, "cpu_seconds": 10, "fraction": 1},
                    }]),
                ),
            ],
        );
    }
}
