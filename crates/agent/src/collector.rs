//! The connection to the collector: the shared session, its slots, and what happens when a ring is full.

use alloc::boxed::Box;
use alloc::ffi::CString;
use core::ffi::CStr;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use stridescope_protocol::message::Message;
use stridescope_protocol::ring::Ring;
use stridescope_protocol::session::{
    ErrorFlag, Header, MAX_SLOTS, NO_OPEN_BURST, SESSION_VARIABLE, Session, Slot, SlotState,
};
use zerocopy::{FromZeros, IntoBytes};

use crate::signal_set::{SAMPLE_SIGNAL, get_bit, get_mask};
use crate::{detach, recovery, sys};

/// A wait starts with this many short pauses, and continues in steps of 1 ms. Counting steps, not time, leaves out the
/// time for which the whole job is suspended.
const SHORT_PAUSES: u32 = 100;

/// How long the collector may make no progress before a wait ends: for a request to terminate, and otherwise.
const TERMINATION_TIMEOUT_MILLISECONDS: u32 = 100;
const STALL_TIMEOUT_MILLISECONDS: u32 = 1000;

const TERMINATION_SIGNALS: u64 = {
    use libc::*;
    get_mask(&[SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGXCPU])
};

/// Under `ulimit -v`, a slot is reached through views of at most this many.
const SLOTS_PER_LIMITED_VIEW: usize = 2;

/// Set by a thread that has a signal pending while it waits for a lock, whose holder may be waiting for the collector.
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Collector {
    pub session: &'static Session,
    /// The session variable's value, for children whose environment was emptied.
    pub variable: CString,
    path: CString,
    has_exited: AtomicBool,
}

/// In a sampled run, how full a ring may be before a message is dropped. An exact run waits for space.
#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    /// Up to half.
    Low,
    /// Up to three quarters.
    Normal,
    High,
    /// An event of which the profile has exact totals. It waits while the collector makes progress.
    Counted,
}

/// A wait for the collector, which ends if that makes no progress.
#[derive(Default)]
pub struct Wait {
    progress: u64,
    pause_count: u32,
}

pub fn forward_interruption() {
    if get_pending_program_signals() != 0 {
        IS_INTERRUPTED.store(true, Relaxed);
    }
}

fn get_pending_program_signals() -> u64 {
    sys::get_pending_signals() & !get_bit(SAMPLE_SIGNAL)
}

