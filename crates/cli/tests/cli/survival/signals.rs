//! Each signal reaches the program once, and job control works through the collector.

use libc::{SIGCONT, SIGKILL, SIGRTMAX, SIGRTMIN, SIGSTOP, SIGTSTP, SIGTTIN, SIGTTOU};

use crate::support::{Sandbox, Source};
use crate::termination::RunningJob;

fn start_signal_printer(arguments: &[&str]) -> (Sandbox, RunningJob) {
    let sandbox = Sandbox::new();
    sandbox.compile_program("gcc -O2 -g", &Source::new("survival/signals.c"));
    let job = RunningJob::start(&sandbox, &[&["./program"], arguments].concat());
    (sandbox, job)
}

fn queue_signal(job: &RunningJob, signal: i32, value: usize) {
    let value = libc::sigval { sival_ptr: std::ptr::without_provenance_mut(value) };
    // SAFETY: the value is not dereferenced.
    assert_eq!(unsafe { libc::sigqueue(job.get_pid(), signal, value) }, 0);
}

/// The collector forwards the highest signal last, so a duplicate of an earlier one would be printed before it.
#[track_caller]
fn assert_no_further_signal(job: &mut RunningJob) {
    queue_signal(job, SIGRTMAX(), 99);
    assert_eq!(job.read_line(), format!("{} 99", SIGRTMAX()));
}

#[test]
fn every_catchable_signal_reaches_the_program_once() {
    require_tools!("gcc");
    let (sandbox, mut job) = start_signal_printer(&[]);
    for signal in (1..32).chain(SIGRTMIN()..=SIGRTMAX()).filter(|signal| ![SIGKILL, SIGSTOP].contains(signal)) {
        for is_for_group in [false, true] {
            job.send_signal(signal, is_for_group);
            assert_eq!(job.read_line(), format!("{signal} 0"));
            assert_no_further_signal(&mut job);
        }
    }
    let (status, remaining_output) = job.wait_for_exit();
    assert_eq!((status.code(), &*remaining_output), (Some(0), ""));
    assert_eq!(sandbox.read_report(&[]).get_table("runs")[0]["exit_code"], 0);
}

#[test]
fn queued_signals_keep_their_count_order_and_values() {
    require_tools!("gcc");
    let (_sandbox, mut job) = start_signal_printer(&[]);
    (1..=200).for_each(|value| queue_signal(&job, SIGRTMIN(), value));
    (1..=200).for_each(|value| assert_eq!(job.read_line(), format!("{} {value}", SIGRTMIN())));
    (0..200).for_each(|index| job.send_signal(SIGRTMIN(), index % 3 == 0));
    (0..200).for_each(|_| assert_eq!(job.read_line(), format!("{} 0", SIGRTMIN())));
    assert_no_further_signal(&mut job);
    assert_eq!(job.wait_for_exit().1, "");
}

#[test]
fn the_job_stops_and_continues_with_the_program() {
    require_tools!("gcc");
    let (_sandbox, mut job) = start_signal_printer(&["stoppable"]);
    for signal in [SIGTSTP, SIGTTIN, SIGTTOU] {
        for is_for_group in [false, true] {
            job.send_signal(signal, is_for_group);
            let mut status = 0;
            // SAFETY: `waitpid` writes only the status.
            assert_eq!(unsafe { libc::waitpid(job.get_pid(), &mut status, libc::WUNTRACED) }, job.get_pid());
            assert!(libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == signal, "{status:#x}");
            job.send_signal(SIGCONT, is_for_group);
            assert_eq!(job.read_line(), format!("{SIGCONT} 0"));
        }
    }
    let (status, remaining_output) = job.wait_for_exit();
    assert_eq!((status.code(), &*remaining_output), (Some(0), ""));
}
