//! A symbolized instruction, and the ids of instructions and modules.

use std::cell::OnceCell;
use std::sync::Arc;

use stridescope_profile::{LibraryFunction, Location, StackFrame};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ModuleId(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SiteId(pub u32);

impl SiteId {
    /// Code that has no file.
    pub const UNKNOWN: Self = Self(0);

    /// In a stack, the frames that are missing.
    pub const TRUNCATED: Self = Self(1);
}

/// An instruction.
pub struct Site {
    /// The innermost line in the user's code, or else the instruction's own function.
    pub location: Arc<Location>,
    pub module: Option<ModuleId>,
    pub pc: Option<u64>,
    pub role: Role,
    /// Equal for the instructions of one line in one inlined call.
    pub line: u32,
    pub column: Option<u32>,
    /// The user's lines that it was inlined through, innermost first.
    pub inlined_into: Box<[StackFrame]>,
    pub(crate) library_function: OnceCell<LibraryFunction>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// A line or function that the user wrote. The library code that it calls is attributed to it.
    User,
    /// Attributed to the nearest call in the user's code.
    Library,
    /// A stripped program's own code, which has no name to attribute library code to.
    Anonymous,
}
