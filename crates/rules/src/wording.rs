//! Parts of evidence that several rules serialize and display alike.

use std::fmt;

use serde::{Serialize, Serializer};
use stridescope_profile::units::{format_percent, format_seconds};
use stridescope_profile::{DataObject, Location, ObjectKey, ObjectKind, Op, is_fortran_file};

/// A data object. It displays as a noun phrase, and serializes as its name without directories.
#[derive(Clone, Copy, PartialEq)]
pub struct ObjectLabel<'a>(pub Option<&'a DataObject>);

/// The code that a finding is about.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    Line,
    Function,
    Module,
    Kernel,
    Branch,
    Loop,
    Foreach,
    Instruction,
}

/// An address in a module's file, in hexadecimal like the `pc` column.
#[derive(Clone, Copy)]
pub struct Address(pub u64);

/// The cost of the code that a finding is about.
#[derive(Clone, Copy, Serialize)]
pub struct CpuCost {
    /// `None` if the profile has too few timer samples.
    pub cpu_seconds: Option<f64>,
    /// Of the CPU time, or without `cpu_seconds` of the counted work.
    pub fraction: f64,
}

impl CpuCost {
    /// A predicate such as `takes 2.00 s (40% of the CPU time)`. `work_name` is what was counted instead of time.
    pub fn describe(self, work_name: &str) -> String {
        match self.cpu_seconds {
            Some(cpu_seconds) => {
                format!("takes {} ({} of the CPU time)", format_seconds(cpu_seconds), format_percent(self.fraction))
            }
            None => format!("accounts for {} of the {work_name}", format_percent(self.fraction)),
        }
    }
}

impl Subject {
    /// `line`, or `instruction at 0x1234`.
    pub fn describe(self, pc: Option<Address>) -> String {
        let noun = match self {
            Self::Line => "line",
            Self::Function => "function",
            Self::Module => "module",
            Self::Kernel => "kernel",
            Self::Branch => "branch",
            Self::Loop => "loop",
            Self::Foreach => "foreach",
            Self::Instruction => "instruction",
        };
        pc.map_or_else(|| noun.to_owned(), |pc| format!("{noun} at {pc}"))
    }
}

impl<'a> ObjectLabel<'a> {
    pub fn get_variable(self) -> Option<&'a str> {
        self.0?.variable.as_deref()
    }

    /// As in `stats.hits`, with the backticks. `None` if the variable has no name.
    pub fn describe_field(self, field: &str) -> Option<String> {
        let location = self.0?.get_naming_location();
        let is_fortran = location.and_then(|location| location.file.as_deref()).is_some_and(is_fortran_file);
        Some(format!("`{}{}{field}`", self.get_variable()?, if is_fortran { '%' } else { '.' }))
    }
}

impl fmt::Display for ObjectLabel<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Some(object) = self.0 else { return out.write_str("its data") };
        if let Some(variable) = object.get_distinct_variable() {
            return match object.get_naming_location() {
                Some(location) => write!(out, "`{variable}` ({})", location.format_short_name()),
                None => write!(out, "`{variable}`"),
            };
        }
        match object.get_key() {
            ObjectKey::Anonymous(ObjectKind::Heap) => out.write_str("its data"),
            ObjectKey::Anonymous(ObjectKind::Stack) => out.write_str("an array on the stack"),
            ObjectKey::AllocatedAt { .. } => write!(out, "the data allocated at {}", object.get_short_name()),
            ObjectKey::AllocatedIn { function } => write!(out, "the data allocated in {function}"),
            ObjectKey::Anonymous(_) | ObjectKey::Variable(_) => write!(out, "`{}`", object.get_name()),
        }
    }
}

impl Serialize for ObjectLabel<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.map(DataObject::get_short_name).serialize(serializer)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:#x}", self.0)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// `loads from X` or `stores to X`.
pub fn describe_accesses(op: Op, object: impl fmt::Display) -> String {
    match op {
        Op::Load => format!("loads from {object}"),
        Op::Store => format!("stores to {object}"),
    }
}

/// The function's name, or else the short name of `location`.
pub fn describe_function(location: &Location) -> String {
    location.function.as_deref().map_or_else(|| location.format_short_name(), str::to_owned)
}
