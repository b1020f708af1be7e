//! The state of one stream on one object.

use std::ops::Range;

use stridescope_profile::LINE_BYTES;

use super::inference::{MajorityVote, ObjectEvidence};
use super::line_sample::LineSample;
use super::line_use::LineUse;
use super::stride_histogram::StrideHistogram;
use crate::{ObjectId, ObjectResolver};

/// The most cache lines of one run that are added to the line sample.
const MAX_SAMPLED_LINES: u64 = 1 << 26;

const MAX_SPACED_VALUES: usize = 64;

const MIN_STABLE_EXECUTIONS: u64 = 8192;

/// The detector's segment number never reaches this.
const NO_SEGMENT: u32 = u32::MAX;

pub struct StreamState {
    pub stream: u32,
    pub object: ObjectId,
    pub executions: u64,
    /// The executions that were only counted, and are not in the history.
    pub counted_executions: u64,
    /// The last addresses of the count-only batches, which show the extent of their executions.
    pub counted_addresses: SpacedSample,
    /// Executions, each times the weight of its batch.
    pub weighted_executions: f64,
    /// The weighted bytes that masks excluded from those executions.
    pub masked_off_bytes: f64,
    pub line_use: LineUse,
    /// From the start of the lowest block of the object that it accessed to the end of the highest.
    pub object_bounds: Range<u64>,
    pub evidence: ObjectEvidence,
    /// No stride is computed between addresses of different segments.
    segment: u32,
    run: Run,
    pub last_address: u64,
    /// Allocated at the end of the first run, which most streams of a large program never reach.
    history: Option<Box<History>>,
}

/// Up to `MAX_SPACED_VALUES` values of a sequence, evenly spaced over all of it.
#[derive(Default)]
pub struct SpacedSample {
    pub values: Vec<u64>,
    sequence_length: u32,
    spacing_log2: u32,
}

impl SpacedSample {
    #[inline]
    fn add_value(&mut self, value: u64) {
        self.sequence_length = self.sequence_length.wrapping_add(1);
        if self.sequence_length.trailing_zeros() < self.spacing_log2 {
            return;
        }
        self.values.push(value);
        if self.values.len() == MAX_SPACED_VALUES {
            self.values = self.values.iter().copied().skip(1).step_by(2).collect();
            self.spacing_log2 += 1;
        }
    }
}

/// Consecutive equal strides.
#[derive(Clone, Copy, Default, PartialEq)]
struct Run {
    last: u64,
    stride: i64,
    strides: u64,
}

#[derive(Clone)]
pub struct History {
    pub strides: StrideHistogram,
    pub lines: LineSample,
    /// The number of trace segments: sequences of addresses with no gap.
    pub segment_count: u64,
    /// The distance between the starts of successive runs of a segment, which is the stride of the outer loop.
    pub run_spacing: MajorityVote<i64>,
    last_start_address: Option<u64>,
    /// How often an address was in a different cache line than its predecessor.
    pub line_visits: u64,
    pub lowest: u64,
    pub highest: u64,
    /// The last long run that was added to the line sample in this segment. A repeat of it is skipped.
    sampled_run: Run,
}

impl StreamState {
    pub fn new(stream: u32, object: ObjectId, object_bounds: Range<u64>) -> Self {
        Self {
            stream,
            object,
            executions: 0,
            counted_executions: 0,
            counted_addresses: SpacedSample::default(),
            weighted_executions: 0.0,
            masked_off_bytes: 0.0,
            line_use: LineUse::default(),
            object_bounds,
            evidence: ObjectEvidence::default(),
            segment: NO_SEGMENT,
            run: Run::default(),
            last_address: 0,
            history: None,
        }
    }

