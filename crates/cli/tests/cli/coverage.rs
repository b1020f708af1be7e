//! Reports state how much of a run was analysed, and never pass a run that was not.

mod large_jobs;
mod sarif;
mod saved_files;
mod savings;

use std::sync::Arc;

use serde_json::{Value, json};
use stridescope_profile::{Location, Profile, Time};

use crate::support::{CommandOutput, MODES, Mode, PROFILE, Report, Sandbox, Source, sum_column};
use crate::synthetic;

/// The rules whose `seconds` is not a part of the CPU time.
const OTHER_TIME_RULES: [&str; 11] = [
    "imbalance",
    "duplicate-transfer",
    "round-trip-transfer",
    "unused-transfer",
    "repeated-transfer",
    "repeated-allocation",
    "tiny-transfers",
    "mirror-clause",
    "serial-kernel",
    "uncoalesced-access",
    "bank-conflicts",
];

/// Asserts what must hold for every JSON report that has all tables.
#[track_caller]
pub fn check_invariants(report: &Report) {
    let is_filtered = || report.has_note("Only the rows for");
    if report.0["findings"].is_array() && report.0["notes"].is_array() && !is_filtered() {
        check_savings(report);
        check_time_is_accounted_for(report);
        check_exact_flags(report);
    }
}

fn sum_non_null<'a>(rows: impl IntoIterator<Item = &'a Value>, column: &str) -> f64 {
    rows.into_iter().filter_map(|row| row[column].as_f64()).sum()
}

#[track_caller]
fn check_savings(report: &Report) {
    const ROUNDING: f64 = 1.0 + 1e-9;
    let sum_savings = |is_selected: &dyn Fn(&str) -> bool| {
        sum_non_null(
            report.get_table("findings").iter().filter(|row| is_selected(row["rule"].as_str().unwrap())),
            "seconds",
        )
    };
    let cpu_seconds = sum_column(report.get_table("time"), "cpu_seconds");
    let kernel_seconds = sum_non_null(report.get_table("kernels"), "seconds");
    // `idle-lanes` fires on a GPU too.
    let cpu_savings =
        sum_savings(&|rule| !OTHER_TIME_RULES.contains(&rule) && (rule != "idle-lanes" || kernel_seconds == 0.0));
    for (estimated, measured) in [
        (cpu_savings, cpu_seconds),
        (sum_savings(&|rule| rule.contains("transfer")), sum_non_null(report.get_table("transfers"), "seconds")),
        (
            sum_savings(&|rule| ["serial-kernel", "uncoalesced-access", "bank-conflicts"].contains(&rule)),
            kernel_seconds,
        ),
    ] {
        assert!(
            estimated <= measured * ROUNDING,
            "{estimated} s of estimated savings in {measured} s: {:#}",
            report.0["findings"]
        );
    }
    let run_seconds =
        report.get_table("runs").iter().map(|run| run["wall_seconds"].as_f64().unwrap()).fold(0.0, f64::max);
    let wall_savings = sum_non_null(report.get_table("savings"), "wall_seconds");
    assert!(wall_savings <= run_seconds, "{wall_savings} s of estimated savings in a run of {run_seconds} s");
}

#[track_caller]
fn check_time_is_accounted_for(report: &Report) {
    /// The loader and `exit` get no timer samples, nor does each thread's last timer period.
    const SECONDS_PER_THREAD: f64 = 0.05;
    const MAX_UNEXPLAINED_FRACTION: f64 = 0.1;
    let coverage = &report.get_table("coverage")[0];
    let Some(cpu_seconds) = coverage["cpu_seconds"].as_f64() else { return };
    assert!(
        (sum_column(report.get_table("time"), "cpu_seconds") - cpu_seconds).abs() <= 1e-6 * cpu_seconds,
        "{coverage}"
    );
    let tolerance =
        MAX_UNEXPLAINED_FRACTION * cpu_seconds + SECONDS_PER_THREAD * sum_column(report.get_table("runs"), "threads");
    let has_diagnostic = ["CPU time", "timer sample", "not measured", "not sampled", "unmeasured", "checkpoint"]
        .into_iter()
        .any(|part| report.has_note(part));
    assert!(
        coverage["unsampled_seconds"].as_f64() <= Some(tolerance) || has_diagnostic,
        "no diagnostic explains the unsampled time in {coverage}: {:#}",
        report.0["notes"]
    );
}

