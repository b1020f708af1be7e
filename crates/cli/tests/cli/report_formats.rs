//! The formats for sharing: the page in a real browser, annotated source, pprof and SARIF.

use serde_json::{Value, json};

use crate::support::{Mode, PROFILE, STRIDESCOPE, Sandbox, Source, select_columns};
use crate::synthetic;

const INJECTION_PAYLOAD: &str = "\"'</script><img src=x onerror=alert(1)><!--\u{1b}[2J";

macro_rules! require_browser {
    () => {
        require_tools!("chromium", "chromedriver", "selenium-python");
    };
}

#[track_caller]
pub fn run_browser_scenario(sandbox: &Sandbox, scenario: &str, page: &str) {
    sandbox.run_command(&["selenium-python", Source::new("browser.py").path(), scenario, page]).assert_success();
}

fn save_synthetic_profile(decoration: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    synthetic::save_profile(synthetic::build_profile(300, decoration), &sandbox.resolve_path(PROFILE));
    sandbox
}

#[track_caller]
fn render_report(sandbox: &Sandbox, options: &[&str]) -> String {
    sandbox.run_stridescope(&[&["report", PROFILE], options].concat()).assert_success().stdout
}

#[test]
fn the_page_navigates_sorts_and_filters_by_keyboard_with_no_errors_or_requests() {
    require_browser!();
    let sandbox = save_synthetic_profile("");
    render_report(&sandbox, &["--format", "html", "-o", "report.html"]);
    run_browser_scenario(&sandbox, "check_navigation", "report.html");
}

#[test]
fn names_and_source_are_escaped_in_every_format() {
    let sandbox = save_synthetic_profile(INJECTION_PAYLOAD);
    synthetic::save_profile(synthetic::build_profile(30, ""), &sandbox.resolve_path("other"));
    for format in ["text", "source", "csv", "json", "sarif", "html"] {
        let text = render_report(&sandbox, &["--format", format]);
        assert!(text.contains("onerror") && !text.contains('\u{1b}'), "{format}");
    }
    assert!(!sandbox.run_stridescope(&["diff", "other", PROFILE]).assert_success().stdout.contains('\u{1b}'));
    require_browser!();
    render_report(&sandbox, &["--format", "html", "-o", "report.html"]);
    sandbox.run_stridescope(&["diff", "--format", "html", "-o", "diff.html", "other", PROFILE]).assert_success();
    run_browser_scenario(&sandbox, "check_escaping", "report.html");
    run_browser_scenario(&sandbox, "check_escaping", "diff.html");
}

#[test]
fn no_report_reads_the_files_that_a_profile_names() {
    let sandbox = Sandbox::new();
    let mut profile = synthetic::build_profile(3, "");
    sandbox.write_file("solver.c", "secret();\n".repeat(50));
    profile.sources.clear();
    profile.remap_paths("/build/app", sandbox.resolve_path("").to_str().unwrap());
    synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
    sandbox.run_stridescope(&["merge", "-o", PROFILE, PROFILE]).assert_success();
    for format in ["text", "source", "html", "sarif", "json"] {
        let text = render_report(&sandbox, &["--format", format]);
        assert!(text.contains("solver.c") && !text.contains("secret"), "{format}");
    }
}

#[test]
fn filters_and_remapping_apply_to_rows_and_source_can_be_omitted() {
    let sandbox = save_synthetic_profile("");
    let filtered = sandbox.read_report(&[
        "--file",
        "solver",
        "--function",
        "mult",
        "--remap",
        "/build/app/=src",
        "--remap",
        "/bui=no",
    ]);
    assert_eq!(select_columns(filtered.get_table("time"), &["file", "line"]), json!([["src/solver.c", 21]]));
    assert_eq!(select_columns(filtered.get_table("findings"), &["rule"]), json!([["gather"]]));
    filtered.assert_note("--file solver --function mult");
    for format in ["text", "source", "html"] {
        assert!(render_report(&sandbox, &["--format", format, "--remap", "/build=/home"]).contains("x[index[i]]"));
        assert!(!render_report(&sandbox, &["--format", format, "--no-source"]).contains("each its own"));
    }
}

#[test]
fn annotated_source_has_the_lines_around_a_real_hot_one() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("patterns/loops.c");
    sandbox.compile_program("gcc -g -O1", &source);
    sandbox.profile_program(Mode::Exact, &["./program", "1"]);
    let text = render_report(&sandbox, &["--format", "source", "--function", "sum_short_rows"]);
    let marked = text.lines().find(|line| line.contains("@short_rows")).unwrap();
    assert!(marked.contains(&format!("{} |", source.find_marker_line("short_rows"))) && marked.contains('%'), "{text}");
    assert!(text.contains("for (long i = 0; i < rows; i++)") && !text.contains("@column"), "{text}");
}

