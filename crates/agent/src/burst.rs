//! The life cycle of a thread's burst: reserved in its ring, filled by translated code, then published.
//!
//! A sampled burst has a second phase, which counts instructions without recording them. That runs at nearly native
//! speed, and so tells how much of the program's work the burst represents.

use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use iced_x86::Register;
use stridescope_protocol::message::{self, Frame, Message, Snapshot};
use stridescope_protocol::session::NO_OPEN_BURST;
use stridescope_x86::plan::MAX_RECORD_WORDS;
use zerocopy::IntoBytes;

use crate::collector::Priority;
use crate::registers::Registers;
use crate::translate::{Position, Variant};
use crate::unwind::MAX_FRAMES;
use crate::{Thread, sys, tcb};

/// A burst ends with the first record past this many words. Long ones cost the collector less for each record.
const SAMPLED_WORDS: usize = 15 << 10;
const EXACT_WORDS: usize = 31 << 10;
const EXTRA_WORDS: usize = message::Burst::WORDS + MAX_FRAMES * Frame::WORDS + Snapshot::WORDS + MAX_RECORD_WORDS;

/// The first instructions of a calibration phase miss in the instruction caches and the branch predictors.
const WARM_UP_INSTRUCTIONS: u64 = 150_000;
const CALIBRATION_INSTRUCTIONS: u64 = 600_000;

/// A sampled burst ends once it has spent this long translating.
const MAX_TRANSLATION_NANOSECONDS: u64 = 1_000_000;

#[derive(Default)]
pub struct Burst {
    /// Which copy of the code runs, or `None` while no burst is open.
    pub variant: Option<Variant>,
    /// While recording, where the next record goes. During calibration, the instructions so far.
    pub cursor: u64,
    /// Whether the last burst ended just where the thread now is, in the same call stack.
    pub is_contiguous: bool,
    header: message::Burst,
    body: u64,
    first_record: u64,
    end: u64,
    /// The CPU clock at the start of the phase, moved on by time spent translating.
    phase_start: u64,
    translation_nanoseconds: u64,
}

impl Burst {
    pub fn has_just_opened(&self) -> bool {
        self.variant == Some(Variant::Record) && self.cursor == self.first_record
    }
}

impl Thread {
    /// Opens a burst at a native context. Returns false if the ring is full.
    pub fn open_burst(&mut self, registers: &Registers) -> bool {
        let collector = self.process.collector;
        let ring = &self.slot.messages;
        let is_continuation = self.burst.is_contiguous;
        // Unwinding can emit modules, so it comes before the generation is read.
        let frames =
            if is_continuation { &[] } else { self.unwinder.unwind_stack(self.process, registers, &self.stack) };
        let words = if collector.is_exact() { EXACT_WORDS } else { SAMPLED_WORDS };
        // SAFETY: only this thread writes its rings.
        let Some(body) = (unsafe { collector.reserve_message(ring, words + EXTRA_WORDS, Priority::High) }) else {
            // In a sampled run, the next burst represents this one's time too.
            if collector.is_exact() && collector.is_reading() {
                collector.count_dropped_event();
            }
            return false;
        };
        let tail = body.wrapping_add(message::Burst::WORDS).cast::<u8>();
        // SAFETY: the reservation has capacity for the header and `MAX_FRAMES`.
        unsafe { tail.copy_from_nonoverlapping(frames.as_bytes().as_ptr(), size_of_val(frames)) };
        let mut first_record = tail as u64 + size_of_val(frames) as u64;
        let has_snapshot = !collector.is_exact() && self.synchronized_burst == 0;
        if has_snapshot {
            let frame_end = frames.get(1).map_or(0, |caller| caller.stack_pointer);
            // SAFETY: the reservation has capacity for it after the frames, and any bytes are a valid one.
            fill_snapshot(unsafe { &mut *(first_record as *mut Snapshot) }, registers, frame_end, &self.stack);
            first_record += size_of::<Snapshot>() as u64;
        }
        let mut header = message::Burst {
            nanoseconds: self.wall_clock.read_nanoseconds(),
            is_continuation: is_continuation.into(),
            frame_count: frames.len() as u64,
            has_snapshot: has_snapshot.into(),
            generation: self.join_generation(first_record + 8 * words as u64),
            represented_nanoseconds: if self.synchronized_burst > 0 { 0 } else { self.clock.take_unrepresented() },
            is_synchronized: (self.synchronized_burst > 0).into(),
            region: self.locals.regions.get_tag().0.into(),
            parallel_region: self.locals.regions.get_parallel_region().into(),
            ..Default::default()
        };
        self.locals.epoch.fill_header(&mut header);
        let variant = Some(Variant::Record);
        let body = body as u64;
        self.burst = Burst { variant, cursor: first_record, header, body, first_record, ..Burst::default() };
        self.locals.synchronized_restarts.store(self.synchronized_burst.saturating_sub(1), Relaxed);
        self.locals.is_recording.store(true, Relaxed);
        self.end_phase();
        true
    }

