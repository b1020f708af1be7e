//! `round-trip-transfer`: data that is copied back unchanged.

use stridescope_profile::{CountAndBytes, Direction, Figure, Resource, RuleDescription, TransferKinds};

use crate::offload::residency::{Fix, Residency};
use crate::offload::variables::VariableList;
use crate::offload::wasted_transfers::{self, TransferEvidence, TransferLine, TransferRule};
use crate::rule::Rule;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "round-trip-transfer",
        resource: Resource::Transfer,
        figure: Some(Figure::Transfers),
        meaning: "Data is copied back to its source unchanged.",
        before: &["#pragma omp target map(tofrom: x[:n], y[:n])", "scale(x, y);  /* only reads x */"],
        after: &["#pragma omp target map(to: x[:n]) map(tofrom: y[:n])", "scale(x, y);"],
    },
    evaluate: |context, _| wasted_transfers::evaluate_rule(context.profile, &RoundTripTransfer),
};

struct RoundTripTransfer;

impl TransferRule for RoundTripTransfer {
    fn get_rule(&self) -> &'static Rule {
        &RULE
    }

    fn get_totals(&self, kinds: &TransferKinds) -> CountAndBytes {
        kinds.round_trip
    }

    fn count_unclaimed_bytes(&self, kinds: &TransferKinds) -> u64 {
        [kinds.unused.bytes, kinds.duplicate.bytes].into_iter().fold(kinds.wasted.bytes, u64::saturating_sub)
    }

    fn describe_waste(&self, _: &TransferEvidence) -> &'static str {
        "although it is unchanged since its copy in the opposite direction"
    }

    fn advise_directives(&self, line: &TransferLine, residency: &Residency) -> Fix {
        let variables = line.list_variables();
        let clauses = line.format_clauses(true);
        let is_in_loop = line.is_in_mapping_loop(residency);
        if !is_in_loop && line.rows[0].direction == Direction::ToHost {
            return line.build_local_fix(format!(
                "The device does not change {variables}. Map it with {clauses}, and remove any update that copies it \
                 to the host."
            ));
        }
        let mut fix = line.advise_keeping_on_device(residency);
        if line.rows.iter().all(|row| row.direction == Direction::ToHost) {
            fix.advice += &format!(" This line's kernel only reads {variables}, so {clauses} is sufficient here.");
        }
        fix
    }

    fn advise_cuda(&self, variables: &VariableList) -> String {
        format!(
            "Remove this copy of {variables}, as its destination already has the same content, and keep the data \
             resident on the device."
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{CountAndBytes, Direction, OffloadApi, TransferKinds};

    use crate::offload::wasted_transfers::tests::*;
    use crate::testing::*;

    fn set_waste(kinds: &mut TransferKinds, totals: CountAndBytes) {
        kinds.round_trip = totals;
        kinds.wasted = totals;
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        check_common_thresholds("round-trip-transfer", set_waste);
        check_single_transfer_threshold("round-trip-transfer", set_waste, |_| {});
    }

    #[test]
    fn advises_a_map_type_for_a_download() {
        let mut base = build_transfer_profile(set_waste);
        base.transfers[0].direction = Direction::ToHost;
        check_cases(
            &base,
            &[
                (
                    "OpenMP",
                    &|_| {},
                    json!([{
                        "rule": "round-trip-transfer", "line": 1, "seconds": 0.9, "advice": "Map it with `map(to: a)`",
                        "partial_evidence": {"direction": "to_host", "bytes": 900_000},
                    }]),
                ),
                (
                    "unknown API",
                    &|profile| profile.transfers[0].api = None,
                    json!([{"rule": "round-trip-transfer", "line": 1, "advice": "`copyin(a)` or `map(to: a)`"}]),
                ),
                (
                    "CUDA",
                    &|profile| profile.transfers[0].api = Some(OffloadApi::Cuda),
                    json!([{"rule": "round-trip-transfer", "line": 1, "advice": "Remove this copy of `a`"}]),
                ),
                (
                    "map clause in a loop",
                    &|profile| profile.add_mapping(1, 2, 200_000).repeated = CountAndBytes::new_single(100_000),
                    json!([{
                        "rule": "round-trip-transfer", "line": 1, "cause": "a data region for main in app.c",
                        "advice": "only reads `a`, so `map(to: a)` is sufficient",
                    }]),
                ),
            ],
        );
    }
}
