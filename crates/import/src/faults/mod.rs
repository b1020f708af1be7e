//! Cluster OpenMP's fault profiles, binary and ASCII.

pub mod ascii;
pub mod gmon;
mod modules;

use std::path::{Path, PathBuf};

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{ExecutionContext, Fault, Name, Profile, Region};
use stridescope_symbols::{SiteId, Symbolizer};

pub use self::modules::{Address, resolve_addresses};
use crate::Options;
use crate::input::{Input, InputError};

pub const WHOLE_PROGRAM: &str = "Whole Program";
pub const TOTAL: &str = "Total";

/// The statistics that have a `kind` of their own.
pub const KNOWN_STATISTICS: [(&str, &str); 3] =
    [("Write SEGVs", "write"), ("Fetch SEGVs", "fetch"), ("Wait SEGVs", "wait")];

/// The contents of one file.
#[derive(Default)]
pub struct FaultFile {
    /// Each address once. The rest refer to them by index.
    pub pcs: Vec<u64>,
    pub statistics: Vec<Statistic>,
    pub libraries: Vec<(u64, PathBuf)>,
    pub trace: Vec<TraceRun>,
    /// The text that segvprof.pl prints for gprof's own records.
    pub gprof_text: String,
    pub diagnostics: Vec<ImportDiagnostic>,
    pc_indices: FxHashMap<u64, u32>,
}

pub struct Statistic {
    pub region: Option<String>,
    pub name: String,
    pub process: u32,
    pub counts: Vec<Count>,
}

#[derive(Clone, Copy)]
#[repr(Rust, packed(4))]
pub struct Count {
    pub pc: u32,
    pub count: u64,
}

/// Successive faults of one instruction, each within a page of the one before.
pub struct TraceRun {
    pub process: u32,
    pub kind: char,
    pub pc: u32,
    pub pages: [u64; 2],
    last_page: u64,
}

impl Statistic {
    pub fn get_kind(&self) -> &str {
        KNOWN_STATISTICS
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&self.name))
            .map_or(&self.name, |(_, kind)| kind)
    }
}

/// A `Total` together with the statistics that it sums would count them twice.
pub fn exclude_totals(statistics: &[Statistic]) -> impl Iterator<Item = &Statistic> {
    let parts: FxHashSet<_> =
        statistics.iter().filter(|part| part.name != TOTAL).map(|part| (part.process, &part.region)).collect();
    statistics
        .iter()
        .filter(move |statistic| statistic.name != TOTAL || !parts.contains(&(statistic.process, &statistic.region)))
}

impl FaultFile {
    pub fn read(input: &mut Input, path: &Path) -> (Self, Result<(), InputError>) {
        let mut file = Self::default();
        let result = if gmon::has_signature(input.peek(4)) {
            gmon::read_profile(input, path, &mut file)
        } else {
            ascii::read_profile(input, path, &mut file)
        };
        (file, result)
    }

    #[inline]
    fn intern_pc(&mut self, pc: u64) -> u32 {
        *self.pc_indices.entry(pc).or_insert_with(|| {
            self.pcs.push(pc);
            self.pcs.len() as u32 - 1
        })
    }

    /// Adds the `faults` rows.
    pub fn add_rows(mut self, path: &Path, options: &Options, symbolizer: &mut Symbolizer, profile: &mut Profile) {
        let addresses = resolve_addresses(&mut self, path, options, symbolizer);
        let resolve_site = |address: &Address| {
            address.module.map_or(SiteId::UNKNOWN, |module| symbolizer.resolve_site(module, address.pc))
        };
        let sites: Vec<_> = addresses.iter().map(resolve_site).collect();
        for statistic in exclude_totals(&self.statistics) {
            let kind = Name::from(statistic.get_kind());
            let context = ExecutionContext {
                process: Some(statistic.process),
                thread: None,
                region: statistic.region.as_deref().map(Region::new_user),
            };
            profile.faults.extend(statistic.counts.iter().filter(|count| count.count > 0).map(
                |&Count { pc, count }| Fault {
                    location: symbolizer.get_site(sites[pc as usize]).location.clone(),
                    context: context.clone(),
                    pc: Some(addresses[pc as usize].pc),
                    kind: kind.clone(),
                    count,
                    is_exact: true,
                    ..Fault::default()
                },
            ));
        }
        profile.add_diagnostics(self.diagnostics);
        profile.add_diagnostics((!self.trace.is_empty()).then_some(ImportDiagnostic::PageTraceSkipped));
        profile.add_diagnostics(options.executable.is_none().then_some(ImportDiagnostic::NoExecutable));
    }
}
