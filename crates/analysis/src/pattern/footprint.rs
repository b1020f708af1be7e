//! Estimates the distinct cache lines that an access stream touches in a whole run, from its trace segments.
//!
//! The result is the smaller of two estimates:
//! - recurrence: the lines seen so far, plus those that the lines seen in only one segment predict. Reuse inside a
//!   segment is no evidence, as a loop reuses one tile or column long before it returns to the others.
//! - geometry: the address ranges that the segments cover, times the part of each row that they cover.
//!
//! ```text
//! one field of each structure   |#.......|#.......|#.......|   every segment has the same offset in the stride
//! half of a matrix's columns    |#.##....|#.##....|#.##....|   the offsets fill half of the stride
//! ```

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;
use stridescope_profile::{LINE_BYTES, Pattern};

use super::classify::{Access, Class};
use super::line_sample::get_sampling_rate;
use crate::ObjectId;

/// A gap is outside the footprint if uniformly placed segments would leave it with a lower probability than this.
const GAP_SIGNIFICANCE: f64 = 0.001;

/// With more lines seen once for each line seen twice, the second count is too small to divide by.
const MAX_SINGLETON_RATIO: f64 = 24.0;

/// With this many overlaps between segments, recurrence overrides geometry if it is below this fraction of it.
const MIN_OVERLAPS: f64 = 8.0;
const MAX_RECURRENCE_FRACTION: f64 = 0.6;

/// Three standard errors of a line sample.
const MIN_AGREEMENT: f64 = 0.78;

/// The merged line samples of an access stream's instructions.
#[derive(Default)]
struct Observations {
    /// Estimates of the distinct lines, and of those in exactly one and exactly two segments.
    distinct_lines: f64,
    singleton_lines: f64,
    doubleton_lines: f64,
    /// How many lines one sample entry represents.
    lines_per_entry: f64,
    /// The sampled and the extreme addresses of all instructions, sorted.
    addresses: Vec<u64>,
    segment_count: u64,
    /// How many of the addresses are independent: one for each segment, and those of batches that were only counted.
    position_count: u64,
    /// All executions over the recorded ones.
    scale: f64,
    has_reuse: bool,
    /// Whether the sample omits some of the lines that were seen.
    is_thinned: bool,
}

pub fn estimate_footprint_bytes(class: Class, accesses: &[&Access]) -> u64 {
    let observations = Observations::from_accesses(accesses);
    let is_scattered = class.pattern == Pattern::Irregular && !class.is_ordered;
    let is_saturated = observations.is_saturated(is_scattered);
    let is_object_known = accesses.iter().all(|access| access.state.object != ObjectId::UNKNOWN);
    // An exact run has the first and last address even of what it only counts.
    let has_both_ends = accesses.iter().any(|access| access.state.counted_executions > 0);
    // The extremes of n uniform positions span (n - 1) / (n + 1) of their range.
    let range_factor = match observations.segment_count as f64 {
        _ if is_saturated || is_scattered || has_both_ends => 1.0,
        count if count > 1.0 => (count + 1.0) / (count - 1.0),
        _ if is_object_known && !observations.has_reuse => observations.scale,
        _ => 1.0,
    };
    let object_start = accesses.iter().map(|access| access.state.object_bounds.start).min().unwrap_or(0);
    let object_end = accesses.iter().map(|access| access.state.object_bounds.end).max().unwrap_or(0);
    let object_bytes = object_end.saturating_sub(object_start);
    let covered_bytes =
        observations.measure_geometry(find_row_bytes(class, accesses), range_factor, object_bytes as f64);
    let covered_lines = covered_bytes / LINE_BYTES as f64;
    let max_new_lines = observations.singleton_lines * (observations.scale - 1.0);
    let max_lines = covered_lines.min(observations.distinct_lines + max_new_lines);
    let recurrence_lines = observations.distinct_lines + observations.estimate_unseen_lines();
    let contradicts_geometry =
        observations.has_many_overlaps() && recurrence_lines < MAX_RECURRENCE_FRACTION * max_lines;
    let line_count = if is_saturated || contradicts_geometry { recurrence_lines.min(max_lines) } else { max_lines };
    // Geometry has no sampling error, so it is preferred where the two agree.
    let is_dense = observations.is_thinned && line_count >= MIN_AGREEMENT * covered_lines;
    let line_count = if is_dense { covered_lines } else { line_count };
    (line_count.round().max(1.0) as u64).saturating_mul(LINE_BYTES).min(object_bytes)
}

