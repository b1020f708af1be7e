//! Kernel launches.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, view};

use super::offload::OffloadApi;
use crate::metric::MetricKind;
use crate::{Basis, ExecutionContext, Location, Measurement, Metric, Name, Unit};

const KERNEL_TIME: Metric = Metric::new(&MetricKind::new(20, "kernel time", Unit::Seconds));

/// The launches of one kernel with one launch configuration.
#[derive(Clone, Debug, Default, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [KERNELS, KERNELS_DETAIL], emit_measurements = emit_measurements)]
pub struct Kernel {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub device: u32,
    pub api: Option<OffloadApi>,
    pub name: Option<Name>,
    #[measure(Sum)]
    pub launches: u64,
    /// Blocks in a launch, over all dimensions.
    pub grid: Option<u64>,
    /// Threads in a block, over all dimensions.
    pub block: Option<u64>,
    /// The iterations that are distributed over blocks. It is 0 if no loop is.
    pub trip_count: Option<u64>,
    #[measure(Sum)]
    pub seconds: Option<f64>,
}

view! {
    pub static KERNELS = reported "kernels"
    from row: Kernel in kernels
    group by KernelKey {
        location: &'a Location = row.location,
        split(row.context),
        name: Option<&'a str> = row.name,
        grid: Option<u64> = row.grid,
        block: Option<u64> = row.block,
    }
    aggregate KernelTotals { launches: u64 = row.launches, seconds: Option<f64> = row.seconds }
    select { location, split, name, launches, grid, block, seconds }
    order by seconds, launches
}

view! {
    static KERNELS_DETAIL = "kernels_detail"
    from row: Kernel in kernels
    select {
        row.location, row.context.process, row.context.region, row.device, row.api, row.name, row.launches, row.grid,
        row.block, row.trip_count, row.seconds,
    }
}

fn emit_measurements<'a>(row: &'a Kernel, emit: &mut impl FnMut(Measurement<'a>)) {
    emit(Measurement::new(KERNEL_TIME, &row.location, &row.context, row.seconds.unwrap_or(0.0), Basis::Timed));
}
