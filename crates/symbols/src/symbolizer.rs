//! The modules of a run, and the user's line that each instruction is attributed to.

use std::cell::OnceCell;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::diagnostic::SymbolDiagnostic;
use stridescope_profile::{LibraryFunction, Location, ModuleFile, Name, Runtime, StackFrame};

use crate::site::{ModuleId, Role, Site, SiteId};
use crate::user_code::{detect_runtime, is_cuda_runtime, is_installed_module};
use crate::{CallTree, ElfModule, FileAddress, FileIdentity, FileSystem, Frame, ReadFailure, SourceBuild, UserCode};

/// Without lines or function names, this much code counts as one line.
pub const ANONYMOUS_LINE_BYTES: u64 = 256;

/// How much of the user's files is read when they are loaded, in case they are overwritten: of each, and of all.
const MAX_MODULE_PRELOAD_BYTES: usize = 16 << 20;
const MAX_TOTAL_PRELOAD_BYTES: usize = 128 << 20;

/// Shared by all processes, so that each file is read once.
pub struct Symbolizer {
    pub files: FileSystem,
    user_code: UserCode,
    pub modules: Vec<CodeModule>,
    module_ids: FxHashMap<(PathBuf, Option<FileIdentity>), ModuleId>,
    preload_budget_bytes: usize,
    /// For each source file of each module, as far as sites refer to them.
    pub source_builds: Vec<(Name, SourceBuild)>,
    known_sources: FxHashSet<(ModuleId, Name)>,
    pub call_tree: CallTree,
    sites: Vec<Site>,
    site_ids: FxHashMap<(ModuleId, u64), SiteId>,
    /// By build id too, which equality leaves out.
    locations: FxHashMap<(Location, Option<Name>), Arc<Location>>,
    lines: FxHashMap<LineKey, u32>,
    user_files: FxHashMap<Name, bool>,
    /// For the calls that were given a directive's line: the location from the debug information, and the directive's.
    directive_calls: FxHashMap<SiteId, [Arc<Location>; 2]>,
}

pub struct CodeModule {
    pub path: Name,
    /// As rows refer to it.
    pub entity: stridescope_profile::Module,
    /// The file, or why it could not be read.
    pub symbols: Result<ElfModule, String>,
    /// Whether it is the program, or a library that was built with it.
    pub is_user_code: bool,
    pub runtime: Option<Runtime>,
    /// Whether it is the user's, and has no symbol table.
    is_stripped: bool,
}

/// A module in one process.
#[derive(Clone, Copy)]
pub struct LoadedModule {
    pub id: ModuleId,
    pub bias: u64,
}

#[derive(PartialEq, Eq, Hash)]
struct LineKey {
    location: *const Location,
    inlined_into: Box<[*const Location]>,
    address_block: u64,
}

impl Symbolizer {
    pub fn new(user_code: UserCode) -> Self {
        Self::with_file_system(user_code, FileSystem::Live)
    }

    pub fn with_file_system(user_code: UserCode, files: FileSystem) -> Self {
        let create_site = |location| Site {
            location: Arc::new(location),
            module: None,
            pc: None,
            role: Role::Library,
            line: u32::MAX,
            column: None,
            inlined_into: Box::default(),
            library_function: OnceCell::new(),
        };
        Self {
            files,
            user_code,
            modules: Vec::new(),
            module_ids: FxHashMap::default(),
            preload_budget_bytes: MAX_TOTAL_PRELOAD_BYTES,
            source_builds: Vec::new(),
            known_sources: FxHashSet::default(),
            call_tree: CallTree::default(),
            sites: vec![create_site(Location::UNKNOWN), create_site(Location::create_truncation_marker())],
            site_ids: FxHashMap::default(),
            locations: FxHashMap::default(),
            lines: FxHashMap::default(),
            user_files: FxHashMap::default(),
            directive_calls: FxHashMap::default(),
        }
    }

