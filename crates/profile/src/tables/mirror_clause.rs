//! Data clauses on mirrored arrays. Only a rule reads them, so they have no view.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row};

use crate::{DataObject, ExecutionContext, Location, Name};

/// A data clause on an array that is mirrored, and so on the device already.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [])]
pub struct MirrorClause {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub variable: DataObject,
    pub clause: Name,
    #[measure(Sum)]
    pub count: u64,
}
