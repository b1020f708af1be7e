//! How much of a run the rules analysed, and why a lack of findings may prove nothing.

use rustc_hash::FxHashSet;

use crate::diagnostic::Scope;
use crate::savings::WallScale;
use crate::{Diagnostic, Location, Profile, Run, Time};

/// With this many timer samples, a line that takes half of the time gets the 3 that a finding needs in 95% of runs.
const MIN_SAMPLES: u64 = 10;

/// With more CPU time than this for each run, a lack of samples is not explained by a short run.
const SHORT_RUN_SECONDS: f64 = 0.25;

/// The device rules need no timer samples, so a run with device rows and less CPU time than this does not lack them.
const SHORT_DEVICE_RUN_SECONDS: f64 = 1.0;

/// The loader and `exit` take up to this long in each process, and run none of the program's loops.
const START_UP_SECONDS: f64 = 0.05;

/// The CPU time of the live runs, by how far it was analysed.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Coverage {
    pub cpu_seconds: f64,
    /// Reported by the kernel, and seen neither by a timer sample nor by `--exact`.
    pub unsampled_seconds: f64,
    /// In code without a module, whose accesses are not measured.
    pub generated_code_seconds: f64,
    /// On lines with no recorded access, outside page faults and the MPI and OpenMP runtimes.
    pub timed_only_seconds: f64,
    /// Whether a diagnostic says that accesses were not measured. Without one, a line with no recorded access works
    /// in registers or in the kernel, or is too cold for a burst.
    pub has_unmeasured_accesses: bool,
    /// `None` if the whole run was measured.
    pub scope: Option<Scope>,
    /// The first reason why a run or an input is incomplete.
    pub early_end: Option<Gap>,
    is_unmeasured: bool,
    is_short_device_run: bool,
    /// The timer samples, if the run is too short to be analysed by them.
    short_run_samples: Option<u64>,
}

/// Why findings can be missing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gap {
    Unmeasured,
    Killed { signal: i32 },
    Checkpoint,
    CorruptInput,
    Failed { exit_code: i32 },
    ShortRun { samples: u64, min_samples: u64 },
    LowCoverage { fraction: f64, min_fraction: f64 },
}

/// What was true of a profile before `--file` and `--function` removed rows.
#[derive(Clone, Debug, PartialEq)]
pub struct Unfiltered {
    pub finding_count: usize,
    /// Those of `call_times` that the filter keeps.
    pub selected_functions: Vec<std::sync::Arc<Location>>,
    pub(crate) coverage: Coverage,
    pub(crate) wall_scale: WallScale,
}

impl Profile {
    /// Of the whole run, even after a filter.
    pub fn compute_coverage(&self) -> Coverage {
        if let Some(unfiltered) = &self.unfiltered {
            return unfiltered.coverage.clone();
        }
        let iter_early_ends = || self.runs.iter().filter_map(Run::get_early_end);
        let mut coverage = Coverage {
            early_end: iter_early_ends()
                .find(|gap| !matches!(gap, Gap::Failed { .. }))
                .or_else(|| iter_early_ends().next()),
            ..Coverage::default()
        };
        let live_runs: Vec<_> = self.runs.iter().filter(|run| !run.is_imported).collect();
        if live_runs.is_empty() {
            return coverage;
        }
        let is_exact = live_runs.iter().all(|run| run.is_exact);
        self.classify_time(is_exact, &mut coverage);
        if is_exact && !self.streams.is_empty() {
            let process_count: f64 = live_runs.iter().map(|run| f64::from(run.processes)).sum();
            coverage.unsampled_seconds = (coverage.unsampled_seconds - START_UP_SECONDS * process_count).max(0.0);
        }
        coverage.has_unmeasured_accesses = self.diagnostics.iter().any(Diagnostic::implies_unmeasured_accesses);
        coverage.scope = self.diagnostics.iter().filter_map(Diagnostic::get_scope).min();

        let has_device_rows = !self.transfers.is_empty()
            || !self.mappings.is_empty()
            || !self.kernels.is_empty()
            || self.iter_warp_streams().next().is_some();
        let seconds_per_run = coverage.cpu_seconds / live_runs.len() as f64;
        let samples = self.time.iter().fold(0u64, |sum, row| sum.saturating_add(row.samples));
        coverage.is_unmeasured =
            self.is_unmeasured() || self.time.is_empty() && self.streams.is_empty() && !has_device_rows;
        coverage.is_short_device_run = has_device_rows && seconds_per_run < SHORT_DEVICE_RUN_SECONDS;
        coverage.short_run_samples =
            (!is_exact && samples < MIN_SAMPLES && seconds_per_run < SHORT_RUN_SECONDS).then_some(samples);
        coverage
    }

