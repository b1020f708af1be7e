//! Live capture of transfers, under LLVM's host plugin and GCC's host fallback.

use serde_json::{Value, json};

use crate::support::{Mode, Report, Sandbox, Source, select_columns, sum_column};

pub const CLANG: &str = "clang-19 -g -O2 -fopenmp -fopenmp-targets=x86_64-pc-linux-gnu -Wl,-rpath,/usr/lib/llvm-19/lib";
const GCC: &str = "gcc -g -O2 -fopenmp -foffload=disable";
const ARRAY_BYTES: f64 = 4096.0 * 8.0;

const RULES: [&str; 8] = [
    "mirror-clause",
    "serial-kernel",
    "duplicate-transfer",
    "round-trip-transfer",
    "unused-transfer",
    "repeated-transfer",
    "repeated-allocation",
    "tiny-transfers",
];

/// Each mistake's name, rule, variable and wasted arrays.
const MISTAKES: [(&str, &str, &str, f64); 5] = [
    ("duplicate", "duplicate-transfer", "table", 9.0),
    ("round_trip", "round-trip-transfer", "", 9.0),
    ("unused", "unused-transfer", "table", 1.0),
    ("allocation", "repeated-allocation", "", 0.0),
    ("tiny", "tiny-transfers", "table", 0.0),
];

fn get_offload_findings(report: &Report) -> Vec<&Value> {
    report.get_table("findings").iter().filter(|finding| RULES.iter().any(|rule| finding["rule"] == *rule)).collect()
}

fn check_mistakes(compiler: &str, source: &str, is_predicted: bool, clause: &str) {
    let sandbox = Sandbox::new();
    let source = Source::new(source);
    sandbox.compile_program(compiler, &source);
    for (name, rule, variable, wasted) in MISTAKES {
        let report = sandbox.profile_program(Mode::Sampled, &["./program", name]);
        let findings = get_offload_findings(&report);
        let finding =
            findings.iter().find(|finding| finding["rule"] == rule).unwrap_or_else(|| panic!("{name}: {findings:#?}"));
        assert!(
            findings
                .iter()
                .all(|finding| finding["line"] == source.find_marker_line(name) && finding["file"] == source.path()),
            "{findings:#?}"
        );
        assert!(
            finding["advice"].as_str().unwrap().contains(if name == "duplicate" { clause } else { variable }),
            "{finding:#}"
        );
        assert_eq!(
            sum_column(report.find_rows_at("transfers", &source, name), "wasted_bytes"),
            wasted * ARRAY_BYTES,
            "{name}"
        );
        assert_eq!(sum_column(report.get_table("transfers"), "wasted_bytes"), wasted * ARRAY_BYTES, "{name}");
        assert!(
            report
                .get_table("transfers")
                .iter()
                .all(|row| row["predicted"] == is_predicted && row["seconds"].is_null() == is_predicted)
        );
        let fixed = sandbox.profile_program(Mode::Sampled, &["./program", name, "fixed"]);
        assert_eq!(get_offload_findings(&fixed), [&Value::Null; 0], "{name}");
    }
    sandbox.assert_matches_native_run(&["./program", "correct"], |_, report| {
        assert_eq!(get_offload_findings(&report), [&Value::Null; 0]);
        assert_eq!(sum_column(report.get_table("kernels"), "launches"), 50.0);
        assert!(report.get_table("transfers").iter().any(|row| row["bytes"] == 400 && row["count"] == 50));
    });
}

#[test]
fn llvm_mistakes_are_found_and_their_fixes_are_clean() {
    require_tools!("clang-19");
    check_mistakes(CLANG, "offload/mistakes.c", false, "#pragma omp target data map(to: table[0:");
}

#[test]
fn gcc_openmp_is_predicted() {
    require_tools!("gcc");
    check_mistakes(GCC, "offload/mistakes.c", true, "#pragma omp target data map(to: table[:])");
}

