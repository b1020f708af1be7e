//! Describes the values of the `variable` column.

use std::borrow::Borrow;
use std::fmt;

use serde::{Serialize, Serializer};
use stridescope_profile::{DataObject, ObjectKey, ObjectKind, strip_array_section};

const MAX_LISTED_NAMES: usize = 6;

/// The first few distinct variables, without their array sections and directories.
/// It displays as a noun phrase with identifiers in backticks, and serializes as an array of names.
pub struct VariableList<'a> {
    /// Each with its name in the evidence.
    variables: Vec<(Variable<'a>, Option<&'a str>)>,
    is_truncated: bool,
}

/// GCC and CUDA report no variable names, so the column has the data object instead.
#[derive(Clone, Copy, PartialEq)]
enum Variable<'a> {
    Identifier(&'a str),
    /// The file's base name, and the line.
    AllocatedAt(&'a str),
    AllocatedIn(&'a str),
    Stack,
    Unknown,
}

impl<'a> From<Option<&'a DataObject>> for Variable<'a> {
    fn from(object: Option<&'a DataObject>) -> Self {
        let Some(object) = object else { return Self::Unknown };
        match object.get_key() {
            ObjectKey::Anonymous(ObjectKind::Heap) => Self::Unknown,
            ObjectKey::Anonymous(ObjectKind::Stack) => Self::Stack,
            ObjectKey::AllocatedAt { .. } => Self::AllocatedAt(object.get_short_name()),
            ObjectKey::AllocatedIn { function } => Self::AllocatedIn(function),
            ObjectKey::Anonymous(_) | ObjectKey::Variable(_) => Self::Identifier(object.get_name()),
        }
    }
}

impl Variable<'_> {
    fn describe(self, quote: &str) -> String {
        match self {
            Self::Identifier(name) => format!("{quote}{name}{quote}"),
            Self::AllocatedAt(location) => format!("the data allocated at {location}"),
            Self::AllocatedIn(function) => format!("the data allocated in {function}"),
            Self::Stack => "an array on the stack".to_owned(),
            Self::Unknown => "its data".to_owned(),
        }
    }
}

impl<'a> FromIterator<Option<&'a DataObject>> for VariableList<'a> {
    fn from_iter<I: IntoIterator<Item = Option<&'a DataObject>>>(objects: I) -> Self {
        let mut variables = Vec::new();
        for object in objects {
            if variables.len() > MAX_LISTED_NAMES {
                variables.truncate(MAX_LISTED_NAMES);
                return Self { variables, is_truncated: true };
            }
            let (variable, name) = match Variable::from(object) {
                Variable::Identifier(name) => {
                    (Variable::Identifier(strip_array_section(name)), Some(strip_array_section(name)))
                }
                Variable::Unknown => (Variable::Unknown, None),
                variable => (variable, object.map(DataObject::get_short_name)),
            };
            if !variables.contains(&(variable, name)) {
                variables.push((variable, name));
            }
        }
        Self { variables, is_truncated: false }
    }
}

impl VariableList<'_> {
    /// `a, b and the data allocated at main.c:12`, with `quote` around each identifier.
    pub fn describe(&self, quote: &str) -> String {
        let mut phrases: Vec<_> = self.variables.iter().map(|(variable, _)| variable.describe(quote)).collect();
        phrases.extend(self.is_truncated.then(|| "more".to_owned()));
        join_with_and(&phrases)
    }
}

impl fmt::Display for VariableList<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.describe("`"))
    }
}

impl Serialize for VariableList<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.variables.iter().map(|(_, name)| name))
    }
}

/// The variable with its array section, or a placeholder for the user to fill in.
pub fn format_clause_argument(variable: Option<&DataObject>) -> String {
    match Variable::from(variable) {
        Variable::Identifier(name) => name.to_owned(),
        Variable::AllocatedAt(location) => format!("<array from {location}>"),
        Variable::AllocatedIn(_) | Variable::Stack | Variable::Unknown => "...".to_owned(),
    }
}

/// `a, b and c`.
pub fn join_with_and<T: Borrow<str>>(phrases: &[T]) -> String {
    match phrases.split_last() {
        Some((last, others @ [_, ..])) => format!("{} and {}", others.join(", "), last.borrow()),
        _ => phrases.concat(),
    }
}
