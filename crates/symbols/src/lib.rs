//! Turns an address in an ELF file into its function, inline chain and source line, or its global.
//!
//! Everything is read on first use. What a file does not contain is `None`, never an error.

mod allocated;
mod call_path_builder;
mod call_tree;
mod cubin;
mod data;
mod debug_file;
mod debug_info;
mod declarations;
mod dwarf;
mod elf_file;
mod file_cache;
mod file_system;
mod flow;
mod instructions;
mod jump_targets;
mod locals;
mod memory_limit;
mod names;
mod program;
mod section_reader;
mod segments;
mod site;
mod source_loops;
mod sources;
mod stack_builder;
mod statements;
mod symbol_table;
mod symbolizer;
mod user_code;

use std::cell::{OnceCell, RefCell};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use addr2line::gimli::DwLang;
use object::{Object, ObjectSection, SymbolKind};
use rustc_hash::FxHashMap;

pub use allocated::find_device_allocated_names;
pub use call_path_builder::CallPathBuilder;
pub use call_tree::{CallPathId, CallTree, ContextMap};
pub use cubin::Cubin;
pub use data::{
    AllocatingCall, AllocationName, AllocationNamer, DataType, DeclaredVariable, OriginFinder, VariableFinder,
    VariableKey,
};
pub use elf_file::FileIdentity;
pub use file_cache::DESCRIPTOR_LIMIT_DIVISOR;
pub use file_system::{FileRecord, FileSystem};
pub use memory_limit::{MemoryUsage, Priority, can_allocate, measure_limited_memory};
pub use names::demangle;
pub use program::{ProgramKind, detect_program_kind};
pub use segments::Segments;
pub use site::{ModuleId, Role, Site, SiteId};
pub use source_loops::{SourceLoop, SourceLoops};
pub use sources::{CONTEXT_LINES, SourceBuild, Sources};
pub use stack_builder::{BoundedStackBuilder, StackBuilder};
pub use statements::Statements;
pub use symbolizer::{ANONYMOUS_LINE_BYTES, CodeModule, LoadedModule, Symbolizer};
pub use user_code::{UserCode, is_cuda_runtime};

use self::debug_info::DebugInfo;
use self::elf_file::{CachedElf, ElfFile};
use self::file_system::ReadFailure;
use self::symbol_table::SymbolTable;

/// [`ElfModule::read_machine_code`] reads aligned chunks of twice this size.
const CODE_CHUNK_BYTES: u64 = 16 << 10;

type Elf<'data> = object::read::elf::ElfFile64<'data, object::LittleEndian>;

/// An address as the ELF file states it, without the bias that loading adds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileAddress(pub u64);

/// An executable or shared library.
pub struct ElfModule {
    pub segments: Segments,
    file: ElfFile,
    debug_file: OnceCell<Option<ElfFile>>,
    functions: OnceCell<SymbolTable>,
    globals: OnceCell<SymbolTable>,
    thread_locals: OnceCell<SymbolTable>,
    imports: OnceCell<flow::Imports>,
    dwarf: OnceCell<Option<DebugInfo>>,
    declarations: declarations::DeclarationCache,
    noreturn_slots: OnceCell<jump_targets::NoreturnSlots>,
    gang_widths: OnceCell<Vec<(Range<u64>, u32)>>,
    function_names: RefCell<FxHashMap<Box<str>, Arc<str>>>,
    file_names: RefCell<FxHashMap<Box<str>, Arc<str>>>,
}

/// One level of an inline chain.
#[derive(Clone, Debug, Default)]
pub struct Frame {
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: Option<u32>,
    pub column: Option<u32>,
}

impl ElfModule {
    /// Opens the file, if it is still the one with this identity. It may be deleted or overwritten afterwards.
    pub fn open(files: &FileSystem, path: &Path, identity: Option<&FileIdentity>) -> io::Result<Self> {
        let file = ElfFile::open(files, path)?;
        if file.cache.failure.get() == Some(ReadFailure::OutOfMemory) {
            return Err(io::Error::other("it does not fit in the hard limit of `ulimit -v` or `ulimit -d`"));
        }
        if identity.is_some_and(|identity| !file.has_identity(identity)) {
            return Err(io::Error::other("it was replaced after it was loaded"));
        }
        Ok(Self {
            segments: Segments::new(&file)
                .ok_or_else(|| io::Error::other("it is not a 64-bit little-endian ELF file"))?,
            file,
            debug_file: OnceCell::new(),
            functions: OnceCell::new(),
            globals: OnceCell::new(),
            thread_locals: OnceCell::new(),
            imports: OnceCell::new(),
            dwarf: OnceCell::new(),
            declarations: Default::default(),
            noreturn_slots: OnceCell::new(),
            gang_widths: OnceCell::new(),
            function_names: RefCell::default(),
            file_names: RefCell::default(),
        })
    }

