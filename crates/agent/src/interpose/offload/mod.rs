//! Transfers and launches of OpenMP and OpenACC programs, with a hash of all that is copied.

mod gcc;
mod llvm;
mod maps;
mod present;

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cell::Cell;
use core::ffi::CStr;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::message::{CodeAddress, Frame, OffloadText, Offloaded, offload_flags};
use zerocopy::IntoBytes;

use crate::clean_call::make_clean_call;
use crate::collector::Priority;
use crate::lock::Lock;
use crate::regions::Regions;
use crate::{Process, Thread, ThreadLocals, recovery, sys};

pub use self::llvm::get_tool_callbacks;

const CACHED_TEXTS: usize = 1024;
const MAX_TEXT_BYTES: usize = 8192;

/// Enough to reach the user's code from inside a runtime, and the frames that hold its variables.
const CALLER_FRAMES: usize = 10;

/// From this size on a hash takes long enough to be kept out of the time profile.
const LONG_HASH_BYTES: u64 = 64 << 10;

pub struct ProcessOffload {
    /// The strings that the collector has. The holder is the ring's only writer. Signals stay open, so see
    /// `is_sending`.
    texts: Lock<[u64; CACHED_TEXTS]>,
    tables: Lock<Tables>,
}

#[derive(Default)]
struct Tables {
    devices: BTreeMap<u64, present::Table>,
    /// Each thread's open data regions, as their ends have no arguments.
    regions: BTreeMap<usize, Vec<gcc::Region>>,
}

#[derive(Default)]
pub struct ThreadOffload {
    is_sending: Cell<bool>,
    is_in_libgomp: Cell<bool>,
    llvm: llvm::State,
}

/// The code that asked for something.
#[derive(Clone, Copy, Default)]
struct Caller {
    frames: [Frame; CALLER_FRAMES],
    count: usize,
}

/// The calling thread, if it is tracked.
#[derive(Clone, Copy)]
struct Reporter {
    process: &'static Process,
    thread: &'static ThreadOffload,
    regions: &'static Regions,
}

impl ProcessOffload {
    pub fn new() -> Self {
        Self { texts: Lock::new([0; _]), tables: Lock::new(Tables::default()) }
    }
}

impl Reporter {
    fn get_current() -> Option<Self> {
        let locals = ThreadLocals::get_current()?;
        Some(Self { process: locals.process.get(), thread: &locals.offload, regions: &locals.regions })
    }

    fn is_capturing(self) -> bool {
        self.process.collector.is_capturing()
    }

    /// For a directive, whose call is never a tail call.
    fn resolve_caller(self, return_address: u64) -> Caller {
        let address = return_address - 1;
        let mut caller = Caller { count: 1, ..Caller::default() };
        let mut module = self.process.modules.find_module(address);
        if module.is_none() {
            make_clean_call(|_| module = self.process.resolve_module(address));
        }
        caller.frames[0].code = CodeAddress::new(module.map_or(0, |module| module.number), address);
        caller
    }

    fn unwind_caller(self) -> Caller {
        let mut caller = Caller::default();
        make_clean_call(|context| {
            let Some((thread, registers)) = context else { return };
            let frames = thread.unwinder.unwind_stack(thread.process, registers, &thread.stack);
            caller.count = frames.len().min(CALLER_FRAMES);
            caller.frames[..caller.count].copy_from_slice(&frames[..caller.count]);
        });
        caller
    }

    /// # Safety
    /// The event's `location` and `name` are 0 or terminated strings.
    unsafe fn send_event(self, mut event: Offloaded, caller: &Caller) {
        if !self.is_capturing() {
            return;
        }
        let collector = self.process.collector;
        let ring = &self.process.slot.samples;
        let unloads = self.process.modules.count_unloads();
        with_ring_locked(self.process, |texts| {
            for address in [event.location, event.name].into_iter().filter(|&address| address != 0) {
                let known = &mut texts[(address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % CACHED_TEXTS];
                let key = address ^ unloads << 48;
                if core::mem::replace(known, key) != key {
                    // SAFETY: the caller guarantees the validity of the string, and the lock makes this thread the only
                    // writer.
                    unsafe {
                        let text = CStr::from_ptr(address as *const _).to_bytes();
                        let text = &text[..text.len().min(MAX_TEXT_BYTES)];
                        let message = OffloadText { address, bytes: text.len() as u64 };
                        if collector.send_message(ring, &message, text, Priority::Counted).is_none() {
                            *known = 0;
                        }
                    }
                }
            }
            event.generation = self.process.generation.load(Relaxed);
            event.region = self.regions.get_tag().0.into();
            // SAFETY: the lock makes this thread the only writer.
            unsafe {
                collector.send_message(ring, &event, caller.frames[..caller.count].as_bytes(), Priority::Counted)
            };
        });
    }
}

/// Runs `work` as the only writer of the process's offload ring.
pub fn with_ring_locked(process: &Process, work: impl FnOnce(&mut [u64; CACHED_TEXTS])) {
    let is_sending = Reporter::get_current().map(|reporter| &reporter.thread.is_sending);
    // A signal's handler that calls `exit` can make the offload runtime free its memory.
    if !is_sending.is_some_and(|is_sending| is_sending.replace(true)) {
        recovery::catch_failure(|| process.offload.texts.with_locked(work));
        is_sending.inspect(|is_sending| is_sending.set(false));
    }
}

/// Gives an event the hash of its host memory. In a clean call, `thread` gets the time taken off its profile.
///
/// # Safety
/// That memory can be read.
unsafe fn add_hash(event: &mut Offloaded, thread: Option<&mut Thread>) {
    let timed =
        thread.filter(|_| event.bytes >= LONG_HASH_BYTES).map(|thread| (thread, sys::read_thread_cpu_nanoseconds()));
    // SAFETY: the caller guarantees the validity of the range. Another thread's writes could only change the hash.
    event.hash = rapidhash::v3::rapidhash_v3(unsafe {
        core::slice::from_raw_parts(event.start as *const u8, event.bytes as usize)
    });
    event.flags |= offload_flags::HASHED;
    if let Some((thread, started)) = timed {
        thread.clock.add_overhead(sys::read_thread_cpu_nanoseconds() - started);
    }
}

/// Through the vDSO, as a small copy takes no longer than a system call.
fn read_vdso_nanoseconds() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`, and cannot fail for this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}
