//! Where a thread started a parallel region, so that a worker's sample can continue in that thread's stack.
//!
//! Starting a region stores three registers. Only a timer sample unwinds from them, which is possible because the
//! frames above them do not change until the region ends.

use core::cell::{Cell, RefCell};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64, fence};

use zerocopy::IntoBytes;

use crate::registers::Registers;
use crate::{ThreadLocals, sys};

/// The most regions that one thread has open. The workers of deeper ones have no link.
pub const MAX_NESTING: usize = 8;

const WINDOW_WORDS: usize = 128;

/// A sequence lock: the other fields belong to `serial`, which is 0 while no region is open.
#[derive(Default)]
struct ForkPoint {
    serial: AtomicU64,
    registers: [AtomicU64; 3],
    parent: AtomicPtr<ForkPoint>,
    parent_serial: AtomicU64,
}

/// Refers to one execution of a parallel region, and expires when that ends. The default refers to none.
#[derive(Clone, Copy, Default)]
pub struct ForkLink {
    point: Option<&'static ForkPoint>,
    serial: u64,
}

/// A thread's open regions, and the region that it is a worker of.
pub struct ForkPoints {
    levels: [ForkPoint; MAX_NESTING],
    depth: Cell<usize>,
    last_serial: Cell<u64>,
    origin: Cell<ForkLink>,
    /// Whether `origin` cannot end before this thread has continued.
    is_origin_pinned: Cell<bool>,
}

/// Reads the stack of the thread that started a region.
pub struct ForkStackReader {
    link: ForkLink,
    is_pinned: bool,
    /// The address and the length in bytes of the last copy, and its words.
    window: RefCell<(u64, usize, [u64; WINDOW_WORDS])>,
}

impl ForkPoints {
    pub fn new() -> Self {
        Self {
            levels: Default::default(),
            depth: Cell::new(0),
            // A later thread reuses this memory, and its serial numbers must not match an expired link.
            last_serial: Cell::new(stridescope_counters::read_time_stamp()),
            origin: Cell::default(),
            is_origin_pinned: Cell::new(false),
        }
    }

    pub fn get_current() -> Option<&'static Self> {
        ThreadLocals::get_current().map(|locals| &locals.fork_points)
    }

    /// `registers` are `rip`, `rsp` and `rbp` of a frame that lasts until [`Self::close_region`], if one is known.
    pub fn open_region(&'static self, registers: Option<[u64; 3]>) -> ForkLink {
        let depth = self.depth.replace(self.depth.get() + 1);
        let Some((point, registers)) = self.levels.get(depth).zip(registers) else { return ForkLink::default() };
        let serial = self.last_serial.get() + 1;
        let origin = self.origin.get();
        self.last_serial.set(serial);
        point.registers.iter().zip(registers).for_each(|(field, value)| field.store(value, Relaxed));
        point.parent.store(origin.point.map_or_default(|parent| core::ptr::from_ref(parent).cast_mut()), Relaxed);
        point.parent_serial.store(origin.serial, Relaxed);
        point.serial.store(serial, Release);
        ForkLink { point: Some(point), serial }
    }

    pub fn close_region(&self) {
        self.depth.set(self.depth.get().saturating_sub(1));
        self.levels.get(self.depth.get()).inspect(|point| point.serial.store(0, Relaxed));
        fence(Release);
    }

    /// For a worker. The link outlasts its work, as it then runs tasks and waits in the region's last barrier.
    pub fn begin_work(&self, origin: ForkLink) {
        self.origin.set(origin);
        self.is_origin_pinned.set(true);
    }

    pub fn end_work(&self) {
        self.is_origin_pinned.set(false);
    }

    /// The thread that started the region does not exist in a forked child.
    pub fn clear_origin(&self) {
        self.origin.take();
    }

    pub fn create_origin_reader(&self) -> ForkStackReader {
        let window = RefCell::new((0, 0, [0; _]));
        ForkStackReader { link: self.origin.get(), is_pinned: self.is_origin_pinned.get(), window }
    }
}

impl ForkLink {
    /// Whether the region is still open, and so was during all preceding reads.
    fn is_open(self) -> bool {
        fence(Acquire);
        self.point.is_some_and(|point| point.serial.load(Acquire) == self.serial)
    }
}

impl ForkStackReader {
    /// The registers at the start of the region, unless it has ended.
    pub fn read_registers(&self) -> Option<Registers> {
        let [rip, rsp, rbp] = self.link.point?.registers.each_ref().map(|field| field.load(Relaxed));
        self.link.is_open().then(|| Registers { rip, rsp, rbp, ..Registers::default() })
    }

    /// Moves to the region that the starting thread is itself a worker of.
    pub fn move_to_parent(&mut self) {
        let parent = self.link.point.map(|point| ForkLink {
            // SAFETY: the pointer is null or leads into a thread's memory, which is never unmapped.
            point: unsafe { point.parent.load(Relaxed).as_ref() },
            serial: point.parent_serial.load(Relaxed),
        });
        self.link = parent.filter(|_| self.link.is_open()).unwrap_or_default();
    }

    /// `None` if `address` is not readable, or the region has ended.
    pub fn read_word(&self, address: u64) -> Option<u64> {
        let (start, length, words) = &mut *self.window.borrow_mut();
        let page_start = address & !(sys::PAGE_BYTES - 1);
        let word = if !address.is_multiple_of(8) {
            return None;
        } else if self.is_pinned {
            // One system call for each page guards against wrong unwind tables.
            if (*start, *length) != (page_start, sys::PAGE_BYTES as usize) {
                sys::is_readable(address).then_some(())?;
                (*start, *length) = (page_start, sys::PAGE_BYTES as usize);
            }
            // SAFETY: the kernel has read from the page, and the region keeps the stack of its thread alive.
            unsafe { (address as *const u64).read_volatile() }
        } else {
            // The thread may exit at any moment, and its stack be unmapped.
            if address.wrapping_sub(*start) >= *length as u64 {
                *start = address;
                *length = sys::read_memory(address, words.as_mut_bytes()) & !7;
            }
            *words[..*length / 8].get((address - *start) as usize / 8)?
        };
        self.link.is_open().then_some(word)
    }
}

/// `rip`, `rsp` and `rbp` of the calling function.
#[inline(always)]
pub fn capture_registers() -> [u64; 3] {
    let mut registers = [0; 3];
    // SAFETY: this only reads registers.
    unsafe {
        core::arch::asm!(
            "mov rdx, rbp", "mov rcx, rsp", "lea rax, [rip]", "nop",
            out("rax") registers[0], out("rcx") registers[1], out("rdx") registers[2],
            options(nomem, preserves_flags),
        );
    }
    registers
}
