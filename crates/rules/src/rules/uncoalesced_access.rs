//! `uncoalesced-access`: warps that fetch more sectors than their bytes need.

use std::fmt;

use serde::Serialize;
use stridescope_profile::{AccessStream, Figure, Op, Pattern, Resource, RuleDescription, SECTOR_BYTES};

use crate::context::Context;
use crate::rule::{DraftFinding, Rule};
use crate::warps::{WarpLine, WarpWaste, get_lane_stride, group_by_line};
use crate::wording::{ObjectLabel, describe_accesses};

/// Of a stream's sectors. A misaligned warp fetches 5 sectors instead of 4, which is not worth a change.
const MIN_EXCESS_FRACTION: f64 = 0.4;
const MIN_SAVINGS_FRACTION: f64 = 0.02;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "uncoalesced-access",
        resource: Resource::Kernel,
        figure: Some(Figure::AccessPattern),
        meaning: "The lanes of a warp access noncontiguous addresses in global memory, so a request fetches many more \
                  32-byte sectors than its bytes need.",
        before: &["sum += a[threadIdx.x * columns + k];"],
        after: &["sum += a_transposed[k * rows + threadIdx.x];"],
    },
    evaluate: |context, _| evaluate_rule(context),
};

#[derive(Serialize)]
struct CoalescingEvidence<'a> {
    object: ObjectLabel<'a>,
    op: Op,
    pattern: Pattern,
    stride_bytes: Option<u64>,
    /// Means for one request.
    sectors: f64,
    needed_sectors: f64,
}

fn evaluate_rule(context: &Context) -> Vec<DraftFinding> {
    let is_uncoalesced = |stream: &&AccessStream| {
        stream.warps.sectors > 0
            && stream.warps.needed_sectors as f64 <= (1.0 - MIN_EXCESS_FRACTION) * stream.warps.sectors as f64
    };
    let build_draft = |line: WarpLine| {
        let stream = line.get_main_stream();
        let waste = WarpWaste {
            excess_transactions: line.sum_counts(|stream| stream.warps.sectors - stream.warps.needed_sectors),
            evidence: CoalescingEvidence {
                object: ObjectLabel(stream.object.as_ref()),
                op: stream.op,
                pattern: stream.pattern,
                stride_bytes: get_lane_stride(stream),
                sectors: line.average_per_request(|stream| stream.warps.sectors),
                needed_sectors: line.average_per_request(|stream| stream.warps.needed_sectors),
            },
            advice: get_advice(stream),
        };
        line.build_draft(&RULE, &context.warp_costs, MIN_SAVINGS_FRACTION, waste)
    };
    group_by_line(context.profile.iter_warp_streams().filter(is_uncoalesced), true).filter_map(build_draft).collect()
}

fn get_advice(stream: &AccessStream) -> &'static str {
    match (stream.pattern, stream.op) {
        (Pattern::Irregular, Op::Load) => {
            "Sort or renumber the work so that adjacent threads use adjacent indices. If a block reuses a range, load it \
             once with coalesced reads into shared memory and gather from there."
        }
        (Pattern::Irregular, Op::Store) => {
            "Sort or bin the updates so that adjacent threads write adjacent elements, or collect a block's updates in \
             shared memory and write them out in order."
        }
        _ => {
            "Map threadIdx.x to the contiguous index, and store each field in a separate array (a structure of arrays, \
             SoA). If another array needs this order, as in a transpose, stage tiles in shared memory."
        }
    }
}

impl fmt::Display for CoalescingEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let accesses = match self.object.0 {
            Some(_) => describe_accesses(self.op, self.object),
            None => describe_accesses(self.op, "global memory"),
        };
        match (self.pattern, self.op, self.stride_bytes) {
            (Pattern::Irregular, Op::Load, _) => write!(out, "Irregular {accesses} (a gather)")?,
            (Pattern::Irregular, Op::Store, _) => write!(out, "Irregular {accesses} (a scatter)")?,
            (.., Some(stride_bytes)) => write!(
                out,
                "Strided {accesses}, with a stride of {stride_bytes} B between \
                lanes,"
            )?,
            (.., None) => write!(out, "The {accesses}")?,
        }
        let Self { sectors, needed_sectors, .. } = self;
        write!(
            out,
            " are uncoalesced: {sectors:.1} sectors of {SECTOR_BYTES} B per request instead of \
            {needed_sectors:.1}"
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{Op, Pattern, Profile};

    use crate::testing::*;

    /// Each request of line 1 fetches 32 sectors, and needs 8.
    fn build_warp_profile() -> Profile {
        let mut profile = build_profile();
        let counts = &mut profile.add_warp_stream(1).warps;
        counts.sectors = 32_000;
        counts.needed_sectors = 8000;
        profile
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let finding = json!({"rule": "uncoalesced-access", "line": 1, "partial_evidence": {"sectors": 32}});
        check_thresholds(
            &build_warp_profile(),
            finding,
            &[
                ("needed sectors", 19_199.0, 19_201.0, &|profile, count| {
                    profile.streams[0].warps.needed_sectors = count as u64
                }),
                ("savings fraction", 0.0201, 0.0199, &|profile, fraction| {
                    let counts = &mut profile.add_warp_stream(99).warps;
                    counts.sectors = (24_000.0 / fraction) as u64 - 32_000;
                    counts.needed_sectors = counts.sectors;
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
                    "timed kernel",
                    &|profile| _ = profile.add_kernel(50, 2.0),
                    json!([{
                        "rule": "uncoalesced-access", "line": 1, "resource": "kernel", "seconds": 1.5, "advice": "Map threadIdx.x",
                        "cause": "uncoalesced-access of the loads by the line in app.c:1",
                        "message": "The line takes an estimated 2.00 s (100% of the kernels' time). Strided loads from \
                            `x`, with a stride of 128 B between lanes, are uncoalesced: 32.0 sectors of 32 B per \
                            request instead of 8.0 (1.0 thousand requests, 32 lanes active).",
                        "evidence": {
                            "subject": "line", "pc": null, "kernel_seconds": 2, "fraction": 1, "requests": 1000, "estimated": false,
                            "active_lanes": 32, "object": "x", "op": "load", "pattern": "strided", "stride_bytes": 128, "sectors": 32,
                            "needed_sectors": 8,
                        },
                    }]),
                ),
                (
                    "untimed scatter",
                    &|profile| {
                        profile.streams[0].op = Op::Store;
                        profile.streams[0].pattern = Pattern::Irregular;
                    },
                    json!([{
                        "rule": "uncoalesced-access", "line": 1, "seconds": null, "message": "Irregular stores to `x` (a scatter)",
                        "advice": "bin the updates", "partial_evidence": {"kernel_seconds": null, "stride_bytes": null},
                    }]),
                ),
            ],
        );
    }
}
