//! Sampled counter overflows.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, view};

use crate::metric::MetricKind;
use crate::view::functions::to_address;
use crate::{Basis, ExecutionContext, LibraryFunction, Location, Measurement, Metric, Name, Unit};

const EVENTS_BY_NAME: MetricKind = MetricKind::new(80, "events", Unit::Count);

/// The overflows of one event at one instruction.
#[derive(Clone, Debug, Default, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [SAMPLES, SAMPLES_DETAIL])]
#[row(generalize_key = generalize_key, emit_measurements = emit_measurements)]
pub struct EventSample {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub pc: Option<u64>,
    pub via: Option<LibraryFunction>,
    pub event: Name,
    /// The overflows times their period.
    #[measure(Sum)]
    pub count: u64,
}

view! {
    pub static SAMPLES = reported "samples"
    from row: EventSample in samples
    group by SampleKey { location: &'a Location = row.location, split(row.context, row.pc), event: &'a str = row.event }
    aggregate SampleTotals { count: u64 = row.count }
    select { location, split, event, count }
    order by count
}

view! {
    static SAMPLES_DETAIL = "samples_detail"
    from row: EventSample in samples
    select {
        row.location, row.context.process, row.context.thread, row.context.region,
        pc = to_address(row.pc),
        row.via, row.event, row.count,
    }
}

fn generalize_key(row: &mut EventSample) {
    row.pc.take_if(|_| !row.location.is_nameless());
}

fn emit_measurements<'a>(row: &'a EventSample, emit: &mut impl FnMut(Measurement<'a>)) {
    let metric = Metric::with_qualifier(&EVENTS_BY_NAME, &row.event);
    emit(Measurement::new(metric, &row.location, &row.context, row.count as f64, Basis::Estimated));
}