#[test]
fn fortran_openacc_is_predicted() {
    require_tools!("gfortran");
    check_mistakes(
        "gfortran -g -O2 -fopenacc -foffload=disable",
        "offload/mistakes.f90",
        true,
        "!$acc data copyin(table)",
    );
    let sandbox = Sandbox::new();
    sandbox.compile_program("gfortran -g -O2 -fopenacc -foffload=disable", &Source::new("offload/mistakes.f90"));
    let report = sandbox.profile_program(Mode::Sampled, &["./program", "allocation"]);
    assert!(get_offload_findings(&report)[0]["advice"].as_str().unwrap().contains("!$acc data create(scratch)"));
}

#[test]
fn a_run_its_log_and_the_prediction_agree() {
    require_tools!("clang-19", "gcc");
    let llvm = Sandbox::new();
    let gcc = Sandbox::new();
    let source = Source::new("offload/mistakes.c");
    llvm.compile_program(CLANG, &source);
    gcc.compile_program(GCC, &source);
    let get_sorted_rows = |report: &Report, table, columns: &[&str]| {
        let rows = select_columns(report.get_table(table).iter().filter(|row| row["metadata"] != true), columns);
        let mut rows: Vec<_> = rows.as_array().unwrap().iter().map(Value::to_string).collect();
        rows.sort();
        rows
    };
    for name in MISTAKES.map(|mistake| mistake.0).into_iter().chain(["correct"]) {
        let log = llvm
            .record_profile(Mode::Sampled, &["env", "LIBOMPTARGET_INFO=-1", "./program", name])
            .assert_success()
            .stderr;
        llvm.write_file("log", log);
        let live = llvm.read_report(&[]);
        let imported = llvm.import_file(&["log"]);
        let predicted = gcc.profile_program(Mode::Sampled, &["./program", name]);
        for (other, table, columns) in [
            (&imported, "transfers", &["line", "direction", "variable", "count", "bytes"][..]),
            (&imported, "kernels", &["line", "function", "name", "launches", "grid", "block"]),
            (&predicted, "transfers", &["line", "direction", "count", "bytes", "wasted_bytes"]),
            (&predicted, "kernels", &["line", "launches"]),
        ] {
            assert_eq!(get_sorted_rows(&live, table, columns), get_sorted_rows(other, table, columns), "{name}");
        }
        assert!(
            imported
                .get_table("findings")
                .iter()
                .all(|finding| finding["rule"] != "duplicate-transfer" && finding["rule"] != "serial-kernel")
        );
    }
}

fn check_edge_cases(compiler: &str, check: impl Fn(&Report, &Source)) {
    let sandbox = Sandbox::new();
    let source = Source::new("offload/edge_cases.c");
    sandbox.compile_program(compiler, &source);
    sandbox.assert_matches_native_run(&["./program"], |_, report| {
        let get_transfers_at = |marker| report.find_rows_at("transfers", &source, marker);
        assert_eq!(
            [sum_column(get_transfers_at("threads"), "count"), sum_column(get_transfers_at("threads"), "wasted_bytes")],
            [2400.0, 3.0 * 399.0 * 131072.0]
        );
        assert_eq!(sum_column(get_transfers_at("task"), "bytes"), 2.0 * 131072.0);
        check(&report, &source);
    });
}

#[test]
fn llvm_threads_tasks_and_routines_are_tracked() {
    require_tools!("clang-19");
    check_edge_cases(CLANG, |report, source| {
        let get_transfers_at =
            |marker| select_columns(report.find_rows_at("transfers", source, marker), &["direction", "bytes"]);
        assert_eq!(get_transfers_at("api"), json!([["to_device", 393216]]));
        // The host plugin's devices exchange data through a buffer.
        assert_eq!(get_transfers_at("peer"), json!([["to_device", 393216], ["to_host", 393216]]));
    });
}

