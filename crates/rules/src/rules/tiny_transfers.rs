//! `tiny-transfers`: many copies whose time is all latency.

use std::fmt;

use rustc_hash::FxHashMap;
use serde::Serialize;
use stridescope_profile::units::{format_bytes, format_percent, format_plural};
use stridescope_profile::{Figure, OffloadApi, Profile, Resource, RuleDescription, SpreadMetric, Transfer};

use crate::offload::directives::Dialect;
use crate::offload::variables::VariableList;
use crate::offload::{
    LineRows, MIN_SAVINGS_FRACTION, group_by_line, select_cuda_advice, sum_known_seconds, sum_totals,
};
use crate::rule::{DraftFinding, Rule, build_line_cause};

/// A copy's latency, as the bytes that a bus moves in that time: 10 microseconds at 10 GB/s.
const LATENCY_BYTES: f64 = 100_000.0;

/// The copies that one process must make at one source line.
const MIN_COPY_COUNT: u64 = 32;

/// A reduction's result has to be copied back, so copies that come with a kernel launch need a higher count.
const MAX_RESULT_COPIES_PER_LAUNCH: u64 = 2;
const MIN_RESULT_COPY_COUNT: u64 = 1000;

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "tiny-transfers",
        resource: Resource::Transfer,
        figure: Some(Figure::Transfers),
        meaning: "A line makes many small, latency-bound copies, each of which takes about 10 microseconds regardless \
                  of its size.",
        before: &["for (i = 0; i < n; i++) {", "    #pragma omp target update to(u[i:1])", "}"],
        after: &["#pragma omp target update to(u[:n])"],
    },
    evaluate: |context, _| evaluate_rule(context.profile),
};

#[derive(Serialize)]
struct TinyTransferEvidence<'a> {
    variables: VariableList<'a>,
    count: u64,
    mean_bytes: u64,
    /// Of the number of all transfers.
    fraction: f64,
    predicted: bool,
    /// Whether they are few enough to be the kernels' results.
    kernel_results: bool,
}

fn evaluate_rule(profile: &Profile) -> Vec<DraftFinding> {
    let total_cost: f64 = profile.transfers.iter().map(compute_cost).sum();
    let transfer_count: f64 = profile.transfers.iter().map(|row| row.count.unwrap_or(1) as f64).sum();
    let mut launch_counts = FxHashMap::<_, u64>::default();
    for row in &profile.kernels {
        let count = launch_counts.entry(&row.location).or_default();
        *count = count.saturating_add(row.launches);
    }
    let total_launches = launch_counts.values().copied().fold(0, u64::saturating_add);
    let rank_count = profile.count_ranks().max(1) as u64;
    let max_rank_counts: FxHashMap<_, _> = (profile.spreads.iter())
        .filter(|row| row.metric == SpreadMetric::TinyTransfers)
        .map(|row| (&row.location, row.max as u64))
        .collect();
    let build_draft = |LineRows { location, rows, weight }: LineRows<Transfer>| {
        let api = rows[0].api;
        let totals = sum_totals(&rows, |row| row.kinds.tiny);
        // The thresholds apply to one process, so that more ranks do not make a finding.
        let mut process_counts = FxHashMap::<_, u64>::default();
        for row in &rows {
            let count = process_counts.entry(row.context.process).or_default();
            *count = count.saturating_add(row.kinds.tiny.count);
        }
        if let Some(count) = process_counts.get_mut(&None) {
            *count = max_rank_counts.get(location).copied().unwrap_or(*count / rank_count);
        }
        // A directive launches and copies on one source line, and CUDA on two.
        let launch_count = match api {
            Some(OffloadApi::Cuda) => total_launches,
            _ => launch_counts.get(location).copied().unwrap_or(0),
        };
        let kernel_results = totals.count <= launch_count.saturating_mul(MAX_RESULT_COPIES_PER_LAUNCH);
        let min_count = if kernel_results { MIN_RESULT_COPY_COUNT } else { MIN_COPY_COUNT };
        if weight < MIN_SAVINGS_FRACTION || process_counts.into_values().max()? < min_count {
            return None;
        }
        let evidence = TinyTransferEvidence {
            variables: rows.iter().map(|row| row.variable.as_ref()).collect(),
            count: totals.count,
            mean_bytes: totals.bytes / totals.count,
            fraction: totals.count as f64 / transfer_count,
            predicted: rows[0].is_predicted,
            kernel_results,
        };
        let advice = format_advice(&evidence, api, Dialect::new(api, location));
        let estimate_seconds = |row: &&Transfer| Some(row.seconds? * compute_tiny_cost(row) / compute_cost(row));
        Some(DraftFinding {
            seconds: sum_known_seconds(rows.iter().map(estimate_seconds)),
            ..DraftFinding::new(
                &RULE,
                location,
                weight,
                &evidence,
                advice,
                build_line_cause("the small copies", location),
            )
        })
    };
    let rows = profile.transfers.iter().filter(|row| row.kinds.tiny.count > 0 && !row.is_metadata);
    let lines = group_by_line(rows, |row| &row.location, |row| compute_tiny_cost(row) / total_cost);
    lines.into_iter().filter_map(build_draft).collect()
}

