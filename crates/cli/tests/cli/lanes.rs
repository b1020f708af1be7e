//! ISPC's callback, and the masks of any binary.

use serde_json::{Value, json};

use crate::support::{CommandOutput, MODES, Mode, Report, STRIDESCOPE, Sandbox, Source, select_columns, sum_column};

const TARGETS: [(&str, u64); 3] = [("sse4-i32x4", 4), ("sse4-i32x8", 8), ("avx2-i32x16", 16)];
const TRUE_BRANCH: &str = "if: expr mixed, true statements";

fn get_kernel_source() -> Source {
    Source::new("lanes/kernels.ispc")
}

fn compile_kernels(sandbox: &Sandbox, flags: &str, prefix: &str) {
    let kernels = get_kernel_source();
    sandbox.run_shell(
        &format!(
            "ispc -O2 --pic --woff --instrument {flags} '-DNAME(name)={prefix}##name' {} -o {prefix}kernels.o",
            kernels.path()
        )
        .replace("=##", "="),
    );
}

fn link_program(sandbox: &Sandbox) {
    sandbox.run_shell(&format!(
        "g++ -g -O1 {} *.o -o program $({STRIDESCOPE} flags --link)",
        Source::new("lanes/driver.cpp").path()
    ));
}

fn build_program(flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    compile_kernels(&sandbox, flags, "");
    link_program(&sandbox);
    sandbox
}

fn get_lane_counts(report: &Report, marker: &str, note: &str) -> Value {
    let rows = report.find_rows_at("lanes", &get_kernel_source(), marker).into_iter().filter(|row| row["note"] == note);
    select_columns(rows, &["width", "calls", "all_off", "active_lanes"])
}

fn get_idle_lane_findings(report: &Report) -> Vec<&Value> {
    report.get_table("findings").iter().filter(|finding| finding["rule"] == "idle-lanes").collect()
}

#[test]
fn counts_equal_their_analytic_values_at_each_width_with_and_without_threads() {
    require_tools!("ispc", "g++");
    require_cpu_feature!("avx2");
    for ((target, width), debug) in TARGETS.into_iter().flat_map(|target| [(target, "-g"), (target, "")]) {
        let sandbox = build_program(&format!("--target={target} {debug}"));
        for threads in [1, 5] {
            let report = sandbox.profile_program(Mode::Sampled, &["./program", "all", "20", &threads.to_string()]);
            let rounds = 20 * threads;
            let gangs = 20 * threads * 1024 / width;
            assert_eq!(
                get_lane_counts(&report, "foreach", "foreach loop body (all on)"),
                json!([[width, gangs, 0, gangs * width]])
            );
            assert_eq!(get_lane_counts(&report, "branch", TRUE_BRANCH), json!([[width, gangs, 0, gangs * width / 4]]));
            assert_eq!(get_lane_counts(&report, "rare", TRUE_BRANCH), json!([[width, gangs, gangs - rounds, rounds]]));
            assert_eq!(
                get_lane_counts(&report, "uneven", "for loop body"),
                json!([[width, 64 * gangs, 0, gangs * (width + 63)]])
            );
            assert_eq!(get_lane_counts(&report, "low", "function entry"), json!([[width, rounds, 0, 4 * rounds]]));
            assert!(
                report.get_table("lanes").iter().filter(|row| row["exact"] == true).all(|row| row["width"] == width)
            );
            assert_eq!(report.has_note("inferred from the masks"), debug.is_empty());
        }
        let by_thread = sandbox.read_report(&["--by", "thread"]);
        assert_eq!(get_lane_counts(&by_thread, "low", "function entry"), json!(vec![[width, 20, 0, 80]; 5]));
    }
}

#[test]
fn the_width_is_that_of_the_object_that_ran() {
    require_tools!("ispc", "g++");
    require_cpu_feature!("avx2");
    for debug in ["-g", ""] {
        let sandbox = build_program(&format!("--target=sse4-i32x4,avx2-i32x8 {debug}"));
        let report = sandbox.profile_program(Mode::Sampled, &["./program", "branch", "1", "1"]);
        assert_eq!(get_lane_counts(&report, "branch", TRUE_BRANCH), json!([[8, 128, 0, 256]]));

        for targets in [["avx2-i8x32", "sse4-i32x4"], ["sse4-i32x4", "avx2-i8x32"]] {
            let sandbox = Sandbox::new();
            compile_kernels(&sandbox, &format!("--target={} {debug}", targets[0]), "");
            compile_kernels(&sandbox, &format!("--target={} {debug}", targets[1]), "other_");
            link_program(&sandbox);
            let report = sandbox.profile_program(Mode::Sampled, &["./program", "branch", "1", "1"]);
            assert_eq!(
                get_lane_counts(&report, "branch", TRUE_BRANCH),
                json!([[4, 256, 0, 256], [32, 32, 0, 256]]),
                "{targets:?} {debug}"
            );
        }
    }
}

