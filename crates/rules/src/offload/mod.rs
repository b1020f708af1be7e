//! Common code of the offload rules. They use fractions of bytes or calls, however short the run.

pub mod directives;
pub mod residency;
pub mod variables;
pub mod wasted_transfers;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{CountAndBytes, Location, OffloadApi};

/// A value up to this size is a scalar, to which only `tiny-transfers` applies.
const MAX_SCALAR_BYTES: u64 = 64;

/// The fraction that one source line must waste, or all lines together if the waste recurs.
pub const MIN_SAVINGS_FRACTION: f64 = 0.05;

/// In the latter case, the fraction that a line must waste to be listed.
pub const MIN_LISTED_FRACTION: f64 = 0.005;

/// The rows of one source line.
pub struct LineRows<'a, T> {
    pub location: &'a Arc<Location>,
    /// In descending order of weight, and never empty.
    pub rows: Vec<&'a T>,
    pub weight: f64,
}

pub fn group_by_line<'a, T>(
    rows: impl Iterator<Item = &'a T>,
    get_location: impl Fn(&'a T) -> &'a Arc<Location>,
    get_weight: impl Fn(&T) -> f64,
) -> Vec<LineRows<'a, T>> {
    let mut lines = FxHashMap::<_, Vec<_>>::default();
    rows.for_each(|row| lines.entry(get_location(row)).or_default().push(row));
    let build_line = |(location, mut rows): (_, Vec<&'a T>)| {
        rows.sort_by(|a, b| get_weight(b).total_cmp(&get_weight(a)));
        let weight = rows.iter().map(|row| get_weight(row)).sum();
        LineRows { location, rows, weight }
    };
    lines.into_iter().map(build_line).collect()
}

/// Whether the mean size is larger than a scalar's.
pub fn is_array(totals: CountAndBytes) -> bool {
    totals.bytes > totals.count.saturating_mul(MAX_SCALAR_BYTES)
}

pub fn sum_totals<T>(rows: impl IntoIterator<Item = T>, get_totals: impl Fn(T) -> CountAndBytes) -> CountAndBytes {
    let mut sum = CountAndBytes::default();
    rows.into_iter().for_each(|row| sum += get_totals(row));
    sum
}

/// `None` if no value is known.
pub fn sum_known_seconds(values: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    values.flatten().reduce(|a, b| a + b)
}

/// The advice for a program that calls CUDA itself, and so has no clause to write. `None` for one with directives.
pub fn select_cuda_advice(
    api: Option<OffloadApi>,
    variables: impl std::fmt::Display,
    format_advice: impl FnOnce() -> String,
) -> Option<String> {
    match api? {
        OffloadApi::OpenMp | OffloadApi::OpenAcc => None,
        OffloadApi::Cuda => Some(format_advice()),
        OffloadApi::Managed => Some(format!(
            "The pages of {variables} migrate repeatedly between the host and the device (page thrashing). Move the \
             host's accesses into a kernel, or copy only the values that the host needs with cudaMemcpy. If both need \
             all of the data, call cudaMemPrefetchAsync before each phase."
        )),
    }
}
