//! `diff`, and `--fail-on`.

use std::sync::Arc;

use serde_json::{Value, json};
use stridescope_profile::{Pattern, Profile};

use crate::support::{Report, Sandbox, select_columns};
use crate::synthetic::{self, GATHER_LINE};

fn read_diff(sandbox: &Sandbox, old: &str, new: &str) -> Report {
    Report(
        serde_json::from_str(&sandbox.run_stridescope(&["diff", "--format", "json", old, new]).assert_success().stdout)
            .unwrap(),
    )
}

fn diff_profiles(old: Profile, new: Profile) -> (Sandbox, Report) {
    let sandbox = Sandbox::new();
    synthetic::save_profile(old, &sandbox.resolve_path("old"));
    synthetic::save_profile(new, &sandbox.resolve_path("new"));
    let changes = read_diff(&sandbox, "old", "new");
    (sandbox, changes)
}

fn get_statuses(changes: &Report) -> Value {
    select_columns(changes.get_table("findings"), &["status", "rule"])
}

/// As if it had been checked out elsewhere, with lines added at the top of each file.
pub fn shift_lines(mut profile: Profile, line_count: u32) -> Profile {
    macro_rules! shift {
        ($($table:ident),*) => { $(profile.$table.iter_mut().for_each(|row| *Arc::make_mut(&mut row.location).line.as_mut().unwrap() += line_count);)* };
    }
    shift!(time, streams, faults, sharing, transfers, kernels, lanes, counters, samples);
    profile.sources =
        profile.sources.into_iter().map(|((file, line), text)| ((file, line + line_count), text)).collect();
    profile.remap_paths("/build", "/other");
    profile
}

#[test]
fn moved_lines_and_noise_are_no_change_with_or_without_source() {
    for (seed, has_source) in [(1, true), (2, false), (3, true)] {
        let mut old = synthetic::build_profile(40, "");
        let mut new = shift_lines(synthetic::build_profile(40, ""), 9);
        for (index, row) in new.time.iter_mut().enumerate() {
            // Up to two standard errors, on a machine that is 8% slower.
            let error = ((index * 7919 + seed * 31) % 41) as f64 / 10.0 - 2.0;
            row.cpu_seconds *= 1.08 * (1.0 + error / (row.samples as f64).sqrt());
        }
        new.streams.iter_mut().for_each(|stream| stream.instructions[0].bytes *= 2);
        new.faults[0].count += 100;
        if !has_source {
            old.sources.clear();
        }
        let (sandbox, changes) = diff_profiles(old, new);
        assert_eq!(
            select_columns(changes.get_table("findings"), &["status", "old_line", "line"]),
            json!([["unchanged", 21, 30], ["unchanged", 30, 39], ["unchanged", 40, 49]])
        );
        assert!(
            changes.get_table("lines").is_empty()
                && changes.get_table("totals").iter().all(|total| total["trend"] == "noise"),
            "{:#}",
            changes.0
        );
        sandbox.run_stridescope(&["diff", "--fail-on", "all", "old", "new"]).assert_success();
    }
}

#[test]
fn a_fix_and_a_regression_show_at_their_lines_and_only_new_findings_fail() {
    let mut fixed = synthetic::build_profile(40, "");
    fixed.time[0].cpu_seconds = 1.0;
    fixed.time[0].samples = 250;
    fixed.streams[0].pattern = Pattern::Unit;
    fixed.streams[0].line_use = Some(1.0);
    fixed.sources.insert(("/build/app/solver.c".into(), GATHER_LINE), "y[i] += packed[i];".to_owned());
    fixed.samples.clear();
    let (sandbox, changes) = diff_profiles(synthetic::build_profile(40, ""), shift_lines(fixed, 3));
    assert_eq!(
        get_statuses(&changes),
        json!([["fixed", "gather"], ["unchanged", "false-sharing"], ["unchanged", "duplicate-transfer"]])
    );
    assert_eq!(
        select_columns(changes.get_table("lines"), &["metric", "old_line", "line", "old", "new", "trend"]),
        json!([["CPU time", 21, 24, 4.0, 1.0, "better"]])
    );
    assert_eq!(
        select_columns(changes.get_table("totals").last(), &["metric", "new", "trend"]),
        json!([["cycles events", null, "unknown"]])
    );
    let text = sandbox.run_stridescope(&["diff", "--fail-on", "all", "old", "new"]).assert_success().stdout;
    assert!(text.contains("0 new findings, 1 fixed, 2 unchanged") && text.contains("solver.c:24 (was 21)"), "{text}");
    sandbox.run_stridescope(&["diff", "--fail-on", "false-sharing,scatter", "new", "old"]).assert_success();
    let command_output = sandbox.run_stridescope(&["diff", "--fail-on", "gather", "new", "old"]);
    assert_eq!(command_output.status.code(), Some(1));
    assert_eq!(
        Vec::from_iter(command_output.stderr.lines()),
        [
            "stridescope: --fail-on: gather fired at solver.c:21; to accept it, list `gather multiply` in the file for --accept",
            "stridescope: --fail-on: failed; 100% of the CPU time was analysed; 25% was analysed for time only, as no \
             access was recorded on its source lines",
        ]
    );
}

#[test]
fn a_finding_that_only_crosses_its_threshold_is_not_new() {
    let build_gather_profile = |seconds: f64| {
        let mut profile = synthetic::build_profile(40, "");
        profile.time[0].cpu_seconds = seconds;
        profile.time[0].samples = (seconds * 250.0) as u64;
        profile
    };
    assert_eq!(
        get_statuses(&diff_profiles(build_gather_profile(0.15), build_gather_profile(0.19)).1)[2],
        json!(["borderline", "gather"])
    );
    assert_eq!(
        get_statuses(&diff_profiles(build_gather_profile(0.004), build_gather_profile(0.21)).1)[0],
        json!(["new", "gather"])
    );
}