#[test]
fn printed_lines_are_the_same_in_native_and_profiled_runs() {
    require_tools!("ispc", "g++");
    require_cpu_feature!("avx2");
    let sandbox = build_program("--target=avx2-i32x16");
    let source = get_kernel_source();
    let format_line = |calls: u32, off: u32| {
        format!(
            "{}({:04}) - {TRUE_BRANCH}: {calls} calls ({off} / 98.44% all off!), 0.10% active lanes\n",
            source.path(),
            source.find_marker_line("rare")
        )
    };
    let printed = sandbox.run_command(&["./program", "all", "1", "3", "print"]).assert_success();
    assert!(
        printed.stdout.starts_with("width 16\n") && printed.stdout.ends_with("lanes\ndone\n"),
        "{}",
        printed.stdout
    );
    assert!(printed.stdout.contains(&format_line(192, 189)) && printed.stderr.is_empty(), "{printed:?}");
    let silent = sandbox.run_command(&["./program", "all", "1", "3"]).assert_success();
    assert!(silent.stdout == "width 16\ndone\n" && silent.stderr.contains(&format_line(192, 189)), "{silent:?}");

    // The child prints what it inherited too, but the profile counts each call once.
    assert!(sandbox.run_command(&["./program", "rare", "1", "1", "fork"]).stdout.contains(&format_line(128, 126)));
    sandbox.assert_matches_native_run(&["./program", "rare", "1", "1", "fork"], |_, report| {
        assert_eq!(get_lane_counts(&report, "rare", TRUE_BRANCH), json!([[16, 128, 126, 2]]));
    });
    assert_eq!(sandbox.record_profile(Mode::Sampled, &["./program", "rare", "1", "2", "crash"]).status.code(), None);
    assert_eq!(get_lane_counts(&sandbox.read_report(&[]), "rare", TRUE_BRANCH), json!([[16, 128, 126, 2]]));
}

#[test]
fn large_counts_many_sites_and_many_threads_stay_exact() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.write_file(
        "calls.c",
        r#"#include <pthread.h>
        void ISPCInstrument(const char *, const char *, int, unsigned long), ISPCPrintInstrument(void);
        void *run_thread(void *unused) { ISPCInstrument("b.ispc", "function entry", 1, 15); return 0; }
        int main(void) {
            for (long call = 0; call <= 1 << 26; call++) ISPCInstrument("a.ispc", "function entry", 7, -1);
            for (int line = 9990; line < 20000; line++) ISPCInstrument("a.ispc", "new note", line, 1);
            for (int count = 0; count < 1500; count++) { pthread_t thread; pthread_create(&thread, 0, run_thread, 0); pthread_join(thread, 0); }
            ISPCPrintInstrument();
        }"#,
    );
    sandbox.run_shell(&format!("gcc -O2 calls.c -o program $({STRIDESCOPE} flags)"));
    let printed = sandbox.record_profile(Mode::Sampled, &["./program"]).assert_success().stdout;
    let lines: Vec<_> = printed.lines().collect();
    assert_eq!(lines[0], "a.ispc(0007) - function entry: 67108865 calls (0 / 0.00% all off!), 100.00% active lanes");
    assert_eq!(lines[1], "a.ispc(10000) - new note: 1 calls (0 / 0.00% all off!), 1.56% active lanes");
    assert_eq!(
        lines[10011..],
        ["b.ispc(0001) - function entry: 1500 calls (0 / 0.00% all off!), 100.00% active lanes"]
    );
    let report = sandbox.read_report(&[]);
    let find_rows = |file: &'static str| report.get_table("lanes").iter().filter(move |row| row["file"] == file);
    assert_eq!(
        (sum_column(find_rows("a.ispc"), "active_lanes"), sum_column(find_rows("b.ispc"), "calls")),
        (((1u64 << 32) + 64 + 10010) as f64, 1500.0)
    );

    let with_width_override =
        CommandOutput::from_command(sandbox.create_command(&["./program"]).env("STRIDESCOPE_GANG_WIDTH", "8")).stdout;
    assert!(with_width_override.ends_with("1500 calls (0 / 0.00% all off!), 50.00% active lanes\n"));
}

