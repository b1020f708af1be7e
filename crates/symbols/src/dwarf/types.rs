//! The names, sizes and members of types.

use std::rc::Rc;

use addr2line::gimli::{self, AttributeValue};

use super::Entry;
use super::{Entries, EntryId, Operator};

/// Bounds the recursion through typedefs and members, which corrupt input can make cyclic.
const MAX_DEPTH: usize = 32;

const POINTER_BYTES: u64 = 8;

pub struct Type {
    pub id: EntryId,
    pub name: Option<Rc<str>>,
    bytes: Option<u64>,
    /// Whether its members overlap, as also in a Rust enum.
    pub is_union: bool,
    pub shape: Shape,
}

/// A target of `None` is `void`.
pub enum Shape {
    Scalar,
    /// A typedef or a qualifier.
    Alias(Option<EntryId>),
    Pointer {
        target: Option<EntryId>,
        is_reference: bool,
    },
    /// That of a Fortran array. It starts with the address of the elements.
    Descriptor(Option<EntryId>),
    Array {
        element: Option<EntryId>,
        count: Option<u64>,
    },
    /// A structure, a class, a union or a Rust enum.
    Record {
        members: Vec<Member>,
        /// Its first type parameter, if it is generic.
        parameter: Option<EntryId>,
    },
}

pub struct Member {
    /// `None` for a base class, an anonymous member and a Rust variant.
    pub name: Option<Rc<str>>,
    pub offset: u64,
    pub type_id: EntryId,
    /// The bytes that a bit field spans.
    bit_field_bytes: Option<u64>,
    is_variant: bool,
}

impl Entries {
    /// The type `id`, which may be an alias.
    pub fn get_declared_type(&self, id: EntryId) -> Option<Rc<Type>> {
        self.count_read()?;
        if let Some(known) = self.types.borrow().get(&id) {
            return known.clone();
        }
        let parsed = self.parse_type(id).map(Rc::new);
        self.types.borrow_mut().entry(id).or_insert(parsed).clone()
    }

    /// The type `id` without typedefs and qualifiers.
    pub fn get_type(&self, mut id: EntryId) -> Option<Rc<Type>> {
        for _ in 0..MAX_DEPTH {
            let declared = self.get_declared_type(id)?;
            let Shape::Alias(target) = declared.shape else { return Some(declared) };
            id = target?;
        }
        None
    }

    /// `None` for an array whose length is not a constant, and for an incomplete type.
    pub fn get_size(&self, mut id: EntryId) -> Option<u64> {
        let mut factor = 1_u64;
        for _ in 0..MAX_DEPTH {
            let resolved = self.get_type(id)?;
            match resolved.shape {
                Shape::Array { element, count } => {
                    factor = factor.checked_mul(count?)?;
                    id = element?;
                }
                Shape::Pointer { .. } | Shape::Descriptor(_) => return factor.checked_mul(POINTER_BYTES),
                _ => return factor.checked_mul(resolved.bytes?),
            }
        }
        None
    }

    /// Whether `member` includes the byte at `offset` of its record. A flexible array member has no end.
    pub fn contains_offset(&self, member: &Member, offset: u64) -> bool {
        let is_array = || self.get_type(member.type_id).is_some_and(|found| matches!(found.shape, Shape::Array { .. }));
        let size_bytes = member.bit_field_bytes.or_else(|| self.get_size(member.type_id));
        offset.checked_sub(member.offset).is_some_and(|inner| size_bytes.map_or_else(is_array, |bytes| inner < bytes))
    }

    /// Whether a value of this type can own or refer to a heap block.
    pub fn holds_pointer(&self, id: EntryId) -> bool {
        self.search_for_pointer(id, MAX_DEPTH)
    }

    /// The type of the elements, if `id` is an array of any rank or a `std::array`. Otherwise `id`.
    pub fn strip_arrays(&self, mut id: EntryId) -> EntryId {
        for _ in 0..MAX_DEPTH {
            match self.get_type(id).as_deref() {
                Some(&Type { shape: Shape::Array { element: Some(element), .. }, .. }) => id = element,
                Some(&Type { name: Some(ref name), shape: Shape::Record { parameter: Some(element), .. }, .. })
                    if name.starts_with("array<") =>
                {
                    id = element
                }
                _ => break,
            }
        }
        id
    }

    /// The type as the source spells it, without qualifiers and namespaces.
    pub fn format_type(&self, mut id: EntryId) -> Option<String> {
        let mut suffix = String::new();
        for _ in 0..MAX_DEPTH {
            let declared = self.get_declared_type(id)?;
            let target = match (&declared.name, &declared.shape) {
                (Some(name), _) => return Some(format!("{name}{suffix}")),
                (_, &Shape::Alias(target)) => target,
                (_, &Shape::Pointer { target, .. }) => {
                    suffix = format!(" *{}", suffix.trim_start());
                    target
                }
                (_, &Shape::Array { element, .. } | &Shape::Descriptor(element)) => {
                    suffix.push_str("[]");
                    element
                }
                _ => return None,
            };
            let Some(target) = target else { return (!suffix.is_empty()).then(|| format!("void{suffix}")) };
            id = target;
        }
        None
    }

    fn search_for_pointer(&self, id: EntryId, depth: usize) -> bool {
        if let Some(&known) = self.pointer_holders.borrow().get(&id) {
            return known;
        }
        let search_inner = |inner| depth > 0 && self.search_for_pointer(inner, depth - 1);
        let result = self.get_type(id).is_some_and(|resolved| match &resolved.shape {
            Shape::Pointer { .. } | Shape::Descriptor(_) => true,
            Shape::Array { element, .. } => element.is_some_and(search_inner),
            // Clang leaves out the members of a class whose constructor is in another unit.
            Shape::Record { .. } if resolved.bytes.is_none() => true,
            Shape::Record { members, .. } => members.iter().any(|member| search_inner(member.type_id)),
            Shape::Scalar | Shape::Alias(_) => false,
        });
        self.pointer_holders.borrow_mut().insert(id, result);
        result
    }