    /// Sets the limit, and returns the heap generation that any later change will zero it for.
    fn join_generation(&self, limit: u64) -> u64 {
        loop {
            let generation = self.process.generation.load(SeqCst);
            self.slot.open_generation.store(generation, SeqCst);
            set_limit(limit);
            if self.process.generation.load(SeqCst) == generation {
                return generation;
            }
        }
    }

    /// Takes over the cursor from translated code that has stopped.
    pub fn stop_at(&mut self, position: Position, registers: &Registers) {
        self.burst.cursor = position.cursor;
        self.burst.header.calibration_end = registers.rip;
        if self.burst.variant == Some(Variant::Record) {
            // SAFETY: the position came from this thread's own recording code.
            if let Some((end, instructions)) = unsafe { position.close_partial_record(registers) } {
                self.burst.cursor = end;
                self.burst.header.truncated_after = u64::from(instructions) + 1;
            }
        }
    }

    /// Moves on from a phase that has reached its limit.
    pub fn on_limit(&mut self) {
        let header = &self.burst.header;
        if self.burst.variant == Some(Variant::Calibrate)
            && header.warm_up_instructions == 0
            && self.burst.cursor >= WARM_UP_INSTRUCTIONS
        {
            self.burst.header.warm_up_end = header.calibration_end;
            self.burst.header.warm_up_nanoseconds = self.end_phase();
            self.burst.header.warm_up_instructions = core::mem::take(&mut self.burst.cursor);
            return set_limit(CALIBRATION_INSTRUCTIONS);
        }
        if self.process.collector.is_exact()
            || self.burst.variant != Some(Variant::Record)
            || self.burst.header.is_synchronized != 0
        {
            return self.publish_burst(true);
        }
        self.burst.header.recorded_nanoseconds = self.end_phase();
        self.burst.end = core::mem::take(&mut self.burst.cursor);
        self.burst.variant = Some(Variant::Calibrate);
        self.locals.is_recording.store(false, Relaxed);
        set_limit(WARM_UP_INSTRUCTIONS);
    }

    /// Keeps time spent translating out of the measurements. Returns whether the burst may continue.
    pub fn add_translation_time(&mut self, nanoseconds: u64) -> bool {
        self.clock.add_overhead(nanoseconds);
        self.locals.translation_nanoseconds.fetch_add(nanoseconds, Relaxed);
        self.burst.phase_start += nanoseconds;
        self.burst.translation_nanoseconds += nanoseconds;
        self.process.collector.is_exact() || self.burst.translation_nanoseconds < MAX_TRANSLATION_NANOSECONDS
    }

