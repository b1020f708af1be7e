//! What the agent does before translated code makes a system call, as it does in an exact run.

use iced_x86::Register;
use stridescope_protocol::session::ErrorFlag;

use super::{seccomp, signals};
use crate::registers::{ProgramState, Registers};
use crate::{Thread, signal_set, sys};

/// If it makes the call itself, it moves `state` past the instruction.
pub fn prepare_system_call(thread: &mut Thread, state: &mut ProgramState) {
    let process = thread.process;
    let postponed_timers = core::mem::take(&mut thread.postponed_timers);
    let (number, arguments @ [first, second, third, fourth]) = state.registers.get_system_call();
    let range = first..first.saturating_add(second);
    let mut result = None;
    match number {
        libc::SYS_rt_sigaction if fourth == 8 => result = signals::emulate_sigaction(first as i32, second, third),
        libc::SYS_rt_sigprocmask if fourth == 8 && postponed_timers != 0 => {
            thread.postponed_timers = postponed_timers;
            result = emulate_sigprocmask(&mut state.signal_mask, first as i32, second, third);
        }
        libc::SYS_setitimer => thread.postponed_timers = signal_set::TIMER_SIGNALS,
        libc::SYS_exit_group | libc::SYS_execve | libc::SYS_execveat => process.flush_bursts(),
        libc::SYS_munmap | libc::SYS_mremap => process.retire_modules_in(&range),
        libc::SYS_mprotect | libc::SYS_pkey_mprotect => process.record_protection(&range, third as i32),
        _ if seccomp::is_installing_seccomp(number, arguments) => seccomp::detach_process(process, Some(thread)),
        _ if is_creating_thread(&state.registers) && !thread.locals.is_creating_thread.get() => {
            process.collector.report_error(ErrorFlag::UntrackedThread)
        }
        _ => {}
    }
    if let Some(result) = result {
        let registers = &mut state.registers;
        registers.rip += 2;
        registers.rax = result as u64;
        registers.rcx = registers.rip;
        registers[Register::R11] = registers.flags;
    }
}

pub fn is_forking(registers: &Registers) -> bool {
    matches!(registers.get_system_call().0, libc::SYS_clone | libc::SYS_clone3 | libc::SYS_fork | libc::SYS_vfork)
}

fn is_creating_thread(registers: &Registers) -> bool {
    let flags = match registers.get_system_call() {
        (libc::SYS_clone, [flags, ..]) => flags,
        (libc::SYS_clone3, [arguments, ..]) => sys::read_value(arguments).unwrap_or(0),
        _ => 0,
    };
    flags & libc::CLONE_THREAD as u64 != 0
}

/// Returns `None` for bad arguments, which are for the kernel to reject.
fn emulate_sigprocmask(mask: &mut u64, how: i32, new: u64, old: u64) -> Option<i64> {
    let set = if new == 0 { None } else { Some(sys::read_value::<u64>(new)?) };
    let new_mask = match (how, set) {
        (_, None) => *mask,
        (libc::SIG_BLOCK, Some(set)) => *mask | set,
        (libc::SIG_UNBLOCK, Some(set)) => *mask & !set,
        (libc::SIG_SETMASK, Some(set)) => set,
        _ => return None,
    };
    if old != 0 {
        // SAFETY: the program gave this address for the result, and the kernel has just written to it.
        (old.is_multiple_of(8) && sys::is_writable(old)).then(|| unsafe { (old as *mut u64).write(*mask) })?;
    }
    *mask = new_mask & !signal_set::get_mask(&[libc::SIGKILL, libc::SIGSTOP]);
    Some(0)
}
