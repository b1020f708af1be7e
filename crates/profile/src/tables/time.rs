//! CPU time.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, view};

use crate::metric::MetricKind;
use crate::view::functions::to_address;
use crate::{
    Basis, ExecutionContext, LibraryFunction, Location, Loop, Measurement, Metric, Region, Stack, Unit, named_enum,
};

named_enum!(Runtime {
    OpenMp = "OpenMP",
    Mpi = "MPI",
});

/// CPU time at one instruction, on one call path.
#[derive(Clone, Debug, Default, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [TIME, TIME_DETAIL])]
#[row(generalize_key = generalize_key, emit_measurements = emit_measurements)]
pub struct Time {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    /// The parallel region that the thread worked in. `None` while it waited.
    pub parallel: Option<Region>,
    /// The address in the module's file.
    pub pc: Option<u64>,
    /// The library function that ran, if `location` is the user's call of it.
    pub via: Option<LibraryFunction>,
    /// The calls in the user's code that led to `location`.
    pub callers: Option<Stack>,
    /// The innermost loop on the stack.
    pub source_loop: Option<Loop>,
    /// Whether the time was spent in a page fault that the instruction took.
    pub is_fault: bool,
    /// The runtime that the thread waited or communicated in.
    pub runtime: Option<Runtime>,
    #[measure(Sum)]
    pub cpu_seconds: f64,
    #[measure(Sum)]
    pub samples: u64,
}

view! {
    pub static TIME = reported "time"
    from row: Time in time
    group by TimeKey { location: &'a Location = row.location, split(row.context, row.pc, row.callers, row.source_loop) }
    aggregate TimeTotals { cpu_seconds: f64 = row.cpu_seconds }
    select { location, split, cpu_seconds }
    order by cpu_seconds
}

view! {
    static TIME_DETAIL = "time_detail"
    from row: Time in time
    select {
        row.location, row.context.process, row.context.thread, row.context.region,
        pc = to_address(row.pc),
        row.via, row.callers,
        in_fault = row.is_fault,
        row.runtime, row.cpu_seconds, row.samples,
    }
}

impl Metric<'_> {
    /// Of a whole run, so no row has any. Process start-up varies by `min_noise`.
    pub const WALL_TIME: Self =
        Self::new(&MetricKind { min_noise: 0.03, ..MetricKind::new(0, "wall time", Unit::Seconds) });
    pub const CPU_TIME: Self = Self::new(&MetricKind::new(10, "CPU time", Unit::Seconds));
    pub const MPI_TIME: Self = Self::new(&MetricKind::new(11, "time in MPI", Unit::Seconds));
}

fn generalize_key(row: &mut Time) {
    row.pc.take_if(|_| !row.location.is_nameless());
    row.callers = row.callers.as_ref().map(Stack::truncate_to_nearest);
}

fn emit_measurements<'a>(row: &'a Time, emit: &mut impl FnMut(Measurement<'a>)) {
    let measurement = Measurement {
        metric: Metric::CPU_TIME,
        location: &row.location,
        context: &row.context,
        callers: row.callers.as_ref(),
        via: row.via.as_ref(),
        amount: row.cpu_seconds,
        basis: Basis::Sampled(row.samples),
    };
    emit(measurement);
    if row.runtime == Some(Runtime::Mpi) {
        emit(Measurement { metric: Metric::MPI_TIME, ..measurement });
    }
}
