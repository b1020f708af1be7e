//! For each kind of termination, the exit status is propagated and a profile is saved.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Stdio};
use std::time::Duration;

use libc::{SIGABRT, SIGINT, SIGKILL, SIGSEGV, SIGTERM, SIGUSR1, SIGUSR2};

use crate::hazards::assert_sweep_is_recorded;
use crate::support::{MODES, Mode, PROFILE, STRIDESCOPE, Sandbox, Source, sum_column};

fn build_program() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -O2 -g", &Source::new("hazards/termination.c"));
    sandbox
}

/// A run in a process group of its own, whose program has printed "ready".
pub struct RunningJob {
    stridescope: Child,
    output: BufReader<ChildStdout>,
}

impl RunningJob {
    pub fn start(sandbox: &Sandbox, arguments: &[&str]) -> Self {
        let mut command = sandbox.create_command(&[&[STRIDESCOPE, "run", "-o", PROFILE], arguments].concat());
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut stridescope = command.spawn().unwrap();
        let mut output = BufReader::new(stridescope.stdout.take().unwrap());
        assert_eq!((&mut output).lines().next().unwrap().unwrap(), "ready");
        Self { stridescope, output }
    }

    pub fn get_pid(&self) -> i32 {
        self.stridescope.id() as i32
    }

    pub fn read_line(&mut self) -> String {
        (&mut self.output).lines().next().unwrap().unwrap()
    }

    pub fn send_signal(&self, signal: i32, is_for_group: bool) {
        let pid = self.get_pid();
        // SAFETY: `kill` takes no pointers.
        assert_eq!(unsafe { libc::kill(if is_for_group { -pid } else { pid }, signal) }, 0);
    }

    pub fn wait_for_exit(mut self) -> (std::process::ExitStatus, String) {
        let status = self.stridescope.wait().unwrap();
        let mut remaining_output = String::new();
        self.output.read_to_string(&mut remaining_output).unwrap();
        (status, remaining_output)
    }
}

#[test]
fn a_crash_leaves_a_profile_and_the_same_status() {
    require_tools!("gcc");
    let sandbox = build_program();
    for (scenario, code, signal) in [
        ("crash", None, Some(SIGSEGV)),
        ("abort", None, Some(SIGABRT)),
        ("kill", None, Some(SIGKILL)),
        ("_exit", Some(3), None),
    ] {
        for mode in MODES {
            let status = sandbox.record_profile(mode, &["./program", scenario]).status;
            assert_eq!((status.code(), status.signal()), (code, signal));
            let report = sandbox.read_report(&[]);
            assert_sweep_is_recorded(&report);
            assert_eq!(report.get_table("runs")[0]["signal"], serde_json::json!(signal));
        }
    }
}

#[test]
fn signals_reach_the_program_once() {
    require_tools!("gcc");
    let sandbox = build_program();
    for signal in [SIGTERM, SIGINT, SIGUSR1, SIGUSR2] {
        for is_for_group in [false, true] {
            let job = RunningJob::start(&sandbox, &["./program", "catch"]);
            job.send_signal(signal, is_for_group);
            let (status, received) = job.wait_for_exit();
            assert_eq!((status.code(), received), (Some(0), format!("{signal}\n")));
        }
    }
}

#[test]
fn an_interrupted_run_leaves_a_profile() {
    require_tools!("gcc");
    let sandbox = build_program();
    let job = RunningJob::start(&sandbox, &["./program", "forever"]);
    job.send_signal(SIGTERM, false);
    assert_eq!(job.wait_for_exit().0.signal(), Some(SIGTERM));
    assert_sweep_is_recorded(&sandbox.read_report(&[]));
}

#[test]
fn a_killed_process_group_leaves_a_checkpoint() {
    require_tools!("gcc");
    let sandbox = build_program();
    let job = RunningJob::start(&sandbox, &["./program", "forever"]);
    let has_checkpoint = (0..600).any(|_| {
        std::thread::sleep(Duration::from_millis(50));
        sandbox.resolve_path(PROFILE).exists()
    });
    job.send_signal(SIGKILL, true);
    job.wait_for_exit();
    assert!(has_checkpoint);
    let report = sandbox.read_report(&[]);
    assert_sweep_is_recorded(&report);
    report.assert_note("checkpoint");
}

#[test]
fn the_program_continues_if_the_collector_is_killed() {
    require_tools!("gcc");
    let sandbox = build_program();
    for arguments in [&["./program", "input"][..], &["--exact", "./program", "input"]] {
        let job = RunningJob::start(&sandbox, arguments);
        job.send_signal(SIGKILL, false);
        assert_eq!(job.wait_for_exit().1, "done\n");
    }
}

#[test]
fn delay_and_duration_limit_the_measurement() {
    require_tools!("gcc");
    let sandbox = build_program();
    // However slowly they run, `first` stays out of the delayed window, and `last` out of the limited one.
    let script = "cp program first; cp program last; timeout 1 ./first forever; sleep 3; ./last input";
    for mode in MODES {
        for (window, expected) in [("--delay=3", "/last"), ("--duration=3000ms", "/first")] {
            let report = sandbox.profile_program(mode, &[window, "sh", "-c", script]);
            for table in ["access", "time"] {
                let rows = report.find_rows_at(table, &Source::new("hazards/work.h"), "sweep");
                let is_confined = rows.iter().all(|row| row["module"].as_str().unwrap().ends_with(expected));
                assert!(!rows.is_empty() && is_confined, "{mode:?} {window} {table}: {rows:#?}");
            }
            report.assert_note("--delay");
        }
    }
}

#[test]
fn time_adds_up_to_the_programs_cpu_time() {
    require_tools!("gcc");
    let report = build_program().profile_program(Mode::Sampled, &["./program", "input"]);
    // The program polls its own CPU clock until 380 ms have passed.
    let total = report.get_table("time");
    let sweep = report.get_table("time").iter().filter(|row| row["function"] == "sweep_cells");
    assert!((0.37..0.48).contains(&sum_column(total, "cpu_seconds")), "{total:#?}");
    assert!(sum_column(sweep, "cpu_seconds") > 0.3, "{total:#?}");
}
