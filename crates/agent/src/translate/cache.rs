//! The memory that holds translated code, and the way back from any point in it to native state.
//!
//! ```text
//! | lookup table (record) | lookup table (calibrate) | code ... | translation map ... | epoch, stamps ... |
//! ```

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use iced_x86::Register;
use stridescope_protocol::session::{CODE_CACHE_BYTES, ErrorFlag};
use stridescope_x86::plan::RecordHeader;

use super::Variant;
use super::mapping::GrowableMapping;
use crate::registers::Registers;
use crate::{Process, sys, tcb};

/// Holds the cursor between blocks. Compilers use it least, and system calls clobber it anyway.
pub const CURSOR: Register = Register::R11;

/// A table has an entry for each value of an address's low 16 bits.
const LOOKUP_ENTRIES: usize = 1 << 16;
const TABLE_BYTES: usize = LOOKUP_ENTRIES * size_of::<u32>();
const CODE_END: usize = CODE_CACHE_BYTES;
const MAX_MAP_ENTRIES: usize = 16 << 20;

/// Where the kernel puts a position-independent executable. It maps nothing else below one.
const EXECUTABLE_ADDRESSES: core::ops::Range<u64> = 0x5555_0000_0000..0x7000_0000_0000;

/// The epoch has a cache line of its own before them.
const FIRST_STAMP: usize = 16;
const STAMPS_OFFSET: u64 = (CODE_END + MAX_MAP_ENTRIES * size_of::<MapEntry>()) as u64;

/// Holds the code, the map entries and the stamps.
const SPACING_BYTES: u64 = 512 << 20;

pub struct Cache {
    start: u64,
    code: GrowableMapping,
    translation_map: GrowableMapping,
    map_entry_count: AtomicUsize,
    /// For each long unit, the epoch in which it was last compared.
    stamps: GrowableMapping,
    stamp_count: AtomicUsize,
}

/// What the program's state is, from this offset in the cache up to the next map entry's.
#[derive(Clone, Copy, PartialEq)]
pub struct MapEntry {
    pub offset: u32,
    pub state: State,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(Rust, packed(2))]
pub struct State {
    /// The program's next instruction, or [`State::AT_TARGET`].
    pub address: u64,
    /// A bit for each register whose value is in its spill slot.
    pub spilled: u16,
    /// `Register::None` around a system call, where no burst is open.
    pub cursor: Register,
    pub record: Record,
}

/// How much of the block's record is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Record {
    /// None of it, or all of it with the cursor past its end.
    Whole,
    /// None of it, and the block's original is being read.
    Validating,
    /// Enough for this many instructions.
    Partial { instructions: u8 },
    /// All but the final count of the `rep` instruction that is running.
    Repeating,
    /// All of it, with the cursor past its end, but the final branch has not run.
    BeforeBranch { instructions: u8 },
}

impl State {
    /// An indirect branch has been taken, and the TCB holds its target.
    pub const AT_TARGET: u64 = 0;
}

/// How far a burst had got.
#[derive(Clone, Copy)]
pub struct Position {
    pub cursor: u64,
    record: Record,
}

/// Why translated code left. It is stored as data after the stub.
#[derive(Clone, Copy)]
pub enum Exit {
    Branch(Link),
    Limit,
    /// The original is no longer what was translated.
    StaleCode,
    /// The next instruction would set the trap flag.
    TrapFlag,
    /// With the two addresses that make the call: in the second, a child continues natively.
    SystemCall {
        plain: u64,
        forking: u64,
    },
    AfterSystemCall,
}

/// How to link a branch, so that it no longer exits.
#[derive(Clone, Copy)]
pub enum Link {
    /// By patching the 32-bit displacement at this address, in the loop with this checksum.
    Direct { displacement: u64, source_unit: Option<u32> },
    /// By adding the target to the lookup table.
    Lookup,
}

/// An exit stub is a store of its offset, then a jump through the TCB, then its [`Exit`].
pub const STUB_CODE_BYTES: u64 = 20;

