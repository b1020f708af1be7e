//! The regions that a thread is in, with their times and counts.
//!
//! A begin or an end makes no system call unless there are counters. Whatever allocates runs in a clean call.

mod names;
mod nesting;
mod tree;

use alloc::boxed::Box;
use core::cell::Cell;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, compiler_fence};

use stridescope_counters::read_time_stamp;
use stridescope_protocol::counter_table::RegionTotals;
use stridescope_protocol::counters::MAX_READING_WORDS;
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::session::{ErrorFlag, Slot};

use self::tree::Tree;
use crate::clean_call::{get_switch_address, make_clean_call};
use crate::counters::Counters;
use crate::{Process, Thread, ThreadLocals, recovery, tcb};

pub use self::names::Names;

/// The token of a region that may end while regions that began in it continue.
pub const OVERLAPPING: u64 = 1;
const PARALLEL: u64 = 2;

pub struct Region {
    pub number: u32,
    /// Its name, or what [`names::create_parallel_key`] makes.
    pub key: &'static [u8],
    pub is_parallel: bool,
    pub is_selected: bool,
}

#[derive(Default)]
pub struct Regions {
    /// The innermost named region, or else the parallel one.
    pub tag: AtomicU32,
    context: Cell<Context>,
    inherited: Cell<Inheritance>,
    /// Set while the tree is in use, so that a signal's handler leaves it alone.
    is_busy: AtomicBool,
    tree: Cell<*mut Tree>,
}

#[derive(Clone, Copy, Default)]
struct Context {
    named: u32,
    parallel: u32,
    is_selected: bool,
}

/// What a thread passes on to those that work for it, for as long as its region stays open.
#[derive(Clone, Copy, Default)]
pub struct Inheritance {
    context: Context,
    owner: *const RegionTotals,
    closings: u64,
}

/// Which open region is meant.
#[derive(Clone, Copy)]
pub enum RegionEnd<'a> {
    Name(&'a [u8]),
    /// The innermost that began with this token. If none did, it is not an error.
    Token(u64),
}

/// Exclusive access to the calling thread's tree.
struct TreeGuard {
    process: &'static Process,
    slot: &'static Slot,
    regions: &'static Regions,
    counters: &'static Counters,
    tree: &'static mut Tree,
}

#[inline]
pub fn begin_region(name: &[u8], token: u64) {
    with_tree(|guard| guard.begin_region(names::truncate_name(name), token));
}

#[inline]
pub fn end_region(region_end: RegionEnd) {
    with_tree(|guard| guard.end_region(region_end));
}

/// The region of this name, for callers that are given a name long before they begin it.
pub fn intern_region(name: &[u8]) -> Option<&'static Region> {
    with_tree(|guard| guard.tree.intern_name(guard.process, names::truncate_name(name)).map(|name| name.region))
        .flatten()
}

/// Adds a range that began at this time stamp, on any thread.
pub fn add_detached(region: &Region, began: u64) {
    with_tree(|guard| guard.tree.add_detached(guard.process, region.key, read_time_stamp().saturating_sub(began)));
}

/// Called by the thread that starts a parallel region at `code`, before its team runs.
pub fn open_parallel(code: u64) -> Inheritance {
    let inheritance = |guard: &mut TreeGuard| {
        let name = guard.tree.intern_name(guard.process, &names::create_parallel_key(code))?;
        let region = name.region;
        let node = guard.tree.get_node(guard.process, name)?;
        Some(Inheritance::new(guard.regions.context.get().enter_region(region), node.totals))
    };
    with_tree(inheritance).flatten().unwrap_or_default()
}

/// Called by each thread of a team around its own work. A helper is one that did not start the region.
pub fn begin_parallel(code: u64, inheritance: Inheritance, is_helper: bool) {
    with_tree(|guard| {
        if is_helper {
            guard.regions.inherited.set(inheritance);
            guard.regions.context.set(inheritance.context);
        }
        guard.begin_region(&names::create_parallel_key(code), PARALLEL);
    });
}

pub fn end_parallel() {
    end_region(RegionEnd::Token(PARALLEL));
}