/// The period at which a regular stream skips cache lines, if it does.
fn find_row_bytes(class: Class, accesses: &[&Access]) -> Option<u64> {
    let busiest = accesses.iter().max_by_key(|access| access.state.executions)?;
    let periods = [class.stride_bytes, class.outer_stride_bytes, busiest.history.run_spacing.get_candidate()];
    let row_bytes = periods.into_iter().flatten().map(i64::unsigned_abs).find(|&bytes| bytes > LINE_BYTES);
    row_bytes.filter(|_| class.pattern != Pattern::Irregular)
}

impl Observations {
    fn from_accesses(accesses: &[&Access]) -> Self {
        // A stream state samples the address of its stream. The instructions access fixed offsets from it.
        let mut states = BTreeMap::<u32, (&Access, BTreeSet<i32>)>::new();
        for &access in accesses {
            states.entry(access.state_index).or_insert((access, BTreeSet::new())).1.insert(access.member.offset);
        }
        let max_hash = accesses.iter().map(|access| access.history.lines.max_hash).min().unwrap_or(u64::MAX);
        let mut result = Self { is_thinned: max_hash < u64::MAX, ..Self::default() };
        let mut segment_counts = FxHashMap::<u64, u64>::default();
        let mut lines_per_execution = 1;
        let mut line_visits = 0.0;
        for (Access { state, history, .. }, offsets) in states.values() {
            let lowest_offset = i64::from(offsets.first().copied().unwrap_or(0));
            let mut offsets: Vec<_> = offsets.iter().map(|&offset| i64::from(offset)).collect();
            offsets.dedup_by_key(|offset| (*offset - lowest_offset) / LINE_BYTES as i64);
            lines_per_execution = lines_per_execution.max(offsets.len());
            let lines = history.lines.list_lines(max_hash, history.lowest).map(|(address, count)| {
                let merged_count = segment_counts.entry(address / LINE_BYTES).or_default();
                *merged_count = count.max(*merged_count);
                address
            });
            let counted_addresses = &state.counted_addresses.values;
            let extremes = [history.lowest, history.highest, state.last_address];
            for address in lines.chain(extremes).chain(counted_addresses.iter().copied()) {
                result.addresses.extend(offsets.iter().map(|&offset| address.saturating_add_signed(offset)));
            }
            result.segment_count = result.segment_count.max(history.segment_count);
            result.position_count = result.position_count.max(history.segment_count + counted_addresses.len() as u64);
            line_visits += history.line_visits as f64;
        }
        result.addresses.sort_unstable();
        result.addresses.dedup();
        result.lines_per_entry = lines_per_execution as f64 / get_sampling_rate(max_hash);
        let count_lines = |count| segment_counts.values().filter(|&&other| other == count).count() as f64;
        result.distinct_lines = segment_counts.len() as f64 * result.lines_per_entry;
        result.singleton_lines = count_lines(1) * result.lines_per_entry;
        result.doubleton_lines = count_lines(2) * result.lines_per_entry;
        result.has_reuse = line_visits * lines_per_execution as f64 > 2.0 * result.distinct_lines;
        let states = || states.values().map(|(access, _)| access.state);
        let recorded_executions: u64 = states().map(|state| state.executions - state.counted_executions).sum();
        result.scale =
            (states().map(|state| state.weighted_executions).sum::<f64>() / recorded_executions as f64).max(1.0);
        result
    }

