//! The `functions` and `call_tree` tables, and the formats that show whole stacks.

use serde_json::{Value, json};

use crate::support::{Mode, PROFILE, Report, Sandbox, Source, select_columns, sum_column};

fn compile_calls(compiler: &str) -> (Sandbox, Source) {
    let sandbox = Sandbox::new();
    let source = Source::new("stacks/calls.c");
    sandbox.compile_program(&format!("{compiler} -g -fopenmp"), &source);
    (sandbox, source)
}

#[track_caller]
fn get_function<'a>(report: &'a Report, name: &str) -> &'a Value {
    let rows: Vec<_> = report.get_table("functions").iter().filter(|row| row["function"] == name).collect();
    assert_eq!(rows.len(), 1, "{name} in {:#}", report.0["functions"]);
    rows[0]
}

fn get_total(report: &Report, function: &str) -> f64 {
    get_function(report, function)["total_seconds"].as_f64().unwrap()
}

/// The lines of `--format folded`, with their seconds.
fn read_stacks(sandbox: &Sandbox, options: &[&str]) -> Vec<(String, f64)> {
    let text = sandbox
        .run_stridescope(&[&["report", "--format", "folded", PROFILE], options].concat())
        .assert_success()
        .stdout;
    let parse_line = |line: &str| {
        let (stack, count) = line.rsplit_once(' ').unwrap();
        (stack.to_owned(), count.parse::<u64>().unwrap() as f64 / 1e6)
    };
    text.lines().map(parse_line).collect()
}

fn sum_stacks(stacks: &[(String, f64)], prefix: &str) -> f64 {
    stacks.iter().filter(|(stack, _)| stack.starts_with(prefix)).map(|(_, seconds)| seconds).sum()
}

/// On a loaded machine, a sample can represent time of the preceding phase.
#[track_caller]
fn assert_near(actual: f64, expected: f64, context: impl std::fmt::Debug) {
    assert!((actual - expected).abs() <= 0.35 * expected, "{actual} s, expected {expected} s: {context:#?}");
}

#[test]
fn functions_have_self_and_total_times_at_every_optimization_level() {
    require_tools!("gcc", "clang-19");
    for compiler in ["gcc -O0", "gcc -O2 -flto", "clang-19 -O3"] {
        let (sandbox, source) = compile_calls(compiler);
        let report = sandbox.profile_program(Mode::Sampled, &["./program", "serial", "0.2"]);
        for (function, marker, expected) in [("compute", "compute", 0.4), ("divide_values", "inlined", 0.4)] {
            let row = get_function(&report, function);
            assert_eq!((&row["file"], &row["line"]), (&source.path().into(), &source.find_marker_line(marker).into()));
            assert_near(get_total(&report, function), expected, compiler);
        }
        assert_near(get_total(&report, "main"), 0.6, compiler);
        assert_near(get_total(&report, "recurse"), 0.2, compiler);
        assert!(get_function(&report, "fill_buffer")["self_seconds"].as_f64().unwrap() < 0.05);
        let in_libc = |row: &&Value| row["module"].as_str().is_some_and(|module| module.contains("libc.so"));
        assert_near(sum_column(report.get_table("functions").iter().filter(in_libc), "self_seconds"), 0.2, compiler);
        let stacks = read_stacks(&sandbox, &[]);
        assert_near(sum_stacks(&stacks, &format!("main;{}compute", "recurse;".repeat(101))), 0.2, &stacks);
    }
}

