//! Starts and stops the tracking of a thread, and allocates its slot and stacks.
//!
//! ```text
//! one mapping:  | guard | dispatch stack | guard | signal stack | vector state | Thread | ThreadLocals |
//! ```

use core::ops::Range;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::message::HeapChange;
use stridescope_protocol::session::{ErrorFlag, Slot};

use crate::burst::Burst;
use crate::clean_call::{get_switch_address, make_clean_call};
use crate::dispatch::sampling::CpuClock;
use crate::dispatch::signals::{self, AlternateStack};
use crate::lock::Lock;
use crate::signal_set::SAMPLE_SIGNAL;
use crate::unwind::Unwinder;
use crate::wall_clock::WallClock;
use crate::{Process, Thread, ThreadLocals, ThreadMemory, recovery, static_tls, sys, tcb};

const PAGE_BYTES: usize = sys::PAGE_BYTES as usize;
const DISPATCH_STACK_BYTES: usize = 128 << 10;

/// Every signal can be pending simultaneously, and the kernel then stacks up all their frames.
const SIGNAL_STACK_BYTES: usize = 256 << 10;
pub const STACKS_BYTES: usize = DISPATCH_STACK_BYTES + SIGNAL_STACK_BYTES;

/// The main thread's stack is taken to reach this far when it has no limit.
const UNLIMITED_STACK_BYTES: u64 = 1 << 36;

/// The memory of ended threads, linked through `next_free`. It is never unmapped, as glibc reuses a TCB without
/// clearing it.
static FREE_LIST: Lock<*mut ThreadMemory> = Lock::new(null_mut());

impl Thread {
    /// The calling thread's state, or null. A child of `vfork` or of a raw `clone` can find another thread's here;
    /// [`Thread::is_tracked`] tells.
    pub fn get_current() -> *mut Self {
        // SAFETY: the TCB is this thread's own.
        if tcb::is_claimed() { unsafe { (*tcb::get_current()).thread } } else { null_mut() }
    }

    pub fn is_tracked() -> bool {
        // SAFETY: the pointer is set together with `thread`, and its memory is never unmapped.
        !Self::get_current().is_null() && unsafe { &*(*tcb::get_current()).own_locals }.tid.get() == sys::get_tid()
    }

    pub fn start_main(process: &'static Process) {
        // SAFETY: `getauxval` only reads.
        let top = unsafe { libc::getauxval(libc::AT_EXECFN) }.next_multiple_of(sys::PAGE_BYTES);
        let stack = top - sys::get_soft_limit(libc::RLIMIT_STACK).min(UNLIMITED_STACK_BYTES)..top;
        Self::start_tracking(process, process.allocate_thread_number(), stack, 0);
        ThreadLocals::get_current().inspect(|locals| locals.epoch.start_serial(process));
    }

