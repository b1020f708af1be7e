//! Epochs: the spans between synchronisations. Threads that may run at the same time get the same
//! number, however they are scheduled.
//!
//! ```text
//! | a fresh count, at a thread's creation or a parallel region's start | barriers since: 28 bits |
//! ```
//!
//! A program can pass a million of these a second, so they make no system call.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicU64};

use stridescope_protocol::message::{self, BARRIER_BITS};

use crate::clean_call::make_clean_call;
use crate::{Process, ThreadLocals, sys, tcb};

/// The first epochs of a process all start with a synchronized burst, so that short programs are seen too.
const FIRST_SYNCHRONIZED_BURSTS: u32 = 6;

/// A synchronized burst can run through this many regions.
const SYNCHRONIZED_BURST_REGIONS: u8 = 4;

/// That many more follow at every round of the threads' timer samples.
const EAGER_SYNCHRONIZED_BURSTS: u32 = 8;

/// Threads are one team unless their creator computes this long in between, or waits this long for all to end.
const TEAM_CPU_NANOSECONDS: u64 = 5_000_000;
const TEAM_WALL_NANOSECONDS: u64 = 20_000_000;

/// What a process's threads share.
pub struct Epochs {
    fresh: AtomicU64,
    /// The latest epoch at whose start every thread takes a burst, and how many more are due.
    synchronized_epoch: AtomicU64,
    synchronized_bursts_due: AtomicU32,
    burst_count: AtomicU32,
}

/// Where one thread is. Only it writes these, and its signal handler reads them.
#[derive(Default)]
pub struct Epoch {
    number: AtomicU64,
    region: AtomicU64,
    /// Its index in its team, from 1, or 0 if it is in no team.
    thread_index: AtomicU32,
    own_thread_index: AtomicU32,
    /// How many parallel regions it is in.
    depth: AtomicU32,
    /// The threads that it has created and not joined, and its two clocks at the last creation.
    child_count: AtomicU32,
    last_creation: [AtomicU64; 2],
}

/// What a thread needs to take part in an epoch.
#[derive(Clone, Copy, Default)]
pub struct EpochToken {
    pub number: u64,
    pub region: u64,
}

impl Epochs {
    pub fn new() -> Self {
        Self {
            fresh: AtomicU64::new(1),
            synchronized_epoch: AtomicU64::new(0),
            synchronized_bursts_due: AtomicU32::new(FIRST_SYNCHRONIZED_BURSTS),
            burst_count: AtomicU32::new(0),
        }
    }

    fn allocate_epoch(&self) -> u64 {
        self.fresh.fetch_add(1, Relaxed) << BARRIER_BITS
    }

    /// Timer samples rarely put two threads' bursts into one short epoch. So every few of them schedule a synchronized
    /// one.
    pub fn count_burst(&self, threads: u32) {
        let count = self.burst_count.fetch_add(1, Relaxed);
        let threads = threads.max(1);
        if count.is_multiple_of(if count < EAGER_SYNCHRONIZED_BURSTS * threads { threads } else { 3 * threads }) {
            self.synchronized_bursts_due.fetch_max(1, Relaxed);
        }
    }

    fn claim_synchronized_burst(&self, number: u64) -> bool {
        if self.synchronized_bursts_due.load(Relaxed) > 0 && self.synchronized_epoch.fetch_max(number, Relaxed) < number
        {
            let _ = self.synchronized_bursts_due.try_update(Relaxed, Relaxed, |due| due.checked_sub(1));
        }
        self.synchronized_epoch.load(Relaxed) == number
    }
}

impl Epoch {
    /// For a process's first thread.
    pub fn start_serial(&self, process: &Process) {
        self.number.store(process.epochs.allocate_epoch(), Relaxed);
        self.own_thread_index.store(1, Relaxed);
        [&self.thread_index, &self.child_count].into_iter().for_each(|count| count.store(0, Relaxed));
        self.last_creation.iter().for_each(|clock| clock.store(u64::MAX / 2, Relaxed));
    }

    pub fn is_in_team(&self) -> bool {
        self.thread_index.load(Relaxed) != 0
    }

    pub fn fill_header(&self, burst: &mut message::Burst) {
        burst.epoch = self.number.load(Relaxed);
        burst.thread_index = self.thread_index.load(Relaxed).into();
    }
}

/// The calling thread, as a participant in epochs.
#[derive(Clone, Copy)]
pub struct TeamMember {
    epoch: &'static Epoch,
    process: &'static Process,
    locals: &'static ThreadLocals,
}

impl TeamMember {
    pub fn get_current() -> Option<Self> {
        let locals = ThreadLocals::get_current()?;
        Some(Self { epoch: &locals.epoch, process: locals.process.get(), locals })
    }

    /// An address in the code of its outermost parallel region, or 0.
    pub fn get_region(self) -> u64 {
        self.epoch.region.load(Relaxed)
    }

    /// Ends the burst that is being recorded, and continues in this epoch.
    fn set_epoch(self, number: u64) {
        self.epoch.number.store(number, SeqCst);
        // A timer sample between the two lines starts a burst that has the new epoch already.
        if self.locals.is_recording.load(SeqCst)
            && (self.process.collector.is_exact() || self.process.count_live_threads() > 1)
        {
            // SAFETY: the TCB is this thread's own.
            unsafe { (*tcb::get_current()).limit.store(0, SeqCst) };
        }
    }