    /// `identity` is that of the file that was loaded, where that is known.
    pub fn add_module(&mut self, path: &Path, identity: Option<FileIdentity>, is_program: bool) -> ModuleId {
        let key = (path.to_owned(), identity);
        let known = self.module_ids.get(&key).copied();
        let is_intact = |symbols: &ElfModule| symbols.get_read_failure() != Some(ReadFailure::Modified);
        if let Some(id) = known.filter(|&id| self.get_module(id).symbols.as_ref().is_ok_and(is_intact)) {
            return id;
        }
        // A file that had been overwritten may have been restored since.
        let symbols = ElfModule::open(&self.files, path, key.1.as_ref()).map_err(|error| error.to_string());
        if let Some(id) = known.filter(|_| symbols.is_err()) {
            return id;
        }
        let name = path.to_string_lossy();
        let has_roots = !self.user_code.source_roots.is_empty();
        // With source roots, the source paths decide, even for an installed library.
        let is_local_build = is_program
            || !is_installed_module(&self.files, &name)
            || has_roots && symbols.as_ref().is_ok_and(ElfModule::has_lines);
        let is_agent = stridescope_profile::get_file_name(&name).starts_with("libstridescope-");
        let is_user_code = name != "[vdso]" && !is_agent && is_local_build && !self.user_code.is_excluded(&name);
        if let Some(symbols) = symbols.as_ref().ok().filter(|_| is_user_code) {
            let allowance_bytes = self.preload_budget_bytes.min(MAX_MODULE_PRELOAD_BYTES);
            let mut unused_bytes = allowance_bytes;
            symbols.preload(&mut unused_bytes);
            self.preload_budget_bytes -= allowance_bytes - unused_bytes;
        }
        let is_stripped = is_user_code && !symbols.as_ref().is_ok_and(ElfModule::has_symbol_table);
        let runtime = detect_runtime(&name).filter(|_| !is_user_code);
        let id = ModuleId(self.modules.len() as u32);
        let path = Name::from(name);
        let build_id = match &key.1 {
            Some(FileIdentity::BuildId(build_id)) => Some(&**build_id),
            _ => symbols.as_ref().ok().and_then(|symbols| symbols.file.build_id.as_deref()),
        };
        let build_id = build_id.map(|bytes| bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>().into());
        let entity = stridescope_profile::Module::new(ModuleFile { path: path.clone(), build_id });
        self.modules.push(CodeModule { runtime, entity, path, symbols, is_user_code, is_stripped });
        self.module_ids.insert(key, id);
        id
    }

    /// A diagnostic for each kind of read failure that made lookups incomplete.
    pub fn diagnose_read_failures(&self) -> Vec<SymbolDiagnostic> {
        let diagnose = |reason| {
            let has_failure = |symbols: &ElfModule| symbols.get_read_failure() == Some(reason);
            let modules = self.modules.iter().filter(|module| module.symbols.as_ref().is_ok_and(has_failure));
            let paths: Vec<_> = modules.map(|module| module.path.to_string()).collect();
            (!paths.is_empty()).then_some(SymbolDiagnostic::IncompleteSymbols { paths, reason })
        };
        [ReadFailure::Modified, ReadFailure::Unreadable, ReadFailure::OutOfMemory]
            .into_iter()
            .filter_map(diagnose)
            .collect()
    }

    pub fn get_module(&self, id: ModuleId) -> &CodeModule {
        &self.modules[id.0 as usize]
    }

    pub fn get_site(&self, id: SiteId) -> &Site {
        &self.sites[id.0 as usize]
    }

    pub fn is_user_code(&self, id: SiteId) -> bool {
        self.get_site(id).role == Role::User
    }

    /// The parallel runtime whose library contains the site.
    pub fn get_runtime(&self, id: SiteId) -> Option<Runtime> {
        self.get_module(self.get_site(id).module?).runtime
    }

    /// The site that `id` is attributed to, given `caller`, the nearest call in the user's code.
    pub fn get_attributed_site(&self, id: SiteId, caller: SiteId) -> SiteId {
        if self.get_site(id).role == Role::Library && caller != SiteId::UNKNOWN { caller } else { id }
    }

    /// The global at an address of a module that lies in `extent`, and the address range with the same result.
    pub fn find_global(&self, module: LoadedModule, address: u64, extent: Range<u64>) -> (Option<String>, Range<u64>) {
        let Ok(symbols) = &self.get_module(module.id).symbols else { return (None, extent) };
        let (name, range) = symbols.find_global(FileAddress(address.wrapping_sub(module.bias)));
        let before = address.wrapping_sub(module.bias) - range.start;
        let after = range.end - address.wrapping_sub(module.bias);
        (name, address.saturating_sub(before).max(extent.start)..address.saturating_add(after).min(extent.end))
    }

    pub fn resolve_site(&mut self, module: ModuleId, pc: u64) -> SiteId {
        if let Some(&id) = self.site_ids.get(&(module, pc)) {
            return id;
        }
        let id = SiteId(self.sites.len() as u32);
        let site = self.build_site(module, pc);
        self.sites.push(site);
        self.site_ids.insert((module, pc), id);
        id
    }

