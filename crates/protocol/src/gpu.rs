//! What the CUDA plug-in shares with the collector, and with the agent that carries its messages.

use core::ffi::CStr;

use zerocopy::{FromZeros, TryFromBytes};

use crate::message::{CodeAddress, Message, messages};
use crate::text::FixedCString;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The name under which the agent exports its [`Bridge`].
pub const BRIDGE_SYMBOL: &CStr = c"stridescope_gpu_bridge";

/// The most bytes in a message's tail.
pub const MAX_TAIL_BYTES: usize = 16 << 10;

pub type Stack = [CodeAddress; 32];

/// The plug-in and the agent always come from one build.
#[repr(C)]
pub struct Bridge {
    /// `None` in a process that is not tracked.
    pub get_setup: fn() -> Option<&'static Setup>,
    pub is_capturing: fn() -> bool,
    /// Fills in the calling thread's stack, and returns its depth and the thread's region.
    pub unwind_stack: fn(&mut Stack) -> (usize, u32),
    pub send_message: fn(kind: u32, fixed: &[u8], tail: &[u8]),
    pub is_range_readable: fn(start: u64, bytes: u64) -> bool,
}

#[derive(Clone, FromZeros)]
#[repr(C)]
pub struct Setup {
    pub is_timeline: bool,
    pub is_exact: bool,
    pub sends_all_warps: bool,
    /// The path of NVIDIA's library for the job.
    pub library: FixedCString<4096>,
    /// A regular expression for the kernels to measure.
    pub kernels: FixedCString<8192>,
}

messages! {
    /// The program has started the driver.
    Started = 32 { unused, }

    /// A measurement failed. `stage` is a [`FailedStage`]. Tail: the reason, as text.
    Failed = 33 { stage, bytes, }

    /// Stacks are numbered from 1 as they are emitted. Tail: [`CodeAddress`]es, the innermost first.
    StackSeen = 34 { region, }

    /// A kernel's name, which later messages give by its `id`. Tail: the name.
    KernelNamed = 35 { id, bytes, }

    /// The program has called the driver.
    Called = 36 {
        /// A [`Call`].
        call,
        /// CUPTI's number for the call, which its [`Activity`] has too.
        correlation,
        stack,
        device,
        /// On the device.
        address,
        bytes,
        /// A [`Content`].
        content,
        hash,
        nanoseconds,
    }

    /// The content of a download that the program has now waited for.
    Hashed = 37 { correlation, hash, }

    /// Tail: [`Activity`] records.
    Activities = 38 { dropped, }

    /// Tail: the next piece of a module's cubin.
    ModuleChunk = 39 { module, bytes, }

    /// A kernel is about to be measured for the first time.
    KernelChosen = 40 {
        /// Its number in later messages, and the id of its name.
        kernel,
        module,
        /// Its code's addresses.
        start,
        bytes,
    }

    /// Its counts so far, in place of earlier ones. Tail: [`SiteCounts`], of all its instructions or some.
    KernelCounted = 41 {
        kernel,
        /// Those of all launches, and those that the counts are of.
        threads,
        measured_threads,
    }

    /// Tail: [`Warp`]s.
    Warps = 42 { unused, }

    /// The code addresses of a separately linked function that a chosen kernel calls. Tail: its symbol name.
    CalleeLocated = 43 { kernel, start, bytes, name_bytes, }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
pub enum Call {
    Allocate,
    AllocateManaged,
    Free,
    ToDevice,
    ToHost,
    Launch,
    /// A migration of managed memory that the program asked for.
    Prefetch,
    /// Anything else that reads or writes device memory. Only its activities, if it has any, say what it did.
    Use,
    /// It was made outside the window of `--delay` and `--duration`.
    Ignored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
pub enum Content {
    Unknown,
    Hashed,
    /// A [`Hashed`] follows if the thread's next call waits for this one.
    Awaited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u64)]
pub enum ActivityKind {
    Kernel,
    ToDevice,
    ToHost,
    BetweenDevices,
    HostFault,
    DeviceFaults,
}

/// What the plug-in could not set up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[repr(u64)]
pub enum FailedStage {
    Initialization,
    AccessInstrumentation,
    ManagedMemoryCounters,
}

/// One operation of a device.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Activity {
    /// An [`ActivityKind`].
    pub kind: u64,
    /// 0 for the work of unified memory, which has an `address`.
    pub correlation: u64,
    pub address: u64,
    pub device: u64,
    /// In nanoseconds, and 0 if it had not ended.
    pub start: u64,
    pub end: u64,
    /// Bytes, faults, the instruction of a host fault, or the id of a kernel's name.
    pub value: u64,
    pub blocks: u64,
    pub block_threads: u64,
    /// Non-zero for a migration that the program asked for.
    pub is_prefetch: u64,
}

/// One memory operand of a kernel's instruction.
///
/// ```text
/// | log2 of its bytes: 4 | writes: 1 | reads: 1 | space: 2 | pc: 56 |
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct SiteKey(pub u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MemorySpace {
    Global,
    Shared,
    Local,
    /// Shared memory, by rows of a tensor core's matrices.
    Matrix,
}

impl SiteKey {
    /// That of the requests for which a kernel's table had no space.
    pub const OVERFLOW: Self = Self(0);

    pub fn get_pc(self) -> u64 {
        self.0 & ((1 << 56) - 1)
    }

    pub fn get_memory_space(self) -> MemorySpace {
        [MemorySpace::Global, MemorySpace::Shared, MemorySpace::Local, MemorySpace::Matrix][(self.0 >> 56) as usize % 4]
    }

    pub fn is_load(self) -> bool {
        self.0 >> 58 & 1 != 0
    }

    pub fn is_store(self) -> bool {
        self.0 >> 59 & 1 != 0
    }

    pub fn get_access_bytes(self) -> u16 {
        1 << (self.0 >> 60)
    }
}

/// `Site` in `device/patches.cu`.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct SiteCounts {
    pub key: SiteKey,
    pub requests: u64,
    pub lanes: u64,
    /// Sectors in global memory, and passes through the banks in shared memory.
    pub transactions: u64,
    pub min_transactions: u64,
    pub used_bytes: u64,
    unused: [u64; 2],
}

/// `Warp` in `device/patches.cu`, without its stamp.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Warp {
    pub key: SiteKey,
    /// The device gives the page of the kernel's table, and the plug-in puts the kernel's number in its place.
    pub kernel: u32,
    pub mask: u32,
    pub block: [u32; 3],
    pub warp: u32,
    /// Those of lanes that are off mean nothing.
    pub addresses: [u64; 32],
}
