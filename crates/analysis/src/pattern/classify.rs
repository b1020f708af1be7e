//! Classifies the pattern of a source loop, from the instructions of one line that access one object.
//!
//! ```text
//! a[i], unrolled 4 times     stride 32  |########|########|########|########|  unit, 8
//! p[i].x, unrolled twice     stride 64  |##......|........|##......|........|  strided, 32
//! p[i].x + p[i].y            stride 32  |########|########|........|........|  strided, 32
//! ```
//!
//! The byte ranges of instructions with the same stride are compared modulo that stride. If they cover it, the source
//! loop has unit stride. If they repeat within it, the loop was unrolled.

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::{AddressSource, LINE_BYTES, Pattern};

use super::stream_state::{History, StreamState};
use super::stride_histogram::StrideHistogram;
use crate::{CodeFacts, Member, ObjectId};

/// An inner loop of fewer iterations is short: the loop around it decides whether it is irregular.
const MIN_LONG_RUN_LENGTH: f64 = 20.0;

/// The most frequent stride must have this fraction of all.
const MIN_STRIDE_FRACTION: f64 = 0.3;

/// The fraction of jumps that must be equal for a short loop to be regular, or have one sign for it to be ordered.
const REGULAR_FRACTION: f64 = 0.85;

/// An ordered stream that uses this fraction of its cache lines has unit stride, with gaps.
const DENSE_LINE_USE: f64 = 0.55;

/// One instruction's access to one object.
pub struct Access<'a> {
    pub member: Member,
    pub facts: CodeFacts,
    pub state_index: u32,
    pub state: &'a StreamState,
    pub history: &'a History,
    pub element_bytes: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Class {
    pub pattern: Pattern,
    pub stride_bytes: Option<i64>,
    pub outer_stride_bytes: Option<i64>,
    pub element_bytes: u16,
    pub is_ordered: bool,
    pub address_source: Option<AddressSource>,
}

/// How the accesses with one stride cover its bytes.
#[derive(Clone, Copy)]
struct Layout {
    is_covered: bool,
    /// How many times the same byte ranges repeat.
    copies: u64,
    /// Whether each byte range is an inner loop that was fully unrolled or vectorized.
    is_inner_loop: bool,
}

/// A class for each access, or `None` if it has too few executions.
pub fn classify_accesses(accesses: &[Access]) -> Vec<Option<Class>> {
    let inner_loops: Vec<_> = accesses.iter().map(|access| find_inner_stride(&access.history.strides)).collect();
    let mut by_stride = FxHashMap::<i64, Vec<&Access>>::default();
    for (access, inner_loop) in accesses.iter().zip(&inner_loops) {
        if let Some((stride, _)) = inner_loop.filter(|&(stride, _)| stride != 0) {
            by_stride.entry(stride).or_default().push(access);
        }
    }
    let layouts: FxHashMap<_, _> =
        by_stride.into_iter().map(|(stride, group)| (stride, compute_layout(stride.unsigned_abs(), &group))).collect();
    let starts: FxHashSet<_> =
        accesses.iter().map(|access| (access.state_index, access.facts.column, access.member.offset)).collect();
    let class = |(access, inner_loop): (&Access, &Option<(i64, u64)>)| {
        let class =
            classify_access(access, *inner_loop, inner_loop.and_then(|(stride, _)| layouts.get(&stride).copied()));
        // The copies of an unrolled access share one address, so only its runs can start at a loaded index.
        let is_copy = |distance: i32| {
            starts.contains(&(access.state_index, access.facts.column, access.member.offset + distance))
        };
        let bytes = i32::from(access.member.bytes);
        let class = class.map(|class| match class.pattern {
            Pattern::Unit if access.facts.column.is_some() && (is_copy(bytes) || is_copy(-bytes)) => {
                Class { address_source: Some(AddressSource::Computed), ..class }
            }
            _ => class,
        });
        // A local variable's address changes with its frame, which is not an access pattern.
        let is_local = access.facts.is_frame_relative && access.state.object == ObjectId::STACK;
        if is_local
            && !class.is_some_and(|class| {
                class.pattern == Pattern::Unit && class.outer_stride_bytes.is_none() && !class.is_ordered
            })
        {
            return Some(Class { address_source: Some(AddressSource::Computed), ..Class::new_uniform(access) });
        }
        class
    };
    accesses.iter().zip(&inner_loops).map(class).collect()
}

