//! Lets AddressSanitizer start. As a shared library, it ends the program unless it is the first that
//! `dl_iterate_phdr` lists. Its `malloc` still gets every call, through the agent's.

use core::ffi::c_int;

use libc::dl_phdr_info;

use super::real::{self, ObjectCallback, Pointer};

unsafe extern "C" {
    /// The linker defines it at this library's first byte.
    safe static __ehdr_start: u8;
}

struct Iteration {
    callback: ObjectCallback,
    data: Pointer,
    /// Whether this pass lists only the agent, or all else.
    is_own_pass: bool,
}

/// Lists the agent last, which leaves all other objects at the positions that they have without the agent.
#[unsafe(no_mangle)]
unsafe extern "C" fn dl_iterate_phdr(callback: ObjectCallback, data: Pointer) -> c_int {
    unsafe extern "C" fn visit_object(entry: *mut dl_phdr_info, entry_bytes: usize, iteration: Pointer) -> c_int {
        // SAFETY: the loader passes an entry, and the `Iteration` below. The rest is the program's own call.
        unsafe {
            let iteration = &*iteration.cast::<Iteration>();
            let is_own = (*entry).dlpi_addr == &raw const __ehdr_start as u64;
            if is_own == iteration.is_own_pass { (iteration.callback)(entry, entry_bytes, iteration.data) } else { 0 }
        }
    }
    // Two passes, as unwinders rely on the loader's lock being held in their callback.
    let run_pass = |is_own_pass| {
        let mut iteration = Iteration { callback, data, is_own_pass };
        // SAFETY: this is the program's own call.
        unsafe { real::dl_iterate_phdr(visit_object, (&raw mut iteration).cast()) }
    };
    match run_pass(false) {
        0 => run_pass(true),
        result => result,
    }
}
