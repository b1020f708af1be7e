//! An ELF file on disk, read through a [`FileCache`].

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use object::elf::{ELF_NOTE_GNU, FileHeader64, NT_GNU_BUILD_ID, ProgramHeader64};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::read::{ReadCache, ReadCacheOps};
use object::{LittleEndian, Object, ObjectSection, ReadRef};

use crate::file_cache::FileCache;
use crate::file_system::FileSystem;
use crate::memory_limit::Priority;

pub type CachedElf<'data> = ElfFile64<'data, LittleEndian, &'data ReadCache<Cursor>>;

/// What a large file keeps in memory, in order of priority. Variable locations, types and macros are never needed.
const PRELOADED_SECTIONS: &str = ".eh_frame_hdr .eh_frame .debug_abbrev .debug_aranges .debug_rnglists .debug_ranges \
                                  .debug_line_str .debug_addr .debug_line .debug_str_offsets .debug_info .debug_str .text";

/// Identifies the file that a process has loaded. An inode would not: `cp` keeps it, and overlay mounts report two.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileIdentity {
    BuildId(Box<[u8]>),
    /// For a file without a build id. `modified` counts from 1970.
    Metadata {
        size_bytes: u64,
        modified: Duration,
    },
}

impl FileIdentity {
    /// `build_id` is empty if the file has none.
    pub fn new(build_id: &[u8], size_bytes: u64, modified_nanoseconds: u64) -> Self {
        match build_id {
            [] => Self::Metadata { size_bytes, modified: Duration::from_nanos(modified_nanoseconds) },
            _ => Self::BuildId(build_id.into()),
        }
    }
}

pub struct ElfFile {
    pub cache: Rc<FileCache>,
    ranges: ReadCache<Cursor>,
    pub build_id: Option<Box<[u8]>>,
}

pub struct Cursor {
    cache: Rc<FileCache>,
    position: usize,
}

impl ElfFile {
    /// Reads only the headers. It does not fail for a file of another format.
    pub fn open(files: &FileSystem, path: &Path) -> io::Result<Self> {
        let cache = Rc::new(FileCache::open(files, path)?);
        let ranges = ReadCache::new(Cursor { cache: cache.clone(), position: 0 });
        let mut file = Self { cache, ranges, build_id: None };
        file.build_id = file.read_build_id();
        Ok(file)
    }

    pub fn get_data(&self) -> &ReadCache<Cursor> {
        &self.ranges
    }

    pub fn read_headers(&self) -> Option<(&FileHeader64<LittleEndian>, &[ProgramHeader64<LittleEndian>])> {
        let header = FileHeader64::parse(&self.ranges).ok()?;
        Some((header, header.program_headers(header.endian().ok()?, &self.ranges).ok()?))
    }

    /// Also reads the section headers and the symbols.
    pub fn parse(&self) -> Option<CachedElf<'_>> {
        CachedElf::parse(&self.ranges).ok()
    }

    /// Each distinct range stays in memory.
    pub fn read_range(&self, offset: u64, size_bytes: u64) -> Option<&[u8]> {
        self.ranges.read_bytes_at(offset, size_bytes).ok()
    }

    pub fn has_identity(&self, identity: &FileIdentity) -> bool {
        match identity {
            FileIdentity::BuildId(expected) => self.build_id.as_ref() == Some(expected),
            FileIdentity::Metadata { size_bytes, modified } => {
                *size_bytes == self.cache.length as u64 && self.cache.modified == *modified
            }
        }
    }

    pub fn has_debug_info(&self) -> bool {
        self.parse().is_some_and(|elf| elf.has_debug_symbols())
    }

    /// Reads the symbols, and as much else as `budget_bytes` allows, which it reduces.
    pub fn preload(&self, budget_bytes: &mut usize) {
        let mut preload_range = |offset: usize, size_bytes: usize| {
            let remaining_bytes = budget_bytes.checked_sub(size_bytes)?;
            *budget_bytes = remaining_bytes;
            self.cache.preload(offset..offset.saturating_add(size_bytes));
            Some(())
        };
        if preload_range(0, self.cache.length).is_some() {
            return;
        }
        let Some(elf) = self.parse() else { return };
        for table in [elf.elf_symbol_table(), elf.elf_dynamic_symbol_table()] {
            let _ = elf.section_by_index(table.string_section()).and_then(|section| section.data());
        }
        for name in PRELOADED_SECTIONS.split(' ') {
            let range = elf.section_by_name(name).and_then(|section| section.file_range());
            range.and_then(|(offset, size_bytes)| preload_range(offset as usize, size_bytes as usize));
        }
    }

    fn read_build_id(&self) -> Option<Box<[u8]>> {
        self.read_headers()?.1.iter().find_map(|segment| {
            let mut notes = segment.notes(LittleEndian, &self.ranges).ok()??.map_while(Result::ok);
            let note =
                notes.find(|note| note.name() == ELF_NOTE_GNU && note.n_type(LittleEndian) == NT_GNU_BUILD_ID)?;
            self.cache.set_signature(segment.p_offset(LittleEndian), segment.data(LittleEndian, &self.ranges).ok()?);
            Some(note.desc().into())
        })
    }
}

impl ReadCacheOps for Cursor {
    fn len(&mut self) -> Result<u64, ()> {
        Ok(self.cache.length as u64)
    }

    fn seek(&mut self, position: u64) -> Result<u64, ()> {
        self.position = position as usize;
        Ok(position)
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, ()> {
        let count = buffer.len().min(self.cache.length.saturating_sub(self.position));
        self.read_exact(&mut buffer[..count]).map(|()| count)
    }

    fn read_exact(&mut self, buffer: &mut [u8]) -> Result<(), ()> {
        self.cache.read_exact_at(buffer, self.position, Priority::Symbols).ok_or(())?;
        self.position += buffer.len();
        Ok(())
    }
}
