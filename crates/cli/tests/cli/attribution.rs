//! Time, objects and footprints are attributed to the correct source lines and arrays.

use serde_json::{Value, json};

use crate::support::{MODES, Mode, PROFILE, Report, Sandbox, Source, select_columns, sum_column};

const MIB: f64 = (1 << 20) as f64;

/// Each loop of `footprints.c`: its name, its repeat count in a sampled run, its footprint and its object's size in MiB.
const FOOTPRINTS: [(&str, u32, f64, f64); 13] = [
    ("sweep", 120, 32.0, 32.0),
    ("prefix", 15000, 0.5, 32.0),
    ("columns", 10, 32.0, 32.0),
    ("some_columns", 40, 8.0, 32.0),
    ("field", 500, 32.0 * 64.0 / 200.0, 32.0),
    ("face", 1000, 4.0, 32.0),
    ("stencil", 50, 32.0, 32.0),
    ("tiles", 30, 32.0, 32.0),
    ("random", 15, 32.0, 32.0),
    ("sparse", 15, 1.0, 32.0),
    ("list", 300, 16.0, f64::INFINITY),
    ("planes", 2, 32.0, 32.0),
    ("moving", 75, 0.125, 0.125),
];

fn check_footprints(compiler: &str) {
    require_tools!(compiler.split(' ').next().unwrap());
    let sandbox = Sandbox::new();
    let source = Source::new("attribution/footprints.c");
    sandbox.compile_program(compiler, &source);
    let mut mismatches = Vec::new();
    for (name, repeat_count, expected_mib, object_mib) in FOOTPRINTS {
        for (mode, repeat_count, tolerance) in [(Mode::Sampled, repeat_count, 2.0), (Mode::Exact, 1, 1.5)] {
            sandbox.record_profile(mode, &["./program", name, &repeat_count.to_string()]).assert_success();
            let database = rusqlite::Connection::open(sandbox.resolve_path(PROFILE)).unwrap();
            let query = "SELECT max(footprint_bytes) FROM walk_detail WHERE line = ?1 AND op = 'load'";
            let bytes: Option<i64> =
                database.query_row(query, [source.find_marker_line(name) as i64], |row| row.get(0)).unwrap();
            let mib = bytes.unwrap_or(0) as f64 / MIB;
            if !(expected_mib / tolerance..=object_mib.min(expected_mib * tolerance)).contains(&mib) {
                mismatches.push(format!("{name} {mode:?}: {mib} MiB, expected {expected_mib}"));
            }
        }
    }
    assert!(mismatches.is_empty(), "{}", mismatches.join("\n"));
}

#[test]
fn footprints_are_close_to_their_analytic_values_and_fit_their_objects() {
    check_footprints("gcc -g -O3");
}

#[test]
fn unrolling_and_vectorization_do_not_change_footprints() {
    check_footprints("clang-19 -g -O3 -march=native -ffast-math");
}

#[test]
fn a_column_that_is_reused_between_copies_has_strided_findings_and_whole_elements() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("attribution/footprints.c");
    sandbox.compile_program("gcc -g -O3", &source);
    let report = sandbox.profile_program(Mode::Sampled, &["./program", "planes", "8"]);
    let mut rules = Vec::new();
    for marker in ["planes", "plane_stores"] {
        let rows = report.find_rows_at("access", &source, marker);
        assert!(!rows.is_empty() && rows.iter().all(|row| row["element_bytes"] == 16), "{rows:#?}");
        let lanes = report.find_rows_at("lanes", &source, marker);
        assert!(!lanes.is_empty() && lanes.iter().all(|row| row["width"] == 1), "{lanes:#?}");
        rules.extend(report.find_rows_at("findings", &source, marker).iter().map(|finding| &finding["rule"]));
    }
    assert!(!rules.is_empty() && rules.iter().all(|&rule| rule == "strided-access"), "{rules:?}");
}

#[test]
fn the_prologue_and_remainder_of_a_blocked_loop_belong_to_its_stride() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -O2", &Source::new("attribution/blocked_sum.c"));
    for row_count in ["4000", "1003", "200"] {
        let report = sandbox.profile_program(Mode::Sampled, &["./program", row_count]);
        assert_eq!(
            select_columns(report.get_table("findings"), &["rule"]),
            json!([["strided-access"]]),
            "{row_count} rows"
        );
    }
}

