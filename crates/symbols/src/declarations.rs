//! Where functions are declared, and which function an OpenMP construct was outlined from.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use addr2line::gimli::{self, AttributeValue, DebugInfoOffset, Reader, Unit, UnitHeader, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use crate::dwarf::{Dwarf, join_file_path};
use crate::section_reader::SectionReader;
use crate::{ElfModule, FileAddress, Frame};

/// Bounds a cycle of references in corrupt input.
const MAX_REFERENCE_COUNT: usize = 8;

/// The parts of the names that GCC, Clang and Flang give to the bodies of OpenMP constructs.
const OUTLINED_NAME_PARTS: [&str; 4] = ["._omp_fn.", ".omp_outlined", ".omp_task_entry", "..omp_par"];

/// A source function. The body of an OpenMP construct has the declaration of the function that contains it.
#[derive(Clone, Default)]
pub struct Declaration {
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub is_outlined: bool,
}

/// A unit by the address of its parsed form, which lasts as long as the module.
type UnitKey = *const Unit<SectionReader>;

#[derive(Default)]
pub struct DeclarationCache {
    declarations: RefCell<FxHashMap<(UnitKey, UnitOffset), Declaration>>,
    definitions: RefCell<FxHashMap<UnitKey, Rc<[Definition]>>>,
    /// For references between units. Index 1 is for the supplementary file.
    units: [OnceCell<Vec<LazyUnit>>; 2],
}

struct LazyUnit {
    header: UnitHeader<SectionReader>,
    unit: OnceCell<Option<Unit<SectionReader>>>,
}

/// What a function's entry says, with the entries that it refers to.
#[derive(Clone, Default)]
struct Attributes {
    /// The linkage name, or else the plain one.
    raw_name: Option<String>,
    file: Option<Arc<str>>,
    line: Option<u32>,
}

struct Definition {
    offset: UnitOffset,
    /// The index of the definition that it is nested in.
    parent: Option<usize>,
    attributes: Attributes,
}

impl ElfModule {
    /// The function of each of [`Self::find_frames`], with that frame.
    pub(crate) fn find_declarations(&self, address: FileAddress) -> Vec<(Frame, Declaration)> {
        let unit = self.get_dwarf().and_then(|dwarf| dwarf.find_unit(address.0));
        let mut chain = self.get_dwarf().and_then(|dwarf| dwarf.find_frames(address.0));
        let mut find_declaration = |frame: &Frame| {
            let offset = chain.as_mut().and_then(|chain| chain.next().ok()??.dw_die_offset);
            let declared = unit.zip(offset).map(|(unit, offset)| self.read_declaration(unit, offset, frame));
            let declared = declared.unwrap_or_else(|| Declaration {
                is_outlined: self.find_symbol(address).is_some_and(is_outlined_name),
                ..Declaration::default()
            });
            Declaration {
                function: declared.function.or_else(|| frame.function.clone()),
                file: declared.file.or_else(|| frame.file.clone()),
                ..declared
            }
        };
        self.find_frames(address).into_iter().map(|frame| (frame.clone(), find_declaration(&frame))).collect()
    }

    /// Only the result for an outlined function has a name. `frame` is of any instruction in it.
    fn read_declaration(&self, unit: UnitRef<SectionReader>, offset: UnitOffset, frame: &Frame) -> Declaration {
        let mut cache = self.declarations.declarations.borrow_mut();
        let read = || {
            let own = self.read_attributes(unit, offset);
            let is_outlined = own.raw_name.as_deref().is_some_and(is_outlined_name);
            let container = is_outlined.then(|| {
                // Clang gives a task no line of its own.
                let (file, line) = if own.line.is_some() { (&own.file, own.line) } else { (&frame.file, frame.line) };
                self.find_container(unit, offset, &Attributes { file: file.clone(), line, ..own.clone() })
            });
            let container = container.flatten();
            let raw_name = container.as_ref().and_then(|container| container.raw_name.as_deref());
            let function = raw_name.map(|name| self.intern_function_name(name, read_language(unit)));
            let Attributes { file, line, .. } = container.unwrap_or(own);
            Declaration { function, file, line, is_outlined }
        };
        cache.entry((unit.unit, offset)).or_insert_with(read).clone()
    }

    /// GCC nests an outlined function's entry in its container's. Clang names a parallel region after its container,
    /// and a task only lies below it in the file.
    fn find_container(&self, unit: UnitRef<SectionReader>, offset: UnitOffset, own: &Attributes) -> Option<Attributes> {
        let mut cache = self.declarations.definitions.borrow_mut();
        let definitions = cache.entry(unit.unit).or_insert_with(|| self.list_definitions(unit).into()).clone();
        let is_source_function = |definition: &&Definition| {
            definition.attributes.raw_name.as_deref().is_some_and(|name| !is_outlined_name(name))
        };
        let stem = own.raw_name.as_deref()?.split('.').next();
        let mut candidates = definitions.iter().filter(is_source_function);
        let first = definitions.iter().find(|definition| definition.offset == offset);
        let container = std::iter::successors(first, |definition| definitions.get(definition.parent?))
            .find(is_source_function)
            .or_else(|| candidates.clone().find(|definition| definition.attributes.raw_name.as_deref() == stem))
            .or_else(|| {
                let precedes =
                    |other: &Attributes| other.file == own.file && other.line.is_some() && other.line <= own.line;
                let preceding = candidates.by_ref().filter(|definition| precedes(&definition.attributes));
                preceding.max_by_key(|definition| definition.attributes.line)
            });
        container.map(|definition| definition.attributes.clone())
    }

