//! Programs that use signals, threads, processes and code loading behave as they do natively, and are measured.

use std::collections::BTreeSet;

use crate::support::{MODES, Mode, Report, Sandbox, Source};

fn build_program(name: &str, flags: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_program(
        format!("gcc -O2 -g -pthread -lm -ldl {flags}").trim(),
        &Source::new(&format!("hazards/{name}.c")),
    );
    sandbox
}

#[track_caller]
pub fn assert_sweep_is_recorded(report: &Report) {
    let rows = report.find_rows_at("access", &Source::new("hazards/work.h"), "sweep");
    assert!(rows.iter().any(|row| row["object"] == "cells" && row["pattern"] == "unit"), "{rows:#?}");
}

/// The number of distinct values of `dimension` among the sweep's rows.
fn count_sweep_contexts(sandbox: &Sandbox, dimension: &str) -> usize {
    let report = sandbox.read_report(&["--by", dimension]);
    let rows = report.find_rows_at("access", &Source::new("hazards/work.h"), "sweep");
    rows.iter().map(|row| row[dimension].as_u64()).collect::<BTreeSet<_>>().len()
}

fn check_program(name: &str, flags: &str) {
    require_tools!("gcc");
    build_program(name, flags).assert_matches_native_run(&["./program"], |mode, report| {
        assert_sweep_is_recorded(&report);
        assert!(
            report.get_table("access").iter().all(|row| row["exact"] == (mode == Mode::Exact)),
            "{:#}",
            report.0["notes"]
        );
    });
}

#[test]
fn sleeps_are_not_interrupted() {
    check_program("sleeps", "");
}

#[test]
fn the_program_owns_every_signal() {
    require_tools!("gcc");
    let sandbox = build_program("own_signals", "");
    sandbox.assert_matches_native_run(&["./program"], |_, _| assert_eq!(count_sweep_contexts(&sandbox, "thread"), 2));
}

#[test]
fn handlers_get_a_native_context() {
    check_program("handlers", "");
    check_program("handlers", "-no-pie -fno-pie");
}

#[test]
fn small_and_alternate_stacks_suffice() {
    check_program("stacks", "-Wl,-z,now");
}

#[test]
fn children_are_tracked_however_they_start() {
    require_tools!("gcc");
    let sandbox = build_program("children", "");
    sandbox.assert_matches_native_run(&["./program"], |mode, _| {
        assert_eq!(count_sweep_contexts(&sandbox, "process"), 8, "{mode:?}")
    });
}

#[test]
fn a_wrapper_script_is_tracked() {
    require_tools!("gcc");
    let sandbox = build_program("termination", "");
    sandbox.run_shell("printf '#!/bin/sh\\n./program exit | cat\\nexec ./program exit\\n' >wrapper; chmod +x wrapper");
    sandbox.assert_matches_native_run(&["./wrapper"], |_, _| assert_eq!(count_sweep_contexts(&sandbox, "process"), 2));
}

#[test]
fn stale_translations_never_run() {
    require_tools!("gcc");
    let sandbox = build_program("changing_code", "");
    let plugin = Source::new("hazards/plugin.c");
    for factor in [2, 3] {
        sandbox
            .run_shell(&format!("gcc -O2 -g -shared -fPIC -DFACTOR={factor} '{}' -o plugin{factor}.so", plugin.path()));
    }
    sandbox.assert_matches_native_run(&["./program", "./plugin2.so", "./plugin3.so"], |mode, report| {
        let rows = report.find_rows_at("access", &plugin, "plugin");
        let arrays = rows.iter().filter(|row| row["object"] == "plugin_data");
        let modules: BTreeSet<_> = arrays.map(|row| row["module"].as_str()).collect();
        assert_eq!(modules.len(), 2, "{mode:?}: {rows:#?}");
        if mode == Mode::Exact {
            report.assert_note("JIT");
            assert!(rows.iter().all(|row| row["exact"] == false));
        }
    });
}

#[test]
fn interrupted_code_keeps_all_its_state() {
    check_program("interrupted_state", "-march=native -frounding-math");
}

#[test]
fn the_heap_has_its_native_layout() {
    check_program("heap_layout", "");
}

#[test]
fn exceptions_and_cancellation_unwind() {
    require_tools!("g++");
    let sandbox = Sandbox::new();
    let source = Source::new("hazards/unwinding.cpp");
    sandbox.compile_program("g++ -O2 -g -pthread", &source);
    sandbox.assert_matches_native_run(&["./program"], |_, report| {
        assert!(!report.find_rows_at("access", &source, "sweep").is_empty())
    });
}

#[test]
fn a_static_program_runs_and_gets_a_diagnostic() {
    require_tools!("gcc");
    build_program("termination", "-static").assert_matches_native_run(&["./program", "exit"], |_, report| {
        report.assert_note("statically linked");
        assert!(report.get_table("access").is_empty());
    });
}

#[test]
fn a_set_user_id_program_runs_and_gets_a_diagnostic() {
    require_tools!("gcc");
    let sandbox = build_program("termination", "");
    // Only root can change the file's owner. Other users run `su --version` instead.
    let is_root = sandbox.run_command(&["chown", "12345", "program"]).status.success();
    sandbox.run_shell("chmod 755 .; chmod 4755 program");
    let arguments: &[&str] = if is_root { &["./program", "exit"] } else { &["su", "--version"] };
    sandbox.assert_matches_native_run(arguments, |_, report| {
        // A file system that is mounted `nosuid` runs it as a plain program.
        assert!(report.has_note("set-user-ID") == report.get_table("access").is_empty(), "{:#}", report.0["notes"]);
    });
}

#[test]
fn the_environment_gains_only_the_two_variables() {
    let sandbox = Sandbox::new();
    let native = sandbox.run_command(&["env"]).stdout;
    for mode in MODES {
        let profiled = sandbox.record_profile(mode, &["env"]).stdout;
        let is_added = |line: &&str| line.starts_with("LD_PRELOAD=") || line.starts_with("STRIDESCOPE_SESSION=");
        assert!(profiled.lines().filter(|line| !is_added(line)).eq(native.lines()));
    }
}
