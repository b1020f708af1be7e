//! A bounded histogram of the strides between successive addresses.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use stridescope_profile::StrideBin;

const CANDIDATE_COUNT: usize = 8;

/// Size classes are powers of four. The last one includes all larger sizes.
const SIZE_CLASSES: usize = 18;

#[derive(Clone, Default)]
pub struct StrideHistogram {
    candidates: [Candidate; CANDIDATE_COUNT],
    /// The counts by size class: negative strides, then the others.
    sizes: [[u64; SIZE_CLASSES]; 2],
}

/// The candidate of a majority vote among the strides that hash to this slot.
#[derive(Clone, Copy, Default)]
struct Candidate {
    stride: i64,
    /// Its occurrences since it became the candidate: a lower bound.
    count: u64,
    lead: u64,
}

#[inline]
fn get_size_class(stride: i64) -> usize {
    (((stride.unsigned_abs() << 1 | 1).ilog2() as usize).div_ceil(2)).min(SIZE_CLASSES - 1)
}

impl StrideHistogram {
    #[inline]
    pub fn add_stride(&mut self, stride: i64, count: u64) {
        self.sizes[usize::from(stride >= 0)][get_size_class(stride)] += count;
        // Each stride has two slots, so that two frequent ones rarely collide.
        let first = ((stride as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CANDIDATE_COUNT.ilog2())) as usize;
        let a = &self.candidates[first];
        let b = &self.candidates[first ^ 1];
        let uses_second_slot = (a.stride != stride) & ((b.stride == stride) | (b.lead < a.lead));
        let candidate = &mut self.candidates[first ^ usize::from(uses_second_slot)];
        *candidate = if candidate.stride == stride {
            Candidate { stride, count: candidate.count + count, lead: candidate.lead + count }
        } else if candidate.lead >= count {
            Candidate { lead: candidate.lead - count, ..*candidate }
        } else {
            Candidate { stride, count, lead: count - candidate.lead }
        };
    }

    pub fn count_backward(&self) -> u64 {
        self.sizes[0].iter().sum()
    }

    pub fn count_forward(&self) -> u64 {
        self.sizes[1][1..].iter().sum()
    }

    /// The count of strides of 256 bytes or more, in either direction.
    pub fn count_large(&self) -> u64 {
        self.sizes.iter().flat_map(|sizes| &sizes[get_size_class(256)..]).sum()
    }

    pub fn count_all(&self) -> u64 {
        self.count_backward() + self.count_forward() + self.sizes[1][0]
    }

    /// Strides with their counts, the most frequent first.
    pub fn list_frequent(&self) -> Vec<(i64, u64)> {
        let candidates = self.candidates.iter().filter(|candidate| candidate.count > 0);
        let mut strides: Vec<_> = candidates.map(|candidate| (candidate.stride, candidate.count)).collect();
        strides.sort_unstable_by_key(|&(stride, count)| (Reverse(count), stride.unsigned_abs(), stride));
        strides
    }
}

/// Merges the histograms of several instructions. Every stride is in exactly one bin.
pub fn build_bins<'a>(histograms: impl Iterator<Item = &'a StrideHistogram>) -> Vec<StrideBin> {
    let mut bins = BTreeMap::<(i64, i64), u64>::new();
    for strides in histograms {
        let mut sizes = strides.sizes;
        for (stride, count) in strides.list_frequent() {
            if count * 50 >= strides.count_all() && (count > 1 || strides.count_all() == 1) {
                sizes[usize::from(stride >= 0)][get_size_class(stride)] -= count;
                *bins.entry((stride, stride)).or_default() += count;
            }
        }
        for (is_forward, counts) in [false, true].into_iter().zip(sizes) {
            for (class, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
                let smallest = (1 << (2 * class)) / 4;
                let largest = if class == SIZE_CLASSES - 1 { i64::MAX } else { (1 << (2 * class)) - 1 };
                *bins.entry(if is_forward { (smallest, largest) } else { (-largest, -smallest) }).or_default() += count;
            }
        }
    }
    bins.into_iter().map(|((min_bytes, max_bytes), count)| StrideBin { min_bytes, max_bytes, count }).collect()
}