    /// Tracks the calling thread, whose signals are blocked. `start_routine` is the function that it runs.
    pub fn start_tracking(process: &'static Process, number: u32, stack: Range<u64>, start_routine: u64) {
        if !tcb::claim_words() {
            return process.collector.report_error(ErrorFlag::ControlBlockInUse);
        }
        let setup_start = sys::read_thread_cpu_nanoseconds();
        Self::clear_current();
        let Some(memory) = allocate_memory() else { return process.collector.report_error(ErrorFlag::NoSlot) };
        let Some((slot_index, slot)) = process.collector.claim_slot(process.number, number) else { return };
        let memory = memory.as_ptr();
        let tcb = tcb::get_current();
        let stack_top = memory as u64 + DISPATCH_STACK_BYTES as u64;
        // SAFETY: the memory is this thread's alone, as is the TCB.
        let initialize = || unsafe {
            process.emit_heap_change(HeapChange::Stack, stack.clone(), 0, &[]);
            process.emit_heap_change(
                HeapChange::ThreadLocals,
                static_tls::get_static_range(tcb::get_thread_pointer()),
                0,
                &[],
            );
            (&raw mut (*memory).locals).write(ThreadLocals::new(process, slot, stack.end));
            let locals = &(*memory).locals;
            process.add_thread(tcb, locals);
            let signal_stack = AlternateStack::new(stack_top + sys::PAGE_BYTES, SIGNAL_STACK_BYTES - PAGE_BYTES);
            (&raw mut (*memory).thread).write(Self {
                process,
                slot,
                locals,
                burst: Burst::default(),
                clock: CpuClock::start(start_routine),
                wall_clock: WallClock::default(),
                start_cycles: stridescope_counters::read_time_stamp(),
                synchronized_burst: 0,
                unwinder: Unwinder::EMPTY,
                signal_stack,
                program_signal_stack: signal_stack.install_stack(),
                program_signal_mask: 0,
                deferred_signals: 0,
                signals_to_unblock: 0,
                postponed_timers: 0,
                last_interruption: None,
                fork_generation: 0,
                stack,
                slot_index,
                memory,
            });
            (*tcb).switch = get_switch_address();
            (*tcb).stack_top = stack_top;
            (*tcb).vector_state = &raw const (*memory).vector_state as u64;
            (*tcb).own_locals = locals;
            (*tcb).locals.store(&raw mut (*memory).locals, Relaxed);
            (*tcb).thread = &raw mut (*memory).thread;
            locals.start_timer();
        };
        // SAFETY: the dispatch stack is new. The values would not fit on a small thread's own stack.
        unsafe { recovery::catch_failure_on_stack(stack_top, initialize) };
        process.collector.count_agent_time(sys::read_thread_cpu_nanoseconds() - setup_start);
    }

    fn clear_current() {
        // SAFETY: the TCB is this thread's own, and claimed.
        unsafe {
            (*tcb::get_current()).thread = null_mut();
            (*tcb::get_current()).locals.store(null_mut(), Relaxed);
        }
    }

    /// Moves the one thread of a forked child to the child's process.
    ///
    /// # Safety
    /// This is the only thread, and its signals are blocked.
    pub unsafe fn restart_after_fork(restart_process: impl FnOnce(u64) -> Option<&'static Process>) {
        // SAFETY: there is one thread, so nothing else uses this state.
        let Some(thread) = (unsafe { Self::get_current().as_mut() }) else {
            restart_process(0);
            return;
        };
        let locals = thread.locals;
        // Until the end, a failure leaves a thread that is not tracked.
        Self::clear_current();
        thread.program_signal_stack.install_stack();
        locals.counters.close_groups(&thread.process.collector.session.counters, true);
        let Some(process) = restart_process(thread.fork_generation) else { return };
        let Some((slot_index, slot)) = process.collector.claim_slot(process.number, process.allocate_thread_number())
        else {
            return;
        };
        thread.process = process;
        thread.slot_index = slot_index;
        thread.slot = slot;
        locals.process.set(process);
        locals.slot.set(slot);
        locals.tid.set(sys::get_tid());
        locals.is_recording.store(false, Relaxed);
        process.add_thread(tcb::get_current(), locals);
        thread.burst = Burst::default();
        thread.clock = CpuClock::start(0);
        thread.start_cycles = stridescope_counters::read_time_stamp();
        thread.unwinder.clear_rules();
        locals.fork_points.clear_origin();
        thread.signal_stack.install_stack();
        locals.epoch.start_serial(process);
        // SAFETY: the TCB is this thread's own.
        unsafe {
            (*tcb::get_current()).locals.store(core::ptr::from_ref(locals).cast_mut(), Relaxed);
            (*tcb::get_current()).thread = thread;
        }
        locals.start_timer();
    }

