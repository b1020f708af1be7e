//! A module's DWARF, with its supplementary file and its split units.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use addr2line::gimli::{self, AbbreviationsCacheStrategy, DwarfPackage};
use addr2line::{Context, FrameIter, Location, LookupContinuation, LookupResult, SplitDwarfLoad};

use crate::debug_file;
use crate::dwarf::{Dwarf, Entries, join_file_path, join_paths};
use crate::elf_file::ElfFile;
use crate::file_cache::FileCache;
use crate::file_system::{FileSystem, ReadFailure};
use crate::names::normalize_path;
use crate::section_reader::SectionReader;

pub struct DebugInfo {
    files: FileSystem,
    pub dwarf: Arc<Dwarf>,
    context: Context<SectionReader>,
    pub entries: Entries,
    split_units: RefCell<Vec<Arc<Dwarf>>>,
    package_paths: [PathBuf; 2],
    package: OnceCell<Option<DwarfPackage<SectionReader>>>,
    /// The supplementary file, the package and the `.dwo` files.
    auxiliary_files: RefCell<Vec<Rc<FileCache>>>,
}

/// A `.dwo` file is small and is read for one unit, so all of it is.
const MAX_PRELOADED_DWO_BYTES: usize = 1 << 20;

#[expect(clippy::arc_with_non_send_sync, reason = "addr2line's API takes an `Arc`")]
impl DebugInfo {
    /// `file` has the DWARF of the module at `module_path`.
    pub fn load(file: &ElfFile, module_path: &Path) -> Option<Self> {
        let elf = file.parse()?;
        let mut dwarf = Dwarf::load(|id| SectionReader::new(file, &elf, Some(id.name()))).ok()?;
        let supplement = debug_file::find_supplement(&file.cache, &elf);
        if let Some(supplement) = &supplement {
            let elf = supplement.parse()?;
            dwarf.load_sup(|id| SectionReader::new(supplement, &elf, Some(id.name()))).ok()?;
        }
        dwarf.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
        let dwarf = Arc::new(dwarf);
        Some(Self {
            files: file.cache.files.clone(),
            context: Context::from_arc_dwarf(dwarf.clone()).ok()?,
            dwarf,
            entries: Entries::default(),
            split_units: RefCell::default(),
            package_paths: [module_path, &file.cache.path].map(|path| path.with_added_extension("dwp")),
            package: OnceCell::new(),
            auxiliary_files: RefCell::new(supplement.into_iter().map(|file| file.cache).collect()),
        })
    }

    pub fn find_frames(&self, address: u64) -> Option<FrameIter<'_, SectionReader>> {
        self.complete_lookup(self.context.find_frames(address)).ok()
    }

    /// The unit that the offsets of [`Self::find_frames`] refer to.
    pub fn find_unit(&self, address: u64) -> Option<gimli::UnitRef<'_, SectionReader>> {
        self.complete_lookup(self.context.find_dwarf_and_unit(address))
    }

    pub fn find_location(&self, address: u64) -> Option<Location<'_>> {
        self.context.find_location(address).ok()?
    }

    /// The number in `entries` of the unit whose code contains `address`.
    pub fn find_unit_number(&self, address: u64) -> Option<u32> {
        let unit = self.find_unit(address)?;
        let split_units = self.split_units.borrow();
        let mut files = std::iter::once(&self.dwarf).chain(&*split_units);
        let dwarf = files.find(|dwarf| std::ptr::eq(&***dwarf, unit.dwarf))?;
        self.entries.load_unit(dwarf, &unit.header, Some(unit.unit))
    }

    /// The first address of the line table's row that holds `address`.
    pub fn find_row_start(&self, address: u64) -> Option<u64> {
        Some(self.context.find_location_range(address, address.checked_add(1)?).ok()?.next()?.0)
    }

    /// The checksum that the unit at `address` has for the source file `path`. Clang writes them in DWARF 5.
    pub fn find_source_md5(&self, address: u64, path: &str) -> Option<[u8; 16]> {
        let unit = self.find_unit(address)?;
        let header =
            unit.line_program.as_ref().map(|program| program.header()).filter(|header| header.file_has_md5())?;
        let format_path = |entry| Some(normalize_path(&self.files, &join_file_path(unit, entry)?.to_string_lossy()));
        let entry = header.file_names().iter().find(|entry| format_path(entry).as_deref() == Some(path))?;
        Some(*entry.md5()).filter(|md5| *md5 != [0; 16])
    }

    pub fn get_read_failure(&self) -> Option<ReadFailure> {
        self.auxiliary_files.borrow().iter().find_map(|file| file.failure.get())
    }

    fn complete_lookup<L: LookupContinuation<Buf = SectionReader>>(&self, mut lookup: LookupResult<L>) -> L::Output {
        loop {
            match lookup {
                LookupResult::Output(output) => return output,
                LookupResult::Load { load, continuation } => {
                    let dwarf = self.load_split_unit(&load).map(Arc::new);
                    self.split_units.borrow_mut().extend(dwarf.clone());
                    lookup = continuation.resume(dwarf)
                }
            }
        }
    }

    fn load_split_unit(&self, load: &SplitDwarfLoad<SectionReader>) -> Option<Dwarf> {
        let package = self.package.get_or_init(|| self.package_paths.iter().find_map(|path| self.load_package(path)));
        if let Some(dwarf) = package.as_ref().and_then(|package| package.find_cu(load.dwo_id, &load.parent).ok()?) {
            return Some(dwarf);
        }
        let file = self.open_auxiliary_file(&join_paths([load.comp_dir.clone(), load.path.clone()])?)?;
        file.preload(&mut { MAX_PRELOADED_DWO_BYTES });
        let elf = file.parse()?;
        let mut dwarf = Dwarf::load(|id| SectionReader::new(&file, &elf, id.dwo_name())).ok()?;
        // A stale file from another build would give wrong names. Type units have no id.
        let mut headers = dwarf.units();
        std::iter::from_fn(|| headers.next().ok()?)
            .find(|header| dwarf.unit(header.clone()).is_ok_and(|unit| unit.dwo_id == Some(load.dwo_id)))?;
        dwarf.make_dwo(&load.parent);
        Some(dwarf)
    }

    fn load_package(&self, path: &Path) -> Option<DwarfPackage<SectionReader>> {
        let file = self.open_auxiliary_file(path)?;
        let elf = file.parse()?;
        let empty = SectionReader::new(&file, &elf, None).ok()?;
        DwarfPackage::load(|id| SectionReader::new(&file, &elf, id.dwo_name()), empty).ok()
    }

    fn open_auxiliary_file(&self, path: &Path) -> Option<ElfFile> {
        ElfFile::open(&self.files, path).ok().inspect(|file| self.auxiliary_files.borrow_mut().push(file.cache.clone()))
    }
}
