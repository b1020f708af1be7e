//! The variables of a function, or of one inlined call of it, and where each is stored.

use std::cell::OnceCell;
use std::ops::Range;
use std::rc::Rc;

use addr2line::gimli::{self, AttributeValue, Expression, Operation};
use rustc_hash::FxHashSet;

use super::join_file_path;
use super::{Attribute, Entry};
use super::{Entries, EntryId};
use crate::section_reader::SectionReader;

const MAX_NESTING_DEPTH: usize = 200;
const MAX_OPERATORS: usize = 256;

/// A function or an inlined call, without the calls that are inlined into it.
#[derive(Default)]
pub struct Instance {
    pub variables: Vec<Rc<Variable>>,
    /// Empty for an inlined call.
    pub frame_base: Vec<Operator>,
    /// The size of an inlined call's code, and 0 for a function.
    pub inlined_bytes: u64,
    /// `None` for `void`.
    pub result_type: Option<EntryId>,
    inlined_calls: Vec<(Vec<Range<u64>>, EntryId)>,
}

pub struct Variable {
    pub name: Rc<str>,
    pub type_id: EntryId,
    pub line: Option<u32>,
    pub is_parameter: bool,
    /// Increases in the order of a function's declarations, which its inlined copies need not keep.
    pub order: usize,
    /// The unit, and the index in its line table, of the file that declares it.
    file: Option<(u32, u64)>,
    /// The code of its lexical block. `None` for that of its whole function.
    scope: Option<Rc<[Range<u64>]>>,
    location: Option<(u32, Attribute)>,
    ranges: OnceCell<Vec<LocationRange>>,
}

/// Where a variable is, for a range of code.
pub struct LocationRange {
    /// `None` wherever the variable is in scope.
    pub code: Option<Range<u64>>,
    pub operators: Vec<Operator>,
}

/// The operations of a location expression that describe pointers and addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operator {
    /// By its DWARF number.
    Register(u16),
    RegisterOffset(u16, i64),
    FrameOffset(i64),
    CallFrameAddress,
    Address(u64),
    Constant(i64),
    Add,
    Dereference,
    ThreadLocal,
    StackValue,
    Piece {
        bytes: u64,
    },
    Unsupported,
}

impl Variable {
    pub fn is_in_scope(&self, address: u64) -> bool {
        self.scope.as_ref().is_none_or(|ranges| ranges.iter().any(|range| range.contains(&address)))
    }

    /// Whether it is the object of a method.
    pub fn is_receiver(&self) -> bool {
        self.is_parameter && matches!(&*self.name, "this" | "self")
    }
}

impl Entries {
    /// `function` and the calls that are inlined at `address`, outermost first.
    pub fn list_instances(&self, function: EntryId, address: u64) -> Vec<Rc<Instance>> {
        let find_inlined = |instance: &Rc<Instance>| {
            let mut calls = instance.inlined_calls.iter();
            let (_, id) = calls.find(|(ranges, _)| ranges.iter().any(|range| range.contains(&address)))?;
            Some(self.get_instance(*id))
        };
        std::iter::successors(Some(self.get_instance(function)), find_inlined).take(MAX_NESTING_DEPTH).collect()
    }

