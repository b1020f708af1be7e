//! The pattern detector. It keeps a state for each stream and object of one thread.
//!
//! A caller declares [`Stream`]s and gives it two kinds of input:
//! - batches: every address of one stream, in order. They give counts, strides and footprints, and
//!   how they are split does not matter.
//! - trace segments: occasionally, the accesses of all streams in program order. They give cache line use and index
//!   patterns.

mod arrays;
mod classify;
mod footprint;
mod inference;
mod line_sample;
mod line_use;
mod stream_state;
mod stride_histogram;
mod summary;

use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;
use stridescope_profile::{MAX_PATTERN_LENGTH, Op};

pub use self::inference::ObjectEvidence;
use self::line_use::{CacheModel, LineVisit};
use self::stream_state::StreamState;
pub use self::summary::Summary;
use crate::{Member, ObjectId, ObjectResolver, Stream};

/// How many addresses all of a thread's patterns may hold.
const MAX_PATTERN_ADDRESSES: usize = 1 << 18;

const MAX_COUNTED_CHUNK_LENGTH: usize = 128;

/// The size of a segment's direct-mapped table of the latest address of each source line and object.
const LATEST_ADDRESS_SLOTS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct StreamId(pub u32);

/// One access of a trace segment.
#[derive(Clone, Copy, Debug)]
pub struct OrderedAccess {
    pub stream: StreamId,
    /// The index of the stream's member.
    pub member: u16,
    pub bytes: u16,
    pub address: u64,
}

#[derive(Default)]
pub struct Detector {
    pub(crate) streams: Vec<StreamEntry>,
    pub(crate) states: Vec<StreamState>,
    /// Successive accesses, as state index and address, by source line, op and object.
    pub(crate) patterns: FxHashMap<(u32, Op, ObjectId), Vec<(u32, u64)>>,
    pattern_addresses: usize,
    /// The state indices of the streams that have accessed several objects.
    other_states: FxHashMap<(u32, ObjectId), u32>,
    segment: u32,
}

pub(crate) struct StreamEntry {
    pub members: Box<[Member]>,
    /// The state index for the last address, its object's address range, and the resolver's version at that time.
    state_index: Option<u32>,
    bounds: Range<u64>,
    version: u64,
}

/// The totals of one stream state in the current segment.
struct SegmentTotals {
    executions: u32,
    lowest: u64,
    highest: u64,
    last_residency: u32,
}

impl Detector {
    /// Streams are numbered from 0 in the order in which they are added.
    pub fn add_stream(&mut self, members: Stream) -> StreamId {
        self.streams.push(StreamEntry { members: members.into(), state_index: None, bounds: 0..0, version: 0 });
        StreamId(self.streams.len() as u32 - 1)
    }

    pub fn get_stream_count(&self) -> u32 {
        self.streams.len() as u32
    }

    /// Records that accesses were skipped, so no stride is computed across this point.
    pub fn mark_gap(&mut self) {
        self.segment = (self.segment + 1) % u32::MAX;
    }

    /// Adds the next `addresses` of `stream`. Each represents `weight` executions.
    pub fn add_addresses(
        &mut self,
        stream: StreamId,
        mut addresses: &[u64],
        weight: f64,
        objects: &mut dyn ObjectResolver,
    ) {
        while let Some(&first) = addresses.first() {
            let index = self.find_state(stream, first, objects);
            let bounds = &self.streams[stream.0 as usize].bounds;
            let state = &mut self.states[index];
            let (consumed, rest) = addresses.split_at(state.add_addresses(addresses, bounds, self.segment, weight));
            state.collect_evidence(consumed, bounds.start, objects);
            addresses = rest;
        }
    }

