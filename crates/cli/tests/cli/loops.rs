//! The `loops` table: analytic counts for every compiler, sampled estimates, and code that has no ordinary loops.

use serde_json::{Value, json};

use crate::support::{Mode, PROFILE, Report, Sandbox, Source, select_columns, sum_column};

const LEVELS: [&str; 3] = ["-O0", "-O2", "-O3 -march=native"];
const COUNTS: [&str; 3] = ["entries", "iterations", "flops"];

/// The loops at a marked line, other than those of the library functions that it calls.
fn find_loops<'a>(report: &'a Report, source: &Source, marker: &str) -> Vec<&'a Value> {
    let mut rows = report.find_rows_at("loops", source, marker);
    rows.retain(|row| row["loop"] == source.get_object_name(marker));
    rows
}

/// Each marker in `name` is followed by the expected entries, iterations and flops.
fn assert_analytic_counts(name: &str, compiler: &str, levels: &[&str]) {
    let sandbox = Sandbox::new();
    let source = Source::new(name);
    let text = std::fs::read_to_string(source.path()).unwrap();
    for level in levels {
        sandbox.compile_program(&format!("{compiler} -g {level}"), &source);
        let report = sandbox.profile_program(Mode::Exact, &["env", "OMP_WAIT_POLICY=passive", "./program"]);
        for (_, annotation) in text.lines().filter_map(|line| line.split_once(" @")) {
            let words: Vec<_> = annotation.split(' ').collect();
            let expected: Vec<u64> = words[1..4].iter().map(|word| word.parse().unwrap()).collect();
            let rows = find_loops(&report, &source, words[0]);
            assert_eq!(
                select_columns(rows.clone(), &COUNTS),
                json!([expected]),
                "{} with {compiler} {level}",
                words[0]
            );
            assert!(rows[0]["exact"] == true && rows[0]["iterations_low"] == rows[0]["iterations_high"]);
        }
    }
}

#[test]
fn exact_counts_are_analytic_with_gcc() {
    require_tools!("gcc", "g++");
    assert_analytic_counts("loops/counts.c", "gcc -fopenmp", &LEVELS);
    assert_analytic_counts("loops/counts.cpp", "g++", &LEVELS);
}

#[test]
fn exact_counts_are_analytic_with_clang() {
    require_tools!("clang-19", "clang++-19");
    assert_analytic_counts("loops/counts.c", "clang-19 -fopenmp", &LEVELS);
    assert_analytic_counts("loops/counts.cpp", "clang++-19", &LEVELS);
}

#[test]
fn exact_counts_are_analytic_with_gfortran() {
    require_tools!("gfortran");
    assert_analytic_counts("loops/counts.f90", "gfortran -fopenmp", &LEVELS);
}

#[test]
fn exact_counts_are_analytic_with_rustc() {
    require_tools!("rustc");
    assert_analytic_counts("loops/counts.rs", "rustc", &["-Copt-level=0", "-Copt-level=3"]);
}

#[test]
fn loops_have_parents_vector_widths_and_their_accesses() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("loops/counts.c");
    sandbox.compile_program("gcc -g -O3", &source);
    let report = sandbox.profile_program(Mode::Exact, &["./program"]);
    for (marker, parent, vector_width) in
        [("triad", "steps", 2), ("calls", "steps", 1), ("dense_j", "dense_k", 2), ("fixed", "steps", 4)]
    {
        let row = find_loops(&report, &source, marker)[0];
        assert_eq!(row["parent"], source.get_object_name(parent), "{marker}");
        assert_eq!(row["vector_width"], vector_width, "{marker}");
        let accesses = report.get_table("access").iter().filter(|access| access["loop"] == row["loop"]);
        assert_eq!(row["l1_bytes"], sum_column(accesses, "bytes") as u64, "{marker}");
    }
    let triad_bytes = find_loops(&report, &source, "triad")[0]["l1_bytes"].as_u64().unwrap();
    // A constant may be loaded at each entry.
    assert!((24 * 5015..=24 * 5015 + 5 * 32).contains(&triad_bytes), "{triad_bytes}");
}

