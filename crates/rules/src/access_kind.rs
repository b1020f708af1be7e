//! Predicates on irregular access streams. The cache-line rules use them so that no stream matches two rules.

use stridescope_profile::{AccessStream, AddressSource, Op, PAGE_BYTES, Pattern, StrideBin};

/// An ordered stream is a series of sorted lists if this fraction of its strides goes back to start another list,
/// and more than `MIN_PAGE_CROSSING_FRACTION` of them leave the page.
const MIN_RESTART_FRACTION: f64 = 0.005;
const MIN_PAGE_CROSSING_FRACTION: f64 = 0.5;

/// Hardware prefetchers follow an ordered stream, even one with gaps.
pub fn is_unordered(stream: &AccessStream) -> bool {
    stream.pattern == Pattern::Irregular && (!stream.is_ordered || is_series_of_sparse_lists(stream))
}

/// Where the code is not known, an unordered stream is assumed to use an index array.
pub fn is_indexed(stream: &AccessStream) -> bool {
    is_unordered(stream) && stream.address_source.is_none_or(|source| source == AddressSource::Index)
}

/// Whether `line_streams` has an indexed store to the object of `stream`, as `a[index[i]] += x` does for its load.
pub fn has_indexed_store(stream: &AccessStream, line_streams: &[&AccessStream]) -> bool {
    line_streams.iter().any(|other| other.op == Op::Store && other.object == stream.object && is_indexed(other))
}

/// Whether each of its loads yields the address of the next.
pub fn is_chase_leader(stream: &AccessStream) -> bool {
    stream.address_source == Some(AddressSource::Chase)
}

/// The sorted adjacency lists of a graph mostly ascend, but leave the page at each stride and soon restart.
fn is_series_of_sparse_lists(stream: &AccessStream) -> bool {
    const PAGE_STRIDE: i64 = PAGE_BYTES as i64;
    let count_strides = |is_counted: fn(&&StrideBin) -> bool| {
        stream.strides.iter().filter(is_counted).map(|bin| bin.count as f64).sum::<f64>()
    };
    let forward_count = count_strides(|bin| bin.min_bytes >= PAGE_STRIDE);
    let backward_count = count_strides(|bin| bin.max_bytes <= -PAGE_STRIDE);
    let total_count = count_strides(|_| true);
    forward_count + backward_count > MIN_PAGE_CROSSING_FRACTION * total_count
        && forward_count.min(backward_count) >= MIN_RESTART_FRACTION * total_count
}