impl Collector {
    pub fn attach_session() -> Option<&'static Self> {
        // SAFETY: the result is null or a string of the environment, which is copied immediately.
        let variable = unsafe { libc::getenv(SESSION_VARIABLE.as_ptr()).as_ref().map(|text| CStr::from_ptr(text)) }?;
        let (inode, path) = variable.to_str().ok()?.split_once(':')?;
        let path = CString::new(path).ok()?;
        if sys::get_inode(&path).ok()? != inode.parse::<u64>().ok()? {
            return None;
        }
        let file = sys::File::open(&path, libc::O_RDWR)?;
        // A collector of another version has another layout, of which nothing may be read or written.
        let mut header = Header::new_zeroed();
        if file.read(header.as_mut_bytes())? != size_of::<Header>() || header != Header::CURRENT {
            return None;
        }
        let bytes = size_of::<Session>() as u64;
        let protection = (libc::PROT_READ | libc::PROT_WRITE) as u64;
        // SAFETY: a new mapping changes no existing memory.
        let start = sys::check_mapping(unsafe {
            sys::make_syscall(libc::SYS_mmap, [0, bytes, protection, libc::MAP_SHARED as u64, file.0])
        })?;
        // SAFETY: the advice keeps the rings, which are mapped from this one, out of core dumps. The
        // file starts with a `Session`, whose fields are atomic or never written again, and stays mapped.
        let session = unsafe {
            sys::make_syscall(libc::SYS_madvise, [start.as_ptr() as u64, bytes, libc::MADV_DONTDUMP as u64]);
            start.cast::<Session>().as_ref()
        };
        Some(Box::leak(Box::new(Self { session, variable: variable.into(), path, has_exited: AtomicBool::new(false) })))
    }

    pub fn is_exact(&self) -> bool {
        self.session.exact.load(Relaxed) != 0
    }

    pub fn is_stressed(&self) -> bool {
        self.session.stress_bursts.load(Relaxed) != 0
    }

    pub fn is_capturing(&self) -> bool {
        self.session.capturing.load(Relaxed) != 0 && self.is_reading()
    }

    pub fn has_only_region(&self) -> bool {
        self.session.only_region.load(Relaxed) != 0
    }

    /// False permanently once either side has stopped.
    pub fn is_reading(&self) -> bool {
        self.session.closed.load(Relaxed) == 0
            && !self.has_exited.load(Relaxed)
            && !recovery::has_failed()
            && !detach::is_detached()
    }

    pub fn report_error(&self, flag: ErrorFlag) {
        if self.session.error_flags.load(Relaxed) & flag as u32 == 0 {
            self.session.error_flags.fetch_or(flag as u32, Relaxed);
        }
    }

    pub fn count_dropped_event(&self) {
        self.session.dropped_events.fetch_add(1, Relaxed);
    }

    pub fn count_agent_time(&self, nanoseconds: u64) {
        self.session.agent_nanoseconds.fetch_add(nanoseconds, Relaxed);
    }

    pub fn ring_doorbell(&self) {
        self.session.doorbell.fetch_add(1, Release);
        // SAFETY: waking a futex touches no memory.
        unsafe {
            sys::make_syscall(libc::SYS_futex, [self.session.doorbell.as_ptr() as u64, libc::FUTEX_WAKE as u64, 1])
        };
    }

    /// Reserves space for a message, or returns `None` if it has to be dropped.
    ///
    /// # Safety
    /// The caller is the ring's only writer.
    pub unsafe fn reserve_message<const WORDS: usize>(
        &self,
        ring: &Ring<WORDS>,
        words: usize,
        priority: Priority,
    ) -> Option<*mut u64> {
        let may_wait = self.is_exact() || priority == Priority::Counted;
        let mut wait = Wait::default();
        let max_unread_words = match priority {
            Priority::Low if !may_wait => WORDS / 2,
            Priority::Normal if !may_wait => WORDS / 4 * 3,
            _ => WORDS,
        };
        while self.is_reading() {
            if ring.count_unread_words() <= max_unread_words
                // SAFETY: the caller is the only writer.
                && let Some(body) = unsafe { ring.reserve(words) }
            {
                return Some(body);
            }
            if !may_wait || ring.is_marked_stalled() {
                break;
            }
            if !self.wait_for_progress(&mut wait, ring.get_read_position()) {
                ring.mark_stalled();
            }
        }
        None
    }

    /// Pauses once. Returns false if the wait must end: `progress` has not changed for too long, and either the run is
    /// sampled, or the program has a signal to take. A signal cannot be delivered in the middle of the agent's work.
    pub fn wait_for_progress(&self, wait: &mut Wait, progress: u64) -> bool {
        if core::mem::replace(&mut wait.progress, progress) != progress || wait.pause_count == 0 {
            wait.pause_count = 0;
            IS_INTERRUPTED.store(false, Relaxed);
        }
        wait.pause_count = wait.pause_count.saturating_add(1);
        self.ring_doorbell();
        let Some(milliseconds) = wait.pause_count.checked_sub(SHORT_PAUSES) else {
            sys::sleep_briefly();
            return true;
        };
        sys::sleep_nanoseconds(1_000_000);
        // The path is one of the collector's descriptors, so it goes even while the collector is a zombie.
        if sys::get_inode(&self.path) == Err(libc::ENOENT) {
            self.has_exited.store(true, Relaxed);
        }
        let must_end = match (milliseconds, get_pending_program_signals()) {
            (STALL_TIMEOUT_MILLISECONDS.., pending) => !self.is_exact() || pending != 0 || IS_INTERRUPTED.load(Relaxed),
            (TERMINATION_TIMEOUT_MILLISECONDS.., pending) => pending & TERMINATION_SIGNALS != 0,
            _ => false,
        };
        !must_end && self.is_reading()
    }

    /// Returns `None` if the message was dropped.
    ///
    /// # Safety
    /// The caller is the ring's only writer.
    pub unsafe fn send_message<M: Message, const WORDS: usize>(
        &self,
        ring: &Ring<WORDS>,
        message: &M,
        tail: &[u8],
        priority: Priority,
    ) -> Option<()> {
        // SAFETY: the caller is the only writer.
        unsafe { self.send_parts(ring, (M::KIND, message.as_bytes(), tail), priority, || ()) }
    }

    /// Calls `before_commit` once the message is sure to be sent, and before the collector can see it.
    ///
    /// # Safety
    /// The caller is the ring's only writer.
    #[inline]
    pub unsafe fn send_parts<R, const WORDS: usize>(
        &self,
        ring: &Ring<WORDS>,
        (kind, fixed, tail): (u32, &[u8], &[u8]),
        priority: Priority,
        before_commit: impl FnOnce() -> R,
    ) -> Option<R> {
        let words = (fixed.len() + tail.len()).div_ceil(8);
        let was_filling_up = ring.is_filling_up();
        // SAFETY: the caller is the only writer.
        let Some(body) = (unsafe { self.reserve_message(ring, words, priority) }) else {
            if self.is_reading() {
                self.count_dropped_event();
            }
            return None;
        };
        let result = before_commit();
        // SAFETY: what is written was reserved.
        unsafe {
            body.cast::<u8>().copy_from_nonoverlapping(fixed.as_ptr(), fixed.len());
            body.cast::<u8>().add(fixed.len()).copy_from_nonoverlapping(tail.as_ptr(), tail.len());
            ring.commit(kind, words);
        }
        if ring.is_filling_up() && !was_filling_up {
            self.ring_doorbell();
        }
        Some(result)
    }

    pub fn claim_slot(&self, process: u32, thread: u32) -> Option<(usize, &'static Slot)> {
        if !self.is_reading() {
            return None;
        }
        let states = &self.session.states;
        let claim = |&index: &usize| {
            states[index].load(Relaxed) == SlotState::Free as u8
                && states[index]
                    .compare_exchange(SlotState::Free as u8, SlotState::Claimed as u8, Acquire, Relaxed)
                    .is_ok()
        };
        let index = (0..MAX_SLOTS).find(claim);
        let Some((index, slot)) = index.and_then(|index| Some((index, self.map_slot(index)?))) else {
            index.inspect(|&index| states[index].store(SlotState::Free as u8, Release));
            self.report_error(ErrorFlag::NoSlot);
            return None;
        };
        slot.process.store(process, Relaxed);
        // In a PID namespace our own ids mean nothing to the collector, which would take us for dead and stop reading.
        let (pid, tid) = sys::read_proc_ids().unwrap_or_else(|| (sys::get_pid(), sys::get_tid()));
        slot.pid.store(pid, Relaxed);
        slot.tid.store(tid, Relaxed);
        slot.address.store(core::ptr::from_ref(slot) as u64, Relaxed);
        slot.thread.store(thread, Relaxed);
        slot.has_gaps.store(0, Relaxed);
        slot.thread_pointer.store(crate::tcb::get_thread_pointer(), Relaxed);
        slot.open_generation.store(NO_OPEN_BURST, Relaxed);
        self.session.slots_used.fetch_max(index as u32 + 1, SeqCst);
        states[index].store(SlotState::Live as u8, SeqCst);
        // The collector frees the slots of ended threads only when it polls.
        if index % 32 == 31 {
            self.ring_doorbell();
        }
        Some((index, slot))
    }

    /// Maps a slot without a descriptor: `mremap` of zero bytes makes a second, longer view of the file.
    fn map_slot(&self, index: usize) -> Option<&'static Slot> {
        let is_limited = sys::get_soft_limit(libc::RLIMIT_AS) != libc::RLIM_INFINITY;
        let slots_per_view = if is_limited { SLOTS_PER_LIMITED_VIEW } else { MAX_SLOTS };
        let mut source = core::ptr::from_ref(self.session) as u64;
        let mut source_offset = 0;
        // A view inherits the lock that `mlockall` put on its source, and would be made resident.
        sys::unlock_memory(source, size_of::<Session>());
        for next_index in (index % slots_per_view..=index).step_by(slots_per_view) {
            let skipped_bytes = Slot::get_offset(next_index) - source_offset;
            let arguments = [source, 0, (skipped_bytes + size_of::<Slot>()) as u64, libc::MREMAP_MAYMOVE as u64];
            // SAFETY: the view is new. Its front, and a source that was an earlier view, are used by nothing.
            unsafe {
                let view = sys::check_mapping(sys::make_syscall(libc::SYS_mremap, arguments));
                if source_offset != 0 {
                    sys::unmap_memory(source, size_of::<Slot>());
                }
                let view = view?.as_ptr() as u64;
                sys::unmap_memory(view, skipped_bytes);
                source = view + skipped_bytes as u64;
                source_offset = Slot::get_offset(next_index);
            }
        }
        // SAFETY: the mapping has the size of a `Slot`, for which any bytes are valid.
        Some(unsafe { &*(source as *const Slot) })
    }
}
