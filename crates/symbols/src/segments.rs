//! Where a module's file lies in memory.

use std::ops::Range;

use object::LittleEndian;
use object::elf::{EM_X86_64, ET_DYN, PF_X, PT_LOAD, ProgramHeader64};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::elf_file::ElfFile;

pub struct Segments {
    pub is_x86: bool,
    pub is_position_independent: bool,
    /// From the page of its first address to its last.
    pub extent: Range<u64>,
    /// The addresses of each executable segment, and its offset in the file.
    code: Vec<(Range<u64>, u64)>,
    /// Likewise for every segment.
    loaded: Vec<(Range<u64>, u64)>,
}

impl Segments {
    pub(crate) fn new(file: &ElfFile) -> Option<Self> {
        let (header, segments) = file.read_headers()?;
        let loaded = || segments.iter().filter(|segment| segment.p_type(LittleEndian) == PT_LOAD);
        let locate_in_file = |segment: &ProgramHeader64<LittleEndian>| {
            let (offset, size_bytes) = segment.file_range(LittleEndian);
            let address = segment.p_vaddr(LittleEndian);
            let is_in_file = offset.checked_add(size_bytes)? <= file.cache.length as u64;
            is_in_file.then(|| (address..address.saturating_add(size_bytes), offset))
        };
        let code = loaded().filter(|segment| segment.p_flags(LittleEndian).contains(PF_X)).filter_map(locate_in_file);
        let start = loaded().map(|segment| segment.p_vaddr(LittleEndian) & !0xfff).min();
        let end =
            loaded().map(|segment| segment.p_vaddr(LittleEndian).saturating_add(segment.p_memsz(LittleEndian))).max();
        Some(Self {
            is_x86: header.e_machine(LittleEndian) == EM_X86_64,
            is_position_independent: header.e_type(LittleEndian) == ET_DYN,
            extent: start.unwrap_or(0)..end.unwrap_or(0),
            code: code.collect(),
            loaded: loaded().filter_map(locate_in_file).collect(),
        })
    }

    pub fn list_code_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.code.iter().map(|(range, _)| range.clone())
    }

    /// The file offset of the code at `address`, and the offsets of its segment.
    pub(crate) fn find_file_offset(&self, address: u64) -> Option<(u64, Range<u64>)> {
        find_in_segments(&self.code, address)
    }

    /// Like [`Self::find_file_offset`], for initialized data too.
    pub(crate) fn find_data_offset(&self, address: u64) -> Option<(u64, Range<u64>)> {
        find_in_segments(&self.loaded, address)
    }
}

fn find_in_segments(segments: &[(Range<u64>, u64)], address: u64) -> Option<(u64, Range<u64>)> {
    let (range, offset) = segments.iter().find(|(range, _)| range.contains(&address))?;
    Some((offset + (address - range.start), *offset..offset + (range.end - range.start)))
}
