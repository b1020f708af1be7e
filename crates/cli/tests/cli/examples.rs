//! In each of `examples/`, following the advice removes the finding and keeps the result.

use std::path::Path;

use crate::support::{Mode, Sandbox, Source};

fn check_example(rule: &str) {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let [before, after] = [("before.c", true), ("after.c", false)].map(|(name, should_fire)| {
        let source = Source(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(rule).join(name));
        sandbox.compile_program("gcc -O3 -g -march=native -fopenmp -Wall -Werror", &source);
        let output = sandbox
            .record_profile(Mode::Sampled, &["env", "OMP_WAIT_POLICY=passive", "./program"])
            .assert_success()
            .stdout;
        let report = sandbox.read_report(&[]);
        let findings = report.get_table("findings");
        assert_eq!(findings.iter().any(|row| row["rule"] == rule), should_fire, "{rule}/{name}: {findings:#?}");
        output
    });
    assert!(!before.is_empty());
    assert_eq!(before, after);
}

#[test]
fn the_fix_removes_strided_access() {
    check_example("strided-access");
}

#[test]
fn the_fix_removes_gather() {
    check_example("gather");
}

#[test]
fn the_fix_removes_scatter() {
    check_example("scatter");
}

#[test]
fn the_fix_removes_pointer_chase() {
    check_example("pointer-chase");
}

#[test]
fn the_fix_removes_random_access() {
    check_example("random-access");
}

#[test]
fn the_fix_removes_false_sharing() {
    check_example("false-sharing");
}

#[test]
fn the_fix_removes_true_sharing() {
    check_example("true-sharing");
}

#[test]
fn the_fix_removes_serial_first_touch() {
    require_perf!();
    check_example("serial-first-touch");
}

#[test]
fn the_fix_removes_fault_churn() {
    require_perf!();
    if std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
        .is_ok_and(|text| text.contains("[always]"))
    {
        return crate::support::skip_test("huge pages hide the faults of a large block");
    }
    check_example("fault-churn");
}

#[test]
fn the_fix_removes_imbalance() {
    check_example("imbalance");
}

#[test]
fn the_fix_removes_idle_lanes() {
    require_cpu_feature!("avx512vl");
    check_example("idle-lanes");
}

/// Profiles a program whose hot loop is `body`, and returns the rules that fire.
fn list_fired_rules(body: &str) -> Vec<String> {
    let sandbox = Sandbox::new();
    let text = format!(
        "#include <stdio.h>\n#include <stdlib.h>\nint main(void) {{\nlong sum = 0;\n{body}\nprintf(\"%ld\", sum);\n}}"
    );
    sandbox.compile_program("gcc -O2 -g -fopenmp", &sandbox.write_file("case.c", text));
    let report = sandbox.profile_program(Mode::Sampled, &["env", "OMP_WAIT_POLICY=passive", "./program"]);
    report.get_table("findings").iter().map(|row| row["rule"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn sorted_neighbour_lists_are_a_gather() {
    require_tools!("gcc");
    let rules = list_fired_rules(
        "int *values = malloc(4 << 23), *edges = malloc(4 << 20);
        for (int i = 0; i < 1 << 23; i++) values[i] = i;
        for (int i = 0; i < 1 << 20; i++) edges[i] = i % 64 << 17 | rand() % (1 << 17);
        for (int round = 0; round < 30; round++)
            for (int i = 0; i < 1 << 20; i++) sum += values[edges[i]] ^ round;",
    );
    assert!(rules.contains(&"gather".to_owned()), "{rules:?}");
}
