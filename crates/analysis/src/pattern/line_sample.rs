//! A uniform sample of the distinct cache lines of a stream: those whose hash is at most a threshold.
//!
//! The sample size gives the distinct count to about 8%. Each entry also counts the trace segments that
//! contain its line, which shows how many lines the unrecorded part of the run would add.

use stridescope_profile::LINE_BYTES;

const MIN_SLOTS: usize = 4;
const MAX_SLOTS: usize = 256;

/// ```text
/// | segment count: 2 bits, saturating | latest segment: 14 bits | low 48 bits of the first address in the line |
/// ```
#[derive(Clone, Copy, Default)]
struct Entry(u64);

const ADDRESS_MASK: u64 = (1 << 48) - 1;
const SEGMENT_MASK: u64 = (1 << 14) - 1;

impl Entry {
    fn new(address: u64, segment: u64, segment_count: u64) -> Self {
        Self(segment_count.min(3) << 62 | (segment & SEGMENT_MASK) << 48 | address & ADDRESS_MASK)
    }

    /// Zero for an empty slot.
    fn get_segment_count(self) -> u64 {
        self.0 >> 62
    }
}

#[derive(Clone)]
pub struct LineSample {
    /// An open-addressing hash table that is at most three quarters full.
    slots: Box<[Entry]>,
    entry_count: usize,
    pub max_hash: u64,
}

impl Default for LineSample {
    fn default() -> Self {
        Self { slots: vec![Entry::default(); MIN_SLOTS].into(), entry_count: 0, max_hash: u64::MAX }
    }
}

#[inline]
fn hash_line(address: u64) -> u64 {
    // A single multiplication would select evenly spaced lines, which alias with strides.
    let hash = ((address & ADDRESS_MASK) / LINE_BYTES).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash ^ hash >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

impl LineSample {
    #[inline]
    pub fn add_address(&mut self, address: u64, segment: u64) {
        let hash = hash_line(address);
        if hash > self.max_hash {
            return;
        }
        let slot = self.find_slot(address, hash);
        if slot.get_segment_count() == 0 {
            *slot = Entry::new(address, segment, 1);
            self.entry_count += 1;
            while self.entry_count > self.slots.len() / 4 * 3 {
                self.rehash();
            }
        } else if (slot.0 >> 48 ^ segment) & SEGMENT_MASK != 0 {
            *slot = Entry::new(slot.0, segment, slot.get_segment_count() + 1);
        }
    }

    /// The entry of the line at `address`, or the empty slot for it.
    #[inline]
    fn find_slot(&mut self, address: u64, hash: u64) -> &mut Entry {
        let index_mask = self.slots.len() - 1;
        let mut index = (hash >> 24) as usize & index_mask;
        while self.slots[index].get_segment_count() != 0 && (self.slots[index].0 ^ address) & ADDRESS_MASK >= LINE_BYTES
        {
            index = (index + 1) & index_mask;
        }
        &mut self.slots[index]
    }

    /// Grows the table or, at `MAX_SLOTS`, lowers the threshold.
    #[cold]
    fn rehash(&mut self) {
        if self.slots.len() == MAX_SLOTS {
            self.max_hash -= self.max_hash.div_ceil(4);
        }
        let empty_slots = vec![Entry::default(); MAX_SLOTS.min(4 * self.slots.len())].into();
        let entries = std::mem::replace(&mut self.slots, empty_slots);
        self.entry_count = 0;
        for entry in entries {
            let hash = hash_line(entry.0);
            if entry.get_segment_count() != 0 && hash <= self.max_hash {
                *self.find_slot(entry.0, hash) = entry;
                self.entry_count += 1;
            }
        }
    }

    /// The address and segment count (1 to 3) of each line whose hash is at most `max_hash`.
    /// `lowest_address` supplies the address bits that an entry omits.
    pub fn list_lines(&self, max_hash: u64, lowest_address: u64) -> impl Iterator<Item = (u64, u64)> {
        let entries =
            self.slots.iter().filter(move |entry| entry.get_segment_count() != 0 && hash_line(entry.0) <= max_hash);
        entries.map(move |entry| {
            (
                lowest_address.wrapping_add(entry.0.wrapping_sub(lowest_address) & ADDRESS_MASK),
                entry.get_segment_count(),
            )
        })
    }
}

/// The fraction of all lines that a sample with this threshold contains.
pub fn get_sampling_rate(max_hash: u64) -> f64 {
    max_hash as f64 / u64::MAX as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distinct_and_segment_counts_hold_for_any_size_and_stride() {
        const BASE: u64 = 0xffff_7f00_0000_0000;
        for (line_count, stride) in [(10, 1), (1000, 1), (50_000, 64), (1_000_000, 3)] {
            let mut sample = LineSample::default();
            for segment in [1, 1, 2] {
                (0..line_count).for_each(|index| sample.add_address(BASE + index * stride * LINE_BYTES, segment));
            }
            let lines: Vec<_> = sample.list_lines(sample.max_hash, BASE).collect();
            let ratio = lines.len() as f64 / get_sampling_rate(sample.max_hash) / line_count as f64;
            assert!((0.75..1.3).contains(&ratio), "{line_count} lines: {ratio}");
            assert!(
                lines
                    .iter()
                    .all(|&(address, count)| (address - BASE).is_multiple_of(stride * LINE_BYTES) && count == 2)
            );
        }
    }
}
