//! How much of each fetched cache line is used, from a model of a first-level cache.
//!
//! Bytes count whichever access uses them, so three source lines that each read one field of a small structure waste
//! nothing. The cache is empty at the start of each segment. Lines that are still resident at its end count with their
//! use so far, which slightly understates it.

use stridescope_profile::LINE_BYTES;

/// 32 KiB, the minimum of current x86-64 cores.
const SET_COUNT: usize = 64;
const WAY_COUNT: usize = 8;

/// The totals of one stream state over all its segments.
#[derive(Clone, Copy, Default)]
pub struct LineUse {
    pub executions: u64,
    /// The cache lines that this stream fetched, and their bytes that any stream used.
    pub fetched_lines: u64,
    pub fetched_used_bytes: u64,
    /// The same for the cache lines that it accessed, whichever stream fetched them.
    pub touched_lines: u64,
    pub touched_used_bytes: u64,
    /// The sum over segments of its address range's length times its executions.
    pub span_sum: f64,
    /// Sums over its accesses: their count, and the bit length of the distance from the previous access of any
    /// instruction of the same source line to the same object.
    distance_count: u64,
    distance_bits: u64,
}

impl LineUse {
    pub fn merge(&mut self, other: &Self) {
        self.executions += other.executions;
        self.fetched_lines += other.fetched_lines;
        self.fetched_used_bytes += other.fetched_used_bytes;
        self.touched_lines += other.touched_lines;
        self.touched_used_bytes += other.touched_used_bytes;
        self.span_sum += other.span_sum;
        self.distance_count += other.distance_count;
        self.distance_bits += other.distance_bits;
    }

    #[inline]
    pub fn add_distance(&mut self, bytes: u64) {
        self.distance_count += 1;
        self.distance_bits += u64::from(u64::BITS - bytes.leading_zeros());
    }

    /// The geometric mean of the distances, to within a factor of 2.
    pub fn get_typical_distance(&self) -> Option<f64> {
        (self.distance_count > 0).then(|| (self.distance_bits as f64 / self.distance_count as f64).exp2())
    }

    pub fn get_used_fraction(&self) -> Option<f64> {
        // The store of `a[i] += x` fetches almost nothing, so it is measured by the lines that the load fetched.
        let (used, lines) = if self.fetched_lines * 50 >= self.touched_lines {
            (self.fetched_used_bytes, self.fetched_lines)
        } else {
            (self.touched_used_bytes, self.touched_lines)
        };
        (lines > 0).then(|| used as f64 / (lines * LINE_BYTES) as f64)
    }
}

pub struct CacheModel {
    /// For each way, the line and its residency index. The most recently used come first.
    sets: [[(u64, u32); WAY_COUNT]; SET_COUNT],
    /// For each residency of a line, from its fetch to its eviction, a bit for each byte that was used.
    residencies: Vec<u64>,
}

/// An access to a line during one of its residencies.
#[derive(Clone, Copy)]
pub struct LineVisit {
    pub residency: u32,
    pub is_fetch: bool,
}

impl Default for CacheModel {
    fn default() -> Self {
        Self { sets: [[(u64::MAX, 0); WAY_COUNT]; SET_COUNT], residencies: Vec::new() }
    }
}

impl CacheModel {
    #[inline]
    pub fn add_access(&mut self, mut address: u64, mut bytes: u64, mut on_visit: impl FnMut(LineVisit)) {
        while bytes > 0 {
            let line = address / LINE_BYTES;
            let offset = address % LINE_BYTES;
            let bytes_in_line = bytes.min(LINE_BYTES - offset);
            let set = &mut self.sets[line as usize % SET_COUNT];
            let found = set.iter().position(|way| way.0 == line);
            let residency = found.map_or(self.residencies.len() as u32, |way| set[way].1);
            if found.is_none() {
                self.residencies.push(0);
            }
            for way in (0..found.unwrap_or(WAY_COUNT - 1)).rev() {
                set[way + 1] = set[way];
            }
            set[0] = (line, residency);
            self.residencies[residency as usize] |= u64::MAX >> (LINE_BYTES - bytes_in_line) << offset;
            on_visit(LineVisit { residency, is_fetch: found.is_none() });
            address = address.wrapping_add(bytes_in_line);
            bytes -= bytes_in_line;
        }
    }

    pub fn count_used_bytes(&self, residency: u32) -> u64 {
        self.residencies[residency as usize].count_ones().into()
    }
}
