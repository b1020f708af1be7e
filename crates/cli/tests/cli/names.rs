//! Data has the source's variables, types and fields, in the tables and in findings.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Mode, PROFILE, Report, Sandbox, Source, select_columns};

/// Compares each line of `source` that says `expect VARIABLE | TYPE | FIELD` with the array that it stores to.
fn list_mismatches(report: &Report, source: &Source, text: &str) -> Vec<String> {
    let expectations =
        (1..).zip(text.lines()).skip(1).filter_map(|(line, text)| Some((line, text.split_once(" expect ")?.1)));
    let expectations: Vec<_> = expectations.collect();
    assert!(!expectations.is_empty());
    let describe_row = |row: &Value| {
        let is_same = |object: &&Value| object["object"] == row["object"] && object["variable"] == row["variable"];
        let type_name = report.get_table("objects").iter().find(is_same).map_or(&Value::Null, |object| &object["type"]);
        [&row["variable"], type_name, &row["field"]].map(|value| value.as_str().unwrap_or_default()).join(" | ")
    };
    // GCC and Clang spell `long int` differently.
    let normalize = |names: &str| names.replace(" int |", " |").trim_end().to_owned();
    let compare_line = |(line, expected): (usize, &str)| {
        let is_store = |row: &&Value| {
            row["file"] == source.path() && row["line"] == line && row["op"] == "store" && row["pattern"] != "uniform"
        };
        let rows = report.get_table("access").iter().filter(is_store);
        let actual: BTreeSet<_> = rows.map(|row| normalize(&describe_row(row))).collect();
        (actual != [normalize(expected)].into()).then(|| format!("line {line}: expected {expected}, found {actual:?}"))
    };
    expectations.into_iter().filter_map(compare_line).collect()
}

/// Each of `builds` has a compiler with its flags, and whether the source file is kept for the run.
fn check_names(file_name: &str, builds: &[(&str, bool)]) {
    let text = std::fs::read_to_string(Source::new(&format!("names/{file_name}")).0).unwrap();
    for &(compiler, has_source) in builds {
        require_tools!(compiler.split(' ').next().unwrap());
        let sandbox = Sandbox::new();
        let source = sandbox.write_file(file_name, &text);
        sandbox.compile_program(compiler, &source);
        if !has_source {
            std::fs::remove_file(&source.0).unwrap();
        }
        let mismatches = list_mismatches(&sandbox.profile_program(Mode::Exact, &["./program"]), &source, &text);
        assert!(mismatches.is_empty(), "{compiler}:\n{}", mismatches.join("\n"));
    }
}

#[test]
fn c_data_is_named_through_wrappers_without_its_source() {
    let compilers = ["gcc -g -O0", "gcc -g -O2 -flto", "clang-19 -g -O2", "clang-19 -g -gsplit-dwarf -O0"];
    check_names("data.c", &compilers.map(|compiler| (compiler, false)));
}

#[test]
fn cpp_data_is_named_through_containers() {
    check_names("data.cpp", &[("g++ -g -O0", true), ("g++ -g -O3", true), ("clang++-19 -g -O2", true)]);
}

#[test]
fn fortran_data_is_named_through_derived_types_and_dummy_arguments() {
    check_names("data.f90", &[("gfortran -g -O0", false), ("gfortran -g -O3", true)]);
}

#[test]
fn rust_data_is_named_through_vectors() {
    check_names("data.rs", &[("rustc -g", true), ("rustc -g -O", true)]);
}

#[test]
fn without_debug_information_only_symbols_name_data() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -O1", &Source::new("names/data.c"));
    let report = sandbox.profile_program(Mode::Exact, &["./program"]);
    let rows = report
        .get_table("access")
        .iter()
        .filter(|row| row["function"] == "main" && row["bytes"].as_u64() >= Some(2400));
    let variables: BTreeSet<_> = rows.filter_map(|row| row["variable"].as_str()).collect();
    assert!(variables.is_superset(&["counts", "table", "weights"].into()), "{variables:?}");
    assert!(variables.is_disjoint(&["input", "buffer", "tile"].into()), "{variables:?}");
}

fn profile_wrappers(mode: &str) -> (Sandbox, Source, Report) {
    let sandbox = Sandbox::new();
    let source = Source::new("names/wrappers.cpp");
    sandbox.compile_program("g++ -g -O2 -fopenmp -fno-optimize-sibling-calls", &source);
    let report = sandbox.profile_program(Mode::Exact, &["env", "OMP_WAIT_POLICY=passive", "./program", mode]);
    (sandbox, source, report)
}