    /// Stops tracking the calling thread, which continues natively.
    pub fn stop_tracking() {
        crate::regions::stop_thread();
        let mut memory = null_mut();
        make_clean_call(|caller| {
            let Some((thread, _)) = caller else { return };
            thread.locals.delete_timer();
            thread.clock.finish_thread(thread.process);
            let teardown_start = sys::read_thread_cpu_nanoseconds();
            thread.program_signal_stack.install_stack();
            Self::clear_current();
            // A thread that cancels itself does not return from the call in which glibc installs its handler.
            signals::wrap_action(SAMPLE_SIGNAL);
            thread.process.emit_heap_change(HeapChange::Freed, thread.stack.clone(), 0, &[]);
            // SAFETY: `dispatch_thread` sees the null pointer and does not use the slot again.
            unsafe { thread.process.remove_thread(thread.slot_index, thread.locals) };
            memory = thread.memory;
            thread.process.collector.count_agent_time(sys::read_thread_cpu_nanoseconds() - teardown_start);
        });
        if !memory.is_null() {
            make_clean_call(|_| {
                // SAFETY: only now has the thread left its dispatch stack, so nothing uses the memory.
                FREE_LIST
                    .with_locked(|free_memory| unsafe { (*memory).next_free = core::mem::replace(free_memory, memory) })
            });
        }
    }

    pub fn may_take_bursts(&self) -> bool {
        self.process.collector.session.skips_bursts.load(Relaxed) == 0
    }

    /// Whether a burst starts whenever the agent has control, without waiting for a timer sample.
    pub fn is_entering_immediately(&self) -> bool {
        self.process.collector.is_exact() || self.process.collector.is_stressed()
    }

    /// In the stress mode, true in 60 of 61 cases. It then makes a system call from translated code, or drops a burst.
    pub fn is_stress_action_due(&self) -> bool {
        self.process.collector.is_stressed() && !(stridescope_counters::read_time_stamp() >> 6).is_multiple_of(61)
    }

    pub fn is_capturing(&self) -> bool {
        let collector = self.process.collector;
        collector.is_capturing() && (self.locals.regions.get_tag().is_selected() || !collector.has_only_region())
    }

    /// Takes the page faults that the agent would take where it cannot stop the counters: in translated code, at a
    /// region's begin and end, and on its way into a signal's handler.
    pub fn populate_for_counters(&self) {
        const HANDLER_BYTES: usize = 32 << 10;
        let is_first_thread = self.slot.thread.load(Relaxed) == 0;
        // SAFETY: the slot, the top of the signal stack and all that follows it can be written, and code can be read.
        unsafe {
            sys::populate_pages(core::ptr::from_ref(self.slot) as u64, size_of::<Slot>(), true);
            let offset = STACKS_BYTES - HANDLER_BYTES;
            sys::populate_pages(self.memory as u64 + offset as u64, size_of::<ThreadMemory>() - offset, true);
            if let Some(agent) = self.process.modules.find_module(get_switch_address()).filter(|_| is_first_thread) {
                sys::populate_pages(agent.code.start, (agent.code.end - agent.code.start) as usize, false);
            }
        }
    }

    /// Records that an exact run misses some of this thread's accesses.
    pub fn record_gap(&self) {
        self.slot.has_gaps.store(1, Relaxed);
    }
}

/// # Safety
/// This is the only thread.
pub unsafe fn reset_after_fork() {
    // SAFETY: there is one thread, and the list is replaced next.
    unsafe { FREE_LIST.release_after_fork() };
    FREE_LIST.with_locked(|free_memory| *free_memory = null_mut());
}

fn allocate_memory() -> Option<NonNull<ThreadMemory>> {
    let free_memory = FREE_LIST.with_locked(|free_memory| {
        let memory = NonNull::new(*free_memory)?;
        // SAFETY: the memory is never unmapped.
        *free_memory = unsafe { (*memory.as_ptr()).next_free };
        Some(memory)
    });
    free_memory.or_else(|| {
        let start = sys::map_data(size_of::<ThreadMemory>())?;
        for guard in [0, DISPATCH_STACK_BYTES as u64].map(|offset| start.as_ptr() as u64 + offset) {
            // SAFETY: the page is inside the new mapping.
            unsafe { sys::make_syscall(libc::SYS_mprotect, [guard, sys::PAGE_BYTES, libc::PROT_NONE as u64]) };
        }
        Some(start.cast())
    })
}
