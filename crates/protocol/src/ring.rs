//! A queue of messages in shared memory, with one writer and one reader.
//!
//! ```text
//! | kind: u32, words: u32 | body ... | kind, words | body ... | PADDING, words | unused |
//! ```
//!
//! A message never wraps, so that translated code can fill it through a plain pointer.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const PADDING: u32 = 0;

#[repr(C)]
pub struct Ring<const WORDS: usize> {
    written: Position,
    read: Position,
    /// 1 more than the read position at which the writer last stopped waiting.
    stalled: Position,
    words: UnsafeCell<[u64; WORDS]>,
}

/// A count of words since the start, alone on its cache line.
#[repr(C, align(64))]
struct Position(AtomicU64);

/// The content of a ring or message is invalid: the program has overwritten it.
#[derive(Debug)]
pub struct CorruptData;

impl<const WORDS: usize> Ring<WORDS> {
    /// Reserves space for a body of up to `words`, or `None` if the ring is too full.
    ///
    /// # Safety
    /// The caller is the only writer.
    pub unsafe fn reserve(&self, words: usize) -> Option<*mut u64> {
        let until_end = WORDS - self.get_write_position() as usize % WORDS;
        let padding = if words < until_end { 0 } else { until_end };
        if self.count_unread_words() + padding + 1 + words > WORDS {
            return None;
        }
        if padding > 0 {
            // SAFETY: the caller is the writer, and the check above found these words free.
            unsafe { self.commit(PADDING, padding - 1) };
        }
        Some(self.get_word_pointer(self.get_write_position()).wrapping_add(1))
    }

    /// Publishes the first `words` of the reserved body.
    ///
    /// # Safety
    /// The caller is the only writer, and has reserved at least `words`.
    pub unsafe fn commit(&self, kind: u32, words: usize) {
        let start = self.get_write_position();
        // SAFETY: `reserve` kept this word free for the header.
        unsafe { self.get_word_pointer(start).write(u64::from(kind) | (words as u64) << 32) };
        self.written.0.store(start + 1 + words as u64, Release);
    }

    /// Like [`Ring::reserve`], for a ring that never wraps.
    ///
    /// # Safety
    /// The caller is the only writer.
    pub unsafe fn reserve_without_wrap(&self, words: usize) -> Option<*mut u64> {
        (self.get_write_position() as usize + words < WORDS)
            .then(|| self.get_word_pointer(self.get_write_position()).wrapping_add(1))
    }

    /// Calls `visit` with a copy of each message of a ring that never wraps, whose writer may be changing them.
    pub fn for_each_record(&self, mut visit: impl FnMut(u32, &[u64])) {
        // SAFETY: `get_word_pointer` stays inside the ring, and an aligned word is read whole.
        let read = |position| unsafe { self.get_word_pointer(position).read_volatile() };
        let mut start = 0;
        let end = self.get_write_position().min(WORDS as u64);
        let mut body = alloc::vec::Vec::new();
        while start < end {
            let kind = read(start) as u32;
            let next = start + 1 + (read(start) >> 32);
            body.clear();
            body.extend((start + 1..next.min(end)).map(read));
            visit(kind, &body);
            start = next;
        }
    }

    pub fn get_write_position(&self) -> u64 {
        self.written.0.load(Acquire)
    }

    /// How many words wait for the reader.
    pub fn count_unread_words(&self) -> usize {
        self.get_write_position().wrapping_sub(self.read.0.load(Acquire)) as usize
    }

    pub fn get_read_position(&self) -> u64 {
        self.read.0.load(Acquire)
    }

    /// Makes the writer skip further waits until the read position changes.
    pub fn mark_stalled(&self) {
        self.stalled.0.store(self.get_read_position() + 1, Relaxed);
    }

    pub fn is_marked_stalled(&self) -> bool {
        self.stalled.0.load(Relaxed) == self.get_read_position() + 1
    }

    pub fn has_unread_before(&self, end: u64) -> bool {
        self.read.0.load(Relaxed) < end
    }

