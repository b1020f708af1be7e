//! The static thread-local storage of a thread, which x86-64 places directly below the thread pointer.

use core::ffi::{c_int, c_void};
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// The first call takes the loader's lock. It comes from the main thread, at start-up.
pub fn get_static_range(thread_pointer: u64) -> Range<u64> {
    /// Adds the size of a module's TLS segment, with the most padding that it can need.
    unsafe extern "C" fn add_segment(module: *mut libc::dl_phdr_info, _: usize, total_bytes: *mut c_void) -> c_int {
        // SAFETY: the loader passes a module with `dlpi_phnum` headers, and `total_bytes` is the caller's `u64`.
        unsafe {
            let headers = core::slice::from_raw_parts((*module).dlpi_phdr, (*module).dlpi_phnum.into());
            let segment = headers.iter().find(|header| header.p_type == libc::PT_TLS);
            *total_bytes.cast::<u64>() += segment.map_or(0, |segment| segment.p_memsz + segment.p_align);
        }
        0
    }
    static STATIC_BYTES: AtomicU64 = AtomicU64::new(0);

    let mut total_bytes = STATIC_BYTES.load(Relaxed);
    if total_bytes == 0 {
        // SAFETY: the callback has the signature that the loader expects.
        unsafe { libc::dl_iterate_phdr(Some(add_segment), (&raw mut total_bytes).cast()) };
        STATIC_BYTES.store(total_bytes, Relaxed);
    }
    thread_pointer.saturating_sub(total_bytes)..thread_pointer
}
