//! `serial-kernel`: a kernel that leaves nearly all of a device idle.

use std::fmt;

use serde::Serialize;
use stridescope_profile::units::{format_percent, format_plural};
use stridescope_profile::{Kernel, Profile, Resource, RuleDescription};

use crate::offload::directives::Dialect;
use crate::offload::{LineRows, MIN_LISTED_FRACTION, group_by_line, select_cuda_advice, sum_known_seconds};
use crate::rule::{DraftFinding, Rule, build_line_cause};

const CUDA_ADVICE: &str = "Distribute the loop's iterations over the threads (a grid-stride loop), and launch blocks \
    of 128 to 256 threads. Code that only sets a few values can be fused with the next kernel.";

pub static RULE: Rule = Rule {
    description: RuleDescription {
        name: "serial-kernel",
        resource: Resource::Kernel,
        figure: None,
        meaning: "A kernel runs in one thread or one block, so nearly all of the device is idle.",
        before: &["#pragma omp target", "for (i = 0; i < n; i++)", "    y[i] += x[i];"],
        after: &["#pragma omp target teams distribute parallel for", "for (i = 0; i < n; i++)", "    y[i] += x[i];"],
    },
    evaluate: |context, _| evaluate_rule(context.profile),
};

#[derive(Serialize)]
struct KernelEvidence<'a> {
    kernel: Option<&'a str>,
    grid: Option<u64>,
    block: Option<u64>,
    launches: u64,
    /// Of all kernel time if `timed`, or else of all launches.
    fraction: f64,
    timed: bool,
}

fn evaluate_rule(profile: &Profile) -> Vec<DraftFinding> {
    let is_timed = profile.kernels.iter().all(|row| row.seconds.is_some_and(|seconds| seconds > 0.0));
    let get_cost = |row: &Kernel| row.seconds.filter(|_| is_timed).unwrap_or(row.launches as f64);
    let total_cost: f64 = profile.kernels.iter().map(get_cost).sum();
    let rows = profile.kernels.iter().filter(|row| is_serial(row));
    let lines = group_by_line(rows, |row| &row.location, |row| get_cost(row) / total_cost);
    lines.iter().filter(|line| line.weight >= MIN_LISTED_FRACTION).map(|line| build_draft(line, is_timed)).collect()
}

/// One block is right for a short loop, so it counts only if the log shows that no loop is distributed.
fn is_serial(row: &Kernel) -> bool {
    row.block == Some(1) || row.grid == Some(1) && row.trip_count == Some(0)
}

fn build_draft(line: &LineRows<Kernel>, is_timed: bool) -> DraftFinding {
    let main_row = line.rows[0];
    let evidence = KernelEvidence {
        kernel: main_row.name.as_deref(),
        grid: main_row.grid,
        block: main_row.block,
        launches: line.rows.iter().map(|row| row.launches).fold(0, u64::saturating_add),
        fraction: line.weight,
        timed: is_timed,
    };
    let advice = select_cuda_advice(main_row.api, "its data", || CUDA_ADVICE.to_owned()).unwrap_or_else(|| {
        let dialect = Dialect::new(main_row.api, line.location);
        let openmp = format!("target teams distribute parallel {}", dialect.get_loop_keyword());
        format!(
            "Parallelize its loop with {}. If the compiler found a loop-carried dependence, its report (such as \
             -Minfo=accel) names it: add `private` or `reduction`, or make the pointers `restrict`. Code that only \
             sets a few values can be fused with the next kernel.",
            dialect.format_directive(&openmp, "parallel loop gang vector")
        )
    });
    let cause = build_line_cause("the serial kernel", line.location);
    DraftFinding {
        seconds: sum_known_seconds(line.rows.iter().map(|row| row.seconds)),
        ..DraftFinding::new(&RULE, line.location, line.weight, &evidence, advice, cause)
    }
}

impl fmt::Display for KernelEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "The kernel{} runs in {} of {}, so nearly all of the device is idle: {}, {} of all {}.",
            self.kernel.map_or(String::new(), |name| format!(" `{name}`")),
            self.grid.map_or("blocks".to_owned(), |grid| format_plural(grid, "block", "blocks")),
            self.block.map_or("threads".to_owned(), |block| format_plural(block, "thread", "threads")),
            format_plural(self.launches, "launch", "launches"),
            format_percent(self.fraction),
            if self.timed { "kernel time" } else { "launches" },
        )
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use stridescope_profile::{OffloadApi, Profile};

    use crate::testing::*;

    fn build_kernel_profile() -> Profile {
        let mut profile = build_profile();
        profile.add_kernel(1, 1.0).block = Some(1);
        profile
    }

    #[test]
    fn fires_only_within_its_thresholds() {
        let set_shape = |profile: &mut Profile, block_count: f64, trip_count: f64| {
            profile.kernels[0].block = Some(128);
            profile.kernels[0].grid = Some(block_count as u64);
            profile.kernels[0].trip_count = Some(trip_count as u64);
        };
        let finding = json!({"rule": "serial-kernel", "line": 1, "seconds": 1, "partial_evidence": {"launches": 1}});
        check_thresholds(
            &build_kernel_profile(),
            finding,
            &[
                ("threads per block", 1.0, 2.0, &|profile, count| profile.kernels[0].block = Some(count as u64)),
                ("blocks", 1.0, 2.0, &|profile, count| set_shape(profile, count, 0.0)),
                ("trip count", 0.0, 1.0, &|profile, count| set_shape(profile, 1.0, count)),
                ("fraction of the time", 0.0051, 0.0049, &|profile, fraction| {
                    _ = profile.add_kernel(99, 1.0 / fraction - 1.0)
                }),
                ("untimed launches of another kernel", 199.0, 200.0, &|profile, count| {
                    profile.add_kernel(99, 0.0).launches = count as u64;
                }),
            ],
        );
    }

    #[test]
    fn reports_its_evidence() {
        let list_finding = |advice: &str| json!([{"rule": "serial-kernel", "line": 1, "advice": advice}]);
        check_cases(
            &build_kernel_profile(),
            &[
                (
                    "C",
                    &|_| {},
                    json!([{
                        "rule": "serial-kernel", "line": 1, "resource": "kernel", "cause": "the serial kernel at app.c:1",
                        "message": "The kernel `main` runs in 80 blocks of 1 thread", "advice": "`#pragma omp target teams distribute parallel for`",
                        "evidence": {"kernel": "main", "grid": 80, "block": 1, "launches": 1, "fraction": 1, "timed": true},
                    }]),
                ),
                (
                    "Fortran",
                    &|profile| std::sync::Arc::make_mut(&mut profile.kernels[0].location).file = Some("app.F90".into()),
                    list_finding("`!$omp target teams distribute parallel do`"),
                ),
                (
                    "CUDA",
                    &|profile| profile.kernels[0].api = Some(OffloadApi::Cuda),
                    list_finding("blocks of 128 to 256 threads"),
                ),
            ],
        );
    }
}
