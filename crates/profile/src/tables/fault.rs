//! Page faults, and the faults of coherence protocols and managed memory.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, view};

use crate::metric::MetricKind;
use crate::view::functions::{get_declaration_line, get_variable, to_address};
use crate::{Basis, DataObject, ExecutionContext, LibraryFunction, Location, Measurement, Metric, Name, Stack, Unit};

pub const PAGE_BYTES: u64 = 4096;

const COHERENCE_FAULTS: Metric = Metric::new(&MetricKind::new(40, "coherence faults", Unit::Count));
const FAULTS_BY_KIND: MetricKind = MetricKind::new(41, "faults", Unit::Count);

/// The loader and the page cache take faults of their own, so two runs differ however small they are.
const PAGE_FAULTS_BY_KIND: MetricKind = MetricKind {
    is_total_exact: true,
    min_noise: 500.0,
    is_zero_measured: |profile| !profile.time.is_empty(),
    ..FAULTS_BY_KIND
};

#[derive(Clone, Debug, Default, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [FAULTS, FAULTS_DETAIL])]
#[row(generalize_key = generalize_key, emit_measurements = emit_measurements)]
pub struct Fault {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub pc: Option<u64>,
    /// The library function that faulted, if `location` is the user's call of it.
    pub via: Option<LibraryFunction>,
    pub callers: Option<Stack>,
    pub kind: Name,
    pub object: Option<DataObject>,
    #[measure(Sum)]
    pub count: u64,
    #[measure(Exact)]
    pub is_exact: bool,
}

view! {
    pub static FAULTS = reported "faults"
    from row: Fault in faults
    group by FaultKey {
        location: &'a Location = row.location,
        split(row.context, row.pc, row.callers),
        kind: &'a str = row.kind,
        object: Option<&'a DataObject> = row.object,
        variable: Option<&'a str> = get_variable(row.object),
        declaration_line: Option<u32> = get_declaration_line(row.object),
    }
    aggregate FaultTotals { count: u64 = row.count, is_exact: bool = row.is_exact }
    select { location, split, kind, count, object, exact = is_exact, variable }
    order by count
}

view! {
    static FAULTS_DETAIL = "faults_detail"
    from row: Fault in faults
    select {
        row.location, row.context.process, row.context.thread, row.context.region,
        pc = to_address(row.pc),
        row.via, row.callers, row.kind, row.count, row.object,
        exact = row.is_exact,
        variable = get_variable(row.object),
    }
}

impl Fault {
    pub const MINOR: &str = "minor";
    pub const MAJOR: &str = "major";
    pub const COHERENCE: [&str; 3] = ["fetch", "write", "wait"];
    /// An agent's first touch, in the coherence model.
    pub const COLD: &str = "cold";
    /// Those of CUDA's managed memory. A device's are counted in groups.
    pub const MANAGED_HOST: &str = "managed_host";
    pub const MANAGED_DEVICE: &str = "managed_device";
}

impl<'a> Metric<'a> {
    pub fn counts_faults(self) -> bool {
        self == COHERENCE_FAULTS || self.get_fault_kind().is_some()
    }

    /// The `kind` of the `faults` rows that it sums, if they have just one.
    pub fn get_fault_kind(self) -> Option<&'a str> {
        (self == Self::with_qualifier(&FAULTS_BY_KIND, self.qualifier)).then_some(self.qualifier)
    }
}

fn generalize_key(row: &mut Fault) {
    row.pc.take_if(|_| !row.location.is_nameless());
    row.callers = row.callers.as_ref().map(Stack::truncate_to_nearest);
}

fn emit_measurements<'a>(row: &'a Fault, emit: &mut impl FnMut(Measurement<'a>)) {
    let is_page_fault = [Fault::MINOR, Fault::MAJOR].contains(&&*row.kind);
    let measurement = Measurement {
        metric: Metric::with_qualifier(if is_page_fault { &PAGE_FAULTS_BY_KIND } else { &FAULTS_BY_KIND }, &row.kind),
        location: &row.location,
        context: &row.context,
        callers: row.callers.as_ref(),
        via: row.via.as_ref(),
        amount: row.count as f64,
        basis: Basis::from_exact(row.is_exact),
    };
    emit(measurement);
    if Fault::COHERENCE.contains(&&*row.kind) {
        emit(Measurement { metric: COHERENCE_FAULTS, ..measurement });
    }
}
