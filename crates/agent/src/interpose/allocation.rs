//! `malloc` and related functions, so that arrays can be named by the line that allocated them.

use core::arch::naked_asm;
use core::ffi::c_int;

use stridescope_protocol::message::HeapChange;

use super::allocation_sampler;
use super::real::{self, Pointer};
use crate::clean_call::make_clean_call;
use crate::{Process, ThreadLocals};

/// Exports a function that passes the address of its return address, in the given register, to `$body`.
macro_rules! with_caller {
    ($($name:ident($($type:ty),*) -> $result:ty, $register:literal => $body:ident;)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name($(_: $type),*) -> $result {
            naked_asm!(".cfi_startproc", concat!("mov ", $register, ", rsp"), "jmp {}", ".cfi_endproc", sym $body);
        }
    )*};
}

with_caller! {
    malloc(usize) -> Pointer, "rsi" => on_malloc;
    valloc(usize) -> Pointer, "rsi" => on_valloc;
    calloc(usize, usize) -> Pointer, "rdx" => on_calloc;
    realloc(Pointer, usize) -> Pointer, "rdx" => on_realloc;
    memalign(usize, usize) -> Pointer, "rdx" => on_memalign;
    aligned_alloc(usize, usize) -> Pointer, "rdx" => on_aligned_alloc;
    posix_memalign(*mut Pointer, usize, usize) -> c_int, "rcx" => on_posix_memalign;
}

/// Calls `allocate`, and emits its block if the sampler wants it.
#[inline(always)]
pub fn track_allocation(caller: &u64, bytes: usize, allocate: impl FnOnce() -> Pointer) -> Pointer {
    #[cold]
    #[inline(never)]
    fn allocate_and_emit(change: HeapChange, bytes: usize, allocate: impl FnOnce() -> Pointer) -> Pointer {
        let block = allocate();
        if !block.is_null() && block != libc::MAP_FAILED {
            emit_allocation(change, block as u64, bytes);
        }
        block
    }
    match ThreadLocals::get_current().and_then(|locals| locals.allocations.sample_allocation(caller, bytes)) {
        None => allocate(),
        Some(change) => allocate_and_emit(change, bytes, allocate),
    }
}

fn emit_allocation(change: HeapChange, block: u64, bytes: usize) {
    make_clean_call(|caller| {
        let Some((thread, registers)) = caller else { return };
        let frames = thread.unwinder.unwind_stack(thread.process, registers, &thread.stack);
        if thread.process.emit_heap_change(change, block..block + bytes as u64, 0, frames).is_some() {
            allocation_sampler::insert_block(block);
        }
    });
}

/// Emits a block's end. That comes first, as another thread may get the block immediately.
#[cold]
#[inline(never)]
fn emit_free(block: Pointer) {
    let block = block as u64;
    make_clean_call(|caller| {
        if let Some(process) = caller.map(|(thread, _)| thread.process).or_else(Process::get_current) {
            allocation_sampler::remove_block(block);
            process.emit_heap_change(HeapChange::Freed, block..block, 0, &[]);
        }
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: Pointer) {
    if allocation_sampler::contains_block(block as u64) {
        emit_free(block);
    }
    // SAFETY: this is the program's own call.
    unsafe { real::free(block) }
}

unsafe extern "C" fn on_malloc(bytes: usize, caller: &u64) -> Pointer {
    // SAFETY: this is the program's own call.
    track_allocation(caller, bytes, move || unsafe { real::malloc(bytes) })
}

unsafe extern "C" fn on_valloc(bytes: usize, caller: &u64) -> Pointer {
    // SAFETY: this is the program's own call.
    track_allocation(caller, bytes, move || unsafe { real::valloc(bytes) })
}

unsafe extern "C" fn on_calloc(count: usize, bytes: usize, caller: &u64) -> Pointer {
    // SAFETY: this is the program's own call.
    track_allocation(caller, count.wrapping_mul(bytes), move || unsafe { real::calloc(count, bytes) })
}

unsafe extern "C" fn on_realloc(block: Pointer, bytes: usize, caller: &u64) -> Pointer {
    if allocation_sampler::contains_block(block as u64) {
        emit_free(block);
    }
    // SAFETY: this is the program's own call.
    track_allocation(caller, bytes, move || unsafe { real::realloc(block, bytes) })
}

unsafe extern "C" fn on_memalign(alignment: usize, bytes: usize, caller: &u64) -> Pointer {
    // SAFETY: this is the program's own call.
    track_allocation(caller, bytes, move || unsafe { real::memalign(alignment, bytes) })
}

unsafe extern "C" fn on_aligned_alloc(alignment: usize, bytes: usize, caller: &u64) -> Pointer {
    // SAFETY: this is the program's own call.
    track_allocation(caller, bytes, move || unsafe { real::aligned_alloc(alignment, bytes) })
}

unsafe extern "C" fn on_posix_memalign(block: *mut Pointer, alignment: usize, bytes: usize, caller: &u64) -> c_int {
    let mut error = 0;
    // SAFETY: this is the program's own call, which on success has written `block`.
    track_allocation(caller, bytes, || unsafe {
        error = real::posix_memalign(block, alignment, bytes);
        if error == 0 { block.read() } else { core::ptr::null_mut() }
    });
    error
}
