//! Handles the timer signal: takes a time sample, and starts a burst when one is due.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::message::Sample;
use zerocopy::IntoBytes;

use crate::collector::Priority;
use crate::registers::ProgramState;
use crate::{Process, Thread, dispatch, sys};

/// What the collector spends on one burst, roughly.
const COLLECTOR_NANOSECONDS_PER_BURST: u64 = 100_000;

/// A thread's first bursts come at every timer sample, so that short programs are seen too.
const EAGER_BURSTS: u64 = 12;

/// After that a burst waits this many times its cost. The factor grows as the run gets longer.
const FIRST_BACKOFF: u64 = 40;
const LAST_BACKOFF: u64 = 200;

/// The cost of a translation is spread over about this many waits, as one long wait could miss a whole loop.
const TRANSLATION_SPREAD: u64 = 8;

/// A team's bursts are searched for sharing too, and whatever holds one thread up holds up all.
const TEAM_BACKOFF: u64 = 3;

/// The processor sets this flag in the context of an instruction that faulted.
const RESUME_FLAG: u64 = 1 << 16;

/// A sample of user code represents at most this long. A thread that has run for longer between the kernel's ticks was
/// not sampled, and the profile says so.
const MAX_SAMPLE_NANOSECONDS: u64 = 100_000_000;

/// The CPU time that ended threads used after their last sample, by a hash of their start routine. The first sample of
/// the next such thread represents it too, as threads that are shorter than the kernel's tick are rarely sampled.
pub struct UnsampledTime([AtomicU64; 64]);

impl UnsampledTime {
    pub fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    fn get_total(&self, start_routine: u64) -> &AtomicU64 {
        &self.0[(start_routine.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 58) as usize]
    }
}

/// A thread's CPU time, split between the program and the agent.
pub struct CpuClock {
    last_sample_nanoseconds: u64,
    /// Time in the agent since the last timer sample.
    overhead_nanoseconds: u64,
    /// The program's time that no burst represents yet.
    unrepresented_nanoseconds: u64,
    burst_interval_nanoseconds: u64,
    burst_count: u64,
    /// Time spent translating that no wait between bursts has made up for yet.
    translation_debt: u64,
    start_routine: u64,
    has_sample: bool,
}

impl CpuClock {
    pub fn start(start_routine: u64) -> Self {
        let now = sys::read_thread_cpu_nanoseconds();
        Self {
            last_sample_nanoseconds: now,
            overhead_nanoseconds: 0,
            unrepresented_nanoseconds: 0,
            burst_interval_nanoseconds: 0,
            burst_count: 0,
            translation_debt: 0,
            start_routine,
            has_sample: false,
        }
    }

    /// The program's time since the last call.
    fn take_elapsed(&mut self, process: &Process) -> u64 {
        let now = sys::read_thread_cpu_nanoseconds();
        let elapsed = now - core::mem::replace(&mut self.last_sample_nanoseconds, now);
        let overhead = self.overhead_nanoseconds.min(elapsed);
        self.overhead_nanoseconds -= overhead;
        if overhead > 0 {
            process.collector.count_agent_time(overhead);
        }
        elapsed - overhead
    }

    /// For a thread that ends.
    pub fn finish_thread(&mut self, process: &Process) {
        let elapsed = self.take_elapsed(process);
        if process.collector.is_capturing() && !process.collector.has_only_region() {
            process.unsampled_time.get_total(self.start_routine).fetch_add(elapsed, Relaxed);
        }
    }

    pub fn add_overhead(&mut self, nanoseconds: u64) {
        self.overhead_nanoseconds += nanoseconds;
    }

    /// Returns, for a new burst, the time that it represents.
    pub fn take_unrepresented(&mut self) -> u64 {
        core::mem::take(&mut self.unrepresented_nanoseconds)
    }

    /// Restores the time of a burst that recorded nothing.
    pub fn restore_unrepresented(&mut self, nanoseconds: u64) {
        self.unrepresented_nanoseconds += nanoseconds;
    }

