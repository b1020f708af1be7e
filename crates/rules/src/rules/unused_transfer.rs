//! `unused-transfer`: an upload that no kernel can have read.

use stridescope_profile::{CountAndBytes, Figure, Resource, RuleDescription, TransferKinds};

use crate::offload::residency::{Fix, Residency};
use crate::offload::variables::VariableList;
use crate::offload::wasted_transfers::{self, TransferEvidence, TransferLine, TransferRule};
use crate::rule::Rule;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "unused-transfer",
        resource: Resource::Transfer,
        figure: Some(Figure::Transfers),
        meaning: "Data is copied to a device, and is overwritten or freed before any kernel runs.",
        before: &["#pragma omp target enter data map(to: u[:n])", "fill(u);", "#pragma omp target update to(u[:n])"],
        after: &["#pragma omp target enter data map(alloc: u[:n])", "fill(u);", "#pragma omp target update to(u[:n])"],
    },
    evaluate: |context, _| wasted_transfers::evaluate_rule(context.profile, &UnusedTransfer),
};

struct UnusedTransfer;

impl TransferRule for UnusedTransfer {
    fn get_rule(&self) -> &'static Rule {
        &RULE
    }

    fn get_totals(&self, kinds: &TransferKinds) -> CountAndBytes {
        kinds.unused
    }

    fn count_unclaimed_bytes(&self, kinds: &TransferKinds) -> u64 {
        kinds.wasted.bytes
    }

    fn describe_waste(&self, _: &TransferEvidence) -> &'static str {
        "and no kernel runs before that copy is overwritten or freed, or the run ends"
    }

    fn advise_directives(&self, line: &TransferLine, _: &Residency) -> Fix {
        line.build_local_fix(format!(
            "Do not copy {} here: remove the clause, or write {} if only the allocation is needed. The copy is necessary \
             if CUDA, a library or MPI reads it on the device.",
            line.list_variables(),
            line.format_clauses(false)
        ))
    }

    fn advise_cuda(&self, variables: &VariableList) -> String {
        format!("Remove this copy to {variables}, unless MPI or another process reads the device's memory.")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{CountAndBytes, OffloadApi, TransferKinds};

    use crate::offload::wasted_transfers::tests::*;
    use crate::testing::*;

    fn set_waste(kinds: &mut TransferKinds, totals: CountAndBytes) {
        kinds.unused = totals;
        kinds.wasted = totals;
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        check_common_thresholds("unused-transfer", set_waste);
        check_single_transfer_threshold("unused-transfer", set_waste, |_| {});
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_transfer_profile(set_waste),
            &[
                (
                    "OpenACC",
                    &|profile| profile.transfers[0].api = Some(OffloadApi::OpenAcc),
                    json!([{
                        "rule": "unused-transfer", "line": 1, "seconds": 0.9, "advice": "write `create(a)`",
                        "partial_evidence": {"api": "OpenACC", "bytes": 900_000},
                    }]),
                ),
                (
                    "the time of a transfer goes to its first kind",
                    &|profile| {
                        let kinds = &mut profile.transfers[0].kinds;
                        kinds.unused = CountAndBytes { count: 5, bytes: 500_000 };
                        kinds.duplicate = CountAndBytes { count: 3, bytes: 300_000 };
                        kinds.round_trip = kinds.wasted;
                        kinds.repeated = kinds.wasted;
                    },
                    json!([
                        {"rule": "unused-transfer", "line": 1, "seconds": 0.5},
                        {"rule": "duplicate-transfer", "line": 1, "seconds": 0.3},
                        {"rule": "round-trip-transfer", "line": 1, "seconds": 0.1},
                        {"rule": "repeated-transfer", "line": 1, "seconds": 0},
                    ]),
                ),
            ],
        );
    }
}
