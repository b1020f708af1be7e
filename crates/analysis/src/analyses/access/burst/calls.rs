//! Tracks a thread's calls through its bursts, to attribute library code to the user's calling line.

use stridescope_protocol::message::Frame;

use crate::loops::{LoopId, LoopTable};
use crate::state::heap::StackFrame;
use crate::state::layout::ResolveAddress;
use stridescope_symbols::{LoadedModule, SiteId, Symbolizer};

/// Only calls in the user's code are kept. They are matched to returns by the low 32 bits of the stack pointer, so the
/// stack resynchronizes after a `longjmp` or an exception.
#[derive(Default)]
pub struct CallStack {
    /// The stack slot of each call's return address, its site, and the innermost loop around it. Outermost first.
    calls: Vec<(u32, SiteId, LoopId)>,
    /// The running function: where it was last seen, or an unknown site if that is its entry.
    innermost: Option<StackFrame>,
}

/// Deeper recursion only loses its outermost calls.
const MAX_DEPTH: usize = 1 << 16;

const MAX_CONTEXT_CALLS: usize = 32;

impl CallStack {
    pub fn reset_to_frames(
        &mut self,
        frames: &[Frame],
        modules: &[LoadedModule],
        loops: &mut LoopTable,
        symbolizer: &mut Symbolizer,
    ) {
        self.calls.clear();
        self.innermost = frames
            .first()
            .map(|frame| {
                ((frame.stack_pointer as u32).wrapping_sub(8), symbolizer.resolve_address(modules, frame.code))
            })
            .filter(|&(_, site)| site != SiteId::UNKNOWN);
        for frame in frames.iter().skip(1).rev() {
            let site = symbolizer.resolve_address(modules, frame.code);
            if symbolizer.is_user_code(site) {
                let enclosing = loops.find_site_loop(site, symbolizer).or(self.get_caller().1);
                self.calls.push(((frame.stack_pointer as u32).wrapping_sub(8), site, enclosing));
            }
        }
    }

    /// The user's innermost call, or [`SiteId::UNKNOWN`], and the innermost loop around any call.
    #[inline]
    pub fn get_caller(&self) -> (SiteId, LoopId) {
        self.calls.last().map(|&(_, site, enclosing)| (site, enclosing)).unwrap_or_default()
    }

    /// The innermost first, and no more than a timer sample has.
    pub fn list_calls(&self) -> impl Iterator<Item = SiteId> {
        self.calls.iter().rev().take(MAX_CONTEXT_CALLS).map(|&(_, site, _)| site)
    }

    /// The running function's frame, and then those of [`Self::list_calls`].
    pub fn list_frames(&self) -> impl Iterator<Item = StackFrame> {
        let calls = self.calls.iter().rev().take(MAX_CONTEXT_CALLS).map(|&(slot, site, _)| (slot, site));
        std::iter::once(self.innermost.unwrap_or_default()).chain(calls)
    }

    /// `site` is unknown for a call in library code.
    #[inline]
    pub fn push_call(&mut self, site: SiteId, own_loop: LoopId, return_slot: u32) {
        self.pop_calls(return_slot);
        self.innermost = Some((return_slot, SiteId::UNKNOWN));
        if site != SiteId::UNKNOWN {
            if self.calls.len() == MAX_DEPTH {
                self.calls.drain(..MAX_DEPTH / 2);
            }
            self.calls.push((return_slot, site, own_loop.or(self.get_caller().1)));
        }
    }

    #[inline]
    pub fn pop_calls(&mut self, return_slot: u32) {
        while self.calls.last().is_some_and(|&(slot, ..)| return_slot.wrapping_sub(slot) as i32 >= 0) {
            self.innermost = self.calls.pop().map(|(slot, site, _)| (slot, site));
        }
    }
}
