//! The load addresses of the traced process's modules, and whether their files match the trace.

use std::ops::Range;
use std::path::{Path, PathBuf};

use iced_x86::Instruction;
use rustc_hash::FxHashMap;
use stridescope_analysis::ObjectId;
use stridescope_analysis::trace::{Event, LocatedInstruction, TracedProcess, decode_instruction};
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{DataObject, ObjectKind};
use stridescope_symbols::{ElfModule, FileAddress, LoadedModule, ModuleId, SiteId, Symbolizer};

use super::inference::Inference;
use crate::Options;

/// A module as a trace describes it: by its bias, or else by the address of its first segment.
pub struct ModuleRecord {
    pub path: PathBuf,
    pub bias: Option<u64>,
    pub start: u64,
    /// The address that the file states for `start`.
    pub preferred_base: u64,
    pub end: u64,
}

/// Whether the executable matches a trace. For several traces, the maximum applies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ExecutableMatch {
    NotFound,
    Matching,
    Mismatched,
}

impl ExecutableMatch {
    pub fn describe_mismatch(self) -> Option<&'static str> {
        match self {
            Self::NotFound => Some("none of its code was found there; if it is the traced build, give --load-address"),
            Self::Matching => None,
            Self::Mismatched => Some("it has other instructions at the traced addresses"),
        }
    }
}

struct Mapping {
    range: Range<u64>,
    module: LoadedModule,
    is_inferred: bool,
    is_used: bool,
    is_mismatched: bool,
}

pub struct Images<'a> {
    pub symbolizer: &'a mut Symbolizer,
    /// Whether the trace says that it is of x86-64 code.
    pub is_x86: Option<bool>,
    /// Changes with every new mapping.
    pub version: u64,
    options: &'a Options,
    executable: Option<ModuleId>,
    /// Set while the executable's load address is unknown.
    inference: Option<Inference>,
    mappings: Vec<Mapping>,
    encodings: FxHashMap<u64, Box<[u8]>>,
    /// The mapping and name of each global. Their object numbers follow the stack's.
    globals: Vec<(usize, DataObject)>,
    global_ids: FxHashMap<(usize, String), ObjectId>,
}

impl<'a> Images<'a> {
    pub fn new(options: &'a Options, symbolizer: &'a mut Symbolizer) -> Self {
        let mut images = Self {
            symbolizer,
            is_x86: None,
            version: 0,
            options,
            executable: None,
            inference: None,
            mappings: Vec::new(),
            encodings: FxHashMap::default(),
            globals: Vec::new(),
            global_ids: FxHashMap::default(),
        };
        options.executable.iter().for_each(|path| images.suggest_executable(path));
        images
    }

    /// Uses `path` as the traced program, unless one is already set.
    pub fn suggest_executable(&mut self, path: &Path) {
        let Some(path) = path.canonicalize().ok().filter(|_| self.executable.is_none()) else { return };
        let id = self.symbolizer.add_module(&path, None, true);
        let Some(segments) = self.get_elf_module(id).map(|file| &file.segments) else { return };
        let bias = self.options.load_address.map(|address| address.wrapping_sub(segments.extent.start));
        match bias.or((!segments.is_position_independent).then_some(0)) {
            Some(bias) => self.map_module(id, bias, false),
            None => self.inference = segments.is_x86.then(Inference::default),
        }
        self.executable = Some(id);
    }

    pub fn add_module(&mut self, record: ModuleRecord, is_program: bool) {
        let get_file_name = |id| Path::new(&*self.symbolizer.get_module(id).path).file_name();
        let path = record.path.canonicalize().unwrap_or(record.path);
        let id = match self.executable.filter(|&id| get_file_name(id) == path.file_name()) {
            Some(_)
                if self.inference.take().is_none()
                    && self.mappings.iter().any(|mapping| Some(mapping.module.id) == self.executable) =>
            {
                return;
            }
            Some(id) => id,
            // The user's executable may be a renamed copy of it.
            None if is_program && self.options.executable.is_some() && !path.exists() => return,
            None => self.symbolizer.add_module(&path, None, is_program),
        };
        match self.get_elf_module(id) {
            Some(file) => {
                self.map_module(id, record.bias.unwrap_or(record.start.wrapping_sub(file.segments.extent.start)), false)
            }
            None => self.push_mapping(
                record.start..record.end,
                LoadedModule { id, bias: record.start.wrapping_sub(record.preferred_base) },
                false,
            ),
        }
    }

    /// Searches `events` for the code of an executable whose load address is not known.
    pub fn find_executable(&mut self, events: &[Event]) {
        let (Some(inference), Some(id)) = (&mut self.inference, self.executable) else { return };
        let Ok(file) = &self.symbolizer.get_module(id).symbols else { return };
        let is_mapped =
            |pc: u64| self.mappings.iter().any(|mapping| mapping.is_inferred && mapping.range.contains(&pc));
        if let Some((bias, is_certain)) = inference.search_bias(file, events, is_mapped) {
            self.map_module(id, bias, true);
            self.inference.take_if(|_| is_certain);
        }
    }

    pub fn add_encoding(&mut self, pc: u64, bytes: &[u8]) {
        self.encodings.entry(pc).or_insert_with(|| bytes.into());
    }

    fn get_elf_module(&self, id: ModuleId) -> Option<&ElfModule> {
        self.symbolizer.get_module(id).symbols.as_ref().ok()
    }

