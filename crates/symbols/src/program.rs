//! Whether a program will load a preloaded library.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use object::LittleEndian;
use object::elf::{ELFMAG, EM_X86_64};
use object::read::elf::{FileHeader, ProgramHeader};

use crate::elf_file::ElfFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum ProgramKind {
    /// Linked against glibc, or a script, or not readable.
    Ordinary,
    Static,
    /// The loader ignores preloading if this changes the user.
    SetUserId,
    /// For another processor or C library, where preloading ours would print errors or fail.
    Foreign,
}

pub fn detect_program_kind(path: &Path) -> ProgramKind {
    let Ok(file) = ElfFile::open(&crate::FileSystem::Live, path) else { return ProgramKind::Ordinary };
    let Some((header, segments)) = file.read_headers() else {
        return if file.read_range(0, 4) == Some(&ELFMAG) { ProgramKind::Foreign } else { ProgramKind::Ordinary };
    };
    let interpreter = segments.iter().find_map(|segment| segment.interpreter(LittleEndian, file.get_data()).ok()?);
    match interpreter.map(String::from_utf8_lossy) {
        _ if header.e_machine(LittleEndian) != EM_X86_64 => ProgramKind::Foreign,
        None => ProgramKind::Static,
        Some(loader) if loader.contains("ld-musl") => ProgramKind::Foreign,
        Some(_) if path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & 0o6000 != 0) => {
            ProgramKind::SetUserId
        }
        Some(_) => ProgramKind::Ordinary,
    }
}
