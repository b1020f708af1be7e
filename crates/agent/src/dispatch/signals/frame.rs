//! The kernel's signal frame, and the frame that the program's handler gets.
//!
//! ```text
//! rsp at entry ─► | return address | Context | siginfo | ... | vector state |
//! ```

use core::ffi::c_void;

use super::actions::{Action, SA_RESTORER};
use super::entry::{get_unblocked_code, return_to_kernel};
use crate::registers::{ProgramState, Registers};
use crate::{Thread, sys};

const RED_ZONE_BYTES: u64 = 128;

#[repr(C)]
pub struct SignalFrame {
    pub context: Context,
    pub info: libc::siginfo_t,
}

/// The kernel's `struct ucontext`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Context {
    flags: u64,
    link: u64,
    stack: AlternateStack,
    pub registers: Registers,
    segments_and_fault: [u64; 5],
    vector_state: u64,
    reserved: [u64; 8],
    pub mask: u64,
}

const _: () = assert!(core::mem::offset_of!(Context, mask) == core::mem::offset_of!(libc::ucontext_t, uc_sigmask));
const _: () = assert!(core::mem::offset_of!(SignalFrame, info) == 304);

/// The kernel's `stack_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AlternateStack {
    pub start: u64,
    pub flags: i32,
    pub bytes: usize,
}

impl AlternateStack {
    pub const DISABLED: Self = Self { start: 0, flags: libc::SS_DISABLE, bytes: 0 };

    pub fn new(start: u64, bytes: usize) -> Self {
        Self { start, flags: 0, bytes }
    }

    /// Makes this the thread's signal stack, and returns the one before.
    pub fn install_stack(&self) -> Self {
        let mut old = Self::DISABLED;
        // SAFETY: both have the kernel's layout.
        unsafe { sys::make_syscall(libc::SYS_sigaltstack, [core::ptr::from_ref(self) as u64, &raw mut old as u64]) };
        old
    }

    pub fn contains(&self, stack_pointer: u64) -> bool {
        stack_pointer.wrapping_sub(self.start + 1) < self.bytes as u64
    }
}

impl Context {
    pub fn get_state(&self) -> ProgramState {
        ProgramState { registers: self.registers, signal_mask: self.mask }
    }

    pub fn set_state(&mut self, state: ProgramState) {
        self.registers = state.registers;
        self.mask = state.signal_mask;
    }

    /// Continues in this context, with its mask.
    ///
    /// # Safety
    /// It is the context of a signal frame, or a copy of one, and no frame on the stack needs dropping.
    pub unsafe fn resume_execution(&self) -> ! {
        // SAFETY: the caller guarantees the validity of the context. The kernel restores everything.
        unsafe { core::arch::asm!("mov rsp, {}", "jmp {}", in(reg) self, sym return_to_kernel, options(noreturn)) }
    }
}

impl SignalFrame {
    /// The frame of the earlier signal, if this one arrived before the wrapper could block it.
    pub fn find_interrupted_frame(&self) -> Option<*mut Self> {
        let registers = &self.context.registers;
        let entry_code = get_unblocked_code();
        // Until its check, the stub may also have been called as a function.
        let is_from_kernel = registers.rdx == registers.rsp + 8 || registers.rdx == registers.rsp - 8;
        (entry_code.contains(&registers.rip) && is_from_kernel).then_some((registers.rsp + 8) as *mut Self)
    }

    /// The top of the stack that the kernel would have run `action` on, or `None` if this frame is there.
    fn choose_stack(&self, action: &Action, thread: Option<&Thread>) -> Option<u64> {
        let kernel_stack = self.context.stack;
        let rsp = self.context.registers.rsp;
        if !kernel_stack.contains(core::ptr::from_ref(self) as u64) || kernel_stack.contains(rsp) {
            return None;
        }
        let interrupted_stack = Some(rsp - RED_ZONE_BYTES);
        if !action.has_flag(libc::SA_ONSTACK) {
            return interrupted_stack;
        }
        let thread = thread.filter(|thread| thread.signal_stack.start == kernel_stack.start)?;
        let alternate = thread.program_signal_stack;
        if alternate.bytes > 0 && !alternate.contains(rsp) {
            return Some(alternate.start + alternate.bytes as u64);
        }
        interrupted_stack
            .filter(|_| alternate.bytes > 0 || thread.stack.contains(&rsp) || !self.is_go_handler(action, thread))
    }

