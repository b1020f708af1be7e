//! A private copy of the code around an address. The translator decodes and checksums the same bytes, and takes
//! no fault, whatever other threads do to the original.

use alloc::vec::Vec;
use core::ops::Range;

use stridescope_x86::liveness::CodeSource;

use crate::sys::{self, PAGE_BYTES};

/// How far before its page a window starts, and the longest loop that is validated as one unit.
pub const MAX_UNIT_BYTES: u64 = 512;

#[derive(Default)]
pub struct CodeWindow {
    start: u64,
    bytes: Vec<u8>,
}

impl CodeWindow {
    /// Copies the end of the page before `page`, that page and the next, as far as they are readable and in `code`.
    pub fn load_page(&mut self, page: u64, code: &Range<u64>) {
        let end = (page + 2 * PAGE_BYTES).min(code.end);
        for start in [page.saturating_sub(MAX_UNIT_BYTES).max(code.start), page] {
            self.start = start;
            self.bytes.resize(end.saturating_sub(start) as usize, 0);
            let length = sys::read_memory(start, &mut self.bytes);
            self.bytes.truncate(length);
            if length > 0 {
                break;
            }
        }
    }

    pub fn get_range(&self) -> Range<u64> {
        self.start..self.start + self.bytes.len() as u64
    }

    pub fn truncate(&mut self, end: u64) {
        self.bytes.truncate(end.saturating_sub(self.start) as usize);
    }
}

impl CodeSource for CodeWindow {
    fn get_code(&self, address: u64) -> &[u8] {
        self.bytes.get(address.wrapping_sub(self.start) as usize..).unwrap_or_default()
    }

    fn read_code(&self, address: u64, buffer: &mut [u8]) -> usize {
        sys::read_memory(address, buffer)
    }
}