/// The stride of the innermost loop and its count. Of two that alternate, it is the smaller.
fn find_inner_stride(strides: &StrideHistogram) -> Option<(i64, u64)> {
    let frequent = strides.list_frequent();
    let &(_, max_count) =
        frequent.first().filter(|&&(_, count)| count as f64 >= MIN_STRIDE_FRACTION * strides.count_all() as f64)?;
    frequent
        .into_iter()
        .filter(|&(_, count)| count * 5 >= max_count * 4)
        .min_by_key(|(stride, _)| stride.unsigned_abs())
}

fn classify_access(access: &Access, inner_loop: Option<(i64, u64)>, layout: Option<Layout>) -> Option<Class> {
    let strides = &access.history.strides;
    let total = strides.count_all();
    let is_too_few = total < 8 && inner_loop.is_none_or(|(stride, count)| count < 2 && stride != 0);
    if is_too_few {
        return None;
    }
    if let Some((stride, count)) = inner_loop {
        let element = i64::from(access.element_bytes);
        let (pattern, stride_bytes, iterations, outer) = match layout {
            None => (Pattern::Uniform, 0, 1, None),
            Some(Layout { is_covered: true, .. }) => {
                (Pattern::Unit, stride.clamp(-element, element), (stride / element).unsigned_abs().max(1), None)
            }
            Some(Layout { copies, is_inner_loop: true, .. }) => {
                (Pattern::Unit, element, copies, Some(stride / copies as i64))
            }
            Some(Layout { copies, .. }) => (Pattern::Strided, stride / copies as i64, copies, None),
        };
        let class = Class {
            pattern,
            stride_bytes: Some(stride_bytes),
            outer_stride_bytes: outer,
            ..Class::new_uniform(access)
        };
        let run = total as f64 / (total - count) as f64;
        // `i * K % n` alternates between two strides, as a short loop does.
        let is_hash = access.facts.is_wrapped && stride.unsigned_abs() >= LINE_BYTES && run < MIN_LONG_RUN_LENGTH;
        if !is_hash && run * iterations as f64 >= MIN_LONG_RUN_LENGTH {
            return Some(class);
        }
        if !is_hash && let Some(jump) = find_regular_jump(access, stride, total - count) {
            let outer = jump
                .filter(|_| pattern == Pattern::Unit)
                .map(|jump| jump.saturating_add(stride.saturating_mul(run.round() as i64 - 1)));
            return Some(Class { outer_stride_bytes: outer.or(class.outer_stride_bytes), ..class });
        }
    }
    let direction = find_direction(strides, inner_loop);
    let class = Class { is_ordered: direction.is_some(), ..Class::new_uniform(access) };
    // A stencil's indices also increase and use whole cache lines, but alternate between several rows.
    let is_alternating = access.facts.stride_source == Some(AddressSource::Index) && strides.count_large() * 5 > total;
    let is_dense =
        !is_alternating && access.state.line_use.get_used_fraction().is_some_and(|fraction| fraction >= DENSE_LINE_USE);
    Some(match direction.filter(|_| is_dense) {
        Some(sign) => {
            Class { pattern: Pattern::Unit, stride_bytes: Some(sign * i64::from(access.element_bytes)), ..class }
        }
        None => {
            Class { pattern: Pattern::Irregular, stride_bytes: None, address_source: access.facts.jump_source, ..class }
        }
    })
}

