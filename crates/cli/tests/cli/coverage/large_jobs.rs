//! Above 64 ranks, rows are summed over ranks. The findings must not change.

use std::collections::BTreeSet;
use std::sync::Arc;

use stridescope_profile::*;

use super::savings::{add_churn, add_team};
use crate::synthetic;

/// Each finding's rule, line, cause, severity and advice, and its seconds for each rank.
fn evaluate_job(rank_count: u32, build_rank: impl Fn(u32) -> Profile) -> BTreeSet<(RuleId, String)> {
    let mut merger = Merger::default();
    for rank in 0..rank_count {
        let mut profile = build_rank(rank);
        profile.assign_rank(rank, Some(format!("0-{}", rank_count - 1)));
        profile.findings = stridescope_rules::evaluate_rules(&profile);
        if rank_count as usize > MAX_SEPARATE_RUNS {
            profile.compact_rows(rank % 64 == 0);
        }
        merger.add_profile(profile);
    }
    let describe_finding = |Finding { location, rule, severity, seconds, advice, cause, .. }| {
        let seconds = seconds.map(|seconds: f64| format!("{:.2}", seconds / f64::from(rank_count)));
        (rule, format!("{} {cause} {severity:?} {seconds:?} {advice}", Location::format_short_name(&location)))
    };
    stridescope_rules::evaluate_rules(&merger.finish()).into_iter().map(describe_finding).collect()
}

fn make_location(line: u32) -> Arc<Location> {
    let function = Some(format!("function{line}").into());
    Arc::new(Location {
        file: Some("/build/app/rules.c".into()),
        line: Some(line),
        function,
        module: Some("app".into()),
    })
}

fn add_cpu_problems(profile: &mut Profile) {
    let gather = profile.streams[0].clone();
    let strided = AccessStream { pattern: Pattern::Strided, stride_bytes: Some(4096), ..gather.clone() };
    let set_address_source =
        |source, stream: &AccessStream| AccessStream { address_source: Some(source), ..stream.clone() };
    let streams = [
        set_address_source(AddressSource::Computed, &strided),
        AccessStream { op: Op::Store, ..gather.clone() },
        set_address_source(AddressSource::Chase, &gather),
        set_address_source(AddressSource::Hashed, &gather),
    ];
    for (line, stream) in (1..).zip(streams) {
        profile.streams.push(AccessStream { location: make_location(line), ..stream });
    }
    let shared: Vec<_> = profile
        .sharing
        .iter()
        .map(|row| Sharing { location: make_location(5), kind: SharingKind::True, ..row.clone() })
        .collect();
    profile.sharing.extend(shared);
    let note = Some(Lanes::MASKED.into());
    profile.lanes.push(Lanes {
        location: make_location(6),
        note,
        width: 16,
        calls: 1 << 20,
        active_lanes: 1 << 22,
        ..Lanes::default()
    });
    for line in 1..=6 {
        profile.time.push(Time { location: make_location(line), ..profile.time[0].clone() });
    }
    let context = gather.context.clone();
    let object = Some(DataObject::new_global("grid"));
    let unit_stream =
        AccessStream { object: object.clone(), fetched_lines: gather.fetched_lines, ..profile.streams[1].clone() };
    profile.objects.push(Object {
        allocations: 1,
        peak_bytes: 1 << 28,
        partitioned_at: Some(unit_stream.location.clone()),
        partitions: Some(4),
        ..Object::new(DataObject::new_global("grid"))
    });
    profile.streams.push(unit_stream);
    profile.faults.push(Fault {
        location: make_location(7),
        context,
        kind: Fault::MINOR.into(),
        object,
        count: 1 << 16,
        ..Fault::default()
    });
}

fn add_device_problems(profile: &mut Profile) {
    let duplicate = profile.transfers[0].clone();
    let wasted = duplicate.kinds.wasted;
    let none = TransferKinds::default();
    let kinds = [
        TransferKinds { wasted, round_trip: wasted, ..none },
        TransferKinds { wasted, unused: wasted, ..none },
        TransferKinds { repeated: wasted, ..none },
    ];
    for (line, kinds) in (10..).zip(kinds) {
        profile.transfers.push(Transfer { location: make_location(line), kinds, ..duplicate.clone() });
    }
    profile.mappings.push(Mapping { location: make_location(13), all: wasted, repeated: wasted, ..Mapping::default() });
    let clause = MirrorClause {
        location: make_location(14),
        context: ExecutionContext::default(),
        variable: DataObject::new_named("table"),
        clause: "copyin".into(),
        count: 2,
    };
    profile.mirror_clauses.push(clause);
    profile.kernels.push(Kernel { location: make_location(15), block: Some(1), ..profile.kernels[0].clone() });
    let uncoalesced = WarpCounts { requests: 100, sectors: 3200, needed_sectors: 400, ..WarpCounts::default() };
    let conflicting = WarpCounts { requests: 100, passes: 3200, needed_passes: 100, ..WarpCounts::default() };
    for (line, warps) in [(16, uncoalesced), (17, conflicting)] {
        profile.streams.push(AccessStream { location: make_location(line), warps, ..profile.streams[1].clone() });
    }
}

/// Even and odd ranks differ in each way that summing over ranks could hide.
fn build_rank(rank: u32) -> Profile {
    let mut profile = synthetic::build_profile(20, "");
    let is_even = rank.is_multiple_of(2);
    add_cpu_problems(&mut profile);
    if !is_even {
        let serial = profile.faults.pop().unwrap();
        profile.faults.extend((0..4).map(|thread| Fault {
            location: make_location(8),
            context: ExecutionContext { thread: Some(thread), ..serial.context.clone() },
            count: serial.count / 4,
            ..serial.clone()
        }));
    }
    add_device_problems(&mut profile);
    add_team(&mut profile, "uneven", if is_even { &[4.0, 1.0] } else { &[1.0, 4.0] });
    add_team(&mut profile, "serial", if is_even { &[4.0, 0.0] } else { &[0.0, 4.0] });
    add_churn(&mut profile, "scratch", if is_even { 8_000_000 } else { 257 });
    profile.objects.last_mut().unwrap().allocations = if is_even { 4 } else { 1 };
    if is_even {
        let tiny = CountAndBytes { count: 60, bytes: 480 };
        profile.transfers.push(Transfer {
            location: make_location(18),
            count: Some(tiny.count),
            bytes: Some(tiny.bytes),
            kinds: TransferKinds { tiny, ..TransferKinds::default() },
            ..profile.transfers[0].clone()
        });
    }
    profile
}

#[test]
fn every_rule_finds_the_same_with_64_and_66_ranks() {
    let separate = evaluate_job(64, build_rank);
    let rules: BTreeSet<_> = separate.iter().map(|(rule, _)| rule.clone()).collect();
    assert_eq!(rules, stridescope_rules::describe_rules().iter().map(RuleId::from).collect());
    assert_eq!(separate.iter().filter(|(rule, _)| rule.get_name() == "imbalance").count(), 2);
    let summed = evaluate_job(66, build_rank);
    assert_eq!(Vec::from_iter(separate.symmetric_difference(&summed)), [] as [&(RuleId, String); 0]);
}
