//! The live heap blocks that were emitted as samples of their allocation sites.

use std::collections::BTreeMap;
use std::ops::Range;

use super::BlockOwner;
use crate::ObjectEvidence;

const MAX_BLOCKS: usize = 1 << 16;

/// An address farther than this from all sampled blocks is probably not in a small heap block.
const MAX_DISTANCE_BYTES: u64 = 32 << 20;

const FILTER_BITS: usize = 1 << 19;
const GRANULE_BYTES: u64 = 256;

/// For each batch: how many addresses are tested against the filter, and how many of them are looked up.
const MAX_FILTER_TESTS: usize = 2048;
const MAX_LOOKUPS: usize = 64;

#[derive(Clone, Default)]
pub struct SampledBlocks {
    /// By start: the end and the object. They do not overlap.
    blocks: BTreeMap<u64, (u64, BlockOwner)>,
    /// A bit for the hash of each granule that holds a block, or held one since the last rebuild.
    filter: Vec<u64>,
    marked_granules: usize,
    rebuild_threshold: usize,
}

fn hash_granule(granule: u64) -> usize {
    (granule.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILTER_BITS.ilog2())) as usize
}

impl SampledBlocks {
    /// The start of a block that overlaps `range`, and its object.
    pub fn find_overlap(&self, range: &Range<u64>) -> Option<(u64, BlockOwner)> {
        let (&start, &(end, object)) = self.blocks.range(..range.end).next_back()?;
        (end > range.start).then_some((start, object))
    }

    pub fn remove(&mut self, start: u64) {
        self.blocks.remove(&start);
    }

    /// `range` overlaps no other block.
    pub fn insert(&mut self, range: Range<u64>, object: BlockOwner) {
        if self.blocks.len() >= MAX_BLOCKS {
            let mut is_kept = false;
            self.blocks.retain(|_, _| {
                is_kept = !is_kept;
                is_kept
            });
        }
        if self.marked_granules >= self.rebuild_threshold {
            self.filter = vec![0; FILTER_BITS / 64];
            let counts = self.blocks.iter().map(|(&start, &(end, _))| mark_granules(&mut self.filter, start..end));
            self.marked_granules = counts.sum();
            self.rebuild_threshold = 2 * self.marked_granules + FILTER_BITS / 64;
        }
        self.marked_granules += mark_granules(&mut self.filter, range.clone());
        self.blocks.insert(range.start, (range.end, object));
    }

    pub fn add_evidence(&self, addresses: &[u64], evidence: &mut ObjectEvidence) {
        let Some(&last) = addresses.last() else { return };
        let vicinity = last.saturating_sub(MAX_DISTANCE_BYTES)..last.saturating_add(MAX_DISTANCE_BYTES);
        evidence.add_batch(|| self.find_overlap(&vicinity).is_some());
        if self.blocks.is_empty() {
            return;
        }
        let candidates = addresses.iter().take(MAX_FILTER_TESTS).filter(|&&address| {
            let bit = hash_granule(address / GRANULE_BYTES);
            self.filter[bit / 64] >> (bit % 64) & 1 != 0
        });
        for &address in candidates.take(MAX_LOOKUPS) {
            if let Some((start, owner)) = self.find_overlap(&(address..address.saturating_add(1))) {
                evidence.add_hit(owner.object, owner.line_object, address - start);
            }
        }
    }
}

/// Returns the number of granules in `range`, up to the size of the filter.
fn mark_granules(filter: &mut [u64], range: Range<u64>) -> usize {
    let granules = (range.start / GRANULE_BYTES..range.end.div_ceil(GRANULE_BYTES)).take(FILTER_BITS);
    granules.map(hash_granule).fold(0, |count, bit| {
        filter[bit / 64] |= 1 << (bit % 64);
        count + 1
    })
}
