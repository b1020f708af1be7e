//! The record that one execution of a block writes into a burst, and how addresses are computed from it.
//!
//! The agent plans a block to instrument it, and the collector plans the same bytes to read its records.
//!
//! ```text
//! word 0    | words: u8 | block: u24 | low half of rsp at entry: u32 |
//! word 1..  the registers that addresses are computed from, each value once
//! ```
//!
//! Registers are recorded instead of addresses: that needs no scratch register, and the
//! accesses of an unrolled loop or a stack frame then share one word.

mod lanes;
mod planner;

use alloc::vec::Vec;

use iced_x86::Register;

pub use planner::Planner;

/// The longest record, header included.
pub const MAX_RECORD_WORDS: usize = u8::MAX as usize;

/// Block numbers are below this.
pub const MAX_BLOCKS: u32 = 1 << 23;

/// The first word of a record.
#[derive(Clone, Copy)]
pub struct RecordHeader(pub u64);

impl RecordHeader {
    /// The header's low half, which is the same for every execution.
    pub fn encode_low_half(block: u32, words: u8) -> u32 {
        block << 8 | u32::from(words)
    }

    pub fn get_word_count(self) -> usize {
        usize::from(self.0 as u8)
    }

    pub fn get_block(self) -> u32 {
        self.0 as u32 >> 8
    }

    /// Meaningful only if [`Plan::uses_stack`].
    pub fn get_stack_pointer(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In execution order.
    pub captures: Vec<Capture>,
    /// In the order of their instructions.
    pub operands: Vec<Operand>,
    /// The instructions that work on only the lanes of a mask, by index.
    pub masked: Vec<(usize, Lanes)>,
    pub words: u8,
    pub uses_stack: bool,
}

/// A register that is stored into the record.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// The index of the instruction that it comes before.
    pub before: usize,
    pub register: Register,
    pub word: u8,
    /// For a mask register, whether more than its low 16 bits matter.
    pub is_wide_mask: bool,
}

/// One memory operand, explicit or implied.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    /// The index of its instruction.
    pub instruction: usize,
    pub loads: bool,
    pub stores: bool,
    /// The size of the access, or of one element if the extent is a gather or a repeat.
    pub bytes: u16,
    pub address: Address,
    pub extent: Extent,
    /// Whether the address is `rbp` plus a constant, as a local variable's is at `-O0`.
    pub is_frame_relative: bool,
}

/// `origin + base + index * scale + displacement`, where `base` and `index` are words of the record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub origin: Origin,
    pub base: Option<u8>,
    pub index: Option<u8>,
    pub scale: u8,
    pub displacement: u64,
    /// Whether the sum is truncated to 32 bits.
    pub is_narrow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Zero,
    /// The stack pointer of the header.
    Stack,
    ThreadPointer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Whole,
    /// Adjacent lanes, of which the mask selects some.
    Masked {
        lanes: Lanes,
    },
    /// As many adjacent lanes from the first as the mask has bits: a compress or an expand.
    Packed {
        lanes: Lanes,
    },
    /// A gather or scatter. Each lane adds its element of the vector at word `indices`, scaled.
    Indexed {
        lanes: Lanes,
        indices: u8,
        index_bytes: u8,
    },
    /// A `rep` instruction, with the words that hold `rcx` before and after it.
    Repeated {
        count_before: u8,
        count_after: u8,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lanes {
    pub count: u8,
    /// The word where the mask starts.
    pub mask: u8,
    /// For a mask in a vector register, the size of the elements whose sign bits it is made of.
    pub mask_element_bytes: Option<u8>,
}
