//! Merges any number of profiles in bounded memory, with the same result however they are grouped.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::diagnostic::SelectionDiagnostic;
use crate::row::Collection;
use crate::{Diagnostic, Location, Pattern, Profile, Spread};

/// The rows of more runs than this are aggregated over processes.
pub const MAX_SEPARATE_RUNS: usize = 64;

/// Few enough rows to stay in a cache until they are aggregated.
const MIN_PENDING_ROW_COUNT: usize = 1 << 14;

#[derive(Default)]
pub struct Merger {
    merged: Profile,
    live_run_count: usize,
    /// The row count after the last aggregation.
    aggregated_row_count: usize,
    /// Of the ranks' diagnostics so far, which mostly differ only in their counts.
    diagnostic_keys: FxHashSet<Diagnostic>,
}

impl Merger {
    pub fn add_profile(&mut self, mut profile: Profile) {
        profile.spreads.extend(profile.compute_rank_spreads());
        if profile.iter_ranks().next().is_some() {
            profile.diagnostics.retain(|diagnostic| self.diagnostic_keys.insert(diagnostic.to_group_key()));
        }
        self.live_run_count += profile.runs.iter().filter(|run| !run.is_imported).count();
        self.merged.merge(profile);
        let max_row_count = 4 * self.aggregated_row_count + MIN_PENDING_ROW_COUNT;
        if self.live_run_count > MAX_SEPARATE_RUNS && self.merged.count_aggregated_rows() > max_row_count {
            self.aggregate_processes();
        }
    }

    /// The result has no findings yet.
    pub fn finish(mut self) -> Profile {
        if self.live_run_count > MAX_SEPARATE_RUNS {
            self.aggregate_processes();
            let diagnostic = SelectionDiagnostic::ProcessesAggregated { max_run_count: MAX_SEPARATE_RUNS as u64 };
            // It comes last, however the profiles were grouped.
            self.merged.remove_diagnostic(diagnostic.clone());
            self.merged.add_diagnostic(diagnostic);
        } else {
            self.merged.spreads.aggregate_rows();
        }
        self.merged.runs.sort_by_key(|run| run.rank.number);
        self.merged.spreads.sort_by(Spread::compare_by_sum);
        self.merged
    }

    fn aggregate_processes(&mut self) {
        self.merged.set_process(None);
        self.merged.aggregate_rows();
        self.aggregated_row_count = self.merged.count_aggregated_rows();
    }
}

impl Profile {
    /// For a rank of a large job, whose profile is read with thousands like it. Unless `keeps_detail` is set, it also
    /// drops the strides, indices and source text of all lines but those of its own findings.
    pub fn compact_rows(&mut self, keeps_detail: bool) {
        // Most streams access scalars, which no rule reports.
        for stream in &mut self.streams {
            if stream.pattern == Pattern::Uniform && !stream.is_on_gpu() && stream.location.function.is_some() {
                stream.location = Arc::new(Location { line: None, ..Location::clone(&stream.location) });
                stream.address_source = None;
            }
        }
        self.aggregate_rows();
        if keeps_detail {
            return;
        }
        let locations: FxHashSet<&Location> = self.findings.iter().map(|finding| &*finding.location).collect();
        for stream in self.streams.iter_mut().filter(|stream| !locations.contains(&*stream.location)) {
            stream.strides = Vec::new();
            stream.indices = Vec::new();
        }
        let lines: FxHashSet<_> =
            locations.iter().filter_map(|location| location.file.as_deref().zip(location.line)).collect();
        self.sources.retain(|(file, line), _| {
            (line.saturating_sub(1)..=line.saturating_add(1)).any(|neighbor| lines.contains(&(&**file, neighbor)))
        });
    }
}
