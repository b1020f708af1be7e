//! Detaches the agent from a process that is about to confine itself with seccomp, where any of the agent's system
//! calls could kill it.

use stridescope_protocol::session::ErrorFlag;

use super::signals;
use crate::{Process, Thread, detach};

/// libseccomp probes for features with calls that have invalid flags or no filter. Those install nothing.
pub fn is_installing_seccomp(number: i64, [first, second, third, _]: [u64; 4]) -> bool {
    match (number, first as u32, second as u32) {
        (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_STRICT, flags) => flags == 0,
        (libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, _) => third != 0,
        (libc::SYS_prctl, option, mode) if option == libc::PR_SET_SECCOMP as u32 => {
            mode == libc::SECCOMP_MODE_STRICT || mode == libc::SECCOMP_MODE_FILTER && third != 0
        }
        _ => false,
    }
}

/// Signals must be blocked. `caller` is the calling thread, if it is tracked.
pub fn detach_process(process: &Process, caller: Option<&mut Thread>) {
    process.collector.report_error(ErrorFlag::Seccomp);
    detach::set_detached();
    process.release_threads();
    process.flush_bursts();
    signals::unwrap_all_actions();
    caller.inspect(|thread| _ = thread.program_signal_stack.install_stack());
    Process::clear_current();
}
