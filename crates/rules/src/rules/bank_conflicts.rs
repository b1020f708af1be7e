//! `bank-conflicts`: warps whose accesses to shared memory are serialized.

use std::fmt;

use serde::Serialize;
use stridescope_profile::{AccessStream, Figure, Op, Resource, RuleDescription};

use crate::context::Context;
use crate::rule::{DraftFinding, Rule};
use crate::warps::{WarpLine, WarpWaste, get_lane_stride, group_by_line};
use crate::wording::describe_accesses;

/// A stream must take this many times the passes that it needs.
const MIN_PASS_RATIO: u64 = 2;
const MIN_SAVINGS_FRACTION: f64 = 0.05;

const STRIDED_ADVICE: &str = "Make the stride between lanes an odd number of elements: pad each row of the tile by one, \
    as in tile[32][33], or map threadIdx.x to the contiguous index.";
const IRREGULAR_ADVICE: &str = "Lay the data out so that adjacent threads access adjacent words, or replicate a small \
    table so that each lane accesses a separate bank.";

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "bank-conflicts",
        resource: Resource::Kernel,
        figure: Some(Figure::AccessPattern),
        meaning: "The lanes of a warp access different words in one bank of shared memory, so their accesses are \
                  serialized.",
        before: &["__shared__ float tile[32][32];", "out[i] = tile[threadIdx.x][threadIdx.y];"],
        after: &["__shared__ float tile[32][33];", "out[i] = tile[threadIdx.x][threadIdx.y];"],
    },
    evaluate: |context, _| evaluate_rule(context),
};

#[derive(Serialize)]
struct BankConflictEvidence {
    op: Op,
    stride_bytes: Option<u64>,
    /// Means for one request.
    passes: f64,
    needed_passes: f64,
}

fn evaluate_rule(context: &Context) -> Vec<DraftFinding> {
    let has_conflicts = |stream: &&AccessStream| {
        stream.warps.passes > 0 && stream.warps.passes / MIN_PASS_RATIO >= stream.warps.needed_passes
    };
    let build_draft = |line: WarpLine| {
        let stream = line.get_main_stream();
        let stride_bytes = get_lane_stride(stream);
        let waste = WarpWaste {
            excess_transactions: line.sum_counts(|stream| stream.warps.passes - stream.warps.needed_passes),
            evidence: BankConflictEvidence {
                op: stream.op,
                stride_bytes,
                passes: line.average_per_request(|stream| stream.warps.passes),
                needed_passes: line.average_per_request(|stream| stream.warps.needed_passes),
            },
            advice: if stride_bytes.is_some() { STRIDED_ADVICE } else { IRREGULAR_ADVICE },
        };
        line.build_draft(&RULE, &context.warp_costs, MIN_SAVINGS_FRACTION, waste)
    };
    group_by_line(context.profile.iter_warp_streams().filter(has_conflicts), true).filter_map(build_draft).collect()
}

impl fmt::Display for BankConflictEvidence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let accesses = describe_accesses(self.op, "shared memory");
        match self.stride_bytes {
            Some(stride_bytes) => write!(out, "Strided {accesses}, with a stride of {stride_bytes} B between lanes,")?,
            None => write!(out, "Irregular {accesses}")?,
        }
        let Self { passes, needed_passes, .. } = self;
        write!(out, " have bank conflicts: {passes:.1} passes (wavefronts) per request instead of {needed_passes:.1}")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{Pattern, Profile};

    use crate::testing::*;

    /// Each request of line 1 takes 32 passes, and needs 1.
    fn build_warp_profile() -> Profile {
        let mut profile = build_profile();
        let counts = &mut profile.add_warp_stream(1).warps;
        counts.passes = 32_000;
        counts.needed_passes = 1000;
        profile
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let finding = json!({"rule": "bank-conflicts", "line": 1, "partial_evidence": {"passes": 32}});
        check_thresholds(
            &build_warp_profile(),
            finding,
            &[
                ("needed passes", 16_000.0, 16_001.0, &|profile, count| {
                    profile.streams[0].warps.needed_passes = count as u64
                }),
                ("savings fraction", 0.0501, 0.0499, &|profile, fraction| {
                    let counts = &mut profile.add_warp_stream(99).warps;
                    counts.passes = (31_000.0 / fraction) as u64 - 32_000;
                    counts.needed_passes = counts.passes;
                }),
            ],
        );
    }

    #[test]
    fn reports_its_evidence() {
        check_cases(
            &build_warp_profile(),
            &[
                (
                    "column of a tile",
                    &|profile| _ = profile.add_kernel(50, 3.2),
                    json!([{
                        "rule": "bank-conflicts", "line": 1, "seconds": 3.1, "advice": "tile[32][33]",
                        "message": "32.0 passes (wavefronts) per request instead of 1.0",
                        "partial_evidence": {"op": "load", "stride_bytes": 128, "passes": 32, "needed_passes": 1},
                    }]),
                ),
                (
                    "lookup table",
                    &|profile| profile.streams[0].pattern = Pattern::Irregular,
                    json!([{
                        "rule": "bank-conflicts", "line": 1, "advice": "a separate bank", "partial_evidence": {"stride_bytes": null},
                    }]),
                ),
            ],
        );
    }
}
