//! The methods of [`Process`]: its list of threads, its messages and its heap generations.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64};

use stridescope_protocol::message::{Frame, HeapChange, HeapChanged, Message};
use stridescope_protocol::session::{NO_OPEN_BURST, Slot, SlotState};
use zerocopy::IntoBytes;

use crate::collector::{Collector, Priority};
use crate::dispatch::sampling::UnsampledTime;
use crate::epoch::Epochs;
use crate::lock::Lock;
use crate::modules::Modules;
use crate::tcb::Tcb;
use crate::translate::Translation;
use crate::{ListedThread, Process, ThreadLocals, interpose, regions, sys};

/// How long an ending process waits for its other threads to publish their bursts.
const FLUSH_NANOSECONDS: u64 = 500_000_000;

static PROCESS: AtomicPtr<Process> = AtomicPtr::new(core::ptr::null_mut());

/// The size from which an allocation is sent for as long as possible.
const LARGE_ALLOCATION_BYTES: u64 = 1 << 20;

impl Process {
    /// The process, which in a child of `vfork` or of a bare `clone` is still the parent's.
    pub fn get_inherited() -> Option<&'static Self> {
        // SAFETY: the pointer is null or a leaked `Process`.
        unsafe { PROCESS.load(Acquire).as_ref() }
    }

    /// The process, if it is the one that runs this code.
    pub fn get_current() -> Option<&'static Self> {
        Self::get_inherited().filter(|process| process.pid == sys::get_pid())
    }

    pub fn clear_current() {
        PROCESS.store(core::ptr::null_mut(), Release);
    }

    pub fn register_process(collector: &'static Collector) -> Option<&'static Self> {
        let number = collector.session.last_process.fetch_add(1, Relaxed) + 1;
        let process = Box::leak(Box::new(Self {
            collector,
            pid: sys::get_pid(),
            modules: Modules::new(),
            translation: Translation::default(),
            epochs: Epochs::new(),
            offload: interpose::ProcessOffload::new(),
            region_names: regions::Names::new()?,
            generation: AtomicU64::new(0),
            heap_lost_nanoseconds: AtomicU64::new(0),
            burst_suspensions: AtomicU32::new(0),
            unsampled_time: UnsampledTime::new(),
            next_thread_number: AtomicU32::new(0),
            live_thread_count: AtomicU32::new(0),
            number,
            slot: collector.claim_slot(number, Slot::PROCESS)?.1,
            counter_table_slot: Lock::new(None),
            threads: Lock::new(Vec::new()),
        }));
        PROCESS.store(process, Release);
        Some(process)
    }

    pub fn count_live_threads(&self) -> u32 {
        self.live_thread_count.load(Relaxed)
    }

    pub fn allocate_thread_number(&self) -> u32 {
        self.live_thread_count.fetch_add(1, Relaxed);
        self.next_thread_number.fetch_add(1, Relaxed)
    }

    pub fn add_thread(&self, tcb: *const Tcb, locals: &'static ThreadLocals) {
        self.threads.with_locked(|threads| threads.push(ListedThread { tcb, slot: locals.slot.get(), locals }));
    }

    /// # Safety
    /// `locals` are the calling thread's, which will not use its slot again.
    pub unsafe fn remove_thread(&self, slot_index: usize, locals: &ThreadLocals) {
        self.threads.with_locked(|threads| threads.retain(|thread| !core::ptr::eq(thread.locals, locals)));
        self.live_thread_count.fetch_sub(1, Relaxed);
        self.collector.session.states[slot_index].store(SlotState::Finished as u8, Release);
        // SAFETY: the caller and the list were the only users of this mapping.
        unsafe { sys::unmap_memory(core::ptr::from_ref(locals.slot.get()) as u64, size_of::<Slot>()) };
    }

    /// No thread is listed or visited meanwhile.
    pub fn with_thread_list_locked(&self, work: impl FnOnce()) {
        self.threads.with_locked(|_| work());
    }

    /// `visit` may use only those fields that are atomic.
    pub fn for_each_thread(&self, visit: impl FnMut(&'static ThreadLocals)) {
        self.threads.with_locked(|threads| threads.iter().map(|thread| thread.locals).for_each(visit));
    }

    /// Ends the timers, and hides each thread's state from the interposers.
    pub fn release_threads(&self) {
        self.threads.with_locked(|threads| {
            for thread in threads {
                thread.locals.delete_timer();
                // SAFETY: a listed thread's TCB is valid.
                unsafe { (*thread.tcb).locals.store(core::ptr::null_mut(), Relaxed) };
            }
        });
    }

    pub fn allows_bursts(&self) -> bool {
        self.burst_suspensions.load(SeqCst) == 0 && self.heap_lost_nanoseconds.load(SeqCst) == 0
    }

    /// Returns `None` if the message was dropped.
    pub fn emit_message<M: Message>(&self, message: &M, tail: &[u8], priority: Priority) -> Option<()> {
        // SAFETY: the lock makes this thread the only writer.
        self.threads
            .with_locked(|_| unsafe { self.collector.send_message(&self.slot.messages, message, tail, priority) })
    }

    /// Begins a new heap generation and returns its number, unless the change was dropped. Open bursts end, since
    /// their addresses belong to the old one.
    pub fn emit_heap_change(
        &self,
        change: HeapChange,
        range: Range<u64>,
        module: u16,
        frames: &[Frame],
    ) -> Option<u64> {
        let start = range.start;
        let bytes = range.end.wrapping_sub(range.start);
        // A dropped allocation only has no name. After any other drop, names could be wrong.
        let priority = match change {
            HeapChange::Allocated if bytes >= LARGE_ALLOCATION_BYTES => Priority::Normal,
            HeapChange::Allocated | HeapChange::AllocatedSample => Priority::Low,
            _ => Priority::High,
        };
        self.threads.with_locked(|threads| {
            let nanoseconds = sys::read_wall_nanoseconds();
            let message = HeapChanged { change: change as u64, start, bytes, module: module.into(), nanoseconds };
            let generation = match self.heap_lost_nanoseconds.load(Relaxed) {
                0 => self.send_heap_change(&message, frames, priority),
                _ => None,
            };
            if generation.is_none() && priority == Priority::High {
                let _ = self.heap_lost_nanoseconds.compare_exchange(0, nanoseconds, SeqCst, Relaxed);
            }
            for thread in threads.iter().filter(|thread| thread.slot.open_generation.load(SeqCst) != NO_OPEN_BURST) {
                // SAFETY: a listed thread's TCB is valid.
                unsafe { (*thread.tcb).limit.store(0, SeqCst) };
            }
            generation
        })
    }

    /// The lock on `threads` must be held.
    fn send_heap_change(&self, message: &HeapChanged, frames: &[Frame], priority: Priority) -> Option<u64> {
        let parts = (HeapChanged::KIND, message.as_bytes(), frames.as_bytes());
        let advance_generation = || self.generation.fetch_add(1, SeqCst) + 1;
        // SAFETY: the lock makes this thread the only writer.
        unsafe { self.collector.send_parts(&self.slot.messages, parts, priority, advance_generation) }
    }

    /// Once the collector reads again after it has missed a change, makes it forget all objects but the globals.
    pub fn resynchronize_heap(&self) {
        if self.heap_lost_nanoseconds.load(Relaxed) == 0 || self.slot.messages.is_filling_up() {
            return;
        }
        self.threads.with_locked(|_| {
            let nanoseconds = self.heap_lost_nanoseconds.load(Relaxed);
            let create_message = |change: HeapChange, range: &Range<u64>, module: u16| {
                let start = range.start;
                let bytes = range.end - range.start;
                HeapChanged { change: change as u64, start, bytes, module: module.into(), nanoseconds }
            };
            let modules = self.modules.iter().map(|module| (HeapChange::Module, &module.extent, module.number));
            let mut changes = [(HeapChange::Unmapped, &(0..u64::MAX), 0)].into_iter().chain(modules);
            let send = |(change, range, module)| {
                self.send_heap_change(&create_message(change, range, module), &[], Priority::High).is_some()
            };
            if nanoseconds != 0 && changes.all(send) {
                self.heap_lost_nanoseconds.store(0, SeqCst);
            }
        });
    }

    /// Makes every thread leave the block that it is in and publish its burst.
    pub fn flush_bursts(&self) {
        let generation = self.emit_heap_change(HeapChange::Unmapped, 0..0, 0, &[]).unwrap_or(NO_OPEN_BURST);
        let deadline = sys::read_wall_nanoseconds() + FLUSH_NANOSECONDS;
        let is_open = |thread: &ListedThread| thread.slot.open_generation.load(SeqCst) < generation;
        while self.threads.with_locked(|threads| threads.iter().any(is_open)) && sys::read_wall_nanoseconds() < deadline
        {
            sys::sleep_briefly();
        }
    }
}
