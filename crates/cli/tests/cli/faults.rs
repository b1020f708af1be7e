//! Page faults by line, their findings, and the coherence model.

use serde_json::{Value, json};

use crate::support::{
    MODES, Mode, PROFILE, Report, STRIDESCOPE, Sandbox, Source, select_columns, skip_test, sum_column,
};

fn build_program(compiler: &str) -> (Sandbox, Source) {
    let sandbox = Sandbox::new();
    let source = Source::new("threads/pages.c");
    sandbox.compile_program(&format!("{compiler} -g -O1 -fopenmp -Wno-unused-value"), &source);
    (sandbox, source)
}

fn profile_case(sandbox: &Sandbox, mode: Mode, case: &str) -> Report {
    sandbox.profile_program(mode, &["env", "OMP_WAIT_POLICY=passive", "./program", case])
}

#[test]
fn user_faults_have_lines_and_kernel_faults_have_one_row() {
    require_tools!("gcc");
    require_perf!();
    let (sandbox, source) = build_program("gcc");
    for mode in MODES {
        let report = profile_case(&sandbox, mode, "counts");
        // A ring that overflows while the collector is descheduled leaves its faults without a module.
        let lost_count = sum_column(report.get_table("faults").iter().filter(|row| row["module"].is_null()), "count");
        let has_lost_samples = report.has_diagnostic("lost-fault-samples");
        let tolerance = match (mode, has_lost_samples) {
            (_, true) => 800.0 + lost_count,
            (Mode::Exact, false) => 0.0,
            (Mode::Sampled, false) => 800.0,
        };
        for (marker, object) in [("touch", "first"), ("memset", "second")] {
            let rows = report
                .find_rows_at("faults", &source, marker)
                .into_iter()
                .filter(|row| row["object"] == source.get_object_name(object));
            let rows = rows.collect::<Vec<_>>();
            assert!(
                (sum_column(rows.clone(), "count") - 8192.0).abs() <= tolerance,
                "{mode:?}: {:#}",
                report.0["faults"]
            );
            assert!(rows[0]["kind"] == "minor" && (mode == Mode::Exact || rows[0]["exact"] == false));
        }
        let in_kernel =
            sum_column(report.get_table("faults").iter().filter(|row| row["module"] == "[kernel]"), "count");
        assert!((8191.0..8600.0).contains(&in_kernel), "{in_kernel}");
        assert!(
            (24_576.0..25_600.0).contains(&sum_column(report.get_table("faults"), "count")),
            "{:#}",
            report.0["faults"]
        );
    }
}

/// Asserts that the faults of the case `counts` are on their line, or else reported as unattributed. Returns whether they are attributed.
#[track_caller]
fn check_fault_attribution(report: &Report, source: &Source) -> bool {
    let in_kernel = sum_column(report.get_table("faults").iter().filter(|row| row["module"] == "[kernel]"), "count");
    assert!((8191.0..8600.0).contains(&in_kernel), "{:#}", report.0["faults"]);
    // A ring overflows if the collector is descheduled, and its last sample then stands for the lost ones.
    let min_count = if report.has_diagnostic("lost-fault-samples") { 1000.0 } else { 7000.0 };
    let is_attributed = sum_column(report.find_rows_at("faults", source, "touch"), "count") > min_count;
    if !is_attributed {
        report.assert_note("not all processors could be monitored");
        assert!(report.get_table("faults").iter().all(|row| row["exact"] == false));
    }
    is_attributed
}

#[test]
fn faults_on_processors_outside_the_inherited_mask_have_their_lines() {
    require_tools!("gcc", "taskset");
    require_perf!();
    let (sandbox, source) = build_program("gcc");
    let is_available = |cpu: &usize| sandbox.run_command(&["taskset", "-c", &cpu.to_string(), "true"]).status.success();
    let [first, second] = (0..256).filter(is_available).take(2).collect::<Vec<_>>()[..] else {
        return skip_test("this machine has one processor");
    };
    let profile_with_limit = |limit: &str| {
        let run = format!("{STRIDESCOPE} run --exact -o {PROFILE} taskset -c {second} ./program counts");
        sandbox.run_shell(&format!("{limit} taskset -c {first} {run}"));
        check_fault_attribution(&sandbox.read_report(&[]), &source)
    };
    assert!(profile_with_limit(""));
    assert!(!profile_with_limit("ulimit -n 24;"));
}

