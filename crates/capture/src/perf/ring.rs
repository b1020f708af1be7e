//! The ring into which the kernel writes an event's records.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Event, bindings};

const PAGE_BYTES: usize = 4096;
const MIN_BYTES: usize = 4 * PAGE_BYTES;

pub struct Ring {
    control: *mut bindings::perf_event_mmap_page,
    word_count: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for Ring {}

impl Ring {
    /// The ring is locked in memory, so it halves its size, a power of two, until the kernel allows it.
    pub fn new(event: &Event, bytes: usize) -> io::Result<Self> {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping changes no existing memory.
        let start = unsafe {
            libc::mmap(std::ptr::null_mut(), PAGE_BYTES + bytes, protection, libc::MAP_SHARED, event.as_raw_fd(), 0)
        };
        match start {
            libc::MAP_FAILED if bytes > MIN_BYTES => Self::new(event, bytes / 2),
            libc::MAP_FAILED => Err(io::Error::from_raw_os_error(libc::ENOMEM)),
            _ => Ok(Self { control: start.cast(), word_count: bytes / 8 }),
        }
    }

    /// The write position and the read position, in bytes.
    fn get_positions(&self) -> (&AtomicU64, &AtomicU64) {
        // SAFETY: the control page is mapped, and the kernel shares these two words atomically.
        unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*self.control).data_head),
                AtomicU64::from_ptr(&raw mut (*self.control).data_tail),
            )
        }
    }

    /// Calls `visit` with the type and body of each unread record. Returns the fewest free bytes that the ring had
    /// since the last call, which includes any time that this thread was descheduled here.
    pub fn drain_records(&mut self, mut visit: impl FnMut(u32, &[u64])) -> usize {
        let (head, tail) = self.get_positions();
        let mut record = Vec::new();
        let data = self.control.cast::<u64>().wrapping_add(PAGE_BYTES / 8);
        // SAFETY: the word is inside the ring, and the kernel does not overwrite it until the tail has passed it.
        let read_word = |position: u64| unsafe { data.add(position as usize & (self.word_count - 1)).read() };
        let mut position = tail.load(Relaxed) / 8;
        let end = head.load(Acquire) / 8;
        let mut max_used_bytes = 0;
        while position < end {
            let kind = read_word(position) as u32;
            let word_count = (read_word(position) >> 48 >> 3).max(1);
            record.clear();
            record.extend((position + 1..position + word_count).map(read_word));
            visit(kind, &record);
            tail.store(8 * (position + word_count), Release);
            max_used_bytes = max_used_bytes.max(head.load(Acquire) - 8 * position);
            position += word_count;
        }
        (8 * self.word_count).saturating_sub(max_used_bytes as usize)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        // SAFETY: this was the only user of the mapping.
        unsafe { libc::munmap(self.control.cast(), PAGE_BYTES + 8 * self.word_count) };
    }
}
