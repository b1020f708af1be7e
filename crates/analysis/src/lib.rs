//! Turns events into the rows of a profile. It does no I/O, and does not know where events come from.
//!
//! The [`Driver`] keeps each process's `state`, and passes every [`event::Event`] to the `analyses`. Those use the
//! models in the other modules, which know neither processes nor symbols.

mod analyses;
pub mod coherence;
pub mod dataflow;
mod driver;
pub mod event;
mod loops;
pub mod offload;
mod partitions;
mod pattern;
pub mod recording;
mod run;
mod sharing;
mod state;
pub mod warps;

use std::ops::Range;

use stridescope_profile::{AddressSource, DataObject, Name, Op};

pub use analyses::{Tracer, trace};
pub use driver::Driver;
pub use pattern::{Detector, ObjectEvidence, OrderedAccess, StreamId, Summary};
pub use run::{
    CounterEvent, CounterPlan, CounterSlot, FaultTotals, GpuMode, GpuSettings, ProgramExit, RunStatus, Settings,
};

/// An array or other named memory. The resolver assigns the numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectId(pub u32);

impl ObjectId {
    pub const UNKNOWN: Self = Self(0);
    pub const STACK: Self = Self(1);
}

/// One block of an object. `serial` distinguishes blocks that reuse an address.
#[derive(Clone)]
pub struct Allocation {
    pub object: ObjectId,
    pub serial: u32,
    pub range: Range<u64>,
}

/// Where in its object an access was. A few of them tell a stream's field, and its variable on a stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub anchor: Anchor,
    pub offset: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Anchor {
    /// The start of a heap block or a global.
    Block,
    /// The stack pointer at a caller's call, by its site's number.
    Caller(u32),
    /// The stack pointer at a site of the accessing function, or else at its entry.
    OwnFrame(Option<u32>),
    ThreadPointer,
}

/// The source's names for what one instruction accesses.
#[derive(Clone, Default)]
pub struct DataName {
    /// A variable within the object, such as one on the stack.
    pub variable: Option<DataObject>,
    pub field: Option<Name>,
}

/// Maps addresses to objects, for the current state of the address space.
pub trait ObjectResolver {
    /// Changes whenever an earlier result may be stale.
    fn get_version(&self) -> u64;

    /// The object at `address`, and the address range with the same result.
    fn find_object(&mut self, address: u64) -> (ObjectId, Range<u64>);

    /// Adds the evidence that `addresses` give for inferring their unknown object.
    fn add_evidence(&self, _addresses: &[u64], _evidence: &mut ObjectEvidence) {}

    /// The position of `address`, which is in the range from `block_start` of `object`.
    fn find_position(&self, _object: ObjectId, _address: u64, _block_start: u64) -> Option<Position> {
        None
    }
}

/// Accesses whose addresses differ by constant offsets. Often there is only one.
pub type Stream = Vec<Member>;

#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// The caller's index for this access of this instruction.
    pub site: u32,
    /// Equal for the sites of one source line, which are classified together.
    pub line: u32,
    pub op: Op,
    /// From the stream's address.
    pub offset: i32,
    pub bytes: u16,
}

/// What the machine code shows about a site. A trace without code leaves all fields at their defaults.
#[derive(Clone, Copy, Debug, Default)]
pub struct CodeFacts {
    pub pc: Option<u64>,
    /// Distinguishes unrolled copies of one access from different accesses on one line.
    pub column: Option<u32>,
    /// The size of the source's elements, where the code shows it.
    pub element_bytes: Option<u16>,
    /// The element size in the mnemonic of a vector move, which may differ from that of the data.
    pub nominal_element_bytes: Option<u16>,
    /// The source of the address on most executions.
    pub stride_source: Option<AddressSource>,
    /// The source of the address when it breaks its stride.
    pub jump_source: Option<AddressSource>,
    /// Whether each new address goes through a mask, a remainder or a hash.
    pub is_wrapped: bool,
    /// Whether the address is relative to the stack or frame pointer.
    pub is_frame_relative: bool,
}