#[test]
fn the_call_tree_adds_up_and_survives_filters_splits_and_merges() {
    require_tools!("gcc");
    let (sandbox, _) = compile_calls("gcc -O2");
    let report = sandbox.profile_program(Mode::Sampled, &["./program", "serial", "0.15"]);
    let cpu_seconds = sum_column(report.get_table("time"), "cpu_seconds");
    for options in [&[][..], &["--by", "thread,stack"]] {
        let report = sandbox.read_report(options);
        let nodes = report.get_table("call_tree");
        let sum_children =
            |parent: &Value| sum_column(nodes.iter().filter(|row| row["parent"] == *parent), "total_seconds");
        assert!((sum_children(&Value::Null) - cpu_seconds).abs() < 1e-6);
        assert!((sum_column(report.get_table("functions"), "self_seconds") - cpu_seconds).abs() < 1e-6);
        for row in nodes {
            let [own, total] = ["self_seconds", "total_seconds"].map(|column| row[column].as_f64().unwrap());
            assert!((own + sum_children(&row["node"]) - total).abs() < 1e-6, "{row}");
        }
    }
    let split = sandbox.read_report(&["--by", "stack"]);
    let has_whole_stack =
        |row: &Value| row["stack"].as_str().is_some_and(|stack| stack.matches("recurse (").count() == 101);
    assert!(split.get_table("time").iter().any(has_whole_stack));

    let read_json = |arguments: &[&str]| {
        let json =
            sandbox.run_stridescope(&[&["report", "--format", "json"], arguments].concat()).assert_success().stdout;
        Report(serde_json::from_str(&json).unwrap())
    };
    let filtered = read_json(&["--function", "recurse", PROFILE]);
    assert_eq!(filtered.get_table("functions"), [get_function(&report, "recurse").clone()]);
    let job = read_json(&[PROFILE; 70]);
    assert!((get_total(&job, "recurse") / get_total(&report, "recurse") - 70.0).abs() < 1e-6);
    assert!(job.get_table("call_tree").len() < report.get_table("call_tree").len());
    let view_rows = query_count(&sandbox, "SELECT count(*) FROM functions JOIN call_tree USING (function, line)");
    assert!(view_rows > 101);
}

fn query_count(sandbox: &Sandbox, sql: &str) -> i64 {
    rusqlite::Connection::open(sandbox.resolve_path(PROFILE)).unwrap().query_row(sql, [], |row| row.get(0)).unwrap()
}

#[test]
fn deep_recursion_is_truncated_in_the_middle_and_labelled() {
    require_tools!("gcc");
    let (sandbox, _) = compile_calls("gcc -O2");
    for (mode, prefix) in [("deep", "main;[truncated];recurse;"), ("deeper", "[truncated];recurse;")] {
        let report = sandbox.profile_program(Mode::Sampled, &["./program", mode, "0.3"]);
        let stacks = read_stacks(&sandbox, &[]);
        assert!(sum_stacks(&stacks, prefix) > 0.8 * get_total(&report, "compute"), "{stacks:#?}");
        assert!(report.get_table("call_tree").len() < 1000);
    }
}

#[test]
fn workers_are_under_the_caller_that_started_their_region() {
    require_tools!("gcc", "clang-19");
    for compiler in ["gcc -O2", "clang-19 -O2", "clang-19 -O0"] {
        let (sandbox, source) = compile_calls(compiler);
        let report =
            sandbox.profile_program(Mode::Sampled, &["env", "OMP_MAX_ACTIVE_LEVELS=2", "./program", "openmp", "0.1"]);
        let stacks = read_stacks(&sandbox, &[]);
        for (callers, expected) in [
            ("run_short;run_region", 0.2),
            ("run_long;run_region", 0.6),
            ("run_nested;run_region", 0.4),
            ("run_tasks;create_tasks", 0.4),
        ] {
            assert_near(sum_stacks(&stacks, &format!("main;{callers};compute")), expected, (compiler, &stacks));
        }
        for function in ["run_region", "create_tasks"] {
            assert_eq!(get_function(&report, function)["line"], source.find_marker_line(function));
        }
        assert_near(
            sum_stacks(&read_stacks(&sandbox, &["--by", "thread"]), "[thread 0];main;run_long;run_region;compute"),
            0.3,
            compiler,
        );
    }
}