#[track_caller]
fn get_message<'a>(report: &'a Report, source: &Source, marker: &str, rule: &str) -> &'a str {
    let finding = report.find_rows_at("findings", source, marker).into_iter().find(|row| row["rule"] == rule);
    finding.unwrap_or_else(|| panic!("no {rule} in {:#}", report.0["findings"]))["message"].as_str().unwrap()
}

#[test]
fn two_arrays_from_one_wrapper_are_two_objects_also_after_a_merge() {
    require_tools!("g++");
    let (sandbox, source, report) = profile_wrappers("transpose");
    let message = get_message(&report, &source, "transpose", "strided-access");
    assert!(message.contains(&format!("`input` (wrappers.cpp:{})", source.find_marker_line("input"))), "{message}");

    std::fs::rename(sandbox.resolve_path(PROFILE), sandbox.resolve_path("first")).unwrap();
    sandbox.record_profile(Mode::Exact, &["./program", "transpose"]).assert_success();
    sandbox.run_stridescope(&["merge", "-o", "merged", "first", PROFILE]).assert_success();
    std::fs::rename(sandbox.resolve_path("merged"), sandbox.resolve_path(PROFILE)).unwrap();
    let object = source.get_object_name("wrapper");
    for report in [report, sandbox.read_report(&[])] {
        for variable in ["input", "output"] {
            let rows = report.find_rows_at("objects", &source, variable);
            let columns = select_columns(rows.into_iter().take(1), &["object", "variable", "type", "peak_bytes"]);
            assert_eq!(columns, json!([[object, variable, "double", 8_000_000]]));
        }
    }
    let database = rusqlite::Connection::open(sandbox.resolve_path(PROFILE)).unwrap();
    let query = "SELECT group_concat(op || ' ' || variable) FROM (SELECT * FROM access WHERE object = ?1 ORDER BY op)";
    let accesses: String = database.query_row(query, [object], |row| row.get(0)).unwrap();
    assert!(accesses.starts_with("load input,") && accesses.ends_with("store output"), "{accesses}");
}

#[test]
fn sharing_names_the_fields_at_the_calls_of_an_atomic_wrapper() {
    require_tools!("g++");
    let (_sandbox, source, report) = profile_wrappers("events");
    for field in ["hits", "misses"] {
        let message = get_message(&report, &source, field, "true-sharing");
        let object = format!("`stats` (wrappers.cpp:{})", source.find_marker_line("stats"));
        assert!(message.contains(&object) && message.contains(&format!("`stats.{field}`")), "{message}");
        assert_eq!(report.find_rows_at("findings", &source, field)[0]["evidence"]["fields"], json!([field]));
    }
}

#[test]
fn sharing_names_an_array_on_the_first_threads_stack() {
    require_tools!("g++");
    let (_sandbox, source, report) = profile_wrappers("stack");
    let rows = report.find_rows_at("sharing", &source, "totals");
    assert_eq!(select_columns(rows, &["kind", "object", "variable"]), json!([["false", "[stack]", "totals"]]));
}

#[test]
fn offload_findings_name_the_arrays_of_one_allocate_statement() {
    require_tools!("gfortran");
    let sandbox = Sandbox::new();
    sandbox.compile_program("gfortran -g -O2 -fopenmp", &Source::new("names/kernels.f90"));
    let report = sandbox.profile_program(Mode::Sampled, &["env", "OMP_NUM_THREADS=1", "./program"]);
    let transfers = report.get_table("transfers").iter().filter(|row| row["metadata"] == false);
    assert_eq!(BTreeSet::from_iter(transfers.map(|row| row["variable"].as_str())), [Some("a"), Some("b")].into());
    let advice: Vec<_> = report.get_table("findings").iter().map(|row| row["advice"].as_str().unwrap()).collect();
    assert!(
        advice.iter().any(|text| text.contains("`b`") && text.contains("the kernels before and after")),
        "{advice:#?}"
    );
    assert!(advice.iter().all(|text| !text.contains("the loop")), "{advice:#?}");
}

#[test]
fn a_diagnostic_explains_an_array_whose_allocation_bypassed_the_agent() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("names/plugin.c");
    sandbox
        .run_command(&["gcc", "-g", "-O1", "-DPLUGIN", "-shared", "-fPIC", source.path(), "-o", "plugin.so"])
        .assert_success();
    sandbox.compile_program("gcc -g", &source);
    let report = sandbox.profile_program(Mode::Exact, &["./program"]);
    assert!(report.has_diagnostic("untracked-arrays"));
    report.assert_note("plugin.so");
}
