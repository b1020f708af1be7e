//! What an agent tells the collector. Each message is a fixed part, then a tail of the stated kind.

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The low bits of an epoch count the barriers since its team began.
pub const BARRIER_BITS: u32 = 28;

/// A thread reuses its last reading of the clock for this many cycles of the time stamp counter: 0.13 ms at 2 GHz.
pub const TIMESTAMP_RESOLUTION_CYCLES: u64 = 1 << 18;

pub trait Message: FromBytes + IntoBytes + Immutable + KnownLayout + Sized {
    const KIND: u32;
    const WORDS: usize = size_of::<Self>() / 8;

    /// Splits a body into the fixed part and the tail, if it is a message of this kind.
    fn parse(kind: u32, body: &[u64]) -> Option<(&Self, &[u64])> {
        let (fixed, tail) = body.split_at_checked(Self::WORDS).filter(|_| kind == Self::KIND)?;
        Some((Self::ref_from_bytes(fixed.as_bytes()).ok()?, tail))
    }
}

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident = $kind:literal { $($(#[$field_doc:meta])* $field:ident,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
        #[repr(C)]
        pub struct $name { $($(#[$field_doc])* pub $field: u64,)* }

        impl Message for $name { const KIND: u32 = $kind; }
    )*};
}
pub(crate) use messages;

messages! {
    /// The first message of a process that was forked.
    Forked = 1 {
        parent_process,
        /// The generation that the parent's [`HeapChange::Fork`] began.
        parent_generation,
    }

    /// A file's code is mapped. Modules are numbered from 1 as they are emitted. Tail: the path, then the build id.
    ModuleLoaded = 2 {
        /// The run-time address less the address in the ELF file.
        bias,
        /// The inode, size and modification time of the file at the path, or 0 if there is none.
        inode,
        file_bytes,
        modified_nanoseconds,
        is_program,
        is_agent,
        path_bytes,
        /// The length of the loaded image's GNU build id, or 0 if it has none.
        build_id_bytes,
    }

    /// A block was decoded. Blocks are numbered from 0 as they are emitted. Tail: its code.
    BlockDecoded = 3 {
        /// A [`CodeAddress`].
        start,
        code_bytes,
    }

    /// The object at a range of addresses has changed. Each one begins a new heap generation, counted from 1. Tail: the
    /// [`Frame`]s of the code that did it.
    HeapChanged = 4 {
        /// A [`HeapChange`].
        change,
        start,
        bytes,
        /// For [`HeapChange::Module`], its number.
        module,
        /// When, by `CLOCK_MONOTONIC`.
        nanoseconds,
    }

    /// A timer sample. Tail: [`Frame`]s, the interrupted instruction first.
    Sample = 5 {
        /// When it was taken, by `CLOCK_MONOTONIC`. It is early by less than [`TIMESTAMP_RESOLUTION_CYCLES`].
        nanoseconds,
        /// The thread's CPU time since its last sample, without the agent's own.
        cpu_nanoseconds,
        /// Non-zero if the instruction is about to be retried after a fault.
        is_after_fault,
        is_after_system_call,
        /// The thread's [`crate::region::RegionTag`], and the number of its parallel region or 0.
        region,
        parallel_region,
    }

    /// A segment of one thread's execution. Tail: `frame_count` [`Frame`]s, a [`Snapshot`] if `has_snapshot`, then one record for each block that ran, as
    /// `stridescope_x86::plan` lays them out.
    Burst = 6 {
        /// When it began, by `CLOCK_MONOTONIC`. It is early by less than [`TIMESTAMP_RESOLUTION_CYCLES`].
        nanoseconds,
        /// The heap generation in which all of it ran.
        generation,
        /// Its [`crate::region::RegionTag`], and the number of its parallel region or 0.
        region,
        parallel_region,
        /// The span between synchronisations that it ran in, or 0 while it waits for one. What
        /// happens before an epoch has a lower number.
        epoch,
        /// The thread's index in its team, from 1, or 0 if it is in no team.
        thread_index,
        /// Non-zero if it began with its epoch, together with the other threads', and represents no time.
        is_synchronized,
        /// Non-zero if it starts where the thread's last burst ended, and so has no frames.
        is_continuation,
        frame_count,
        has_snapshot,
        /// If a signal cut the last block short, 1 more than the instructions that ran. Else 0.
        truncated_after,
        /// The CPU time that the burst represents, or 0 in an exact run.
        represented_nanoseconds,
        /// The CPU time that the recorded code took, slowed by recording.
        recorded_nanoseconds,
        /// How many instructions ran next without recording, and how long they took. This
        /// gives the speed of the native code.
        calibration_instructions,
        calibration_nanoseconds,
        /// The address at which they ended.
        calibration_end,
        /// Likewise for the instructions before those, if a warm-up was completed.
        warm_up_instructions,
        warm_up_nanoseconds,
        warm_up_end,
    }

    /// Code was translated, and perf events may land in the copy. Tail: a word for each instruction, with
    /// its copy's offset from `cache` in the low half, and its own from `original` in the high.
    CodeCopied = 7 {
        cache,
        original,
    }

    /// A string that later [`Offloaded`] messages name by its address. Tail: its bytes.
    OffloadText = 8 {
        address,
        bytes,
    }

    /// An operation between the host and a device. Tail: [`Frame`]s of the code that asked for it.
    Offloaded = 9 {
        /// An [`OffloadOperation`].
        operation,
        /// A set of [`offload_flags`].
        flags,
        generation,
        device,
        /// LLVM's strings for the directive and the variable, or 0.
        location,
        name,
        /// The host address, or that of a kernel's function or entry.
        start,
        bytes,
        device_address,
        hash,
        nanoseconds,
        region,
    }

    /// A region was first entered. Regions are numbered from 1 as they are emitted. Tail: its name, then the [`Frame`]s
    /// of the call. A parallel region has no name, and its own code comes first.
    RegionNamed = 10 {
        name_bytes,
        is_parallel,
    }

    /// One of PAPI's counters has passed its period. Tail: [`Frame`]s.
    Overflowed = 11 {
        counter,
        region,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u64)]
pub enum OffloadOperation {
    Allocate,
    /// Of the memory at `device_address`, or if that is 0, of the copy of `start`.
    Free,
    ToDevice,
    ToHost,
    BetweenDevices,
    Launch,
    /// The program took a device address, which it may hand to a library.
    Expose,
    /// A kernel ran, and its runtime reported nothing.
    Unreported,
}

pub mod offload_flags {
    pub const HASHED: u64 = 1 << 0;
    pub const TIMED: u64 = 1 << 1;
    /// It was derived from GCC's clauses.
    pub const FROM_CLAUSES: u64 = 1 << 2;
    pub const OPENACC: u64 = 1 << 3;
    /// A real device took part, and not the host in its place.
    pub const ON_GPU: u64 = 1 << 4;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u64)]
pub enum HeapChange {
    Allocated,
    /// One of a run of small allocations, most of which are not emitted.
    AllocatedSample,
    /// The allocation at `start` has ended.
    Freed,
    /// Whatever lay in the range has ended.
    Unmapped,
    Stack,
    Module,
    Fork,
    /// The static thread-local storage of the thread whose stack was just emitted.
    ThreadLocals,
}

/// A run-time address of code, with the module that was loaded there at the time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct CodeAddress(pub u64);

impl CodeAddress {
    /// In the stack of a [`Sample`]: frames were omitted here.
    pub const TRUNCATED: Self = Self(1);

    /// In the stack of a [`Sample`]: the next frames are those of the thread that started the parallel region.
    pub const FORK_POINT: Self = Self(2);

    /// Module 0 is code that has no file.
    pub fn new(module: u16, address: u64) -> Self {
        Self(u64::from(module) << 48 | Self(address).get_address())
    }

    pub fn get_module(self) -> u16 {
        (self.0 >> 48) as u16
    }

    pub fn get_address(self) -> u64 {
        self.0 & ((1 << 48) - 1)
    }
}

/// A thread's registers and its innermost stack frame, from which the trip counts of its loops are read.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Snapshot {
    /// In the order of their encodings, from `rax`.
    pub registers: [u64; 16],
    /// The address of `stack`, and how many of its bytes are valid.
    pub stack_start: u64,
    pub stack_bytes: u64,
    pub stack: [u64; 512],
}

impl Snapshot {
    pub const WORDS: usize = size_of::<Self>() / 8;

    /// Replaces each half of a word that holds neither an address nor a small integer.
    const MASKED: u32 = 1 << 31;

    /// Masks the program's data, which must not reach a raw recording.
    pub fn mask_data(&mut self) {
        let mask_half = |half: u64| if (half as i32).unsigned_abs() < 1 << 23 { half as u32 } else { Self::MASKED };
        for word in
            self.registers.iter_mut().chain(&mut self.stack).filter(|word| (**word as i64).unsigned_abs() >= 1 << 47)
        {
            *word = u64::from(mask_half(*word >> 32)) << 32 | u64::from(mask_half(*word));
        }
    }

    /// Whether `word`, or if `is_narrow` its low half, is the program's value.
    pub fn is_unmasked(word: u64, is_narrow: bool) -> bool {
        word as u32 != Self::MASKED && (is_narrow || (word >> 32) as u32 != Self::MASKED)
    }

    pub fn read_stack(&self, address: u64) -> Option<u64> {
        let valid = self.stack.as_bytes().get(..self.stack_bytes as usize)?;
        Some(u64::from_le_bytes(*valid.get(address.checked_sub(self.stack_start)? as usize..)?.first_chunk()?))
    }
}

/// One level of a call stack. Stacks list the innermost first.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Frame {
    /// An address inside the current instruction: for a caller, the return address less one.
    pub code: CodeAddress,
    /// For a caller, the stack pointer before its call.
    pub stack_pointer: u64,
}

impl Frame {
    pub const WORDS: usize = size_of::<Self>() / 8;

    pub const fn from_marker(code: CodeAddress) -> Self {
        Self { code, stack_pointer: 0 }
    }

    pub fn from_words(words: &[u64]) -> &[Frame] {
        <[Frame]>::ref_from_bytes(words.as_bytes()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_snapshot_keeps_only_addresses_and_small_integers() {
        let mut snapshot = Snapshot::new_zeroed();
        let text = u64::from_le_bytes(*b"password");
        snapshot.stack[..5].copy_from_slice(&[0x7fff_1234_5678, -3i64 as u64, text << 32 | 7, text, 1.5f64.to_bits()]);
        snapshot.registers[0] = text;
        snapshot.mask_data();
        assert_eq!(snapshot.stack[..3], [0x7fff_1234_5678, -3i64 as u64, 1 << 63 | 7]);
        assert_eq!([snapshot.registers[0], snapshot.stack[3]], [1 << 63 | 1 << 31; 2]);
        assert!(Snapshot::is_unmasked(snapshot.stack[2], true) && !Snapshot::is_unmasked(snapshot.stack[4], false));
    }
}
