//! The memory that an access refers to: a variable, the allocations of one source line, or a kind of memory.

use std::sync::Arc;

use stridescope_macros::Record;

use crate::{Entity, Handle, Location, Name, Stack, get_file_name, named_enum};

pub type DataObject = Handle<ObjectAttributes>;

named_enum!(ObjectKind {
    Heap = "heap",
    Global = "global",
    Stack = "stack",
    ThreadLocal = "thread-local",
    /// An allocation in a GPU's global or managed memory.
    Device = "device",
    /// A GPU's other address spaces.
    Shared = "shared",
    Local = "local",
    Constant = "constant",
    /// A runtime or an imported file gave only its name.
    Named = "named",
});

#[derive(Clone, Debug, Record)]
pub struct ObjectAttributes {
    pub kind: ObjectKind,
    /// The innermost line of the user's code that allocated it, other than a wrapper of the allocator.
    pub location: Option<Arc<Location>>,
    /// The calls in the user's code that led to its first allocation, down to the call of the allocator.
    pub stack: Option<Stack>,
    /// A global's qualified name, or the name that a runtime gave.
    pub symbol: Option<Name>,
    /// Its name in the source, such as `mesh%flux`. It tells apart the objects that have one [`ObjectKey`].
    pub variable: Option<Name>,
    /// The line that declares `variable` or assigns the block to it, unless that is a global's.
    pub declaration: Option<Arc<Location>>,
    /// Whether the row's object was inferred from a sample of its blocks, not looked up for each access.
    pub is_inferred: bool,
}

/// The identity behind the `object` column. It leaves out what differs between processes, builds and format versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ObjectKey<'a> {
    AllocatedAt {
        file: &'a str,
        line: u32,
    },
    /// In a function that has no line information.
    AllocatedIn {
        function: &'a str,
    },
    Variable(&'a str),
    /// All other memory of its kind.
    Anonymous(ObjectKind),
}

impl ObjectAttributes {
    pub fn new(kind: ObjectKind) -> Self {
        Self { kind, location: None, stack: None, symbol: None, variable: None, declaration: None, is_inferred: false }
    }

    /// `variable`, unless it only repeats the symbol.
    pub fn get_distinct_variable(&self) -> Option<&str> {
        let is_symbol = |variable| matches!(self.get_object_key(), ObjectKey::Variable(symbol) if strip_qualifiers(symbol) == variable);
        self.variable.as_deref().filter(|&variable| !is_symbol(variable))
    }

    /// The line that has its name, or else the allocating line.
    pub fn get_naming_location(&self) -> Option<&Arc<Location>> {
        self.declaration.as_ref().or(self.location.as_ref())
    }

    fn get_object_key(&self) -> ObjectKey<'_> {
        let allocation = self.location.as_deref().and_then(ObjectKey::from_allocation);
        allocation.or(self.symbol.as_deref().map(ObjectKey::Variable)).unwrap_or(ObjectKey::Anonymous(self.kind))
    }
}

impl Entity for ObjectAttributes {
    /// With the variable and the line of its declaration.
    type Key<'a> = (ObjectKey<'a>, Option<&'a str>, Option<u32>);

    fn get_key(&self) -> Self::Key<'_> {
        let line = self.declaration.as_ref().and_then(|location| location.line);
        (self.get_object_key(), self.get_distinct_variable(), line)
    }

    fn format_name(&self) -> Name {
        match self.get_object_key() {
            ObjectKey::AllocatedAt { file, line } => format!("{file}:{line}").into(),
            ObjectKey::AllocatedIn { function } => format!("[allocated in {function}]").into(),
            ObjectKey::Variable(name) => name.into(),
            ObjectKey::Anonymous(kind) => format!("[{}]", kind.get_name()).into(),
        }
    }
}

impl<'a> ObjectKey<'a> {
    /// The key of what is allocated at `location`, if that has a line or a function.
    pub fn from_allocation(location: &'a Location) -> Option<Self> {
        match location {
            Location { file: Some(file), line: Some(line), .. } => Some(Self::AllocatedAt { file, line: *line }),
            _ => Some(Self::AllocatedIn { function: location.function.as_deref()? }),
        }
    }
}

impl DataObject {
    pub fn new_anonymous(kind: ObjectKind) -> Self {
        Self::new(ObjectAttributes::new(kind))
    }

    pub fn new_global(name: impl Into<Name>) -> Self {
        let symbol: Name = name.into();
        let variable = Some(strip_qualifiers(&symbol).into());
        Self::new(ObjectAttributes { symbol: Some(symbol), variable, ..ObjectAttributes::new(ObjectKind::Global) })
    }