#[track_caller]
fn check_exact_flags(report: &Report) {
    let are_all_runs = |is_selected: fn(&Value) -> bool| report.get_table("runs").iter().all(is_selected);
    let partial_tables: &[&str] = if are_all_runs(|run| run["partial"] == true) {
        &["access", "faults", "lanes", "counters"]
    } else if are_all_runs(|run| !run["signal"].is_null()) || report.has_diagnostic("corrupt-shared-memory") {
        // The kernel counts a killed program's faults and events to its end.
        &["access", "lanes"]
    } else {
        &[]
    };
    for table in partial_tables {
        let exact_row = report.get_table(table).iter().find(|row| row["exact"] == true);
        assert!(exact_row.is_none(), "`exact` is set on partial data in {table}: {exact_row:?}");
    }
    if report.has_diagnostic("lost-fault-samples") {
        let is_page_fault = |row: &&Value| row["kind"] == "minor" || row["kind"] == "major";
        assert!(report.get_table("faults").iter().filter(is_page_fault).all(|row| row["exact"] == false));
    }
}

/// Asserts that no access stream's footprint exceeds its object. The JSON report has neither, so it reads the profile.
#[track_caller]
pub fn check_footprints(profile: &Profile) {
    /// A block that is not aligned has part of a cache line at each end.
    const EDGE_BYTES: u64 = 2 * stridescope_profile::LINE_BYTES;
    /// Smaller blocks may be only sampled, and `peak_bytes` then omits some.
    const TRACKED_BYTES: u64 = 1 << 20;
    // With several allocations the peak does not bound the bytes that an access stream sees over time.
    for object in profile.objects.iter().filter(|object| object.allocations == 1 && object.peak_bytes >= TRACKED_BYTES)
    {
        let streams = profile.streams.iter().filter(|stream| stream.context.process == object.process);
        for stream in streams.filter(|stream| stream.object.as_ref() == Some(&object.object)) {
            assert!(
                stream.footprint_bytes <= Some(object.peak_bytes + EDGE_BYTES),
                "{} has a footprint of {:?} B in {object:?}",
                stream.location.format_short_name(),
                stream.footprint_bytes
            );
        }
    }
}

/// A complete run of 2 s of CPU time, on which no rule fires.
fn build_clean_profile() -> Profile {
    let mut profile = synthetic::build_profile(20, "");
    profile.retain_locations(|location| location.file.as_deref().is_some_and(|file| file.contains("part")));
    profile
}

fn run_fail_on(sandbox: &Sandbox, options: &[&str]) -> CommandOutput {
    sandbox.run_stridescope(&[&["report", "--fail-on", "all", PROFILE], options].concat())
}