    /// Counts the next `addresses` of `stream` by object. It analyses them only until the pattern is stable, so it is
    /// several times faster than [`Detector::add_addresses`].
    pub fn count_addresses(&mut self, stream: StreamId, mut addresses: &[u64], objects: &mut dyn ObjectResolver) {
        while let Some(&first) = addresses.first() {
            let index = self.find_state(stream, first, objects);
            let state = &mut self.states[index];
            let bounds = &self.streams[stream.0 as usize].bounds;
            // A stream that alternates between objects would otherwise scan its whole batch at every switch.
            let is_second_inside = addresses.get(1).is_some_and(|second| bounds.contains(second));
            let chunk = &addresses[..addresses.len().min(if is_second_inside { MAX_COUNTED_CHUNK_LENGTH } else { 1 })];
            let consumed = if state.is_stable() {
                state.count_addresses(chunk, bounds)
            } else {
                let consumed = state.add_addresses(addresses, bounds, self.segment, 1.0);
                state.collect_evidence(&addresses[..consumed], bounds.start, objects);
                consumed
            };
            addresses = &addresses[consumed..];
        }
    }

    /// Like [`Detector::count_addresses`], from only a `range` that contains the addresses, their count and the last
    /// one. Returns false, and counts nothing, unless one object contains `range` and the pattern is stable.
    #[inline]
    pub fn count_in_range(
        &mut self,
        stream: StreamId,
        range: RangeInclusive<u64>,
        (count, last): (u64, u64),
        objects: &mut impl ObjectResolver,
    ) -> bool {
        let index = self.find_state(stream, last, objects);
        let state = &mut self.states[index];
        let bounds = &self.streams[stream.0 as usize].bounds;
        let can_count = state.is_stable() && bounds.contains(range.start()) && bounds.contains(range.end());
        if can_count {
            state.add_counted(count, last);
        }
        can_count
    }

    /// Like [`Detector::add_addresses`], for one address.
    #[inline]
    pub fn add_address(&mut self, stream: StreamId, address: u64, objects: &mut impl ObjectResolver) {
        let index = self.find_state(stream, address, objects);
        self.states[index].add_run(address, 0, 1, self.segment, 1.0);
    }

    /// Adds `count` adjacent elements from `first` on, all in one object.
    pub fn add_range(
        &mut self,
        stream: StreamId,
        first: u64,
        count: u64,
        weight: f64,
        objects: &mut dyn ObjectResolver,
    ) {
        if count > 0 {
            let index = self.find_state(stream, first, objects);
            let stride = self.streams[stream.0 as usize].members[0].bytes.into();
            let state = &mut self.states[index];
            state.add_run(first, stride, count, self.segment, weight);
            state.collect_evidence(&[first], self.streams[stream.0 as usize].bounds.start, objects);
        }
    }

    /// Adds a vector access at `address`. `used` has the first active address and the active bytes; the inactive lanes
    /// may lie outside the object.
    pub fn add_masked(
        &mut self,
        stream: StreamId,
        address: u64,
        used: (u64, u16),
        weight: f64,
        objects: &mut dyn ObjectResolver,
    ) {
        let (first_used, used_bytes) = used;
        let index = self.find_state(stream, first_used, objects);
        let bytes = self.streams[stream.0 as usize].members[0].bytes;
        let state = &mut self.states[index];
        state.add_run(address, 0, 1, self.segment, weight);
        state.masked_off_bytes += f64::from(bytes.saturating_sub(used_bytes)) * weight;
        state.collect_evidence(&[first_used], self.streams[stream.0 as usize].bounds.start, objects);
    }

    #[inline(always)]
    fn find_state(&mut self, stream: StreamId, address: u64, objects: &mut (impl ObjectResolver + ?Sized)) -> usize {
        let entry = &self.streams[stream.0 as usize];
        match entry.state_index {
            Some(index) if entry.bounds.contains(&address) && entry.version == objects.get_version() => index as usize,
            _ => self.switch_state(stream.0, address, objects),
        }
    }

