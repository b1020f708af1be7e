//! One thread's counters. They are stopped while the agent runs, so they count only the program.

use core::cell::Cell;
use core::ffi::{c_int, c_void};
use core::ptr::null;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicI32, AtomicPtr, AtomicU64};

use stridescope_counters::page::{self, Page};
use stridescope_counters::papi::Papi;
use stridescope_counters::perf::open_event;
use stridescope_counters::read_time_stamp;
use stridescope_protocol::counters::{MAX_COUNTERS, Reading, Setup, Source};
use stridescope_protocol::message::Overflowed;
use zerocopy::IntoBytes;

use crate::clean_call::make_clean_call;
use crate::collector::Priority;
use crate::lock::Lock;
use crate::registers::Registers;
use crate::{Thread, sys};

const ENABLE: u64 = 0x2400;
const DISABLE: u64 = 0x2401;
const SOFTWARE: u32 = 1;

/// Descriptors go past the program's soft limit if they can, but no further than this, as the kernel's table is dense.
const MAX_FIRST_DESCRIPTOR: u64 = 4096;

static PAPI: AtomicPtr<Papi> = AtomicPtr::new(core::ptr::null_mut());

/// Held while the limit on descriptors is raised.
static LIMIT_LOCK: Lock<()> = Lock::new(());

/// Other threads only read it.
#[derive(Default)]
pub struct Counters {
    /// How many groups have been started.
    group_count: AtomicI32,
    /// For each counter, 1 more than its descriptor or PAPI's set, and its mapped page.
    handles: [AtomicI32; MAX_COUNTERS],
    pages: [Cell<*const Page>; MAX_COUNTERS],
    lost_groups: AtomicU64,
    /// The readings of the clocks at the start, by group.
    start_readings: [Cell<u64>; MAX_COUNTERS],
    has_papi: Cell<bool>,
}

impl Counters {
    /// Starts the calling thread's. PAPI allocates, so this must not run in a clean call.
    pub fn start_groups(&self, setup: &Setup) {
        for group in 0..setup.count_groups() {
            let Some((word, first)) = setup.get_group_members(group).next() else { continue };
            let has_started = match first.source {
                Source::Perf => {
                    let mut has_opened = false;
                    make_clean_call(|_| has_opened = self.open_group(setup, group).is_some());
                    has_opened
                }
                Source::Papi => {
                    let set = load_papi(setup).and_then(|papi| {
                        papi.start_set(setup.get_group_members(group).map(|(_, counter)| counter), on_overflow).ok()
                    });
                    self.has_papi.set(self.has_papi.get() || set.is_some());
                    set.map(|set| self.handles[word - 1].store(set + 1, Relaxed)).is_some()
                }
                source => {
                    self.start_readings[group].set(read_clock(source));
                    true
                }
            };
            self.lost_groups.fetch_or(u64::from(!has_started) << group, Relaxed);
        }
        self.group_count.store(setup.count_groups() as i32, Release);
        self.set_running(setup, true);
    }

    fn open_group(&self, setup: &Setup, group: usize) -> Option<()> {
        let mut leader = None;
        for (word, counter) in setup.get_group_members(group) {
            let descriptor = relocate_descriptor(open_event(counter, leader)?)?;
            self.handles[word - 1].store(descriptor + 1, Relaxed);
            leader = leader.or(Some(descriptor));
            if counter.perf.kind != SOFTWARE {
                let arguments =
                    [0, sys::PAGE_BYTES, libc::PROT_READ as u64, libc::MAP_SHARED as u64, descriptor as u64];
                // SAFETY: a new mapping changes no existing memory.
                let page = sys::check_mapping(unsafe { sys::make_syscall(libc::SYS_mmap, arguments) });
                self.pages[word - 1].set(page.map_or(null(), |page| page.as_ptr().cast_const().cast()));
            }
        }
        Some(())
    }

    /// In a forked child the counters are still the parent's, so they are only released.
    pub fn close_groups(&self, setup: &Setup, is_forked: bool) {
        self.group_count.store(0, Release);
        self.lost_groups.store(0, Relaxed);
        for (counter, (handle, page)) in setup.get_counters().iter().zip(self.handles.iter().zip(&self.pages)) {
            let handle = handle.swap(0, Relaxed) - 1;
            let page = page.replace(null());
            match counter.source {
                // SAFETY: the descriptor and the page are ours. A child does not inherit the page.
                Source::Perf if handle >= 0 => unsafe {
                    sys::make_syscall(libc::SYS_close, [handle as u64]);
                    (!page.is_null() && !is_forked).then(|| sys::unmap_memory(page as u64, sys::PAGE_BYTES as usize));
                },
                Source::Papi if handle >= 0 && !is_forked => {
                    get_loaded_papi().into_iter().for_each(|papi| papi.destroy_set(handle))
                }
                _ => {}
            }
        }
        if let Some(papi) = get_loaded_papi().filter(|_| self.has_papi.replace(false) && !is_forked) {
            // SAFETY: the thread has no sets left.
            unsafe { (papi.unregister_thread)() };
        }
    }