impl Cache {
    /// The cache lies just below the executable: its operands are in reach there, and there is capacity to grow.
    pub fn new() -> Option<Self> {
        // SAFETY: `getauxval` only reads.
        let executable = Some(unsafe { libc::getauxval(libc::AT_PHDR) });
        let end = executable.filter(|address| EXECUTABLE_ADDRESSES.contains(address));
        let end = end.unwrap_or(EXECUTABLE_ADDRESSES.start) & !((1 << 20) - 1);
        (1..=16).find_map(|index| Self::create_at(end - index * SPACING_BYTES))
    }

    fn create_at(start: u64) -> Option<Self> {
        const DATA: i32 = libc::PROT_READ | libc::PROT_WRITE;
        let code = GrowableMapping::new(start, 2 * TABLE_BYTES as u64 + 1, DATA | libc::PROT_EXEC)?;
        let map_entries = GrowableMapping::new(start + CODE_END as u64, 1, DATA);
        let stamps = GrowableMapping::new(start + STAMPS_OFFSET, 1, DATA);
        let (map_entries, stamps) = match (map_entries, stamps) {
            (Some(map_entries), Some(stamps)) => (map_entries, stamps),
            (map_entries, stamps) => {
                // SAFETY: the mappings are new.
                [Some(code), map_entries, stamps].iter().flatten().for_each(|region| unsafe { region.unmap() });
                return None;
            }
        };
        if Process::get_inherited().is_some_and(|process| process.collector.session.counters.count > 0) {
            // SAFETY: the tables are in the new mapping. Translated code reads them while the counters run.
            unsafe { sys::populate_pages(start, 2 * TABLE_BYTES, true) };
        }
        Some(Self {
            start,
            code,
            translation_map: map_entries,
            map_entry_count: AtomicUsize::new(0),
            stamps,
            stamp_count: AtomicUsize::new(FIRST_STAMP),
        })
    }

    /// # Safety
    /// Nothing uses the cache any more.
    pub unsafe fn unmap(&self) {
        // SAFETY: the caller no longer uses them.
        unsafe {
            self.code.unmap();
            self.translation_map.unmap();
            self.stamps.unmap();
        }
    }

    pub fn get_epoch_address(&self) -> u64 {
        self.stamps.start
    }

    pub fn advance_epoch(&self) {
        // SAFETY: the word is mapped and aligned, and translated code only reads it.
        unsafe { AtomicU32::from_ptr(self.get_epoch_address() as *mut u32) }.fetch_add(1, SeqCst);
    }

    /// The translator's lock is held.
    pub fn allocate_stamp(&self) -> Option<u64> {
        let address = self.stamps.start + (size_of::<u32>() * self.stamp_count.fetch_add(1, Relaxed)) as u64;
        // Translated code writes it while the counters run, so its page fault is taken now.
        // SAFETY: the word has just been mapped.
        self.stamps.grow_to(address + 4).then(|| unsafe { sys::populate_pages(address, 4, true) }).map(|()| address)
    }

    pub fn get_address(&self, offset: u32) -> u64 {
        self.start + u64::from(offset)
    }

    pub fn get_offset(&self, address: u64) -> u32 {
        (address - self.start) as u32
    }

    pub fn get_code_start(&self) -> u64 {
        self.start + 2 * TABLE_BYTES as u64
    }

    fn contains(&self, address: u64) -> bool {
        (self.get_code_start()..self.code.get_end()).contains(&address)
    }

    /// Whether a 32-bit displacement reaches this address from anywhere in the cache.
    pub fn is_in_reach(&self, address: u64) -> bool {
        address.abs_diff(self.start) < i32::MAX as u64 - CODE_END as u64
    }

    /// Entries are offsets from [`Cache::get_code_start`], where the stub for a miss is.
    pub fn get_lookup_table(&self, variant: Variant) -> &[AtomicU32] {
        let table = self.start + variant as u64 * TABLE_BYTES as u64;
        // SAFETY: the table is inside the mapping, aligned, and only accessed atomically.
        unsafe { core::slice::from_raw_parts(table as *const AtomicU32, LOOKUP_ENTRIES) }
    }

    pub fn clear_lookup_tables(&self) {
        let entries =
            [Variant::Record, Variant::Calibrate].into_iter().flat_map(|variant| self.get_lookup_table(variant));
        entries.filter(|entry| entry.load(Relaxed) != 0).for_each(|entry| entry.store(0, Relaxed));
    }

