//! Allocations of device memory.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, view};

use super::offload::{CountAndBytes, OffloadApi};
use crate::{DataObject, ExecutionContext, Location};

/// The device memory that one source line allocates for one variable.
#[derive(Clone, Debug, Default, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [MAPPINGS])]
pub struct Mapping {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub device: u32,
    pub api: Option<OffloadApi>,
    pub variable: Option<DataObject>,
    pub is_predicted: bool,
    #[measure(Fields)]
    pub all: CountAndBytes,
    /// Those of a range that had been freed before.
    #[measure(Fields)]
    pub repeated: CountAndBytes,
    /// Those during whose lifetime no kernel ran.
    #[measure(Fields)]
    pub unused: CountAndBytes,
    #[measure(Sum)]
    pub seconds: Option<f64>,
}

view! {
    static MAPPINGS = "mappings"
    from row: Mapping in mappings
    select {
        row.location, row.context.process, row.device, row.variable, row.all.count, row.all.bytes,
        repeated = row.repeated.count,
        repeated_bytes = row.repeated.bytes,
        unused = row.unused.count,
        unused_bytes = row.unused.bytes,
        row.seconds,
        predicted = row.is_predicted,
    }
}