/// `Some` if the jumps between a short loop's runs are those of a loop nest. It holds the jump if there is only one.
fn find_regular_jump(access: &Access, stride: i64, jumps: u64) -> Option<Option<i64>> {
    let frequent = access.history.strides.list_frequent();
    let mut repeated =
        frequent.iter().filter(|&&(other, count)| other != stride && (count > 1 || jumps < 3)).peekable();
    let min_count = REGULAR_FRACTION * jumps as f64;
    if let Some(&&(jump, _)) = repeated.peek().filter(|(_, count)| *count as f64 >= min_count) {
        return Some(Some(jump));
    }
    // A stencil's index array also gives a few fixed strides, but is a gather.
    let is_computed = access.facts.jump_source.is_none_or(|source| source == AddressSource::Computed);
    (is_computed && repeated.take(4).map(|(_, count)| count).sum::<u64>() as f64 >= min_count).then_some(None)
}

/// 1 or -1 if the addresses are mostly monotonic, across the jumps as well as inside the runs.
fn find_direction(strides: &StrideHistogram, inner_loop: Option<(i64, u64)>) -> Option<i64> {
    let (stride, count) = inner_loop.unwrap_or_default();
    [(1, strides.count_forward(), strides.count_backward()), (-1, strides.count_backward(), strides.count_forward())]
        .into_iter()
        .find_map(|(sign, with, against)| {
            let jumps_with = if stride.signum() == sign { with - count } else { with };
            (jumps_with > 0 && jumps_with as f64 >= REGULAR_FRACTION * (jumps_with + against) as f64).then_some(sign)
        })
}

fn compute_layout(stride: u64, accesses: &[&Access]) -> Layout {
    let phase = |access: &Access| access.state.last_address.wrapping_add_signed(access.member.offset.into()) % stride;
    let mut spans: Vec<_> =
        accesses.iter().map(|access| (phase(access), phase(access) + u64::from(access.member.bytes))).collect();
    spans.sort_unstable();
    let mut ranges = Vec::<(u64, u64)>::new();
    for (start, end) in spans {
        match ranges.last_mut() {
            Some(range) if start <= range.1 => range.1 = range.1.max(end),
            _ => ranges.push((start, end)),
        }
    }
    // The last range can wrap around the end of the stride, into the first ones.
    while let [(start, end), .., (_, last_end)] = &mut ranges[..]
        && *last_end >= *start + stride
    {
        *last_end = (*last_end).max(*end + stride);
        ranges.remove(0);
    }
    let repeats = |copies: usize| {
        let shift = stride / copies as u64;
        let period = ranges.len() / copies;
        let is_shifted = |(a, b): (&(u64, u64), &(u64, u64))| (a.0 + shift, a.1 + shift) == *b;
        stride.is_multiple_of(copies as u64)
            && ranges.len().is_multiple_of(copies)
            && ranges.iter().zip(&ranges[period..]).all(is_shifted)
    };
    let copies = (2..=ranges.len()).rev().find(|&copies| repeats(copies)).unwrap_or(1);
    let first = accesses[0];
    let length = ranges[0].1 - ranges[0].0;
    // Three fields of a structure have three source columns. The copies of one access have the same column, except a
    // few that the compiler gives the column of an adjacent operator.
    let mut columns = FxHashMap::<_, FxHashSet<_>>::default();
    for (access, column) in accesses.iter().filter_map(|access| Some((access, access.facts.column?))) {
        columns.entry(column).or_default().insert((phase(access), u64::from(access.member.bytes)));
    }
    let max_column_bytes =
        columns.values().map(|spans| spans.iter().map(|(_, bytes)| bytes).sum::<u64>()).max().unwrap_or(0);
    let is_one_access = max_column_bytes >= 3 * u64::from(first.element_bytes) * copies as u64
        && 2 * max_column_bytes > length * copies as u64;
    Layout {
        is_covered: length >= stride,
        copies: copies as u64,
        is_inner_loop: is_one_access && ranges.len() == copies && length >= 3 * u64::from(first.element_bytes),
    }
}

impl Class {
    pub fn new_uniform(access: &Access) -> Self {
        Self {
            pattern: Pattern::Uniform,
            stride_bytes: Some(0),
            outer_stride_bytes: None,
            element_bytes: access.element_bytes,
            is_ordered: false,
            address_source: access.facts.stride_source,
        }
    }
}