#[test]
fn counts_do_not_need_the_source_file() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let original = Source::new("loops/counts.c");
    let copy = sandbox.write_file("counts.c", std::fs::read(original.path()).unwrap());
    sandbox.compile_program("gcc -g -O3", &copy);
    std::fs::remove_file(copy.path()).unwrap();
    let report = sandbox.profile_program(Mode::Exact, &["./program"]);
    for (marker, expected) in [("triad", [5, 5015, 10030]), ("row", [185, 4995, 9990]), ("calls", [5, 5015, 10030])] {
        let name = format!("{}:{}", copy.path(), original.find_marker_line(marker));
        let rows = report.get_table("loops").iter().filter(|row| row["loop"] == name);
        assert_eq!(select_columns(rows, &COUNTS), json!([expected]), "{marker}");
    }
}

#[test]
fn a_sampled_run_has_times_estimates_and_findings_at_the_calls_of_accessors() {
    require_tools!("g++");
    let sandbox = Sandbox::new();
    let source = Source::new("loops/hot.cpp");
    sandbox.compile_program("g++ -g -O2", &source);
    let report = sandbox.profile_program(Mode::Sampled, &["./program"]);
    let get_value = |marker, column: &str| find_loops(&report, &source, marker)[0][column].as_f64().unwrap();
    let inner_seconds = get_value("column", "self_seconds") + get_value("row", "self_seconds");
    assert!(
        inner_seconds > 0.5 * get_value("steps", "total_seconds")
            && inner_seconds <= get_value("steps", "total_seconds") + 1e-6
    );
    assert!(get_value("columns", "total_seconds") >= get_value("column", "self_seconds") - 1e-6);
    for marker in ["column", "row"] {
        // A busy machine disturbs the timing that estimates rest on, so the benchmark has the closer comparison.
        let [low, value, high] =
            ["iterations_low", "iterations", "iterations_high"].map(|column| get_value(marker, column));
        assert!(low < value && value < high && (0.5..2.0).contains(&(value / 135e6)), "{marker}: {low} {value} {high}");
        assert_eq!(find_loops(&report, &source, marker)[0]["exact"], false);
    }
    let copies = report.find_rows_at("loops", &source, "copy");
    assert!(
        copies.iter().any(|row| row["parent"] == source.get_object_name("steps") && row["iterations"].is_null()),
        "{copies:?}"
    );
    assert_eq!(
        select_columns(report.find_rows_at("findings", &source, "call"), &["rule"]),
        json!([["strided-access"]])
    );

    let by_loop = sandbox.read_report(&["--by", "loop"]);
    let rows = by_loop.get_table("time").iter().filter(|row| row["loop"] == source.get_object_name("column"));
    assert!((sum_column(rows, "cpu_seconds") - get_value("column", "self_seconds")).abs() < 1e-6);
    let summary = sandbox.run_stridescope(&["report", PROFILE]).assert_success().stdout;
    let name = format!("hot.cpp:{} ", source.find_marker_line("column"));
    let (before_findings, _) = summary.split_once("strided-access").unwrap();
    assert!(before_findings.lines().any(|line| line.contains(&name) && line.contains("strided 12000 B")), "{summary}");
}

#[test]
fn unusual_control_flow_has_bounded_results() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("loops/unusual.c");
    for flags in ["-g", "-g0"] {
        sandbox.compile_program(&format!("gcc -O1 {flags}"), &source);
        let report = sandbox.profile_program(Mode::Exact, &["./program"]);
        let find_function = |name: &str| report.get_table("loops").iter().find(|row| row["function"] == name).unwrap();
        assert_eq!(select_columns([find_function("count_down")], &COUNTS), json!([[1, 12345, 12345]]));
        assert_eq!(
            select_columns([find_function("descend")], &["entries", "iterations", "parent"]),
            json!([[10001, 10001, null]])
        );
        assert_eq!(find_function("alternate")["iterations"], 334);
        assert_eq!(find_function("descend")["loop"].as_str().unwrap().starts_with("descend@0x"), flags == "-g0");
    }
}
