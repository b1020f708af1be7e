//! Reads the variables and types in a module's DWARF by entry id, across units and supplementary files. Only the units
//! that a query reaches are read, within a budget.

mod paths;
mod scopes;
mod types;
mod unit_index;

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use addr2line::gimli::{self, AttributeValue, DwAt, DwTag, Reader, UnitOffset, UnitRef, UnitType};
use rustc_hash::FxHashMap;

pub use self::paths::{join_file_path, join_paths};
pub use self::scopes::{Instance, LocationRange, Operator, Variable};
pub use self::types::{Member, Shape, Type};
use self::unit_index::UnitIndex;
use crate::section_reader::SectionReader;

/// How many entries and ranges are read from one module. Past it, every query returns `None`.
const MAX_READ_COUNT: u64 = 20_000_000;

/// Bounds a chain of `DW_AT_abstract_origin` and `DW_AT_specification`, which corrupt input can make cyclic.
const MAX_ORIGIN_DEPTH: usize = 8;

const MAX_NAME_BYTES: usize = 1024;

pub type Dwarf = gimli::Dwarf<SectionReader>;

type Entry = gimli::DebuggingInformationEntry<SectionReader>;
type Attribute = AttributeValue<SectionReader>;
type Header = gimli::UnitHeader<SectionReader>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EntryId {
    unit: u32,
    offset: UnitOffset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Language {
    /// Also C++, and any language that is not listed.
    C,
    Fortran,
    Rust,
}

struct Unit {
    dwarf: Arc<Dwarf>,
    unit: gimli::Unit<SectionReader>,
    pub index: OnceCell<UnitIndex>,
}

/// The caches of one module.
#[derive(Default)]
pub struct Entries {
    units: RefCell<Vec<Rc<Unit>>>,
    /// By the address of the file's `Dwarf`, whether the section is `.debug_types`, and the offset in it.
    unit_ids: RefCell<FxHashMap<(*const Dwarf, bool, usize), u32>>,
    headers: RefCell<FxHashMap<*const Dwarf, Rc<Headers>>>,
    read_count: Cell<u64>,
    types: RefCell<FxHashMap<EntryId, Option<Rc<Type>>>>,
    pointer_holders: RefCell<FxHashMap<EntryId, bool>>,
    instances: RefCell<FxHashMap<EntryId, Rc<Instance>>>,
}

/// The units of one file.
#[derive(Default)]
struct Headers {
    /// Those of `.debug_info`, in order.
    pub units: Vec<Header>,
    by_signature: FxHashMap<u64, (Header, UnitOffset)>,
}

impl Unit {
    pub fn get_reference(&self) -> UnitRef<'_, SectionReader> {
        self.unit.unit_ref(&self.dwarf)
    }
}

impl Entries {
    pub fn get_read_count(&self) -> u64 {
        self.read_count.get()
    }

    /// Counts one read. `None` if the budget is exhausted.
    fn count_read(&self) -> Option<()> {
        self.read_count.update(|count| count + 1);
        (self.read_count.get() <= MAX_READ_COUNT).then_some(())
    }

    /// The number of a unit of `dwarf`. A split unit takes its base addresses from `loaded`.
    pub fn load_unit(
        &self,
        dwarf: &Arc<Dwarf>,
        header: &Header,
        loaded: Option<&gimli::Unit<SectionReader>>,
    ) -> Option<u32> {
        let key = (Arc::as_ptr(dwarf), header.section() == gimli::SectionId::DebugTypes, header.offset().0);
        if let Some(&id) = self.unit_ids.borrow().get(&key) {
            return Some(id);
        }
        self.count_read()?;
        let mut unit = dwarf.unit(header.clone()).ok()?;
        loaded.inspect(|loaded| unit.copy_relocated_attributes(loaded));
        let mut units = self.units.borrow_mut();
        units.push(Rc::new(Unit { dwarf: dwarf.clone(), unit, index: OnceCell::new() }));
        Some(*self.unit_ids.borrow_mut().entry(key).or_insert(units.len() as u32 - 1))
    }

    fn get_unit(&self, unit: u32) -> Rc<Unit> {
        self.units.borrow()[unit as usize].clone()
    }

    fn list_headers(&self, dwarf: &Arc<Dwarf>) -> Rc<Headers> {
        let read_headers = || {
            let units: Vec<_> = dwarf.units().map_while(|header| self.count_read().and(header.ok())).collect();
            let mut type_units = dwarf.type_units();
            let type_units = std::iter::from_fn(|| self.count_read().and(type_units.next().ok()?));
            let by_signature = units.iter().cloned().chain(type_units).filter_map(|header| match header.type_() {
                UnitType::Type { type_signature, type_offset }
                | UnitType::SplitType { type_signature, type_offset } => {
                    Some((type_signature.0, (header, type_offset)))
                }
                _ => None,
            });
            Rc::new(Headers { by_signature: by_signature.collect(), units })
        };
        self.headers.borrow_mut().entry(Arc::as_ptr(dwarf)).or_insert_with(read_headers).clone()
    }