    fn begin_team_epoch(self, number: u64) {
        self.epoch.thread_index.store(self.epoch.own_thread_index.load(Relaxed), Relaxed);
        self.set_epoch(number);
        if self.process.count_live_threads() > 1
            && !self.process.collector.is_exact()
            && self.process.epochs.claim_synchronized_burst(number)
        {
            make_clean_call(|caller| {
                caller.into_iter().for_each(|(thread, _)| {
                    thread.synchronized_burst = if thread.may_take_bursts() { SYNCHRONIZED_BURST_REGIONS } else { 0 }
                })
            });
        }
    }

    fn begin_serial_epoch(self) {
        if self.epoch.own_thread_index.load(Relaxed) == 1 && self.epoch.child_count.load(Relaxed) == 0 {
            self.epoch.thread_index.store(0, Relaxed);
        }
        self.set_epoch(self.process.epochs.allocate_epoch());
    }

    /// Returns the epoch and thread index of the thread that is about to be created.
    pub fn prepare_thread_creation(self, thread_number: u32) -> (u64, u32) {
        // An OpenMP runtime's threads get their epochs from its regions.
        if self.epoch.depth.load(Relaxed) > 0 {
            return (0, thread_number + 1);
        }
        let translation_nanoseconds = self.locals.translation_nanoseconds.load(Relaxed);
        let now = [sys::read_thread_cpu_nanoseconds(), sys::read_wall_nanoseconds()]
            .map(|nanoseconds| nanoseconds.wrapping_sub(translation_nanoseconds));
        let [cpu, wall] =
            [0, 1].map(|clock| now[clock].wrapping_sub(self.epoch.last_creation[clock].swap(now[clock], Relaxed)));
        // The new thread is counted already.
        let is_new_team =
            cpu > TEAM_CPU_NANOSECONDS || wall > TEAM_WALL_NANOSECONDS && self.process.count_live_threads() <= 2;
        if is_new_team && self.epoch.own_thread_index.load(Relaxed) == 1 {
            self.set_epoch(self.process.epochs.allocate_epoch());
        }
        self.epoch.thread_index.store(self.epoch.own_thread_index.load(Relaxed), Relaxed);
        (self.epoch.number.load(Relaxed), self.epoch.child_count.fetch_add(1, Relaxed) + 2)
    }

    pub fn join_creator_epoch(self, (number, thread_index): (u64, u32)) {
        self.epoch.own_thread_index.store(thread_index, Relaxed);
        if number != 0 {
            self.begin_team_epoch(number);
        }
    }

    pub fn record_join(self) {
        let _ = self.epoch.child_count.try_update(Relaxed, Relaxed, |children| children.checked_sub(1));
        if self.epoch.depth.load(Relaxed) == 0 && self.epoch.own_thread_index.load(Relaxed) == 1 {
            self.epoch.last_creation.iter().for_each(|clock| clock.store(u64::MAX / 2, Relaxed));
            self.begin_serial_epoch();
        }
    }

    /// Publishes what was done before a barrier. Nothing is compared until it is passed.
    pub fn suspend_epoch(self) -> u64 {
        let number = self.epoch.number.load(Relaxed);
        self.set_epoch(0);
        number
    }

    /// Like [`TeamMember::suspend_epoch`], for a barrier in which the thread may run tasks.
    pub fn enter_barrier(self) -> u64 {
        let number = self.epoch.number.load(Relaxed);
        self.set_epoch(number);
        number
    }

    pub fn leave_barrier(self, number: u64) {
        // A nested team's barrier says nothing of the outer team.
        if number == 0 || self.epoch.depth.load(Relaxed) > 1 {
            self.set_epoch(number)
        } else {
            self.begin_team_epoch(number + 1)
        }
    }

    /// Called by the thread that starts a parallel region, before its team runs.
    pub fn open_region(self, region: u64) -> EpochToken {
        let outer = self.enter_barrier();
        match self.epoch.depth.load(Relaxed) {
            0 => EpochToken { number: self.process.epochs.allocate_epoch(), region },
            _ => EpochToken { number: outer, region: self.get_region() },
        }
    }

    /// Counts one more level of regions. It is called once by each thread of the team.
    pub fn push_level(self) {
        self.epoch.depth.store(self.epoch.depth.load(Relaxed) + 1, Relaxed);
    }

    pub fn join_region(self, token: EpochToken) {
        self.epoch.region.store(token.region, Relaxed);
        self.begin_team_epoch(token.number);
    }

    /// Leaves a level. `has_opened` is for the thread that started the region, once it has ended.
    pub fn pop_level(self, has_opened: bool) {
        let depth = self.epoch.depth.load(Relaxed).saturating_sub(1);
        self.epoch.depth.store(depth, Relaxed);
        if has_opened && depth == 0 {
            self.epoch.region.store(0, Relaxed);
            self.begin_serial_epoch();
        }
    }

    /// Identifies this thread.
    pub fn get_id(self) -> usize {
        core::ptr::from_ref(self.epoch) as usize
    }
}
