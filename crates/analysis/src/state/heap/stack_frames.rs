//! Finds the frame that holds an address on a stack, and the position of one in thread-local storage.

use stridescope_symbols::SiteId;

use crate::{Anchor, Position};

/// A leaf function may use this much below its stack pointer.
const RED_ZONE_BYTES: i64 = 128;

/// Only the low 32 bits of stack pointers are known, so a longer distance is more likely to be to another stack.
const MAX_FRAME_BYTES: i64 = 1 << 28;

/// The low 32 bits of the address just below a frame, where a call puts its return address, and the frame's site.
pub type StackFrame = (u32, SiteId);

#[derive(Clone, Copy, Default)]
pub struct ThreadContext<'a> {
    pub thread_pointer: u64,
    /// The accessing function, whose site is unknown at its entry, and then the user's calls from the innermost.
    pub frames: &'a [StackFrame],
    /// The first thread's calls, if this is another thread.
    pub main_frames: &'a [StackFrame],
}

impl ThreadContext<'_> {
    pub fn find_frame(&self, address: u64) -> Option<Position> {
        let measure_offset = |slot: u32| i64::from((address as u32).wrapping_sub(slot) as i32) - 8;
        let (&(own_slot, own_site), callers) = self.frames.split_first()?;
        let is_above = |&&(slot, _): &&StackFrame| (0..MAX_FRAME_BYTES).contains(&measure_offset(slot));
        let caller =
            callers.iter().chain(self.main_frames).filter(is_above).min_by_key(|&&(slot, _)| measure_offset(slot));
        let own_offset = measure_offset(own_slot);
        let own = match own_site {
            SiteId::UNKNOWN => (-MAX_FRAME_BYTES..0)
                .contains(&own_offset)
                .then_some(Position { anchor: Anchor::OwnFrame(None), offset: own_offset + 8 }),
            _ => (-RED_ZONE_BYTES..MAX_FRAME_BYTES)
                .contains(&own_offset)
                .then_some(Position { anchor: Anchor::OwnFrame(Some(own_site.0)), offset: own_offset }),
        };
        let caller =
            caller.map(|&(slot, site)| Position { anchor: Anchor::Caller(site.0), offset: measure_offset(slot) });
        // The nearest frame below the address holds it.
        caller.into_iter().chain(own).min_by_key(|position| position.offset.abs())
    }

    pub fn find_thread_local(&self, address: u64) -> Option<Position> {
        let offset = address.wrapping_sub(self.thread_pointer) as i64;
        (offset < 0).then_some(Position { anchor: Anchor::ThreadPointer, offset })
    }
}