#[test]
fn a_node_with_384_processors_fits_in_1024_descriptors() {
    require_tools!("gcc");
    require_perf!();
    let (sandbox, source) = build_program("gcc");
    let simulator = Source::new("survival/many_processors.c");
    sandbox.run_shell(&format!("gcc -w -shared -fPIC {} -o simulator.so", simulator.path()));
    for limit in ["-Sn", "-n"] {
        sandbox.run_shell(&format!(
            "ulimit {limit} 1024; LD_PRELOAD=$PWD/simulator.so {STRIDESCOPE} run -o {PROFILE} ./program counts"
        ));
        let report = sandbox.read_report(&[]);
        assert!(!report.find_rows_at("faults", &source, "touch").is_empty(), "{limit}: {:#}", report.0["notes"]);
    }
}

#[test]
fn churn_and_serial_first_touch_are_found_and_their_fixes_are_not() {
    require_tools!("gcc");
    require_perf!();
    let (sandbox, source) = build_program("gcc");
    for (case, expected, part) in [
        ("churn", json!([["fault-churn", source.find_marker_line("touch")]]), "block"),
        ("serial", json!([["serial-first-touch", source.find_marker_line("initialise")]]), "use"),
        ("reused", json!([]), ""),
        ("parallel", json!([]), ""),
        ("serial_read_by_all", json!([]), ""),
    ] {
        let report = profile_case(&sandbox, Mode::Sampled, case);
        // `touch` has a stride of one page, and takes about as long as that rule's threshold.
        let is_page_stride =
            |row: &&Value| row["rule"] == "strided-access" && row["line"] == source.find_marker_line("touch");
        let findings: Vec<_> = report.get_table("findings").iter().filter(|row| !is_page_stride(row)).collect();
        assert_eq!(select_columns(findings.clone(), &["rule", "line"]), expected, "{case}");
        assert!(findings.iter().all(|row| {
            row["message"].as_str().unwrap().contains(&format!("pages.c:{}", source.find_marker_line(part)))
        }));
    }
}

#[test]
fn without_perf_events_other_tables_are_filled_and_a_diagnostic_gives_the_reason() {
    require_tools!("gcc");
    let (sandbox, source) = build_program("gcc");
    let seccomp_source = "#include <linux/filter.h>\n#include <linux/seccomp.h>\n#include <sys/prctl.h>\n#include <sys/syscall.h>\n#include <unistd.h>
        int main(int argc, char **argv) {
          struct sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_perf_event_open, 0, 1),
            BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
          return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){4, code}) || execv(argv[1], argv + 1); }";
    sandbox.write_file("deny-perf.c", seccomp_source);
    sandbox.run_shell(&format!(
        "gcc deny-perf.c -o deny-perf; ./deny-perf '{STRIDESCOPE}' run --exact -o {PROFILE} ./program counts"
    ));
    let report = sandbox.read_report(&[]);
    report.assert_note("Operation not permitted");
    assert!(
        sum_column(report.get_table("faults"), "count") > 24_576.0
            && !report.find_rows_at("access", &source, "touch").is_empty()
    );
}

fn check_coherence(compiler: &str) {
    require_tools!(compiler);
    let (sandbox, source) = build_program(compiler);
    for granule in ["page", "line"] {
        sandbox.profile_program(Mode::Sampled, &["--coherence", granule, "./program", "coherence"]);
        let report = sandbox.read_report(&["--by", "region,thread"]);
        let rows = report
            .get_table("faults")
            .iter()
            .filter(|row| row["object"] == source.get_object_name("first") && row["kind"] != "minor");
        let mut rows: Vec<_> = rows.collect();
        rows.sort_by_key(|row| (row["kind"].as_str(), row["thread"].as_u64()));
        let region = format!("parallel pages.c:{}", source.find_marker_line("region"));
        let touch = source.find_marker_line("touch");
        let read = source.find_marker_line("read");
        assert_eq!(
            select_columns(rows, &["kind", "thread", "line", "count", "region"]),
            json!([
                ["cold", 0, touch, 10, null],
                ["cold", 1, read, 10, region],
                ["fetch", 1, read, 40, region],
                ["write", 0, touch, 50, region]
            ])
        );
    }
}

#[test]
fn coherence_faults_are_counted_under_libgomp() {
    check_coherence("gcc");
}

#[test]
fn coherence_faults_are_counted_under_libomp() {
    check_coherence("clang-19");
}