#[test]
fn a_thread_that_sleeps_periodically_has_whole_stacks() {
    require_tools!("gcc");
    require_perf!();
    let (sandbox, _) = compile_calls("gcc -O2");
    let report = sandbox.profile_program(Mode::Sampled, &["./program", "periodic", "0.004"]);
    let stacks = read_stacks(&sandbox, &[]);
    let prefix = format!("main;wake_periodically;{}compute", "recurse;".repeat(41));
    assert!(sum_stacks(&stacks, &prefix) > 0.9 * get_total(&report, "compute"), "{stacks:#?}");
}

#[test]
fn fortran_and_rust_functions_have_their_source_names() {
    require_tools!("gfortran", "rustc");
    for (compiler, file, function, marker, caller) in [
        ("gfortran -O2 -g -fopenmp", "stacks/calls.f90", "solver::relax", "relax", "main"),
        ("rustc -O -g", "stacks/calls.rs", "calls::sum_roots", "sum_roots", "calls::solve"),
    ] {
        let sandbox = Sandbox::new();
        let source = Source::new(file);
        sandbox.compile_program(compiler, &source);
        let report = sandbox.profile_program(Mode::Sampled, &["./program"]);
        assert_eq!(get_function(&report, function)["line"], source.find_marker_line(marker));
        assert!(get_function(&report, function)["self_seconds"].as_f64().unwrap() > 0.0);
        assert!(get_total(&report, caller) >= get_total(&report, function) - 1e-9, "{:#}", report.0["functions"]);
    }
}

#[test]
fn a_diff_leads_with_wall_time_and_matches_moved_functions_and_loops() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let text = std::fs::read_to_string(Source::new("stacks/calls.c").path()).unwrap();
    for (name, prefix, seconds) in [("old", "", "0.4"), ("new", "\n\n\n", "0.03")] {
        sandbox.compile_program("gcc -O2 -g", &sandbox.write_file("calls.c", format!("{prefix}{text}")));
        sandbox.run_stridescope(&["run", "-o", name, "./program", "serial", seconds]).assert_success();
    }
    let json = sandbox.run_stridescope(&["diff", "--format", "json", "old", "new"]).assert_success().stdout;
    let diff = Report(serde_json::from_str(&json).unwrap());
    let row = get_function(&diff, "compute");
    assert_eq!(
        (&row["trend"], row["line"].as_u64()),
        (&"better".into(), row["old_line"].as_u64().map(|line| line + 3))
    );
    assert_eq!(get_function(&diff, "divide_values")["self_trend"], "better");
    let hottest_loop = &diff.get_table("loops")[0];
    let old_line = Source::new("stacks/calls.c").find_marker_line("inlined") + 1;
    assert_eq!(
        select_columns([hottest_loop], &["old_line", "line", "self_trend"]),
        json!([[old_line, old_line + 3, "better"]])
    );
    assert_eq!(diff.get_table("wall_time").len(), 1);
    let text = sandbox.run_stridescope(&["diff", "old", "new"]).assert_success().stdout;
    assert!(text.lines().nth(3).unwrap().starts_with("Wall time changed") && text.contains("divide_values"), "{text}");
}

#[test]
fn a_version_1_profile_has_self_times_and_no_totals() {
    let sandbox = Sandbox::new();
    sandbox.write_file(PROFILE, include_bytes!("../profiles/version-1.profile"));
    let output = sandbox.run_stridescope(&["report", "--format", "json", PROFILE]).assert_success();
    let report = Report(serde_json::from_str(&output.stdout).unwrap());
    let rows = report.get_table("functions");
    assert!(!rows.is_empty() && rows.iter().all(|row| row["total_seconds"].is_null()));
    assert!((sum_column(rows, "self_seconds") - sum_column(report.get_table("time"), "cpu_seconds")).abs() < 1e-6);
    let output = sandbox.run_stridescope(&["report", "--format", "folded", PROFILE]).assert_success();
    assert!(output.stderr.contains("no whole stacks"), "{}", output.stderr);
}
