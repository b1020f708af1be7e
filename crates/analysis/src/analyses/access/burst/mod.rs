//! Reads a thread's bursts into the pattern detector.
//!
//! A burst's records are first sorted by block. Each stream's addresses are then computed in one tight loop, which is
//! several times cheaper than processing accesses in program order. Only [`segment`] does that, for the few bursts that
//! the budget selects.

mod batch;
mod block;
mod calls;
mod compare;
mod context;
mod estimate;
mod lanes;
mod loop_counts;
mod loop_work;
mod operand;
mod segment;
mod sort;
mod streams;
mod word_bounds;

use crate::state::layout::ResolveAddress;
use crate::{Detector, Member, ObjectId, ObjectResolver, StreamId};
use rustc_hash::FxHashMap;
use stridescope_protocol::message::{Burst, Frame, Snapshot};
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{Role, SiteId, Symbolizer};
use stridescope_x86::plan::Origin;
use zerocopy::{FromBytes, IntoBytes};

pub use block::Blocks;

use self::batch::Batch;
use self::block::Block;
use self::calls::CallStack;
use self::compare::RecordedBurst;
use self::context::ContextVote;
use self::estimate::{Estimator, Weight};
use self::loop_counts::LoopCounts;
use self::segment::SegmentReplay;
use self::sort::{Cursors, SortedRecords};
use self::word_bounds::WordBounds;

use super::ProcessAccesses;
use super::budget::{Executions, SegmentBudget};
use super::strata::Strata;
use crate::loops::LoopId;
use crate::state::Process;
use crate::state::SharedState;
use crate::state::heap::{HeapView, THREAD_LOCAL, ThreadContext};
use crate::state::tail_call::find_invoking_frame;

/// In an exact run, one burst in this many is fully analysed. In the others, streams whose pattern is stable are only
/// counted.
const BURSTS_PER_FULL_ANALYSIS: u64 = 24;

/// Past this many instances, library code is no longer split by new callers, and past twice as many no code by new regions.
const MAX_INSTANCES: usize = 150_000;

/// Buffers that every burst reuses.
#[derive(Default)]
pub struct Scratch {
    sorted: SortedRecords,
    addresses: Vec<u64>,
    word_bounds: WordBounds,
    order: Vec<u16>,
    segment: SegmentReplay,
}

/// One thread's accesses so far.
#[derive(Default)]
pub struct ThreadAccesses {
    detector: Detector,
    calls: CallStack,
    instances: Vec<Instance>,
    cursors: Cursors,
    instance_indices: FxHashMap<(u32, (SiteId, LoopId), RegionTag), u32>,
    /// The region of the current burst.
    region: RegionTag,
    /// Whether the current burst samples the calling context of every instance, and not only of new ones.
    samples_contexts: bool,
    /// By the detector's site number: an instance and one of its block's operands.
    sites: Vec<(u32, u16)>,
    /// The detector's line numbers by the calling line of library code, the line itself, the loop and the region.
    split_lines: FxHashMap<(Option<u32>, u32, LoopId, RegionTag), u32>,
    loop_counts: LoopCounts,
    budget: SegmentBudget,
    burst_count: u64,
    /// The epoch of the last burst, and how many words have been recorded in it.
    epoch: u64,
    epoch_words: usize,
    estimator: Estimator,
}

/// A block as called from one of the user's lines and loops, in one region. The user's own blocks have no caller.
struct Instance {
    block: u32,
    caller: SiteId,
    region: RegionTag,
    context: ContextVote,
    /// For each loop part of its block.
    loop_counters: Box<[u32]>,
    /// Its block's groups have consecutive streams from this one.
    first_stream: u32,
    /// The objects of its block's fixed operands.
    fixed_objects: Box<[ObjectId]>,
    /// Whether its block has operands other than fixed ones.
    has_streams: bool,
    executions: u64,
    weighted_executions: f64,
    /// For each of its block's masked instructions.
    masks: Vec<lanes::MaskCounts>,
    /// How many of its executions have been in a trace segment.
    segment_executions: u64,
    /// The index of its bucket in the current burst. It is valid only if that bucket refers to this instance.
    bucket: u16,
    /// How many records it had in its last burst.
    last_count: u16,
}

