//! `prctl` and `syscall`, through which a program installs a seccomp policy.

use core::ffi::{c_int, c_long};

use super::real;
use crate::clean_call::make_clean_call;
use crate::dispatch::seccomp::{detach_process, is_installing_seccomp};
use crate::{Process, sys};

fn detach_if_needed(number: c_long, arguments: [u64; 4]) {
    if is_installing_seccomp(number, arguments) && Process::get_inherited().is_some() {
        make_clean_call(|caller| {
            _ = Process::get_current().inspect(|process| detach_process(process, caller.map(|caller| caller.0)))
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prctl(option: c_int, second: u64, third: u64, fourth: u64, fifth: u64) -> c_int {
    detach_if_needed(libc::SYS_prctl, [option as u64, second, third, fourth]);
    // SAFETY: this is the program's own call.
    unsafe { real::prctl(option, second, third, fourth, fifth) }
}

/// Other calls continue by a jump, as `clone` and `vfork` must not return through a frame of the agent's.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn syscall() {
    core::arch::naked_asm!(
        ".cfi_startproc",
        "mov r11, qword ptr [rip + {next}]",
        "test r11, r11",
        "jz {make_call}",
        "cmp edi, {seccomp}",
        "je {make_call}",
        "cmp edi, {prctl}",
        "je {make_call}",
        "jmp r11",
        ".cfi_endproc",
        next = sym real::SYSCALL,
        make_call = sym make_system_call,
        seccomp = const libc::SYS_seccomp,
        prctl = const libc::SYS_prctl,
    );
}

/// It also serves an allocator that calls `syscall` before `dlsym` can be used.
unsafe extern "C" fn make_system_call(number: c_long, a: u64, b: u64, c: u64, d: u64, e: u64, f: u64) -> c_long {
    detach_if_needed(number, [a, b, c, d]);
    // SAFETY: this is the program's own call, and `errno` is this thread's.
    unsafe {
        match sys::make_syscall(number, [a, b, c, d, e, f]) {
            error @ -4095..0 => {
                libc::__errno_location().write(-error as c_int);
                -1
            }
            result => result,
        }
    }
}
