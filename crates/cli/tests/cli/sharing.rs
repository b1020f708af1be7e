//! False and true sharing are detected, with no false positives.

use serde_json::{Value, json};

use crate::support::{MODES, Mode, Report, Sandbox, Source, select_columns};

fn build_program(compiler: &str) -> (Sandbox, Source) {
    let sandbox = Sandbox::new();
    let source = Source::new("threads/sharing.c");
    sandbox.compile_program(&format!("{compiler} -g -O1 -fopenmp -pthread -Wno-unused-value"), &source);
    (sandbox, source)
}

/// Idle OpenMP threads sleep, as a busy test machine has no core for them to spin on.
fn profile_case(sandbox: &Sandbox, mode: Mode, case: &str) -> Report {
    sandbox.profile_program(
        mode,
        &["env", "OMP_WAIT_POLICY=passive", "./program", case, if mode == Mode::Exact { "10" } else { "1" }],
    )
}

fn list_sharing_rules(report: &Report) -> Vec<&str> {
    let mut rules: Vec<_> = report.get_table("findings").iter().filter_map(|row| row["rule"].as_str()).collect();
    rules.retain(|rule| rule.ends_with("sharing"));
    rules.dedup();
    rules
}

#[track_caller]
fn assert_shared(report: &Report, source: &Source, marker: &str, expected: Value) {
    let mut rows = report.find_rows_at("sharing", source, marker);
    rows.sort_by_key(|row| row["object"].as_str());
    assert_eq!(
        select_columns(rows, &["kind", "threads", "object", "first_offset", "last_offset"]),
        expected,
        "{:#}",
        report.0["sharing"]
    );
    assert_eq!(list_sharing_rules(report), [format!("{}-sharing", expected[0][0].as_str().unwrap())]);
}

#[test]
fn adjacent_counters_are_false_sharing_and_an_atomic_is_true_sharing() {
    require_tools!("gcc");
    let (sandbox, source) = build_program("gcc");
    for mode in MODES {
        let check_case =
            |case, marker, expected| assert_shared(&profile_case(&sandbox, mode, case), &source, marker, expected);
        check_case("heap", "count", json!([["false", 2, source.get_object_name("table"), 0, 15]]));
        check_case("global", "count", json!([["false", 2, "global_counters", 16, 47]]));
        check_case(
            "small",
            "count",
            json!([
                ["false", 2, source.get_object_name("first"), 0, 7],
                ["false", 2, source.get_object_name("second"), 0, 7]
            ]),
        );
        check_case("atomic", "atomic", json!([["true", 2, "shared_counter", 0, 7]]));
    }
    crate::reports::assert_formats_agree(&sandbox, &["sharing", "faults"]);
}

#[test]
fn sharing_is_found_on_one_core_with_no_estimated_savings() {
    require_tools!("gcc", "taskset");
    let (sandbox, _) = build_program("gcc");
    let cpu = "$(taskset -pc $$ | sed 's/.*: //; s/[-,].*//')";
    sandbox.run_shell(&format!(
        "taskset -c {cpu} '{}' run -o {} ./program heap",
        crate::support::STRIDESCOPE,
        crate::support::PROFILE
    ));
    assert_eq!(
        select_columns(sandbox.read_report(&[]).get_table("findings"), &["rule", "seconds"]),
        json!([["false-sharing", null]])
    );
}

#[test]
fn uncontended_data_is_not_reported() {
    require_tools!("gcc");
    let (sandbox, _) = build_program("gcc");
    for mode in MODES {
        for case in ["padded", "read_only", "partition", "alternating", "reuse"] {
            let report = profile_case(&sandbox, mode, case);
            assert!(list_sharing_rules(&report).is_empty(), "{case} {mode:?}: {:#}", report.0["findings"]);
        }
        for case in ["locked", "histogram"] {
            assert!(
                !list_sharing_rules(&profile_case(&sandbox, mode, case)).contains(&"false-sharing"),
                "{case} {mode:?}"
            );
        }
    }
}

fn check_openmp(compiler: &str) {
    require_tools!(compiler);
    let (sandbox, source) = build_program(compiler);
    for mode in MODES {
        assert_shared(
            &profile_case(&sandbox, mode, "omp_short"),
            &source,
            "count",
            json!([["false", 2, source.get_object_name("table"), 0, 15]]),
        );
        assert_eq!(list_sharing_rules(&profile_case(&sandbox, mode, "omp_cyclic")), ["false-sharing"], "{mode:?}");
        for case in ["omp_blocks", "omp_alternating"] {
            let report = profile_case(&sandbox, mode, case);
            assert!(list_sharing_rules(&report).is_empty(), "{case} {mode:?}: {:#}", report.0["findings"]);
        }
    }
}

#[test]
fn libgomp_regions_and_barriers_are_epochs() {
    check_openmp("gcc");
}

#[test]
fn libomp_regions_and_barriers_are_epochs() {
    check_openmp("clang-19");
}

#[test]
fn every_kind_of_libgomp_region_works_from_a_local_library() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let loops = ["static", "dynamic, 3", "guided", "runtime", "monotonic: dynamic", "auto"].map(|schedule| {
        format!("#pragma omp parallel for schedule({schedule})\n for (int i = 0; i < 99; i++) cells[i] += i;\n")
    });
    let library = "#pragma omp parallel sections\n {\n cells[0]++;\n#pragma omp section\n cells[1]++; }
        #pragma omp parallel reduction(task, +: sum)\n {\n#pragma omp single\n#pragma omp task in_reduction(+: sum)\n sum += 5; }
        #pragma omp parallel\n {\n#pragma omp for schedule(dynamic) reduction(+: sum)\n for (int i = 0; i < 99; i++) sum += cells[i]; }";
    sandbox.write_file(
        "library.c",
        format!(
            "long cells[99]; long run_regions(void) {{ long sum = 0;\n{}{library}\n return sum; }}",
            loops.concat()
        ),
    );
    let main = "#include <dlfcn.h>\n#include <stdio.h>
        int main(void) { printf(\"%ld\", ((long (*)(void))dlsym(dlopen(\"./library.so\", RTLD_NOW), \"run_regions\"))()); }";
    sandbox.compile_program("gcc -ldl", &sandbox.write_file("main.c", main));
    sandbox.run_shell("gcc -O2 -fopenmp -shared -fPIC library.c -o library.so");
    assert_eq!(sandbox.run_shell("./program"), "29113");
    sandbox.assert_matches_native_run(&["./program"], |_, _| ());
}