#[test]
fn two_real_runs_of_an_edited_program_match() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let program = "#include <stdlib.h>\nint main(void) {\n  volatile double *a = malloc(8 << 22);\n  for (int j = 0; j < 2048; j++)\n    \
                   for (int i = 0; i < 2048; i++)\n      a[i * 2048 + j] = j;\n}\n";
    let texts = [
        program.to_owned(),
        format!("/* moved */\n\n{program}"),
        format!("\n{}", program.replace("i * 2048 + j", "j * 2048 + i")),
    ];
    for (name, text) in ["old", "moved", "fixed"].into_iter().zip(texts) {
        sandbox.compile_program(
            "gcc -g -O1",
            &sandbox.write_file("columns.c", text.replace("  for (int j", "  for (int k = 0; k < 4; k++) for (int j")),
        );
        sandbox.run_stridescope(&["run", "--exact", "-o", name, "./program"]).assert_success();
    }
    let columns = ["status", "rule", "old_line", "line"];
    assert_eq!(
        select_columns(read_diff(&sandbox, "old", "moved").get_table("findings"), &columns),
        json!([["unchanged", "strided-access", 6, 8]])
    );
    assert_eq!(get_statuses(&read_diff(&sandbox, "moved", "fixed")), json!([["fixed", "strided-access"]]));
}

#[test]
fn an_accepted_finding_passes_the_gate() {
    let sandbox = Sandbox::new();
    let mut profile = synthetic::build_profile(3, "");
    synthetic::save_profile(profile.clone(), &sandbox.resolve_path("plain"));
    let run_fail_on = |list: &str, name| {
        sandbox.write_file("known", list);
        sandbox.run_stridescope(&["report", "--no-source", "--fail-on", "gather", "--accept", "known", name])
    };
    for list in ["gather multiply", "\u{feff}# known\r\n\r\nGather\tsolver.c:21  # slow\r\n", "gather, app/solver.c\r"]
    {
        assert!(!run_fail_on(list, "plain").assert_success().stderr.contains("matches no finding"), "{list}");
    }
    for list in ["", "scatter multiply", "gather mult", "gather olver.c", "gather solver.c:22"] {
        let command_output = run_fail_on(list, "plain");
        assert!(
            command_output.status.code() == Some(1) && command_output.stderr.contains("gather fired"),
            "{command_output:?}"
        );
        assert_eq!(command_output.stderr.contains(&format!("known:1: `{list}` matches no finding")), !list.is_empty());
    }
    run_fail_on("\ngathr multiply", "plain").assert_error(2, &["known:2", "gathr"]);
    for list in ["gather", "gather,", "gather, scatter multiply"] {
        run_fail_on(list, "plain").assert_error(2, &["known:1", "function or file"]);
    }
    sandbox
        .run_stridescope(&["report", "--function", "Multiply", "--fail-on", "all", "plain"])
        .assert_error(2, &["no measured line"]);
    for (comment, is_accepted) in [
        ("  // stridescope: accept scatter, gather", true),
        ("! stridescope: accept scatter", false),
        ("f(); // stridescope: accept gather", false),
    ] {
        profile.sources.insert(("/build/app/solver.c".into(), GATHER_LINE - 1), comment.to_owned());
        synthetic::save_profile(profile.clone(), &sandbox.resolve_path("marked"));
        assert_eq!(run_fail_on("", "marked").status.success(), is_accepted, "{comment}");
        let sarif =
            sandbox.run_stridescope(&["report", "--format", "sarif", "--no-source", "marked"]).assert_success().stdout;
        assert_eq!(sarif.contains("external"), is_accepted, "{comment}");
    }
}

#[test]
fn a_run_that_was_killed_or_was_not_measured_fixes_nothing_and_fails_the_gate() {
    let old = synthetic::build_profile(3, "");
    let mut killed = old.clone();
    killed.retain_locations(|location| location.line != Some(GATHER_LINE));
    killed.runs[0].exit_code = None;
    killed.runs[0].signal = Some(11);
    let mut unmeasured = Profile { runs: old.runs.clone(), ..Profile::default() };
    unmeasured.runs[0].processes = 0;
    for (new, reason) in [(killed, "ended early"), (unmeasured, "not measured")] {
        let (sandbox, changes) = diff_profiles(old.clone(), new);
        assert!(get_statuses(&changes).as_array().unwrap().contains(&json!(["unknown", "gather"])));
        assert!(changes.get_table("findings").iter().all(|row| row["status"] != "fixed"));
        assert!(
            changes.get_table("totals").iter().chain(changes.get_table("lines")).all(|row| row["trend"] != "better")
        );
        let command_output = sandbox.run_stridescope(&["diff", "--fail-on", "gather", "old", "new"]);
        assert!(
            command_output.status.code() == Some(1) && command_output.stderr.contains(reason),
            "{command_output:?}"
        );
    }
}

#[test]
fn a_build_without_lines_has_the_same_findings() {
    let old = synthetic::build_profile(3, "");
    let mut new = old.clone();
    for location in
        new.time.iter_mut().map(|row| &mut row.location).chain(new.streams.iter_mut().map(|row| &mut row.location))
    {
        let location = Arc::make_mut(location);
        location.file = None;
        location.line = None;
    }
    let gathers = get_statuses(&diff_profiles(old, new).1);
    let gathers: Vec<_> = gathers.as_array().unwrap().iter().filter(|row| row[1] == "gather").collect();
    assert_eq!(gathers, [&json!(["unchanged", "gather"])]);
}
