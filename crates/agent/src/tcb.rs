//! Per-thread words at fixed offsets from `fs`, for translated code and the context switch.
//!
//! They live in `tcbhead_t.__glibc_unused2`, 512 bytes that glibc keeps for their size alone. Ordinary thread-local
//! storage would make glibc allocate a larger table for each new thread, and so shift the program's heap. A thread uses
//! the words only after [`claim_words`] has found them free.

use core::sync::atomic::{AtomicPtr, AtomicU64};

use crate::registers::Registers;
use crate::{Thread, ThreadLocals};

const START: usize = 0x80;
const BYTES: usize = 512;

/// Its address marks the words as this library's.
static OWNER: u8 = 0;

#[repr(C)]
pub struct Tcb {
    owner: u64,
    /// Null in a thread that is not tracked. It can be stale: see [`Thread::get_current`].
    pub thread: *mut Thread,
    /// The same for interposers. Another thread clears it when the process detaches, unlike `own_locals`.
    pub locals: AtomicPtr<ThreadLocals>,
    pub own_locals: *const ThreadLocals,
    /// The stack pointer that a panic returns to, or 0.
    pub recovery_point: u64,
    /// Translated code exits when its cursor reaches this. Other threads zero it to make it exit.
    pub limit: AtomicU64,
    /// Where an indirect branch is going.
    pub target: u64,
    /// The code epoch at the start of a validation.
    pub saved_epoch: u64,
    /// The program's values of the registers that translated code has borrowed, by number.
    pub spills: [u64; 16],
    /// The offset in the code cache of the stub that was taken, or 0 for the clean call.
    pub exit: u64,
    /// The address of the switch, which the code cache is too far from to jump to directly.
    pub switch: u64,
    pub stack_top: u64,
    pub vector_state: u64,
    pub signal_mask: u64,
    pub registers: Registers,
}

const _: () = assert!(size_of::<Tcb>() <= BYTES);

/// The offset from `fs` of a field of [`Tcb`].
macro_rules! offset {
    ($field:ident) => {
        $crate::tcb::get_fs_offset(core::mem::offset_of!($crate::tcb::Tcb, $field))
    };
}
pub(super) use offset;

pub const fn get_fs_offset(offset: usize) -> usize {
    START + offset
}

pub fn get_thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the x86-64 ABI keeps the thread pointer at `fs:0`.
    unsafe { core::arch::asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags)) };
    pointer
}

#[inline(always)]
pub fn is_claimed() -> bool {
    let owner: u64;
    // SAFETY: the word is inside glibc's TCB.
    unsafe {
        core::arch::asm!("mov {}, fs:{}", out(reg) owner, const START, options(nostack, readonly, preserves_flags))
    };
    owner == &raw const OWNER as u64
}

/// Returns false if another library, or a later glibc, uses the words.
#[inline]
pub fn claim_words() -> bool {
    #[cold]
    fn claim_if_free() -> bool {
        // SAFETY: the words are inside this thread's own TCB, and are written only if nobody has used them.
        unsafe {
            if (0..BYTES / 8).all(|index| get_current().cast::<u64>().add(index).read_volatile() == 0) {
                (*get_current()).owner = &raw const OWNER as u64;
            }
        }
        is_claimed()
    }
    is_claimed() || claim_if_free()
}

pub fn get_current() -> *mut Tcb {
    (get_thread_pointer() + START as u64) as *mut Tcb
}