/// What a thread that is about to be created starts with.
pub fn get_inheritance() -> Inheritance {
    let inheritance = |guard: &mut TreeGuard| {
        Some(Inheritance::new(guard.regions.context.get(), guard.tree.open.last()?.node.totals))
    };
    let has_tree = ThreadLocals::get_current().is_some_and(|locals| !locals.regions.tree.get().is_null());
    if has_tree { with_tree(inheritance).flatten().unwrap_or_default() } else { Inheritance::default() }
}

/// Starts the calling thread's counters, if there are any.
pub fn start_thread(inheritance: Inheritance) {
    let Some((process, slot, regions, counters)) = get_thread_parts() else { return };
    let setup = &process.collector.session.counters;
    if setup.count > 0 {
        make_clean_call(|caller| {
            caller.into_iter().for_each(|(thread, _)| {
                let started = super::sys::read_thread_cpu_nanoseconds();
                // After a fork, this is what emits the modules.
                process.resolve_module(get_switch_address());
                thread.populate_for_counters();
                thread.clock.add_overhead(super::sys::read_thread_cpu_nanoseconds() - started);
            })
        });
        with_tree(|_| counters.start_groups(setup));
    }
    regions.inherited.set(inheritance);
    regions.switch_context(inheritance.context, read_time_stamp(), process, slot);
}

/// Ends the calling thread's regions and counters.
pub fn stop_thread() {
    let Some((process, slot, regions, counters)) = get_thread_parts().filter(|parts| !parts.2.tree.get().is_null())
    else {
        return;
    };
    with_tree(|guard| guard.end_all());
    regions.is_busy.store(true, Relaxed);
    counters.close_groups(&process.collector.session.counters, false);
    // SAFETY: `with_tree` made the box, and the thread releases it.
    let take_tree = || *unsafe { Box::from_raw(regions.tree.replace(core::ptr::null_mut())) };
    make_clean_call(|_| process.with_thread_list_locked(|| process.region_names.retire_tree(take_tree(), slot)));
}

/// Gives a forked child totals of its own, in the regions that its parent was in.
pub fn restart_after_fork() {
    let Some((_, _, regions, _)) = get_thread_parts() else { return };
    let parent_tree = regions.tree.replace(core::ptr::null_mut());
    regions.is_busy.store(false, Relaxed);
    regions.tag.store(0, Relaxed);
    start_thread(Inheritance::default());

    // SAFETY: the parent's tree is in private memory, which is never freed here.
    for open in unsafe { parent_tree.as_ref() }.map_or(&[][..], |tree| &tree.open[1..]) {
        with_tree(|guard| {
            guard.begin_region(open.node.name.region.key, open.token);
            guard.tree.decrement_calls();
        });
    }
}

/// Takes the last readings of a process that is about to end or call `exec`.
pub fn finish_process() {
    let Some((process, ..)) = get_thread_parts().filter(|parts| parts.0.region_names.is_used() && Thread::is_tracked())
    else {
        return;
    };
    with_tree(|guard| guard.take_reading(|tree, reading| tree.store_latest_reading(reading)));
    // SAFETY: a thread frees its tree only under the lock that is held here.
    let store_reading =
        |locals: &ThreadLocals| unsafe { locals.regions.store_latest_reading(process, &locals.counters, false) };
    make_clean_call(|_| process.for_each_thread(store_reading));
}

#[inline]
fn get_thread_parts() -> Option<(&'static Process, &'static Slot, &'static Regions, &'static Counters)> {
    ThreadLocals::get_current()
        .map(|locals| (locals.process.get(), locals.slot.get(), &locals.regions, &locals.counters))
}

#[inline]
fn with_tree<R>(work: impl FnOnce(&mut TreeGuard) -> R) -> Option<R> {
    #[cold]
    fn start_late() -> Option<(&'static Process, &'static Slot, &'static Regions, &'static Counters)> {
        // A library's constructor can run before the agent's.
        crate::start_agent();
        get_thread_parts().or_else(|| {
            Process::get_inherited().and_then(|process| {
                process.collector.report_error(ErrorFlag::UnseenRegions);
                None
            })
        })
    }
    let (process, slot, regions, counters) = get_thread_parts().or_else(start_late)?;
    if regions.is_busy.load(Relaxed) {
        return None;
    }
    regions.is_busy.store(true, Relaxed);
    compiler_fence(SeqCst);
    if regions.tree.get().is_null() {
        make_clean_call(|caller| {
            regions.tree.set(
                caller
                    .and_then(|(thread, _)| Tree::new(process, slot, thread.start_cycles))
                    .map_or(core::ptr::null_mut(), Box::into_raw),
            )
        });
    }
    // SAFETY: the flag makes this the only use of the tree.
    let mut guard =
        unsafe { regions.tree.get().as_mut() }.map(|tree| TreeGuard { process, slot, regions, counters, tree });
    // After a failure the flag stays set, so the tree is not used again.
    let result = recovery::catch_failure(|| guard.as_mut().map(work))?;
    compiler_fence(SeqCst);
    regions.is_busy.store(false, Relaxed);
    result
}

