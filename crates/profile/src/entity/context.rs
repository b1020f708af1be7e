//! The process, thread and region that ran the code of a row.

use stridescope_macros::Record;

use crate::Region;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Record)]
pub struct ExecutionContext {
    /// The process id, or under a launcher the rank.
    pub process: Option<u32>,
    /// Counted from 0 in each process, in order of creation.
    pub thread: Option<u32>,
    pub region: Option<Region>,
}

impl ExecutionContext {
    pub fn get_region_name(&self) -> Option<&str> {
        self.region.as_ref().map(Region::get_name)
    }
}
