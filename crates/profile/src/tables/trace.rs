//! The record counts of imported traces.

use stridescope_macros::{Record, Row, view};

use crate::view::functions::get_unknown_location;
use crate::{ExecutionContext, Name};

/// One thread's records in one file.
#[derive(Clone, Debug, Default, PartialEq, Record, Row)]
#[row(merge = Concatenated, views = [TRACES])]
pub struct TraceCounts {
    pub path: Name,
    pub format: Name,
    pub context: ExecutionContext,
    pub records: u64,
    /// Those that were fetched, so a `rep` counts once.
    pub instructions: Option<u64>,
    /// The further iterations of `rep` instructions.
    pub repeats: Option<u64>,
    pub loads: u64,
    pub stores: u64,
    pub prefetches: Option<u64>,
}

view! {
    pub static TRACES = reported "traces"
    from row: TraceCounts in traces
    select {
        location = get_unknown_location(),
        row.context.process, row.context.thread, row.path, row.format, row.records, row.instructions, row.repeats,
        row.loads, row.stores, row.prefetches,
    }
}
