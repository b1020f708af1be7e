//! Finds the arrays that are partitioned among the threads of a team.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{Allocation, ObjectId};

/// Smaller allocations span too few pages for their placement to matter.
const MIN_BYTES: u64 = 64 << 10;

/// With fewer samples, a thread's range is unreliable.
const MIN_SAMPLES: u32 = 2;

/// The ranges' lengths may add up to this many times the length of their union.
const MAX_OVERLAP: f64 = 1.25;

/// The ranges must span this fraction of the allocation.
const MIN_SPREAD: f64 = 0.25;

#[derive(Clone, Default)]
pub struct Partitions {
    /// By object and site, then by thread index.
    ranges: FxHashMap<(ObjectId, u32), BTreeMap<u32, ThreadRange>>,
}

/// The sampled range of one thread, as fractions of the allocation.
#[derive(Clone, Copy)]
struct ThreadRange {
    low: f64,
    high: f64,
    samples: u32,
    bytes: u64,
}

pub struct Partition {
    pub site: u32,
    pub threads: u32,
    /// The largest allocation that it was seen in.
    pub bytes: u64,
}

impl Partitions {
    /// Adds a sample of the addresses of `site` in `allocation`.
    pub fn add_sample(&mut self, site: u32, thread_index: u32, allocation: &Allocation, addresses: &[u64]) {
        let start = allocation.range.start;
        let bytes = allocation.range.end - allocation.range.start;
        if allocation.object <= ObjectId::STACK || bytes < MIN_BYTES {
            return;
        }
        let offsets = addresses.iter().map(|address| address.wrapping_sub(start)).filter(|&offset| offset < bytes);
        let (low, high) = offsets.fold((bytes, 0), |(low, high), offset| (low.min(offset), high.max(offset + 1)));
        let low = low as f64 / bytes as f64;
        let high = high as f64 / bytes as f64;
        let range = self
            .ranges
            .entry((allocation.object, site))
            .or_default()
            .entry(thread_index)
            .or_insert(ThreadRange { low, high, samples: 0, bytes });
        *range = ThreadRange {
            low: range.low.min(low),
            high: range.high.max(high),
            samples: range.samples.saturating_add(1),
            bytes: range.bytes.max(bytes),
        };
    }

    /// For each partitioned object, the partitioning site with the most samples.
    pub fn find_partitions(&self) -> FxHashMap<ObjectId, Partition> {
        let mut candidates = Vec::new();
        for (&(object, site), thread_ranges) in &self.ranges {
            let mut ranges: Vec<_> = thread_ranges.values().filter(|range| range.samples >= MIN_SAMPLES).collect();
            ranges.sort_by(|a, b| a.low.total_cmp(&b.low));
            let (union, end) = ranges.iter().fold((0.0, 0.0f64), |(union, end), range| {
                (union + range.high.max(end) - range.low.max(end), range.high.max(end))
            });
            let lengths: f64 = ranges.iter().map(|range| range.high - range.low).sum();
            if ranges.len() >= 2
                && lengths <= MAX_OVERLAP * union
                && end - ranges[0].low >= MIN_SPREAD
                && ranges[1].low >= ranges[0].high - 0.1
            {
                candidates.push((
                    ranges.iter().map(|range| u64::from(range.samples)).sum::<u64>(),
                    object,
                    site,
                    ranges.len() as u32,
                    ranges[0].bytes,
                ));
            }
        }
        candidates.sort_unstable();
        candidates
            .into_iter()
            .map(|(_, object, site, threads, bytes)| (object, Partition { site, threads, bytes }))
            .collect()
    }
}
