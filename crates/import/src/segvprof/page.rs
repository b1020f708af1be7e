//! The counts as a profile, for the HTML page.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{ExecutionContext, Fault, Location, Module, Name, Profile, Region};
use stridescope_symbols::Sources;

use super::{Report, View};
use crate::faults::exclude_totals;

/// With more counts than this, a page with rows for each process would be too large to open.
const MAX_COUNTS_BY_PROCESS: usize = 1 << 19;

impl Report {
    pub fn build_profile(&self, view: &View) -> Profile {
        let mut profile = Profile { diagnostics: self.diagnostics.clone(), ..Profile::default() };
        let mut rows = Vec::new();
        let mut row_indices = FxHashMap::default();
        let row_by_site = self.sites.iter().map(|site| {
            let file = site.frame.file.clone();
            let line = site.frame.line;
            let function = site.frame.function.clone();
            let location = Location { file, line, function, module: site.module.as_deref().map(Module::from) };
            *row_indices.entry((location, view.is_by_pc.then_some(site.offset))).or_insert_with_key(|(location, pc)| {
                rows.push((Arc::new(location.clone()), *pc));
                rows.len() - 1
            })
        });
        let row_by_site: Vec<_> = row_by_site.collect();
        let has_processes =
            self.statistics.iter().map(|statistic| statistic.counts.len()).sum::<usize>() <= MAX_COUNTS_BY_PROCESS;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for statistic in exclude_totals(&self.statistics) {
            let process = has_processes.then_some(statistic.process);
            groups.entry((statistic.region.as_deref(), statistic.get_kind(), process)).or_default().push(statistic);
        }
        let mut sums = vec![0u64; rows.len()];
        let mut used_rows = Vec::new();
        for ((region, kind, process), statistics) in groups {
            for count in statistics.iter().flat_map(|statistic| &statistic.counts).filter(|count| count.count > 0) {
                let row = row_by_site[count.pc as usize];
                used_rows.extend((sums[row] == 0).then_some(row));
                sums[row] = sums[row].saturating_add(count.count);
            }
            let kind = Name::from(kind);
            let context = ExecutionContext { process, thread: None, region: region.map(Region::new_user) };
            profile.faults.extend(used_rows.drain(..).map(|row| {
                let (location, pc) = rows[row].clone();
                let count = std::mem::take(&mut sums[row]);
                Fault {
                    location,
                    context: context.clone(),
                    pc,
                    kind: kind.clone(),
                    count,
                    is_exact: true,
                    ..Fault::default()
                }
            }));
        }
        if !has_processes {
            profile.add_diagnostic(ImportDiagnostic::PageWithoutProcesses);
        }
        Sources::default().add_to(&mut profile);
        profile
    }
}