    /// Adds the prefix of `addresses` that is in `bounds`, and returns its length. The first address must be in
    /// `bounds`.
    pub fn add_addresses(&mut self, addresses: &[u64], bounds: &Range<u64>, segment: u32, weight: f64) -> usize {
        let is_inside = |address: u64| address.wrapping_sub(bounds.start) < bounds.end - bounds.start;
        self.extend_run(addresses[0], segment);
        let mut run = self.run;
        let mut consumed = 1;
        while let Some(&address) = addresses.get(consumed).filter(|&&address| is_inside(address)) {
            let stride = address.wrapping_sub(run.last) as i64;
            if stride == run.stride {
                let count = 1 + count_strides(&addresses[consumed..], stride, bounds);
                consumed += count;
                run = Run { last: addresses[consumed - 1], stride, strides: run.strides + count as u64 };
            } else {
                self.history.get_or_insert_with(|| History::new(run)).add_run(run);
                consumed += 1;
                run = Run { last: address, stride, strides: 1 };
            }
        }
        self.run = run;
        self.add_executions(consumed as u64, weight, run.last);
        consumed
    }

    /// Whether enough executions have been analysed that a sample of the rest suffices.
    pub fn is_stable(&self) -> bool {
        self.executions - self.counted_executions >= MIN_STABLE_EXECUTIONS
    }

    /// Like [`StreamEntry::add_addresses`], but only counts.
    pub fn count_addresses(&mut self, addresses: &[u64], bounds: &Range<u64>) -> usize {
        // No user address has its top bit set, so a sign bit here means one is outside.
        let last = bounds.end.min(1 << 63) - 1;
        let sign_bits = addresses
            .iter()
            .fold(0, |signs, &address| signs | address.wrapping_sub(bounds.start) | last.wrapping_sub(address));
        let is_inside = |address: &&u64| bounds.contains(address);
        let consumed = if sign_bits >> 63 == 0 {
            addresses.len()
        } else {
            1 + addresses[1..].iter().take_while(is_inside).count()
        };
        self.add_counted(consumed as u64, addresses[consumed - 1]);
        consumed
    }

    #[inline]
    pub fn add_counted(&mut self, count: u64, last_address: u64) {
        self.counted_executions += count;
        self.counted_addresses.add_value(last_address);
        self.segment = NO_SEGMENT;
        self.add_executions(count, 1.0, last_address);
    }

    /// Adds `count` addresses that are `stride` apart, as from a `rep` instruction.
    #[inline]
    pub fn add_run(&mut self, first: u64, stride: i64, count: u64, segment: u32, weight: f64) {
        self.extend_run(first, segment);
        if count > 1 {
            self.extend_run(first.wrapping_add_signed(stride), segment);
            self.run.strides += count - 2;
            self.run.last = self.run.last.wrapping_add_signed(stride.wrapping_mul(count as i64 - 2));
        }
        self.add_executions(count, weight, self.run.last);
    }

    #[inline]
    fn add_executions(&mut self, executions: u64, weight: f64, last_address: u64) {
        self.last_address = last_address;
        self.executions += executions;
        self.weighted_executions += executions as f64 * weight;
    }

    #[inline]
    fn extend_run(&mut self, address: u64, segment: u32) {
        let run = self.run;
        let stride = address.wrapping_sub(self.run.last) as i64;
        let is_continuous = std::mem::replace(&mut self.segment, segment) == segment;
        if is_continuous && (stride == run.stride || run.strides == 0) {
            self.run = Run { last: address, stride, strides: run.strides + 1 };
            return;
        }
        if self.executions > 0 || run.strides > 0 {
            let history = self.history.get_or_insert_with(|| History::new(run));
            history.add_run(run);
            if !is_continuous {
                history.start_segment(address);
            }
        }
        self.run = Run { last: address, stride, strides: is_continuous.into() };
    }

    /// Whether it has ever broken its stride.
    pub fn has_jumped(&self) -> bool {
        self.history.is_some()
    }

    /// A copy of the history that includes the unfinished run.
    pub fn build_history(&self) -> Box<History> {
        let mut history = self.history.clone().unwrap_or_else(|| History::new(self.run));
        history.add_run(self.run);
        history.lowest = history.lowest.min(self.last_address);
        history.highest = history.highest.max(self.last_address);
        history
    }

