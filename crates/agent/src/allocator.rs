//! The agent's own allocator. Using the program's would change the layout of its heap.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::lock::Lock;
use crate::sys;

/// Larger allocations get a mapping of their own.
const MAX_SMALL_BYTES: usize = 1 << 15;
const ARENA_BYTES: usize = 256 << 10;

/// A free list for each power of two, refilled from the current arena.
struct Pool {
    free: [*mut u8; MAX_SMALL_BYTES.ilog2() as usize + 1],
    next: usize,
    end: usize,
}

const EMPTY: Pool = Pool { free: [null_mut(); _], next: 0, end: 0 };

static POOL: Lock<Pool> = Lock::new(EMPTY);

static IS_OUT_OF_MEMORY: AtomicBool = AtomicBool::new(false);

struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;

/// Starts from scratch in a forked child, since another thread may have been inside the pool.
///
/// # Safety
/// This is the only thread.
pub unsafe fn reset_after_fork() {
    // SAFETY: there is one thread, and the value is replaced next.
    unsafe { POOL.release_after_fork() };
    POOL.with_locked(|pool| *pool = EMPTY);
}

/// Whether memory was ever denied, as by `ulimit -v`. Work that needs more is then left undone.
pub fn is_out_of_memory() -> bool {
    IS_OUT_OF_MEMORY.load(Relaxed)
}

/// A failed allocation panics, which stops the recording.
fn map_memory(bytes: usize) -> Option<NonNull<u8>> {
    let memory = sys::map_data(bytes);
    IS_OUT_OF_MEMORY.fetch_or(memory.is_none(), Relaxed);
    memory
}

fn get_rounded_bytes(layout: Layout) -> usize {
    layout.size().max(layout.align()).max(16).next_power_of_two()
}

// SAFETY: a block is handed out once until it is freed, is as large as asked, and is aligned to its size or to 64
// bytes, which covers every type that the agent allocates.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let bytes = get_rounded_bytes(layout);
        if bytes > MAX_SMALL_BYTES {
            return map_memory(layout.size()).map_or(null_mut(), NonNull::as_ptr);
        }
        POOL.with_locked(|pool| {
            let list = &mut pool.free[bytes.ilog2() as usize];
            if !list.is_null() {
                // SAFETY: a free block's first word points to the next one.
                return core::mem::replace(list, unsafe { list.cast::<*mut u8>().read() });
            }
            let mut start = pool.next.next_multiple_of(bytes.min(64));
            if start + bytes > pool.end {
                let Some(arena) = map_memory(ARENA_BYTES) else { return null_mut() };
                start = arena.as_ptr() as usize;
                pool.end = start + ARENA_BYTES;
            }
            pool.next = start + bytes;
            start as *mut u8
        })
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let bytes = get_rounded_bytes(layout);
        if bytes > MAX_SMALL_BYTES {
            // SAFETY: the block is a mapping of its own, which the caller no longer uses.
            return unsafe { sys::unmap_memory(block as u64, layout.size()) };
        }
        POOL.with_locked(|pool| {
            let next = core::mem::replace(&mut pool.free[bytes.ilog2() as usize], block);
            // SAFETY: the block is free, aligned and at least a word long.
            unsafe { block.cast::<*mut u8>().write(next) };
        });
    }
}
