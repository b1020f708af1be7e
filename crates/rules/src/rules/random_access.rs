//! `random-access`: irregular accesses at computed addresses, such as hashes, random numbers and searches.

use stridescope_profile::{AddressSource, Figure, Resource, RuleDescription};

use crate::access_kind::is_unordered;
use crate::cache_lines::{CacheLineEvidence, CacheLineRule};
use crate::rule::Rule;
use crate::wording::describe_accesses;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "random-access",
        resource: Resource::Cpu,
        figure: Some(Figure::AccessPattern),
        meaning: "A line makes irregular accesses to a large table at computed addresses, such as those of a hash, a \
                  random number or a search.",
        before: &["for (i = 0; i < n; i++)", "    hits += table[hash(key[i])];"],
        after: &[
            "partition_by_hash(key, n);  /* each partition fits in cache */",
            "for (i = 0; i < n; i++)",
            "    hits += table[hash(key[i])];",
        ],
    },
    evaluate: |context, _| CACHE_LINE_RULE.evaluate(context),
};

static CACHE_LINE_RULE: CacheLineRule = CacheLineRule {
    rule: &RULE,
    matches: |stream, _| {
        is_unordered(stream) && matches!(stream.address_source, Some(AddressSource::Computed | AddressSource::Hashed))
    },
    is_latency_bound: false,
    describe_accesses: |evidence| {
        format!("Irregular {}, at computed addresses,", describe_accesses(evidence.op, evidence.object))
    },
    format_advice: |CacheLineEvidence { object, .. }| {
        format!(
            "Batch the accesses: compute many addresses first, then sort or prefetch them before they are used. \
             For a search, put a small cache-resident index in front of {object}."
        )
    },
};

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{AddressSource, Op, Pattern};

    use crate::cache_lines::tests::*;
    use crate::testing::*;

    #[test]
    fn fires_only_within_its_thresholds() {
        let base = build_base_profile(Pattern::Irregular, AddressSource::Hashed);
        check_common_thresholds("random-access", &base);
        check_line_use_threshold("random-access", &base);
        check_irregular_thresholds("random-access", &base);
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_base_profile(Pattern::Irregular, AddressSource::Computed),
            &[(
                "stores at random numbers",
                &|profile| profile.streams[0].op = Op::Store,
                json!([{
                    "rule": "random-access", "line": 1, "seconds": 4.375, "message": "Irregular stores to `x`, at computed addresses",
                    "partial_evidence": {"address_source": "computed", "op": "store"},
                }]),
            )],
        );
    }
}
