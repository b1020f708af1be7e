//! Chooses which allocations to emit, and remembers them until they are freed.
//!
//! Emitting costs as much as fifty calls of `malloc`, so it is rate-limited. A call path's first allocations are all
//! emitted, as are large ones; of many small ones, only a sample. Each call path also has samples of its own, so that a
//! path with few blocks is not lost among the others.

use core::cell::Cell;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::message::HeapChange;

const ALWAYS_EMITTED_BYTES: usize = 1 << 20;
/// From this size on an allocation is emitted while the token bucket is not empty.
const ARRAY_BYTES: usize = 1 << 10;
/// A smaller array takes less time to fill than to emit, so it costs more tokens.
const LARGE_ARRAY_BYTES: usize = 64 << 10;
const SMALL_ARRAY_COST: u32 = 6;
const SMALL_ALLOCATIONS_PER_SAMPLE: u32 = 251;
const CALL_PATHS: usize = 1024;

/// What each timer sample adds to the token buckets, and how many periods' tokens a bucket holds.
const ARRAY_TOKENS_PER_PERIOD: u32 = 32;
const SAMPLE_TOKENS_PER_PERIOD: u32 = 8;
const BUCKET_PERIODS: u32 = 64;

const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// One thread's token buckets. A signal may interrupt an update, which at worst miscounts by one.
pub struct AllocationSampler {
    /// For each hash of a call path. While negative, it counts up through the first allocations, which are emitted
    /// whatever their size. After that it counts those that are only sampled, and saturates.
    path_counts: [Cell<i16>; CALL_PATHS],
    until_sample: Cell<u32>,
    array_tokens: Cell<u32>,
    sample_tokens: Cell<u32>,
    is_exact: bool,
}

impl AllocationSampler {
    pub fn new(is_exact: bool) -> Self {
        Self {
            path_counts: core::array::from_fn(|_| Cell::new(if is_exact { -256 } else { -8 })),
            until_sample: Cell::new(SMALL_ALLOCATIONS_PER_SAMPLE),
            array_tokens: Cell::new(ARRAY_TOKENS_PER_PERIOD * BUCKET_PERIODS),
            sample_tokens: Cell::new(SAMPLE_TOKENS_PER_PERIOD * BUCKET_PERIODS),
            is_exact,
        }
    }

    pub fn refill_buckets(&self) {
        self.array_tokens
            .set((self.array_tokens.get() + ARRAY_TOKENS_PER_PERIOD).min(ARRAY_TOKENS_PER_PERIOD * BUCKET_PERIODS));
        self.sample_tokens
            .set((self.sample_tokens.get() + SAMPLE_TOKENS_PER_PERIOD).min(SAMPLE_TOKENS_PER_PERIOD * BUCKET_PERIODS));
    }

    /// How to emit an allocation, if at all. `caller` points at the call's return address: with the stack depth, that
    /// tells apart most paths through a wrapper such as `operator new`.
    #[inline(always)]
    pub fn sample_allocation(&self, caller: &u64, bytes: usize) -> Option<HeapChange> {
        let path = (*caller ^ (core::ptr::from_ref(caller) as u64) << 16 ^ u64::from(bytes.leading_zeros()) << 8)
            .wrapping_mul(HASH_MULTIPLIER);
        let path_count = &self.path_counts[(path >> (64 - CALL_PATHS.ilog2())) as usize];
        let count = path_count.get().saturating_add(1);
        if count <= 0 {
            path_count.set(count);
            return Some(HeapChange::Allocated);
        }
        if bytes >= ARRAY_BYTES && (bytes >= ALWAYS_EMITTED_BYTES || self.is_exact || self.take_array_tokens(bytes)) {
            return Some(HeapChange::Allocated);
        }
        path_count.set(count);
        let is_power_of_four = count & (count - 1) == 0 && count & 0x5555 != 0;
        if is_power_of_four {
            return Some(HeapChange::AllocatedSample);
        }
        if take_token(&self.until_sample) {
            return None;
        }
        self.until_sample.set(SMALL_ALLOCATIONS_PER_SAMPLE - 1);
        take_token(&self.sample_tokens).then_some(HeapChange::AllocatedSample)
    }

    /// Small arrays leave half of the bucket to large ones.
    fn take_array_tokens(&self, bytes: usize) -> bool {
        let (cost, reserve) = if bytes < LARGE_ARRAY_BYTES {
            (SMALL_ARRAY_COST, ARRAY_TOKENS_PER_PERIOD * BUCKET_PERIODS / 2)
        } else {
            (1, 0)
        };
        let left = self.array_tokens.get().checked_sub(cost).filter(|&left| left >= reserve);
        left.map(|left| self.array_tokens.set(left)).is_some()
    }
}

#[inline(always)]
fn take_token(tokens: &Cell<u32>) -> bool {
    tokens.get().checked_sub(1).map(|left| tokens.set(left)).is_some()
}

/// The emitted blocks, as four 16-bit tags in each word, so that `free` needs one load. A block that finds its word
/// full is never emitted as freed; the next one at its address replaces it.
static EMITTED_BLOCKS: [AtomicU64; 1 << 15] = [const { AtomicU64::new(0) }; _];

#[inline(always)]
fn get_word_and_tag(block: u64) -> (&'static AtomicU64, u64) {
    let hash = block.wrapping_mul(HASH_MULTIPLIER);
    (&EMITTED_BLOCKS[(hash >> 49) as usize], hash >> 33 & 0xffff | 1)
}

/// The shift of a lane that holds this tag.
#[inline(always)]
fn find_tag(word: u64, tag: u64) -> Option<u32> {
    const LANES: u64 = 0x0001_0001_0001_0001;
    let difference = word ^ (tag * LANES);
    let zero_lanes = difference.wrapping_sub(LANES) & !difference & LANES << 15;
    (zero_lanes != 0).then(|| zero_lanes.trailing_zeros() - 15)
}

pub fn insert_block(block: u64) {
    let (word, tag) = get_word_and_tag(block);
    let _ = word.try_update(Relaxed, Relaxed, |word| find_tag(word, 0).map(|shift| word | tag << shift));
}

#[inline(always)]
pub fn contains_block(block: u64) -> bool {
    let (word, tag) = get_word_and_tag(block);
    find_tag(word.load(Relaxed), tag).is_some()
}

pub fn remove_block(block: u64) {
    let (word, tag) = get_word_and_tag(block);
    let _ = word.try_update(Relaxed, Relaxed, |word| find_tag(word, tag).map(|shift| word & !(0xffff << shift)));
}
