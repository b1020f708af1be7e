//! Joins the parts of the paths in debug information.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use addr2line::gimli::{self, Reader};

use crate::section_reader::SectionReader;

/// The path of an entry in the line table of `unit`, as addr2line joins it.
pub fn join_file_path(unit: gimli::UnitRef<SectionReader>, entry: &gimli::FileEntry<SectionReader>) -> Option<PathBuf> {
    let directory = entry.directory(unit.line_program.as_ref()?.header()).filter(|_| entry.directory_index() != 0);
    let directory = directory.and_then(|value| unit.attr_string(value).ok());
    join_paths([unit.comp_dir.clone(), directory, unit.attr_string(entry.path_name()).ok()])
}

pub fn join_paths<const N: usize>(parts: [Option<SectionReader>; N]) -> Option<PathBuf> {
    parts.iter().flatten().map(|part| Some(PathBuf::from(OsStr::from_bytes(&part.to_slice().ok()?)))).collect()
}
