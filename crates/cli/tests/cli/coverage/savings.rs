//! Estimated savings fit the run, and belong to the change that the advice names.

use serde_json::json;
use stridescope_profile::{Counter, DataObject, ExecutionContext, Fault, Object, Profile, Region, RegionKind, Time};

use super::{check_invariants, collapse_whitespace};
use crate::support::{MODES, Mode, PROFILE, Sandbox, Source, select_columns, sum_column};
use crate::synthetic;

fn render_summary(profile: Profile) -> (Sandbox, String) {
    let sandbox = Sandbox::new();
    synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
    check_invariants(&sandbox.read_report(&[]));
    let summary = collapse_whitespace(&sandbox.run_stridescope(&["report", PROFILE]).assert_success().stdout);
    (sandbox, summary)
}

/// 8 s of CPU time in 3 s, of which a gather wastes 3.5 s and false sharing 2 s.
fn build_cpu_profile() -> Profile {
    Profile { transfers: Vec::new(), kernels: Vec::new(), ..synthetic::build_profile(20, "") }
}

/// Adds a parallel region in which each thread works for its entry of `thread_seconds`.
pub fn add_team(profile: &mut Profile, region: &str, thread_seconds: &[f64]) {
    let region = Region::new_root(region, RegionKind::Parallel);
    let location = profile.time[1].location.clone();
    for (thread, &cpu_seconds) in (0..).zip(thread_seconds) {
        let context = ExecutionContext { process: Some(100), thread: Some(thread), region: Some(region.clone()) };
        profile.counters.push(Counter {
            location: location.clone(),
            context: context.clone(),
            event: Counter::TIME.into(),
            standard_event: Counter::TIME.into(),
            calls: 1,
            ..Counter::default()
        });
        let samples = (250.0 * cpu_seconds) as u64;
        let parallel = Some(region.clone());
        profile.time.push(Time {
            location: location.clone(),
            context,
            parallel,
            cpu_seconds,
            samples,
            ..Time::default()
        });
    }
}

/// Adds an array that is allocated 100 times, and whose 256 pages take `fault_count` faults.
pub fn add_churn(profile: &mut Profile, name: &str, fault_count: u64) {
    let Time { location, context, .. } = profile.time[2].clone();
    let object = Object {
        process: context.process,
        allocations: 100,
        peak_bytes: 1 << 20,
        ..Object::new(DataObject::new_global(name))
    };
    profile.objects.push(object);
    let object = Some(DataObject::new_global(name));
    profile.faults.push(Fault {
        location,
        context,
        kind: Fault::MINOR.into(),
        object,
        count: fault_count,
        ..Fault::default()
    });
}

#[test]
fn the_time_of_several_threads_is_shown_as_wall_time() {
    let (sandbox, summary) = render_summary(build_cpu_profile());
    assert!(summary.contains("Estimated savings: 2.06 s of the run's 3.00 s (69% of its threads' time)"), "{summary}");
    assert!(summary.contains("savings: 1.31 s (est.)") && summary.contains("savings: 0.75 s (est.)"), "{summary}");
    assert_eq!(select_columns(sandbox.read_report(&[]).get_table("findings"), &["seconds"]), json!([[3.5], [2.0]]));
    let filtered = collapse_whitespace(
        &sandbox.run_stridescope(&["report", "--function", "count_hits", PROFILE]).assert_success().stdout,
    );
    assert!(filtered.contains("savings: 0.75 s (est.)"), "{filtered}");
}

#[test]
fn threads_that_sleep_while_they_wait_save_no_more_than_the_run() {
    let mut profile = build_cpu_profile();
    profile.retain_locations(|location| location.file.as_deref().is_some_and(|file| file.contains("part")));
    profile.time.iter_mut().for_each(|row| row.cpu_seconds = 0.0);
    let mut thread_seconds = [0.0; 10];
    thread_seconds[0] = 3.0;
    add_team(&mut profile, "one thread", &thread_seconds);
    let (_, summary) = render_summary(profile);
    assert!(summary.contains("Estimated savings: 2.70 s of the run's 3.00 s (90% of its threads' time)"), "{summary}");
}

#[test]
fn heap_trimming_is_churn_and_growth_is_not() {
    require_tools!("gcc");
    require_perf!();
    let sandbox = Sandbox::new();
    let source = Source::new("reports/heap_trim.c");
    sandbox.compile_program("gcc -g -O2", &source);
    for (case, modes, markers) in [
        ("batches", &MODES[..], Some(["direct", "direct"])),
        ("wrapper", &[Mode::Sampled], Some(["wrapper", "wrapped"])),
        ("fixed", &[Mode::Sampled], None),
        ("growth", &[Mode::Sampled], None),
    ] {
        for &mode in modes {
            let report = sandbox.profile_program(mode, &["./program", case]);
            check_invariants(&report);
            let findings = report.get_table("findings").iter().filter(|row| row["rule"] == "fault-churn");
            let expected = markers.map(|[line, object]| {
                json!([source.find_marker_line(line), format!("fault-churn of {}", source.get_object_name(object))])
            });
            assert_eq!(select_columns(findings, &["line", "cause"]), json!(expected.as_slice()), "{case} {mode:?}");
        }
    }
}

#[test]
fn a_negligible_allocation_beside_needed_copies_is_no_finding() {
    require_tools!("clang-19");
    let sandbox = Sandbox::new();
    let compiler = "clang-19 -g -O2 -fopenmp -fopenmp-targets=x86_64-pc-linux-gnu -Wl,-rpath,/usr/lib/llvm-19/lib";
    sandbox.compile_program(compiler, &Source::new("reports/needed_copies.c"));
    let report = sandbox.profile_program(Mode::Sampled, &["./program"]);
    assert_eq!(sum_column(report.get_table("transfers"), "count"), 40.0);
    assert_eq!(report.0["findings"], json!([]));
}