    /// Publishes the open burst, if any. `is_contiguous` says that the next would start where it ends.
    pub fn publish_burst(&mut self, is_contiguous: bool) {
        let collector = self.process.collector;
        let ring = &self.slot.messages;
        let Some(variant) = self.burst.variant.take() else { return self.burst.is_contiguous &= is_contiguous };
        self.locals.is_recording.store(false, Relaxed);
        let elapsed = self.end_phase();
        // The stress mode makes bursts far faster than the collector can read them.
        let is_dropped =
            collector.is_stressed() && !collector.is_exact() && (ring.is_filling_up() || self.is_stress_action_due());
        let burst = &mut self.burst;
        match variant {
            Variant::Record => (burst.end, burst.header.recorded_nanoseconds) = (burst.cursor, elapsed),
            Variant::Calibrate => {
                burst.header.calibration_instructions = burst.cursor;
                burst.header.calibration_nanoseconds = elapsed;
            }
        }
        let was_filling_up = ring.is_filling_up();
        let is_empty = burst.end == burst.first_record || is_dropped;
        if !is_empty {
            // SAFETY: only this thread writes its rings, and the limit kept the cursor in the reservation.
            unsafe {
                (burst.body as *mut message::Burst).write(burst.header);
                ring.commit(message::Burst::KIND, (burst.end - burst.body) as usize / 8);
            }
        }
        self.slot.open_generation.store(NO_OPEN_BURST, SeqCst);
        burst.is_contiguous = is_contiguous && collector.is_exact() && (!is_empty || burst.header.is_continuation != 0);
        if is_empty {
            self.clock.restore_unrepresented(burst.header.represented_nanoseconds);
        } else if burst.header.is_synchronized == 0 {
            // Recording slows code that does not wait for memory, and calibration slows it a little.
            let cost = burst.header.recorded_nanoseconds.min(50_000) + 20_000;
            self.clock.schedule_burst(
                cost,
                burst.translation_nanoseconds,
                burst.header.thread_index != 0 && self.process.count_live_threads() > 1,
            );
        }
        if ring.is_filling_up() && !was_filling_up {
            collector.ring_doorbell();
        }
    }

    /// Forgets the open burst after a failure, when its state cannot be trusted.
    pub fn discard_burst(&mut self) {
        self.burst = Burst::default();
        self.locals.is_recording.store(false, Relaxed);
        self.slot.open_generation.store(NO_OPEN_BURST, SeqCst);
        self.record_gap();
    }

    /// The CPU time of the phase that ends. An exact run has no use for it.
    fn end_phase(&mut self) -> u64 {
        if self.process.collector.is_exact() {
            return 0;
        }
        let now = sys::read_thread_cpu_nanoseconds();
        now.saturating_sub(core::mem::replace(&mut self.burst.phase_start, now))
    }
}

/// `frame_end` is the caller's stack pointer.
fn fill_snapshot(snapshot: &mut Snapshot, registers: &Registers, frame_end: u64, stack: &Range<u64>) {
    const RED_ZONE_BYTES: u64 = 128;
    snapshot.registers = core::array::from_fn(|number| registers[Register::RAX + number as u32]);
    let start = registers.rsp.saturating_sub(RED_ZONE_BYTES);
    // The red zone of a function that does not use it may be in a guard page.
    let is_readable = stack.contains(&start) && sys::is_readable(start);
    let bytes = if is_readable { frame_end.min(stack.end).saturating_sub(start) as usize } else { 0 };
    let bytes = bytes.min(size_of_val(&snapshot.stack));
    let (copied, unused) = snapshot.stack.as_mut_bytes().split_at_mut(bytes);
    // SAFETY: the range is this thread's own live stack, and its first page is readable.
    unsafe { copied.as_mut_ptr().copy_from_nonoverlapping(start as *const u8, copied.len()) };
    unused.fill(0);
    snapshot.stack_start = start;
    snapshot.stack_bytes = bytes as u64;
    snapshot.mask_data();
}

fn set_limit(limit: u64) {
    // SAFETY: the TCB is this thread's own.
    unsafe { (*tcb::get_current()).limit.store(limit, SeqCst) };
}