impl ThreadAccesses {
    pub fn add_burst(
        &mut self,
        (burst, tail): (&Burst, &[u64]),
        (thread, thread_pointer): (u32, u64),
        process: &Process,
        ProcessAccesses { blocks, team, main_frames }: &mut ProcessAccesses,
        (scratch, strata): (&mut Scratch, &mut Strata),
        shared: &mut SharedState,
    ) -> Result<(), CorruptData> {
        let (frames, records) =
            tail.split_at_checked((burst.frame_count as usize).saturating_mul(Frame::WORDS)).ok_or(CorruptData)?;
        let snapshot_words = if burst.has_snapshot != 0 { Snapshot::WORDS } else { 0 };
        let (snapshot, records) = records.split_at_checked(snapshot_words).ok_or(CorruptData)?;
        if burst.is_continuation == 0 {
            self.calls.reset_to_frames(
                Frame::from_words(frames),
                &process.layout.modules,
                &mut shared.loops,
                &mut shared.symbolizer,
            );
            if let Some(site) = process.regions.get_tail_call_site(burst.parallel_region)
                && let Some(frame) =
                    find_invoking_frame(Frame::from_words(frames), &process.layout.modules, &mut shared.symbolizer)
            {
                self.calls.push_call(site, LoopId::NONE, (frame.stack_pointer as u32).wrapping_sub(8));
            }
        }
        if !shared.settings.is_exact {
            self.detector.mark_gap();
        }
        self.region = RegionTag(burst.region as u32);
        if let Some((snapshot, frame)) =
            Snapshot::ref_from_bytes(snapshot.as_bytes()).ok().zip(Frame::from_words(frames).first())
        {
            let site = shared.symbolizer.resolve_address(&process.layout.modules, frame.code);
            self.loop_counts.add_snapshot(site, snapshot, self.region, shared);
        }
        let is_exact = shared.settings.is_exact;
        // Selected by a hash, so that the full analyses do not alias with the program's loops.
        let is_count_only = is_exact
            && (self.burst_count + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) > u64::MAX / BURSTS_PER_FULL_ANALYSIS;
        self.samples_contexts = !is_count_only;
        let mut sorted = std::mem::take(&mut scratch.sorted);
        self.sort_records(records, burst.truncated_after, &mut sorted, process, blocks, shared)?;

        if thread == 0 {
            main_frames.clear();
            main_frames.extend(self.calls.list_frames().skip(1));
        }

        let SharedState { symbolizer, object_table, extent_cache, .. } = shared;
        let objects = &mut HeapView {
            heap: &process.heap,
            version: process.get_heap_version(),
            symbolizer,
            object_table,
            extent_cache,
            thread: ThreadContext {
                thread_pointer,
                frames: &[],
                main_frames: if thread == 0 { &[] } else { main_frames },
            },
        };
        let buckets = &sorted.list_buckets().collect::<Vec<_>>()[..];
        let block_records =
            buckets.iter().map(|bucket| (blocks.get(self.instances[bucket.instance as usize].block), bucket.offsets));
        let recorded = RecordedBurst { burst, records, buckets, thread, thread_pointer };
        // A synchronized burst represents no time, and always covers the start of a loop, so it would bias the other
        // estimates.
        if burst.is_synchronized != 0 {
            self.compare_threads(recorded, (true, 0.0), blocks, objects, team);
            scratch.sorted = sorted;
            return Ok(());
        }
        let first_counter =
            buckets.first().and_then(|bucket| self.instances[bucket.instance as usize].loop_counters.first());
        let first_loop = first_counter.map(|&counter| self.loop_counts.get_loop(counter)).unwrap_or_default();
        let Weight { factor: weight, represented_seconds, error } = if is_exact {
            Weight::EXACT
        } else {
            self.estimator.estimate_weight(burst, first_loop, block_records, records)
        };
        self.burst_count += 1;
        let instructions = self.count_loops(burst, records, buckets, weight, blocks);
        if !is_exact {
            strata.add_burst(first_loop, represented_seconds, error, &instructions);
        }
        for bucket in buckets {
            let instance = &mut self.instances[bucket.instance as usize];
            let block = blocks.get(instance.block);
            if instance.executions == 0 {
                instance.fixed_objects = find_fixed_objects(block, objects);
            }
            objects.thread.frames = bucket.frames;
            instance.last_count = bucket.offsets.len() as u16;
            instance.executions += bucket.offsets.len() as u64;
            instance.weighted_executions += bucket.offsets.len() as f64 * weight;
            if let Some(calls) = bucket.calls.filter(|_| !block.operands.is_empty()) {
                instance.context.add_vote(calls, (bucket.offsets.len() as f64 * weight) as f32);
            }
            if !block.masked.is_empty() && !block.is_library {
                instance.count_masks(block, records, bucket.offsets, weight);
            }
            let word_bounds = &mut scratch.word_bounds;
            word_bounds.measure_records(
                records,
                if is_count_only && !block.groups.is_empty() { bucket.offsets } else { &[] },
                block.word_count.into(),
            );
            for (stream, group) in (instance.first_stream..).map(StreamId).zip(&block.groups) {
                let batch = Batch {
                    stream,
                    records,
                    offsets: bucket.offsets,
                    thread_pointer,
                    weight,
                    is_count_only,
                    word_bounds,
                };
                batch.add_to_detector(block, group, &mut scratch.addresses, &mut self.detector, objects);
            }
        }
        if std::mem::replace(&mut self.epoch, burst.epoch) != burst.epoch {
            self.epoch_words = 0;
        }
        let is_synchronized = is_exact && compare::is_synchronized_sample(burst.epoch, self.epoch_words);
        self.epoch_words += records.len();
        if burst.thread_index != 0
            && burst.epoch != 0
            && process.thread_numbers.len() > 1
            && (is_synchronized || !is_count_only)
        {
            let weight = if is_count_only {
                0.0
            } else if is_exact {
                BURSTS_PER_FULL_ANALYSIS as f64
            } else {
                weight
            };
            self.compare_threads(recorded, (is_synchronized, weight), blocks, objects, team);
        }
        let executions = buckets.iter().filter_map(|bucket| {
            let instance = &self.instances[bucket.instance as usize];
            let in_batch = bucket.offsets.len();
            let has_streams = !blocks.get(instance.block).groups.is_empty();
            has_streams.then_some(Executions {
                total: instance.executions,
                in_segments: instance.segment_executions,
                in_batch,
            })
        });
        let needs_segment = self.budget.request_segment(executions, is_exact);
        let needs_coherence = team.coherence.is_some() && burst.epoch != 0;
        if needs_segment || needs_coherence {
            sort::restore_order(buckets, records.len(), &mut scratch.order);
        }
        if needs_segment {
            scratch.segment.replay_burst(self, recorded, &scratch.order, blocks, objects);
        }
        if needs_coherence {
            self.model_coherence(recorded, &scratch.order, blocks, objects, team)?;
        }
        scratch.sorted = sorted;
        Ok(())
    }

