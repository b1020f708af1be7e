//! `duplicate-transfer`: a copy of content that its destination already has.

use stridescope_profile::{CountAndBytes, Figure, Resource, RuleDescription, TransferKinds};

use crate::offload::wasted_transfers::{self, TransferEvidence, TransferRule};
use crate::rule::Rule;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "duplicate-transfer",
        resource: Resource::Transfer,
        figure: Some(Figure::Transfers),
        meaning: "A line copies content that the destination already has.",
        before: &[
            "for (step = 0; step < steps; step++) {",
            "    #pragma omp target map(to: table[:n])",
            "    advance(table);",
            "}",
        ],
        after: &[
            "#pragma omp target data map(to: table[:n])",
            "for (step = 0; step < steps; step++) {",
            "    #pragma omp target",
            "    advance(table);",
            "}",
        ],
    },
    evaluate: |context, _| wasted_transfers::evaluate_rule(context.profile, &DuplicateTransfer),
};

struct DuplicateTransfer;

impl TransferRule for DuplicateTransfer {
    fn get_rule(&self) -> &'static Rule {
        &RULE
    }

    fn get_totals(&self, kinds: &TransferKinds) -> CountAndBytes {
        kinds.duplicate
    }

    fn count_unclaimed_bytes(&self, kinds: &TransferKinds) -> u64 {
        kinds.wasted.bytes.saturating_sub(kinds.unused.bytes)
    }

    fn describe_waste(&self, _: &TransferEvidence) -> &'static str {
        "although the same content was copied there before"
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{CountAndBytes, OffloadApi, TransferKinds};

    use crate::offload::wasted_transfers::tests::*;
    use crate::testing::*;

    fn set_waste(kinds: &mut TransferKinds, totals: CountAndBytes) {
        kinds.duplicate = totals;
        kinds.wasted = totals;
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        check_common_thresholds("duplicate-transfer", set_waste);
        check_single_transfer_threshold("duplicate-transfer", set_waste, |_| {});
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_transfer_profile(set_waste),
            &[
                (
                    "update",
                    &|_| {},
                    json!([{
                        "rule": "duplicate-transfer", "line": 1, "severity": "high", "resource": "transfer", "seconds": 0.9,
                        "cause": "the copies of a at app.c:1", "advice": "run `#pragma omp target update` only after it has changed",
                        "message": "The line copies `a` to the device although the same content was copied there \
                            before: 9 transfers, 879 KiB, 90% of all bytes transferred.",
                        "evidence": {
                            "variables": ["a"], "direction": "to_device", "api": "OpenMP", "count": 9, "bytes": 900_000,
                            "fraction": 0.9, "predicted": false, "hashed": true, "reupload": false,
                        },
                    }]),
                ),
                (
                    "map clause in a loop",
                    &|profile| profile.add_mapping(1, 2, 200_000).repeated = CountAndBytes::new_single(100_000),
                    json!([{
                        "rule": "duplicate-transfer", "line": 1, "cause": "a data region for main in app.c",
                        "advice": "put `#pragma omp target data map(to: a)` around the loop",
                    }]),
                ),
                (
                    "CUDA",
                    &|profile| {
                        profile.transfers[0].api = Some(OffloadApi::Cuda);
                        profile.transfers[0].variable = Some(build_allocation(7));
                    },
                    json!([{
                        "rule": "duplicate-transfer", "line": 1, "advice": "Copy the data allocated at app.c:7 once",
                        "partial_evidence": {"variables": ["app.c:7"]},
                    }]),
                ),
            ],
        );
    }
}
