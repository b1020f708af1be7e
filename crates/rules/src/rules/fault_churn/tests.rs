//! Tests of `fault-churn`. The default cost of a fault makes 2 million of them take 1 s.

use serde_json::json;
use stridescope_profile::Profile;

use crate::testing::*;

/// `line` takes `redundant_faults` in 100 pages that line `50 + line` allocates 100 times.
fn add_churn(profile: &mut Profile, line: u32, redundant_faults: f64) {
    profile.add_object(50 + line, 99 * 4096).allocations = 100;
    profile.add_faults(line, Some(50 + line), 100 + redundant_faults as u64);
}

fn build_churn_profile() -> Profile {
    let mut profile = build_profile();
    add_churn(&mut profile, 1, 2e6);
    profile
}

/// The faults are inside `malloc`, in no tracked block, and two timer samples (`time[2]`) are inside `brk`.
fn build_heap_trim_profile() -> Profile {
    let mut profile = build_profile();
    profile.add_object(1, 99 * 4096).allocations = 100;
    profile.add_faults(1, None, 2_000_100).via = Some("malloc".into());
    profile.add_time(2, 0.008).via = Some("__brk".into());
    profile
}

#[test]
fn fires_only_within_its_thresholds() {
    let base = build_churn_profile();
    let finding = json!({"rule": "fault-churn", "line": 1, "partial_evidence": {"object": "app.c:51"}});
    let set_redundant_faults = |profile: &mut Profile, count: f64| profile.faults[0].count = 100 + count as u64;
    check_thresholds(
        &base,
        finding.clone(),
        &[
            ("savings fraction", 0.0301, 0.0299, &|profile, fraction| set_redundant_faults(profile, 2e7 * fraction)),
            ("redundant faults", 2000.0, 1999.0, &|profile, count| {
                profile.time.iter_mut().for_each(|row| row.cpu_seconds = 0.005);
                set_redundant_faults(profile, count);
            }),
            ("faults in a million pages", 3e6, 3e6 - 1.0, &|profile, count| {
                profile.objects[0].peak_bytes = 999_999 * 4096;
                profile.faults[0].count = count as u64;
            }),
            ("allocations", 3.0, 2.0, &|profile, count| profile.objects[0].allocations = count as u64),
            ("timer samples that measure a higher cost", 5.0, 4.0, &|profile, count| {
                set_redundant_faults(profile, 1e5);
                profile.time[0].is_fault = true;
                profile.time[0].samples = count as u64;
            }),
        ],
    );
    let second = json!({"rule": "fault-churn", "line": 2, "cause": "fault-churn of /src/app.c:52", "advice": "all 2 allocation sites"});
    check_transitions(
        &base,
        json!([finding, second]),
        json!([finding]),
        &[("savings fraction of a second site", 0.0031, 0.0029, &|profile, fraction| {
            add_churn(profile, 2, 2e7 * fraction)
        })],
    );
}

#[test]
fn finds_a_trimmed_heap_only_within_its_thresholds() {
    let base = build_heap_trim_profile();
    let set_block_size = |profile: &mut Profile, bytes: f64| profile.objects[0].peak_bytes = 100 * bytes as u64;
    let build_finding = |is_proved: bool| json!({"rule": "fault-churn", "line": 1, "partial_evidence": {"heap_trimmed": true, "reuse_proved": is_proved}});
    check_thresholds(
        &base,
        build_finding(false),
        &[
            ("timer samples in brk", 2.0, 1.0, &|profile, count| profile.time[2].samples = count as u64),
            ("tracked blocks", 64.0, 63.0, &|profile, count| profile.objects[0].allocations = count as u64),
            ("peak bytes per block", 16_383.0, 16_384.0, &set_block_size),
        ],
    );
    check_transitions(
        &base,
        json!([build_finding(true)]),
        json!([build_finding(false)]),
        &[("peak bytes per block", 1023.0, 1024.0, &set_block_size)],
    );
    check_cases(
        &base,
        &[
            ("exact run", &|profile| profile.runs[0].is_exact = true, json!([build_finding(true)])),
            ("brk grows the heap", &|profile| profile.time[2].location = build_location(1), json!([])),
            (
                "allocator wrapper",
                &|profile| {
                    profile.faults[0].location = build_location(30);
                    profile.faults[0].callers = Some(build_stack(1));
                },
                json!([{"rule": "fault-churn", "line": 30, "cause": "fault-churn of /src/app.c:1", "message": "--exact shows"}]),
            ),
        ],
    );
}

#[test]
fn reports_its_evidence() {
    assert_findings(
        "one site",
        &build_churn_profile(),
        &json!([{
            "rule": "fault-churn", "line": 1, "severity": "medium", "seconds": 1,
            "message": "redundant page faults in the data allocated at app.c:51: 2.0 million page faults in 100 allocations",
            "evidence": {
                "object": "app.c:51", "faults": 2_000_100, "redundant_faults": 2e6, "allocations": 100, "peak_bytes": 99 * 4096,
                "seconds_per_fault": 0.5e-6, "heap_trimmed": false, "reuse_proved": true,
            },
        }]),
    );
}
