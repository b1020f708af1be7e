//! Access patterns from an address trace, which lists each instruction and access in order.

mod instruction;
mod thread;

use std::ops::Range;

use iced_x86::Instruction;
use stridescope_profile::{DataObject, Op};
use stridescope_symbols::{SiteId, Symbolizer};

pub use self::instruction::decode_instruction;
pub use self::thread::TraceAccesses;
use crate::ObjectId;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Instruction,
    Load,
    Store,
}

#[derive(Clone, Copy)]
pub struct Event {
    pub kind: Kind,
    /// The length of an instruction or an access, or 0 if that is not known.
    pub bytes: u16,
    pub address: u64,
}

/// An instruction's accesses of one kind and size, by its address in the traced process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct AccessKey {
    pub pc: u64,
    pub op: Op,
    pub bytes: u16,
}

/// An instruction of the trace, resolved against a module.
#[derive(Clone, Copy)]
pub struct LocatedInstruction {
    pub site: SiteId,
    /// The importer's index of the mapping that contains it.
    pub mapping: Option<u32>,
}

/// The traced process's address space. Unlike a live one it is inferred, so a file may prove to be mismatched.
pub trait TracedProcess {
    fn get_symbolizer(&self) -> &Symbolizer;

    /// Changes with every new mapping, and is 0 while there is none.
    fn get_version(&self) -> u64;

    /// Looks an instruction up, and checks it against its file.
    fn locate_instruction(&mut self, pc: u64, length: u16) -> LocatedInstruction;

    /// The x86-64 instruction at `pc`, if it is known and has `length` bytes.
    fn decode_instruction(&self, pc: u64, length: u16) -> Option<Instruction>;

    /// Whether the instruction's file was found to differ from the traced one.
    fn is_mismatched(&self, located: LocatedInstruction) -> bool;

    /// The global at `address`, and the address range with the same result.
    fn find_global(&mut self, address: u64) -> (ObjectId, Range<u64>);

    fn get_object(&self, object: ObjectId) -> Option<DataObject>;

    fn get_site(&self, located: LocatedInstruction) -> SiteId {
        if self.is_mismatched(located) { SiteId::UNKNOWN } else { located.site }
    }
}
