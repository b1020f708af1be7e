//! What the tables of transfers, mappings and kernels have in common.

use stridescope_macros::{Aggregate, Record};

use crate::aggregate::Aggregate;
use crate::named_enum;

named_enum!(
    /// The API through which a program moves its data.
    OffloadApi {
        OpenMp = "OpenMP",
        OpenAcc = "OpenACC",
        Cuda = "CUDA",
        /// The driver migrates pages on demand.
        Managed = "CUDA managed memory",
    }
);

/// A subset of a row's transfers or allocations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Record, Aggregate)]
pub struct CountAndBytes {
    #[measure(Sum)]
    pub count: u64,
    #[measure(Sum)]
    pub bytes: u64,
}

impl CountAndBytes {
    pub fn new_single(bytes: u64) -> Self {
        Self { count: 1, bytes }
    }
}

impl std::ops::AddAssign for CountAndBytes {
    fn add_assign(&mut self, mut other: Self) {
        self.merge_measures(&mut other);
    }
}
