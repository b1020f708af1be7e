//! Call stacks from `.eh_frame`. The walk takes no lock, allocates nothing, and does not fault on a corrupt stack.

mod fork_point;
mod frame_buffer;

use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::message::{CodeAddress, Frame};
use stridescope_x86::decode::may_end_with_call;
use stridescope_x86::frame_rule::{FrameRule, read_rule};

pub use self::fork_point::{ForkLink, ForkPoints, capture_registers};
use self::frame_buffer::FrameBuffer;
use crate::modules::{Module, Modules};
use crate::registers::Registers;
use crate::{Process, sys};

/// The depth of all stacks but those of timer samples.
pub const MAX_FRAMES: usize = 32;

/// Bounds the time of one timer sample.
const MAX_SAMPLE_DEPTH: usize = 16_384;

/// After a deep stack, one timer sample is skipped for each so many frames, which bounds the overhead.
const FRAMES_PER_SKIPPED_SAMPLE: usize = 2048;

const CACHED_RULES: usize = 512;
const SEARCHED_WORDS: usize = 8192;

pub struct Unwinder {
    rules: [Rule; CACHED_RULES],
    frames: FrameBuffer,
    /// The frames of the last deep stack that skipped samples have not made up for.
    frame_debt: usize,
}

/// How to get from the frame that is at `address` to its caller's.
#[derive(Clone, Copy)]
struct Rule {
    address: u64,
    module: Option<&'static Module>,
    /// `None` if the stack ends here.
    frame: Option<FrameRule>,
}

/// The modules that one walk may read. The thread will return to them, so no correct program unloads them meanwhile.
struct ModuleChecker<'a> {
    modules: &'a Modules,
    checked: [u16; 8],
    /// The first address that no current module holds.
    unknown_address: Option<u64>,
}

const NO_RULE: Rule = Rule { address: 0, module: None, frame: None };

impl ModuleChecker<'_> {
    fn is_checked(&self, module: &Module) -> bool {
        module.is_permanent || self.checked.contains(&module.number)
    }

    fn check_module(&mut self, module: &Module) -> bool {
        if self.checked.contains(&module.number) {
            return true;
        }
        let is_current = module.is_current();
        if is_current && !module.is_permanent {
            self.checked.rotate_right(1);
            self.checked[0] = module.number;
        }
        is_current
    }

    fn find_module(&mut self, address: u64) -> Option<&'static Module> {
        let module = self.modules.find_module(address).filter(|module| self.check_module(module));
        self.unknown_address = self.unknown_address.or(module.is_none().then_some(address));
        module
    }
}

impl Unwinder {
    pub const EMPTY: Self = Self { rules: [NO_RULE; _], frames: FrameBuffer::EMPTY, frame_debt: 0 };

    pub fn clear_rules(&mut self) {
        self.rules.fill(NO_RULE);
    }

    /// The stack of a native context, without the agent's own frames. Signals must be blocked, as the first stack that
    /// reaches a new library updates the list of modules.
    pub fn unwind_stack(&mut self, process: &Process, registers: &Registers, stack: &Range<u64>) -> &[Frame] {
        self.collect_frames(process, |unwinder, checker| {
            _ = unwinder.walk_own_stack(checker, registers, stack, MAX_FRAMES)
        })
    }

    /// As [`Self::unwind_stack`], at any depth, and continued in the stacks of the threads that this one works for.
    pub fn unwind_sample(
        &mut self,
        process: &Process,
        registers: &Registers,
        stack: &Range<u64>,
        fork_points: &ForkPoints,
    ) -> &[Frame] {
        self.collect_frames(process, |unwinder, checker| {
            let mut is_complete = unwinder.walk_own_stack(checker, registers, stack, MAX_SAMPLE_DEPTH);
            if unwinder.frames.as_slice().is_empty() {
                return;
            }
            let mut reader = fork_points.create_origin_reader();
            for _ in 0..fork_point::MAX_NESTING {
                let Some(start) = reader.read_registers() else { break };
                if !is_complete {
                    unwinder.frames.mark_gap();
                }
                unwinder.frames.push(Frame::from_marker(CodeAddress::FORK_POINT));
                is_complete =
                    unwinder.walk_stack(checker, &start, 0..0, |address| reader.read_word(address), MAX_SAMPLE_DEPTH)
                        && reader.read_registers().is_some();
                reader.move_to_parent();
            }
            if !is_complete {
                unwinder.frames.push(Frame::from_marker(CodeAddress::TRUNCATED));
            }
        })
    }

    /// Whether this timer sample must leave its time to the next one.
    pub fn skip_sample(&mut self) -> bool {
        let remainder = self.frame_debt.checked_sub(FRAMES_PER_SKIPPED_SAMPLE);
        self.frame_debt = remainder.unwrap_or(0);
        remainder.is_some()
    }

    fn collect_frames(&mut self, process: &Process, walk: impl Fn(&mut Self, &mut ModuleChecker)) -> &[Frame] {
        // One update finds all new objects, but it may take another to see that a later frame's entry is stale.
        for _ in 0..3 {
            let mut checker = ModuleChecker { modules: &process.modules, checked: [0; _], unknown_address: None };
            self.frames.clear();
            walk(self, &mut checker);
            if checker.unknown_address.is_none_or(|address| process.resolve_module(address).is_none()) {
                break;
            }
        }
        self.frames.as_slice()
    }