    /// The inline chain at an address, innermost first. Without debug information it is one
    /// frame, with at most a function.
    pub fn find_frames(&self, address: FileAddress) -> Vec<Frame> {
        let mut frames = Vec::new();
        if let Some(mut chain) = self.get_dwarf().and_then(|dwarf| dwarf.find_frames(address.0)) {
            while let Ok(Some(frame)) = chain.next() {
                let name = frame.function.as_ref().and_then(|name| Some((name.raw_name().ok()?, name.language)));
                let function = name.map(|(name, language)| self.intern_function_name(&name, language));
                frames.push(self.build_frame(function, frame.location));
            }
        }
        if frames.is_empty() {
            // The line table can be readable where the function's entry is not.
            frames.push(self.build_frame(None, self.get_dwarf().and_then(|dwarf| dwarf.find_location(address.0))));
        }
        if let Some(outermost) = frames.last_mut().filter(|frame| frame.function.is_none()) {
            outermost.function = self.find_function(address);
        }
        frames
    }

    /// The function from the symbol table, which is far cheaper to read than debug information.
    pub fn find_function(&self, address: FileAddress) -> Option<Arc<str>> {
        let (name, _) = self.functions.get_or_init(|| self.load_symbol_table(SymbolKind::Text)).find_symbol(address.0);
        name.map(|name| self.intern_function_name(name, None))
    }

    /// The stack variables of the function at an address, by their offsets from its frame's base.
    pub fn find_locals(&self, address: FileAddress) -> Vec<(i64, String)> {
        self.get_dwarf().and_then(|info| locals::find_locals(&info.dwarf, address.0).ok()).unwrap_or_default()
    }

    /// The gang width of the ISPC code at an address, if that was built with `-g`.
    pub fn find_gang_width(&self, address: FileAddress) -> Option<u32> {
        let read = || self.get_dwarf().and_then(|info| locals::read_gang_widths(&info.dwarf).ok()).unwrap_or_default();
        self.gang_widths.get_or_init(read).iter().find(|(range, _)| range.contains(&address.0)).map(|&(_, width)| width)
    }

    /// Whether it has a function of this name.
    pub fn has_function(&self, function: &str) -> bool {
        self.functions.get_or_init(|| self.load_symbol_table(SymbolKind::Text)).contains(function)
    }

    /// The function or global at an address, by its raw name in the symbol table.
    pub fn find_symbol(&self, address: FileAddress) -> Option<&str> {
        let tables = [(&self.functions, SymbolKind::Text), (&self.globals, SymbolKind::Data)];
        tables
            .into_iter()
            .find_map(|(table, kind)| table.get_or_init(|| self.load_symbol_table(kind)).find_symbol(address.0).0)
    }

    /// The global at an address, if any, and the address range around it with the same result.
    pub fn find_global(&self, address: FileAddress) -> (Option<String>, Range<u64>) {
        let (name, range) =
            self.globals.get_or_init(|| self.load_symbol_table(SymbolKind::Data)).find_symbol(address.0);
        (name.map(names::demangle), range)
    }

    /// The machine code from this address on: 16 KiB or more, or up to the end of its segment. Empty if there is none.
    pub fn read_machine_code(&self, address: FileAddress) -> &[u8] {
        let read_chunk = |(offset, segment): (u64, Range<u64>)| {
            let start = offset - (offset - segment.start) % CODE_CHUNK_BYTES;
            let chunk = self.file.read_range(start, (segment.end - start).min(2 * CODE_CHUNK_BYTES))?;
            chunk.get((offset - start) as usize..)
        };
        self.segments.find_file_offset(address.0).and_then(read_chunk).unwrap_or_default()
    }

    /// The bytes that hold the unwind tables, their address, and that of the tables' header.
    pub fn read_unwind_tables(&self) -> Option<(&[u8], u64, u64)> {
        let elf = self.file.parse()?;
        let header = elf.section_by_name(".eh_frame_hdr")?;
        let entries = elf.section_by_name(".eh_frame")?;
        let (first, last) =
            if header.address() < entries.address() { (&header, &entries) } else { (&entries, &header) };
        let size_bytes = (last.address() - first.address()).checked_add(last.size())?;
        Some((self.file.read_range(first.file_range()?.0, size_bytes)?, first.address(), header.address()))
    }