    fn intern_instance(&mut self, index: u32, blocks: &Blocks, shared: &mut SharedState) -> u32 {
        let SharedState { symbolizer, loops, .. } = shared;
        let block = blocks.get(index);
        let has_capacity = |caller: &(SiteId, LoopId)| {
            self.instances.len() < MAX_INSTANCES || self.instance_indices.contains_key(&(index, *caller, self.region))
        };
        let (caller, enclosing) = self.calls.get_caller();
        let context = (
            if block.is_library { caller } else { SiteId::UNKNOWN },
            if block.inherits_loop { enclosing } else { LoopId::NONE },
        );
        let context @ (caller, inherited) = Some(context).filter(has_capacity).unwrap_or_default();
        let region = if self.instances.len() < 2 * MAX_INSTANCES
            || self.instance_indices.contains_key(&(index, context, self.region))
        {
            self.region
        } else {
            RegionTag::default()
        };
        let new_index = self.instances.len() as u32;
        let instance = *self.instance_indices.entry((index, context, region)).or_insert(new_index);
        if instance == new_index {
            let first_stream = self.detector.get_stream_count();
            let intern_counter = |part: &loop_work::LoopPart| {
                let id = loops.attribute_code(part.own_loop, block.site, caller, inherited, symbolizer);
                let enclosing = if part.own_loop == LoopId::NONE { LoopId::NONE } else { enclosing };
                self.loop_counts.intern_counter(id, enclosing, region, loops)
            };
            let loop_counters = block.loop_parts.iter().map(intern_counter).collect();
            self.instances.push(Instance {
                loop_counters,
                block: index,
                caller,
                region,
                context: ContextVote::default(),
                first_stream,
                fixed_objects: Box::default(),
                has_streams: !block.groups.is_empty(),
                executions: 0,
                weighted_executions: 0.0,
                masks: Vec::new(),
                segment_executions: 0,
                bucket: 0,
                last_count: 0,
            });
            for group in &block.groups {
                let members = group.list_members(block).map(|(operand, op, offset)| {
                    let site = self.sites.len() as u32;
                    let counter = self.instances[new_index as usize].get_loop_counter(&block.operands[operand]);
                    let source_loop = self.loop_counts.get_loop(counter);
                    let line = self.intern_line(block.operands[operand].site, caller, source_loop, region, symbolizer);
                    self.sites.push((new_index, operand as u16));
                    Member { site, line, op, offset, bytes: block.operands[operand].plan.bytes }
                });
                let members = members.collect();
                self.detector.add_stream(members);
            }
        }
        instance
    }

    fn intern_line(
        &mut self,
        site: SiteId,
        caller: SiteId,
        source_loop: LoopId,
        region: RegionTag,
        symbolizer: &Symbolizer,
    ) -> u32 {
        let site_info = symbolizer.get_site(site);
        let calling_line =
            (site_info.role == Role::Library && caller != SiteId::UNKNOWN).then(|| symbolizer.get_site(caller).line);
        // Without lines, a loop's prologue and remainder are recognized only beside the rest of their function.
        let source_loop = if site_info.location.line.is_some() { source_loop } else { LoopId::NONE };
        if calling_line.is_none() && source_loop == LoopId::NONE && region == RegionTag::default() {
            return site_info.line;
        }
        let new_line = u32::MAX - 1 - self.split_lines.len() as u32;
        *self.split_lines.entry((calling_line, site_info.line, source_loop, region)).or_insert(new_line)
    }
}

fn find_fixed_objects(block: &Block, objects: &mut HeapView) -> Box<[ObjectId]> {
    let object = |operand: &block::BlockOperand| match operand.plan.address.origin {
        Origin::Stack => ObjectId::STACK,
        Origin::ThreadPointer => THREAD_LOCAL,
        Origin::Zero => objects.find_object(operand.plan.address.displacement).0,
    };
    block.list_fixed_operands().map(object).collect()
}
