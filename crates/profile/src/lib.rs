//! The profile: what every source produces, and all that rules and reports read.
//!
//! Rows are separate by process, thread and instruction. Each module of [`tables`] declares one table and its views.
//! To add a table, write such a module and add a line to `declare_tables!` below.

mod aggregate;
pub mod codec;
mod coverage;
pub mod diagnostic;
pub mod diff;
mod entity;
pub mod faults;
mod filter;
mod finding;
mod gpu;
mod merger;
mod metric;
mod named_enum;
mod rank_list;
mod rank_spreads;
mod ranks;
mod row;
mod savings;
pub mod tables;
mod teams;
pub mod units;
pub mod view;

use std::sync::Arc;

pub use codec::remap_path;
pub use coverage::{Coverage, Gap, Unfiltered};
pub use diagnostic::Diagnostic;
pub use entity::*;
pub use finding::{Cause, Evidence, Figure, Finding, Resource, RuleDescription, RuleId, Severity, sum_seconds};
pub use gpu::{Cost, WarpCosts};
pub use merger::{MAX_SEPARATE_RUNS, Merger};
pub use metric::{Basis, LineAmounts, Measurement, Metric, Unit};
pub use named_enum::NamedEnum;
pub use rank_list::{RankList, RankRange};
pub use ranks::Shard;
pub use savings::{Savings, SavingsModel};
/// For `named_enum!` in crates that do not depend on it.
#[doc(hidden)]
pub use serde;
pub use tables::*;
pub use teams::ImbalancedTeam;

/// Text that many rows share.
pub type Name = Arc<str>;

/// The size of a cache line on every machine that can be profiled live.
pub const LINE_BYTES: u64 = 64;

/// What a GPU fetches from global memory at a time.
pub const SECTOR_BYTES: u64 = 32;

// Reports show the tables in this order.
row::declare_tables! {
    /// One for each recording that was merged into it.
    runs: Vec<Run>,
    time: Vec<Time>,
    call_times: Vec<CallTime>,
    loops: Vec<LoopActivity>,
    streams: Vec<AccessStream>,
    faults: Vec<Fault>,
    sharing: Vec<Sharing>,
    objects: Vec<Object>,
    transfers: Vec<Transfer>,
    mappings: Vec<Mapping>,
    kernels: Vec<Kernel>,
    mirror_clauses: Vec<MirrorClause>,
    lanes: Vec<Lanes>,
    counters: Vec<Counter>,
    samples: Vec<EventSample>,
    /// Empty until ranks have been merged.
    spreads: Vec<Spread>,
    traces: Vec<TraceCounts>,
    /// The most important first.
    findings: Vec<Finding>,
    /// What was not measured, and why.
    diagnostics: Vec<Diagnostic>,
    /// The source lines that rows refer to, and those around them.
    sources: SourceLines,
}

codec::declare_entities! {
    strings: Name,
    module_files: Module,
    locations: Arc<Location>,
    stacks: Stack,
    call_paths: CallPath,
    regions: Region,
    data_objects: DataObject,
    library_functions: LibraryFunction,
    source_loops: Loop,
}

impl Profile {
    /// Appends the rows of `other`. Findings are dropped, as the rules must see all rows.
    pub fn merge(&mut self, other: Self) {
        self.append_rows(other);
        self.remove_resolved_gpu_diagnostics();
    }

    /// Reads only the table of runs, which refers to no entity.
    pub fn read_runs<S: codec::Source>(source: &mut S) -> Result<Vec<Run>, S::Error> {
        codec::read_table(&EntityPools::default(), source)
    }

    /// Each group has the findings that one change fixes. The largest estimated savings come first.
    pub fn group_findings_by_cause(&self) -> Vec<Vec<&Finding>> {
        let mut groups = Vec::<Vec<&Finding>>::new();
        let mut group_indices = rustc_hash::FxHashMap::default();
        for finding in &self.findings {
            let index = *group_indices.entry(&finding.cause).or_insert(groups.len());
            groups.resize_with(groups.len().max(index + 1), Vec::new);
            groups[index].push(finding);
        }
        let get_savings = |group: &[&Finding]| sum_seconds(group).unwrap_or(0.0);
        groups.sort_by(|left, right| get_savings(right).total_cmp(&get_savings(left)));
        groups
    }

    /// Whether all of its programs ran without the agent, as statically linked ones do.
    pub fn is_unmeasured(&self) -> bool {
        self.runs.iter().all(|run| !run.is_imported && run.processes == 0) && self.iter_locations().next().is_none()
    }

    pub fn sum_cpu_seconds(&self) -> f64 {
        self.time.iter().fold(0.0, |sum, time| sum + time.cpu_seconds)
    }
}

/// Runs `first` on a new thread and `second` on this one. Unlike `rayon::join`, it starts no thread pool.
pub fn run_concurrently<A: Send, B>(first: impl FnOnce() -> A + Send, second: impl FnOnce() -> B) -> (A, B) {
    std::thread::scope(|scope| {
        let thread = scope.spawn(first);
        let second_result = second();
        (thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second_result)
    })
}