impl Context {
    #[inline]
    fn enter_region(self, region: &Region) -> Self {
        let is_selected = self.is_selected || region.is_selected;
        if region.is_parallel {
            Self { parallel: region.number, is_selected, ..self }
        } else {
            Self { named: region.number, is_selected, ..self }
        }
    }
}

impl Inheritance {
    fn new(context: Context, owner: *const RegionTotals) -> Self {
        // SAFETY: a counter table's records last as long as the process.
        Self { context, owner, closings: unsafe { (*owner).closings } }
    }

    fn has_expired(self) -> bool {
        // SAFETY: as above. Its thread may be changing the word, which is read whole.
        !self.owner.is_null() && unsafe { (&raw const (*self.owner).closings).read_volatile() } != self.closings
    }
}

impl Regions {
    pub fn get_tag(&self) -> RegionTag {
        RegionTag(self.tag.load(Relaxed))
    }

    pub fn get_parallel_region(&self) -> u32 {
        self.context.get().parallel
    }

    fn set_context(&self, context: Context, now: u64, slot: &Slot) -> Option<RegionTag> {
        self.context.set(context);
        let before = self.get_tag();
        let tag =
            RegionTag::new(if context.named == 0 { context.parallel } else { context.named }, context.is_selected);
        (tag != before).then(|| {
            self.tag.store(tag.0, Relaxed);
            slot.regions.append_change(now, tag);
            before
        })
    }

    #[inline]
    fn switch_context(&self, context: Context, now: u64, process: &Process, slot: &Slot) {
        let Some(before) = self.set_context(context, now, slot) else { return };
        compiler_fence(SeqCst);
        // A burst has one region, and one that a timer sample starts from here on has the new one.
        let recording = ThreadLocals::get_current().filter(|locals| locals.is_recording.load(Relaxed));
        match recording.map(|locals| locals.synchronized_restarts.load(Relaxed)) {
            None => {}
            // SAFETY: the TCB is this thread's own.
            Some(0) => unsafe { (*tcb::get_current()).limit.store(0, Relaxed) },
            Some(restarts) => make_clean_call(|caller| {
                caller.into_iter().for_each(|(thread, _)| thread.synchronized_burst = restarts)
            }),
        }
        if context.is_selected && !before.is_selected() && process.collector.is_exact() {
            make_clean_call(|_| ());
        }
    }

    /// Keeps the totals of a thread that may be killed current, and ends what it has inherited when that is over.
    pub fn handle_timer_sample(&self, process: &Process, slot: &Slot, counters: &Counters) {
        if self.is_busy.load(Relaxed) {
            return;
        }
        // SAFETY: the thread itself is interrupted, and was not using its tree.
        let is_outside_own = unsafe { self.tree.get().as_ref() }.is_none_or(|tree| tree.open.len() <= 1);
        if is_outside_own && self.inherited.get().has_expired() {
            self.inherited.take();
            self.set_context(Context::default(), read_time_stamp(), slot);
        }
        // SAFETY: as above.
        unsafe { self.store_latest_reading(process, counters, true) };
    }

    /// # Safety
    /// The tree is not freed meanwhile.
    unsafe fn store_latest_reading(&self, process: &Process, counters: &Counters, is_own: bool) {
        // SAFETY: the caller guarantees the validity of the tree, and only its pointer to the counter table is used.
        if let Some(tree) = unsafe { self.tree.get().as_ref() } {
            let mut reading = [0; MAX_READING_WORDS];
            counters.read_async_safe(&process.collector.session.counters, is_own, &mut reading);
            tree.store_latest_reading(&reading[..tree.reading_words]);
            tree.record_lost_groups(counters.get_lost_groups());
        }
    }
}
