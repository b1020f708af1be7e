//! The thresholds that the cache-line rules have in common. Each rule's tests run them on its own access stream.

use serde_json::json;
use stridescope_profile::{AccessStream, AddressSource, Pattern, Profile, StrideBin};

use crate::testing::*;

const MIB: f64 = (1 << 20) as f64;

/// Line 1 takes half of the CPU time, and uses 8 B of each of the 100 million cache lines that `streams[0]` fetches.
pub fn build_base_profile(pattern: Pattern, address_source: AddressSource) -> Profile {
    let mut profile = build_profile();
    let stream = profile.add_stream(1, pattern, 1e8);
    stream.address_source = Some(address_source);
    stream.line_use = Some(0.125);
    stream.footprint_bytes = Some(256 << 20);
    stream.span_bytes = Some(256 << 20);
    profile
}

pub fn check_common_thresholds(rule: &str, base: &Profile) {
    let finding = json!({"rule": rule, "line": 1, "partial_evidence": {"object": "x", "line_count": 1}});
    let mut base = base.clone();
    base.streams[0].line_use = Some(0.0);
    // A sequential stream on the same source line takes its part of the line's time.
    let set_savings_fraction = |profile: &mut Profile, fraction: f64| {
        profile.add_stream(1, Pattern::Unit, 1e8 * (0.5 / fraction - 1.0));
    };
    check_thresholds(
        &base,
        finding.clone(),
        &[
            ("fraction of the CPU time", 0.0401, 0.0399, &|profile, fraction| profile.set_time_fraction(fraction)),
            ("savings fraction", 0.0201, 0.0199, &set_savings_fraction),
            ("timer samples", 3.0, 2.0, &|profile, count| profile.time[0].samples = count as u64),
            ("fetches of at most 400 ns", 501e3, 499e3, &|profile, count| {
                profile.streams[0].fetched_lines = Some(count)
            }),
            ("cache size", 255.0 * MIB, 256.0 * MIB, &|profile, bytes| {
                profile.runs[0].private_cache_bytes = Some(bytes as u64);
            }),
            ("timer samples of an exact run", 39.0, 40.0, &|profile, count| {
                profile.runs[0].is_exact = true;
                profile.set_time_fraction(0.01);
                profile.time[0].samples = 10;
                profile.time[1].samples = count as u64 - 10;
            }),
            ("cache hits elsewhere in a trace", 215e8, 217e8, &|profile, count| {
                profile.runs[0].is_exact = true;
                profile.time.clear();
                profile.add_stream(99, Pattern::Unit, count).fetched_lines = None;
            }),
        ],
    );
    let list_finding = |severity: &str| json!([{"rule": rule, "line": 1, "severity": severity}]);
    check_transitions(
        &base,
        list_finding("high"),
        list_finding("medium"),
        &[("savings fraction", 0.201, 0.199, &set_savings_fraction)],
    );
    check_transitions(
        &base,
        list_finding("medium"),
        list_finding("low"),
        &[("savings fraction", 0.0501, 0.0499, &set_savings_fraction)],
    );
    check_transitions(
        &base,
        json!([finding, {"rule": rule, "line": 2, "severity": "high"}]),
        json!([finding]),
        &[("savings fraction of a second line", 0.0051, 0.0049, &|profile, fraction| {
            profile.streams.push(AccessStream { location: build_location(2), ..profile.streams[0].clone() });
            profile.add_time(2, 10.0 * fraction);
            profile.time[1].cpu_seconds -= 10.0 * fraction;
        })],
    );
}

/// Not for a rule that is bound by latency.
pub fn check_line_use_threshold(rule: &str, base: &Profile) {
    let finding = json!({"rule": rule, "line": 1, "seconds": 1.25, "partial_evidence": {"line_use": 0.75}});
    check_thresholds(
        base,
        finding,
        &[("line use", 0.75, 0.751, &|profile, used| profile.streams[0].line_use = Some(used))],
    );
}

pub fn check_irregular_thresholds(rule: &str, base: &Profile) {
    let set_footprint = |profile: &mut Profile, bytes: f64| profile.streams[0].footprint_bytes = Some(bytes as u64);
    let set_page_strides = |profile: &mut Profile, forward_count: f64, backward_count: f64| {
        let bins = [(4096, forward_count), (-4096, backward_count), (4095, 10_000.0 - forward_count - backward_count)];
        let build_bin =
            |(bytes, count): (i64, f64)| StrideBin { min_bytes: bytes, max_bytes: bytes, count: count as u64 };
        profile.streams[0].is_ordered = true;
        profile.streams[0].strides = bins.map(build_bin).into();
    };
    check_thresholds(
        base,
        json!({"rule": rule, "line": 1, "partial_evidence": {"pattern": "irregular"}}),
        &[
            ("span", MIB + 1.0, MIB, &|profile, bytes| profile.streams[0].span_bytes = Some(bytes as u64)),
            ("footprint with slow fetches", MIB / 4.0 + 1.0, MIB / 4.0, &set_footprint),
            ("footprint with fast fetches", MIB / 2.0 + 1.0, MIB / 2.0, &|profile, bytes| {
                profile.streams[0].fetched_lines = Some(1e10);
                set_footprint(profile, bytes);
            }),
            ("exact footprint", MIB + 1.0, MIB, &|profile, bytes| {
                profile.streams[0].is_exact = true;
                set_footprint(profile, bytes);
            }),
            ("seconds per fetch", 12.1e-9, 11.9e-9, &|profile, seconds| {
                profile.streams[0].fetched_lines = Some(5.0 / seconds);
                set_footprint(profile, 0.4 * MIB);
            }),
            ("restarts in 10,000 ordered strides", 50.0, 49.0, &|profile, count| {
                set_page_strides(profile, 9000.0, count)
            }),
            ("page crossings in 10,000 ordered strides", 5001.0, 5000.0, &|profile, count| {
                set_page_strides(profile, count - 100.0, 100.0);
            }),
        ],
    );
}

#[test]
fn the_message_has_the_span_only_of_a_sparse_stream() {
    let list_finding = |message: &str| json!([{"rule": "gather", "line": 1, "message": message}]);
    check_transitions(
        &build_base_profile(Pattern::Irregular, AddressSource::Index),
        list_finding("256 MiB in a range of 513 MiB"),
        list_finding("256 MiB ("),
        &[("span", 513.0 * MIB, 512.0 * MIB, &|profile, bytes| profile.streams[0].span_bytes = Some(bytes as u64))],
    );
}
