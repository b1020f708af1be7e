//! The names, types and sizes of data objects.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, sql, view};

use crate::{DataObject, Location, Name};

/// A variable, or the unnamed allocations of one source line, in one process.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [OBJECTS], set_process = set_process)]
#[extra_key(Object::is_reallocated)]
pub struct Object {
    pub object: DataObject,
    /// The line that has its name, or else the allocating line.
    pub location: Arc<Location>,
    /// That of its elements.
    pub type_name: Option<Name>,
    pub process: Option<u32>,
    /// How many further processes were merged into this row.
    #[measure(with = merge_process_counts)]
    pub other_processes: u32,
    /// Those that were tracked.
    #[measure(Sum)]
    pub allocations: u64,
    #[measure(Max)]
    pub peak_bytes: u64,
    /// A source line at which each thread accesses a partition of its own.
    pub partitioned_at: Option<Arc<Location>>,
    #[measure(Max)]
    pub partitions: Option<u32>,
}

view! {
    pub static OBJECTS = reported "objects"
    from row: Object in objects
    select {
        row.object, row.process, row.allocations, row.peak_bytes, row.partitions,
        variable = get_own_variable(row.object),
        r#type = row.type_name,
        row.location,
    }
}

impl Object {
    /// A row with no process and no allocations.
    pub fn new(object: DataObject) -> Self {
        Self {
            location: object.get_naming_location().cloned().unwrap_or_default(),
            type_name: None,
            object,
            process: None,
            other_processes: 0,
            allocations: 0,
            peak_bytes: 0,
            partitioned_at: None,
            partitions: None,
        }
    }

    pub fn count_processes(&self) -> u64 {
        1 + u64::from(self.other_processes)
    }

    /// Whether each process allocates it often enough for its pages to fault repeatedly.
    pub fn is_reallocated(&self) -> bool {
        self.allocations / self.count_processes() >= 3
    }
}

#[sql("{object.variable}")]
fn get_own_variable(object: &DataObject) -> Option<&str> {
    object.variable.as_deref()
}

fn set_process(row: &mut Object, process: Option<u32>) {
    row.process = process;
}

fn merge_process_counts(total: &mut Object, part: &mut Object) {
    total.other_processes = total.other_processes.saturating_add(part.other_processes).saturating_add(1);
}