    pub fn is_filling_up(&self) -> bool {
        self.count_unread_words() > WORDS / 5
    }

    /// Calls `visit` with the kind and body of each message written before position `end`, until it returns false. That
    /// message stays in the ring.
    ///
    /// # Safety
    /// The caller is the only reader.
    pub unsafe fn read_until(&self, end: u64, mut visit: impl FnMut(u32, &[u64]) -> bool) -> Result<(), CorruptData> {
        let mut start = self.read.0.load(Relaxed);
        if end.saturating_sub(start) > WORDS as u64 {
            return Err(CorruptData);
        }
        while start < end {
            // SAFETY: `get_word_pointer` stays inside the ring, and the writer has published this word.
            let header = unsafe { self.get_word_pointer(start).read() };
            let kind = header as u32;
            let words = header >> 32;
            if words >= (end - start).min(WORDS as u64 - start % WORDS as u64) {
                return Err(CorruptData);
            }
            // SAFETY: the body is inside the ring, and the writer leaves it until `read` has moved.
            let body = unsafe { core::slice::from_raw_parts(self.get_word_pointer(start).add(1), words as usize) };
            if kind != PADDING && !visit(kind, body) {
                break;
            }
            start += 1 + words;
            self.read.0.store(start, Release);
        }
        Ok(())
    }

    /// Skips whatever has been written.
    pub fn discard_unread(&self) {
        self.read.0.store(self.get_write_position(), Release);
    }

    /// Empties a ring that has no writer.
    pub fn reset(&self) {
        self.written.0.store(0, Release);
        self.read.0.store(0, Release);
        self.stalled.0.store(0, Release);
    }

    fn get_word_pointer(&self, position: u64) -> *mut u64 {
        self.words.get().cast::<u64>().wrapping_add(position as usize % WORDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use alloc::vec::Vec;

    fn create_ring() -> Ring<16> {
        Ring {
            written: Position(AtomicU64::new(0)),
            read: Position(AtomicU64::new(0)),
            stalled: Position(AtomicU64::new(0)),
            words: UnsafeCell::new([0; 16]),
        }
    }

    fn send_message(ring: &Ring<16>, body: &[u64]) -> bool {
        // SAFETY: the test is the only writer, and writes what it reserved.
        unsafe {
            let Some(reservation) = ring.reserve(body.len()) else { return false };
            reservation.copy_from(body.as_ptr(), body.len());
            ring.commit(7, body.len());
        }
        true
    }

    fn receive_messages(ring: &Ring<16>) -> Result<Vec<Vec<u64>>, CorruptData> {
        let mut bodies = Vec::new();
        let visit = |_, body: &[u64]| {
            bodies.push(body.to_vec());
            true
        };
        // SAFETY: the test is the only reader.
        unsafe { ring.read_until(ring.get_write_position(), visit) }.map(|()| bodies)
    }

    #[test]
    fn messages_of_every_length_survive_the_wrap() {
        let ring = create_ring();
        for round in 0..200 {
            let body: Vec<u64> = (round..round + round % 7).collect();
            assert!(send_message(&ring, &body));
            assert_eq!(receive_messages(&ring).unwrap(), [body]);
        }
    }

    #[test]
    fn a_full_ring_rejects_a_message_and_keeps_its_content() {
        let ring = create_ring();
        assert!(send_message(&ring, &[1; 7]) && send_message(&ring, &[2; 7]));
        assert!(!send_message(&ring, &[]));
        assert_eq!(receive_messages(&ring).unwrap(), [[1; 7], [2; 7]]);
    }

    #[test]
    fn an_overwritten_length_is_rejected() {
        let ring = create_ring();
        send_message(&ring, &[1, 2]);
        // SAFETY: the word is inside the ring and nothing else uses it.
        unsafe { ring.get_word_pointer(0).write(u64::MAX) };
        assert!(receive_messages(&ring).is_err());
    }
}
