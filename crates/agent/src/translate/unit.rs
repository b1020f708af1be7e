//! The unit of validation: a range of original code, and its checksum.

use core::arch::x86_64::_mm_crc32_u64;
use core::ops::Range;

use stridescope_x86::liveness::CodeSource;

use super::window::CodeWindow;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Unit {
    /// Aligned words never reach into another page.
    pub start: u64,
    pub word_count: u32,
    /// Of the words from the last to the first. It starts from the address, so it also identifies the unit.
    pub checksum: u32,
    pub may_be_unloaded: bool,
}

pub fn is_supported() -> bool {
    const SSE4_2: u32 = 1 << 20;
    core::arch::x86_64::__cpuid(1).ecx & SSE4_2 != 0
}

impl Unit {
    /// Whether it takes no longer to compare than to check its epoch.
    pub fn is_short(&self) -> bool {
        self.word_count <= 4
    }

    /// `range` lies in `window`.
    pub fn new(window: &CodeWindow, range: &Range<u64>, may_be_unloaded: bool) -> Self {
        let start = range.start & !7;
        let words = window.get_code(start)[..(range.end.next_multiple_of(8) - start) as usize].as_chunks().0;
        // SAFETY: no translator is created unless `is_supported`.
        let add_word = |checksum, word: &[u8; 8]| unsafe { _mm_crc32_u64(checksum, u64::from_ne_bytes(*word)) };
        let checksum = words.iter().rev().fold(u64::from(start as u32), add_word) as u32;
        Self { start, word_count: words.len() as u32, checksum, may_be_unloaded }
    }
}
