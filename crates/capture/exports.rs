//! Hides most of the agent's exported functions from `dlsym`, while calls still bind to them.
//!
//! MPI libraries patch the code of the `munmap` that `dlsym` returns, to see the one that `free` calls inside libc.
//! Programs also ask `dlsym` whether a tool's library is loaded. The loader binds a reference to a symbol whose
//! version is hidden, but never returns one from `dlsym`. rustc passes a version script of its own, and GNU ld
//! accepts only one, so the versions are written after linking.

use std::error::Error;

use object::LittleEndian as Endian;
use object::read::elf::{ElfFile64, SectionHeader, Sym};

/// libc has each in this one version, which every reference names.
const LIBC_VERSION: &[u8] = b"GLIBC_2.2.5";
const LIBC_FUNCTIONS: [&str; 14] = [
    "mmap",
    "mmap64",
    "mremap",
    "munmap",
    "mprotect",
    "prctl",
    "syscall",
    "getenv",
    "_exit",
    "execve",
    "system",
    "popen",
    "mlockall",
    "dl_iterate_phdr",
];

/// These libraries have no versions. A reference without one binds to the first version of a file.
const TOOL_PREFIXES: [&str; 5] = ["cali_", "_ZN4cali", "Tau_", "PAPI_", "likwid_"];
const FIRST_VERSION: u16 = 2;

const HIDDEN: u16 = 0x8000;

pub fn hide_from_dlsym(library: &mut [u8]) -> Result<(), Box<dyn Error>> {
    let elf = ElfFile64::<Endian>::parse(&*library)?;
    let sections = elf.elf_section_table();
    let symbols = elf.elf_dynamic_symbol_table();
    let table = sections.iter().find(|section| section.sh_type(Endian) == object::elf::SHT_GNU_VERSYM);
    let table_offset = table.ok_or("the agent has no symbol versions")?.sh_offset(Endian) as usize;
    let get_offset = |index: usize| table_offset + 2 * index;
    let versions = sections.versions(Endian, &*library)?.ok_or("the agent has no symbol versions")?;

    // The loader finds a version by its index, among those that a file needs as well as those that it defines.
    let mut libc_version = None;
    for (index, symbol) in symbols.enumerate() {
        let version = versions.version(versions.version_index(Endian, index).index())?;
        if symbols.symbol_name(Endian, symbol)? == b"abort" && version.is_some_and(|it| it.name() == LIBC_VERSION) {
            libc_version = Some(u16::from_le_bytes(library[get_offset(index.0)..][..2].try_into()?));
        }
    }
    let libc_version = libc_version.ok_or("the agent does not need GLIBC_2.2.5")?;

    let mut changes = Vec::new();
    for (index, symbol) in symbols.enumerate().filter(|(_, symbol)| !symbol.is_undefined(Endian)) {
        let name = str::from_utf8(symbols.symbol_name(Endian, symbol)?)?;
        if LIBC_FUNCTIONS.contains(&name) {
            changes.push((get_offset(index.0), libc_version));
        } else if TOOL_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            changes.push((get_offset(index.0), FIRST_VERSION));
        }
    }
    for (offset, version) in changes {
        library[offset..][..2].copy_from_slice(&(version | HIDDEN).to_le_bytes());
    }
    Ok(())
}