    /// Go asks the kernel directly, finds the agent's signal stack, and then expects its handler to run there.
    fn is_go_handler(&self, action: &Action, thread: &Thread) -> bool {
        // Without a build id note: Go code keeps the address of its stack's bounds in r14.
        let has_goroutine = || {
            let registers = &self.context.registers;
            sys::read_value::<[u64; 2]>(registers[iced_x86::Register::R14])
                .is_some_and(|[low, high]| (low..high).contains(&registers.rsp) && (low | high).is_multiple_of(2048))
        };
        thread.process.modules.find_module(action.handler as u64).is_some_and(|module| module.is_go) || has_goroutine()
    }

    /// Puts the frame where the kernel would have put it for `action`, and returns the handler's first context. If that
    /// memory is not mapped, the process dies as it would natively.
    pub fn prepare_handler(&mut self, action: &Action, handler_mask: u64, thread: Option<&Thread>) -> Context {
        const XSTATE_MAGIC: u32 = 0x4650_5853;
        const DIRECTION_TRAP_AND_RESUME_FLAGS: u64 = 1 << 10 | 1 << 8 | 1 << 16;

        let top = self.choose_stack(action, thread);
        let mut entry = self.context;
        if thread.is_some_and(|thread| thread.signal_stack.start == entry.stack.start) {
            // A fiber can return from the handler on another thread, which must not get this thread's signal stack.
            // The kernel ignores one that is too small.
            self.context.stack = AlternateStack::new(0, 0);
        }
        let signal = self.info.si_signo;
        let address = core::ptr::from_mut(self) as u64;
        // SAFETY: the frame runs from the return address below the context to the end of the vector state, whose
        // size follows a magic number at byte 464. The memory below `top` is free for it.
        let frame = unsafe {
            if action.has_flag(SA_RESTORER) {
                ((address - 8) as *mut usize).write(action.restorer);
            }
            top.map_or(address, |top| {
                let [magic, bytes] = ((entry.vector_state + 464) as *const [u32; 2]).read();
                let end = entry.vector_state + if magic == XSTATE_MAGIC { bytes.into() } else { 512 };
                let start = address - 8;
                let shift = top.wrapping_sub(end) & !63;
                libc::memmove(start.wrapping_add(shift) as *mut c_void, start as *const c_void, (end - start) as usize);
                (*(address.wrapping_add(shift) as *mut Context)).vector_state = entry.vector_state.wrapping_add(shift);
                address.wrapping_add(shift)
            })
        };
        let registers = &mut entry.registers;
        registers.rip = action.handler as u64;
        registers.rdi = signal as u64;
        registers.rsi = frame + core::mem::offset_of!(Self, info) as u64;
        registers.rdx = frame;
        registers.rsp = frame - 8;
        registers.rax = 0;
        registers.flags &= !DIRECTION_TRAP_AND_RESUME_FLAGS;
        // With no state to restore, the kernel gives the handler a fresh one.
        entry.vector_state = 0;
        entry.mask = handler_mask;
        entry
    }

    /// For arithmetic faults, illegal instructions and traps, `si_addr` is the instruction's address.
    pub fn translate_fault_address(&mut self, translated: u64, native: u64) {
        if matches!(self.info.si_signo, libc::SIGFPE | libc::SIGILL | libc::SIGTRAP | libc::SIGSYS) && self.is_fault() {
            // SAFETY: for these signals the address is the third word.
            let address = unsafe { &mut *(&raw mut self.info).cast::<u64>().add(2) };
            if *address == translated {
                *address = native;
            }
        }
    }

    /// Whether the kernel raised the signal, and no process sent it.
    pub fn is_fault(&self) -> bool {
        self.info.si_code > 0
    }
}
