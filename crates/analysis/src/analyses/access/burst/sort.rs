//! Sorts a burst's records by block, and tracks its calls and returns in the same pass.
//!
//! This is the collector's innermost loop. A record costs one load of its block's [`Cursor`] and one store.

use std::ops::Range;

use stridescope_protocol::ring::CorruptData;
use stridescope_x86::plan::RecordHeader;

use super::ThreadAccesses;
use super::block::{Block, Blocks, Terminator};
use crate::loops::LoopId;
use crate::state::Process;
use crate::state::SharedState;
use crate::state::heap::StackFrame;
use stridescope_symbols::SiteId;

/// A bucket's initial capacity is twice its last count, up to twice this.
const MAX_INITIAL_CAPACITY: u32 = 512;

/// The offsets of a burst's records, contiguous for each instance.
#[derive(Default)]
pub struct SortedRecords {
    offsets: Vec<u16>,
    /// How much of `offsets` is allocated to buckets.
    allocated_length: u32,
    bucket_ranges: Vec<BucketRange>,
    /// The calling contexts of the buckets, concatenated.
    calls: Vec<SiteId>,
    frames: Vec<StackFrame>,
}

/// The records of one instance.
pub struct Bucket<'a> {
    pub instance: u32,
    pub offsets: &'a [u16],
    /// The calling context of the first record, if it was sampled.
    pub calls: Option<&'a [SiteId]>,
    /// The stack frames at that record.
    pub frames: &'a [StackFrame],
}

/// An instance's range of `SortedRecords::offsets`.
struct BucketRange {
    instance: u32,
    filled: Range<u32>,
    end: u32,
    /// The block whose cursor is filling it, and so has the current end of `filled`.
    active_block: Option<u32>,
    calls: Option<Range<u32>>,
    frames: Range<usize>,
}

/// By the agent's block number.
pub type Cursors = Vec<Cursor>;

/// The position for a block's next record. `next == end` selects the slow path.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    tag: u32,
    next: u32,
    end: u32,
    instance: u32,
    /// The caller that `instance` is for, if the block is library code.
    caller: SiteId,
    is_library: bool,
    /// Likewise the enclosing loop, if the block inherits it.
    enclosing: LoopId,
    inherits_loop: bool,
    transfer: Terminator,
}

impl Cursor {
    #[inline]
    fn has_other_context(&self, (caller, enclosing): (SiteId, LoopId)) -> bool {
        self.is_library & (self.caller != caller) | self.inherits_loop & (self.enclosing != enclosing)
    }
}

/// Sets `order[offset]` to the bucket index plus 1 if a record starts at `offset`, and else to 0.
pub fn restore_order(buckets: &[Bucket], words: usize, order: &mut Vec<u16>) {
    order.clear();
    order.resize(words, 0);
    for (number, bucket) in (1..).zip(buckets) {
        bucket.offsets.iter().for_each(|&offset| order[usize::from(offset)] = number);
    }
}

/// Each record's offset and bucket, in program order.
pub fn list_in_program_order(order: &[u16]) -> impl Iterator<Item = (usize, usize)> {
    order.iter().enumerate().filter_map(|(offset, &number)| Some((offset, usize::from(number).checked_sub(1)?)))
}

impl SortedRecords {
    pub fn list_buckets(&self) -> impl Iterator<Item = Bucket<'_>> {
        let bucket = |bucket_range: &BucketRange| Bucket {
            instance: bucket_range.instance,
            offsets: &self.offsets[bucket_range.filled.start as usize..bucket_range.filled.end as usize],
            calls: bucket_range.calls.as_ref().map(|range| &self.calls[range.start as usize..range.end as usize]),
            frames: &self.frames[bucket_range.frames.clone()],
        };
        self.bucket_ranges.iter().map(bucket)
    }

    /// Moves the bucket at `index` to the end of `offsets`, with a new `capacity`.
    fn grow_range(&mut self, index: usize, capacity: u32) {
        let bucket_range = &mut self.bucket_ranges[index];
        let start = self.allocated_length;
        self.allocated_length += capacity;
        self.offsets.resize(self.offsets.len().max(self.allocated_length as usize), 0);
        if !bucket_range.filled.is_empty() {
            self.offsets
                .copy_within(bucket_range.filled.start as usize..bucket_range.filled.end as usize, start as usize);
        }
        bucket_range.filled = start..start + bucket_range.filled.len() as u32;
        bucket_range.end = self.allocated_length;
    }
}