    pub fn new_named(name: impl Into<Name>) -> Self {
        Self::new(ObjectAttributes { symbol: Some(name.into()), ..ObjectAttributes::new(ObjectKind::Named) })
    }

    pub fn new_allocation(kind: ObjectKind, location: Arc<Location>, stack: Option<Stack>) -> Self {
        Self::new(ObjectAttributes { location: Some(location), stack, ..ObjectAttributes::new(kind) })
    }

    /// The part of this object that is `variable`.
    pub fn to_named(&self, variable: &str, declaration: Option<Arc<Location>>) -> Self {
        Self::new(ObjectAttributes { variable: Some(variable.into()), declaration, ..ObjectAttributes::clone(self) })
    }

    pub fn to_inferred(&self) -> Self {
        Self::new(ObjectAttributes { is_inferred: true, ..ObjectAttributes::clone(self) })
    }

    pub fn get_key(&self) -> ObjectKey<'_> {
        self.get_object_key()
    }

    /// Its variable, or else its short name.
    pub fn get_label(&self) -> &str {
        self.get_distinct_variable().unwrap_or_else(|| self.get_short_name())
    }

    /// Its name without an array section.
    pub fn get_base_name(&self) -> &str {
        match self.get_key() {
            ObjectKey::Variable(name) => strip_array_section(name),
            _ => self.get_name(),
        }
    }

    /// Its name without the directory of the allocating file.
    pub fn get_short_name(&self) -> &str {
        match self.get_key() {
            ObjectKey::AllocatedAt { file, .. } => &self.get_name()[file.len() - get_file_name(file).len()..],
            _ => self.get_name(),
        }
    }
}

/// `table` for `mesh::table`.
fn strip_qualifiers(symbol: &str) -> &str {
    symbol.rsplit("::").next().filter(|name| !name.contains('>')).unwrap_or(symbol)
}

/// A variable without its section: `y` for `y(1:n)`, `y[:]` and `y[0:n][2:2]`.
pub fn strip_array_section(mut variable: &str) -> &str {
    while variable.ends_with([')', ']']) {
        let mut depth = 0;
        let opening = variable.bytes().rposition(|byte| {
            depth += i32::from(b")]".contains(&byte)) - i32::from(b"([".contains(&byte));
            depth == 0
        });
        match opening {
            Some(index @ 1..) => variable = variable[..index].trim_end(),
            _ => break,
        }
    }
    variable
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_allocation(kind: ObjectKind, line: Option<u32>, function: &str) -> DataObject {
        let location =
            Location { file: Some("/src/grid.c".into()), line, function: Some(function.into()), module: None };
        DataObject::new_allocation(kind, Arc::new(location), None)
    }

    #[test]
    fn one_source_line_is_one_object_whatever_else_is_known() {
        let object = build_allocation(ObjectKind::Heap, Some(24), "create<float>");
        assert_eq!(object, build_allocation(ObjectKind::Device, Some(24), "create<double>").to_inferred());
        assert_ne!(object, build_allocation(ObjectKind::Heap, Some(25), "create<float>"));
    }

    #[test]
    fn the_variables_of_one_source_line_are_separate_objects() {
        let line = build_allocation(ObjectKind::Heap, Some(24), "create");
        let [first, second] = ["a", "b"].map(|variable| line.to_named(variable, None));
        assert!(first != second && first != line);
        assert_eq!([first.get_name(), first.get_label()], [line.get_name(), "a"]);
        assert_eq!(DataObject::new_global("mesh::table"), DataObject::new_named("mesh::table"));
    }

    #[test]
    fn only_trailing_array_sections_are_stripped() {
        let names = ["y(1:n)", "m[0:4][2:2]", "b[(0 , 8):16]", "cell(i)%rho(:,:)", "[stack]", "odd)"];
        assert_eq!(names.map(strip_array_section), ["y", "m", "b", "cell(i)%rho", "[stack]", "odd)"]);
    }

    #[test]
    fn names_are_those_of_the_object_column() {
        for (object, name, short_name) in [
            (build_allocation(ObjectKind::Heap, Some(24), "create"), "/src/grid.c:24", "grid.c:24"),
            (
                build_allocation(ObjectKind::Heap, None, "operator/"),
                "[allocated in operator/]",
                "[allocated in operator/]",
            ),
            (DataObject::new_global("mesh::table"), "mesh::table", "mesh::table"),
            (DataObject::new_anonymous(ObjectKind::ThreadLocal), "[thread-local]", "[thread-local]"),
        ] {
            assert_eq!((object.get_name(), object.get_short_name()), (name, short_name));
        }
    }
}