    pub fn list_locations<'a>(&self, variable: &'a Variable) -> &'a [LocationRange] {
        let read_locations = || match variable.location.clone()? {
            (unit, AttributeValue::Exprloc(expression)) => {
                Some(vec![LocationRange { code: None, operators: self.parse_expression(unit, expression) }])
            }
            (unit, list) => {
                let mut list = self.get_unit(unit).get_reference().attr_locations(list).ok()??;
                let entries = std::iter::from_fn(|| self.count_read().and(list.next().ok()?));
                let convert = |entry: gimli::LocationListEntry<_>| LocationRange {
                    code: Some(entry.range.begin..entry.range.end),
                    operators: self.parse_expression(unit, entry.data),
                };
                Some(entries.map(convert).collect())
            }
        };
        variable.ranges.get_or_init(|| read_locations().unwrap_or_default())
    }

    pub fn find_declaring_file(&self, variable: &Variable) -> Option<String> {
        let (unit, index) = variable.file?;
        let unit = self.get_unit(unit);
        let unit = unit.get_reference();
        let header = unit.line_program.as_ref()?.header();
        Some(join_file_path(unit, header.file(index)?)?.to_string_lossy().into_owned())
    }

    /// `None` for a variable that the compiler made up.
    pub(super) fn read_variable(&self, id: EntryId, entry: &Entry) -> Option<Variable> {
        let name = self.find_name(id.unit, entry)?;
        let is_identifier = name.chars().all(|character| character.is_alphanumeric() || "_$".contains(character));
        (is_identifier && !name.starts_with("__")).then_some(())?;
        let origin =
            entry.attr_value(gimli::DW_AT_abstract_origin).and_then(|origin| self.resolve_reference(id.unit, origin));
        let file = match self.find_attribute(id.unit, entry, gimli::DW_AT_decl_file) {
            Some((unit, AttributeValue::FileIndex(index))) => Some((unit, index)),
            _ => None,
        };
        Some(Variable {
            name,
            order: origin.unwrap_or(id).offset.0,
            file,
            type_id: self.find_type_id(id.unit, entry)?,
            line: self.find_number(id.unit, entry, gimli::DW_AT_decl_line).map(|line| line as u32),
            is_parameter: entry.tag() == gimli::DW_TAG_formal_parameter,
            scope: None,
            location: entry.attr_value(gimli::DW_AT_location).map(|location| (id.unit, location)),
            ranges: OnceCell::new(),
        })
    }

    pub(super) fn parse_expression(&self, unit: u32, expression: Expression<SectionReader>) -> Vec<Operator> {
        let unit = self.get_unit(unit);
        let unit = unit.get_reference();
        let mut operations = expression.operations(unit.encoding());
        let mut operators = Vec::new();
        while operators.len() < MAX_OPERATORS {
            let operator = match operations.next() {
                Ok(None) => return operators,
                Err(_) => break,
                Ok(Some(operation)) => match operation {
                    Operation::Register { register } => Operator::Register(register.0),
                    Operation::RegisterOffset { register, offset, .. } => Operator::RegisterOffset(register.0, offset),
                    Operation::FrameOffset { offset } => Operator::FrameOffset(offset),
                    Operation::CallFrameCFA => Operator::CallFrameAddress,
                    Operation::Address { address } => Operator::Address(address),
                    Operation::AddressIndex { index } => {
                        unit.address(index).map_or(Operator::Unsupported, Operator::Address)
                    }
                    Operation::ConstantIndex { index } => {
                        unit.address(index).map_or(Operator::Unsupported, |value| Operator::Constant(value as i64))
                    }
                    Operation::UnsignedConstant { value } => Operator::Constant(value as i64),
                    Operation::SignedConstant { value } => Operator::Constant(value),
                    Operation::PlusConstant { value } => {
                        operators.push(Operator::Constant(value as i64));
                        Operator::Add
                    }
                    Operation::Plus => Operator::Add,
                    Operation::Deref { size: 8, .. } => Operator::Dereference,
                    Operation::TLS => Operator::ThreadLocal,
                    Operation::StackValue => Operator::StackValue,
                    Operation::Piece { size_in_bits, .. } => Operator::Piece { bytes: size_in_bits / 8 },
                    _ => Operator::Unsupported,
                },
            };
            operators.push(operator);
        }
        operators.push(Operator::Unsupported);
        operators
    }

    fn get_instance(&self, id: EntryId) -> Rc<Instance> {
        if let Some(instance) = self.instances.borrow().get(&id) {
            return instance.clone();
        }
        let mut instance = Instance::default();
        if let Some(entry) = self.read_entry(id) {
            if entry.tag() == gimli::DW_TAG_inlined_subroutine {
                let sizes =
                    self.list_ranges(id.unit, &entry).into_iter().map(|range| range.end.saturating_sub(range.start));
                instance.inlined_bytes = sizes.fold(0, u64::saturating_add);
            }
            instance.result_type = self.find_type_id(id.unit, &entry);
            if let Some(AttributeValue::Exprloc(base)) = entry.attr_value(gimli::DW_AT_frame_base) {
                instance.frame_base = self.parse_expression(id.unit, base);
            }
        }
        self.collect_block(id, None, MAX_NESTING_DEPTH, &mut instance);
        // Clang leaves the variables that have no location out of an inlined or specialized copy.
        let origin = self.read_entry(id).and_then(|entry| entry.attr_value(gimli::DW_AT_abstract_origin));
        if let Some(origin) = origin.and_then(|origin| self.resolve_reference(id.unit, origin)) {
            let known: FxHashSet<_> = instance.variables.iter().map(|variable| variable.order).collect();
            let mut declared = Instance::default();
            self.collect_block(origin, None, MAX_NESTING_DEPTH, &mut declared);
            instance
                .variables
                .extend(declared.variables.into_iter().filter(|variable| !known.contains(&variable.order)));
        }
        self.instances.borrow_mut().entry(id).or_insert(Rc::new(instance)).clone()
    }

    fn collect_block(&self, block: EntryId, scope: Option<Rc<[Range<u64>]>>, depth: usize, instance: &mut Instance) {
        const TAGS: [gimli::DwTag; 4] = [
            gimli::DW_TAG_variable,
            gimli::DW_TAG_formal_parameter,
            gimli::DW_TAG_lexical_block,
            gimli::DW_TAG_inlined_subroutine,
        ];
        for (id, entry) in self.list_children(block, &TAGS) {
            match entry.tag() {
                gimli::DW_TAG_inlined_subroutine => {
                    instance.inlined_calls.push((self.list_ranges(id.unit, &entry), id))
                }
                gimli::DW_TAG_lexical_block if depth > 0 => {
                    let ranges = Some(self.list_ranges(id.unit, &entry)).filter(|ranges| !ranges.is_empty());
                    self.collect_block(id, ranges.map(Rc::from).or(scope.clone()), depth - 1, instance);
                }
                _ => {
                    let variable = self.read_variable(id, &entry);
                    instance.variables.extend(variable.map(|read| Rc::new(Variable { scope: scope.clone(), ..read })));
                }
            }
        }
    }
}
