//! Running totals that a process keeps in shared memory. They cost no messages, and survive a crash.
//!
//! A counter table is a slot whose `messages` ring only grows. Its records are updated in place, and each has cache
//! lines of its own.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::message::{Message, messages};

/// The ring's header word and a record's first seven make one cache line.
pub const CACHE_LINE_WORDS: usize = 8;

/// The environment variable that overrides every gang width.
pub const GANG_WIDTH_VARIABLE: &core::ffi::CStr = c"STRIDESCOPE_GANG_WIDTH";

messages! {
    /// One thread's calls of `ISPCInstrument` from one location. Tail: the file's name, then the note.
    LaneSite = 100 {
        /// The addresses of the two strings, and the region above the line.
        file,
        note,
        region_and_line,
        calls,
        /// All its masks, ored together.
        lanes_seen,
        all_off,
        active_lanes,
        /// The width that its first call suggested.
        first_width,
        /// A [`WidthSource`].
        width_source,
        /// Its first return address. In a counter table it is a [`crate::message::CodeAddress`].
        caller,
        thread,
        file_bytes,
        note_bytes,
    }

    /// A thread that has counters or regions. Its regions follow it in the counter table, the whole thread first. Tail:
    /// the [`crate::counters::Reading`] at its last change of region, then the latest one since.
    ThreadTotals = 101 {
        /// Identifies it within its process.
        id,
        thread,
        /// The innermost open region's `node`.
        top,
        /// A bit for each group of counters that could not be opened or read.
        lost_groups,
    }

    /// A region on one path of enclosing regions, in one thread. Tail: three readings: the inclusive
    /// and exclusive totals, and that at its outermost begin.
    RegionTotals = 102 {
        thread_id,
        /// Numbers a thread's records from 0.
        node,
        parent,
        /// 0 for the whole thread.
        region,
        calls,
        /// How many begins wait for their ends, and how often that has come down to none.
        open,
        closings,
        /// The ends that had no begin, and the begins that were ended with the region around them.
        stray_ends,
        missing_ends,
        /// Non-zero for a range that may end on any thread, and so has only an inclusive time.
        is_detached,
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WidthSource {
    /// The masks so far, which only give a lower bound.
    Masks,
    /// A function's entry with all lanes on.
    FullEntry,
    User,
}

impl LaneSite {
    pub fn get_line(&self) -> u32 {
        self.region_and_line as u32
    }

    pub fn get_width(&self) -> u32 {
        (self.first_width as u32).max(get_min_width(self.lanes_seen))
    }

    pub fn get_text_bytes(&self) -> usize {
        self.file_bytes.saturating_add(self.note_bytes) as usize
    }
}

/// The narrowest gang that has these lanes.
pub fn get_min_width(mask: u64) -> u32 {
    (u64::BITS - mask.leading_zeros()).next_power_of_two().max(4)
}