    /// The innermost function with its parameters, and its unnormalized path, as `addr2line -f -C` gives them.
    pub fn find_raw_frame(&self, address: FileAddress) -> Frame {
        let frame = self.get_dwarf().and_then(|dwarf| dwarf.find_frames(address.0)?.next().ok()?);
        let (name, location) = frame.map_or((None, None), |frame| (frame.function, frame.location));
        let raw = name.as_ref().and_then(|name| name.raw_name().ok());
        let in_table =
            || self.functions.get_or_init(|| self.load_symbol_table(SymbolKind::Text)).find_symbol(address.0).0;
        Frame {
            function: raw.as_deref().or_else(in_table).map(|raw| names::demangle_with_parameters(raw).into()),
            file: location.as_ref().and_then(|location| location.file).map(Arc::from),
            line: location.and_then(|location| location.line).filter(|&line| line > 0),
            column: None,
        }
    }

    pub fn has_lines(&self) -> bool {
        self.get_debug_file().unwrap_or(&self.file).has_debug_info()
    }

    /// Whether it names all its functions, not just those that it exports.
    pub fn has_symbol_table(&self) -> bool {
        self.list_files().any(|elf| elf.symbol_table().is_some())
    }

    /// Reads what later lookups need, up to `budget_bytes`, which it reduces. The files may then be overwritten.
    fn preload(&self, budget_bytes: &mut usize) {
        self.file.preload(budget_bytes);
        self.get_debug_file().inspect(|file| file.preload(budget_bytes));
    }

    /// The first failure that made a lookup incomplete.
    fn get_read_failure(&self) -> Option<ReadFailure> {
        let mut files = std::iter::once(&self.file).chain(self.debug_file.get().and_then(Option::as_ref));
        files.find_map(|file| file.cache.failure.get()).or_else(|| self.dwarf.get()?.as_ref()?.get_read_failure())
    }

    /// What is known of the version of `source_path` that the code at `address` was compiled from.
    fn get_source_build(&self, address: FileAddress, source_path: &str) -> SourceBuild {
        let md5 = self.get_dwarf().and_then(|dwarf| dwarf.find_source_md5(address.0, source_path));
        SourceBuild { md5, linked_at: self.file.cache.modified }
    }

    fn build_frame(&self, function: Option<Arc<str>>, location: Option<addr2line::Location>) -> Frame {
        let Some(location) = location else { return Frame { function, ..Frame::default() } };
        Frame {
            function,
            file: location.file.map(|file| self.intern_file_name(file)),
            line: location.line.filter(|&line| line > 0),
            column: location.column.filter(|&column| column > 0),
        }
    }

    fn intern_file_name(&self, raw: &str) -> Arc<str> {
        intern_name(&self.file_names, raw, |path| names::normalize_path(&self.file.cache.files, path))
    }

    fn intern_function_name(&self, raw: &str, language: Option<DwLang>) -> Arc<str> {
        intern_name(&self.function_names, raw, |raw| names::demangle_function(raw, language))
    }

    fn list_files(&self) -> impl Iterator<Item = CachedElf<'_>> {
        std::iter::once(&self.file).chain(self.get_debug_file()).filter_map(ElfFile::parse)
    }

    fn load_symbol_table(&self, kind: SymbolKind) -> SymbolTable {
        SymbolTable::new(&self.list_files().collect::<Vec<_>>(), kind)
    }

    fn get_debug_file(&self) -> Option<&ElfFile> {
        let find = || debug_file::find_debug_file(&self.file.cache, &self.file.parse()?);
        self.debug_file.get_or_init(|| if self.file.has_debug_info() { None } else { find() }).as_ref()
    }

    fn get_dwarf(&self) -> Option<&DebugInfo> {
        let load = || DebugInfo::load(self.get_debug_file().unwrap_or(&self.file), &self.file.cache.path);
        self.dwarf.get_or_init(|| self.has_lines().then(load).flatten()).as_ref()
    }
}

fn intern_name(
    known: &RefCell<FxHashMap<Box<str>, Arc<str>>>,
    raw: &str,
    convert: impl FnOnce(&str) -> String,
) -> Arc<str> {
    let found = known.borrow().get(raw).cloned();
    found.unwrap_or_else(|| known.borrow_mut().entry(raw.into()).or_insert(convert(raw).into()).clone())
}