/// In bytes, latency included.
fn compute_cost(row: &Transfer) -> f64 {
    row.count.unwrap_or(1) as f64 * LATENCY_BYTES + row.bytes.unwrap_or(0) as f64
}

fn compute_tiny_cost(row: &Transfer) -> f64 {
    row.kinds.tiny.count as f64 * LATENCY_BYTES
}

fn format_advice(evidence: &TinyTransferEvidence, api: Option<OffloadApi>, dialect: Dialect) -> String {
    let variables = &evidence.variables;
    let cuda_advice = select_cuda_advice(api, variables, || {
        format!(
            "Batch the copies: pack the sections of {variables} into one buffer and transfer it once, outside the \
             loop. Pass a scalar as a kernel argument, and copy a result back only every few iterations."
        )
    });
    cuda_advice.unwrap_or_else(|| match evidence.kernel_results {
        true => format!(
            "Keep {variables} resident on the device in a {} region and copy it back only every few iterations. Pass a \
             value that the kernel only reads as `firstprivate`.",
            dialect.format_directive("target data", "data")
        ),
        false => format!(
            "Transfer {variables} with one {} of a contiguous section, outside the loop; pack noncontiguous sections \
             into a buffer first. Pass a scalar as `firstprivate`.",
            dialect.format_directive("target update", "update")
        ),
    })
}

impl fmt::Display for TinyTransferEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "The line {} {} in {} of {} on average, {} of all transfers. On a GPU each has a latency of about 10 \
             microseconds, regardless of its size.",
            if self.predicted { "would copy" } else { "copies" },
            self.variables,
            format_plural(self.count, "transfer", "transfers"),
            format_bytes(self.mean_bytes),
            format_percent(self.fraction),
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{CountAndBytes, OffloadApi, Profile, Transfer};

    use crate::testing::*;

    /// Copies of 8 B on line 1.
    fn add_tiny_copies(profile: &mut Profile, count: f64) -> &mut Transfer {
        let totals = CountAndBytes { count: count as u64, bytes: 8 * count as u64 };
        let row = profile.add_transfer(1, totals.count, totals.bytes);
        row.kinds.tiny = totals;
        row
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let finding = json!({"rule": "tiny-transfers", "line": 1, "partial_evidence": {"mean_bytes": 8, "kernel_results": false}});
        check_thresholds(
            &build_profile(),
            finding,
            &[
                ("copies", 32.0, 31.0, &|profile, count| _ = add_tiny_copies(profile, count)),
                ("copies in each of two processes", 32.0, 31.0, &|profile, count| {
                    (0..2).for_each(|process| add_tiny_copies(profile, count).context.process = Some(process));
                }),
                ("copies in each of 66 ranks", 32.0, 31.0, &|profile, count| {
                    add_tiny_copies(profile, count);
                    *profile = merge_ranks(vec![profile.clone(); 66]);
                }),
                ("launches beside 100 copies", 49.0, 50.0, &|profile, count| {
                    add_tiny_copies(profile, 100.0);
                    profile.add_kernel(1, 1.0).launches = count as u64;
                }),
                ("fraction of the cost, at 100 kB per copy", 0.0501, 0.0499, &|profile, fraction| {
                    add_tiny_copies(profile, 100.0);
                    profile.add_transfer(99, 1, (1e7 / fraction) as u64 - 10_100_800);
                }),
            ],
        );
        let finding = json!({"rule": "tiny-transfers", "line": 1, "advice": "copy it back only", "partial_evidence": {"kernel_results": true}});
        check_thresholds(
            &build_profile(),
            finding,
            &[("copies of results", 1000.0, 999.0, &|profile, count| {
                add_tiny_copies(profile, count);
                profile.add_kernel(1, 1.0).launches = 1000;
            })],
        );
    }

    #[test]
    fn reports_its_evidence() {
        let mut base = build_profile();
        add_tiny_copies(&mut base, 100.0);
        check_cases(
            &base,
            &[
                (
                    "OpenMP",
                    &|_| {},
                    json!([{
                        "rule": "tiny-transfers", "line": 1, "seconds": 1e7 / (1e7 + 800.0), "cause": "the small copies at app.c:1",
                        "message": "The line copies `a` in 100 transfers of 8 B on average, 100% of all transfers.",
                        "advice": "one `#pragma omp target update` of a contiguous section",
                        "evidence": {
                            "variables": ["a"], "count": 100, "mean_bytes": 8, "fraction": 1, "predicted": false, "kernel_results": false,
                        },
                    }]),
                ),
                ("descriptors", &|profile| profile.transfers[0].is_metadata = true, json!([])),
                (
                    "results of a CUDA kernel on another line",
                    &|profile| {
                        profile.transfers[0].api = Some(OffloadApi::Cuda);
                        profile.add_kernel(2, 1.0).launches = 100;
                    },
                    json!([]),
                ),
            ],
        );
    }
}
