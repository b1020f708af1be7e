//! The code that runs inside the profiled process.
//!
//! One rule keeps it sound: state changes only while all signals are blocked, which is so in the signal handler and in
//! `make_clean_call`. The exception is `ThreadLocals`. Nothing here uses the program's heap or `errno`.
#![no_std]
// It replaces `malloc`, so it must never be part of a test binary.
#![cfg(not(test))]

extern crate alloc;

mod allocator;
mod bridge;
mod builtins;
mod burst;
mod clean_call;
mod collector;
mod counter_table;
mod counters;
mod detach;
mod dispatch;
mod epoch;
mod fork;
mod interpose;
mod locals;
mod lock;
mod modules;
#[cfg(panic = "abort")]
mod panic;
mod process;
mod recovery;
mod regions;
mod registers;
mod services;
mod signal_set;
mod static_tls;
mod sys;
mod tcb;
mod thread;
mod translate;
mod unwind;
mod wall_clock;

use alloc::vec::Vec;
use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU32, AtomicU64};

use stridescope_protocol::session::{ErrorFlag, Slot};

use self::burst::Burst;
use self::clean_call::{get_switch_address, make_clean_call};
use self::collector::Collector;
use self::counters::Counters;
use self::dispatch::sampling::{CpuClock, UnsampledTime};
use self::dispatch::signals::{self, AlternateStack, Interruption};
use self::dispatch::switch::{self, VECTOR_STATE_BYTES};
use self::epoch::{Epoch, Epochs};
use self::interpose::{AllocationSampler, Annotations, ParallelRegionStack, RuntimeFunctionCache, ThreadOffload};
use self::lock::Lock;
use self::modules::Modules;
use self::regions::Regions;
use self::tcb::Tcb;
use self::thread::STACKS_BYTES;
use self::translate::Translation;
use self::unwind::Unwinder;
use self::wall_clock::WallClock;

/// The state that the threads of a process share.
struct Process {
    collector: &'static Collector,
    pid: u32,
    modules: Modules,
    translation: Translation,
    epochs: Epochs,
    offload: interpose::ProcessOffload,
    region_names: regions::Names,
    /// The number of heap changes so far.
    generation: AtomicU64,
    /// When a change of the heap was first dropped that the collector cannot do without, or 0.
    heap_lost_nanoseconds: AtomicU64,
    /// How many threads need all threads to run natively.
    burst_suspensions: AtomicU32,
    unsampled_time: UnsampledTime,
    next_thread_number: AtomicU32,
    live_thread_count: AtomicU32,
    number: u32,
    slot: &'static Slot,
    /// The slot that new records of the counter table go to.
    counter_table_slot: Lock<Option<&'static Slot>>,
    /// Its lock also makes the holder the only writer of the process messages.
    threads: Lock<Vec<ListedThread>>,
}

/// A thread leaves the list, under its lock, before its TCB and its slot go away.
#[derive(Clone, Copy)]
struct ListedThread {
    tcb: *const Tcb,
    slot: &'static Slot,
    locals: &'static ThreadLocals,
}

/// The state of a tracked thread that is only used with signals blocked.
struct Thread {
    process: &'static Process,
    slot: &'static Slot,
    locals: &'static ThreadLocals,
    burst: Burst,
    clock: CpuClock,
    wall_clock: WallClock,
    /// The time stamp at which it was first tracked.
    start_cycles: u64,
    /// Set in a clean call, for a synchronized burst that starts on its return: 1 more than the regions that it may
    /// continue in.
    synchronized_burst: u8,
    unwinder: Unwinder,
    /// The alternate signal stack that the kernel has, and the one that the program has set.
    signal_stack: AlternateStack,
    program_signal_stack: AlternateStack,
    /// The program's mask while translated code runs with another, which also blocks `deferred_signals`.
    program_signal_mask: u64,
    deferred_signals: u64,
    /// Those of them that stay blocked after the burst, until the next signal's wrapper.
    signals_to_unblock: u64,
    /// An exact run is slow enough for an interval timer to expire again before the program has left its handler, or
    /// switched fibers. So after such a signal, the next waits for one full burst, or for a system call.
    postponed_timers: u64,
    /// The last system call that one of the program's own signals interrupted.
    last_interruption: Option<Interruption>,
    /// The heap generation at this thread's latest `fork`, which the child starts from.
    fork_generation: u64,
    stack: Range<u64>,
    slot_index: usize,
    memory: *mut ThreadMemory,
}

/// The state of a tracked thread that interposers use with signals unblocked. A signal handler can interrupt any use
/// of it, so it is only reached through shared references.
struct ThreadLocals {
    /// These three change in a forked child.
    process: Cell<&'static Process>,
    slot: Cell<&'static Slot>,
    tid: Cell<u32>,
    stack_end: u64,
    epoch: Epoch,
    regions: Regions,
    counters: Counters,
    openmp_entries: RuntimeFunctionCache,
    parallel_regions: ParallelRegionStack,
    fork_points: unwind::ForkPoints,
    annotations: Annotations,
    offload: ThreadOffload,
    allocations: AllocationSampler,
    /// Whether a burst is open and in its recording phase.
    is_recording: AtomicBool,
    /// How many more changes of region a synchronized burst continues after, as it must reach the loop.
    synchronized_restarts: AtomicU8,
    translation_nanoseconds: AtomicU64,
    /// Set inside the interposers that track a new thread.
    is_creating_thread: Cell<bool>,
    timer: AtomicI32,
}

/// The one mapping that holds all of a thread's state and stacks.
#[repr(C)]
struct ThreadMemory {
    stacks: [u8; STACKS_BYTES],
    vector_state: [u8; VECTOR_STATE_BYTES],
    thread: Thread,
    locals: ThreadLocals,
    next_free: *mut Self,
}

#[link(name = "c")]
#[link(name = "dl")]
#[link(name = "pthread")]
unsafe extern "C" {}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = start_agent;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn finish() {
        regions::finish_process();
    }
    finish
};

/// Attaches to the session that the environment names, if there is one. Later calls do nothing.
extern "C" fn start_agent() {
    static HAS_STARTED: AtomicBool = AtomicBool::new(false);
    if HAS_STARTED.swap(true, Relaxed) {
        return;
    }
    interpose::resolve_symbols();
    modules::find_rendezvous();
    make_clean_call(|_| {
        let Some(collector) = Collector::attach_session() else { return };
        if !tcb::claim_words() {
            return collector.report_error(ErrorFlag::ControlBlockInUse);
        }
        let Some(process) = Process::register_process(collector) else { return };
        recovery::set_panic_countdown(collector.session.stress_panic.load(Relaxed));
        switch::detect_processor();
        signals::wrap_all_actions();
        interpose::register_lifecycle_handlers();
        Thread::start_main(process);
    });
    if let Some(process) = Process::get_inherited() {
        // Page faults need the modules before the first timer sample does.
        make_clean_call(|_| _ = process.resolve_module(get_switch_address()));
        regions::start_thread(regions::Inheritance::default());
        make_clean_call(|_| ());
    }
}
