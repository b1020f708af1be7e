//! `mmap` and related functions, which make arrays too. Translated code notices for itself when they replace it, but
//! not when `mprotect` changes only what the program may do with it.

use core::ffi::c_int;
use core::ops::Range;

use stridescope_protocol::message::HeapChange;

use super::allocation::track_allocation;
use super::allocation_sampler;
use super::real::{self, Pointer};
use crate::Process;
use crate::clean_call::make_clean_call;

/// Mappings share one entry of the sampler, as their callers' return addresses are not available.
static MAPPING_CALLER: u64 = 0;

fn with_process(mut work: impl FnMut(&Process)) {
    make_clean_call(|_| Process::get_current().into_iter().for_each(&mut work));
}

fn get_range(start: u64, bytes: usize) -> Range<u64> {
    start..start.saturating_add(bytes as u64)
}

fn emit_unmap(start: Pointer, bytes: usize) {
    let start = start as u64;
    if allocation_sampler::contains_block(start) {
        with_process(|process| {
            allocation_sampler::remove_block(start);
            process.emit_heap_change(HeapChange::Unmapped, get_range(start, bytes), 0, &[]);
        });
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap(
    start: Pointer,
    bytes: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> Pointer {
    // SAFETY: this is the program's own call.
    track_allocation(&MAPPING_CALLER, bytes, || unsafe { real::mmap(start, bytes, protection, flags, file, offset) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mmap64(
    start: Pointer,
    bytes: usize,
    protection: c_int,
    flags: c_int,
    file: c_int,
    offset: i64,
) -> Pointer {
    // SAFETY: on x86-64 the two are one function.
    unsafe { mmap(start, bytes, protection, flags, file, offset) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(
    start: Pointer,
    bytes: usize,
    new_bytes: usize,
    flags: c_int,
    new_start: Pointer,
) -> Pointer {
    emit_unmap(start, bytes);
    // SAFETY: this is the program's own call.
    track_allocation(&MAPPING_CALLER, new_bytes, || unsafe { real::mremap(start, bytes, new_bytes, flags, new_start) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: Pointer, bytes: usize) -> c_int {
    emit_unmap(start, bytes);
    // SAFETY: this is the program's own call.
    unsafe { real::munmap(start, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mprotect(start: Pointer, bytes: usize, protection: c_int) -> c_int {
    // SAFETY: this is the program's own call.
    let result = unsafe { real::mprotect(start, bytes, protection) };
    let range = get_range(start as u64, bytes);
    if result == 0 && Process::get_inherited().is_some_and(|process| process.modules.overlaps(&range)) {
        with_process(|process| process.record_protection(&range, protection));
    }
    result
}