    #[inline]
    pub fn collect_evidence(&mut self, addresses: &[u64], block_start: u64, objects: &dyn ObjectResolver) {
        if self.object == ObjectId::UNKNOWN {
            objects.add_evidence(addresses, &mut self.evidence);
        } else if self.evidence.needs_positions() {
            for index in [0, 1, addresses.len() / 2, addresses.len().wrapping_sub(1)] {
                let find_position = |&address| objects.find_position(self.object, address, block_start);
                self.evidence.add_position(addresses.get(index).and_then(find_position));
            }
        }
    }

    /// Its object or, if that is unknown, the inferred one.
    pub fn get_named_object(&self) -> ObjectId {
        self.evidence.infer_object().unwrap_or(self.object)
    }
}

/// How many addresses after the first continue with `stride`, inside `bounds`.
#[inline]
fn count_strides(addresses: &[u64], stride: i64, bounds: &Range<u64>) -> usize {
    const LANES: usize = 8;
    let is_next = |pair: &[u64]| pair[1].wrapping_sub(pair[0]) == stride as u64 && bounds.contains(&pair[1]);
    let mut count = addresses.windows(2).take(LANES).take_while(|pair| is_next(pair)).count();
    if count < LANES {
        return count;
    }
    // A long run: compare without branches, which the compiler turns into vector code.
    while let Some(next) = addresses.get(count..=count + LANES)
        && (0..LANES).fold(0, |mismatch, lane| mismatch | next[lane + 1].wrapping_sub(next[lane]) ^ stride as u64) == 0
        && bounds.contains(&next[LANES])
    {
        count += LANES;
    }
    count + addresses[count..].windows(2).take_while(|pair| is_next(pair)).count()
}

impl Run {
    /// The address before its first stride.
    fn get_start_address(self) -> u64 {
        self.last.wrapping_sub((self.stride as u64).wrapping_mul(self.strides))
    }
}

impl History {
    #[cold]
    fn new(first: Run) -> Box<Self> {
        let start_address = first.get_start_address();
        let mut history = Box::new(Self {
            strides: StrideHistogram::default(),
            lines: LineSample::default(),
            segment_count: 0,
            run_spacing: MajorityVote::default(),
            last_start_address: None,
            line_visits: 1,
            lowest: start_address,
            highest: start_address,
            sampled_run: Run::default(),
        });
        history.start_segment(start_address);
        history
    }

    fn start_segment(&mut self, first_address: u64) {
        self.segment_count += 1;
        self.last_start_address = None;
        self.sampled_run = Run::default();
        self.lowest = self.lowest.min(first_address);
        self.highest = self.highest.max(first_address);
        self.lines.add_address(first_address, self.segment_count);
    }

    #[inline]
    fn add_run(&mut self, run: Run) {
        self.lowest = self.lowest.min(run.last);
        self.highest = self.highest.max(run.last);
        if run.strides > 0 {
            self.strides.add_stride(run.stride, run.strides);
        }
        if run.strides > 1 {
            return self.add_lines(run);
        }
        self.lines.add_address(run.last, self.segment_count);
        self.line_visits += u64::from(run.stride.unsigned_abs() >= LINE_BYTES);
    }

    fn add_lines(&mut self, run: Run) {
        let start_address = run.get_start_address();
        let size = run.stride.unsigned_abs();
        let low = start_address.min(run.last);
        let high = start_address.max(run.last);
        self.lowest = self.lowest.min(low);
        self.highest = self.highest.max(high);
        let (lines, spacing) =
            if size < LINE_BYTES { (high / LINE_BYTES - low / LINE_BYTES, LINE_BYTES) } else { (run.strides, size) };
        // A run that wraps around the address space spans far more lines than it visits.
        let lines = lines.min(run.strides);
        self.line_visits += lines;
        if let Some(last_start_address) = self.last_start_address.replace(start_address) {
            self.run_spacing.add_vote(start_address.wrapping_sub(last_start_address) as i64);
        }
        if lines > 8 && std::mem::replace(&mut self.sampled_run, run) == run {
            return;
        }
        for index in 0..=lines.min(MAX_SAMPLED_LINES) {
            self.lines.add_address(low.wrapping_add(index.wrapping_mul(spacing)).min(high), self.segment_count);
        }
    }
}