    fn map_module(&mut self, id: ModuleId, bias: u64, is_inferred: bool) {
        let extent = self.get_elf_module(id).map_or(0..0, |file| file.segments.extent.clone());
        self.push_mapping(
            extent.start.wrapping_add(bias)..extent.end.wrapping_add(bias),
            LoadedModule { id, bias },
            is_inferred,
        );
    }

    fn push_mapping(&mut self, range: Range<u64>, module: LoadedModule, is_inferred: bool) {
        self.mappings.push(Mapping { range, module, is_inferred, is_used: false, is_mismatched: false });
        self.version += 1;
    }

    /// The executable has priority, even where a module table has another file.
    fn find_mapping(&self, address: u64) -> Option<usize> {
        let containing = self.mappings.iter().enumerate().filter(|(_, mapping)| mapping.range.contains(&address));
        containing.max_by_key(|(_, mapping)| Some(mapping.module.id) == self.executable).map(|(index, _)| index)
    }

    fn read_code(&self, pc: u64) -> Option<(&ElfModule, &[u8])> {
        let module = self.mappings[self.find_mapping(pc)?].module;
        self.get_elf_module(module.id)
            .map(|file| (file, file.read_machine_code(FileAddress(pc.wrapping_sub(module.bias)))))
    }

    pub fn finish(&self, diagnostics: &mut Vec<ImportDiagnostic>) -> ExecutableMatch {
        let mut executable_match = ExecutableMatch::NotFound;
        for mapping in
            self.mappings.iter().filter(|mapping| mapping.is_used && !(mapping.is_inferred && mapping.is_mismatched))
        {
            let module = self.symbolizer.get_module(mapping.module.id);
            if Some(mapping.module.id) == self.executable && self.options.executable.is_some() {
                executable_match = executable_match.max(if mapping.is_mismatched {
                    ExecutableMatch::Mismatched
                } else {
                    ExecutableMatch::Matching
                });
            } else if mapping.is_mismatched {
                diagnostics.push(ImportDiagnostic::TraceModuleMismatch { path: module.path.to_string() });
            } else if let Some(cause) = module.symbols.as_ref().err().filter(|_| !module.path.starts_with('[')) {
                diagnostics.push(ImportDiagnostic::TraceModuleUnreadable {
                    path: module.path.to_string(),
                    reason: cause.to_string(),
                });
            }
        }
        executable_match
    }
}

impl TracedProcess for Images<'_> {
    fn get_symbolizer(&self) -> &Symbolizer {
        self.symbolizer
    }

    #[inline]
    fn get_version(&self) -> u64 {
        self.version
    }

    fn decode_instruction(&self, pc: u64, length: u16) -> Option<Instruction> {
        let read_from_file = || self.read_code(pc).filter(|(file, _)| file.segments.is_x86).map(|(_, bytes)| bytes);
        let bytes = self.encodings.get(&pc).map(|bytes| &**bytes).or_else(read_from_file)?;
        decode_instruction(bytes, pc).filter(|instruction| instruction.len() == usize::from(length))
    }

    fn locate_instruction(&mut self, pc: u64, length: u16) -> LocatedInstruction {
        let Some(index) = self.find_mapping(pc) else {
            return LocatedInstruction { site: SiteId::UNKNOWN, mapping: None };
        };
        let is_mismatched = self.read_code(pc).is_some_and(|(file, bytes)| {
            let has_length =
                || decode_instruction(bytes, pc).is_some_and(|instruction| instruction.len() == usize::from(length));
            bytes.is_empty()
                || self.is_x86.is_some_and(|is_x86| is_x86 != file.segments.is_x86)
                || file.segments.is_x86 && length > 0 && !has_length()
        });
        let mapping = &mut self.mappings[index];
        mapping.is_used = true;
        mapping.is_mismatched |= is_mismatched;
        LocatedInstruction {
            site: self.symbolizer.resolve_site(mapping.module.id, pc.wrapping_sub(mapping.module.bias)),
            mapping: Some(index as u32),
        }
    }

    fn is_mismatched(&self, located: LocatedInstruction) -> bool {
        located.mapping.is_some_and(|index| self.mappings[index as usize].is_mismatched)
    }

    fn find_global(&mut self, address: u64) -> (ObjectId, Range<u64>) {
        let Some(index) = self.find_mapping(address) else {
            let list_boundaries = || self.mappings.iter().flat_map(|mapping| [mapping.range.start, mapping.range.end]);
            let start = list_boundaries().filter(|&boundary| boundary <= address).max().unwrap_or(0);
            return (
                ObjectId::UNKNOWN,
                start..list_boundaries().filter(|&boundary| boundary > address).min().unwrap_or(u64::MAX),
            );
        };
        let (name, range) =
            self.symbolizer.find_global(self.mappings[index].module, address, self.mappings[index].range.clone());
        let add_global = |(_, name): &(usize, String)| {
            self.globals.push((index, DataObject::new_global(name.as_str())));
            ObjectId(ObjectId::STACK.0 + self.globals.len() as u32)
        };
        (
            name.map_or(ObjectId::UNKNOWN, |name| *self.global_ids.entry((index, name)).or_insert_with_key(add_global)),
            range,
        )
    }

    fn get_object(&self, object: ObjectId) -> Option<DataObject> {
        if object == ObjectId::STACK {
            return Some(DataObject::new_anonymous(ObjectKind::Stack));
        }
        let (mapping, global) = self.globals.get(object.0.checked_sub(ObjectId::STACK.0 + 1)? as usize)?;
        (!self.mappings[*mapping].is_mismatched).then(|| global.clone())
    }
}
