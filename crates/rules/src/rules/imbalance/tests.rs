//! Tests of `imbalance`, between threads and between ranks.

use serde_json::json;
use stridescope_profile::{Profile, Runtime};

use crate::testing::*;

/// In the region at line 1, thread 0 works for 6 s (`time[0]`) and thread 1 for 2 s (`time[1]`).
fn build_team_profile() -> Profile {
    let mut profile = build_profile();
    profile.time.clear();
    profile.add_team(1, &[6.0, 2.0]);
    profile
}

/// Each rank works on line 1 for its entry of `rank_seconds`, and waits in MPI on line 99 for the rest of 100 s.
fn build_job_profile(rank_seconds: &[f64]) -> Profile {
    merge_ranks(rank_seconds.iter().map(|&seconds| {
        let mut profile = build_profile();
        profile.time[0].cpu_seconds = seconds;
        profile.time[1].cpu_seconds = 100.0 - seconds;
        profile.time[1].runtime = Some(Runtime::Mpi);
        profile
    }))
}

#[test]
fn fires_on_threads_only_within_its_thresholds() {
    let base = build_team_profile();
    let finding = json!({"rule": "imbalance", "line": 1, "partial_evidence": {"scope": "threads", "max_thread": 0}});
    check_thresholds(
        &base,
        finding,
        &[
            ("wait fraction", 0.151, 0.149, &|profile, fraction| {
                profile.time[1].cpu_seconds = 6.0 * (1.0 - 2.0 * fraction)
            }),
            ("savings fraction", 0.0301, 0.0299, &|profile, fraction| _ = profile.add_time(99, 4.0 / fraction - 8.0)),
            ("timer samples for 4 standard deviations", 13.0, 11.0, &|profile, count| {
                profile.time[0].samples = count as u64;
                profile.time[1].samples = 4;
            }),
            ("timer samples for 10 standard deviations, in short calls", 455.0, 447.0, &|profile, count| {
                profile.counters.iter_mut().for_each(|row| row.calls = 1_000_000);
                profile.time[1].samples = 150;
                profile.time[0].samples = count as u64;
            }),
        ],
    );
    let list_finding = |advice: &str| json!([{"rule": "imbalance", "line": 1, "advice": advice}]);
    check_transitions(
        &base,
        list_finding("One thread does nearly all"),
        list_finding("Iterations differ in cost"),
        &[("work of the other thread", 0.59, 0.61, &|profile, seconds| profile.time[1].cpu_seconds = seconds)],
    );
}

#[test]
fn fires_on_ranks_only_within_its_thresholds() {
    let finding = json!({"rule": "imbalance", "line": 1, "partial_evidence": {"scope": "ranks", "max_rank": 1}});
    check_thresholds(
        &build_profile(),
        finding,
        &[
            ("wait fraction", 0.151, 0.149, &|profile, fraction| {
                *profile = build_job_profile(&[60.0 * (1.0 - 2.0 * fraction), 60.0]);
            }),
            ("wait in 1 s, against the sampling noise", 0.253, 0.249, &|profile, seconds| {
                *profile = build_job_profile(&[1.0 - 2.0 * seconds, 1.0]);
            }),
        ],
    );
    let list_finding = |advice: &str| json!([{"rule": "imbalance", "line": 1, "advice": advice}]);
    check_transitions(
        &build_profile(),
        list_finding("One rank has work"),
        list_finding("domain decomposition"),
        &[("ranks", 3.0, 2.0, &|profile, count| *profile = build_job_profile(&[40.0, 10.0, 10.0][..count as usize]))],
    );
}

#[test]
fn reports_its_evidence() {
    check_cases(
        &build_team_profile(),
        &[
            (
                "threads",
                &|_| {},
                json!([{
                    "rule": "imbalance", "line": 1, "resource": "wait", "seconds": 4, "cause": "the schedule of parallel app.c:1",
                    "message": "thread 0 works for 6.00 s in this region, and thread 1 for 2.00 s. Its 2 threads wait \
                        for 33%",
                    "evidence": {
                        "scope": "threads", "thread_count": 2, "calls": 1, "max_thread": 0, "max_seconds": 6, "min_thread": 1,
                        "min_seconds": 2, "wait_fraction": 1.0 / 3.0,
                    },
                }]),
            ),
            (
                "threads of a large job",
                &|profile| *profile = merge_ranks(vec![profile.clone(); 66]),
                json!([{
                    "rule": "imbalance", "line": 1, "seconds": 4 * 66, "message": "in 66 of 66 ranks",
                    "partial_evidence": {"scope": "threads_by_rank", "rank_count": 66, "imbalanced_ranks": 66, "max_wait_seconds": 4},
                }]),
            ),
        ],
    );
    check_cases(
        &build_job_profile(&[10.0, 40.0, 10.0]),
        &[
            (
                "ranks",
                &|_| {},
                json!([{
                    "rule": "imbalance", "line": 1, "seconds": 60, "cause": "the work of the ranks", "advice": "One rank has work",
                    "message": "rank 1 works for 40.0 s outside MPI; the mean of 3 ranks is 20.0 s, and the minimum \
                        10.0 s.",
                    "evidence": {
                        "scope": "ranks", "rank_count": 3, "max_rank": 1, "max_seconds": 40, "mean_seconds": 20, "min_seconds": 10,
                        "wait_fraction": 0.5, "line": {"max_rank": 1, "max_seconds": 40, "mean_seconds": 20},
                    },
                }]),
            ),
            ("a killed rank", &|profile| profile.runs[0].signal = Some(9), json!([])),
        ],
    );
}