    /// Schedules the next burst after one that cost this much, and spent this long translating.
    pub fn schedule_burst(&mut self, cost: u64, translation_nanoseconds: u64, is_in_team: bool) {
        self.burst_count += 1;
        self.translation_debt += translation_nanoseconds;
        let repayment = self.translation_debt / if self.burst_count < EAGER_BURSTS { 1 } else { TRANSLATION_SPREAD };
        self.translation_debt -= repayment;
        let cost = cost + repayment;
        let backoff =
            if self.burst_count < EAGER_BURSTS { 4 } else { (FIRST_BACKOFF + self.burst_count / 2).min(LAST_BACKOFF) };
        let wait = (cost + COLLECTOR_NANOSECONDS_PER_BURST)
            * backoff
            * if is_in_team && self.burst_count >= EAGER_BURSTS { TEAM_BACKOFF } else { 1 };
        // The clock's low bits are noise, which keeps bursts uncorrelated with the program's phases.
        self.burst_interval_nanoseconds =
            wait / 2 + self.last_sample_nanoseconds.wrapping_mul(0x9e37_79b9_7f4a_7c15) % wait;
    }
}

/// Handles a timer sample. It points `state` at translated code if a burst begins.
pub fn handle_timer_sample(thread: &mut Thread, state: &mut ProgramState) {
    let process = thread.process;
    let locals = thread.locals;
    let registers = state.registers;
    if !process.collector.is_reading() {
        return locals.delete_timer();
    }
    if thread.unwinder.skip_sample() && !thread.is_entering_immediately() {
        return;
    }
    let mut elapsed = thread.clock.take_elapsed(process);
    locals.allocations.refill_buckets();
    locals.regions.handle_timer_sample(process, thread.slot, &locals.counters);
    process.resynchronize_heap();
    if !thread.is_capturing() {
        return;
    }
    if !core::mem::replace(&mut thread.clock.has_sample, true) {
        elapsed += process.unsampled_time.get_total(thread.clock.start_routine).swap(0, Relaxed);
    }

    let native = dispatch::get_native_state(thread, state).registers;
    // `syscall` leaves its return address in rcx. The kernel's time says nothing of the code after it.
    let is_after_system_call = native.rcx.wrapping_sub(native.rip) <= 2;
    let is_after_fault = registers.flags & RESUME_FLAG;
    let was_in_kernel = is_after_system_call || is_after_fault != 0;
    let sample = Sample {
        nanoseconds: thread.wall_clock.read_nanoseconds(),
        cpu_nanoseconds: if was_in_kernel { elapsed } else { elapsed.min(MAX_SAMPLE_NANOSECONDS) },
        is_after_fault,
        is_after_system_call: is_after_system_call.into(),
        region: locals.regions.get_tag().0.into(),
        parallel_region: locals.regions.get_parallel_region().into(),
    };
    let frames = thread.unwinder.unwind_sample(process, &native, &thread.stack, &locals.fork_points);
    if frames.is_empty() {
        // The agent's own code has no unwind tables here, as in its `_fini`.
        process.collector.count_agent_time(sample.cpu_nanoseconds);
    } else {
        // SAFETY: only this thread writes its rings.
        unsafe { process.collector.send_message(&thread.slot.samples, &sample, frames.as_bytes(), Priority::High) };
    }

    if !is_after_system_call {
        thread.clock.unrepresented_nanoseconds += sample.cpu_nanoseconds;
    }
    if thread.is_entering_immediately() || !is_after_system_call {
        start_burst_if_due(thread, state);
    }
}

pub fn start_burst_if_due(thread: &mut Thread, state: &mut ProgramState) {
    if dispatch::get_native_state(thread, state).registers.rip != state.registers.rip {
        return;
    }
    if thread.is_entering_immediately() {
        dispatch::enter_translation(thread, state);
    } else if thread.clock.unrepresented_nanoseconds >= thread.clock.burst_interval_nanoseconds
        && thread.may_take_bursts()
    {
        if thread.locals.epoch.is_in_team() {
            thread.process.epochs.count_burst(thread.process.count_live_threads());
        }
        dispatch::enter_translation(thread, state);
    }
}
