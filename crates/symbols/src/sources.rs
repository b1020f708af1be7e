//! Copies the source lines that rows refer to, and their neighbours, into the profile.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use md5::{Digest, Md5};
use stridescope_profile::diagnostic::SymbolDiagnostic;
use stridescope_profile::{Name, Profile, is_fortran_file};

use crate::dwarf::Language;
use crate::file_cache::FileCache;
use crate::file_system::FileSystem;
use crate::memory_limit::Priority;

/// Larger files are generated tables, or not source at all.
const MAX_FILE_BYTES: usize = 64 << 20;
const MAX_LINE_CHARS: usize = 500;

/// Enough to show the loops around a line.
pub const CONTEXT_LINES: u32 = 8;

/// A trace can name any file, and profiles are shared. So only source code is copied.
const EXTENSIONS: &str = "c h i cc cp cpp cxx c++ cppm hh hpp hxx h++ ii ipp inl inc tcc tpp txx def cu cuh hip cl \
                          ispc isph f for ftn fpp f77 f90 f95 f03 f08 cuf rs go zig d s asm y l pyx";

/// Identifies the version of a source file that a module was compiled from.
#[derive(Clone, Copy)]
pub struct SourceBuild {
    pub md5: Option<[u8; 16]>,
    /// The modification time of the module, since 1970.
    pub linked_at: Duration,
}

/// Keeps each file as it was first read, so that edits during a run do not matter.
#[derive(Default)]
pub struct Sources {
    files: FileSystem,
    by_path: BTreeMap<Name, Option<SourceFile>>,
}

struct SourceFile {
    text: String,
    md5: [u8; 16],
    modified: Duration,
}

impl Sources {
    pub fn new(files: FileSystem) -> Self {
        Self { files, by_path: BTreeMap::new() }
    }

    /// Compares the source files with the modification times of the rows' modules.
    pub fn add_to(&mut self, profile: &mut Profile) {
        self.add_verified(profile, &[]);
    }

    /// Leaves out the files whose checksum differs from that in `builds`, and flags those that are newer than their module.
    pub fn add_verified(&mut self, profile: &mut Profile, builds: &[(Name, SourceBuild)]) {
        let mut referenced = BTreeMap::<&Name, (BTreeSet<u32>, BTreeSet<&Name>)>::new();
        for location in profile.iter_locations().chain(profile.iter_mentioned_locations()) {
            if let Some((path, line)) = location.file.as_ref().zip(location.line) {
                let (numbers, modules) = referenced.entry(path).or_default();
                numbers.insert(line);
                modules.extend(location.module.as_ref().map(|module| &module.path));
            }
        }
        let mut builds_by_path = BTreeMap::<&Name, Vec<SourceBuild>>::new();
        builds.iter().for_each(|(path, build)| builds_by_path.entry(path).or_default().push(*build));
        let mut copied_lines = BTreeMap::new();
        let mut mismatched = Vec::new();
        let mut newer = Vec::new();
        for (path, (numbers, modules)) in referenced {
            let Some(file) = self.by_path.entry(path.clone()).or_insert_with(|| SourceFile::read(&self.files, path))
            else {
                continue;
            };
            let builds = builds_by_path.remove(path).unwrap_or_else(|| {
                let times = modules
                    .iter()
                    .filter_map(|module| Some(self.files.open_file(Path::new(&***module)).ok()?.1.modified));
                times.map(|linked_at| SourceBuild { md5: None, linked_at }).collect()
            });
            if builds.iter().any(|build| build.md5.is_some_and(|md5| md5 != file.md5)) {
                mismatched.push(path.to_string());
                continue;
            }
            // A checkout or a copy changes the time too, so the text is kept.
            if builds.iter().any(|build| build.md5.is_none() && file.modified > build.linked_at) {
                newer.push(path.to_string());
            }
            let lines: Vec<_> = file.text.trim_start_matches('\u{feff}').lines().collect();
            let around = |number: u32| number.saturating_sub(CONTEXT_LINES)..=number.saturating_add(CONTEXT_LINES);
            for number in numbers.into_iter().flat_map(around).collect::<BTreeSet<_>>() {
                if let Some(line) = lines.get((number as usize).wrapping_sub(1)) {
                    copied_lines.insert((path.clone(), number), line.chars().take(MAX_LINE_CHARS).collect());
                }
            }
        }
        if !mismatched.is_empty() {
            profile.add_diagnostic(SymbolDiagnostic::SourceChecksumMismatch { paths: mismatched });
        }
        if !newer.is_empty() {
            profile.add_diagnostic(SymbolDiagnostic::SourceNewerThanBuild { paths: newer });
        }
        profile.sources = copied_lines;
    }
}

impl SourceFile {
    fn read(files: &FileSystem, path: &str) -> Option<Self> {
        let (bytes, modified) = read_source_bytes(files, path.as_ref())?;
        Some(Self { text: String::from_utf8_lossy(&bytes).into_owned(), md5: Md5::digest(&bytes).into(), modified })
    }
}

pub fn read_source(files: &FileSystem, path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&read_source_bytes(files, path.as_ref())?.0).into_owned())
}

/// `None` if the file cannot be read, or if its checksum differs from that in `build`.
pub fn read_built_source(files: &FileSystem, path: &str, build: SourceBuild) -> Option<String> {
    let file = SourceFile::read(files, path)?;
    build.md5.is_none_or(|md5| md5 == file.md5).then_some(file.text)
}

pub fn detect_language(path: &str) -> Language {
    match path.ends_with(".rs") {
        true => Language::Rust,
        _ if is_fortran_file(path) => Language::Fortran,
        _ => Language::C,
    }
}

/// The content and the modification time.
fn read_source_bytes(files: &FileSystem, path: &Path) -> Option<(Vec<u8>, Duration)> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    EXTENSIONS.split(' ').find(|known| *known == extension)?;
    let file = FileCache::open(files, path).ok().filter(|file| file.length <= MAX_FILE_BYTES)?;
    let mut bytes = vec![0; file.length];
    file.read_exact_at(&mut bytes, 0, Priority::Recording)?;
    Some((bytes, file.modified))
}
