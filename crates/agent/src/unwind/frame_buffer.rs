//! Holds the frames of one stack, and omits the middle of one that is too deep.

use stridescope_protocol::message::{CodeAddress, Frame};

/// This many of the innermost frames are always kept.
const INNER_FRAME_COUNT: usize = 256;
const CAPACITY: usize = 2 * INNER_FRAME_COUNT;

/// Beyond the inner frames, a call that repeats one of this many preceding frames is omitted.
const MAX_CYCLE_LENGTH: usize = 16;

pub struct FrameBuffer {
    frames: [Frame; CAPACITY],
    length: usize,
    has_gap: bool,
}

impl FrameBuffer {
    pub const EMPTY: Self = Self { frames: [Frame::from_marker(CodeAddress(0)); _], length: 0, has_gap: false };

    pub fn clear(&mut self) {
        self.length = 0;
        self.has_gap = false;
    }

    pub fn as_slice(&self) -> &[Frame] {
        &self.frames[..self.length]
    }

    /// Appends the caller of the last frame.
    #[inline]
    pub fn push(&mut self, frame: Frame) {
        if self.length >= INNER_FRAME_COUNT {
            let mut recent = self.as_slice().iter().rev().take(MAX_CYCLE_LENGTH);
            if recent.any(|kept| kept.code == frame.code) {
                return self.mark_gap();
            }
        }
        self.append_frame(frame);
    }

    /// Records that frames are missing here, unless an earlier gap already labels the stack.
    pub fn mark_gap(&mut self) {
        if !core::mem::replace(&mut self.has_gap, true) {
            self.append_frame(Frame::from_marker(CodeAddress::TRUNCATED));
        }
    }

    fn append_frame(&mut self, frame: Frame) {
        if self.length == CAPACITY {
            let first_kept = CAPACITY - INNER_FRAME_COUNT / 2;
            self.frames[INNER_FRAME_COUNT] = Frame::from_marker(CodeAddress::TRUNCATED);
            self.frames.copy_within(first_kept.., INNER_FRAME_COUNT + 1);
            self.length = INNER_FRAME_COUNT + 1 + CAPACITY - first_kept;
            self.has_gap = true;
        }
        self.frames[self.length] = frame;
        self.length += 1;
    }
}
