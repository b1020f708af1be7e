//! A thread's general registers, in the layout of a signal context.

use core::ops::{Index, IndexMut};

use iced_x86::Register;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Registers {
    pub r8_to_r15: [u64; 8],
    pub rdi: u64,
    pub rsi: u64,
    pub rbp: u64,
    pub rbx: u64,
    pub rdx: u64,
    pub rax: u64,
    pub rcx: u64,
    pub rsp: u64,
    pub rip: u64,
    pub flags: u64,
}

const _: () = assert!(core::mem::offset_of!(Registers, flags) == libc::REG_EFL as usize * 8);

/// What a thread continues with when the agent is done.
#[derive(Clone, Copy)]
pub struct ProgramState {
    pub registers: Registers,
    pub signal_mask: u64,
}

pub const TRAP_FLAG: u64 = 1 << 8;

impl Registers {
    pub fn is_single_stepping(&self) -> bool {
        self.flags & TRAP_FLAG != 0
    }

    /// The number and arguments of the system call that is about to be made.
    pub fn get_system_call(&self) -> (i64, [u64; 4]) {
        (self.rax as i64, [self.rdi, self.rsi, self.rdx, self[Register::R10]])
    }

    fn get_word_index(register: Register) -> usize {
        use libc::{REG_RAX, REG_RBP, REG_RBX, REG_RCX, REG_RDI, REG_RDX, REG_RSI, REG_RSP};
        const LOW: [i32; 8] = [REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI];
        let number = register.number() % 16;
        LOW.get(number).map_or_else(|| number - 8, |&position| position as usize)
    }
}

impl Index<Register> for Registers {
    type Output = u64;

    fn index(&self, register: Register) -> &u64 {
        // SAFETY: the struct starts with 16 words, and the position is below 16.
        unsafe { &*core::ptr::from_ref(self).cast::<u64>().add(Self::get_word_index(register)) }
    }
}

impl IndexMut<Register> for Registers {
    fn index_mut(&mut self, register: Register) -> &mut u64 {
        // SAFETY: the struct starts with 16 words, and the position is below 16.
        unsafe { &mut *core::ptr::from_mut(self).cast::<u64>().add(Self::get_word_index(register)) }
    }
}
