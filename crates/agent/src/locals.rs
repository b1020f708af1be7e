//! The methods of [`ThreadLocals`], and the thread's sampling timer.
//!
//! A signal handler can interrupt any use of it, so it is only ever reached through shared references.
//! [`crate::Thread`] has the rest, which needs signals blocked.

use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64};

use stridescope_protocol::session::{ErrorFlag, Slot};

use crate::counters::Counters;
use crate::epoch::Epoch;
use crate::interpose::{AllocationSampler, Annotations, ParallelRegionStack, RuntimeFunctionCache, ThreadOffload};
use crate::regions::Regions;
use crate::signal_set::SAMPLE_SIGNAL;
use crate::unwind::ForkPoints;
use crate::{Process, ThreadLocals, sys, tcb};

/// The kernel fires CPU timers only at its own tick, which is every 1 to 10 ms.
const TIMER_PERIOD_NANOSECONDS: i64 = 1_000_000;

/// The first expiry is early, so that threads shorter than a period are sampled too.
const FIRST_EXPIRY_NANOSECONDS: i64 = 1_000;

const NO_TIMER: i32 = -1;

impl ThreadLocals {
    pub fn new(process: &'static Process, slot: &'static Slot, stack_end: u64) -> Self {
        Self {
            process: Cell::new(process),
            slot: Cell::new(slot),
            tid: Cell::new(sys::get_tid()),
            stack_end,
            epoch: Epoch::default(),
            regions: Regions::default(),
            counters: Counters::default(),
            openmp_entries: RuntimeFunctionCache::default(),
            parallel_regions: ParallelRegionStack::default(),
            fork_points: ForkPoints::new(),
            annotations: Annotations::default(),
            offload: ThreadOffload::default(),
            allocations: AllocationSampler::new(process.collector.is_exact()),
            is_recording: AtomicBool::new(false),
            synchronized_restarts: AtomicU8::new(0),
            translation_nanoseconds: AtomicU64::new(0),
            is_creating_thread: Cell::new(false),
            timer: AtomicI32::new(NO_TIMER),
        }
    }

    /// The calling thread's, if it is tracked. A child of `vfork` finds its parent's.
    #[inline(always)]
    pub fn get_current() -> Option<&'static Self> {
        // SAFETY: in a claimed TCB the pointer is null or leads to memory that is never unmapped.
        tcb::is_claimed().then(|| unsafe { (*tcb::get_current()).locals.load(Relaxed).as_ref() }).flatten()
    }

    pub fn set_counting(&self, is_counting: bool) {
        self.counters.set_running(&self.process.get().collector.session.counters, is_counting);
    }

    /// Runs the agent's own work, with the counters stopped.
    pub fn run_uncounted<R>(&self, work: impl FnOnce() -> R) -> R {
        self.set_counting(false);
        let result = work();
        self.set_counting(true);
        result
    }

    /// Starts a timer on the calling thread's CPU clock, so that it never interrupts a sleep.
    pub fn start_timer(&self) {
        // SAFETY: zero is valid for every field.
        let mut event: libc::sigevent = unsafe { core::mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = SAMPLE_SIGNAL;
        event.sigev_notify_thread_id = self.tid.get() as i32;
        let [it_interval, it_value] =
            [TIMER_PERIOD_NANOSECONDS, FIRST_EXPIRY_NANOSECONDS].map(|tv_nsec| libc::timespec { tv_sec: 0, tv_nsec });
        let times = libc::itimerspec { it_interval, it_value };
        let mut timer = NO_TIMER;
        let clock = libc::CLOCK_THREAD_CPUTIME_ID as u64;
        // SAFETY: the kernel reads `event` and `times`, and writes one `int`.
        let has_started = unsafe {
            sys::make_syscall(libc::SYS_timer_create, [clock, &raw const event as u64, &raw mut timer as u64]) == 0
                && sys::make_syscall(libc::SYS_timer_settime, [timer as u64, 0, &raw const times as u64]) == 0
        };
        if !has_started {
            self.process.get().collector.report_error(ErrorFlag::NoTimer);
        }
        self.timer.store(timer, Relaxed);
    }

    /// Any thread of the process may call this.
    pub fn delete_timer(&self) {
        let timer = self.timer.swap(NO_TIMER, Relaxed);
        if timer != NO_TIMER {
            // SAFETY: the timer is the agent's.
            unsafe { sys::make_syscall(libc::SYS_timer_delete, [timer as u64]) };
        }
    }
}