    #[inline(never)]
    fn switch_state(&mut self, stream: u32, address: u64, objects: &mut (impl ObjectResolver + ?Sized)) -> usize {
        let entry = &mut self.streams[stream as usize];
        let object;
        (object, entry.bounds) = objects.find_object(address);
        entry.version = objects.get_version();
        let new_index = self.states.len() as u32;
        let index = match entry.state_index {
            Some(index) if self.states[index as usize].object == object => index,
            Some(index) => {
                self.other_states.entry((stream, self.states[index as usize].object)).or_insert(index);
                *self.other_states.entry((stream, object)).or_insert(new_index)
            }
            None => new_index,
        };
        if index == new_index {
            self.states.push(StreamState::new(stream, object, entry.bounds.clone()));
        }
        let object_bounds = &mut self.states[index as usize].object_bounds;
        *object_bounds = object_bounds.start.min(entry.bounds.start)..object_bounds.end.max(entry.bounds.end);
        entry.state_index = Some(index);
        index as usize
    }

    /// Analyses consecutive accesses in program order. Their addresses must have been added already.
    pub fn observe_segment(&mut self, ordered_accesses: &[OrderedAccess], objects: &mut dyn ObjectResolver) {
        let mut cache = CacheModel::default();
        let mut segment_totals = FxHashMap::<usize, SegmentTotals>::default();
        let mut visits = Vec::<(usize, LineVisit)>::with_capacity(ordered_accesses.len());
        let mut patterns = FxHashMap::<_, Vec<_>>::default();
        let mut latest_addresses = [0; LATEST_ADDRESS_SLOTS];
        for access in ordered_accesses {
            let entry = &self.streams[access.stream.0 as usize];
            let member = entry.members[usize::from(access.member)];
            // The members of one execution use the first one's state, even at the boundary of an object.
            let index = match entry.state_index {
                Some(index) if access.member > 0 => index as usize,
                _ => self.find_state(access.stream, access.address, objects),
            };
            let empty = SegmentTotals { executions: 0, lowest: u64::MAX, highest: 0, last_residency: u32::MAX };
            let extent = segment_totals.entry(index).or_insert(empty);
            extent.executions += u32::from(access.member == 0);
            extent.lowest = extent.lowest.min(access.address);
            extent.highest = extent.highest.max(access.address);
            cache.add_access(access.address, access.bytes.into(), |visit| {
                if std::mem::replace(&mut extent.last_residency, visit.residency) != visit.residency {
                    visits.push((index, visit));
                }
            });
            let state = &mut self.states[index];
            let slot = member
                .line
                .wrapping_mul(2)
                .wrapping_add(member.op as u32)
                .wrapping_add(state.object.0.wrapping_mul(37));
            let previous =
                std::mem::replace(&mut latest_addresses[slot as usize % LATEST_ADDRESS_SLOTS], access.address);
            state.line_use.add_distance(previous.abs_diff(access.address));
            if state.has_jumped() && state.line_use.executions < MAX_PATTERN_LENGTH as u64 {
                patterns
                    .entry((member.line, member.op, state.object))
                    .or_default()
                    .push((index as u32, access.address));
            }
        }
        for (index, visit) in visits {
            let totals = &mut self.states[index].line_use;
            let used = cache.count_used_bytes(visit.residency);
            totals.touched_lines += 1;
            totals.touched_used_bytes += used;
            totals.fetched_lines += u64::from(visit.is_fetch);
            totals.fetched_used_bytes += if visit.is_fetch { used } else { 0 };
        }
        for (index, extent) in segment_totals {
            let totals = &mut self.states[index].line_use;
            totals.executions += u64::from(extent.executions);
            totals.span_sum += (extent.highest - extent.lowest) as f64 * f64::from(extent.executions);
        }
        patterns.into_iter().for_each(|(key, pattern)| self.keep_longer_pattern(key, pattern));
    }

    fn keep_longer_pattern(&mut self, key: (u32, Op, ObjectId), mut pattern: Vec<(u32, u64)>) {
        // Past `MAX_PATTERN_ADDRESSES`, further source lines get short patterns.
        pattern.truncate(if self.pattern_addresses < MAX_PATTERN_ADDRESSES { MAX_PATTERN_LENGTH } else { 64 });
        let longest = self.patterns.entry(key).or_default();
        if pattern.len() > longest.len() {
            self.pattern_addresses += pattern.len() - longest.len();
            pattern.shrink_to_fit();
            *longest = pattern;
        }
    }
}