    /// The functions that `unit` defines, up to the first error.
    fn list_definitions(&self, unit: UnitRef<SectionReader>) -> Vec<Definition> {
        let mut definitions = Vec::new();
        let mut scan_entries = || -> gimli::Result<()> {
            let mut open = Vec::<(isize, usize)>::new();
            let mut entries = unit.entries_raw(None)?;
            while !entries.is_empty() {
                let offset = entries.next_offset();
                let depth = entries.next_depth();
                let Some(abbreviation) = entries.read_abbreviation()? else { continue };
                let specifications = abbreviation.attributes();
                entries.skip_attributes(specifications)?;
                while open.pop_if(|(open_depth, _)| *open_depth >= depth).is_some() {}
                if abbreviation.tag() == gimli::DW_TAG_subprogram
                    && specifications.iter().all(|specification| specification.name() != gimli::DW_AT_declaration)
                {
                    let parent = open.last().map(|&(_, index)| index);
                    open.push((depth, definitions.len()));
                    definitions.push(Definition { offset, parent, attributes: self.read_attributes(unit, offset) });
                }
            }
            Ok(())
        };
        _ = scan_entries();
        definitions
    }

    fn read_attributes<'a>(&'a self, mut unit: UnitRef<'a, SectionReader>, mut offset: UnitOffset) -> Attributes {
        let mut attributes = Attributes::default();
        let mut plain_name = None;
        for _ in 0..MAX_REFERENCE_COUNT {
            let Ok(entry) = unit.entry(offset) else { break };
            let read_text =
                |name| Some(unit.attr_string(entry.attr_value(name)?).ok()?.to_string_lossy().ok()?.into_owned());
            let read_line = || entry.attr_value(gimli::DW_AT_decl_line)?.udata_value()?.try_into().ok();
            let read_file = || {
                let AttributeValue::FileIndex(index) = entry.attr_value(gimli::DW_AT_decl_file)? else { return None };
                let path = join_file_path(unit, unit.line_program.as_ref()?.header().file(index)?)?;
                Some(self.intern_file_name(&path.to_string_lossy()))
            };
            attributes = Attributes {
                raw_name: (attributes.raw_name.or_else(|| read_text(gimli::DW_AT_linkage_name)))
                    .or_else(|| read_text(gimli::DW_AT_MIPS_linkage_name)),
                file: attributes.file.or_else(read_file),
                line: attributes.line.or_else(read_line).filter(|&line| line > 0),
            };
            plain_name = plain_name.or_else(|| read_text(gimli::DW_AT_name));
            let reference =
                entry.attr_value(gimli::DW_AT_abstract_origin).or_else(|| entry.attr_value(gimli::DW_AT_specification));
            let Some(target) = reference.and_then(|reference| self.resolve_reference(unit, reference)) else { break };
            (unit, offset) = target;
        }
        Attributes { raw_name: attributes.raw_name.or(plain_name), ..attributes }
    }

    fn resolve_reference<'a>(
        &'a self,
        unit: UnitRef<'a, SectionReader>,
        reference: AttributeValue<SectionReader>,
    ) -> Option<(UnitRef<'a, SectionReader>, UnitOffset)> {
        let main: &Dwarf = &self.get_dwarf()?.dwarf;
        let (dwarf, offset) = match reference {
            AttributeValue::UnitRef(offset) => return Some((unit, offset)),
            AttributeValue::DebugInfoRef(offset) => (unit.dwarf, offset),
            AttributeValue::DebugInfoRefSup(offset) => (unit.dwarf.sup()?, offset),
            _ => return None,
        };
        let index =
            [Some(main), main.sup()].iter().position(|file| file.is_some_and(|file| std::ptr::eq(file, dwarf)))?;
        find_unit_at(self.declarations.units[index].get_or_init(|| list_units(dwarf)), dwarf, offset)
    }
}

fn list_units(dwarf: &Dwarf) -> Vec<LazyUnit> {
    let mut headers = dwarf.units();
    std::iter::from_fn(|| headers.next().ok()?).map(|header| LazyUnit { header, unit: OnceCell::new() }).collect()
}

fn find_unit_at<'a>(
    units: &'a [LazyUnit],
    dwarf: &'a Dwarf,
    offset: DebugInfoOffset,
) -> Option<(UnitRef<'a, SectionReader>, UnitOffset)> {
    let LazyUnit { header, unit } = units[..units.partition_point(|unit| unit.header.offset().0 <= offset.0)].last()?;
    let unit = unit.get_or_init(|| dwarf.unit(header.clone()).ok()).as_ref()?;
    Some((unit.unit_ref(dwarf), offset.to_unit_offset(header)?))
}

fn read_language(unit: UnitRef<SectionReader>) -> Option<gimli::DwLang> {
    match unit.entry(unit.header.root_offset()).ok()?.attr_value(gimli::DW_AT_language)? {
        AttributeValue::Language(language) => Some(language),
        _ => None,
    }
}

fn is_outlined_name(raw_name: &str) -> bool {
    OUTLINED_NAME_PARTS.iter().any(|part| raw_name.contains(part))
}