impl ThreadAccesses {
    pub(super) fn sort_records(
        &mut self,
        records: &[u64],
        truncated_after: u64,
        sorted: &mut SortedRecords,
        process: &Process,
        blocks: &mut Blocks,
        shared: &mut SharedState,
    ) -> Result<(), CorruptData> {
        sorted.bucket_ranges.clear();
        sorted.calls.clear();
        sorted.frames.clear();
        sorted.allocated_length = 0;
        let result = self.fill_buckets(records, truncated_after, sorted, process, blocks, shared);
        for bucket_range in &mut sorted.bucket_ranges {
            if let Some(block) = bucket_range.active_block {
                let cursor = &mut self.cursors[block as usize];
                bucket_range.filled.end = cursor.next;
                cursor.next = 0;
                cursor.end = 0;
            }
        }
        result
    }

    fn fill_buckets(
        &mut self,
        records: &[u64],
        truncated_after: u64,
        sorted: &mut SortedRecords,
        process: &Process,
        blocks: &mut Blocks,
        shared: &mut SharedState,
    ) -> Result<(), CorruptData> {
        if records.len() > usize::from(u16::MAX) {
            return Err(CorruptData);
        }
        // Omitting one word makes the fast path reject a last record that a signal truncated.
        let complete_records = &records[..records.len().saturating_sub((truncated_after != 0).into())];
        let mut offset = 0;
        loop {
            offset = self.advance_cursors(complete_records, offset, &mut sorted.offsets);
            let Some(header) = records.get(offset).copied().map(RecordHeader) else { return Ok(()) };
            if offset + header.get_word_count() <= complete_records.len() {
                self.reset_cursor(header, sorted, process, blocks, shared)?;
                continue;
            }
            let instructions = truncated_after
                .checked_sub(1)
                .filter(|_| offset + header.get_word_count() == records.len())
                .ok_or(CorruptData)?;
            let block = blocks.prepare_block(
                header.get_block(),
                Some(instructions as usize),
                &process.layout.modules,
                shared,
            )?;
            if usize::from(blocks.get(block).word_count) > header.get_word_count() {
                return Err(CorruptData);
            }
            let instance = self.intern_instance(block, blocks, shared);
            let index = self.reserve_bucket(instance, sorted);
            let filled = &mut sorted.bucket_ranges[index].filled;
            sorted.offsets[filled.end as usize] = offset as u16;
            filled.end += 1;
            return Ok(());
        }
    }

    /// The fast path. Returns the offset of the first record that needs the slow path.
    #[inline(never)]
    fn advance_cursors(&mut self, records: &[u64], mut offset: usize, offsets: &mut [u16]) -> usize {
        let cursors = &mut self.cursors[..];
        let calls = &mut self.calls;
        let mut caller = calls.get_caller();
        let word = |offset: usize| records.get(offset).copied().unwrap_or(0);
        let mut next_word = word(offset);
        loop {
            let tag = next_word as u32;
            let header = RecordHeader(next_word);
            let Some(cursor) = cursors.get_mut(header.get_block() as usize) else { return offset };
            let words = header.get_word_count();
            let mut next = cursor.next;
            let end = cursor.end;
            if cursor.tag != tag || next == end || offset + words > records.len() || cursor.has_other_context(caller) {
                return offset;
            }
            let transfer = cursor.transfer;
            loop {
                // Load before the store, whose address has a long latency.
                next_word = word(offset + words);
                offsets[next as usize] = offset as u16;
                next += 1;
                offset += words;
                // Most records of a numerical program come in long runs of one loop.
                if next_word as u32 != tag
                    || next == end
                    || offset + words > records.len()
                    || !matches!(transfer, Terminator::Other)
                {
                    break;
                }
            }
            cursor.next = next;
            match transfer {
                Terminator::Other => continue,
                Terminator::Call { site, own_loop, stack_offset } => {
                    calls.push_call(site, own_loop, header.get_stack_pointer().wrapping_add_signed(stack_offset))
                }
                Terminator::Return { stack_offset } => {
                    calls.pop_calls(header.get_stack_pointer().wrapping_add_signed(stack_offset))
                }
            }
            caller = calls.get_caller();
        }
    }