    pub fn is_started(&self) -> bool {
        self.group_count.load(Acquire) > 0
    }

    pub fn get_lost_groups(&self) -> u64 {
        self.lost_groups.load(Relaxed)
    }

    /// Each working group's number, source and handle.
    fn get_working_groups<'a>(&'a self, setup: &'a Setup) -> impl Iterator<Item = (usize, Source, i32)> + 'a {
        (0..self.group_count.load(Acquire) as usize)
            .filter(|group| self.get_lost_groups() >> group & 1 == 0)
            .filter_map(|group| {
                let (word, first) = setup.get_group_members(group).next()?;
                Some((group, first.source, self.handles[word - 1].load(Relaxed) - 1))
            })
    }

    pub fn set_running(&self, setup: &Setup, is_running: bool) {
        if !self.is_started() {
            return;
        }
        // PAPI's descriptors are not accessible, but the kernel knows which events this thread has opened.
        if self.has_papi.get() {
            let request = if is_running { libc::PR_TASK_PERF_EVENTS_ENABLE } else { libc::PR_TASK_PERF_EVENTS_DISABLE };
            // SAFETY: the call has no pointer arguments.
            unsafe { sys::make_syscall(libc::SYS_prctl, [request as u64]) };
            return;
        }
        for (_, _, leader) in self.get_working_groups(setup).filter(|group| group.1 == Source::Perf) {
            // SAFETY: the call has no pointer arguments.
            unsafe { sys::make_syscall(libc::SYS_ioctl, [leader as u64, if is_running { ENABLE } else { DISABLE }]) };
        }
    }

    /// Fills in the calling thread's own reading.
    pub fn read_groups(&self, setup: &Setup, reading: &mut Reading) {
        for (group, source, handle) in self.get_working_groups(setup) {
            let is_read = match source {
                Source::Perf => {
                    self.read_pages(setup, group, reading).is_some() || read_group(setup, group, handle, reading)
                }
                Source::Papi => {
                    let mut values = [0; MAX_COUNTERS];
                    // SAFETY: the set is this thread's, and has no more counters than this.
                    let is_read =
                        get_loaded_papi().is_some_and(|papi| unsafe { (papi.read)(handle, values.as_mut_ptr()) } == 0);
                    setup.get_group_members(group).zip(values).for_each(|((word, _), value)| reading[word] = value);
                    is_read
                }
                _ => {
                    setup
                        .get_group_members(group)
                        .for_each(|(word, _)| reading[word] = read_clock(source) - self.start_readings[group].get());
                    true
                }
            };
            self.lost_groups.fetch_or(u64::from(!is_read) << group, Relaxed);
        }
        reading[0] = read_time_stamp();
    }

    /// Fills in what can be read in a signal's handler, or by another thread.
    pub fn read_async_safe(&self, setup: &Setup, is_own: bool, reading: &mut Reading) {
        for (group, source, handle) in self.get_working_groups(setup) {
            match source {
                Source::Perf => _ = read_group(setup, group, handle, reading),
                Source::Papi => {}
                _ if is_own || source == Source::WallClock => setup
                    .get_group_members(group)
                    .for_each(|(word, _)| reading[word] = read_clock(source) - self.start_readings[group].get()),
                _ => {}
            }
        }
        reading[0] = read_time_stamp();
    }

    fn read_pages(&self, setup: &Setup, group: usize, reading: &mut Reading) -> Option<()> {
        let rdpmc = |index: u32| {
            let (low, high): (u32, u32);
            // SAFETY: the page has just said that this thread may read this counter.
            unsafe {
                core::arch::asm!("rdpmc", in("ecx") index, out("eax") low, out("edx") high, options(nostack, preserves_flags))
            };
            u64::from(high) << 32 | u64::from(low)
        };
        let times = setup.get_times_index(group);
        for (word, _) in setup.get_group_members(group) {
            let page = Some(self.pages[word - 1].get()).filter(|page| !page.is_null())?;
            // SAFETY: the page is mapped until `close`.
            [reading[word], reading[times], reading[times + 1]] =
                unsafe { page::read_counter(page, rdpmc, read_time_stamp) }?;
        }
        Some(())
    }
}

