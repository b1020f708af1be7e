//! Variables from the debug information: those in a function's stack frame, and ISPC's gang width.

use std::ops::Range;

use addr2line::gimli::{self, AttributeValue, EntriesTreeNode, Operation, Reader, UnitRef};

use crate::dwarf::Dwarf;
use crate::section_reader::SectionReader;

/// Bounds the recursion on corrupt input.
const MAX_DEPTH: usize = 200;

/// Each variable in scope at an address, by its offset from the frame's base. GCC's base is the
/// stack pointer before the call.
pub fn find_locals(dwarf: &Dwarf, address: u64) -> gimli::Result<Vec<(i64, String)>> {
    let mut locals = Vec::new();
    for_each_unit(dwarf, |unit| {
        if contains_address(unit.unit_ranges()?, address)? == Some(true) {
            collect_locals(unit, unit.entries_tree(None)?.root()?, address, (false, MAX_DEPTH), &mut locals)?;
        }
        Ok(())
    })?;
    Ok(locals)
}

/// The address ranges of each ISPC compilation unit, and its gang width. That is the length of its vector `programIndex`.
pub fn read_gang_widths(dwarf: &Dwarf) -> gimli::Result<Vec<(Range<u64>, u32)>> {
    let mut widths = Vec::new();
    for_each_unit(dwarf, |unit| {
        let has_attribute_text = |entry: &gimli::DebuggingInformationEntry<_>, attribute, text: &str| {
            let value = entry.attr_value(attribute).and_then(|value| unit.attr_string(value).ok());
            value.is_some_and(|value| value.to_string_lossy().is_ok_and(|value| value.contains(text)))
        };
        let mut entries = unit.entries();
        if !entries.next_dfs()?.is_some_and(|root| has_attribute_text(root, gimli::DW_AT_producer, "ISPC")) {
            return Ok(());
        }
        while let Some(entry) = entries.next_dfs()? {
            if let Some(AttributeValue::UnitRef(vector)) = entry
                .attr_value(gimli::DW_AT_type)
                .filter(|_| has_attribute_text(entry, gimli::DW_AT_name, "programIndex"))
            {
                let mut tree = unit.entries_tree(Some(vector))?;
                let width = tree
                    .root()?
                    .children()
                    .next()?
                    .and_then(|length| length.entry().attr_value(gimli::DW_AT_count)?.u8_value());
                let mut ranges = unit.unit_ranges()?;
                while let Some((range, width)) = ranges.next()?.zip(width) {
                    widths.push((range.begin..range.end, width.into()));
                }
                break;
            }
        }
        Ok(())
    })?;
    Ok(widths)
}

fn for_each_unit(
    dwarf: &Dwarf,
    mut visit: impl FnMut(UnitRef<SectionReader>) -> gimli::Result<()>,
) -> gimli::Result<()> {
    let mut headers = dwarf.units();
    while let Some(header) = headers.next()? {
        visit(dwarf.unit(header)?.unit_ref(dwarf))?;
    }
    Ok(())
}

/// `None` if there are no ranges, as for a namespace.
fn contains_address(mut ranges: gimli::RangeIter<SectionReader>, address: u64) -> gimli::Result<Option<bool>> {
    let mut covers = None;
    while let Some(range) = ranges.next()? {
        covers = covers.max(Some((range.begin..range.end).contains(&address)));
    }
    Ok(covers)
}

fn collect_locals(
    unit: UnitRef<SectionReader>,
    node: EntriesTreeNode<SectionReader>,
    address: u64,
    (is_in_scope, depth): (bool, usize),
    locals: &mut Vec<(i64, String)>,
) -> gimli::Result<()> {
    let mut children = node.children();
    while let Some(child) = children.next()? {
        let entry = child.entry();
        if let Some(AttributeValue::Exprloc(location)) = entry.attr_value(gimli::DW_AT_location).filter(|_| is_in_scope)
        {
            let mut operations = location.operations(unit.encoding());
            let name = match entry.attr_value(gimli::DW_AT_abstract_origin) {
                Some(AttributeValue::UnitRef(origin)) => unit.entry(origin)?.attr_value(gimli::DW_AT_name),
                _ => entry.attr_value(gimli::DW_AT_name),
            };
            if let (Ok(Some(Operation::FrameOffset { offset })), Ok(None), Some(name)) =
                (operations.next(), operations.next(), name)
            {
                locals.push((offset, unit.attr_string(name)?.to_string_lossy()?.into_owned()));
            }
        } else if entry.has_children() && depth > 0 {
            // A function can hold another, such as an outlined region, whose code lies elsewhere.
            let is_function = entry.tag() == gimli::DW_TAG_subprogram;
            let is_in_scope =
                contains_address(unit.die_ranges(entry)?, address)?.unwrap_or(is_in_scope && !is_function);
            collect_locals(unit, child, address, (is_in_scope, depth - 1), locals)?;
        }
    }
    Ok(())
}