    fn read_entry(&self, id: EntryId) -> Option<Entry> {
        self.count_read()?;
        self.get_unit(id.unit).unit.entry(id.offset).ok()
    }

    /// The direct children of `id` whose tags are among `tags`.
    fn list_children(&self, id: EntryId, tags: &[DwTag]) -> Vec<(EntryId, Entry)> {
        let unit = self.get_unit(id.unit);
        let mut children = Vec::new();
        let mut read_children = || {
            let mut tree = unit.unit.entries_tree(Some(id.offset)).ok()?;
            let mut nodes = tree.root().ok()?.children();
            loop {
                self.count_read()?;
                let node = nodes.next().ok()??;
                if tags.contains(&node.entry().tag()) {
                    children.push((EntryId { offset: node.entry().offset(), ..id }, node.entry().clone()));
                }
            }
        };
        let _: Option<()> = read_children();
        children
    }

    /// The entry that `reference`, an attribute in `unit`, refers to.
    fn resolve_reference(&self, unit: u32, reference: Attribute) -> Option<EntryId> {
        let dwarf = self.get_unit(unit).dwarf.clone();
        let (dwarf, offset) = match reference {
            AttributeValue::UnitRef(offset) => return Some(EntryId { unit, offset }),
            AttributeValue::DebugInfoRef(offset) => (dwarf, offset),
            AttributeValue::DebugInfoRefSup(offset) => (dwarf.sup.clone()?, offset),
            AttributeValue::DebugTypesRef(signature) => {
                let (header, offset) = self.list_headers(&dwarf).by_signature.get(&signature.0)?.clone();
                return Some(EntryId { unit: self.load_unit(&dwarf, &header, None)?, offset });
            }
            _ => return None,
        };
        let headers = self.list_headers(&dwarf);
        let header = headers.units[..headers.units.partition_point(|header| header.offset().0 <= offset.0)].last()?;
        Some(EntryId { unit: self.load_unit(&dwarf, header, None)?, offset: offset.to_unit_offset(header)? })
    }

    /// An attribute of `entry`, or else of the entry that it completes or instantiates. Also returns that one's unit.
    fn find_attribute(&self, mut unit: u32, entry: &Entry, name: DwAt) -> Option<(u32, Attribute)> {
        let mut origin_entry = None;
        for _ in 0..MAX_ORIGIN_DEPTH {
            let entry = origin_entry.as_ref().unwrap_or(entry);
            if let Some(value) = entry.attr_value(name) {
                return Some((unit, value));
            }
            let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
            let origin = self.resolve_reference(unit, origin.or(entry.attr_value(gimli::DW_AT_specification))?)?;
            unit = origin.unit;
            origin_entry = Some(self.read_entry(origin)?);
        }
        None
    }

    fn find_name(&self, unit: u32, entry: &Entry) -> Option<Rc<str>> {
        let (unit, value) = self.find_attribute(unit, entry, gimli::DW_AT_name)?;
        let mut text = self.get_unit(unit).get_reference().attr_string(value).ok()?;
        text.truncate(text.len().min(MAX_NAME_BYTES)).ok()?;
        Some(text.to_string_lossy().ok()?.into())
    }

    fn find_type_id(&self, unit: u32, entry: &Entry) -> Option<EntryId> {
        let (unit, value) = self.find_attribute(unit, entry, gimli::DW_AT_type)?;
        self.resolve_reference(unit, value)
    }

    fn find_number(&self, unit: u32, entry: &Entry, name: DwAt) -> Option<u64> {
        self.find_attribute(unit, entry, name)?.1.udata_value()
    }

    fn list_ranges(&self, unit: u32, entry: &Entry) -> Vec<Range<u64>> {
        let Ok(mut ranges) = self.get_unit(unit).get_reference().die_ranges(entry) else { return Vec::new() };
        std::iter::from_fn(|| self.count_read().and(ranges.next().ok()?)).map(|range| range.begin..range.end).collect()
    }

    /// The language of the unit that holds `id`.
    #[expect(non_upper_case_globals, reason = "DWARF's own names")]
    pub fn get_language(&self, id: EntryId) -> Language {
        use gimli::constants::*;
        let root = EntryId { offset: self.get_unit(id.unit).unit.header.root_offset(), ..id };
        match self.read_entry(root).and_then(|entry| entry.attr_value(DW_AT_language)) {
            Some(AttributeValue::Language(DW_LANG_Rust)) => Language::Rust,
            Some(AttributeValue::Language(
                DW_LANG_Fortran77 | DW_LANG_Fortran90 | DW_LANG_Fortran95 | DW_LANG_Fortran03 | DW_LANG_Fortran08
                | DW_LANG_Fortran18,
            )) => Language::Fortran,
            _ => Language::C,
        }
    }
}
