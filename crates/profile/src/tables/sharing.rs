//! Cache lines that several threads use in the same epoch.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, view};

use crate::aggregate::compute_weighted_mean;
use crate::metric::MetricKind;
use crate::view::functions::{get_declaration_line, get_variable, to_address};
use crate::{Basis, DataObject, ExecutionContext, Location, Measurement, Metric, Name, Unit, named_enum};

const SHARING_BY_KIND: MetricKind = MetricKind {
    is_zero_measured: |profile| !profile.time.is_empty() && !profile.streams.is_empty(),
    ..MetricKind::new(50, "sharing", Unit::Count)
};

named_enum!(SharingKind {
    False = "false",
    True = "true",
});

/// One accessor, which is a thread and an instruction, of shared cache lines.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [SHARING, SHARING_DETAIL])]
#[row(generalize_key = generalize_key, emit_measurements = emit_measurements)]
pub struct Sharing {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub pc: Option<u64>,
    pub kind: SharingKind,
    /// The most threads that shared one cache line.
    #[measure(Max)]
    pub threads: u32,
    pub object: Option<DataObject>,
    /// As in the `access` view.
    pub field: Option<Name>,
    /// The call of the inlined wrapper of an atomic operation, if `location` is in one.
    pub wrapper_call: Option<Arc<Location>>,
    /// The same for all accessors of a cache line, even if they access different objects.
    pub group: Option<DataObject>,
    /// An estimated upper bound on the cache line transfers that this accessor caused.
    #[measure(Sum)]
    pub score: u64,
    /// The fraction of this accessor's accesses that can cause a transfer.
    #[measure(with = merge_fraction)]
    pub fraction: f64,
    pub is_writer: bool,
    /// The range of bytes that it uses in those cache lines, from the start of the object.
    #[measure(Min)]
    pub first_offset: Option<u64>,
    #[measure(Max)]
    pub last_offset: Option<u64>,
}

view! {
    pub static SHARING = reported "sharing"
    from row: Sharing in sharing
    group by SharingKey {
        location: &'a Location = row.location,
        split(row.context, row.pc),
        kind: SharingKind = row.kind,
        object: Option<&'a DataObject> = row.object,
        variable: Option<&'a str> = get_variable(row.object),
        declaration_line: Option<u32> = get_declaration_line(row.object),
        field: Option<&'a str> = row.field,
    }
    aggregate SharingTotals {
        threads: u32 = row.threads,
        score: u64 = row.score,
        first_offset: Option<u64> = row.first_offset,
        last_offset: Option<u64> = row.last_offset,
    }
    select { location, split, kind, threads, object, score, first_offset, last_offset, variable, field }
    order by score
}

view! {
    static SHARING_DETAIL = "sharing_detail"
    from row: Sharing in sharing
    select {
        row.location, row.context.process, row.context.thread, row.context.region,
        pc = to_address(row.pc),
        row.kind, row.threads, row.object, row.score,
        share = row.fraction,
        writes = row.is_writer,
        row.first_offset, row.last_offset,
        variable = get_variable(row.object),
        row.field,
    }
}

fn generalize_key(row: &mut Sharing) {
    row.pc.take_if(|_| !row.location.is_nameless());
}

fn merge_fraction(total: &mut Sharing, part: &mut Sharing) {
    total.fraction = compute_weighted_mean((total.fraction, total.score), (part.fraction, part.score));
}

fn emit_measurements<'a>(row: &'a Sharing, emit: &mut impl FnMut(Measurement<'a>)) {
    let metric = Metric::with_qualifier(&SHARING_BY_KIND, row.kind.get_name());
    emit(Measurement::new(metric, &row.location, &row.context, row.score as f64, Basis::Estimated));
}