fn collapse_whitespace(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Asserts that all formats give the `reason`, that the gate fails, and that it passes with the `overrides`.
#[track_caller]
fn assert_inconclusive(sandbox: &Sandbox, status: &str, reason: &str, overrides: &[&str]) {
    let report = sandbox.read_report(&[]);
    assert_eq!(report.get_table("coverage")[0]["status"], status, "{}", report.0["coverage"]);
    for format in ["text", "html", "sarif"] {
        let text = collapse_whitespace(
            &sandbox.run_stridescope(&["report", "--format", format, PROFILE]).assert_success().stdout,
        );
        assert!(text.contains(reason) && !text.contains("No findings"), "{format} of {status}: {text}");
        assert!(format != "sarif" || text.contains(r#""executionSuccessful":false"#));
    }
    let command_output = run_fail_on(sandbox, &[]);
    assert!(command_output.status.code() == Some(1) && command_output.stderr.contains(reason), "{command_output:?}");
    run_fail_on(sandbox, overrides).assert_success();
}

#[test]
fn every_format_and_the_gate_give_the_analysed_fraction() {
    let sandbox = Sandbox::new();
    let mut profile = build_clean_profile();
    profile.time.push(Time { cpu_seconds: 0.25, ..Time::default() });
    profile.time.push(Time { cpu_seconds: 0.25, samples: 60, ..Time::default() });
    synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
    let expected = "80% of the CPU time was analysed; 10% had no timer sample; 10% is in generated code";
    for format in ["text", "source", "html", "sarif"] {
        let text = collapse_whitespace(
            &sandbox.run_stridescope(&["report", "--format", format, PROFILE]).assert_success().stdout,
        );
        assert!(text.contains(expected), "{format}: {text}");
    }
    let report = sandbox.read_report(&[]);
    assert!((sum_column(report.get_table("coverage"), "analysed_fraction") - 0.8).abs() < 1e-9);
    let diff = sandbox.run_stridescope(&["diff", "--fail-on", "all", PROFILE, PROFILE]).assert_success();
    assert!(collapse_whitespace(&diff.stdout).contains(expected));
    for command_output in [&diff, &run_fail_on(&sandbox, &[]).assert_success()] {
        assert_eq!(command_output.stderr, format!("stridescope: --fail-on: passed; {expected}\n"));
    }
    assert_eq!(run_fail_on(&sandbox, &["--min-coverage", "85%"]).status.code(), Some(1));
    assert_eq!(run_fail_on(&sandbox, &["--min-coverage", "0.85"]).status.code(), Some(2));
}

#[test]
fn time_that_was_not_analysed_is_inconclusive() {
    let sandbox = Sandbox::new();
    let untraced_line =
        Arc::new(Location { module: Some("app".into()), function: Some("apx".into()), ..Location::default() });
    let untraced = Time { location: untraced_line, cpu_seconds: 6.0, samples: 1500, ..Time::default() };
    for row in
        [Time { cpu_seconds: 6.0, ..Time::default() }, Time { location: Arc::default(), ..untraced.clone() }, untraced]
    {
        let mut profile = build_clean_profile();
        profile.time.push(row);
        profile.add_diagnostic(stridescope_profile::diagnostic::AgentDiagnostic::UnknownInstruction);
        synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
        assert_inconclusive(&sandbox, "low_coverage", "below the minimum of 70%", &["--min-coverage", "20"]);
        // A filter must not hide the rows that are missing a line, and the device rules need no samples.
        assert_eq!(run_fail_on(&sandbox, &["--file", "part"]).status.code(), Some(1));
        sandbox.run_stridescope(&["report", "--fail-on", "duplicate-transfer", PROFILE]).assert_success();
    }
    synthetic::save_profile(synthetic::build_profile(20, ""), &sandbox.resolve_path("old"));
    let diff = sandbox.run_stridescope(&["diff", "--fail-on", "all", "old", PROFILE]);
    assert!(diff.status.code() == Some(1) && diff.stdout.contains(" 0 fixed"), "{diff:?}");
}

#[test]
fn a_run_that_ended_early_is_inconclusive() {
    let sandbox = Sandbox::new();
    for (exit_code, signal, status, reason) in [
        (None, Some(11), "killed", "killed by signal 11"),
        (Some(3), None, "failed", "failed with exit code 3"),
        (None, None, "checkpoint", "is a checkpoint"),
    ] {
        let mut profile = build_clean_profile();
        profile.clear_exact_flags();
        profile.runs[0].exit_code = exit_code;
        profile.runs[0].signal = signal;
        profile.runs[0].is_partial = status == "checkpoint";
        synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
        assert_inconclusive(&sandbox, status, reason, &["--allow-incomplete"]);
        let diff = sandbox.run_stridescope(&["diff", "--fail-on", "all", PROFILE, PROFILE]);
        assert_eq!(diff.status.success(), status == "failed", "{diff:?}");
    }
}

#[test]
fn a_filter_that_hides_findings_is_reported() {
    let sandbox = Sandbox::new();
    synthetic::save_profile(synthetic::build_profile(20, ""), &sandbox.resolve_path(PROFILE));
    let summary = run_fail_on(&sandbox, &["--file", "part"]).assert_success().stdout;
    assert!(summary.contains("The filter hides the run's 3 findings") && !summary.contains("No findings"), "{summary}");
}

#[test]
fn fully_analysed_runs_pass_the_gate() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -g -O2", &Source::new("reports/coverage.c"));
    for arguments in [
        &["./program", "sweep", "1000"][..],
        &["./program", "registers", "1000"],
        &["--exact", "./program", "sweep", "1"],
        &["--delay", "1ms", "--duration", "100s", "./program", "sweep", "1000"],
    ] {
        let report = sandbox.profile_program(Mode::Sampled, arguments);
        check_invariants(&report);
        assert!(
            sum_column(report.get_table("coverage"), "analysed_fraction") > 0.9,
            "{arguments:?}: {}",
            report.0["coverage"]
        );
        let summary = run_fail_on(&sandbox, &[]).assert_success().stdout;
        // The headline of `registers` depends on whether a burst reached the accesses of its clock reads.
        if arguments.contains(&"sweep") {
            assert_eq!(summary.contains("No findings"), arguments[0] != "--delay", "{summary}");
        }
    }
}

#[test]
fn real_runs_with_gaps_fail_the_gate() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("reports/coverage.c");
    sandbox.compile_program("gcc -g -O2", &source);
    sandbox.run_shell(&format!("gcc -O2 -static '{}' -o static", source.path()));
    for mode in MODES {
        for arguments in [&["./program", "generated", "600"][..], &["sh", "-c", "./static sweep 600; true"]] {
            let summary = sandbox.record_profile(mode, arguments).assert_success().stderr;
            assert!(!summary.contains("Every access counted"), "{summary}");
            assert_inconclusive(&sandbox, "low_coverage", "below the minimum", &["--min-coverage", "0"]);
        }
        let summary = sandbox.record_profile(mode, &["./program", "crash", "200"]).stderr;
        assert!(!summary.contains("Every access counted"), "{summary}");
        assert_inconclusive(&sandbox, "killed", "killed by signal 6", &["--allow-incomplete"]);
    }
    sandbox.record_profile(Mode::Sampled, &["./program", "sweep", "0"]).assert_success();
    assert_inconclusive(&sandbox, "short_run", "10 are needed", &["--min-coverage", "0"]);
}

#[test]
fn an_import_passes_the_gate_unless_it_is_truncated() {
    let sandbox = Sandbox::new();
    let trace: String = (0..100).map(|index| format!("I  00401000,4\n L {:08x},8\n", 0x600000 + 8 * index)).collect();
    sandbox.write_file("complete", &trace);
    assert_eq!(sandbox.import_file(&["complete"]).get_table("coverage")[0]["analysed_fraction"], Value::Null);
    run_fail_on(&sandbox, &[]).assert_success();
    sandbox.write_file("truncated", trace + "I  0040");
    assert_eq!(sandbox.try_import_file(&["complete", "truncated"]).status.code(), Some(2));
    assert_inconclusive(&sandbox, "corrupt_input", "was truncated", &["--allow-incomplete"]);
    check_invariants(&sandbox.read_report(&[]));
}

#[test]
fn the_invariants_reject_inconsistent_reports() {
    let sandbox = Sandbox::new();
    let mut profile = synthetic::build_profile(3, "");
    synthetic::save_profile(profile.clone(), &sandbox.resolve_path(PROFILE));
    let report = sandbox.read_report(&[]);
    check_invariants(&report);
    for (pointer, value) in [
        ("/findings/0/seconds", json!(7.0)),
        ("/savings/0/wall_seconds", json!(3.5)),
        ("/coverage/0/unsampled_seconds", json!(4.0)),
        ("/runs/0/partial", json!(true)),
    ] {
        let mut inconsistent = Report(report.0.clone());
        *inconsistent.0.pointer_mut(pointer).unwrap() = value;
        assert!(std::panic::catch_unwind(|| check_invariants(&inconsistent)).is_err(), "{pointer}");
    }
    let create_object = |peak_bytes| stridescope_profile::Object {
        process: Some(100),
        allocations: 1,
        peak_bytes,
        ..stridescope_profile::Object::new(stridescope_profile::DataObject::new_global("x"))
    };
    profile.objects = vec![create_object(1 << 28)];
    check_footprints(&profile);
    profile.objects = vec![create_object(1 << 27)];
    assert!(std::panic::catch_unwind(|| check_footprints(&profile)).is_err());
}
