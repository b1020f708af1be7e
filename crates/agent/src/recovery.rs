//! Keeps a failure of the agent from ending the program: recording stops, and the program resumes natively.
//!
//! Without `std` nothing unwinds, so a panic jumps to the innermost [`catch_failure`]. Locks that it held stay held,
//! which keeps half-updated state out of reach. Their waiters call [`abandon_work`] too.

use core::arch::global_asm;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use crate::tcb;

static HAS_FAILED: AtomicBool = AtomicBool::new(false);

/// For tests: the number of lock acquisitions until an injected panic, or 0.
static PANIC_COUNTDOWN: AtomicU32 = AtomicU32::new(0);

global_asm!(
    r#"
.text
.globl stridescope_call_protected, stridescope_abandon
.hidden stridescope_call_protected, stridescope_abandon
stridescope_call_protected:
    .cfi_startproc
    push rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    .set .Loffset, -24
    .irp register, rbx, r12, r13, r14, r15
        push \register
        .cfi_offset \register, .Loffset
        .set .Loffset, .Loffset - 8
    .endr
    push qword ptr fs:[{recovery_point}]
    mov qword ptr fs:[{recovery_point}], rsp
    test rdx, rdx
    cmovnz rsp, rdx
    call rsi
    lea rsp, [rbp - 48]
2:  pop qword ptr fs:[{recovery_point}]
    .irp register, r15, r14, r13, r12, rbx
        mov \register, qword ptr [rsp]
        .cfi_restore \register
        add rsp, 8
    .endr
    pop rbp
    .cfi_def_cfa rsp, 8
    ret
    .cfi_endproc
stridescope_abandon:
    mov rsp, qword ptr fs:[{recovery_point}]
    lea rbp, [rsp + 48]
    jmp 2b
"#,
    recovery_point = const tcb::offset!(recovery_point),
);

unsafe extern "C" {
    fn stridescope_call_protected(data: *mut (), function: unsafe extern "C" fn(*mut ()), stack_top: u64);
    fn stridescope_abandon() -> !;
}

pub fn has_failed() -> bool {
    HAS_FAILED.load(Relaxed)
}

/// Returns whether an earlier failure had occurred.
#[cfg_attr(panic = "unwind", expect(dead_code, reason = "a check of the crate has the panic handler of `std`"))]
pub fn set_failed() -> bool {
    HAS_FAILED.swap(true, SeqCst)
}

/// Returns `None` if `work` panicked, or needed a lock that a panic left held.
#[inline]
pub fn catch_failure<R>(work: impl FnOnce() -> R) -> Option<R> {
    // SAFETY: 0 keeps the current stack.
    unsafe { catch_failure_on_stack(0, work) }
}

/// Like [`catch_failure`], with `work` running on the stack below `stack_top`.
///
/// # Safety
/// `stack_top` is 0, or the aligned top of a stack that nothing else uses meanwhile.
#[inline]
pub unsafe fn catch_failure_on_stack<R, F: FnOnce() -> R>(stack_top: u64, work: F) -> Option<R> {
    unsafe extern "C" fn call_work<R, F: FnOnce() -> R>(data: *mut ()) {
        // SAFETY: `data` is the pair below, which outlives this call.
        let (work, result) = unsafe { &mut *data.cast::<(Option<F>, Option<R>)>() };
        *result = work.take().map(|work| work());
    }
    if !tcb::claim_words() {
        return Some(work());
    }
    let mut call = (Some(work), None);
    // SAFETY: the TCB words are the agent's, and the caller guarantees the validity of the stack. Frames that
    // `abandon_work` skips only leak.
    unsafe { stridescope_call_protected((&raw mut call).cast(), call_work::<R, F>, stack_top) };
    call.1
}

/// Returns from the innermost [`catch_failure`], or to the caller if there is none.
pub fn abandon_work() {
    // SAFETY: a non-zero recovery point is the frame of a `stridescope_call_protected` that has not returned.
    unsafe {
        if tcb::is_claimed() && (*tcb::get_current()).recovery_point != 0 {
            stridescope_abandon();
        }
    }
}

pub fn set_panic_countdown(acquisition_count: u32) {
    PANIC_COUNTDOWN.store(acquisition_count, Relaxed);
}

#[inline]
pub fn inject_panic_if_due() {
    let previous_count = PANIC_COUNTDOWN.try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    assert!(previous_count != Ok(1), "injected by STRIDESCOPE_STRESS");
}