    fn classify_time(&self, is_exact: bool, coverage: &mut Coverage) {
        let traced_lines: FxHashSet<&Location> =
            self.streams.iter().map(|row| &*row.location).chain(self.lanes.iter().map(|row| &*row.location)).collect();
        let counted_threads: FxHashSet<_> = (self.streams.iter().filter(|stream| is_exact && stream.is_exact))
            .filter_map(|stream| Some((stream.context.process, stream.context.thread?)))
            .collect();
        let is_counted = |row: &Time| {
            row.context.thread.is_some_and(|thread| counted_threads.contains(&(row.context.process, thread)))
        };
        for row in &self.time {
            coverage.cpu_seconds += row.cpu_seconds;
            if row.samples == 0 {
                coverage.unsampled_seconds += if is_counted(row) { 0.0 } else { row.cpu_seconds };
            } else if row.location.module.is_none() && row.location.is_nameless() {
                coverage.generated_code_seconds += row.cpu_seconds;
            } else if !row.is_fault && row.runtime.is_none() && !traced_lines.contains(&*row.location) {
                coverage.timed_only_seconds += row.cpu_seconds;
            }
        }
    }
}

impl Run {
    /// `None` for a run that exited with 0, and for an input that was read completely.
    pub fn get_early_end(&self) -> Option<Gap> {
        match (self.exit_code, self.signal) {
            _ if self.is_imported => self.is_partial.then_some(Gap::CorruptInput),
            (_, Some(signal)) => Some(Gap::Killed { signal }),
            (None, None) => Some(Gap::Checkpoint),
            (Some(0), None) => self.is_partial.then_some(Gap::Checkpoint),
            (Some(exit_code), None) => Some(Gap::Failed { exit_code }),
        }
    }
}

impl Coverage {
    pub const DEFAULT_MIN_FRACTION: f64 = 0.7;

    /// `None` without CPU time, as for an import or a GPU's accesses.
    pub fn get_analysed_fraction(&self) -> Option<f64> {
        let timed_only_seconds = if self.has_unmeasured_accesses { self.timed_only_seconds } else { 0.0 };
        let missing_seconds = self.unsampled_seconds + self.generated_code_seconds + timed_only_seconds;
        (self.cpu_seconds > 0.0).then(|| (1.0 - missing_seconds / self.cpu_seconds).clamp(0.0, 1.0))
    }

    /// Why too little of the CPU time was analysed. With a `min_fraction` of 0, anything measured is enough.
    pub fn find_measurement_gap(&self, min_fraction: f64) -> Option<Gap> {
        if self.is_unmeasured {
            return Some(Gap::Unmeasured);
        }
        if min_fraction <= 0.0 || self.is_short_device_run {
            return None;
        }
        let low_fraction = self.get_analysed_fraction().filter(|&fraction| fraction < min_fraction);
        (self.short_run_samples.map(|samples| Gap::ShortRun { samples, min_samples: MIN_SAMPLES }))
            .or(low_fraction.map(|fraction| Gap::LowCoverage { fraction, min_fraction }))
    }

    /// `None` if a lack of findings is conclusive under default settings.
    pub fn find_gap(&self) -> Option<Gap> {
        self.early_end.or_else(|| self.find_measurement_gap(Self::DEFAULT_MIN_FRACTION))
    }
}

impl Gap {
    /// The value of `status` in reports.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Unmeasured => "unmeasured",
            Self::Killed { .. } => "killed",
            Self::Checkpoint => "checkpoint",
            Self::CorruptInput => "corrupt_input",
            Self::Failed { .. } => "failed",
            Self::ShortRun { .. } => "short_run",
            Self::LowCoverage { .. } => "low_coverage",
        }
    }
}