    /// Whether enough lines recur to estimate the unseen ones. The lines of a regular stream recur a whole segment
    /// at a time, so one chance overlap of two segments must not suffice.
    fn is_saturated(&self, is_scattered: bool) -> bool {
        let max_singleton_lines = if is_scattered {
            MAX_SINGLETON_RATIO * (self.doubleton_lines + self.lines_per_entry)
        } else {
            self.distinct_lines / 2.0
        };
        self.scale == 1.0 || self.segment_count > 1 && self.singleton_lines <= max_singleton_lines
    }

    fn has_many_overlaps(&self) -> bool {
        let lines_per_segment = self.distinct_lines / self.segment_count as f64;
        self.doubleton_lines >= MIN_OVERLAPS * lines_per_segment.max(self.lines_per_entry)
    }

    /// Chao's bias-corrected estimator.
    fn estimate_unseen_lines(&self) -> f64 {
        self.singleton_lines * (self.singleton_lines - self.lines_per_entry).max(0.0)
            / (2.0 * (self.doubleton_lines + self.lines_per_entry))
    }

    fn measure_geometry(&self, row_bytes: Option<u64>, range_factor: f64, object_bytes: f64) -> f64 {
        let min_gap_bytes = 2.0 * row_bytes.unwrap_or(LINE_BYTES) as f64;
        let (length, range_count) = measure_ranges(&self.addresses, self.position_count, min_gap_bytes);
        let length = (length * range_factor).min(object_bytes);
        let dense_bytes = length + range_count * LINE_BYTES as f64;
        let Some(row_bytes) = row_bytes else { return dense_bytes };
        let offsets = list_row_offsets(&self.addresses, row_bytes);
        let (width, column_count) = measure_ranges(&offsets, self.position_count, 2.0 * LINE_BYTES as f64);
        let row_count = (length / row_bytes as f64).floor() + range_count;
        dense_bytes.min(row_count * (width * range_factor + column_count * LINE_BYTES as f64))
    }
}

/// The addresses modulo `row_bytes`, sorted and rotated so that the largest gap lies outside them.
fn list_row_offsets(addresses: &[u64], row_bytes: u64) -> Vec<u64> {
    let mut offsets: Vec<_> = addresses.iter().map(|address| address % row_bytes).collect();
    offsets.sort_unstable();
    offsets.dedup();
    let get_gap_before = |&index: &usize| match index {
        0 => row_bytes - (offsets[offsets.len() - 1] - offsets[0]),
        _ => offsets[index] - offsets[index - 1],
    };
    let first_index = (0..offsets.len()).max_by_key(get_gap_before).unwrap_or(0);
    offsets[..first_index].iter_mut().for_each(|offset| *offset += row_bytes);
    offsets.rotate_left(first_index);
    offsets
}

/// Splits sorted `positions` at the significant gaps, such as those between allocations. Returns the total length
/// of the ranges and their count. Only `independent_count` of the positions are independent.
fn measure_ranges(positions: &[u64], independent_count: u64, min_gap_bytes: f64) -> (f64, f64) {
    let mut gaps: Vec<_> = positions.array_windows().map(|[low, high]| high - low).collect();
    gaps.sort_unstable();
    let mut length: u64 = gaps.iter().sum();
    let mut independent_gaps = (independent_count as f64 - 1.0).min(gaps.len() as f64);
    let mut range_count = 1.0;
    while let Some(gap) = gaps.pop()
        && gap as f64 > min_gap_bytes
        && independent_gaps > 1.0
        && independent_gaps * (1.0 - gap as f64 / length as f64).powf(independent_gaps - 1.0) < GAP_SIGNIFICANCE
    {
        length -= gap;
        independent_gaps -= 1.0;
        range_count += 1.0;
    }
    (length as f64, range_count)
}
