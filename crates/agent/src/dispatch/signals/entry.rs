//! The handler and the restorer that the kernel has for each wrapped signal.

use core::arch::global_asm;
use core::ops::Range;

// A second signal can arrive before the system call. Its frame then has an address in this stub, and a stack pointer
// that leads to the first frame.
global_asm!(
    r#"
.text
.globl stridescope_signal_entry, stridescope_signal_blocked
.hidden stridescope_signal_entry, stridescope_signal_blocked
stridescope_signal_entry:
    lea rax, [rsp + 8]
    cmp rax, rdx
    jne {chain}
    mov eax, {sigprocmask}
    mov edi, {set_mask}
    lea rsi, [rip + 2f]
    lea rdx, [rsp - 8]
    mov r10d, 8
    syscall
stridescope_signal_blocked:
    lea rdi, [rsp + 8]
    mov rsi, qword ptr [rsp - 8]
    jmp {handle}
2:  .quad -1
"#,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    set_mask = const libc::SIG_SETMASK,
    handle = sym super::handle_signal,
    chain = sym super::call_chained_handler,
);

unsafe extern "C" {
    safe static stridescope_signal_entry: u8;
    safe static stridescope_signal_blocked: u8;
}

pub fn get_wrapper_address() -> usize {
    &raw const stridescope_signal_entry as usize
}

/// libgcc's unwinder recognizes a signal frame by exactly these instructions.
#[unsafe(naked)]
pub extern "C" fn return_to_kernel() {
    core::arch::naked_asm!("mov rax, {}", "syscall", const libc::SYS_rt_sigreturn);
}

/// The instructions of the handler that run before signals are blocked.
pub fn get_unblocked_code() -> Range<u64> {
    get_wrapper_address() as u64..&raw const stridescope_signal_blocked as u64
}