#[test]
fn gcc_threads_tasks_and_unreadable_ranges_are_handled() {
    require_tools!("gcc");
    check_edge_cases(GCC, |report, source| {
        assert_eq!(
            select_columns(report.find_rows_at("transfers", source, "half"), &["bytes", "wasted_bytes"]),
            json!([[65536, null], [65536, null]])
        );
        report.assert_note("not hashed");
    });
}

#[test]
fn offloading_from_a_library_is_recorded_however_it_is_loaded() {
    require_tools!("clang-19", "gcc");
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "kernel.c",
        "static int a[999];\nint run_kernel(void) {\n#pragma omp target map(a)\na[0]++;\nreturn a[0] - 1; }",
    );
    sandbox.write_file("linked.c", "int run_kernel(void); int main(void) { return run_kernel(); }");
    sandbox.write_file("opened.c", "#include <dlfcn.h>\nint main(void) { return ((int (*)(void))dlsym(dlopen(\"./kernel.so\", RTLD_NOW), \"run_kernel\"))(); }");
    for compiler in [CLANG, GCC] {
        sandbox.run_shell(&format!(
            "{compiler} -shared -fPIC kernel.c -o kernel.so; gcc linked.c ./kernel.so -o linked; gcc opened.c -o opened"
        ));
        for program in ["./linked", "./opened"] {
            let rows = select_columns(
                sandbox.profile_program(Mode::Sampled, &[program]).get_table("transfers"),
                &["line", "variable", "bytes"],
            );
            assert_eq!(rows, json!([[3, "a", 3996], [3, "a", 3996]]), "{compiler} {program}");
        }
    }
}

#[test]
fn a_function_that_only_shares_a_routines_name_is_not_intercepted() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "accounts.c",
        "double acc_create(double a, long b, long c, long d, long e, long f, long g, long h) { return a * h + b; }",
    );
    let declaration = "double acc_create(double, long, long, long, long, long, long, long);";
    sandbox.write_file(
        "main.c",
        format!("{declaration} int main(void) {{ return acc_create(1.5, 1, 0, 0, 0, 0, 0, 4) != 7; }}"),
    );
    sandbox.run_shell("gcc -shared -fPIC accounts.c -o accounts.so; gcc main.c ./accounts.so -o program");
    sandbox.assert_matches_native_run(&["./program"], |_, report| assert!(report.get_table("transfers").is_empty()));
}

#[test]
fn regions_that_the_runtime_does_not_report_get_a_diagnostic() {
    require_tools!("clang-19");
    let sandbox = Sandbox::new();
    sandbox.compile_program(CLANG, &Source::new("offload/mistakes.c"));
    let report = sandbox.profile_program(Mode::Sampled, &["env", "OMP_TOOL=disabled", "./program", "duplicate"]);
    assert!(report.get_table("transfers").is_empty());
    report.assert_note("target regions were not measured");
}

#[test]
fn the_public_programs_have_their_known_waste() {
    require_tools!("clang-19");
    let directory = require_corpus!("offload-logs");
    let sandbox = Sandbox::new();
    let query =
        "SELECT sum(duplicate_bytes), sum(round_trip_bytes), sum(unused_bytes), sum(lookalike_bytes), sum(tiny),
        (SELECT sum(count) || ' ' || sum(repeated) || ' ' || sum(unused) FROM mappings) FROM transfers_detail";
    for (name, expected) in
        [("own-jacobi.c", (90112, 90112, 0, 0, 0, "18 15 0")), ("own-patterns.c", (4096, 2072, 6176, 32, 15, "13 3 3"))]
    {
        sandbox.compile_program(&format!("{CLANG} -w"), &Source(directory.join(name)));
        sandbox.record_profile(Mode::Sampled, &["./program"]).assert_success();
        let database = rusqlite::Connection::open(sandbox.resolve_path(crate::support::PROFILE)).unwrap();
        let actual: (i64, i64, i64, i64, i64, String) = database.query_row(query, [], |row| row.try_into()).unwrap();
        assert_eq!((actual.0, actual.1, actual.2, actual.3, actual.4, &*actual.5), expected, "{name}");
    }
}

