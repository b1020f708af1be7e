//! Finds the function at a code address, and the variable at a static or thread-local address.

use std::ops::Range;
use std::sync::Arc;

use addr2line::gimli::{self, AttributeValue, UnitOffset};

use super::Dwarf;
use super::Entry;
use super::{Entries, EntryId, Operator, Variable};
use crate::section_reader::SectionReader;

/// How much of `.debug_info` is searched for a variable that the unit of its user does not define.
const MAX_SEARCHED_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct UnitIndex {
    /// Both are sorted by address.
    functions: Vec<(Range<u64>, UnitOffset)>,
    /// With whether the address is an offset in the thread-local segment.
    variables: Vec<((bool, u64), UnitOffset)>,
}

impl Entries {
    /// The outermost function of `unit` whose code contains `address`.
    pub fn find_function(&self, unit: u32, address: u64) -> Option<EntryId> {
        let loaded = self.get_unit(unit);
        let functions = &loaded.index.get_or_init(|| self.build_index(unit)).functions;
        let (range, offset) = functions[..functions.partition_point(|(range, _)| range.start <= address)].last()?;
        range.contains(&address).then_some(EntryId { unit, offset: *offset })
    }

    /// The variable that contains `address`, and its start. `first_unit` is searched before the other units of `dwarf`.
    pub fn find_static_variable(
        &self,
        dwarf: &Arc<Dwarf>,
        first_unit: Option<u32>,
        (is_thread_local, address): (bool, u64),
    ) -> Option<(Variable, u64)> {
        let search_unit = |unit| {
            let loaded = self.get_unit(unit);
            let variables = &loaded.index.get_or_init(|| self.build_index(unit)).variables;
            let count = variables.partition_point(|&(start, _)| start <= (is_thread_local, address));
            let &((_, start), offset) = variables[..count].last().filter(|((flag, _), _)| *flag == is_thread_local)?;
            let id = EntryId { unit, offset };
            let variable = self.read_variable(id, &self.read_entry(id)?)?;
            let size_bytes = self.get_size(variable.type_id).unwrap_or(0).max(1);
            (address - start < size_bytes).then_some((variable, start))
        };
        first_unit.and_then(search_unit).or_else(|| {
            let headers = self.list_headers(dwarf);
            let end = |header: &gimli::UnitHeader<SectionReader>| {
                header.length_including_self().saturating_add(header.offset().0)
            };
            let mut searched = headers.units.iter().take_while(|header| end(header) <= MAX_SEARCHED_BYTES);
            searched.find_map(|header| search_unit(self.load_unit(dwarf, header, None)?))
        })
    }

    fn build_index(&self, unit: u32) -> UnitIndex {
        let mut index = UnitIndex::default();
        // What precedes a corrupt entry is kept.
        self.scan_unit(unit, &mut index);
        index.functions.sort_by_key(|(range, _)| range.start);
        index.variables.sort_by_key(|&(address, _)| address);
        index
    }

    fn scan_unit(&self, unit: u32, index: &mut UnitIndex) -> Option<()> {
        let loaded = self.get_unit(unit);
        let reference = loaded.get_reference();
        let mut entries = reference.entries_raw(None).ok()?;
        while !entries.is_empty() {
            self.count_read()?;
            let offset = entries.next_offset();
            let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
            let is_located = |attribute: &gimli::AttributeSpecification| match abbreviation.tag() {
                gimli::DW_TAG_subprogram => matches!(attribute.name(), gimli::DW_AT_low_pc | gimli::DW_AT_ranges),
                gimli::DW_TAG_variable => {
                    attribute.name() == gimli::DW_AT_location
                        && !matches!(attribute.form(), gimli::DW_FORM_sec_offset | gimli::DW_FORM_loclistx)
                }
                _ => false,
            };
            if !abbreviation.attributes().iter().any(is_located) {
                entries.skip_attributes(abbreviation.attributes()).ok()?;
                continue;
            }
            let mut attributes = Vec::new();
            entries.read_attributes(abbreviation.attributes(), &mut attributes).ok()?;
            let entry = Entry::new(abbreviation.tag(), abbreviation.has_children(), attributes, offset);
            if let Some(AttributeValue::Exprloc(expression)) = entry.attr_value(gimli::DW_AT_location) {
                match self.parse_expression(unit, expression)[..] {
                    [Operator::Address(address)] => index.variables.push(((false, address), offset)),
                    [Operator::Constant(address), Operator::ThreadLocal] => {
                        index.variables.push(((true, address as u64), offset))
                    }
                    _ => {}
                }
            } else {
                // The linker moves a discarded function to address 0.
                let ranges = self.list_ranges(unit, &entry).into_iter().filter(|range| range.start > 0);
                index.functions.extend(ranges.map(|range| (range, offset)));
            }
        }
        Some(())
    }
}