    /// The slow path: points a block's cursor at free capacity in the bucket of its current instance.
    fn reset_cursor(
        &mut self,
        header: RecordHeader,
        sorted: &mut SortedRecords,
        process: &Process,
        blocks: &mut Blocks,
        shared: &mut SharedState,
    ) -> Result<(), CorruptData> {
        let number = header.get_block() as usize;
        let tag = header.0 as u32;
        let caller = self.calls.get_caller();
        let mut cursor = self.cursors.get(number).copied().unwrap_or_default();
        if cursor.end != 0 {
            let bucket_range = &mut sorted.bucket_ranges[usize::from(self.instances[cursor.instance as usize].bucket)];
            bucket_range.filled.end = cursor.next;
            bucket_range.active_block = None;
            self.cursors[number].next = 0;
            self.cursors[number].end = 0;
        }
        if cursor.tag != tag
            || tag == 0
            || cursor.has_other_context(caller)
            || self.instances[cursor.instance as usize].region != self.region
        {
            let index = blocks.prepare_block(header.get_block(), None, &process.layout.modules, shared)?;
            let block = blocks.get(index);
            if usize::from(block.word_count) != header.get_word_count() {
                return Err(CorruptData);
            }
            let instance = self.intern_instance(index, blocks, shared);
            let (caller, enclosing) = caller;
            let Block { is_library, inherits_loop, transfer, .. } = *block;
            cursor = Cursor { tag, instance, caller, is_library, enclosing, inherits_loop, transfer, ..cursor };
            self.cursors.resize(self.cursors.len().max(number + 1), Cursor::default());
        }
        let index = self.reserve_bucket(cursor.instance, sorted);
        let bucket_range = &mut sorted.bucket_ranges[index];
        bucket_range.active_block = Some(header.get_block());
        self.cursors[number] = Cursor { next: bucket_range.filled.end, end: bucket_range.end, ..cursor };
        Ok(())
    }

    fn reserve_bucket(&mut self, number: u32, sorted: &mut SortedRecords) -> usize {
        let instance = &mut self.instances[number as usize];
        if sorted
            .bucket_ranges
            .get(usize::from(instance.bucket))
            .is_none_or(|bucket_range| bucket_range.instance != number)
        {
            instance.bucket = sorted.bucket_ranges.len() as u16;
            let calls = (self.samples_contexts || instance.executions == 0).then(|| {
                let start = sorted.calls.len() as u32;
                sorted.calls.extend(self.calls.list_calls());
                start..sorted.calls.len() as u32
            });
            let first_frame = sorted.frames.len();
            if calls.is_some() && instance.has_streams {
                sorted.frames.extend(self.calls.list_frames());
            }
            sorted.bucket_ranges.push(BucketRange {
                frames: first_frame..sorted.frames.len(),
                instance: number,
                filled: 0..0,
                end: 0,
                active_block: None,
                calls,
            });
        }
        let index = usize::from(instance.bucket);
        let BucketRange { filled, end, .. } = &sorted.bucket_ranges[index];
        if filled.end == *end {
            let expected = if filled.is_empty() {
                u32::from(instance.last_count).min(MAX_INITIAL_CAPACITY)
            } else {
                2 * filled.len() as u32
            };
            sorted.grow_range(index, 2 * expected + 4);
        }
        index
    }
}