#[test]
fn output_fits_a_terminal_and_honours_no_color_and_closed_pipes() {
    require_tools!("script");
    let sandbox = save_synthetic_profile(&"long".repeat(20));
    for arguments in [
        &*format!("report {PROFILE}"),
        &format!("report --format source {PROFILE}"),
        &format!("diff {PROFILE} {PROFILE}"),
        "explain gather",
    ] {
        let run_on_terminal = |variables| {
            sandbox.run_shell(&format!(
                "script -qec 'stty cols 78; TERM=xterm {variables} {STRIDESCOPE} {arguments}' /dev/null"
            ))
        };
        assert!(run_on_terminal("NO_COLOR=").contains("\u{1b}[1m"), "{arguments}");
        let plain = run_on_terminal("NO_COLOR=1");
        assert!(
            !plain.contains('\u{1b}') && plain.lines().all(|line| line.trim_end().chars().count() <= 78),
            "{plain}"
        );
    }
    for format in ["html", "sarif", "pprof", "source"] {
        let command_output = sandbox.run_command(&[
            "bash",
            "-c",
            &format!("set -o pipefail; {STRIDESCOPE} report --format {format} {PROFILE} | true"),
        ]);
        assert_eq!(command_output.assert_success().stderr, "");
    }
}

#[test]
fn a_file_that_cannot_be_written_completely_is_an_error() {
    let sandbox = save_synthetic_profile("");
    let run_limited = |command: &str| {
        sandbox.run_command(&["sh", "-c", &format!("ulimit -f 8; exec {STRIDESCOPE} {command} {PROFILE} >/dev/null")])
    };
    run_limited("report --format html -o page").assert_error(2, &["cannot write page"]);
    let merged = run_limited("merge -o merged");
    assert!(
        merged.status.code() == Some(2)
            && merged.stderr.contains("cannot write merged")
            && !sandbox.resolve_path("merged").exists()
    );
}

#[test]
fn every_rule_is_explained() {
    let sandbox = Sandbox::new();
    let all = sandbox.run_stridescope(&["explain"]).assert_success().stdout;
    for rule in stridescope_rules::describe_rules() {
        let text = sandbox.run_stridescope(&["explain", rule.name]).assert_success().stdout;
        let (before, after) = text.split_once("Before").unwrap().1.split_once("After").unwrap();
        assert!(all.contains(rule.name) && before.trim() != after.trim() && !after.trim().is_empty());
    }
}

#[test]
fn pprof_reads_the_export() {
    require_tools!("go");
    let sandbox = Sandbox::new();
    let mut profile = synthetic::build_profile(300, "");
    // Another file of the same base name, and a caller that has no row of its own.
    std::sync::Arc::make_mut(&mut profile.time[1].location).file = Some("/build/lib/solver.c".into());
    let calls = [("main", "app", 44), ("run", "app", 12), ("sweep", "app", 9), ("step0", "lib", 7)];
    profile.time[2].callers = stridescope_profile::Stack::from_path(calls.map(|(function, directory, line)| {
        let file = Some(format!("/build/{directory}/solver.c").into());
        let location =
            stridescope_profile::Location { file, line: Some(line), function: Some(function.into()), module: None };
        std::sync::Arc::new(location).into()
    }));
    synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
    render_report(&sandbox, &["--format", "pprof", "-o", "out.pb.gz"]);
    let top = sandbox.run_shell("HOME=$PWD go tool pprof -top -lines out.pb.gz");
    let find_fields =
        |part: &str| top.lines().find(|line| line.contains(part)).unwrap().split_whitespace().collect::<Vec<_>>();
    assert_eq!(
        (find_fields("multiply /build/app/solver.c:21")[..2].to_vec(), find_fields("main /build/app/solver.c:44")[4]),
        (vec!["4s", "50.00%"], "100%"),
        "{top}"
    );
    let callers = sandbox.run_shell("HOME=$PWD go tool pprof -top -lines -nodefraction=0 -focus=sweep out.pb.gz");
    assert!(
        callers.contains("step0 /build/lib/solver.c:7") && callers.contains("main /build/app/solver.c:44"),
        "{callers}"
    );
    let faults =
        sandbox.run_shell("HOME=$PWD go tool pprof -top -sample_index=minor_faults -tagfocus=region=solve out.pb.gz");
    assert!(faults.contains("accounting for 18, 50.00% of 36"), "{faults}");
}

#[test]
fn sarif_has_each_finding_at_its_line() {
    let sandbox = save_synthetic_profile("");
    sandbox.write_file("known", "false-sharing count_hits");
    let log: Value = serde_json::from_str(&render_report(
        &sandbox,
        &["--format", "sarif", "--remap", "/build/app=my src", "--accept", "known", "--keep-accepted"],
    ))
    .unwrap();
    let results = log["runs"][0]["results"].as_array().unwrap();
    assert_eq!(
        select_columns(results, &["ruleId", "suppressions"]),
        json!([["gather", []], ["false-sharing", [{"kind": "external"}]], ["duplicate-transfer", []]])
    );
    assert_eq!(
        results[0]["locations"][0]["physicalLocation"],
        json!({"artifactLocation": {"uri": "my%20src/solver.c"}, "region": {"startLine": 21, "startColumn": 1, "endLine": 21, "endColumn": 49}})
    );
}
