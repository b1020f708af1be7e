//! Memory at a fixed address that is mapped only as far as it is used. A reservation of the whole range would count
//! towards `ulimit -v`, and `mlockall` would make it resident.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::sys;

const GROWTH_BYTES: u64 = 128 << 10;

pub struct GrowableMapping {
    pub start: u64,
    end: AtomicU64,
    protection: i32,
}

impl GrowableMapping {
    /// Returns `None` if the address is taken, or memory is denied.
    pub fn new(start: u64, initial_bytes: u64, protection: i32) -> Option<Self> {
        let region = Self { start, end: AtomicU64::new(start), protection };
        region.grow_to(start + initial_bytes).then_some(region)
    }

    pub fn get_end(&self) -> u64 {
        self.end.load(Relaxed)
    }

    /// Only one thread calls this at a time.
    pub fn grow_to(&self, address: u64) -> bool {
        let old_end = self.get_end();
        let new_end = address.next_multiple_of(GROWTH_BYTES);
        if new_end > old_end && sys::map_at(old_end, (new_end - old_end) as usize, self.protection).is_some() {
            self.end.store(new_end, Relaxed);
        }
        address <= self.get_end()
    }

    /// # Safety
    /// Nothing uses the region any more.
    pub unsafe fn unmap(&self) {
        // SAFETY: the caller no longer uses it.
        unsafe { sys::unmap_memory(self.start, (self.get_end() - self.start) as usize) };
    }
}
