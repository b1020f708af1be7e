//! The functions or the globals of a module, by address.

use std::ops::Range;

use object::read::elf::Sym;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol, StringTable, SymbolKind};

use crate::elf_file::CachedElf;

pub struct SymbolTable {
    /// Sorted and not overlapping: the addresses, and where the name is in `names`.
    symbols: Vec<(Range<u64>, Range<u32>)>,
    names: String,
}

impl SymbolTable {
    pub fn new(files: &[CachedElf], kind: SymbolKind) -> Self {
        let mut found = Vec::new();
        for elf in files {
            for (symbols, table) in
                [(elf.symbols(), elf.elf_symbol_table()), (elf.dynamic_symbols(), elf.elf_dynamic_symbol_table())]
            {
                // `ObjectSymbol::name` would read and cache each name separately.
                let Ok(names) = elf.section_by_index(table.string_section()).and_then(|section| section.data()) else {
                    continue;
                };
                let names: StringTable = StringTable::new(names);
                let defined =
                    symbols.filter(|symbol| symbol.kind() == kind && symbol.size() > 0 && !symbol.is_undefined());
                found.extend(defined.filter_map(|symbol| {
                    let name = str::from_utf8(symbol.elf_symbol().name(LittleEndian, names).ok()?).ok()?;
                    Some((symbol.address(), symbol.size(), name))
                }));
            }
        }
        // Of several names for one address, the simplest is the one that users know.
        found.sort_unstable_by_key(|&(address, _, name)| (address, name.starts_with('_'), name.len(), name));
        let mut table = Self { symbols: Vec::with_capacity(found.len()), names: String::new() };
        for (address, size, name) in found {
            if table.symbols.last().is_none_or(|(previous, _)| previous.end <= address) {
                let start = table.names.len() as u32;
                table.names.push_str(name.split('@').next().unwrap_or(name));
                table.symbols.push((address..address.saturating_add(size), start..table.names.len() as u32));
            }
        }
        table
    }

    pub fn contains(&self, name: &str) -> bool {
        self.symbols.iter().any(|(_, range)| self.names.get(range.start as usize..range.end as usize) == Some(name))
    }

    /// The symbol at an address and its extent, or else the gap between symbols.
    pub fn find_symbol(&self, address: u64) -> (Option<&str>, Range<u64>) {
        let next = self.symbols.partition_point(|(range, _)| range.start <= address);
        match next.checked_sub(1).map(|index| &self.symbols[index]) {
            Some((range, name)) if address < range.end => {
                (self.names.get(name.start as usize..name.end as usize), range.clone())
            }
            previous => {
                let end = self.symbols.get(next).map_or(u64::MAX, |(range, _)| range.start);
                (None, previous.map_or(0, |(range, _)| range.end)..end)
            }
        }
    }
}
