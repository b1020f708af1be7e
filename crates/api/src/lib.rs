//! The static library that users link. It works without stridescope, and finds the preloaded agent if there is one.
#![no_std]

extern crate alloc;

#[cfg(panic = "abort")]
mod abort;
mod lanes;
mod regions;

use core::alloc::{GlobalAlloc, Layout};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::services::{SYMBOL, Services};
use stridescope_protocol::session::SESSION_VARIABLE;

/// Dangling until the agent has been looked for, and null if there is none.
static SERVICES: AtomicPtr<Services> = AtomicPtr::new(core::ptr::dangling_mut());

#[inline]
fn get_services() -> Option<&'static Services> {
    #[cold]
    fn find_services() -> *mut Services {
        // SAFETY: the names are terminated. The variable comes first, as a failed `dlsym` sets `dlerror`.
        let found = unsafe {
            let is_profiled = !libc::getenv(SESSION_VARIABLE.as_ptr()).is_null();
            if is_profiled { libc::dlsym(libc::RTLD_DEFAULT, SYMBOL.as_ptr()).cast() } else { core::ptr::null_mut() }
        };
        SERVICES.store(found, Relaxed);
        found
    }
    let known = SERVICES.load(Relaxed);
    // SAFETY: it is null or the agent's table, and the agent is never unloaded.
    unsafe { if known == core::ptr::dangling_mut() { find_services() } else { known }.as_ref() }
}

struct Malloc;

#[global_allocator]
static ALLOCATOR: Malloc = Malloc;

// SAFETY: `posix_memalign` gives blocks of the size and alignment that are asked for.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut block = core::ptr::null_mut();
        // SAFETY: the alignment is a power of two, and at least a word.
        unsafe { libc::posix_memalign(&mut block, layout.align().max(8), layout.size()) };
        block.cast()
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block came from `alloc`.
        unsafe { libc::free(block.cast()) }
    }
}
