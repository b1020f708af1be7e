//! Interposes a function of any signature, even a variadic one.

use core::arch::naked_asm;

use super::real::Pointer;
use super::runtime_function::RuntimeFunction;
use crate::recovery;

/// The most words that are passed on from the caller's stack.
const MAX_STACK_WORDS: usize = 24;

pub struct Hook {
    pub entry: RuntimeFunction,
    /// Makes the call with [`Call::forward_call`], or does not, and then the real function is jumped to.
    pub handler: fn(&mut Call),
}

/// The top of the stack inside a hook. The caller's other arguments follow it.
#[repr(C)]
pub struct Call {
    registers: [u64; 6],
    rax: u64,
    /// Null once the call has been made.
    pub real: Pointer,
    vectors: [u64; 16],
    stack: *const u64,
    pub return_address: u64,
}

impl Call {
    /// # Safety
    /// The function has this many arguments, all of them integers or pointers.
    pub unsafe fn get_argument(&self, index: usize) -> u64 {
        // SAFETY: those past the registers are on the caller's stack.
        self.registers
            .get(index)
            .copied()
            .unwrap_or_else(|| unsafe { self.stack.add(index - self.registers.len()).read() })
    }

    pub fn replace_first_argument(&mut self, value: u64) {
        self.registers[0] = value;
    }

    pub fn can_forward(&self, arguments: usize) -> bool {
        arguments <= self.registers.len() + MAX_STACK_WORDS
    }

    /// # Safety
    /// The function has at most this many arguments, all of them integers or pointers.
    pub unsafe fn forward_call(&mut self, arguments: usize) -> u64 {
        #[repr(C)]
        struct Stack([u64; MAX_STACK_WORDS]);
        let [a, b, c, d, e, f] = self.registers;
        // SAFETY: a large structure is passed on the stack, just where further words would be.
        unsafe {
            let stack =
                Stack(core::array::from_fn(|word| if 6 + word < arguments { self.get_argument(6 + word) } else { 0 }));
            let real: unsafe extern "C" fn(u64, u64, u64, u64, u64, u64, Stack, ...) -> u64 =
                core::mem::transmute(core::mem::take(&mut self.real));
            self.rax = real(a, b, c, d, e, f, stack);
        }
        self.rax
    }
}

extern "C" fn enter_hook(call: &mut Call, hook: &'static Hook) {
    call.real = hook.entry.resolve_function(call.return_address);
    if call.real.is_null() {
        // The program found the symbol by a weak reference, and only because of us.
        call.rax = 0;
    } else {
        // After a failure, a call that was not forwarded yet still goes to the real function.
        recovery::catch_failure(|| (hook.handler)(call));
    }
}

const _: () = assert!(size_of::<Call>() == 208);

/// Gets the hook in `r11`.
#[unsafe(naked)]
pub unsafe extern "C" fn run_trampoline() {
    naked_asm!(
        ".cfi_startproc",
        "sub rsp, 200",
        ".cfi_adjust_cfa_offset 200",
        ".set .Lslot, 0",
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
        "mov [rsp + .Lslot], \\register",
        ".set .Lslot, .Lslot + 8",
        ".endr",
        ".irp number, 0, 1, 2, 3, 4, 5, 6, 7",
        "movaps [rsp + 64 + 16 * \\number], xmm\\number",
        ".endr",
        "lea rax, [rsp + 208]",
        "mov [rsp + 192], rax",
        "mov rdi, rsp",
        "mov rsi, r11",
        "call {enter}",
        ".set .Lslot, 0",
        ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax, r11",
        "mov \\register, [rsp + .Lslot]",
        ".set .Lslot, .Lslot + 8",
        ".endr",
        ".irp number, 0, 1, 2, 3, 4, 5, 6, 7",
        "movaps xmm\\number, [rsp + 64 + 16 * \\number]",
        ".endr",
        "add rsp, 200",
        ".cfi_adjust_cfa_offset -200",
        "test r11, r11",
        "jz 2f",
        "jmp r11",
        "2: ret",
        ".cfi_endproc",
        enter = sym enter_hook,
    );
}

/// Exports each name as a hook with the handler after it.
macro_rules! hooks {
    ($($($name:ident)+ => $handler:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            use $crate::interpose::hook::{Hook, run_trampoline};
            static HOOK: Hook = Hook { entry: $crate::interpose::runtime_function::RuntimeFunction::new(concat!(stringify!($name), "\0")), handler: $handler };
            core::arch::naked_asm!(".cfi_startproc", "lea r11, [rip + {}]", "jmp {}", ".cfi_endproc", sym HOOK, sym run_trampoline);
        }
    )+)*};
}
pub(super) use hooks;