    /// Adds code at the end, with its map entries. The translator's lock is held.
    pub fn append_code(&self, address: u64, code: &[u8], map_entries: &[MapEntry]) -> Result<(), ErrorFlag> {
        let count = self.map_entry_count.load(Relaxed);
        let code_end = address + code.len() as u64;
        let entry_count = count + map_entries.len();
        if code_end > self.start + CODE_END as u64 || entry_count > MAX_MAP_ENTRIES {
            return Err(ErrorFlag::CodeCacheFull);
        }
        let map_end = self.translation_map.start + (entry_count * size_of::<MapEntry>()) as u64;
        if !self.code.grow_to(code_end) || !self.translation_map.grow_to(map_end) {
            return Err(ErrorFlag::NoCodeCache);
        }
        // SAFETY: both fit, and no thread can reach either until they are published.
        unsafe {
            (address as *mut u8).copy_from_nonoverlapping(code.as_ptr(), code.len());
            (self.translation_map.start as *mut MapEntry)
                .add(count)
                .copy_from_nonoverlapping(map_entries.as_ptr(), map_entries.len());
        }
        self.map_entry_count.store(entry_count, Release);
        Ok(())
    }

    /// Points a branch at `target`, while other threads may be running it.
    pub fn patch_branch(&self, displacement: u64, target: u64) {
        let value = target.wrapping_sub(displacement + 4) as u32;
        // SAFETY: the emitter keeps a displacement inside one aligned word, so this store is atomic.
        unsafe {
            core::arch::asm!("mov [{}], {:e}", in(reg) displacement, in(reg) value, options(nostack, preserves_flags))
        };
    }

    /// The reason stored with the stub at this address, or `None` if that is outside the cache.
    pub fn read_exit(&self, stub: u64) -> Option<Exit> {
        // SAFETY: the emitter wrote an `Exit` after the stub.
        self.contains(stub).then(|| unsafe { ((stub + STUB_CODE_BYTES) as *const Exit).read_unaligned() })
    }

    /// Makes a context native if it is in the cache. Returns its position if it was in a burst.
    pub fn recover_state(&self, registers: &mut Registers) -> Option<Position> {
        if !self.contains(registers.rip) {
            return None;
        }
        // SAFETY: the first `map_entry_count` map entries are written, and the TCB is this thread's own.
        let (map_entries, spills, target) = unsafe {
            let tcb = tcb::get_current();
            let map_entries = core::slice::from_raw_parts(
                self.translation_map.start as *const MapEntry,
                self.map_entry_count.load(Acquire),
            );
            (map_entries, (*tcb).spills, (*tcb).target)
        };
        let offset = self.get_offset(registers.rip);
        let State { address, spilled, cursor, record } =
            map_entries[map_entries.partition_point(|entry| entry.offset <= offset) - 1].state;
        let position = (cursor != Register::None).then(|| Position { cursor: registers[cursor], record });
        for (number, value) in spills.into_iter().enumerate().filter(|(number, _)| spilled >> number & 1 != 0) {
            registers[Register::RAX + number as u32] = value;
        }
        registers.rip = if address == State::AT_TARGET { target } else { address };
        if position.is_none() && self.contains(registers.rcx) {
            // `syscall` left its return address here.
            registers.rcx = registers.rip;
        }
        position
    }
}

impl Position {
    pub fn is_validating(self) -> bool {
        self.record == Record::Validating
    }

    /// If a signal stopped the block part-way, returns the end of its record and how many of its
    /// instructions ran.
    ///
    /// # Safety
    /// The position is that of this thread's open, recording burst.
    pub unsafe fn close_partial_record(self, registers: &Registers) -> Option<(u64, u8)> {
        let record = self.cursor as *mut u64;
        // SAFETY: in these states the cursor is at a header, with capacity for its whole record.
        let words = || unsafe { RecordHeader(record.read()).get_word_count() };
        match self.record {
            Record::Whole | Record::Validating => None,
            Record::Partial { instructions } => Some((self.cursor + 8 * words() as u64, instructions)),
            Record::BeforeBranch { instructions } => Some((self.cursor, instructions)),
            Record::Repeating => {
                // SAFETY: the final count is the record's last word.
                unsafe { record.add(words() - 1).write(registers.rcx) };
                Some((self.cursor + 8 * words() as u64, 1))
            }
        }
    }
}