#[test]
fn a_program_with_its_own_callback_gets_a_diagnostic_to_relink() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    sandbox.compile_program(
        "gcc -g",
        &sandbox.write_file("own.c", "void ISPCInstrument(void) {} int main(void) { ISPCInstrument(); }"),
    );
    sandbox.profile_program(Mode::Sampled, &["./program"]).assert_note("stridescope flags");
}

#[test]
fn advice_fits_the_statement_that_turns_lanes_off() {
    require_tools!("ispc", "g++");
    require_cpu_feature!("avx2");
    let sandbox = build_program("--target=avx2-i32x8 -g");
    let source = get_kernel_source();
    for (kernel, rounds, reason) in [
        ("branch", "8000", "branch"),
        ("uneven", "8000", "uneven_loop"),
        ("tail", "2000", "tail"),
        ("rare", "1000", "all_off"),
        ("lookup", "100", "gather"),
    ] {
        let report = sandbox.profile_program(Mode::Sampled, &["./program", kernel, rounds, "1"]);
        let findings = get_idle_lane_findings(&report);
        assert_eq!(
            select_columns(findings.iter().copied(), &["line"]),
            json!([[source.find_marker_line(kernel)]]),
            "{kernel}: {findings:#?}"
        );
        assert!(findings[0]["evidence"]["reason"] == reason, "{findings:#?}");
        // ISPC reports a gather at every `a[i]`.
        assert_eq!(findings[0]["evidence"]["access"]["pattern"] == "irregular", kernel == "lookup");
        if kernel == "lookup" {
            let gather = report.find_rows_at("findings", &source, "gather")[0];
            assert!(
                gather["cause"] == findings[0]["cause"]
                    && (gather["evidence"]["lane_utilization"].as_f64().unwrap() - 0.5).abs() < 0.005
            );
        }
    }
    assert_eq!(
        get_idle_lane_findings(&sandbox.profile_program(Mode::Sampled, &["./program", "coherent", "8000", "1"])),
        [&Value::Null; 0]
    );
}

/// Each case is a kernel, its width, its lane utilization, and the `reason` in its evidence.
fn check_masks(compiler: &str, cases: &[(&str, u64, f64, &str)]) {
    let sandbox = Sandbox::new();
    let source = Source::new("lanes/masks.c");
    sandbox.compile_program(compiler, &source);
    for (&(kernel, width, utilization, reason), mode) in cases.iter().flat_map(|case| MODES.map(|mode| (case, mode))) {
        let report =
            sandbox.profile_program(mode, &["./program", kernel, if mode == Mode::Exact { "20" } else { "300000" }]);
        let rows = report.find_rows_at("lanes", &source, kernel);
        assert!(rows.iter().all(|row| row["width"] == width && row["exact"] == (mode == Mode::Exact)), "{rows:#?}");
        let actual =
            sum_column(rows.iter().copied(), "active_lanes") / sum_column(rows.iter().copied(), "calls") / width as f64;
        assert!((actual - utilization).abs() < 0.01, "{kernel} {mode:?}: {rows:#?}");
        if mode == Mode::Sampled && !reason.is_empty() {
            let findings = report.find_rows_at("findings", &source, kernel);
            assert!(findings.iter().any(|finding| finding["evidence"]["reason"] == reason), "{kernel}: {findings:#?}");
        }
    }
    let report = sandbox.profile_program(Mode::Sampled, &["./program", "plain", "100000"]);
    assert_eq!(
        select_columns(report.find_rows_at("lanes", &source, "vector"), &["note", "width"]),
        json!([["vector", cases[0].1]])
    );
    assert_eq!(
        select_columns(report.find_rows_at("lanes", &source, "scalar"), &["note", "width"]),
        json!([["scalar", 1]])
    );
    assert_eq!(get_idle_lane_findings(&report), [&Value::Null; 0]);
}

#[test]
fn avx2_masks_show_their_lane_use() {
    require_tools!("gcc");
    require_cpu_feature!("avx2");
    check_masks("gcc -g -O3 -mavx2", &[("compiled", 8, 0.25, "branch"), ("gather", 8, 0.25, "gather")]);
}

#[test]
fn avx512_masks_show_their_lane_use() {
    require_tools!("gcc", "clang-19");
    require_cpu_feature!("avx512f");
    let cases = [("registers", 16, 0.25, "branch"), ("tails", 16, 3.0 / 16.0, "tail"), ("compiled", 16, 0.25, "")];
    check_masks("gcc -g -O3 -mavx512f -mprefer-vector-width=512", &cases);
    check_masks("clang-19 -g -O3 -mavx512f -mprefer-vector-width=512", &cases);
}
