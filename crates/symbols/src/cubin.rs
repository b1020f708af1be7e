//! The source lines of a GPU's code.
//!
//! A cubin is an ELF file with a section for each kernel, all at address 0. Only the relocation of a sequence's first
//! address identifies its kernel. There is no `.debug_info`: NVIDIA's own opcode in the line program records
//! inlining, with the number of the row that made the call.

use addr2line::gimli::{DebugLine, DebugLineOffset, EndianSlice, LineInstruction, LineRow, LittleEndian, Reader};
use object::read::elf::Rela;
use object::{Object, ObjectSection, ObjectSymbol, SymbolIndex};
use rustc_hash::FxHashMap;
use stridescope_profile::Name;

use crate::Elf;
use crate::file_system::FileSystem;
use crate::names::normalize_path;

const INLINED_AT: u8 = 0x90;

#[derive(Default)]
pub struct Cubin {
    /// By the kernel's name in the file.
    kernels: FxHashMap<String, Vec<Sequence>>,
}

struct Sequence {
    rows: Vec<Row>,
    end: u32,
}

struct Row {
    offset: u32,
    file: Option<Name>,
    line: u32,
    /// The row of the call, counted from 1, or 0.
    caller: usize,
}

impl Cubin {
    /// Code whose line table cannot be parsed has no lines.
    pub fn parse(file_system: &FileSystem, bytes: &[u8]) -> Self {
        let mut cubin = Self::default();
        cubin.read_line_table(file_system, bytes);
        cubin
    }

    /// The file and line of an instruction, then those of the calls that it was inlined through.
    pub fn find_lines(&self, kernel: &str, offset: u64) -> Vec<(Name, u32)> {
        let contains_offset = |sequence: &&Sequence| {
            sequence.rows.first().is_some_and(|row| (row.offset.into()..sequence.end.into()).contains(&offset))
        };
        let Some(Sequence { rows, .. }) =
            self.kernels.get(kernel).and_then(|sequences| sequences.iter().find(contains_offset))
        else {
            return Vec::new();
        };
        let innermost = rows.iter().rposition(|row| u64::from(row.offset) <= offset);
        let chain = std::iter::successors(innermost, |&index| {
            rows[index].caller.checked_sub(1).filter(|&caller| caller < index)
        });
        chain
            .filter_map(|index| rows[index].file.clone().zip(Some(rows[index].line).filter(|&line| line > 0)))
            .collect()
    }

    fn read_line_table(&mut self, file_system: &FileSystem, bytes: &[u8]) -> Option<()> {
        let elf = Elf::parse(bytes).ok()?;
        let lines = relocate_line_table(&elf)?;
        let section = DebugLine::new(&lines, LittleEndian);
        let mut start = 0;
        while start < lines.len() {
            let mut program = section.program(DebugLineOffset(start), 8, None, None).ok()?;
            let header = program.header().clone();
            start += usize::from(header.format().initial_length_size()) + header.unit_length();
            let decode_string = |value: addr2line::gimli::AttributeValue<EndianSlice<'_, LittleEndian>>| match value {
                addr2line::gimli::AttributeValue::String(decode_string) => {
                    Some(decode_string.to_string_lossy().into_owned())
                }
                _ => None,
            };
            let build_path = |index| {
                let file = header.file(index)?;
                let directory =
                    std::path::PathBuf::from(file.directory(&header).and_then(decode_string).unwrap_or_default());
                Some(Name::from(normalize_path(
                    file_system,
                    &directory.join(decode_string(file.path_name())?).to_string_lossy(),
                )))
            };
            let mut instructions = header.instructions();
            let mut row = LineRow::new(&header);
            let mut files = FxHashMap::default();
            let mut rows = Vec::new();
            let mut caller = 0;
            while let Some(instruction) = instructions.next_instruction(&header).ok()? {
                if let LineInstruction::UnknownExtended(opcode, mut operands) = instruction {
                    caller = if opcode.0 == INLINED_AT { operands.read_uleb128().ok()? as usize } else { caller };
                } else if row.execute(instruction, &mut program).ok()? {
                    let section = (row.address() >> 32) as usize;
                    let offset = row.address() as u32;
                    if row.end_sequence() {
                        let name =
                            elf.section_by_index(object::SectionIndex(section)).and_then(|section| section.name());
                        let kernel = name.unwrap_or_default().trim_start_matches(".text.").to_owned();
                        self.kernels
                            .entry(kernel)
                            .or_default()
                            .push(Sequence { rows: std::mem::take(&mut rows), end: offset });
                        caller = 0;
                    } else {
                        let file =
                            files.entry(row.file_index()).or_insert_with(|| build_path(row.file_index())).clone();
                        rows.push(Row { offset, file, line: row.line().map_or(0, |line| line.get() as u32), caller });
                    }
                    row.reset(&header);
                }
            }
        }
        Some(())
    }
}

/// `.debug_line`, with the number of its section in the high half of each address.
fn relocate_line_table(elf: &Elf) -> Option<Vec<u8>> {
    let mut lines = elf.section_by_name(".debug_line")?.data().ok()?.to_vec();
    let endian = object::LittleEndian;
    let data = |name| elf.section_by_name(name).and_then(|section| section.data().ok()).unwrap_or_default();
    let with_addends =
        object::slice_from_all_bytes::<object::elf::Rela64<_>>(data(".rela.debug_line")).unwrap_or_default();
    let without_addends =
        object::slice_from_all_bytes::<object::elf::Rel64<_>>(data(".rel.debug_line")).unwrap_or_default();
    for relocation in with_addends.iter().copied().chain(without_addends.iter().map(|&relocation| relocation.into())) {
        let symbol = elf.symbol_by_index(SymbolIndex(relocation.r_sym(endian, false) as usize)).ok()?;
        let location = lines.get_mut(relocation.r_offset(endian) as usize..)?.first_chunk_mut()?;
        let offset = u64::from_le_bytes(*location)
            .wrapping_add(symbol.address())
            .wrapping_add_signed(relocation.r_addend(endian));
        *location = ((symbol.section_index().map_or(0, |index| index.0) as u64) << 32 | offset & u64::from(u32::MAX))
            .to_le_bytes();
    }
    Some(lines)
}
