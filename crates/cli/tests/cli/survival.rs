//! The profile survives whatever happens to the profiler and to the files that it reads.

mod limits;
mod modules;
mod signals;

use std::os::unix::fs::PermissionsExt;

use crate::support::{Mode, PROFILE, STRIDESCOPE, Sandbox, Source, sum_column};

#[test]
fn a_hung_checkpoint_write_does_not_stall_the_program() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    let source = Source::new("survival/hung_sync.c");
    sandbox.compile_program("gcc -O2 -g", &source);
    let access_count = sandbox.run_shell(&format!(
        "gcc -shared -fPIC {} -o hung.so; LD_PRELOAD=$PWD/hung.so exec {STRIDESCOPE} run --exact -o {PROFILE} ./program",
        source.path()
    ));
    let report = sandbox.read_report(&[]);
    let rows = report.get_table("access").iter().filter(|row| row["object"] == "cells");
    assert_eq!(sum_column(rows, "accesses"), access_count.trim().parse::<f64>().unwrap());
}

#[test]
fn credentials_reach_the_program_and_no_output() {
    let sandbox = Sandbox::new();
    let command_output = sandbox
        .record_profile(Mode::Sampled, &["sh", "-c", "echo --token hunter2 $0 $1", "--password=hunter2", "--passes=3"]);
    assert_eq!(command_output.stdout, "--token hunter2 --password=hunter2 --passes=3\n");
    assert!(!command_output.stderr.contains("hunter2"), "{}", command_output.stderr);
    assert!(!std::fs::read(sandbox.resolve_path(PROFILE)).unwrap().windows(7).any(|bytes| bytes == b"hunter2"));
    let expected = "sh -c 'echo --token REDACTED $0 $1' --password=REDACTED --passes=3";
    assert_eq!(sandbox.read_report(&[]).get_table("runs")[0]["command"], expected);

    // As an earlier release stored it.
    let mut profile = stridescope_store::read_profile(&sandbox.resolve_path(PROFILE)).unwrap();
    profile.runs[0].command = expected.replace("REDACTED", "hunter2");
    crate::synthetic::save_profile(profile, &sandbox.resolve_path(PROFILE));
    assert_eq!(sandbox.read_report(&[]).get_table("runs")[0]["command"], expected);
}

#[test]
fn a_replaced_profile_keeps_its_mode() {
    let sandbox = Sandbox::new();
    let run = format!("umask 022; {STRIDESCOPE} run -o {PROFILE} true");
    let get_mode = || sandbox.resolve_path(PROFILE).metadata().unwrap().permissions().mode() & 0o777;
    sandbox.run_shell(&run);
    assert_eq!(get_mode(), 0o644);
    for mode in [0o600, 0o664] {
        sandbox.run_shell(&format!("chmod {mode:o} {PROFILE}; {run}"));
        assert_eq!(get_mode(), mode);
    }
}

#[test]
fn invalid_tau_variables_give_a_diagnostic_and_the_program_runs() {
    let sandbox = Sandbox::new();
    let too_many = format!("TAU_METRICS={}", ["TIME"; 40].join(","));
    for assignments in [
        "TAU_METRICS=TIME,ENERGY",
        "TAU_EBS_SOURCE=NO_SUCH_EVENT",
        "TAU_EBS_PERIOD=0 TAU_EBS_SOURCE=page-faults",
        "TAU_PAPI_DOMAIN=USR TAU_METRICS=TIME",
        &too_many,
    ] {
        assert_eq!(sandbox.run_shell(&format!("{assignments} {STRIDESCOPE} run -o {PROFILE} echo ran")), "ran\n");
        sandbox.read_report(&[]).assert_note(assignments.split('=').next().unwrap());
    }
    sandbox.run_stridescope(&["run", "--counters", "ENERGY", "true"]).assert_error(2, &["ENERGY"]);
}

#[test]
fn a_child_that_outlives_the_program_is_reported() {
    require_tools!("gcc");
    let sandbox = Sandbox::new();
    // It runs until the sandbox is removed.
    let source = sandbox.write_file(
        "daemon.c",
        "#include <unistd.h>
         int main(int argc, char **argv) {
           if (argc > 1 && daemon(1, 0)) return 1;
           for (int i = 0; i < 2000 && !access(\"daemon.c\", F_OK); i++) usleep(50000);
         }",
    );
    sandbox.compile_program("gcc -O2", &source);
    sandbox.run_shell("gcc -O2 -static daemon.c -o static");
    for script in ["exec ./program daemon", "./program >/dev/null 2>&1 &", "setsid ./static >/dev/null 2>&1 &"] {
        sandbox.profile_program(Mode::Sampled, &["sh", "-c", script]).assert_note("outlived the program");
    }
    assert!(
        !sandbox
            .profile_program(Mode::Sampled, &["sh", "-c", "/bin/true & wait"])
            .has_diagnostic("surviving-processes")
    );
}