    fn build_site(&mut self, id: ModuleId, pc: u64) -> Site {
        let module = self.get_module(id);
        let entity = module.entity.clone();
        let is_user_module = module.is_user_code;
        let is_stripped = module.is_stripped;
        let frames = match &module.symbols {
            Ok(symbols) if is_user_module => symbols.find_frames_with_line(FileAddress(pc)),
            Ok(symbols) => vec![Frame { function: symbols.find_function(FileAddress(pc)), ..Frame::default() }],
            Err(_) => vec![Frame::default()],
        };
        let user_frames: Vec<_> = frames.iter().filter(|frame| is_user_module && self.is_user_frame(frame)).collect();
        // Of a library's own inline chain, the function that was actually called is the most informative.
        let own = user_frames.first().copied().or(frames.last()).cloned().unwrap_or_default();
        for file in user_frames.iter().copied().chain([&own]).filter_map(|frame| frame.file.as_ref()) {
            if self.known_sources.insert((id, file.clone()))
                && let Ok(symbols) = &self.modules[id.0 as usize].symbols
            {
                self.source_builds.push((file.clone(), symbols.get_source_build(FileAddress(pc), file)));
            }
        }
        let mut location = |frame: &Frame| {
            let location = Location {
                file: frame.file.clone(),
                line: frame.line,
                function: frame.function.clone(),
                module: Some(entity.clone()),
            };
            self.locations
                .entry((location, entity.build_id.clone()))
                .or_insert_with_key(|(location, _)| Arc::new(location.clone()))
                .clone()
        };
        let build_call =
            |frame: &&Frame| StackFrame { column: frame.column, is_inlined: true, ..location(frame).into() };
        let inlined_into: Box<[_]> = user_frames.iter().skip(1).map(build_call).collect();
        let location = location(&own);
        let key = LineKey {
            location: Arc::as_ptr(&location),
            inlined_into: inlined_into.iter().map(|call| Arc::as_ptr(&call.location)).collect(),
            address_block: if own.line.is_none() && own.function.is_none() { pc / ANONYMOUS_LINE_BYTES } else { 0 },
        };
        let next_line = self.lines.len() as u32;
        let line = *self.lines.entry(key).or_insert(next_line);
        let role = match user_frames.is_empty() {
            false => Role::User,
            true if is_stripped && own.function.is_none() => Role::Anonymous,
            true => Role::Library,
        };
        Site {
            location,
            module: Some(id),
            pc: Some(pc),
            role,
            line,
            column: own.column,
            inlined_into,
            library_function: OnceCell::new(),
        }
    }

    /// Gives a call into an OpenMP runtime the line of its directive. Compilers leave such a call at line 0, or at
    /// the preceding statement. A call that was merged from several directives reverts to that location permanently.
    pub fn set_directive_line(&mut self, call: SiteId, directive: &Location) {
        let own = &mut self.sites[call.0 as usize].location;
        let location =
            Arc::new(Location { file: directive.file.clone(), line: directive.line, ..Location::clone(own) });
        let [original, first] = self.directive_calls.entry(call).or_insert_with(|| [own.clone(), location.clone()]);
        if *first != location {
            *first = original.clone();
        }
        *own = first.clone();
    }

    pub fn is_user_file(&mut self, file: &Name) -> bool {
        *self.user_files.entry(file.clone()).or_insert_with(|| self.user_code.is_user_file(&self.files, file))
    }

    pub(crate) fn is_user_frame(&mut self, frame: &Frame) -> bool {
        match (&frame.file, &frame.function) {
            (_, Some(function)) if function.contains("stridescope_regions::") => false,
            (Some(file), _) => self.is_user_file(file),
            (None, Some(function)) if is_cuda_runtime(function) => false,
            (None, Some(function)) => ![
                "std::",
                "__gnu_cxx::",
                "core::",
                "alloc::",
                "Kokkos::",
                "cali::",
                "_start",
                "stridescope_region",
                "stridescope::stridescope_region",
            ]
            .iter()
            .any(|prefix| function.starts_with(prefix)),
            (None, None) => false,
        }
    }

    /// The locations in the user's code on a call stack, innermost first.
    pub fn list_user_locations(&self, stack: impl IntoIterator<Item = SiteId>) -> impl Iterator<Item = &Arc<Location>> {
        let sites = stack.into_iter().map(|id| self.get_site(id)).filter(|site| site.role == Role::User);
        sites
            .flat_map(|site| std::iter::once(&site.location).chain(site.inlined_into.iter().map(|call| &call.location)))
    }

    /// The name of the library code at `site`, when it is attributed to the user's call.
    pub fn get_library_function(&self, site: SiteId) -> LibraryFunction {
        let Site { location, library_function, .. } = self.get_site(site);
        let get_name = || location.function.clone().unwrap_or_else(|| location.format_short_name().into());
        library_function.get_or_init(|| get_name().into()).clone()
    }
}