fn read_group(setup: &Setup, group: usize, leader: i32, reading: &mut Reading) -> bool {
    let mut words = [0u64; 3 + MAX_COUNTERS];
    let count = setup.get_group_members(group).count();
    // SAFETY: the kernel writes at most this many words.
    let bytes = unsafe {
        sys::make_syscall(libc::SYS_read, [leader as u64, words.as_mut_ptr() as u64, 8 * (3 + count as u64)])
    };
    let is_read = bytes == 8 * (3 + count as i64) && words[0] == count as u64;
    if is_read {
        reading[setup.get_times_index(group)..][..2].copy_from_slice(&words[1..3]);
        setup.get_group_members(group).zip(&words[3..]).for_each(|((word, _), &value)| reading[word] = value);
    }
    is_read
}

fn read_clock(source: Source) -> u64 {
    match source {
        Source::WallClock => sys::read_wall_nanoseconds(),
        Source::ContextSwitches => {
            // SAFETY: zero is valid for every field, and the kernel writes one `rusage`.
            let usage = unsafe {
                let mut usage = core::mem::zeroed::<libc::rusage>();
                sys::make_syscall(libc::SYS_getrusage, [libc::RUSAGE_THREAD as u64, &raw mut usage as u64]);
                usage
            };
            (usage.ru_nvcsw + usage.ru_nivcsw) as u64
        }
        _ => sys::read_thread_cpu_nanoseconds(),
    }
}

/// Moves a descriptor to a number that the program will not get, even if it closes the agent's.
fn relocate_descriptor(descriptor: i32) -> Option<i32> {
    let file = sys::File(descriptor as u64);
    LIMIT_LOCK.with_locked(|()| {
        let mut limit = [0u64; 2];
        // SAFETY: the kernel reads or writes one `rlimit`, which is put back.
        let moved = unsafe {
            sys::make_syscall(libc::SYS_getrlimit, [libc::RLIMIT_NOFILE.into(), &raw mut limit as u64]);
            let [soft, hard] = limit;
            let set = |limit: [u64; 2]| {
                sys::make_syscall(libc::SYS_setrlimit, [libc::RLIMIT_NOFILE.into(), &raw const limit as u64])
            };
            set([hard, hard]);
            let moved = sys::make_syscall(
                libc::SYS_fcntl,
                [file.0, libc::F_DUPFD_CLOEXEC as u64, soft.min(MAX_FIRST_DESCRIPTOR).min(hard / 2)],
            );
            set(limit);
            moved
        };
        (moved >= 0).then_some(moved as i32)
    })
}

fn get_loaded_papi() -> Option<&'static Papi> {
    // SAFETY: the pointer is null or a leaked `Papi`.
    unsafe { PAPI.load(Acquire).as_ref() }
}

/// A process's first thread comes here before it has made any other.
fn load_papi(setup: &Setup) -> Option<&'static Papi> {
    get_loaded_papi().or_else(|| {
        let papi = Papi::load(setup.papi_library.as_c_str()).filter(|papi| papi.initialize().is_ok())?;
        make_clean_call(|_| PAPI.store(alloc::boxed::Box::leak(alloc::boxed::Box::new(papi)), Release));
        get_loaded_papi()
    })
}

/// # Safety
/// This is the only thread.
pub unsafe fn reset_after_fork() {
    // SAFETY: there is one thread.
    unsafe { LIMIT_LOCK.release_after_fork() };
    PAPI.store(core::ptr::null_mut(), Release);
}

unsafe extern "C" fn on_overflow(set: c_int, _address: *mut c_void, overflowed: i64, context: *mut c_void) {
    let mut positions = [0; MAX_COUNTERS];
    let mut count = MAX_COUNTERS as c_int;
    // SAFETY: PAPI writes at most `count` positions, and passes on the signal's context.
    let registers = unsafe {
        if get_loaded_papi().is_none_or(|papi| {
            (papi.get_overflow_event_index)(set, overflowed, positions.as_mut_ptr(), &mut count) != 0
        }) {
            return;
        }
        (&raw const (*context.cast::<libc::ucontext_t>()).uc_mcontext.gregs).cast::<Registers>().read()
    };
    make_clean_call(|caller| {
        let Some((Thread { process, slot, locals, unwinder, stack, .. }, _)) = caller else { return };
        let counters = &locals.counters;
        let regions = &locals.regions;
        let setup = &process.collector.session.counters;
        let frames = unwinder.unwind_stack(process, &registers, stack);
        let Some((group, ..)) =
            counters.get_working_groups(setup).find(|group| (group.1, group.2) == (Source::Papi, set))
        else {
            return;
        };
        for (word, _) in positions[..count as usize]
            .iter()
            .filter_map(|&position| setup.get_group_members(group).nth(position as usize))
        {
            // SAFETY: only this thread writes its rings.
            unsafe {
                process.collector.send_message(
                    &slot.samples,
                    &Overflowed { counter: word as u64 - 1, region: regions.get_tag().0.into() },
                    frames.as_bytes(),
                    Priority::High,
                )
            };
        }
    });
}
