//! Clean calls: how an interposer runs agent code natively, on the dispatch stack, with signals blocked.

use core::arch::asm;

use crate::registers::{Registers, TRAP_FLAG};
use crate::{Thread, detach, recovery, sys};

/// What the clean call runs. It gets the calling thread, if that is tracked, and the caller's registers.
pub type CleanCallBody<'a> = &'a mut dyn FnMut(Option<(&mut Thread, &Registers)>);

// The assembly of the context switch defines these.
unsafe extern "C" {
    fn stridescope_clean_call(body: *mut core::ffi::c_void);
    safe static stridescope_switch: u8;
}

pub fn get_clean_call_address() -> u64 {
    stridescope_clean_call as *const () as u64
}

pub fn get_switch_address() -> u64 {
    &raw const stridescope_switch as u64
}

/// Runs `body` natively with signals blocked, whether the caller is native or translated. In an exact run the caller
/// continues in translated code. After a failure, `body` may run in part or not at all.
pub fn make_clean_call(mut body: impl FnMut(Option<(&mut Thread, &Registers)>)) {
    if detach::is_detached() {
        return;
    }
    let trap_flag = suspend_single_stepping();
    if Thread::is_tracked() {
        let mut body: CleanCallBody = &mut body;
        // SAFETY: the thread's TCB is set up, and `dispatch_thread` is done with `body` on return.
        unsafe { stridescope_clean_call((&raw mut body).cast()) };
    } else {
        sys::with_signals_blocked(|| recovery::catch_failure(|| body(None)));
    }
    if trap_flag != 0 {
        // SAFETY: this only sets the flag that the program had set.
        unsafe { asm!("pushfq", "or [rsp], {}", "popfq", in(reg) trap_flag) };
    }
}

/// Clears the trap flag and returns it. A trap while signals are blocked would kill the process.
#[inline]
fn suspend_single_stepping() -> u64 {
    let flags: u64;
    // SAFETY: this only reads the flags, and clears one that the caller restores.
    unsafe {
        asm!("pushfq", "pop {}", out(reg) flags, options(preserves_flags));
        if flags & TRAP_FLAG != 0 {
            asm!("push {}", "popfq", in(reg) flags & !TRAP_FLAG);
        }
    }
    flags & TRAP_FLAG
}