#[test]
fn a_declare_directive_keeps_its_arrays_on_the_device_for_its_scope() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = sandbox.write_file(
        "declare.c",
        "enum { N = 4096 };
         __attribute__((noinline)) void run_steps(int start) {
           double values[N], scratch[N];
           for (int i = 0; i < N; i++) values[i] = start;
         #pragma acc declare copy(values) create(scratch)
           for (int round = 0; round < 20; round++) {
         #pragma acc parallel loop
             for (int i = 0; i < N; i++) scratch[i] = 2, values[i] *= scratch[i];
           }
         }
         int main(void) { run_steps(1); run_steps(5); }",
    );
    sandbox.compile_program("gcc -g -O2 -fopenacc -foffload=disable", &source);
    sandbox.assert_matches_native_run(&["./program"], |_, report| {
        let get_bytes = |direction| {
            sum_column(report.get_table("transfers").iter().filter(|row| row["direction"] == direction), "bytes")
        };
        assert_eq!([get_bytes("to_device"), get_bytes("to_host")], [2.0 * ARRAY_BYTES; 2]);
        assert!(report.get_table("findings").iter().all(|finding| finding["rule"] != "round-trip-transfer"));
    });
}

#[test]
fn iterator_maps_are_expanded_and_unknown_maps_get_a_diagnostic() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("offload/map_kinds.c");
    sandbox.compile_program(GCC, &source);
    sandbox.assert_matches_native_run(&["./program"], |_, report| {
        let get_totals = |marker| {
            ["count", "bytes"].map(|column| sum_column(report.find_rows_at("transfers", &source, marker), column))
        };
        assert_eq!(["enter", "update"].map(get_totals), [[4.0, 4.0 * ARRAY_BYTES]; 2]);
        assert_eq!(sum_column(report.get_table("transfers"), "bytes"), 8.0 * ARRAY_BYTES);
        for (marker, kind) in [("unknown_kind", "0x35"), ("negative_size", "0x01"), ("unreadable_list", "0x01")] {
            report.assert_note(&format!(
                "map_kinds.c:{} was not measured: its GCC map kind {kind}",
                source.find_marker_line(marker)
            ));
        }
    });
}

#[test]
fn waiting_in_a_vendors_runtime_is_not_work_and_its_transfers_get_a_diagnostic() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "runtime.c",
        "#include <pthread.h>
         static void *spin_thread(void *unused) { for (volatile long n = 0; n < 100000000; n++); return 0; }
         void wait_for_team(void) { pthread_t thread; pthread_create(&thread, 0, spin_thread, 0); spin_thread(0); pthread_join(thread, 0); }",
    );
    sandbox.write_file("main.c", "void wait_for_team(void); int main(void) { wait_for_team(); return 0; }");
    for (library, missing) in [
        ("libnvomp", "parallel regions and barriers"),
        ("libcraymp", "parallel regions and barriers"),
        ("libaccdevice", "transfers and kernels"),
        ("libacchost", "transfers and kernels"),
        ("libcrayacc", "transfers and kernels"),
    ] {
        sandbox.run_shell(&format!(
            "gcc -shared -fPIC -pthread runtime.c -o {library}.so; gcc -g main.c ./{library}.so -o program"
        ));
        sandbox
            .profile_program(Mode::Sampled, &["./program"])
            .assert_note(&format!("{missing} were not measured: {library}.so"));
        let database = rusqlite::Connection::open(sandbox.resolve_path(crate::support::PROFILE)).unwrap();
        let query = "SELECT total(samples * (runtime IS 'OpenMP')) / sum(samples) FROM time_rows";
        let fraction: f64 = database.query_row(query, [], |row| row.get(0)).unwrap();
        assert!(fraction > 0.75, "{library}: {fraction}");
    }
}
