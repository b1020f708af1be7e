//! The type of a data object's elements, and the fields at an offset in it.

use std::ops::Range;

use super::path::is_reserved_name;
use crate::dwarf::{Entries, EntryId, Language, Shape, Type};
use crate::{ModuleId, Symbolizer};

/// Bounds the recursion through members, which corrupt input can make cyclic.
const MAX_DEPTH: usize = 16;

/// An access to more fields is a copy of the structure.
const MAX_FIELDS: usize = 8;

/// The type of each element of an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataType {
    pub(super) module: ModuleId,
    pub(super) element: EntryId,
    /// The offset of the first element in the object, after any header. `None` if it is not a constant.
    pub(super) first_offset: Option<i64>,
}

impl DataType {
    pub fn format_name(self, symbolizer: &Symbolizer) -> Option<String> {
        self.get_entries(symbolizer)?.format_type(self.element)
    }

    /// Each unit has its own copy of a type.
    pub fn is_equivalent(self, other: Self, symbolizer: &Symbolizer) -> bool {
        self == other
            || self.first_offset == other.first_offset && self.format_name(symbolizer) == other.format_name(symbolizer)
    }

    /// Whether it is `char` or the like, as which pools and buffers are declared.
    pub fn is_byte(self, symbolizer: &Symbolizer) -> bool {
        self.get_entries(symbolizer).and_then(|entries| entries.get_size(self.element)) == Some(1)
    }

    pub fn has_fields(self, symbolizer: &Symbolizer) -> bool {
        let element = self.get_entries(symbolizer).and_then(|entries| entries.get_type(self.element));
        element.is_some_and(|element| matches!(element.shape, Shape::Record { .. })) && self.first_offset.is_some()
    }

    /// The offset in the first element that has the same fields as `offset`.
    pub fn reduce_offset(self, symbolizer: &Symbolizer, offset: i64) -> i64 {
        let reduce = || {
            let entries = self.get_entries(symbolizer)?;
            (!is_unbounded(entries, &*entries.get_type(self.element)?)).then_some(())?;
            let size_bytes = i64::try_from(entries.get_size(self.element)?).ok()?;
            offset.checked_sub(self.first_offset?)?.checked_rem(size_bytes)?.checked_add(self.first_offset?)
        };
        reduce().unwrap_or(offset)
    }

    /// The fields that `bytes` bytes from `offset` of the object lie in, as in `position.x`. Empty if there are none,
    /// or too many.
    pub fn list_fields(self, symbolizer: &Symbolizer, offset: i64, bytes: u64) -> Vec<String> {
        let find_fields = || {
            let entries = self.get_entries(symbolizer)?;
            let start = u64::try_from(offset.checked_sub(self.first_offset?)?).ok()?;
            let separator = if entries.get_language(self.element) == Language::Fortran { '%' } else { '.' };
            let mut search = FieldSearch { entries, separator, fields: Vec::new() };
            search.visit_elements(self.element, start..start.checked_add(bytes)?, "", MAX_DEPTH)?;
            Some(search.fields)
        };
        find_fields().unwrap_or_default()
    }

    fn get_entries(self, symbolizer: &Symbolizer) -> Option<&Entries> {
        symbolizer.get_module(self.module).symbols.as_ref().ok()?.get_entries()
    }
}

struct FieldSearch<'a> {
    entries: &'a Entries,
    separator: char,
    fields: Vec<String>,
}

impl FieldSearch<'_> {
    /// `range` is in an array of `element`. Returns `None` if there are too many fields.
    fn visit_elements(&mut self, element: EntryId, range: Range<u64>, path: &str, depth: usize) -> Option<()> {
        let element = self.entries.strip_arrays(element);
        let resolved = self.entries.get_type(element)?;
        let size_bytes =
            self.entries.get_size(element).filter(|&bytes| bytes > 0 && !is_unbounded(self.entries, &resolved));
        let Some(size_bytes) = size_bytes else { return self.visit_value(&resolved, range, path, depth) };
        let start = range.start % size_bytes;
        let end = start.saturating_add(range.end - range.start);
        self.visit_value(&resolved, start..end.min(size_bytes), path, depth)?;
        match end.checked_sub(size_bytes) {
            Some(wrapped @ 1..) => self.visit_value(&resolved, 0..wrapped.min(start), path, depth),
            _ => Some(()),
        }
    }

    fn visit_value(&mut self, value: &Type, range: Range<u64>, path: &str, depth: usize) -> Option<()> {
        if range.is_empty() {
            return Some(());
        }
        let members = match &value.shape {
            Shape::Record { members, .. } if depth > 0 && !self.is_opaque(value) => members,
            _ => return self.add_field(path),
        };
        let find_start = |member: &crate::dwarf::Member| {
            Some(range.start.max(member.offset))
                .filter(|&start| start < range.end && self.entries.contains_offset(member, start))
        };
        let overlapped: Vec<_> = members.iter().filter_map(|member| Some((member, find_start(member)?))).collect();
        // Which member of a union is meant cannot be told.
        if value.is_union && overlapped.len() > 1 {
            return self.add_field(path);
        }
        for (member, start) in overlapped {
            let inner_path = match member.name.as_deref() {
                None => path.to_owned(),
                Some(name) if path.is_empty() => name.trim_start_matches("__").to_owned(),
                Some(name) => format!("{path}{}{}", self.separator, name.trim_start_matches("__")),
            };
            let end = (range.end - member.offset).min(self.entries.get_size(member.type_id).unwrap_or(u64::MAX));
            self.visit_elements(
                member.type_id,
                start - member.offset..end.max(start - member.offset),
                &inner_path,
                depth - 1,
            )?;
        }
        Some(())
    }

    /// Whether its members are a library's internals, as in `std::atomic` and Rust's `Cell`.
    fn is_opaque(&self, record: &Type) -> bool {
        let Shape::Record { members, .. } = &record.shape else { return true };
        // Rust's tuples have the members `__0`, `__1` and so on.
        let is_internal = |name: &str| is_reserved_name(name) && !name.ends_with(|last: char| last.is_ascii_digit());
        let is_wrapper =
            |name: &str| ["Atomic", "Cell<", "UnsafeCell<", "Vec<"].iter().any(|start| name.starts_with(start));
        members.iter().any(|member| member.name.as_deref().is_some_and(is_internal))
            || record.name.as_deref().is_some_and(is_wrapper) && self.entries.get_language(record.id) == Language::Rust
    }

    fn add_field(&mut self, path: &str) -> Option<()> {
        if !path.is_empty() && !self.fields.iter().any(|known| known == path) {
            self.fields.push(path.to_owned());
        }
        (self.fields.len() <= MAX_FIELDS).then_some(())
    }
}

/// Whether `record` ends in a flexible array member.
fn is_unbounded(entries: &Entries, record: &Type) -> bool {
    let Shape::Record { members, .. } = &record.shape else { return false };
    members.last().is_some_and(|last| {
        entries.strip_arrays(last.type_id) != last.type_id && entries.get_size(last.type_id).unwrap_or(0) == 0
    })
}
