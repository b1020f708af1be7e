//! Tests of `idle-lanes`, on masked code, ISPC statements and warps. A row of lanes has 8,000 slots.

use serde_json::{Value, json};
use stridescope_profile::{AddressSource, Lanes, Pattern, Profile};

use crate::cache_lines::tests::build_base_profile;
use crate::testing::*;

const ISPC_BRANCH: &str = "if: expr mixed, true statements";

fn build_masked_profile() -> Profile {
    let mut profile = build_profile();
    profile.add_lanes(1, 2000);
    profile
}

/// A branch on lines 10 to 20 has a quarter of its lanes active. Line 15 takes half of the CPU time.
fn build_ispc_profile() -> Profile {
    let mut profile = build_profile();
    profile.time[0].location = build_location(15);
    profile.add_ispc_statement([10, 20], ISPC_BRANCH, 2000);
    profile
}

fn list_finding(line: u32, evidence: Value) -> Value {
    json!([{"rule": "idle-lanes", "line": line, "partial_evidence": evidence}])
}

#[test]
fn fires_on_masked_code_only_within_its_thresholds() {
    let base = build_masked_profile();
    let branch = list_finding(1, json!({"reason": "branch"}));
    check_transitions(
        &base,
        branch.clone(),
        json!([]),
        &[
            ("active lanes", 5759.0, 5761.0, &|profile, count| profile.lanes[0].active_lanes = count as u64),
            ("fraction of the CPU time", 0.0401, 0.0399, &|profile, fraction| profile.set_time_fraction(fraction)),
            ("savings fraction", 0.0201, 0.0199, &|profile, fraction| {
                profile.lanes[0].active_lanes = 5600;
                profile.set_time_fraction(fraction / 0.3);
            }),
        ],
    );
    check_transitions(
        &base,
        list_finding(1, json!({"reason": "all_off"})),
        branch.clone(),
        &[
            ("calls with an empty mask", 501.0, 500.0, &|profile, count| profile.lanes[0].all_off = count as u64),
            ("calls with an empty mask, at 5% utilization", 571.0, 569.0, &|profile, count| {
                profile.lanes[0].active_lanes = 400;
                profile.lanes[0].all_off = count as u64;
            }),
        ],
    );
    check_transitions(
        &base,
        list_finding(1, json!({"reason": "tail"})),
        branch,
        &[("tails", 858.0, 857.0, &|profile, count| profile.lanes[0].tails = Some(count as u64))],
    );
}

#[test]
fn reports_the_evidence_of_masked_code() {
    check_cases(
        &build_masked_profile(),
        &[
            (
                "branch",
                &|_| {},
                json!([{
                    "rule": "idle-lanes", "line": 1, "resource": "cpu", "seconds": 3.75, "cause": "idle lanes in the line at app.c:1",
                    "message": "The line takes 5.00 s (50% of the CPU time), with 25% of its 8 lanes active (an estimated 1.0 thousand \
                        calls, 0% with an empty mask).",
                    "evidence": {
                        "subject": "line", "cpu_seconds": 5, "fraction": 0.5, "reason": "branch", "width": 8, "lane_utilization": 0.25,
                        "outer_lane_utilization": 1, "calls": 1000, "estimated": true, "all_off_fraction": 0, "access": null,
                    },
                }]),
            ),
            (
                "gather instruction",
                &|profile| profile.lanes[0].note = Some(Lanes::GATHER.into()),
                list_finding(1, json!({"reason": "gather"})),
            ),
        ],
    );
}

#[test]
fn a_cache_line_finding_on_the_same_line_has_the_same_cause() {
    let mut profile = build_base_profile(Pattern::Irregular, AddressSource::Index);
    profile.add_lanes(1, 2000);
    // They claim 4.375 s and 3.75 s of the line's 5 s.
    let scale = 5.0 / 8.125;
    assert_findings(
        "masked gather",
        &profile,
        &json!([
            {
                "rule": "gather", "line": 1, "seconds": 4.375 * scale, "cause": "gather of x in main", "advice": "For the idle lanes:",
                "message": "Only 25% of its vector lanes are active.", "partial_evidence": {"lane_utilization": 0.25},
            },
            {
                "rule": "idle-lanes", "line": 1, "seconds": 3.75 * scale, "cause": "gather of x in main",
                "partial_evidence": {"reason": "gather", "access": {
                    "location": "app.c:1", "object": "x", "op": "load", "pattern": "irregular", "stride_bytes": null, "line_use": 0.125,
                }},
            },
        ]),
    );
}

