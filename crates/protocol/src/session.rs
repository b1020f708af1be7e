//! The one shared file that joins the collector to every profiled process.
//!
//! ```text
//! | Session | Slot 0 | Slot 1 | ...        (sparse: only used pages exist)
//! ```
//!
//! A process claims one slot for its process messages, one for each of its threads, and more as its counter table grows.

use core::ffi::CStr;
use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::counters::Setup;
use crate::region::RegionLog;
use crate::ring::Ring;
use crate::text::SharedText;

/// Holds `INODE:PATH` of the shared file. The inode guards against a reused process id in the path.
pub const SESSION_VARIABLE: &CStr = c"STRIDESCOPE_SESSION";

/// The most processes and threads, together, that can be tracked at one time.
pub const MAX_SLOTS: usize = 8192;

/// The most translated code that a process can have.
pub const CODE_CACHE_BYTES: usize = 128 << 20;

/// The value of [`Slot::open_generation`] while no burst is open.
pub const NO_OPEN_BURST: u64 = u64::MAX;

/// The first bytes of the shared file, which keep this layout in every version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 8],
    pub version: u64,
}

impl Header {
    /// An agent attaches only to a session with this header. Increment `version` with every change of the layout.
    pub const CURRENT: Self = Self { magic: *b"STRDSCOP", version: 2 };
}

#[repr(C, align(4096))]
pub struct Session {
    pub header: Header,
    /// Non-zero if threads stay in translated code.
    pub exact: AtomicU32,
    /// Zero outside the window that `--delay` and `--duration` set.
    pub capturing: AtomicU32,
    /// Non-zero once the collector has stopped reading.
    pub closed: AtomicU32,
    /// A futex that agents bump when they want the collector to read now.
    pub doorbell: AtomicU32,
    /// The last [`Slot::process`] that was given out.
    pub last_process: AtomicU32,
    /// No slot at or past this index was ever claimed.
    pub slots_used: AtomicU32,
    /// A set of [`ErrorFlag`] bits.
    pub error_flags: AtomicU32,
    /// Non-zero if only one region is selected, and if bursts would disturb the counters.
    pub only_region: AtomicU32,
    pub skips_bursts: AtomicU32,
    /// For tests: non-zero to start a burst at every opportunity, and the lock acquisition at which the agent panics.
    pub stress_bursts: AtomicU32,
    pub stress_panic: AtomicU32,
    /// The messages that found a ring too full.
    pub dropped_events: AtomicU64,
    /// The CPU time that the agent has measured as its own, and left out of the samples.
    pub agent_nanoseconds: AtomicU64,
    /// The cause of [`ErrorFlag::Panic`].
    pub panic_message: SharedText,
    /// These do not change once the program has started.
    pub counters: Setup,
    pub gpu: crate::gpu::Setup,
    /// A [`SlotState`] for each slot.
    pub states: [AtomicU8; MAX_SLOTS],
}

#[derive(Clone, Copy)]
#[repr(u8)]
pub enum SlotState {
    Free,
    /// An agent is filling in the owner.
    Claimed,
    Live,
    /// The thread has ended. The collector frees the slot once it has read the rest.
    Finished,
}

/// Why an agent recorded less than it should.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum ErrorFlag {
    NoSlot = 1 << 0,
    NoTimer = 1 << 1,
    NoCodeCache = 1 << 2,
    CodeCacheFull = 1 << 3,
    GeneratedCode = 1 << 4,
    UnknownInstruction = 1 << 5,
    NoModuleList = 1 << 6,
    UnseenRegions = 1 << 7,
    Panic = 1 << 8,
    OutOfMemory = 1 << 9,
    ControlBlockInUse = 1 << 10,
    Seccomp = 1 << 11,
    RingFull = 1 << 12,
    TrapFlag = 1 << 13,
    RestartableSequence = 1 << 14,
    ApxInstruction = 1 << 15,
    UnwrappedHandler = 1 << 16,
    UntrackedThread = 1 << 17,
}

#[repr(C, align(4096))]
pub struct Slot {
    /// Numbers the program images of the run from 1. Unlike a pid it changes at `exec`.
    pub process: AtomicU32,
    pub pid: AtomicU32,
    pub tid: AtomicU32,
    /// Where the agent has mapped this slot.
    pub address: AtomicU64,
    /// The thread's number in order of creation, [`Slot::PROCESS`] or [`Slot::COUNTER_TABLE`].
    pub thread: AtomicU32,
    /// Non-zero if, in an exact run, the thread ran code that was not translated.
    pub has_gaps: AtomicU32,
    /// The `fs` base, which thread-local addresses are relative to.
    pub thread_pointer: AtomicU64,
    /// The heap generation that the open burst belongs to, or [`NO_OPEN_BURST`].
    pub open_generation: AtomicU64,
    /// For a process under `--only-region`: the [`crate::region::RegionTag`] of the last region that the collector has
    /// matched against that option.
    pub last_matched_region: AtomicU32,
    pub regions: RegionLog,
    /// A thread's time samples, which arrive in mid-burst, or a process's offload events.
    pub samples: Ring<{ 1 << 14 }>,
    /// A thread's bursts, a process's metadata, or a counter table's records.
    pub messages: Ring<{ 1 << 17 }>,
}

impl Slot {
    /// The `thread` of a slot that carries a process's metadata.
    pub const PROCESS: u32 = u32::MAX;

    /// The `thread` of a slot that holds part of a process's [`crate::counter_table`].
    pub const COUNTER_TABLE: u32 = u32::MAX - 1;

    /// Where the slot with this index starts in the shared file.
    pub const fn get_offset(index: usize) -> usize {
        size_of::<Session>() + index * size_of::<Slot>()
    }
}
