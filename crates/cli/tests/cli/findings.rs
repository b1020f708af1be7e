//! Known problems are found at their lines, and a clean program gets no finding.

use serde_json::Value;

use crate::support::{MODES, Mode, PROFILE, Sandbox, Source, sum_column};

#[test]
fn each_rule_fires_on_its_loop_and_on_no_other() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("patterns/loops.c");
    sandbox.compile_program("gcc -g -O2", &source);
    for (kernel, rounds, rule, object) in [
        ("field", "1500", Some("strided-access"), "particles"),
        ("column", "150", Some("strided-access"), "matrix"),
        ("gather", "600", Some("gather"), "in"),
        ("sparse", "500", Some("gather"), "in"),
        ("scatter", "600", Some("scatter"), "out"),
        ("list", "150", Some("pointer-chase"), "nodes"),
        ("hash", "600", Some("random-access"), "table"),
        ("fibonacci", "600", Some("random-access"), "table"),
        ("forwards", "1500", None, ""),
        ("sorted", "1200", None, ""),
    ] {
        let report = sandbox.profile_program(Mode::Sampled, &["./program", rounds, kernel]);
        // The shuffle that prepares the data is irregular too, but takes far less time than the kernel.
        let setup_lines = source.find_marker_line("setup_start") as u64..=source.find_marker_line("setup_end") as u64;
        let (setup_findings, findings): (Vec<_>, Vec<_>) = report
            .get_table("findings")
            .iter()
            .partition(|row| row["line"].as_u64().is_some_and(|line| setup_lines.contains(&line)));
        let cpu_seconds = sum_column(report.get_table("time"), "cpu_seconds");
        assert!(sum_column(setup_findings.clone(), "seconds") < 0.25 * cpu_seconds, "{kernel}: {setup_findings:#?}");
        assert_eq!(findings.is_empty(), rule.is_none(), "{kernel}: {findings:#?}");
        assert!(findings.iter().all(|finding| finding["rule"].as_str() == rule), "{kernel}: {findings:#?}");
        let Some(first) = findings.first() else { continue };
        let object =
            if object == "table" { object.to_owned() } else { format!("loops.c:{}", source.find_marker_line(object)) };
        let get_text = |column: &str| first[column].as_str().unwrap();
        assert_eq!(first["line"], source.find_marker_line(kernel), "{first:#}");
        assert!(get_text("message").contains(&object) && get_text("advice").contains(&object), "{first:#}");
        assert!(
            get_text("callers").starts_with("main (loops.c:") && first["seconds"].as_f64() > Some(0.0),
            "{first:#}"
        );
    }
}

#[test]
fn a_clean_program_has_no_findings() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    for level in ["-O0", "-O3 -march=native"] {
        sandbox.compile_program(&format!("gcc -g {level}"), &Source::new("patterns/clean.c"));
        for (mode, rounds) in MODES.into_iter().zip(["40", "3"]) {
            assert_eq!(
                sandbox.profile_program(mode, &["./program", rounds]).get_table("findings"),
                [] as [Value; 0],
                "{level}"
            );
        }
    }
    sandbox.run_stridescope(&["report", "--fail-on", "gather,scatter", PROFILE]).assert_success();
}

#[test]
fn the_demo_finds_its_three_problems_in_order_of_estimated_savings() {
    let sandbox = Sandbox::new();
    let summary = sandbox.run_stridescope(&["demo", "-o", PROFILE]).assert_success().stderr;
    assert!(summary.contains("sum += field[cell as usize];"), "{summary}");
    let report = sandbox.read_report(&[]);
    let findings = report.get_table("findings");
    let mut causes: Vec<_> = findings
        .iter()
        .map(|row| (row["rule"].as_str().unwrap(), row["function"].as_str().unwrap().rsplit("::").next().unwrap()))
        .collect();
    causes.sort();
    causes.dedup();
    assert_eq!(
        causes,
        [("gather", "sample_field"), ("pointer-chase", "replay_events"), ("strided-access", "sum_masses")],
        "{summary}"
    );
    assert!(findings.is_sorted_by(|a, b| a["seconds"].as_f64() >= b["seconds"].as_f64()), "{findings:#?}");
    assert_eq!(sandbox.run_stridescope(&["report", "--fail-on", "gather", PROFILE]).status.code(), Some(1));
}

#[test]
fn doctor_passes_on_this_machine() {
    let text = Sandbox::new().run_stridescope(&["doctor"]).assert_success().stdout;
    assert!(text.lines().any(|line| line.starts_with("ok") && line.contains("access patterns")), "{text}");
}
