//! Symbolic 64-bit values: an unknown and a constant offset.

use iced_x86::Register;

/// An unknown that is the same wherever it occurs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Term(pub(super) u32);

/// `term + offset`, plus an unknown amount if it is indexed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub term: Term,
    pub offset: i64,
    pub is_indexed: bool,
}

impl Term {
    pub const ZERO: Self = Self(16);
    /// Any value that is not a pointer.
    pub const INTEGER: Self = Self(17);
    /// The module's load bias.
    pub const MODULE: Self = Self(18);
    /// The start of the allocated block.
    pub const BLOCK: Self = Self(19);

    /// A mix of the addresses of different objects.
    pub const CONFLICT: Self = Self(Self::FIRST_OBJECT - 1);
    const FIRST_OBJECT: u32 = 1 << 31;

    /// The start of a block of the object with this number.
    pub fn from_object(number: u32) -> Option<Self> {
        Self::FIRST_OBJECT.checked_add(number).map(Self)
    }

    pub fn get_object(self) -> Option<u32> {
        self.0.checked_sub(Self::FIRST_OBJECT)
    }

    /// The value of a general register at the function's entry.
    pub fn from_entry(register: Register) -> Self {
        Self(register.number() as u32)
    }

    pub fn may_be_pointer(self) -> bool {
        self != Self::ZERO && self != Self::INTEGER
    }
}

impl Value {
    pub const INTEGER: Self = Self::new(Term::INTEGER, 0);

    pub const fn new(term: Term, offset: i64) -> Self {
        Self { term, offset, is_indexed: false }
    }

    pub fn from_constant(constant: i64) -> Self {
        Self::new(Term::ZERO, constant)
    }

    pub fn add_offset(self, offset: i64) -> Self {
        Self { offset: self.offset.wrapping_add(offset), ..self }
    }

    pub fn get_constant(self) -> Option<i64> {
        (self.term == Term::ZERO && !self.is_indexed).then_some(self.offset)
    }

    /// Of two unknowns, the one that is more likely a pointer is kept, and the other becomes its index.
    pub fn add_value(self, other: Self) -> Self {
        let rank = |value: Self| match value.term {
            Term::INTEGER => 0,
            Term::ZERO => 1,
            Term::MODULE => 3,
            Term::BLOCK => 4,
            Term::CONFLICT => 5,
            term if term.get_object().is_some() => 4,
            _ => 2,
        };
        let (base, index) = if rank(other) > rank(self) { (other, self) } else { (self, other) };
        match index.term {
            term if term.get_object().is_some() => Self::new(Term::CONFLICT, 0),
            Term::ZERO => Self { is_indexed: base.is_indexed || index.is_indexed, ..base.add_offset(index.offset) },
            _ => Self { is_indexed: true, ..base },
        }
    }
}