#[test]
fn fires_on_ispc_only_within_its_thresholds() {
    let base = build_ispc_profile();
    let add_function = |profile: &mut Profile, active_lanes: f64| {
        profile.add_ispc_statement([5, 30], "function entry", active_lanes as u64);
    };
    check_transitions(
        &base,
        list_finding(10, json!({"subject": "branch", "cpu_seconds": 5})),
        json!([]),
        &[
            ("calls", 100.0, 99.0, &|profile, count| {
                profile.lanes[0].calls = count as u64;
                profile.lanes[0].active_lanes = 200;
            }),
            ("active lanes", 5759.0, 5761.0, &|profile, count| profile.lanes[0].active_lanes = count as u64),
            ("active lanes of the function", 2778.0, 2777.0, &add_function),
        ],
    );
    let list_timed_finding = |cpu_seconds: Option<f64>| list_finding(10, json!({"cpu_seconds": cpu_seconds}));
    let set_samples = |profile: &mut Profile, count: f64| {
        profile.time[0].samples = 10;
        profile.time[1].samples = count as u64 - 10;
    };
    check_transitions(
        &base,
        list_timed_finding(Some(5.0)),
        list_timed_finding(None),
        &[("timer samples with lines", 20.0, 19.0, &set_samples)],
    );
    check_transitions(
        &base,
        list_timed_finding(Some(10.0)),
        list_timed_finding(None),
        &[("timer samples, without the statements' extents", 40.0, 39.0, &|profile, count| {
            profile.lanes[0].last_line = Some(10);
            set_samples(profile, count);
        })],
    );
    let list_message = |message: &str| json!([{"rule": "idle-lanes", "line": 10, "message": message}]);
    check_transitions(
        &base,
        list_message("where the surrounding code has 95%"),
        list_message("lanes active ("),
        &[("active lanes of the function", 7599.0, 7601.0, &add_function)],
    );
}

#[test]
fn an_ispc_statement_is_attributed_only_the_lanes_that_it_deactivates() {
    check_cases(
        &build_ispc_profile(),
        &[
            (
                "loop inside the branch",
                &|profile| _ = profile.add_ispc_statement([12, 18], "for loop body", 2000),
                json!([{"rule": "idle-lanes", "line": 10, "seconds": 3.75, "advice": "packed_store_active"}]),
            ),
            (
                "time in a callee",
                &|profile| profile.time[1].callers = Some(build_stack(16)),
                list_finding(10, json!({"cpu_seconds": 10})),
            ),
            ("time in the condition", &|profile| profile.time[0].location = build_location(10), json!([])),
            ("branch that only jumps", &|profile| profile.lanes[0].last_line = None, json!([])),
            (
                "loop",
                &|profile| profile.lanes[0].note = Some("for loop body".into()),
                list_finding(10, json!({"subject": "loop", "reason": "uneven_loop"})),
            ),
            (
                "foreach",
                &|profile| profile.lanes[0].note = Some("foreach loop body".into()),
                list_finding(10, json!({"subject": "foreach", "reason": "tail"})),
            ),
        ],
    );
}

#[test]
fn fires_on_warps_only_within_its_thresholds() {
    let mut base = build_profile();
    base.add_warp_stream(1).instructions[0].accesses = 8000;
    check_transitions(
        &base,
        list_finding(1, json!({"requests": 1000})),
        json!([]),
        &[
            ("active lanes", 16_000.0, 16_001.0, &|profile, count| {
                profile.streams[0].instructions[0].accesses = count as u64
            }),
            ("savings fraction", 0.101, 0.099, &|profile, fraction| {
                let counts = &mut profile.add_warp_stream(99).warps;
                counts.sectors = (750.0 / fraction) as u64 - 1000;
                counts.needed_sectors = counts.sectors;
            }),
        ],
    );
    check_cases(
        &base,
        &[
            (
                "timed kernel",
                &|profile| _ = profile.add_kernel(50, 2.0),
                json!([{
                    "rule": "idle-lanes", "line": 1, "resource": "kernel", "seconds": 1.5, "message": "Only 25% of a warp's lanes",
                    "partial_evidence": {"lane_utilization": 0.25, "active_lanes": 8},
                }]),
            ),
            (
                "matrix load",
                &|profile| {
                    let row = profile.add_lanes(1, 8000);
                    row.note = Some("LDSM.16".into());
                    row.pc = Some(0x1234);
                },
                json!([]),
            ),
        ],
    );
}