    fn walk_own_stack(
        &mut self,
        checker: &mut ModuleChecker,
        registers: &Registers,
        stack: &Range<u64>,
        max_depth: usize,
    ) -> bool {
        let readable = if stack.contains(&registers.rsp) { registers.rsp..stack.end - 7 } else { 0..0 };
        // Outside its own stack a thread is in a coroutine or a handler, whose bounds are unknown.
        let read = |address: u64| {
            let is_readable = readable.contains(&address) || sys::is_readable(address);
            // SAFETY: the address is in the live part of the stack, or the kernel has just read it.
            is_readable.then(|| unsafe { (address as *const u64).read_unaligned() })
        };
        self.walk_stack(checker, registers, readable.clone(), read, max_depth)
    }

    /// Appends the frames. Returns false if it stopped at `max_depth`. `searchable` may hold the first return address.
    fn walk_stack(
        &mut self,
        checker: &mut ModuleChecker,
        registers: &Registers,
        searchable: Range<u64>,
        read: impl Fn(u64) -> Option<u64> + Copy,
        max_depth: usize,
    ) -> bool {
        let mut address = registers.rip;
        let mut rsp = registers.rsp;
        let mut rbp = registers.rbp;
        let mut count = 0;
        while count < max_depth {
            let rule = self.find_rule(checker, address);
            let is_agent = rule.module.is_some_and(|module| module.is_agent);
            if !is_agent {
                let number = rule.module.map_or(0, |module| module.number);
                self.frames.push(Frame { code: CodeAddress::new(number, address), stack_pointer: rsp });
                count += 1;
            }
            let mut caller = rule.frame.and_then(|frame| frame.unwind_frame(rsp, rbp, read));
            let is_call = |(call, ..): (u64, u64, u64)| {
                checker.find_module(call).is_some_and(|module| is_end_of_call(module, call))
            };
            if rsp == registers.rsp && rule.module.is_some() && !is_agent && !caller.is_some_and(is_call) {
                caller = self.search_for_caller(checker, searchable.clone(), rbp, read);
            }
            self.frame_debt = self.frame_debt.max(count);
            let Some(caller) = caller else { return true };
            (address, rsp, rbp) = caller;
        }
        false
    }

    /// Assembly, such as a BLAS kernel, often has no unwind tables, or wrong ones. Its caller is taken to be the
    /// return address whose chain of frames leads furthest, as those of ended calls break off.
    fn search_for_caller(
        &mut self,
        checker: &mut ModuleChecker,
        stack: Range<u64>,
        rbp: u64,
        read: impl Fn(u64) -> Option<u64> + Copy,
    ) -> Option<(u64, u64, u64)> {
        let mut best = None;
        let mut highest = 0;
        for address in stack.step_by(8).take(SEARCHED_WORDS) {
            let caller = (read(address).unwrap_or(0).wrapping_sub(1), address + 8, rbp);
            let mut frame = Some(caller);
            let mut top = 0;
            for _ in 0..2 * MAX_FRAMES {
                // A leftover return address may lead into a library that another thread is unloading.
                let is_call = |&(last_byte, ..): &(u64, u64, u64)| {
                    let module = checker.modules.find_module(last_byte).filter(|module| checker.is_checked(module));
                    module.is_some_and(|module| is_end_of_call(module, last_byte))
                };
                let Some((address, rsp, rbp)) = frame.filter(is_call) else { break };
                top = rsp;
                frame = self.find_rule(checker, address).frame.and_then(|rule| rule.unwind_frame(rsp, rbp, read));
            }
            if top > highest {
                best = Some(caller);
                highest = top;
            }
        }
        best
    }

    fn find_rule(&mut self, checker: &mut ModuleChecker, address: u64) -> Rule {
        let cached = &mut self.rules[(address ^ address >> 9) as usize % CACHED_RULES];
        if cached.address != address || !cached.module.is_some_and(|module| checker.check_module(module)) {
            let Some(module) = checker.find_module(address) else { return NO_RULE };
            let frame = module.unwind_tables.clone().and_then(|(header, segment)| {
                // SAFETY: the module was just checked, and the segment is mapped and readable while it is loaded.
                let bytes = unsafe {
                    core::slice::from_raw_parts(segment.start as *const u8, (segment.end - segment.start) as usize)
                };
                read_rule(bytes, segment.start, header, address)
            });
            *cached = Rule { address, module: Some(module), frame };
        }
        *cached
    }
}

/// Whether a call instruction could end at `last_byte`.
fn is_end_of_call(module: &Module, last_byte: u64) -> bool {
    let start = last_byte.wrapping_sub(6);
    let code = match module.code.contains(&start) {
        true if module.has_unreadable_code.load(Relaxed) => sys::read_value(start).unwrap_or_default(),
        // SAFETY: the caller has checked the module, so its code is mapped.
        true => unsafe { (start as *const [u8; 7]).read_volatile() },
        false => return false,
    };
    may_end_with_call(code)
}