#[test]
fn an_inferred_object_is_correct_or_null() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("attribution/small_blocks.c");
    sandbox.compile_program("gcc -g -O2", &source);
    let report = sandbox.profile_program(Mode::Sampled, &["./program"]);
    let get_fraction = |marker, object: Value| {
        let mut rows = report.find_rows_at("access", &source, marker);
        rows.retain(|row| row["object"] != "velocity" && row["object"] != "mixed_blocks");
        sum_column(rows.iter().copied().filter(|row| row["object"] == object), "bytes") / sum_column(rows, "bytes")
    };
    assert_eq!(get_fraction("interleaved", source.get_object_name("velocity").into()), 1.0);
    assert_eq!(get_fraction("reused", source.get_object_name("rows").into()), 1.0);
    // Only each site's first blocks are known.
    assert!(get_fraction("mixed", Value::Null) > 0.99);
}

#[test]
fn thread_local_arrays_are_distinguished_from_the_stack_on_every_thread() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("attribution/thread_locals.c");
    sandbox.run_shell(&format!(
        "compile='gcc -g -O2 -fopenmp {}'; $compile -o program; $compile -DLIBRARY -shared -fPIC -o library.so
         $compile -DDRIVER -o opened; $compile -DDRIVER -Wl,--no-as-needed ./library.so -o linked",
        source.path()
    ));
    for command in [&["./program"][..], &["./linked"], &["./opened", "./library.so"]] {
        sandbox.record_profile(Mode::Sampled, command).assert_success();
        let report = sandbox.read_report(&["--by", "thread"]);
        for (marker, expected) in [("thread_local", "[thread-local]"), ("stack", "[stack]")] {
            let mut rows = report.find_rows_at("access", &source, marker);
            rows.retain(|row| row["op"] == "store" && row["pattern"] == "irregular");
            rows.sort_by_key(|row| row["thread"].as_u64());
            assert_eq!(
                select_columns(rows, &["thread", "object"]),
                json!([[0, expected], [1, expected]]),
                "{command:?}"
            );
        }
    }
}

fn get_line_seconds(report: &Report, source: &Source, marker: &str) -> f64 {
    sum_column(report.find_rows_at("time", source, marker), "cpu_seconds")
}

#[test]
fn a_lookup_has_most_of_its_functions_time() {
    require_tools!("gcc", "clang-19");
    let sandbox = Sandbox::new();
    let source = Source::new("attribution/lookups.c");
    for compiler in ["gcc -g -O2 -fno-omit-frame-pointer", "clang-19 -g -O2"] {
        sandbox.compile_program(compiler, &source);
        for (marker, function) in [
            ("search", "search_grid"),
            ("probe", "find_slot"),
            ("get", "get_value"),
            ("count", "count_hit"),
            ("modulo", "find_bucket"),
        ] {
            let report = sandbox.profile_program(Mode::Sampled, &["./program", marker]);
            let rows: Vec<_> = report.get_table("time").iter().filter(|row| row["function"] == function).collect();
            assert!(rows.iter().all(|row| !row["line"].is_null()), "{compiler}: {rows:#?}");
            let fraction = get_line_seconds(&report, &source, marker) / sum_column(rows, "cpu_seconds");
            assert!(fraction > 0.75, "{compiler} @{marker}: {fraction}");
        }
    }
}

#[test]
fn a_tail_call_of_a_parallel_region_is_attributed_to_its_loop() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("attribution/tail_call.c");
    sandbox.compile_program("gcc -g -O3 -fopenmp", &source);
    for mode in MODES {
        sandbox.record_profile(mode, &["env", "OMP_WAIT_POLICY=passive", "./program"]).assert_success();
        let report = sandbox.read_report(&["--by", "thread"]);
        for table in ["time", "access"] {
            let rows = report.find_rows_at(table, &source, "copy");
            assert!((0..2).all(|thread| rows.iter().any(|row| row["thread"] == thread)), "{mode:?}: {rows:#?}");
        }
        let is_target_store = |row: &&Value| row["object"] == "target" && row["op"] == "store";
        let mut store_lines: Vec<_> =
            report.get_table("access").iter().filter(is_target_store).map(|row| &row["line"]).collect();
        store_lines.dedup();
        assert_eq!(store_lines, [source.find_marker_line("copy")], "{mode:?}");
        assert!(get_line_seconds(&report, &source, "copy") > 10.0 * get_line_seconds(&report, &source, "before"));
    }
}

#[test]
fn a_merged_call_of_the_offload_runtime_is_attributed_to_the_directive_that_ran() {
    require_tools!("clang++-19");
    let sandbox = Sandbox::new();
    let source = Source::new("attribution/merged_calls.cpp");
    sandbox.compile_program(&crate::offload::CLANG.replace("clang", "clang++"), &source);
    let report = sandbox.profile_program(Mode::Sampled, &["./program"]);
    let main_seconds =
        sum_column(report.get_table("time").iter().filter(|row| row["function"] == "main"), "cpu_seconds");
    assert!(get_line_seconds(&report, &source, "mapper") > 0.8 * main_seconds, "{:#?}", report.get_table("time"));
}