    #[expect(non_upper_case_globals, reason = "DWARF's own names")]
    fn parse_type(&self, id: EntryId) -> Option<Type> {
        use gimli::constants::*;
        let entry = self.read_entry(id)?;
        if let Some(signature) = entry.attr_value(DW_AT_signature) {
            let shape = Shape::Alias(self.resolve_reference(id.unit, signature));
            return Some(Type { id, name: None, bytes: None, is_union: false, shape });
        }
        let name = self.find_name(id.unit, &entry);
        let target = self.find_type_id(id.unit, &entry);
        let shape = match entry.tag() {
            DW_TAG_typedef | DW_TAG_const_type | DW_TAG_volatile_type | DW_TAG_restrict_type | DW_TAG_atomic_type => {
                Shape::Alias(target)
            }
            DW_TAG_pointer_type => {
                Shape::Pointer { target, is_reference: name.as_ref().is_some_and(|name| name.starts_with('&')) }
            }
            DW_TAG_reference_type | DW_TAG_rvalue_reference_type => Shape::Pointer { target, is_reference: true },
            DW_TAG_array_type if entry.has_attr(DW_AT_data_location) => Shape::Descriptor(target),
            DW_TAG_array_type => Shape::Array { element: target, count: self.count_elements(id) },
            DW_TAG_structure_type | DW_TAG_class_type | DW_TAG_union_type => {
                let mut members = Vec::new();
                let parameter = self.collect_members(id, MAX_DEPTH, &mut members);
                Shape::Record { members, parameter }
            }
            _ => Shape::Scalar,
        };
        let is_union = entry.tag() == DW_TAG_union_type
            || matches!(&shape, Shape::Record { members, .. } if members.iter().any(|member| member.is_variant));
        Some(Type { id, name, bytes: self.find_number(id.unit, &entry, DW_AT_byte_size), is_union, shape })
    }

    fn count_elements(&self, array: EntryId) -> Option<u64> {
        let default_lower_bound = i64::from(self.get_language(array) == super::Language::Fortran);
        let read_bound = |entry: &Entry, name| match entry.attr_value(name)? {
            AttributeValue::Sdata(bound) => Some(bound),
            bound => bound.udata_value()?.try_into().ok(),
        };
        let count_dimension = |entry: &Entry| {
            let lower_bound = match entry.has_attr(gimli::DW_AT_lower_bound) {
                true => read_bound(entry, gimli::DW_AT_lower_bound),
                false => Some(default_lower_bound),
            };
            let from_bounds = || read_bound(entry, gimli::DW_AT_upper_bound)?.checked_sub(lower_bound?)?.checked_add(1);
            u64::try_from(read_bound(entry, gimli::DW_AT_count).or_else(from_bounds)?).ok()
        };
        let dimensions = self.list_children(array, &[gimli::DW_TAG_subrange_type]);
        dimensions.iter().try_fold(1_u64, |count, (_, entry)| count.checked_mul(count_dimension(entry)?))
    }

    /// Returns the first type parameter of `record`. The variants of a Rust enum become overlapping members.
    #[expect(non_upper_case_globals, reason = "DWARF's own names")]
    fn collect_members(&self, record: EntryId, depth: usize, members: &mut Vec<Member>) -> Option<EntryId> {
        use gimli::constants::*;
        let tags =
            [DW_TAG_member, DW_TAG_inheritance, DW_TAG_variant_part, DW_TAG_variant, DW_TAG_template_type_parameter];
        let mut parameter = None;
        for (id, entry) in self.list_children(record, &tags) {
            match entry.tag() {
                DW_TAG_template_type_parameter => parameter = parameter.or_else(|| self.find_type_id(id.unit, &entry)),
                DW_TAG_variant_part | DW_TAG_variant if depth > 0 => {
                    let first_variant = members.len();
                    self.collect_members(id, depth - 1, members);
                    members[first_variant..].iter_mut().for_each(|variant| {
                        variant.name = None;
                        variant.is_variant = true;
                    });
                }
                _ => members.extend(self.parse_member(id.unit, &entry)),
            }
        }
        parameter
    }

    /// `None` for a static member, a virtual base class, and a hidden member such as the pointer to the vtable.
    fn parse_member(&self, unit: u32, entry: &Entry) -> Option<Member> {
        if entry.has_attr(gimli::DW_AT_declaration) || entry.has_attr(gimli::DW_AT_artificial) {
            return None;
        }
        let first_bit = entry.attr_value(gimli::DW_AT_data_bit_offset).and_then(|value| value.udata_value());
        let offset = match entry.attr_value(gimli::DW_AT_data_member_location) {
            None => first_bit.unwrap_or(0) / 8,
            Some(AttributeValue::Exprloc(expression)) => match self.parse_expression(unit, expression)[..] {
                [Operator::Constant(offset), Operator::Add] => offset as u64,
                _ => return None,
            },
            Some(offset) => offset.udata_value()?,
        };
        let bit_count = entry.attr_value(gimli::DW_AT_bit_size).and_then(|value| value.udata_value());
        Some(Member {
            name: self.find_name(unit, entry),
            offset,
            is_variant: false,
            type_id: self.find_type_id(unit, entry)?,
            bit_field_bytes: first_bit.zip(bit_count).map(|(first, count)| count.saturating_add(first % 8).div_ceil(8)),
        })
    }
}
