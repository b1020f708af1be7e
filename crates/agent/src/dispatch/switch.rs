//! The context switch between the program and the agent.
//!
//! ```text
//! clean call, exit stub ─► switch ─► saved ─► [ signals blocked: dispatch ] ─► leaving ─► end
//!                          registers  registers are in the TCB ──────────────────────────►
//!                          are live
//! ```
//!
//! It uses none of the program's stack. A signal can land anywhere outside the brackets, and [`rewind_context`] then
//! finds the program's state.

use core::arch::global_asm;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use super::dispatch_thread;
use crate::clean_call::{get_clean_call_address, get_switch_address};
use crate::registers::Registers;
use crate::tcb;
use crate::translate::Cache;

/// x87, SSE, AVX and AVX-512. The agent and the libc functions that it calls touch no other state.
const VECTOR_COMPONENTS: u32 = 0xe7;

/// Enough for [`VECTOR_COMPONENTS`] in the standard `xsave` format.
pub const VECTOR_STATE_BYTES: usize = 4096;

static HAS_XSAVE: AtomicBool = AtomicBool::new(false);

global_asm!(
    r#"
.macro stridescope_each_register action
    .set .Lposition, 0
    .irp register, r8, r9, r10, r11, r12, r13, r14, r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp
        \action \register
        .set .Lposition, .Lposition + 8
    .endr
.endm
.macro stridescope_save register
    mov qword ptr fs:[{registers} + .Lposition], \register
.endm
.macro stridescope_restore register
    mov \register, qword ptr fs:[{registers} + .Lposition]
.endm
.macro stridescope_label name
    .globl \name
    .hidden \name
\name:
.endm
.macro stridescope_vectors with_xsave, without
    mov rdi, qword ptr fs:[{vector_state}]
    mov eax, {components}
    xor edx, edx
    cmp byte ptr [rip + {has_xsave}], 0
    je 2f
    \with_xsave [rdi]
    jmp 3f
2:  \without [rdi]
3:
.endm
.macro stridescope_set_signal_mask
    mov eax, {sigprocmask}
    mov edi, {set_mask}
    mov r10d, 8
    syscall
.endm

.text
stridescope_label stridescope_clean_call
    .cfi_startproc
    mov dword ptr fs:[{exit}], 0
    .cfi_endproc
stridescope_label stridescope_switch
    stridescope_each_register stridescope_save
stridescope_label stridescope_switch_saved
    lea rsi, [rip + .Lall_signals]
    mov rdx, qword ptr fs:[0]
    lea rdx, [rdx + {signal_mask}]
    stridescope_set_signal_mask
    mov rsp, qword ptr fs:[{stack_top}]
    pushfq
    pop qword ptr fs:[{flags}]
    cld
    stridescope_vectors xsave64, fxsave64
    call {dispatch}
    stridescope_vectors xrstor64, fxrstor64
    push qword ptr fs:[{flags}]
    popfq
    mov rsp, qword ptr fs:[{rsp}]
    mov rsi, qword ptr fs:[0]
    lea rsi, [rsi + {signal_mask}]
    mov edx, 0
    stridescope_set_signal_mask
stridescope_label stridescope_switch_leaving
    stridescope_each_register stridescope_restore
    jmp qword ptr fs:[{rip}]
stridescope_label stridescope_switch_end
    ud2
.Lall_signals:
    .quad -1
"#,
    registers = const tcb::offset!(registers),
    rsp = const tcb::offset!(registers) + core::mem::offset_of!(Registers, rsp),
    rip = const tcb::offset!(registers) + core::mem::offset_of!(Registers, rip),
    flags = const tcb::offset!(registers) + core::mem::offset_of!(Registers, flags),
    exit = const tcb::offset!(exit),
    stack_top = const tcb::offset!(stack_top),
    vector_state = const tcb::offset!(vector_state),
    signal_mask = const tcb::offset!(signal_mask),
    components = const VECTOR_COMPONENTS,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    set_mask = const libc::SIG_SETMASK,
    has_xsave = sym HAS_XSAVE,
    dispatch = sym dispatch_thread,
);

unsafe extern "C" {
    safe static stridescope_switch_saved: u8;
    safe static stridescope_switch_leaving: u8;
    safe static stridescope_switch_end: u8;
}

pub fn detect_processor() {
    const OSXSAVE: u32 = 1 << 27;
    HAS_XSAVE.store(core::arch::x86_64::__cpuid(1).ecx & OSXSAVE != 0, Relaxed);
}

/// The address of the stub or clean call through which this thread entered the switch.
pub fn get_entry_point(cache: Option<&Cache>) -> u64 {
    // SAFETY: the TCB is this thread's own.
    let exit = unsafe { (*tcb::get_current()).exit } as u32;
    cache.filter(|_| exit != 0).map_or(get_clean_call_address(), |cache| cache.get_address(exit))
}

/// Moves a context that was interrupted inside the switch to just before it, or just after.
pub fn rewind_context(registers: &mut Registers, cache: Option<&Cache>) {
    if !(get_switch_address()..&raw const stridescope_switch_end as u64).contains(&registers.rip) {
        return;
    }
    let rip = registers.rip;
    if rip >= &raw const stridescope_switch_saved as u64 {
        // SAFETY: the TCB is this thread's own. The flags stay live throughout the switch.
        *registers = Registers { flags: registers.flags, ..unsafe { (*tcb::get_current()).registers } };
    }
    if rip < &raw const stridescope_switch_leaving as u64 {
        registers.rip = get_entry_point(cache);
    }
}
