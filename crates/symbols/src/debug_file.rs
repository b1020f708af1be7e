//! Finds separate debug information, in the directories that gdb searches.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::Object;

use crate::elf_file::{CachedElf, ElfFile};
use crate::file_cache::FileCache;

const DEBUG_ROOT: &str = "/usr/lib/debug";

/// The debug file that matches the build of `elf`. A stale one would give wrong lines.
pub fn find_debug_file(FileCache { files, path, .. }: &FileCache, elf: &CachedElf) -> Option<ElfFile> {
    let build_id = elf.build_id().ok().flatten();
    let link = elf.gnu_debuglink().ok().flatten();
    let directory = path.parent()?;
    let linked = link.into_iter().flat_map(|(name, _)| {
        let under_root = Path::new(DEBUG_ROOT).join(directory.strip_prefix("/").unwrap_or(directory));
        [directory.to_owned(), directory.join(".debug"), under_root]
            .map(|directory| directory.join(OsStr::from_bytes(name)))
    });
    build_id.and_then(get_build_id_path).into_iter().chain(linked).filter(|candidate| candidate != path).find_map(
        |candidate| {
            let file = ElfFile::open(files, &candidate).ok()?;
            let matches = match build_id {
                Some(_) => file.parse()?.build_id().ok()? == build_id,
                None => files.compute_crc32(&candidate) == link.map(|(_, checksum)| checksum),
            };
            matches.then_some(file)
        },
    )
}

/// The file into which `dwz` moved what several debug files share.
pub fn find_supplement(FileCache { files, path, .. }: &FileCache, elf: &CachedElf) -> Option<ElfFile> {
    let (name, build_id) = elf.gnu_debugaltlink().ok()??;
    [Some(path.parent()?.join(OsStr::from_bytes(name))), get_build_id_path(build_id)]
        .into_iter()
        .flatten()
        .filter_map(|path| ElfFile::open(files, &path).ok())
        .find(|file| file.parse().is_some_and(|elf| elf.build_id() == Ok(Some(build_id))))
}

fn get_build_id_path(build_id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = build_id.split_first()?;
    let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
    Some(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{rest}.debug").into())
}
