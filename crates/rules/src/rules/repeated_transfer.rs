//! `repeated-transfer`: the same range copied repeatedly. Without content hashes, that is not proof of waste.

use stridescope_profile::{
    CountAndBytes, Figure, OffloadApi, Resource, RuleDescription, Severity, Transfer, TransferKinds,
};

use crate::offload::residency::{Fix, Residency};
use crate::offload::wasted_transfers::{self, TransferEvidence, TransferLine, TransferRule, is_reupload};
use crate::rule::{DraftFinding, Rule};

/// Ranks these findings after those that prove a transfer unnecessary.
const PRIORITY_DIVISOR: f64 = 1000.0;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "repeated-transfer",
        resource: Resource::Transfer,
        figure: Some(Figure::Transfers),
        meaning: "A line repeatedly copies the same range, whose content may not have changed.",
        before: &["do step = 1, steps", "  !$acc kernels copy(u)", "  ...", "  !$acc end kernels", "end do"],
        after: &[
            "!$acc data copy(u)",
            "do step = 1, steps",
            "  !$acc kernels",
            "  ...",
            "  !$acc end kernels",
            "end do",
            "!$acc end data",
        ],
    },
    evaluate: |context, _| wasted_transfers::evaluate_rule(context.profile, &RepeatedTransfer),
};

struct RepeatedTransfer;

impl TransferRule for RepeatedTransfer {
    fn get_rule(&self) -> &'static Rule {
        &RULE
    }

    fn get_totals(&self, kinds: &TransferKinds) -> CountAndBytes {
        kinds.repeated
    }

    fn count_unclaimed_bytes(&self, kinds: &TransferKinds) -> u64 {
        let claimed_bytes = [kinds.unused.bytes, kinds.duplicate.bytes, kinds.round_trip.bytes];
        claimed_bytes.into_iter().fold(kinds.repeated.bytes, u64::saturating_sub)
    }

    fn describe_waste(&self, evidence: &TransferEvidence) -> &'static str {
        match (evidence.hashed, evidence.reupload) {
            (true, _) => "repeatedly, with unchanged content",
            (false, true) => "directly after it was copied to the host, with no kernel in between",
            (false, false) => "repeatedly",
        }
    }

    fn advise_directives(&self, line: &TransferLine, residency: &Residency) -> Fix {
        match line.rows[0].count == Some(1) && is_reupload(line.rows[0]) {
            true => residency.advise_region_around_kernels(line.location, &line.rows),
            false => line.advise_keeping_on_device(residency),
        }
    }

    fn is_single_transfer_wasteful(&self, rows: &[&Transfer]) -> bool {
        rows.iter().any(|row| is_reupload(row))
    }

    fn get_count_nouns(&self, evidence: &TransferEvidence) -> [&'static str; 2] {
        if evidence.reupload { ["transfer", "transfers"] } else { ["repeat", "repeats"] }
    }

    fn describe_uncertainty(&self, evidence: &TransferEvidence) -> Option<&'static str> {
        (!evidence.hashed).then_some(match evidence.api {
            Some(OffloadApi::Cuda) => "The content was not hashed, and may have changed.",
            _ => "The log cannot show whether the content changed, as it does in a halo exchange.",
        })
    }

    fn adjust_draft(&self, draft: &mut DraftFinding, evidence: &TransferEvidence) {
        // With hashes, `duplicate-transfer` reports the same copies.
        draft.severity = draft.severity.min(if evidence.hashed { Severity::Low } else { Severity::Medium });
        draft.priority /= PRIORITY_DIVISOR;
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{CountAndBytes, Direction, Transfer, TransferKinds};

    use crate::offload::wasted_transfers::tests::*;
    use crate::testing::*;

    fn set_waste(kinds: &mut TransferKinds, totals: CountAndBytes) {
        kinds.repeated = totals;
    }

    fn make_single_reupload(row: &mut Transfer) {
        row.has_contents = false;
        row.count = Some(1);
        row.kinds.repeated.count = 1;
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        check_common_thresholds("repeated-transfer", set_waste);
        check_single_transfer_threshold("repeated-transfer", set_waste, make_single_reupload);
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_transfer_profile(set_waste),
            &[
                (
                    "live run",
                    &|_| {},
                    json!([{
                        "rule": "repeated-transfer", "line": 1, "severity": "low", "seconds": 0.9,
                        "message": "with unchanged content: 9 repeats", "partial_evidence": {"hashed": true},
                    }]),
                ),
                (
                    "log",
                    &|profile| profile.transfers[0].has_contents = false,
                    json!([{
                        "rule": "repeated-transfer", "line": 1, "severity": "medium", "message": "The log cannot show",
                        "partial_evidence": {"hashed": false, "reupload": false},
                    }]),
                ),
                ("one repeat", &|profile| profile.transfers[0].kinds.repeated.count = 1, json!([])),
                (
                    "upload between two kernels",
                    &|profile| {
                        make_single_reupload(&mut profile.transfers[0]);
                        profile.add_transfer(2, 1, 900_000).direction = Direction::ToHost;
                    },
                    json!([{
                        "rule": "repeated-transfer", "line": 1, "advice": "map(tofrom: a)` around the kernels before and after",
                        "partial_evidence": {"reupload": true},
                    }]),
                ),
                (
                    "without times, proof ranks first",
                    &|profile| {
                        profile.add_transfer(2, 2, 200_000).kinds.duplicate = CountAndBytes::new_single(100_000);
                        profile.transfers.iter_mut().for_each(|row| row.seconds = None);
                    },
                    json!([{"rule": "duplicate-transfer", "line": 2}, {"rule": "repeated-transfer", "line": 1, "seconds": null}]),
                ),
            ],
        );
    }
}
