//! The minimum and the maximum of each word of a block's records in a burst.
//!
//! They bound all of a stream's addresses. If one object contains that range, an exact run can count the accesses
//! without computing their addresses.

// Other architectures only replay recordings, and compute every address.
#![cfg_attr(not(target_arch = "x86_64"), allow(unused))]

use std::ops::RangeInclusive;

use stridescope_x86::plan::{Address, Origin};

/// The 32-bit halves of four words. They are compared separately, as AVX2 has no 64-bit minimum.
type Halves = [u32; 8];

/// For fewer records it would cost more than it saves.
const MIN_RECORDS: usize = 12;

#[derive(Default)]
pub struct WordBounds(Vec<[Halves; 2]>);

impl WordBounds {
    /// Measures the records at `offsets`, which have `words` words each, unless there are too few.
    pub fn measure_records(&mut self, records: &[u64], offsets: &[u16], words: usize) {
        self.0.clear();
        // The last chunk extends past its record. The header word is skipped.
        let chunk_count = (words - 1).div_ceil(4);
        #[cfg(target_arch = "x86_64")]
        if offsets.len() >= MIN_RECORDS && is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2.
            self.0.extend(
                (0..chunk_count).map_while(|chunk| unsafe { measure_chunk(records.get(1 + 4 * chunk..)?, offsets) }),
            );
        }
    }

    /// A range that contains every address of `form`, and possibly others.
    pub fn get_address_range(&self, form: &Address) -> Option<RangeInclusive<u64>> {
        let range = |word: Option<u8>| {
            let Some(word) = word else { return Some((0, 0)) };
            let word = usize::from(word).checked_sub(1)?;
            let [minimum, maximum] = self.0.get(word / 4)?;
            let low = word % 4 * 2;
            let start = u64::from(minimum[low + 1]) << 32 | u64::from(minimum[low]);
            (minimum[low + 1] == maximum[low + 1]).then(|| (start, u64::from(maximum[low] - minimum[low])))
        };
        if form.origin != Origin::Zero || form.is_narrow || self.0.is_empty() {
            return None;
        }
        let (base, base_span) = range(form.base)?;
        let (index, index_span) = range(form.index)?;
        let scale = u64::from(form.scale);
        let lowest = base.wrapping_add(index.wrapping_mul(scale)).wrapping_add(form.displacement);
        Some(lowest..=lowest.checked_add(base_span + index_span * scale)?)
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn measure_chunk(words: &[u64], offsets: &[u16]) -> Option<[Halves; 2]> {
    use std::arch::x86_64::{__m256i, _mm256_max_epu32, _mm256_min_epu32};
    let load_chunk = |offset: u16| {
        words
            .get(usize::from(offset)..)?
            .first_chunk()
            .map(|&chunk: &[u64; 4]| -> __m256i { zerocopy::transmute!(chunk) })
    };
    let first = load_chunk(*offsets.first()?)?;
    let mut minimum = first;
    let mut maximum = first;
    let (&last, others) = offsets.split_last()?;
    for &offset in others {
        let chunk = load_chunk(offset)?;
        minimum = _mm256_min_epu32(minimum, chunk);
        maximum = _mm256_max_epu32(maximum, chunk);
    }
    // The burst can end inside the last record's chunk.
    let rest = words.get(usize::from(last)..)?;
    let chunk: __m256i =
        zerocopy::transmute!(std::array::from_fn::<u64, 4, _>(|word| rest.get(word).copied().unwrap_or(0)));
    Some(
        [_mm256_min_epu32(minimum, chunk), _mm256_max_epu32(maximum, chunk)].map(|halves| zerocopy::transmute!(halves)),
    )
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::super::operand::compute_address;
    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn the_range_contains_every_address(
            starts in prop::array::uniform7(prop_oneof![Just(0u64), Just(u64::from(u32::MAX) - 99), any::<u64>()]),
            offsets_from_start in prop::collection::vec(-9i64..200, 7 * 20),
            (base, index, scale, displacement) in (1u8..7, prop::option::of(1u8..7), 0u8..4, any::<i32>()),
        ) {
            let records: Vec<_> = (0..).zip(offsets_from_start).map(|(position, offset): (usize, _)| starts[position % 7].wrapping_add_signed(offset)).collect();
            let offsets = Vec::from_iter((0..20).map(|record| 7 * record));
            let mut extremes = WordBounds::default();
            let form = Address { origin: Origin::Zero, base: Some(base), index, scale: 1 << scale, displacement: displacement as u64, is_narrow: false };
            extremes.measure_records(&records, &offsets, 7);
            let is_far_from_carry = |word: u8| (1000..u32::MAX - 1000).contains(&(starts[usize::from(word)] as u32));
            match extremes.get_address_range(&form) {
                Some(range) => prop_assert!(offsets.iter().all(|&position| range.contains(&compute_address(&form, &records[usize::from(position)..], 0)))),
                None => prop_assert!(!is_far_from_carry(base) || index.is_some_and(|index| !is_far_from_carry(index)) || !is_x86_feature_detected!("avx2")),
            }
        }
    }
}
