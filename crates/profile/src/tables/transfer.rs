//! Copies between a host and its devices.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, sql, view};

use super::offload::{CountAndBytes, OffloadApi};
use crate::aggregate::Aggregate;
use crate::metric::MetricKind;
use crate::view::functions::{get_declaration_line, get_variable, is_known, null_unless};
use crate::{Basis, DataObject, ExecutionContext, Location, Measurement, Metric, Profile, Unit, named_enum};

/// Up to this size a copy takes as long as an empty one.
pub const TINY_TRANSFER_BYTES: u64 = 1024;

const COPIED_BYTES: Metric =
    Metric::new(&MetricKind { is_zero_measured: uses_device, ..MetricKind::new(60, "bytes copied", Unit::Bytes) });
const WASTED_BYTES: Metric = Metric::new(&MetricKind {
    is_zero_measured: uses_device,
    ..MetricKind::new(61, "bytes copied in vain", Unit::Bytes)
});

named_enum!(Direction {
    ToDevice = "to_device",
    ToHost = "to_host",
    DeviceToDevice = "device_to_device",
});

/// The copies of one variable, in one direction, at one source line.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [TRANSFERS, TRANSFERS_DETAIL], emit_measurements = emit_measurements)]
#[extra_key(get_extra_key)]
pub struct Transfer {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub device: u32,
    pub api: Option<OffloadApi>,
    pub direction: Direction,
    pub variable: Option<DataObject>,
    /// Whether it is the runtime's own data, such as a descriptor or a pointer.
    pub is_metadata: bool,
    pub is_predicted: bool,
    /// Whether contents were hashed, without which no duplicate can be detected.
    pub has_contents: bool,
    #[measure(Sum)]
    pub count: Option<u64>,
    #[measure(Sum)]
    pub bytes: Option<u64>,
    #[measure(Sum)]
    pub seconds: Option<f64>,
    #[measure(Fields)]
    pub kinds: TransferKinds,
    /// A bit for each of up to 64 equal intervals of its process's transfers, set if the row has a transfer there.
    #[measure(BitOr)]
    pub interval_mask: u64,
}

/// A transfer can be of several kinds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Record, Aggregate)]
pub struct TransferKinds {
    /// Those that are any of the next three, each counted once.
    #[measure(Fields)]
    pub wasted: CountAndBytes,
    /// The same range was copied in the same direction with this content, and was not seen to change since.
    #[measure(Fields)]
    pub duplicate: CountAndBytes,
    /// The range's last transfer was in the opposite direction with this content.
    #[measure(Fields)]
    pub round_trip: CountAndBytes,
    /// Uploads after which no kernel ran before they were overwritten or freed.
    #[measure(Fields)]
    pub unused: CountAndBytes,
    /// The source line had copied this range before, and its content is not known to have changed. In a log, also an
    /// upload of a range that was downloaded with no kernel since.
    #[measure(Fields)]
    pub repeated: CountAndBytes,
    /// The destination had received this content, but for another range. Often it is zeros.
    #[measure(Fields)]
    pub lookalike: CountAndBytes,
    #[measure(Fields)]
    pub tiny: CountAndBytes,
}

view! {
    pub static TRANSFERS = reported "transfers"
    from row: Transfer in transfers
    group by TransferKey {
        location: &'a Location = row.location,
        split(row.context),
        direction: Direction = row.direction,
        variable: Option<&'a DataObject> = row.variable,
        source_name: Option<&'a str> = get_variable(row.variable),
        declaration_line: Option<u32> = get_declaration_line(row.variable),
        is_metadata: bool = row.is_metadata,
        is_predicted: bool = row.is_predicted,
        has_count: bool = is_known(row.count),
        has_bytes: bool = is_known(row.bytes),
    }
    aggregate TransferTotals {
        count: Option<u64> = row.count,
        bytes: Option<u64> = row.bytes,
        wasted_bytes: Option<u64> = Sum(get_wasted_bytes(row.kinds.wasted.bytes, row.has_contents)),
        seconds: Option<f64> = row.seconds,
    }
    select {
        location, split, direction, variable, count, bytes, wasted_bytes, seconds,
        predicted = is_predicted,
        metadata = is_metadata,
    }
    order by get_bytes_or_seconds(bytes, seconds)
}

view! {
    static TRANSFERS_DETAIL = "transfers_detail"
    from row: Transfer in transfers
    select {
        row.location, row.context.process, row.context.region, row.device, row.api, row.direction, row.variable,
        row.count, row.bytes,
        wasted_bytes = get_wasted_bytes(row.kinds.wasted.bytes, row.has_contents),
        row.seconds,
        predicted = row.is_predicted,
        metadata = row.is_metadata,
        hashed = row.has_contents,
        duplicates = null_unless(row.has_contents, row.kinds.duplicate.count),
        duplicate_bytes = null_unless(row.has_contents, row.kinds.duplicate.bytes),
        lookalikes = null_unless(row.has_contents, row.kinds.lookalike.count),
        lookalike_bytes = null_unless(row.has_contents, row.kinds.lookalike.bytes),
        round_trips = row.kinds.round_trip.count,
        round_trip_bytes = row.kinds.round_trip.bytes,
        unused = row.kinds.unused.count,
        unused_bytes = row.kinds.unused.bytes,
        repeated = row.kinds.repeated.count,
        repeated_bytes = row.kinds.repeated.bytes,
        tiny = row.kinds.tiny.count,
        tiny_bytes = row.kinds.tiny.bytes,
    }
}

/// Without contents some waste can be proved, but not that there is none.
#[sql("CASE WHEN {has_contents} OR {bytes} THEN {bytes} END")]
fn get_wasted_bytes(bytes: u64, has_contents: bool) -> Option<u64> {
    (has_contents || bytes > 0).then_some(bytes)
}

#[sql("coalesce({bytes}, {seconds}, 0)")]
fn get_bytes_or_seconds(bytes: Option<u64>, seconds: Option<f64>) -> f64 {
    bytes.map(|bytes| bytes as f64).or(seconds).unwrap_or(0.0)
}

impl Transfer {
    pub fn get_wasted_bytes(&self) -> Option<u64> {
        get_wasted_bytes(self.kinds.wasted.bytes, self.has_contents)
    }
}

impl std::ops::AddAssign for TransferKinds {
    fn add_assign(&mut self, mut other: Self) {
        self.merge_measures(&mut other);
    }
}

/// Rows without a count or a size stay separate, so that no partial sum looks complete.
fn get_extra_key(row: &Transfer) -> [bool; 2] {
    [row.count.is_some(), row.bytes.is_some()]
}

fn uses_device(profile: &Profile) -> bool {
    !profile.kernels.is_empty() || !profile.transfers.is_empty()
}

fn emit_measurements<'a>(row: &'a Transfer, emit: &mut impl FnMut(Measurement<'a>)) {
    for (metric, bytes) in [(COPIED_BYTES, row.bytes.unwrap_or(0)), (WASTED_BYTES, row.kinds.wasted.bytes)] {
        emit(Measurement::new(metric, &row.location, &row.context, bytes as f64, Basis::Counted));
    }
}
